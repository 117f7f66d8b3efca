"""A Normal for each element, mapped onto that element's range."""

import math
from abc import abstractmethod
from typing import Any, Self

import torch
from torch import Tensor
from torch.distributions import Normal

from tensorspecs.core.dtypes import saturate
from tensorspecs.core.shapes import Shape
from tensorspecs.kinds.interval import Interval
from tensorspecs.policy.heads.head import Head
from tensorspecs.policy.squash import Squash

#: Log-scales are clamped to this size, which keeps densities and their gradients finite.
_LOG_SCALE_LIMIT = 10


def normal_of(params: Tensor, event: Shape, dtype: torch.dtype) -> Normal:
    """The Normal whose means, followed by its log-scales, are the params."""
    loc, log_scale = params.to(dtype).reshape(*params.shape[:-1], 2, *event).unbind(params.ndim - 1)
    scale = log_scale.clamp(-_LOG_SCALE_LIMIT, _LOG_SCALE_LIMIT).exp()
    return Normal(loc, scale, validate_args=False)


class MappedNormal(Head):
    """A head whose values are a function of a Normal's."""

    _normal: Normal

    @abstractmethod
    def _values(self, z: Tensor) -> Tensor:
        """The members for which draws of the Normal stand."""

    def _draw(self, lead: Shape) -> Tensor:
        return self._values(self._normal.rsample(lead))

    @property
    def mode(self) -> Tensor:
        return self._values(self._normal.loc)


class SquashedNormal(MappedNormal):
    """Independent Normals, each passed through the map onto its element's range."""

    has_rsample = True

    def __init__(self, spec: Interval, params: Tensor, event: Shape, squash: Squash) -> None:
        super().__init__(spec, params, event)
        self._squash, self._project = squash, spec._project
        self._normal = normal_of(params, event, torch.promote_types(params.dtype, spec.dtype))

    def _values(self, z: Tensor) -> Tensor:
        return self._project(self._squash.forward(z))

    def _sum(self, terms: Tensor) -> Tensor:
        point = self._squash.point
        return self._total(
            terms if point is None else terms.masked_fill(point, 0), len(self._event)
        )

    def log_prob(self, value: Any) -> Tensor:
        x, squash = saturate(self._read(value), self._normal.loc.dtype), self._squash
        outside = (x < squash.low) | (x > squash.high) | ~x.isfinite()
        z, log_slope = squash.inverse(x.masked_fill(outside, 0))
        if squash.point is not None:  # what stands in for a point may be too far out to square
            z = z.masked_fill(squash.point, 0)
        density = self._sum(self._normal.log_prob(z) - log_slope)
        return density.masked_fill(self._total(outside, len(self._event)) > 0, -math.inf)

    def entropy(self) -> Tensor:
        normal = self._normal
        return self._sum(normal.entropy() + self._squash.mean_log_slope(normal.loc, normal.scale))

    def _kl(self, other: Self) -> Tensor:
        # Both go through the same invertible map, which leaves the divergence as it is.
        p, q = self._normal, other._normal
        ratio, shift = p.scale / q.scale, (p.loc - q.loc) / q.scale
        return self._sum((ratio.square() + shift.square() - 1) / 2 - ratio.log())
