"""An entry with a dim of slots, and the count of those in use, as in a Sequence or a Graph."""

from typing import Any

import torch
from torch import Tensor

from tensorspecs.containers.container import child_to_numpy, encode_child
from tensorspecs.containers.slots import dim_size, pad_to
from tensorspecs.core import nested
from tensorspecs.core.devices import HOST
from tensorspecs.core.errors import SpecError
from tensorspecs.core.nested import entry, take
from tensorspecs.core.report import Finding
from tensorspecs.core.spec import TensorSpec
from tensorspecs.supports.comparisons import range_faults


def check_limit(name: str, limit: int | None) -> None:
    """Raise unless a field such as `max_len` is `None`, or a count that int64 can hold."""
    if limit is not None and not 0 <= limit < 2**63:
        raise SpecError(f"{name} counts items, so it cannot be {limit}")


def count_findings(val: Any, name: str, capacity: int) -> list[Finding]:
    """The rule that the entry `name` lies from zero to `capacity`."""
    count = entry(val, name)
    return [Finding(fault, count, (name,)) for fault in range_faults(count, 0, capacity)]


def pad_items(items: Any, count: int, limit: int | None, what: str) -> tuple[Any, Tensor]:
    """A batch of `count` items padded to the limit, if there is one, and the count as a tensor."""
    if limit is not None:
        if count > limit:
            raise SpecError(f"there are {count} {what}, but the spec has room for {limit}")
        items = pad_to(items, (limit,))
    return items, torch.tensor(count, device=HOST)


def encode_items(spec: TensorSpec, data: Any, limit: int | None, what: str) -> tuple[Any, Tensor]:
    """`pad_items` for outside data that is one batch of items, or `None` for no items."""
    if data is None or (isinstance(data, list) and not data):
        return pad_items(spec.zero((0,)), 0, limit, what)
    items = encode_child(spec, data, batch_dims=1)
    return pad_items(items, nested.length(items), limit, what)


def read_count(val: Any, name: str, key: str) -> int:
    """The count `name` of one value, for which the entry `key` must have enough slots."""
    count, width = int(entry(val, name)), dim_size(entry(val, key), 0)
    if count < 0 or (width is not None and count > width):
        raise SpecError(f"{name} is {count}, but {key} has {width} slots; project the value first")
    return count


def decode_items(spec: TensorSpec, items: Any, count: int) -> Any:
    """The inverse of `encode_items`."""
    return child_to_numpy(spec, take(items, slice(count)) if count else spec.zero((0,)))
