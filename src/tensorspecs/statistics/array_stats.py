"""The statistics of one array, in a form that adds up over chunks and workers."""

import math

import numpy as np

from tensorspecs.core.errors import Key, SpecError
from tensorspecs.core.labels import Texts
from tensorspecs.core.shapes import Shape
from tensorspecs.statistics.moments import Array, Moments, pixel_dims
from tensorspecs.statistics.places import Place
from tensorspecs.statistics.quantiles import MAX_ELEMENTS, Sketch
from tensorspecs.statistics.unusual import EpisodeSummary


class ArrayStats:
    """The moments and quantiles of an array's elements, and a summary of each episode."""

    def __init__(
        self, key: Key, shape: Shape, is_image: bool, labels: Texts | None, units: Texts | None
    ) -> None:
        self.key, self.shape, self.labels, self.units = key, shape, labels, units
        #: The dims whose elements share their quantiles: in an image, all but that of channels.
        self.pooled_dims: tuple[int, ...] = ()
        if is_image:
            self.pooled_dims = pixel_dims(shape)
        self.sketch_shape = tuple(
            1 if dim in self.pooled_dims else size for dim, size in enumerate(shape)
        )
        self.sketch: Sketch | None = None
        if (width := math.prod(self.sketch_shape)) <= MAX_ELEMENTS:
            self.sketch = Sketch(width)
        self._moments: Moments | None = None
        self.episodes: dict[Place, EpisodeSummary] = {}

    @property
    def moments(self) -> Moments:
        assert self._moments is not None
        return self._moments

    def add(self, x: Array, place: Place, rows: range) -> None:
        """Add a chunk, whose first dim holds these rows of a block."""
        flat = x.reshape(-1, math.prod(self.shape))
        self._add_moments(Moments.of(flat))
        if self.sketch is not None:
            dims = [1 + dim for dim in self.pooled_dims]
            pooled = np.moveaxis(x.reshape(-1, *self.shape), dims, range(1, 1 + len(dims)))
            self.sketch.add(pooled.reshape(-1, math.prod(self.sketch_shape)))
        start, per_step = 0, len(flat) // len(rows)  # more than 1 with several batch dims
        for episode, steps in place.runs(rows):
            stop = start + len(steps) * per_step
            summary = EpisodeSummary.of(flat[start:stop], steps)
            self._add_episode(Place(place.shard, place.file, episode), summary)
            start = stop

    def merge(self, later: "ArrayStats") -> None:
        """Add the statistics of later rows."""
        if (self.shape, self.pooled_dims) != (later.shape, later.pooled_dims):
            raise SpecError(
                f"has rows of shape {later.shape}, or a dtype, unlike those of earlier data"
            )
        if self.labels and later.labels and self.labels != later.labels:
            raise SpecError(
                f"has the labels {list(later.labels)}, but earlier data has {list(self.labels)}"
            )
        self.labels = self.labels or later.labels
        self._add_moments(later.moments)
        if self.sketch is not None and later.sketch is not None:
            self.sketch.merge(later.sketch)
        for place, summary in later.episodes.items():
            self._add_episode(place, summary)

    def _add_moments(self, moments: Moments) -> None:
        if self._moments is not None:
            moments = self._moments.merged(moments)
        self._moments = moments

    def _add_episode(self, place: Place, summary: EpisodeSummary) -> None:
        if place in self.episodes:
            summary = self.episodes[place].merged(summary)
        self.episodes[place] = summary
