"""What is wrong with a value: faults for tensor code, violations and reports for people."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tensorspecs.core.errors import Key, dotted
from tensorspecs.core.printing import show
from tensorspecs.core.shapes import Shape


class Fault(NamedTuple):
    """One rule of a spec, and where a value breaks it. Finding this never waits for a device.

    Attributes:
        bad: True where the rule is broken; its dims are leading dims of the value. `None` says
            that the value is wrong as a whole, as with another dtype.
        reason: Completes "x[3] = 1.5 ...". A `{}` in it stands for `limit`.
        limit: The bound in question, as a number or a tensor that broadcasts to `bad`.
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

    def under(self, key: str) -> "Finding":
        """The finding as the container of the entry `key` reports it."""
        return Finding(self.fault, self.value, (key, *self.key), self.stacks)

    def occurs(self) -> bool:
        """Whether the rule is broken anywhere. A meta tensor has no values to break it."""
        bad = self.fault.bad
        return bad is None or (not bad.is_meta and bool(bad.any()))

    def rows(self, ndim: int, device: torch.device) -> Tensor:
        """Where the rule is broken, as a tensor that broadcasts over the first `ndim` dims."""
        inserted = []
        for dim, member, length in self.stacks[::-1]:
            if dim < ndim:
                inserted.append((dim, member, length))
                ndim -= 1
        bad = self.fault.bad
        bad = torch.ones((), dtype=torch.bool, device=device) if bad is None else bad.to(device)
        bad = (
            bad.flatten(ndim).any(-1)
            if bad.ndim > ndim
            else bad[(..., *[None] * (ndim - bad.ndim))]
        )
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
        places = bad.nonzero()[:most].tolist() if count else []
        return [self._violation(tuple(place), count, bad.shape) for place in places]

    def _violation(self, place: Shape, count: int, shape: torch.Size) -> "Violation":
        _, reason, limit = self.fault
        value, dtype = self.value, getattr(self.value, "dtype", None)
        for i in place:
            value = value[i]
        if limit is not None:
            limit = limit.expand(shape)[place] if isinstance(limit, Tensor) else limit
            reason = reason.format(show(limit, dtype))
        index = list(place)
        for dim, member, _ in self.stacks:
            index.insert(dim, member)
        if isinstance(value, Tensor):
            value = _short(value)
        return Violation(self.key, tuple(index), value, reason, count, shape.numel())


def _short(x: Tensor) -> Any:
    """Python numbers, with a float32 0.1 as 0.1 rather than 0.10000000149011612."""
    return float(show(x)) if x.ndim == 0 and x.is_floating_point() else x.tolist()


@dataclass(frozen=True)
class Violation:
    """One way in which a value is not a member, with the first place where it happens.

    Attributes:
        key: The nested key of the entry, empty for a lone tensor.
        index: The place in that entry, empty if the entry is wrong as a whole.
        value: What stands there.
        reason: What is wrong with it.
        count: How many values of the entry are wrong in this way.
        total: How many values were looked at, or `None` if the entry is wrong as a whole.
    """

    key: Key
    index: tuple[int, ...]
    value: Any
    reason: str
    count: int
    total: int | None = None

    def __str__(self) -> str:
        place = (dotted(self.key) or "value") + (str(list(self.index)) if self.index else "")
        if self.total is None:
            return f"{place} {self.reason}"
        value = show(self.value)
        value = value if len(value) <= 80 else f"{value[:77]}..."
        return f"{place} = {value} {self.reason} ({self.count} of {self.total} values)"


@dataclass(frozen=True)
class Report:
    """The result of a check. It is true if there is no violation."""

    violations: tuple[Violation, ...] = ()

    @property
    def ok(self) -> bool:
        """Whether there is no violation."""
        return not self.violations

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return "\n".join(map(str, self.violations)) or "ok"
