"""What is kept of one array in one episode: a record whose size does not depend on its rows."""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np

from tensorspecs.core.errors import Key
from tensorspecs.statistics.quantiles import Array

#: A *trace* is the mean of a joint in each of this many equal parts of an episode.
POINTS = 100
#: How many evenly spaced rows are kept for histograms, which means would narrow.
SAMPLES = 50
#: Both are stored as bytes, in this many steps from the episode's least value to its greatest.
LEVELS = 255
#: The rows that are kept around a joint's sharpest turn, where a spike or a jump would be.
WINDOW = np.arange(-3, 4)
#: How many of the smallest hashes of its rows stand for an episode.
HASHES = 32
NO_HASH = 2**32 - 1
#: Larger values are clipped, so that sums stay finite in float32.
HUGE = 1e30


@cache
def record_type(joints: int) -> np.dtype[Any]:
    """The fields that `summarise` fills."""
    return np.dtype(
        [
            ("rows", "i8"),
            ("is_finite", "?"),
            ("low", "f8", (joints,)),
            ("high", "f8", (joints,)),
            ("levels", "u1", (joints, POINTS + SAMPLES)),
            ("turn_row", "i4", (joints,)),
            ("turn", "f4", (joints, len(WINDOW))),  # above `low`
            ("zero_rows", "i4", (3,)),  # their number, the first, and the end of the last
            ("hashes", "u4", (HASHES,)),
        ],
        align=True,
    )


@np.errstate(all="ignore")
def summarise(episodes: list[Array]) -> Array:
    """The records of arrays of floats, each with a line for each joint.

    They are laid end to end, since one episode is too short to be worth a call of NumPy.
    """
    x, records = np.concatenate(episodes, 1), np.zeros(len(episodes), record_type(len(episodes[0])))
    records["rows"] = rows = np.array([episode.shape[1] for episode in episodes])
    starts = rows.cumsum() - rows
    low, high = np.minimum.reduceat(x, starts, 1), np.maximum.reduceat(x, starts, 1)
    if not -HUGE <= low.min() <= high.max() <= HUGE:
        records = summarise([_mended(episode) for episode in episodes])
        records["is_finite"] = [np.isfinite(episode).all() for episode in episodes]
        return records
    records["is_finite"], records["low"], records["high"] = True, low.T, high.T
    records["levels"] = _levels(x, starts, rows, low[..., None], high[..., None]).swapaxes(0, 1)

    steps = x[:, 1:] - x[:, :-1]
    turns, hashes, is_zero = abs(steps[:, 1:] - steps[:, :-1]), _hashes(x), (x == 0).all(0)
    turn_rows, smallest = records["turn_row"], records["hashes"]
    smallest[:] = NO_HASH
    for at, (start, length) in enumerate(zip(starts.tolist(), rows.tolist(), strict=True)):
        if length > 2:
            turn_rows[at] = turns[:, start : start + length - 2].argmax(1) + 1
            own = hashes[start : start + length - 3]
            own.sort()
            smallest[at, : len(own)] = own[:HASHES]
    around = starts[:, None, None] + (turn_rows[..., None] + WINDOW).clip(
        0, rows[:, None, None] - 1
    )
    records["turn"] = x[np.arange(len(x))[:, None], around] - low.T[..., None]
    for at in np.flatnonzero(np.logical_or.reduceat(is_zero, starts)).tolist():
        zeros = np.flatnonzero(is_zero[starts[at] : starts[at] + rows[at]])
        records["zero_rows"][at] = len(zeros), zeros[0], zeros[-1] + 1
    return records


