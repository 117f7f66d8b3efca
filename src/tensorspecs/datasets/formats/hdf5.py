"""HDF5 files, whose groups are nested entries."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Self

from tensorspecs.core.optional import require
from tensorspecs.datasets.errors import DataError
from tensorspecs.datasets.formats.columns import (
    Broken,
    Column,
    Group,
    Objects,
    ReadAhead,
    Tree,
    decoded,
    is_supported,
    itemsize_of,
)
from tensorspecs.datasets.formats.disk import OpenFiles, first_bytes
from tensorspecs.datasets.formats.hdf5_storage import open_file, open_sources, require_written
from tensorspecs.datasets.formats.source import ArraySource

MAGIC = b"\x89HDF\r\n\x1a\n"


class Hdf5File(ArraySource):
    """Groups and datasets."""

    @classmethod
    def detect(cls, path: Path) -> Self | None:
        if first_bytes(path).startswith(MAGIC):
            return cls(path)
        # The signature may also lie behind a block of the user's, where the library looks for it.
        if path.is_file() and path.suffix.lower() in (".h5", ".hdf5"):
            if require("h5py", "hdf5").is_hdf5(path):
                return cls(path)
            return None
        return None

    def open(self, files: OpenFiles) -> Tree:
        return tree_of(open_file(self.path, files), files)


def has_layout(path: Path, test: Callable[[Any], bool]) -> bool:
    """Whether a path is an HDF5 file that passes a test, which is given the open file."""
    if Hdf5File.detect(path) is None:
        return False
    with OpenFiles() as files:
        return test(open_file(path, files))


def tree_of(node: Any, files: OpenFiles, parents: tuple[Any, ...] = ()) -> Tree:
    """An h5py group or dataset as a tree. `parents` are the groups through which it was reached."""
    if isinstance(node, Mapping):
        if node in parents:
            return Broken("is a link to a group that contains it")
        return Group((name, partial(_member, node, name, files, parents)) for name in node)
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


def _member(group: Any, name: str, files: OpenFiles, parents: tuple[Any, ...]) -> Tree:
    return tree_of(group.get(name), files, (*parents, group))


class Dataset(Column):
    """An h5py dataset, of which short slices are served from one read of its storage chunks."""

    def __init__(self, dataset: Any, files: OpenFiles) -> None:
        # An element may itself be an array, whose dims reading appends.
        self.shape = (*dataset.shape, *dataset.dtype.shape)
        self.itemsize = itemsize_of(dataset.dtype.base)
        self._dataset, self._files = dataset, files
        self._sources = open_sources(dataset, files)
        self._ahead = None
        if dataset.chunks:
            self._ahead = ReadAhead(self, dataset.chunks[0])

    def verify(self) -> None:
        for dataset in (self._dataset, *self._sources):
            require_written(dataset, self._files)

    def read(self, start: int, stop: int) -> Any:
        try:
            if not self.shape:
                return decoded(self._dataset[()])
            if self._ahead is None:
                return decoded(self._dataset[start:stop])
            return decoded(self._ahead.slice(self._dataset.__getitem__, start, stop))
        except OSError as error:
            raise DataError(f"is damaged, fails its checksum or needs a plugin: {error}") from None
