"""LeRobot datasets of the versions 2.0 to 3.0, and its checkpoints, read without LeRobot."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

from tensorspecs.containers import Composite
from tensorspecs.containers.walk import flat_entries
from tensorspecs.core.errors import Key
from tensorspecs.core.optional import require
from tensorspecs.core.spec import TensorSpec
from tensorspecs.datasets import chunks
from tensorspecs.datasets.chunks import OpenArrays
from tensorspecs.datasets.columns import (
    Column,
    LazyGroup,
    Tree,
    in_memory,
)
from tensorspecs.datasets.coverage import (
    NOTHING_NAMED,
    Coverage,
    DataError,
)
from tensorspecs.datasets.formats import source
from tensorspecs.datasets.formats.disk import OpenFiles, json_keys
from tensorspecs.datasets.formats.lerobot.frames import sample_frames
from tensorspecs.datasets.formats.lerobot.metadata import INFO, Episode, Metadata
from tensorspecs.datasets.formats.lerobot.rules import LeRobotRules
from tensorspecs.datasets.formats.lerobot.tables import DataFile, open_tables
from tensorspecs.datasets.formats.source import ArraySource, Measure, Part, Request, Rules, Source
from tensorspecs.datasets.formats.tensors import SafetensorsFile
from tensorspecs.files.errors import LoadError
from tensorspecs.files.foreign_stats import state_files
from tensorspecs.statistics.stats import flat_name

#: The processors of a checkpoint, and the prefix that the statistics of each get.
PROCESSORS = {"policy_preprocessor.json": "", "policy_postprocessor.json": "postprocessor."}
NO_FRAMES = "has LeRobot's metadata, but no frames: its folder data is missing"


class LeRobot(Source):
    """A folder with `meta/info.json`."""

    @classmethod
    def detect(cls, path: Path) -> Self | None:
        if path.name == "info.json" and "codebase_version" in json_keys(path):
            return cls(path.parent.parent)
        if "codebase_version" in json_keys(path / INFO):
            return cls(path)
        # What is left without its metadata, or without its frames, must not pass as shards.
        has_lists = all(any(path.glob(f"meta/{name}*")) for name in ("episodes", "tasks"))
        if has_lists or any(path.glob("data/chunk-*")):
            return cls(path)
        return None

    @cached_property
    def metadata(self) -> Metadata:
        is_complete = "codebase_version" in json_keys(self.path / INFO)  # enough for its spec
        if not is_complete and not (self.path / "data").is_dir():
            raise DataError(NO_FRAMES)
        return Metadata(self.path)

    @property
    def spec(self) -> TensorSpec:
        return Composite({name: feature.spec() for name, feature in self.metadata.features.items()})

    def as_described_by(self, spec: TensorSpec) -> Source:
        if not any(flat_entries(spec)):
            raise DataError(NOTHING_NAMED)
        return self

    def parts(self, files: OpenFiles, measure: Measure) -> list[Part]:
        for path in self.path.glob("meta/**/*"):
            files.watch(path)
        if not (self.path / "data").is_dir():
            raise DataError(NO_FRAMES)
        # The reader of Parquet would ask for its own extra, which is not enough for videos.
        require("pyarrow", "lerobot")
        if self.metadata.has_images:
            require("PIL", "lerobot")
        parts: list[Part] = []
        batch: list[DataFile] = []
        size = 0
        for file in self._data_files():
            path = files.watch(self.path / file.name)
            for episode in file.episodes or ():
                for clip in episode.clips.values():
                    files.watch(self.path / self.metadata.find(clip.file))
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
                by_file.setdefault(self.metadata.find(episode.file), []).append(episode)
            return [DataFile(name, by_file[name]) for name in sorted(by_file)]
        if not stored:
            self.metadata.episodes()  # raises, as nothing can be checked
        return [DataFile(name, None) for name in sorted(stored)]

    def read(self, files: OpenFiles, part: Part) -> Iterator[OpenArrays]:
        return open_tables(self.metadata, part.detail)

    def verify_counts(self, rows: int | None) -> None:
        self.metadata.episodes()

    def frames(self, part: Part, key: Key, episodes: Collection[int | None]) -> Iterator[Any]:
        listed = [episode for file in part.detail for episode in file.episodes or ()]
        shown = [episode for episode in listed if episode.number in episodes]
        return sample_frames(self.metadata, flat_name(key), shown)

    def rules(self, part: Part, request: Request, coverage: Coverage) -> Rules:
        return LeRobotRules(self.metadata, dict(part.detail), request, coverage)


class LeRobotNormalizer(ArraySource):
    """The statistics in a checkpoint's folder as one row, under names such as `action.mean`."""

    @classmethod
    def detect(cls, path: Path) -> Self | None:
        if any((path / name).is_file() for name in PROCESSORS):
            return cls(path)
        return None

    def open(self, files: OpenFiles) -> Tree:
        members = []
        for config, prefix in PROCESSORS.items():
            for name, tensor in self._tensors(self.path / config, files):
                members.append((prefix + name, partial(_as_row, tensor)))
        return LazyGroup(members)

    def _tensors(self, config: Path, files: OpenFiles) -> Iterator[tuple[str, Tree]]:
        try:
            steps = list(state_files(config))
        except LoadError as error:
            raise DataError(error.cause.removeprefix("it ")) from None
        for _, file in steps:
            tensors = SafetensorsFile(file).open(files)
            assert isinstance(tensors, Mapping)
            yield from tensors.items()


def _as_row(tensor: Tree) -> Column:
    return in_memory(chunks.read_all(tensor)[None])
