"""The statistics of one array, in a form that adds up over chunks and workers."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from tensorspecs.core.arrays import as_tensor
from tensorspecs.core.errors import Key, SpecError, dotted
from tensorspecs.core.labels import Texts, text_at
from tensorspecs.core.pickling import pack, unpack
from tensorspecs.core.shapes import Shape
from tensorspecs.statistics.moments import Moments, pixel_dims
from tensorspecs.statistics.quantiles import MAX_ELEMENTS, Array, Sketch

#: The columns of `ArrayStats.lines`.
HEADER = ("key", "element", "mean", "std", "min", "max", "histogram")
#: An array with more elements, none of them labelled, gets one line for them all.
MAX_LINES = 32
BARS = " ▁▂▃▄▅▆▇█"
BINS = 10


@dataclass
class ArrayStats:
    """The moments and quantiles of an array's elements."""

    key: Key
    #: Of one row.
    shape: Shape
    #: The dims whose elements share their quantiles: in an image, all but that of channels.
    pooled_dims: tuple[int, ...]
    labels: Texts | None
    units: Texts | None
    #: In the shape of a row.
    moments: Moments
    #: `None` if the rows are too wide to have quantiles.
    sketch: Sketch | None = None

    @classmethod
    def of(cls, key: Key, rows: Array, labels: Texts | None, units: Texts | None) -> "ArrayStats":
        """The statistics of at least one row."""
        moments = Moments.of(as_tensor(rows))
        stats = cls(key, rows.shape[1:], _pooled_dims(rows), labels, units, moments)
        if (width := math.prod(stats.sketch_shape)) <= MAX_ELEMENTS:
            stats.sketch = Sketch.empty(width)
        stats._add_to_sketch(rows)
        return stats

    @property
    def sketch_shape(self) -> Shape:
        """The shape of a quantile."""
        return tuple(1 if dim in self.pooled_dims else size for dim, size in enumerate(self.shape))

    def add(self, rows: Array, labels: Texts | None) -> None:
        """Add later rows."""
        self._admit(rows.shape[1:], _pooled_dims(rows), labels)
        self.moments = self.moments.merged(Moments.of(as_tensor(rows)))
        self._add_to_sketch(rows)

    def merge(self, later: "ArrayStats") -> None:
        """Add the statistics of later rows."""
        self._admit(later.shape, later.pooled_dims, later.labels)
        self.moments = self.moments.merged(later.moments)
        if self.sketch is not None and later.sketch is not None:
            self.sketch.merge(later.sketch)

    def _admit(self, shape: Shape, pooled_dims: Shape, labels: Texts | None) -> None:
        """Raise unless later rows mean the same, and take their labels if there are none yet."""
        name = dotted(self.key) or "value"
        if (shape, pooled_dims) != (self.shape, self.pooled_dims):
            raise SpecError(f"{name} has rows of shape {shape}, or a dtype, unlike earlier data")
        if self.labels and labels and self.labels != labels:
            raise SpecError(
                f"{name} has the labels {list(labels)}, but earlier data has {list(self.labels)}"
            )
        self.labels = self.labels or labels

    def _add_to_sketch(self, rows: Array) -> None:
        if self.sketch is not None:
            dims = [1 + dim for dim in self.pooled_dims]
            pooled_first = np.moveaxis(rows, dims, range(1, 1 + len(dims)))
            self.sketch.add(pooled_first.reshape(-1, math.prod(self.sketch_shape)))

    def stored(self) -> dict[str, Any]:
        """All of it as plain data."""
        moments = [pack(part.flatten()) for part in self.moments]
        sketch = None if self.sketch is None else self.sketch.stored()
        return vars(self) | {"moments": moments, "sketch": sketch}

    @classmethod
    def restored(cls, stored: dict[str, Any]) -> "ArrayStats":
        """The inverse of `stored`."""
        fields = dict(stored)
        fields["moments"] = _as_moments(map(unpack, stored["moments"]), stored["shape"])
        if stored["sketch"] is not None:
            fields["sketch"] = Sketch.restored(stored["sketch"])
        return cls(**fields)

    @classmethod
    def migrated(cls, old: Any) -> "ArrayStats":
        """The statistics whose attributes 0.2.0 pickled."""
        parts = (torch.tensor(getattr(vars(old)["_moments"], name)) for name in Moments._fields)
        moments = _as_moments(parts, old.shape)
        return cls(old.key, old.shape, old.pooled_dims, old.labels, old.units, moments, old.sketch)

    def lines(self) -> Iterator[list[str]]:
        """A row of a table for each element or channel, or for all elements of a large array."""
        key = dotted(self.key) or "value"
        sample = None if self.sketch is None else self.sketch.sample()
        if math.prod(self.sketch_shape) > MAX_LINES and not isinstance(self.labels, tuple):
            moments = self.moments.reshaped((-1,)).pooled((0,))
            yield [key, f"all of {self.shape}", *_cells(moments, 0, sample)]
            return
        moments = self.moments.pooled(self.pooled_dims).reshaped((-1,))
        for i, index in enumerate(np.ndindex(self.sketch_shape)):
            element_sample = None if sample is None else (sample[0][i], sample[1][i])
            yield [key, self._element_name(index), *_cells(moments, i, element_sample)]

    def _element_name(self, index: Shape) -> str:
        name = text_at(self.labels, index) or ""
        if index and not name:
            places = [":" if dim in self.pooled_dims else str(at) for dim, at in enumerate(index)]
            name = f"[{', '.join(places)}]"
        if unit := text_at(self.units, index):
            return f"{name} ({unit})".lstrip()
        return name


def _as_moments(flat_parts: Iterable[torch.Tensor], shape: Shape) -> Moments:
    return Moments(*(part.double().reshape(shape) for part in flat_parts))


def _pooled_dims(rows: Array) -> Shape:
    is_image = rows.dtype == np.uint8 and rows.ndim > 2
    return pixel_dims(rows.shape[1:]) if is_image else ()


def _cells(moments: Moments, i: int, sample: tuple[Array, Array] | None) -> list[str]:
    if not moments.count[i]:
        return ["nan", "nan", "nan", "nan", ""]
    low, high = moments.low[i].item(), moments.high[i].item()
    numbers = [f"{x:.4g}" for x in (moments.mean[i], moments.std[i], low, high)]
    return [*numbers, "" if sample is None else _histogram(*sample, low, high)]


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
