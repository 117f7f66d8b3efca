"""What a scan has found so far. Tallies of any parts of a dataset merge, in any order."""

import dataclasses
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, NamedTuple

from tensorspecs.audit.row_shapes import remove_misshapen
from tensorspecs.core.errors import Key
from tensorspecs.core.nested import entry, is_tree, names_of
from tensorspecs.core.report import Finding, Report, Unread, Violation, any_occurs
from tensorspecs.core.spec import TensorSpec

#: How many places are listed for each rule that a key breaks.
FIRST_FEW = 3


class Place(NamedTuple):
    """Where a chunk begins."""

    #: The position of the file among the sources.
    shard: int
    file: str
    episode: int | None = None
    #: `None` if the chunk is a single sample rather than rows.
    row: int | None = None


class _Example(NamedTuple):
    order: tuple[int, int, tuple[int, ...]]
    violation: Violation
    #: How many values the rule judges for each element stored: 1/n for one-hots, mostly 1.
    density: Fraction


@dataclass
class _Breach:
    """All that is known about one rule of one key."""

    count: int = 0
    shards: set[int] = field(default_factory=set)
    examples: list[_Example] = field(default_factory=list)

    def add(self, count: int, shards: set[int], examples: list[_Example]) -> None:
        self.count += count
        self.shards |= shards
        self.examples = sorted([*self.examples, *examples], key=lambda e: e.order)[:FIRST_FEW]

    def could_list(self, order: tuple[int, int, tuple[int, ...]]) -> bool:
        return len(self.examples) < FIRST_FEW or order < self.examples[-1].order


@dataclass
class Tally:
    """Exact counts, and the first few places, of all that is wrong."""

    rows: int = 0
    #: By key, whether the rule is about values, and its wording before a limit is filled in.
    breaches: dict[tuple[Key, bool, str], _Breach] = field(default_factory=dict)
    elements: Counter[Key] = field(default_factory=Counter)
    #: The episodes, by the position and name of the file and the reason.
    unread: dict[tuple[int, str, str], set[int]] = field(default_factory=dict)

    def check(
        self, spec: TensorSpec, chunk: Any, place: Place, strict: bool, batch_dims: int
    ) -> None:
        """Check a chunk whose first `batch_dims` dims count rows, and record the result."""
        misshapen: dict[Key, list[Violation]] = {}
        chunk = remove_misshapen(spec, chunk, batch_dims, misshapen)
        for violations in misshapen.values():
            for violation in violations:
                self.note(violation, place)

        elements = dict(_sizes(chunk))
        is_member = spec.is_in(chunk)
        findings = []
        if strict or not is_member:
            findings = spec._findings(chunk, None, strict)
        if not is_member and not any_occurs(findings):
            self.note(Violation((), (), None, "is refused by the is_in of its spec", 1), place)

        judged, structural, under = set(), set(), _elements_under(elements)
        for found in findings:
            if found.fault.bad is not None:
                self._count(found, place, under[found.key])
                judged.add(found.key)
            elif found.key not in misshapen:
                self.note(found.violations()[0], place)
                structural.add(found.key)
        for key in structural - judged:
            elements.pop(key, None)  # no value of it was looked at
        self.elements.update(elements)

    def note(self, violation: Violation, place: Place) -> None:
        """Record an entry whose structure is wrong: its dtype, its shape or its absence."""
        located = dataclasses.replace(violation, file=place.file, episode=place.episode)
        order = (place.shard, place.episode or 0, violation.index)
        breach = self.breaches.setdefault((violation.key, False, violation.reason), _Breach())
        breach.add(0, {place.shard}, [_Example(order, located, Fraction())])

    def _count(self, found: Finding, place: Place, elements: int) -> None:
        bad = found.fault.bad
        assert bad is not None
        count = int(bad.count_nonzero())
        if not count:
            return
        breach = self.breaches.setdefault((found.key, True, found.fault.reason), _Breach())
        judged = bad.numel() * math.prod(members for _, _, members in found.stacks)
        episode, examples = place.episode or 0, []
        if breach.could_list((place.shard, episode, (place.row or 0,))):
            for violation in found.violations(FIRST_FEW):
                located = _located(violation, place)
                order = (place.shard, episode, located.index)
                examples.append(_Example(order, located, Fraction(judged, elements or judged)))
        breach.add(count, set(), examples)

    def skip(self, place: Place, reason: str) -> None:
        """Record a file, or an episode of it, that could not be read."""
        episodes = self.unread.setdefault((place.shard, place.file, reason), set())
        if place.episode is not None:
            episodes.add(place.episode)

    def merge(self, other: "Tally") -> None:
        """Add the tally of another part."""
        self.rows += other.rows
        self.elements.update(other.elements)
        for rule, theirs in other.breaches.items():
            ours = self.breaches.setdefault(rule, _Breach())
            ours.add(theirs.count, theirs.shards, theirs.examples)
        for cause, episodes in other.unread.items():
            self.unread.setdefault(cause, set()).update(episodes)

    def report(self) -> Report:
        """The violations in the order of their keys, and the unread files in the order given."""
        violations, under = [], _elements_under(self.elements)
        for (key, of_values, _), breach in sorted(self.breaches.items()):
            first = breach.examples[0]
            if of_values:
                total = round(first.density * under[key])
                violations += [
                    dataclasses.replace(example.violation, count=breach.count, total=total)
                    for example in breach.examples
                ]
            else:
                violations.append(dataclasses.replace(first.violation, count=len(breach.shards)))
        unread = [
            Unread(file, reason, tuple(sorted(episodes)))
            for (_, file, reason), episodes in sorted(self.unread.items())
        ]
        return Report(tuple(violations), tuple(unread), self.rows)


def _located(violation: Violation, place: Place) -> Violation:
    index, row = violation.index, None
    if place.row is not None and index:
        row = place.row + index[0]
        index = (row, *index[1:])
    return dataclasses.replace(
        violation, index=index, file=place.file, episode=place.episode, row=row
    )


def _sizes(value: Any, key: Key = ()) -> Iterator[tuple[Key, int]]:
    """The number of elements in each array of a value."""
    if is_tree(value):
        for name in names_of(value):
            yield from _sizes(entry(value, name), (*key, name))
    elif value is not None:
        yield key, math.prod(getattr(value, "shape", ()))


def _elements_under(elements: dict[Key, int]) -> Counter[Key]:
    """The number of elements in each array, and in each group of them."""
    under: Counter[Key] = Counter()
    for key, count in elements.items():
        for depth in range(len(key) + 1):
            under[key[:depth]] += count
    return under
