"""Dividing a source into parts, and checking one part wherever it is sent."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from tensorspecs.audit import chunks
from tensorspecs.audit.entries import entries_of
from tensorspecs.audit.selection import Unseen, is_one_sample, select, select_in_file
from tensorspecs.audit.sources.columns import Broken, Column, DataError, Tree, columns, why
from tensorspecs.audit.sources.disk import OpenFiles
from tensorspecs.audit.sources.source import Block, EpisodeSource, Source, Span
from tensorspecs.audit.tally import Place, Tally
from tensorspecs.containers import Composite
from tensorspecs.core.dtypes import RANGES
from tensorspecs.core.spec import TensorSpec
from tensorspecs.kinds import Unbounded

NOTHING_NAMED = "was not checked, as the spec names no array with values in it"


@dataclass(frozen=True)
class Job:
    """The check of one source."""

    place: Place
    source: Source
    spec: TensorSpec
    strict: bool
    batch_dims: int

    def divide(self, files: OpenFiles) -> list[Span]:
        """The spans of the source. They depend on nothing but the source and the spec."""
        if isinstance(self.source, EpisodeSource):
            if not isinstance(self.spec, Composite) or not entries_of(self.spec):
                raise DataError("has episodes, so its spec must be a Composite of their entries")
            if self.batch_dims == 0:
                raise DataError("has episodes of steps, so batch_dims must be at least 1")
        return self.source.spans(files, self._measure)

    def _measure(self, arrays: Tree) -> tuple[int, int]:
        selected = select_in_file(self.spec, arrays)
        if self._is_one_sample(selected) or not any(columns(selected)):
            chunks.verify(selected)
            return 0, 0
        rows, row_bytes = chunks.measure(selected, self.batch_dims)
        if not _has_values(selected):
            raise DataError(NOTHING_NAMED)
        return rows, row_bytes

    def _is_one_sample(self, selected: Any) -> bool:
        if self.batch_dims == 1:
            return is_one_sample(self.spec, selected)
        return self.batch_dims == 0

    def scan(self, span: Span, advance: Callable[[float], None] = lambda size: None) -> Tally:
        """Check a span, telling `advance` how much of its size is done. Bad data never raises."""
        tally = Tally()
        try:
            with OpenFiles() as files:
                for done in self._scan_blocks(span, files, tally):
                    advance(span.size * done / len(span.numbers))
                    files.require_unchanged()  # a mapped file that shrinks would end the process
        except Exception as error:  # each format's library has its errors for damaged files
            tally.skip(self.place, why(error))
        return tally

    def _scan_blocks(self, span: Span, files: OpenFiles, tally: Tally) -> Iterator[int]:
        """Check the blocks of a span, giving now and then how many rows or episodes are done."""
        for done, block in enumerate(self.source.read(files, span), 1):
            if block.episode is None:
                yield from self._scan_file(block, tally)
                continue
            place = self.place._replace(episode=block.episode)
            try:
                self._scan_episode(block, place, tally)
            except Exception as error:  # one bad episode must not hide the next
                tally.skip(place, why(error))
            yield done

    def _scan_file(self, block: Block, tally: Tally) -> Iterator[int]:
        selected = select_in_file(self.spec, block.arrays)
        if not block.rows:
            tally.check(self.spec, chunks.read_all(selected), self.place, self.strict, 0)
            if _has_values(selected):
                tally.rows += 1
            elif not tally.breaches:
                raise DataError(NOTHING_NAMED)
            return
        rows_per_index = math.prod(chunks.batch_shape(selected, self.batch_dims)[1:])
        for rows in chunks.split(selected, block.rows):
            self._check(self.spec, selected, rows, self.place, tally)
            tally.rows += len(rows) * rows_per_index
            yield rows.stop - block.rows.start

    def _scan_episode(self, block: Block, place: Place, tally: Tally) -> None:
        """Observations may outnumber actions, so each entry is checked by itself."""
        if isinstance(block.arrays, Broken):
            raise DataError(block.arrays.reason)
        assert isinstance(block.arrays, Mapping)
        arrays = dict(block.arrays)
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
                self._scan_implied(name, arrays[name], place, tally)
            elif re.split("[/.]", name)[0] not in self.source.optional:
                self._scan_entry(Composite(), tree, place, tally)
        if not _has_values(selected) and block.rows and not tally.breaches:
            raise DataError(NOTHING_NAMED)
        tally.rows += len(block.rows)

    def _scan_entry(self, spec: TensorSpec, tree: Any, place: Place, tally: Tally) -> None:
        if not any(columns(tree)):
            tally.check(spec, tree, place, self.strict, 0)
            return
        chunks.verify(tree)
        length = chunks.batch_shape(tree, self.batch_dims)[0]
        for rows in chunks.split(tree, range(length)):
            self._check(spec, tree, rows, place, tally)

    def _scan_implied(self, name: str, column: Tree, place: Place, tally: Tally) -> None:
        """No spec describes the entry, so any dtype will do, but `strict` still finds a NaN."""
        if not isinstance(column, Column):
            return
        chunks.verify({name: column})
        for rows in chunks.split(column, range(column.shape[0])):
            x = column.read(rows.start, rows.stop)
            if self.strict and isinstance(x, torch.Tensor) and x.dtype in RANGES:
                spec = Composite({name: Unbounded(x.shape[1:], x.device, x.dtype)})
                tally.check(spec, {name: x}, place._replace(row=rows.start), True, 1)

    def _check(self, spec: TensorSpec, tree: Any, rows: range, place: Place, tally: Tally) -> None:
        place = place._replace(row=rows.start)
        tally.check(spec, chunks.read(tree, rows), place, self.strict, self.batch_dims)


def _has_values(selected: Any) -> bool:
    for _, column in columns(selected):
        if not isinstance(column, Unseen) and 0 not in column.shape:
            return True
    return False
