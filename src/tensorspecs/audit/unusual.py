"""Episodes that differ grossly from the rest."""

import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tensorspecs.audit.moments import Array
from tensorspecs.audit.places import Place
from tensorspecs.core.errors import Key, dotted, printable

#: With fewer episodes, there is no rest to differ from.
FEWEST_EPISODES = 3
#: An episode with fewer rows may be still, or small, by chance.
FEWEST_ROWS = 5
#: What counts as another scale. Radians and degrees are 57 apart.
FACTOR = 15
#: The scale of wider rows, such as images, is not followed.
MOST_ELEMENTS = 256


@dataclass(frozen=True)
class Unusual:
    """A warning about one entry of an episode.

    Attributes:
        file: The file or folder, as it was named.
        episode: The number of the episode, or `None` if the file has no episodes.
        key: The nested key of the entry.
        reason: What is unusual about it.
    """

    file: str
    episode: int | None
    key: Key
    reason: str

    def __str__(self) -> str:
        episode = "" if self.episode is None else f", episode {self.episode}"
        return f"{printable(self.file)}{episode}: {dotted(self.key) or 'value'} {self.reason}"


class Trace(NamedTuple):
    """What one entry does in one episode."""

    rows: int
    #: A checksum of the row if all are the same, and else `None`.
    still: int | None
    zero_rows: int
    first_zero_row: int | None
    not_finite: int
    #: For floats, the sum of the finite magnitudes of each element.
    magnitudes: Array | None

    @classmethod
    @np.errstate(all="ignore")
    def of(cls, rows: Array, first_step: int) -> "Trace":
        """The trace of some rows, given as an array of two dims."""
        still = None
        if (rows[0] == rows[-1]).all() and (rows == rows[0]).all():
            still = zlib.crc32(rows[0].tobytes())
        maybe_zero = np.flatnonzero(rows[:, 0] == 0)
        zeros = maybe_zero[~rows[maybe_zero].any(1)]
        not_finite, magnitudes = 0, None
        if rows.dtype.kind == "f":
            finite = np.isfinite(rows)
            not_finite = finite.size - int(np.count_nonzero(finite))
            if rows.shape[1] <= MOST_ELEMENTS:
                sizes = abs(np.where(finite, rows, 0) if not_finite else rows)
                magnitudes = np.ones(len(rows)) @ sizes
        first_zero = first_step + int(zeros[0]) if len(zeros) else None
        return cls(len(rows), still, len(zeros), first_zero, not_finite, magnitudes)

    def merged(self, later: "Trace") -> "Trace":
        """The trace of the rows of both."""
        magnitudes = None
        if self.magnitudes is not None and later.magnitudes is not None:
            magnitudes = self.magnitudes + later.magnitudes
        return Trace(
            self.rows + later.rows,
            self.still if self.still == later.still else None,
            self.zero_rows + later.zero_rows,
            self.first_zero_row if self.zero_rows else later.first_zero_row,
            self.not_finite + later.not_finite,
            magnitudes,
        )


def find_unusual(
    key: Key, traces: Mapping[Place, Trace], elements: int
) -> Iterator[tuple[Place, Unusual]]:
    """The warnings about one entry.

    A single number, such as a reward or a gripper, is often still or zero for an entire episode.
    So only entries of several elements are compared.
    """
    reasons = [
        (
            place,
            f"has values that are not finite, which are left out: {trace.not_finite}",
        )
        for place, trace in traces.items()
        if trace.not_finite
    ]
    if elements > 1 and len(traces) >= FEWEST_EPISODES:
        reasons += [*_other_scales(traces), *_frozen(traces), *_zeros(traces)]
    for place, reason in reasons:
        yield place, Unusual(place.file, place.episode, key, reason)


def _is_rare(count: int, total: int) -> bool:
    return count <= total / 3


def _frozen(traces: Mapping[Place, Trace]) -> Iterator[tuple[Place, str]]:
    still = {place: trace for place, trace in traces.items() if trace.still is not None}
    if _is_rare(len(still), len(traces)):
        for place, trace in still.items():
            if trace.rows >= FEWEST_ROWS and not trace.zero_rows:
                yield place, f"is frozen: all its {trace.rows} rows are the same"


def _zeros(traces: Mapping[Place, Trace]) -> Iterator[tuple[Place, str]]:
    zeroed = {place: trace for place, trace in traces.items() if trace.zero_rows}
    if _is_rare(len(zeroed), len(traces)):
        for place, trace in zeroed.items():
            count = f"{trace.zero_rows} of its {trace.rows} rows"
            yield place, f"is all zeros in {count}, first in row {trace.first_zero_row}"


def _other_scales(traces: Mapping[Place, Trace]) -> Iterator[tuple[Place, str]]:
    """Episodes in which most elements are far smaller, or far larger, than in the median one."""
    sizes = {
        place: trace.magnitudes / trace.rows
        for place, trace in traces.items()
        if trace.magnitudes is not None and trace.rows >= FEWEST_ROWS and trace.still is None
    }
    if len(sizes) < FEWEST_EPISODES:
        return
    table = np.stack(list(sizes.values()))
    usual = np.median(table, 0)
    used = usual > 0
    if used.sum() < 2:
        return
    ratios = table[:, used] / usual[used]
    smaller = ((ratios > 0) & (ratios < 1 / FACTOR)).mean(1) > 0.5
    larger = (ratios > FACTOR).mean(1) > 0.5
    places = list(sizes)
    for i in np.flatnonzero(smaller | larger).tolist():
        ratio = float(np.median(ratios[i][ratios[i] > 0]))
        size = f"{1 / ratio:.0f} times smaller" if smaller[i] else f"{ratio:.0f} times larger"
        yield places[i], f"is on another scale: about {size} than in the other episodes"
