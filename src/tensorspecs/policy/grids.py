"""The categories of a discrete spec as a table, with a row for each group in an event.

Features, logits and masks hold the groups side by side in one dim. Groups that are smaller than the
largest are padded in the table, so that one operation serves all of them.
"""

import math
from abc import ABC, abstractmethod
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from tensorspecs.core.dtypes import widen
from tensorspecs.core.errors import SpecError
from tensorspecs.core.shapes import Shape, expands_to
from tensorspecs.kinds import Categorical, MultiCategorical, OneHot
from tensorspecs.kinds.discrete import Discrete
from tensorspecs.kinds.indexed import Indexed
from tensorspecs.kinds.masking import Groups

S = TypeVar("S", bound=Discrete)
N = TypeVar("N", bound=Indexed)


class Grid(ABC, Generic[S]):
    """The groups of a spec in its last dims, which are `event`."""

    def __init__(self, spec: S, event: Shape) -> None:
        self.spec, self.event = spec, event
        #: How the groups are arranged in an event, and how many there are.
        self.shape = tuple(spec._index_shape(self.event))
        self.count = math.prod(self.shape)
        #: The size of the smallest and of the largest group, and of all of them together.
        self.fewest, self.most, self.width = self._measure()

    # What a kind's grid writes

    @abstractmethod
    def _measure(self) -> tuple[int, int, int]:
        """`fewest`, `most` and `width`, as Python ints in compiled code too."""

    def _sizes(self, device: torch.device) -> Tensor:
        """The size of each group, broadcasting to `shape`."""
        return torch.full((), self.most, device=device)

    @abstractmethod
    def indices(self, x: Tensor) -> Tensor:
        """For each group of a value, the index of its category, or -1 if it is none."""

    # What follows

    def groups(self, device: torch.device) -> Groups:
        """Where the groups lie when they are side by side."""
        return Groups.of(self._sizes(device).expand(self.shape).reshape(self.count))

    def spread(self, flat: Tensor, fill: float) -> Tensor:
        """The table of groups that lie side by side."""
        if self.fewest == self.most:
            return flat.reshape(*flat.shape[:-1], self.count, self.most)
        sizes, offsets = self.groups(flat.device)
        columns = torch.arange(self.most, device=flat.device)
        table = flat[..., (offsets[:, None] + columns).clamp(max=self.width - 1)]
        return table.masked_fill(columns >= sizes[:, None], fill)

    def allowed(self, mask: Any, flat: Tensor) -> Tensor | None:
        """The table of what the given and the stored mask allow in the rows of `flat`, if any."""
        spec = self.spec
        if mask is None and spec._mask is None:
            return None
        flags, batch = spec._allowed(mask, flat.device), flat.shape[:-1]
        full = (*batch, *self.event[: len(self.event) - spec._event_dims], *spec._mask_tail())
        if not expands_to(flags.shape, full):
            raise SpecError(f"the mask has shape {tuple(flags.shape)}, but this call needs {full}")
        return self.spread(flags.expand(full).reshape(*batch, self.width), False)

    def unflatten(self, per_group: Tensor) -> Tensor:
        """Something of each group, arranged as the groups are in an event."""
        return per_group.reshape((*per_group.shape[:-1], *self.shape))

    def values(self, index: Tensor) -> Tensor:
        """The inverse of `indices`."""
        return self.spec._values(self.unflatten(index))

    def require_members(self) -> None:
        """Raise if some group has no category to choose."""
        if not self.fewest:
            raise self.spec._no_categories()


class NumberGrid(Grid[N]):
    """Each element of a value is the number of a category."""

    def _nearest(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """For each group, the index of the nearest category, and whether the value is that one."""
        index, first = self.spec._indices(x), self.spec._first(x.device)
        exact = (index + first if isinstance(first, Tensor) or first else index) == widen(x)
        size = (*x.shape[: x.ndim - len(self.event)], self.count)
        return index.reshape(size), exact.reshape(size)

    def indices(self, x: Tensor) -> Tensor:
        index, exact = self._nearest(x)
        return torch.where(exact, index, -1)

    def one_hots(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        """The one-hots of the groups, side by side. What is no category gets only zeros."""
        index, exact = self._nearest(x)
        columns = index if self.count == 1 else index + self.groups(x.device).offsets
        ones = exact.to(dtype)
        return ones.new_zeros((*index.shape[:-1], self.width)).scatter_add_(-1, columns, ones)


class CategoricalGrid(NumberGrid[Categorical]):
    """Each element is a group of `n` categories."""

    def _measure(self) -> tuple[int, int, int]:
        n = self.spec._mask_tail()[-1]
        if n < 0:
            raise SpecError("a Categorical with n=-1 has no fixed size; call set_provisional_n(n)")
        return n, n, n * self.count


class MultiCategoricalGrid(NumberGrid[MultiCategorical]):
    """Each element is a group of as many categories as `nvec` says."""

    def _measure(self) -> tuple[int, int, int]:
        ndim, count, total, fewest, most = self.spec._tally
        if ndim > len(self.event):
            raise SpecError(
                "nvec differs along a batch dim, so the rows have no common layout; "
                f"pass batch_dims={self.spec.ndim - ndim}, or index the spec"
            )
        return fewest, most, total * (self.count // max(count, 1))

    def _sizes(self, device: torch.device) -> Tensor:
        nvec = self.spec._param("nvec", device)  # in compiled code it may have the batch dims
        return nvec[(0,) * max(nvec.ndim - len(self.event), 0)]


class OneHotGrid(Grid[OneHot]):
    """The groups lie side by side in the last dim already."""

    def _measure(self) -> tuple[int, int, int]:
        sizes = self.spec._group_sizes() or [1]
        return min(sizes), max(sizes), math.prod(self.event)

    def _sizes(self, device: torch.device) -> Tensor:
        groups = self.spec._groups(device)
        return super()._sizes(device) if groups is None else groups.sizes

    def indices(self, x: Tensor) -> Tensor:
        flat = widen(x).reshape(*x.shape[: x.ndim - len(self.event)], self.width)
        table = self.spread(flat, 0)
        one_hot = ((table != 0).sum(-1) == 1) & (table == 1).any(-1)
        return table.argmax(-1).masked_fill(~one_hot, -1)
