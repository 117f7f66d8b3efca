"""The statistics of a dataset, by element."""

import copy
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import zip_longest
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from tensorspecs.core.errors import Key, SpecError, dotted, printable
from tensorspecs.core.results import Result, Table
from tensorspecs.statistics.array_stats import HEADER, ArrayStats
from tensorspecs.statistics.quantiles import Array
from tensorspecs.statistics.stated import Stated

#: What is known of one array.
Known = ArrayStats | Stated


def flat_name(key: str | Key) -> str:
    """The one spelling of `("agent", "pos")`, `"agent/pos"` and `"agent.pos"`: the last."""
    if not isinstance(key, str):
        key = ".".join(key)
    return key.replace("/", ".")


@dataclass(frozen=True)
class Unusual:
    """A warning about one entry of an episode.

    Attributes:
        file: The file or folder, as it was named.
        episode: The number of the episode, or `None` if the file has no episodes.
        key: The nested key of the entry.
        reason: What is unusual about it.
    """

    file: str
    episode: int | None
    key: Key
    reason: str

    def __str__(self) -> str:
        place = printable(self.file)
        if self.episode is not None:
            place += f", episode {self.episode}"
        return f"{place}: {dotted(self.key) or 'value'} {self.reason}"


class Stats(Result):
    """The statistics of one array, or of several by key. `stats` and `load_stats` make them.

    `stats["arm", "pos"]`, `stats["arm"]["pos"]` and `stats["arm.pos"]` are the same. An array's
    statistics are float64 tensors with the shape of a row. They describe the finite values of each
    element, and are NaN for an element that has none. Iteration gives the key of each array.
    `print` and a notebook show a table.

    Attributes:
        rows: How many rows or steps were read.
        unusual: The warnings about episodes in which these arrays differ grossly from the rest,
            each with its `file`, `episode`, `key` and `reason`.

    Example:
        >>> import numpy as np, tempfile
        >>> import tensorspecs as ts
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     np.savez(f"{folder}/day1.npz", pos=[[0, 10], [4, 30]], reward=[1.0, np.nan])
        ...     stats = ts.stats(folder)
        >>> print(stats["pos"])
        key  element  mean  std  min  max
        pos  [0]      2     2    0    4
        pos  [1]      20    10   10   30
        >>> stats["pos"].std
        tensor([ 2., 10.], dtype=torch.float64)
        >>> stats["reward"].count
        tensor(1)
    """

    rows: int
    unusual: tuple[Unusual, ...]
    #: By their keys below this level. The statistics of one array have it under `()`.
    _arrays: dict[Key, Known]

    def __getitem__(self, key: str | Key) -> "Stats":
        arrays = self._by_prefix.get(flat_name(key))
        if arrays is None:
            raise KeyError(f"there are no statistics for {key!r}, only for {list(self)!r:.400}")
        return make_stats(arrays, self.rows, self.unusual)

    @cached_property
    def _by_prefix(self) -> dict[str, dict[Key, Known]]:
        found: dict[str, dict[Key, Known]] = {}
        for key, array in self._arrays.items():
            parts = tuple(flat_name(key).split("."))
            for depth in range(1, len(parts) + 1):
                found.setdefault(flat_name(parts[:depth]), {})[parts[depth:]] = array
        return found

    def __contains__(self, key: str | Key) -> bool:
        return flat_name(key) in self._by_prefix

    def __iter__(self) -> Iterator[str | Key]:
        return (key[0] if len(key) == 1 else key for key in self._arrays)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Stats):
            return NotImplemented
        if (self.rows, self.unusual, list(self)) != (other.rows, other.unusual, list(other)):
            return False
        pairs = zip_longest(_numbers(self._arrays), _numbers(other._arrays), fillvalue=())
        return all(np.array_equal(a, b, equal_nan=True) for a, b in pairs)

    def __repr__(self) -> str:
        shapes = [f"{dotted(key) or 'value'}: {array.shape}" for key, array in self._arrays.items()]
        return f"Stats({', '.join(shapes)}; {self.rows} rows, {len(self.unusual)} unusual)"

    def __str__(self) -> str:
        return self._table().without("histogram").text()

    def to_dict(self) -> dict[str, Any]:
        entries = [
            {"key": key, "labels": array.labels, "units": array.units, **array.summary()}
            for key, array in self._arrays.items()
        ]
        return {"rows": self.rows, "stats": entries, "unusual": list(map(asdict, self.unusual))}

    def _table(self) -> Table:
        lines = [line for array in self._arrays.values() for line in array.lines()]
        notes = [f"warning: {found}" for found in self.unusual]
        return Table(HEADER, lines, f"{self.rows:,} rows", notes)

    def _stored(self) -> dict[str, Any]:
        return stats_to_plain(self)

    def _restored(self, stored: dict[str, Any]) -> dict[str, Any]:
        return vars(stats_from_plain(stored))

    def _migrated(self, attributes: dict[str, Any]) -> dict[str, Any]:
        arrays = {key: ArrayStats.migrated(old) for key, old in attributes["_arrays"].items()}
        return vars(make_stats(dict(arrays), attributes["rows"], attributes["unusual"]))

    @property
    def _array(self) -> Known:
        if () not in self._arrays:
            raise SpecError(f"these are statistics by key; choose one of {list(self)!r:.400}")
        return self._arrays[()]

    def merge(parts: Any) -> "Stats":  # not static, so that `a.merge([b])` cannot lose `a`
        """Join statistics: `Stats.merge([a, b])` describes the data of both.

        Args:
            parts: Those that `stats` made, perhaps saved since. They are left as they are.

        Returns:
            What one pass over all the data gives, up to rounding and the `quantile_error`. The
            unusual episodes are those of each part.

        Raises:
            SpecError: If their keys, shapes, labels or units differ, or another tool stated them.

        Example:
            >>> import numpy as np, tempfile
            >>> import tensorspecs as ts
            >>> with tempfile.TemporaryDirectory() as folder:
            ...     np.save(f"{folder}/a.npy", [0.0, 1.0])
            ...     np.save(f"{folder}/b.npy", [8.0])
            ...     days = [ts.stats(f"{folder}/{name}.npy") for name in "ab"]
            >>> ts.Stats.merge(days).mean
            tensor(3., dtype=torch.float64)
        """
        parts = list(parts)
        if not parts or not all(isinstance(part, Stats) for part in parts):
            raise TypeError("Stats.merge takes a list of statistics, as in Stats.merge([a, b])")
        merged: dict[str, Any] = {}
        for part in parts:
            arrays = {flat_name(key): (key, array) for key, array in arrays_of(part).items()}
            if any(isinstance(array, Stated) for _, array in arrays.values()):
                raise SpecError("another tool's statistics cannot be merged; use stats on the data")
            if not merged:
                merged = copy.deepcopy(arrays)
            elif only_some := merged.keys() ^ arrays.keys():
                raise SpecError(f"only some of the statistics have {sorted(only_some)!r:.200}")
            else:
                for name, (_, array) in arrays.items():
                    merged[name][1].merge(array)
        unusual = [found for part in parts for found in part.unusual]
        return make_stats(dict(merged.values()), sum(part.rows for part in parts), unusual)

    if TYPE_CHECKING:
        merge = staticmethod(merge)

    @property
    def count(self) -> Tensor:
        """The number of finite values of each element, as int64."""
        return self._array.field("count")

    @property
    def mean(self) -> Tensor:
        """The mean of each element."""
        return self._array.field("mean")

    @property
    def std(self) -> Tensor:
        """The standard deviation of each element with `correction=0`, as in NumPy and LeRobot."""
        return self._array.field("std")

    @property
    def min(self) -> Tensor:
        """The minimum of each element."""
        return self._array.field("min")

    @property
    def max(self) -> Tensor:
        """The maximum of each element."""
        return self._array.field("max")

    @property
    def quantile_error(self) -> float:
        """The largest possible error of `quantile`, measured in `q`. 0 means exact, 1 unknown."""
        return self._array.quantile_error

    def quantile(self, q: float) -> Tensor:
        """The `q`-th quantile of each element, interpolated as by `torch.quantile`.

        Args:
            q: From 0 to 1. The result is the true quantile for a `q` within `quantile_error` of it.

        Returns:
            A float64 tensor with the shape of a row. For a uint8 image it has one value for each
            channel, and size 1 in all other dims.

        Raises:
            SpecError: If these are the statistics of several arrays, or of rows with more than
                16,384 elements that are no uint8 images.

        Example:
            >>> import numpy as np, tempfile
            >>> import tensorspecs as ts
            >>> with tempfile.TemporaryDirectory() as folder:
            ...     np.save(f"{folder}/x.npy", [[0, 10], [4, 30]])
            ...     stats = ts.stats(folder)
            >>> stats.quantile(0.25), stats.quantile_error
            (tensor([ 1., 15.], dtype=torch.float64), 0.0)
        """
        if not 0 <= q <= 1:
            raise ValueError(f"q must lie between 0 and 1, got {q!r}")
        return self._array.quantile(q)


