"""Checking files against a spec, in this process or on any executor."""

from collections.abc import Callable, Iterable
from concurrent.futures import Executor
from typing import Self, get_args

from torch import Tensor

from tensorspecs.compare import diff
from tensorspecs.containers.walk import flat_entries
from tensorspecs.core.dtypes import dtype_name
from tensorspecs.core.errors import Key, SpecError, dotted
from tensorspecs.core.labels import texts_of
from tensorspecs.core.leaf import Leaf
from tensorspecs.core.overrides import has_new_rules
from tensorspecs.core.report import Report
from tensorspecs.core.spec import TensorSpec
from tensorspecs.datasets import chunks
from tensorspecs.datasets.chunks import Chunk
from tensorspecs.datasets.columns import Undecoded
from tensorspecs.datasets.coverage import (
    NO_ARRAYS,
    NOTHING_NAMED,
    Coverage,
    DataError,
    Location,
    disagreements,
)
from tensorspecs.datasets.episodes import Episodes, with_verdicts
from tensorspecs.datasets.findings import Findings, entry_violation, not_finite
from tensorspecs.datasets.formats import PathLike
from tensorspecs.datasets.formats.source import Decode, Part, Request, Rules
from tensorspecs.datasets.keys import Ignore, describes
from tensorspecs.datasets.reader import Reader
from tensorspecs.datasets.scan import Accumulator, scan
from tensorspecs.datasets.selection import Selection
from tensorspecs.kinds import NonTensor, Unbounded

NOT_DECODED = "is a video, whose values are not compared with a spec; it must allow them all"


