"""NumPy's .npy files. NumPy reads the header; `np.load` would read the entire array."""

import math
from contextlib import nullcontext
from functools import cached_property
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any, Self

import numpy as np
from numpy.lib import format as npy

from tensorspecs.datasets.errors import DataError
from tensorspecs.datasets.formats.columns import (
    Column,
    Objects,
    Raw,
    ReadAhead,
    Tree,
    decoded,
    fill,
    is_supported,
    itemsize_of,
    require_size,
)
from tensorspecs.datasets.formats.disk import OpenFiles, first_bytes
from tensorspecs.datasets.formats.source import ArraySource

#: Reading this much costs about as much as a seek.
SEEK_BYTES = 2**13
#: How much of an array in Fortran order is transposed at a time, within the CPU's cache.
TILE_BYTES = 2**18


class NpyFile(ArraySource):
    """One array without a name."""

    @classmethod
    def detect(cls, path: Path) -> Self | None:
        if first_bytes(path).startswith(npy.MAGIC_PREFIX):
            return cls(path)
        return None

    def open(self, files: OpenFiles) -> Tree:
        stream = files.enter_context(files.watch(self.path).open("rb"))
        return array_in(stream, self.path.stat().st_size)


def array_in(stream: IO[bytes], size: int) -> Column:
    """The array that fills a stream of `size` bytes."""
    try:
        if npy.read_magic(stream) == (1, 0):
            shape, fortran, dtype = npy.read_array_header_1_0(stream)
        else:
            shape, fortran, dtype = npy.read_array_header_2_0(stream)
    except (ValueError, SyntaxError, TypeError, TokenError):  # NumPy parses it as Python
        raise DataError("has no valid .npy header") from None
    if dtype.hasobject:
        return Objects("holds Python objects, which are never unpickled", shape)
    if not is_supported(dtype):
        return Objects(f"has the dtype {dtype}, which no spec has", shape)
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
        return ReadAhead(self, SEEK_BYTES // self.dtype.itemsize)

    def read(self, start: int, stop: int) -> Any:
        return decoded(self._ahead.slice(self._fetch, start, stop))

    def _fetch(self, rows: slice) -> Any:
        length, size = self.shape[0], self.dtype.itemsize
        count, width = rows.stop - rows.start, math.prod(self.shape[1:])
        # If little lies between the wanted parts of the runs, many runs are read at once.
        runs_per_read = 1
        if (length - count) * size <= SEEK_BYTES:
            runs_per_read = max(TILE_BYTES // (length * size), 1)
        if runs_per_read > 1:
            tile = np.empty((runs_per_read, length), self.dtype)
            data = np.empty((count, width), self.dtype, order="C")
        else:
            tile = np.empty((1, count), self.dtype)
            data = np.empty((count, width), self.dtype, order="F")
        with self.open_stream() as stream:
            for first in range(0, width, runs_per_read):
                runs = tile[: width - first]
                wanted = runs.reshape(-1)[: (len(runs) - 1) * length + count]
                offset = self.offset + (first * length + rows.start) * size
                fill(wanted.view(np.uint8), stream, offset)
                data[:, first : first + len(runs)] = runs[:, :count].T
        return data.reshape((count, *self.shape[1:]), order="F")
