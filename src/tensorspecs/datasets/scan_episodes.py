"""Checking episodes whose entries differ in length, as Minari's observations and actions do."""

from collections.abc import Iterable, Mapping
from typing import Any

from tensorspecs.containers import Composite
from tensorspecs.core.overrides import has_new_rules
from tensorspecs.core.spec import TensorSpec
from tensorspecs.datasets import chunks
from tensorspecs.datasets.entries import entries_of
from tensorspecs.datasets.errors import NOTHING_NAMED, STEPS_ARE_ROWS, DataError
from tensorspecs.datasets.formats.columns import Column, columns
from tensorspecs.datasets.formats.disk import OpenFiles
from tensorspecs.datasets.formats.source import Block, Inspector, Span
from tensorspecs.datasets.scan import Checker
from tensorspecs.datasets.selection import select, without_ignored
from tensorspecs.datasets.tally import Tally
from tensorspecs.statistics.names import SEPARATOR
from tensorspecs.statistics.places import Place


class EpisodeChecker(Checker):
    """Checks each entry of an episode by itself."""

    def divide(self, files: OpenFiles) -> list[Span]:
        if not isinstance(self.spec, Composite) or not entries_of(self.spec):
            raise DataError("has episodes, so its spec must be a Composite of their entries")
        if self.batch_dims == 0:
            raise DataError(STEPS_ARE_ROWS)
        return super().divide(files)

    def _scan_block(
        self, block: Block, place: Place, tally: Tally, inspector: Inspector
    ) -> Iterable[int]:
        stored = without_ignored(block.arrays, self.ignore)
        assert isinstance(stored, Mapping)
        assert block.rows is not None
        arrays, entries = dict(stored), entries_of(self.spec)
        for alias, name in self.source.aliases.items():
            if alias in entries and alias not in arrays and name in arrays:
                arrays[alias] = arrays[name]
                if name not in entries:
                    del arrays[name]
        selected = select(self.spec, arrays)

        for name in {**entries, **selected}:
            tree = {}
            if name in selected:
                tree[name] = selected[name]
            if name in entries:
                self._scan_entry(Composite({name: entries[name]}), tree, place, tally)
            elif name in self.source.implied:
                if isinstance(arrays[name], Column):  # any dtype will do, as no spec describes it
                    self._scan_entry(None, {name: arrays[name]}, place, tally)
            elif SEPARATOR.split(name)[0] not in self.source.optional:
                self._scan_entry(Composite(), tree, place, tally)
        if self.spec is not None and has_new_rules(self.spec):
            self._scan_together(selected, block.rows, place, tally)
        if not chunks.has_values(selected) and block.rows and not tally.broken_rules:
            raise DataError(NOTHING_NAMED)
        tally.rows += len(block.rows)
        return ()

    def _scan_entry(self, spec: TensorSpec | None, tree: Any, place: Place, tally: Tally) -> None:
        if not any(columns(tree)):
            self._check_value(spec, tree, place, tally, 0)
            return
        chunks.verify(tree)
        batch_dims = 1 if spec is None else self.batch_dims
        length = chunks.batch_shape(tree, batch_dims)[0]
        for rows in chunks.split(tree, range(length)):
            self._check_rows(spec, tree, rows, place, tally)

    def _scan_together(self, selected: Any, steps: range, place: Place, tally: Tally) -> None:
        """Apply the rules that a subclass of Composite has across entries, to each step."""
        assert self.spec is not None
        named = {name: branch for name, branch in selected.items() if branch is not None}
        for rows in chunks.split(named, steps):
            value = chunks.read(named, rows)
            tally.check_across_entries(self.spec, value, place._replace(row=rows.start))
