"""A tensor between lower and upper bounds."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Generator, Tensor
from torch.compiler import is_compiling

from tensorspecs.core.arrays import as_tensor
from tensorspecs.core.devices import HOST, DeviceLike
from tensorspecs.core.dtypes import RANGES, at_least_single, dtype_name, saturate, widen
from tensorspecs.core.errors import SpecError
from tensorspecs.core.params import Kept, Param
from tensorspecs.core.registry import built_in, follow_dtype
from tensorspecs.core.report import Fault
from tensorspecs.core.shapes import Shape, ShapeLike, broadcast
from tensorspecs.kinds import uniform
from tensorspecs.kinds.interval import Interval, default_dtype
from tensorspecs.kinds.ranges import (
    bounds_test,
    extreme_against,
    is_dense,
    range_faults,
    range_test,
)


@built_in
class Bounded(Interval):
    """A tensor whose elements lie from `low` to `high`, both included.

    Args:
        low: A number, or an array that broadcasts to the shape. It may be `-inf`.
        high: Likewise; it may be `inf`.
        shape: By default that of the bounds.
        device: Where samples are made.
        dtype: By default torch's default float dtype. For a whole dtype, bounds round inward.
        domain: `"discrete"` makes int64 the default dtype.

    Example:
        >>> Bounded(-1, 1, (3,)).project(torch.tensor([-5.0, 0.5, float("nan")]))
        tensor([-1.0000,  0.5000,  0.0000])
    """

    low = Param[Tensor]("lower")
    high = Param[Tensor]("upper")
    _low: Kept
    _high: Kept
    _domain: ClassVar[str | None] = None

    def __init__(
        self,
        low: Any = None,
        high: Any = None,
        shape: ShapeLike | None = None,
        device: DeviceLike | None = None,
        dtype: torch.dtype | None = None,
        domain: str | None = None,
    ) -> None:
        if shape is None and low is not None and high is not None:
            shape = broadcast(as_tensor(low).shape, as_tensor(high).shape) or None
        if shape is None:
            raise SpecError("a Bounded needs low, high, and a shape unless the bounds have one")
        dtype = default_dtype(dtype, domain or self._domain)
        super().__init__(shape, device, dtype, low=low, high=high)

    def _validate(self) -> None:
        low, high = self._low, self._high
        if type(low) not in _NUMBERS or type(high) not in _NUMBERS:
            lows, highs = self._bounds(HOST)
            lows, highs = extreme_against(lows, highs, True), extreme_against(highs, lows, False)
            lows, highs = torch.broadcast_tensors(lows, highs)
            empty = ~(lows <= highs) | (lows == math.inf) | (highs == -math.inf)
            if not empty.any():
                return
            low, high = lows[empty][0].item(), highs[empty][0].item()
        if not low <= high or low == math.inf or high == -math.inf:
            raise SpecError(
                f"no {dtype_name(self.dtype)} value lies from low={low} to high={high}; once "
                "rounded to the dtype, low must be at most high, and neither may be NaN"
            )

    def _bounds(self, device: torch.device) -> tuple[Tensor, Tensor]:
        return widen(self._param("low", device)), widen(self._param("high", device))

    def _limits(self, device: torch.device) -> tuple[Any, Any]:
        """The bounds as two numbers if they can be, and else as two tensors."""
        low, high = self._low, self._high
        if type(low) in _NUMBERS and type(high) in _NUMBERS:  # `isinstance` is slow for tensors
            return low, high
        return self._derived(Bounded._bounds, device)

    def _rand(self, size: Shape, generator: Generator | None) -> Tensor:
        dtype, device = self.dtype, self.device
        low, high = self._limits(device)
        numbers = type(low) in _NUMBERS
        if not dtype.is_floating_point:
            if numbers:
                return uniform.whole(low, high, size, dtype, device, generator)
            medium = dtype is not torch.int64 or self._has_plain_width()
            return uniform.whole_between(low.long(), high.long(), size, medium, generator).to(dtype)
        work = at_least_single(dtype)  # a 16-bit draw would skip most values near zero
        if numbers and high - low <= RANGES[work][1]:
            x = torch.empty(size=size, dtype=work, device=device).uniform_(
                low, high, generator=generator
            )
        elif not numbers and self._has_plain_width():
            u = uniform.unit(size, work, device, generator)
            x = torch.lerp(low, high, u) if work is dtype else low.to(work).lerp(high.to(work), u)
        else:
            return uniform.real_between(*self._bounds(device), size, generator)
        return x if work is dtype else x.to(dtype)

    def _has_plain_width(self) -> bool:
        """Whether `high - low` is known to be small enough to compute with."""
        return not is_compiling() and self._derived(_width_is_plain, HOST)

    def _faults(self, x: Tensor) -> list[Fault]:
        return range_faults(x, *self._limits(x.device))

    def _shortcut(self) -> Callable[[Tensor], bool]:
        low, high = self._limits(HOST)
        if isinstance(low, Tensor):
            return bounds_test(low, high)
        full = not self.dtype.is_floating_point and (low, high) == RANGES[self.dtype]
        return is_dense if full else range_test(low, high)

    def _project(self, x: Tensor) -> Tensor:
        dtype = self.dtype
        low, high = self._limits(x.device)
        if x.dtype is not dtype:
            x = saturate(x, dtype)
        if not dtype.is_floating_point:
            return widen(x).clamp(low, high).to(dtype)
        if type(low) is float:  # this order needs one new tensor rather than two
            return x.clamp(low, high).nan_to_num_(min(max(0.0, low), high), math.inf, -math.inf)
        return x.nan_to_num(0.0, math.inf, -math.inf).clamp(low, high)


_NUMBERS = (float, int)


def _width_is_plain(spec: Bounded, device: torch.device) -> bool:
    low, high = spec._bounds(device)
    if not (low.numel() and high.numel()):
        return True
    most = RANGES[at_least_single(spec.dtype)][1] if low.is_floating_point() else uniform.MEDIUM - 1
    return high.max().item() - low.min().item() <= most


class BoundedContinuous(Bounded):
    """The class of every Bounded with a floating dtype."""


class BoundedDiscrete(Bounded):
    """The class of every Bounded with a whole or bool dtype. Its default dtype is int64."""

    _domain = "discrete"


follow_dtype(Bounded, BoundedDiscrete, BoundedContinuous)
