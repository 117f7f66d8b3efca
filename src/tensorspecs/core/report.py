"""What is wrong with a value: faults for tensor code, violations and reports for people."""

from dataclasses import dataclass, field, fields
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tensorspecs.core.errors import Key, dotted, printable
from tensorspecs.core.fields import same_value
from tensorspecs.core.labels import Texts, text_at
from tensorspecs.core.nested import plain
from tensorspecs.core.page import page
from tensorspecs.core.printing import show
from tensorspecs.core.results import Result, Table
from tensorspecs.core.shapes import Shape, align
from tensorspecs.core.verdicts import Episode, EpisodeFinding, origin, summary


class Fault(NamedTuple):
    """One rule of a spec, and where a value breaks it. A kind's `_faults` returns these.

    Attributes:
        bad: True where the rule is broken; its dims are leading dims of the value. `None` says
            that the entire value is wrong, as with another dtype.
        reason: Completes "x[3] = 1.5 ...". A `{}` in it stands for `limit`.
        limit: The bound in question, as a number or a tensor that broadcasts to `bad`.

    Example:
        >>> import tensorspecs as ts
        >>> class Small(ts.Unbounded):
        ...     def _faults(self, x):
        ...         return [ts.Fault(x.abs() > 2, "is further than {} from zero", 2)]
        >>> print(Small((2,)).check(torch.tensor([1.0, -3.0])))
        value[1] = -3.0 is further than 2 from zero (1 of 2 values)
    """

    bad: Tensor | None
    reason: str
    limit: Any = None


class Finding(NamedTuple):
    """A fault, and the part of a nested value that it is about."""

    fault: Fault
    value: Any = None
    key: Key = ()
    #: For each stack that the value lies in, innermost first: its dim, member and length.
    stacks: tuple[tuple[int, int, int], ...] = ()
    labels: Texts | None = None
    units: Texts | None = None
    #: For the structural faults that other code must tell apart, whatever their wording.
    code: Literal["dims", "extra key"] | None = None

    def is_structural(self) -> bool:
        """Whether the value has the wrong type, dtype or shape, rather than wrong elements."""
        # This is a method, since torch 2.7 cannot trace a property of a named tuple.
        return self.fault.bad is None

    def under(self, key: str) -> "Finding":
        """The finding as the container of the entry `key` reports it."""
        keys = (key, *self.key)
        return Finding(
            self.fault, self.value, keys, self.stacks, self.labels, self.units, self.code
        )

    def only_where(self, flags: Tensor) -> "Finding":
        """The finding, confined to the places in its leading dims where `flags` is true."""
        bad = self.fault.bad
        if bad is None:
            return self
        bad = align(bad, flags.ndim) & align(flags, bad.ndim).to(bad.device)
        fault = Fault(bad, self.fault.reason, self.fault.limit)
        return Finding(fault, self.value, self.key, self.stacks, self.labels, self.units)

    def rows(self, ndim: int, device: torch.device) -> Tensor:
        """Where the rule is broken, as a tensor that broadcasts over the first `ndim` dims."""
        inserted = []
        for dim, member, length in self.stacks[::-1]:
            if dim < ndim:
                inserted.append((dim, member, length))
                ndim -= 1
        bad = self.fault.bad
        if bad is None:
            bad = torch.ones((), dtype=torch.bool, device=device)
        if bad.ndim > ndim:
            bad = bad.flatten(ndim).any(-1)
        bad = align(bad, ndim).to(device)
        for dim, member, length in inserted[::-1]:
            chosen = torch.arange(length, device=device) == member
            bad = bad.unsqueeze(dim) & chosen.reshape(-1, *[1] * (bad.ndim - dim))
        return bad

    def violations(self, most: int = 1) -> list["Violation"]:
        """The first `most` places at which the rule is broken."""
        bad, reason, _ = self.fault
        if bad is None:
            index = tuple(member for _, member, _ in self.stacks[::-1])
            return [Violation(self.key, index, None, reason, 1)]
        count = 0 if bad.is_meta else int(bad.count_nonzero())
        if not count:
            return []
        places = _first_places(bad, most)
        return [self._violation(tuple(place), count, bad.shape) for place in places]

    def in_episode(self, row: int, steps: range) -> EpisodeFinding:
        """The first bad value of a row, as the finding about some steps of an episode."""
        bad = self.fault.bad
        assert bad is not None
        (place,) = _first_places(bad[row], 1)
        first, element = self._violation((row, *place), 1, bad.shape), None
        if len(first.index) == bad.ndim == getattr(self.value, "ndim", 0) > 1:
            element = int(np.ravel_multi_index(place, bad.shape[1:]))
        reason = f"= {first._value_text()} {first.reason}"
        return EpisodeFinding("invalid", self.key, reason, steps, element, first.label)

    def _violation(self, place: Shape, count: int, shape: torch.Size) -> "Violation":
        _, reason, limit = self.fault
        dtype = self.value.dtype if isinstance(self.value, Tensor) else None
        if limit is not None:
            if isinstance(limit, Tensor):
                limit = limit.expand(shape)[place]
            reason = reason.replace("{}", show(limit, dtype))
        index = list(place)
        for dim, member, _ in self.stacks:
            index.insert(dim, member)
        value = _at(self.value, place)
        label = unit = None
        if isinstance(self.value, Tensor) and len(place) >= self.value.ndim:  # a single element
            label, unit = text_at(self.labels, place), text_at(self.units, place)
        return Violation(
            self.key, tuple(index), value, reason, count, shape.numel(), label=label, unit=unit
        )


