"""From the open arrays of any format to chunks of the selected rows."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

from tensorspecs.containers import Composite
from tensorspecs.core.errors import Key, dotted
from tensorspecs.core.spec import TensorSpec
from tensorspecs.datasets import chunks
from tensorspecs.datasets.chunks import Chunk, OpenArrays
from tensorspecs.datasets.columns import (
    STRING_BYTES,
    Broken,
    Column,
    SkippedObjects,
    Tree,
    Undecoded,
    columns,
    converted,
    nested,
)
from tensorspecs.datasets.coverage import NO_ARRAYS, Coverage, DataError, Location
from tensorspecs.datasets.formats.source import Source
from tensorspecs.datasets.keys import describes, entries_of, without
from tensorspecs.datasets.rows import batch_shape, keys_beside_rows
from tensorspecs.datasets.selection import (
    Selection,
    is_one_sample,
    note_numbered_groups,
    open_all,
    select_in_file,
    without_ignored,
)


@dataclass(frozen=True)
class Reader:
    """Reads what a selection asks of one source. It is sent to workers."""

    location: Location
    source: Source
    spec: TensorSpec | None
    selection: Selection

    @classmethod
    def of(cls, location: Location, source: Source, selection: Selection) -> "Reader":
        """The reader of a source, in the layout that the spec describes."""
        source, spec = source.found_in(location.folders), selection.spec_for(source)
        if spec is not None and selection.episodes is None:
            source = source.as_described_by(spec)
        return cls(location, source, spec, selection)

    def measure(self, arrays: Tree) -> tuple[int, int]:
        """The number of rows that will be read of a file, and the bytes of each."""
        # What selecting has to say is recorded when the rows are read.
        spec, tree, _ = self._select(OpenArrays(arrays), Coverage())
        chunks.verify(tree)
        if self._is_one_sample(spec, tree):
            return 0, 0
        row_bytes = sum(column.row_bytes for _, column in columns(tree) if column.has_values)
        return batch_shape(tree, self.selection.batch_dims)[0], row_bytes

    def chunks(self, opened: OpenArrays, coverage: Coverage) -> Iterator[Chunk]:
        """The chunks of a file or an episode. An array that cannot be read hides no other."""
        location, batch_dims = opened.location_in(self.location), self.selection.batch_dims
        if self.selection.skip.takes(location, location.episode, coverage.skipped):
            return
        spec, tree, beside = self._select(opened, coverage)
        if opened.episode is None and opened.boundaries is None:
            note_numbered_groups(opened.arrays, self.spec, coverage.notes)
        if opened.rows is None:
            chunks.verify(tree)

        def read(
            spec: Any, tree: Any, rows: range, batch_dims: int, per_row: int
        ) -> Iterator[Chunk]:
            by_key = dict(columns(tree))
            videos = [key for key, column in by_key.items() if isinstance(column, Undecoded)]
            for piece, values, failures in _read_by_episode(tree, rows, location):
                coverage.skip_rows(location, piece, failures.values())
                rest, values = without(spec, values, [*failures, *videos])
                start = location._replace(row=piece.start)
                steps = 0 if failures else len(piece) * per_row
                yield Chunk(start, piece, batch_dims, values, rest, by_key, steps, opened, coverage)

        def whole(spec: Any, tree: Any, steps: int) -> Chunk:
            values, by_key = chunks.read_all(tree), dict(columns(tree))
            return Chunk(location, None, 0, values, spec, by_key, steps, opened, coverage)

        if opened.length is None and self._is_one_sample(spec, tree):
            yield whole(spec, tree, int(chunks.has_values(tree)))
            return
        if batch_dims == 0:
            raise DataError("has episodes of steps, so batch_dims must be at least 1")
        length, *inner_dims = batch = batch_shape(tree, batch_dims, opened.length)
        if opened.length is None and 0 in batch:
            raise DataError("has no rows")

        wanted = opened.rows or range(length)
        shorter = [key for key, column in columns(tree) if column.shape[0] < length]
        rows_spec, rows_tree = _without_arrays(spec, tree, shorter) if shorter else (spec, tree)
        for kept in self._without_skipped(location, wanted, coverage):
            for rows in chunks.split(rows_tree, kept):
                yield from read(rows_spec, rows_tree, rows, batch_dims, math.prod(inner_dims))
        if wanted.stop < length:
            return

        location = location._replace(boundaries=None)
        for rest in _other_rows(spec, tree, length):
            yield from read(*rest, batch_dims, 0)
        if not self.selection.is_check:
            return
        for key, column in beside.items():
            lone = nested(key, column)
            with coverage.skipping(location):
                chunks.verify(lone)
                if not column.shape:
                    yield whole(None, lone, 0)
                for rows in chunks.split(lone, range(column.shape[0] if column.shape else 0)):
                    yield from (part._replace(rows=None) for part in read(None, lone, rows, 1, 0))

    def _without_skipped(self, location: Location, rows: range, coverage: Coverage) -> list[range]:
        """The stretches of rows between the episodes that are skipped."""
        skip, kept, start = self.selection.skip, [rows], rows.start
        for number, steps in location.runs(rows) if skip else ():
            if skip.takes(location, number, coverage.skipped):
                kept[-1:] = range(kept[-1].start, start), range(start + len(steps), rows.stop)
            start += len(steps)
        return [stretch for stretch in kept if stretch]

    def _is_one_sample(self, spec: TensorSpec | None, tree: Any) -> bool:
        if self.selection.batch_dims == 0 or not any(columns(tree)):
            return True
        return self.selection.batch_dims == 1 and spec is not None and is_one_sample(spec, tree)

    def _select(
        self, opened: OpenArrays, coverage: Coverage
    ) -> tuple[TensorSpec | None, Any, dict[Key, Column]]:
        """The spec and the arrays of rows, without those that cannot be opened, and the others."""
        if type(opened.arrays) is Broken:
            raise DataError(opened.arrays.reason)
        selection = self.selection
        arrays = without_ignored(opened.arrays, selection.ignore)
        if self.spec is None:
            tree = open_all(arrays)
        else:
            tree = select_in_file(self.spec, arrays, selection.is_check)

        errors = {
            key: chunks.error_at(key, column.reason)
            for key, column in columns(tree)
            if isinstance(column, Broken)
        }
        spec, tree = without(self.spec, tree, errors)
        for error in errors.values():
            if not chunks.has_values(tree):
                raise error
            coverage.skip(opened.location_in(self.location), str(error))

        by_key, beside = dict(columns(tree)), dict[Key, Column]()
        if not self._is_one_sample(spec, tree):
            is_described, no_rows = partial(describes, spec), self.source.no_rows
            apart = keys_beside_rows(tree, selection.batch_dims, no_rows, is_described)
            beside = {key: by_key[key] for key in apart if key}
        tree = self._rows_only(spec, tree, beside)
        if spec is None and not any(columns(tree)):
            raise DataError(NO_ARRAYS)
        if selection.is_check:
            beside |= columns(open_all(without_ignored(opened.beside or {}, selection.ignore)))
        self._take_notes(spec, by_key | beside, beside, coverage)
        if not errors:
            shapes = {key: column.shape[selection.batch_dims :] for key, column in columns(tree)}
            free = {key: shape for key, shape in shapes.items() if not describes(spec, key)}
            coverage.add_layout(opened.location_in(self.location), opened.is_one_of_many, free)
        return spec, tree, {key: column for key, column in beside.items() if column.has_values}

    def _rows_only(self, spec: Any, tree: Any, beside: Collection[Key], key: Key = ()) -> Any:
        """The tree with `None` for each array beside the rows, whose key `strict` must see."""
        if isinstance(tree, dict):
            return {name: self._rows_only(spec, tree[name], beside, (*key, name)) for name in tree}
        if tree is None or key in beside:
            return None
        is_text = tree.itemsize == STRING_BYTES and tree.shape
        if is_text and self.selection.is_check and not describes(spec, key):
            return converted(tree, lambda _: None, tree.shape[1:])  # wrapping strings is slow
        return tree

    def _take_notes(
        self, spec: Any, arrays: dict[Key, Column], beside: Collection[Key], coverage: Coverage
    ) -> None:
        for key, column in arrays.items():
            name = dotted(key) or "the array"
            if column.note is not None:
                coverage.notes.add(f"{name} {column.note}")
            if isinstance(column, SkippedObjects) and not describes(spec, key):
                coverage.notes.add(f"left out {name}, which {column.reason}")
            elif key in beside and column.shape and not self.selection.is_check:
                coverage.notes.add(f"left out {name}, whose first dim does not count rows")


def _read_by_episode(
    tree: Any, rows: range, location: Location
) -> Iterator[tuple[range, Any, dict[Key, str]]]:
    """Rows, their values and what failed: all at once, or by episode if that tells whose fault."""
    failures: dict[Key, str] = {}
    values = chunks.read(tree, rows, failures)
    lengths = [len(steps) for _, steps in location.runs(rows)] if failures else []
    if len(lengths) < 2:
        yield rows, values, failures
        return
    for edges in pairwise(accumulate(lengths, initial=rows.start)):
        yield from _read_by_episode(tree, range(*edges), location)


def _other_rows(spec: Any, tree: Any, length: int) -> Iterator[tuple[Any, Any, range]]:
    """The spec, arrays and rows of each chunk that the first `length` rows of all do not cover."""
    keys_by_length: dict[int, list[Key]] = {}
    for key, column in columns(tree):
        if column.shape[0] != length and column.has_values:
            keys_by_length.setdefault(column.shape[0], []).append(key)
    for other, keys in keys_by_length.items():
        if isinstance(spec, Composite):  # the rules of a subclass are about all entries of a row
            spec = Composite(entries_of(spec))
        part_spec, part = _without_arrays(spec, tree, dict(columns(tree)).keys() - keys)
        for rows in chunks.split(part, range(length if other > length else 0, other)):
            yield part_spec, part, rows


def _without_arrays(spec: Any, tree: Any, keys: Collection[Key]) -> tuple[Any, Any]:
    """`without`, provided that no other array is lost with them."""
    spec, rest = without(spec, tree, keys)
    if len(list(columns(rest))) + len(keys) < len(list(columns(tree))):
        raise DataError("has arrays of unequal length in an entry that is no Composite")
    return spec, rest
