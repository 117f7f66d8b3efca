"""One category from each of several groups, as their numbers."""

from collections.abc import Callable
from operator import contains
from typing import Any, NamedTuple

import torch
from torch import Generator, Tensor
from torch.compiler import is_compiling

from tensorspecs.core.arrays import as_int64, as_tensor
from tensorspecs.core.devices import HOST, DeviceLike
from tensorspecs.core.errors import SpecError
from tensorspecs.core.fields import Static
from tensorspecs.core.params import Kept, Param
from tensorspecs.core.registry import built_in
from tensorspecs.core.shapes import Shape, ShapeLike, as_shape, concrete
from tensorspecs.core.trees import join
from tensorspecs.kinds import uniform
from tensorspecs.kinds.categorical import Categorical
from tensorspecs.kinds.indexed import Indexed
from tensorspecs.kinds.masking import Groups
from tensorspecs.kinds.multi_one_hot import MultiOneHot
from tensorspecs.kinds.ranges import (
    FEW,
    bounds_test,
    check_capacity,
    check_countable,
    combinations,
    extreme_against,
    power_product,
    range_test,
)
from tensorspecs.kinds.spaces import BoxList, CategoricalBox


class Tally(NamedTuple):
    """The kept `nvec` in plain numbers."""

    ndim: int
    numel: int
    total: int
    fewest: int
    most: int


