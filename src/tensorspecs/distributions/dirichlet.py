"""A Dirichlet for each probability vector."""

import math

import torch
from torch import Tensor
from torch.distributions import Distribution, register_kl

from tensorspecs.core.devices import widest_float
from tensorspecs.core.distribution import spread_nan
from tensorspecs.core.gradients import carries_gradient, clamp_params, with_value
from tensorspecs.core.shapes import ShapeLike, as_sample_shape
from tensorspecs.distributions.boxes import least_divisor, log_least_positive

#: Log-concentrations are clamped to this range; below it nearly every weight underflows.
_LOG_RANGE = (-5, 10)
#: Gamma draws are made for a shape that is larger by this, which accepts over 99% of proposals.
_BOOST = 4
#: All proposals are made at once, as a loop would wait for the device. If all are rejected, which
#: has a chance below 1e-10, the draw is a value near the mean.
_PROPOSALS = 5


class LogDirichlet(Distribution):
    """A Dirichlet that works in logarithms, so that weights too small for `dtype` still score.

    Args:
        params: The log-concentrations.
        dtype: The dtype of samples.
    """

    has_rsample = True

    def __init__(self, params: Tensor, dtype: torch.dtype) -> None:
        super().__init__(params.shape[:-1], params.shape[-1:], validate_args=False)
        self._dtype = dtype
        # The log-gammas of large concentrations cancel, which takes every digit there is.
        logs = params.to(widest_float(params.device))
        self._log_alpha = clamp_params(spread_nan(logs, -1), *_LOG_RANGE)
        self._alpha = self._log_alpha.exp()

    def rsample(self, sample_shape: ShapeLike = ()) -> Tensor:
        # The weights are Gamma(alpha) draws over their sum.
        alpha = self._alpha.expand((*as_sample_shape(sample_shape), *self._alpha.shape))
        log_weights = draw_log_gamma(alpha).log_softmax(-1)
        sample = log_weights.exp().to(self._dtype)
        if not carries_gradient(sample):
            return sample
        # `log_prob` will divide by this slope, which would otherwise underflow with the weight.
        slope = sample.detach().clamp(min=least_divisor(self._dtype))
        ones = (log_weights - log_weights.detach()).exp()
        return with_value(slope * ones, sample).to(self._dtype)

    @property
    def mode(self) -> Tensor:
        """The peak, or the mean if no concentration is above 1, and a blend of both up to 2.

        The peak of a nearly flat density jumps from corner to corner at the least change.
        """
        peakedness = (self._alpha.amax(-1, keepdim=True) - 1).clamp(0, 1)
        weights = (self._alpha - peakedness).clamp(min=0)
        return (weights / weights.sum(-1, keepdim=True)).to(self._dtype)

    def log_prob(self, value: Tensor) -> Tensor:
        alpha = self._alpha
        if carries_gradient(value):
            return self._log_density((alpha - 1) * self._log_weights_of_rsample(value))
        x = value.to(alpha)
        is_zero = x == 0
        log_weights = x.masked_fill(is_zero, 1).log() - x.sum(-1, keepdim=True).log()
        # A zero stands for all weights that round to it, from 0 to some w. Over those, the mean of
        # the density's factor weight ** (alpha - 1) is w ** (alpha - 1) / alpha.
        log_w = log_least_positive(self._dtype) - math.log(2)
        factors = (alpha - 1) * log_weights.masked_fill(is_zero, log_w) - is_zero * self._log_alpha
        return self._log_density(factors)

    def _log_weights_of_rsample(self, value: Tensor) -> Tensor:
        """The logarithms of the weights; for one that may have underflowed, their mean."""
        x = value.to(self._alpha)
        least = max(64 * math.exp(log_least_positive(self._dtype)), torch.finfo(torch.float32).tiny)
        # Below `least`, the distance of a logarithm is exponential, with a mean of 1 / alpha.
        logs = x.clamp(min=least).log() - (x < least) / self._alpha
        slopes = with_value(x, x.clamp(min=least_divisor(self._dtype))).log()
        # The sum's gradient cancels most of the others, which a 16-bit dtype would round.
        slopes = slopes - (x.detach() * slopes).sum(-1, keepdim=True)
        return with_value(slopes, logs - x.sum(-1, keepdim=True).log())

    def _log_density(self, log_factors: Tensor) -> Tensor:
        return log_factors.sum(-1) - _log_beta(self._alpha)

    def entropy(self) -> Tensor:
        return -self._log_density((self._alpha - 1) * _mean_log_weights(self._alpha))

    def kl(self, other: "LogDirichlet") -> Tensor:
        """`kl_divergence(self, other)`."""
        p, q = self._alpha, other._alpha
        return _log_beta(q) - _log_beta(p) + ((p - q) * _mean_log_weights(p)).sum(-1)


register_kl(LogDirichlet, LogDirichlet)(LogDirichlet.kl)


def _log_beta(alpha: Tensor) -> Tensor:
    return alpha.lgamma().sum(-1) - alpha.sum(-1).lgamma()


def _mean_log_weights(alpha: Tensor) -> Tensor:
    return alpha.digamma() - alpha.sum(-1, keepdim=True).digamma()


def draw_log_gamma(alpha: Tensor) -> Tensor:
    """The logarithm of a Gamma draw for each shape in `alpha`, with a reparameterised gradient.

    MPS lacks torch's sampler, which also underflows.
    """
    # Marsaglia and Tsang: Gamma(d + 1/3) is d * (1 + noise / sqrt(9 d))³ for nearly Normal noise.
    d = alpha + (_BOOST - 1 / 3)
    noise = _accepted_noise(d.detach())
    # The noise has about the density of a Normal times exp(b * noise⁵ - a * noise⁴), so its
    # quantiles move a little with `d`. This adds that to the gradient, and nothing to the value.
    a, b, square = 1 / (108 * d), d**-1.5 / 405, noise * noise
    shift = b * (square * (square + 4) + 8) - a * noise * (square + 3)
    noise = noise + (shift - shift.detach())
    boosted = d.log() + 3 * (noise * (9 * d).rsqrt()).log1p()
    # Gamma(a) is Gamma(a + 1) * uniform ** (1 / a).
    steps = torch.arange(_BOOST, dtype=alpha.dtype, device=alpha.device)
    return boosted + (_log_uniform(alpha, _BOOST) / (alpha[..., None] + steps)).sum(-1)


def _accepted_noise(d: Tensor) -> Tensor:
    proposals = torch.randn((*d.shape, _PROPOSALS), dtype=d.dtype, device=d.device)
    y = proposals * (9 * d[..., None]).rsqrt()
    # It is NaN, and so rejected, where the cube would be negative.
    log_chance = proposals * proposals / 2 + d[..., None] * (3 * y.log1p() - y * (3 + y * (3 + y)))
    accepted = _log_uniform(d, _PROPOSALS) < log_chance
    is_first = accepted & (accepted.cumsum(-1) == 1)
    return torch.where(is_first, proposals, 0).sum(-1)


def _log_uniform(like: Tensor, count: int) -> Tensor:
    u = torch.rand((*like.shape, count), dtype=like.dtype, device=like.device)
    return u.clamp(min=torch.finfo(like.dtype).tiny).log()
