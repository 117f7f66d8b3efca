"""What a check has found so far. The findings of parts merge, in their order."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from enum import IntEnum
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from tensorspecs.containers import Composite, Tuple
from tensorspecs.core.errors import Key, printable
from tensorspecs.core.labels import Texts
from tensorspecs.core.leaf import Leaf
from tensorspecs.core.nested import entry, is_tree, names_of
from tensorspecs.core.overrides import has_overridden
from tensorspecs.core.report import Fault, Finding, Report, Violation, any_occurs
from tensorspecs.core.spec import TensorSpec
from tensorspecs.core.verdicts import EpisodeFinding
from tensorspecs.datasets.coverage import Coverage, EpisodeId, Location
from tensorspecs.datasets.keys import describes, entries_of, has_fixed_entries

#: How many places are listed for each rule that a key breaks.
MAX_EXAMPLES = 3
NOT_FINITE = "is not finite"


def entry_violation(key: Key, reason: str, row: int | None = None) -> Violation:
    """A violation by an entire entry, such as a wrong shape, rather than by one of its values."""
    return Violation(key, (), None, printable(reason), 1, row=row)


class _Kind(IntEnum):
    """What breaks a rule."""

    #: An entry, by its dtype, its shape or its absence.
    ENTRY = 0
    #: Values, against the spec.
    VALUES = 1
    #: Values, against the dataset's metadata or just for being finite.
    INSPECTED = 2
    #: Entire episodes, as by their lengths.
    EPISODES = 3


#: A key, a kind, and the rule's wording before a limit is filled in.
_Rule = tuple[Key, _Kind, str]


class _Example(NamedTuple):
    order: tuple[int, int, tuple[int, ...]]
    violation: Violation
    #: How many values the rule judges for each element stored: 1/n for one-hots, mostly 1.
    density: Fraction


@dataclass
class _BrokenRule:
    """All that is known about one rule of one key."""

    count: int = 0
    shards: set[int] = field(default_factory=set)
    examples: list[_Example] = field(default_factory=list)

    def add(self, count: int, shards: set[int], examples: list[_Example]) -> None:
        self.count += count
        self.shards |= shards
        self.examples = sorted([*self.examples, *examples], key=lambda example: example.order)
        del self.examples[MAX_EXAMPLES:]

    def could_list(self, order: tuple[int, int, tuple[int, ...]]) -> bool:
        return len(self.examples) < MAX_EXAMPLES or order < self.examples[-1].order


@dataclass
class Findings:
    """Exact counts, and the first few places, of all that is wrong."""

    broken_rules: dict[_Rule, _BrokenRule] = field(default_factory=dict)
    #: Unlike the examples, these name every episode that breaks a rule.
    by_episode: dict[tuple[EpisodeId, _Rule], EpisodeFinding] = field(default_factory=dict)
    #: How many elements under each key were checked in each way. Episodes are under the key `()`.
    totals: Counter[tuple[_Kind, Key]] = field(default_factory=Counter)
    #: The broken rules that other faults often cause, which are listed last.
    symptoms: set[_Rule] = field(default_factory=set)

    def check(
        self,
        spec: TensorSpec,
        chunk: Any,
        location: Location,
        batch_dims: int,
        strict: bool,
        finite: bool,
        labels: Mapping[Key, Texts | None] | None = None,
        is_partial: bool = False,
    ) -> None:
        """Check a chunk whose first `batch_dims` dims count rows, and record the result.

        NaN is always reported, and infinity if `finite`, in the entries that the spec lacks too.
        `labels` are those that the dataset has, which serve where the spec has none. A chunk that
        `is_partial` lacks some entries, and so does not count for the rules that span them all.
        """
        misshapen: dict[Key, list[Violation]] = {}
        chunk = _remove_misshapen(spec, chunk, batch_dims, misshapen)
        for violations in misshapen.values():
            for violation in violations:
                self.note(violation, location)

        arrays = dict(_arrays(chunk))
        elements = {key: math.prod(getattr(x, "shape", ())) for key, x in arrays.items()}
        # Under the TorchRL switch, a call without a mask is lenient. An override may take none.
        is_member = spec.is_in(chunk) if has_overridden(spec, "is_in") else spec.is_in(chunk, None)
        findings = []
        if not strict and any(not_finite(x, finite) for x in arrays.values()):
            findings = [
                found if finite else _without_infinity(found)
                for found in spec._findings(chunk, None, True)
                if found.code != "extra key"
            ]
        elif strict or not is_member:
            findings = spec._findings(chunk, None, strict)
        if not is_member and not any_occurs(findings):
            self.note(entry_violation((), "is refused by the is_in of its spec"), location)
        for key, x in arrays.items():
            if not describes(spec, key):
                findings += [Finding(fault, x, key) for fault in not_finite(x, finite or strict)]

        checked, structural = set(), set()
        under = _elements_under(elements)
        for found in findings:
            if not found.is_structural():
                if labels and found.labels is None:
                    found = found._replace(labels=labels.get(found.key))
                self._count(found, _Kind.VALUES, location, under[found.key])
                checked.add(found.key)
            elif found.key not in misshapen:
                self.note(found.violations()[0], location)
                structural.add(found.key)
        for key in structural - checked:
            elements.pop(key, None)  # no value of it was looked at
        for key, count in _elements_under(elements).items():
            if key or not is_partial:
                self.totals[_Kind.VALUES, key] += count

    def note(self, violation: Violation, location: Location) -> None:
        """Record an entry whose structure is wrong: its dtype, its shape or its absence."""
        self._add((violation.key, _Kind.ENTRY, violation.reason), 0, violation, location)

    def note_episode(
        self, rule: str, violation: Violation, location: Location, episode: int
    ) -> None:
        """Record an episode that breaks a rule. The reason may differ from episode to episode."""
        location = location._replace(episode=episode)
        self._add((violation.key, _Kind.EPISODES, rule), 1, violation, location)

    def count_episodes(self, count: int) -> None:
        """Record that some episodes were checked against the metadata."""
        self.totals[_Kind.EPISODES, ()] += count

    def inspect(
        self, key: Key, x: Tensor, faults: list[Fault], location: Location, labels: Texts | None
    ) -> None:
        """Record some values, and where they break rules that are not the spec's."""
        self.totals[_Kind.INSPECTED, key] += x.numel()
        for fault in faults:
            self._count(Finding(fault, x, key, labels=labels), _Kind.INSPECTED, location, x.numel())

    def _add(self, rule: _Rule, count: int, violation: Violation, location: Location) -> None:
        numbers = [location.episode]
        if location.episode is None and location.boundaries is not None:
            numbers = location.boundaries.episodes.tolist()  # all share the table's structure
        found = EpisodeFinding("invalid", violation.key, violation.reason)
        for number in numbers:
            self._blame(EpisodeId(location.shard, location.file, number), rule, found)
        located = replace(violation, file=location.file, episode=location.episode)
        order = (location.shard, location.episode or 0, violation.index)
        broken = self.broken_rules.setdefault(rule, _BrokenRule())
        broken.add(count, {location.shard}, [_Example(order, located, Fraction())])

    def _count(self, found: Finding, kind: _Kind, location: Location, elements: int) -> None:
        bad = found.fault.bad
        assert bad is not None
        count = int(bad.count_nonzero())
        if not count:
            return
        rule = found.key, kind, found.fault.reason
        broken = self.broken_rules.setdefault(rule, _BrokenRule())
        for number, finding in _in_each_episode(found, location):
            self._blame(EpisodeId(location.shard, location.file, number), rule, finding)
        judged = bad.numel() * math.prod(members for _, _, members in found.stacks)
        episode, row = location.locate(location.row or 0)
        examples = []
        if broken.could_list((location.shard, episode or 0, (row,))):
            for violation in found.violations(MAX_EXAMPLES):
                located = _located(violation, location)
                order = (location.shard, located.episode or 0, located.index)
                examples.append(_Example(order, located, Fraction(judged, elements or judged)))
        broken.add(count, set(), examples)

    def _blame(self, episode: EpisodeId, rule: _Rule, later: EpisodeFinding) -> None:
        """Record a finding, or widen the rows of the one that the episode has."""
        first = self.by_episode.setdefault((episode, rule), later)
        if first.rows and later.rows and later.rows.stop > first.rows.stop:
            rows = range(first.rows.start, later.rows.stop)
            self.by_episode[episode, rule] = replace(first, rows=rows)

    def merge(self, other: "Findings") -> None:
        """Add the findings of the next part."""
        for (episode, rule), finding in other.by_episode.items():
            self._blame(episode, rule, finding)
        self.totals.update(other.totals)
        self.symptoms |= other.symptoms
        for rule, theirs in other.broken_rules.items():
            ours = self.broken_rules.setdefault(rule, _BrokenRule())
            ours.add(theirs.count, theirs.shards, theirs.examples)

    def report(self, coverage: Coverage) -> Report:
        """The violations in the order of their keys, and the unread files in the order given."""
        violations = []
        for rule in sorted(self.broken_rules, key=lambda rule: (rule in self.symptoms, rule)):
            (key, kind, _), broken = rule, self.broken_rules[rule]
            first = broken.examples[0]
            if kind is _Kind.ENTRY:
                violations.append(replace(first.violation, count=len(broken.shards)))
                continue
            total = round(first.density * self.totals[kind, key])
            if kind is _Kind.EPISODES:
                total = self.totals[kind, ()]
            total = max(total, broken.count)
            violations += [
                replace(example.violation, count=broken.count, total=total)
                for example in broken.examples
            ]
        return Report(tuple(violations), coverage.unread(), coverage.rows, coverage.sorted_notes())


