"""What a scan has found so far. Tallies of any parts of a dataset merge, in any order."""

import dataclasses
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import IntEnum
from fractions import Fraction
from typing import Any, NamedTuple

from torch import Tensor

from tensorspecs.core.dtypes import RANGES
from tensorspecs.core.errors import Key, printable
from tensorspecs.core.labels import Texts
from tensorspecs.core.nested import entry, is_tree, names_of
from tensorspecs.core.report import Finding, Report, Unread, Violation, any_occurs
from tensorspecs.core.spec import TensorSpec
from tensorspecs.datasets.errors import explain
from tensorspecs.datasets.row_shapes import remove_misshapen
from tensorspecs.statistics.moments import Moments
from tensorspecs.statistics.places import Place

#: How many places are listed for each rule that a key breaks.
MAX_EXAMPLES = 3
#: The one rule of `strict` that is not about finite values.
NOT_IN_SPEC = "is not in the spec"


def entry_violation(key: Key, reason: str, row: int | None = None) -> Violation:
    """A violation by an entire entry, such as a wrong shape, rather than by one of its values."""
    return Violation(key, (), None, printable(reason), 1, row=row)


class _Kind(IntEnum):
    """What breaks a rule."""

    #: An entry, by its dtype, its shape or its absence.
    ENTRY = 0
    #: Values, against the spec.
    VALUES = 1
    #: Values, against the dataset's metadata.
    INSPECTED = 2
    #: Entire episodes, as by their lengths.
    EPISODES = 3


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
class Tally:
    """Exact counts, and the first few places, of all that is wrong."""

    rows: int = 0
    episodes: int = 0
    #: By key, kind, and the rule's wording before a limit is filled in.
    broken_rules: dict[tuple[Key, _Kind, str], _BrokenRule] = field(default_factory=dict)
    #: How many elements of each key were checked against the spec, and against the metadata.
    elements: Counter[Key] = field(default_factory=Counter)
    inspected: Counter[Key] = field(default_factory=Counter)
    #: The episodes, by the position and name of the file and the reason.
    unread: dict[tuple[int, str, str], set[int]] = field(default_factory=dict)
    #: The moments of entries whose statistics are stored, by the file's position and the name.
    moments: dict[tuple[int, str], Moments] = field(default_factory=dict)
    #: Whatever else an inspector counts.
    counts: Counter[str] = field(default_factory=Counter)
    #: Without a spec, the distinct sets of flat names that the files and episodes have.
    name_sets: set[frozenset[str]] = field(default_factory=set)
    notices: set[str] = field(default_factory=set)

    def check(
        self,
        spec: TensorSpec,
        chunk: Any,
        place: Place,
        strict: bool,
        batch_dims: int,
        finite: bool = False,
        labels: Mapping[Key, Texts] | None = None,
    ) -> None:
        """Check a chunk whose first `batch_dims` dims count rows, and record the result.

        `labels` are those that the dataset has, which serve where the spec has none.
        """
        misshapen: dict[Key, list[Violation]] = {}
        chunk = remove_misshapen(spec, chunk, batch_dims, misshapen)
        for violations in misshapen.values():
            for violation in violations:
                self.note(violation, place)

        arrays = dict(_arrays(chunk))
        elements = {key: math.prod(getattr(x, "shape", ())) for key, x in arrays.items()}
        is_member = spec.is_in(chunk)
        findings = []
        if finite and not strict and not all(map(_is_surely_finite, arrays.values())):
            findings = spec._findings(chunk, None, True)
            findings = [found for found in findings if found.fault.reason != NOT_IN_SPEC]
        elif strict or not is_member:
            findings = spec._findings(chunk, None, strict)
        if not is_member and not any_occurs(findings):
            self.note(entry_violation((), "is refused by the is_in of its spec"), place)

        checked, structural = set(), set()
        under = _elements_under(elements)
        for found in findings:
            if not found.is_structural():
                if labels and found.labels is None:
                    found = found._replace(labels=labels.get(found.key))
                self._count(found, _Kind.VALUES, place, under[found.key])
                checked.add(found.key)
            elif found.key not in misshapen:
                self.note(found.violations()[0], place)
                structural.add(found.key)
        for key in structural - checked:
            elements.pop(key, None)  # no value of it was looked at
        self.elements.update(elements)

    def check_across_entries(self, spec: TensorSpec, chunk: Any, place: Place) -> None:
        """Record where a container's own rules refuse a chunk whose entries are already counted."""
        for found in spec._findings(chunk, None, False):
            if found.key:
                continue
            if found.is_structural():
                self.note(found.violations()[0], place)
            else:
                self.note_values(found, place)
        self.inspected[()] += math.prod(spec.valid(chunk).shape)

    def note(self, violation: Violation, place: Place) -> None:
        """Record an entry whose structure is wrong: its dtype, its shape or its absence."""
        self._add((violation.key, _Kind.ENTRY, violation.reason), 0, violation, place)

    def note_episode(self, rule: str, violation: Violation, place: Place, episode: int) -> None:
        """Record an episode that breaks a rule. The reason may differ from episode to episode."""
        place = place._replace(episode=episode)
        self._add((violation.key, _Kind.EPISODES, rule), 1, violation, place)

    def note_values(self, found: Finding, place: Place) -> None:
        """Record values that disagree with the metadata. The caller counts them in `inspected`."""
        self._count(found, _Kind.INSPECTED, place, 0)

    def _add(
        self, rule: tuple[Key, _Kind, str], count: int, violation: Violation, place: Place
    ) -> None:
        located = dataclasses.replace(violation, file=place.file, episode=place.episode)
        order = (place.shard, place.episode or 0, violation.index)
        broken = self.broken_rules.setdefault(rule, _BrokenRule())
        broken.add(count, {place.shard}, [_Example(order, located, Fraction())])

    def _count(self, found: Finding, kind: _Kind, place: Place, elements: int) -> None:
        bad = found.fault.bad
        assert bad is not None
        count = int(bad.count_nonzero())
        if not count:
            return
        broken = self.broken_rules.setdefault((found.key, kind, found.fault.reason), _BrokenRule())
        judged = bad.numel() * math.prod(members for _, _, members in found.stacks)
        episode, row = place.locate(place.row or 0)
        examples = []
        if broken.could_list((place.shard, episode or 0, (row,))):
            for violation in found.violations(MAX_EXAMPLES):
                located = _located(violation, place)
                order = (place.shard, located.episode or 0, located.index)
                examples.append(_Example(order, located, Fraction(judged, elements or judged)))
        broken.add(count, set(), examples)

    @contextmanager
    def skipping(self, place: Place) -> Iterator[None]:
        """Record any failure to read as unread data, and go on after the `with` block."""
        try:
            yield
        except Exception as error:  # each format's library has its errors for damaged files
            self.skip(place, explain(error))

    def skip(self, place: Place, reason: str) -> None:
        """Record a file, or an episode of it, that could not be read."""
        episodes = self.unread.setdefault((place.shard, place.file, reason), set())
        if place.episode is not None:
            episodes.add(place.episode)

    def add_moments(self, entry: tuple[int, str], moments: Moments) -> None:
        """Add some rows of an entry. Unlike with counts, the order affects the last digits."""
        if entry in self.moments:
            moments = self.moments[entry].merged(moments)
        self.moments[entry] = moments

    def merge(self, other: "Tally") -> None:
        """Add the tally of another part."""
        self.rows += other.rows
        self.episodes += other.episodes
        self.elements.update(other.elements)
        self.inspected.update(other.inspected)
        self.counts.update(other.counts)
        self.name_sets |= other.name_sets
        self.notices |= other.notices
        for name, moments in other.moments.items():
            self.add_moments(name, moments)
        for rule, theirs in other.broken_rules.items():
            ours = self.broken_rules.setdefault(rule, _BrokenRule())
            ours.add(theirs.count, theirs.shards, theirs.examples)
        for cause, episodes in other.unread.items():
            self.unread.setdefault(cause, set()).update(episodes)

    def report(self) -> Report:
        """The violations in the order of their keys, and the unread files in the order given."""
        violations, under = [], _elements_under(self.elements)
        for (key, kind, _), broken in sorted(self.broken_rules.items()):
            first = broken.examples[0]
            if kind is _Kind.ENTRY:
                violations.append(dataclasses.replace(first.violation, count=len(broken.shards)))
                continue
            total = {
                _Kind.VALUES: round(first.density * under[key]),
                _Kind.INSPECTED: self.inspected[key],
                _Kind.EPISODES: max(self.episodes, broken.count),
            }[kind]
            violations += [
                dataclasses.replace(example.violation, count=broken.count, total=total)
                for example in broken.examples
            ]
        unread = [
            Unread(file, reason, tuple(sorted(episodes)))
            for (_, file, reason), episodes in sorted(self.unread.items())
        ]
        return Report(tuple(violations), tuple(unread), self.rows)


def _located(violation: Violation, place: Place) -> Violation:
    index, episode, row = violation.index, place.episode, None
    if place.row is not None and index:
        episode, row = place.locate(place.row + index[0])
        index = (row, *index[1:])
    return dataclasses.replace(violation, index=index, file=place.file, episode=episode, row=row)


def _arrays(value: Any, key: Key = ()) -> Iterator[tuple[Key, Any]]:
    """Each array of a value."""
    if is_tree(value):
        for name in names_of(value):
            yield from _arrays(entry(value, name), (*key, name))
    elif value is not None:
        yield key, value


def _is_surely_finite(x: Any) -> bool:
    """A quick test, which finite values fail too if their sum overflows."""
    if not isinstance(x, Tensor) or not x.is_floating_point() or x.dtype not in RANGES:
        return True
    return math.isfinite(x.sum())


def _elements_under(elements: dict[Key, int]) -> Counter[Key]:
    """The number of elements in each array, and in each group of them."""
    under: Counter[Key] = Counter()
    for key, count in elements.items():
        for depth in range(len(key) + 1):
            under[key[:depth]] += count
    return under
