"""Operations on nested values whose leading dims are slots, of which only some count."""

import itertools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from tensorspecs.core import nested
from tensorspecs.core.dtypes import saturate, widen
from tensorspecs.core.errors import SpecError
from tensorspecs.core.nested import entries_of, is_batched_tree, is_lazy, is_tree, join
from tensorspecs.core.shapes import Shape, align
from tensorspecs.kinds.non_tensor import payloads, wrap_all


def first_slots(count: Tensor, width: int) -> Tensor:
    """Which of `width` slots are among the first `count`."""
    return torch.arange(width, device=count.device) < count[..., None]


def dim_size(x: Any, dim: int) -> int | None:
    """The size of a leading dim of a value, or `None` for a dict without any tensor."""
    if not isinstance(x, dict):
        return int(x.shape[dim])
    sizes = (dim_size(value, dim) for value in x.values())
    return next((size for size in sizes if size is not None), None)


def move(x: Any, device: torch.device, copy: bool = False) -> Any:
    """The value on a device, with `copy` in new tensors. Non-tensor data has nothing to move."""
    if isinstance(x, Tensor):
        return x.to(device, copy=copy)
    if not is_tree(x) or (is_batched_tree(x) and x.device == device and not copy):
        return x
    if is_lazy(x):
        return join([move(member, device, copy) for member in x.tensordicts], x.stack_dim)
    # `TensorDict.to` would wait for all work on the device.
    entries = {name: move(value, device, copy) for name, value in entries_of(x).items()}
    if not is_batched_tree(x):
        return entries
    return nested.tensordict(entries, x.shape, None if x.device is None else device)


def blend(live: Tensor, new: Any, old: Any = None) -> Any:
    """`new` in the slots in which `live` is true, and elsewhere `old`, or zeros."""
    if isinstance(new, Tensor):
        if old is None and new.dtype is torch.bool:  # without a detour through int64
            return new & align(live, new.ndim)
        other = new.new_zeros(()) if old is None else saturate(old, new.dtype)
        return torch.where(align(live, new.ndim), widen(new), widen(other)).to(new.dtype)
    if all(map(nested.is_non_tensor, (new, old))) and new.shape == old.shape and new.numel():
        flags = align(live, new.ndim).expand(new.shape).flatten().tolist()
        elements = zip(flags, payloads(new), payloads(old), strict=True)
        return wrap_all((a if flag else b for flag, a, b in elements), new.shape, new.device)
    if not is_tree(new):
        return new
    if is_lazy(new):  # the stack dim of unlike Composites lies behind all slots
        old_members = old.unbind(new.stack_dim) if is_batched_tree(old) else ()
        pairs = itertools.zip_longest(new.tensordicts, old_members)
        return join([blend(live, *pair) for pair in pairs], new.stack_dim)
    entries = entries_of(new)
    for name, value in entries.items():
        entries[name] = blend(live, value, None if old is None else nested.entry(old, name))
    return with_entries(new, entries)


def pad_to(x: Any, size: Shape) -> Any:
    """The value with its leading dims padded to `size`, by zeros or empty strings."""
    if is_lazy(x):
        return join([pad_to(member, size) for member in x.tensordicts], x.stack_dim)
    if is_tree(x):
        return with_entries(x, {n: pad_to(value, size) for n, value in entries_of(x).items()}, size)
    shape = (*size, *x.shape[len(size) :])
    if shape == tuple(x.shape):
        return x
    if isinstance(x, Tensor):
        padded = x.new_zeros(shape)
        padded[tuple(map(slice, x.shape))] = x
        return padded
    by_index = dict(zip(_indices(x.shape), payloads(x), strict=True))
    return wrap_all((by_index.get(index, "") for index in _indices(shape)), shape, x.device)


def collate(rows: list[Any]) -> Any:
    """Values along a new first dim, padded where some have fewer slots than others."""
    first, lazy = rows[0], next(filter(is_lazy, rows), None)
    if lazy is not None:
        columns = zip(*(row.unbind(lazy.stack_dim) for row in rows), strict=True)
        return join([collate(list(column)) for column in columns], lazy.stack_dim + 1)
    shapes = [getattr(row, "shape", ()) for row in rows]
    size = tuple(map(max, zip(*shapes, strict=True)))
    if not is_tree(first):
        return join([pad_to(row, size) for row in rows], 0)
    rows = [entries_of(row) for row in rows]
    if any(row.keys() != rows[0].keys() for row in rows):
        raise SpecError("the items differ in their keys")
    entries = {name: collate([row[name] for row in rows]) for name in rows[0]}
    return with_entries(first, entries, (len(rows), *size))


def with_entries(tree: Any, entries: dict[str, Any], batch: Shape = ()) -> Any:
    """Other entries in the class of `tree`. `batch` replaces the first dims of its batch size."""
    if not is_batched_tree(tree):
        return entries
    return nested.tensordict(entries, (*batch, *tree.shape[len(batch) :]), tree.device)


def _indices(shape: Shape) -> Iterable[Shape]:
    return itertools.product(*map(range, shape))
