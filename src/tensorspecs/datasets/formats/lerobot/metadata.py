"""What the `meta` folder says: the features, the episodes, and the files that hold them."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import torch

from tensorspecs.core.dtypes import RANGES, dtype_name
from tensorspecs.core.shapes import Shape
from tensorspecs.core.spec import TensorSpec
from tensorspecs.datasets.columns import Broken, Column, Sliced, Tree, reshaped
from tensorspecs.datasets.coverage import DataError, parsing
from tensorspecs.datasets.formats.disk import OpenFiles, read_json
from tensorspecs.datasets.formats.parquet import open_parquet
from tensorspecs.kinds import Binary, Bounded, NonTensor, Unbounded

INFO = "meta/info.json"
VERSIONS = ("v2.1", "v3.0")
#: A field of a path's template. `str.format` would allow more, such as attributes and any width.
FIELD = re.compile(r"\{(\w+)(?::(0?\d{1,2}d))?\}")
#: The features that LeRobot adds to every frame.
BOOKKEEPING = ("timestamp", "frame_index", "episode_index", "index", "task_index")
DTYPES = {dtype_name(dtype): dtype for dtype in (*RANGES, torch.bool)}
CAMERAS = ("image", "video")
MAX_CHANNELS = 4


class Clip(NamedTuple):
    """The part of a video that shows one episode, in seconds."""

    file: str
    start: float = -math.inf
    end: float = math.inf


class Episode(NamedTuple):
    """One row of the table of episodes."""

    number: int
    length: int
    file: str
    #: Its rows among those of all files.
    indices: range
    clips: dict[str, Clip]
    #: In version 2.1, its statistics, as JSON that is parsed where they are needed.
    stats: str | None = None


class Metadata:
    """The info.json of a dataset. All else is read when it is asked for, and not cached."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.info = read_json(folder / INFO)
        version = self.info.get("codebase_version")
        if version not in VERSIONS:
            raise DataError(
                f"has the LeRobot version {version!r:.20}, and only v2.1 and v3.0 are known"
            )
        self.has_file_per_episode = version == "v2.1"
        features, self.fps = self.info.get("features"), self.info.get("fps", 0)
        has_fps = isinstance(self.fps, int | float) and 0 < self.fps < math.inf
        if not isinstance(features, dict) or not has_fps:
            raise DataError("has no valid features or fps in the info.json of LeRobot")
        self.features = {name: Feature.parse(name, declared) for name, declared in features.items()}
        self.videos = [name for name, feature in self.features.items() if feature.dtype == "video"]

    def episodes(self) -> list[Episode]:
        """The table of episodes."""
        with parsing("table of episodes, or paths in its info.json that do not suit it"):
            if self.has_file_per_episode:
                return list(self._episodes_in_lines())
            return list(self._episodes_in_tables())

    def _episodes_in_lines(self) -> Iterator[Episode]:
        stats = {}
        if (self.folder / "meta/episodes_stats.jsonl").exists():
            for line in self._lines("meta/episodes_stats.jsonl"):
                stats[json.loads(line)["episode_index"]] = line
        rows = [json.loads(line) for line in self._lines("meta/episodes.jsonl")]
        start = 0
        lengths = sorted((int(row["episode_index"]), int(row["length"])) for row in rows)
        for number, length in lengths:
            fields = {"episode_chunk": number // self.info["chunks_size"], "episode_index": number}
            clips = {
                key: Clip(self._path("video_path", video_key=key, **fields)) for key in self.videos
            }
            file = self._path("data_path", **fields)
            indices = range(start, start + length)
            yield Episode(number, length, file, indices, clips, stats.get(number))
            start += length

    def _episodes_in_tables(self) -> Iterator[Episode]:
        @cache
        def path(template: str, chunk: int, file: int, key: str = "") -> str:
            return self._path(template, chunk_index=chunk, file_index=file, video_key=key)

        tables = sorted(self.folder.glob("meta/episodes/*/[!.]*.parquet"))
        if not tables:
            raise DataError("has lost its table of episodes in meta/episodes")
        for table in tables:
            with OpenFiles() as files:
                file = self._parquet(table, files)
                unneeded = ("stats/", "tasks")
                names = [name for name in file.schema_arrow.names if not name.startswith(unneeded)]
                try:
                    rows = file.read(names, use_threads=False).to_pylist()
                except OSError:
                    raise DataError("has a damaged table of episodes") from None
            for row in rows:
                clips = {}
                for key in self.videos:
                    at = f"videos/{key}"
                    clips[key] = Clip(
                        path("video_path", row[f"{at}/chunk_index"], row[f"{at}/file_index"], key),
                        float(row[f"{at}/from_timestamp"]),
                        float(row[f"{at}/to_timestamp"]),
                    )
                yield Episode(
                    int(row["episode_index"]),
                    int(row["length"]),
                    path("data_path", row["data/chunk_index"], row["data/file_index"]),
                    range(int(row["dataset_from_index"]), int(row["dataset_to_index"])),
                    clips,
                )

    def count_tasks(self) -> int:
        """How many tasks are listed."""
        if self.has_file_per_episode:
            return len(self._lines("meta/tasks.jsonl"))
        with OpenFiles() as files:
            return int(self._parquet(self.folder / "meta/tasks.parquet", files).metadata.num_rows)

    def stats(self) -> dict[str, Any]:
        """The statistics of the entire dataset, which only version 3 stores."""
        path = self.folder / "meta/stats.json"
        if not path.exists():
            return {}
        return read_json(path)

    def _lines(self, name: str) -> list[str]:
        if not (self.folder / name).is_file():
            raise DataError(f"has lost its {name}")
        with parsing(name):
            text = (self.folder / name).read_text("utf-8-sig")
        return [line for line in text.split("\n") if line.strip()]

    def _parquet(self, path: Path, files: OpenFiles) -> Any:
        try:
            return open_parquet(path, files)
        except DataError as error:
            raise DataError(f"{path.relative_to(self.folder).as_posix()} {error}") from None

    def _path(self, template: str, **fields: Any) -> str:
        """A path inside the folder. It may be a link, as all files are in Hugging Face's cache."""
        path = FIELD.sub(
            lambda field: format(_plain(fields[field[1]]), field[2] or ""), self.info[template]
        )
        parts = re.split(r"[/\\]", path)
        if not parts[0] or ".." in parts or PureWindowsPath(parts[0]).drive:
            raise DataError(f"has a {template} that leads out of its folder: {path!r:.80}")
        return "/".join(part for part in parts if part not in ("", "."))


def _plain(field: Any) -> str | int:
    """A column of integers that passed through pandas may have become one of floats."""
    if isinstance(field, str):
        return field
    return int(field)


class Feature(NamedTuple):
    """One entry of `features` in info.json."""

    dtype: str
    #: Of one row. What is declared as `[1]` is stored, and given by LeRobot, as a single value.
    shape: Shape
    labels: tuple[str, ...] | None

    @classmethod
    def parse(cls, name: str, declared: Any) -> "Feature":
        """The feature that a part of info.json declares."""
        shape = declared.get("shape") if isinstance(declared, dict) else None
        if not isinstance(shape, list) or not all(isinstance(n, int) and n >= 0 for n in shape):
            raise DataError(f"has no valid shape for {name!r:.60} in its info.json")
        dtype = str(declared.get("dtype"))
        if shape == [1]:
            return cls(dtype, (), None)
        if dtype not in DTYPES or len(shape) != 1:  # the names are those of dims
            return cls(dtype, tuple(shape), None)
        return cls(dtype, tuple(shape), _labels(declared.get("names"), shape[0]))

    @property
    def is_channels_first(self) -> bool:
        """Whether a camera is declared as (channels, height, width)."""
        return len(self.shape) == 3 and self.shape[0] <= MAX_CHANNELS < self.shape[2]

    @property
    def frame_size(self) -> Shape:
        """The height and width of a camera."""
        if self.is_channels_first:
            return self.shape[1:]
        return self.shape[:2]

    def spec(self) -> TensorSpec:
        """What the feature allows. LeRobot declares no bounds."""
        if self.dtype in CAMERAS:
            return Bounded(0, 255, self.shape, "cpu", torch.uint8)
        if self.dtype == "bool":
            return Binary(None, self.shape, "cpu", torch.bool)
        if self.dtype in DTYPES:
            return Unbounded(self.shape, "cpu", DTYPES[self.dtype], labels=self.labels)
        return NonTensor((), "cpu")

    def column(self, stored: Tree) -> Tree:
        """The stored column, in the layout that the feature declares."""
        if not isinstance(stored, Column) or isinstance(stored, Broken):
            return stored
        if self.dtype == "image" and len(self.shape) == 3:
            return _as_frames(stored, self.is_channels_first)
        if not self.shape and stored.shape[1:] in ((), (1,)):
            scalars = reshaped(stored, ())
            scalars.alternative = reshaped(stored, (1,))
            return scalars
        if stored.shape[1:] == self.shape:
            stored.labels = self.labels
        return stored


def _labels(names: Any, size: int) -> tuple[str, ...] | None:
    """The names, if there is one for each element. They may be grouped, or map to positions."""
    if isinstance(names, Mapping):
        if all(isinstance(group, list) for group in names.values()):
            names = [name for group in names.values() for name in group]
        elif all(isinstance(position, int) for position in names.values()):
            names = sorted(names, key=names.__getitem__)
    if isinstance(names, list) and len(names) == size and all(isinstance(n, str) for n in names):
        return tuple(names)
    return None


def _as_frames(stored: Column, channels_first: bool) -> Column:
    """Decoded images with a dim for their channels, even if there is just one."""

    def arranged(frames: Any) -> Any:
        if frames.ndim == 3:
            frames = frames.unsqueeze(-1)
        return frames.movedim(-1, 1) if channels_first else frames

    shape = tuple(arranged(torch.empty(stored.shape, device="meta")).shape)
    return Sliced(lambda rows: arranged(stored.read(rows.start, rows.stop)), shape, stored.itemsize)
