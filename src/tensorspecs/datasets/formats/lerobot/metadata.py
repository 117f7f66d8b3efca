"""What the `meta` folder says: the features, the episodes, and the files that hold them."""

import glob
import json
import math
import re
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import torch

from tensorspecs.core.dtypes import RANGES, dtype_name
from tensorspecs.core.shapes import Shape
from tensorspecs.core.spec import TensorSpec
from tensorspecs.datasets.columns import (
    Broken,
    Column,
    PythonObjects,
    Tree,
    cast,
    converted,
    reshaped,
)
from tensorspecs.datasets.coverage import DataError, parsing
from tensorspecs.datasets.formats.disk import OpenFiles, read_json, require_fetched
from tensorspecs.datasets.formats.parquet import open_parquet
from tensorspecs.files.foreign_stats import labels_of
from tensorspecs.kinds import Binary, Bounded, NonTensor, Unbounded

INFO = "meta/info.json"
VERSIONS = ("v2.0", "v2.1", "v3.0")
EPISODE_STATS, MODALITY = "meta/episodes_stats.jsonl", "meta/modality.json"
#: A field of a path's template. `str.format` would allow more, such as attributes and any width.
FIELD = re.compile(r"\{(\w+)(?::(0?\d{1,2}d))?\}")
#: The features that LeRobot adds to every frame.
BOOKKEEPING = ("timestamp", "frame_index", "episode_index", "index", "task_index")
DTYPES = {dtype_name(dtype): dtype for dtype in (*RANGES, torch.uint64, torch.bool)}
CAMERAS = ("image", "video")
MAX_CHANNELS = 4


class Clip(NamedTuple):
    """The part of a video that shows one episode, in seconds."""

    file: str
    start: float = 0
    end: float = math.inf


class Episode(NamedTuple):
    """One row of the table of episodes."""

    number: int
    length: int
    file: str
    #: Its rows among those of all files.
    indices: range
    clips: dict[str, Clip]
    #: In version 2.1, its line of statistics, as JSON that is parsed where they are needed.
    stats: str | None = None


