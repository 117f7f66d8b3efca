"""Checking files against a spec, in this process or on any executor."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Executor, Future, as_completed

from tensorspecs.audit.scan import Job
from tensorspecs.audit.sources import as_paths, find_source
from tensorspecs.audit.sources.columns import DataError, why
from tensorspecs.audit.sources.disk import OpenFiles
from tensorspecs.audit.sources.source import Span
from tensorspecs.audit.tally import Place, Tally
from tensorspecs.core.errors import SpecError
from tensorspecs.core.report import Report
from tensorspecs.core.spec import TensorSpec

PathLike = str | os.PathLike[str]
Part = tuple[Job, Span]


def check_dataset(
    source: PathLike | Iterable[PathLike],
    spec: TensorSpec | None = None,
    executor: Executor | None = None,
    *,
    strict: bool = False,
    progress: Callable[[int, int], object] | None = None,
    batch_dims: int = 1,
) -> Report:
    """What is wrong with a dataset, which is read a few rows at a time and never changed.

    Args:
        source: A path or several: .npy, .npz, .safetensors, .pt and HDF5 files, TensorDict memmap
            folders, the storage folders of TorchRL's replay buffers, and Minari datasets.
        spec: The spec of one row, which must have exactly its shape. A Minari dataset brings one.
        executor: Spreads the work, with the same result. Its workers must see the same paths.
        strict: As for `TensorSpec.check`.
        progress: Is called now and then with the bytes done and the bytes in all.
        batch_dims: How many leading dims of every array count rows. With 0, a file is one row.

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

    total = Tally()
    parts: list[Part] = []
    watched: list[tuple[Job, OpenFiles]] = []
    for shard, file in enumerate(as_paths(source)):
        place = Place(shard, file)
        try:
            with OpenFiles() as files:
                job = _job(place, spec, strict, batch_dims)
                parts += [(job, span) for span in job.divide(files)]
            watched.append((job, files))
        except Exception as error:  # each format's library has its errors for damaged files
            total.skip(place, why(error))

    tallies = _run(parts, executor, progress)
    for job, files in watched:
        tally = tallies[job.place]
        try:
            files.require_unchanged()
            job.source.verify_counts(None if tally.unread else tally.rows)
        except Exception as error:
            tally.skip(job.place, why(error))
        total.merge(tally)
    return total.report()


def _job(place: Place, spec: TensorSpec | None, strict: bool, batch_dims: int) -> Job:
    source = find_source(place.file)
    if spec is None:
        spec = source.spec
    if spec is None:
        raise DataError("brings no spec of its own, as only Minari datasets do; give one")
    return Job(place, source, spec, strict, batch_dims)


def _run(
    parts: list[Part], executor: Executor | None, progress: Callable[[int, int], object] | None
) -> dict[Place, Tally]:
    """The tally of each source."""
    done, total = 0, sum(span.size for _, span in parts)

    def advance(more: float) -> None:
        if progress is not None:
            progress(done + int(more), total)

    advance(0)
    results: Iterator[tuple[Job, Span, Tally]]
    if executor is None:
        results = ((job, span, job.scan(span, advance)) for job, span in parts)
    else:
        results = _run_on(executor, parts)
    tallies: dict[Place, Tally] = defaultdict(Tally)
    for job, span, tally in results:
        tallies[job.place].merge(tally)
        done += span.size
        advance(0)
    return tallies


def _run_on(executor: Executor, parts: list[Part]) -> Iterator[tuple[Job, Span, Tally]]:
    pending: dict[Future[Tally], Part] = {}
    try:
        for job, span in parts:
            try:
                pending[executor.submit(Job.scan, job, span)] = job, span
            except BrokenExecutor as error:
                yield job, span, _lost(job, error)
        for future in as_completed(pending):
            job, span = pending.pop(future)
            try:
                tally = future.result()
            except Exception as error:  # `scan` raises nothing, so the fault is the worker's
                tally = _lost(job, error)
            yield job, span, tally
    finally:
        for future in pending:
            future.cancel()


def _lost(job: Job, error: Exception) -> Tally:
    # Dask's error for this is known by name, so that Dask need not be imported.
    if isinstance(error, BrokenExecutor) or type(error).__name__ == "KilledWorker":
        cause = "died"
    else:
        cause = " ".join(f"failed with {type(error).__name__}: {error!s:.200}".split())
    tally = Tally()
    tally.skip(job.place, f"was not fully checked, because a worker {cause}")
    return tally
