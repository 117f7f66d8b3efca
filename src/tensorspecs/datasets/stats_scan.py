"""Collecting the statistics of one span, in this process or on a worker."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from tensorspecs.core.errors import Key, SpecError, dotted
from tensorspecs.core.labels import Texts, texts_of
from tensorspecs.core.leaf import Leaf
from tensorspecs.core.spec import TensorSpec
from tensorspecs.datasets import chunks
from tensorspecs.datasets.entries import leaves_of
from tensorspecs.datasets.errors import DataError, explain
from tensorspecs.datasets.formats.columns import STRING_BYTES, SkippedObjects, Undecoded
from tensorspecs.datasets.formats.source import Span
from tensorspecs.datasets.stream import Rows, Stream
from tensorspecs.statistics.array_stats import ArrayStats
from tensorspecs.statistics.moments import Array
from tensorspecs.statistics.names import flat_name
from tensorspecs.statistics.places import Place


@dataclass
class PartialStats:
    """The statistics of some rows of a dataset."""

    rows: int = 0
    #: By flat name, since one file may have `arm/pos` where another has the group `arm`.
    arrays: dict[str, ArrayStats] = field(default_factory=dict)
    #: The distinct sets of flat names that the files and episodes have.
    name_sets: set[frozenset[str]] = field(default_factory=set)
    notices: set[str] = field(default_factory=set)

    def add(self, later: ArrayStats) -> None:
        """Add later rows of an array."""
        earlier = self.arrays.setdefault(flat_name(later.key), later)
        if earlier is later:
            return
        try:
            earlier.merge(later)
        except SpecError as error:
            raise chunks.error_at(later.key, str(error)) from None

    def merge(self, later: "PartialStats") -> None:
        """Add later rows of all arrays."""
        self.rows += later.rows
        self.name_sets |= later.name_sets
        self.notices |= later.notices
        for array in later.arrays.values():
            self.add(array)


class StatsCollector(Stream):
    """Collects the statistics of one source."""

    def scan(
        self, span: Span, advance: Callable[[float], None] = lambda size: None
    ) -> PartialStats | DataError:
        """The statistics of a span, or why there are none."""
        found, leaves = PartialStats(), dict(leaves_of(self.spec))
        try:
            for place, rows, arrays in self.blocks(span, found.notices):
                found.rows += rows
                self._verify_keys(leaves, [array.key for array in arrays], found)
                for array in arrays:
                    if self.spec is None or isinstance(leaves.get(array.key), Leaf):
                        self._collect(array, leaves.get(array.key), place, found)
        except Exception as error:  # each format's library has its errors for damaged files
            return DataError(explain(error))
        return found

    def _verify_keys(
        self, leaves: Mapping[Key, TensorSpec], keys: list[Key], found: PartialStats
    ) -> None:
        by_name: dict[str, Key] = {}
        for key in keys:
            if by_name.setdefault(flat_name(key), key) != key:
                raise chunks.error_at(key, "is stored twice, under two spellings of its name")
        found.name_sets.add(frozenset(by_name))
        for key, spec in leaves.items():
            if not isinstance(spec, Leaf):
                kind = type(spec).__name__
                found.notices.add(f"left out {dotted(key)}, as a {kind} has no statistics")
            elif flat_name(key) not in by_name and key not in self.ignore:
                raise chunks.error_at(key, "is missing")

    def _collect(
        self, array: Rows, spec: TensorSpec | None, place: Place, found: PartialStats
    ) -> None:
        key, column, _ = array
        if isinstance(column, Undecoded):
            found.notices.add(f"left out {dotted(key)}, as videos are not decoded")
            return
        if isinstance(column, SkippedObjects):
            found.notices.add(f"left out {dotted(key) or 'an array'}, which {column.reason}")
            return
        if column.itemsize == STRING_BYTES or not column.has_values:
            return
        shape = column.shape[self.batch_dims :]
        labels: Texts | None = column.labels
        units = None
        if spec is not None:
            sizes = zip(spec.shape, shape, strict=False)
            if spec.ndim != len(shape) or any(wanted not in (size, -1) for wanted, size in sizes):
                raise chunks.error_at(key, f"has rows of shape {shape}, not {tuple(spec.shape)}")
            wanted = texts_of(spec, "labels")
            if labels and isinstance(wanted, tuple) and wanted != labels:
                raise chunks.error_at(key, f"has the labels {list(labels)}, not {list(wanted)}")
            labels, units = wanted or labels, texts_of(spec, "units")
        stats = None
        for rows, x in array.chunks():
            if not isinstance(x, Tensor):
                return
            if stats is None:
                is_image = x.dtype is torch.uint8 and len(shape) > 1
                stats = ArrayStats(key, shape, is_image, labels, units)
            stats.add(_as_numpy(key, x), place, rows)
        if stats is not None:
            found.add(stats)


def _as_numpy(key: Key, x: Tensor) -> Array:
    if x.is_complex():
        raise chunks.error_at(key, "holds complex numbers, which have no order")
    if x.is_floating_point() and x.itemsize < 4:  # NumPy lacks most of these dtypes
        x = x.float()
    return x.numpy(force=True)
