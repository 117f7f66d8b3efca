"""Shape operations as values, so that one of them can be applied to every part of a spec."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tensorspecs.core.errors import SpecError
from tensorspecs.core.shapes import Shape


class Cell(NamedTuple):
    """How to get one member of a reshaped stack.

    Attributes:
        member: The position of the old member to start from, or `None` for the entire stack.
        key: The index that is applied to it first.
        make_op: Gives the operation to apply next, from the shape after indexing.
    """

    member: int | None
    key: tuple[Any, ...] = ()
    make_op: Callable[[Shape], "ShapeOp"] | None = None


class Split(NamedTuple):
    """An operation on a stack, restated as operations on its members.

    The stack dim becomes the dims `sizes` at position `dim`. Their `cells` are in row-major
    order.
    """

    dim: int
    sizes: Shape
    cells: Sequence[Cell]


class ShapeOp(ABC):
    """Turns the leading dims `old` into `new`, and leaves all later dims alone."""

    old: Shape
    new: Shape
    #: For each new dim, the old dim that it continues, if there is one.
    sources: Sequence[int | None]

    def shape(self, shape: Shape) -> torch.Size:
        """The result for a shape that starts with `old`."""
        ndim = len(self.old)
        if ndim and shape[:ndim] != self.old:
            raise SpecError(f"the shape {tuple(shape)} no longer starts with {self.old}")
        return torch.Size((*self.new, *shape[ndim:]))

    @abstractmethod
    def tensor(self, x: Tensor) -> Tensor:
        """The result for a parameter, in which a dim of size 1 broadcasts."""

    @abstractmethod
    def split(self, dim: int, size: int) -> Split:
        """The operation on a stack of `size` members along `dim`."""


def _without(sizes: Shape, dim: int) -> Shape:
    return (*sizes[:dim], *sizes[dim + 1 :])


class Expand(ShapeOp):
    """New leading dims, and dims of size 1 that grow."""

    def __init__(self, shape: Shape, sizes: Shape) -> None:
        self.added = added = len(sizes) - len(shape)
        if added >= 0 and sizes[added:] == shape:  # only new dims, which is the usual case
            self.old, self.new, self.sources = (), tuple(sizes)[:added], (None,) * added
            return
        ndim = len(shape)
        if added >= 0:
            while shape[ndim - 1] == sizes[added + ndim - 1]:
                ndim -= 1
        self.old, self.new = tuple(shape[:ndim]), tuple(sizes[: added + ndim])
        pairs = zip(self.old, self.new[added:], strict=False)
        if added < 0 or any(old not in (1, new) and new != -1 for old, new in pairs):
            raise SpecError(
                f"cannot expand {tuple(shape)} to {tuple(sizes)}: "
                "new dims go in front, and only a dim of size 1 can grow"
            )
        self.sources = (None,) * added + tuple(range(ndim))

    def tensor(self, x: Tensor) -> Tensor:
        return x[(None,) * self.added]

    def split(self, dim: int, size: int) -> Split:
        new_dim = self.added + dim
        grown = self.new[new_dim] if new_dim < len(self.new) else size
        if grown == -1:
            raise SpecError("the dim along which specs are stacked cannot be dynamic")
        old, new = _without(self.old, dim), _without(self.new, new_dim)

        def for_member(shape: Shape) -> ShapeOp:
            # A dim that the stack leaves alone keeps the size that it has in this member.
            dims = zip(old, new[self.added :], shape, strict=False)
            sizes = [actual if before == after else after for before, after, actual in dims]
            return Expand(shape, (*new[: self.added], *sizes, *shape[len(old) :]))

        return Split(new_dim, (grown,), [Cell(i % size, (), for_member) for i in range(grown)])


class Group(NamedTuple):
    """Neighbouring dims, and the dims that hold the same elements afterwards."""

    old: Shape
    new: Shape


class Regroup(ShapeOp):
    """Merges, splits, adds or removes dims, and keeps the order of the elements."""

    def __init__(self, groups: Sequence[Group]) -> None:
        self.groups = [group for group in groups if group.old or group.new]
        while self.groups and self.groups[-1].old == self.groups[-1].new:
            self.groups.pop()
        self.old, self.new = (), ()
        sources: list[int | None] = []
        for old, new in self.groups:
            if old == new:
                sources += range(len(self.old), len(self.old) + len(old))
            elif -1 in old + new:
                raise SpecError(f"cannot turn {old} into {new}: a dynamic dim has no fixed size")
            else:
                sources += [None] * len(new)
            self.old += old
            self.new += new
        self.sources = sources

    @classmethod
    def replace(cls, shape: Shape, start: int, stop: int, sizes: Shape) -> "Regroup":
        """The dims from `start` up to `stop` become `sizes`."""
        return cls([*_unchanged(shape[:start]), Group(tuple(shape[start:stop]), tuple(sizes))])

    @classmethod
    def squeeze(cls, shape: Shape, dims: Sequence[int]) -> "Regroup":
        """Removes those of `dims` that have size 1."""
        groups = []
        for dim, size in enumerate(shape):
            if size == 1 and dim in dims:
                groups.append(Group((1,), ()))
            else:
                groups.append(Group((size,), (size,)))
        return cls(groups)

    @classmethod
    def reshape(cls, shape: Shape, sizes: Shape) -> "Regroup":
        """The smallest groups that lead from `shape` to `sizes`, pairing dims from the back."""
        old, new = list(shape), list(sizes if -1 in shape else infer(shape, sizes))
        groups: list[Group] = []
        while old or new:
            before, after = tuple(old[-1:]), tuple(new[-1:])
            # A dim of size 1 on one side only is a group by itself.
            if before != after and before == (1,):
                after = ()
            elif before != after and after == (1,):
                before = ()
            del old[len(old) - len(before) :], new[len(new) - len(after) :]
            while before != after and (old or new):
                if 0 not in before + after and math.prod(before) == math.prod(after):
                    break
                if old and (math.prod(before) < math.prod(after) or not new):
                    before = (old.pop(), *before)
                else:
                    after = (new.pop(), *after)
            if math.prod(before) != math.prod(after) and -1 not in before + after:
                raise SpecError(f"cannot reshape {tuple(shape)} to {sizes}: the sizes differ")
            groups.append(Group(before, after))
        return cls(groups[::-1])

    def tensor(self, x: Tensor) -> Tensor:
        before: list[int] = []
        after: list[int] = []
        for old, new in self.groups:
            actual = x.shape[len(before) : len(before) + len(old)]
            if old == new:
                old = new = tuple(actual)
            elif all(size == 1 for size in actual):
                old, new = (1,) * len(old), (1,) * len(new)
            before += old
            after += new
        rest = x.shape[len(before) :]
        return x.expand((*before, *rest)).reshape((*after, *rest))

    def split(self, dim: int, size: int) -> Split:
        groups = self.groups
        if dim >= len(self.old):
            groups = [*groups, *_unchanged((*[-1] * (dim - len(self.old)), size))]
        old_dim = new_dim = position = 0
        while old_dim + len(groups[position].old) <= dim:
            old_dim += len(groups[position].old)
            new_dim += len(groups[position].new)
            position += 1
        old, new = groups[position]

        def for_member(shape: Shape) -> ShapeOp:
            regrouped, start = [], 0
            for before, after in groups[:position] + groups[position + 1 :]:
                sizes = tuple(shape[start : start + len(before)])  # members may differ in these
                regrouped.append(Group(sizes, sizes if before == after else after))
                start += len(before)
            return Regroup(regrouped)

        # Dims that are merged with the stack dim are taken apart, one element at a time.
        offset, cells = dim - old_dim, []
        for index in itertools.product(*map(range, old)):
            key = (*[slice(None)] * old_dim, *_without(index, offset))
            cells.append(Cell(index[offset], key, for_member))
        return Split(new_dim, new, cells)


def _unchanged(shape: Shape) -> list[Group]:
    return [Group((size,), (size,)) for size in shape]


def infer(shape: Shape, sizes: Shape) -> Shape:
    """`sizes` with its one -1 worked out, so that it has as many elements as `shape`."""
    total, known = math.prod(shape), abs(math.prod(sizes))
    if sizes.count(-1) == 1 and known and total % known == 0:
        sizes = tuple(total // known if size == -1 else size for size in sizes)
    if math.prod(sizes) != total or min(sizes, default=0) < 0:
        raise SpecError(f"cannot arrange the {total} elements of {tuple(shape)} as {sizes}")
    return sizes
