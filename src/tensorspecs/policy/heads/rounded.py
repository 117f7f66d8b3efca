"""A squashed Normal for each element, rounded to integers."""

from typing import Any, Self

import torch
from torch import Tensor

from tensorspecs.core.dtypes import saturate, widen
from tensorspecs.core.shapes import Shape
from tensorspecs.kinds.interval import Interval
from tensorspecs.policy.boxes import IntegerBox
from tensorspecs.policy.gaussian import log_mass, log_pdf
from tensorspecs.policy.heads.head import Head, refuse_nan
from tensorspecs.policy.heads.normal import loc_and_log_scale

#: Entropy and KL sum over each value of an element that has at most this many, and else over runs.
_TERMS = 256
#: The runs are short within this many standard deviations of the mean.
_REACH = 6


class RoundedNormal(Head):
    """Each integer has the mass of the reals that round to it; the two ends take the tails.

    Args:
        spec: The spec.
        params: As for any head.
        event: Likewise.
        box: The ranges.
    """

    def __init__(self, spec: Interval, params: Tensor, event: Shape, box: IntegerBox) -> None:
        super().__init__(spec, params, event)
        self._box = box
        self._loc, log_scale = loc_and_log_scale(params.to(box.top.dtype), event, box.point)
        self._scale = log_scale.exp()

    def _values(self, z: Tensor) -> Tensor:
        refuse_nan(self._loc, "hold NaN or infinity")
        return self._box.value(z.detach()).to(self._spec.dtype)

    def _draw(self, sample_shape: Shape) -> Tensor:
        loc = self._loc
        noise = torch.randn((*sample_shape, *loc.shape), dtype=loc.dtype, device=loc.device)
        return self._values(loc + noise * self._scale)

    @property
    def mode(self) -> Tensor:
        return self._values(self._loc)

    def log_prob(self, value: Any) -> Tensor:
        given, box = widen(self._read(value)), self._box
        x = saturate(given, torch.int64).clamp(box.least, box.most)
        offset, mirrored = box.locate(x)
        masses = self._log_mass(offset, torch.ones_like(offset), mirrored)
        return self._rule_out(self._total(masses, len(self._event)), x != given, len(self._event))

    def entropy(self) -> Tensor:
        first, size, mirrored = self._runs(self._loc.ndim)
        masses = self._log_mass(first, size.clamp(min=1), mirrored)
        return self._expectation(size.clamp(min=1).log() - masses, masses, size)

    def _kl(self, other: Self) -> Tensor:
        first, size, mirrored = self._runs(max(self._loc.ndim, other._loc.ndim))
        p, q = (head._log_mass(first, size.clamp(min=1), mirrored) for head in (self, other))
        return self._expectation(p - q, p, size)

    def _expectation(self, terms: Tensor, log_masses: Tensor, size: Tensor) -> Tensor:
        weighted = log_masses.exp() * terms.masked_fill(size == 0, 0)
        return self._total(weighted.sum(0), len(self._event))

    def _runs(self, ndim: int) -> tuple[Tensor, Tensor, Tensor]:
        """Runs of integers that cover each range, along a new dim before `ndim` others.

        Returns:
            Their first offsets, their sizes, which may be 0, and which ranges are mirrored.
        """
        box, column = self._box, (-1, *[1] * ndim)
        bottom, top, last = box.bottom, box.top, _last_offset(box)
        mirrored = box.squash.closed & (self._loc > 0)
        steps = torch.arange(min(box.count, _TERMS), dtype=top.dtype, device=top.device)
        steps = steps.view(column)
        cuts = bottom + 1 + steps
        if box.count > _TERMS:
            loc = torch.where(mirrored, -self._loc, self._loc).detach()
            cuts = torch.where(top - bottom < _TERMS, cuts, self._cuts_around(loc, steps))
        cuts = cuts.clamp(bottom + 1, last)
        first = torch.cat([bottom.expand_as(cuts[:1]), cuts])
        sizes = torch.cat([cuts - first[:-1], (cuts[-1:] < last) * (top - cuts[-1:]) + 1])
        return first, sizes, mirrored

    def _cuts_around(self, loc: Tensor, steps: Tensor) -> Tensor:
        """Offsets at which to cut a wide range, evenly spaced in `z` where the mass is."""
        box, reach = self._box, _REACH * self._scale.detach()
        # Beyond these, every `z` gives the first or the last integer, so cuts would be wasted.
        z_min, _ = box.squash.inverse(box.bottom + 0.5)
        z_max, _ = box.squash.inverse(_last_offset(box) - 0.5)
        start, end = (loc - reach).clamp(z_min, z_max), (loc + reach).clamp(z_min, z_max)
        # The lower half of the cuts lie just below a value, and the upper half just above one.
        is_upper = (steps >= _TERMS // 2).to(steps.dtype)
        z = start + (end - start) * (steps - is_upper) / (_TERMS - 2)
        return box.squash.forward(z).round() + is_upper

    def _log_mass(self, first: Tensor, size: Tensor, mirrored: Tensor) -> Tensor:
        """The log-probability of the `size` integers from the offset `first` on."""
        box, scale, info = self._box, self._scale, torch.finfo(first.dtype)
        loc = torch.where(mirrored, -self._loc, self._loc)
        start, _ = box.squash.inverse(first - 0.5)
        end, _ = box.squash.inverse(first - 0.5 + size)
        at_bottom, at_top = first <= box.bottom, first + (size - 1) >= _last_offset(box)
        far = info.max**0.25  # stands for infinity, whose gradient would be NaN
        low = torch.where(at_bottom, -far, (start - loc) / scale)
        high = torch.where(at_top, far, (end - loc) / scale)
        # Where the ends of the run nearly meet in `z`, the slope gives its width more precisely.
        _, log_slope = box.squash.inverse(first + (size - 1) / 2)
        width = end - start
        width = torch.where(width > info.eps ** (1 / 3), width, size / log_slope.exp())
        width = width / scale
        # A difference of two CDFs cancels over a narrow run, where the density is flat instead.
        is_narrow = (width * (1 + low.abs()) < info.eps**0.25) & ~(at_bottom | at_top)
        flat = log_pdf((start - loc) / scale + width / 2) + width.log()
        return torch.where(is_narrow, flat, log_mass(low, high))


def _last_offset(box: IntegerBox) -> Tensor:
    """The offset that takes the upper tail: the top, or just below it if floats are too coarse."""
    return box.top - (box.top * (2 * torch.finfo(box.top.dtype).eps)).floor()
