"""Checking files against a spec, in this process or on any executor."""

from collections.abc import Callable, Iterable
from concurrent.futures import Executor

from tensorspecs.core.errors import Key, SpecError
from tensorspecs.core.report import Report
from tensorspecs.core.spec import TensorSpec
from tensorspecs.datasets.entries import leaves_of, without
from tensorspecs.datasets.errors import DataError
from tensorspecs.datasets.formats import PathLike, as_paths, find_source, list_files
from tensorspecs.datasets.formats.disk import OpenFiles
from tensorspecs.datasets.formats.source import Source, Span
from tensorspecs.datasets.scan import Checker
from tensorspecs.datasets.scan_episodes import EpisodeChecker
from tensorspecs.datasets.selection import notice_uneven_names
from tensorspecs.datasets.tally import Tally
from tensorspecs.datasets.work import for_workers, give_notices, run
from tensorspecs.statistics.names import Ignore

NO_SPEC = "brings no spec of its own; give one, or pass finite=True (--finite) to find NaN"


def check_dataset(
    source: PathLike | Iterable[PathLike],
    spec: TensorSpec | None = None,
    executor: Executor | None = None,
    *,
    strict: bool = False,
    progress: Callable[[int, int], object] | None = None,
    batch_dims: int = 1,
    episodes: str | None = None,
    finite: bool = False,
    ignore: str | Iterable[str | Key] = (),
) -> Report:
    """Check the files of a dataset against a spec. They are streamed, and never changed.

    Args:
        source: A path or several: .npy, .npz, .safetensors, .pt, HDF5 and Parquet files, zarr
            stores, TensorDict memmap folders, TorchRL's replay buffers, Minari and LeRobot
            datasets, and folders of any of these.
        spec: The spec of one row, which must have exactly its shape. Minari and LeRobot datasets
            bring one. Without any, the rows must only be readable and finite.
        executor: A process pool or any other executor that shares the work. The report is the
            same. Its workers must see the same paths.
        strict: Also report keys that the spec lacks, and NaN or infinity anywhere.
        progress: Is called now and then with the bytes done and the bytes in all.
        batch_dims: How many leading dims of every array count rows. With 0, a file is one row.
        episodes: A pattern for the groups of a file that are episodes, such as `"data/demo_*"`.
        finite: Also report NaN and infinity where the spec allows them.
        ignore: A name such as `"arm.pos"`, or a list of names or nested keys, to leave out. They
            may have wildcards.

    Returns:
        A report with exact counts, and the first three places at which each key breaks each rule.
        It is `ok` only if every value that the spec names was read and checked. A file that cannot
        be read raises nothing: it is listed in `unread`.

    Raises:
        TypeError: If `source` is not made of paths, or `spec` is not a spec.
        ValueError: If `source` is an empty list, or `batch_dims` is negative.

    Example:
        >>> import numpy as np, tempfile
        >>> import tensorspecs as ts
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     np.save(f"{folder}/x.npy", np.float32([[0, 1], [0, 5]]))
        ...     report = ts.check_dataset(f"{folder}/x.npy", ts.Bounded(0, 1, (2,)))
        >>> report.ok, report.rows
        (False, 2)
        >>> (found,) = report.violations
        >>> found.index, found.value, found.reason
        ((1, 1), 5.0, 'is above 1.0')
    """
    spec = for_workers(spec)
    if not isinstance(batch_dims, int) or batch_dims < 0:
        raise SpecError(f"batch_dims counts dims, so it cannot be {batch_dims!r}")

    total, ignored = Tally(), Ignore(ignore)
    parts: list[tuple[Checker, Span]] = []
    watched: list[tuple[Checker, OpenFiles]] = []
    paths = as_paths(source)
    given_paths = set(paths)
    for place in list_files(paths, total.notices):
        with total.skipping(place):
            with OpenFiles() as files:
                found = find_source(place.file, episodes, spec)
                row_spec = _spec_for(found, spec, ignored)
                if row_spec is None:
                    if found.needs_spec and not finite and place.file in given_paths:
                        raise DataError(NO_SPEC)
                    total.notices.add("without a spec, values are only checked to be finite")
                needs_finite = finite or found.always_finite or row_spec is None
                kind = EpisodeChecker if found.separate_entries else Checker
                checker = kind(place, found, row_spec, strict, batch_dims, needs_finite, ignored)
                spans = checker.divide(files)
            parts += [(checker, span) for span in spans]
            watched.append((checker, files))

    tallies = {checker.place: Tally() for checker, _ in watched}
    for checker, result in run(parts, executor, progress):
        if isinstance(result, DataError):
            tallies[checker.place].skip(checker.place, str(result))
        else:
            tallies[checker.place].merge(result)
    for checker, files in watched:
        tally = tallies[checker.place]
        with tally.skipping(checker.place):
            files.require_unchanged()
            checker.source.conclude(checker.place, tally)
        total.merge(tally)
    notice_uneven_names(total.name_sets, total.notices)
    give_notices(total.notices)
    return total.report()


def _spec_for(source: Source, given: TensorSpec | None, ignore: Ignore) -> TensorSpec | None:
    """The given spec, or else the dataset's, without the ignored keys."""
    spec = given
    if spec is None:
        spec = source.spec
    if spec is None or not ignore:
        return spec
    keys = [key for key, _ in leaves_of(spec)]
    rest: TensorSpec | None = without(spec, {}, [key for key in keys if key and key in ignore])[0]
    remaining = dict(leaves_of(rest))
    if any(key not in remaining and key not in ignore for key in keys):
        raise DataError("cannot be checked: only a Composite can have an entry ignored")
    return rest
