"""Spreading the parts of a dataset over an executor."""

import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Executor, Future
from typing import Any, Protocol

from tensorspecs.core.errors import printable
from tensorspecs.core.spec import TensorSpec
from tensorspecs.datasets.errors import DataError
from tensorspecs.datasets.formats.source import Span

Progress = Callable[[int, int], object]


class Notice(UserWarning):
    """Says what was left out of a result that is otherwise complete."""


class Scanner(Protocol):
    """The work on one source."""

    def scan(self, span: Span, advance: Callable[[float], None] = ...) -> Any:
        """The result for a span. Bad data never raises."""


def for_workers(spec: TensorSpec | None) -> TensorSpec | None:
    """The user's spec on the CPU, where data is read. A worker may have no other device."""
    if spec is None:
        return None
    if not isinstance(spec, TensorSpec):
        raise TypeError(f"expected a spec, got a {type(spec).__name__}; ts.load reads a spec file")
    return spec.to("cpu")


def give_notices(notices: Iterable[str]) -> None:
    """Warn the caller of a public function."""
    for notice in sorted(notices):
        warnings.warn(printable(notice), Notice, stacklevel=3)


def run(
    parts: list[tuple[Any, Span]], executor: Executor | None, progress: Progress | None
) -> Iterator[tuple[Any, Any]]:
    """Each part's `Scanner` with its result, or with a `DataError` if its worker failed.

    They come in the order of the parts, so that floats add up alike on any executor.
    """
    done, total = 0, sum(span.size for _, span in parts)

    def advance(more: float) -> None:
        if progress is not None:
            progress(done + int(more), total)

    advance(0)
    results: Iterator[Any]
    if executor is None:
        results = (scanner.scan(span, advance) for scanner, span in parts)
    else:
        results = _run_on(executor, parts)
    for (scanner, span), result in zip(parts, results, strict=True):
        yield scanner, result
        done += span.size
        advance(0)


def _run_on(executor: Executor, parts: list[tuple[Scanner, Span]]) -> Iterator[Any]:
    pending: deque[Future[Any]] = deque()
    try:
        for scanner, span in parts:
            try:
                pending.append(executor.submit(type(scanner).scan, scanner, span))
            except BrokenExecutor as error:
                pending.append(Future())
                pending[-1].set_exception(error)
        while pending:
            try:
                result = pending[0].result()
            except Exception as error:  # `scan` raises nothing, so the fault is the worker's
                result = _worker_failure(error)
            pending.popleft()
            yield result
    finally:
        for future in pending:
            future.cancel()


def _worker_failure(error: Exception) -> DataError:
    # Dask's error for this is known by name, so that Dask need not be imported.
    if isinstance(error, BrokenExecutor) or type(error).__name__ == "KilledWorker":
        cause = "died"
    else:
        cause = " ".join(f"failed with {type(error).__name__}: {error!s:.200}".split())
    return DataError(f"was not fully checked, because a worker {cause}")
