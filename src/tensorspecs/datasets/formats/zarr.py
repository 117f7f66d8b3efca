"""Zarr stores of version 2 or 3, as a folder or a zip archive.

Some of zarr's codecs run code from the data, and it reads a lost array as zeros if the metadata is
consolidated. So each array's own metadata is read here before zarr opens it.
"""

import contextlib
import json
import math
import os
import re
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, Self

import numpy as np

from tensorspecs.core.optional import require
from tensorspecs.core.spec import TensorSpec
from tensorspecs.datasets import chunks
from tensorspecs.datasets.chunks import OpenArrays
from tensorspecs.datasets.columns import (
    READ_AHEAD_BYTES,
    Broken,
    Column,
    LazyGroup,
    PythonObjects,
    ReadAhead,
    Tree,
    decoded,
    is_supported,
    itemsize_of,
    mapped,
    of_length,
)
from tensorspecs.datasets.coverage import Boundaries, DataError, parsing
from tensorspecs.datasets.formats.disk import OpenFiles, zip_names
from tensorspecs.datasets.formats.source import ArraySource, Part, Source
from tensorspecs.datasets.keys import has_any_group

MARKERS = (".zarray", "zarr.json", ".zgroup")
CHUNK_FILE = re.compile(r"c|(c\.)?\d+(\.\d+)*")
STORE_FILE = re.compile("|".join([CHUNK_FILE.pattern, *map(re.escape, MARKERS)]))
#: The codecs that only turn bytes into numbers or strings.
CODECS = {
    *("blosc", "bz2", "gzip", "lz4", "lzma", "zlib", "zstd"),
    *("adler32", "crc32", "crc32c", "fletcher32"),
    *("astype", "bitround", "delta", "fixedscaleoffset", "packbits", "quantize", "shuffle"),
    *("bytes", "transpose", "vlen-utf8"),
}
#: A shape is taken for damaged if under 1% of its chunks are written, and more than this is not.
MAX_UNWRITTEN_CHUNKS, MAX_UNWRITTEN_BYTES = 10_000, 2**32
ENDS = "meta/episode_ends"


@dataclass(frozen=True)
class ZarrStore(ArraySource):
    """Groups and arrays."""

    #: Where the store begins in a zip archive.
    root: PurePosixPath

    @classmethod
    def detect(cls, path: Path) -> Self | None:
        if any((path / name).is_file() for name in MARKERS):
            return cls(path, PurePosixPath())
        roots = [
            name.parent for name in map(PurePosixPath, zip_names(path)) if name.name in MARKERS
        ]
        if not roots:
            return None
        return cls(path, PurePosixPath(os.path.commonpath(roots)))

    def open(self, files: OpenFiles) -> Tree:
        return _Store(self.path, files).tree(self.root)


class _Store:
    """The files of a store, by their paths inside it."""

    def __init__(self, path: Path, files: OpenFiles) -> None:
        storage = require("zarr.storage", "zarr")
        self.files = files
        self._listed: set[PurePosixPath] = set()
        self._root: Path | zipfile.Path = files.watch(path)
        if path.is_dir():
            self.zarr_store = storage.LocalStore(path, read_only=True)
        else:
            self._root = zipfile.Path(files.enter_context(zipfile.ZipFile(path)))
            self.zarr_store = storage.ZipStore(path, mode="r")
            files.callback(self._close)

    def _close(self) -> None:
        with contextlib.suppress(AttributeError):  # zarr's error if it never opened the archive
            self.zarr_store.close()

    def _at(self, name: PurePosixPath) -> Path | zipfile.Path:
        return self._root.joinpath(*name.parts) if name.parts else self._root

    def has(self, name: PurePosixPath) -> bool:
        return self._at(name).is_file()

    def _metadata(self, folder: PurePosixPath) -> dict[str, Any]:
        name = next((folder / name for name in MARKERS if self.has(folder / name)), None)
        if name is None:
            raise DataError("has lost its zarr metadata")
        if isinstance(self._root, Path):
            self.files.watch(self._root / folder)  # zarr replaces a chunk, which shows here
            self.files.watch(self._root / name)
        text = self._at(name).read_bytes()
        try:
            metadata: dict[str, Any] = json.loads(text)
            version = metadata["zarr_format"]
        except (ValueError, TypeError, KeyError, RecursionError):
            raise DataError(f"has a damaged {name.name}, so it is no zarr store") from None
        is_array = name.name == ".zarray" or metadata.get("node_type") == "array"
        if is_array != ("shape" in metadata):
            raise DataError(f"has a damaged {name.name}")  # an array must not pass for a group
        if version not in (2, 3):
            raise DataError(f"has the zarr format {version!r:.20}, and only 2 and 3 are known")
        return metadata

    def tree(self, folder: PurePosixPath) -> Tree:
        if folder.parts and not self._at(folder).exists():
            raise DataError("is lost, though the consolidated metadata lists it")
        if not any(STORE_FILE.fullmatch(file) for file in self.files_in(folder)):
            return PythonObjects("is a folder of other files")
        metadata = self._metadata(folder)
        if "shape" not in metadata:
            names = {inner.name for inner in self._at(folder).iterdir() if inner.is_dir()}
            names |= self._consolidated(folder, metadata)
            shown = sorted(name for name in names if not name.startswith("."))
            return LazyGroup((name, partial(self.tree, folder / name)) for name in shown)
        with parsing("description of a zarr array"):
            return self._array(folder, metadata)

    @parsing("list of consolidated metadata")
    def _consolidated(self, folder: PurePosixPath, metadata: dict[str, Any]) -> set[str]:
        """The members of a group that zarr would list from the metadata of a group above it."""
        listed = list((metadata.get("consolidated_metadata") or {}).get("metadata", ()))
        if self.has(folder / ".zmetadata"):
            listed += json.loads(self._at(folder / ".zmetadata").read_bytes())["metadata"]
        self._listed.update(folder / name for name in listed)
        return {
            path.relative_to(folder).parts[0] for path in self._listed if folder in path.parents
        }

    def _array(self, folder: PurePosixPath, metadata: dict[str, Any]) -> Column:
        _require_known_codecs(metadata)
        if 0 in metadata.get("chunks", ()) and 0 not in metadata["shape"]:
            raise ValueError("a chunk size of 0")  # which recent zarr replaces by one of its own
        path, version = "/".join(folder.parts), metadata["zarr_format"]
        array = require("zarr", "zarr").open_array(
            self.zarr_store, path=path, mode="r", zarr_format=version
        )
        if array.dtype.kind not in "OT" and not is_supported(array.dtype):
            return PythonObjects(f"has the dtype {array.dtype}, which no spec has", array.shape)
        return _Array(array, self, folder)

    def files_in(self, folder: PurePosixPath) -> Iterator[str]:
        """The names of the files in a folder and below it."""
        for inner in self._at(folder).iterdir():
            if inner.is_dir():
                yield from self.files_in(folder / inner.name)
            else:
                yield inner.name


