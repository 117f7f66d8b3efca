"""What every source gives: trees of arrays that are read a few rows at a time."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor

from tensorspecs.core.errors import Key
from tensorspecs.core.shapes import Shape
from tensorspecs.datasets.coverage import DataError
from tensorspecs.kinds.non_tensor import wrap

#: What a string counts as when rows are divided into chunks; wrapping one costs about as much.
STRING_BYTES = 4096
#: The most that is read ahead, for all arrays of a file together.
READ_AHEAD_BYTES = 2**26
STORED_TWICE = "is stored twice, perhaps under two spellings, so one would hide the other"


class Column(ABC):
    """An array in a file. Its first dim counts rows."""

    shape: Shape
    #: About how many bytes an element takes once it is read.
    itemsize: int = 0
    #: The names that the dataset has for the elements of the last dim.
    labels: tuple[str, ...] | None = None
    #: Another way to read it, for a spec that has as many dims as the rows then have.
    alternative: "Column | None" = None
    #: What deserves a look, to follow its key in a note.
    note: str | None = None

    @abstractmethod
    def read(self, start: int, stop: int) -> Any:
        """Some rows as a tensor, or an array of strings. Without dims, the single value."""

    def verify(self) -> None:  # noqa: B027
        """Raise unless all values are really stored. This may be slow, and is called only once."""

    @property
    def has_values(self) -> bool:
        """Whether reading it gives any value of the file."""
        return 0 not in self.shape

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.itemsize

    def shape_of_rows(self, start: int, stop: int) -> Shape:
        """The shape of what `read` gives."""
        if not self.shape:
            return ()
        return (stop - start, *self.shape[1:])


#: A column, or trees by name.
Tree: TypeAlias = "Column | Mapping[str, Tree]"


class LazyGroup(Mapping[str, Tree]):
    """Trees by name, each opened only when it is asked for, as a file may have very many."""

    def __init__(self, members: Iterable[tuple[str, Callable[[], Tree]]]) -> None:
        self._openers: dict[str, Callable[[], Tree]] = {}
        for name, opener in members:
            if name in self._openers:
                self._openers[name] = lambda: Broken(STORED_TWICE)
            else:
                self._openers[name] = opener

    def __getitem__(self, name: str) -> Tree:
        opener = self._openers[name]
        try:
            return opener()
        except DataError as error:
            return Broken(str(error))

    def __contains__(self, name: object) -> bool:
        return name in self._openers

    def __iter__(self) -> Iterator[str]:
        return iter(self._openers)

    def __len__(self) -> int:
        return len(self._openers)


@dataclass
class Broken(Column):
    """An entry that cannot be read, which matters only if the spec names it."""

    reason: str
    shape: Shape = ()

    def read(self, start: int, stop: int) -> Any:
        raise DataError(self.reason)

    def verify(self) -> None:
        raise DataError(self.reason)


class PythonObjects(Broken):
    """Data that is neither numbers nor strings. Only a NonTensor can describe it, unread."""


class SkippedObjects(Column):
    """Stands in for `PythonObjects` where any would do, so that they need not be loaded."""

    itemsize = 1

    def __init__(self, objects: PythonObjects) -> None:
        self.shape, self.reason = objects.shape, objects.reason

    @property
    def has_values(self) -> bool:
        return False

    def read(self, start: int, stop: int) -> Any:
        return wrap(None, self.shape_of_rows(start, stop), None)


@dataclass
class Undecoded(Column):
    """The frames of a video, whose number and size are known, but not their values."""

    shape: Shape
    dtype: torch.dtype = torch.uint8

    def read(self, start: int, stop: int) -> Any:
        return None


@dataclass
class Sliced(Column):
    """An array of which a library reads any slice of rows."""

    fetch: Callable[[Any], Any]
    shape: Shape
    itemsize: int

    def read(self, start: int, stop: int) -> Any:
        if not self.shape:
            return decoded(self.fetch(()))
        return decoded(self.fetch(slice(start, stop)))


class ReadAhead:
    """Serves short slices from one read of a block of `height` rows, where each read is costly.

    It shares `READ_AHEAD_BYTES` with its `peers`.
    """

    def __init__(self, column: Column, height: int, peers: "WeakSet[ReadAhead]") -> None:
        self._length, self._row_bytes = column.shape[0], max(column.row_bytes, 1)
        self._height, self._peers = height, peers
        self._start = 0
        self._rows: Any = ()
        peers.add(self)

    @property
    def held_bytes(self) -> int:
        return len(self._rows) * self._row_bytes

    def slice(self, fetch: Callable[[slice], Any], start: int, stop: int) -> Any:
        """Some rows of the NumPy array that `fetch` reads."""
        if not self._start <= start < self._start + len(self._rows):
            self._rows = ()  # free the old rows first
            free = READ_AHEAD_BYTES - sum(peer.held_bytes for peer in self._peers)
            end_of_block = start - start % self._height + self._height
            end = min(end_of_block, start + free // self._row_bytes, self._length)
            if end <= stop:
                return fetch(slice(start, stop))
            self._start, self._rows = start, fetch(slice(start, end))
        head = self._rows[start - self._start : stop - self._start].copy()
        if start + len(head) == stop:
            return head
        return np.concatenate([head, self.slice(fetch, start + len(head), stop)])


@dataclass
class Raw(Column):
    """Elements that lie side by side in a stream. Reading them maps nothing into memory."""

    #: Is called for each read, as a folder may have more arrays than a process may keep open.
    open_stream: Callable[[], AbstractContextManager[Any]]
    offset: int
    dtype: np.dtype[Any] | torch.dtype
    shape: Shape
    itemsize: int

    def read(self, start: int, stop: int) -> Any:
        shape, stored_size = self.shape_of_rows(start, stop), self.dtype.itemsize
        data = np.empty(math.prod(shape) * stored_size, np.uint8)
        with self.open_stream() as stream:
            offset = self.offset + start * math.prod(shape[1:]) * stored_size
            if stream.tell() != offset:
                stream.seek(offset)
            if stream.readinto(data.data) != data.size:
                raise DataError("ends early: the file is truncated")
        if isinstance(self.dtype, torch.dtype):
            return torch.from_numpy(data).view(self.dtype).view(shape)
        return decoded(data.view(self.dtype).reshape(shape))


def require_size(size: int, needed: int) -> None:
    """Raise unless a file ends just where its array does."""
    if size < needed:
        raise DataError(f"is truncated: it has {size} of {needed} bytes")
    if size > needed:
        raise DataError(
            f"has {size - needed} bytes behind its data, as when a file is saved to twice; "
            "save each array to a new path"
        )


def in_memory(array: Any) -> Column:
    """A tensor or an array that needs no reading."""
    if isinstance(array, Tensor):
        return Sliced(array.__getitem__, tuple(array.shape), array.itemsize)
    return Sliced(array.__getitem__, array.shape, itemsize_of(array.dtype))


def converted(stored: Column, convert: Callable[[Any], Any], row_shape: Shape) -> Column:
    """The column with a function applied to the rows that are read."""

    def fetch(rows: slice) -> Any:
        return convert(stored.read(rows.start, rows.stop))

    column = Sliced(fetch, (stored.shape[0], *row_shape), stored.itemsize)
    column.verify = stored.verify  # type: ignore[method-assign]
    return column


def cast(stored: Column, dtype: torch.dtype) -> Column:
    """A column of numbers in another dtype, if that is one of floats or holds its values."""

    def convert(x: Any) -> Any:
        if not isinstance(x, Tensor) or x.dtype == dtype:
            return x
        if dtype.is_floating_point or x.to(dtype).to(x.dtype).equal(x):
            return x.to(dtype)
        return x

    return converted(stored, convert, stored.shape[1:])


def of_length(column: Column, rows: int, why: str) -> Column:
    """The column, provided that it has so many rows or is a single value."""
    if column.shape and column.shape[0] != rows:
        return Broken(f"has {column.shape[0]} rows, but {why} {rows}")
    return column


def reshaped(stored: Column, row_shape: Shape) -> Column:
    """The column with the elements of each row in another shape."""
    return converted(stored, lambda x: x.reshape(len(x), *row_shape), row_shape)


def is_supported(dtype: np.dtype[Any]) -> bool:
    """Whether torch has the dtype, or it is one of strings."""
    if dtype.kind in "SU":
        return dtype.itemsize > 0
    return dtype.kind in "biuf" and dtype.itemsize <= 8


def itemsize_of(dtype: np.dtype[Any]) -> int:
    """What an element of the dtype counts as in memory."""
    if dtype.kind in "SUOT":
        return STRING_BYTES
    return dtype.itemsize


def decoded(data: Any) -> Any:
    """Numbers as a tensor of the stored dtype in native order; strings as an array of `str`."""
    if isinstance(data, Tensor):
        return data
    array = np.asarray(data)
    if array.dtype.kind in "SUOT":
        items = array.ravel().tolist()
        texts = [x.decode(errors="surrogateescape") if isinstance(x, bytes) else x for x in items]
        return np.array(texts, dtype=object).reshape(array.shape)
    if not (array.flags.carray and array.dtype.isnative):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    return torch.from_numpy(array)


def mapped(tree: Tree, change: Callable[[Key, Column], Tree], key: Key = ()) -> Tree:
    """The tree with each column changed, once it is opened."""
    if isinstance(tree, Column):
        return change(key, tree)

    def member(name: str) -> Tree:
        return mapped(tree[name], change, (*key, name))

    return LazyGroup((name, partial(member, name)) for name in tree)


def nested(key: Key, column: Column) -> Tree:
    """The tree that has just this column."""
    return {key[0]: nested(key[1:], column)} if key else column


def columns(tree: Any, key: Key = ()) -> Iterator[tuple[Key, Column]]:
    """The columns of a tree with their keys."""
    if isinstance(tree, Column):
        yield key, tree
    elif isinstance(tree, Mapping):
        for name, branch in tree.items():
            yield from columns(branch, (*key, name))
