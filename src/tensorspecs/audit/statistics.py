"""The statistics of a dataset, by element."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from tensorspecs.audit.moments import Array
from tensorspecs.audit.names import Ignore, flat_name
from tensorspecs.audit.places import Place
from tensorspecs.audit.profiles import Profile, Survey, Surveyor
from tensorspecs.audit.quantiles import MOST_ELEMENTS, quantile
from tensorspecs.audit.sources import as_paths, find_source, list_files
from tensorspecs.audit.sources.columns import DataError
from tensorspecs.audit.sources.disk import OpenFiles
from tensorspecs.audit.sources.source import Span
from tensorspecs.audit.stream import naming
from tensorspecs.audit.unusual import Unusual, find_unusual
from tensorspecs.audit.work import give_notices, run
from tensorspecs.core.errors import Key, SpecError, dotted
from tensorspecs.core.spec import TensorSpec

PathLike = str | os.PathLike[str]


class Stats:
    """What `stats` gives: the statistics of one array, or of several, which are found by key.

    `stats["arm", "pos"]`, `stats["arm"]["pos"]` and `stats["arm.pos"]` are the same. An array's
    statistics are float64 tensors with the shape of a row. They describe the finite values of each
    element, and are NaN for an element that has none. Iteration gives the key of each array.

    Attributes:
        rows: How many rows or steps were read.
        unusual: The warnings about episodes that differ grossly from the rest, each with its
            `file`, `episode`, `key` and `reason`.
    """

    rows: int
    unusual: tuple[Unusual, ...]

    def __init__(
        self, profiles: dict[Key, Profile], rows: int, unusual: tuple[Unusual, ...]
    ) -> None:
        self._profiles, self.rows, self.unusual = profiles, rows, unusual

    def __getitem__(self, key: str | Key) -> "Stats":
        profiles = self._by_prefix.get(flat_name(key))
        if profiles is None:
            raise KeyError(f"there are no statistics for {key!r}, only for {list(self)!r:.400}")
        return Stats(profiles, self.rows, self.unusual)

    @cached_property
    def _by_prefix(self) -> dict[str, dict[Key, Profile]]:
        found: dict[str, dict[Key, Profile]] = {}
        for key, profile in self._profiles.items():
            parts = tuple(flat_name(key).split("."))
            for depth in range(1, len(parts) + 1):
                found.setdefault(flat_name(parts[:depth]), {})[parts[depth:]] = profile
        return found

    def __contains__(self, key: str | Key) -> bool:
        return flat_name(key) in self._by_prefix

    def __iter__(self) -> Iterator[str | Key]:
        return (key[0] if len(key) == 1 else key for key in self._profiles)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Stats):
            return NotImplemented
        if (self.rows, self.unusual, list(self)) != (other.rows, other.unusual, list(other)):
            return False
        pairs = zip(_numbers(self._profiles), _numbers(other._profiles), strict=False)
        return all(np.array_equal(a, b, equal_nan=True) for a, b in pairs)

    def __repr__(self) -> str:
        shapes = [f"{dotted(key) or 'value'}: {p.shape}" for key, p in self._profiles.items()]
        return f"Stats({', '.join(shapes)}; {self.rows} rows, {len(self.unusual)} unusual)"

    @property
    def _profile(self) -> Profile:
        if () not in self._profiles:
            raise SpecError(f"these are statistics by key; choose one of {list(self)!r:.400}")
        return self._profiles[()]

    def _tensor(self, values: Array) -> Tensor:
        values = np.where(self._profile.moments.count > 0, values, np.nan)
        return torch.from_numpy(values.reshape(self._profile.shape))

    @property
    def count(self) -> Tensor:
        """The number of finite values, as int64."""
        return torch.from_numpy(self._profile.moments.count.reshape(self._profile.shape).copy())

    @property
    def mean(self) -> Tensor:
        """The mean."""
        return self._tensor(self._profile.moments.mean)

    @property
    def std(self) -> Tensor:
        """The standard deviation without Bessel's correction, as NumPy and LeRobot have it."""
        return self._tensor(self._profile.moments.std)

    @property
    def min(self) -> Tensor:
        """The least value."""
        return self._tensor(self._profile.moments.low)

    @property
    def max(self) -> Tensor:
        """The greatest value."""
        return self._tensor(self._profile.moments.high)

    @property
    def quantile_error(self) -> float:
        """The most by which a quantile is off, as a share of the values. 0 means exact."""
        sketch, profile = self._profile.sketch, self._profile
        if sketch is None:
            return 1.0
        counts = profile.moments.count.reshape(profile.shape).sum(profile.pooled_dims)
        return min(sketch.error / max(int(counts.min()), 1), 1.0)

    def quantile(self, q: float) -> Tensor:
        """The value below which the share `q` of each element's values lies.

        Args:
            q: From 0 to 1. The result is the true quantile for a `q` within `quantile_error` of it.

        Returns:
            A tensor with the shape of a row. For a uint8 image it has one value for each channel,
            and size 1 in all other dims.
        """
        if not 0 <= q <= 1:
            raise ValueError(f"q must lie between 0 and 1, got {q!r}")
        profile = self._profile
        values = quantile(*self._sample, q)
        if q in (0, 1):
            moments = profile.moments.pooled(profile.shape, profile.pooled_dims)
            values = np.where(moments.count > 0, moments.high if q else moments.low, np.nan)
        return torch.from_numpy(values.reshape(profile.sketch_shape))

    @cached_property
    def _sample(self) -> tuple[Array, Array]:
        if self._profile.sketch is None:
            raise SpecError(f"rows of more than {MOST_ELEMENTS:,} elements have no quantiles")
        return self._profile.sketch.sample()


