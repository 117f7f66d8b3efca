"""The rollouts of the library imitation: all episodes end to end in the arrays of one .npz."""

from collections.abc import Iterator, Mapping
from itertools import pairwise
from pathlib import Path
from typing import Self

from tensorspecs.datasets import chunks
from tensorspecs.datasets.chunks import OpenArrays
from tensorspecs.datasets.columns import Broken, Column, Sliced, of_length
from tensorspecs.datasets.coverage import DataError
from tensorspecs.datasets.formats.disk import OpenFiles, zip_names
from tensorspecs.datasets.formats.npy import NpzFile
from tensorspecs.datasets.formats.source import Measure, Part, Source

#: The rows at which the episodes after the first begin, and a flag for each episode.
STARTS, TERMINAL = "indices", "terminal"


class ImitationRollouts(Source):
    """`obs`, `acts` and more. Each episode has a final row in `obs`."""

    @classmethod
    def detect(cls, path: Path) -> Self | None:
        if {"obs.npy", "acts.npy", f"{STARTS}.npy"} <= set(zip_names(path)):
            return cls(path)
        return None

    def parts(self, files: OpenFiles, measure: Measure) -> list[Part]:
        """A single part, since the arrays are read front to back."""
        _, edges = self._open(files)
        return [Part(range(len(edges) - 1), self.path.stat().st_size)]

    def read(self, files: OpenFiles, part: Part) -> Iterator[OpenArrays]:
        arrays, edges = self._open(files)
        for number, (start, stop) in enumerate(pairwise(edges)):
            rows = dict.fromkeys(arrays, range(start, stop))
            rows["obs"] = range(start + number, stop + number + 1)
            rows[TERMINAL] = range(number, number + 1)
            episode = {name: _rows_of(column, rows[name]) for name, column in arrays.items()}
            beside = {TERMINAL: episode.pop(TERMINAL)} if TERMINAL in episode else None
            yield OpenArrays(episode, episode=number, length=stop - start, beside=beside)

    def _open(self, files: OpenFiles) -> tuple[dict[str, Column], list[int]]:
        """The arrays, and the first row of each episode followed by the number of rows."""
        tree = NpzFile(self.path).open(files)
        assert isinstance(tree, Mapping)
        arrays = {name: column for name, column in tree.items() if isinstance(column, Column)}
        chunks.verify({"acts": arrays["acts"]})
        starts = chunks.read_all({STARTS: arrays.pop(STARTS)})[STARTS].reshape(-1).tolist()
        steps = arrays["acts"].shape[0]
        edges = [0, *starts, steps]
        if not all(isinstance(start, int) and start <= stop for start, stop in pairwise(edges)):
            raise DataError(f"has {STARTS} that do not divide its {steps} actions into episodes")
        episodes = len(edges) - 1
        needed = {"obs": steps + episodes, TERMINAL: episodes}
        why = f"{steps} actions in {episodes} episodes need"
        return {
            name: of_length(x, needed.get(name, steps), why) for name, x in arrays.items()
        }, edges


def _rows_of(column: Column, rows: range) -> Column:
    shape = (len(rows), *column.shape[1:])
    if not column.shape:
        return column
    if isinstance(column, Broken):
        return type(column)(column.reason, shape)
    return Sliced(lambda at: column.read(rows[at].start, rows[at].stop), shape, column.itemsize)
