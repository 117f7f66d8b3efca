"""Configuration objects as the dicts and lists that a JSON parser gives."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from tensorspecs.files.errors import LoadError, brief, located
from tensorspecs.files.limits import MAX_BRACKETS, MAX_VALUES


def as_plain(data: Any) -> Any:
    """A copy of any mappings and sequences, refused if it would be past the limits."""
    done: dict[int, tuple[Any, Any, int]] = {}
    repeated = 0

    def convert(value: Any, level: int) -> tuple[Any, int]:
        """The plain value, and how many values it stands for. What repeats is converted once."""
        nonlocal repeated
        if value is None or type(value) in (bool, int, float, str):
            return value, 1
        if id(value) in done:
            repeated += done[id(value)][2]
            if repeated > MAX_VALUES:
                raise LoadError(f"it repeats more than {MAX_VALUES:,} values, which is the limit")
        elif level > MAX_BRACKETS:
            raise LoadError(f"it has more than {MAX_BRACKETS} levels, or holds itself")
        else:
            done[id(value)] = (value, *convert_anew(value, level + 1))  # which keeps the id taken
        return done[id(value)][1:]

    def convert_anew(value: Any, level: int) -> tuple[Any, int]:
        if isinstance(value, torch.dtype | torch.device):
            return str(value), 1
        if isinstance(value, np.ndarray | np.generic | torch.Tensor):
            return convert(value.tolist(), level)
        if isinstance(value, str | bytes) or not isinstance(value, Mapping | Sequence):
            return value, 1
        names = list(value) if isinstance(value, Mapping) else None
        for name in (name for name in names or () if not isinstance(name, str)):
            raise LoadError(f"the key {brief(name)} is not a string; in YAML, put it in quotes")
        items, total = [], 1
        for item in value.values() if isinstance(value, Mapping) else value:
            plain, count = convert(item, level)
            items.append(plain)
            total += count
        return items if names is None else dict(zip(names, items, strict=True)), total

    try:
        return convert(data, 0)[0]
    except Exception as error:  # a configuration may fail to resolve a value
        raise located(error) from error.__cause__
