"""RLDS datasets as tensorflow-datasets writes them, read without TensorFlow.

Each record is an episode: a `tf.train.Example` with one flat list for each feature of all steps.
"""

import math
import statistics
import zlib
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from tensorspecs.core.optional import require
from tensorspecs.datasets.chunks import OpenArrays
from tensorspecs.datasets.columns import (
    Broken,
    Column,
    LazyGroup,
    PythonObjects,
    Tree,
    columns,
    converted,
    in_memory,
    mapped,
    of_length,
)
from tensorspecs.datasets.coverage import DataError, parsing
from tensorspecs.datasets.formats.disk import OpenFiles, read_json, require_fetched
from tensorspecs.datasets.formats.images import image_column
from tensorspecs.datasets.formats.source import Measure, Part, Source

EXTRA = "rlds"
INFO, FEATURES = "dataset_info.json", "features.json"
#: More episodes than this in one file are taken for a damaged count.
MAX_EPISODES = 10**7


class Rlds(Source):
    """The folder of a version, with all its splits. Episodes are numbered through them in order."""

    @classmethod
    def detect(cls, path: Path) -> Self | None:
        has_metadata = [(path / name).is_file() for name in (INFO, FEATURES)]
        if all(has_metadata) or (any(has_metadata) and any(path.glob("*.tfrecord-*"))):
            return cls(path)
        return None

    @parsing(INFO)
    def parts(self, files: OpenFiles, measure: Measure) -> list[Part]:
        require("tfrecord", EXTRA)
        info = read_json(files.watch(self.path / INFO))
        if (form := info.get("fileFormat", "tfrecord")) != "tfrecord":
            raise DataError(f"is stored as {form!r:.40}, and only tfrecord is known")
        sizes = {path.name: files.watch(path).stat().st_size for path in self.path.iterdir()}
        parts, first = [], 0
        for split in info["splits"]:
            counts = list(map(int, split["shardLengths"]))
            for shard, count in enumerate(counts):
                if not 0 <= count <= MAX_EPISODES:
                    raise DataError(f"has a damaged {INFO}")
                name = f"{info['name']}-{split['name']}.tfrecord-{shard:05}-of-{len(counts):05}"
                if name not in sizes:  # which also keeps a name from leading out of the folder
                    raise DataError(f"has lost its {name:.120}")
                parts.append(Part(range(first, first + count), max(sizes[name], 1), name))
                first += count
        if not first:
            raise DataError("has no episodes")
        return parts

    def read(self, files: OpenFiles, part: Part) -> Iterator[OpenArrays]:
        with parsing(FEATURES):
            features = dict(read_json(self.path / FEATURES)["featuresDict"]["features"])
            if "steps" not in features:
                raise DataError(f"is no RLDS dataset: its {FEATURES} has no steps")
            step = features.pop("steps")["sequence"]["feature"]
        first, found = min(part.numbers, default=0), 0
        for found, record in enumerate(_records(files.watch(self.path / part.detail)), 1):
            number = first + found - 1
            if record is None:
                yield OpenArrays(Broken(f"{part.detail} fails a checksum"), episode=number)
                continue
            lists = (
                require("tfrecord", EXTRA).example_pb2.Example.FromString(record).features.feature
            )
            steps = _tree(lists, "steps", step)
            lengths = [column.shape[0] for _, column in columns(steps) if column.shape]
            length = statistics.mode(lengths or [0])
            steps = mapped(steps, partial(_of_steps, length))
            beside = {name: _tree(lists, name, feature) for name, feature in features.items()}
            yield OpenArrays(steps, episode=number, length=length, beside=beside)
        if found != len(part.numbers):
            raise DataError(
                f"{part.detail} has {found} episodes, but {INFO} says {len(part.numbers)}"
            )


def _of_steps(steps: int, key: object, column: Column) -> Column:
    return of_length(column, steps, "the other features have")


def _records(path: Path) -> Iterator[bytes | None]:
    """Each record, or `None` if it is damaged. The library's own iterator skips the checksums."""
    checksum = require("tfrecord", EXTRA).writer.TFRecordWriter.masked_crc
    require_fetched(path, path.name)
    with path.open("rb") as file:
        while header := file.read(8):
            size = int.from_bytes(header, "little")
            if file.read(4) != checksum(header) or file.tell() + size + 4 > path.stat().st_size:
                raise DataError(f"{path.name} is truncated or damaged")
            record = file.read(size)
            yield record if file.read(4) == checksum(record) else None


@parsing(f"entry in {FEATURES}, or values that do not suit it")
def _tree(lists: Mapping[str, Any], name: str, feature: dict[str, Any]) -> Tree:
    """The values of a feature as `features.json` describes it."""
    if "featuresDict" in feature:
        inner = feature["featuresDict"].get("features", {})
        return dict(
            LazyGroup((key, partial(_tree, lists, f"{name}/{key}", inner[key])) for key in inner)
        )
    described = feature.get("tensor") or feature.get("image") or {}
    shape = tuple(map(int, described.get("shape", {}).get("dimensions", ())))
    if feature.keys().isdisjoint(("tensor", "image", "text", "classLabel")) or (
        "tensor" in feature and -1 in shape
    ):
        return PythonObjects("is neither a tensor of a fixed shape, an image nor a text")
    if name not in lists or (kind := lists[name].WhichOneof("kind")) is None:
        return Broken("is missing")
    values = getattr(lists[name], kind).value
    if "image" in feature and values:
        return _images(values, described.get("dtype"))
    dtype = described.get("dtype", "string" if "text" in feature else "int64")
    encoding = described.get("encoding", "none")
    if encoding == "zlib":
        values = [zlib.decompress(packed) for packed in values]
    if dtype == "string":
        array = np.array(list(values), object)
    elif encoding == "none":
        array = np.array(values).astype(dtype)
    else:
        array = np.frombuffer(b"".join(values), dtype)
    rows, left_over = divmod(len(array), max(math.prod(shape), 1))
    if left_over:
        return Broken(f"has {len(array)} values, which make no rows of shape {shape}")
    return in_memory(array.reshape(rows, *shape))


def _images(stored: Any, dtype: str | None) -> Column:
    frames = image_column(stored.__getitem__, len(stored), stored[0], EXTRA)
    if dtype == "float32":  # the four bytes of each are stored as the channels of a PNG
        return converted(frames, lambda x: x.view(torch.float32), (*frames.shape[1:3], 1))
    if len(frames.shape) == 3:
        return converted(frames, lambda x: x.unsqueeze(-1), (*frames.shape[1:], 1))
    return frames