class Metadata:
    """The info.json of a dataset. All else is read when it is asked for."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._episodes: list[Episode] | None = None
        self.info = read_json(folder / INFO)
        version = self.info.get("codebase_version")
        if version not in VERSIONS:
            known = ", ".join(VERSIONS)
            raise DataError(f"has the LeRobot version {version!r:.20}, and only {known} are known")
        self.has_file_per_episode = version != "v3.0"
        self.has_episode_stats = version == "v2.1" and (folder / EPISODE_STATS).exists()
        #: GR00T's loader reads only the videos that it is told to, and takes the nearest frame.
        self.is_for_groot = self.has_file_per_episode and (folder / MODALITY).exists()
        features, self.fps = self.info.get("features"), self.info.get("fps", 0)
        has_fps = isinstance(self.fps, int | float) and 0 < self.fps < math.inf
        if not isinstance(features, dict) or not has_fps:
            raise DataError("has no valid features or fps in the info.json of LeRobot")
        self.features = {name: Feature.parse(name, declared) for name, declared in features.items()}
        self.has_images = any(feature.dtype == "image" for feature in self.features.values())
        videos = [name for name, feature in self.features.items() if feature.dtype == "video"]
        self.unused_videos = self._unused(videos) if self.is_for_groot else []
        self.videos = [name for name in videos if name not in self.unused_videos]
        for name in self.unused_videos:
            del self.features[name]

    @parsing(MODALITY)
    def _unused(self, videos: list[str]) -> list[str]:
        """The videos that are declared, but neither stored nor named by GR00T's modalities."""
        named = read_json(self.folder / MODALITY).get("video", {})
        used = {entry.get("original_key") or name for name, entry in named.items()}
        used |= {path.name for path in self.folder.glob("videos/*/*")}
        return [name for name in videos if name not in used]

    def episodes(self) -> list[Episode]:
        """The table of episodes."""
        if self._episodes is None:
            read = (
                self._episodes_in_lines if self.has_file_per_episode else self._episodes_in_tables
            )
            with parsing("table of episodes, or paths in its info.json that do not suit it"):
                self._episodes = list(read())
        if not self._episodes:
            raise DataError("has no episodes: its table of them in meta is empty")
        return self._episodes

    def find(self, file: str) -> str:
        """Where the file of an episode lies: in another chunk, if its template is wrong."""
        parts = glob.escape(file).split("/")
        if self.has_file_per_episode and len(parts) > 2 and not (self.folder / file).exists():
            for found in sorted(self.folder.glob("/".join([parts[0], "chunk-*", *parts[2:]]))):
                return found.relative_to(self.folder).as_posix()
        return file

    def require_in_place(self, template: str, files: list[str]) -> None:
        """Raise if a template leads past some of its files."""
        if moved := [file for file in files if self.find(file) != file]:
            chunk = self.find(moved[0]).split("/")[1]
            raise DataError(
                f"the {template} of its info.json leads to {moved[0]}, but that file is in {chunk} "
                f"({len(moved)} of {len(files)} files); mend the {template}, or move the files"
            )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_episodes": None}  # no worker needs them all

    def _episodes_in_lines(self) -> Iterator[Episode]:
        stats = {}
        if self.has_episode_stats:
            stats = {
                number: line for (number,), line in self._lines(EPISODE_STATS, "episode_index")
            }
        rows = self._lines("meta/episodes.jsonl", "episode_index", "length")
        start, lengths = 0, sorted(numbers for numbers, _ in rows)
        for number, length in lengths:
            fields = {"episode_chunk": number // self.info["chunks_size"], "episode_index": number}
            file = self._path("data_path", **fields)
            clips = {
                key: Clip(self._path("video_path", video_key=key, **fields)) for key in self.videos
            }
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

    def tasks(self) -> Sequence[int]:
        """The numbers by which rows may name a task."""
        if self.has_file_per_episode:
            return [number for (number,), _ in self._lines("meta/tasks.jsonl", "task_index")]
        with OpenFiles() as files:
            return range(self._parquet(self.folder / "meta/tasks.parquet", files).metadata.num_rows)

    def stats(self) -> dict[str, Any]:
        """The statistics of the entire dataset, if it has any."""
        path = self.folder / "meta/stats.json"
        if not path.exists():
            return {}
        return read_json(path)

    def _lines(self, name: str, *fields: str) -> Iterator[tuple[list[int], str]]:
        """Some whole numbers of each line of a JSONL file, and that line."""
        if not (self.folder / name).is_file():
            raise DataError(f"has lost its {name}")
        require_fetched(self.folder / name, name)
        try:
            text = (self.folder / name).read_text("utf-8-sig")
        except UnicodeError:
            raise DataError(f"{name} is not in UTF-8") from None
        for number, line in enumerate(text.split("\n"), 1):
            if not line.strip():
                continue
            try:
                row = json.loads(line)
                yield [int(row[field]) for field in fields], line
            except (ValueError, LookupError, TypeError, OverflowError, RecursionError) as error:
                cause = getattr(error, "msg", f"it needs a whole number as {' and '.join(fields)}")
                raise DataError(f"{name}, line {number}, is damaged: {cause}") from None

    def _parquet(self, path: Path, files: OpenFiles) -> Any:
        try:
            return open_parquet(path, files)
        except DataError as error:
            raise DataError(f"{path.relative_to(self.folder).as_posix()} {error}") from None

    def _path(self, template: str, **fields: Any) -> str:
        """A path inside the folder. It may be a link, as all files are in Hugging Face's cache."""
        for field, _ in FIELD.findall(self.info[template]):
            if field not in fields:
                raise DataError(
                    f"has the field {field:.40} in the {template} of its info.json, "
                    f"but this version of LeRobot fills in only {', '.join(fields)}"
                )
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
    #: Whether a camera gives distances, which are read as float32.
    is_depth: bool = False

    @classmethod
    def parse(cls, name: str, declared: Any) -> "Feature":
        """The feature that a part of info.json declares."""
        shape = declared.get("shape") if isinstance(declared, dict) else None
        if not isinstance(shape, list) or not all(isinstance(n, int) and n >= 0 for n in shape):
            raise DataError(f"has no valid shape for {name!r:.60} in its info.json")
        dtype = str(declared.get("dtype"))
        if shape == [1]:
            return cls(dtype, (), None)
        if dtype in CAMERAS:
            info = declared.get("info") or declared.get("video_info")
            flags = info if isinstance(info, dict) else {}
            is_depth = any(flags.get(flag) for flag in ("is_depth_map", "video.is_depth_map"))
            return cls(dtype, tuple(shape), None, is_depth and 1 in shape)
        if dtype not in DTYPES or len(shape) != 1:  # the names are those of dims
            return cls(dtype, tuple(shape), None)
        return cls(dtype, tuple(shape), labels_of(declared.get("names"), shape[0]))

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
        if self.is_depth:
            return Unbounded(self.shape, "cpu", torch.float32)
        if self.dtype in CAMERAS:
            return Bounded(0, 255, self.shape, "cpu", torch.uint8)
        if self.dtype == "bool":
            return Binary(None, self.shape, "cpu", torch.bool)
        if self.dtype in DTYPES:
            return Unbounded(self.shape, "cpu", DTYPES[self.dtype], labels=self.labels)
        return NonTensor((), "cpu")

    def column(self, stored: Tree) -> Tree:
        """The stored column, in the layout and the dtype that the feature declares."""
        if isinstance(stored, PythonObjects) and self.dtype in (*DTYPES, *CAMERAS):
            return Broken(stored.reason)
        if not isinstance(stored, Column) or isinstance(stored, Broken):
            return stored
        if self.dtype == "image" and len(self.shape) == 3:
            frames = _as_frames(stored, self.is_channels_first)
            return cast(frames, torch.float32) if self.is_depth else frames
        if self.dtype in DTYPES:
            stored = cast(stored, DTYPES[self.dtype])  # as LeRobot's loader does
        if not self.shape and stored.shape[1:] in ((), (1,)):
            scalars = reshaped(stored, ())
            scalars.alternative = reshaped(stored, (1,))
            return scalars
        if stored.shape[1:] == self.shape:
            stored.labels = self.labels
        return stored


def _as_frames(stored: Column, channels_first: bool) -> Column:
    """Decoded images with a dim for their channels, even if there is just one."""

    def arranged(frames: Any) -> Any:
        if frames.ndim == 3:
            frames = frames.unsqueeze(-1)
        return frames.movedim(-1, 1) if channels_first else frames

    return converted(
        stored, arranged, tuple(arranged(torch.empty(stored.shape, device="meta")).shape[1:])
    )
