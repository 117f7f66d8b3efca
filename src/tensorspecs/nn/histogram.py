"""Running quantiles from a histogram for each element, of fixed size whatever the data's range.

The bins grow with their distance from an origin, so each is 2% of that distance wide, and an
outlier costs the other values no precision. The counts lie along a first dim.
"""

import math

import torch
from torch import Tensor

BINS = 4096
#: The distances from the origin that the bins tell apart.
_NEAREST, _FARTHEST = 1e-8, 1e10
_STEP = math.asinh(_FARTHEST / _NEAREST) / (BINS // 2)


def add(counts: Tensor, offsets: Tensor, weights: Tensor) -> None:
    """Count values, given as finite offsets from the origin along a first dim, in place."""
    places = (offsets / _NEAREST).asinh() / _STEP + BINS // 2
    counts.scatter_add_(0, places.clamp(0, BINS - 1).long(), weights.to(counts.dtype))


def quantiles(counts: Tensor, levels: tuple[float, ...]) -> Tensor:
    """The offsets at each level along a first dim, interpolated as `torch.quantile` does."""
    totals = counts.cumsum(0)
    last = (totals[-1] - 1).clamp(min=0)
    ranks = torch.stack([level * last for level in levels])
    below, above = _at_ranks(counts, totals, ranks.floor()), _at_ranks(counts, totals, ranks.ceil())
    return torch.lerp(below, above, ranks.frac())


def _at_ranks(counts: Tensor, totals: Tensor, ranks: Tensor) -> Tensor:
    """The values of these ranks, taking those within a bin to be evenly spread over it."""
    middles = ranks + 0.5
    by_element = totals.movedim(0, -1).contiguous(), middles.movedim(0, -1).contiguous()
    bins = torch.searchsorted(*by_element).movedim(-1, 0).clamp(max=BINS - 1)
    share_above = (totals.gather(0, bins) - middles) / counts.gather(0, bins)
    places = bins + 1 - share_above.nan_to_num(0.0).clamp(0, 1)
    return ((places - BINS // 2) * _STEP).sinh() * _NEAREST
