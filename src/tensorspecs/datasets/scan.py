"""Dividing a source into spans, and checking one span in this process or on a worker."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from tensorspecs.compare.differences import diff
from tensorspecs.containers import Composite
from tensorspecs.core.dtypes import RANGES
from tensorspecs.core.errors import Key, dotted
from tensorspecs.core.labels import texts_of
from tensorspecs.core.leaf import Leaf
from tensorspecs.core.overrides import has_new_rules
from tensorspecs.core.spec import TensorSpec
from tensorspecs.datasets import chunks
from tensorspecs.datasets.entries import leaves_of, without
from tensorspecs.datasets.errors import NOTHING_NAMED, STEPS_ARE_ROWS, DataError
from tensorspecs.datasets.formats.columns import (
    Broken,
    Column,
    SkippedObjects,
    Tree,
    Undecoded,
    columns,
)
from tensorspecs.datasets.formats.disk import OpenFiles
from tensorspecs.datasets.formats.source import Block, Inspector, Source, Span
from tensorspecs.datasets.selection import (
    arrays_beside_rows,
    is_one_sample,
    notice_numbered_groups,
    open_all,
    select_in_file,
    select_rows,
    without_ignored,
)
from tensorspecs.datasets.tally import Tally, entry_violation
from tensorspecs.kinds import Bounded, NonTensor, Unbounded
from tensorspecs.statistics.names import Ignore, flat_name
from tensorspecs.statistics.places import Place


@dataclass(frozen=True)
class Checker:
    """The check of one source. Without a spec, all its rows must be readable and finite."""

    place: Place
    source: Source
    spec: TensorSpec | None
    strict: bool
    batch_dims: int
    finite: bool = False
    ignore: Ignore = field(default_factory=Ignore)

    def divide(self, files: OpenFiles) -> list[Span]:
        """The spans of the source. They depend on nothing but the source and the spec."""
        return self.source.spans(files, self._measure)

    def scan(self, span: Span, advance: Callable[[float], None] = lambda size: None) -> Tally:
        """Check a span, telling `advance` how much of its size is done. Bad data never raises."""
        tally = Tally()
        with tally.skipping(self.place), OpenFiles() as files:
            for done in self._scan_blocks(span, files, tally):
                advance(span.size * min(done / max(len(span.numbers), 1), 1))
                files.require_unchanged()  # a mapped file that shrinks would end the process
        return tally

    def _measure(self, arrays: Tree) -> tuple[int, int]:
        tally = Tally()  # what it finds is found again when the rows are read
        return self._measure_selected(*self._select(arrays, self.place, tally))

    def _measure_selected(self, spec: TensorSpec | None, selected: Any) -> tuple[int, int]:
        if self._is_one_sample(spec, selected) or not any(columns(selected)):
            chunks.verify(selected)
            return 0, 0
        rows, row_bytes = chunks.measure(selected, self.batch_dims)
        if not chunks.has_values(selected):
            raise self._nothing_to_check()
        return rows, row_bytes

    def _is_one_sample(self, spec: TensorSpec | None, selected: Any) -> bool:
        if self.batch_dims == 1 and spec is not None:
            return is_one_sample(spec, selected)
        return self.batch_dims == 0

    def _select(self, arrays: Tree, place: Place, tally: Tally) -> tuple[TensorSpec | None, Any]:
        """The spec and its arrays, without those that cannot be read or need not be."""
        arrays = without_ignored(arrays, self.ignore)
        if self.spec is not None:
            selected = select_in_file(self.spec, arrays)
        elif self.batch_dims == 0:
            selected = open_all(arrays)
        else:
            selected = select_rows(arrays, tally.notices)
        if self.spec is None:
            tally.name_sets.add(frozenset(flat_name(key) for key, _ in columns(selected)))

        leaves = dict(leaves_of(self.spec))
        left_out, errors = [], []
        for key, column in columns(selected):
            if isinstance(column, Broken):
                errors.append(chunks.error_at(key, column.reason))
                left_out.append(key)
            elif isinstance(column, Undecoded):
                if _check_video(key, leaves.get(key), column, place, tally):
                    left_out.append(key)
            elif isinstance(column, SkippedObjects) and self.spec is None:
                tally.notices.add(f"left out {dotted(key)}, which {column.reason}")
            elif column.labels is not None and key in leaves:
                _check_labels(key, leaves[key], column.labels, place, tally)
        spec, selected = without(self.spec, selected, left_out)
        if errors and not chunks.has_values(selected):
            raise errors[0]
        for error in errors:
            tally.skip(place, str(error))
        return spec, selected

    def _scan_blocks(self, span: Span, files: OpenFiles, tally: Tally) -> Iterator[int]:
        """Check the blocks of a span, giving now and then how many rows or blocks are done."""
        inspector = self.source.inspector(span, self.place, tally, self.spec, self.ignore)
        for blocks_done, block in enumerate(self.source.read(files, span)):
            place = block.place_in(self.place)
            span_is_rows = block.rows == span.numbers and block.file is None
            with tally.skipping(place):  # one bad episode must not hide the next
                if isinstance(block.arrays, Broken) and block.episode is not None:
                    raise DataError(block.arrays.reason)
                for rows_done in self._scan_block(block, place, tally, inspector):
                    yield rows_done if span_is_rows else blocks_done
            if block.episode is not None:
                yield blocks_done + 1
        inspector.finish()

    def _scan_block(
        self, block: Block, place: Place, tally: Tally, inspector: Inspector
    ) -> Iterable[int]:
        """Check arrays of one length, giving after each chunk how many of their rows are done."""
        spec, selected = self._select(block.arrays, place, tally)
        if block.episode is None and block.boundaries is None:
            notice_numbered_groups(block.arrays, self.spec, tally.notices)
        wanted = block.rows
        if wanted is None:
            length, _ = self._measure_selected(spec, selected)
            wanted = range(length)
        if not wanted:
            self._scan_sample(spec, selected, place, tally)
            return
        if self.batch_dims == 0:
            raise DataError(STEPS_ARE_ROWS)

        batch = chunks.batch_shape(selected, self.batch_dims)
        inspected = inspector.begin_block(block)
        for rows in chunks.split({"checked": selected, "inspected": inspected}, wanted):
            failures: dict[Key, str] = {}
            self._check_rows(spec, selected, rows, place, tally, failures)
            values = chunks.read(inspected, rows, failures)
            inspector.inspect_rows(place._replace(row=rows.start), rows, values)
            for reason in failures.values():
                for episode, _ in place.runs(rows):
                    tally.skip(place._replace(episode=episode), reason)
            if not failures:
                tally.rows += len(rows) * math.prod(batch[1:])
            yield rows.stop - wanted.start
        if wanted.stop == batch[0]:
            self._scan_final_observations(spec, selected, batch[0], place, tally)
            if self.spec is None:
                self._scan_beside_rows(block.arrays, selected, place, tally)

    def _scan_beside_rows(self, arrays: Tree, selected: Any, place: Place, tally: Tally) -> None:
        """Check that arrays of another length are finite, as one may have lost most of its rows."""
        arrays, place = without_ignored(arrays, self.ignore), place._replace(boundaries=None)
        for key, column in arrays_beside_rows(arrays, selected).items():
            tree: Any = column
            for name in reversed(key):
                tree = {name: tree}
            chunks.verify(tree)
            for rows in chunks.split(tree, range(column.shape[0])):
                self._check_rows(None, tree, rows, place, tally)

    def _scan_sample(
        self, spec: TensorSpec | None, selected: Any, place: Place, tally: Tally
    ) -> None:
        """Check arrays that have no dim of rows."""
        self._check_value(spec, chunks.read_all(selected), place, tally, 0)
        if chunks.has_values(selected):
            tally.rows += 1
        elif not tally.broken_rules:
            raise self._nothing_to_check()

    def _nothing_to_check(self) -> DataError:
        if self.spec is None:
            return DataError("holds no arrays of numbers or strings")
        return DataError(NOTHING_NAMED)

    def _scan_final_observations(
        self, spec: TensorSpec | None, selected: Any, row: int, place: Place, tally: Tally
    ) -> None:
        """Check the last row of the arrays that have one more than the others, if any do."""
        lengths = {key: column.shape[0] for key, column in columns(selected)}
        shorter = [key for key, length in lengths.items() if length == row]
        if len(shorter) == len(lengths):
            return
        spec, longer = without(spec, selected, shorter)
        if len(shorter) + len(list(columns(longer))) < len(lengths):
            raise DataError("has arrays of unequal length in an entry that is no Composite")
        self._check_rows(spec, longer, range(row, row + 1), place, tally)

    def _check_rows(
        self,
        spec: TensorSpec | None,
        tree: Any,
        rows: range,
        place: Place,
        tally: Tally,
        failures: dict[Key, str] | None = None,
    ) -> None:
        """Check some rows. Given `failures`, unreadable arrays are noted there and left out."""
        value = chunks.read(tree, rows, failures)
        spec, value = without(spec, value, failures or ())
        if value is None:
            return
        labels = {key: column.labels for key, column in columns(tree) if column.labels}
        batch_dims = 1 if spec is None else self.batch_dims
        self._check_value(spec, value, place._replace(row=rows.start), tally, batch_dims, labels)

    def _check_value(
        self,
        spec: TensorSpec | None,
        value: Any,
        place: Place,
        tally: Tally,
        batch_dims: int,
        labels: Mapping[Key, tuple[str, ...]] | None = None,
    ) -> None:
        if spec is not None:
            tally.check(spec, value, place, self.strict, batch_dims, self.finite, labels)
        elif (floats := _floats_in(value)) is not None:
            spec = _unbounded_like(floats, batch_dims)
            tally.check(spec, floats, place, False, batch_dims, self.finite or self.strict, labels)


def _floats_in(value: Any) -> Any:
    """The tensors of a value that could hold a NaN, in dtypes that a spec can have."""
    if isinstance(value, dict):
        parts = {name: _floats_in(part) for name, part in value.items()}
        return {name: part for name, part in parts.items() if part is not None}
    if not isinstance(value, Tensor):
        return None
    if value.is_complex():
        return torch.view_as_real(value.resolve_conj())
    if not value.is_floating_point():
        return None
    if value.dtype not in RANGES:  # such as float8
        return value.float()
    return value


def _unbounded_like(value: Any, batch_dims: int) -> TensorSpec:
    if isinstance(value, dict):
        return Composite({name: _unbounded_like(part, batch_dims) for name, part in value.items()})
    return Unbounded(value.shape[batch_dims:], value.device, value.dtype)


def _check_video(
    key: Key, spec: TensorSpec | None, video: Column, place: Place, tally: Tally
) -> bool:
    """Check a video by its frame size alone. Returns `False` if the pixels would matter."""
    if not isinstance(spec, Leaf):
        return type(spec) is NonTensor
    shape = video.shape[1:]
    if spec.shape != shape or spec.dtype is not torch.uint8:
        reason = f"has uint8 frames of shape {shape}, which its spec does not describe"
        tally.note(entry_violation(key, reason), place)
        return True
    if has_new_rules(spec):
        return False
    return diff(Bounded(0, 255, shape, "cpu", torch.uint8), spec).compatible


def _check_labels(
    key: Key, spec: TensorSpec, stored: tuple[str, ...], place: Place, tally: Tally
) -> None:
    labels = texts_of(spec, "labels")
    if isinstance(labels, tuple) and spec.ndim == 1 and labels != stored:
        reason = f"has the labels {list(stored)}, not {list(labels)}"
        tally.note(entry_violation(key, reason), place)
