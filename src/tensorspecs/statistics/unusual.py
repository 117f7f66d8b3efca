"""Episodes that differ grossly from the rest."""

import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tensorspecs.core.errors import Key, dotted, printable
from tensorspecs.statistics.moments import Array
from tensorspecs.statistics.places import Place

#: With fewer episodes, there is no rest to differ from.
MIN_EPISODES = 3
#: An episode with fewer rows may be constant, or small, by chance.
MIN_ROWS = 5
#: What counts as another scale. Radians and degrees are 57 apart.
SCALE_FACTOR = 15
#: The scale of wider rows, such as images, is not followed.
MAX_ELEMENTS = 256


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
        place = printable(self.file)
        if self.episode is not None:
            place += f", episode {self.episode}"
        return f"{place}: {dotted(self.key) or 'value'} {self.reason}"


class EpisodeSummary(NamedTuple):
    """What one entry does in one episode."""

    rows: int
    #: A checksum of the row if all are the same, and else `None`.
    constant_row: int | None
    zero_rows: int
    first_zero_row: int | None
    not_finite: int
    #: For floats, the sum of the finite magnitudes of each element.
    magnitudes: Array | None

    @property
    def is_constant(self) -> bool:
        return self.constant_row is not None

    @classmethod
    @np.errstate(all="ignore")
    def of(cls, rows: Array, steps: range) -> "EpisodeSummary":
        """The summary of some steps, given as an array of two dims with equally many rows each."""
        constant = None
        if (rows[0] == rows[-1]).all() and (rows == rows[0]).all():
            constant = zlib.crc32(rows[0].tobytes())
        maybe_zero = np.flatnonzero(rows[:, 0] == 0)
        zeros = maybe_zero[~rows[maybe_zero].any(1)]
        not_finite, magnitudes = 0, None
        if rows.dtype.kind == "f":
            finite = np.isfinite(rows)
            not_finite = finite.size - int(np.count_nonzero(finite))
            if rows.shape[1] <= MAX_ELEMENTS:
                sizes = abs(rows)
                if not_finite:
                    sizes[~finite] = 0
                magnitudes = np.ones(len(rows)) @ sizes
        first_zero = None
        if len(zeros):
            first_zero = steps[zeros[0] * len(steps) // len(rows)]
        return cls(len(rows), constant, len(zeros), first_zero, not_finite, magnitudes)

    def merged(self, later: "EpisodeSummary") -> "EpisodeSummary":
        """The summary of the rows of both."""
        magnitudes = None
        if self.magnitudes is not None and later.magnitudes is not None:
            magnitudes = self.magnitudes + later.magnitudes
        constant_row = None
        if self.constant_row == later.constant_row:
            constant_row = self.constant_row
        return EpisodeSummary(
            self.rows + later.rows,
            constant_row,
            self.zero_rows + later.zero_rows,
            self.first_zero_row if self.zero_rows else later.first_zero_row,
            self.not_finite + later.not_finite,
            magnitudes,
        )


def find_unusual(
    key: Key, episodes: Mapping[Place, EpisodeSummary], elements: int
) -> Iterator[tuple[Place, Unusual]]:
    """The warnings about one entry.

    A single number, such as a reward or a gripper, is often constant for an entire episode.
    So only entries of several elements are compared.
    """
    reasons = [
        (place, f"has values that are not finite, which are left out: {summary.not_finite}")
        for place, summary in episodes.items()
        if summary.not_finite
    ]
    if elements > 1 and len(episodes) >= MIN_EPISODES:
        reasons += [*_other_scales(episodes), *_frozen(episodes), *_zeros(episodes)]
    for place, reason in reasons:
        yield place, Unusual(place.file, place.episode, key, reason)


def _is_rare(count: int, total: int) -> bool:
    return count <= total / 3


def _frozen(episodes: Mapping[Place, EpisodeSummary]) -> Iterator[tuple[Place, str]]:
    constant = {place: summary for place, summary in episodes.items() if summary.is_constant}
    if _is_rare(len(constant), len(episodes)):
        for place, summary in constant.items():
            if summary.rows >= MIN_ROWS and not summary.zero_rows:
                yield place, f"is frozen: all its {summary.rows} rows are the same"


def _zeros(episodes: Mapping[Place, EpisodeSummary]) -> Iterator[tuple[Place, str]]:
    zeroed = {place: summary for place, summary in episodes.items() if summary.zero_rows}
    if _is_rare(len(zeroed), len(episodes)):
        for place, summary in zeroed.items():
            count = f"{summary.zero_rows} of its {summary.rows} rows"
            yield place, f"is all zeros in {count}, first in row {summary.first_zero_row}"


def _other_scales(episodes: Mapping[Place, EpisodeSummary]) -> Iterator[tuple[Place, str]]:
    """Episodes in which most elements are far smaller, or far larger, than in the median one."""
    sizes = {
        place: summary.magnitudes / summary.rows
        for place, summary in episodes.items()
        if summary.magnitudes is not None and summary.rows >= MIN_ROWS and not summary.is_constant
    }
    if len(sizes) < MIN_EPISODES:
        return
    table = np.stack(list(sizes.values()))
    usual = np.median(table, 0)
    used = usual > 0
    if used.sum() < 2:
        return
    ratios = table[:, used] / usual[used]
    smaller = ((ratios > 0) & (ratios < 1 / SCALE_FACTOR)).mean(1) > 0.5
    larger = (ratios > SCALE_FACTOR).mean(1) > 0.5
    places = list(sizes)
    for i in np.flatnonzero(smaller | larger).tolist():
        ratio = float(np.median(ratios[i][ratios[i] > 0]))
        size = f"{ratio:.0f} times larger"
        if smaller[i]:
            size = f"{1 / ratio:.0f} times smaller"
        yield places[i], f"is on another scale: about {size} than in the other episodes"
