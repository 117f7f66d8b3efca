"""Indexing as a shape operation, with the rules of `Tensor.__getitem__`."""

import itertools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tensorspecs.core.devices import HOST
from tensorspecs.core.dtypes import widen
from tensorspecs.core.errors import DimError, SpecError
from tensorspecs.core.shape_ops import Cell, ShapeOp, Split
from tensorspecs.core.shapes import Shape, broadcast

#: One dim's share of an index. `None` adds a dim; a bool adds one that counts as a tensor index.
Item = int | slice | Tensor | bool | None
ALL = slice(None)


class Index(ShapeOp):
    """Selects from the leading dims. An ellipsis stops before the last `event_dims` dims."""

    def __init__(self, shape: Shape, index: Any, event_dims: int = 0) -> None:
        self.items = _normalize(shape, index, event_dims)
        self.old = tuple(shape[: sum(map(_takes_dim, self.items))])
        #: The old dim of each item; for an added dim, the old dim that follows it.
        self.dims = list(itertools.accumulate(map(_takes_dim, self.items), initial=0))[:-1]
        #: The shape to which the tensor indices broadcast.
        self.block: Shape = ()
        new: list[int] = []
        positions: list[int] = []
        sources: list[int | None] = []
        indexed_dims: list[int | None] = []
        for item, dim in zip(self.items, self.dims, strict=True):
            if item is None:
                new.append(1)
                sources.append(None)
            elif isinstance(item, slice):
                new.append(_slice_length(item, shape[dim]))
                sources.append(dim)
            elif isinstance(item, bool):
                self.block = _broadcast_indices(self.block, (int(item),))
                positions.append(len(new))
                indexed_dims.append(None)
            elif isinstance(item, Tensor):
                self.block = _broadcast_indices(self.block, item.shape)
                positions.append(len(new))
                indexed_dims.append(dim)
        # The dims of tensor indices stay in place if these are neighbours, and else go first.
        self.block_dim = at = positions[0] if len(set(positions)) == 1 else 0
        if len(indexed_dims) == len(self.block) == 1:  # one vector, whose dim continues an old one
            sources.insert(at, indexed_dims[0])
        else:
            sources[at:at] = [None] * len(self.block)
        self.new, self.sources = (*new[:at], *self.block, *new[at:]), sources

    def tensor(self, x: Tensor) -> Tensor:
        index: list[Any] = []
        dtype = x.dtype
        if dtype is not torch.bool:
            x = widen(x)
        for item, dim in zip(self.items, self.dims, strict=True):
            if not _takes_dim(item):
                index.append(item)
            elif x.shape[dim] == 1:  # the parameter broadcasts along this dim
                index.append(ALL if isinstance(item, slice) else item * 0)  # type: ignore[operator]
            elif isinstance(item, slice) and (item.step or 1) < 0:  # torch cannot slice backwards
                x, selected = x.flip(dim), range(x.shape[dim])[item]
                first = x.shape[dim] - 1 - selected.start
                index.append(slice(first, first - selected.step * len(selected), -selected.step))
            else:
                index.append(item)
        return x[tuple(index)].to(dtype)

    def split(self, dim: int, size: int) -> Split:
        missing = max(dim + 1 - len(self.old), 0)
        items = [*self.items, *[ALL] * missing]
        position = [i for i, item in enumerate(items) if _takes_dim(item)][dim]
        item = items.pop(position)
        if isinstance(item, int):
            return Split(0, (), [Cell(item, tuple(items))])
        # A slice between two tensor indices sends their dims to the front, unlike in a member.
        is_tensor = [isinstance(other, (Tensor, bool)) for other in items]
        separates_tensors = any(is_tensor[:position]) and any(is_tensor[position:])
        if isinstance(item, slice) and not separates_tensors:
            new_dim = len(self.new) + missing - 1 if missing else self.sources.index(dim)
            members = range(size)[item]
            return Split(new_dim, (len(members),), [Cell(i, tuple(items)) for i in members])
        # What is left is one plain index of the entire stack for each cell of the tensor indices.
        indices = itertools.product(*map(range, self.block))
        cells = [Cell(None, self._items_for_cell(index)) for index in indices]
        return Split(self.block_dim, self.block, cells)

    def _items_for_cell(self, cell: Shape) -> tuple[Item, ...]:
        """The index with each tensor replaced by its element at `cell`."""
        return tuple(
            int(item.expand(self.block)[cell]) if isinstance(item, Tensor) else item
            for item in self.items
            if not isinstance(item, bool)
        )


