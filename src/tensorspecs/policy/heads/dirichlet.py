"""A Dirichlet for each probability vector."""

import math
from typing import Any, Self

import torch
from torch import Tensor

from tensorspecs.core.shapes import Shape
from tensorspecs.kinds import Simplex
from tensorspecs.policy.boxes import log_least_positive
from tensorspecs.policy.heads.head import Head, spread_nan
from tensorspecs.policy.heads.rsamples import Rsamples
from tensorspecs.policy.values import widest_float

#: Log-concentrations are clamped to this range; below it nearly every weight underflows.
_LOG_RANGE = (-5, 10)


class SimplexDirichlet(Head):
    """Independent Dirichlets whose log-concentrations are the params."""

    has_rsample = True

    def __init__(self, spec: Simplex, params: Tensor, event: Shape) -> None:
        super().__init__(spec, params, event)
        self._sums_to_one = spec._sums_to_one
        #: How many dims of an event run over separate vectors.
        self._vector_dims = len(event) - 1
        # The log-gammas of large concentrations cancel, which takes every digit there is.
        logs = params.reshape(*params.shape[:-1], *event).to(widest_float(params.device))
        self._log_alpha = spread_nan(logs, -1).clamp(*_LOG_RANGE)
        self._alpha = self._log_alpha.exp()
        #: The log-weights of each sample.
        self._rsamples: Rsamples[Tensor] = Rsamples()

    def _draw(self, sample_shape: Shape) -> Tensor:
        # The weights are Gamma(alpha) draws over their sum. Those underflow for a small alpha, so
        # their logarithms are drawn, by Gamma(alpha) = Gamma(alpha + 1) * uniform ** (1 / alpha).
        alpha = self._alpha.expand((*sample_shape, *self._alpha.shape))
        gamma = torch._standard_gamma(alpha.nan_to_num(1.0) + 1)  # it rejects, so give it no NaN
        uniform = torch.rand_like(gamma).clamp(min=torch.finfo(gamma.dtype).tiny)
        log_weights = (gamma.log() + uniform.log() / alpha).log_softmax(-1)
        sample = log_weights.exp().to(self._spec.dtype)
        self._rsamples.remember(sample, log_weights)
        return sample

    @property
    def mode(self) -> Tensor:
        """The peak; or, if no concentration is above 1, the mean, as the peaks are many."""
        excess = self._log_alpha.expm1()
        weights = torch.where((excess > 0).any(-1, keepdim=True), excess.clamp(min=0), self._alpha)
        return (weights / weights.sum(-1, keepdim=True)).to(self._spec.dtype)

    def log_prob(self, value: Any) -> Tensor:
        x, alpha = self._read(value), self._alpha
        log_weights = self._rsamples.source_of(x)
        if log_weights is not None:
            return self._log_density((alpha - 1) * log_weights)
        x = x.to(alpha)
        outside = (x < 0).any(-1) | ~self._sums_to_one(x.sum(-1))
        x = x.masked_fill(outside[..., None], 1)
        is_zero = x == 0
        log_weights = x.masked_fill(is_zero, 1).log() - x.sum(-1, keepdim=True).log()
        # A zero stands for all weights that round to it, from 0 to some w. Over those, the mean of
        # the density's factor weight ** (alpha - 1) is w ** (alpha - 1) / alpha.
        log_w = log_least_positive(self._spec.dtype) - math.log(2)
        factors = (alpha - 1) * log_weights.masked_fill(is_zero, log_w) - is_zero * self._log_alpha
        return self._rule_out(self._log_density(factors), outside, self._vector_dims)

    def _log_density(self, log_factors: Tensor) -> Tensor:
        return self._total(log_factors.sum(-1) - _log_beta(self._alpha), self._vector_dims)

    def entropy(self) -> Tensor:
        return -self._log_density((self._alpha - 1) * _mean_log_weights(self._alpha))

    def _kl(self, other: Self) -> Tensor:
        p, q = self._alpha, other._alpha
        divergence = _log_beta(q) - _log_beta(p) + ((p - q) * _mean_log_weights(p)).sum(-1)
        return self._total(divergence, self._vector_dims)


def _log_beta(alpha: Tensor) -> Tensor:
    return alpha.lgamma().sum(-1) - alpha.sum(-1).lgamma()


def _mean_log_weights(alpha: Tensor) -> Tensor:
    return alpha.digamma() - alpha.sum(-1, keepdim=True).digamma()
