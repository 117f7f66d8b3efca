"""Files of tensors: what `torch.load` reads without running code, and safetensors."""

import pickle
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, Self
from zipfile import ZIP_STORED

import numpy as np
import torch
from torch import Tensor

from tensorspecs.core.nested import is_non_tensor, is_ragged
from tensorspecs.core.optional import require
from tensorspecs.datasets.columns import (
    Broken,
    Column,
    LazyGroup,
    PythonObjects,
    Sliced,
    Tree,
    in_memory,
    require_size,
)
from tensorspecs.datasets.coverage import DataError
from tensorspecs.datasets.formats.disk import OpenFiles, first_bytes, open_zip, zip_names
from tensorspecs.datasets.formats.source import ArraySource, Measure, Part
from tensorspecs.files.paths import is_safetensors
from tensorspecs.kinds.non_tensor import payloads

#: The format from before torch 1.6 is no archive, and starts with a pickle of this number.
OLD_MAGIC = torch.serialization.MAGIC_NUMBER.to_bytes(10, "little")


class PtFile(ArraySource):
    """A tensor, or nested dicts, lists and tuples of tensors."""

    @classmethod
    def detect(cls, path: Path) -> Self | None:
        if _is_old(path) or any(name.endswith("/data.pkl") for name in zip_names(path)):
            return cls(path)
        return None

    def parts(self, files: OpenFiles, measure: Measure) -> list[Part]:
        if not _is_old(self.path):  # torch writes checksums, but never verifies them
            archive = open_zip(self.path, files)
            has_checksums = any(member.CRC for member in archive.infolist())  # they are optional
            if has_checksums and (damaged := archive.testzip()):
                raise DataError(f"is damaged: {damaged} fails its checksum")
        return super().parts(files, measure)

    def open(self, files: OpenFiles) -> Tree:
        if _is_old(self.path):
            with files.watch(self.path).open("rb") as file:
                data = _load(file, mmap=False)
                require_size(self.path.stat().st_size, file.tell())
            return _tree(data)
        # In an archive that was packed anew, mapping would take compressed bytes for values.
        members = open_zip(self.path, files).infolist()
        return _tree(_load(self.path, all(m.compress_type == ZIP_STORED for m in members)))


def _is_old(path: Path) -> bool:
    start = first_bytes(path)
    return start.startswith(pickle.PROTO) and OLD_MAGIC in start[:32]


def _load(file: Any, mmap: bool) -> Any:
    try:
        return torch.load(file, "cpu", weights_only=True, mmap=mmap)
    except pickle.UnpicklingError as error:
        if "not in the zipfile format" in str(error):
            raise DataError(
                "has the format from before torch 1.6, which is unsafe; save it anew"
            ) from None
        raise DataError(
            "is damaged, or holds objects that would run code when loaded; "
            "save plain dicts of tensors, such as tensordict.to_dict()"
        ) from None
    except Exception:  # a damaged pickle can call torch's functions with any arguments
        raise DataError("is truncated or damaged, or was not written by torch.save") from None


def _tree(data: Any) -> Tree:
    if isinstance(data, Tensor):
        if data.is_nested or data.layout != torch.strided or data.is_meta:
            return Broken("is a nested, sparse or meta tensor; save a dense one")
        return in_memory(data.detach())
    if is_non_tensor(data):  # a batch of them would pass for an empty mapping
        items = list(payloads(data))
        if all(isinstance(item, str) for item in items):
            return in_memory(np.array(items, dtype=object).reshape(data.shape))
        return PythonObjects("holds Python objects, not a tensor", tuple(data.shape))
    if is_ragged(data):  # as a mapping, it hides the keys that only some members have
        return Broken("is a lazy stack whose members differ; save each by itself")
    if isinstance(data, Mapping):
        return LazyGroup((str(name), partial(_tree, part)) for name, part in data.items())
    if not isinstance(data, list | tuple):
        return PythonObjects(f"is a {type(data).__name__}, not a tensor")
    if all(isinstance(item, str) for item in data):
        return in_memory(np.array(data, dtype=object))
    if all(isinstance(item, Tensor | Mapping) for item in data):
        return _tree(dict(enumerate(data)))
    return PythonObjects(f"is a {type(data).__name__}, not a tensor", (len(data),))


class SafetensorsFile(ArraySource):
    """Tensors by name. The library verifies that they fill the file."""

    @classmethod
    def detect(cls, path: Path) -> Self | None:
        if is_safetensors(first_bytes(path)):
            return cls(path)
        return None

    def open(self, files: OpenFiles) -> Tree:
        library = require("safetensors", "safetensors")
        try:
            file = files.enter_context(library.safe_open(files.watch(self.path), framework="pt"))
        except library.SafetensorError as error:
            raise DataError(f"is a truncated or damaged safetensors file: {error}") from None
        names = file.keys()
        return LazyGroup((name, partial(_column, file, name)) for name in names)


def _column(file: Any, name: str) -> Column:
    tensor = file.get_slice(name)
    shape = tuple(tensor.get_shape())
    if not shape or 0 in shape:  # such tensors cannot be sliced
        return in_memory(file.get_tensor(name))
    return Sliced(tensor.__getitem__, shape, tensor[:1].itemsize)
