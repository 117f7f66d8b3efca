"""The support of Categorical, MultiCategorical and Binary: each element is a category's number."""

import math
from collections.abc import Callable
from operator import contains
from typing import Any

import torch
from torch import Generator, Tensor
from torch.compiler import is_compiling

from tensorspecs.core.arrays import as_tensor
from tensorspecs.core.call import Call
from tensorspecs.core.devices import HOST
from tensorspecs.core.dtypes import INTEGER_RANGES, dtype_name, saturate, widen
from tensorspecs.core.errors import SpecError
from tensorspecs.core.masks import as_mask, call_fallback, mask_fits, pair_flags
from tensorspecs.core.nested import MISSING
from tensorspecs.core.report import Fault
from tensorspecs.core.shapes import Shape, expands_to
from tensorspecs.core.support import Envelope, Support
from tensorspecs.core.tracing import derived, is_tracing, remembered
from tensorspecs.distributions.categorical import MaskedBernoulli
from tensorspecs.supports import masking, uniform
from tensorspecs.supports.categories import Categories
from tensorspecs.supports.comparisons import (
    FEW,
    RowTest,
    bounds_test,
    range_faults,
    range_test,
)
from tensorspecs.supports.grid import Grid
from tensorspecs.supports.masked import Masked
from tensorspecs.supports.masking import Picks

#: Up to this many categories, one-hots are looked up sooner than they are written.
_MOST_LOOKED_UP = 64