@built_in
class MultiCategorical(Indexed):
    """Each element is one of `nvec` whole numbers from `start` on. The last dim is one value.

    Args:
        nvec: The number of categories of each element, broadcasting to the shape.
        shape: By default that of `nvec`.
        device: Where samples are made.
        dtype: Any dtype that holds every category exactly.
        mask: The allowed categories of all groups in a row, broadcasting to
            `(*shape[:-1], sum(nvec))`. It needs the same `nvec` in every row.
        remove_singleton: Kept for code written for TorchRL; samples always have the spec's shape.
        start: The first category of each element, broadcasting to the shape.

    Example:
        >>> MultiCategorical([2, 3]).rand(mask=[0, 1, 0, 0, 1])
        tensor([1, 2])
    """

    nvec = Param[Tensor]("int64")
    start = Param[Tensor]("int64", default=0)
    remove_singleton = Static(bool, default=True, compare=False)
    #: Whether a value is a single category, so that every dim is a batch dim.
    scalar = Static(bool, default=False)
    _nvec: Kept
    _start: Kept
    _tally: Tally
    _transient = (*Indexed._transient, "_tally")

    def __init__(
        self,
        nvec: Any,
        shape: ShapeLike | None = None,
        device: DeviceLike | None = None,
        dtype: torch.dtype | None = torch.int64,
        mask: Any = None,
        remove_singleton: bool = True,
        start: Any = 0,
    ) -> None:
        nvec = as_tensor(nvec)
        shape = nvec.shape if shape is None else as_shape(shape)
        if nvec.ndim and shape[-1:] != nvec.shape[-1:]:
            raise SpecError(
                f"the shape {tuple(shape)} must end in the {nvec.shape[-1]} groups of nvec"
            )
        options = {"remove_singleton": remove_singleton, "scalar": not shape}
        super().__init__(shape, device, dtype, nvec=nvec, mask=mask, start=start, **options)

    @property
    def _event_dims(self) -> int:
        return 0 if self.scalar or not self.shape else 1

    def _complete(self) -> None:
        # The mask's width follows from nvec, so nvec comes first.
        self.__dict__["_nvec"] = MultiCategorical.nvec.fit(self, self._nvec)
        self._summarise()
        super()._complete()

    def _summarise(self) -> None:
        nvec = self._nvec
        ndim, sizes = (
            (nvec.ndim, nvec.flatten().tolist()) if isinstance(nvec, Tensor) else (0, [int(nvec)])
        )
        ends = min(sizes, default=1), max(sizes, default=1)
        self.__dict__["_tally"] = Tally(ndim, len(sizes), sum(sizes), *ends)

    def _validate(self) -> None:
        nvec, start = self._param("nvec", HOST), self._param("start", HOST)
        if self._event_dims and self.shape[-1] < 0:
            raise SpecError(
                "the last dim of a MultiCategorical holds its groups, so it is not dynamic"
            )
        if nvec.numel() and start.numel():
            if self._tally.fewest < 0:
                raise SpecError(f"nvec counts categories, so it cannot hold {self._tally.fewest}")
            first = extreme_against(start, nvec, True)
            last = first + (extreme_against(nvec, start, True) - 1).clamp(min=0)
            top = 2**63 if (last < first).any() else int(last.max())
            check_capacity("MultiCategorical", int(start.min()), top, self.dtype)

    @property
    def space(self) -> BoxList | CategoricalBox:
        return BoxList.from_nvec(self._current()._param("nvec", HOST).expand(concrete(self.shape)))

    def _rows_agree(self) -> bool:
        """Whether every row has the same nvec."""
        return self._tally.ndim <= self._event_dims

    def _mask_tail(self) -> Shape:
        if not self._rows_agree():
            raise SpecError("nvec differs from row to row, so the rows have no common categories")
        repeats = self.shape[-1] if self._event_dims and not self._tally.ndim else 1
        return (self._tally.total * repeats,)

    def _group_sizes(self) -> list[int]:
        self._mask_tail()
        check_countable(self.shape[-1] if self._event_dims else 1)
        return self._per_group("nvec", HOST).tolist()

    def _per_group(self, name: str, device: torch.device) -> Tensor:
        """The first row of a parameter."""
        param = self._param(name, device)
        return param[(0,) * (param.ndim - 1)].expand(self.shape[-1] if self._event_dims else 1)

    def _groups(self, device: torch.device) -> Groups | None:
        return self._derived(_layout, device) if self._event_dims else None

    def _ends(self, device: torch.device) -> tuple[Any, Any]:
        if isinstance(self._nvec, Tensor) or isinstance(self._start, Tensor):
            return self._derived(_end_tensors, device)
        return self._start, self._start + self._nvec - 1

    def _first(self, device: torch.device) -> Tensor | int:
        return self._start if type(self._start) is int else self._param("start", device)

    def _has_members(self) -> bool:
        return self._tally.fewest > 0

    def _rand(self, size: Shape, generator: Generator | None) -> Tensor:
        most, device = self._tally.most, self.device
        if not self._has_members():
            if 0 not in size:
                raise self._no_categories()
            return torch.zeros(size, dtype=self.dtype, device=device)
        if (
            self._tally.ndim == 1
            and most <= uniform.MEDIUM
            and device == HOST
            and not is_compiling()
        ):
            return self._values(self._derived(_digits, HOST).draw(size, generator))
        first, last = self._ends(device)
        if isinstance(first, Tensor):
            medium = most <= uniform.MEDIUM
            return uniform.whole_between(first, last, size, medium, generator).to(self.dtype)
        return uniform.whole(first, last, size, self.dtype, device, generator)

    def _shortcut(self) -> Callable[[Tensor], bool] | None:
        if self._mask is not None or self.dtype.is_floating_point or not self._has_members():
            return None
        first, last = self._ends(HOST)
        if not isinstance(first, Tensor):
            return range_test(first, last)
        plain = bounds_test(first, last)
        if self.ndim != 1 or self.shape[0] > FEW:
            return lambda x: plain(x.long())
        ends = (end.expand(self.shape).tolist() for end in (first, last))
        ranges = [range(low, high + 1) for low, high in zip(*ends, strict=True)]
        return lambda x: all(map(contains, ranges, x.tolist())) if x.ndim == 1 else plain(x.long())

    def _all_sizes(self) -> Tensor:
        """The groups that vary independently: those of every row that has an nvec of its own."""
        nvec = self._param("nvec", HOST)
        check_countable(nvec[..., :1].numel() * self.shape[-1])
        return nvec.expand(*nvec.shape[:-1], self.shape[-1]) if self._event_dims else nvec

    def cardinality(self) -> int:
        spec = self._current()
        if spec._rows_agree():
            return super().cardinality()
        return power_product(spec._all_sizes().flatten().tolist())

    def enumerate(self, use_mask: bool = False) -> Tensor:
        spec = self._current()
        if spec._rows_agree():
            return super().enumerate(use_mask)
        count, sizes = spec._check_enumerable(spec.cardinality()), spec._all_sizes()
        index = combinations(sizes.flatten().tolist(), spec.device)
        index = index.view(count, *[1] * (spec.ndim - sizes.ndim), *sizes.shape)
        return spec._values(index.expand(count, *concrete(spec.shape)).contiguous())

    def to_one_hot(self, val: Tensor, safe: bool | None = None) -> Any:
        """The categories as bool one-hots, side by side. Rows that differ in nvec are ragged."""
        if safe:
            self.assert_is_in(val)
        spec = self._current()
        if not spec._rows_agree():
            dim = val.ndim - spec.ndim
            rows = zip(spec.unbind(0), val.unbind(dim), strict=True)
            return join([row.to_one_hot(part) for row, part in rows], dim)
        index = as_int64(val) - spec._first(val.device)
        codes = MultiOneHot(spec._group_sizes(), device=val.device)
        return codes._codes(index if spec._event_dims else index[..., None])

    def to_one_hot_spec(self) -> Any:
        """The MultiOneHot of the same groups, mask and start; a stack if the rows differ."""
        spec = self._current()
        if not spec._rows_agree() or spec._param("start", HOST).ndim > spec._event_dims:
            return torch.stack([row.to_one_hot_spec() for row in spec.unbind(0)])
        nvec, start = spec._group_sizes(), spec._per_group("start", HOST).tolist()
        shape = (*spec.shape[: spec.ndim - spec._event_dims], sum(nvec))
        return MultiOneHot(nvec, shape, spec.device, mask=spec._mask, start=start)


def _layout(spec: MultiCategorical, device: torch.device) -> Groups:
    spec._mask_tail()
    return Groups.of(spec._per_group("nvec", device))


def _end_tensors(spec: MultiCategorical, device: torch.device) -> tuple[Tensor, Tensor]:
    start = spec._param("start", device)
    return start, start + (spec._param("nvec", device) - 1)


def _digits(spec: MultiCategorical, device: torch.device) -> uniform.Digits:
    return uniform.Digits(spec._per_group("nvec", device))


# Code written for TorchRL asks `isinstance(spec, Categorical)` of this kind too.
Categorical.register(MultiCategorical)
