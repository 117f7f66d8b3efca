"""The interface between a format and all that reads datasets."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple, Self

from tensorspecs.core.errors import Key
from tensorspecs.core.spec import TensorSpec
from tensorspecs.datasets.chunks import Chunk, OpenArrays
from tensorspecs.datasets.columns import Broken, PythonObjects, Tree
from tensorspecs.datasets.coverage import Boundaries, Coverage, DataError, Location
from tensorspecs.datasets.findings import Findings
from tensorspecs.datasets.formats.disk import OpenFiles
from tensorspecs.datasets.keys import Ignore, natural_order

#: About how much data a part has. Each part opens its files anew, which also bounds how much of a
#: memory-mapped file is resident.
PART_BYTES = 2**27
MAX_EPISODES = 256

#: Gives the number of rows that will be read from the arrays of a file, and the bytes of each.
Measure = Callable[[Tree], tuple[int, int]]
#: Which frames of each video a check decodes.
Decode = Literal["sample", "all", "none"]


class Part(NamedTuple):
    """Some rows of a file, or some episodes of a dataset: the unit of work for an executor."""

    #: The numbers of those rows or episodes.
    numbers: Sequence[int]
    #: Its share of the work, in bytes.
    size: int
    #: What else the source needs to read it, so that no worker is sent the list of all episodes.
    detail: Any = None


class Request(NamedTuple):
    """What a check asks of one source."""

    location: Location
    spec: TensorSpec | None
    ignore: Ignore
    decode: Decode


class Rules(ABC):
    """A format's own rules, which compare the data with its metadata, for one part of a source."""

    findings: Findings

    @abstractmethod
    def add(self, chunk: Chunk) -> None:
        """Inspect the next chunk."""

    @abstractmethod
    def finish(self) -> None:
        """Inspect what is left once all chunks of the part have been seen."""

    @abstractmethod
    def merge(self, later: Self) -> None:
        """Take in the rules of the next part."""

    @abstractmethod
    def conclude(self, coverage: Coverage) -> None:
        """Apply the rules that need the entire source, once all its parts are merged."""


@dataclass(frozen=True)
class Source(ABC):
    """A dataset in some format. It is sent to workers, so it holds no open file.

    Its methods raise `DataError` for data that is damaged, made up by the format, or hidden.
    """

    path: Path

    #: The entries that need not hold rows, such as the weights of D4RL's policies.
    no_rows: ClassVar[Ignore] = Ignore(["meta", "metadata"])

    @classmethod
    @abstractmethod
    def detect(cls, path: Path) -> Self | None:
        """The source at a file or folder, if its contents show that it has this format."""

    @property
    def spec(self) -> TensorSpec | None:
        """The spec that the dataset brings, if any."""
        return None

    def found_in(self, folders: tuple[str, ...]) -> "Source":
        """The source as it is read when it lies in these folders, below the one that was given."""
        return self

    def as_described_by(self, spec: TensorSpec) -> "Source":
        """The source to read with this spec, whose keys may be those of the underlying file."""
        return self

    @abstractmethod
    def parts(self, files: OpenFiles, measure: Measure) -> list[Part]:
        """All the data, cut into parts. Each file that matters is watched through `files`."""

    @abstractmethod
    def read(self, files: OpenFiles, part: Part) -> Iterator[OpenArrays]:
        """The files or episodes of a part, which can be read until `files` closes."""

    def verify_counts(self, rows: int | None) -> None:  # noqa: B027
        """Compare the metadata with the number of rows read, which is `None` if some are unread."""

    def frames(self, part: Part, key: Key, episodes: Collection[int | None]) -> Iterator[Any]:
        """Pixels of a sample of an `Undecoded` video in these episodes, with the channels last."""
        raise DataError("is not decoded")

    def rules(self, part: Part, request: Request, coverage: Coverage) -> Rules | None:
        """What a check asks of this format beyond the spec."""
        return None


