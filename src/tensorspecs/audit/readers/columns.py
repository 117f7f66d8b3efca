"""What every reader gives: trees of arrays that are read a few rows at a time."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import IO, Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from tensorspecs.core.errors import Key
from tensorspecs.core.shapes import Shape

#: What a string counts as when rows are divided into chunks; wrapping one costs about as much.
STRING_BYTES = 4096


class DataError(ValueError):
    """Data that cannot be read. The message is one line for the user, without the file's name."""


@dataclass(frozen=True)
class Column(ABC):
    """An array in a file. Its first dim counts rows."""

    shape: Shape
    #: About how many bytes an element takes once it is read.
    itemsize: int

    @abstractmethod
    def read(self, start: int, stop: int) -> Any:
        """Some rows as a tensor, or an array of strings. Without dims, the whole value."""

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.itemsize

    def _size(self, start: int, stop: int) -> Shape:
        return (stop - start, *self.shape[1:]) if self.shape else ()


#: A column, or trees by name.
Tree: TypeAlias = "Column | Mapping[str, Tree]"


@dataclass(frozen=True)
class Sliced(Column):
    """An array of which a library reads any slice of rows."""

    fetch: Callable[[Any], Any]

    def read(self, start: int, stop: int) -> Any:
        return decoded(self.fetch(slice(start, stop) if self.shape else ()))


@dataclass(frozen=True)
class Objects(Column):
    """Data that is neither numbers nor strings. Only a NonTensor can describe it, unread."""

    why: str

    def read(self, start: int, stop: int) -> Any:
        raise DataError(self.why)


@dataclass(frozen=True)
class Broken(Column):
    """An entry that cannot be read, which matters only if the spec names it."""

    why: str

    def read(self, start: int, stop: int) -> Any:
        raise DataError(self.why)


@dataclass(frozen=True)
class Raw(Column):
    """Elements that lie side by side in a stream. Reading them maps nothing into memory."""

    stream: Callable[[], IO[bytes]]
    offset: int
    dtype: np.dtype[Any] | torch.dtype
    fortran: bool = False

    def read(self, start: int, stop: int) -> Any:
        size, stream, stored = self._size(start, stop), self.stream(), self.dtype.itemsize
        data = np.empty(math.prod(size) * stored, np.uint8)
        if self.fortran and data.size:  # each element of a row has a run of its own
            for i, run in enumerate(data.reshape(math.prod(size[1:]), -1)):
                _fill(run, stream, self.offset + (i * self.shape[0] + start) * stored)
        else:
            _fill(data, stream, self.offset + start * math.prod(size[1:]) * stored)
        if isinstance(self.dtype, torch.dtype):
            if not data.size:
                return torch.empty(size, dtype=self.dtype, device="cpu")
            return torch.from_numpy(data).view(self.dtype).view(size)
        return decoded(data.view(self.dtype).reshape(size, order="F" if self.fortran else "C"))


def _fill(buffer: np.ndarray[Any, Any], stream: Any, offset: int) -> None:
    if stream.tell() != offset:
        stream.seek(offset)
    if stream.readinto(buffer.data) != buffer.size:
        raise DataError("ends early: the file is truncated")


def in_memory(array: Any) -> Column:
    """A tensor or an array that needs no reading."""
    itemsize = array.itemsize if isinstance(array, Tensor) else width(array.dtype)
    return Sliced(tuple(array.shape), itemsize, array.__getitem__)


def is_supported(dtype: np.dtype[Any]) -> bool:
    """Whether torch has the dtype, or it is one of strings."""
    return dtype.kind in "SU" or (dtype.kind in "biuf" and dtype.itemsize <= 8)


def width(dtype: np.dtype[Any]) -> int:
    """What an element of the dtype counts as in memory."""
    return STRING_BYTES if dtype.kind in "SUO" else dtype.itemsize


def decoded(data: Any) -> Any:
    """Numbers as a tensor of the stored dtype in native order; strings as an array of `str`."""
    if isinstance(data, Tensor):
        return data
    array = np.asarray(data)
    if array.dtype.kind in "SUO":
        texts = [x.decode() if isinstance(x, bytes) else x for x in array.ravel().tolist()]
        return np.array(texts, dtype=object).reshape(array.shape)
    if not (array.flags.carray and array.dtype.isnative):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    return torch.from_numpy(array)


def columns(tree: Any, key: Key = ()) -> Iterator[tuple[Key, Column]]:
    """The columns of a tree with their keys."""
    if isinstance(tree, Column):
        yield key, tree
    elif isinstance(tree, Mapping):
        for name, branch in tree.items():
            yield from columns(branch, (*key, name))
