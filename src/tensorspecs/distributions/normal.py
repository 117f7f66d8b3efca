"""A Normal for each element, mapped onto that element's range."""

import math
from typing import Any, Self

import torch
from torch import Generator, Tensor

from tensorspecs.core.arrays import has_nan
from tensorspecs.core.distribution import LeafDistribution, draw_noise, split_copies, spread_nan
from tensorspecs.core.dtypes import saturate
from tensorspecs.core.rsamples import Rsamples
from tensorspecs.core.shapes import Shape
from tensorspecs.core.support import Support
from tensorspecs.core.tracing import is_readable
from tensorspecs.distributions.boxes import FloatBox
from tensorspecs.distributions.gaussian import log_cdf
from tensorspecs.distributions.squash import Identity, OrdinaryTanh

#: Log-scales are clamped to this size, which keeps densities and their gradients finite.
_LOG_SCALE_LIMIT = 10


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
    return loc, log_scale.clamp(-_LOG_SCALE_LIMIT, _LOG_SCALE_LIMIT)


def _are_moderate(params: Tensor) -> bool:
    """Whether the host can see that all params are finite, and that none needs clamping."""
    if not (is_readable(params) and params.numel()):
        return False
    if params.requires_grad:
        params = params.detach()
    least, most = params.aminmax()
    return least.item() >= -_LOG_SCALE_LIMIT and most.item() <= _LOG_SCALE_LIMIT


def copy_to_rows(log_scale: Tensor, loc: Tensor) -> Tensor | None:
    """A vector of log-scales for each row of means, if all are finite and none needs clamping."""
    for number in log_scale.tolist():
        if abs(number) > _LOG_SCALE_LIMIT:
            return None
    if loc.requires_grad:
        loc = loc.detach()
    rows = log_scale.add(loc, alpha=0)  # NaN where a mean is not finite
    if has_nan(rows):
        return None
    return rows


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
        log_scale: The result of `copy_to_rows`, in which case `params` are the means alone.
    """

    has_rsample = True

    def __init__(
        self,
        support: Support,
        params: Tensor,
        row: Shape,
        box: FloatBox,
        log_scale: Tensor | None = None,
    ) -> None:
        super().__init__(support, params, row)
        self._box, self._squash = box, box.squash
        if params.dtype is not box.low.dtype:
            params = params.to(box.low.dtype)
        if log_scale is None:
            self._loc, self._log_scale = loc_and_log_scale(params, row, box.squash.point)
        else:
            self._loc, self._log_scale = params, log_scale
        self._scale = self._log_scale.exp()
        #: The standard noise of each sample, and its value before squashing.
        self._rsamples: Rsamples[tuple[Tensor, Tensor]] = Rsamples()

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
        if torch.is_grad_enabled():
            # A record that held the sample would keep it alive. Without a squash it needs no `z`.
            self._rsamples.remember(sample, (noise, noise if sample is z else z))
        return sample

    def adopt(self, sample: Tensor, joined: Self, joined_sample: Tensor, elements: slice) -> None:
        """Take as an `rsample` a tensor that was cut from that of a distribution of more leaves."""
        source = joined._rsamples.source_of(joined_sample)
        if source is not None and self._rsamples.source_of(sample) is None:
            with torch.enable_grad():
                noise, z = (x[..., elements].reshape(sample.shape) for x in source)
            self._rsamples.remember(sample, (noise, z))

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
        x, box = self.read(value), self._box
        source = self._rsamples.source_of(x)
        if source is not None:
            noise, z = source
            return self._sum(self._log_density(noise, self._squash.log_slope(z)))
        x = saturate(x, self._loc.dtype)
        total = self._score_inside(x)
        if total is not None:
            return total
        outside = x.clamp(box.least, box.most) != x  # true of NaN and infinity too
        x = x.masked_fill(outside, 0)
        z, log_slope = self._squash.inverse(x)
        if self._squash.point is not None:  # a point may be too far out to square
            z = z.masked_fill(self._squash.point, 0)
        density = self._log_density((z - self._loc) / self._scale, log_slope)
        total = self._sum(self._score_bounds(x, density))
        return self._rule_out(total, outside, len(self._row))

    def _log_density(self, noise: Tensor, log_slope: Tensor | None) -> Tensor:
        log_peak = self._box.log_peak
        if log_slope is not None:
            log_peak = log_peak - log_slope
        return torch.addcmul(log_peak - self._log_scale, noise, noise, value=-0.5)

    def _score_inside(self, x: Tensor) -> Tensor | None:
        """The same scores sooner, if the host can see that no value is on or beyond a bound."""
        if not is_readable(x):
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
        log_mass = log_cdf(margin.masked_fill(~on_bound, 0) / self._scale)
        log_width = torch.where(on_lower, lower.log_width, upper.log_width)
        return torch.where(on_bound, log_mass - log_width, density)

    def entropy(self) -> Tensor:
        terms = self._log_scale + self._box.standard_entropy
        if type(self._squash.only) is not Identity:
            terms = terms + self._squash.mean_log_slope(self._loc, self._scale)
        return self._sum(terms)

    def _kl(self, other: Self) -> Tensor:
        # Both go through the same invertible map, which leaves the divergence as it is.
        log_ratio = self._log_scale - other._log_scale
        shift = (self._loc - other._loc) / other._scale
        return self._sum(((2 * log_ratio).expm1() + shift.square()) / 2 - log_ratio)
