"""Where in a dataset a row lies, and which rows could not be read."""

import os
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from zipfile import BadZipFile

import numpy as np

from tensorspecs.core.errors import Key, SpecError, printable
from tensorspecs.core.report import Unread
from tensorspecs.core.shapes import Shape
from tensorspecs.statistics.stats import flat_name

NO_ARRAYS = "holds no arrays of numbers or strings"
NOTHING_NAMED = "was not checked, as the spec names no array with values in it"
Integers = np.ndarray[Any, np.dtype[np.int64]]
#: The flat name and the shape of a row of each array.
Layout = frozenset[tuple[str, Shape]]


class DataError(ValueError):
    """Data that cannot be read. The message is one line for the user, without the file's name."""


def explain(error: BaseException) -> str:
    """The cause of a failed read, on one line. A missing package is no fault of the data."""
    if isinstance(error, ImportError):
        raise error
    text = " ".join(str(error).split())
    if isinstance(error, DataError | SpecError):
        return text
    if isinstance(error, FileNotFoundError):
        return "does not exist"
    if isinstance(error, BadZipFile | zlib.error):
        return f"is a damaged zip archive: {text:.200}"
    if isinstance(error, OSError) and error.errno:
        return f"cannot be read: {os.strerror(error.errno)}"
    return f"cannot be read, and may be damaged: {type(error).__name__}: {text:.200}"


@contextmanager
def parsing(what: str) -> Iterator[None]:
    """Blame the metadata for the errors that a missing field, or one of a wrong type, causes."""
    try:
        yield
    except DataError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError):
        raise DataError(f"has a damaged {what}") from None


class Boundaries(NamedTuple):
    """How the rows of a table divide into episodes that lie end to end."""

    #: The first row of each run of rows that belong to one episode, and then the number of rows.
    starts: Integers
    episodes: Integers
    #: The step at which each run begins: 0, unless an episode is interrupted by another.
    first_steps: Integers

    @classmethod
    def of(cls, starts: Any, episodes: Any) -> "Boundaries":
        """Those of episodes that no other interrupts."""
        starts, episodes = np.asarray(starts, np.int64), np.asarray(episodes, np.int64)
        return cls(starts, episodes, np.zeros_like(episodes))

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


class EpisodeId(NamedTuple):
    """An episode, or a file that has none."""

    shard: int
    file: str
    number: int | None

    @property
    def order(self) -> tuple[int, int]:
        """A key for sorting, by file and number."""
        return self.shard, -1 if self.number is None else self.number


class Location(NamedTuple):
    """Where a chunk begins."""

    #: The position of the file among the sources.
    shard: int
    file: str
    episode: int | None = None
    #: `None` if the chunk is a single sample rather than rows.
    row: int | None = None
    boundaries: Boundaries | None = None
    #: If the file was found in a folder, the folders between that one and it.
    folders: tuple[str, ...] = ()

    def locate(self, row: int) -> tuple[int | None, int]:
        """The episode of a row of the arrays, if they have episodes, and its row in that."""
        episode, steps = next(self.runs(range(row, row + 1)))
        return episode, steps.start

    def runs(self, rows: range) -> Iterator[tuple[int | None, range]]:
        """Each episode among some rows, if they have episodes, with the steps of it."""
        if self.boundaries is None:
            yield self.episode, rows
        else:
            yield from self.boundaries.runs(rows)


