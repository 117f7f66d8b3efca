"""A Normal for each element, mapped onto that element's range."""

import math
from typing import Any, Self

import torch
from torch import Generator, Tensor

from tensorspecs.core.arrays import has_nan
from tensorspecs.core.distribution import LeafDistribution, draw_noise, split_copies, spread_nan
from tensorspecs.core.dtypes import saturate
from tensorspecs.core.gradients import carries_gradient, clamp_params, with_value
from tensorspecs.core.shapes import Shape
from tensorspecs.core.support import Support
from tensorspecs.core.tracing import is_readable
from tensorspecs.distributions.boxes import FloatBox
from tensorspecs.distributions.gaussian import log_cdf, log_mass, tail_moments
from tensorspecs.distributions.squash import Identity, OrdinaryTanh

#: Log-scales are clamped to this size, which keeps densities and their gradients finite.
LOG_SCALE_LIMIT = 10


def loc_and_log_scale(params: Tensor, row: Shape, point: Tensor | None) -> tuple[Tensor, Tensor]:
    """The means and the log-scales. Both are NaN for an element if either is not finite.

    Args:
        params: All means, followed by all log-scales.
        row: The shape of the elements.
        point: The elements whose params are ignored, if any.
    """
    if point is None and _are_moderate(params):
        loc, log_scale = split_copies(params, [params.shape[-1] // 2] * 2, -1)
        if len(row) == 1:
            return loc, log_scale
        shape = (*params.shape[:-1], *row)
        return loc.view(shape), log_scale.view(shape)
    dim = params.ndim - 1
    pairs = params.reshape(*params.shape[:-1], 2, *row)
    if point is not None:
        # The bounds may have batch dims, which the dim of the pair must not get between.
        pairs, dim = pairs.movedim(dim, 0).masked_fill(point, 0), 0
    loc, log_scale = spread_nan(pairs, dim).unbind(dim)
    return loc, clamp_params(log_scale, -LOG_SCALE_LIMIT, LOG_SCALE_LIMIT)


def _are_moderate(params: Tensor) -> bool:
    """Whether the host can see that all params are finite, and that none needs clamping."""
    if not (is_readable(params) and params.numel()):
        return False
    if params.requires_grad:
        params = params.detach()
    least, most = params.aminmax()
    return least.item() >= -LOG_SCALE_LIMIT and most.item() <= LOG_SCALE_LIMIT


class MappedNormal(LeafDistribution):
    """A Normal for each element, whose draw is then mapped onto a member."""

    _loc: Tensor
    _scale: Tensor

    @property
    def loc(self) -> Tensor:
        """The means of the Normals."""
        return self._loc

    @property
    def scale(self) -> Tensor:
        """Their standard deviations."""
        return self._scale


class SquashedNormal(MappedNormal):
    """Independent Normals, each passed through the map onto its element's range.

    Args:
        support: The members.
        params: All means, followed by all log-scales.
        row: The dims of a sample behind the batch dims.
        box: The ranges, in the dtype to compute in.
    """

    has_rsample = True

    def __init__(self, support: Support, params: Tensor, row: Shape, box: FloatBox) -> None:
        super().__init__(support, params, row)
        self._box, self._squash = box, box.squash
        if params.dtype is not box.low.dtype:
            params = params.to(box.low.dtype)
        self._loc, self._log_scale = loc_and_log_scale(params, row, box.squash.point)
        self._scale = self._log_scale.exp()

    def _values(self, z: Tensor) -> Tensor:
        box = self._box
        if box.is_unbounded:
            return z
        only = self._squash.only
        if type(only) is OrdinaryTanh and only.in_double:
            return saturate(only.forward(z), box.dtype)
        # Unlike a projection, this leaves the NaN of a diverged network as it is.
        return saturate(self._squash.forward(z).clamp(box.low, box.high), box.dtype)

    def draw(self, sample_shape: Shape, generator: Generator | None) -> Tensor:
        loc = self._loc
        shape = (*sample_shape, *loc.shape)
        noise = draw_noise(torch.randn, shape, loc.dtype, loc.device, generator)
        z = torch.addcmul(loc, noise, self._scale)
        sample = self._values(z)
        if self._box.tails is None or not carries_gradient(sample):
            return sample
        # `log_prob` will divide by the slope that it finds from the rounded sample. So the gradient
        # leaves with that same slope, which differs from the one at `z` only by the rounding.
        seen, _ = self._squash.inverse(self._within_edges(sample.detach().to(z.dtype)))
        return with_value(self._squash.forward(with_value(z, seen)), sample).to(sample.dtype)

    def _within_edges(self, x: Tensor) -> Tensor:
        lower, upper = self._box.edges
        return x.clamp(lower.value, upper.value)

    @property
    def mode(self) -> Tensor:
        return self._values(self._loc.clone())

    def _sum(self, terms: Tensor) -> Tensor:
        """The sum over the elements of a row, to which a point adds nothing."""
        if self._squash.point is not None:
            terms = terms.masked_fill(self._squash.point, 0)
        if self._row == (1,):
            return self._total(terms.squeeze(-1), 0)
        return self._total(terms, len(self._row))

    def log_prob(self, value: Any) -> Tensor:
        x, box = self._read_floats(value), self._box
        total = self._score_inside(x)
        if total is not None:
            return total
        outside = x.clamp(box.least, box.most) != x  # true of NaN and infinity too
        x = x.masked_fill(outside, 0)
        terms = self._score_rsample(x) if carries_gradient(x) else self._score_value(x)
        return self._rule_out(self._sum(terms), outside, len(self._row))

    def _read_floats(self, value: Any) -> Tensor:
        """A value in the dtype to compute in. A bound that a cast has rounded is still a bound."""
        given, box = self.read(value), self._box
        dtype, x = given.dtype, saturate(given, self._loc.dtype)
        if dtype is not box.dtype and dtype.is_floating_point:
            is_bound = (given == box.least.to(dtype)) | (given == box.most.to(dtype))
            x = torch.where(is_bound, x.clamp(box.least, box.most), x)
        return x

    def _unsquash(self, x: Tensor) -> tuple[Tensor, Tensor]:
        z, log_slope = self._squash.inverse(x)
        if self._squash.point is not None:  # a point may be too far out to square
            z = z.masked_fill(self._squash.point, 0)
        return z, log_slope

    def _log_density(self, noise: Tensor, log_slope: Tensor | None) -> Tensor:
        log_peak = self._box.log_peak
        if log_slope is not None:
            log_peak = log_peak - log_slope
        return torch.addcmul(log_peak - self._log_scale, noise, noise, value=-0.5)

    def _score_inside(self, x: Tensor) -> Tensor | None:
        """The same scores sooner, if the host can see that no value is on or beyond a bound."""
        if x.requires_grad or not is_readable(x) or self._box.dtype.itemsize == 2:
            return None
        if self._box.is_unbounded:
            z, log_slope = x, None
        elif type(self._squash.only) is OrdinaryTanh:
            z, log_slope = self._squash.only.inverse_inside(x)
        else:
            return None
        total = self._sum(self._log_density((z - self._loc) / self._scale, log_slope))
        if self._box.is_unbounded:
            is_inside = math.isfinite(total.sum().item())
        else:
            is_inside = not has_nan(total)  # on a bound, the density is `inf - inf`
        if is_inside:
            return total
        return None

    def _score_value(self, x: Tensor) -> Tensor:
        """The log-density of each element of a member that carries no gradient."""
        if self._box.dtype.itemsize == 2:
            x = x.to(self._box.dtype).to(x.dtype)
            return self._score_bounds(x, self._score_steps(x))
        z, log_slope = self._unsquash(x)
        return self._score_bounds(x, self._log_density((z - self._loc) / self._scale, log_slope))

    def _score_steps(self, x: Tensor) -> Tensor:
        """The mean density over the reals that round to each 16-bit value, as a logarithm.

        A policy can be narrower than those, and its density at the value itself means nothing then.
        """
        below, above = (self._box.log_step(x, direction).exp() / 2 for direction in (-1, 1))
        (first, _), (last, _) = self._unsquash(x - below), self._unsquash(x + above)
        low, high = (first - self._loc) / self._scale, (last - self._loc) / self._scale
        log_width = (below + above).log()
        # Over a step that is narrow for the Normal, two CDFs would cancel, and its density is flat.
        least_gap = torch.finfo(x.dtype).eps ** 0.25
        is_flat = (high - low) * (1 + low.abs()) < least_gap
        mean_log_slope = log_width - (last - first).clamp(min=least_gap).log()
        log_slope = torch.where(last - first < least_gap, self._unsquash(x)[1], mean_log_slope)
        flat = self._log_density((low + high) / 2, log_slope)
        return torch.where(is_flat, flat, log_mass(low, high) - log_width)

    def _score_bounds(self, x: Tensor, density: Tensor) -> Tensor:
        """The log-densities, with that of a value on a bound replaced.

        Such a value stands for the whole tail that rounds to it. It gets the tail's mass divided by
        the width of those reals, which is a density like its neighbours'.
        """
        if self._box.tails is None:
            return density
        lower, upper = self._box.tails
        on_lower = x == lower.bound
        on_bound = on_lower | (x == upper.bound)
        if is_readable(on_bound) and not on_bound.any():
            return density
        margin = torch.where(on_lower, lower.start - self._loc, self._loc - upper.start)
        margin = margin.masked_fill(~on_bound, 0)
        lead = torch.where(on_lower, lower.lead, upper.lead)
        log_share = torch.where(on_lower, lower.log_share, upper.log_share)

        def log_mass_on_bound(scale: Tensor) -> Tensor:
            # The tail of a float32 zero starts at z = -52, which would drag the mean away from
            # all other targets. So a bound also gets a trace of the mass that is near it.
            near = log_cdf((margin + lead) / scale)
            return torch.logaddexp(log_cdf(margin / scale), near + log_share)

        log_tail = log_mass_on_bound(self._scale)
        if carries_gradient(log_tail):
            # The quickest way into a tail is a huge scale, which puts half of the mass into each,
            # whatever the mean. So the gradient towards a tail leads to a scale of at most 1.
            excess = self._log_scale.relu() * (margin < 0)
            guide = log_mass_on_bound((self._log_scale - excess).exp()) - excess
            log_tail = with_value(guide, log_tail)
        log_width = torch.where(on_lower, lower.log_width, upper.log_width)
        return torch.where(on_bound, log_tail - log_width, density)

    def _score_rsample(self, x: Tensor) -> Tensor:
        """The log-density of each element of a member that carries a gradient, as SAC needs it.

        Rounding has lost some of the draw `z`, and all of it once the squash saturates. So this is
        the mean of the log-density over the draws that give this value.
        """
        inside = x
        if self._box.tails is not None:
            inside = with_value(x, self._within_edges(x))
        z, log_slope = self._unsquash(inside)
        offset, variance = self._undo_rounding(x.detach(), z.detach(), log_slope.detach())
        noise = with_value(z - self._loc, offset) / self._scale
        log_slope = self._squash.log_slope(with_value(z, self._loc + offset))
        return self._log_density(noise, log_slope) - variance / 2

    def _undo_rounding(self, x: Tensor, z: Tensor, log_slope: Tensor) -> tuple[Tensor, Tensor]:
        """Given a value and its `z`, the mean of `draw - loc`, and the variance of the noise."""
        loc, scale, box = self._loc.detach(), self._scale.detach(), self._box
        # The rounding error, which is uniform over one step, is taken to be Normal.
        step = (0.75 * torch.finfo(box.dtype).eps) * x.abs() / log_slope.exp()
        variance = 1 / (1 + 12 * (scale / step).square())
        offset = z - loc
        offset = offset - (variance * offset).clamp(-step, step)
        if box.tails is None:
            return offset, variance
        lower, upper = box.edges
        is_low = x < lower.value
        is_beyond = is_low | (x > upper.value)
        if is_readable(is_beyond) and not is_beyond.any():
            return offset, variance
        ahead = torch.where(is_low, loc - lower.start, upper.start - loc)
        tail_mean, tail_variance = tail_moments(ahead / scale)
        tail_offset = torch.where(is_low, -scale, scale) * tail_mean
        return tail_offset.where(is_beyond, offset), tail_variance.where(is_beyond, variance)

    def entropy(self, unit: bool = False) -> Tensor:
        terms = self._log_scale + self._box.standard_entropy
        if type(self._squash.only) is not Identity:
            terms = terms + self._squash.mean_log_slope(self._loc, self._scale)
            if unit:
                terms = terms - self._squash.log_radius()
        return self._sum(terms)

    def _kl(self, other: Self) -> Tensor:
        # Both go through the same invertible map, which leaves the divergence as it is.
        log_ratio = self._log_scale - other._log_scale
        shift = (self._loc - other._loc) / other._scale
        return self._sum(((2 * log_ratio).expm1() + shift.square()) / 2 - log_ratio)