def _levels(x: Array, starts: Array, rows: Array, low: Array, high: Array) -> Array:
    """The trace and the samples, by joint and episode."""
    edges = starts[:, None] + np.arange(POINTS + 1) * rows[:, None] // POINTS
    sums = np.add.reduceat(x, edges[:, :-1].ravel(), 1).reshape(len(x), -1, POINTS)
    means = sums / np.maximum(np.diff(edges), 1).astype(x.dtype)
    samples = x.take(edges[:, 1 :: POINTS // SAMPLES], 1)
    levels: Array = np.concatenate([means, samples], 2) - low
    levels *= LEVELS / np.maximum(high - low, 1 / HUGE)
    return levels.round().clip(0, LEVELS)


def _mended(x: Array) -> Array:
    """A copy that can be plotted, in which a straight line bridges what is not finite."""
    mended = x.clip(-HUGE / 2, HUGE / 2)
    for line, is_finite in zip(mended, np.isfinite(x), strict=True):
        good, bad = np.flatnonzero(is_finite), np.flatnonzero(~is_finite)
        line[bad] = np.interp(bad, good, line[good]) if len(good) else 0
    return mended


def _hashes(x: Array) -> Array:
    """Of each four rows that begin with a move. A trimmed copy has none that its original lacks."""
    poses = x.astype(np.float32, copy=False).view(np.uint32).sum(0, dtype=np.uint32)
    poses ^= poses >> 15
    poses *= np.uint32(0x9E3779B1)
    steps = poses[1:] ^ (poses[:-1] >> 7)
    hashes: Array = steps[2:] + 3 * steps[:-2]
    hashes[poses[1:-2] == poses[:-3]] = NO_HASH
    return hashes


@dataclass(frozen=True, eq=False)
class Summaries:
    """The records of one array. All that it gives has the episodes along its first dim."""

    key: Key
    #: The name of each joint, or `None` if the array is followed only by the size of its rows.
    labels: tuple[str, ...] | None
    #: The position of each record's episode among all episodes.
    episodes: Array
    records: Array

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, field: str) -> Array:
        return self.records[field]

    def only(self, chosen: Array) -> "Summaries":
        """Some of the episodes, by a mask or by rising positions."""
        episodes = self.episodes[chosen]
        if len(episodes) == len(self):
            return self
        return Summaries(self.key, self.labels, episodes, self.records[chosen])

    def record_of(self, episode: int) -> int | None:
        """The position of an episode's record, if it has one."""
        at = int(self.episodes.searchsorted(episode))
        return at if at < len(self) and self.episodes[at] == episode else None

    @property
    def is_single(self) -> bool:
        """Whether a row is one number, such as a discrete action, which repeats by chance."""
        return self.labels is not None and len(self.labels) == 1

    @cached_property
    def ranges(self) -> Array:
        """How far each joint moves in each episode."""
        ranges: Array = self["high"] - self["low"]
        return ranges

    @cached_property
    def spans(self) -> Array:
        """How far each joint usually moves within an episode."""
        spans: Array = np.quantile(self.ranges, 0.75, 0)
        return spans

    @cached_property
    def is_switch(self) -> Array:
        """Whether each joint only ever has two values, as a contact or a simple gripper does."""
        samples = self["levels"][:100, :, POINTS:]
        is_at_ends = ((samples == 0) | (samples == LEVELS)).all((0, 2))
        is_switch: Array = is_at_ends & ((self.ranges > 0).sum(0) > 1)
        return is_switch

    def notable(self, share: float) -> Array:
        """A share of each joint's span. An idle joint's span is noise, so it must move further."""
        if not self.spans.any():
            return np.full_like(self.spans, np.inf)
        idle = np.quantile(self.spans[self.spans > 0], 0.75) / 3
        notable: Array = np.maximum(share * self.spans, idle - self.spans)
        return notable

    def values(self, joint: int, part: slice = slice(POINTS), of: Any = slice(None)) -> Array:
        """The traces of a joint, or another `part` of its levels, in all episodes or some."""
        step = self.ranges[of, joint, None] / LEVELS
        values: Array = self["levels"][of, joint, part] * step + self["low"][of, joint, None]
        return values


def among_peers(values: Array, q: float) -> Array:
    """For each episode, a quantile of the others' values. NaN is no value, and two are needed."""
    ordered, count = np.sort(values, 0), (~np.isnan(values)).sum(0, keepdims=True)
    rank = np.round(q * np.maximum(count - 2, 0)).astype(int)
    this, following = (
        np.take_along_axis(ordered, np.minimum(at, len(values) - 1), 0) for at in (rank, rank + 1)
    )
    return np.where(count > 2, np.where(values <= this, following, this), np.nan)
