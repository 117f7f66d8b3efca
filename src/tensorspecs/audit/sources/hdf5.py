"""HDF5 files, whose groups are nested entries."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from tensorspecs.audit.sources.columns import (
    Broken,
    Column,
    DataError,
    Group,
    Objects,
    Tree,
    decoded,
    is_supported,
    itemsize_of,
)
from tensorspecs.audit.sources.disk import OpenFiles, first_bytes
from tensorspecs.audit.sources.hdf5_storage import open_file, open_sources, require_written
from tensorspecs.audit.sources.source import ArraySource
from tensorspecs.core.optional import require

MAGIC = b"\x89HDF\r\n\x1a\n"
#: The most that is read ahead for one array, so that a compressed chunk is unpacked only once.
READ_AHEAD_BYTES = 2**26


class Hdf5File(ArraySource):
    """Groups and datasets."""

    @classmethod
    def detect(cls, path: Path) -> Self | None:
        if first_bytes(path).startswith(MAGIC):
            return cls(path)
        # The signature may also lie behind a block of the user's, where the library looks for it.
        if path.is_file() and path.suffix.lower() in (".h5", ".hdf5"):
            return cls(path) if require("h5py", "hdf5").is_hdf5(path) else None
        return None

    def open(self, files: OpenFiles) -> Tree:
        return tree_of(open_file(self.path, files), files)


def tree_of(node: Any, files: OpenFiles) -> Tree:
    """An h5py group or dataset as a tree."""
    if isinstance(node, Mapping):
        return Group((name, partial(_member, node, name, files)) for name in node)
    if getattr(node, "shape", None) is None:
        return Broken("is a broken link, or holds no array")
    column = Dataset(node, files)
    if node.dtype.base.kind == "O":
        readable = require("h5py", "hdf5").check_string_dtype(node.dtype.base) is not None
    else:
        readable = is_supported(node.dtype.base)
    if not readable:
        return Objects(f"has the dtype {node.dtype.base}, which no spec has", column.shape)
    return column


def _member(group: Any, name: str, files: OpenFiles) -> Tree:
    return tree_of(group.get(name), files)


class Dataset(Column):
    """An h5py dataset, of which short slices are served from one read of its storage chunks."""

    def __init__(self, dataset: Any, files: OpenFiles) -> None:
        # An element may itself be an array, whose dims reading appends.
        self.shape = (*dataset.shape, *dataset.dtype.shape)
        self.itemsize = itemsize_of(dataset.dtype.base)
        self._dataset, self._files = dataset, files
        self._sources = open_sources(dataset, files)
        self._height = 0
        if dataset.chunks is not None:
            self._height = min(dataset.chunks[0], READ_AHEAD_BYTES // max(self.row_bytes, 1))
        self._start = 0
        self._rows: Any = ()

    def verify(self) -> None:
        for dataset in (self._dataset, *self._sources):
            require_written(dataset, self._files)

    def read(self, start: int, stop: int) -> Any:
        try:
            if not self.shape:
                return decoded(self._dataset[()])
            return decoded(self._slice(start, stop))
        except OSError as error:
            raise DataError(f"is damaged, fails its checksum or needs a plugin: {error}") from None

    def _slice(self, start: int, stop: int) -> Any:
        if stop - start >= min(self._height, self.shape[0]):
            return self._dataset[start:stop]
        if not self._start <= start < self._start + len(self._rows):
            self._start = start - start % self._height
            self._rows = ()  # free the old rows first
            self._rows = self._dataset[self._start : self._start + self._height]
        head = self._rows[start - self._start : stop - self._start].copy()
        if start + len(head) == stop:
            return head
        return np.concatenate([head, self._slice(start + len(head), stop)])
