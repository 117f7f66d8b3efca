"""Parquet files, of which each column is streamed by itself."""

import bisect
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any, Self
from urllib.parse import unquote

import numpy as np

from tensorspecs.core.errors import Key
from tensorspecs.core.optional import require
from tensorspecs.core.shapes import Shape
from tensorspecs.datasets.columns import (
    STRING_BYTES,
    Column,
    LazyGroup,
    PythonObjects,
    Tree,
    converted,
    decoded,
    in_memory,
)
from tensorspecs.datasets.coverage import Boundaries, DataError
from tensorspecs.datasets.formats.boundaries import by_numbers
from tensorspecs.datasets.formats.disk import OpenFiles, first_bytes
from tensorspecs.datasets.formats.images import image_column
from tensorspecs.datasets.formats.source import ArraySource
from tensorspecs.files.paths import other_format

EXTRA = "parquet"
MAGIC = b"PAR1"
#: How much of a column's stored bytes is held at a time, however large its row groups are.
BUFFER_BYTES = 2**20
#: At least this many rows are decoded at a time, so that skipping to a row is quick.
MIN_ROWS = 64
#: How WAV, FLAC, Ogg, MP3 and MP4 begin, which Hugging Face stores in the fields of an image.
SOUND_OR_VIDEO = re.compile(rb"RIFF|fLaC|OggS|ID3|\xff[\xe0-\xff]|....ftyp", re.DOTALL)


@dataclass(frozen=True)
class ParquetFile(ArraySource):
    """Columns of numbers, strings or images, lists of one length, and structs of these."""

    #: The folders in which it lies. One named `task=pick` stands for a column, as in Hive.
    folders: tuple[str, ...] = ()

    @classmethod
    def detect(cls, path: Path) -> Self | None:
        if first_bytes(path).startswith(MAGIC):
            return cls(path)
        return None

    def found_in(self, folders: tuple[str, ...]) -> Self:
        return replace(self, folders=folders)

    def open(self, files: OpenFiles) -> Tree:
        table = Table(files.watch(self.path), files)
        arrays = dict(table.tree())
        for name, is_column, text in (unquote(folder).partition("=") for folder in self.folders):
            if is_column:
                value = int(text) if re.fullmatch(r"-?[0-9]{1,18}", text) else text
                arrays.setdefault(name, in_memory(np.broadcast_to(value, len(table))))
        return arrays

    def boundaries(self, arrays: Tree) -> Boundaries | None:
        return by_numbers(arrays)


def open_parquet(path: Path, files: OpenFiles) -> Any:
    """The file as pyarrow reads it."""
    arrow, parquet = require("pyarrow", EXTRA), require("pyarrow.parquet", EXTRA)
    if not path.is_file():
        raise DataError("is missing")
    try:
        return files.enter_context(
            parquet.ParquetFile(
                path, buffer_size=BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
            )
        )
    except (arrow.ArrowException, OSError) as error:
        if getattr(error, "errno", None):  # a permission rather than the contents
            raise
        start = first_bytes(path)
        if not start.startswith(MAGIC) and (name := other_format(start)):
            raise DataError(f"is {name}") from None
        raise DataError("is a truncated or damaged Parquet file") from None


class Table:
    """An open Parquet file."""

    def __init__(self, path: Path, files: OpenFiles) -> None:
        self.file = open_parquet(path, files)
        metadata = self.file.metadata
        groups = [metadata.row_group(i) for i in range(metadata.num_row_groups)]
        #: The first row of each row group, and then the number of rows.
        self.starts = list(accumulate((group.num_rows for group in groups), initial=0))
        if self.starts[-1] != metadata.num_rows or any(group.num_rows < 0 for group in groups):
            raise DataError("is a damaged Parquet file: its counts of rows disagree")

    def __len__(self) -> int:
        return self.starts[-1]

    def tree(self) -> LazyGroup:
        """The columns."""
        return self._group(self.file.schema_arrow, ())

    def stream(self, key: Key, first_group: int, rows: int) -> Iterator[Any]:
        """One column from a row group on, as Arrow arrays of about `rows` rows."""
        groups = range(first_group, len(self.starts) - 1)
        for batch in self.file.iter_batches(rows, groups, [".".join(key)], use_threads=False):
            array = batch.column(key[0])
            for inner in key[1:]:
                array = array.flatten()[array.type.get_field_index(inner)]
            yield getattr(array, "storage", array)

    def _group(self, fields: Any, key: Key) -> LazyGroup:
        return LazyGroup(
            (field.name, partial(self._member, field.type, (*key, field.name))) for field in fields
        )

    def _member(self, kind: Any, key: Key) -> Tree:
        types = require("pyarrow", EXTRA).types
        if not types.is_struct(kind):
            stream = _Stream(self, key)
            return arrow_column(kind, len(self), stream.take, stream.first)
        if {field.name for field in kind} != {"bytes", "path"} or not len(self):
            return self._group(kind, key)
        stream = _Stream(self, (*key, "bytes"))  # an image, as Hugging Face's datasets stores it

        first = stream.first()[0].as_py()
        if isinstance(first, bytes) and SOUND_OR_VIDEO.match(first):
            return PythonObjects("holds sounds or videos", (len(self),))

        def fetch(rows: slice) -> Any:
            return stream.take(rows.start, rows.stop).to_pylist()

        return image_column(fetch, len(self), first, EXTRA)


