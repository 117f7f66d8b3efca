"""Two sets of statistics, element by element."""

import math
from typing import Any, NamedTuple

import numpy as np

from tensorspecs.core.errors import SpecError
from tensorspecs.core.labels import text_at
from tensorspecs.core.results import Result, Table
from tensorspecs.statistics.array_stats import MAX_LINES, element_name
from tensorspecs.statistics.stats import Stats, arrays_of, flat_name

#: Elements differ if their means are so many deviations apart, or their deviations so many times.
MOST_SHIFT, MOST_RATIO = 0.5, 2
_FIELDS = ("mean", "std", "min", "max")


class _Element(NamedTuple):
    unit: str
    #: Each of `_FIELDS`, or NaN if it is not known.
    mean: float
    std: float
    min: float
    max: float


class StatsDiff(Result):
    """Each element of two recordings side by side. Those with labels are matched by them."""

    def __init__(self, a: Stats, b: Stats) -> None:
        first, second = _elements(a), _elements(b)
        places = _places(first), _places(second)
        #: The key and the element, its statistics on each side, and how they differ, if they do.
        self.rows = [
            {
                "key": name[0],
                "element": name[1],
                "a": first[name]._asdict() if name in first else None,
                "b": second[name]._asdict() if name in second else None,
                "difference": _difference(first.get(name), second.get(name))
                or _other_place(places[0][name], places[1][name]),
            }
            for name in first | second
        ]

    @property
    def count(self) -> int:
        """How many elements differ."""
        return sum(bool(row["difference"]) for row in self.rows)

    def to_dict(self) -> dict[str, Any]:
        return {"elements": self.rows}

    def __str__(self) -> str:
        return self._table().text()

    def _table(self) -> Table:
        def cells(row: dict[str, Any]) -> list[str]:
            sides = [row["a"], row["b"]]
            pairs = [[f"{side[name]:.4g}" if side else "-" for side in sides] for name in _FIELDS]
            return [row["key"], row["element"], *map(" -> ".join, pairs), row["difference"]]

        return Table(("key", "element", *_FIELDS, "difference"), list(map(cells, self.rows)))

    def _restored(self, stored: dict[str, Any]) -> dict[str, Any]:
        return {"rows": stored["elements"]}


def _elements(stats: Stats) -> dict[tuple[str, str], _Element]:
    """By key and name: each element, each channel of an image, or all of any other large array."""
    found = {}
    for key, array in arrays_of(stats).items():
        is_large = math.prod(array.shape) > MAX_LINES and not isinstance(array.labels, tuple)
        pooled = array.pooled() if is_large else array
        columns: list[Any] = []
        for name in _FIELDS:
            try:
                columns.append(pooled.field(name).squeeze().numpy())
            except SpecError:
                columns.append(np.nan)
        scale = 255 if getattr(array, "is_camera", False) else 1
        columns = [scale * column for column in np.broadcast_arrays(*columns)]
        has_texts = pooled.shape == array.shape and columns[0].shape == array.shape
        for index in np.ndindex(columns[0].shape):
            labels, unit = None, array.units if isinstance(array.units, str) else None
            if has_texts:
                labels, unit = array.labels, text_at(array.units, index)
            name = element_name(index, (), labels, None)
            if (flat_name(key), name) in found:  # elements may share a label
                name += element_name(index, (), None, None)
            found[flat_name(key), name] = _Element(unit or "", *[float(x[index]) for x in columns])
    return found


def _difference(a: _Element | None, b: _Element | None) -> str:
    if a is None or b is None:
        return f"only in the {'second' if a is None else 'first'}"
    if a.unit and b.unit and a.unit != b.unit:
        return f"{a.unit} -> {b.unit}"
    if math.isnan(a.mean) != math.isnan(b.mean):
        return "has a mean in only one"
    rounding = 1e-6 * max(abs(a.mean), abs(b.mean))
    least, most = sorted([a.std, b.std])
    if most > MOST_RATIO * least + rounding:
        return f"varies {most / least:.3g} times as much in one" if least else "is constant in one"
    if abs(b.mean - a.mean) > MOST_SHIFT * most + rounding:
        return f"shifted by {(b.mean - a.mean) / most:.2g} std" if most else "has another value"
    return ""


def _places(elements: dict[tuple[str, str], _Element]) -> dict[tuple[str, str], int]:
    """Where each element lies in its array."""
    starts: dict[str, int] = {}
    return {name: at - starts.setdefault(name[0], at) for at, name in enumerate(elements)}


def _other_place(first: int, second: int) -> str:
    return "" if first == second else f"moved from place {first} to {second}"
