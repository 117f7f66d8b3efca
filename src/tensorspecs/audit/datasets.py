"""Checking files against a spec, in this process or on any executor."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import Executor

from tensorspecs.audit.entries import leaves_of, without
from tensorspecs.audit.names import Ignore
from tensorspecs.audit.places import Place
from tensorspecs.audit.scan import Job
from tensorspecs.audit.sources import as_paths, find_source, list_files
from tensorspecs.audit.sources.columns import DataError, why
from tensorspecs.audit.sources.disk import OpenFiles
from tensorspecs.audit.sources.source import Source, Span
from tensorspecs.audit.tally import Tally
from tensorspecs.audit.work import give_notices, run
from tensorspecs.core.errors import Key, SpecError
from tensorspecs.core.report import Report
from tensorspecs.core.spec import TensorSpec

PathLike = str | os.PathLike[str]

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
    """What is wrong with a dataset, which is read a few rows at a time and never changed.

    Args:
        source: A path or several: .npy, .npz, .safetensors, .pt, HDF5 and Parquet files, zarr
            stores, TensorDict memmap folders, TorchRL's replay buffers, Minari and LeRobot
            datasets, and folders of any of these.
        spec: The spec of one row, which must have exactly its shape. Minari and LeRobot datasets
            bring one. Without any, the rows must only be readable and finite.
        executor: Spreads the work, with the same result. Its workers must see the same paths.
        strict: As for `TensorSpec.check`.
        progress: Is called now and then with the bytes done and the bytes in all.
        batch_dims: How many leading dims of every array count rows. With 0, a file is one row.
        episodes: A pattern for the groups of a file that are episodes, such as `"data/demo_*"`.
        finite: Also report NaN and infinity where the spec allows them.
        ignore: Keys to leave out of the spec and the data. They may have wildcards.

    Returns:
        A report with exact counts, and the first three places at which each key breaks each rule.
        It is `ok` only if every value that the spec names was read and checked. A file that cannot
        be read raises nothing: it is listed in `unread`.

    Example:
        >>> import numpy as np, tempfile
        >>> from tensorspecs import Bounded
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     np.save(f"{folder}/x.npy", np.float32([[0, 1], [0, 5]]))
        ...     report = check_dataset(f"{folder}/x.npy", Bounded(0, 1, (2,)))
        >>> (found,) = report.violations
        >>> found.index, found.reason
        ((1, 1), 'is above 1.0')
    """
    if not isinstance(spec, TensorSpec | None):
        raise TypeError(f"expected a spec, got a {type(spec).__name__}; ts.load reads a spec file")
    if not isinstance(batch_dims, int) or batch_dims < 0:
        raise SpecError(f"batch_dims counts dims, so it cannot be {batch_dims!r}")
    if spec is not None:
        spec = spec.to("cpu")  # data is read on the host, and a worker may have no other device

    total, ignored = Tally(), Ignore(ignore)
    parts: list[tuple[Job, Span]] = []
    watched: list[tuple[Job, OpenFiles]] = []
    paths = as_paths(source)
    named = set(paths)
    for place in list_files(paths, total.notices):
        try:
            with OpenFiles() as files:
                found = find_source(place.file, episodes, spec)
                its_spec = _spec_for(found, spec, ignored)
                if its_spec is None:
                    if found.needs_spec and not finite and place.file in named:
                        raise DataError(NO_SPEC)
                    total.notices.add("without a spec, values are only checked to be finite")
                its_finite = finite or found.always_finite or its_spec is None
                job = Job(place, found, its_spec, strict, batch_dims, its_finite, ignored)
                parts += [(job, span) for span in job.divide(files)]
            watched.append((job, files))
        except Exception as error:  # each format's library has its errors for damaged files
            total.skip(place, why(error))

    tallies: dict[Place, Tally] = defaultdict(Tally)
    for job, result in run(parts, executor, progress):
        if isinstance(result, DataError):
            tallies[job.place].skip(job.place, str(result))
        else:
            tallies[job.place].merge(result)
    for job, files in watched:
        tally = tallies[job.place]
        try:
            files.require_unchanged()
            job.source.conclude(job.place, tally)
        except Exception as error:
            tally.skip(job.place, why(error))
        total.merge(tally)
    give_notices(total.notices)
    return total.report()


def _spec_for(source: Source, given: TensorSpec | None, ignore: Ignore) -> TensorSpec | None:
    spec = source.spec if given is None else given
    if spec is None or not ignore:
        return spec
    ignored = [key for key, _ in leaves_of(spec) if key and key in ignore]
    rest: TensorSpec | None = without(spec, {}, ignored)[0]
    kept = dict(leaves_of(rest))
    for key, _ in leaves_of(spec):
        if key not in kept and key not in ignore:
            raise DataError("cannot be checked: only a Composite can have an entry ignored")
    return rest
