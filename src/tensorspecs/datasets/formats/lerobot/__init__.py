"""LeRobot datasets of the versions 2.0 to 3.0, and its checkpoints, read without LeRobot."""

import glob
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from functools import cached_property, partial
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from tensorspecs.containers import Composite
from tensorspecs.core.errors import Key
from tensorspecs.core.optional import require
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
    explain,
    parsing,
)
from tensorspecs.datasets.formats import source
from tensorspecs.datasets.formats.disk import OpenFiles, json_keys, read_json, require_file
from tensorspecs.datasets.formats.lerobot.frames import sample_frames
from tensorspecs.datasets.formats.lerobot.metadata import INFO, Episode, Metadata
from tensorspecs.datasets.formats.lerobot.rules import LeRobotRules
from tensorspecs.datasets.formats.parquet import Table, in_arrow, open_parquet
from tensorspecs.datasets.formats.source import ArraySource, Measure, Part, Request, Rules, Source
from tensorspecs.datasets.formats.tensors import SafetensorsFile
from tensorspecs.datasets.keys import leaves_of
from tensorspecs.statistics.stats import flat_name

#: The processors of a checkpoint, and the prefix that the statistics of each get.
PROCESSORS = {"policy_preprocessor.json": "", "policy_postprocessor.json": "postprocessor."}
NO_FRAMES = "has LeRobot's metadata, but no frames: its folder data is missing"
#: Tables up to these sizes are read at once and joined, as each check has a fixed cost.
SMALL_BYTES, SMALL_ROWS = 2**21, 2**15


class DataFile(NamedTuple):
    """A Parquet file, and the episodes that the metadata places in it."""

    name: str
    #: `None` if the table of episodes cannot be read.
    episodes: list[Episode] | None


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
        if not any(leaves_of(spec)):
            raise DataError(NOTHING_NAMED)
        return self

    def parts(self, files: OpenFiles, measure: Measure) -> list[Part]:
        for path in self.path.glob("meta/**/*"):
            files.watch(path)
        if not (self.path / "data").is_dir():
            raise DataError(NO_FRAMES)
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
        small: dict[str, Any] = {}
        joined_form, size, by_name = None, 0, {file.name: file for file in part.detail}
        for file in part.detail:
            table = self._read_if_small(file)
            form = None if table is None else _form(table)
            if form != joined_form or size > chunks.MAX_CHUNK_BYTES // 2:
                yield from self._joined(small, by_name)
                small, joined_form, size = {}, form, 0
            if table is None:
                yield from self._streamed(file)
            else:
                small[file.name] = table
                size += table.get_total_buffer_size()
        yield from self._joined(small, by_name)

    def _read_if_small(self, file: DataFile) -> Any:
        """The Arrow table of a small file. Of one that fails, streaming will tell the cause."""
        has_images = any(feature.dtype == "image" for feature in self.metadata.features.values())
        path = self.path / file.name
        with suppress(Exception), OpenFiles() as files:
            if file.episodes and not has_images and path.stat().st_size <= SMALL_BYTES:
                stored = open_parquet(path, files)
                if 0 < stored.metadata.num_rows <= SMALL_ROWS:
                    return stored.read(use_threads=False)
        return None

    def _joined(self, tables: dict[str, Any], by_name: dict[str, DataFile]) -> Iterator[OpenArrays]:
        if not tables:
            return
        try:
            table = require("pyarrow", "lerobot").concat_tables(tables.values())
            members = zip(table.column_names, table.columns, strict=True)
            stored = LazyGroup((name, partial(in_arrow, array)) for name, array in members)
            opened = self._as_declared(stored, {name: len(part) for name, part in tables.items()})
        except Exception:
            for name in tables:
                yield from self._streamed(by_name[name])
        else:
            yield opened

    def _streamed(self, file: DataFile) -> Iterator[OpenArrays]:
        with OpenFiles() as files:
            prefix = ""
            try:
                path, prefix = self._require_table(file.name), f"{file.name} "
                table = Table(path, files)
                opened = [self._as_declared(table.tree(), {file.name: len(table)})]
            except Exception as error:  # one bad file must not hide the next
                numbers: list[int | None] = [episode.number for episode in file.episodes or ()]
                opened = [
                    OpenArrays(Broken(prefix + explain(error)), episode=n)
                    for n in numbers or [None]
                ]
            yield from opened

    def _require_table(self, name: str) -> Path:
        if self.metadata.has_file_per_episode and not (self.path / name).exists():
            for found in self.path.glob(f"data/*/{glob.escape(Path(name).name)}"):
                leads = f"the data_path of its info.json leads to {name}"
                raise DataError(f"{leads}, but that table is in {found.parent.name}")
        return require_file(self.path, name)

    def _as_declared(self, stored: Mapping[str, Tree], lengths: dict[str, int]) -> OpenArrays:
        """The features of some tables that lie end to end, given the rows of each."""
        features, length = self.metadata.features, sum(lengths.values())
        if not length:
            raise DataError("has no rows")

        def member(name: str) -> Tree:
            if name not in features:
                return stored[name]
            if name in self.metadata.videos:
                dtype = torch.float32 if features[name].is_depth else torch.uint8
                return Undecoded((length, *features[name].shape), dtype)
            return features[name].column(stored[name])

        names = dict.fromkeys([*stored, *self.metadata.videos])
        arrays = LazyGroup((name, partial(member, name)) for name in names)
        edges = pairwise(accumulate(lengths.values(), initial=0))
        files = {name: range(*edge) for name, edge in zip(lengths, edges, strict=True)}
        boundaries = _boundaries(arrays.get("episode_index"), {at.start for at in files.values()})
        episode = int(boundaries.episodes[0]) if len(boundaries.episodes) == 1 else None
        return OpenArrays(arrays, None, episode, boundaries, length, files=files)

    def verify_counts(self, rows: int | None) -> None:
        self.metadata.episodes()

    def frames(self, part: Part, key: Key, episodes: Collection[int | None]) -> Iterator[Any]:
        listed = [episode for file in part.detail for episode in file.episodes or ()]
        shown = [episode for episode in listed if episode.number in episodes]
        return sample_frames(self.metadata, flat_name(key), shown)

    def rules(self, part: Part, request: Request, coverage: Coverage) -> Rules:
        return LeRobotRules(self.metadata, dict(part.detail), request, coverage)


