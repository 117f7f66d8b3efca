"""The rules by which an episode looks wrong beside its peers, which are all the other episodes.

Distances are measured in *spans*, the usual range of a joint within an episode. Most rules ask for
both a share of the span and a multiple of what the peers show, as every rig has its own habits.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tensorspecs.datasets.episodes.pairs import COMMANDED, Tracking
from tensorspecs.datasets.episodes.summaries import NO_HASH, POINTS, Summaries, among_peers
from tensorspecs.statistics.quantiles import Array

#: An episode with fewer rows may be constant, or small, by chance.
MIN_ROWS = 5
#: What counts as another scale. Radians and degrees are 57 apart.
SCALE_FACTOR = 15
#: In radians, degrees, and the counts of a 12-bit encoder.
FULL_TURNS = np.array([2 * math.pi, 360, 4096])


class Suspect(NamedTuple):
    """What a rule has found in one of the records of an array."""

    array: Summaries
    record: int
    rule: str
    reason: str
    #: `None` if it concerns the entire array, or all rows.
    joint: int | None = None
    rows: range | None = None


Suspects = Iterator[Suspect]


def joint_name(array: Summaries, joint: int) -> str:
    """The label of a joint, or else its number."""
    assert array.labels is not None
    return array.labels[joint] or f"[{joint}]"


def _where(flags: Array) -> list[int]:
    return np.flatnonzero(flags).tolist()


def _if_rare(flags: Array) -> list[int]:
    """What over a third of the episodes do is a habit of the dataset."""
    return _where(flags) if flags.sum() <= len(flags) / 3 else []


def _worst(values: Array) -> Array:
    """What the peers reach at their worst, outliers aside. A few peers may not show all of it."""
    return among_peers(values, 0.9) * (1 + 3 / len(values))


def _deviations(values: Array) -> tuple[Array, Array]:
    """The median of each episode's peers, and their spread as a robust standard deviation."""
    usual = among_peers(values, 0.5)
    return usual, 1.4826 * among_peers(abs(values - usual), 0.5)


# Any array


def other_scale(array: Summaries) -> Suspects:
    """Over half of the columns are far smaller, or far larger, than in the peers."""
    sizes = np.maximum(abs(array["low"]), abs(array["high"]))
    if array.labels is None:  # one row must not decide, as a force has peaks
        sizes = array.values(0).mean(1, keepdims=True)
    # Of two middle peers the nearer counts, or one odd episode among three would taint the others.
    for word, sign in (("smaller", 1), ("larger", -1)):
        usual = sign * among_peers(sign * sizes, 0.5)
        factors = np.where((usual > 0) & (sizes > 0), usual / sizes, np.nan) ** sign
        half = (usual > 0).sum(1) / 2
        for record in _where((factors > SCALE_FACTOR).sum(1) > half):
            factor = np.nanmedian(factors[record])
            reason = (
                f"is on another scale: about {factor:.0f} times {word} than in the other episodes"
            )
            yield Suspect(array, record, "scale", reason)


def frozen(array: Summaries) -> Suspects:
    """Nothing moves."""
    is_still: Any = (array.ranges <= 0.01 * np.maximum(array.spans, array.notable(0))).all(1)
    if array.labels is None:  # its size says little of how much it changes
        is_still = array.ranges[:, 0] == 0
    for record in _if_rare(is_still):
        rows = array["rows"][record]
        if array["zero_rows"][record, 0] < rows:
            yield Suspect(array, record, "frozen", f"is frozen: nothing moves in its {rows} rows")


def zeros(array: Summaries) -> Suspects:
    """Entire rows are zero, as when a reading was lost."""
    if array.is_single:
        return
    for record in _if_rare(array["zero_rows"][:, 0] > 0):
        count, first, stop = array["zero_rows"][record].tolist()
        reason = f"is all zeros in {count} of its {array['rows'][record]} rows"
        yield Suspect(array, record, "zeros", reason, rows=range(first, stop))


