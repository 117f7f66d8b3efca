"""The statistics of one leaf, and the scaling that follows from them."""

import math
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from tensorspecs.core.devices import HOST, widest_float
from tensorspecs.core.errors import SpecError
from tensorspecs.core.shapes import Shape
from tensorspecs.nn import histogram

#: What stands in for a spread of zero, as in LeRobot.
EPSILON = 1e-8
#: The levels that the mode "quantile" maps to -1 and 1.
LEVELS = (0.01, 0.99)
#: The most elements that get a histogram, which takes 32 KiB for each.
MAX_HISTOGRAMS = 4096
#: At how many levels a dataset's quantiles are read to start the histograms.
_SEED_LEVELS = 128


class RunningStats(torch.nn.Module):
    """Statistics by element, in float64 buffers that follow moves and ignore casts.

    Args:
        shape: The trailing dims of a value, with size 1 for those that share their statistics.
        mode: As for `Normalize`.
    """

    count: Tensor
    mean: Tensor
    std: Tensor
    min: Tensor
    max: Tensor
    #: A value is normalised as `(x - offset) / scale - shift`.
    offset: Tensor
    scale: Tensor
    shift: Tensor
    #: For running quantiles, the counts of each element's offsets from its origin.
    origin: Tensor
    histogram: Tensor

    def __init__(self, shape: Shape, mode: str) -> None:
        super().__init__()
        self.shape, self.mode = shape, mode
        dtype = widest_float(torch.get_default_device())
        starts = {"count": 0, "mean": 0, "std": 0, "min": math.inf, "max": -math.inf}
        for name, start in (starts | {"offset": 0, "scale": 1, "shift": 0}).items():
            self.register_buffer(name, torch.full(shape, start, dtype=dtype))
        self.has_histograms = mode == "quantile" and math.prod(shape) <= MAX_HISTOGRAMS
        if self.has_histograms:
            self.register_buffer("origin", torch.zeros(shape, dtype=dtype))
            self.register_buffer("histogram", torch.zeros((histogram.BINS, *shape), dtype=dtype))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def without_cast(buffer: Tensor) -> Tensor:
            device = fn(torch.empty(0, dtype=torch.float32, device=HOST)).device
            dtype = widest_float(device)
            if dtype.itemsize < buffer.dtype.itemsize:  # a device without float64
                buffer = buffer.to(dtype)
            converted = fn(buffer)
            if converted.dtype is buffer.dtype:
                return converted
            return buffer.to(converted.device)

        super()._apply(without_cast, recurse)  # type: ignore[no-untyped-call]
        return self

    # Scaling

    def normalize(self, x: Tensor) -> Tensor:
        """Normalise floats, in their dtype."""
        buffers: Any = self._buffers  # a module finds its attributes slowly
        y: Tensor = (x - buffers["offset"].to(dtype=x.dtype)) / _copy_as(buffers["scale"], x.dtype)
        if self.mode == "mean_std":
            return y
        return y - self.shift.to(x.dtype)

    def inverse(self, y: Tensor) -> Tensor:
        """The inverse of `normalize`."""
        scale = _copy_as(self.scale, y.dtype)
        return (y + self.shift.to(y.dtype)) * scale + self.offset.to(y.dtype)

    def _set_scaling(self, quantiles: Tensor | None) -> None:
        """Derive the scaling from the statistics, and in the mode "quantile" from `quantiles`."""
        if self.mode == "mean_std":
            offset, scale = self.mean, self.std + EPSILON
        else:
            low, high = (self.min, self.max) if quantiles is None else quantiles
            offset, scale = low, torch.where(high > low, high - low, EPSILON) / 2
        has_data = self.count > 0  # an element without any passes through unchanged
        self.offset.copy_(torch.where(has_data, offset, 0))
        self.scale.copy_(torch.where(has_data, scale, 1))
        if self.mode != "mean_std":
            self.shift.copy_(has_data)

    # Accumulating

    def require_updatable(self) -> None:
        """Raise if `update` would need too much memory."""
        if self.mode == "quantile" and not self.has_histograms:
            raise SpecError(
                f"running quantiles take at most {MAX_HISTOGRAMS:,} elements, but there are "
                f"{math.prod(self.shape):,}; pass stats=, or use another mode"
            )

    def update(self, x: Tensor, in_use: Tensor) -> None:
        """Add the finite values for which `in_use`, which broadcasts to them, is true."""
        counted = self._as_rows(x.isfinite() & in_use)
        rows = self._as_rows(x.to(self.mean.dtype))
        if not rows.numel():
            return
        count = counted.sum(0)
        least = rows.where(counted, math.inf).amin(0)
        most = rows.where(counted, -math.inf).amax(0)
        # Measured from one of the values, a constant element has exactly that mean and no spread.
        reference = least.where(count > 0, 0)
        offsets = (rows - reference).where(counted, 0)
        mean_offset = offsets.sum(0) / count.clamp(min=1)
        squares = (offsets - mean_offset).where(counted, 0).square().sum(0)
        if self.has_histograms:
            median = rows.where(counted, math.nan).nanmedian(0).values
            self.origin.copy_(torch.where(self.count > 0, self.origin, median.nan_to_num(0.0)))
            histogram.add(self.histogram, (rows - self.origin).where(counted, 0), counted)
        self._merge(count, reference + mean_offset, squares, least, most)
        quantiles = None
        if self.has_histograms:
            quantiles = self._running_quantiles()
        self._set_scaling(quantiles)

    def _as_rows(self, x: Tensor) -> Tensor:
        """The values along a first dim, into which all dims that share statistics are merged."""
        batch_dims = x.ndim - len(self.shape)
        shared = [batch_dims + dim for dim, size in enumerate(self.shape) if size == 1]
        merged = [*range(batch_dims), *shared]
        others = [dim for dim in range(x.ndim) if dim not in merged]
        rows = math.prod(x.shape[dim] for dim in merged)
        return x.permute([*merged, *others]).reshape(rows, *self.shape)

    def _merge(
        self, count: Tensor, mean: Tensor, squares: Tensor, least: Tensor, most: Tensor
    ) -> None:
        """Chan's formula, given the new values' sum of squared deviations from their mean."""
        total = (self.count + count).clamp(min=1)
        share, change = count / total, mean - self.mean
        squares = squares + self.count * (self.std.square() + share * change.square())
        self.std.copy_((squares / total).sqrt())
        self.mean.add_(share * change)
        self.count.add_(count)
        self.min.copy_(torch.minimum(self.min, least))
        self.max.copy_(torch.maximum(self.max, most))

    def _running_quantiles(self) -> Tensor:
        offsets = histogram.quantiles(self.histogram, LEVELS)
        return (self.origin + offsets).clamp(self.min, self.max)

    # The statistics of a dataset

    def start_from(self, stats: Any) -> None:
        """Start from a dataset's statistics, pooled over the elements that share theirs here."""
        given = [self._read(x) for x in (stats.count, stats.mean, stats.std, stats.min, stats.max)]
        count, mean, std, least, most = map(self._pooled_rows, torch.broadcast_tensors(*given))
        has_data = count > 0
        is_finite = mean.isfinite() & std.isfinite() & least.isfinite() & most.isfinite()
        if not is_finite[has_data].all():
            raise SpecError("the statistics hold NaN or infinity; compute them from finite values")
        total = count.sum(0)
        mean = mean.where(has_data, 0)
        pooled_mean = (mean * (count / total.clamp(min=1))).sum(0)
        squares = count * (std.square() + (mean - pooled_mean).square())
        self._merge(
            total,
            pooled_mean,
            squares.where(has_data, 0).sum(0),
            least.where(has_data, math.inf).amin(0),
            most.where(has_data, -math.inf).amax(0),
        )
        if self.mode != "quantile":
            self._set_scaling(None)
            return
        self._set_scaling(self._given_quantiles(stats, list(LEVELS)))
        if self.has_histograms:
            self._seed_histograms(stats)

    def _seed_histograms(self, stats: Any) -> None:
        """Fill the histograms from a dataset's quantiles, which are read closer in the tails."""
        angles = torch.linspace(0, math.pi, _SEED_LEVELS + 1, dtype=torch.float64, device=HOST)
        edges = (1 - angles.cos()) / 2
        values = self._given_quantiles(stats, ((edges[:-1] + edges[1:]) / 2).tolist())
        self.origin.copy_(values[_SEED_LEVELS // 2])
        shares = edges.diff().to(self.count).view(-1, *[1] * len(self.shape))
        histogram.add(self.histogram, values - self.origin, shares * self.count)

    def _given_quantiles(self, stats: Any, levels: list[float]) -> Tensor:
        rows = [self._pooled_rows(self._read(stats.quantile(level))) for level in levels]
        if len(rows[0]) > 1:
            raise SpecError(
                f"quantiles by element cannot be pooled to the shape {self.shape}; give "
                "statistics of that shape, or use another mode"
            )
        return torch.cat(rows).where(self.count > 0, 0)

    def _read(self, statistic: Any) -> Tensor:
        return torch.as_tensor(statistic, dtype=self.mean.dtype, device=self.mean.device)

    def _pooled_rows(self, statistic: Tensor) -> Tensor:
        """A statistic with the elements that are to be pooled along a first dim."""
        given = tuple(statistic.shape)
        if given == tuple(size for size in self.shape if size != 1):  # one for each channel
            return statistic.reshape(1, *self.shape)
        pairs = zip(given[::-1], self.shape[::-1], strict=False)
        if len(given) < len(self.shape) or any(size not in (1, found) for found, size in pairs):
            raise SpecError(f"the statistics have shape {given}, but {self.shape} is needed")
        return self._as_rows(statistic)


def _copy_as(scale: Tensor, dtype: torch.dtype) -> Tensor:
    # Autograd saves the scale, which an update before the backward pass would overwrite.
    return scale.to(dtype=dtype, copy=True)
