"""Rows of outside data that hold varying numbers of items, as padded values, and back."""

from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tensorspecs.containers.composite import Composite
from tensorspecs.containers.container import child_to_numpy, encode_child
from tensorspecs.containers.slots import collate, dim_size, pad_to
from tensorspecs.containers.tree import sample_shape_of
from tensorspecs.containers.tuple import Tuple
from tensorspecs.core import nested
from tensorspecs.core.dtypes import widen
from tensorspecs.core.errors import SpecError, map_entries
from tensorspecs.core.leaf import Leaf
from tensorspecs.core.spec import TensorSpec

#: How many items each row has.
Counts = list[int]


def encode_one_item(spec: TensorSpec, data: Any) -> Any:
    """`encode` for one slot. Left to itself, `encode` also takes a tensor with leading dims."""
    item = encode_child(spec, data)
    if sample_shape_of(spec, item):
        shapes = f"{tuple(spec.shape)}, got {tuple(spec._value_shape(item) or ())}"
        raise SpecError(f"expected one item of shape {shapes}")
    return item


def encode_rows(
    spec: TensorSpec, rows: list[Any], limit: int | None, what: str, stacked: bool = True
) -> tuple[Any, Counts]:
    """Encode the items of all rows, together as far as they are alike.

    Args:
        spec: The spec of one item.
        rows: At least one row, each with some items or `None`.
        limit: The most items in a row, if there is a limit.
        what: The items' name in errors.
        stacked: Whether a row is one batch of items, rather than a tuple of them.

    Returns:
        A value with a dim for the rows and one for the slots, which are as many as the limit or
        as the longest row needs; and how many items each row has.
    """
    rows = [None if row is None or _is_empty_list(row, stacked) else row for row in rows]
    given = [row for row in rows if row is not None]
    parts = given if stacked else list(chain.from_iterable(given))
    if parts and "encode" not in spec._overrides:
        if isinstance(spec, Leaf) and _are_alike(parts, stacked):
            counts = [0 if row is None else len(row) for row in rows]
            width = _width(counts, limit, what)
            items = encode_child(spec, _joined(parts, stacked), True, 1, copy=False)
            return _spread(items, counts, width).to(spec.device), counts
        keys = _common_keys(spec, parts)
        if keys:
            return _encode_columns(spec, rows, keys, limit, what, stacked)
    batches = [_encode_row(spec, row, stacked) for row in rows]
    counts = [nested.length(batch) for batch in batches]
    width = _width(counts, limit, what)
    return collate([pad_to(batch, (width,)) for batch in batches]), counts


def _is_empty_list(row: Any, stacked: bool) -> bool:
    return (isinstance(row, list) or not stacked) and len(row) == 0


def _width(counts: Counts, limit: int | None, what: str) -> int:
    if limit is None:
        return max(counts)
    if max(counts) > limit:
        raise SpecError(f"there are {max(counts)} {what}, but the spec has room for {limit}")
    return limit


def _encode_row(spec: TensorSpec, row: Any, stacked: bool) -> Any:
    if row is None:
        return spec.zero((0,))
    if stacked:
        return encode_child(spec, row, batch_dims=1)
    return collate([encode_one_item(spec, item) for item in row])


def _are_alike(parts: list[Any], stacked: bool) -> bool:
    """Whether items, or batches of them, can be joined without a change of dtype or shape."""
    first = parts[0]
    if len(set(map(type, parts))) > 1:
        return False
    if type(first) in (bool, int, float) or isinstance(first, (np.number, np.bool_)):
        return not stacked
    if type(first) not in (np.ndarray, Tensor) or len({(x.dtype, x.ndim) for x in parts}) > 1:
        return False
    item_dims = slice(int(stacked), None)
    return first.ndim >= stacked and len({x.shape[item_dims] for x in parts}) == 1


def _joined(parts: list[Any], stacked: bool) -> Any:
    """Like items, or batches of them, as one batch."""
    if isinstance(parts[0], Tensor):
        return torch.cat(parts) if stacked else torch.stack(parts)
    if stacked:
        return np.concatenate(parts)
    if isinstance(parts[0], (np.ndarray, np.generic)):
        return np.array(parts)
    return parts  # NumPy alone could round large integers


def _spread(items: Tensor, counts: Counts, width: int) -> Tensor:
    """The items of all rows, each in its row's first slots."""
    slots = torch.from_numpy(np.flatnonzero(np.arange(width) < np.array(counts)[:, None]))
    wide = widen(items)
    padded = wide.new_zeros((len(counts) * width, *items.shape[1:]))
    padded.index_copy_(0, slots.to(items.device), wide)
    return padded.view(len(counts), width, *items.shape[1:]).to(items.dtype)


def _common_keys(spec: TensorSpec, parts: list[Any]) -> dict[str, Any]:
    """Where the parts have each entry of a Composite or a Tuple, if all have just those."""
    if not isinstance(spec, (Composite, Tuple)) or spec.shape:
        return {}
    specs = spec._known_entries()
    if any(child._describes_nothing() for child in specs.values()):
        return {}
    if all(type(part) is dict and part.keys() == specs.keys() for part in parts):
        return {name: name for name in specs}
    positions = spec._positions()
    if all(type(part) is tuple and len(part) == len(positions) for part in parts):
        return {name: int(name) for name in positions}
    return {}


def _encode_columns(
    spec: Any, rows: list[Any], keys: dict[str, Any], limit: int | None, what: str, stacked: bool
) -> tuple[Any, Counts]:
    """`encode_rows` for a tree, entry by entry."""

    def encode(name: str, child: TensorSpec) -> tuple[Any, Counts]:
        key = keys[name]
        if stacked:
            column = [None if row is None else row[key] for row in rows]
        else:
            column = [None if row is None else [item[key] for item in row] for row in rows]
        return encode_rows(child, column, limit, what, stacked)

    results = map_entries(spec._entries(), encode)
    counts, *others = (counts for _, counts in results.values())
    if any(other != counts for other in others):
        raise SpecError(f"the entries have different numbers of {what}")
    entries = {name: value for name, (value, _) in results.items()}
    return spec._assemble(entries, (len(rows), _width(counts, limit, what))), counts


def read_count(val: Any, name: str, key: str) -> int:
    """The count `name` of one value, for which the entry `key` must have enough slots."""
    count, width = int(nested.entry(val, name)), dim_size(nested.entry(val, key), 0)
    if count < 0 or (width is not None and count > width):
        raise SpecError(f"{name} is {count}, but {key} has {width} slots; project the value first")
    return count


def decode_items(spec: TensorSpec, items: Any, count: int, safe: bool | None) -> Any:
    """The first `count` items of one row, as one batch of outside data."""
    batch = nested.take(items, slice(count)) if count else spec.zero((0,))
    return child_to_numpy(spec, batch, safe=safe)
