"""Zarr stores of version 2 or 3, as a folder or a zip archive.

Zarr makes up a fill value for a chunk that is lost, and some of its codecs run code from the data.
So each array's metadata is read here before zarr opens it, and each chunk is looked for.
"""

import contextlib
import itertools
import json
import math
import os
import zipfile
from collections.abc import Iterable, Iterator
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
)
from tensorspecs.datasets.coverage import Boundaries, DataError, parsing
from tensorspecs.datasets.formats.disk import OpenFiles, zip_names
from tensorspecs.datasets.formats.source import ArraySource, Part, Source
from tensorspecs.datasets.keys import has_any_group

MARKERS = (".zarray", "zarr.json", ".zgroup")
#: The codecs that only turn bytes into numbers or strings.
CODECS = {
    *("blosc", "bz2", "gzip", "lz4", "lzma", "zlib", "zstd"),
    *("adler32", "crc32", "crc32c", "fletcher32"),
    *("astype", "bitround", "delta", "fixedscaleoffset", "packbits", "quantize", "shuffle"),
    *("bytes", "transpose", "vlen-utf8"),
}
#: An array that lacks more chunks than this is unread as a whole.
MAX_LOST_CHUNKS = 1000
LOST_CHUNK = "lacks a chunk: it is lost, or held only the fill value and was never written"
ENDS = "meta/episode_ends"


@dataclass(frozen=True)
class ZarrStore(ArraySource):
    """Groups and arrays."""

    #: Where the store begins in a zip archive.
    root: PurePosixPath

    needs_spec = False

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
        self._files = files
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
            self._files.watch(self._root / folder)  # zarr replaces a chunk, which shows here
            self._files.watch(self._root / name)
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
        metadata = self._metadata(folder)
        if "shape" not in metadata:
            names = sorted(inner.name for inner in self._at(folder).iterdir() if inner.is_dir())
            names = [name for name in names if not name.startswith(".")]
            return LazyGroup((name, partial(self.tree, folder / name)) for name in names)
        with parsing("description of a zarr array"):
            return self._array(folder, metadata)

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

    def count_files(self, folder: PurePosixPath) -> int:
        """At least as many as the files in a folder and below it."""
        if isinstance(self._root, Path):
            return sum(len(names) for _, _, names in os.walk(self._root / folder))
        return len(self._root.root.namelist())


def _require_known_codecs(metadata: dict[str, Any]) -> None:
    filters = metadata.get("filters") or ()
    for codec in filter(None, [metadata.get("compressor"), *filters, *metadata.get("codecs", ())]):
        name = str(codec.get("id", codec.get("name")))
        if name == "sharding_indexed":
            raise DataError("is sharded, so its lost chunks cannot be told")
        if name.removeprefix("numcodecs.") not in CODECS:
            raise DataError(f"has the unknown codec {name!r:.40}")


class _Array(Column):
    def __init__(self, array: Any, store: _Store, folder: PurePosixPath) -> None:
        self.shape, self.itemsize = tuple(array.shape), itemsize_of(array.dtype)
        self._array, self._store, self._folder = array, store, folder
        self._ahead = None
        #: The number of chunks along each dim.
        self._grid = [-(-size // n) for size, n in zip(self.shape, array.chunks, strict=True)]
        if self.shape:
            self._ahead = ReadAhead(self, array.chunks[0])
        if self.has_values:
            self._require_plausible_shape()

    def _require_plausible_shape(self) -> None:
        """Refuse a damaged shape before it costs a long search for chunks, or much memory."""
        needed = math.prod(self._grid)
        if needed > MAX_LOST_CHUNKS and not self._has_chunk(tuple(n - 1 for n in self._grid)):
            lost = needed - self._store.count_files(self._folder)
            if lost > MAX_LOST_CHUNKS:
                raise DataError(f"has the shape {self.shape}, but lacks over {lost:,} chunks of it")
        if self.row_bytes > READ_AHEAD_BYTES:
            self._fetch((0,) * len(self.shape))  # fails unless the chunk has the stated size

    def gaps(self, rows: range) -> Iterable[int]:
        for first in self._lost_rows(rows):
            yield from (first, first + self._array.chunks[0])

    def _lost_rows(self, rows: range) -> Iterator[int]:
        """The first row of each layer of chunks that lacks one."""
        height, across = self._array.chunks[0], [range(n) for n in self._grid[1:]]
        if not self.has_values:
            return
        for layer in range(rows.start // height, -(-rows.stop // height)):
            if not all(map(self._has_chunk, itertools.product([layer], *across))):
                yield layer * height

    def _has_chunk(self, index: tuple[int, ...]) -> bool:
        return self._store.has(self._folder / self._array.metadata.encode_chunk_key(index))

    def read(self, start: int, stop: int) -> Any:
        if self._ahead is None:
            if not self._has_chunk(()):
                raise DataError(LOST_CHUNK)
            return decoded(self._fetch(()))
        if next(self._lost_rows(range(start, stop)), None) is not None:
            raise DataError(LOST_CHUNK)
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
        boundaries = Boundaries(starts, np.arange(len(ends)), np.zeros(len(ends), np.int64))
        return mapped(data, lambda _, column: _of_length(column, int(starts[-1]))), boundaries


def _member(group: Tree, name: str) -> Tree:
    if isinstance(group, Broken):
        return group
    if isinstance(group, Column) or name not in group:
        raise DataError(f"has no {name}")
    return group[name]


def _of_length(column: Column, rows: int) -> Column:
    if column.shape and column.shape[0] != rows:
        return Broken(f"has {column.shape[0]} rows, but {ENDS} says {rows}")
    return column
