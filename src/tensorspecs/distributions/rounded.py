"""A squashed Normal for each element, rounded to integers."""

import copy
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch import Generator, Tensor

from tensorspecs.core.distribution import draw_noise, refuse_nan
from tensorspecs.core.dtypes import saturate, widen
from tensorspecs.core.gradients import Recomputed, needs_only_backward
from tensorspecs.core.shapes import Shape, broadcast
from tensorspecs.core.support import Support
from tensorspecs.core.tracing import is_tracing
from tensorspecs.distributions.boxes import IntegerBox
from tensorspecs.distributions.gaussian import log_mass, log_pdf
from tensorspecs.distributions.normal import MappedNormal, loc_and_log_scale

#: Entropy and KL sum over each value of an element that has at most this many, and else over runs.
_TERMS = 256
#: The runs are short within this many standard deviations of the mean.
_REACH = 6
#: How many masses those sums work out at a time. Each takes about 500 bytes for its gradient.
_MOST_MASSES_ON_HOST, _MOST_MASSES = 2**16, 2**21


class Runs(NamedTuple):
    """Runs of neighbouring integers, by their offsets in an `IntegerBox`.

    The size is given too, since with large offsets it does not follow from the ends in floats.
    """

    first: Tensor
    last: Tensor
    size: Tensor
    mirrored: Tensor


