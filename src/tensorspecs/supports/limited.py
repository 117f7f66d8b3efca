"""The part of a range that lies `Within` the limits of one call."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Generator, Tensor

from tensorspecs.core.arrays import as_tensor, nudged
from tensorspecs.core.call import EMPTY_ROW, Call
from tensorspecs.core.devices import widest_float
from tensorspecs.core.distribution import LeafDistribution
from tensorspecs.core.dtypes import RANGES, at_least_single, round_inward, saturate
from tensorspecs.core.errors import SpecError, refuse_any
from tensorspecs.core.masks import PartlyWithin, Within, call_fallback, is_number, misfit
from tensorspecs.core.report import Fault
from tensorspecs.core.shapes import Shape, align, broadcast, expands_to
from tensorspecs.core.support import Support
from tensorspecs.distributions.boxes import FloatBox, IntegerBox
from tensorspecs.distributions.normal import SquashedNormal
from tensorspecs.distributions.rounded import RoundedNormal
from tensorspecs.supports import uniform

if TYPE_CHECKING:
    from tensorspecs.supports.range import Range


class Limited(Support):
    """A range under limits, which may have batch dims and are never read on the host."""

    def __init__(self, base: "Range", within: Within) -> None:
        self.base = base
        self.kind, self.dtype, self.device = base.kind, base.dtype, base.device
        self.shape, self.sample_shape = base.shape, base.sample_shape
        self.batch_ndim = base.batch_ndim
        work = self.dtype if self.dtype.is_floating_point else torch.int64
        least, most = (bound.to(work) for bound in base.bounds)
        low, high = least, most
        # Where a limit lies beyond every value of the dtype, or is NaN.
        beyond = torch.zeros((), dtype=torch.bool, device=self.device)
        if within.low is not None:
            limit, beyond = self._read(within.low, -1)
            low = torch.maximum(low, limit)
        if within.high is not None:
            limit, below_all = self._read(within.high, 1)
            broadcast(beyond.shape, limit.shape)  # for its error, which is clearer than torch's
            high, beyond = torch.minimum(high, limit), beyond | below_all
        if isinstance(within, PartlyWithin) and within.applies is not None:
            applies = within.applies.to(self.device)
            low, high = low.where(applies, least), high.where(applies, most)
            beyond = beyond & applies
        #: The elements that have no value. Their `low` and `high` are 0.
        self.empty = beyond | (low > high)
        self.low, self.high = torch.where(self.empty, 0, low), torch.where(self.empty, 0, high)

    def _read(self, given: Any, side: int) -> tuple[Tensor, Tensor]:
        """A lower (`side` -1) or upper (+1) limit in the dtype, and where no value meets it."""
        limit = self._as_tensor(given)
        pairs = zip(limit.shape[::-1], self.shape[::-1], strict=False)
        if not all(size in (1, wanted) or wanted == -1 for size, wanted in pairs):
            raise SpecError(
                f"a limit has shape {tuple(limit.shape)}, but this {self.kind} needs "
                f"{tuple(self.shape)} behind any leading dims; a dim of size 1 broadcasts"
            )
        if not self.dtype.is_floating_point:
            if not limit.is_floating_point():
                return limit.long(), torch.zeros_like(limit, dtype=torch.bool)
            limit = limit.to(at_least_single(limit.dtype))
            is_met = limit < 2.0**63 if side < 0 else limit >= -(2.0**63)
            return round_inward(limit, torch.int64, side), ~is_met
        if not limit.is_floating_point():
            limit = limit.to(widest_float(self.device))
        limit = limit.to(torch.promote_types(limit.dtype, self.dtype))
        is_met = -side * limit <= RANGES[self.dtype][1]
        # Python's 0.1 means the dtype's 0.1, as it does in a bound. An array's values are exact.
        if isinstance(given, (Tensor, np.ndarray, np.generic)):
            return _float_inward(limit, self.dtype, side), ~is_met
        return saturate(limit, self.dtype), ~is_met

    def _as_tensor(self, given: Any) -> Tensor:
        if not is_number(given):
            limit = as_tensor(given).to(self.device)
            return limit if limit.is_floating_point() else saturate(limit, torch.int64)
        if isinstance(given, int) and -(2**63) <= given < 2**63:
            return torch.full((), given, dtype=torch.int64, device=self.device)
        return torch.full((), float(given), dtype=widest_float(self.device), device=self.device)

    def signature(self) -> tuple[Any, ...]:
        return *self.base.signature(), self.low.detach(), self.high.detach()

    def draw(self, size: Shape, generator: Generator | None, fallback: Any = None) -> Tensor:
        size = broadcast(size, self.empty.shape)
        low, high = self.low.detach(), self.high.detach()
        if self.dtype.is_floating_point:
            x = uniform.real_between(low, high, size, generator)
        else:
            narrow = self.dtype.itemsize < 8 or self.base.is_narrow
            x = uniform.integers_between(low, high, size, narrow, generator)
        return self.fall_back(x, fallback)

    def faults(self, x: Tensor) -> list[Fault]:
        return [*self.base.faults(x), *self.mask_faults(x)]

    def strict_faults(self, x: Tensor) -> list[Fault]:
        return self.base.strict_faults(x)

    def mask_faults(self, x: Tensor) -> list[Fault]:
        if not expands_to(self.empty.shape, x.shape):
            return [Fault(None, misfit(x, self.empty))]
        least, most = self.base.bounds
        low, high, x = self.low, self.high, x.to(self.low.dtype)
        in_bounds = ~self.empty & (x >= least) & (x <= most)  # the others have a fault already
        faults = [
            Fault(in_bounds & (x < low), "is below the limit {}", low),
            Fault(in_bounds & (x > high), "is above the limit {}", high),
            Fault(self.empty.expand(x.shape), "is forbidden, as the limits allow nothing"),
        ]
        if self.base.allows_all and x.is_floating_point():
            faults.append(Fault(x.isnan(), "is not a number"))
        return faults

    def nearest(self, x: Tensor, fallback: Any = None) -> Tensor:
        if not expands_to(self.empty.shape, x.shape):
            raise SpecError(f"the value {misfit(x, self.empty)}")
        x = saturate(x, self.low.dtype)
        if x.is_floating_point():
            x = x.nan_to_num(0.0, math.inf, -math.inf)
        return self.fall_back(x.clamp(self.low, self.high), fallback)

    def fall_back(self, x: Tensor, fallback: Any) -> Tensor:
        if fallback is None:
            refuse_any(self.empty, EMPTY_ROW)
            return x.to(self.dtype)
        return torch.where(self.empty, self._fallback(fallback, x.shape), x).to(self.dtype)

    def _fallback(self, fallback: Any, shape: Shape) -> Tensor:
        """The fallback in the dtype of the limits."""
        return call_fallback(self._as_tensor(fallback), self.dtype, shape).to(self.low.dtype)

    def param_dim(self, row: Shape) -> int:
        return self.base.param_dim(row)

    def distribution(self, params: Tensor, row: Shape, call: Call) -> LeafDistribution:
        shape = (*params.shape[:-1], *row)
        if not expands_to(self.empty.shape, shape):
            raise SpecError(f"the limits have shape {tuple(self.empty.shape)}, not {shape}")
        low, high = self.low, self.high
        if call.fallback is not None:  # a range of that one value
            point = self._fallback(call.fallback, shape)
            low, high = torch.where(self.empty, point, low), torch.where(self.empty, point, high)
        elif call.reachable is None:
            refuse_any(self.empty, EMPTY_ROW)
        else:
            refuse_any(self.empty & align(call.reachable, len(shape)), EMPTY_ROW)
        if not self.dtype.is_floating_point:
            box = IntegerBox((low, high), None, self.base.open_at())
            return RoundedNormal(self, params, row, box)
        work = at_least_single(torch.promote_types(params.dtype, self.dtype))
        return SquashedNormal(self, params, row, FloatBox(low.to(work), high.to(work), self.dtype))


def _float_inward(limit: Tensor, dtype: torch.dtype, side: int) -> Tensor:
    """The nearest value of a narrower float dtype that does not pass the limit."""
    nearest = saturate(limit, dtype)
    if nearest is limit:
        return limit
    wide = nearest.to(limit.dtype)
    return nudged(nearest, (wide > limit) & (side > 0), (wide < limit) & (side < 0))