def any_occurs(findings: list[Finding]) -> bool:
    """Whether any rule is broken. This waits once for each accelerator, and meta has no values."""
    pending: dict[torch.device, list[Tensor]] = {}
    for finding in findings:
        bad = finding.fault.bad
        if bad is None or (bad.is_cpu and bad.any()):
            return True
        if not (bad.is_cpu or bad.is_meta):
            pending.setdefault(bad.device, []).append(bad.any())
    return any(torch.stack(flags).any() for flags in pending.values())


def _first_places(bad: Tensor, most: int) -> list[list[int]]:
    """The indices of the first true elements. Listing all could take far more memory than `bad`."""
    flags, found = bad.reshape(-1), list[int]()
    for start in range(0, len(flags), 2**18):
        found += (flags[start : start + 2**18].nonzero()[: most - len(found), 0] + start).tolist()
        if len(found) == most:
            break
    return [list(map(int, np.unravel_index(place, bad.shape))) for place in found]


def _at(value: Any, place: Shape) -> Any:
    """What stands at a place, as plain Python data that keeps no tensor alive."""
    value = plain(value)
    if isinstance(value, dict):
        return {name: _at(part, place) for name, part in value.items()}
    for i in place:
        if isinstance(value, tuple) or hasattr(value, "shape"):
            value = value[i]
    if not isinstance(value, Tensor):
        return value
    if value.ndim == 0 and value.is_floating_point():
        return float(show(value))  # a float32 0.1 as 0.1 rather than 0.10000000149011612
    return value.tolist()


@dataclass(frozen=True)
class Violation:
    """One way in which a value is not a member, and a place where it happens.

    Attributes:
        key: The nested key of the entry, empty for a lone tensor.
        index: The place in that entry, empty if the entire entry is wrong.
        value: What stands there.
        reason: What is wrong with it.
        count: How many values of the entry are wrong in this way. If an entire entry of a
            dataset is wrong, in how many files it is.
        total: How many values were looked at, or `None` if the entire entry is wrong. If entire
            episodes are wrong, `count` and `total` are numbers of episodes.
        file: In a dataset, the file or folder, as it was named.
        episode: In a dataset of episodes, the number of the episode.
        row: In a dataset, the row of the file or the step of the episode. `index` starts with it.
        label: The label of the element, if the spec has labels.
        unit: Its unit, if the spec has units.

    Example:
        >>> import tensorspecs as ts
        >>> spec = ts.Composite(arm=ts.Bounded(0, 1, labels=["pan", "lift"]))
        >>> (violation,) = spec.check({"arm": torch.tensor([0.5, 2.0])}).violations
        >>> violation.key, violation.index, violation.label, violation.value, violation.reason
        (('arm',), (1,), 'lift', 2.0, 'is above 1.0')
    """

    key: Key
    index: tuple[int, ...]
    value: Any = field(hash=False)
    reason: str
    count: int
    total: int | None = None
    file: str | None = None
    episode: int | None = None
    row: int | None = None
    label: str | None = None
    unit: str | None = None

    def __eq__(self, other: object) -> bool:
        # The value is often NaN, which must not keep a report from equalling its copy.
        return isinstance(other, Violation) and all(
            same_value(getattr(self, part.name), getattr(other, part.name)) for part in fields(self)
        )

    def __str__(self) -> str:
        origin, place, value, reason, share = self._cells()
        text = f"{origin}: {place}" if origin else place
        if value:
            text += f" = {value}"
        text += f" {reason}"
        if share:
            text += f" ({share})"
        return text

    def _cells(self) -> tuple[str, str, str, str, str]:
        """The file, the place, the value, the reason and the count as text. Some may be empty."""
        place = dotted(self.key) or "value"
        if self.index:
            place += str(list(self.index))
        if self.label:
            place += f" ({printable(self.label)})"
        value = share = ""
        if self.total is None:
            if self.count > 1:
                share = f"{self.count} files"
        elif self.value is None and self.row is None and self.episode is not None:
            share = f"{self.count} of {self.total} episodes"
        else:
            value, share = self._value_text(), f"{self.count} of {self.total} values"
        return self._origin(), place, value, self.reason, share

    def _value_text(self) -> str:
        text = show(self.value)
        if len(text) > 80:
            text = f"{text[:77]}..."
        if self.unit:
            text += f" {printable(self.unit)}"
        return text

    def _origin(self) -> str:
        if self.file is None:
            return ""
        origin, row_name = printable(self.file), "row"
        if self.episode is not None:
            origin, row_name = f"{origin}, episode {self.episode}", "step"
        if self.row is not None:
            origin += f", {row_name} {self.row}"
        return origin