class Numbers(Categories):
    """Each element is one group, and holds the number of its category."""

    def index_shape(self, shape: Shape) -> Shape:
        return shape

    def values(self, indices: Tensor) -> Tensor:
        x = indices if self.starts_at_zero else indices + self.first
        if x.dtype is self.dtype:
            return x
        return x.to(self.dtype)

    @derived
    def starts_at_zero(self) -> bool:
        """Whether numbers are indices."""
        return isinstance(self.starts, int) and self.starts == 0

    @derived
    def holds_indices(self) -> bool:
        return self.starts_at_zero and self.dtype is torch.int64

    def nearest_indices(self, x: Tensor) -> Tensor:
        """The index of the category nearest to each element."""
        first, last = self.ends
        numbers = saturate(x, torch.int64).clamp(first, last)
        if not self.starts_at_zero:
            numbers = numbers - first
        return numbers

    def indices(self, x: Tensor, grid: Grid) -> Tensor:
        indices, is_category = self._read(x, grid)
        return torch.where(is_category, indices, -1)

    def _read(self, x: Tensor, grid: Grid) -> tuple[Tensor, Tensor]:
        """For each group, the index of the nearest category, and whether the value is that one."""
        indices = self.nearest_indices(x)
        is_category = (indices if self.starts_at_zero else indices + self.first) == widen(x)
        shape = (*x.shape[: x.ndim - len(grid.row)], grid.count)
        return indices.reshape(shape), is_category.reshape(shape)

    def columns(self, x: Tensor) -> Tensor:
        self.require_common_groups()
        columns, groups = x.long() - self.first, self.groups
        if groups is not None:
            return columns + groups.offsets
        if self.shape:
            return columns
        return columns[..., None]

    def draw(self, size: Shape, generator: Generator | None, fallback: Any = None) -> Tensor:
        summary, dtype, device = self.summary, self.dtype, self.device
        if summary.fewest <= 0:
            self.require_known_size()
            if 0 not in size:
                self.require_members()
            return torch.zeros(size, dtype=dtype, device=device)
        narrow = summary.most <= uniform.MEDIUM
        if summary.ndim == 1 and narrow and device == HOST and not is_compiling():
            return self.values(self._digits.draw(size, generator))
        first, last = self.ends
        if type(first) is int:
            return uniform.integers(first, last, size, dtype, device, generator)
        if narrow:
            words = uniform.words(size, device, generator, summary.most)
            return self.values(words % self._sizes_tensor)
        return uniform.integers_between(first, last, size, False, generator).to(dtype)

    @derived
    def _digits(self) -> uniform.Digits:
        return uniform.Digits(self.sizes_in(self.shape[-1:]))

    def faults(self, x: Tensor) -> list[Fault]:
        if self.summary.fewest == 0:
            everywhere = torch.ones_like(x, dtype=torch.bool)
            return [Fault(everywhere, "is no category, as there are none")]
        faults = range_faults(x, *self.ends)
        if x.is_floating_point():
            faults.append(Fault(x.frac().abs() > 0, "is not a whole number"))
        return faults

    def holds(self, x: Tensor, batch_dims: int) -> Tensor:
        if self.summary.fewest == 0 or x.is_floating_point():
            return super().holds(x, batch_dims)
        return self._row_test(x, batch_dims)

    @derived
    def _row_test(self) -> RowTest:
        return RowTest(*self.ends)

    @derived
    def quick_test(self) -> Callable[[Tensor], bool] | None:
        if self.summary.fewest <= 0 or self.dtype.is_floating_point:
            return None
        first, last = self.ends
        if type(first) is int:
            return range_test(first, last)
        test = bounds_test(first, last)
        if len(self.shape) != 1 or not 0 <= self.shape[0] <= FEW:
            return test
        lows, highs = first.expand(self.shape).tolist(), last.expand(self.shape).tolist()
        ranges = [range(low, high + 1) for low, high in zip(lows, highs, strict=True)]

        def test_vector_or_batch(x: Tensor) -> bool:
            if x.ndim == 1:
                return all(map(contains, ranges, x.tolist()))
            return test(x)

        return test_vector_or_batch

    def nearest(self, x: Tensor, fallback: Any = None) -> Tensor:
        if x.numel():
            self.require_members()
        numbers = saturate(x, torch.int64).clamp(*self.ends)
        return numbers if self.dtype is torch.int64 else numbers.to(self.dtype)

    @derived
    def clamp_limits(self) -> tuple[Any, Any] | None:
        if self.dtype is not torch.int64:
            return None
        first, last = self.ends  # `clamp` takes tensors sooner than ints
        return torch.as_tensor(first, device=self.device), torch.as_tensor(last, device=self.device)

    def envelope(self) -> Envelope:
        return Envelope(*self.ends, integers=True, exact=self.summary.fewest != 0)

    def read_mask(self, mask: Any) -> Any:
        mask = super().read_mask(mask)
        if not self.side_by_side or len(self.shape) < 2 or mask is None:
            return mask
        flags, full = as_mask(mask), self.mask_shape
        varying_dims = max(self.summary.ndim, 1)
        if mask_fits(flags.shape, full):
            rows = (*[1] * len(full), *flags.shape)[-varying_dims:-1]
            if not expands_to(self._sizes_tensor.shape[-varying_dims:-1], rows):
                raise SpecError("nvec differs from row to row, so each row needs its own flags")
            return flags
        # MaskablePPO's flags of all groups in one row, which may leave out the spec's first dims.
        for dims in range(max(varying_dims, 2), len(full) + 1):
            row = self.shape[-dims:]
            if -1 in row or flags.shape[-1:] != (self.grid(row).width,):
                continue
            if mask_fits((*flags.shape[:-1], *full[-dims:]), full):
                return self.grid(row).as_mask(flags)
        return flags

    def forbidden(self, x: Tensor, mask: Tensor) -> Tensor:
        indices = self.nearest_indices(x).clamp(max=mask.shape[-1] - 1)
        is_category = indices + self.first == x
        return is_category & ~masking.allows(mask, self.groups, indices)

    def nearest_allowed(self, x: Tensor, masked: Masked) -> Picks:
        leans_up = x > x.round() if x.is_floating_point() else 0
        indices = self.nearest_indices(x).clamp(max=masked.mask.shape[-1] - 1)
        mask = masked.mask
        if not (self.side_by_side or mask.is_cpu) and mask.shape[:-1] == x.shape and mask.numel():
            return masking.nearest_in_rows(mask, indices, leans_up)
        return masked.ranks.nearest(indices, leans_up)

    def with_fallback(self, x: Tensor, empty: Tensor, fallback: Any) -> Tensor:
        x = widen(x)
        if isinstance(fallback, int):
            low, high = INTEGER_RANGES[self.dtype]
            if not low <= fallback <= high:
                raise SpecError(f"{dtype_name(self.dtype)} cannot hold the fallback {fallback}")
            return x.masked_fill(empty, fallback).to(self.dtype)
        fallback = call_fallback(as_tensor(fallback), self.dtype, x.shape)
        return torch.where(empty, self.on_device(fallback).to(x.dtype), x).to(self.dtype)

    # The features are one-hots. What is no category gets NaN, as zeros would pass unnoticed.

    def feature_dim(self, row: Shape) -> int:
        return Grid(self, row).width

    def to_features(self, x: Tensor, row: Shape, dtype: torch.dtype) -> Tensor:
        """Looked up if the groups are small, which takes the fewest kernels; else scattered."""
        if x.dtype is torch.int64 and not is_tracing():
            look_up = self._look_ups.get((row, dtype), MISSING)
            if look_up is MISSING:
                look_up = remembered(self._look_ups, (row, dtype), self._make_look_up, row, dtype)
            if look_up is not None:
                return look_up(x)  # type: ignore[no-any-return]
        grid = self.grid(row)
        self.require_members()
        offsets, owners = grid.one_hot_places
        if grid.has_index_values(x) and self.contains(x):  # no pass for NaN over the wide result
            flat = x if len(row) == 1 else x.reshape(*x.shape[: x.ndim - len(row)], grid.count)
            zeros = torch.zeros((*flat.shape[:-1], grid.width), dtype=dtype, device=HOST)
            return zeros.scatter_(-1, flat if grid.count == 1 else flat + offsets, 1)
        indices, is_category = self._read(x, grid)
        columns = indices if grid.count == 1 else indices + offsets
        ones = is_category.to(dtype)
        features = ones.new_zeros((*indices.shape[:-1], grid.width)).scatter_add_(-1, columns, ones)
        if grid.count > 1:
            is_category = is_category.index_select(-1, owners)
        return torch.where(is_category, features, math.nan)

    def _make_look_up(self, row: Shape, dtype: torch.dtype) -> "_LookUp | None":
        """`None` if its table or its padding would be large, or a start would overflow."""
        grid, starts = self.grid(row), torch.as_tensor(self.starts, device=HOST)
        self.require_members()
        is_small = grid.most <= _MOST_LOOKED_UP and 0 < grid.count * grid.most <= 4 * grid.width
        if is_small and starts.ndim <= len(row) and (starts.double().abs() < 2**62).all():
            return _LookUp(self, row, dtype)
        return None

    @derived
    def _look_ups(self) -> dict[tuple[Shape, torch.dtype], Any]:
        return {}

    def from_features(self, features: Tensor, row: Shape, mask: Tensor | None = None) -> Tensor:
        grid = Grid(self, row)
        self.require_members()
        scores = features if features.is_floating_point() else features.float()
        picks = masking.best(grid.spread(scores, -math.inf), grid.allowed(mask, scores), None)
        return grid.values(picks.indices)  # projection sees to the groups that allow nothing


