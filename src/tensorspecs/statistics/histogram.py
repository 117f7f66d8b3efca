"""Running quantiles from a histogram for each element, whose size is fixed whatever the data.

As in a t-digest, a bin holds a share of the ranks rather than a range of values, and knows their
mean. So neither the scale of the data, nor an outlier, nor an unlike start costs any precision.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from tensorspecs.core.devices import widest_float

#: The bins get smaller towards both ends. The one at the quantile 0.01 holds 0.06% of the values.
BINS = 512
#: How many values are sorted at a time.
_TILE_VALUES = 2**19


class Histogram(NamedTuple):
    """The number and the sum of the values in each bin, with the bins along a first dim."""

    counts: Tensor
    sums: Tensor

    @classmethod
    def of(cls, rows: Tensor) -> "Histogram":
        """The histogram of the finite values along a first dim."""
        dtype, shape = widest_float(rows.device), rows.shape[1:]
        tiles = rows.split(max(_TILE_VALUES // max(math.prod(shape), 1), BINS))
        if rows.dtype is torch.uint8:  # counting is far quicker than sorting
            counts = rows.new_zeros((256, *shape), dtype=dtype)
            for tile in tiles:
                counts.scatter_add_(0, tile.long(), counts.new_ones(()).expand(tile.shape))
            values = torch.arange(256, dtype=dtype, device=rows.device)
            return cls.of_weighted(_along_first_dim(values, rows.ndim).expand_as(counts), counts)
        histogram = None
        for tile in tiles:
            is_finite = tile.isfinite()
            part = cls.of_weighted(tile.to(dtype).where(is_finite, 0), is_finite.to(dtype))
            histogram = part if histogram is None else histogram.merged(part)
        assert histogram is not None  # even no rows make a tile
        return histogram

    @classmethod
    def of_weighted(cls, values: Tensor, weights: Tensor) -> "Histogram":
        """The histogram of finite values along a first dim, each counted by its weight."""
        values, order = values.sort(dim=0, stable=True)
        weights = weights.gather(0, order)
        levels = ((weights.cumsum(0) - weights / 2) / weights.sum(0)).nan_to_num(0.0).clamp(0, 1)
        bins = ((1 - 2 * levels).acos() * (BINS / math.pi)).long().clamp(max=BINS - 1)
        zeros = values.new_zeros((BINS, *values.shape[1:]))
        return cls(
            zeros.scatter_add(0, bins, weights), zeros.scatter_add(0, bins, weights * values)
        )

    @classmethod
    def of_quantiles(cls, quantiles: Tensor, count: Tensor) -> "Histogram":
        """The histogram of `count` values, from their quantiles at the `even_levels`."""
        places = torch.arange(0.5, BINS, device=count.device) * ((len(quantiles) - 1) / BINS)
        shares = _along_first_dim(places.frac().to(count.dtype), quantiles.ndim)
        means = quantiles[places.long()].lerp(quantiles[places.long() + 1], shares)
        counts = _along_first_dim(count.new_tensor(even_levels(BINS)).diff(), means.ndim) * count
        return cls(counts, counts * means)

    def _means(self) -> Tensor:
        return self.sums / self.counts.where(self.counts > 0, 1)

    def merged(self, other: "Histogram") -> "Histogram":
        """The histogram of the values of both."""
        values = torch.cat([self._means(), other._means()])  # noqa: SLF001
        return Histogram.of_weighted(values, torch.cat([self.counts, other.counts]))

    def quantiles(self, levels: tuple[float, ...]) -> Tensor:
        """The values at each level along a first dim, interpolated as `torch.quantile` does."""
        ends = self.counts.cumsum(0)
        last = (ends[-1] - 1).clamp(min=0)
        ranks, means = torch.stack([level * last for level in levels]), self._means()

        def at(whole_ranks: Tensor) -> Tensor:
            middles = (whole_ranks + 0.5).clamp(max=ends[-1])
            by_element = ends.movedim(0, -1).contiguous(), middles.movedim(0, -1).contiguous()
            bins = torch.searchsorted(*by_element).movedim(-1, 0)
            return means.gather(0, bins.clamp(max=BINS - 1))

        return at(ranks.floor()).lerp(at(ranks.ceil()), ranks.frac())


def even_levels(steps: int) -> list[float]:
    """Levels from 0 to 1, between any two neighbours of which lie equally many bins."""
    return [(1 - math.cos(math.pi * step / steps)) / 2 for step in range(steps + 1)]


def _along_first_dim(vector: Tensor, ndim: int) -> Tensor:
    return vector.view(-1, *[1] * (ndim - 1))
