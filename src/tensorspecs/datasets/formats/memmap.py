"""The folders that `TensorDict.memmap` writes: a meta.json, and a raw file for each tensor.
The `storage` folder of TorchRL's `ReplayBuffer.dumps` is one that may not be full.

`TensorDict.load_memmap` is no use for a check: it leaves out an entry whose file is missing, pads a
truncated file in location, and unpickles non-tensor data. The tests read folders that
tensordict has just written.
"""

import math
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self
from urllib.parse import unquote

import numpy as np
import torch

from tensorspecs.core.errors import Key
from tensorspecs.core.shapes import Shape
from tensorspecs.datasets.columns import (
    Broken,
    Column,
    LazyGroup,
    PythonObjects,
    Raw,
    Tree,
    in_memory,
    mapped,
    require_size,
)
from tensorspecs.datasets.coverage import DataError, parsing
from tensorspecs.datasets.formats.disk import OpenFiles, json_keys, read_json
from tensorspecs.datasets.formats.source import ArraySource

META = "meta.json"
#: The folder in which a tensorclass has its TensorDict.
INNER = "_tensordict"
STORAGE_META = "storage_metadata.json"


class MemmapFolder(ArraySource):
    """The entries of a TensorDict or a tensorclass."""

    @classmethod
    def detect(cls, path: Path) -> Self | None:
        if "_type" in json_keys(path / META):
            return cls(path)
        if (path / META).is_file() and any(path.glob("*.memmap")):  # the metadata is damaged
            return cls(path)
        return None

    def open(self, files: OpenFiles) -> Tree:
        return _folder(self.path, (), files)


@parsing(META)
def _folder(path: Path, outer_batch: Shape, files: OpenFiles) -> Tree:
    """The entries of a folder, which lies in a TensorDict of the given batch size."""
    if (path / INNER / META).exists():
        return _folder(path / INNER, outer_batch, files)
    meta = read_json(files.watch(path / META))
    if "NonTensor" in meta["_type"]:
        return _non_tensor(meta, outer_batch)
    if "stack_dim" in meta and "shape" not in meta:
        return Broken("is a lazy stack; save its .contiguous() form")
    batch = tuple(meta["shape"])
    _require_batch(batch, outer_batch)

    # Keys are only ever looked up among the names in the folder, so that none leads out of it.
    listed = list(path.iterdir())
    by_name = {file.name: file for file in listed} | {unquote(file.name): file for file in listed}

    @parsing(META)
    def branch(name: str) -> Tree:
        if "type" not in meta[name]:
            return _tensor(by_name.get(f"{name}.memmap"), meta[name], files)
        if name not in by_name:
            raise DataError("has lost its folder")
        return _folder(by_name[name], batch, files)

    names = [name for name in meta if isinstance(meta[name], dict)]
    for name in names:  # first, as nothing else limits the number of rows of a string
        if "shape" in meta[name] and not meta[name].get("is_nested"):
            _require_batch(tuple(meta[name]["shape"]), batch, f"{name} ")
    return LazyGroup((name, partial(branch, name)) for name in names)


def _require_batch(shape: Shape, batch: Shape, subject: str = "") -> None:
    if shape[: len(batch)] != batch:
        raise DataError(f"{subject}has the shape {shape}, but {META} gives the batch size {batch}")


def _tensor(file: Path | None, entry: dict[str, Any], files: OpenFiles) -> Column:
    shape, dtype = tuple(entry["shape"]), vars(torch).get(entry["dtype"].removeprefix("torch."))
    if entry.get("is_nested") or not isinstance(dtype, torch.dtype):
        raise DataError("is a nested tensor or has an unknown dtype; save a dense one")
    if 0 in shape:  # tensordict writes no file for it
        return in_memory(torch.empty(shape, dtype=dtype, device="cpu"))
    if file is None:
        raise DataError("has lost its .memmap file")
    require_size(files.watch(file).stat().st_size, math.prod(shape) * dtype.itemsize)
    return Raw(lambda: file.open("rb"), 0, dtype, shape, dtype.itemsize)


def _non_tensor(meta: dict[str, Any], batch: Shape) -> Column:
    data = meta.get("data")
    if isinstance(data, str) and "Stack" not in meta["_type"]:
        return in_memory(np.broadcast_to(np.array(data, dtype=object), batch))
    if isinstance(data, list) and "Stack" in meta["_type"]:
        strings = np.array(data, dtype=object)
        if all(isinstance(item, str) for item in strings.flat):
            _require_batch(strings.shape, batch)
            return in_memory(strings)
    return PythonObjects("holds Python objects, which are never unpickled", batch)


@dataclass(frozen=True)
class ReplayStorage(ArraySource):
    """The filled rows of a storage, or of a nested entry of it."""

    storage: Path

    @classmethod
    def detect(cls, path: Path) -> Self | None:
        if (path / "storage" / STORAGE_META).is_file():  # the folder that was given to `dumps`
            path = path / "storage"
        resolved = path.resolve()
        for folder in (resolved, *resolved.parents):
            if not (folder / META).is_file():
                break
            if (folder / STORAGE_META).is_file():
                return cls(path, folder)
        return None

    def open(self, files: OpenFiles) -> Tree:
        tree, rows = MemmapFolder(self.path).open(files), self._filled_rows(files)

        def filled(key: Key, column: Column) -> Column:
            column.shape = column.shape_of_rows(0, rows)
            return column

        return mapped(tree, filled)

    @parsing("description of its storage or its writer")
    def _filled_rows(self, files: OpenFiles) -> int:
        length = read_json(files.watch(self.storage / STORAGE_META)).get("len")
        folder = self.storage
        if (folder / INNER).is_dir():
            folder /= INNER
        batch = read_json(folder / META).get("shape", [])
        writer_file = self.storage.parent / "writer" / "metadata.json"
        writer = {}
        if writer_file.exists():
            writer = read_json(files.watch(writer_file))

        # A storage of several dims counts the elements of them all, but does not say how many dims
        # it has. The writer counts rows, and without it the candidate with most rows is safest.
        candidates = []
        for ndim in range(1, len(batch) + 1):
            per_row = max(math.prod(batch[1:ndim]), 1)
            if isinstance(length, int) and length % per_row == 0:
                candidates.append(length // per_row)
        candidates = [rows for rows in candidates if writer.get("cursor", 0) <= rows <= batch[0]]
        if not candidates:
            raise DataError(
                f"has a len of {length!r:.40} in its {STORAGE_META}, which disagrees with "
                f"its batch size {tuple(batch)} or with its writer"
            )
        if writer.get("write_count") in candidates:
            return int(writer["write_count"])
        # Old writers give no count. Their cursor is at the end of the rows, unless all are filled.
        for rows in candidates:
            if rows in (writer.get("cursor"), batch[0]):
                return rows
        return candidates[0]
