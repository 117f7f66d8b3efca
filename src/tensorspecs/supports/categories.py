"""What the supports of the discrete kinds share: a value picks one category in each group.

A category has an *index* in its group, which counts from 0, and a *number*, which counts from the
group's start. `Numbers` and `OneHots` are the two ways to write indices as a value.
"""

import math
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from tensorspecs.core.arrays import flat
from tensorspecs.core.call import Call
from tensorspecs.core.devices import HOST
from tensorspecs.core.dtypes import INTEGER_RANGES, dtype_name, widen
from tensorspecs.core.errors import SpecError, refuse_any
from tensorspecs.core.leaf import Leaf
from tensorspecs.core.masks import call_mask, is_grouped, join_groups
from tensorspecs.core.shapes import Shape, broadcast, ends_with
from tensorspecs.core.support import Support
from tensorspecs.core.tracing import derived, is_readable, is_tracing, remembered
from tensorspecs.distributions.categorical import MaskedCategorical
from tensorspecs.supports.counting import check_countable
from tensorspecs.supports.grid import Grid
from tensorspecs.supports.masked import Masked
from tensorspecs.supports.masking import Groups, Picks

#: Something of each group: one int for all, one for each along the last dim, or a host tensor.
PerGroup = int | tuple[int, ...] | Tensor
_MOST_CACHED_FALLBACKS = 16


class SizeSummary(NamedTuple):
    """The sizes of the groups in plain numbers, as compiled code cannot read them off a tensor."""

    ndim: int
    numel: int
    total: int
    fewest: int
    most: int
    #: How many sizes lie along the last dim, and their greatest sum.
    columns: int
    widest: int

    @classmethod
    def of(cls, sizes: PerGroup) -> "SizeSummary":
        """The summary of sizes that are as small as they broadcast."""
        if isinstance(sizes, int):
            return SizeSummary(0, 1, sizes, sizes, sizes, 1, sizes)
        ndim, columns = 1, len(sizes)
        if isinstance(sizes, Tensor):
            ndim, columns, sizes = sizes.ndim, sizes.shape[-1], tuple(sizes.flatten().tolist())
        if not sizes:
            return SizeSummary(ndim, 0, 0, 1, 1, 1, 0)
        widest = max([sum(sizes[i : i + columns]) for i in range(0, len(sizes), columns)])
        return SizeSummary(ndim, len(sizes), sum(sizes), min(sizes), max(sizes), columns, widest)


