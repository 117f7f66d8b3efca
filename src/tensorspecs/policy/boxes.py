"""The ranges of a Bounded or an Unbounded, in the forms that scaling and sampling need."""

import math

import torch
from torch import Tensor
from torch.compiler import is_compiling

from tensorspecs.core.devices import HOST
from tensorspecs.core.dtypes import RANGES, Number, at_least_single, saturate
from tensorspecs.kinds import Bounded, Unbounded
from tensorspecs.kinds.interval import Interval
from tensorspecs.policy.squash import Regions, Squash
from tensorspecs.policy.values import widest_float


def real_box(spec: Bounded, device: torch.device) -> Squash:
    """The map onto a Bounded of floats."""
    work = at_least_single(spec.dtype)
    low, high = spec._bounds(device)
    known = Regions.of(*spec._limits(HOST))
    return Squash(low.to(work), high.to(work), known, torch.finfo(spec.dtype).eps)


def real_line(spec: Unbounded, device: torch.device) -> Squash:
    """The map onto an Unbounded of floats."""
    end = torch.full((), math.inf, dtype=at_least_single(spec.dtype), device=device)
    return Squash(-end, end, Regions.of(-math.inf, math.inf), 0.0)


class Lattice:
    """A box of whole numbers, as real offsets from one of its bounds.

    Floats cannot tell large neighbours apart, but they hold the offsets in a small box exactly.

    Args:
        spec: The box.
        device: Where to keep its tensors.
        open_ends: A lower bound at or below the first, or an upper one at or above the second,
            counts as no bound.
    """

    def __init__(self, spec: Interval, device: torch.device, open_ends: tuple[int, int]) -> None:
        self.least, self.most, no_low, no_high = _ends(spec, device, open_ends)
        self.origin = torch.where(no_low, self.most.masked_fill(no_high, 0), self.least)
        self.bottom, self.top = self.offset(self.least), self.offset(self.most)
        least, most, host_no_low, host_no_high = _ends(spec, HOST, open_ends)
        known = Regions(
            free=host_no_low & host_no_high,
            half=host_no_low != host_no_high,
            closed=~(host_no_low | host_no_high),
            point=False,
        )
        #: The map onto the offsets, each of which owns the reals that round to it.
        self.squash = Squash(
            torch.where(no_low, -math.inf, self.bottom - 0.5),
            torch.where(no_high, math.inf, self.top + 0.5),
            known,
            0.0,
        )
        #: The most values that any element has; compiled code assumes the worst.
        self.count: Number = math.inf
        if not is_compiling() and least.numel():
            self.count = int(_difference(most, least).max()) + 1

    def offset(self, x: Tensor) -> Tensor:
        """The offsets of int64 values."""
        return _difference(x, self.origin)

    def value(self, offset: Tensor) -> Tensor:
        """The members, in int64, that are nearest to real offsets."""
        offset = offset.detach().nan_to_num(0.0).round().clamp(self.bottom, self.top)
        half = (offset / 2).floor()  # the whole offset may be beyond int64
        step = saturate(half, torch.int64)
        x = self.origin + step + step + (offset - 2 * half).long()
        x = torch.where(offset >= self.top, self.most, x)
        return torch.where(offset <= self.bottom, self.least, x).clamp(self.least, self.most)


def whole_box(spec: Bounded, device: torch.device) -> Lattice:
    """The lattice of a Bounded. The end of a wide dtype's range is what `inf` was cast to."""
    least, most = RANGES[spec.dtype]
    if most < 2**31 - 1:
        return Lattice(spec, device, (int(least) - 1, int(most) + 1))
    return Lattice(spec, device, (int(least) or -1, int(most)))


def whole_line(spec: Unbounded, device: torch.device) -> Lattice:
    """The lattice of an Unbounded."""
    least, most = RANGES[spec.dtype]
    return Lattice(spec, device, (int(least), int(most)))


def _ends(
    spec: Interval, device: torch.device, open_ends: tuple[int, int]
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The least and the greatest members, and where each of them counts as no bound."""
    least, most = torch.broadcast_tensors(*[bound.long() for bound in spec._bounds(device)])
    return least, most, least <= open_ends[0], most >= open_ends[1]


def _difference(a: Tensor, b: Tensor) -> Tensor:
    """`a - b` as a float, by way of halves, whose difference cannot overflow."""
    work = widest_float(a.device)
    return 2 * (a // 2 - b // 2).to(work) + (a % 2 - b % 2).to(work)
