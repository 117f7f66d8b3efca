"""From the arrays of a file to the values that a spec checks, a few rows at a time."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from tensorspecs.audit.readers.columns import (
    Broken,
    Column,
    DataError,
    Objects,
    Tree,
    columns,
)
from tensorspecs.containers.record import Record
from tensorspecs.core.errors import Key, dotted
from tensorspecs.core.leaf import Leaf
from tensorspecs.core.spec import TensorSpec
from tensorspecs.kinds.non_tensor import NonTensor, Opaque, wrap, wrap_each

#: The most of one array in a chunk: little enough to be checked while it is in the CPU's cache.
CHUNK_BYTES = 2**22
#: The most of all arrays together.
MOST_CHUNK_BYTES = 2**24


class _Unseen(Column):
    """Stands in for Python objects where any would do, so that they need not be loaded."""

    def read(self, start: int, stop: int) -> Any:
        return wrap(None, self._size(start, stop), None)


def select(spec: TensorSpec, tree: Tree) -> Any:
    """The part of a tree that the spec describes, with `None` for entries that it does not."""
    if isinstance(tree, Objects) and type(spec) is NonTensor:
        return _Unseen(tree.shape, 1)
    if isinstance(tree, Column):
        return tree
    if isinstance(spec, Leaf | Opaque):
        return {}
    if not isinstance(spec, Record):
        return tree
    selected, spare = {}, dict.fromkeys(tree)
    for name, inner in spec._entries().items():
        flat = {} if name in spare else _flattened(name, spare)
        if name in spare or flat:
            branch = {rest: tree[full] for full, rest in flat.items()} if flat else tree[name]
            selected[name] = None if inner is None else select(inner, branch)
        for used in (name, *flat):
            spare.pop(used, None)
    return selected | spare


def _flattened(name: str, names: Mapping[str, Any]) -> dict[str, str]:
    """The names such as `agent.pos` or `agent/pos` that lie under `name`, and the rest of each."""
    prefixes = (f"{name}.", f"{name}/")
    return {full: full[len(name) + 1 :] for full in names if full.startswith(prefixes)}


def count_rows(tree: Any) -> int:
    """The length that all arrays of the tree have, or 0 if there are none."""
    lengths: dict[int, Key] = {}
    for key, column in columns(tree):
        if isinstance(column, Broken | Objects):
            raise _about(key, column.why)
        if not column.shape:
            raise _about(key, "is a single value, not an array of rows")
        lengths.setdefault(column.shape[0], key)
    if len(lengths) > 1:
        listed = ", ".join(f"{dotted(key)} has {n} rows" for n, key in list(lengths.items())[:3])
        raise DataError(f"has arrays of unequal length: {listed}")
    return next(iter(lengths), 0)


def is_one_sample(spec: Any, tree: Any) -> bool:
    """Whether the arrays have just the shapes of their specs, and so no dim of rows."""
    if isinstance(tree, Column):
        return tree.shape == spec.shape and not isinstance(tree, Broken | Objects)
    entries = spec._entries()
    named = [(entries.get(name), branch) for name, branch in tree.items() if branch is not None]
    return bool(named) and all(s is not None and is_one_sample(s, branch) for s, branch in named)


def row_bytes(tree: Any) -> int:
    """About how much memory one row of all arrays takes."""
    return max(sum(column.row_bytes for _, column in columns(tree)), 1)


def spans(tree: Any, rows: range) -> Iterator[tuple[int, int]]:
    """The first row and the end of each chunk."""
    widest = max((column.row_bytes for _, column in columns(tree)), default=0)
    step = max(min(MOST_CHUNK_BYTES // row_bytes(tree), CHUNK_BYTES // max(widest, 1)), 1)
    return ((start, min(start + step, rows.stop)) for start in rows[::step])


def read(tree: Any, start: int, stop: int) -> Any:
    """Rows of all arrays as a value."""
    return _map(tree, lambda column: column.read(start, stop), ())


def read_all(tree: Any) -> Any:
    """Whole arrays as a value."""
    return _map(tree, lambda column: column.read(0, (*column.shape, 0)[0]), ())


def _map(tree: Any, fetch: Callable[[Column], Any], key: Key) -> Any:
    if not isinstance(tree, Column):
        if tree is None:
            return None
        return {name: _map(part, fetch, (*key, name)) for name, part in tree.items()}
    try:
        data = fetch(tree)
    except DataError as error:
        raise _about(key, str(error)) from None
    return _wrapped(data)


def _wrapped(data: Any) -> Any:
    """Strings in the form in which specs take a batch of them."""
    if isinstance(data, np.ndarray):
        items = (wrap(item, (), None) for item in data.flat)
        return wrap_each(items.__next__, data.shape, None)
    return data


def _about(key: Key, why: str) -> DataError:
    return DataError(f"{dotted(key)} {why}" if key else why)
