"""The formats in which datasets come. A new one is a file with a `Source`, and a line here."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from tensorspecs.audit.sources.columns import DataError
from tensorspecs.audit.sources.hdf5 import Hdf5File
from tensorspecs.audit.sources.memmap import MemmapFolder
from tensorspecs.audit.sources.minari import Minari
from tensorspecs.audit.sources.npy import NpyFile
from tensorspecs.audit.sources.npz import NpzFile
from tensorspecs.audit.sources.pt import PtFile
from tensorspecs.audit.sources.refusals import refusal
from tensorspecs.audit.sources.replay_buffer import ReplayStorage
from tensorspecs.audit.sources.safetensors import SafetensorsFile
from tensorspecs.audit.sources.source import Source

#: The first that recognises a path reads it, so a layout comes before the format that it lies in.
SOURCES: tuple[type[Source], ...] = (
    ReplayStorage,
    MemmapFolder,
    Minari,
    NpyFile,
    NpzFile,
    PtFile,
    SafetensorsFile,
    Hdf5File,
)


def find_source(name: str) -> Source:
    """The source at a path, or a `DataError` that says what lies there instead."""
    path = Path(os.path.expanduser(name)).absolute()  # a worker may have another working directory
    size = path.stat().st_size
    if not path.is_dir():
        if not path.is_file():
            raise DataError("is a pipe or a device; save the data to a file")
        if size == 0:
            raise DataError("is empty")
    for kind in SOURCES:
        source = kind.detect(path)
        if source is not None:
            return source
    raise DataError(refusal(path))


def as_paths(given: Any) -> list[str]:
    """One path or several as a list."""
    paths = [given]
    if isinstance(given, Iterable) and not isinstance(given, str | Mapping):
        paths = list(given)
    if not paths:
        raise ValueError("the list of files is empty; did a pattern match nothing?")
    if not all(isinstance(path, str | os.PathLike) for path in paths):
        raise TypeError(
            f"expected a path or a list of paths, got a {type(given).__name__}; "
            "spec.check takes data that is in memory"
        )
    return [os.fspath(path) for path in paths]
