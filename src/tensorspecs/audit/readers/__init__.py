"""The formats in which datasets come."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from tensorspecs.audit.readers import hdf5, memmap, numpy_files, torch_files
from tensorspecs.audit.readers.columns import DataError, Tree
from tensorspecs.files import LoadError

_BY_SUFFIX: dict[str, Callable[[Path, ExitStack], Tree]] = {
    ".npy": numpy_files.open_npy,
    ".npz": numpy_files.open_npz,
    ".safetensors": torch_files.open_safetensors,
    ".pt": torch_files.open_pt,
    ".pth": torch_files.open_pt,
    ".h5": hdf5.open_hdf5,
    ".hdf5": hdf5.open_hdf5,
}


def open_arrays(path: Path, stack: ExitStack) -> Tree:
    """The arrays of a source that has no episodes, good until the stack closes."""
    size = path.stat().st_size
    if path.is_dir():
        if not (path / memmap.META).exists():
            raise DataError(
                "is neither a Minari dataset nor a TensorDict memmap folder; "
                "to check the files in it, list them"
            )
        return memmap.open_memmap(path, stack)
    opener = _BY_SUFFIX.get(path.suffix.lower())
    if opener is None:
        raise DataError(f"is of no known format; the suffixes are {', '.join(_BY_SUFFIX)}")
    if not size:
        raise DataError("is empty")
    return opener(path, stack)


def is_seekable(path: Path) -> bool:
    """Whether reading can start at any row at no cost."""
    return path.suffix.lower() != ".npz"


def why(error: BaseException) -> str:
    """The cause of a failed read, on one line."""
    text = " ".join(str(error).split())
    if isinstance(error, DataError | LoadError | ImportError):
        return text
    if isinstance(error, FileNotFoundError):
        return "does not exist"
    if isinstance(error, OSError) and error.errno:
        return f"cannot be read: {os.strerror(error.errno)}"
    return f"cannot be read: {type(error).__name__}: {text:.200}"
