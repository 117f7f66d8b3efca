"""The support of Bounded and Unbounded: each element lies in a range of its own."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Generator, Tensor
from torch.compiler import is_compiling

from tensorspecs.core.arrays import as_own_tensor, flat, has_nan, refuse_other_frames, tensor_of
from tensorspecs.core.call import Call
from tensorspecs.core.devices import HOST, widest_float
from tensorspecs.core.distribution import draw_noise
from tensorspecs.core.dtypes import (
    INT64_MAX,
    INTEGER_RANGES,
    RANGES,
    at_least_single,
    cast_number,
    saturate,
    widen,
)
from tensorspecs.core.errors import SpecError, assert_none
from tensorspecs.core.leaf import Leaf
from tensorspecs.core.masks import Within, refuse_function
from tensorspecs.core.params import Compact
from tensorspecs.core.report import Fault
from tensorspecs.core.shapes import Shape
from tensorspecs.core.support import Envelope, Support
from tensorspecs.core.tracing import derived, is_readable, is_tracing
from tensorspecs.distributions.boxes import FloatBox, IntegerBox
from tensorspecs.distributions.normal import SquashedNormal
from tensorspecs.distributions.rounded import RoundedNormal
from tensorspecs.supports import uniform
from tensorspecs.supports.comparisons import RowTest, bounds_test, range_faults, range_test
from tensorspecs.supports.limited import Limited


class Range(Support):
    """Elements from `low` to `high`, both included. The bounds are numbers or host tensors."""

    is_scaled = True

    def __init__(self, leaf: Leaf, device: torch.device, low: Compact, high: Compact) -> None:
        super().__init__(leaf, device)
        self.low, self.high = low, high
        #: Whether both bounds are numbers, with which torch's calls are quicker.
        self.is_uniform = not (isinstance(low, Tensor) or isinstance(high, Tensor))
        is_integer = self.is_uniform and not self.dtype.is_floating_point
        self.allows_all = is_integer and (low, high) == RANGES[self.dtype]

    def signature(self) -> tuple[Any, ...]:
        return *super().signature(), self.low, self.high

    def bounds_on(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """The bounds as tensors that torch can compare, as small as they broadcast."""
        low, high = (
            bound.to(device)
            if isinstance(bound, Tensor)
            else torch.full((), bound, dtype=self.dtype, device=device)
            for bound in (self.low, self.high)
        )
        return widen(low), widen(high)

    @derived
    def bounds(self) -> tuple[Tensor, Tensor]:
        """`bounds_on` the support's device."""
        return self.bounds_on(self.device)

    @derived
    def limits(self) -> tuple[Any, Any]:
        """The bounds as two numbers if they are, and else as two tensors."""
        if self.is_uniform:
            return (self.low, self.high)
        return self.bounds

    @derived
    def is_narrow(self) -> bool:
        """Whether `high - low` is known to be small enough to compute with."""
        most = uniform.MEDIUM - 1
        if self.dtype.is_floating_point:
            most = RANGES[at_least_single(self.dtype)][1]  # type: ignore[assignment]
        if self.is_uniform:
            return bool(self.high - self.low <= most)
        if is_tracing():
            return False
        low, high = self.bounds_on(HOST)
        if not (low.numel() and high.numel()):
            return True
        return high.max().item() - low.min().item() <= most

    def draw(self, size: Shape, generator: Generator | None, fallback: Any = None) -> Tensor:
        dtype, device = self.dtype, self.device
        low, high = self.limits
        if not dtype.is_floating_point:
            if self.is_uniform:
                return uniform.integers(low, high, size, dtype, device, generator)
            narrow = dtype.itemsize < 8 or self.is_narrow
            x = uniform.integers_between(low.long(), high.long(), size, narrow, generator)
            return x.to(dtype)
        if not self.is_narrow:
            return uniform.real_between(*self.bounds, size, generator)
        work = at_least_single(dtype)  # a 16-bit draw would skip most values near zero
        if self._can_fill_in_place:
            x = torch.empty(size=size, dtype=work, device=device)
            x.uniform_(low, high, generator=generator)
        else:  # `lerp` gives both bounds exactly
            low, high = self._work_bounds
            x = torch.lerp(low, high, draw_noise(torch.rand, size, work, device, generator))
        if work is dtype:
            return x
        return x.to(dtype)

    @derived
    def _can_fill_in_place(self) -> bool:
        """Whether `low + u * (high - low)`, as `uniform_` rounds it, stays within `high`."""
        if not self.is_uniform or is_compiling():
            return False
        work = at_least_single(self.dtype)
        width = cast_number(self.high - self.low, work, 0)
        return bool(cast_number(self.low + width, work, 0) <= self.high)

    @derived
    def _work_bounds(self) -> tuple[Tensor, Tensor]:
        low, high = self.bounds
        return low.to(at_least_single(self.dtype)), high.to(at_least_single(self.dtype))

    def faults(self, x: Tensor) -> list[Fault]:
        low, high = self.limits
        if self.dtype is not torch.uint64:
            return range_faults(x, low, high)
        is_vast = x < 0  # as the values beyond int64 are, once widened
        below, above = (x < low) & ~is_vast, (x > high) | is_vast
        return [Fault(below, "is below {}", low), Fault(above, "is above {}", high)]

    def holds(self, x: Tensor, batch_dims: int) -> Tensor:
        return self._row_test(x, batch_dims)

    @derived
    def _row_test(self) -> RowTest:
        return RowTest(*self.limits)

    def strict_faults(self, x: Tensor) -> list[Fault]:
        low, high = self.limits
        return [Fault(x.isinf() & (x >= low) & (x <= high), "is not finite")]

    @derived
    def quick_test(self) -> Callable[[Tensor], bool] | None:
        if not self.is_uniform:
            return bounds_test(*self.bounds)
        if self.allows_all:
            return _is_dense
        return range_test(*self.limits)

    def nearest(self, x: Tensor, fallback: Any = None) -> Tensor:
        dtype = self.dtype
        low, high = self.limits
        if x.dtype is not dtype:
            x = saturate(x, dtype)
        if dtype is torch.uint64:
            x = saturate(x, torch.int64)
        if not dtype.is_floating_point:
            return widen(x).clamp(low, high).to(dtype)
        if is_readable(x):  # the host looks for a NaN sooner than it replaces one
            clamped = x.clamp(low, high)
            if not has_nan(clamped):
                return clamped
        if self.is_uniform:  # this order needs one new tensor rather than two
            return x.clamp(low, high).nan_to_num_(min(max(0.0, low), high), math.inf, -math.inf)
        x = x.nan_to_num(0.0, math.inf, -math.inf)
        if is_tracing():
            return x.clamp(low, high)
        return x.clamp_(low, high)

    @derived
    def clamp_limits(self) -> tuple[Any, Any] | None:
        if self.bounds[0].dtype is self.dtype:
            return self.limits
        return None

    def envelope(self) -> Envelope:
        return Envelope(self.low, self.high, not self.dtype.is_floating_point, exact=True)

    def is_same_in_all_rows(self, row: Shape) -> bool:
        return max(getattr(self.low, "ndim", 0), getattr(self.high, "ndim", 0)) <= len(row)

    def parameters(self, row: Shape) -> list[Tensor]:
        return [flat(bound, row) for bound in self.bounds]

    def restrict(self, mask: Any) -> Limited:
        if not isinstance(mask, Within):
            refuse_function(mask)
            raise SpecError(f"this {self.kind} takes no mask of flags, but ts.Within(low, high)")
        return Limited(self, mask)

    # Policies

    def _make_float_box(self, work: torch.dtype) -> FloatBox:
        low, high = self.bounds
        on_host = (self.low, self.high) if self.is_uniform else self.bounds_on(HOST)
        return FloatBox(low.to(work), high.to(work), self.dtype, on_host)

    @derived
    def _single_box(self) -> FloatBox:
        return self._make_float_box(at_least_single(self.dtype))

    @derived
    def _double_box(self) -> FloatBox:
        return self._make_float_box(torch.float64)

    def _float_box(self, x: Tensor) -> FloatBox:
        """The ranges in float64 if `x` or the spec is, and else in float32."""
        if x.dtype is torch.float64:
            return self._double_box
        return self._single_box

    @derived
    def _integer_box(self) -> IntegerBox:
        return IntegerBox(self.bounds, self.bounds_on(HOST), self.open_at())

    def open_at(self) -> tuple[int, int]:
        """The integer bounds at or beyond which a range counts as open."""
        least, most = map(int, RANGES[self.dtype])
        if most < 2**31 - 1:  # the ends of a narrow dtype are real bounds, such as an image's
            return least - 1, most + 1
        # The ends of a wide one are what infinity was cast to, except for an unsigned 0.
        return min(least, -1), min(most, INT64_MAX)

    def to_unit(self, value: Any) -> Any:
        x = tensor_of(value, self.shape)
        refuse_other_frames(x, self.dtype)
        if x.dtype is self.dtype and x.dtype in (torch.uint8, torch.int8, torch.int16):
            # Such as frames. Float32 holds them and their centre, so only the division rounds.
            dtype, (middle, radius) = torch.get_default_dtype(), self._middle_and_radius
            return x.to(at_least_single(dtype)).sub_(middle).div_(radius).to(dtype)
        if not self.dtype.is_floating_point:
            integers = saturate(x, torch.int64)
            if x.is_floating_point():
                assert_none(integers != x, "element{} is no integer, as this spec's values are")
            return self._integer_box.to_unit(integers).to(torch.get_default_dtype())
        x = saturate(x, at_least_single(self.dtype))
        if x.dtype is widest_float(self.device):
            return saturate(self._float_box(x).squash.to_unit(x), self.dtype)
        # In float64, the plain formula is right to the last digit of a narrower float.
        centre, inverse_radius, point = self._unit_map
        u = x.double().sub_(centre).mul_(inverse_radius).float()
        if point is not None:
            u = u.masked_fill(point, 0)
        return saturate(u, self.dtype)

    @derived
    def _middle_and_radius(self) -> tuple[Tensor, Tensor]:
        low, high = (bound.float() for bound in self.bounds)
        return (low + high) / 2, (high - low).clamp(min=1) / 2

    @derived
    def _unit_map(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """The centre and the inverse radius of each range, and the elements that are points."""
        squash = self._double_box.squash
        low, high = squash.low.where(squash.closed, -1), squash.high.where(squash.closed, 1)
        return (low + high) / 2, 2 / (high - low), squash.point

    def from_unit(self, value: Any) -> Any:
        u = tensor_of(value, self.shape)
        if not self.dtype.is_floating_point:
            return self.nearest(self._integer_box.from_unit(u))
        box = self._float_box(u)
        return self.nearest(box.squash.from_unit(u.to(box.least.dtype)))

    def param_dim(self, row: Shape) -> int:
        return 2 * math.prod(row)

    def distribution(
        self, params: Tensor, row: Shape, call: Call
    ) -> SquashedNormal | RoundedNormal:
        if self.dtype.is_floating_point:
            return SquashedNormal(self, params, row, self._float_box(params))
        return RoundedNormal(self, params, row, self._integer_box)


class FullRange(Range):
    """Every value of the dtype, NaN included."""

    is_scaled = False

    def __init__(self, leaf: Leaf, device: torch.device) -> None:
        ends = (-math.inf, math.inf) if leaf.dtype.is_floating_point else INTEGER_RANGES[leaf.dtype]
        super().__init__(leaf, device, *ends)
        self.allows_all = True

    def draw(self, size: Shape, generator: Generator | None, fallback: Any = None) -> Tensor:
        if self.dtype.is_floating_point:
            return draw_noise(torch.randn, size, self.dtype, self.device, generator)
        low, high = map(int, RANGES[self.dtype])
        return uniform.integers(low, high, size, self.dtype, self.device, generator)

    def faults(self, x: Tensor) -> list[Fault]:
        return []

    holds = Support.holds

    def strict_faults(self, x: Tensor) -> list[Fault]:
        return [Fault(~x.isfinite(), "is not finite")]

    def nearest(self, x: Tensor, fallback: Any = None) -> Tensor:
        return saturate(x, self.dtype)

    def envelope(self) -> Envelope:
        if self.dtype.is_floating_point:
            return super().envelope()._replace(has_nan=True)
        return super().envelope()._replace(high=RANGES[self.dtype][1])

    def restrict(self, mask: Any) -> Limited:
        if self.dtype is torch.uint64:
            raise SpecError("torch cannot order all uint64 values; give limits to a Bounded")
        return super().restrict(mask)

    def open_at(self) -> tuple[int, int]:
        return int(self.low), int(self.high)

    def to_unit(self, value: Any) -> Any:
        return value

    def from_unit(self, value: Any) -> Any:
        return self.nearest(tensor_of(as_own_tensor(value), self.shape))


def _is_dense(x: Tensor) -> bool:
    return x.layout is torch.strided
