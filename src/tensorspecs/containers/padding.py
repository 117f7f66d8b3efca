"""Nested values of which only some slots count."""

import itertools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from tensorspecs.core.dtypes import saturate, widen
from tensorspecs.core.errors import SpecError
from tensorspecs.core.shapes import Shape
from tensorspecs.core.trees import (
    entry,
    is_batched_tree,
    is_non_tensor,
    is_tree,
    join,
    names_of,
    tensordict,
)
from tensorspecs.kinds.non_tensor import payloads, wrap, wrap_each


def is_ordered(data: Any) -> bool:
    """Whether outside data holds items by position, as a tuple, a list or an array does."""
    return isinstance(data, list | tuple) or (not is_tree(data) and getattr(data, "ndim", 0) > 0)


def first_slots(count: Tensor, width: int) -> Tensor:
    """Which of `width` slots are among the first `count`."""
    return torch.arange(width, device=count.device) < count[..., None]


def over(flags: Tensor, ndim: int) -> Tensor:
    """Flags of leading dims, made to broadcast over a tensor of `ndim` dims."""
    return flags[(..., *[None] * (ndim - flags.ndim))]


def slots_of(x: Any, dim: int) -> int | None:
    """The size of a leading dim of a value, unless it is a dict without any tensor."""
    if not isinstance(x, dict):
        return int(x.shape[dim])
    return next((n for part in x.values() if (n := slots_of(part, dim)) is not None), None)


def moved(x: Any, device: torch.device) -> Any:
    """A value on a device. Non-tensor data has nothing to move."""
    if not is_tree(x):
        return x.to(device) if isinstance(x, Tensor) else x
    if is_batched_tree(x) and x.device == device:
        return x
    if _is_lazy(x):
        return join([moved(member, device) for member in x.tensordicts], x.stack_dim)
    # `TensorDict.to` would wait for all work on the device.
    entries = {name: moved(entry(x, name), device) for name in names_of(x)}
    return tensordict(entries, x.shape, x.device and device) if is_batched_tree(x) else entries


def unwrapped(x: Any) -> Any:
    """A value with dicts, which are much quicker to index, in place of its dense TensorDicts."""
    if not is_tree(x) or _is_lazy(x):
        return x
    return {name: unwrapped(entry(x, name)) for name in names_of(x)}


def blend(live: Tensor, new: Any, old: Any = None) -> Any:
    """`new` in the live slots, and elsewhere `old`, or zeros."""
    if isinstance(new, Tensor):
        other = new.new_zeros(()) if old is None else saturate(old, new.dtype)
        return torch.where(over(live, new.ndim), widen(new), widen(other)).to(new.dtype)
    if is_non_tensor(new) and is_non_tensor(old) and new.shape == old.shape and new.numel():
        flags = over(live, new.ndim).expand(new.shape).flatten().tolist()
        cells = zip(flags, payloads(new), payloads(old), strict=True)
        return _rewrap((a if flag else b for flag, a, b in cells), new.shape, new.device)
    if not is_tree(new):
        return new
    if _is_lazy(new):
        dim = new.stack_dim
        pairs = itertools.zip_longest(
            new.tensordicts, old.unbind(dim) if is_batched_tree(old) else ()
        )
        return join([blend(live, *pair) for pair in pairs], dim)
    olds = {name: None if old is None else entry(old, name) for name in names_of(new)}
    return like(new, {name: blend(live, entry(new, name), own) for name, own in olds.items()})


def grow(x: Any, size: Shape) -> Any:
    """A value whose leading dims are padded to `size`."""
    if _is_lazy(x):
        return join([grow(member, size) for member in x.tensordicts], x.stack_dim)
    if is_tree(x):
        return like(x, {name: grow(entry(x, name), size) for name in names_of(x)}, size)
    full = (*size, *x.shape[len(size) :])
    if full == tuple(x.shape):
        return x
    if isinstance(x, Tensor):
        grown = x.new_zeros(full)
        grown[tuple(map(slice, x.shape))] = x
        return grown
    known = dict(zip(_cells(x.shape), payloads(x), strict=True))
    return _rewrap((known.get(cell, "") for cell in _cells(full)), full, x.device)


def collate(rows: list[Any]) -> Any:
    """Values along a new first dim, padded where some have fewer slots than others."""
    first = rows[0]
    for lazy in filter(_is_lazy, rows):
        columns = zip(*(row.unbind(lazy.stack_dim) for row in rows), strict=True)
        return join([collate(list(column)) for column in columns], lazy.stack_dim + 1)
    shapes = [getattr(row, "shape", ()) for row in rows]
    size = tuple(map(max, zip(*shapes, strict=True)))
    if not is_tree(first):
        return join([grow(row, size) for row in rows], 0)
    if any(set(names_of(row)) != set(names_of(first)) for row in rows):
        raise SpecError("the items differ in their keys")
    entries = {name: collate([entry(row, name) for row in rows]) for name in names_of(first)}
    return (
        tensordict(entries, (len(rows), *size), first.device) if is_batched_tree(first) else entries
    )


def like(tree: Any, entries: dict[str, Any], lead: Shape = ()) -> Any:
    """Other entries in the form of a tree, whose leading dims become `lead`."""
    if not is_batched_tree(tree):
        return entries
    return tensordict(entries, (*lead, *tree.shape[len(lead) :]), tree.device)


def _is_lazy(x: Any) -> bool:
    """Whether `x` is the value of unlike Composites, whose stack dim lies behind all slots."""
    return is_batched_tree(x) and hasattr(x, "tensordicts")


def _cells(shape: Shape) -> Iterable[Shape]:
    return itertools.product(*map(range, shape))


def _rewrap(flat: Iterable[Any], shape: Shape, device: torch.device | None) -> Any:
    return wrap_each((wrap(data, (), device) for data in flat).__next__, shape, device)