@dataclass(frozen=True)
class Unread:
    """A part of a dataset that could not be checked.

    Attributes:
        file: The file or folder, as it was named.
        reason: Why it could not be checked.
        episodes: The episodes concerned, if only some could not be read.

    Example:
        >>> import tensorspecs as ts
        >>> print(ts.Unread("run.hdf5", "the file is cut short", episodes=(4, 5)))
        run.hdf5, episodes 4, 5: the file is cut short
    """

    file: str
    reason: str
    episodes: tuple[int, ...] = ()

    def __str__(self) -> str:
        return printable(f"{self._origin()}: {self.reason}")

    def _origin(self) -> str:
        return origin(self.file, self.episodes)


@dataclass(frozen=True)
class Report(Result):
    """The result of a check. It is true if everything was read and nothing is wrong.

    It prints with a line for each violation, and shows as a table in a notebook.

    Attributes:
        violations: What is wrong.
        unread: The parts of a dataset that could not be checked.
        rows: How many rows or steps of a dataset were checked; `None` for a single value.
        notes: All that was skipped or deserves a look. They never change `ok`.
        episodes: For a dataset, the verdict on each episode. Each has its `file`, `episode`,
            `rows`, `verdict` and `findings`.
        figures: What `to_html` draws, as plain data.

    Example:
        >>> import tensorspecs as ts
        >>> report = ts.Categorical(3).check(torch.tensor([0, 7, -1]))
        >>> report.ok
        False
        >>> print(report)
        value[2] = -1 is below 0 (1 of 3 values)
        value[1] = 7 is above 2 (1 of 3 values)
    """

    violations: tuple[Violation, ...] = ()
    unread: tuple[Unread, ...] = ()
    rows: int | None = None
    notes: tuple[str, ...] = ()
    episodes: tuple[Episode, ...] = field(default=(), repr=False)
    figures: dict[str, Any] | None = field(default=None, repr=False, hash=False)

    @property
    def ok(self) -> bool:
        """Whether there is no violation and nothing was left unread."""
        return not (self.violations or self.unread)

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        # What could not be read comes first, as it is often the cause of the violations.
        lines = [str(found) for found in (*self.unread, *self.violations)] or ["ok"]
        return "\n".join([*lines, *(f"note: {note}" for note in self.notes), *self._suspects()])

    def _suspects(self) -> list[str]:
        """The summary of the episodes, if it says more than the violations do."""
        if any(episode.verdict == "review" for episode in self.episodes):
            return summary(self.episodes)
        return []

    def to_html(self) -> str:
        """Make a page on which to browse the report. It works offline, and is one file.

        Returns:
            The text of an HTML document, with the episodes, a plot for each finding, histograms by
            joint, and a frame from each camera.

        Example:
            >>> import tensorspecs as ts
            >>> ts.Categorical(3).check(torch.tensor(7)).to_html()[:15]
            '<!doctype html>'
        """
        problems = [str(found) for found in (*self.unread, *self.violations)]
        return page(self.to_dict(), problems, self.figures or {})

    def to_dict(self) -> dict[str, Any]:
        violations = [dict(vars(violation)) for violation in self.violations]
        for violation in violations:
            for name in ("label", "unit"):
                if violation[name] is None:
                    del violation[name]
        unread = [dict(vars(part)) for part in self.unread]
        return {
            "ok": self.ok,
            "rows": self.rows,
            "violations": violations,
            "unread": unread,
            "notes": list(self.notes),
            "episodes": [episode.to_dict() for episode in self.episodes],
        }

    def _stored(self) -> dict[str, Any]:
        return self.to_dict() | {"figures": self.figures}

    def _restored(self, stored: dict[str, Any]) -> dict[str, Any]:
        return {
            "violations": tuple(Violation(**violation) for violation in stored["violations"]),
            "unread": tuple(Unread(**part) for part in stored["unread"]),
            "rows": stored["rows"],
            "notes": tuple(stored.get("notes", ())),
            "episodes": tuple(map(Episode.restored, stored.get("episodes", ()))),
            "figures": stored.get("figures"),
        }

    def _table(self) -> Table:
        caption = "" if self.rows is None else f"{self.rows:,} rows checked"
        notes = [*self.notes, *self._suspects()]
        if self.ok:
            return Table(["result"], [["ok"]], caption, notes)
        # What was not read comes first, so that a long list of violations cannot hide it.
        rows = [(part._origin(), "", "", f"not checked: {part.reason}", "") for part in self.unread]
        rows += [violation._cells() for violation in self.violations]
        table = Table(["file", "place", "value", "problem", "count"], rows, caption, notes)
        if any(row[0] for row in rows):
            return table
        return table.without("file")
