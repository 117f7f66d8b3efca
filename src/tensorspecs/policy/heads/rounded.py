"""A squashed Normal for each element, rounded to whole numbers."""

import math
from typing import Any, Self

import torch
from torch import Tensor
from torch.special import log_ndtr

from tensorspecs.core.dtypes import saturate, widen
from tensorspecs.core.shapes import Shape
from tensorspecs.kinds.interval import Interval
from tensorspecs.policy.boxes import Lattice
from tensorspecs.policy.heads.normal import MappedNormal, normal_of
from tensorspecs.policy.values import widest_float

#: Entropy and KL sum over each value of an element that has at most this many, and else over runs.
_TERMS = 256
_LOG_ROOT_2PI = math.log(2 * math.pi) / 2


class RoundedNormal(MappedNormal):
    """Each whole number has the mass of the reals that round to it; the ends take the tails."""

    def __init__(self, spec: Interval, params: Tensor, event: Shape, lattice: Lattice) -> None:
        super().__init__(spec, params, event)
        self._lattice = lattice
        self._normal = normal_of(params, event, widest_float(params.device))

    def _values(self, z: Tensor) -> Tensor:
        return self._lattice.value(self._lattice.squash.forward(z)).to(self._spec.dtype)

    def log_prob(self, value: Any) -> Tensor:
        given, lattice = widen(self._read(value)), self._lattice
        x = saturate(given, torch.int64).clamp(lattice.least, lattice.most)
        offset = lattice.offset(x)
        masses = self._log_mass(offset, torch.ones_like(offset))
        return self._total(masses.masked_fill(x != given, -math.inf), len(self._event))

    def entropy(self) -> Tensor:
        first, size = self._runs(self._normal.loc.ndim)
        masses = self._log_mass(first, size.clamp(min=1))
        return self._expectation(size.clamp(min=1).log() - masses, masses, size)

    def _kl(self, other: Self) -> Tensor:
        first, size = self._runs(max(self._normal.loc.ndim, other._normal.loc.ndim))
        p, q = (head._log_mass(first, size.clamp(min=1)) for head in (self, other))
        return self._expectation(p - q, p, size)

    def _expectation(self, terms: Tensor, log_masses: Tensor, size: Tensor) -> Tensor:
        weighted = log_masses.exp() * terms.masked_fill(size == 0, 0)
        return self._total(weighted.sum(0), len(self._event))

    def _runs(self, ndim: int) -> tuple[Tensor, Tensor]:
        """The first offsets and the sizes of runs that cover each range, along a new first dim."""
        lattice, normal = self._lattice, self._normal
        bottom, top, column = lattice.bottom, lattice.top, (-1, *[1] * ndim)
        steps = torch.arange(min(lattice.count, _TERMS), dtype=top.dtype, device=top.device)
        cuts = bottom + 1 + steps.view(column)
        if lattice.count > _TERMS:
            # Cut where the mass is: below the values down to 6 sigma, and above those up to it.
            upper = (steps >= _TERMS // 2).to(top.dtype).view(column)
            sigmas = (steps.view(column) - upper) * (12 / (_TERMS - 2)) - 6
            reached = lattice.squash.forward(normal.loc + normal.scale * sigmas).detach().round()
            cuts = torch.where(top - bottom < _TERMS, cuts, reached + upper)
        cuts = cuts.clamp(bottom + 1, top)
        first = torch.cat([bottom.expand_as(cuts[:1]), cuts])
        return first, torch.cat([cuts, (top + 1).expand_as(cuts[:1])]) - first

    def _log_mass(self, first: Tensor, size: Tensor) -> Tensor:
        """The log-probability of the `size` values from the offset `first` on."""
        lattice, normal = self._lattice, self._normal
        start, _ = lattice.squash.inverse(first - 0.5)
        end, _ = lattice.squash.inverse(first - 0.5 + size)
        far = torch.finfo(start.dtype).max ** 0.25
        low = torch.where(first <= lattice.bottom, -far, (start - normal.loc) / normal.scale)
        high = torch.where(first + size - 1 >= lattice.top, far, (end - normal.loc) / normal.scale)
        # A difference of two CDFs cancels over a narrow run, where the density is flat instead.
        middle, log_slope = lattice.squash.inverse(first + (size - 1) / 2)
        flat = normal.log_prob(middle) - log_slope + size.log()
        narrow = (high - low) * (1 + low.abs()) < torch.finfo(start.dtype).eps ** 0.25
        return torch.where(narrow, flat, _log_normal_mass(low, high))


def _log_normal_mass(low: Tensor, high: Tensor) -> Tensor:
    """`log P(low < z < high)` for a standard normal, worked out in the precise lower tail."""
    mirror = low + high > 0
    low, high = torch.where(mirror, -high, low), torch.where(mirror, -low, high)
    upper = _log_cdf(high)
    ratio = (_log_cdf(low) - upper).clamp(max=-torch.finfo(low.dtype).eps)
    return upper + (-ratio.expm1()).log()


def _log_cdf(z: Tensor) -> Tensor:
    """`log_ndtr`, with its asymptote in the far tail, where torch's gradient overflows."""
    limit = torch.finfo(z.dtype).eps ** -0.25
    tail = z.clamp(max=-limit)
    asymptote = -tail.square() / 2 - (-tail).log() - _LOG_ROOT_2PI
    return torch.where(z < -limit, asymptote, log_ndtr(z.clamp(-limit, limit)))