class _LookUp:
    """The one-hots of small groups as lines of a table, which takes few kernels and no wait.

    Each size of group has a line for each category, between two lines of NaN for other numbers.
    """

    def __init__(self, numbers: Numbers, row: Shape, dtype: torch.dtype) -> None:
        grid, device = numbers.grid(row), numbers.device
        sizes = torch.as_tensor(numbers.sizes, device=HOST).expand(row)
        starts = torch.as_tensor(numbers.starts, device=HOST).expand(row)
        known, which = sizes.unique(return_inverse=True)
        identity = torch.eye(grid.most, dtype=dtype, device=HOST)
        pad = torch.nn.functional.pad
        lines = [pad(identity[:size], (0, 0, 1, 1), value=math.nan) for size in known.tolist()]
        first_lines = (known + 2).cumsum(0) - known - 1
        self._table = torch.cat(lines).to(device)
        self._limits = (starts - 1).to(device), (starts + sizes).to(device)
        self._shifts = (first_lines[which] - starts).to(device)
        self._ndim = len(row)
        #: The columns that are no padding, unless all are none.
        self._columns: Tensor | None = None
        if len(known) > 1:
            is_used = torch.arange(grid.most, device=HOST) < sizes[..., None]
            self._columns = is_used.flatten().nonzero()[:, 0].to(device)

    def __call__(self, x: Tensor) -> Tensor:
        lines = x.clamp(*self._limits).add_(self._shifts)
        features = torch.embedding(self._table, lines).flatten(-self._ndim - 1)
        return features if self._columns is None else features.index_select(-1, self._columns)


class Bits(Numbers):
    """Groups of two categories. A bit is its own feature, and has a single logit."""

    feature_dim = Support.feature_dim
    to_features = Support.to_features
    from_features = Categories.from_features

    def read_mask(self, mask: Any) -> Tensor:
        return pair_flags(mask, self.mask_shape)

    def param_dim(self, row: Shape) -> int:
        return math.prod(row)

    def distribution(
        self, params: Tensor, row: Shape, call: Call, mask: Tensor | None = None
    ) -> MaskedBernoulli:
        logits = torch.stack([torch.zeros_like(params), params], -1).flatten(-2)
        return MaskedBernoulli(self.grid(row), logits, mask, call)
