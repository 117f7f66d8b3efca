"""The steps in which a tree's call works: single leaves, and bundles of like leaves.

A bundle lays its members side by side as one ordinary leaf, so that one call of torch serves all.
"""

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
from tensorspecs.core.distribution import split_copies
from tensorspecs.core.errors import Key
from tensorspecs.core.leaf import Leaf
from tensorspecs.core.shapes import Shape
from tensorspecs.core.support import Support
from tensorspecs.kinds import Binary, Bounded, MultiCategorical, MultiOneHot, Unbounded
from tensorspecs.supports.numbers import Bits, Numbers
from tensorspecs.supports.one_hots import OneHots
from tensorspecs.supports.range import FullRange, Range

#: A larger leaf gains nothing from being joined, and its parameters would be spelled out.
_MOST_ELEMENTS = 4096
#: How many joined leaves are kept for the bundles that begin with one leaf.
_MOST_CACHED = 8

#: Builds the joined leaf from its width, the joined `parameters`, its device and its dtype.
_JOINERS: dict[type, Callable[..., Leaf]] = {
    Range: lambda n, low, high, **like: Bounded(low, high, (n,), **like),
    FullRange: lambda n, *_, **like: Unbounded((n,), **like),
    Numbers: lambda n, sizes, starts, **like: MultiCategorical(sizes, start=starts, **like),
    Bits: lambda n, *_, **like: Binary(n, **like),
    OneHots: lambda n, sizes, starts, **like: MultiOneHot(sizes, start=starts, **like),
}

#: `unbind` into copies, in one kernel. Torch's annotations say that it returns nothing.
_unbind_copies: Any = torch.unbind_copy


def is_plain(spec: Any, batch_ndim: int) -> bool:
    """Whether a spec is a leaf whose support can answer for it, and then raises no error.

    That takes a built-in kind of fixed shape that has members, no stored mask and no overrides.
    """
    if not isinstance(spec, Leaf):
        return False
    support = spec._support_on(HOST)
    if type(support) not in _JOINERS or -1 in spec.shape or 0 in spec.shape:
        return False
    return batch_ndim <= support.batch_ndim and support.has_like_rows(spec.shape[batch_ndim:])


class Step:
    """What a call works on at once: a plain leaf, or a bundle of them."""

    spec: Any
    #: The dims of its value behind the root's.
    row: Shape
    members: "list[Entry]"
    _supports: dict[torch.device, Support]

    def support(self, device: torch.device) -> Support:
        """The values that it allows. An edit of its leaves ends the plan, and so this step."""
        support = self._supports.get(device)
        if support is None:
            support = self._supports[device] = self.spec._support_on(device)
        return support

    def gather(self, values: Sequence[Any]) -> Any:
        """Its value, from the values of all entries."""
        raise NotImplementedError

    def scatter(self, x: Any, values: list[Any]) -> None:
        """The inverse of `gather`."""
        raise NotImplementedError


class Entry(Step):
    """A spec in a tree, other than an opened inner tree. If it is plain, it can be a step.

    Args:
        spec: The spec.
        index: Its place in the plan's lists.
        node: The place of the node that holds it.
        key: Its names, from the root on.
    """

    def __init__(self, spec: Any, index: int, node: int, key: Key) -> None:
        self.spec, self.index, self.node, self.key, self.name = spec, index, node, key, key[-1]
        self._supports = {}

    @property
    def members(self) -> list["Entry"]:  # type: ignore[override]
        return [self]

    def family(self) -> tuple[Any, ...] | None:
        """What a plain leaf shares with those that it can be joined with; `None` if none can be."""
        support = self.spec._support_on(HOST)
        if math.prod(self.row) > _MOST_ELEMENTS or not support.is_same_in_all_rows(self.row):
            return None
        return type(support), self.spec.dtype, self.spec.device

    def gather(self, values: Sequence[Any]) -> Any:
        return values[self.index]

    def scatter(self, x: Any, values: list[Any]) -> None:
        values[self.index] = x


