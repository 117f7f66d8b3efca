"""LeRobot datasets of the versions 2.1 and 3.0, and its checkpoints, read without LeRobot."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache, cached_property, partial
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from tensorspecs.containers import Composite
from tensorspecs.core.spec import TensorSpec
from tensorspecs.datasets import chunks
from tensorspecs.datasets.chunks import OpenArrays
from tensorspecs.datasets.columns import (
    STRING_BYTES,
    Broken,
    Column,
    LazyGroup,
    Tree,
    Undecoded,
    in_memory,
)
from tensorspecs.datasets.coverage import (
    NOTHING_NAMED,
    Boundaries,
    Coverage,
    DataError,
    Location,
    explain,
    parsing,
)
from tensorspecs.datasets.formats import source
from tensorspecs.datasets.formats.disk import OpenFiles, json_keys, read_json
from tensorspecs.datasets.formats.lerobot.metadata import INFO, Episode, Metadata
from tensorspecs.datasets.formats.lerobot.rules import LeRobotRules
from tensorspecs.datasets.formats.parquet import Table
from tensorspecs.datasets.formats.source import ArraySource, Measure, Part, Rules, Source
from tensorspecs.datasets.formats.tensors import SafetensorsFile
from tensorspecs.datasets.keys import Ignore, leaves_of

CONFIG = "policy_preprocessor.json"


class DataFile(NamedTuple):
    """A Parquet file, and the episodes that the metadata places in it."""

    name: str
    #: `None` if the table of episodes cannot be read.
    episodes: list[Episode] | None


class LeRobot(Source):
    """A folder with `meta/info.json`."""

    always_finite = True

    @classmethod
    def detect(cls, path: Path) -> Self | None:
        if path.name == "info.json" and "codebase_version" in json_keys(path):
            return cls(path.parent.parent)
        if "codebase_version" in json_keys(path / INFO):
            return cls(path)
        if any(path.glob("data/chunk-*")):  # without its metadata, it must not pass as shards
            return cls(path)
        return None

    @cached_property
    def metadata(self) -> Metadata:
        return Metadata(self.path)

    @property
    def spec(self) -> TensorSpec:
        return Composite({name: feature.spec() for name, feature in self.metadata.features.items()})

    def as_described_by(self, spec: TensorSpec) -> Source:
        if not any(leaves_of(spec)):
            raise DataError(NOTHING_NAMED)
        return self

    def parts(self, files: OpenFiles, measure: Measure) -> list[Part]:
        for path in self.path.glob("meta/**/*"):
            files.watch(path)
        parts: list[Part] = []
        batch: list[DataFile] = []
        size = 0
        for file in self._data_files():
            path = files.watch(self.path / file.name)
            for episode in file.episodes or ():
                for clip in episode.clips.values():
                    files.watch(self.path / clip.file)
            batch.append(file)
            if path.is_file():
                size += path.stat().st_size
            if size >= source.PART_BYTES // 2 or len(batch) == source.MAX_EPISODES:
                parts.append(Part(range(len(batch)), max(size, 1), batch))
                batch, size = [], 0
        if batch:
            parts.append(Part(range(len(batch)), max(size, 1), batch))
        if not parts:
            raise DataError("has no episodes")
        return parts

    def _data_files(self) -> list[DataFile]:
        """The files that the metadata names, and any others, which LeRobot would load too."""
        stored = [
            path.relative_to(self.path).as_posix()
            for path in self.path.glob("data/*/[!.]*.parquet")
        ]
        by_file: dict[str, list[Episode]] = {name: [] for name in stored}
        with suppress(DataError):  # the frames can still be checked, and `verify_counts` raises it
            for episode in self.metadata.episodes():
                by_file.setdefault(episode.file, []).append(episode)
            return [DataFile(name, by_file[name]) for name in sorted(by_file)]
        if not stored:
            self.metadata.episodes()  # raises, as nothing can be checked
        return [DataFile(name, None) for name in sorted(stored)]

    def read(self, files: OpenFiles, part: Part) -> Iterator[OpenArrays]:
        for file in part.detail:
            with OpenFiles() as opened:
                try:
                    tables = [self._open(file, opened)]
                except Exception as error:  # one bad file must not hide the next
                    broken = Broken(f"{file.name} {explain(error)}")
                    tables = [OpenArrays(broken)]
                    if file.episodes:
                        tables = [OpenArrays(broken, episode=row.number) for row in file.episodes]
                yield from tables

    def _open(self, file: DataFile, files: OpenFiles) -> OpenArrays:
        table = Table(self.path / file.name, files)
        if not len(table):
            raise DataError("has no rows")
        stored, features = table.tree(), self.metadata.features

        @cache  # the spec and the rules then share what is read
        def member(name: str) -> Tree:
            if name not in features:
                return stored[name]
            if name in self.metadata.videos:
                return Undecoded((len(table), *features[name].shape))
            return features[name].column(stored[name])

        names = dict.fromkeys([*stored, *self.metadata.videos])
        arrays = LazyGroup((name, partial(member, name)) for name in names)
        boundaries = _boundaries(arrays.get("episode_index"))
        return OpenArrays(arrays, boundaries=boundaries, length=len(table), file=file.name)

    def verify_counts(self, rows: int | None) -> None:
        self.metadata.episodes()

    def rules(
        self,
        part: Part,
        location: Location,
        spec: TensorSpec | None,
        ignore: Ignore,
        coverage: Coverage,
    ) -> Rules:
        return LeRobotRules(self.metadata, dict(part.detail), location, spec, ignore, coverage)


def _boundaries(numbers: "Tree | None") -> Boundaries:
    """The episodes as the rows themselves give them, which the metadata may contradict."""
    if not isinstance(numbers, Column) or len(numbers.shape) != 1:
        raise DataError("has no episode_index")
    if numbers.itemsize == STRING_BYTES:
        raise DataError("has strings for its episode_index")
    starts: list[int] = []
    episodes: list[int] = []
    for rows in chunks.split(numbers, range(numbers.shape[0])):
        chunk = chunks.read({"episode_index": numbers}, rows)["episode_index"]
        chunk = chunk.numpy().astype(np.int64)
        for row in (0, *(np.flatnonzero(chunk[1:] != chunk[:-1]) + 1).tolist()):
            if not episodes or episodes[-1] != chunk[row]:
                starts.append(rows.start + row)
                episodes.append(int(chunk[row]))
    starts.append(numbers.shape[0])
    first_steps, seen = [], Counter[int]()
    for episode, start, stop in zip(episodes, starts, starts[1:], strict=False):
        first_steps.append(seen[episode])
        seen[episode] += stop - start
    return Boundaries(np.array(starts), np.array(episodes), np.array(first_steps))


class LeRobotNormalizer(ArraySource):
    """The statistics in a checkpoint's folder as one row, under names such as `action.mean`."""

    needs_spec = False
    always_finite = True

    @classmethod
    def detect(cls, path: Path) -> Self | None:
        if (path / CONFIG).is_file():
            return cls(path)
        return None

    @parsing(CONFIG)
    def open(self, files: OpenFiles) -> Tree:
        stored = {path.name: path for path in self.path.iterdir()}  # so no name leads elsewhere
        members = []
        for step in read_json(files.watch(self.path / CONFIG)).get("steps", ()):
            if "state_file" not in step:
                continue
            if step["state_file"] not in stored:
                raise DataError(f"has lost its {step['state_file']!s:.80}")
            tensors = SafetensorsFile(stored[step["state_file"]]).open(files)
            assert isinstance(tensors, Mapping)
            members += [(name, partial(_as_row, tensor)) for name, tensor in tensors.items()]
        return LazyGroup(members)


def _as_row(tensor: Tree) -> Column:
    return in_memory(chunks.read_all(tensor)[None])