def selects_all(item: object) -> bool:
    """Whether an item of an index is `:`."""
    return isinstance(item, slice) and item == ALL


def _takes_dim(item: Item) -> bool:
    return item is not None and not isinstance(item, bool)


def _broadcast_indices(a: Shape, b: Shape) -> Shape:
    try:
        return broadcast(a, b)
    except SpecError as error:
        raise DimError(f"the tensors in an index must broadcast, but {error}") from None


def _slice_length(item: slice, size: int) -> int:
    if size >= 0:
        return len(range(size)[item])
    if item != ALL:
        raise DimError("a dynamic dim has no fixed length to slice; use ':' for it")
    return size


def _normalize(shape: Shape, index: Any, event_dims: int) -> list[Item]:
    """The index with one item per dim, checked against the shape."""
    if not isinstance(index, tuple):
        index = (index,)
    raw = [_read_item(item) for item in index]
    used = sum(_dims_taken(item) for item in raw)
    if used > len(shape) or sum(item is ... for item in raw) > 1:
        raise DimError(f"an index of {tuple(shape)} takes {len(shape)} dims and one '...' at most")
    items: list[Item] = []
    dim = 0
    for item in raw:
        if item is ...:
            width = max(len(shape) - event_dims - used, 0)
            items += [ALL] * width
        else:
            width = _dims_taken(item)
            items += _check_item(item, shape[dim : dim + width])
        dim += width
    while items and selects_all(items[-1]):
        items.pop()
    return items


def _read_item(item: Any) -> Any:
    """An item as a Python value, or as a bool or int64 tensor on the host."""
    if item is None or item is ... or isinstance(item, (int, slice)):
        return item
    if isinstance(item, (list, tuple, range, np.ndarray, np.bool_)):
        array = np.array(item)
        if array.dtype.kind in "biu" or not array.size:
            item = torch.from_numpy(array if array.dtype == bool else array.astype(np.int64))
    if isinstance(item, Tensor) and not item.is_floating_point():
        is_flags = item.dtype in (torch.bool, torch.uint8)
        item = item.to(HOST, torch.bool if is_flags else torch.int64)
        if item.ndim:
            return item
        return item.item()
    if hasattr(item, "__index__") and not isinstance(item, (Tensor, np.ndarray)):
        return item.__index__()
    raise DimError(f"cannot index with {item!r}; use ints, slices, None, '...' or arrays of ints")


def _dims_taken(item: Any) -> int:
    """How many dims the item takes."""
    if isinstance(item, Tensor) and item.dtype is torch.bool:
        return item.ndim
    return int(item is not ... and _takes_dim(item))


def _check_item(item: Item, sizes: Shape) -> list[Item]:
    """Check an item against the sizes of its dims. A bool tensor becomes one index per dim."""
    if isinstance(item, Tensor) and item.dtype is torch.bool:
        if any(size not in (-1, given) for size, given in zip(sizes, item.shape, strict=True)):
            raise DimError(f"a bool index of shape {tuple(item.shape)} does not fit {tuple(sizes)}")
        return list(item.nonzero(as_tuple=True))
    if sizes and sizes[0] >= 0 and isinstance(item, (int, Tensor)):
        ends: Any = [item]
        if isinstance(item, Tensor):
            ends = item.aminmax() if item.numel() else []
        for end in map(int, ends):
            if not -sizes[0] <= end < sizes[0]:
                raise DimError(f"index {end} is out of range for a dim of size {sizes[0]}")
    return [item]
