"""The count, mean, spread and range of each element, in a form that adds up over batches."""

import math
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tensorspecs.core.devices import widest_float
from tensorspecs.core.shapes import Shape
from tensorspecs.core.tracing import is_readable

#: How many values are converted to float64 at a time: within the CPU's cache, or in few kernels.
_TILE_VALUES_ON_HOST, _TILE_VALUES = 2**17, 2**24
#: A tile has at least this many rows, or merging the tiles would cost more than reading them.
_TILE_ROWS = 16
#: Torch reduces single values and rows of about this many quickly, but not rows in between.
_FAST_WIDTH = 512
#: Up to this many values, rearranging them would cost more than it saves.
_FEW_VALUES = 2**14


class Moments(NamedTuple):
    """Float64 tensors of one shape that describe the finite values of each element.

    An element without any has a mean of 0, and the range from `inf` to `-inf`.
    """

    count: Tensor  # type: ignore[assignment]  # which hides a method of tuples
    mean: Tensor
    #: The sum of the squared distances from the mean. A sum of plain squares would lose digits.
    squared_deviations: Tensor
    low: Tensor
    high: Tensor

    @classmethod
    def of(cls, rows: Tensor) -> "Moments":
        """The moments of rows along a first dim, in the shape of a row."""
        if not len(rows):
            return _of_tile(torch.full((1, *rows.shape[1:]), math.nan, device=rows.device))
        width = max(math.prod(rows.shape[1:]), 1)
        if len(rows) * width <= _FEW_VALUES:
            return _of_tile(rows)
        copies = _FAST_WIDTH // width
        if 1 < width < _FAST_WIDTH // 2:  # lay several rows side by side
            stop = len(rows) // copies * copies
            wide = cls.of(rows[:stop].unflatten(0, (-1, copies)))
            return wide.pooled((0,)).reshaped(rows.shape[1:]).merged(cls.of(rows[stop:]))
        step = max((_TILE_VALUES_ON_HOST if rows.is_cpu else _TILE_VALUES) // width, _TILE_ROWS)
        return reduce(cls.merged, map(_of_tile, rows.split(step)))

    def __reduce__(self) -> tuple[Any, ...]:
        """As arrays: between processes, each tensor would take a file of shared memory."""
        return _from_arrays, tuple(part.cpu().numpy() for part in self)

    @property
    def std(self) -> Tensor:
        """The standard deviation of the values themselves, without Bessel's correction."""
        return _divided(self.squared_deviations, self.count).sqrt()

    def reshaped(self, shape: Shape) -> "Moments":
        """The same elements in another shape."""
        return Moments(*(part.reshape(shape) for part in self))

    def merged(self, other: "Moments") -> "Moments":
        """The moments of the values of both, by the formula of Chan, Golub and LeVeque."""
        count = self.count + other.count
        share, shift = _divided(other.count, count), other.mean - self.mean
        return Moments(
            count,
            self.mean + shift * share,
            self.squared_deviations + other.squared_deviations + self.count * share * shift * shift,
            torch.minimum(self.low, other.low),
            torch.maximum(self.high, other.high),
        )

    def pooled(self, dims: tuple[int, ...]) -> "Moments":
        """The moments of all elements along some dims together. Those dims get the size 1."""
        if not dims:
            return self
        count = self.count.sum(dims, keepdim=True)
        low, high = self.low.amin(dims, keepdim=True), self.high.amax(dims, keepdim=True)
        mean = _mean((self.mean * self.count).sum(dims, keepdim=True), count, low, high)
        shifts = self.mean - mean
        squares = self.squared_deviations + self.count * shifts * shifts
        return Moments(count, mean, squares.sum(dims, keepdim=True), low, high)


def _from_arrays(*arrays: Any) -> Moments:
    return Moments(*map(torch.tensor, arrays))


def _of_tile(rows: Tensor) -> Moments:
    x = rows.to(widest_float(rows.device), copy=True)
    total = x.sum(0)
    if rows.is_floating_point() and not (is_readable(x) and math.isfinite(total.sum().item())):
        skipped = ~x.isfinite()
        count = len(x) - skipped.sum(0).to(x.dtype)
        low = x.masked_fill(skipped, math.inf).amin(0)
        high = x.masked_fill(skipped, -math.inf).amax(0)
        mean = _mean(x.masked_fill_(skipped, 0).sum(0), count, low, high)
        deviations = x.sub_(mean).masked_fill_(skipped, 0)
        return Moments(count, mean, deviations.square_().sum(0), low, high)
    count = torch.full_like(total, len(x))
    narrow = rows if rows.dtype in (torch.uint8, torch.float32) else x  # which is quicker to read
    low, high = narrow.amin(0).to(x.dtype), narrow.amax(0).to(x.dtype)
    mean = _mean(total, count, low, high)
    return Moments(count, mean, x.sub_(mean).square_().sum(0), low, high)


def _mean(total: Tensor, count: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """The mean, which for a constant is exact, so that its spread is exactly 0."""
    return torch.where(low == high, low, _divided(total, count))


def _divided(total: Tensor, count: Tensor) -> Tensor:
    """`total / count`, and 0 for a count of 0. An average of weights can have any other count."""
    return total / count.clamp(min=torch.finfo(count.dtype).tiny)


def pixel_dims(image: Shape) -> tuple[int, ...]:
    """All dims of an image but that of its channels, which it has if it has three dims or more.

    Of the last three dims, that is the end that differs from two equal ones, or the smaller end.
    """
    dims = list(range(len(image)))
    if len(image) > 2:
        first, middle, last = (math.inf if size == -1 else size for size in image[-3:])
        has_channels_last = middle == first or (middle != last and last <= first)
        dims.pop(-1 if has_channels_last else -3)
    return tuple(dims)