def _form(table: Any) -> object:
    """What tables must share to be joined: their types, and the length of their lists."""
    schema = table.schema
    lists = [at for at, kind in enumerate(schema.types) if str(kind).startswith("list")]
    return schema, [len(table[at][0].values or ()) for at in lists]


def _boundaries(numbers: "Tree | None", first_rows: set[int]) -> Boundaries:
    """The episodes as the rows themselves give them, which the metadata may contradict.

    `first_rows` are those of the files, in each of which the steps are counted anew.
    """
    if not isinstance(numbers, Column) or len(numbers.shape) != 1:
        raise DataError("has no episode_index")
    if numbers.itemsize == STRING_BYTES:
        raise DataError("has strings for its episode_index")
    starts: list[int] = []
    episodes: list[int] = []
    for rows in chunks.split(numbers, range(numbers.shape[0])):
        chunk = chunks.read({"episode_index": numbers}, rows)["episode_index"]
        chunk = chunk.numpy().astype(np.int64)
        changes = (np.flatnonzero(chunk[1:] != chunk[:-1]) + rows.start + 1).tolist()
        for row in sorted({rows.start, *changes, *filter(rows.__contains__, first_rows)}):
            if row in first_rows or episodes[-1] != chunk[row - rows.start]:
                starts.append(row)
                episodes.append(int(chunk[row - rows.start]))
    starts.append(numbers.shape[0])
    first_steps, seen = [], Counter[int]()
    for episode, start, stop in zip(episodes, starts, starts[1:], strict=False):
        if start in first_rows:
            seen.clear()
        first_steps.append(seen[episode])
        seen[episode] += stop - start
    return Boundaries(np.array(starts), np.array(episodes), np.array(first_steps))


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
        stored = {path.name: path for path in self.path.iterdir()}  # so no name leads elsewhere
        if not config.exists():
            return
        with parsing(config.name):
            for step in read_json(files.watch(config)).get("steps", ()):
                if "state_file" not in step:
                    continue
                if step["state_file"] not in stored:
                    raise DataError(f"has lost its {step['state_file']!s:.80}")
                tensors = SafetensorsFile(stored[step["state_file"]]).open(files)
                assert isinstance(tensors, Mapping)
                yield from tensors.items()


def _as_row(tensor: Tree) -> Column:
    return in_memory(chunks.read_all(tensor)[None])
