"""The one pass over a dataset, which gives its rows to accumulators a chunk at a time."""

import copy
import warnings
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Executor, Future, ProcessPoolExecutor
from typing import Self

import torch

from tensorspecs.core.errors import SpecError
from tensorspecs.datasets.chunks import Chunk
from tensorspecs.datasets.coverage import Coverage, disagreements
from tensorspecs.datasets.formats import PathLike, find_source, list_files
from tensorspecs.datasets.formats.disk import OpenFiles
from tensorspecs.datasets.formats.source import Part
from tensorspecs.datasets.keys import first_few
from tensorspecs.datasets.reader import Reader
from tensorspecs.datasets.selection import Selection

Progress = Callable[[int, int], object]


class Notice(UserWarning):
    """Says what was left out of a result that is otherwise complete."""


class Accumulator(ABC):
    """Sums up chunks. Each part of a dataset gets a copy of the empty one, perhaps on a worker.

    If a method raises, the episode or the file counts as unread.
    """

    def begin(self, reader: Reader, part: Part, coverage: Coverage) -> None:  # noqa: B027
        """Get ready for the chunks of a part."""

    @abstractmethod
    def add(self, chunk: Chunk) -> None:
        """Take in the next chunk."""

    def finish(self) -> None:  # noqa: B027
        """Do what is left once all chunks of the part have been seen."""

    @abstractmethod
    def merge(self, later: Self) -> None:
        """Take in the copy that has seen the next part."""


def scan(
    source: PathLike | Iterable[PathLike],
    selection: Selection,
    accumulators: Sequence[Accumulator],
    executor: Executor | None = None,
    progress: Progress | None = None,
    keep_going: bool = False,
) -> Coverage:
    """Fill empty accumulators with the selected data, and return what was and was not read.

    Parts are merged in their order, so that floats add up alike on any executor. Unread data
    raises a `SpecError`, unless `keep_going`.
    """
    total = Coverage()

    def stop_if_unread(coverage: Coverage) -> None:
        if coverage.failures and not keep_going:
            raise SpecError(str(coverage.unread()[0]))

    jobs: list[tuple[Reader, Part]] = []
    watched = {}
    for location in list_files(source, total.notes):
        if selection.skip.takes(location, location.episode, total.skipped):
            continue
        with total.skipping(location), OpenFiles() as files:
            reader = Reader.of(location, find_source(location.file, selection.episodes), selection)
            jobs += [(reader, part) for part in reader.source.parts(files, reader.measure)]
            watched[location] = reader.source, files, Coverage()
        stop_if_unread(total)

    for reader, (found, filled) in _run(jobs, copy.deepcopy(accumulators), executor, progress):
        *_, coverage = watched[reader.location]
        coverage.merge(found)
        with coverage.skipping(reader.location):
            for accumulator, later in zip(accumulators, filled, strict=False):
                accumulator.merge(later)
        stop_if_unread(coverage)

    for location, (opened, files, coverage) in watched.items():
        with coverage.skipping(location):
            files.require_unchanged()
            opened.verify_counts(None if coverage.failures or coverage.skipped else coverage.rows)
        stop_if_unread(coverage)
        total.merge(coverage)
    selection.skip.require_met(total.skipped)
    return total


def warn_of_notes(coverage: Coverage) -> None:
    """Tell the caller of a public function whose result has no place for notes."""
    names = sorted({name or "the array" for _, name, _ in disagreements(coverage)})
    if names:
        coverage.notes.add(f"the files or episodes differ in {first_few(names)}")
    for note in coverage.sorted_notes():
        warnings.warn(note, Notice, stacklevel=3)


#: What a part gives. If its worker failed, there are no accumulators.
Scanned = tuple[Coverage, Sequence[Accumulator]]


def _scan_part(
    reader: Reader,
    part: Part,
    empty: Sequence[Accumulator],
    advance: Callable[[float], None] = lambda size: None,
) -> Scanned:
    """Scan one part, telling `advance` how much of its size is done. Bad data never raises."""
    coverage, accumulators = Coverage(), copy.deepcopy(empty)
    with coverage.skipping(reader.location), OpenFiles() as files:
        for accumulator in accumulators:
            accumulator.begin(reader, part, coverage)
        for done, opened in enumerate(reader.source.read(files, part), 1):
            with coverage.skipping(opened.location_in(reader.location)):  # on to the next episode
                for chunk in reader.chunks(opened, coverage):
                    for accumulator in accumulators:
                        accumulator.add(chunk)
                    coverage.rows += chunk.steps
                    if opened.rows and chunk.rows:
                        done = max(done, chunk.rows.stop - opened.rows.start)
                    del chunk  # before the next is read
                    advance(part.size * min(done / max(len(part.numbers), 1), 1))
                    files.require_unchanged()  # a mapped file that shrinks would end the process
            if coverage.failures:  # a change ends the entire part
                files.require_unchanged()
        for accumulator in accumulators:
            accumulator.finish()
    return coverage, accumulators


def _run(
    jobs: list[tuple[Reader, Part]],
    empty: Sequence[Accumulator],
    executor: Executor | None,
    progress: Progress | None,
) -> Iterator[tuple[Reader, Scanned]]:
    done, total = 0, sum(part.size for _, part in jobs)

    def advance(more: float) -> None:
        if progress is not None:
            progress(done + int(more), total)

    advance(0)
    results: Iterator[Scanned]
    if executor is None:
        results = (_scan_part(reader, part, empty, advance) for reader, part in jobs)
    else:
        results = _run_on(executor, jobs, empty)
    for (reader, part), result in zip(jobs, results, strict=True):
        yield reader, result
        done += part.size
        advance(0)


def _run_on(
    executor: Executor, jobs: list[tuple[Reader, Part]], empty: Sequence[Accumulator]
) -> Iterator[Scanned]:
    work = _scan_in_child if isinstance(executor, ProcessPoolExecutor) else _scan_part
    pending: deque[Future[Scanned]] = deque()
    try:
        for reader, part in jobs:
            try:
                pending.append(executor.submit(work, reader, part, empty))
            except BrokenExecutor as error:
                pending.append(Future())
                pending[-1].set_exception(error)
        for reader, _ in jobs:
            try:
                result = pending[0].result()
            except ImportError:
                raise
            except Exception as error:  # bad data raises nothing, so the fault is the worker's
                result = Coverage(), ()
                result[0].skip(reader.location, _worker_failure(error))
            pending.popleft()
            yield result
    finally:
        for future in pending:
            future.cancel()


def _scan_in_child(reader: Reader, part: Part, empty: Sequence[Accumulator]) -> Scanned:
    torch.set_num_threads(1)  # its threads do not survive a fork, and it would wait for them
    return _scan_part(reader, part, empty)


def _worker_failure(error: Exception) -> str:
    # Dask's error for this is known by name, so that Dask need not be imported.
    if isinstance(error, BrokenExecutor) or type(error).__name__ == "KilledWorker":
        cause = "died"
    else:
        cause = " ".join(f"failed with {type(error).__name__}: {error!s:.200}".split())
    return f"was not fully checked, because a worker {cause}"
