"""Computing the statistics of a dataset."""

from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np

from tensorspecs.containers.walk import flat_entries
from tensorspecs.core.errors import Key, SpecError, dotted
from tensorspecs.core.labels import Texts, texts_of
from tensorspecs.core.leaf import Leaf
from tensorspecs.core.shapes import Shape, ends_with
from tensorspecs.core.spec import TensorSpec
from tensorspecs.core.verdicts import Episode
from tensorspecs.datasets.chunks import Chunk, error_at
from tensorspecs.datasets.columns import STORED_TWICE, Undecoded
from tensorspecs.datasets.coverage import Coverage, EpisodeId, explain
from tensorspecs.datasets.episodes import Comparison, Episodes
from tensorspecs.datasets.formats import PathLike
from tensorspecs.datasets.formats.source import Part
from tensorspecs.datasets.keys import Ignore
from tensorspecs.datasets.reader import Reader
from tensorspecs.datasets.scan import Accumulator, scan, warn_of_notes
from tensorspecs.datasets.selection import Selection
from tensorspecs.datasets.skipping import Skip
from tensorspecs.statistics.array_stats import ArrayStats
from tensorspecs.statistics.quantiles import Array
from tensorspecs.statistics.stats import Known, Stats, Unusual, flat_name, make_stats


def stats(
    source: PathLike | Iterable[PathLike],
    spec: TensorSpec | None = None,
    executor: Executor | None = None,
    *,
    progress: Callable[[int, int], object] | None = None,
    batch_dims: int = 1,
    episodes: str | None = None,
    ignore: str | Iterable[str | Key] = (),
    skip: PathLike | Iterable[int | Episode] = (),
) -> Stats:
    """Compute the statistics of each element of a dataset, which is streamed.

    Args:
        source: A path or several, as for `check_dataset`.
        spec: Chooses the arrays, and gives their keys, labels and units. By default, all arrays of
            numbers that hold rows are read. A video is described by a sample of its frames.
        executor: A process pool or any other executor that shares the work. The result is the same
            to the last digit.
        progress: Is called now and then with the bytes done and the bytes in all.
        batch_dims: How many leading dims of every array count rows.
        episodes: A pattern for the groups of a file that are episodes, such as `"data/demo_*"`.
        ignore: A name such as `"arm.pos"`, or a list of names or nested keys, to leave out. They
            may have wildcards.
        skip: Episodes to leave out: their numbers, items of `report.episodes`, or the path of a
            drop list, of which those under `"drop"` count.

    Returns:
        The statistics by key, and the episodes that are unusual.

    Raises:
        SpecError: If some of the data cannot be read, its shapes or labels disagree, or an episode
            to skip is not in it.

    Example:
        >>> import numpy as np, tempfile
        >>> import tensorspecs as ts
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     np.savez(f"{folder}/day1.npz", action=[[0.0, 10.0], [4.0, 30.0]])
        ...     np.savez(f"{folder}/day2.npz", action=[[2.0, 50.0]])
        ...     stats = ts.stats(folder)
        >>> stats.rows, stats["action"].mean
        (3, tensor([ 2., 30.], dtype=torch.float64))
    """
    selection = Selection(spec, batch_dims, episodes, Ignore(ignore), skip=Skip(skip))
    if batch_dims == 0:
        raise SpecError("the first dim of a file's arrays counts rows, so batch_dims is at least 1")
    statistics, by_episode = Statistics(), Episodes()
    coverage = scan(source, selection, [statistics, by_episode], executor, progress)
    for name, reason in statistics.undecoded.items():
        statistics.arrays.pop(name, None)  # as a part of a video would pass for all of it
        coverage.notes.add(f"left out the video {name}: {reason}")
    warn_of_notes(coverage)
    if coverage.skipped and not coverage.rows:
        count = len({(file, number) for (_, number), file in coverage.skipped})
        which = "the only episode" if count == 1 else f"all {count:,} episodes"
        raise SpecError(f"skip leaves out {which}, so no rows remain")
    if not statistics.arrays:
        raise SpecError("the data holds no rows of numbers")
    arrays: dict[Key, Known] = {array.key: array for array in statistics.arrays.values()}
    return make_stats(arrays, coverage.rows, _unusual(statistics, Comparison(by_episode)))


