"""Like leaves of a tree, joined into one leaf so that one call of torch serves all of them."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tensorspecs.core.arrays import has_nan
from tensorspecs.core.devices import HOST
from tensorspecs.core.leaf import Leaf
from tensorspecs.core.shapes import Shape
from tensorspecs.kinds import Binary, Bounded, MultiCategorical, MultiOneHot, Unbounded
from tensorspecs.supports.numbers import Bits, Numbers
from tensorspecs.supports.one_hots import OneHots
from tensorspecs.supports.range import FullRange, Range

#: A larger leaf gains nothing from being joined, and its parameters would be spelled out.
_MOST_ELEMENTS = 4096

#: Builds the joined leaf from its width, the joined `parameters`, its device and its dtype.
_JOINERS: dict[type, Callable[..., Leaf]] = {
    Range: lambda n, low, high, **like: Bounded(low, high, (n,), **like),
    FullRange: lambda n, *_, **like: Unbounded((n,), **like),
    Numbers: lambda n, sizes, starts, **like: MultiCategorical(sizes, start=starts, **like),
    Bits: lambda n, *_, **like: Binary(n, **like),
    OneHots: lambda n, sizes, starts, **like: MultiOneHot(sizes, start=starts, **like),
}


def join_key(spec: Any, batch_ndim: int) -> tuple[Any, ...] | None:
    """What a spec shares with those that it can be joined with; `None` if it must run alone."""
    if not isinstance(spec, Leaf):
        return None
    support, row = spec._support_on(HOST), spec.shape[batch_ndim:]
    if type(support) not in _JOINERS or -1 in row or not 0 < math.prod(row) <= _MOST_ELEMENTS:
        return None
    if batch_ndim > support.batch_ndim or not support.is_same_in_all_rows(row):
        return None
    return type(support), spec.dtype, spec.device


class Single:
    """A slot of a plan that runs alone: a leaf, or a container that is no node.

    Args:
        spec: The spec.
        slot: Its place in the plan.
        row: Its dims behind the tree's.
    """

    is_joined = False

    def __init__(self, spec: Any, slot: int, row: Shape) -> None:
        self.spec, self.slots, self.row = spec, [slot], row
        self.is_leaf = isinstance(spec, Leaf)

    def gather(self, values: Sequence[Any]) -> Any:
        """The value of `spec`, from the values of all slots."""
        return values[self.slots[0]]

    def scatter(self, x: Any, values: list[Any]) -> None:
        """The inverse of `gather`."""
        values[self.slots[0]] = x


class Bundle:
    """Leaves with one `join_key`, whose rows lie side by side in the last dim of `spec`."""

    is_joined = is_leaf = True

    def __init__(self, members: list[Single]) -> None:
        self.members = members
        self.slots = [member.slots[0] for member in members]
        self.widths = [math.prod(member.row) for member in members]
        self.row = (sum(self.widths),)
        self._are_scalars = not any(member.row for member in members)
        #: The members that are no vectors, each with its place among all members.
        self._reshaped = [(i, m.row) for i, m in enumerate(members) if len(m.row) != 1]
        self._matrices = [(i, row) for i, row in self._reshaped if row]
        self._is_floating = members[0].spec.dtype.is_floating_point
        self._pick = itemgetter(*self.slots)

    def reuse(self, other: "Bundle") -> None:
        """Copy what a bundle of the same leaves in the same slots has worked out so far."""
        for name in ("spec", "_columns", "_clamp_limits"):
            if name in vars(other):
                vars(self)[name] = vars(other)[name]

    @cached_property
    def _columns(self) -> Callable[[Any], tuple[Any, ...]]:
        """Cuts a joined array into a view for each member."""
        indices: list[Any] = []
        start = 0
        for member, width in zip(self.members, self.widths, strict=True):
            if member.row:
                indices.append((..., slice(start, start + width)))
            else:
                indices.append((..., start))
            start += width
        return itemgetter(*indices)

    @cached_property
    def _clamp_limits(self) -> list[tuple[int, Any, Any]] | None:
        """The slot and the `clamp_limits` of each member that needs them, if all have some."""
        found = []
        for member in self.members:
            support = member.spec._support_on(HOST)
            if support.allows_all:
                continue
            if support.clamp_limits is None:
                return None
            low, high = support.clamp_limits
            found.append((member.slots[0], low, high))
        return found

    @cached_property
    def spec(self) -> Leaf:
        """The joined leaf, which has none of the tree's dims."""
        first = self.members[0].spec
        rows = [member.spec._support_on(HOST).parameters(member.row) for member in self.members]
        parameters = [torch.cat(column) for column in zip(*rows, strict=True)]
        join = _JOINERS[type(first._support_on(HOST))]
        return join(self.row[0], *parameters, device=first.device, dtype=first.dtype)

    def gather(self, values: Sequence[Any]) -> Tensor:
        """The value of `spec`, from the values of all slots."""
        parts = self._pick(values)
        if self._are_scalars:
            return torch.stack(parts, -1)
        if self._reshaped:
            parts = list(parts)
            for i, row in self._reshaped:
                parts[i] = parts[i].flatten(-len(row)) if row else parts[i].unsqueeze(-1)
        return torch.cat(parts, -1)

    def scatter(self, x: Tensor, values: list[Any]) -> None:
        """The inverse of `gather`. The parts are contiguous, and share no storage."""
        if x.is_cpu and x.dtype is not torch.bfloat16:  # NumPy copies small arrays sooner
            arrays = list(map(np.ndarray.copy, self._columns(x.numpy())))
            for i, row in self._matrices:
                arrays[i] = arrays[i].reshape(arrays[i].shape[:-1] + row)
            parts = list(map(torch.from_numpy, arrays))
        elif self._are_scalars:
            parts = list(torch.unbind_copy(x, -1))  # type: ignore[call-overload, func-returns-value]
        else:
            parts = list(torch.split_with_sizes_copy(x, self.widths, -1))  # type: ignore[call-overload, func-returns-value]
            for i, row in self._reshaped:
                parts[i] = parts[i].unflatten(-1, row) if row else parts[i].squeeze(-1)
        for slot, part in zip(self.slots, parts, strict=True):
            values[slot] = part

    def clamp_each(self, values: list[Any]) -> bool:
        """Project the members' values on the host one by one, if a clamp is all that it takes.

        There a clamp costs less than cutting a member out of a joined result.

        Returns:
            Whether the values have been replaced by their projections.
        """
        limits = self._clamp_limits
        if limits is None:
            return False
        if limits and self._is_floating and has_nan(self.gather(values)):  # a clamp would leave it
            return False
        for slot, low, high in limits:
            values[slot] = values[slot].clamp(low, high)
        return True


Step = Single | Bundle
