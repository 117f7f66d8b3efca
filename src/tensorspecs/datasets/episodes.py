"""What each entry does in each episode, and the episodes that differ grossly from the rest."""

import math
import zlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple, Self

import numpy as np

from tensorspecs.core.errors import Key
from tensorspecs.datasets.chunks import Chunk
from tensorspecs.datasets.coverage import Location
from tensorspecs.datasets.scan import Accumulator
from tensorspecs.statistics.array_stats import ArrayStats
from tensorspecs.statistics.quantiles import Array
from tensorspecs.statistics.stats import Unusual, flat_name

#: With fewer episodes, there is no rest to differ from.
MIN_EPISODES = 3
#: An episode with fewer rows may be constant, or small, by chance.
MIN_ROWS = 5
#: What counts as another scale. Radians and degrees are 57 apart.
SCALE_FACTOR = 15
#: The scale of wider rows, such as images, is not followed.
MAX_ELEMENTS = 256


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


Summaries = dict[Location, EpisodeSummary]
Reasons = Iterator[tuple[Location, str]]


class Episodes(Accumulator):
    """A summary of each array of numbers in each episode."""

    def __init__(self) -> None:
        self.by_name: dict[str, Summaries] = {}

    def add(self, chunk: Chunk) -> None:
        location, rows = chunk.location, chunk.rows or range(1)
        runs = [
            (Location(location.shard, location.file, episode), steps)
            for episode, steps in location.runs(rows)
        ]
        for key, x in chunk.numbers():
            name, flat = flat_name(key), x.reshape(len(x), -1)
            start, per_step = 0, len(x) // len(rows)  # more than 1 with several batch dims
            for episode, steps in runs:
                stop = start + len(steps) * per_step
                self._extend(name, episode, EpisodeSummary.of(flat[start:stop], steps))
                start = stop

    def merge(self, later: Self) -> None:
        for name, summaries in later.by_name.items():
            for episode, summary in summaries.items():
                self._extend(name, episode, summary)

    def _extend(self, name: str, episode: Location, later: EpisodeSummary) -> None:
        summaries = self.by_name.setdefault(name, {})
        summaries[episode] = summaries[episode].merged(later) if episode in summaries else later

    def unusual(self, arrays: Mapping[Key, ArrayStats]) -> list[Unusual]:
        """The warnings about some arrays, in the order of the episodes."""
        found = [
            (episode, key, reason)
            for key, array in arrays.items()
            for episode, reason in _reasons(self.by_name[flat_name(key)], math.prod(array.shape))
        ]
        found.sort(key=lambda item: (item[0].shard, item[0].episode or 0))
        return [Unusual(at.file, at.episode, key, reason) for at, key, reason in found]


def _reasons(episodes: Summaries, elements: int) -> Reasons:
    """What is unusual about one entry.

    A single number, such as a reward or a gripper, is often constant for an entire episode.
    So only entries of several elements are compared.
    """
    for location, summary in episodes.items():
        if count := summary.not_finite:
            yield location, f"has values that are not finite, which are left out: {count}"
    if elements > 1 and len(episodes) >= MIN_EPISODES:
        for rule in (_other_scales, _frozen, _zeros):
            yield from rule(episodes)


def _is_rare(count: int, total: int) -> bool:
    return count <= total / 3


def _frozen(episodes: Summaries) -> Reasons:
    constant = {location: summary for location, summary in episodes.items() if summary.is_constant}
    if _is_rare(len(constant), len(episodes)):
        for location, summary in constant.items():
            if summary.rows >= MIN_ROWS and not summary.zero_rows:
                yield location, f"is frozen: all its {summary.rows} rows are the same"


def _zeros(episodes: Summaries) -> Reasons:
    zeroed = {location: summary for location, summary in episodes.items() if summary.zero_rows}
    if _is_rare(len(zeroed), len(episodes)):
        for location, summary in zeroed.items():
            count = f"{summary.zero_rows} of its {summary.rows} rows"
            yield location, f"is all zeros in {count}, first in row {summary.first_zero_row}"


def _other_scales(episodes: Summaries) -> Reasons:
    """Episodes in which most elements are far smaller, or far larger, than in the median one."""
    sizes = {
        location: summary.magnitudes / summary.rows
        for location, summary in episodes.items()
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
    locations = list(sizes)
    for i in np.flatnonzero(smaller | larger).tolist():
        ratio = float(np.median(ratios[i][ratios[i] > 0]))
        size = f"{ratio:.0f} times larger"
        if smaller[i]:
            size = f"{1 / ratio:.0f} times smaller"
        yield locations[i], f"is on another scale: about {size} than in the other episodes"
