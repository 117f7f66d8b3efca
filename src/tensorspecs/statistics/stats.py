"""The statistics of a dataset, by element."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tensorspecs.core.errors import Key, SpecError, dotted, printable
from tensorspecs.core.results import Result, Table
from tensorspecs.statistics.array_stats import HEADER, ArrayStats
from tensorspecs.statistics.quantiles import MAX_ELEMENTS, Array, quantile

#: The quantiles that `to_dict` gives: those that LeRobot stores, under its names.
LEVELS = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}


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
    """The statistics of one array, or of several by key. Only `stats` makes them.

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
    _arrays: dict[Key, ArrayStats]

    def __getitem__(self, key: str | Key) -> "Stats":
        arrays = self._by_prefix.get(flat_name(key))
        if arrays is None:
            raise KeyError(f"there are no statistics for {key!r}, only for {list(self)!r:.400}")
        return make_stats(arrays, self.rows, self.unusual)

    @cached_property
    def _by_prefix(self) -> dict[str, dict[Key, ArrayStats]]:
        found: dict[str, dict[Key, ArrayStats]] = {}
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
        pairs = zip(_numbers(self._arrays), _numbers(other._arrays), strict=False)
        return all(np.array_equal(a, b, equal_nan=True) for a, b in pairs)

    def __repr__(self) -> str:
        shapes = [f"{dotted(key) or 'value'}: {array.shape}" for key, array in self._arrays.items()]
        return f"Stats({', '.join(shapes)}; {self.rows} rows, {len(self.unusual)} unusual)"

    def __str__(self) -> str:
        return self._table().without("histogram").text()

    def to_dict(self) -> dict[str, Any]:
        entries = []
        for key, array in self._arrays.items():
            found = make_stats({(): array}, self.rows, ())
            entry: dict[str, Any] = {"key": key, "labels": array.labels, "units": array.units}
            for name in ("count", "mean", "std", "min", "max"):
                entry[name] = getattr(found, name).tolist()
            if array.sketch is not None:
                entry |= {name: found.quantile(q).tolist() for name, q in LEVELS.items()}
                entry["quantile_error"] = found.quantile_error
            entries.append(entry)
        return {"rows": self.rows, "stats": entries, "unusual": list(map(asdict, self.unusual))}

    def _table(self) -> Table:
        lines = [line for array in self._arrays.values() for line in array.lines()]
        notes = [f"warning: {found}" for found in self.unusual]
        return Table(HEADER, lines, f"{self.rows:,} rows", notes)

    def _stored(self) -> dict[str, Any]:
        arrays = [(key, array.stored()) for key, array in self._arrays.items()]
        return {"rows": self.rows, "arrays": arrays, "unusual": list(map(asdict, self.unusual))}

    def _restored(self, stored: dict[str, Any]) -> dict[str, Any]:
        arrays = {key: ArrayStats.restored(array) for key, array in stored["arrays"]}
        unusual = [Unusual(**found) for found in stored["unusual"]]
        return vars(make_stats(arrays, stored["rows"], unusual))

    def _migrated(self, attributes: dict[str, Any]) -> dict[str, Any]:
        arrays = {key: ArrayStats.migrated(old) for key, old in attributes["_arrays"].items()}
        return vars(make_stats(arrays, attributes["rows"], attributes["unusual"]))

    @property
    def _array(self) -> ArrayStats:
        if () not in self._arrays:
            raise SpecError(f"these are statistics by key; choose one of {list(self)!r:.400}")
        return self._arrays[()]

    def _as_tensor(self, values: Tensor) -> Tensor:
        return values.where(self._array.moments.count > 0, torch.nan)

    @property
    def count(self) -> Tensor:
        """The number of finite values of each element, as int64."""
        return self._array.moments.count.long()

    @property
    def mean(self) -> Tensor:
        """The mean of each element."""
        return self._as_tensor(self._array.moments.mean)

    @property
    def std(self) -> Tensor:
        """The standard deviation of each element with `correction=0`, as in NumPy and LeRobot."""
        return self._as_tensor(self._array.moments.std)

    @property
    def min(self) -> Tensor:
        """The minimum of each element."""
        return self._as_tensor(self._array.moments.low)

    @property
    def max(self) -> Tensor:
        """The maximum of each element."""
        return self._as_tensor(self._array.moments.high)

    @property
    def quantile_error(self) -> float:
        """The largest possible error of `quantile`, measured in `q`. 0 means exact."""
        array = self._array
        if array.sketch is None:
            return 1.0
        counts = array.moments.pooled(array.pooled_dims).count
        if not counts.any():
            return 0.0
        return min(array.sketch.error / int(counts[counts > 0].min()), 1.0)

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
        array = self._array
        values = quantile(*self._sample, q)
        if q in (0, 1):
            moments = array.moments.pooled(array.pooled_dims)
            return (moments.high if q else moments.low).where(moments.count > 0, torch.nan)
        return torch.from_numpy(values.reshape(array.sketch_shape))

    @cached_property
    def _sample(self) -> tuple[Array, Array]:
        if self._array.sketch is None:
            raise SpecError(f"rows of more than {MAX_ELEMENTS:,} elements have no quantiles")
        return self._array.sketch.sample()


def make_stats(arrays: dict[Key, ArrayStats], rows: int, unusual: Iterable[Unusual]) -> Stats:
    """The statistics of some arrays, with the warnings that are about them."""
    made, keys = Stats(), {array.key for array in arrays.values()}
    made._arrays, made.rows = arrays, rows  # noqa: SLF001
    made.unusual = tuple(found for found in unusual if found.key in keys)
    return made


def arrays_of(found: Stats) -> dict[Key, ArrayStats]:
    """All that is known of each array, for printing."""
    return found._arrays  # noqa: SLF001


def _numbers(arrays: dict[Key, ArrayStats]) -> Iterator[Array]:
    for array in arrays.values():
        yield np.array(array.shape)
        yield from (part.numpy() for part in array.moments)
        if array.sketch is not None:
            yield from array.sketch.sample()