def copies(array: Summaries) -> Iterator[tuple[int, int]]:
    """Each record whose steps all occur in a longer or an earlier one, and that one."""
    if array.is_single:
        return
    hashes = array["hashes"]
    rank = np.lexsort((np.arange(len(array)), -array["rows"]))
    order = np.argsort(hashes[rank].ravel(), kind="stable")
    known, owners = hashes[rank].ravel()[order], rank[order // hashes.shape[1]]
    starts, stops = (known.searchsorted(hashes[:, :4], side) for side in ("left", "right"))
    is_varied = (np.diff(hashes) > 0).sum(1) >= 12
    for record in _where(is_varied & (stops - starts > 1).all(1)):
        rarest = (stops[record] - starts[record]).argmin()
        for other in owners[starts[record, rarest] :][:20].tolist():
            if other == record:
                break
            # The hashes of the other are only known up to its largest.
            own = {x for x in hashes[record].tolist() if x <= hashes[other, -1]} - {NO_HASH}
            if len(own) >= 6 and own <= set(hashes[other].tolist()):
                yield record, other
                break


# Single joints


def _sharpest_steps(array: Summaries) -> tuple[Array, Array, Array]:
    """Of each joint's largest step at its sharpest turn: size, excess over those beside it, row."""
    steps = abs(np.diff(array["turn"]))
    is_later = steps[..., 3] > steps[..., 2]
    before, step, after = np.moveaxis(
        np.where(is_later[..., None], steps[..., 2:5], steps[..., 1:4]), -1, 0
    )
    return step, step - np.maximum(before, after), array["turn_row"] + is_later


def wraps(array: Summaries) -> Suspects:
    """An angle passes the end of its range, and comes back in at the other."""
    steps, _, rows = _sharpest_steps(array)
    is_turn = (abs(steps[..., None] / FULL_TURNS - 1) < 0.03).any(-1)
    is_calm = np.median(abs(np.diff(array["turn"][is_turn])), -1) < 0.1 * steps[is_turn]
    for record, joint in np.argwhere(is_turn)[is_calm].tolist():
        step, row = steps[record, joint], int(rows[record, joint])
        if step > 0.6 * array.ranges[record, joint]:
            reason = f"wraps around: it leaps by {step:.4g}, a full turn"
            yield Suspect(array, record, "wrap", reason, joint, range(row - 1, row + 1))


def spikes(array: Summaries) -> Suspects:
    """A value leaves its neighbours, and returns at once."""
    before, value, after = np.moveaxis(array["turn"][..., 2:5], -1, 0)
    heights = np.maximum(value - np.maximum(before, after), np.minimum(before, after) - value)
    limits = np.maximum(array.notable(0.25), 3 * _worst(heights))
    # Only the sharpest turn is known, so behind a step the peers may hide spikes of half its size.
    limits = np.maximum(limits, 0.75 * among_peers(_sharpest_steps(array)[0], 0.5))
    for record, joint in np.argwhere((heights > limits) & ~array.is_switch).tolist():
        row = int(array["turn_row"][record, joint])
        reason = f"spikes by {heights[record, joint]:.3g} for a single row"
        yield Suspect(array, record, "spike", reason, joint, range(row, row + 1))


def _jumps(array: Summaries, share: float) -> tuple[Array, Array]:
    """The size of each joint's jump, or 0 if it has none, and the row after it."""
    steps, excess, rows = _sharpest_steps(array)
    is_jump = (excess > array.notable(share)) & (steps > 2 * _worst(steps)) & ~array.is_switch
    return steps * is_jump, rows


def cuts(array: Summaries) -> Suspects:
    """Several joints leap in the same row."""
    sizes, rows = _jumps(array, 0.1)
    for record in _where((sizes > 0).sum(1) > 1):
        joint = int((sizes[record] / array.notable(1)).argmax())
        row = int(rows[record, joint])
        if (count := (rows[record, sizes[record] > 0] == row).sum()) > 1:
            size = f"{sizes[record, joint]:.3g}"
            reason = f"jumps by {size}, one of {count} joints at once, as if rows were lost"
            yield Suspect(array, record, "cut", reason, joint, range(row - 1, row + 1))


def jumps(array: Summaries) -> Suspects:
    """One joint leaps."""
    sizes, rows = _jumps(array, 0.2)
    for record, joint in np.argwhere(sizes).tolist():
        row = int(rows[record, joint])
        reason = f"jumps by {sizes[record, joint]:.3g} from one row to the next"
        yield Suspect(array, record, "jump", reason, joint, range(row - 1, row + 1))


def constant(state: Summaries, joints: list[int]) -> Suspects:
    """A joint without a known command stands still, although it moves in the peers."""
    if len(state) < 5:  # a few may all happen to use a joint that is often left alone
        return
    always_moves = among_peers(state.ranges, 0.03) > state.notable(0.1)
    for joint in joints:
        for record in _where(always_moves[:, joint] & (state.ranges[:, joint] == 0)):
            yield Suspect(
                state, record, "stuck", "never moves, unlike in the other episodes", joint
            )


# Joints and their commands


def lags(action: Summaries, trackings: list[Tracking]) -> Suspects:
    """The joints follow their commands sooner or later than in the peers."""
    delays = np.stack([tracking.delay for tracking in trackings], 1)
    extra = np.sort(delays - among_peers(delays, 0.5))  # NaN last
    votes = (~np.isnan(extra)).sum(1)
    lag = np.take_along_axis(extra, np.stack([(votes - 1) // 2, votes // 2], 1), 1).mean(1)
    limits = np.maximum(np.maximum(3, 5 * _deviations(lag)[1]), 0.2 * action["rows"] / POINTS)
    for record in _where((abs(lag) > limits) & (votes >= min(2, len(trackings)))):
        when = "earlier" if lag[record] > 0 else "later"
        reason = f"comes {abs(lag[record]):.0f} rows {when} than usual, relative to the state"
        yield Suspect(action, record, "lag", reason)


def stuck(state: Summaries, tracking: Tracking) -> Suspects:
    """A joint stays put while it is told to move, throughout or for a while."""
    joint = tracking.pair.joint
    least, commanded = state.notable(COMMANDED)[joint], tracking.commanded
    shares = np.where(commanded > least, state.ranges[:, joint] / commanded, np.nan)
    for record in _where((shares < 0.05) & (among_peers(shares, 0.5) > 0.3)):
        reason = f"is stuck: it stays put while its command moves by {commanded[record]:.3g}"
        yield Suspect(state, record, "stuck", reason, joint)
    rows = tracking.still * state["rows"][:, None] // POINTS
    is_long = (np.diff(tracking.still)[:, 0] >= POINTS // 12) & (np.diff(rows)[:, 0] >= 10)
    # A gripper that holds something stands apart from its command in the peers too.
    blocked = among_peers(tracking.gaps[:, 2] - tracking.gaps[:, 0], 0.5)
    limits = np.maximum(3 * _worst(tracking.ignored), blocked)
    limits = np.maximum(limits, state.notable(0.15)[joint])
    for record in _where(is_long & (tracking.ignored > limits)):
        reason = f"sticks for a while, as its command moves by {tracking.ignored[record]:.3g}"
        yield Suspect(state, record, "stuck", reason, joint, range(*rows[record].tolist()))


def swaps(state: Summaries, action: Summaries, trackings: list[Tracking]) -> Suspects:
    """Two joints lie far from their own commands, and close to each other's."""
    gaps = np.stack([tracking.gaps for tracking in trackings], 1)
    errors = abs(gaps - among_peers(gaps[..., 1:2], 0.5)).max(2)
    least = state.notable(0.08)[[tracking.pair.joint for tracking in trackings]]
    is_far = errors > np.maximum(least, 1.5 * _worst(errors))
    for record in _where(is_far.sum(1) > 1):
        pairs = [trackings[at].pair for at in _where(is_far[record])]
        joints = np.stack([state.values(pair.joint, of=record) for pair in pairs])
        commands = np.stack([action.values(pair.command, of=record) * pair.gain for pair in pairs])
        distances = abs(joints[:, None] - commands).mean(2)
        own = distances.diagonal()
        ratios = (distances + distances.T) / (own[:, None] + own)
        first, second = divmod(int(ratios.argmin()), len(pairs))
        if ratios[first, second] < 0.4:
            other = joint_name(action, pairs[second].command)
            reason = f"follows the command for {other}, as if the two were swapped"
            yield Suspect(state, record, "swap", reason, pairs[first].joint)


def strays(state: Summaries, tracking: Tracking) -> Suspects:
    """A joint does not follow its command, although it does in the peers."""
    for record in _where((tracking.fit < 0.3) & (among_peers(tracking.fit, 0.1) > 0.7)):
        rule, reason = "astray", "does not follow its command"
        if tracking.fit[record] < -0.7:
            rule, reason = "flip", "moves against its command, as if a sign were flipped"
        yield Suspect(state, record, rule, reason, tracking.pair.joint)


def offsets(state: Summaries, tracking: Tracking) -> Suspects:
    """A joint lies to one side of its command nearly throughout, unlike in the peers."""
    joint, (usual, spread) = tracking.pair.joint, _deviations(tracking.gaps)
    shifts = tracking.gaps - usual
    is_shifted = np.maximum(shifts.min(1), -shifts.max(1)) > state.notable(0.08)[joint]
    for record in _where(is_shifted & (abs(shifts) > 6 * spread).any(1)):
        offset = float(f"{np.median(shifts[record]):.2g}")  # it is known no better
        side = "higher" if offset > 0 else "lower"
        reason = f"reads {abs(offset):g} {side} than usual, as if its calibration had changed"
        yield Suspect(state, record, "offset", reason, joint)
