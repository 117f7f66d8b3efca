"""HDF5 files, whose groups are nested entries."""

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from tensorspecs.audit.readers.columns import (
    STRING_BYTES,
    Broken,
    Column,
    DataError,
    Objects,
    Sliced,
    Tree,
    is_supported,
)
from tensorspecs.core.extras import require

#: The most that is read ahead for one array, so that a compressed block is unpacked only once.
READ_AHEAD_BYTES = 2**26


def open_file(path: Path, stack: ExitStack, extra: str = "hdf5") -> Any:
    """The h5py file, open for reading."""
    h5py = require("h5py", extra)
    try:
        return stack.enter_context(h5py.File(path, "r"))
    except OSError as error:
        if error.errno:  # a lock or a permission rather than the contents
            raise
        raise DataError(f"is truncated, or is no HDF5 file: {error}") from None


def open_hdf5(path: Path, stack: ExitStack) -> Tree:
    """The groups and datasets of a file."""
    return tree_of(open_file(path, stack))


def tree_of(node: Any) -> Tree:
    """An h5py group or dataset as a tree."""
    if isinstance(node, Mapping):
        return _Group(node)
    if getattr(node, "shape", None) is None:
        return Broken((), 0, "is a broken link, or holds no array")
    return _column(node)


class _Group(Mapping[str, Tree]):
    """Opens only the members that are asked for, as a file may have very many."""

    def __init__(self, group: Any) -> None:
        self._group, self._names = group, dict.fromkeys(group)

    def __getitem__(self, name: str) -> Tree:
        if name not in self._names:
            raise KeyError(name)
        return tree_of(self._group.get(name))

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def _column(dataset: Any) -> Column:
    # An element may itself be an array, whose dims reading appends.
    shape, dtype = (*dataset.shape, *dataset.dtype.shape), dataset.dtype.base
    if require("h5py", "hdf5").check_string_dtype(dtype):
        return Sliced(shape, STRING_BYTES, dataset.__getitem__)
    if not is_supported(dtype):
        return Objects(shape, 0, f"has the dtype {dtype}, which no spec has")
    if dataset.is_virtual and (lost := _lost_source(dataset)):
        return Broken(shape, 0, f"draws on {lost}, which is missing")
    if dataset.chunks is None or dataset.chunks[0] == 1:
        return Sliced(shape, dtype.itemsize, dataset.__getitem__)
    most = READ_AHEAD_BYTES // max(math.prod(shape[1:]) * dtype.itemsize, 1)
    return Sliced(shape, dtype.itemsize, _ReadAhead(dataset, max(min(dataset.chunks[0], most), 1)))


def _lost_source(dataset: Any) -> str | None:
    """A file that a virtual dataset lacks, for which HDF5 would silently give fill values."""
    folder = Path(dataset.file.filename).parent
    for source in dataset.virtual_sources():
        name = source.file_name
        places = (folder / name, folder / Path(name).name, Path(name))
        if name != "." and "%" not in name and not any(place.exists() for place in places):
            return str(name)
    return None


class _ReadAhead:
    """Serves slices shorter than the dataset's blocks of `height` rows from one read of them."""

    def __init__(self, dataset: Any, height: int) -> None:
        self._dataset, self._height = dataset, height
        self._start, self._rows = 0, dataset[:0]

    def __call__(self, rows: slice) -> Any:
        if rows.stop - rows.start >= self._height:
            return self._dataset[rows]
        if not self._start <= rows.start < self._start + len(self._rows):
            self._start, self._rows = rows.start - rows.start % self._height, ()  # free it first
            self._rows = self._dataset[self._start : self._start + self._height]
        head = self._rows[rows.start - self._start : rows.stop - self._start].copy()
        rest = slice(rows.start + len(head), rows.stop)
        return head if rest.start >= rest.stop else np.concatenate([head, self(rest)])
