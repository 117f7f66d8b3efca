"""What the statistics of a dataset rest on, in a form that adds up over chunks and workers."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from tensorspecs.audit import chunks
from tensorspecs.audit.entries import leaves_of
from tensorspecs.audit.moments import Array, Moments
from tensorspecs.audit.places import Place
from tensorspecs.audit.quantiles import MOST_ELEMENTS, Sketch
from tensorspecs.audit.selection import Unseen
from tensorspecs.audit.sources.columns import STRING_BYTES, DataError, Undecoded, why
from tensorspecs.audit.sources.source import Span
from tensorspecs.audit.stream import Rows, Stream
from tensorspecs.audit.unusual import Trace
from tensorspecs.core.errors import Key, dotted
from tensorspecs.core.labels import Texts, texts_of
from tensorspecs.core.leaf import Leaf
from tensorspecs.core.shapes import Shape
from tensorspecs.core.spec import TensorSpec

MOST_CHANNELS = 4


class Profile:
    """All that is known of one array."""

    def __init__(
        self, shape: Shape, is_image: bool, labels: Texts | None, units: Texts | None
    ) -> None:
        self.shape, self.labels, self.units = shape, labels, units
        #: The dims whose elements share their quantiles: in an image, all but that of channels.
        self.pooled_dims: tuple[int, ...] = ()
        if is_image:
            channels = None
            if len(shape) > 2:
                channels = len(shape) - (1 if shape[-1] <= MOST_CHANNELS else 3)
            self.pooled_dims = tuple(dim for dim in range(len(shape)) if dim != channels)
        self.sketch_shape = tuple(
            1 if dim in self.pooled_dims else size for dim, size in enumerate(shape)
        )
        width = math.prod(self.sketch_shape)
        self.sketch = Sketch(width) if width <= MOST_ELEMENTS else None
        self._moments: Moments | None = None
        self.traces: dict[Place, Trace] = {}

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
        start, per_row = 0, len(flat) // len(rows)
        for episode, steps in place.runs(rows):
            stop = start + len(steps) * per_row
            trace = Trace.of(flat[start:stop], steps.start * per_row)
            self._add_trace(Place(place.shard, place.file, episode), trace)
            start = stop

    def merge(self, later: "Profile") -> None:
        """Add the profile of later rows."""
        if (self.shape, self.pooled_dims) != (later.shape, later.pooled_dims):
            raise DataError(
                f"has rows of shape {later.shape}, or a dtype, unlike those of earlier data"
            )
        if self.labels and later.labels and self.labels != later.labels:
            raise DataError(
                f"has the labels {list(later.labels)}, but earlier data has {list(self.labels)}"
            )
        self._add_moments(later.moments)
        if self.sketch is not None and later.sketch is not None:
            self.sketch.merge(later.sketch)
        for place, trace in later.traces.items():
            self._add_trace(place, trace)

    def _add_moments(self, moments: Moments) -> None:
        self._moments = moments if self._moments is None else self._moments.merged(moments)

    def _add_trace(self, place: Place, trace: Trace) -> None:
        self.traces[place] = self.traces[place].merged(trace) if place in self.traces else trace


@dataclass
class Survey:
    """The profiles of some rows of a dataset."""

    rows: int = 0
    profiles: dict[Key, Profile] = field(default_factory=dict)
    notices: set[str] = field(default_factory=set)

    def add(self, key: Key, profile: Profile) -> None:
        """Add the profile of later rows of an array."""
        if key not in self.profiles:
            self.profiles[key] = profile
            return
        try:
            self.profiles[key].merge(profile)
        except DataError as error:
            raise chunks.error_at(key, str(error)) from None

    def merge(self, later: "Survey") -> None:
        """Add the survey of later rows."""
        self.rows += later.rows
        self.notices |= later.notices
        for key, profile in later.profiles.items():
            self.add(key, profile)


class Surveyor(Stream):
    """Surveys the spans of one source, wherever it is sent."""

    def scan(
        self, span: Span, advance: Callable[[float], None] = lambda size: None
    ) -> Survey | DataError:
        """The survey of a span, or why there is none."""
        survey = Survey()
        leaves = dict(leaves_of(self.spec))
        try:
            for place, rows, arrays in self.blocks(span, survey.notices):
                survey.rows += rows
                found = {array.key for array in arrays}
                for key, spec in leaves.items():
                    if not isinstance(spec, Leaf):
                        survey.notices.add(
                            f"left out {dotted(key)}, as a {type(spec).__name__} has no statistics"
                        )
                    elif key not in found and key not in self.ignore:
                        raise chunks.error_at(key, "is missing")
                for array in arrays:
                    if self.spec is None or isinstance(leaves.get(array.key), Leaf):
                        self._survey_array(array, leaves.get(array.key), place, survey)
        except Exception as error:  # each format's library has its errors for damaged files
            return DataError(why(error))
        return survey

    def _survey_array(
        self, array: Rows, spec: TensorSpec | None, place: Place, survey: Survey
    ) -> None:
        key, column, _ = array
        shape = column.shape[self.batch_dims :]
        if isinstance(column, Undecoded):
            survey.notices.add(f"left out {dotted(key)}, as videos are not decoded")
            return
        if isinstance(column, Unseen) or column.itemsize == STRING_BYTES or 0 in column.shape:
            return
        labels: Texts | None = column.labels
        units = None
        if spec is not None:
            sizes = zip(spec.shape, shape, strict=False)
            if spec.ndim != len(shape) or any(wanted not in (size, -1) for wanted, size in sizes):
                raise chunks.error_at(key, f"has rows of shape {shape}, not {tuple(spec.shape)}")
            named = texts_of(spec, "labels")
            if labels and isinstance(named, tuple) and named != labels:
                raise chunks.error_at(key, f"has the labels {list(labels)}, not {list(named)}")
            labels, units = named or labels, texts_of(spec, "units")
        profile = None
        for rows, x in array.chunks():
            if not isinstance(x, Tensor):
                return
            if profile is None:
                profile = Profile(shape, x.dtype is torch.uint8 and len(shape) > 1, labels, units)
            profile.add(_as_numpy(x), place, rows)
        if profile is not None:
            survey.add(key, profile)


def _as_numpy(x: Tensor) -> Array:
    if x.is_complex():
        raise DataError("holds complex numbers, which have no order")
    if x.is_floating_point() and x.itemsize < 4:  # NumPy lacks most of these dtypes
        x = x.float()
    return x.numpy(force=True)