def _require_known_codecs(metadata: dict[str, Any]) -> None:
    codecs = [metadata.get("compressor")]
    for field in ("filters", "codecs", "index_codecs"):
        codecs += metadata.get(field) or ()
    for codec in filter(None, codecs):
        name = str(codec.get("id", codec.get("name")))
        if name == "sharding_indexed":
            _require_known_codecs(codec["configuration"])
        elif name.removeprefix("numcodecs.") not in CODECS:
            raise DataError(f"has the unknown codec {name!r:.40}")


class _Array(Column):
    def __init__(self, array: Any, store: _Store, folder: PurePosixPath) -> None:
        self.shape, self.itemsize = tuple(array.shape), itemsize_of(array.dtype)
        self._array, self._ahead = array, None
        if not self.has_values:
            return
        if self.shape:
            self._ahead = ReadAhead(self, array.chunks[0], store.files.reading_ahead)
        block = array.shards or array.chunks
        needed = math.prod(-(-size // n) for size, n in zip(self.shape, block, strict=True))
        written = sum(1 for name in store.files_in(folder) if CHUNK_FILE.fullmatch(name))
        if (unwritten := needed - written) > 0:
            is_many = unwritten > MAX_UNWRITTEN_CHUNKS or array.nbytes > MAX_UNWRITTEN_BYTES
            if is_many and needed > 100 * written:  # filling them in would take for ever
                raise DataError(f"has the shape {self.shape}, but lacks {unwritten:,} chunks of it")
            self.note = (
                f"has no file for {unwritten:,} of {needed:,} chunks, "
                f"which are read as its fill value {array.fill_value}"
            )
        if self.row_bytes > READ_AHEAD_BYTES:
            self._fetch((0,) * len(self.shape))  # fails unless the chunk has the stated size

    def read(self, start: int, stop: int) -> Any:
        if self._ahead is None:
            return decoded(self._fetch(slice(start, stop) if self.shape else ()))
        return decoded(self._ahead.slice(self._fetch, start, stop))

    def _fetch(self, rows: Any) -> Any:
        try:
            return self._array[rows]
        except Exception:  # each codec has its own errors
            raise DataError("has a chunk that is damaged or fails its checksum") from None


class DiffusionPolicyStore(ZarrStore):
    """Diffusion Policy's episodes, end to end in the arrays of `data`, and where each ends."""

    @classmethod
    def detect(cls, path: Path) -> Self | None:
        store = super().detect(path)
        if store is None or (path / ENDS).is_dir():
            return store
        if any(name.startswith(f"{store.root / ENDS}/") for name in zip_names(path)):
            return store
        return None

    def as_described_by(self, spec: TensorSpec) -> Source:
        if has_any_group(spec, ("data", "meta")):
            return ZarrStore(self.path, self.root)
        return self

    def open(self, files: OpenFiles) -> Tree:
        return self._open(files)[0]

    def read(self, files: OpenFiles, part: Part) -> Iterator[OpenArrays]:
        assert isinstance(part.numbers, range)
        arrays, boundaries = self._open(files)
        yield OpenArrays(arrays, part.numbers, boundaries=boundaries)

    def _open(self, files: OpenFiles) -> tuple[Tree, Boundaries]:
        root = super().open(files)
        data, meta = _member(root, "data"), _member(root, "meta")
        ends = chunks.read_all({ENDS: _member(meta, "episode_ends")})[ENDS].numpy()
        if ends.ndim != 1 or ends.dtype.kind not in "iu":
            raise DataError(f"has a {ENDS} that is no list of integers")
        starts = np.concatenate([[0], ends.astype(np.int64)])
        if (np.diff(starts) < 0).any():
            raise DataError(f"has a {ENDS} that goes back")
        boundaries = Boundaries.of(starts, range(len(ends)))
        rows = int(starts[-1])
        return mapped(data, lambda _, column: of_length(column, rows, f"{ENDS} says")), boundaries


def _member(group: Tree, name: str) -> Tree:
    if isinstance(group, Broken):
        return group
    if isinstance(group, Column) or name not in group:
        raise DataError(f"has no {name}")
    return group[name]
