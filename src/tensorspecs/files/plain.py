"""Config objects, such as OmegaConf's, as the dicts and lists that a JSON parser gives."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from tensorspecs.files.errors import LoadError, brief, located
from tensorspecs.files.limits import MAX_BRACKETS, MAX_VALUES


def as_plain(data: Any) -> Any:
    """A copy of any mappings and sequences, refused if it would be past the limits."""
    # By id, each original with its copy and size. Holding the original stops its id being reused.
    memo: dict[int, tuple[Any, Any, int]] = {}
    repeated = 0

    def convert(value: Any, depth: int) -> tuple[Any, int]:
        """The plain value, and the number of values in it. A shared object is converted once."""
        nonlocal repeated
        if value is None or type(value) in (bool, int, float, str):
            return value, 1
        if id(value) in memo:
            _, plain, size = memo[id(value)]
            repeated += size
            if repeated > MAX_VALUES:
                raise LoadError(f"it repeats more than {MAX_VALUES:,} values, which is the limit")
            return plain, size
        if depth > MAX_BRACKETS:
            raise LoadError(f"it has more than {MAX_BRACKETS} levels, or holds itself")
        plain, size = convert_object(value, depth + 1)
        memo[id(value)] = value, plain, size
        return plain, size

    def convert_object(value: Any, depth: int) -> tuple[Any, int]:
        if isinstance(value, torch.dtype | torch.device):
            return str(value), 1
        if isinstance(value, np.ndarray | np.generic | torch.Tensor):
            return convert(value.tolist(), depth)
        if isinstance(value, str | bytes) or not isinstance(value, Mapping | Sequence):
            return value, 1
        items, total = [], 1
        for item in value.values() if isinstance(value, Mapping) else value:
            plain, size = convert(item, depth)
            items.append(plain)
            total += size
        if not isinstance(value, Mapping):
            return items, total
        for key in value:
            if not isinstance(key, str):
                raise LoadError(f"the key {brief(key)} is not a string; in YAML, put it in quotes")
        return dict(zip(value, items, strict=True)), total

    try:
        return convert(data, 0)[0]
    except Exception as error:  # a config may fail to resolve a value
        raise located(error) from error.__cause__
