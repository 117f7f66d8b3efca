"""Chunks of rows: how they are read from open arrays, and what takes them in."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from tensorspecs.core.errors import Key, dotted
from tensorspecs.core.spec import TensorSpec
from tensorspecs.datasets.columns import Column, Tree, columns
from tensorspecs.datasets.coverage import Boundaries, Coverage, DataError, Location
from tensorspecs.kinds.non_tensor import wrap, wrap_each
from tensorspecs.statistics.quantiles import Array

#: The most of one array in a chunk: little enough to be checked while it is in the CPU's cache.
CHUNK_BYTES = 2**22
#: The most of all arrays together.
MAX_CHUNK_BYTES = 2**23


class OpenArrays(NamedTuple):
    """A file or an episode, as its format gives it. One that cannot be opened is `Broken`."""

    arrays: Tree
    #: The rows that belong to the part, if the arrays have been measured and cut into several.
    rows: range | None = None
    #: The episode that the arrays hold, or else the episodes, if there are any.
    episode: int | None = None
    boundaries: Boundaries | None = None
    #: The number of rows, if the format declares it and has compared the arrays with it.
    length: int | None = None
    #: Arrays that hold no rows, or that the spec does not describe. Only a check reads them.
    beside: "Tree | None" = None
    #: In a dataset of several files, those that hold the arrays end to end, with the rows of each.
    files: dict[str, range] | None = None
    #: Whether it is a plain table, which may be one shard of a dataset even if it has episodes.
    is_table: bool = False

    @property
    def is_one_of_many(self) -> bool:
        """Whether its source has episodes of its own, rather than being one table."""
        return not self.is_table and (self.episode is not None or self.boundaries is not None)

    def location_in(self, source: Location) -> Location:
        """Where the arrays lie, given the location of their source."""
        episode = source.episode if self.episode is None else self.episode
        return source._replace(episode=episode, boundaries=self.boundaries)


class Chunk(NamedTuple):
    """Some rows of the arrays of a file or an episode, as accumulators get them."""

    location: Location
    #: Their numbers in the arrays, or `None` if the arrays are a single sample or hold no rows.
    rows: range | None
    batch_dims: int
    #: Nested dicts of tensors, without videos and what could not be read. `None` if that is all.
    values: Any
    #: What describes just these values, if anything does.
    spec: TensorSpec | None
    #: The selected arrays by key, videos included.
    columns: dict[Key, Column]
    #: How many rows of the dataset it holds in full: none if it is a final observation, say.
    steps: int
    #: All that the file has, selected or not.
    opened: OpenArrays
    #: Takes note of whatever an accumulator leaves out.
    coverage: Coverage

    def value(self, key: Key) -> Any:
        """The values of one of the columns, or `None` if they were not read."""
        found = self.values
        for name in key:
            found = None if found is None else found.get(name)
        return found

    def numbers(self) -> Iterator[tuple[Key, Array]]:
        """Each array of numbers, with one dim of rows."""
        for key in self.columns:
            x = self.value(key)
            if not isinstance(x, Tensor) or not x.numel():
                continue
            if x.is_complex():
                raise error_at(key, "holds complex numbers, which have no order")
            if x.is_floating_point() and x.itemsize < 4:  # NumPy lacks most of these dtypes
                x = x.float()
            yield key, x.numpy(force=True).reshape(-1, *x.shape[self.batch_dims :])


def verify(tree: Any) -> None:
    """Raise unless all values of the arrays are really stored."""
    _map(tree, lambda column: column.verify(), ())


def has_values(tree: Any) -> bool:
    """Whether any array has values to read."""
    return any(column.has_values for _, column in columns(tree))


def split(tree: Any, rows: range) -> Iterator[range]:
    """The rows of each chunk."""
    arrays = [column for _, column in columns(tree) if column.has_values]
    step = len(rows)  # no file size limits the number of rows without values
    if arrays:
        sizes = [max(column.row_bytes, 1) for column in arrays]
        step = min(MAX_CHUNK_BYTES // sum(sizes), CHUNK_BYTES // max(sizes))
    for start in rows[:: max(step, 1)]:
        yield range(start, min(start + max(step, 1), rows.stop))


def read(tree: Any, rows: range, failures: dict[Key, str] | None = None) -> Any:
    """Some rows of all arrays, as nested dicts of tensors.

    An unreadable array raises, unless `failures` is given. The reason then goes there, and the
    array becomes `None`.
    """
    return _map(tree, lambda column: _wrapped(column.read(rows.start, rows.stop)), (), failures)


def read_all(tree: Any) -> Any:
    """All rows of all arrays, as nested dicts of tensors."""

    def read_column(column: Column) -> Any:
        length = column.shape[0] if column.shape else 0
        return _wrapped(column.read(0, length))

    return _map(tree, read_column, ())


def _map(
    tree: Any, use: Callable[[Column], Any], key: Key, failures: dict[Key, str] | None = None
) -> Any:
    if tree is None:
        return None
    if not isinstance(tree, Column):
        return {name: _map(branch, use, (*key, name), failures) for name, branch in tree.items()}
    try:
        return use(tree)
    except DataError as error:
        if failures is None:
            raise error_at(key, str(error)) from None
        failures[key] = str(error_at(key, str(error)))
        return None


def _wrapped(data: Any) -> Any:
    """Strings in the form in which specs take a batch of them."""
    if not isinstance(data, np.ndarray):
        return data
    items = (wrap(item, (), None) for item in data.flat)
    return wrap_each(items.__next__, data.shape, None)


def error_at(key: Key, reason: str) -> DataError:
    """The error for an entry that cannot be read."""
    if not key:
        return DataError(reason)
    return DataError(f"{dotted(key)} {reason}")
