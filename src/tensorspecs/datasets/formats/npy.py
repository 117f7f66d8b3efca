"""NumPy's .npy and .npz files. NumPy reads the header; `np.load` would read the entire array."""

import math
import shutil
from contextlib import nullcontext
from functools import cache, cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from tokenize import TokenError
from typing import IO, Any, Self
from weakref import WeakSet
from zipfile import ZipFile, ZipInfo

import numpy as np
from numpy.lib import format as npy

from tensorspecs.datasets.columns import (
    Column,
    LazyGroup,
    PythonObjects,
    Raw,
    ReadAhead,
    Tree,
    decoded,
    is_supported,
    itemsize_of,
    require_size,
)
from tensorspecs.datasets.coverage import DataError
from tensorspecs.datasets.formats.disk import OpenFiles, first_bytes, open_zip, zip_names
from tensorspecs.datasets.formats.source import ArraySource

#: How much of each run of an array in Fortran order is read at least.
RUN_BYTES = 2**13
#: How much of such an array is mapped at a time, since all that is mapped may become resident.
MAPPED_BYTES = 2**22


class NpyFile(ArraySource):
    """One array without a name."""

    @classmethod
    def detect(cls, path: Path) -> Self | None:
        if first_bytes(path).startswith(npy.MAGIC_PREFIX):
            return cls(path)
        return None

    def open(self, files: OpenFiles) -> Tree:
        stream = files.enter_context(files.watch(self.path).open("rb"))
        return _array_in(stream, self.path.stat().st_size)


def _array_in(stream: IO[bytes], size: int) -> Column:
    """The array that fills a stream of `size` bytes."""
    try:
        if npy.read_magic(stream) == (1, 0):
            shape, fortran, dtype = npy.read_array_header_1_0(stream)
        else:
            shape, fortran, dtype = npy.read_array_header_2_0(stream)
    except (ValueError, SyntaxError, TypeError, TokenError):  # NumPy parses it as Python
        raise DataError("has no valid .npy header") from None
    if dtype.hasobject:
        return PythonObjects("holds Python objects, which are never unpickled", shape)
    if not is_supported(dtype):
        return PythonObjects(f"has the dtype {dtype}, which no spec has", shape)
    offset = stream.tell()
    require_size(size, offset + math.prod(shape) * dtype.itemsize)
    kind = Raw
    if fortran and len(shape) > 1 and 0 not in shape:
        kind = Fortran
    return kind(lambda: nullcontext(stream), offset, dtype, shape, itemsize_of(dtype))


class Fortran(Raw):
    """An array in Fortran order: each element of a row has a run with its value in all rows."""

    dtype: np.dtype[Any]

    @cached_property
    def _ahead(self) -> ReadAhead:
        return ReadAhead(self, RUN_BYTES // self.dtype.itemsize, WeakSet())

    def read(self, start: int, stop: int) -> Any:
        return decoded(self._ahead.slice(self._fetch, start, stop))

    def _fetch(self, rows: slice) -> Any:
        length, width = self.shape[0], math.prod(self.shape[1:])
        run_bytes = length * self.dtype.itemsize
        step = max(MAPPED_BYTES // run_bytes, 1)
        data = np.empty((width, rows.stop - rows.start), self.dtype)
        with self.open_stream() as stream:
            for first in range(0, width, step):
                runs, offset = data[first : first + step], self.offset + first * run_bytes
                runs[:] = np.memmap(stream, self.dtype, "r", offset, (len(runs), length))[:, rows]
        return data.T.reshape((-1, *self.shape[1:]), order="F")


class NpzFile(ArraySource):
    """Arrays by name. Each is read front to back, so that its checksum is verified."""

    seekable = False

    @classmethod
    def detect(cls, path: Path) -> Self | None:
        if any(name.endswith(".npy") for name in zip_names(path)):
            return cls(path)
        return None

    def open(self, files: OpenFiles) -> Tree:
        archive = open_zip(self.path, files)
        return LazyGroup(
            (member.filename.removesuffix(".npy"), partial(_member, archive, member, files))
            for member in archive.infolist()
            if member.filename.endswith(".npy")
        )


def _member(archive: ZipFile, member: ZipInfo, files: OpenFiles) -> Column:
    @cache
    def unpacked() -> Path:
        path = Path(files.enter_context(TemporaryDirectory()), "array.npy")
        with archive.open(member) as packed, path.open("wb") as copy:
            shutil.copyfileobj(packed, copy)
        return path

    column = _array_in(files.enter_context(archive.open(member)), member.file_size)
    if isinstance(column, Fortran):  # its rows cannot be read front to back
        column.open_stream = lambda: unpacked().open("rb")
    return column