class _Stream:
    """The rows of one column as Arrow arrays. Reading on from the last row costs no seek."""

    def __init__(self, table: Table, key: Key) -> None:
        self._table, self._key = table, key
        self._arrays: Iterator[Any] | None = None
        self._rest: Any = ()
        self._row = 0

    def first(self) -> Any:
        array = self.take(0, 1)
        self._arrays = None  # it would go on in batches of too few rows
        return array

    def take(self, start: int, stop: int) -> Any:
        arrow = require("pyarrow", EXTRA)
        arrays, self._arrays = self._arrays, None  # after a failure, the next read starts anew
        if arrays is None or start != self._row:
            group = bisect.bisect_right(self._table.starts, start) - 1
            arrays = self._table.stream(self._key, group, max(stop - start, MIN_ROWS))
            self._row, self._rest = self._table.starts[group], ()
        parts = []
        try:
            while self._row < stop:
                if not len(self._rest):
                    self._rest = next(arrays)
                part, self._rest = self._rest[: stop - self._row], self._rest[stop - self._row :]
                if self._row + len(part) > start:
                    parts.append(part[max(start - self._row, 0) :])
                self._row += len(part)
        except (arrow.ArrowException, OSError, StopIteration):
            raise DataError("is damaged, fails its checksum or has an unknown codec") from None
        self._arrays = arrays
        if len(parts) == 1:
            return parts[0]
        return arrow.concat_arrays(parts)


def in_arrow(array: Any) -> Column:
    """A column of a table that is in memory."""
    array = array.combine_chunks()
    stored = getattr(array, "storage", array)
    return arrow_column(array.type, len(array), lambda a, b: stored[a:b], lambda: stored)


def arrow_column(
    kind: Any, length: int, take: Callable[[int, int], Any], first: Callable[[], Any]
) -> Column:
    """Numbers, strings or lists of one size, given functions for Arrow arrays of their rows."""
    types = require("pyarrow", EXTRA).types
    if getattr(kind, "extension_name", None) == "arrow.fixed_shape_tensor":
        flat = arrow_column(kind.storage_type, length, take, first)
        stored, order = kind.shape, kind.permutation or range(len(kind.shape))
        dims, shape = [0, *(dim + 1 for dim in order)], tuple(stored[dim] for dim in order)
        return converted(flat, lambda x: x.reshape(len(x), *stored).permute(dims), shape)
    kind, sizes = getattr(kind, "storage_type", kind), []
    while types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        sizes.append(getattr(kind, "list_size", None))
        kind = kind.value_type
    if types.is_dictionary(kind):
        kind = kind.value_type
    if types.is_string(kind) or types.is_large_string(kind) or types.is_string_view(kind):
        itemsize = STRING_BYTES
    elif types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind):
        itemsize = max(kind.bit_width // 8, 1)
    else:
        return PythonObjects(f"has the type {kind}, which no spec has", (length,))
    if None in sizes and length:
        array = first()
        for dim in range(len(sizes)):
            sizes[dim] = len(array[:1].flatten())
            array = array.flatten()
    return _Values(take, (length, *(size or 0 for size in sizes)), itemsize)


class _Values(Column):
    """Numbers or strings. The last rows are remembered, as two checks may ask for them."""

    def __init__(self, take: Callable[[int, int], Any], shape: Shape, itemsize: int) -> None:
        self.shape, self.itemsize, self._take = shape, itemsize, take
        self._last: tuple[range, Any] = (range(0), None)

    def read(self, start: int, stop: int) -> Any:
        if self._last[1] is None or self._last[0] != range(start, stop):
            values = self._flat(self._take(start, stop))
            values = decoded(values.reshape(self.shape_of_rows(start, stop)))
            self._last = range(start, stop), values
        return self._last[1]

    def _flat(self, array: Any) -> Any:
        for size in self.shape[1:]:
            if array.null_count:
                raise DataError("has null values")
            if hasattr(array, "offsets") and (np.diff(array.offsets.to_numpy()) != size).any():
                raise DataError("has lists of different lengths, which no tensor has")
            array = array.flatten()
        # pandas stores NaN as null, and NumPy is given NaN for it.
        if array.null_count and not require("pyarrow", EXTRA).types.is_floating(array.type):
            raise DataError("has null values")
        values = array.to_numpy(zero_copy_only=False)
        if values.flags.writeable or not len(values) or hasattr(array, "dictionary"):
            return values
        # Torch wants memory that can be written to. This view of the same values spares a copy.
        return np.frombuffer(
            array.buffers()[1], values.dtype, len(array), array.offset * values.itemsize
        )