def make_stats(arrays: dict[Key, Known], rows: int, unusual: Iterable[Unusual]) -> Stats:
    """The statistics of some arrays, with the warnings that are about them."""
    made, keys = Stats(), {array.key for array in arrays.values()}
    made._arrays, made.rows = arrays, rows  # noqa: SLF001
    made.unusual = tuple(found for found in unusual if found.key in keys)
    return made


def arrays_of(found: Stats) -> dict[Key, Known]:
    """All that is known of each array, for printing."""
    return found._arrays  # noqa: SLF001


def stats_to_plain(stats: Stats) -> dict[str, Any]:
    """All of the statistics as plain data, which names no class."""
    arrays = [(key, array.stored()) for key, array in arrays_of(stats).items()]
    return {"rows": stats.rows, "arrays": arrays, "unusual": list(map(asdict, stats.unusual))}


def stats_from_plain(stored: dict[str, Any]) -> Stats:
    """The inverse of `stats_to_plain`."""
    arrays: dict[Key, Known] = {
        key: Stated.restored(array) if "fields" in array else ArrayStats.restored(array)
        for key, array in stored["arrays"]
    }
    return make_stats(arrays, stored["rows"], [Unusual(**found) for found in stored["unusual"]])


def _numbers(arrays: dict[Key, Known]) -> Iterator[Array]:
    for array in arrays.values():
        yield from array.numbers()
