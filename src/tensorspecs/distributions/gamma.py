"""Gamma draws from Normal and uniform ones. MPS lacks torch's sampler, which also underflows."""

import torch
from torch import Tensor

#: Draws are made for a shape that is larger by this, for which over 99% of proposals are accepted.
_BOOST = 4
#: All proposals are made at once, as a loop would wait for the device. If all are rejected, which
#: has a chance below 1e-10, the draw is a value near the mean.
_PROPOSALS = 5


def draw_log_gamma(alpha: Tensor) -> Tensor:
    """The logarithm of a Gamma draw for each shape in `alpha`, with a reparameterised gradient."""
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
