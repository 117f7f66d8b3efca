"""Where in a dataset a row lies."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

Integers = np.ndarray[Any, np.dtype[np.int64]]


class Boundaries(NamedTuple):
    """How the rows of a table divide into episodes that lie end to end."""

    #: The first row of each run of rows that belong to one episode, and then the number of rows.
    starts: Integers
    episodes: Integers
    #: The step at which each run begins: 0, unless an episode is interrupted by another.
    first_steps: Integers

    def locate(self, row: int) -> tuple[int, int]:
        """The episode of a row, and its step in that episode."""
        run = int(self.starts.searchsorted(row, "right")) - 1
        return int(self.episodes[run]), int(self.first_steps[run] + row - self.starts[run])

    def runs(self, rows: range) -> Iterator[tuple[int, range]]:
        """Each episode among some rows, with the steps of it that they hold."""
        first = int(self.starts.searchsorted(rows.start, "right")) - 1
        last = int(self.starts.searchsorted(rows.stop))
        starts = self.starts[first : last + 1].tolist()
        episodes, steps = self.episodes[first:last].tolist(), self.first_steps[first:last].tolist()
        for episode, step, start, stop in zip(episodes, steps, starts, starts[1:], strict=False):
            if start < stop:  # an episode may have no rows
                shift = step - start
                yield episode, range(max(start, rows.start) + shift, min(stop, rows.stop) + shift)


class Place(NamedTuple):
    """Where a chunk begins."""

    #: The position of the file among the sources.
    shard: int
    file: str
    episode: int | None = None
    #: `None` if the chunk is a single sample rather than rows.
    row: int | None = None
    boundaries: Boundaries | None = None

    def locate(self, row: int) -> tuple[int | None, int]:
        """The episode of a row of the arrays, if they have episodes, and its row in that."""
        if self.boundaries is None:
            return self.episode, row
        return self.boundaries.locate(row)

    def runs(self, rows: range) -> Iterator[tuple[int | None, range]]:
        """`locate` for a range of rows, which may hold several episodes."""
        if self.boundaries is None:
            yield self.episode, rows
        else:
            yield from self.boundaries.runs(rows)