def _in_each_episode(
    found: Finding, location: Location
) -> Iterator[tuple[int | None, EpisodeFinding]]:
    """The first bad value of each episode in a chunk, with its rows from there to the last."""
    bad = found.fault.bad
    assert bad is not None
    if location.row is None or not bad.ndim:
        yield location.episode, EpisodeFinding("invalid", found.key, found.violations()[0].reason)
        return
    is_bad, start = bad.reshape(len(bad), -1).any(1).numpy(force=True), 0
    for number, steps in location.runs(range(location.row, location.row + len(bad))):
        rows = np.flatnonzero(is_bad[start : start + len(steps)])
        if len(rows):
            yield number, found.in_episode(start + int(rows[0]), steps[rows[0] : rows[-1] + 1])
        start += len(steps)


def _located(violation: Violation, location: Location) -> Violation:
    index, episode, row = violation.index, location.episode, None
    if location.row is not None and index:
        episode, row = location.locate(location.row + index[0])
        index = (row, *index[1:])
    return replace(violation, index=index, file=location.file, episode=episode, row=row)


def _arrays(value: Any, key: Key = ()) -> Iterator[tuple[Key, Any]]:
    """Each array of a value."""
    if is_tree(value):
        for name in names_of(value):
            yield from _arrays(entry(value, name), (*key, name))
    elif value is not None:
        yield key, value


