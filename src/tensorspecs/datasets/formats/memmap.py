"""The folders that `TensorDict.memmap` writes: a meta.json, and a raw file for each tensor.

`TensorDict.load_memmap` is no use for a check: it leaves out an entry whose file is missing, pads a
truncated file in place, and unpickles non-tensor data. The tests read folders that
tensordict has just written.
"""

import math
from functools import partial
from pathlib import Path
from typing import Any, Self
from urllib.parse import unquote

import numpy as np
import torch

from tensorspecs.core.shapes import Shape
from tensorspecs.datasets.errors import DataError, parsing
from tensorspecs.datasets.formats.columns import (
    Broken,
    Column,
    Group,
    Objects,
    Raw,
    Tree,
    in_memory,
    require_size,
)
from tensorspecs.datasets.formats.disk import OpenFiles, json_keys, read_json
from tensorspecs.datasets.formats.source import ArraySource

META = "meta.json"
#: The folder in which a tensorclass has its TensorDict.
INNER = "_tensordict"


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
    return Group((name, partial(branch, name)) for name in names)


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
    return Objects("holds Python objects, which are never unpickled", batch)
