"""Functions of a Normal that torch lacks, or has only on some back ends."""

import math

import torch
from torch import Tensor

_LOG_ROOT_2PI = math.log(2 * math.pi) / 2
_ROOT_HALF = math.sqrt(0.5)


def log_pdf(t: Tensor) -> Tensor:
    """The log-density of the standard Normal."""
    return -0.5 * t * t - _LOG_ROOT_2PI


def log_cdf(t: Tensor) -> Tensor:
    """`log P(z < t)` for a standard Normal, with an accurate gradient however far out `t` is.

    MPS has no `log_ndtr`, and elsewhere its gradient overflows in the tail.
    """
    # float32 changes formula early, since a back end may compute erfc as 1 - erf.
    switch = 20.0 if t.dtype is torch.float64 else 4.0
    in_tail = t < -switch
    central = (torch.erfc(t.masked_fill(in_tail, 0) * -_ROOT_HALF) / 2).log()
    # Laplace's continued fraction for the ratio of the density to the tail's mass.
    depth = torch.where(in_tail, -t, switch)
    ratio = depth
    for term in range(7, 0, -1):
        ratio = depth + term / ratio
    return torch.where(in_tail, log_pdf(depth) - ratio.log(), central)


def log_mass(low: Tensor, high: Tensor) -> Tensor:
    """`log P(low < z < high)` for a standard Normal. It cancels if the two nearly meet."""
    # The CDF is precise only in the lower tail, so an interval in the upper one is mirrored.
    mirror = low + high > 0
    low, high = torch.where(mirror, -high, low), torch.where(mirror, -low, high)
    upper = log_cdf(high)
    log_ratio = (log_cdf(low) - upper).clamp(max=-torch.finfo(low.dtype).eps)
    return upper + (-log_ratio.expm1()).log()


class MeanSoftplus:
    """The mean of `softplus(z)` for a Normal `z`, within 1e-5 for any mean and scale.

    `softplus(z)` is the mean of `relu(z + noise)` for logistic noise, which is very nearly a
    mixture of four centred Normals. The mean of `relu` under a Normal has a closed form, so unlike
    quadrature this cannot step over the bend at zero when the scale is large.

    Args:
        like: A tensor with the dtype and the device to compute in.
    """

    # A least-squares fit to softplus and its derivative, from -25 to 0.
    _SCALES = (0.99965137, 1.47688202, 2.18364662, 3.22555055)
    _WEIGHTS = (0.12738073, 0.48486607, 0.34233111, 0.04542209)

    def __init__(self, like: Tensor) -> None:
        # Filled on the device, because a copy from the host would wait for it.
        self._variances = torch.stack([like.new_full((), scale**2) for scale in self._SCALES])
        self._weights = torch.stack([like.new_full((), weight) for weight in self._WEIGHTS])

    def __call__(self, loc: Tensor, scale: Tensor) -> Tensor:
        # The components lie along a new first dim, which keeps the inner loops long.
        column = (-1, *[1] * loc.ndim)
        spread = (2 * (scale.square() + self._variances.view(column))).sqrt()
        ratio = loc / spread
        twice_relu = loc * (-ratio).erfc() + spread * (-ratio * ratio).exp() / math.sqrt(math.pi)
        return (twice_relu * self._weights.view(column)).sum(0) / 2
