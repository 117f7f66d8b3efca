"""The lines of a table of statistics, for a terminal or a notebook."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tensorspecs.core.labels import text_at
from tensorspecs.statistics.array_stats import ArrayStats
from tensorspecs.statistics.moments import Array, Moments

#: An array with more elements, none of them labelled, gets one line for them all.
MAX_LINES = 32
HEADINGS = ("mean", "std", "min", "max")
BARS = " ▁▂▃▄▅▆▇█"
BINS = 10


class Line(NamedTuple):
    """One element, one channel of an image, or all elements of a large array."""

    #: Its label or its index, with its unit.
    name: str
    #: One for each of `HEADINGS`.
    numbers: list[str]
    histogram: str


def lines_of(array: ArrayStats) -> Iterator[Line]:
    """The lines that describe an array."""
    sample = None
    if array.sketch is not None:
        sample = array.sketch.sample()
    if math.prod(array.sketch_shape) > MAX_LINES and not isinstance(array.labels, tuple):
        yield _line(f"all of {array.shape}", array.moments.pooled((-1,), (0,)), 0, sample)
        return
    moments = array.moments.pooled(array.shape, array.pooled_dims)
    for i, index in enumerate(np.ndindex(array.sketch_shape)):
        places = [":" if dim in array.pooled_dims else str(at) for dim, at in enumerate(index)]
        name = text_at(array.labels, index) or f"[{', '.join(places)}]"
        if unit := text_at(array.units, index):
            name += f" ({unit})"
        element_sample = None
        if sample is not None:
            element_sample = sample[0][i], sample[1][i]
        yield _line(name, moments, i, element_sample)


def _line(name: str, moments: Moments, i: int, sample: tuple[Array, Array] | None) -> Line:
    if not moments.count[i]:
        return Line(name, ["nan"] * len(HEADINGS), "")
    low, high = moments.low[i], moments.high[i]
    numbers = [f"{x:.4g}" for x in (moments.mean[i], moments.std[i], low, high)]
    if sample is None:
        return Line(name, numbers, "")
    return Line(name, numbers, _histogram(*sample, low, high))


def _histogram(values: Array, weights: Array, low: float, high: float) -> str:
    """Bars from the least value to the greatest. A blank bin holds no value of the sample."""
    half_range = high / 2 - low / 2  # halved, not to overflow
    if not half_range > 0:
        return ""
    shares = (values[weights > 0].astype(np.float64) / 2 - low / 2) / half_range
    bins = (shares * BINS).astype(int).clip(0, BINS - 1)
    counts = np.bincount(bins, weights[weights > 0], BINS)
    heights = np.ceil(counts / max(counts.max(), 1) * (len(BARS) - 1)).astype(int)
    return "".join(BARS[height] for height in heights)
