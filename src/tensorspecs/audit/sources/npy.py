"""NumPy's .npy files. NumPy reads the header; `np.load` would read the entire array."""

import math
from contextlib import nullcontext
from pathlib import Path
from typing import IO, Self

from numpy.lib import format as npy

from tensorspecs.audit.sources.columns import (
    Column,
    DataError,
    Objects,
    Raw,
    Tree,
    is_supported,
    itemsize_of,
    require_size,
)
from tensorspecs.audit.sources.disk import OpenFiles, first_bytes
from tensorspecs.audit.sources.source import ArraySource


class NpyFile(ArraySource):
    """One array without a name."""

    @classmethod
    def detect(cls, path: Path) -> Self | None:
        return cls(path) if first_bytes(path).startswith(npy.MAGIC_PREFIX) else None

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
    except ValueError:
        raise DataError("has no valid .npy header") from None
    if dtype.hasobject:
        return Objects("holds Python objects, which are never unpickled", shape)
    if not is_supported(dtype):
        return Objects(f"has the dtype {dtype}, which no spec has", shape)
    offset = stream.tell()
    require_size(size, offset + math.prod(shape) * dtype.itemsize)
    fortran = fortran and len(shape) > 1
    return Raw(lambda: nullcontext(stream), offset, dtype, shape, itemsize_of(dtype), fortran)
