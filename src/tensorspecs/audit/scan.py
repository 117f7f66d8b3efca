"""Dividing a source into parts, and checking one part wherever it is sent."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from tensorspecs.audit import chunks
from tensorspecs.audit.entries import entries_of, leaves_of, without
from tensorspecs.audit.names import SEPARATOR, Ignore
from tensorspecs.audit.places import Place
from tensorspecs.audit.selection import (
    Unseen,
    is_one_sample,
    not_ignored,
    opened,
    select,
    select_in_file,
    select_rows,
)
from tensorspecs.audit.sources.columns import (
    Broken,
    Column,
    DataError,
    Tree,
    Undecoded,
    columns,
    why,
)
from tensorspecs.audit.sources.disk import OpenFiles
from tensorspecs.audit.sources.source import Block, Inspector, Source, Span
from tensorspecs.audit.tally import Tally
from tensorspecs.containers import Composite
from tensorspecs.core.dtypes import RANGES
from tensorspecs.core.errors import Key
from tensorspecs.core.labels import texts_of
from tensorspecs.core.report import Violation
from tensorspecs.core.spec import TensorSpec
from tensorspecs.kinds import Bounded, NonTensor, Unbounded

NOTHING_NAMED = "was not checked, as the spec names no array with values in it"


@dataclass(frozen=True)
class Job:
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
        if self.source.separate_entries:
            if not isinstance(self.spec, Composite) or not entries_of(self.spec):
                raise DataError("has episodes, so its spec must be a Composite of their entries")
            if self.batch_dims == 0:
                raise DataError("has episodes of steps, so batch_dims must be at least 1")
        return self.source.spans(files, self._measure)

    def _measure(self, arrays: Tree) -> tuple[int, int]:
        tally = Tally()  # what it finds is found again when the rows are read
        return self._measure_selected(*self._select(arrays, self.place, tally))

    def _measure_selected(self, spec: TensorSpec | None, selected: Any) -> tuple[int, int]:
        if self._is_one_sample(spec, selected) or not any(columns(selected)):
            chunks.verify(selected)
            return 0, 0
        rows, row_bytes = chunks.measure(selected, self.batch_dims)
        if not _has_values(selected):
            raise DataError(NOTHING_NAMED)
        return rows, row_bytes

    def _is_one_sample(self, spec: TensorSpec | None, selected: Any) -> bool:
        if self.batch_dims == 1 and spec is not None:
            return is_one_sample(spec, selected)
        return self.batch_dims == 0

    def _select(self, arrays: Tree, place: Place, tally: Tally) -> tuple[TensorSpec | None, Any]:
        """The spec and its arrays, without those that cannot be read or need not be."""
        arrays = not_ignored(arrays, self.ignore)
        if self.spec is not None:
            selected = select_in_file(self.spec, arrays)
        elif self.batch_dims == 0:
            selected = opened(arrays)
        else:
            selected = select_rows(arrays, tally.notices)

        leaves, settled, errors = dict(leaves_of(self.spec)), [], []
        for key, column in columns(selected):
            if isinstance(column, Broken):
                errors.append(chunks.error_at(key, column.reason))
                settled.append(key)
            elif isinstance(column, Undecoded) and _settles_video(
                key, leaves.get(key), column, place, tally
            ):
                settled.append(key)
            elif column.labels is not None and key in leaves:
                _compare_labels(key, leaves[key], column, place, tally)
        spec, selected = without(self.spec, selected, settled)
        if errors and not _has_values(selected):
            raise errors[0]
        for error in errors:
            tally.skip(place, str(error))
        return spec, selected

    def scan(self, span: Span, advance: Callable[[float], None] = lambda size: None) -> Tally:
        """Check a span, telling `advance` how much of its size is done. Bad data never raises."""
        tally = Tally()
        try:
            with OpenFiles() as files:
                for done in self._scan_blocks(span, files, tally):
                    advance(span.size * min(done / max(len(span.numbers), 1), 1))
                    files.require_unchanged()  # a mapped file that shrinks would end the process
        except Exception as error:  # each format's library has its errors for damaged files
            tally.skip(self.place, why(error))
        return tally

    def _scan_blocks(self, span: Span, files: OpenFiles, tally: Tally) -> Iterator[int]:
        """Check the blocks of a span, giving now and then how many rows or blocks are done."""
        inspector = self.source.inspector(span, self.place, tally, self.spec, self.ignore)
        for done, block in enumerate(self.source.read(files, span)):
            place = self.place._replace(boundaries=block.boundaries)
            if block.episode is not None:
                place = place._replace(episode=block.episode)
            try:
                if isinstance(block.arrays, Broken) and block.episode is not None:
                    raise DataError(block.arrays.reason)
                if self.source.separate_entries:
                    self._scan_episode(block, place, tally)
                else:
                    for rows in self._scan_table(block, place, tally, inspector):
                        yield rows if block.rows == span.numbers and not block.file else done
            except Exception as error:  # one bad episode must not hide the next
                tally.skip(place, why(error))
            if block.episode is not None:
                yield done + 1
        inspector.finish()

    def _scan_table(
        self, block: Block, place: Place, tally: Tally, inspector: Inspector
    ) -> Iterator[int]:
        """Check arrays of one length, giving after each chunk how many of their rows are done."""
        spec, selected = self._select(block.arrays, place, tally)
        wanted = block.rows
        if wanted is None:
            wanted = range(self._measure_selected(spec, selected)[0])
        if not wanted:
            self._scan_sample(spec, selected, place, tally)
            return

        batch = chunks.batch_shape(selected, self.batch_dims)
        inspected = inspector.begin(block)
        for rows in chunks.split({"checked": selected, "inspected": inspected}, wanted):
            failures: dict[Key, str] = {}
            self._check(spec, selected, rows, place, tally, failures)
            inspector.see(
                place._replace(row=rows.start), rows, chunks.read(inspected, rows, failures)
            )
            for reason in failures.values():
                for episode, _ in place.runs(rows):
                    tally.skip(place._replace(episode=episode), reason)
            if not failures:
                tally.rows += len(rows) * math.prod(batch[1:])
            yield rows.stop - wanted.start
        if wanted.stop == batch[0]:
            self._scan_final_observations(spec, selected, batch[0], place, tally)

    def _scan_sample(
        self, spec: TensorSpec | None, selected: Any, place: Place, tally: Tally
    ) -> None:
        self._check_value(spec, chunks.read_all(selected), place, tally, 0)
        if _has_values(selected):
            tally.rows += 1
        elif not tally.breaches:
            raise DataError(NOTHING_NAMED if spec is not None else "holds no arrays")

    def _scan_final_observations(
        self, spec: TensorSpec | None, selected: Any, row: int, place: Place, tally: Tally
    ) -> None:
        ended = {key: column.shape[0] == row for key, column in columns(selected)}
        if all(ended.values()):
            return
        spec, final = without(spec, selected, [key for key in ended if ended[key]])
        if len(list(columns(final))) < list(ended.values()).count(False):
            raise DataError("has arrays of unequal length in an entry that is no Composite")
        self._check(spec, final, range(row, row + 1), place, tally)

    def _scan_episode(self, block: Block, place: Place, tally: Tally) -> None:
        """Observations may outnumber actions, so each entry is checked by itself."""
        arrays = not_ignored(block.arrays, self.ignore)
        assert isinstance(arrays, Mapping)
        assert block.rows is not None
        arrays = dict(arrays)
        entries = entries_of(self.spec)
        for alias, name in self.source.aliases.items():
            if alias in entries and alias not in arrays and name in arrays:
                arrays[alias] = arrays[name] if name in entries else arrays.pop(name)
        selected = select(self.spec, arrays)

        for name in {**entries, **selected}:
            tree = {name: selected[name]} if name in selected else {}
            if name in entries:
                self._scan_entry(Composite({name: entries[name]}), tree, place, tally)
            elif name in self.source.implied:
                if isinstance(arrays[name], Column):  # any dtype will do, as no spec describes it
                    self._scan_entry(None, {name: arrays[name]}, place, tally)
            elif SEPARATOR.split(name)[0] not in self.source.optional:
                self._scan_entry(Composite(), tree, place, tally)
        if not _has_values(selected) and block.rows and not tally.breaches:
            raise DataError(NOTHING_NAMED)
        tally.rows += len(block.rows)

    def _scan_entry(self, spec: TensorSpec | None, tree: Any, place: Place, tally: Tally) -> None:
        if not any(columns(tree)):
            self._check_value(spec, tree, place, tally, 0)
            return
        chunks.verify(tree)
        length = chunks.batch_shape(tree, 1 if spec is None else self.batch_dims)[0]
        for rows in chunks.split(tree, range(length)):
            self._check(spec, tree, rows, place, tally)

    def _check(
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
        if value is not None:
            labels = {key: column.labels for key, column in columns(tree) if column.labels}
            batch_dims = 1 if spec is None else self.batch_dims
            self._check_value(
                spec, value, place._replace(row=rows.start), tally, batch_dims, labels
            )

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
        elif (spec := _any_floats(value, batch_dims)) is not None:
            tally.check(spec, value, place, False, batch_dims, self.finite or self.strict, labels)


def _any_floats(value: Any, batch_dims: int) -> TensorSpec | None:
    """A spec for the floating tensors of a value, which allows them all."""
    if isinstance(value, dict):
        return Composite({name: _any_floats(part, batch_dims) for name, part in value.items()})
    if isinstance(value, torch.Tensor) and value.is_floating_point() and value.dtype in RANGES:
        return Unbounded(value.shape[batch_dims:], value.device, value.dtype)
    return None


def _settles_video(
    key: Key, spec: TensorSpec | None, video: Column, place: Place, tally: Tally
) -> bool:
    """Whether the verdict is the same for all frames of the video's size. It is then recorded."""
    if type(spec) is NonTensor:
        return True
    # A range that holds 0 and 255 holds all between, unless a user's subclass has further rules.
    if not isinstance(spec, Bounded | Unbounded) or not type(spec).__module__.startswith(
        "tensorspecs."
    ):
        return False
    if spec.shape != video.shape[1:] or spec.dtype is not torch.uint8:
        reason = f"has uint8 frames of shape {video.shape[1:]}, which its spec does not describe"
        tally.note(Violation(key, (), None, reason, 1), place)
        return True
    return all(
        spec.is_in(torch.full(spec.shape, x, dtype=torch.uint8, device="cpu")) for x in (0, 255)
    )


def _compare_labels(key: Key, spec: TensorSpec, column: Column, place: Place, tally: Tally) -> None:
    labels = texts_of(spec, "labels")
    if isinstance(labels, tuple) and spec.ndim == 1 and labels != column.labels:
        reason = f"has the labels {list(column.labels or ())}, not {list(labels)}"
        tally.note(Violation(key, (), None, reason, 1), place)


def _has_values(selected: Any) -> bool:
    for _, column in columns(selected):
        if not isinstance(column, Unseen) and 0 not in column.shape:
            return True
    return False
