"""NumPy's .npy and .npz files. NumPy reads the headers; `np.load` would read whole arrays."""

import math
import shutil
import tempfile
import zipfile
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import IO

from numpy.lib import format as npy

from tensorspecs.audit.readers.columns import (
    Broken,
    Column,
    DataError,
    Objects,
    Raw,
    Tree,
    is_supported,
    width,
)


def open_npy(path: Path, stack: ExitStack) -> Tree:
    """The one array of a .npy file."""
    stream = stack.enter_context(path.open("rb"))
    return _array(stream, path.stat().st_size, lambda: stream)


def open_npz(path: Path, stack: ExitStack) -> Tree:
    """The arrays of a .npz file, which are read front to back so that their checksums count."""
    if not zipfile.is_zipfile(path):
        raise DataError("is truncated, or is no .npz file")
    archive = stack.enter_context(zipfile.ZipFile(path))

    def member(info: zipfile.ZipInfo) -> Column:
        stream = stack.enter_context(archive.open(info))

        @cache
        def unpacked() -> IO[bytes]:
            copy = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            stream.seek(0)
            shutil.copyfileobj(stream, copy)
            return copy

        try:
            return _array(stream, info.file_size, unpacked)
        except DataError as error:
            return Broken((), 0, str(error))

    arrays = [info for info in archive.infolist() if info.filename.endswith(".npy")]
    return {info.filename.removesuffix(".npy"): member(info) for info in arrays}


def _array(stream: IO[bytes], size: int, seekable: Callable[[], IO[bytes]]) -> Column:
    """The array in a stream of `size` bytes. Fortran order needs the same bytes `seekable`."""
    try:
        first = npy.read_magic(stream) == (1, 0)
        header = (npy.read_array_header_1_0 if first else npy.read_array_header_2_0)(stream)
    except ValueError:
        raise DataError("has no valid .npy header") from None
    (shape, fortran, dtype), offset = header, stream.tell()
    if dtype.hasobject:
        return Objects(shape, 0, "holds Python objects, which are never unpickled")
    if not is_supported(dtype):
        return Objects(shape, 0, f"has the dtype {dtype}, which no spec has")
    needed = offset + math.prod(shape) * dtype.itemsize
    if size < needed:
        raise DataError(f"is truncated: it has {size} of {needed} bytes")
    fortran = fortran and len(shape) > 1
    return Raw(shape, width(dtype), seekable if fortran else lambda: stream, offset, dtype, fortran)