def not_finite(x: Any, infinity_too: bool) -> list[Fault]:
    """The fault of a tensor that may have NaN or infinity. For most, their sum rules that out."""
    if not isinstance(x, Tensor) or not (x.is_floating_point() or x.is_complex()):
        return []
    x = x.float() if x.itemsize == 1 else x  # torch can do little with float8
    if math.isfinite(abs(x.sum().item())):
        return []
    return [Fault(~x.isfinite() if infinity_too else x.isnan(), NOT_FINITE)]


def _without_infinity(found: Finding) -> Finding:
    """A finding of a strict check, which for values that are not finite keeps only the NaNs."""
    bad, reason, _ = found.fault
    if bad is None or reason != NOT_FINITE:
        return found
    return found._replace(fault=Fault(bad & found.value.isnan(), reason))


def _elements_under(elements: dict[Key, int]) -> Counter[Key]:
    """The number of elements in each array, and in each group of them."""
    under: Counter[Key] = Counter()
    for key, count in elements.items():
        for depth in range(len(key) + 1):
            under[key[:depth]] += count
    return under


def _remove_misshapen(
    spec: TensorSpec, chunk: Any, batch_dims: int, found: dict[Key, list[Violation]], key: Key = ()
) -> Any:
    """The chunk with `None` for each entry whose rows have a wrong shape, noted in `found`.

    A spec allows any leading dims, and its last dims may happen to match a chunk's length. So
    shapes are judged on a single row, in which neither can hide.
    """
    if isinstance(spec, Composite | Tuple) and has_fixed_entries(spec):
        if not isinstance(chunk, dict):
            return chunk
        chunk = dict(chunk)
        for name, entry_spec in entries_of(spec).items():
            if entry_spec is not None and name in chunk:
                inner = (*key, name)
                chunk[name] = _remove_misshapen(entry_spec, chunk[name], batch_dims, found, inner)
        return chunk
    violations = _shape_violations(spec, chunk, batch_dims)
    if not violations:
        return chunk
    found[key] = [replace(violation, key=(*key, *violation.key)) for violation in violations]
    return None


def _shape_violations(spec: TensorSpec, chunk: Any, batch_dims: int) -> list[Violation]:
    """All that is wrong with the structure of a row, if its shape is."""
    if not isinstance(chunk, dict) and chunk.shape[batch_dims:] == spec.shape:
        return []
    row = _first_row(chunk, batch_dims)
    structural = [found for found in spec._findings(row, None, False) if found.is_structural()]
    violations = []
    for found in structural:
        (violation,) = found.violations()
        if found.code == "dims" and batch_dims and isinstance(spec, Leaf):
            shapes = f"{tuple(row.shape)}, which does not end in {tuple(spec.shape)}"
            violation = replace(violation, reason=f"has rows of shape {shapes}")
        elif found.code == "dims" and batch_dims:
            violation = replace(violation, reason=f"{violation.reason}, in each row")
        violations.append(violation)
    if any(found.code == "dims" for found in structural):
        return violations

    extra = tuple(spec.valid(row).shape)
    if not extra:
        return []
    if isinstance(row, dict):
        reason = f"has rows with the extra leading dims {extra}"
    else:
        reason = f"has rows of shape {tuple(row.shape)}, not {tuple(spec.shape)}"
    needed = batch_dims + len(extra)
    way_out = f"if {needed} dims count rows, pass batch_dims={needed} (--batch-dims {needed})"
    return [*violations, Violation((), (), None, f"{reason}; {way_out}", 1)]


def _first_row(chunk: Any, batch_dims: int) -> Any:
    if isinstance(chunk, dict):
        return {name: _first_row(part, batch_dims) for name, part in chunk.items()}
    if chunk is None or batch_dims == 0:
        return chunk
    return chunk[(0,) * batch_dims]
