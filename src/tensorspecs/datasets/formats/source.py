"""The interface between a format and all that reads datasets."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

from tensorspecs.core.spec import TensorSpec
from tensorspecs.datasets.errors import explain
from tensorspecs.datasets.formats.columns import Broken, Column, Tree
from tensorspecs.datasets.formats.disk import OpenFiles
from tensorspecs.datasets.tally import Tally
from tensorspecs.statistics.names import Ignore
from tensorspecs.statistics.places import Boundaries, Place

#: About how much data a span has. Each span opens its files anew, which also bounds how much of a
#: memory-mapped file is resident.
SPAN_BYTES = 2**27
MAX_EPISODES = 256

#: Gives the number of rows that will be read from the arrays of a file, and the bytes of each.
Measure = Callable[[Tree], tuple[int, int]]


class Span(NamedTuple):
    """Some rows of a file, or some episodes of a dataset: the unit of work for an executor."""

    #: The numbers of those rows or episodes.
    numbers: Sequence[int]
    #: Its share of the work, in bytes.
    size: int
    #: What else the source needs to read it, so that no worker is sent the list of all episodes.
    detail: Any = None


class Block(NamedTuple):
    """Arrays that are open for reading, and which of their rows belong to the span.

    An episode or a file that cannot be opened has a `Broken` for its arrays.
    """

    arrays: Tree
    #: `None` for all of them.
    rows: range | None
    #: The episode that the arrays hold, or else the episodes, if there are any.
    episode: int | None = None
    boundaries: Boundaries | None = None
    #: In a dataset of several files, the one that holds the arrays.
    file: str | None = None

    def place_in(self, source: Place) -> Place:
        """Where the block lies, given the place of its source."""
        place = source._replace(boundaries=self.boundaries)
        if self.episode is None:
            return place
        return place._replace(episode=self.episode)


class Inspector:
    """Compares the data of a span with the dataset's metadata. This one finds nothing."""

    def begin_block(self, block: Block) -> Mapping[str, Column]:
        """The columns that it needs to see of the next block."""
        return {}

    def inspect_rows(self, place: Place, rows: range, values: Mapping[str, Any]) -> None:
        """Inspect the next rows of those columns. One that could not be read is `None`."""

    def finish(self) -> None:
        """Inspect what is left once all blocks have been seen."""


@dataclass(frozen=True)
class Source(ABC):
    """A dataset in some format. It is sent to workers, so it holds no open file.

    Its methods raise `DataError` for data that is damaged, made up by the format, or hidden.
    """

    path: Path

    #: The stored name of an entry, by another name that a spec may have for it.
    aliases: ClassVar[Mapping[str, str]] = {}
    #: Entries that the format adds. Unless a spec names them, they may hold any numbers.
    implied: ClassVar[tuple[str, ...]] = ()
    #: Entries that are left out unless a spec names them.
    optional: ClassVar[tuple[str, ...]] = ()
    #: Whether each entry of an episode has a length of its own, which the source has verified.
    separate_entries: ClassVar[bool] = False
    #: Whether a check that has neither a spec nor `finite=True` is refused as a likely mistake.
    needs_spec: ClassVar[bool] = True
    #: Whether NaN and infinity are reported even if nobody asks.
    always_finite: ClassVar[bool] = False

    @classmethod
    @abstractmethod
    def detect(cls, path: Path) -> Self | None:
        """The source at a file or folder, if its contents show that it has this format."""

    @property
    def spec(self) -> TensorSpec | None:
        """The spec that the dataset brings, if any."""
        return None

    def as_described_by(self, spec: TensorSpec) -> "Source":
        """The source to read with this spec, whose keys may be those of the underlying file."""
        return self

    @abstractmethod
    def spans(self, files: OpenFiles, measure: Measure) -> list[Span]:
        """All the data, cut into spans. Each file that matters is watched through `files`."""

    @abstractmethod
    def read(self, files: OpenFiles, span: Span) -> Iterator[Block]:
        """The blocks of a span, which can be read until `files` closes."""

    def verify_counts(self, rows: int | None) -> None:  # noqa: B027
        """Compare the metadata with the number of rows read, which is `None` if some are unread."""

    def inspector(
        self, span: Span, place: Place, tally: Tally, spec: TensorSpec | None, ignore: Ignore
    ) -> Inspector:
        """What checks a span beyond its spec, and records in `tally` what it finds."""
        return Inspector()

    def conclude(self, place: Place, tally: Tally) -> None:
        """Run the checks that need the entire dataset, given the tally of all its spans."""
        self.verify_counts(None if tally.unread else tally.rows)


class ArraySource(Source):
    """A source that is one tree of arrays."""

    #: Whether reading can start at any row at no cost.
    seekable: ClassVar[bool] = True

    @abstractmethod
    def open(self, files: OpenFiles) -> Tree:
        """The arrays."""

    def spans(self, files: OpenFiles, measure: Measure) -> list[Span]:
        rows, row_bytes = measure(self.open(files))
        if row_bytes == 0 or not self.seekable:
            return [Span(range(rows), max(rows * row_bytes, 1))]
        return _split(range(rows), row_bytes, SPAN_BYTES // row_bytes)

    def read(self, files: OpenFiles, span: Span) -> Iterator[Block]:
        assert isinstance(span.numbers, range)
        yield Block(self.open(files), span.numbers)


class EpisodeSource(Source):
    """A source that has a tree of arrays for each episode, and counts its steps."""

    separate_entries = True

    @abstractmethod
    def episodes(self) -> Sequence[int]:
        """The numbers of the episodes, of which there is at least one."""

    @abstractmethod
    def open(self, files: OpenFiles) -> Callable[[int], tuple[Mapping[str, Tree], int]]:
        """A function that gives the arrays of an episode and its number of steps."""

    def spans(self, files: OpenFiles, measure: Measure) -> list[Span]:
        paths = [files.watch(path) for path in (self.path, *self.path.rglob("*"))]
        stored_bytes = sum(path.stat().st_size for path in paths if path.is_file())
        numbers = self.episodes()
        episode_bytes = max(stored_bytes // len(numbers), 1)
        return split_episodes(numbers, episode_bytes)

    def read(self, files: OpenFiles, span: Span) -> Iterator[Block]:
        open_episode = self.open(files)
        for number in span.numbers:
            try:
                arrays, steps = open_episode(number)
            except Exception as error:  # one bad episode must not hide the next
                yield Block(Broken(explain(error)), range(0), number)
            else:
                yield Block(arrays, range(steps), number)


def split_episodes(numbers: Sequence[int], bytes_each: int) -> list[Span]:
    """The spans of episodes that are opened one by one."""
    return _split(numbers, bytes_each, min(SPAN_BYTES // bytes_each, MAX_EPISODES))


def _split(numbers: Sequence[int], bytes_each: int, max_length: int) -> list[Span]:
    step = max(max_length, 1)
    pieces = (numbers[start : start + step] for start in range(0, len(numbers), step))
    return [Span(piece, len(piece) * bytes_each) for piece in pieces]