class ArraySource(Source):
    """A source that is one tree of arrays."""

    #: Whether reading can start at any row at no cost.
    seekable: ClassVar[bool] = True

    @abstractmethod
    def open(self, files: OpenFiles) -> Tree:
        """The arrays."""

    def boundaries(self, arrays: Tree) -> Boundaries | None:
        """The episodes among the rows, if the arrays mark any."""
        return None

    def parts(self, files: OpenFiles, measure: Measure) -> list[Part]:
        arrays = self.open(files)
        rows, row_bytes = measure(arrays)
        parts = [Part(range(rows), max(rows * row_bytes, 1))]
        if row_bytes and self.seekable:
            parts = _split(range(rows), row_bytes, PART_BYTES // row_bytes)
        boundaries = self.boundaries(arrays)
        if boundaries is None or boundaries.starts[-1] != rows:
            return parts
        return [part._replace(detail=boundaries) for part in parts]

    def read(self, files: OpenFiles, part: Part) -> Iterator[OpenArrays]:
        assert isinstance(part.numbers, range)
        yield OpenArrays(self.open(files), part.numbers, boundaries=part.detail, is_table=True)


def split_episodes(numbers: Sequence[int], bytes_each: int) -> list[Part]:
    """The parts of episodes that are opened one by one."""
    return _split(numbers, bytes_each, min(PART_BYTES // bytes_each, MAX_EPISODES))


def _split(numbers: Sequence[int], bytes_each: int, max_length: int) -> list[Part]:
    step = max(max_length, 1)
    pieces = (numbers[start : start + step] for start in range(0, len(numbers), step))
    return [Part(piece, len(piece) * bytes_each) for piece in pieces]


@dataclass(frozen=True)
class GroupEpisodes(Source):
    """The groups of another source that match a pattern."""

    inner: ArraySource
    pattern: str

    @classmethod
    def detect(cls, path: Path) -> Self | None:
        return None

    @staticmethod
    def matching(source: Source, pattern: str) -> "GroupEpisodes":
        """The episodes of a source, or other groups than its layout has for them."""
        if isinstance(source, GroupEpisodes):
            return replace(source, pattern=pattern)
        if not isinstance(source, ArraySource):
            raise DataError("has episodes of its own, so it takes no pattern for them")
        return GroupEpisodes(source.path, source, pattern)

    def parts(self, files: OpenFiles, measure: Measure) -> list[Part]:
        keys = list(_matches(self.inner.open(files), self.pattern.strip("/").split("/")))
        if not keys:
            raise DataError(f"has no group that matches {self.pattern!r:.80}")
        by_number = _numbered(keys)
        parts = split_episodes(sorted(by_number), max(self.path.stat().st_size // len(keys), 1))
        return [part._replace(detail=[by_number[n] for n in part.numbers]) for part in parts]

    def read(self, files: OpenFiles, part: Part) -> Iterator[OpenArrays]:
        opened: dict[Key, Tree] = {(): self.inner.open(files)}

        def member(key: Key) -> Tree:
            if key[:-1] not in opened:
                opened[key[:-1]] = member(key[:-1])
            group = opened[key[:-1]]
            if isinstance(group, Mapping):
                return group[key[-1]]
            return group

        for number, key in zip(part.numbers, part.detail, strict=True):
            yield OpenArrays(member(key), episode=number)


def _matches(tree: Tree, patterns: list[str]) -> Iterator[Key]:
    may_be_group = isinstance(tree, Broken) and not isinstance(tree, PythonObjects)
    if may_be_group or (isinstance(tree, Mapping) and not patterns):
        yield ()
    elif isinstance(tree, Mapping):
        for name in sorted(tree, key=natural_order):
            if fnmatchcase(name, patterns[0]):
                yield from ((name, *key) for key in _matches(tree[name], patterns[1:]))


def _numbered(keys: list[Key]) -> dict[int, Key]:
    """By the last number in each name if that tells them all apart, and else by position."""
    by_number = {}
    for key in keys:
        if numbers := re.findall(r"\d+", "/".join(key)):
            by_number[int(numbers[-1])] = key
    if len(by_number) == len(keys):
        return by_number
    return dict(enumerate(keys))
