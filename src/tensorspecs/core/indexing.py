"""Indexing as a shape operation, with the rules of `Tensor.__getitem__`."""

import itertools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tensorspecs.core.devices import HOST
from tensorspecs.core.dtypes import widen
from tensorspecs.core.errors import DimError, SpecError
from tensorspecs.core.reshaping import Part, Reshaping, Split
from tensorspecs.core.shapes import Shape, broadcast

#: One dim's share of an index. `None` adds a dim; a bool adds one that counts as a tensor index.
Item = int | slice | Tensor | bool | None
ALL = slice(None)


class Index(Reshaping):
    """Selects from the leading dims. An ellipsis stops before the last `event_dims` dims."""

    def __init__(self, shape: Shape, index: Any, event_dims: int = 0) -> None:
        self.items = _items(shape, index, event_dims)
        self.old = tuple(shape[: sum(map(_takes_dim, self.items))])
        #: The old dim of each item; for an added dim, the old dim that follows it.
        self.dims = list(itertools.accumulate(map(_takes_dim, self.items), initial=0))[:-1]
        self.block: Shape = ()
        new: list[int] = []
        places: list[int] = []
        sources: list[int | None] = []
        pickers = []
        for item, dim in zip(self.items, self.dims, strict=True):
            if item is None:
                new.append(1)
                sources.append(None)
            elif isinstance(item, slice):
                new.append(_length(item, shape[dim]))
                sources.append(dim)
            elif isinstance(item, bool | Tensor):
                self.block = _joint(self.block, (+item,) if isinstance(item, bool) else item.shape)
                places.append(len(new))
                pickers.append(None if isinstance(item, bool) else dim)
        # The dims of tensor indices stay in place if these are neighbours, and else go first.
        self.block_at = at = places[0] if len(set(places)) == 1 else 0
        single = len(pickers) == len(self.block) == 1
        sources[at:at] = pickers if single else [None] * len(self.block)
        self.new, self.sources = (*new[:at], *self.block, *new[at:]), sources

    def tensor(self, x: Tensor) -> Tensor:
        index: list[Any] = []
        dtype, x = x.dtype, x if x.dtype is torch.bool else widen(x)
        for item, dim in zip(self.items, self.dims, strict=True):
            if not _takes_dim(item):
                index.append(item)
            elif x.shape[dim] == 1:
                index.append(ALL if isinstance(item, slice) else item * 0)  # type: ignore[operator]
            elif isinstance(item, slice) and (item.step or 1) < 0:
                x, kept = x.flip(dim), range(x.shape[dim])[item]
                first = x.shape[dim] - 1 - kept.start
                index.append(slice(first, first - kept.step * len(kept), -kept.step))
            else:
                index.append(item)
        return x[tuple(index)].to(dtype)

    def split(self, dim: int, size: int) -> Split:
        missing = max(dim + 1 - len(self.old), 0)
        items = [*self.items, *[ALL] * missing]
        position = [i for i, item in enumerate(items) if _takes_dim(item)][dim]
        item = items.pop(position)
        if isinstance(item, int):
            return Split(0, (), [Part(item, tuple(items))])
        sides = items[:position], items[position:]
        parted = all(any(isinstance(own, Tensor | bool) for own in side) for side in sides)
        if isinstance(item, slice) and not parted:
            at = len(self.new) + missing - 1 if missing else self.sources.index(dim)
            members = range(size)[item]
            return Split(at, (len(members),), [Part(i, tuple(items)) for i in members])
        # What is left is one plain index of the whole stack for each cell of the tensor indices.
        cells = itertools.product(*map(range, self.block))
        return Split(self.block_at, self.block, [Part(None, self._at(cell)) for cell in cells])

    def _at(self, cell: Shape) -> tuple[Item, ...]:
        return tuple(
            int(item.expand(self.block)[cell]) if isinstance(item, Tensor) else item
            for item in self.items
            if not isinstance(item, bool)
        )


def _takes_dim(item: Item) -> bool:
    return item is not None and not isinstance(item, bool)


def _joint(a: Shape, b: Shape) -> Shape:
    try:
        return broadcast(a, b)
    except SpecError as error:
        raise DimError(f"the tensors in an index must broadcast, but {error}") from None


def _length(item: slice, size: int) -> int:
    if size >= 0:
        return len(range(size)[item])
    if item != ALL:
        raise DimError("a dynamic dim has no fixed length to slice; use ':' for it")
    return size


def _items(shape: Shape, index: Any, event_dims: int) -> list[Item]:
    """The index with one item per dim, checked against the shape."""
    raw = [_read(item) for item in (index if isinstance(index, tuple) else (index,))]
    used = sum(_width(item) for item in raw)
    if used > len(shape) or sum(item is ... for item in raw) > 1:
        raise DimError(f"an index of {tuple(shape)} takes {len(shape)} dims and one '...' at most")
    items: list[Item] = []
    dim = 0
    for item in raw:
        width = max(len(shape) - event_dims - used, 0) if item is ... else _width(item)
        items += [ALL] * width if item is ... else _checked(item, shape[dim : dim + width])
        dim += width
    while items and isinstance(items[-1], slice) and items[-1] == ALL:
        items.pop()
    return items


def _read(item: Any) -> Any:
    if item is None or item is ... or isinstance(item, int | slice):
        return item
    if isinstance(item, list | tuple | range | np.ndarray | np.bool_):
        array = np.array(item)
        if array.dtype.kind in "biu" or not array.size:
            item = torch.from_numpy(array if array.dtype == bool else array.astype(np.int64))
    if isinstance(item, Tensor) and not item.is_floating_point():
        item = item.to(HOST, torch.bool if item.dtype in (torch.bool, torch.uint8) else torch.int64)
        return item if item.ndim else item.item()
    if hasattr(item, "__index__") and not isinstance(item, Tensor | np.ndarray):
        return item.__index__()
    raise DimError(f"cannot index with {item!r}; use ints, slices, None, '...' or arrays of ints")


def _width(item: Any) -> int:
    """How many dims the item takes."""
    if isinstance(item, Tensor) and item.dtype is torch.bool:
        return item.ndim
    return int(item is not ... and _takes_dim(item))


def _checked(item: Item, sizes: Shape) -> list[Item]:
    if isinstance(item, Tensor) and item.dtype is torch.bool:
        if any(size not in (-1, own) for size, own in zip(sizes, item.shape, strict=True)):
            raise DimError(f"a bool index of shape {tuple(item.shape)} does not fit {tuple(sizes)}")
        return list(item.nonzero(as_tuple=True))
    if sizes and sizes[0] >= 0 and isinstance(item, int | Tensor):
        ends = [item] if isinstance(item, int) else item.aminmax() if item.numel() else []
        for end in map(int, ends):
            if not -sizes[0] <= end < sizes[0]:
                raise DimError(f"index {end} is out of range for a dim of size {sizes[0]}")
    return [item]
