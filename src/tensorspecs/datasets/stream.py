"""Reading all rows of a source, one array after another, for a summary of each."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from tensorspecs.core.errors import Key, SpecError, printable
from tensorspecs.core.spec import TensorSpec
from tensorspecs.datasets import chunks
from tensorspecs.datasets.errors import DataError, explain
from tensorspecs.datasets.formats.columns import Broken, Column, Tree, columns
from tensorspecs.datasets.formats.disk import OpenFiles
from tensorspecs.datasets.formats.source import Block, Source, Span
from tensorspecs.datasets.selection import (
    notice_numbered_groups,
    select_in_file,
    select_rows,
    without_ignored,
    without_scalars,
)
from tensorspecs.statistics.names import Ignore
from tensorspecs.statistics.places import Place


class Rows(NamedTuple):
    """The rows of one array in a block."""

    key: Key
    column: Column
    rows: range

    def chunks(self) -> Iterator[tuple[range, Any]]:
        """The values, a few rows at a time."""
        for rows in chunks.split(self.column, self.rows):
            try:
                yield rows, chunks.read(self.column, rows)
            except DataError as error:
                raise chunks.error_at(self.key, str(error)) from None


@dataclass(frozen=True)
class Stream:
    """The arrays of a source that a spec names, or else all that hold rows.

    Unlike a check, it raises at the first that cannot be read.
    """

    place: Place
    source: Source
    spec: TensorSpec | None
    batch_dims: int
    ignore: Ignore

    def divide(self, files: OpenFiles) -> list[Span]:
        """The spans of the source."""
        return self.source.spans(files, self._measure)

    def _measure(self, tree: Tree) -> tuple[int, int]:
        return chunks.measure(self._select(tree, set()), self.batch_dims)

    def blocks(self, span: Span, notices: set[str]) -> Iterator[tuple[Place, int, list[Rows]]]:
        """For each block of a span, where it is, its number of rows, and its arrays."""
        with OpenFiles() as files:
            for block in self.source.read(files, span):
                try:
                    rows, arrays = self._arrays(block, notices)
                except DataError as error:
                    if block.episode is None:
                        raise
                    raise DataError(f"episode {block.episode}: {error}") from None
                yield block.place_in(self.place), rows, arrays

    def _select(self, tree: Tree, notices: set[str]) -> Any:
        tree = without_ignored(tree, self.ignore)
        if self.spec is None:
            return select_rows(tree, notices)
        selected = select_in_file(self.spec, tree)
        if not any(columns(selected)):
            raise DataError("has none of the arrays that the spec names")
        return selected

    def _arrays(self, block: Block, notices: set[str]) -> tuple[int, list[Rows]]:
        if isinstance(block.arrays, Broken) and block.rows is None:
            raise DataError(block.arrays.reason)
        if self.source.separate_entries:
            return len(block.rows or ()), list(self._separate_entries(block))
        if block.episode is None and block.boundaries is None:
            notice_numbered_groups(block.arrays, self.spec, notices)
        tree, rows = self._select(block.arrays, notices), block.rows
        for key, column in columns(tree):
            if isinstance(column, Broken):
                raise chunks.error_at(key, column.reason)
        if rows is None:
            rows = range(chunks.measure(tree, self.batch_dims)[0])
        length = chunks.batch_shape(tree, self.batch_dims)[0]
        arrays = []
        for key, column in columns(tree):
            stop = rows.stop
            if stop == length:
                stop = column.shape[0]  # which includes a final observation
            arrays.append(Rows(key, column, range(rows.start, stop)))
        return len(rows), arrays

    def _separate_entries(self, block: Block) -> Iterator[Rows]:
        if isinstance(block.arrays, Broken):
            raise DataError(block.arrays.reason)
        arrays = without_ignored(block.arrays, self.ignore)
        assert isinstance(arrays, Mapping)
        if self.spec is None:
            tree = without_scalars(
                {name: arrays[name] for name in arrays if name not in self.source.optional}
            )
        else:
            aliases = {
                alias: arrays[name] for alias, name in self.source.aliases.items() if name in arrays
            }
            tree = select_in_file(self.spec, {**aliases, **arrays})
        for name, branch in tree.items():
            chunks.verify({name: branch})
            chunks.batch_shape({name: branch}, self.batch_dims)
            for key, column in columns(branch, (name,)):
                if column.shape[0]:
                    yield Rows(key, column, range(column.shape[0]))


@contextmanager
def errors_naming(file: str) -> Iterator[None]:
    """Turn any failure to read a file into a `SpecError` of one line that names it."""
    try:
        yield
    except Exception as error:  # each format's library has its errors for damaged files
        raise SpecError(printable(f"{file}: {explain(error)}")) from error
