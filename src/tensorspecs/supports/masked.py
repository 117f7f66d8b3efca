"""The categories that a mask allows."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Generator, Tensor

from tensorspecs.core.call import EMPTY_ROW, Call
from tensorspecs.core.distribution import LeafDistribution
from tensorspecs.core.errors import SpecError, refuse_any
from tensorspecs.core.masks import misfit, unexpanded
from tensorspecs.core.report import Fault
from tensorspecs.core.shapes import Shape, broadcast, expands_to
from tensorspecs.core.support import Envelope, Support
from tensorspecs.core.tracing import derived
from tensorspecs.supports import masking
from tensorspecs.supports.masking import Picks, Ranks

if TYPE_CHECKING:
    from tensorspecs.supports.categories import Categories


class Masked(Support):
    """Categories under a mask that fits them. This is cheap to make, as each call may need one."""

    mask: Tensor
    categories: "Categories"

    def __init__(self, categories: "Categories", mask: Tensor) -> None:
        self.categories, self.mask = categories, mask
        self.kind, self.dtype, self.device = categories.kind, categories.dtype, categories.device
        self.shape, self.sample_shape = categories.shape, categories.sample_shape
        self.batch_ndim = categories.batch_ndim

    @derived
    def ranks(self) -> Ranks:
        """The index that finds the n-th allowed category."""
        return masking.ranks(unexpanded(self.mask), self.categories.groups)

    def restrict(self, mask: Any) -> "Masked":
        flags = self.categories.restrict(mask).mask
        if flags.shape[-1] != self.mask.shape[-1]:
            raise SpecError(
                f"the mask has {flags.shape[-1]} flags, "
                f"but the stored one has {self.mask.shape[-1]}"
            )
        both = unexpanded(flags) & self.mask
        return Masked(self.categories, both.expand(broadcast(flags.shape, self.mask.shape)))

    def draw(self, size: Shape, generator: Generator | None, fallback: Any = None) -> Tensor:
        categories, mask = self.categories, self.mask
        shape, rows = categories.index_shape(size), mask.shape[:-1]
        wants_few_kernels = not (mask.is_cpu or categories.side_by_side)
        if wants_few_kernels and mask.shape[-1] and expands_to(shape, rows):
            return self.values(masking.draw_from_rows(mask, generator), fallback)
        if not mask.is_contiguous():  # the ranks may be those of fewer rows
            shape = broadcast(shape, (*rows, 1) if categories.side_by_side else rows)
        return self.values(self.ranks.draw(shape, generator), fallback)

    def values(self, picks: Picks, fallback: Any) -> Tensor:
        """The value for indices, with the fallback in the groups that allow nothing."""
        return self._fill(self.categories.values(picks.indices), picks.empty, fallback)

    def fall_back(self, x: Tensor, fallback: Any) -> Tensor:
        return self._fill(x, self.ranks.empty, fallback)

    def _fill(self, x: Tensor, empty: Tensor | None, fallback: Any) -> Tensor:
        if empty is None or 0 in self.categories.index_shape(x.shape):
            return x
        if fallback is not None:
            return self.categories.with_fallback(x, empty, fallback)
        refuse_any(empty, EMPTY_ROW)
        return x

    def _suits(self, x: Tensor) -> bool:
        """Whether the rows of the mask broadcast over those of a value."""
        rows = self.categories.index_shape(x.shape)
        if self.categories.side_by_side:
            rows = rows[:-1]
        return expands_to(self.mask.shape[:-1], rows)

    def faults(self, x: Tensor) -> list[Fault]:
        return [*self.categories.faults(x), *self.mask_faults(x)]

    def mask_faults(self, x: Tensor) -> list[Fault]:
        categories, width = self.categories, self.mask.shape[-1]
        if not self._suits(x):
            return [Fault(None, misfit(x, self.mask))]
        if not (width and categories.summary.fewest):
            return []
        faults = [Fault(categories.forbidden(x, self.mask), "is forbidden by the mask")]
        if categories.summary.fewest < 0:  # only the mask knows how many categories there are
            first, most = categories.ends
            last = min(first + width - 1, most)
            faults.append(Fault(x > last, "is above {}", last))
        return faults

    @derived
    def quick_test(self) -> Callable[[Tensor], bool] | None:
        in_range, mask = self.categories.quick_test, self.mask
        if in_range is None or self.dtype is not torch.int64:
            return None
        start, groups = self.categories.first, self.categories.groups
        if isinstance(start, int) and start == 0:
            return lambda x: in_range(x) and bool(masking.allows(mask, groups, x).all())
        return lambda x: in_range(x) and bool(masking.allows(mask, groups, x - start).all())

    def nearest(self, x: Tensor, fallback: Any = None) -> Tensor:
        if not self._suits(x):
            raise SpecError(f"the value {misfit(x, self.mask)}")
        self.categories.require_members()
        return self.values(self.categories.nearest_allowed(x, self), fallback)

    def envelope(self) -> Envelope | None:
        envelope = self.categories.envelope()
        if envelope is None:
            return None
        return envelope._replace(exact=False)

    def feature_dim(self, row: Shape) -> int:
        return self.categories.feature_dim(row)

    def to_features(self, x: Tensor, row: Shape, dtype: torch.dtype) -> Tensor:
        return self.categories.to_features(x, row, dtype)

    def from_features(self, features: Tensor, row: Shape) -> Tensor:
        return self.categories.from_features(features, row, self.mask)

    def param_dim(self, row: Shape) -> int:
        return self.categories.param_dim(row)

    def distribution(self, params: Tensor, row: Shape, call: Call) -> LeafDistribution:
        return self.categories.distribution(params, row, call, self.mask)
