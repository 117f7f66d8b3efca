"""Minari datasets, read with the libraries in which Minari stores them.

Minari's own reader decodes whole episodes, and for some datasets builds the environment that the
metadata names, which runs code. The tests hold this reader to datasets that Minari has just
written, and to what Minari reads from them.
"""

import io
import json
import math
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tensorspecs.audit.readers import hdf5
from tensorspecs.audit.readers.columns import (
    STRING_BYTES,
    Column,
    DataError,
    Objects,
    Sliced,
    Tree,
    columns,
)
from tensorspecs.core.errors import dotted
from tensorspecs.core.extras import require
from tensorspecs.core.shapes import Shape
from tensorspecs.core.spec import TensorSpec
from tensorspecs.files import load

METADATA, MAIN_FILE = "metadata.json", "main_data.hdf5"
#: The entries that every episode has and no space describes.
OUTCOMES = ("rewards", "terminations", "truncations")
#: The entries of an episode, by the names that the spec of an environment has for them.
ALIASES = {"observation": "observations", "action": "actions", "reward": "rewards"}

Episode = dict[str, Tree]


def data_folder(path: Path) -> Path | None:
    """The folder with the metadata, if the path is a Minari dataset or one of its main files."""
    if path.name in (METADATA, MAIN_FILE):
        path = path.parent
    return next((f for f in (path / "data", path) if (f / METADATA).is_file()), None)


@dataclass(frozen=True)
class Minari:
    """What the metadata says of a dataset."""

    folder: Path
    storage: str
    episodes: int
    spec: TensorSpec

    @classmethod
    def at(cls, folder: Path) -> "Minari":
        spec = load(folder / METADATA)
        metadata = json.loads((folder / METADATA).read_bytes())
        storage, episodes = metadata.get("data_format", "hdf5"), metadata.get("total_episodes")
        if storage not in ("hdf5", "arrow", "parquet"):
            raise DataError(f"is stored as {storage!r:.40}, not as hdf5, arrow or parquet")
        if not isinstance(episodes, int) or episodes < 1:
            raise DataError(f"has no episodes, by its {METADATA}")
        return cls(folder, storage, episodes, spec)

    def stored_bytes(self) -> int:
        return sum(file.stat().st_size for file in self.folder.rglob("*") if file.is_file())

    def reader(self, stack: ExitStack) -> Callable[[int], Episode]:
        """A function that gives the arrays of an episode, good until the stack closes."""
        spaces = {ALIASES.get(name, name): spec for name, spec in self.spec._entries().items()}
        if self.storage != "hdf5":
            require("pyarrow", "minari")
            return lambda number: _whole(_arrow_episode(self, number, spaces))
        if not (self.folder / MAIN_FILE).exists():
            raise DataError(f"has lost its {MAIN_FILE}")
        file = hdf5.open_file(self.folder / MAIN_FILE, stack, "minari")
        return lambda number: _whole(_hdf5_episode(file, number, spaces))


def _whole(episode: Episode) -> Episode:
    """The episode, provided that it has a row for each step, and one more observation."""
    for name in ("observations", "actions", *OUTCOMES):
        if name not in episode:
            raise DataError(f"has no {name}")
    rewards = episode["rewards"]
    steps = rewards.shape[0] if isinstance(rewards, Column) and rewards.shape else 0
    for key, column in columns({name: x for name, x in episode.items() if name != "infos"}):
        wanted = steps + (key[0] == "observations")
        if column.shape[:1] != (wanted,) and key[0] in ("observations", "actions", *OUTCOMES):
            found = column.shape[0] if column.shape else "no"
            raise DataError(f"{dotted(key)} has {found} rows, but {steps} steps need {wanted}")
    return episode


def _inner(spec: TensorSpec | None, name: str) -> TensorSpec | None:
    return None if spec is None else spec._entries().get(name)


