"""What is kept of one array in one episode: a record whose size does not depend on its rows."""

from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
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


def summarise(x: Array) -> bytes:
    """The record of a contiguous array of floats, which has a line for each joint."""
    joints, rows = x.shape
    low, high, is_finite = x.min(1), x.max(1), True
    if not -HUGE < low.min() <= high.max() < HUGE:
        is_finite, x = bool(np.isfinite(x).all()), _mended(x)
        low, high = x.min(1), x.max(1)
    floor = low[:, None]
    above = x - floor

    starts, lengths, sampled = _parts(rows)
    means = np.add.reduceat(above, starts, 1) / lengths
    levels = np.concatenate([means, above.take(sampled, 1)], 1)
    levels *= LEVELS / np.maximum(high - low, 1 / HUGE)[:, None]
    levels += 0.5

    turn_row = np.zeros(joints, int)
    if rows > 2:
        steps = x[:, 1:] - x[:, :-1]
        turn_row = abs(steps[:, 1:] - steps[:, :-1]).argmax(1) + 1
    around = np.minimum(np.maximum(turn_row[:, None] + WINDOW, 0), rows - 1)
    turn = above[np.arange(joints)[:, None], around]

    zero_rows = 0, 0, 0
    if low.max() <= 0 and len(zeros := np.flatnonzero(~x.any(0))):
        zero_rows = len(zeros), zeros[0], zeros[-1] + 1
    record = (rows, is_finite, low, high, levels, turn_row, turn, zero_rows, _smallest_hashes(x))
    return np.array(record, record_type(joints)).tobytes()


@lru_cache(1024)
def _parts(rows: int) -> tuple[Array, Array, Array]:
    """The first row and the length of each part of a trace, and the rows to sample."""
    edges = np.arange(POINTS + 1) * rows // POINTS
    lengths = np.maximum(np.diff(edges), 1).astype(np.float32)
    return edges[:-1], lengths, (2 * np.arange(SAMPLES) + 1) * rows // (2 * SAMPLES)


def _mended(x: Array) -> Array:
    """A copy that can be plotted, in which a straight line bridges what is not finite."""
    mended = np.zeros_like(x)
    for line, joint in zip(mended, x, strict=True):
        if len(rows := np.flatnonzero(np.isfinite(joint))):
            line[:] = np.interp(np.arange(len(joint)), rows, joint[rows].clip(-HUGE, HUGE))
    return mended


def _smallest_hashes(x: Array) -> Array:
    """Of the steps in which something moves. A trimmed copy has none that its original lacks."""
    poses = x.astype(np.float32, copy=False).view(np.uint32).sum(0, dtype=np.uint32)
    poses ^= poses >> 15
    poses *= np.uint32(0x9E3779B1)
    steps = (poses[1:] ^ (poses[:-1] >> 7))[poses[1:] != poses[:-1]]
    steps.sort()
    hashes = np.full(HASHES, NO_HASH, np.uint32)
    hashes[: len(steps)] = steps[:HASHES]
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
