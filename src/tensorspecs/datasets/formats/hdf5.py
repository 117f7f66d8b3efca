"""HDF5 files, whose groups are nested entries.

HDF5 silently gives a fill value for all that was never written, that lies in a file it cannot
open, or that lies behind the end of one. So the storage of each dataset is verified.
"""

import math
import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Self

from tensorspecs.core.optional import require
from tensorspecs.datasets.columns import (
    Broken,
    Column,
    LazyGroup,
    PythonObjects,
    ReadAhead,
    Tree,
    decoded,
    is_supported,
    itemsize_of,
)
from tensorspecs.datasets.coverage import DataError
from tensorspecs.datasets.formats.disk import OpenFiles, first_bytes
from tensorspecs.datasets.formats.images import SIGNATURES, image_column
from tensorspecs.datasets.formats.source import ArraySource
from tensorspecs.datasets.keys import Ignore

MAGIC = b"\x89HDF\r\n\x1a\n"
#: Virtual datasets may draw on each other, but deeper than this they are taken for a circle.
MAX_LEVELS = 16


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


class Hdf5Groups(Hdf5File):
    """A file of episodes, read as a whole. Only what a spec names need have the same rows."""

    no_rows = Ignore("*")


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
        return LazyGroup((name, partial(_member, node, name, files, parents)) for name in node)
    if not hasattr(node, "shape"):
        return Broken("is a broken link, or holds no array")
    if node.shape is None:
        return PythonObjects("is empty, as HDF5 stores None")
    column = Dataset(node, files)
    if node.dtype.base.kind == "O":
        readable = require("h5py", "hdf5").check_string_dtype(node.dtype.base) is not None
    else:
        readable = is_supported(node.dtype.base)
    if not readable:
        return PythonObjects(f"has the dtype {node.dtype.base}, which no spec has", column.shape)
    if node.dtype.kind == "S" and node.ndim == 1 and len(node):
        column.verify()  # before a row is read, which may be huge if it is not really stored
        if (first := node[0]).startswith(SIGNATURES):
            return image_column(lambda rows: node[rows].tolist(), len(node), bytes(first), "hdf5")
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
            self._ahead = ReadAhead(self, dataset.chunks[0], files.reading_ahead)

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


def open_file(path: Path, files: OpenFiles, extra: str = "hdf5") -> Any:
    """The h5py file, open for reading."""
    h5py = require("h5py", extra)
    try:
        return files.enter_context(h5py.File(files.watch(path), "r"))
    except OSError as error:
        if error.errno:  # a lock or a permission rather than the contents
            raise
        raise DataError(f"is a truncated or damaged HDF5 file: {error}") from None


def require_written(dataset: Any, files: OpenFiles) -> None:
    """Raise unless there is storage for each value of the dataset."""
    files.watch(_file_of(dataset))  # a link may have led to another file
    if dataset.chunks is not None:
        sizes = zip(dataset.shape, dataset.chunks, strict=True)
        needed = math.prod((size + chunk - 1) // chunk for size, chunk in sizes)
        if (stored := dataset.id.get_num_chunks()) < needed:
            raise DataError(f"was written only in part: it has {stored} of {needed} chunks")
    elif dataset.external:
        folder = Path(os.fsdecode(dataset.id.get_access_plist().get_efile_prefix()))
        remaining = dataset.nbytes
        for name, offset, size in dataset.external:
            path, used = files.watch(folder / name), min(size, remaining)
            if used and (not path.is_file() or path.stat().st_size < offset + used):
                raise DataError(f"lies in {name}, which is missing or truncated")
            remaining -= used
    elif not dataset.id.get_storage_size() and dataset.size and not dataset.is_virtual:
        raise DataError("was never written")


def open_sources(dataset: Any, files: OpenFiles, level: int = 0) -> list[Any]:
    """The datasets that a virtual one draws on. They stay open, so that HDF5 can open them too."""
    if not dataset.is_virtual:
        return []
    if level == MAX_LEVELS:
        raise DataError("is a virtual dataset that draws on itself")
    h5s = require("h5py", "hdf5").h5s
    sources = []
    covered = dataset.id.get_space()
    covered.select_none()
    for target, file_name, name, selection in dataset.virtual_sources():
        if target.get_select_type() == h5s.SEL_ALL:
            covered.select_hyperslab((0,) * dataset.ndim, dataset.shape, op=h5s.SELECT_OR)
        else:
            start, stride, count, block = target.get_regular_hyperslab()
            if h5s.UNLIMITED in (*count, *block):
                raise DataError("is a virtual dataset without an end, whose gaps cannot be told")
            covered.select_hyperslab(start, count, stride, block, op=h5s.SELECT_OR)
        source = _source_file(dataset, file_name, files).get(name.replace("%%", "%"))
        if getattr(source, "shape", None) is None:
            raise DataError(f"draws on {name} in {file_name}, which is missing")
        if selection.get_select_type() == h5s.SEL_ALL:
            fits = source.size == target.get_select_npoints()
        else:
            ends = zip(selection.get_select_bounds()[1], source.shape, strict=True)
            fits = all(last < size for last, size in ends)
        if not fits:
            raise DataError(f"draws on {name} in {file_name}, whose shape has changed")
        sources += [source, *open_sources(source, files, level + 1)]
    if covered.get_select_npoints() < dataset.size:
        raise DataError("is a virtual dataset with gaps, for which it has no source")
    return sources


def _source_file(dataset: Any, name: str, files: OpenFiles) -> Any:
    """The file that a virtual dataset names, looked for in the order in which HDF5 does."""
    if name == ".":
        return dataset.file
    path, parent = Path(name.replace("%%", "%")), _file_of(dataset)
    places = []
    if path.is_absolute():
        places.append(path)
        path = Path(path.name)
    if prefix := dataset.id.get_access_plist().get_virtual_prefix():
        places += [Path(folder, path) for folder in os.fsdecode(prefix).split(os.pathsep)]
    for place in (*places, parent.parent / path, path, parent.resolve().parent / path):
        if place.is_file():
            try:
                return open_file(place, files)
            except DataError as error:
                raise DataError(f"draws on {name}, which {error}") from None
    raise DataError(f"draws on {name}, which is missing")


def _file_of(dataset: Any) -> Path:
    return Path(os.fsdecode(require("h5py", "hdf5").h5f.get_name(dataset.id)))
