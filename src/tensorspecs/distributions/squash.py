"""Rising maps `x = f(z)` from the real line onto the range of each element of a box.

Everything here takes plain tensors of bounds, and reads none of their values on the host,
except for `occurs` and `is_ordinary`, which are given host tensors.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from tensorspecs.core.tracing import is_tracing
from tensorspecs.distributions.gaussian import MeanSoftplus

_LOG_2 = math.log(2)
#: Above this `softplus(z)` is `z`, and below its negative `exp(z)`, even in float64.
_SOFTPLUS_REACH = 40


class Map(Protocol):
    """A rising map `x = f(z)`."""

    def forward(self, z: Tensor) -> Tensor:
        """`f(z)`."""

    def log_slope(self, z: Tensor) -> Tensor:
        """`log f'(z)`."""

    def inverse(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """`z` and `log f'(z)`. On or beyond a bound they are finite, but mean nothing."""

    def inverse_near_bound(self, log_distance: Tensor, side: int) -> Tensor:
        """The `z` at a distance from the lower (`side` -1) or the upper (+1) bound.

        The distance comes as a logarithm because it may be too small for a float.
        """

    def mean_log_slope(self, loc: Tensor, scale: Tensor) -> Tensor:
        """The mean of `log f'(z)` for a Normal `z`."""


class Identity:
    """Onto the real line."""

    def forward(self, z: Tensor) -> Tensor:
        return z

    def log_slope(self, z: Tensor) -> Tensor:
        return torch.zeros_like(z)

    def inverse(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return x, torch.zeros_like(x)

    def inverse_near_bound(self, log_distance: Tensor, side: int) -> Tensor:
        return torch.zeros_like(log_distance)  # there is no bound

    def mean_log_slope(self, loc: Tensor, scale: Tensor) -> Tensor:
        return torch.zeros_like(loc)


class Softplus:
    """Onto a half-line that runs up (`sign` 1) or down (-1) from `bound`."""

    def __init__(self, bound: Tensor, sign: Tensor) -> None:
        self.bound, self.sign = bound, sign
        self._mean_softplus = MeanSoftplus(bound)

    def forward(self, z: Tensor) -> Tensor:
        return self.bound + self.sign * _softplus(self.sign * z)

    def log_slope(self, z: Tensor) -> Tensor:
        return -_softplus(-self.sign * z)

    def inverse(self, x: Tensor) -> tuple[Tensor, Tensor]:
        distance = self.sign * (x - self.bound)
        distance = distance.masked_fill(distance <= 0, 1)
        log_slope = (-(-distance).expm1()).log()
        return self.sign * (distance + log_slope), log_slope

    def inverse_near_bound(self, log_distance: Tensor, side: int) -> Tensor:
        distance = log_distance.exp()
        z = distance + (-(-distance).expm1()).log()
        return self.sign * torch.where(log_distance < -_SOFTPLUS_REACH, log_distance, z)

    def mean_log_slope(self, loc: Tensor, scale: Tensor) -> Tensor:
        return -self._mean_softplus(self.sign * loc, scale)


class Tanh:
    """Onto the range from `low` to `high`, as `centre + radius * tanh(z)`.

    Values in the middle half of the range are measured from the centre, and the others from the
    nearer bound. Either alone would lose digits: 1 would vanish in a range of ±1e8 if measured from
    a bound, and 1e-20 in the range from 0 to 1 if measured from the centre.
    """

    def __init__(self, low: Tensor, high: Tensor) -> None:
        self.low, self.high = low, high
        # Halving comes first, because the sum or the difference of the bounds may overflow.
        half_low, half_high = low / 2, high / 2
        self._radius = half_high - half_low
        self.log_radius = self._radius.log()
        self._centre = half_low + half_high
        # Exactly what rounding took from the centre (Knuth's two-sum). A narrow range needs it.
        added = self._centre - half_low
        self._centre_error = (half_low - (self._centre - added)) + (half_high - added)
        self._mean_softplus = MeanSoftplus(low, is_two_sided=True)
        self._log_four_radii = self.log_radius + 2 * _LOG_2

    def to_unit(self, x: Tensor) -> Tensor:
        """The linear map that takes the bounds to exactly -1 and 1."""
        u = self._from_centre(x)
        outer = torch.where(
            u < 0, (x - self.low) / self._radius - 1, (x - self.high) / self._radius + 1
        )
        return torch.where(u.abs() < 0.5, u, outer)

    def from_unit(self, u: Tensor) -> Tensor:
        """The inverse of `to_unit`, for `u` from -1 to 1."""
        return self._value(u, self._radius * (1 - u.abs()))

    def _from_centre(self, x: Tensor) -> Tensor:
        return (x - self._centre - self._centre_error) / self._radius

    def _value(self, u: Tensor, distance: Tensor) -> Tensor:
        """The value at `u` in the unit range, given also its distance from the nearer bound."""
        x = self._centre + torch.addcmul(self._centre_error, self._radius, u)
        x = torch.where(u < -0.5, self.low + distance, x)
        return torch.where(u > 0.5, self.high - distance, x)

    def forward(self, z: Tensor) -> Tensor:
        # 1 - tanh|z| = 2 e² / (1 + e²). The radius goes in first, or e² would underflow too soon.
        e = (-z.abs()).exp()
        return self._value(z.tanh(), (self._radius * e) * (2 * e / (1 + e * e)))

    def log_slope(self, z: Tensor) -> Tensor:
        return self.log_radius + 2 * (_LOG_2 + z - _softplus(2 * z))

    def inverse(self, x: Tensor) -> tuple[Tensor, Tensor]:
        x = x.clamp(self.low, self.high)
        u = self._from_centre(x)
        is_low = u < 0
        size = torch.where(is_low, -u, u)  # `abs` would have no gradient at the centre
        distance = torch.where(is_low, x - self.low, self.high - x)
        log_distance = distance.masked_fill(distance == 0, 1).log() - self.log_radius
        # log(1 - |u|) and log(1 + |u|)
        log_near = torch.where(size < 0.5, (-size.clamp(max=0.75)).log1p(), log_distance)
        log_far = size.log1p()
        z = (log_far - log_near) / 2
        return torch.where(is_low, -z, z), self.log_radius + log_far + log_near

    def inverse_near_bound(self, log_distance: Tensor, side: int) -> Tensor:
        log_near = log_distance - self.log_radius
        return side * ((2 - log_near.exp()).log() - log_near) / 2

    def mean_log_slope(self, loc: Tensor, scale: Tensor) -> Tensor:
        # log f'(z) = log(4 radius) - softplus(-2 z) - softplus(2 z)
        return self._log_four_radii - self._mean_softplus(loc, scale)


class OrdinaryTanh(Tanh):
    """Shorter formulas, as precise, for the ranges that `is_ordinary` accepts.

    The bounds alone choose them, so the score of a value does not depend on the rest of its batch.

    Args:
        low: The lower bounds.
        high: The upper bounds.
        avoids_zero: Whether no bound is near zero. Then float64 has digits to spare for squashing
            float32.
        is_centred: Whether every range is symmetric about zero.
    """

    def __init__(self, low: Tensor, high: Tensor, avoids_zero: bool, is_centred: bool) -> None:
        super().__init__(low, high)
        self.avoids_zero, self.is_centred = avoids_zero, is_centred
        #: Whether `forward` works in float64, so that no rounding takes it beyond a bound.
        self.in_double = avoids_zero and low.is_cpu and low.dtype is torch.float32
        self._doubles: tuple[Tensor, Tensor] | None = None
        if self.in_double:
            self._doubles = (high.double() + low.double()) / 2, (high.double() - low.double()) / 2
        self._minus_log_radius = -self.log_radius

    def forward(self, z: Tensor) -> Tensor:
        if self._doubles is None:
            return super().forward(z)
        return torch.addcmul(*self._doubles, z.double().tanh()).float()

    def inverse_inside(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """`inverse`, except that the log-slope is not finite on or beyond a bound."""
        below, above = x - self.low, self.high - x
        # This is radius / cosh(z). Next to a bound of zero, the product could underflow.
        mean_distance = (below * above).sqrt() if self.avoids_zero else below.sqrt() * above.sqrt()
        offset = x if self.is_centred else x - self._centre - self._centre_error
        z = (offset / mean_distance).asinh()
        return z, torch.add(self._minus_log_radius, mean_distance.log(), alpha=2)

    def inverse(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.inverse_inside(torch.where((x > self.low) & (x < self.high), x, self._centre))


def is_ordinary(low: Tensor, high: Tensor) -> bool:
    """Whether closed ranges on the host are neither huge, nor tiny, nor narrow for their place."""
    radius = high / 2 - low / 2
    return bool(((radius < 1e4) & (radius > 1e-4 * low.abs().clamp(min=1))).all())


def _softplus(z: Tensor) -> Tensor:
    """`log(1 + exp(z))`. ONNX Runtime has no Softplus in float64."""
    is_linear = z > _SOFTPLUS_REACH
    e = z.masked_fill(is_linear, 0).exp()
    curve = torch.where(z < -_SOFTPLUS_REACH, e, e.log1p())  # `log1p` rounds the least floats to 0
    return torch.where(is_linear, z, curve)


class Regions(NamedTuple):
    """Which elements have which sort of range: bools for numbers, and bool tensors for tensors."""

    free: Any
    half_open: Any
    closed: Any
    point: Any

    @classmethod
    def of(cls, low: Any, high: Any) -> "Regions":
        """The regions of bounds that are infinite where they are open."""
        no_low, no_high = low == -math.inf, high == math.inf
        finite = (low > -math.inf) & (high < math.inf)
        wide, narrow = high / 2 > low / 2, high / 2 <= low / 2
        return Regions(no_low & no_high, no_low != no_high, finite & wide, narrow)


def occurs(flags: Any) -> bool:
    """Whether a region on the host has any element. Compiled code must assume so for a tensor."""
    if not isinstance(flags, Tensor):
        return bool(flags)
    return is_tracing() or bool(flags.any())


class Squash:
    """The map that suits each element of a box. It computes only the maps that some element needs.

    Args:
        low: The lower bounds, infinite where there is none.
        high: The upper bounds, likewise.
        known: The regions of the same bounds, on the host. `True` stands for any that may occur.
        make_tanh: Makes the map onto the closed ranges.
    """

    def __init__(
        self, low: Tensor, high: Tensor, known: Regions, make_tanh: Callable[..., Tanh]
    ) -> None:
        free, half_open, closed, point = Regions.of(low, high)
        self.low, self.high, self.closed = low, high, closed
        #: The elements that have just one value, which has no density; `None` if there are none.
        self.point: Tensor | None = point if occurs(known.point) else None
        # Each map runs on all elements. Harmless bounds stand in where it is not the one to use,
        # because a NaN there would still reach the gradient.
        self._maps: list[tuple[Tensor, Map]] = []
        self._tanh: Tanh | None = None
        if occurs(known.closed):
            self._tanh = make_tanh(torch.where(closed, low, -1), torch.where(closed, high, 1))
            self._maps.append((closed, self._tanh))
        if occurs(known.half_open):
            rises = high == math.inf
            bound = torch.where(half_open, torch.where(rises, low, high), 0)
            self._maps.append((half_open, Softplus(bound, 2 * rises.to(low.dtype) - 1)))
        #: Whether some element may have a bound that its values approach.
        self.has_bounds = len(self._maps) > 0
        if occurs(known.free) or not self._maps:
            self._maps.append((free, Identity()))
        #: The map of all elements, if they have just one.
        self.only: Map | None = None
        if len(self._maps) == 1 and self.point is None:
            self.only = self._maps[0][1]

    def _merge(self, results: list[Tensor]) -> Tensor:
        """For each element, the result of its map."""
        merged = results[0]
        for (where, _), result in zip(self._maps[1:], results[1:], strict=True):
            merged = torch.where(where, result, merged)
        return merged

    def _each(self, compute: Callable[[Map], Tensor]) -> Tensor:
        if self.only is not None:
            return compute(self.only)
        return self._merge([compute(f) for _, f in self._maps])

    def _pin_points(self, x: Tensor) -> Tensor:
        if self.point is None:
            return x
        return torch.where(self.point, self.low, x)

    def forward(self, z: Tensor) -> Tensor:
        return self._pin_points(self._each(lambda f: f.forward(z)))

    def log_slope(self, z: Tensor) -> Tensor:
        return self._each(lambda f: f.log_slope(z))

    def inverse(self, x: Tensor) -> tuple[Tensor, Tensor]:
        pairs = [f.inverse(x) for _, f in self._maps]
        return self._merge([z for z, _ in pairs]), self._merge([slope for _, slope in pairs])

    def inverse_near_bound(self, log_distance: Tensor, side: int) -> Tensor:
        return self._each(lambda f: f.inverse_near_bound(log_distance, side))

    def mean_log_slope(self, loc: Tensor, scale: Tensor) -> Tensor:
        return self._each(lambda f: f.mean_log_slope(loc, scale))

    def log_radius(self) -> Tensor | float:
        """The logarithm of what `to_unit` divides each element by."""
        return 0.0 if self._tanh is None else self._tanh.log_radius

    def to_unit(self, x: Tensor) -> Tensor:
        """Closed ranges scaled to -1 and 1, points as 0, and other elements as they are."""
        if type(self._tanh) is OrdinaryTanh and self._tanh.is_centred:
            x = x / self._tanh.high  # which is 1 for the other elements
        elif self._tanh is not None:
            x = torch.where(self.closed, self._tanh.to_unit(x), x)
        if self.point is not None:
            x = x.masked_fill(self.point, 0)
        return x

    def from_unit(self, u: Tensor) -> Tensor:
        """The inverse of `to_unit`. In a closed range, what lies beyond ±1 goes to the bound."""
        if self._tanh is not None:
            u = torch.where(self.closed, self._tanh.from_unit(u.clamp(-1, 1)), u)
        return self._pin_points(u)