def _numbers(profiles: dict[Key, Profile]) -> Iterator[Array]:
    for profile in profiles.values():
        yield np.array(profile.shape)
        yield from vars(profile.moments).values()
        if profile.sketch is not None:
            yield from profile.sketch.sample()


def profiles_of(found: Stats) -> dict[Key, Profile]:
    """All that is known of each array, for printing."""
    return found._profiles  # noqa: SLF001


def stats(
    source: PathLike | Iterable[PathLike],
    spec: TensorSpec | None = None,
    executor: Executor | None = None,
    *,
    progress: Callable[[int, int], object] | None = None,
    batch_dims: int = 1,
    episodes: str | None = None,
    ignore: str | Iterable[str | Key] = (),
) -> Stats:
    """The statistics of each element of a dataset, which is read a few rows at a time.

    Args:
        source: A path or several, as for `check_dataset`.
        spec: Chooses the arrays, and gives their keys, labels and units. By default, all arrays of
            numbers that hold rows are read. Videos are left out, with a warning.
        executor: Spreads the work, with the same result to the last digit.
        progress: Is called now and then with the bytes done and the bytes in all.
        batch_dims: How many leading dims of every array count rows.
        episodes: A pattern for the groups of a file that are episodes, such as `"data/demo_*"`.
        ignore: Keys to leave out. They may have wildcards.

    Returns:
        The statistics by key, and the episodes that are unusual.

    Raises:
        SpecError: If some of the data cannot be read, or its shapes or labels disagree.

    Example:
        >>> import numpy as np, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     np.savez(f"{folder}/day1.npz", action=[[0.0, 10.0], [4.0, 30.0]])
        ...     found = stats(folder)
        >>> found["action"].mean.tolist(), found["action"].quantile(0.25).tolist()
        ([2.0, 20.0], [1.0, 15.0])
    """
    if not isinstance(spec, TensorSpec | None):
        raise TypeError(f"expected a spec, got a {type(spec).__name__}; ts.load reads a spec file")
    if not isinstance(batch_dims, int) or batch_dims < 1:
        raise SpecError(f"batch_dims counts the dims of rows, so it cannot be {batch_dims!r}")
    if spec is not None:
        spec = spec.to("cpu")  # a worker may have no other device

    total, ignored = Survey(), Ignore(ignore)
    parts: list[tuple[Surveyor, Span]] = []
    watched: list[tuple[Surveyor, OpenFiles]] = []
    for place in list_files(as_paths(source), total.notices):
        with naming(place.file), OpenFiles() as files:
            job = Surveyor(
                place, find_source(place.file, episodes, spec), spec, batch_dims, ignored
            )
            parts += [(job, span) for span in job.divide(files)]
        watched.append((job, files))

    rows: Counter[int] = Counter()
    for job, result in run(parts, executor, progress):
        with naming(job.place.file):
            if isinstance(result, DataError):
                raise result
            total.merge(result)
            rows[job.place.shard] += result.rows
    for job, files in watched:
        with naming(job.place.file):
            files.require_unchanged()
            job.source.verify_counts(rows[job.place.shard])
    give_notices(total.notices)
    if not total.profiles:
        raise SpecError("the data holds no rows of numbers")

    unusual: list[tuple[Place, Unusual]] = []
    for key, profile in total.profiles.items():
        unusual += find_unusual(key, profile.traces, len(profile.moments.count))
        profile.traces = {}
    unusual.sort(key=lambda found: (found[0].shard, found[0].episode or 0))
    return Stats(total.profiles, total.rows, tuple(found for _, found in unusual))