def check_dataset(
    source: PathLike | Iterable[PathLike],
    spec: TensorSpec | None = None,
    executor: Executor | None = None,
    *,
    strict: bool = False,
    progress: Callable[[int, int], object] | None = None,
    batch_dims: int = 1,
    episodes: str | None = None,
    finite: bool = True,
    ignore: str | Iterable[str | Key] = (),
    decode: Decode = "sample",
    state: str | Key | None = None,
    action: str | Key | None = None,
) -> Report:
    """Check the files of a dataset against a spec. They are streamed, and never changed.

    Args:
        source: A path or several: .npy, .npz, .safetensors, .pt, HDF5, Parquet and CSV files,
            zarr stores, TensorDict memmap folders, TorchRL's replay buffers, Minari, LeRobot and
            RLDS datasets, and folders of any of these.
        spec: The spec of one row, which must have exactly its shape. Minari and LeRobot datasets
            bring one. It only adds rules: with or without it, all arrays must be readable and
            finite, and agree in their length and between episodes.
        executor: A process pool or any other executor that shares the work. The report is the
            same. Its workers must see the same paths.
        strict: Also report keys that the spec lacks, and infinity whatever `finite` is.
        progress: Is called now and then with the bytes done and the bytes in all.
        batch_dims: How many leading dims of every array count rows. With 0, a file is one row.
        episodes: A pattern for the groups of a file that are episodes, such as `"data/demo_*"`.
        finite: If false, infinity passes where the spec allows it. NaN never does.
        ignore: A name such as `"arm.pos"`, or a list of names or nested keys, to leave out. They
            may have wildcards.
        decode: Which frames of each video to decode: a `"sample"`, `"all"` or `"none"`.
        state: The key of the measured joints, by which episodes are judged, if unusually named.
        action: Likewise the key of the commands.

    Returns:
        A report with exact counts, and the first three places at which each key breaks each rule.
        It is `ok` only if every value that is not ignored was read and checked. A file that cannot
        be read raises nothing: it is listed in `unread`.

    Raises:
        ImportError: If the extra that reads the format is not installed.
        TypeError: If `source` is not made of paths, or `spec` is not a spec.
        ValueError: If `source` is an empty list, `batch_dims` is negative or `decode` unknown.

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
    selection = Selection(spec, batch_dims, episodes, Ignore(ignore), is_check=True)
    spec_rules, format_rules = SpecRules(strict, finite), FormatRules(decode)
    by_episode = Episodes(state, action)
    accumulators = [spec_rules, format_rules, by_episode]
    coverage = scan(source, selection, accumulators, executor, progress, keep_going=True)
    findings = spec_rules.findings
    for location, name, reason in disagreements(coverage):
        findings.note(entry_violation((name,) if name else (), reason), location)
    for location, rules in format_rules.by_source.items():
        with coverage.skipping(location):
            rules.conclude(coverage)
        findings.merge(rules.findings)
    return with_verdicts(by_episode, findings, coverage)


class SpecRules(Accumulator):
    """Finds the values that are not finite, or break the spec."""

    def __init__(self, strict: bool, finite: bool) -> None:
        self.strict, self.finite, self.findings = strict, finite, Findings()
        self._spec: TensorSpec | None = None

    def begin(self, reader: Reader, part: Part, coverage: Coverage) -> None:
        self._spec = reader.spec
        if reader.spec is None:
            coverage.notes.add("without a spec, values are only checked to be finite")

    def add(self, chunk: Chunk) -> None:
        is_hollow = chunk.rows and chunk.columns and not chunks.has_values(chunk.columns)
        if not is_hollow:  # else its length may be any
            self._check_values(chunk)
        named = chunk.columns
        if chunk.steps and self._spec is not None:
            named = {key: column for key, column in named.items() if describes(self._spec, key)}
        has_failed = self.findings.broken_rules or chunk.coverage.failures
        if is_hollow or not (chunks.has_values(named) or has_failed):
            raise DataError(NO_ARRAYS if self._spec is None else NOTHING_NAMED)
        if not chunk.location.row:
            self._check_columns(chunk)

    def finish(self) -> None:
        self._spec = None  # a worker need not send it back

    def merge(self, later: Self) -> None:
        self.findings.merge(later.findings)

    def _check_values(self, chunk: Chunk) -> None:
        labels = {key: column.labels for key, column in chunk.columns.items()}
        if chunk.spec is not None:
            self.findings.check(
                chunk.spec,
                chunk.values,
                chunk.location,
                chunk.batch_dims,
                self.strict,
                self.finite,
                labels,
                is_partial=not chunk.steps,
            )
        else:
            for key in chunk.columns:
                if isinstance(x := chunk.value(key), Tensor):
                    faults = not_finite(x, self.finite or self.strict)
                    self.findings.inspect(key, x, faults, chunk.location, labels[key])

    def _check_columns(self, chunk: Chunk) -> None:
        """Check what is known of entire arrays: their labels, and the size of a video's frames."""
        leaves = dict(flat_entries(self._spec))
        for key, column in chunk.columns.items():
            spec, reason = leaves.get(key), None
            if isinstance(column, Undecoded):
                shape, dtype = column.shape[1:], column.dtype
                if isinstance(spec, Leaf) and (spec.shape, spec.dtype) != (shape, dtype):
                    frames = f"{dtype_name(dtype)} frames of shape {shape}"
                    reason = f"has {frames}, which its spec does not describe"
                elif spec is not None and not _allows_every_frame(spec):
                    chunk.coverage.skip(chunk.location, f"{dotted(key)} {NOT_DECODED}")
            elif column.labels and spec is not None and spec.ndim == 1:
                labels = texts_of(spec, "labels")
                if isinstance(labels, tuple) and labels != column.labels:
                    reason = f"has the labels {list(column.labels)}, not {list(labels)}"
            if reason is not None:
                self.findings.note(entry_violation(key, reason), chunk.location)


class FormatRules(Accumulator):
    """Applies the rules of each source whose format has some."""

    def __init__(self, decode: Decode) -> None:
        if decode not in get_args(Decode):
            raise SpecError(f"decode is 'sample', 'all' or 'none', not {decode!r:.40}")
        self.decode = decode
        self.by_source: dict[Location, Rules] = {}

    def begin(self, reader: Reader, part: Part, coverage: Coverage) -> None:
        request = Request(reader.location, reader.spec, reader.selection.ignore, self.decode)
        rules = reader.source.rules(part, request, coverage)
        if rules is not None:
            self.by_source[reader.location] = rules

    def add(self, chunk: Chunk) -> None:
        for rules in self.by_source.values():
            rules.add(chunk)

    def finish(self) -> None:
        for rules in self.by_source.values():
            rules.finish()

    def merge(self, later: Self) -> None:
        for location, rules in later.by_source.items():
            if self.by_source.setdefault(location, rules) is not rules:
                self.by_source[location].merge(rules)


def _allows_every_frame(spec: TensorSpec) -> bool:
    if not isinstance(spec, Leaf):
        return type(spec) is NonTensor
    frames = Unbounded(spec.shape, "cpu", spec.dtype)
    return not has_new_rules(spec) and diff(frames, spec).compatible
