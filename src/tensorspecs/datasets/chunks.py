"""From the arrays of a file to the values that a spec checks, a few rows at a time."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from tensorspecs.core.errors import Key, dotted
from tensorspecs.core.shapes import Shape
from tensorspecs.datasets.errors import DataError
from tensorspecs.datasets.formats.columns import Column, columns
from tensorspecs.kinds.non_tensor import wrap, wrap_each
from tensorspecs.statistics.names import flat_name

#: The most of one array in a chunk: little enough to be checked while it is in the CPU's cache.
CHUNK_BYTES = 2**22
#: The most of all arrays together.
MAX_CHUNK_BYTES = 2**24
#: Entries with these prefixes may have one more row, for the state after the last action.
OBSERVATION_PREFIXES = ("obs", "state", "info")


def verify(tree: Any) -> None:
    """Raise unless all values of the arrays are really stored."""
    _map(tree, lambda column: column.verify(), ())


def is_named(key: Key, prefixes: tuple[str, ...]) -> bool:
    """Whether a part of the key starts with one of the prefixes."""
    return any(part.startswith(prefixes) for part in flat_name(key).lower().split("."))


def batch_shape(tree: Any, batch_dims: int) -> Shape:
    """The leading dims that all arrays of the tree have. Without arrays, they are 0.

    Observations may have one row more than this.
    """
    keys_by_batch: dict[Shape, list[Key]] = {}
    for key, column in columns(tree):
        if not column.shape:
            raise error_at(key, "is a single value, not an array of rows")
        if len(column.shape) < batch_dims:
            raise error_at(key, f"has the shape {column.shape}, too few dims for {batch_dims=}")
        keys_by_batch.setdefault(column.shape[:batch_dims], []).append(key)
    if len(keys_by_batch) == 2:
        shorter, longer = sorted(keys_by_batch)
        if longer == (shorter[0] + 1, *shorter[1:]) and _have_final_observation(
            keys_by_batch[longer], keys_by_batch[shorter]
        ):
            return shorter
    if len(keys_by_batch) > 1:
        counts = [
            f"{dotted(keys[0])} has {' x '.join(map(str, batch))} rows"
            for batch, keys in keys_by_batch.items()
        ]
        raise DataError(f"has arrays of unequal length: {', '.join(counts[:3])}")
    return next(iter(keys_by_batch), (0,) * batch_dims)


def _have_final_observation(longer: list[Key], shorter: list[Key]) -> bool:
    """Whether the longer arrays are all the observations, rather than some having lost a row."""
    if any(is_named(key[:1], ("obs",)) for key in shorter):
        return False
    return all(is_named(key, OBSERVATION_PREFIXES) for key in longer)


def has_values(tree: Any) -> bool:
    """Whether any array has values to read."""
    return any(column.has_values for _, column in columns(tree))


def measure(tree: Any, batch_dims: int) -> tuple[int, int]:
    """The length of the verified arrays of a file, and about how much memory one row takes."""
    verify(tree)
    batch = batch_shape(tree, batch_dims)
    if min(batch) < 1:
        raise DataError("has no rows")
    return batch[0], _row_bytes(tree)


def _row_bytes(tree: Any) -> int:
    if not has_values(tree):
        return 0
    return max(sum(column.row_bytes for _, column in columns(tree)), 1)


def split(tree: Any, rows: range) -> Iterator[range]:
    """The rows of each chunk."""
    if has_values(tree):
        widest = max(column.row_bytes for _, column in columns(tree))
        step = min(MAX_CHUNK_BYTES // _row_bytes(tree), CHUNK_BYTES // max(widest, 1))
    else:
        step = len(rows)  # no file size limits the number of such rows
    gaps = {row for _, column in columns(tree) for row in column.gaps(rows) if row in rows}
    cuts = sorted({*rows[:: max(step, 1)], *gaps, rows.stop})
    for start, stop in pairwise(cuts):
        yield range(start, stop)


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
