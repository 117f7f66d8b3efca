"""Checking files against a spec, in this process or on any executor."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import BrokenExecutor, Executor, Future, as_completed
from typing import Any

from tensorspecs.audit.readers import why
from tensorspecs.audit.scan import Part, divide, scan
from tensorspecs.audit.tally import Place, Tally
from tensorspecs.core.report import Report
from tensorspecs.core.spec import TensorSpec

PathLike = str | os.PathLike[str]


def check_dataset(
    source: PathLike | Iterable[PathLike],
    spec: TensorSpec | None = None,
    executor: Executor | None = None,
    *,
    strict: bool = False,
    progress: Callable[[int, int], object] | None = None,
) -> Report:
    """What is wrong with a dataset, which is read a few rows at a time and never changed.

    The report has exact counts, and the first three places at which each key breaks each rule. A
    file that cannot be read raises nothing: it is listed in `unread`, and the report is not `ok`.

    Args:
        source: A path or several: .npy, .npz, .safetensors, .pt and HDF5 files, TensorDict memmap
            folders, and Minari datasets. The first dim of every array counts rows.
        spec: The spec of one row. A Minari dataset has its own.
        executor: Spreads the work, with the same result. Its workers must see the same paths.
        strict: As for `TensorSpec.check`.
        progress: Is called now and then with the bytes done and the bytes in all.
    """
    if not isinstance(spec, TensorSpec | None):
        raise TypeError(f"expected a spec, got a {type(spec).__name__}; ts.load reads a spec file")
    if spec is not None:
        spec = spec.to("cpu")  # data is read on the host, and a worker may have no other device
    tally, parts = Tally(), list[Part]()
    for shard, file in enumerate(_paths(source)):
        place = Place(shard, file)
        try:
            parts += divide(place, spec, strict)
        except Exception as error:  # each format's library has errors of its own for damaged files
            tally.skip(place, why(error))

    done, total = 0, sum(part.size for part in parts)

    def advance(more: float) -> None:
        if progress is not None:
            progress(done + int(more), total)

    advance(0)
    results = _here(parts, advance) if executor is None else _elsewhere(parts, executor)
    for part, found in results:
        tally.merge(found)
        done += part.size
        advance(0)
    return tally.report()


def _paths(source: Any) -> list[str]:
    """One path or several as a list."""
    several = isinstance(source, Iterable) and not isinstance(source, str | Mapping)
    paths: list[Any] = list(source) if several else [source]
    if not paths:
        raise ValueError("the list of files is empty; did a pattern match nothing?")
    if not all(isinstance(path, str | os.PathLike) for path in paths):
        raise TypeError(
            f"expected a path or a list of paths, got a {type(source).__name__}; "
            "spec.check takes data that is in memory"
        )
    return [os.fspath(path) for path in paths]


def _here(parts: list[Part], advance: Callable[[float], None]) -> Iterator[tuple[Part, Tally]]:
    for part in parts:
        yield part, scan(part, advance)


def _elsewhere(parts: list[Part], executor: Executor) -> Iterator[tuple[Part, Tally]]:
    pending: dict[Future[Tally], Part] = {}
    try:
        for part in parts:
            try:
                pending[executor.submit(scan, part)] = part
            except BrokenExecutor as error:
                yield part, _lost(part, error)
        for future in as_completed(pending):
            part = pending.pop(future)
            try:
                found = future.result()
            except Exception as error:  # `scan` raises nothing, so the fault is the worker's
                found = _lost(part, error)
            yield part, found
    finally:
        for future in pending:
            future.cancel()


def _lost(part: Part, error: Exception) -> Tally:
    # Dask's error for this is known by name, so that Dask need not be imported.
    died = isinstance(error, BrokenExecutor) or type(error).__name__ == "KilledWorker"
    cause = "died" if died else f"failed with {type(error).__name__}: {error!s:.200}"
    tally = Tally()
    tally.skip(part.place, f"was not fully checked, because a worker {' '.join(cause.split())}")
    return tally
