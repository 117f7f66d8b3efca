"""A Dirichlet for each probability vector."""

import math
from typing import Any, Self

import torch
from torch import Tensor
from torch.distributions import Dirichlet

from tensorspecs.core.shapes import Shape
from tensorspecs.kinds import Simplex
from tensorspecs.policy.heads.head import Head
from tensorspecs.policy.values import widest_float

#: Log-concentrations are clamped to this range; below it nearly every weight underflows.
_LOG_RANGE = (-5, 10)


class SimplexDirichlet(Head):
    """Independent Dirichlets whose log-concentrations are the params."""

    has_rsample = True

    def __init__(self, spec: Simplex, params: Tensor, event: Shape) -> None:
        super().__init__(spec, params, event)
        self._sums_to_one, self._rows = spec._sums_to_one, len(event) - 1
        # The log-gammas of large concentrations cancel, which takes every digit there is.
        logs = params.reshape(*params.shape[:-1], *event).to(widest_float(params.device))
        self._dirichlet = Dirichlet(logs.clamp(*_LOG_RANGE).exp(), validate_args=False)

    def _draw(self, lead: Shape) -> Tensor:
        return self._dirichlet.rsample(lead).to(self._spec.dtype)

    @property
    def mode(self) -> Tensor:
        """The peak; or, if no concentration is above 1, the mean, as the peaks are many."""
        alpha = self._dirichlet.concentration
        weights = torch.where((alpha > 1).any(-1, keepdim=True), (alpha - 1).clamp(min=0), alpha)
        return (weights / weights.sum(-1, keepdim=True)).to(self._spec.dtype)

    def log_prob(self, value: Any) -> Tensor:
        x, info = self._read(value).to(self._dirichlet.concentration), torch.finfo(self._spec.dtype)
        outside = (x < 0).any(-1) | ~self._sums_to_one(x.sum(-1))
        # A weight of zero is read as the least that there is, where the density is finite.
        x = x.masked_fill(outside[..., None], 1).clamp(min=max(info.tiny * info.eps, 1e-30))
        density = self._dirichlet.log_prob(x / x.sum(-1, keepdim=True))
        return self._total(density.masked_fill(outside, -math.inf), self._rows)

    def entropy(self) -> Tensor:
        return self._total(self._dirichlet.entropy(), self._rows)

    def _kl(self, other: Self) -> Tensor:
        p, q = self._dirichlet.concentration, other._dirichlet.concentration
        mean_logs = p.digamma() - p.sum(-1, keepdim=True).digamma()
        return self._total(_log_beta(q) - _log_beta(p) + ((p - q) * mean_logs).sum(-1), self._rows)


def _log_beta(alpha: Tensor) -> Tensor:
    return alpha.lgamma().sum(-1) - alpha.sum(-1).lgamma()
