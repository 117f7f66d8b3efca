"""Checking files against a spec, in this process or on any executor."""

from collections.abc import Callable, Iterable
from concurrent.futures import Executor
from typing import Self

import torch
from torch import Tensor

from tensorspecs.compare import diff
from tensorspecs.core.errors import Key, dotted
from tensorspecs.core.labels import texts_of
from tensorspecs.core.leaf import Leaf
from tensorspecs.core.overrides import has_new_rules
from tensorspecs.core.report import Report
from tensorspecs.core.spec import TensorSpec
from tensorspecs.datasets.chunks import Chunk
from tensorspecs.datasets.columns import SkippedObjects, Undecoded
from tensorspecs.datasets.coverage import NO_ARRAYS, NOTHING_NAMED, Coverage, DataError, Location
from tensorspecs.datasets.episodes import Episodes, with_verdicts
from tensorspecs.datasets.findings import Findings, entry_violation, not_finite
from tensorspecs.datasets.formats import PathLike
from tensorspecs.datasets.formats.source import Part, Rules
from tensorspecs.datasets.keys import Ignore, leaves_of
from tensorspecs.datasets.reader import Reader
from tensorspecs.datasets.scan import Accumulator, scan
from tensorspecs.datasets.selection import Selection
from tensorspecs.kinds import Bounded, NonTensor

NO_SPEC = "brings no spec of its own; give one, or pass finite=True (--finite) to find NaN"
NOT_DECODED = "is a video, which is not decoded; its spec must allow every uint8"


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
    state: str | Key | None = None,
    action: str | Key | None = None,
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
        state: The key of the measured joints, by which episodes are judged, if unusually named.
        action: Likewise the key of the commands.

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
    selection = Selection(
        spec, batch_dims, episodes, Ignore(ignore), own_spec=True, beside_rows=True
    )
    spec_rules, format_rules = SpecRules(strict, finite), FormatRules()
    by_episode = Episodes(state, action)
    accumulators = [spec_rules, format_rules, by_episode]
    coverage = scan(source, selection, accumulators, executor, progress, keep_going=True)
    findings = spec_rules.findings
    for location, rules in format_rules.by_source.items():
        with coverage.skipping(location):
            rules.conclude(coverage)
        findings.merge(rules.findings)
    return with_verdicts(by_episode, findings, coverage)


class SpecRules(Accumulator):
    """Finds the values that break the spec. Without one, they must only be finite."""

    def __init__(self, strict: bool, finite: bool) -> None:
        self.strict, self.finite, self.findings = strict, finite, Findings()
        self._leaves: dict[Key, TensorSpec] | None = None

    def begin(self, reader: Reader, part: Part, coverage: Coverage) -> None:
        if reader.spec is not None:
            self._leaves = dict(leaves_of(reader.spec))
        elif reader.source.needs_spec and not reader.location.in_folder and not self.finite:
            raise DataError(NO_SPEC)
        else:
            coverage.notes.add("without a spec, values are only checked to be finite")
        self.finite |= reader.source.always_finite or reader.spec is None

    def add(self, chunk: Chunk) -> None:
        has_values = any(column.has_values for column in chunk.columns.values())
        is_hollow = chunk.rows and chunk.columns and not has_values  # its length may be any
        if not is_hollow:
            self._check_values(chunk)
        if is_hollow or not (has_values or self.findings.broken_rules):
            raise DataError(NO_ARRAYS if self._leaves is None else NOTHING_NAMED)
        if not chunk.location.row:
            self._check_columns(chunk)

    def finish(self) -> None:
        self._leaves = None  # a worker need not send them back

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
        elif self.finite or self.strict:
            for key in chunk.columns:
                if isinstance(x := chunk.value(key), Tensor):
                    self.findings.inspect(key, x, not_finite(x), chunk.location, labels[key])

    def _check_columns(self, chunk: Chunk) -> None:
        """Check what is known of entire arrays: their labels, and the size of a video's frames."""
        for key, column in chunk.columns.items():
            spec, reason = (self._leaves or {}).get(key), None
            if isinstance(column, SkippedObjects) and self._leaves is None:
                chunk.coverage.notes.add(f"left out {dotted(key)}, which {column.reason}")
            elif isinstance(column, Undecoded):
                shape = column.shape[1:]
                if isinstance(spec, Leaf) and (spec.shape, spec.dtype) != (shape, torch.uint8):
                    reason = f"has uint8 frames of shape {shape}, which its spec does not describe"
                elif not _allows_every_frame(spec):
                    chunk.coverage.skip(chunk.location, f"{dotted(key)} {NOT_DECODED}")
            elif column.labels and spec is not None and spec.ndim == 1:
                labels = texts_of(spec, "labels")
                if isinstance(labels, tuple) and labels != column.labels:
                    reason = f"has the labels {list(column.labels)}, not {list(labels)}"
            if reason is not None:
                self.findings.note(entry_violation(key, reason), chunk.location)


class FormatRules(Accumulator):
    """Applies the rules of each source whose format has some."""

    def __init__(self) -> None:
        self.by_source: dict[Location, Rules] = {}

    def begin(self, reader: Reader, part: Part, coverage: Coverage) -> None:
        ignore = reader.selection.ignore
        rules = reader.source.rules(part, reader.location, reader.spec, ignore, coverage)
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


def _allows_every_frame(spec: TensorSpec | None) -> bool:
    if not isinstance(spec, Leaf):
        return type(spec) is NonTensor
    frames = Bounded(0, 255, spec.shape, "cpu", torch.uint8)
    return not has_new_rules(spec) and diff(frames, spec).compatible
