"""Functions of a Normal that torch lacks, or has only on some back ends."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tensorspecs.core.gradients import gradients, needs_only_backward
from tensorspecs.core.tracing import remembered

LOG_ROOT_2PI = math.log(2 * math.pi) / 2
_ROOT_PI = math.sqrt(math.pi)
_ROOT_HALF = math.sqrt(0.5)


def log_pdf(t: Tensor) -> Tensor:
    """The log-density of the standard Normal."""
    return -0.5 * t * t - LOG_ROOT_2PI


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


def tail_moments(start: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the variance of a standard Normal, given that it lies above `start`."""
    least = start.clamp(min=0)
    # Far out the logarithms cancel, but the mean is always within 0.8 of `least`.
    mean = (log_pdf(start) - log_cdf(-start)).exp().clamp(least, least + 0.8)
    return mean, (1 - mean * (mean - start)).clamp(0, 1)


class MeanSoftplus:
    """The mean of `softplus(-z)` for a Normal `z`. Each softplus is always within 1e-5.

    `softplus(z)` is the mean of `relu(z + noise)` for logistic noise, which is very nearly a
    mixture of four centred Normals. The mean of `relu` under a Normal has a closed form, so unlike
    quadrature this cannot step over the bend at zero when the scale is large.

    Args:
        like: A tensor with the dtype and the device to compute in.
        is_two_sided: Take the mean of `softplus(-2 * z) + softplus(2 * z)` instead.
    """

    # A least-squares fit to softplus and its derivative, from -25 to 0.
    _SCALES = (0.99965137, 1.47688202, 2.18364662, 3.22555055)
    _WEIGHTS = (0.12738073, 0.48486607, 0.34233111, 0.04542209)

    def __init__(self, like: Tensor, is_two_sided: bool = False) -> None:
        self._is_two_sided = is_two_sided
        # For a Normal `y` of mean `m` and variance `s**2 / 2`, with `r = m / s` and the bell
        # `b = s * exp(-r**2) / sqrt(pi)`, the mean of `relu(-y)` is `0.5 * b - 0.5 * m * erfc(r)`.
        # That of `relu(-2 * y) + relu(2 * y)` is `2 * b + 2 * m * erf(r)`.
        gain, height, slope = 1, 0.5, -0.5
        if is_two_sided:
            gain, height, slope = 2, 2, 2
        # Filled on the device, because a copy from the host would wait for it.
        variances = torch.stack([like.new_full((), (scale / gain) ** 2) for scale in self._SCALES])
        weights = torch.stack([like.new_full((), weight) for weight in self._WEIGHTS])
        self._components = 2 * variances, slope * weights, (height / _ROOT_PI * weights).log()
        #: The same, along a dim in front of a number of others.
        self._columns: dict[int, list[Tensor]] = {}

    def _make_columns(self, ndim: int) -> list[Tensor]:
        return [x.view(-1, *[1] * ndim) for x in self._components]

    def __call__(self, loc: Tensor, scale: Tensor) -> Tensor:
        if needs_only_backward(loc, scale):
            return _ClosedForm.apply(self, loc, scale)  # type: ignore[no-any-return, no-untyped-call]
        return self.plain(loc, scale)

    def plain(self, loc: Tensor, scale: Tensor) -> Tensor:
        """The mean, with the gradient left to autograd."""
        return self.terms(loc, scale)[0]

    def terms(self, loc: Tensor, scale: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The mean, its derivative by `loc`, and each component's Gaussian term and its width."""
        # The components lie along a new first dim, which keeps the inner loops long.
        columns = None if is_dynamo_compiling() else self._columns.get(loc.ndim)
        if columns is None:
            columns = remembered(self._columns, loc.ndim, self._make_columns, loc.ndim)
        twice_variances, slopes, log_heights = columns
        spread = torch.addcmul(twice_variances, scale, scale, value=2).sqrt()
        ratio = loc / spread
        steps = ratio.erf() if self._is_two_sided else ratio.erfc()
        slope = (steps * slopes).sum(0)
        bells = torch.addcmul(log_heights, ratio, ratio, value=-1).exp()
        return torch.addcmul((bells * spread).sum(0), loc, slope), slope, bells, spread


class _ClosedForm(torch.autograd.Function):
    """A `MeanSoftplus` with its derivatives in closed form, in which most terms cancel."""

    @staticmethod
    def forward(ctx: Any, f: MeanSoftplus, loc: Tensor, scale: Tensor) -> Tensor:
        mean, slope, bells, spread = f.terms(loc, scale)
        ctx.f = f
        ctx.save_for_backward(loc, scale, slope, bells.div_(spread).sum(0).mul_(scale + scale))
        return mean

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        loc, scale, by_loc, by_scale = ctx.saved_tensors
        if torch.is_grad_enabled():  # a second derivative is wanted
            return None, *gradients(ctx.f.plain, (loc, scale), grad)
        return None, grad * by_loc, grad * by_scale
