"""What a scan has found so far. Tallies of any parts of a dataset merge, in any order."""

import dataclasses
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, NamedTuple

from tensorspecs.core.errors import Key
from tensorspecs.core.report import Finding, Report, Unread, Violation
from tensorspecs.core.spec import TensorSpec
from tensorspecs.core.trees import entry, is_tree, names_of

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
    _breaches: dict[tuple[Key, bool, str], _Breach] = field(default_factory=dict)
    _elements: Counter[Key] = field(default_factory=Counter)
    _unread: dict[tuple[int, str, str], set[int]] = field(default_factory=dict)

    def check(self, spec: TensorSpec, chunk: Any, place: Place, strict: bool) -> None:
        """Take in a chunk of rows."""
        elements = dict(_sizes(chunk))
        if strict or not spec.is_in(chunk):
            findings = spec._inspect(chunk, None, strict)
            wholes = [found for found in findings if found.fault.bad is None]
            parts = [found for found in findings if found.fault.bad is not None]
            for found in parts:
                self._count(found, place, _under(elements, found.key))
            for found in _by_row(spec, chunk, wholes, strict) if place.row is not None else wholes:
                self.note(found.violations()[0], place)
            for key in {found.key for found in wholes} - {found.key for found in parts}:
                elements.pop(key, None)  # no value of it was looked at
        self._elements.update(elements)

    def note(self, violation: Violation, place: Place) -> None:
        """Take in an entry that is wrong as a whole."""
        located = dataclasses.replace(violation, file=place.file, episode=place.episode)
        order = (place.shard, place.episode or 0, violation.index)
        breach = self._breaches.setdefault((violation.key, False, violation.reason), _Breach())
        breach.add(0, {place.shard}, [_Example(order, located, Fraction())])

    def _count(self, found: Finding, place: Place, elements: int) -> None:
        bad = found.fault.bad
        assert bad is not None
        count = int(bad.count_nonzero())
        if not count:
            return
        breach = self._breaches.setdefault((found.key, True, found.fault.reason), _Breach())
        judged = bad.numel() * math.prod(members for _, _, members in found.stacks)
        episode, examples = place.episode or 0, []
        if breach.could_list((place.shard, episode, (place.row or 0,))):
            for violation in found.violations(FIRST_FEW):
                located = _located(violation, place)
                order = (place.shard, episode, located.index)
                examples.append(_Example(order, located, Fraction(judged, elements or judged)))
        breach.add(count, set(), examples)

    def skip(self, place: Place, reason: str) -> None:
        """Take in a file, or an episode of it, that could not be read."""
        episodes = self._unread.setdefault((place.shard, place.file, reason), set())
        episodes |= set() if place.episode is None else {place.episode}

    def merge(self, other: "Tally") -> None:
        """Take in the tally of another part."""
        self.rows += other.rows
        self._elements.update(other._elements)
        for rule, theirs in other._breaches.items():
            ours = self._breaches.setdefault(rule, _Breach())
            ours.add(theirs.count, theirs.shards, theirs.examples)
        for cause, episodes in other._unread.items():
            self._unread.setdefault(cause, set()).update(episodes)

    def report(self) -> Report:
        """The violations in the order of their keys, and the unread files in the order given."""
        violations = []
        for (key, of_values, _), breach in sorted(self._breaches.items()):
            first = breach.examples[0]
            if of_values:
                total = round(first.density * _under(self._elements, key))
                violations += [
                    dataclasses.replace(example.violation, count=breach.count, total=total)
                    for example in breach.examples
                ]
            else:
                violations.append(dataclasses.replace(first.violation, count=len(breach.shards)))
        unread = [
            Unread(file, reason, tuple(sorted(episodes)))
            for (_, file, reason), episodes in sorted(self._unread.items())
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


def _by_row(spec: TensorSpec, chunk: Any, wholes: list[Finding], strict: bool) -> list[Finding]:
    """Faults of whole entries as one row shows them, so that none speaks of a chunk's length."""
    if not any("(" in found.fault.reason for found in wholes):  # no shape is mentioned
        return wholes
    keys = {found.key for found in wholes}
    reworded = [
        found._replace(fault=found.fault._replace(reason=_in_each_row(found.fault.reason)))
        for found in spec._inspect(_first_row(chunk), None, strict)
        if found.fault.bad is None and found.key in keys
    ]
    return reworded or wholes


def _in_each_row(reason: str) -> str:
    if reason.startswith("has shape"):
        return reason.replace("has shape", "has rows of shape", 1)
    return f"{reason}, in each row" if "(" in reason else reason


def _first_row(chunk: Any) -> Any:
    if isinstance(chunk, dict):
        return {name: _first_row(part) for name, part in chunk.items()}
    return None if chunk is None else chunk[0]


def _sizes(value: Any, key: Key = ()) -> Iterator[tuple[Key, int]]:
    """The number of elements in each array of a value."""
    if is_tree(value):
        for name in names_of(value):
            yield from _sizes(entry(value, name), (*key, name))
    elif value is not None:
        yield key, math.prod(getattr(value, "shape", ()))


def _under(elements: dict[Key, int], key: Key) -> int:
    return sum(count for own, count in elements.items() if own[: len(key)] == key)