@dataclass
class Coverage:
    """How much of a dataset was read, what could not be, and what was left out."""

    rows: int = 0
    #: The episodes, by the position and name of the file and the reason.
    failures: dict[tuple[int, str, str], set[int]] = field(default_factory=dict)
    #: What was skipped or deserves a look, each as one line. Any accumulator may add to them.
    notes: set[str] = field(default_factory=set)
    #: Where each layout occurs, among the episodes of one source or (`None`) among single tables.
    layouts: dict[tuple[int | None, Layout], set[Location]] = field(default_factory=dict)
    #: A frame of each camera, as uint8 of shape (height, width, channels), for the report's page.
    pictures: dict[str, np.ndarray[Any, Any]] = field(default_factory=dict)
    #: What `Skip` has matched, and in which file.
    skipped: set[tuple[Any, str]] = field(default_factory=set)

    @contextmanager
    def skipping(self, location: Location) -> Iterator[None]:
        """Record any failure to read as unread data, and go on after the `with` block."""
        try:
            yield
        except Exception as error:  # each format's library has its errors for damaged files
            self.skip(location, explain(error))

    def skip(self, location: Location, reason: str) -> None:
        """Record a file, or an episode of it, that could not be read."""
        episodes = self.failures.setdefault((location.shard, location.file, reason), set())
        if location.episode is not None:
            episodes.add(location.episode)

    def skip_rows(self, location: Location, rows: range, reasons: Iterable[str]) -> None:
        """Record the episodes of some rows, of which some arrays could not be read."""
        for reason in reasons:
            for episode, _ in location.runs(rows):
                self.skip(location._replace(episode=episode), reason)

    def merge(self, later: "Coverage") -> None:
        """Add the record of another part."""
        self.rows += later.rows
        self.notes |= later.notes
        self.skipped |= later.skipped
        for layout, locations in later.layouts.items():
            self.layouts.setdefault(layout, set()).update(locations)
        self.pictures = later.pictures | self.pictures
        for cause, episodes in later.failures.items():
            self.failures.setdefault(cause, set()).update(episodes)

    def add_layout(self, location: Location, has_episodes: bool, shapes: dict[Key, Shape]) -> None:
        """Record the shapes of the rows of a file or an episode, where no spec prescribes them."""
        layout = frozenset((flat_name(key), shape) for key, shape in shapes.items())
        peers = location.shard if has_episodes else None
        self.layouts.setdefault((peers, layout), set()).add(location._replace(boundaries=None))

    def sorted_notes(self) -> tuple[str, ...]:
        """The notes, in an order that does not depend on how the work was shared."""
        return tuple(map(printable, sorted(self.notes)))

    def unread(self) -> tuple[Unread, ...]:
        """What could not be read, by file, and in each in the order in which it was met."""
        causes = sorted(self.failures.items(), key=lambda item: item[0][0])
        return tuple(
            Unread(file, reason, tuple(sorted(episodes))) for (_, file, reason), episodes in causes
        )


def disagreements(coverage: Coverage) -> Iterator[tuple[Location, str, str]]:
    """Each file or episode that differs from most of its peers, with the flat name and the reason.

    Datasets that are given together may differ from each other, which only gets a note.
    """
    groups: dict[int | None, dict[Layout, set[Location]]] = {}
    for (peers, layout), locations in coverage.layouts.items():
        groups.setdefault(peers, {})[layout] = locations
    if len({frozenset().union(*group) for group in groups.values()}) > 1:
        coverage.notes.add("the datasets differ from each other in their keys or shapes")
    for group in groups.values():
        shapes = {layout: dict(layout) for layout in group}
        for name in sorted({name for layout in group for name, _ in layout}):
            counts = Counter[Shape | None]()
            for layout, locations in group.items():
                counts[shapes[layout].get(name)] += len(locations)
            usual = max(counts, key=lambda shape: (counts[shape], shape is not None))
            for layout, locations in group.items():
                if (shape := shapes[layout].get(name)) != usual:
                    for location in sorted(locations, key=lambda at: (at.shard, at.episode)):
                        yield location, name, _disagreement(shape, usual)


def _disagreement(shape: Shape | None, usual: Shape | None) -> str:
    if shape is None:
        return "is missing, though other files or episodes have it"
    if usual is None:
        return "is here, but missing from most files or episodes"
    return f"has rows of shape {shape}, but of {usual} in other files or episodes"