class Bundle(Step):
    """Plain leaves of one family, whose rows lie side by side in the last dim of `spec`."""

    def __init__(self, members: list[Entry]) -> None:
        self.members, self._supports = members, {}
        self.indices = [member.index for member in members]
        self.widths = [math.prod(member.row) for member in members]
        self.row = (sum(self.widths),)
        self._are_scalars = not any(member.row for member in members)
        #: The members that are no vectors, each with its place among all members.
        self._reshaped = [(i, m.row) for i, m in enumerate(members) if len(m.row) != 1]
        self._matrices = [(i, row) for i, row in self._reshaped if row]

    @cached_property
    def spec(self) -> Leaf:
        """The joined leaf. Clones share their leaves' caches, and so need not make it again."""
        first = self.members[0].spec
        key = len(self.members[0].row), *[member.spec._cache for member in self.members[1:]]
        known = first._cache.joined
        joined: Leaf | None = known.get(key)
        if joined is None:
            rows = [member.support(HOST).parameters(member.row) for member in self.members]
            parameters = [torch.cat(column) for column in zip(*rows, strict=True)]
            join = _JOINERS[type(first._support_on(HOST))]
            if len(known) >= _MOST_CACHED:
                known.clear()
            joined = join(self.row[0], *parameters, device=first.device, dtype=first.dtype)
            known[key] = joined
        return joined

    def gather(self, values: Sequence[Any]) -> Tensor:
        parts = [values[index] for index in self.indices]
        if self._are_scalars:
            return torch.stack(parts, -1)
        for i, row in self._reshaped:
            parts[i] = parts[i].flatten(-len(row)) if row else parts[i].unsqueeze(-1)
        return torch.cat(parts, -1)

    def scatter(self, x: Tensor, values: list[Any]) -> None:
        """The inverse of `gather`. The parts are contiguous, and share no storage."""
        if x.is_cpu and not x.requires_grad and x.dtype is not torch.bfloat16:
            # NumPy takes half of torch's time. `ascontiguousarray` would give a scalar a dim.
            cut: Any = np.ascontiguousarray if x.ndim > 1 else np.ndarray.copy
            arrays = map(cut, self._columns(x.numpy()))
            parts, reshaped = list(map(torch.from_numpy, arrays)), self._matrices
        elif self._are_scalars:
            parts, reshaped = _unbind_copies(x, -1), []
        else:
            parts, reshaped = list(split_copies(x, self.widths, -1)), self._reshaped
        for i, row in reshaped:
            parts[i] = parts[i].view((*x.shape[:-1], *row))
        for index, part in zip(self.indices, parts, strict=True):
            values[index] = part

    def clamp_each(self, values: list[Any]) -> bool:
        """Project the members' values on the host one by one, if a clamp is all that it takes.

        There a clamp costs less than cutting a member out of a joined result.

        Returns:
            Whether the values have been replaced by their projections.
        """
        limits = self._clamp_limits
        if limits is None or (self.spec.dtype.is_floating_point and has_nan(self.gather(values))):
            return False
        for index, low, high in limits:
            values[index] = values[index].clamp(low, high)
        return True

    @cached_property
    def _clamp_limits(self) -> list[tuple[int, Any, Any]] | None:
        """The place and the `clamp_limits` of each member, if all have some."""
        limits: list[Any] = [member.support(HOST).clamp_limits for member in self.members]
        if None in limits:
            return None
        return [(index, low, high) for index, (low, high) in zip(self.indices, limits, strict=True)]

    @cached_property
    def _columns(self) -> Callable[[Any], tuple[Any, ...]]:
        """Cuts a joined array into a view for each member, without the last dim for a scalar."""
        indices: list[Any] = []
        start = 0
        for member, width in zip(self.members, self.widths, strict=True):
            indices.append((..., slice(start, start + width) if member.row else start))
            start += width
        return itemgetter(*indices)


def bundled(leaves: list[Entry]) -> list[Step]:
    """Plain leaves as steps: a bundle for each family of several, and the others alone."""
    families: dict[Any, list[Entry]] = {}
    for leaf in leaves:
        families.setdefault(leaf.family() or leaf, []).append(leaf)
    return [Bundle(family) if len(family) > 1 else family[0] for family in families.values()]
