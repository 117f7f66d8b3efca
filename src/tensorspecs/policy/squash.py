"""Rising maps from the real line onto the range of each element of a box."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from numpy.polynomial.hermite_e import hermegauss
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn.functional import softplus

_LOG_2 = math.log(2)


def between(low: Tensor, high: Tensor, u: Tensor) -> Tensor:
    """`low` for -1 and `high` for 1, exactly, and without the `high - low` that may overflow."""
    return low * ((1 - u) / 2) + high * ((1 + u) / 2)


def shares(low: Tensor, high: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """The fractions of a range that lie below and above `x`. Halving first avoids overflow."""
    low, high, x = low / 2, high / 2, x / 2
    return (x - low) / (high - low), (high - x) / (high - low)


class Map(Protocol):
    """A rising map `x = f(z)`."""

    def forward(self, z: Tensor) -> Tensor:
        """`f(z)`."""

    def inverse(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """`z` and `log f'(z)`. Both are finite for any finite `x`, even on or beyond a bound."""

    def mean_log_slope(self, loc: Tensor, scale: Tensor) -> Tensor:
        """The mean of `log f'(z)` for a normal `z`."""


class Identity:
    """Onto the whole line."""

    def forward(self, z: Tensor) -> Tensor:
        return z

    def inverse(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return x, torch.zeros_like(x)

    def mean_log_slope(self, loc: Tensor, scale: Tensor) -> Tensor:
        return torch.zeros_like(loc)


class Softplus:
    """Onto a half-line that runs up (`sign` 1) or down (-1) from `edge`."""

    def __init__(self, edge: Tensor, sign: Tensor, resolution: float) -> None:
        self.edge, self.sign = edge, sign
        self.gap = _gap(edge.abs() * resolution)

    def forward(self, z: Tensor) -> Tensor:
        return self.edge + self.sign * softplus(self.sign * z)

    def inverse(self, x: Tensor) -> tuple[Tensor, Tensor]:
        depth = (self.sign * (x - self.edge)).clamp(min=self.gap)
        log_slope = (-(-depth).expm1()).log()
        return self.sign * (depth + log_slope), log_slope

    def mean_log_slope(self, loc: Tensor, scale: Tensor) -> Tensor:
        return self.sign * loc / 2 - _mean_log_cosh(loc / 2, scale / 2) - _LOG_2


class Tanh:
    """Onto the range from `low` to `high`."""

    def __init__(self, low: Tensor, high: Tensor, resolution: float) -> None:
        self.low, self.high, radius = low, high, high / 2 - low / 2
        self.log_radius = radius.log()
        self.low_gap = _gap(low.abs() / radius * (resolution / 2))
        self.high_gap = _gap(high.abs() / radius * (resolution / 2))

    def forward(self, z: Tensor) -> Tensor:
        return between(self.low, self.high, z.tanh())

    def inverse(self, x: Tensor) -> tuple[Tensor, Tensor]:
        below, above = shares(self.low, self.high, x.clamp(self.low, self.high))
        below, above = below.clamp(min=self.low_gap).log(), above.clamp(min=self.high_gap).log()
        return (below - above) / 2, below + above + (self.log_radius + 2 * _LOG_2)

    def mean_log_slope(self, loc: Tensor, scale: Tensor) -> Tensor:
        return self.log_radius - 2 * _mean_log_cosh(loc, scale)


def _gap(step: Tensor) -> Tensor:
    """How far inside a bound to read a value that was rounded onto it, given the rounding step."""
    return (step / 4).clamp(torch.finfo(step.dtype).eps / 4, 0.25)


class Regions(NamedTuple):
    """Which elements have which sort of range: bools for numbers, and bool tensors for tensors."""

    free: Any
    half: Any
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
    return (is_compiling() or bool(flags.any())) if isinstance(flags, Tensor) else bool(flags)


class Squash:
    """The map that suits each element of a box. It computes only the maps that some element needs.

    Args:
        low: The lower bounds, infinite where there is none.
        high: Likewise.
        known: The regions of the same bounds, on the host.
        resolution: The relative step to which values will be rounded.
    """

    def __init__(self, low: Tensor, high: Tensor, known: Regions, resolution: float) -> None:
        free, half, closed, point = Regions.of(low, high)
        self.low, self.high, self.closed = low, high, closed
        #: The elements that have just one value, which has no density; `None` if there are none.
        self.point: Tensor | None = point if occurs(known.point) else None
        #: Finite bounds: -1 and 1 stand in for those that are not closed.
        self.ends = torch.where(closed, low, -1), torch.where(closed, high, 1)
        self.pieces: list[tuple[Tensor, Map]] = []
        if occurs(known.closed):
            self.pieces.append((closed, Tanh(*self.ends, resolution)))
        if occurs(known.half):
            rises = high == math.inf
            edge = torch.where(half, torch.where(rises, low, high), 0)
            self.pieces.append((half, Softplus(edge, 2 * rises.to(low.dtype) - 1, resolution)))
        if occurs(known.free) or not self.pieces:
            self.pieces.append((free, Identity()))

    def _merge(self, parts: list[Tensor]) -> Tensor:
        merged = parts[0]
        for (where, _), part in zip(self.pieces[1:], parts[1:], strict=True):
            merged = torch.where(where, part, merged)
        return merged

    def _each(self, compute: Callable[[Map], Tensor]) -> Tensor:
        return self._merge([compute(piece) for _, piece in self.pieces])

    def forward(self, z: Tensor) -> Tensor:
        x = self._each(lambda piece: piece.forward(z))
        return x if self.point is None else torch.where(self.point, self.low, x)

    def inverse(self, x: Tensor) -> tuple[Tensor, Tensor]:
        pairs = [piece.inverse(x) for _, piece in self.pieces]
        return self._merge([z for z, _ in pairs]), self._merge([slope for _, slope in pairs])

    def mean_log_slope(self, loc: Tensor, scale: Tensor) -> Tensor:
        return self._each(lambda piece: piece.mean_log_slope(loc, scale))


_NODES, _WEIGHTS = (tuple(column.tolist()) for column in hermegauss(16))
#: The blur for which the mean of `|z + noise|` equals `log(2 cosh z)` at zero.
_BLUR = _LOG_2 * math.sqrt(math.pi / 2)


def _mean_log_cosh(loc: Tensor, scale: Tensor) -> Tensor:
    """The mean of `log cosh z` for a normal `z`.

    Quadrature alone steps over the bend at zero once the scale is large. A blurred `|z|` has nearly
    the same bend and a mean in closed form, which leaves only a small remainder to integrate.
    """
    rule = torch.tensor([_NODES, _WEIGHTS], dtype=loc.dtype, device=loc.device)
    z = (loc[..., None] + scale[..., None] * rule[0]).abs().clamp(max=20)
    remainder = z + softplus(-2 * z) - _mean_abs(z, _BLUR)
    blurred = _mean_abs(loc, (scale.square() + _BLUR**2).sqrt())
    return blurred + (remainder * rule[1]).sum(-1) / math.sqrt(2 * math.pi) - _LOG_2


def _mean_abs(loc: Tensor, scale: Tensor | float) -> Tensor:
    ratio = (loc / (scale * math.sqrt(2))).clamp(-10, 10)
    return loc * ratio.erf() + scale * math.sqrt(2 / math.pi) * (-ratio.square()).exp()