def _frames(count: int, shape: Shape, fetch: Callable[[slice], Any]) -> Column:
    """Images that are stored as one JPEG for each row."""
    image = require("PIL.Image", "minari")

    def decode(rows: slice) -> Any:
        try:
            files = (io.BytesIO(bytes(data)) for data in fetch(rows))
            frames = [np.asarray(image.open(file, formats=["JPEG"])) for file in files]
        except OSError:
            raise DataError("holds an image that is no valid JPEG") from None
        if len({frame.shape for frame in frames}) > 1:
            raise DataError("holds images of different sizes")
        return np.stack(frames)

    return Sliced((count, *shape), 1, decode)


# HDF5: a group for each episode


def _hdf5_episode(file: Any, number: int, spaces: Mapping[str, Any]) -> Episode:
    group = file.get(f"episode_{number}")
    if group is None:
        raise DataError("is missing")
    return {
        name: _hdf5_tree(node, spaces[name]) if name in spaces else hdf5.tree_of(node)
        for name, node in group.items()
    }


def _hdf5_tree(node: Any, spec: TensorSpec | None) -> Tree:
    if isinstance(node, Mapping):
        names = {stored.removeprefix("_index_"): stored for stored in node}  # as in a Tuple
        return {name: _hdf5_tree(node.get(own), _inner(spec, name)) for name, own in names.items()}
    # Older datasets have raw images and no flag that says so, but only JPEGs have too few dims.
    is_image = spec is not None and spec.ndim in (2, 3) and min(spec.shape[:2]) >= 32
    if spec is not None and is_image and node is not None and node.ndim in (1, 2):
        return _frames(len(node), spec.shape, node.__getitem__)
    return hdf5.tree_of(node)


# Arrow and Parquet: a folder for each episode, with a table that is as long as the observations


def _arrow_episode(dataset: Minari, number: int, spaces: Mapping[str, Any]) -> Episode:
    arrow = require("pyarrow", "minari")
    files = sorted((dataset.folder / str(number)).glob(f"*.{dataset.storage}"))
    if not files:
        raise DataError("is missing")

    def read(file: Path) -> Any:
        if dataset.storage == "arrow":
            return arrow.ipc.open_file(arrow.memory_map(str(file))).read_all()
        with require("pyarrow.parquet", "minari").ParquetFile(file) as parquet:
            return parquet.read()

    try:
        table = arrow.concat_tables(map(read, files))
    except arrow.ArrowInvalid as error:
        raise DataError(f"is truncated or damaged: {error}") from None
    steps = table.slice(0, max(len(table) - 1, 0))  # the last row pads all but the observations
    return {
        name: _arrow_tree(
            (table if name in ("observations", "infos") else steps)[name], spaces.get(name)
        )
        for name in table.column_names
    }


def _arrow_tree(array: Any, spec: TensorSpec | None, noted: bytes | None = None) -> Tree:
    """A column as a tree. Rows are stored flat; the spec, or a note in the file, has the shape."""
    types, kind = require("pyarrow", "minari").types, array.type
    if types.is_struct(kind):
        return {
            field.name: _arrow_tree(
                part, _inner(spec, field.name), (field.metadata or {}).get(b"shape")
            )
            for field, part in zip(kind, array.flatten(), strict=True)
        }
    if types.is_binary(kind) and spec is not None:
        return _frames(len(array), spec.shape, lambda rows: array[rows].to_pylist())
    shape: Shape = ()
    if listed := types.is_fixed_size_list(kind):
        given = None if noted is None else tuple(int(n) for n in noted.split(b",") if n)
        given = given if spec is None else tuple(spec.shape)
        fits = given is not None and math.prod(given) == kind.list_size
        shape, kind = given if given is not None and fits else (kind.list_size,), kind.value_type
    numeric = types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind)
    if not (numeric or types.is_string(kind)):
        return Objects((len(array),), 0, f"has the type {kind}, which no spec has")

    def fetch(rows: slice) -> Any:
        part = array[rows].combine_chunks()
        values = part.flatten() if listed else part
        if part.null_count or values.null_count:
            raise DataError("has null values")
        return values.to_numpy(zero_copy_only=False).reshape(len(part), *shape)

    itemsize = max(kind.bit_width // 8, 1) if numeric else STRING_BYTES
    return Sliced((len(array), *shape), itemsize, fetch)
