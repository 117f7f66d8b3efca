"""What is kept of one array in one episode: a record whose size does not depend on its rows."""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np

from tensorspecs.core.errors import Key
from tensorspecs.statistics.quantiles import Array

#: A *trace* is the mean of a joint in each of this many equal parts of an episode.
POINTS = 64
#: How many evenly spaced rows are kept for histograms, which means would narrow.
SAMPLES = 32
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
def summarise(episodes: list[Array], is_state: bool = False) -> Array:
    """The records of arrays of floats, each with a line for each joint. Only a state is hashed.

    All lines are laid end to end, since one episode is too short to be worth a call of NumPy.
    """
    x, joints = np.concatenate([episode.ravel() for episode in episodes]), len(episodes[0])
    rows = np.array([episode.shape[1] for episode in episodes])
    lengths = rows.repeat(joints)
    starts = lengths.cumsum() - lengths
    low, high = np.minimum.reduceat(x, starts), np.maximum.reduceat(x, starts)
    if not -HUGE <= low.min() <= high.max() <= HUGE:
        records = summarise([_mended(episode) for episode in episodes], is_state)
        records["is_finite"] = [np.isfinite(episode).all() for episode in episodes]
        return records

    turn_rows = _sharpest_turns(x, starts, lengths, joints)
    around = starts[:, None] + (turn_rows[:, None] + WINDOW).clip(0, lengths[:, None] - 1)
    levels = _levels(x, starts[:, None], lengths[:, None], low[:, None], high[:, None])
    by_line = {"low": low, "high": high, "levels": levels, "turn_row": turn_rows}
    records = np.zeros(len(episodes), record_type(joints))
    for name, values in (by_line | {"turn": x[around] - low[:, None]}).items():
        records[name] = values.reshape(records[name].shape)
    records["rows"], records["is_finite"] = rows, True
    for at in np.flatnonzero(((records["low"] <= 0) & (records["high"] >= 0)).all(1)).tolist():
        if len(zeros := np.flatnonzero((episodes[at] == 0).all(0))):
            records["zero_rows"][at] = len(zeros), zeros[0], zeros[-1] + 1
    if is_state:
        records["hashes"] = _smallest_hashes(episodes)
    return records


def _sharpest_turns(x: Array, starts: Array, lengths: Array, joints: int) -> Array:
    """The row of each line at which its speed changes most."""
    steps, turns = np.diff(x), np.empty_like(x)
    np.abs(np.subtract(steps[1:], steps[:-1], out=turns[1:-1]), out=turns[1:-1])
    turns[starts] = turns[starts + lengths - 1] = -1  # these would span two lines
    by_episode = np.split(turns, starts[joints::joints])
    return np.concatenate([lines.reshape(joints, -1).argmax(1) for lines in by_episode])


def _levels(x: Array, starts: Array, lengths: Array, low: Array, high: Array) -> Array:
    """The trace and the samples of each line."""
    distinct, which = np.unique(lengths[:, 0], return_inverse=True)
    parts = np.arange(POINTS + 1) * distinct[:, None] // POINTS
    edges = starts + parts[which, :-1]
    means = np.add.reduceat(x, edges.ravel()).reshape(-1, POINTS)
    means /= np.maximum(np.diff(parts), 1).astype(x.dtype)[which]
    levels: Array = np.concatenate([means, x[edges[:, 1 :: POINTS // SAMPLES]]], 1)
    levels -= low
    levels *= LEVELS / np.maximum(high - low, 1 / HUGE)
    return levels.round().clip(0, LEVELS).astype(np.uint8)


def _mended(x: Array) -> Array:
    """A copy that can be plotted, in which a straight line bridges what is not finite."""
    mended = x.clip(-HUGE / 2, HUGE / 2)
    for line, is_finite in zip(mended, np.isfinite(x), strict=True):
        good, bad = np.flatnonzero(is_finite), np.flatnonzero(~is_finite)
        line[bad] = np.interp(bad, good, line[good]) if len(good) else 0
    return mended


def _smallest_hashes(episodes: list[Array]) -> Array:
    """Of each four rows that begin with a move. A trimmed copy has none that its original lacks."""
    bits = (x.astype(np.float32, copy=False).view(np.uint32) for x in episodes)
    poses = np.concatenate([np.add.reduce(x, dtype=np.uint32) for x in bits])
    poses ^= poses >> 15
    poses *= np.uint32(0x9E3779B1)
    steps = poses[1:] ^ (poses[:-1] >> 7)
    hashes = steps[2:] + 3 * steps[:-2]
    hashes[poses[1:-2] == poses[:-3]] = NO_HASH
    smallest, start = np.full((len(episodes), HASHES), NO_HASH, np.uint32), 0
    for line, x in zip(smallest, episodes, strict=True):
        own = hashes[start : start + max(x.shape[1] - 3, 0)]
        if len(own) > HASHES:
            own.partition(HASHES)
        line[: len(own)] = own[:HASHES]
        start += x.shape[1]
    return np.sort(smallest)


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
