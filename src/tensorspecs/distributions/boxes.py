"""The ranges of a Bounded or an Unbounded, in the forms that scaling and distributions need."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tensorspecs.core.devices import HOST, widest_float
from tensorspecs.core.dtypes import RANGES, Number, saturate
from tensorspecs.core.tracing import derived, is_readable, is_tracing
from tensorspecs.distributions.gaussian import LOG_ROOT_2PI
from tensorspecs.distributions.squash import (
    OrdinaryTanh,
    Regions,
    Squash,
    Tanh,
    is_ordinary,
    occurs,
)

#: A value is near a bound within this share of the range's radius, or this much if it has none.
_NEAR = 0.005
#: A bound gets so little of the mass near it that no number of samples would show it.
_MOST_LOG_SHARE = -15
#: Sums over the values of integer ranges take those of up to so many values together.
_COUNT_CLASSES = (8, 48)


class Tail(NamedTuple):
    """The reals next to a bound that round onto it."""

    #: The bound, or NaN, which equals no value, where there is none.
    bound: Tensor
    #: The `z` beyond which the squash gives those reals.
    start: Tensor
    #: The logarithm of the length of their interval.
    log_width: Tensor
    #: How far in `z` that start lies beyond the values that are merely near the bound.
    lead: Tensor
    #: The logarithm of the share that the bound gets of the mass of those.
    log_share: Tensor


class Edge(NamedTuple):
    """The last value before a bound through which a gradient can pass, and back again."""

    #: That value, or infinity where there is no bound.
    value: Tensor
    #: The `z` beyond which the squash gives values further out.
    start: Tensor


class FloatBox:
    """A box of floats.

    Args:
        low: The lower bounds, in the dtype to compute in.
        high: The upper bounds, likewise.
        dtype: The dtype of the box's values.
        host_bounds: The same bounds as numbers or host tensors, unless they are those of one call.
    """

    def __init__(
        self,
        low: Tensor,
        high: Tensor,
        dtype: torch.dtype,
        host_bounds: tuple[Any, Any] | None = None,
    ) -> None:
        self.low, self.high, self.dtype = low, high, dtype
        smallest, largest = RANGES[dtype]
        #: The least and the greatest finite members.
        self.least, self.most = low.clamp(min=smallest), high.clamp(max=largest)
        #: Whether every finite float of the dtype to compute in is a member.
        self.is_unbounded = False
        ends = open_ends(low, high, dtype)
        if host_bounds is None:
            if is_readable(low):
                known = Regions.of(*ends)
            else:
                known = Regions(free=True, half_open=True, closed=True, point=True)
            self.squash = Squash(*ends, known, Tanh)
        else:
            known = Regions.of(*open_ends(*host_bounds, dtype))
            self.squash = Squash(*ends, known, _choose_tanh(host_bounds, known.closed))
            self.is_unbounded = low.dtype is dtype and not occurs(
                (host_bounds[0] > smallest) | (host_bounds[1] < largest) | known.point
            )
        #: The standard Normal's log-density at 0, and its entropy. Torch takes a tensor sooner
        #: than a number.
        self.log_peak = low.new_full((), -LOG_ROOT_2PI)
        self.standard_entropy = low.new_full((), LOG_ROOT_2PI + 0.5)
        #: The lower and the upper tail; `None` if no element has a bound.
        self.tails: tuple[Tail, Tail] | None = None
        if self.squash.has_bounds:
            self._radius = (ends[1] / 2 - ends[0] / 2).detach().where(self.squash.closed, 1)
            self.tails = self._tail(self.squash.low, -1), self._tail(self.squash.high, 1)

    def log_step(self, x: Tensor, direction: int) -> Tensor:
        """The logarithm of the step from a value to the next one above (+1) or below (-1)."""
        # Kernels compute 16-bit floats in float32, where `nextafter` finds a finer step, so it is
        # scaled to the values' dtype.
        step = (x.nextafter(torch.full_like(x, direction * math.inf)) - x).abs()
        log_step = step.log() + math.log(torch.finfo(self.dtype).eps / torch.finfo(x.dtype).eps)
        return log_step.clamp(min=log_least_positive(self.dtype))

    def _tail(self, bound: Tensor, side: int) -> Tail:
        bound = bound.detach()
        exists = bound.isfinite()
        if self.squash.point is not None:
            exists = exists & ~self.squash.point
        log_width = torch.where(exists, self.log_step(bound, -side) - math.log(2), 0)
        start = self.squash.inverse_near_bound(log_width, side)
        near = self.squash.inverse_near_bound((_NEAR * self._radius).log(), side)
        lead = (side * (start - near)).clamp(min=0)
        log_share = (log_width - self._radius.log()).clamp(max=_MOST_LOG_SHARE)
        return Tail(torch.where(exists, bound, math.nan), start, log_width, lead, log_share)

    @derived
    def edges(self) -> tuple[Edge, Edge]:
        """The lower and the upper edge of a box that has `tails`."""
        assert self.tails is not None
        if self.low.requires_grad or self.high.requires_grad:
            gap = self._radius * 1e-4  # any nearer, huge gradients by value and bound would cancel
        else:
            gap = (self._radius / 100).clamp(max=least_divisor(self.dtype))
        return self._edge(self.tails[0], gap, -1), self._edge(self.tails[1], gap, 1)

    def _edge(self, tail: Tail, least_gap: Tensor, side: int) -> Edge:
        half_step, is_open = tail.log_width.exp(), tail.bound.isnan()
        value = tail.bound - side * torch.maximum(2 * half_step, least_gap)
        value = value.to(self.dtype).to(value.dtype)
        log_distance = (side * (tail.bound - value) - half_step).log().masked_fill(is_open, 0)
        start = self.squash.inverse_near_bound(log_distance, side).detach()
        return Edge(value.masked_fill(is_open, side * math.inf), start)


def _choose_tanh(host_bounds: tuple[Any, Any], closed: Any) -> Callable[[Tensor, Tensor], Tanh]:
    """The map with the shortest formulas that suit all `closed` ranges of a box."""
    if is_tracing():
        return Tanh
    low, high = (torch.as_tensor(x, dtype=torch.float64, device=HOST) for x in host_bounds)
    low, high, closed = torch.broadcast_tensors(low, high, torch.as_tensor(closed, device=HOST))
    low, high = low[closed], high[closed]
    if not is_ordinary(low, high):
        return Tanh
    avoids_zero = bool((torch.minimum(low.abs(), high.abs()) > 1e-4 * (high - low)).all())
    return partial(OrdinaryTanh, avoids_zero=avoids_zero, is_centred=torch.equal(low, -high))


def log_least_positive(dtype: torch.dtype) -> float:
    """The logarithm of the least positive value of a float dtype."""
    info = torch.finfo(dtype)
    return math.log(info.tiny) + math.log(info.eps)


def least_divisor(dtype: torch.dtype) -> float:
    """The least number by which a gradient of this dtype can be divided, with room to spare."""
    return float(torch.finfo(dtype).tiny ** 0.75)


def open_ends(low: Any, high: Any, dtype: torch.dtype) -> tuple[Any, Any]:
    """Float bounds, numbers or tensors, made infinite where they only stand for "no bound".

    Such a bound is the end of the dtype's range. The ends of float32 and bfloat16 count in a wider
    dtype too, so that a cast to it does not close them. A half line that starts at the end of the
    range has one finite value, and becomes that point.
    """
    where: Callable[..., Any] = torch.where if isinstance(low, Tensor) else _choose
    largest = RANGES[dtype][1]
    low, high = where(high == -largest, high, low), where(low == largest, low, high)
    no_low, no_high = low == -largest, high == largest
    for narrower in (torch.bfloat16, torch.float32):
        end = RANGES[narrower][1]
        if end < largest:
            no_low, no_high = no_low | (low == -end), no_high | (high == end)
    no_low, no_high = no_low & (low < high), no_high & (low < high)
    return where(no_low, -math.inf, low), where(no_high, math.inf, high)


def _choose(condition: bool, if_true: float, if_false: float) -> float:
    """`torch.where` for numbers."""
    return if_true if condition else if_false


class IntegerBox:
    """A box of integers, as real offsets from one of its bounds.

    Floats cannot tell large neighbours apart, but they hold small offsets exactly. A closed range
    is symmetric, so its upper half is `mirrored`: measured downwards from the upper bound.

    Args:
        bounds: The least and the greatest members, as integer tensors on the device to compute on.
        host_bounds: The same on the host, unless they are those of one call.
        open_at: A lower bound at or below the first, or an upper one at or above the second,
            counts as no bound.
    """

    def __init__(
        self,
        bounds: tuple[Tensor, Tensor],
        host_bounds: tuple[Tensor, Tensor] | None,
        open_at: tuple[int, int],
    ) -> None:
        self._open_at = open_at
        self.least, self.most, no_low, no_high = _integer_ends(bounds, open_at)
        self._origin = torch.where(no_low, self.most.masked_fill(no_high, 0), self.least)
        #: The offsets of the least and of the greatest members.
        self.bottom = _difference(self.least, self._origin)
        self.top = _difference(self.most, self._origin)
        #: The elements that have just one value; `None` if there are none.
        self.point: Tensor | None = self.least == self.most
        #: The most values that any element has; the worst is assumed where it cannot be seen.
        self.count: Number = math.inf
        #: The least and the greatest members on the host, if they can be seen.
        self._host_ends: tuple[Tensor, Tensor] | None = None
        known = Regions(free=True, half_open=True, closed=True, point=False)
        if host_bounds is None and is_readable(self.least):
            host_bounds = bounds
        if host_bounds is not None:
            least, most, open_low, open_high = _integer_ends(host_bounds, open_at)
            closed = ~(open_low | open_high)
            known = Regions(open_low & open_high, open_low != open_high, closed, point=False)
            if not occurs(least == most):
                self.point = None
            if not is_tracing() and least.numel():
                self._host_ends = least, most
                self.count = int(_difference(most, least).max()) + 1
        #: The map onto the offsets, each of which stands for the reals that round to it.
        self.squash = Squash(
            torch.where(no_low, -math.inf, self.bottom - 0.5),
            torch.where(no_high, math.inf, self.top + 0.5),
            known,
            Tanh,
        )
        # Unit scaling measures from an integer near the centre, so that small values survive wide
        # bounds. It is an even number of steps from the lower bound, which decides how ties round.
        self._centre = self.least + 2 * (self.most // 4 - self.least // 4)
        self._centre_error = ((self.most - self._centre) + (self.least - self._centre)) / 2

    @derived
    def by_count(self) -> "list[tuple[Tensor, IntegerBox]]":
        """For a vector of unlike ranges, the places and the box of each class of widths."""
        if self._host_ends is None or self.least.ndim != 1:
            return []
        least, most = self._host_ends
        limits = least.new_tensor(_COUNT_CLASSES)
        classes = (_difference(most, least)[:, None] >= limits).sum(-1)
        groups = []
        for each in set(classes.tolist()):
            found = (classes == each).nonzero()[:, 0]
            places = found.to(self.least.device)
            bounds, on_host = (self.least[places], self.most[places]), (least[found], most[found])
            groups.append((places, IntegerBox(bounds, on_host, self._open_at)))
        return groups if len(groups) > 1 else []

    def locate(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The offsets of int64 members, and which of them are mirrored."""
        upwards, downwards = _difference(x, self._origin), _difference(self.most, x)
        mirrored = self.squash.closed & (downwards < upwards)
        return torch.where(mirrored, downwards, upwards), mirrored

    def value(self, z: Tensor) -> Tensor:
        """The int64 members that the squash gives for `z`."""
        mirrored = self.squash.closed & (z > 0)
        offset = self.squash.forward(torch.where(mirrored, -z, z))
        offset = offset.nan_to_num(0.0).round().clamp(self.bottom, self.top)
        x = self._with_ends(_add(self._origin, offset), offset <= self.bottom, offset >= self.top)
        return torch.where(mirrored, self.most - (x - self.least), x)

    def to_unit(self, x: Tensor) -> Tensor:
        """Int64 values as floats, with closed ranges scaled to -1 and 1."""
        u = (_difference(x, self._centre) - self._centre_error) / (self.top.clamp(min=1) / 2)
        return torch.where(self.squash.closed, u, x.to(u.dtype))

    def from_unit(self, u: Tensor) -> Tensor:
        """The inverse of `to_unit`, rounded to int64."""
        scaled = u.detach().to(self.top.dtype).clamp(-1, 1)
        offset = (scaled * (self.top / 2) + self._centre_error).round()
        x = self._with_ends(_add(self._centre, offset.nan_to_num(0.0)), ~(scaled > -1), scaled == 1)
        return torch.where(self.squash.closed, x, saturate(u, torch.int64))

    def _with_ends(self, x: Tensor, at_least: Tensor, at_most: Tensor) -> Tensor:
        """`x` with the bounds put in exactly, since a rounded offset may miss them or overflow."""
        x = torch.where(at_least, self.least, torch.where(at_most, self.most, x))
        return x.clamp(self.least, self.most)


def _integer_ends(
    bounds: tuple[Tensor, Tensor], open_at: tuple[int, int]
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The least and the greatest members in int64, and where each of them counts as no bound."""
    least, most = torch.broadcast_tensors(*[bound.long() for bound in bounds])
    return least, most, least <= open_at[0], most >= open_at[1]


def _difference(a: Tensor, b: Tensor) -> Tensor:
    """`a - b` as a float, by way of halves, whose difference cannot overflow."""
    work = widest_float(a.device)
    return 2 * (a // 2 - b // 2).to(work) + (a % 2 - b % 2).to(work)


def _add(origin: Tensor, offset: Tensor) -> Tensor:
    """`origin + offset` in int64, by way of halves, since the rounded float may be beyond int64."""
    half = (offset / 2).floor()
    step = saturate(half, torch.int64)
    return origin + step + step + (offset - 2 * half).long()
