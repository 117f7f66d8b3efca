"""A Dirichlet for each probability vector."""

import math

import torch
from torch import Tensor
from torch.distributions import Distribution, register_kl

from tensorspecs.core.devices import widest_float
from tensorspecs.core.distribution import spread_nan
from tensorspecs.core.rsamples import Rsamples
from tensorspecs.core.shapes import ShapeLike, as_sample_shape
from tensorspecs.distributions.boxes import log_least_positive
from tensorspecs.distributions.gamma import draw_log_gamma

#: Log-concentrations are clamped to this range; below it nearly every weight underflows.
_LOG_RANGE = (-5, 10)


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
        self._log_alpha = spread_nan(logs, -1).clamp(*_LOG_RANGE)
        self._alpha = self._log_alpha.exp()
        #: The log-weights of each sample.
        self._rsamples: Rsamples[Tensor] = Rsamples()

    def rsample(self, sample_shape: ShapeLike = ()) -> Tensor:
        # The weights are Gamma(alpha) draws over their sum.
        alpha = self._alpha.expand((*as_sample_shape(sample_shape), *self._alpha.shape))
        log_weights = draw_log_gamma(alpha).log_softmax(-1)
        sample = log_weights.exp().to(self._dtype)
        self._rsamples.remember(sample, log_weights)
        return sample

    @property
    def mode(self) -> Tensor:
        """The peak; or, if no concentration is above 1, the mean, as the peaks are many."""
        excess = self._log_alpha.expm1()
        weights = torch.where((excess > 0).any(-1, keepdim=True), excess.clamp(min=0), self._alpha)
        return (weights / weights.sum(-1, keepdim=True)).to(self._dtype)

    def log_prob(self, value: Tensor) -> Tensor:
        alpha = self._alpha
        log_weights = self._rsamples.source_of(value)
        if log_weights is not None:
            return self._log_density((alpha - 1) * log_weights)
        x = value.to(alpha)
        is_zero = x == 0
        log_weights = x.masked_fill(is_zero, 1).log() - x.sum(-1, keepdim=True).log()
        # A zero stands for all weights that round to it, from 0 to some w. Over those, the mean of
        # the density's factor weight ** (alpha - 1) is w ** (alpha - 1) / alpha.
        log_w = log_least_positive(self._dtype) - math.log(2)
        factors = (alpha - 1) * log_weights.masked_fill(is_zero, log_w) - is_zero * self._log_alpha
        return self._log_density(factors)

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
