"""The episodes of a table that marks them in its columns."""

from collections.abc import Iterator, Mapping
from contextlib import suppress

from torch import Tensor

from tensorspecs.datasets import chunks
from tensorspecs.datasets.columns import STRING_BYTES, Column, Tree
from tensorspecs.datasets.coverage import Boundaries, DataError

NUMBER_COLUMNS = ("episode_index", "episode_id", "episode")


def by_numbers(table: Tree) -> Boundaries | None:
    """Those that a column numbers, if there are several and the rows of each lie together."""
    assert isinstance(table, Mapping)
    column = next((table[name] for name in NUMBER_COLUMNS if name in table), None)
    starts, numbers, rows = list[int](), list[float](), 0
    with suppress(DataError):  # the scan reports it
        for values in _values(column):
            for row in (0, *((values[1:] != values[:-1]).nonzero()[:, 0] + 1).tolist()):
                if [values[row].item()] != numbers[-1:]:
                    starts.append(rows + row)
                    numbers.append(values[row].item())
            rows += len(values)
            if len(set(numbers)) < len(numbers):
                return None
        if len(numbers) > 1 and all(abs(x) < 2**62 and x == int(x) for x in numbers):
            return Boundaries.of([*starts, rows], numbers)
    return None


def by_flags(table: Tree, names: tuple[str, ...]) -> Boundaries | None:
    """Those that end in each row where one of some columns is true, and with the table."""
    assert isinstance(table, Mapping)
    edges = {0}
    with suppress(DataError):
        for name in names:
            rows = 0
            for values in _values(table.get(name)):
                edges.update((values.nonzero()[:, 0] + rows + 1).tolist())
                rows += len(values)
            edges.add(rows)
        if len(edges) > 2:
            return Boundaries.of(sorted(edges), range(len(edges) - 1))
    return None


def _values(column: "Tree | None") -> Iterator[Tensor]:
    """The chunks of a column, if it has one number in each row."""
    if not isinstance(column, Column) or not column.has_values or column.itemsize == STRING_BYTES:
        return
    if column.shape and column.shape[1:] in ((), (1,)):
        column.verify()
        for rows in chunks.split(column, range(column.shape[0])):
            yield chunks.read(column, rows).reshape(-1)