def _unusual(statistics: "Statistics", comparison: Comparison) -> list[Unusual]:
    """The findings about episodes, each under the key that its array has in the statistics."""
    found = [
        (episode, name, f"has values that are not finite, which are left out: {count}")
        for (episode, name), count in statistics.not_finite.items()
    ]
    main = comparison.state or comparison.action or next(iter(statistics.arrays.values()))
    for at, findings in comparison.findings.items():
        for finding in findings:
            name = flat_name(main.key if finding.rule == "short" else finding.key)
            found.append((comparison.episodes[at], name, str(replace(finding, key=()))))
    return [
        Unusual(episode.file, episode.number, statistics.arrays[name].key, reason)
        for episode, name, reason in sorted(found, key=lambda item: item[0].order)
        if name in statistics.arrays
    ]


class Statistics(Accumulator):
    """The statistics of each array of numbers."""

    def __init__(self) -> None:
        #: By flat name, since one file may have `arm/pos` where another has the group `arm`.
        self.arrays: dict[str, ArrayStats] = {}
        self.not_finite = Counter[tuple[EpisodeId, str]]()
        #: Why a video could not be sampled, by its flat name.
        self.undecoded: dict[str, str] = {}
        self._frames: Any = None
        self._videos: dict[Key, set[int | None]] = {}

    def begin(self, reader: Reader, part: Part, coverage: Coverage) -> None:
        self._frames = partial(reader.source.frames, part)

    def add(self, chunk: Chunk) -> None:
        leaves = dict(flat_entries(chunk.spec))
        _require_arrays(chunk, leaves)
        for key, column in chunk.columns.items():
            if isinstance(column, Undecoded) and chunk.rows:
                episodes = self._videos.setdefault(key, set())
                episodes.update(number for number, _ in chunk.location.runs(chunk.rows))
        for key, rows in chunk.numbers():
            spec, units = leaves.get(key), None
            labels: Texts | None = chunk.columns[key].labels
            if isinstance(spec, Leaf):
                _require_described(key, rows.shape[1:], labels, spec)
                labels, units = texts_of(spec, "labels") or labels, texts_of(spec, "units")
            elif chunk.spec is not None:
                continue
            self._add(key, rows, labels, units)
            if rows.dtype.kind == "f" and not np.isfinite(rows).all():
                self._count_not_finite(chunk, flat_name(key), ~np.isfinite(rows))

    def _add(self, key: Key, rows: Array, labels: Texts | None, units: Texts | None) -> None:
        if (name := flat_name(key)) in self.arrays:
            self.arrays[name].add(rows, labels)
        else:
            self.arrays[name] = ArrayStats.of(key, rows, labels, units)

    def finish(self) -> None:
        for key, episodes in self._videos.items():
            try:
                for frame in self._frames(key, episodes):  # each pixel counts as a row
                    self._add(key, frame.reshape(-1, 1, 1, frame.shape[-1]), None, None)
            except Exception as error:  # datasets are often downloaded without their videos
                self.undecoded[flat_name(key)] = explain(error)
        self._frames, self._videos = None, {}  # a worker need not send them back

    def _count_not_finite(self, chunk: Chunk, name: str, flags: Array) -> None:
        location, rows, start = chunk.location, chunk.rows or range(1), 0
        counts = flags.reshape(len(rows), -1).sum(1)
        for number, steps in location.runs(rows):
            if count := int(counts[start : start + len(steps)].sum()):
                self.not_finite[EpisodeId(location.shard, location.file, number), name] += count
            start += len(steps)

    def merge(self, later: Self) -> None:
        self.not_finite.update(later.not_finite)
        self.undecoded = later.undecoded | self.undecoded
        for name, array in later.arrays.items():
            if self.arrays.setdefault(name, array) is not array:
                self.arrays[name].merge(array)


def _require_arrays(chunk: Chunk, leaves: dict[Key, TensorSpec]) -> None:
    """Raise if an array is missing or has two names, and mention those that have no statistics."""
    notes, names = chunk.coverage.notes, set()
    for key in chunk.columns:
        if flat_name(key) in names:
            raise error_at(key, STORED_TWICE)
        names.add(flat_name(key))
    for key, spec in leaves.items():
        if not isinstance(spec, Leaf):
            notes.add(f"left out {dotted(key)}, as a {type(spec).__name__} has no statistics")
        elif key not in chunk.columns:
            raise error_at(key, "is missing")


def _require_described(key: Key, shape: Shape, labels: Texts | None, spec: Leaf) -> None:
    if len(shape) != spec.ndim or not ends_with(shape, spec.shape):
        raise error_at(key, f"has rows of shape {shape}, not {tuple(spec.shape)}")
    wanted = texts_of(spec, "labels")
    if labels and isinstance(wanted, tuple) and wanted != labels:
        raise error_at(key, f"has the labels {list(labels)}, not {list(wanted)}")
