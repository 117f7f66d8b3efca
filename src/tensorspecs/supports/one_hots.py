"""The support of OneHot and MultiOneHot: the last dim has a single one for each group."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Generator, Tensor

from tensorspecs.core.arrays import as_int64, as_tensor
from tensorspecs.core.dtypes import widen
from tensorspecs.core.errors import CategoryError, SpecError, assert_none, refuse_any
from tensorspecs.core.report import Fault
from tensorspecs.core.shapes import Shape, expands_to
from tensorspecs.core.support import Envelope
from tensorspecs.core.tracing import derived, is_readable
from tensorspecs.supports import masking, uniform
from tensorspecs.supports.categories import Categories
from tensorspecs.supports.grid import Grid
from tensorspecs.supports.masked import Masked
from tensorspecs.supports.masking import Picks

#: Torch cannot scatter into these dtypes.
_SCATTER_IN = {torch.uint16: torch.int32, torch.uint32: torch.int32, torch.uint64: torch.int64}
#: Torch counts flags in a copy of 64-bit integers, which the host avoids for more than these.
_MANY_FLAGS = 2**18


class OneHots(Categories):
    """The last dim of a value is laid out as that of a mask."""

    def index_shape(self, shape: Shape) -> Shape:
        if self.side_by_side:
            return (*shape[:-1], self.summary.numel)
        return shape[:-1]

    def values(self, indices: Tensor) -> Tensor:
        return self._ones_at(self._columns_of(indices))

    def indices(self, x: Tensor, grid: Grid) -> Tensor:
        table = grid.spread(widen(x).reshape(*x.shape[: x.ndim - len(grid.row)], grid.width), 0)
        is_one_hot = ((table != 0).sum(-1) == 1) & (table == 1).any(-1)
        return table.argmax(-1).masked_fill(~is_one_hot, -1)

    def columns(self, x: Tensor) -> Tensor:
        return self._columns_of(masking.best(x, None, self.groups).indices)

    def _columns_of(self, indices: Tensor) -> Tensor:
        groups = self.groups
        if groups is None:
            return indices.unsqueeze(-1)
        return indices + groups.offsets

    def _ones_at(self, columns: Tensor) -> Tensor:
        if not self.shape[-1]:
            x = columns.new_zeros((*columns.shape[:-1], 0))
        else:
            size = (*columns.shape[:-1], self.shape[-1])
            x = columns.new_zeros(size=size, dtype=_SCATTER_IN.get(self.dtype, self.dtype))
            x = x.scatter(-1, columns, 1)
        if x.dtype is self.dtype:
            return x
        return x.to(self.dtype)

    def encode(self, numbers: Tensor) -> Tensor:
        """The one-hots of categories, which must be in range."""
        numbers = as_int64(numbers)
        first, last = self.ends
        outside = (numbers < first) | (numbers > last)
        try:
            refuse_any(outside, "element{} has no one-hot code")
        except SpecError:
            ends = torch.broadcast_tensors(as_tensor(first).cpu(), as_tensor(last).cpu())
            pairs = torch.stack(ends, -1).view(-1, 2).tolist()
            ranges = ", ".join(f"{low} to {high}" for low, high in pairs)
            value = numbers[outside][0].item()
            raise CategoryError(
                f"{value} has no one-hot code; the categories are {ranges}"
            ) from None
        return self.values(numbers - self.first)

    def decode(self, x: Tensor) -> Tensor:
        """The inverse of `encode`. Of scores, the highest wins."""
        self.require_winners(x)
        return masking.best(x, None, self.groups).indices + self.first

    def require_winners(self, x: Tensor) -> None:
        """Raise unless each group has a single highest element, as zeros and NaN have not."""
        if x.dtype is not torch.bool:
            x = widen(x.detach())
            highest = self._at_each_column(x.gather(-1, self.columns(x)))
            x = (x == highest) & (x == x).all(-1, keepdim=True)
        assert_none(
            ~self._is_one_hot(x),
            "the one-hot{} names no category, as no single element of it is the highest",
        )

    def draw(self, size: Shape, generator: Generator | None, fallback: Any = None) -> Tensor:
        if self.summary.fewest == 0:
            if 0 not in size[:-1]:
                self.require_members()
            return torch.zeros(size, dtype=self.dtype, device=self.device)
        groups = self.groups
        if groups is None:
            shape, last = (*size[:-1], 1), size[-1] - 1
            columns = uniform.integers(0, last, shape, torch.int64, self.device, generator)
        else:
            noise = uniform.words(self.index_shape(size), self.device, generator)
            columns = noise.remainder_(groups.sizes).add_(groups.offsets)
        return self._ones_at(columns)

    def faults(self, x: Tensor) -> list[Fault]:
        return [Fault(~self._is_one_hot(x), "is not one-hot")]

    def holds(self, x: Tensor, batch_dims: int) -> Tensor:
        rows = self._is_one_hot(x if x.dtype is torch.bool else widen(x))
        if rows.ndim > batch_dims:
            return rows.flatten(batch_dims).all(-1)
        return rows

    @derived
    def quick_test(self) -> Callable[[Tensor], bool] | None:
        if self.dtype is not torch.bool:
            return None
        return lambda x: bool(self.holds(x, 0))  # `faults` would be given a copy in int64

    def _is_one_hot(self, x: Tensor) -> Tensor:
        groups, is_bool = self.groups, x.dtype is torch.bool
        ones = x if is_bool else x == 1
        if is_readable(ones) and ones.numel() > _MANY_FLAGS:
            counts = masking.HostRanks(ones, groups).count
        elif groups is None:
            counts = ones.sum(-1)
        else:
            totals = torch.nn.functional.pad(ones, (1, 0)).cumsum(-1)
            counts = totals.index_select(-1, self._edges).diff()
        single = counts == 1 if groups is None else (counts == 1).all(-1)
        if is_bool:
            return single
        return single & (x == ones).all(-1)

    @derived
    def _edges(self) -> Tensor:
        """Where each group begins, and where the last one ends."""
        return torch.nn.functional.pad(self.sizes_in((self.summary.numel,)).cumsum(0), (1, 0))

    def nearest(self, x: Tensor, fallback: Any = None) -> Tensor:
        self.require_members()
        return self._ones_at(self.columns(x))

    def envelope(self) -> Envelope:
        return Envelope(0, 1, integers=True, exact=False)

    def forbidden(self, x: Tensor, mask: Tensor) -> Tensor:
        return ((x == 1) & ~mask).any(-1)

    def nearest_allowed(self, x: Tensor, masked: Masked) -> Picks:
        return masking.best(x, masked.mask, self.groups)

    def with_fallback(self, x: Tensor, empty: Tensor, fallback: Any) -> Tensor:
        index_shape, device = self.index_shape(x.shape), self.device
        given = fallback if isinstance(fallback, int) else as_tensor(fallback)
        if isinstance(given, int) or not self._is_one_hots(given, index_shape):
            numbers = given if isinstance(given, int) else self.on_device(as_int64(given))
            indices = torch.zeros(index_shape, dtype=torch.int64, device=device) + numbers
            columns = self._at_each_column(self._columns_of(indices - self.first))
            given = columns == torch.arange(self.shape[-1], device=device)
        empty = self._at_each_column(empty if self.side_by_side else empty[..., None])
        # ONNX Runtime has no Where for bools.
        return ((empty & self.on_device(given).bool()) | (~empty & x.bool())).to(self.dtype)

    def _is_one_hots(self, fallback: Tensor, index_shape: Shape) -> bool:
        """Whether a fallback is one-hots rather than categories. If both fit, its dtype tells."""
        as_one_hots = fallback.shape[-1:] == self.shape[-1:]
        as_categories = expands_to(fallback.shape, index_shape)
        if not (as_one_hots or as_categories):
            raise SpecError(f"a fallback of shape {tuple(fallback.shape)} does not fit the sample")
        return as_one_hots and (not as_categories or fallback.dtype in (self.dtype, torch.bool))

    def _at_each_column(self, per_group: Tensor) -> Tensor:
        """A last dim that runs over the groups, made to broadcast over that of a value."""
        if self._owners is None:
            return per_group
        return per_group[..., self._owners]

    @derived
    def _owners(self) -> Tensor | None:
        groups = self.groups
        if groups is None:
            return None
        return groups.owners(self.shape[-1])