class Categories(Support, ABC):
    """One category from each group, with nothing forbidden.

    Args:
        leaf: The spec.
        device: The device.
        sizes: How many categories each group has; -1 if only a mask can tell.
        starts: The number of each group's first category.
        side_by_side: Whether the last dim of a mask has the flags of several groups. If so, the
            last dim of the indices runs over those groups.
        summary: That of `sizes`, if it is known already.
    """

    def __init__(
        self,
        leaf: Leaf,
        device: torch.device,
        sizes: PerGroup,
        starts: PerGroup,
        side_by_side: bool = False,
        summary: SizeSummary | None = None,
    ) -> None:
        super().__init__(leaf, device)
        self.sizes, self.starts, self.side_by_side = sizes, starts, side_by_side
        self.summary = summary or SizeSummary.of(sizes)
        self._grids: dict[Shape, Grid] = {}

    @property
    def categories(self) -> "Categories":
        return self

    def signature(self) -> tuple[Any, ...]:
        return *super().signature(), self.sizes, self.starts

    # How indices are written as a value

    @derived
    def holds_indices(self) -> bool:
        """Whether a value is its own indices, in int64."""
        return False

    @abstractmethod
    def index_shape(self, shape: Shape) -> Shape:
        """The shape of the indices of a value of this shape."""

    @abstractmethod
    def values(self, indices: Tensor) -> Tensor:
        """The value that stands for indices."""

    @abstractmethod
    def indices(self, x: Tensor, grid: Grid) -> Tensor:
        """The inverse of `values`, with the grid's groups along one dim. A non-member gives -1."""

    @abstractmethod
    def columns(self, x: Tensor) -> Tensor:
        """The places of a member's categories in the last dim of a mask, along a last dim."""

    @abstractmethod
    def forbidden(self, x: Tensor, mask: Tensor) -> Tensor:
        """Where a value has a category that the mask does not allow."""

    @abstractmethod
    def nearest_allowed(self, x: Tensor, masked: Masked) -> Picks:
        """The indices of the nearest value that the mask allows."""

    @abstractmethod
    def with_fallback(self, x: Tensor, empty: Tensor, fallback: Any) -> Tensor:
        """The value with the fallback in the groups that are `empty`."""

    # The groups

    @derived
    def first(self) -> Tensor | int:
        """`starts` on the device."""
        if isinstance(self.starts, int):
            return self.starts
        return self._starts_tensor

    @derived
    def ends(self) -> tuple[Any, Any]:
        """The first and the last number of each group: two ints, or two int64 tensors."""
        if not (isinstance(self.starts, int) and isinstance(self.sizes, int)):
            first = self._starts_tensor
            return first, first + (self._sizes_tensor - 1)
        if self.sizes < 0:
            return self.starts, int(INTEGER_RANGES[self.dtype][1])
        return self.starts, self.starts + self.sizes - 1

    @derived
    def groups(self) -> Groups | None:
        """Where the groups lie in the last dim of a mask, or `None` if it has just one."""
        if not self.side_by_side:
            return None
        return Groups.of(self.sizes_in(self._varying_shape))

    @property
    def _varying_shape(self) -> Shape:
        """The last dim of the indices, and those before it along which the sizes may differ."""
        return self.index_shape(self.shape)[-max(self.summary.ndim, 1) :]

    @derived
    def _sizes_tensor(self) -> Tensor:
        return _tensor(self.sizes, self.device)

    @derived
    def _starts_tensor(self) -> Tensor:
        return _tensor(self.starts, self.device)

    def sizes_in(self, shape: Shape) -> Tensor:
        """The sizes of the groups in the trailing dims `shape` of the indices."""
        sizes = self._sizes_tensor  # in compiled code it may have all the batch dims
        return sizes[(0,) * max(sizes.ndim - len(shape), 0)].expand(shape)

    @derived
    def mask_shape(self) -> Shape:
        """The shape to which a mask broadcasts. Rows with fewer categories end in unused flags."""
        shape, summary = self.index_shape(self.shape), self.summary
        if not self.side_by_side:
            self.require_common_groups()
            return (*shape, summary.total)
        return (*shape[:-1], summary.widest * (shape[-1] // summary.columns))

    @property
    def has_common_groups(self) -> bool:
        """Whether every row has groups of the same sizes."""
        return self.summary.ndim <= (1 if self.side_by_side else 0)

    def require_common_groups(self) -> None:
        """Raise unless every row has groups of the same sizes."""
        if not self.has_common_groups:
            raise SpecError("nvec differs from row to row, so the rows have no common categories")

    def require_members(self) -> None:
        """Raise if a group has no category."""
        if self.summary.fewest == 0:
            raise SpecError(f"this {self.kind} has a group of no categories, and so no member")

    def require_known_size(self) -> None:
        """Raise if only a mask could tell how many categories there are."""
        if self.summary.fewest < 0:
            raise SpecError("this Categorical has n=-1; call set_provisional_n(n) or pass a mask")

    def refuse_others(self, x: Tensor) -> None:
        """Refuse numbers that are no category, but for the usual fallback of -1."""
        if not ends_with(x.shape, self.shape) or self.contains(x):
            return
        for fault in self.faults(widen(x)):
            if fault.bad is not None:
                refuse_any(
                    fault.bad & (widen(x) != -1),
                    "element{} is none of the categories; project the value, or pass safe=False",
                )

    def independent_sizes(self) -> Tensor:
        """The sizes of the groups of one value, or of all rows if those differ in their groups."""
        self.require_known_size()
        sizes = _tensor(self.sizes, HOST)
        shape = broadcast(sizes.shape, self.index_shape(self.shape[self.batch_ndim :]))
        check_countable(math.prod(shape))
        return sizes.expand(shape)

    def has_like_rows(self, row: Shape) -> bool:
        return self.summary.fewest > 0 and self.summary.ndim <= len(self.index_shape(row))

    def is_same_in_all_rows(self, row: Shape) -> bool:
        return self.has_like_rows(row) and _ndim(self.starts) <= len(self.index_shape(row))

    def parameters(self, row: Shape) -> list[Tensor]:
        shape = self.index_shape(row)
        return [flat(self._sizes_tensor, shape), flat(self._starts_tensor, shape)]

    # Masks

    def read_mask(self, mask: Any) -> Any:
        """The mask in our layout, if it comes in that of another library."""
        if self.side_by_side and is_grouped(mask):
            mask = join_groups(mask, _tensor(self.sizes, HOST).expand(self._varying_shape).tolist())
        return mask

    def restrict(self, mask: Any) -> Masked:
        flags = call_mask(self.read_mask(mask), self.mask_shape, self.kind, self.device)
        self.check_width(flags.shape[-1])
        return Masked(self, flags)

    def with_mask(self, mask: Tensor) -> Masked:
        return Masked(self, mask)

    def on_device(self, fallback: Tensor) -> Tensor:
        """A fallback on the device. The first few from the host are copied only once."""
        if fallback.device == self.device or not is_readable(fallback):
            return fallback.to(self.device)
        key = fallback.dtype, fallback.shape, tuple(fallback.flatten().tolist())
        if key in self._fallbacks:
            return self._fallbacks[key]
        if len(self._fallbacks) < _MOST_CACHED_FALLBACKS:
            return remembered(self._fallbacks, key, fallback.to, self.device)
        return fallback.to(self.device)

    @derived
    def _fallbacks(self) -> dict[Any, Tensor]:
        return {}

    def check_width(self, width: int) -> None:
        """If a mask is what tells the number of categories, refuse more than the dtype holds."""
        if self.summary.fewest < 0 and isinstance(self.starts, int):
            check_capacity(self.kind, self.starts, self.starts + width - 1, self.dtype)

    # Policies. A distribution has a logit for each category.

    def grid(self, row: Shape) -> Grid:
        """The groups in the last dims `row`."""
        if is_compiling() or (row not in self._grids and is_tracing()):
            return Grid(self, row)
        if row not in self._grids:
            self._grids[row] = Grid(self, row)
        return self._grids[row]

    def param_dim(self, row: Shape) -> int:
        return self.grid(row).width

    def distribution(
        self, params: Tensor, row: Shape, call: Call, mask: Tensor | None = None
    ) -> MaskedCategorical:
        self.require_members()
        return MaskedCategorical(self.grid(row), params, mask, call)

    def from_features(self, features: Tensor, row: Shape, mask: Tensor | None = None) -> Tensor:
        """The value that features describe. Only `Numbers` needs the stored mask for that."""
        return super().from_features(features, row)


def _ndim(values: PerGroup) -> int:
    if isinstance(values, Tensor):
        return values.ndim
    return int(isinstance(values, tuple))


def _tensor(values: PerGroup, device: torch.device) -> Tensor:
    if isinstance(values, Tensor):
        return values.to(device)
    if isinstance(values, int):
        return torch.full((), values, dtype=torch.int64, device=device)
    return torch.tensor(values, dtype=torch.int64, device=device)


def check_capacity(kind: str, first: int, last: int, dtype: torch.dtype) -> None:
    """Refuse categories from `first` to `last` unless the dtype holds each of them exactly."""
    low, high = INTEGER_RANGES[dtype]
    if low <= first and max(first, last) <= high:
        return
    way_out = "use fewer"
    for wider in (torch.int64, torch.int32, torch.int16, torch.int8):
        if INTEGER_RANGES[wider][0] <= first and last <= INTEGER_RANGES[wider][1]:
            way_out = f"use {dtype_name(wider)} or wider"
    raise SpecError(
        f"the categories {first} to {last} of this {kind} do not fit {dtype_name(dtype)}, "
        f"which holds {low} to {high} exactly; {way_out}"
    )
