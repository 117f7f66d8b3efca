"""What the kinds share whose samples are the categories' numbers."""

from abc import abstractmethod
from typing import Any, Self

import torch
from torch import Tensor

from tensorspecs.core.arrays import as_tensor, exactly
from tensorspecs.core.devices import is_readable
from tensorspecs.core.dtypes import WHOLE_RANGES, dtype_name, saturate, widen
from tensorspecs.core.errors import SpecError
from tensorspecs.core.report import Fault
from tensorspecs.core.shapes import expands_to
from tensorspecs.kinds import masking
from tensorspecs.kinds.discrete import Discrete
from tensorspecs.kinds.masking import Picks
from tensorspecs.kinds.ranges import range_faults


class Indexed(Discrete):
    """Each element is a whole number from a first to a last category."""

    @abstractmethod
    def _ends(self, device: torch.device) -> tuple[Any, Any]:
        """The first and the last category: two ints, or two int64 tensors."""

    @abstractmethod
    def _has_members(self) -> bool:
        """Whether every group has a category."""

    def _first(self, device: torch.device) -> Tensor | int:
        return self._ends(device)[0]  # type: ignore[no-any-return]

    def _values(self, index: Tensor) -> Tensor:
        first = self._first(index.device)
        x = index if type(first) is int and first == 0 else index + first
        return x if x.dtype is self.dtype else x.to(self.dtype)

    def _indices(self, x: Tensor) -> Tensor:
        """The index of the category nearest to each element."""
        first, last = self._ends(x.device)
        x = saturate(x, torch.int64).clamp(first, last)
        return x if type(first) is int and first == 0 else x - first

    def _fall_back(self, picks: Picks, fallback: Any) -> Tensor:
        assert picks.empty is not None
        x = widen(self._values(picks.indices))
        if isinstance(fallback, int):
            low, high = WHOLE_RANGES[self.dtype]
            if not low <= fallback <= high:
                raise SpecError(f"{dtype_name(self.dtype)} cannot hold the fallback {fallback}")
        else:
            fallback = as_tensor(fallback)
            fallback = exactly(fallback, self.dtype) if is_readable(fallback) else fallback
            if not expands_to(fallback.shape, x.shape):
                shapes = f"{tuple(fallback.shape)}, which does not broadcast to {tuple(x.shape)}"
                raise SpecError(f"the fallback has shape {shapes}")
            fallback = fallback.to(x.device, x.dtype)
        return torch.where(picks.empty, fallback, x).to(self.dtype)

    def _faults(self, x: Tensor) -> list[Fault]:
        if not self._has_members():
            return [
                Fault(torch.ones_like(x, dtype=torch.bool), "is no category, as there are none")
            ]
        faults = range_faults(x, *self._ends(x.device))
        if x.is_floating_point():
            faults.append(Fault(x.frac().abs() > 0, "is not a whole number"))
        return faults

    def _masked_faults(self, x: Tensor, mask: Tensor) -> list[Fault]:
        faults = self._faults(x)
        if not self._has_members():
            return faults
        index = self._indices(x).clamp(max=mask.shape[-1] - 1)
        exact = index + self._first(x.device) == x
        forbidden = exact & ~masking.allows(mask, self._groups(x.device), index)
        return [*faults, Fault(forbidden, "is forbidden by the mask")]

    def _project(self, x: Tensor) -> Tensor:
        if not self._has_members() and x.numel():
            raise self._no_categories()
        return saturate(x, torch.int64).clamp(*self._ends(x.device)).to(self.dtype)

    def _nearest(self, x: Tensor, mask: Tensor, stored: bool) -> Picks:
        if not self._has_members():
            raise self._no_categories()
        leans_up = x > x.round() if x.is_floating_point() else False
        index = self._indices(x).clamp(max=mask.shape[-1] - 1)
        return self._ranks(None if stored else mask, x.device).nearest(index, leans_up)

    def index(self, index: Tensor, tensor_to_index: Tensor) -> Tensor:
        spec = self._current()
        columns = index.long() - spec._first(index.device)
        groups = spec._groups(index.device)
        columns = columns if groups is None else columns + groups.offsets
        return pick_columns(tensor_to_index, columns if spec.shape else columns[..., None])

    def to_categorical(self, val: Tensor, safe: bool | None = None) -> Tensor:
        """The value itself."""
        if safe:
            self.assert_is_in(val)
        return val

    def to_categorical_spec(self) -> Self:
        """The spec itself."""
        return self


def pick_columns(table: Tensor, columns: Tensor) -> Tensor:
    """Gather along the last dim, broadcasting the others."""
    ndim = max(table.ndim, columns.ndim)
    table, columns = (x[(None,) * (ndim - x.ndim)] for x in (table, columns))
    return table.take_along_dim(columns, -1)
