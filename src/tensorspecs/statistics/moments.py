"""The count, mean, spread and range of each element, in a form that adds up over chunks."""

from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from tensorspecs.core.shapes import Shape

Array = np.ndarray[Any, Any]

#: How many values are converted to float64 at a time, within the CPU's cache.
TILE_VALUES = 2**16
#: From about this many elements on, NumPy reduces rows quickly.
FAST_WIDTH = 512
#: An image whose last dim is longer than this has its channels first.
MAX_CHANNELS = 4


@dataclass(frozen=True)
class Moments:
    """Flat float64 arrays that describe the finite values of each element."""

    count: Array
    mean: Array
    #: The sum of the squared distances from the mean. A sum of plain squares would lose digits.
    squared_deviations: Array
    low: Array
    high: Array

    @classmethod
    def of(cls, rows: Array) -> "Moments":
        """The moments of at least one row, given as an array of two dims."""
        width = rows.shape[1]
        copies = FAST_WIDTH // max(width, 1)
        if copies > 1 and len(rows) >= 4 * copies:  # lay several rows side by side
            stop = len(rows) // copies * copies
            wide = cls.of(rows[:stop].reshape(-1, copies * width))
            moments = wide.pooled((copies, width), (0,))
            if stop == len(rows):
                return moments
            return moments.merged(cls.of(rows[stop:]))
        step = max(TILE_VALUES // max(width, 1), 16)
        tiles = (_of_tile(rows[start : start + step]) for start in range(0, len(rows), step))
        return reduce(cls.merged, tiles)

    @property
    def std(self) -> Array:
        """The standard deviation of the values themselves, without Bessel's correction."""
        std: Array = np.sqrt(self.squared_deviations / np.maximum(self.count, 1))
        return std

    @property
    def rms(self) -> Array:
        """The root of the mean square."""
        rms: Array = np.hypot(self.mean, self.std)
        return rms

    @np.errstate(all="ignore")
    def merged(self, other: "Moments") -> "Moments":
        """The moments of the values of both, by the formula of Chan, Golub and LeVeque."""
        count = self.count + other.count
        share, shift = other.count / np.maximum(count, 1), other.mean - self.mean
        return Moments(
            count,
            self.mean + shift * share,
            self.squared_deviations + other.squared_deviations + self.count * share * shift * shift,
            np.minimum(self.low, other.low),
            np.maximum(self.high, other.high),
        )

    @np.errstate(all="ignore")
    def pooled(self, shape: tuple[int, ...], dims: tuple[int, ...]) -> "Moments":
        """For rows of this shape, the moments of all elements along some dims together."""
        counts, means = self.count.reshape(shape), self.mean.reshape(shape)
        count = counts.sum(dims, keepdims=True)
        mean = (means * counts).sum(dims, keepdims=True) / np.maximum(count, 1)
        low = self.low.reshape(shape).min(dims, keepdims=True)
        high = self.high.reshape(shape).max(dims, keepdims=True)
        mean = np.where(low == high, low, mean)
        shifts = means - mean
        squares = (self.squared_deviations.reshape(shape) + counts * shifts * shifts).sum(dims)
        return Moments(*(np.ravel(part) for part in (count, mean, squares, low, high)))


@np.errstate(all="ignore")
def _of_tile(rows: Array) -> Moments:
    x = rows.astype(np.float64)
    low, high = rows.min(0).astype(np.float64), rows.max(0).astype(np.float64)
    count = np.full(x.shape[1], len(x))
    skipped = None
    if not (np.isfinite(low).all() and np.isfinite(high).all()):
        skipped = ~np.isfinite(x)
        count -= skipped.sum(0)
        low = x.min(0, where=~skipped, initial=np.inf)
        high = x.max(0, where=~skipped, initial=-np.inf)
        x[skipped] = 0
    mean = x.sum(0) / np.maximum(count, 1)
    mean = np.where(low == high, low, mean)  # so that a constant has a spread of exactly 0
    x -= mean
    if skipped is not None:
        x[skipped] = 0
    return Moments(count, mean, np.einsum("ij,ij->j", x, x), low, high)


def pixel_dims(image: Shape) -> tuple[int, ...]:
    """All dims of an image but that of its channels, if it has one."""
    dims = list(range(len(image)))
    if len(image) > 2:
        has_channels_last = 0 <= image[-1] <= MAX_CHANNELS  # a dynamic dim has the size -1
        dims.pop(-1 if has_channels_last else -3)
    return tuple(dims)
