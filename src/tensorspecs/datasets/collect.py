"""Computing the statistics of a dataset."""

from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import Executor

from tensorspecs.core.errors import Key, SpecError
from tensorspecs.core.spec import TensorSpec
from tensorspecs.datasets.errors import DataError
from tensorspecs.datasets.formats import PathLike, as_paths, find_source, list_files
from tensorspecs.datasets.formats.disk import OpenFiles
from tensorspecs.datasets.formats.source import Span
from tensorspecs.datasets.selection import notice_uneven_names
from tensorspecs.datasets.stats_scan import PartialStats, StatsCollector
from tensorspecs.datasets.stream import errors_naming
from tensorspecs.datasets.work import for_workers, give_notices, run
from tensorspecs.statistics.names import Ignore
from tensorspecs.statistics.places import Place
from tensorspecs.statistics.stats import Stats, make_stats
from tensorspecs.statistics.unusual import Unusual, find_unusual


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
    """Compute the statistics of each element of a dataset, which is streamed.

    Args:
        source: A path or several, as for `check_dataset`.
        spec: Chooses the arrays, and gives their keys, labels and units. By default, all arrays of
            numbers that hold rows are read. Videos are left out, with a warning.
        executor: A process pool or any other executor that shares the work. The result is the same
            to the last digit.
        progress: Is called now and then with the bytes done and the bytes in all.
        batch_dims: How many leading dims of every array count rows.
        episodes: A pattern for the groups of a file that are episodes, such as `"data/demo_*"`.
        ignore: A name such as `"arm.pos"`, or a list of names or nested keys, to leave out. They
            may have wildcards.

    Returns:
        The statistics by key, and the episodes that are unusual.

    Raises:
        SpecError: If some of the data cannot be read, or its shapes or labels disagree.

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
    spec = for_workers(spec)
    if not isinstance(batch_dims, int) or batch_dims < 1:
        raise SpecError(f"batch_dims counts the dims of rows, so it cannot be {batch_dims!r}")

    total, ignored = PartialStats(), Ignore(ignore)
    parts: list[tuple[StatsCollector, Span]] = []
    watched: list[tuple[StatsCollector, OpenFiles]] = []
    for place in list_files(as_paths(source), total.notices):
        with errors_naming(place.file), OpenFiles() as files:
            found = find_source(place.file, episodes, spec)
            collector = StatsCollector(place, found, spec, batch_dims, ignored)
            parts += [(collector, span) for span in collector.divide(files)]
        watched.append((collector, files))

    rows: Counter[Place] = Counter()
    for collector, result in run(parts, executor, progress):
        with errors_naming(collector.place.file):
            if isinstance(result, DataError):
                raise result
            total.merge(result)
            rows[collector.place] += result.rows
    for collector, files in watched:
        with errors_naming(collector.place.file):
            files.require_unchanged()
            collector.source.verify_counts(rows[collector.place])
    notice_uneven_names(total.name_sets, total.notices)
    give_notices(total.notices)
    if not total.arrays:
        raise SpecError("the data holds no rows of numbers")

    arrays = {array.key: array for array in total.arrays.values()}
    unusual: list[tuple[Place, Unusual]] = []
    for key, array in arrays.items():
        unusual += find_unusual(key, array.episodes, len(array.moments.count))
        array.episodes = {}  # a large dataset's summaries would fill the result
    unusual.sort(key=lambda pair: (pair[0].shard, pair[0].episode or 0))
    return make_stats(arrays, total.rows, (warning for _, warning in unusual))
