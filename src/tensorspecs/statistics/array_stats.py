"""The statistics of one array, in a form that adds up over chunks and workers."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tensorspecs.core.arrays import as_tensor
from tensorspecs.core.errors import Key, SpecError, dotted
from tensorspecs.core.labels import Texts, text_at
from tensorspecs.core.pickling import pack, unpack
from tensorspecs.core.shapes import Shape
from tensorspecs.statistics.moments import Moments, pixel_dims
from tensorspecs.statistics.quantiles import MAX_ELEMENTS, Array, Sketch, quantile

#: The quantiles that summaries give: those that LeRobot stores, under its names.
LEVELS = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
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

    @property
    def is_image(self) -> bool:
        """Whether it is a uint8 image, or another array of three dims that is as large as one."""
        return bool(self.pooled_dims) or (len(self.shape) == 3 and self.sketch is None)

    def pooled(self) -> "ArrayStats":
        """The moments of an image by channel, or of all elements of any other array together."""
        dims = pixel_dims(self.shape) if self.is_image else tuple(range(len(self.shape)))
        moments = self.moments.pooled(dims)
        return replace(self, shape=tuple(moments.mean.shape), moments=moments, sketch=None)

    def field(self, name: str) -> Tensor:
        """The `count`, `mean`, `std`, `min` or `max` of each element, in a new tensor."""
        moments = self.moments
        if name == "count":
            return moments.count.long()
        values: Tensor = getattr(moments, {"min": "low", "max": "high"}.get(name, name))
        return values.where(moments.count > 0, torch.nan)

    def quantile(self, q: float) -> Tensor:
        """A quantile of each element or channel."""
        if self.sketch is None:
            raise SpecError(f"rows of more than {MAX_ELEMENTS:,} elements have no quantiles")
        if q in (0, 1):
            moments = self.moments.pooled(self.pooled_dims)
            return (moments.high if q else moments.low).where(moments.count > 0, torch.nan)
        return torch.from_numpy(quantile(*self.sketch.sample(), q).reshape(self.sketch_shape))

    @property
    def quantile_error(self) -> float:
        """The most by which the level of a quantile is off."""
        if self.sketch is None:
            return 1.0
        counts = self.moments.pooled(self.pooled_dims).count
        if not counts.any():
            return 0.0
        return min(self.sketch.error / int(counts[counts > 0].min()), 1.0)

    def summary(self) -> dict[str, Any]:
        """The statistics and some quantiles as lists."""
        found = {name: self.field(name).tolist() for name in ("count", "mean", "std", "min", "max")}
        if self.sketch is None:
            return found
        found |= {name: self.quantile(q).tolist() for name, q in LEVELS.items()}
        return found | {"quantile_error": self.quantile_error}

    def numbers(self) -> Iterator[Array]:
        """All that two equal ones share."""
        yield np.array(self.shape)
        yield from (part.numpy() for part in self.moments)
        if self.sketch is not None:
            yield from self.sketch.sample()

    def add(self, rows: Array, labels: Texts | None) -> None:
        """Add later rows."""
        self._admit(rows.shape[1:], _pooled_dims(rows), labels)
        self.moments = self.moments.merged(Moments.of(as_tensor(rows)))
        self._add_to_sketch(rows)

    def merge(self, later: "ArrayStats") -> None:
        """Add the statistics of later rows."""
        self._admit(later.shape, later.pooled_dims, later.labels)
        if self.units and later.units and self.units != later.units:
            name = dotted(self.key) or "value"
            raise SpecError(f"{name} is in {later.units!r}, but earlier data in {self.units!r}")
        self.units = self.units or later.units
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
            name = element_name(index, self.pooled_dims, self.labels, self.units)
            yield [key, name, *_cells(moments, i, element_sample)]


def element_name(
    index: Shape, pooled_dims: Shape, labels: Texts | None, units: Texts | None
) -> str:
    """An element's label or else its index, and its unit."""
    name = text_at(labels, index) or ""
    if index and not name:
        places = [":" if dim in pooled_dims else str(at) for dim, at in enumerate(index)]
        name = f"[{', '.join(places)}]"
    if unit := text_at(units, index):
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