class RoundedNormal(MappedNormal):
    """Each integer has the mass of the reals that round to it; the two ends take the tails.

    Args:
        support: The members.
        params: All means, followed by all log-scales.
        row: The dims of a sample behind the batch dims.
        box: The ranges.
    """

    def __init__(self, support: Support, params: Tensor, row: Shape, box: IntegerBox) -> None:
        super().__init__(support, params, row)
        self._box = box
        self._loc, log_scale = loc_and_log_scale(params.to(box.top.dtype), row, box.point)
        self._scale = log_scale.exp()

    def _values(self, z: Tensor) -> Tensor:
        refuse_nan(self._loc, "hold NaN or infinity")
        return self._box.value(z.detach()).to(self._members.dtype)

    def draw(self, sample_shape: Shape, generator: Generator | None) -> Tensor:
        loc = self._loc
        shape = (*sample_shape, *loc.shape)
        noise = draw_noise(torch.randn, shape, loc.dtype, loc.device, generator)
        return self._values(loc + noise * self._scale)

    @property
    def mode(self) -> Tensor:
        return self._values(self._loc)

    def log_prob(self, value: Any) -> Tensor:
        given, box = widen(self.read(value)), self._box
        x = saturate(given, torch.int64).clamp(box.least, box.most)
        offset, mirrored = box.locate(x)
        runs = Runs(offset, offset, torch.ones_like(offset), mirrored)
        masses = self._log_mass(runs, self._loc, self._scale)
        return self._rule_out(self._total(masses, len(self._row)), x != given, len(self._row))

    def entropy(self, unit: bool = False) -> Tensor:
        return self._expectation(RoundedNormal._surprise, self._loc, self._scale)

    def _kl(self, other: Self) -> Tensor:
        params = self._loc, self._scale, other._loc, other._scale
        return self._expectation(RoundedNormal._log_ratio, *params)

    def _surprise(self, runs: Runs, log_masses: Tensor) -> Tensor:
        return runs.size.log() - log_masses

    def _log_ratio(self, runs: Runs, log_masses: Tensor, loc: Tensor, scale: Tensor) -> Tensor:
        return log_masses - self._log_mass(runs, loc, scale)

    def _expectation(self, term: Callable[..., Tensor], *params: Tensor) -> Tensor:
        """The mean of `term(self, runs, log_masses, *params[2:])` under the first two params."""
        if is_tracing() or not (self._row and self._box.by_count):
            return self._sum_over_runs(term, *params)
        sums = []
        for places, box in self._box.by_count:  # so that narrow ranges do not pay for a wide one
            part, own = copy.copy(self), [x.index_select(-1, places) for x in params]
            part._box, part._loc, part._scale = box, own[0], own[1]
            sums.append(part._sum_over_runs(term, *own))
        return self._add(sums)

    def _sum_over_runs(self, term: Callable[..., Tensor], *params: Tensor) -> Tensor:
        """A large batch takes a few runs at a time, and works them out again for its gradient."""
        count, dims = int(min(self._box.count, _TERMS)) + 1, len(self._row)
        step = count
        if not is_tracing():
            most = _MOST_MASSES_ON_HOST if self._loc.is_cpu else _MOST_MASSES
            elements = broadcast(params[0].shape, params[-1].shape)
            step = max(most // max(math.prod(elements), 1), 1)
        if step >= count:
            return self._total(self._partial_sum(term, 0, count, *params), dims)
        total = params[0].new_zeros(())
        for start in range(0, count, step):
            part = partial(self._partial_sum, term, start, min(start + step, count))
            if needs_only_backward(*params):
                part = partial(Recomputed.apply, part)
            total = total + part(*params)
        return self._total(total, dims)

    def _partial_sum(
        self, term: Callable[..., Tensor], start: int, stop: int, *params: Tensor
    ) -> Tensor:
        runs, is_empty = self._runs(start, stop, max(params[0].ndim, params[-1].ndim))
        log_masses = self._log_mass(runs, *params[:2])
        terms = term(self, runs, log_masses, *params[2:])
        return (log_masses.exp() * terms.masked_fill(is_empty, 0)).sum(0)

    def _runs(self, start: int, stop: int, ndim: int) -> tuple[Runs, Tensor]:
        """Some of the runs that cover each range, and which of them are empty.

        They lie along a new dim before `ndim` others. Run `i` lies between cuts `i - 1` and `i`.
        """
        box, column = self._box, (-1, *[1] * ndim)
        bottom, top, tail = box.bottom, box.top, _tail_offset(box)
        mirrored = box.squash.closed & (self._loc > 0)
        first_cut, end = max(start - 1, 0), min(stop, box.count, _TERMS)
        steps = torch.arange(first_cut, end, dtype=top.dtype, device=top.device).view(column)
        cuts = bottom + 1 + steps
        if box.count > _TERMS:
            loc = torch.where(mirrored, -self._loc, self._loc).detach()
            cuts = torch.where(top - bottom < _TERMS, cuts, self._cuts_around(loc, steps))
        cuts = cuts.clamp(bottom + 1, tail)
        first = torch.cat([bottom.expand_as(cuts[:1]), cuts])
        last = torch.cat([cuts - 1, top.expand_as(cuts[:1])])
        # A final run that is just the tail has nearly all of its mass on one integer.
        size = torch.cat([cuts - first[:-1], (cuts[-1:] < tail) * (top - cuts[-1:]) + 1])
        first, last, size = (x[start - first_cut : stop - first_cut] for x in (first, last, size))
        return Runs(first, last.clamp(min=first), size.clamp(min=1), mirrored), size == 0

    def _cuts_around(self, loc: Tensor, steps: Tensor) -> Tensor:
        """Offsets at which to cut a wide range, evenly spaced in `z` where the mass is."""
        box, reach = self._box, _REACH * self._scale.detach()
        # Beyond these, every `z` gives the first or the last integer, so cuts would be wasted.
        z_min, _ = box.squash.inverse(box.bottom + 0.5)
        z_max, _ = box.squash.inverse(_tail_offset(box) - 0.5)
        start, end = (loc - reach).clamp(z_min, z_max), (loc + reach).clamp(z_min, z_max)
        # The lower half of the cuts lie just below a value, and the upper half just above one.
        is_upper = (steps >= _TERMS // 2).to(steps.dtype)
        z = torch.lerp(start, end, (steps - is_upper) / (_TERMS - 2))
        return torch.where(z >= z_max, box.top, box.squash.forward(z).round() + is_upper)

    def _log_mass(self, runs: Runs, loc: Tensor, scale: Tensor) -> Tensor:
        """The log-probability of each run."""
        first, last, size, mirrored = runs
        box, info = self._box, torch.finfo(first.dtype)
        loc = torch.where(mirrored, -loc, loc)
        start, _ = box.squash.inverse(first - 0.5)
        end, _ = box.squash.inverse(last + 0.5)
        at_bottom = first <= box.bottom
        at_top = (last >= box.top) | (first >= _tail_offset(box))
        far = info.max**0.25  # stands for infinity, whose gradient would be NaN
        low = torch.where(at_bottom, -far, (start - loc) / scale)
        high = torch.where(at_top, far, (end - loc) / scale)
        # Where the ends of the run nearly meet in `z`, the slope gives its width more precisely.
        _, log_slope = box.squash.inverse((first + last) / 2)
        width = end - start
        width = torch.where(width > info.eps ** (1 / 3), width, size / log_slope.exp())
        width = width / scale
        # A difference of two CDFs cancels over a narrow run, where the density is flat instead.
        is_narrow = (width * (1 + low.abs()) < info.eps**0.25) & ~(at_bottom | at_top)
        flat = log_pdf((start - loc) / scale + width / 2) + width.log()
        return torch.where(is_narrow, flat, log_mass(low, high))


def _tail_offset(box: IntegerBox) -> Tensor:
    """The offset that takes the upper tail: the top, or just below it if floats are too coarse."""
    return box.top - (box.top * (2 * torch.finfo(box.top.dtype).eps)).floor()
