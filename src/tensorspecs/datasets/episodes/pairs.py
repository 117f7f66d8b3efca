"""Which joint of the state follows which of the action, and how closely in each episode."""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tensorspecs.datasets.episodes.summaries import LEVELS, POINTS, Summaries
from tensorspecs.statistics.quantiles import Array

#: The longest delay that is found, in points of a trace.
MAX_DELAY = 13
#: The share of its span that an action must cover for its joint to count as commanded.
COMMANDED = 0.3
#: In shorter episodes, a delay looks like an offset or a fault.
MIN_PAIRED_ROWS = 50
#: Pairs are found from at most this many episodes.
MAX_EPISODES = 100


class Pair(NamedTuple):
    """A column of the state, and the column of the action that it follows."""

    joint: int
    command: int
    #: What turns the action into the units of the state.
    gain: float = 1.0


def find_pairs(state: Summaries, action: Summaries) -> list[Pair]:
    """The pairs of two arrays with the same episodes. Delta actions and torques have none."""
    some = np.unique(np.linspace(0, len(state) - 1, MAX_EPISODES).astype(int))
    fits = _correlations(state, action, some)
    moves = action.ranges[some] > action.notable(COMMANDED)
    pairs: dict[int, Pair] = {}
    for command in np.flatnonzero(moves.any(0)).tolist():
        used = moves[:, command]
        fit = np.median(fits[used, command], 0)
        gains = np.median(state.ranges[some[used]] / action.ranges[some[used], command, None], 0)
        alike = (gains > 1 / 2.5) & (gains < 2.5)
        fit[~alike & (fit < 0.97)] = 0
        joint = int(fit.argmax())
        # Fingers move together, so the column at the same place wins unless it is much worse.
        if command < len(fit) and fit[command] > max(0.7, 0.99 - 4 * (1 - fit[joint])):
            pairs[command] = Pair(command, command, 1.0 if alike[command] else gains[command])
        elif fit[joint] > 0.95:
            pairs.setdefault(joint, Pair(joint, command, 1.0 if alike[joint] else gains[joint]))
    joints = len(state.spans)
    in_place = [pair for pair in pairs.values() if pair == (pair.joint, pair.joint, 1.0)]
    if joints == len(action.spans) and len(in_place) > 0.75 * len(pairs):
        # The rest are idle, or blocked by what they hold, and so show nothing of their order.
        taken = {pair.command for pair in pairs.values()} | pairs.keys()
        pairs |= {joint: Pair(joint, joint) for joint in range(joints) if joint not in taken}
    return sorted(pairs.values())


def _correlations(state: Summaries, action: Summaries, episodes: Array) -> Array:
    """By episode, column of the action and column of the state, at the best of some delays."""
    follower, leader = (array["levels"][episodes, :, :POINTS] for array in (state, action))
    best = np.full((len(episodes), leader.shape[1], follower.shape[1]), -1.0)
    for delay in (0, 1, 2, 3, 4, 6):
        early, late = _standard(leader[..., : POINTS - delay]), _standard(follower[..., delay:])
        best = np.maximum(best, early @ late.swapaxes(1, 2))
    return best


def _standard(x: Array) -> Array:
    """With mean 0 and length 1 along the last dim, so that a dot product is a correlation."""
    centred: Array = x - np.einsum("...t->...", x, dtype=np.float32)[..., None] / x.shape[-1]
    centred /= np.maximum(np.sqrt(np.einsum("...t,...t->...", centred, centred))[..., None], 1e-9)
    return centred


class Tracking(NamedTuple):
    """How a joint follows its command in each episode. Distances are in the state's units."""

    pair: Pair
    #: How far the command moves.
    commanded: Array
    #: In rows, or NaN where the two are too unlike to tell.
    delay: Array
    #: The correlation at the usual delay, or NaN where the joint is not commanded.
    fit: Array
    #: The 10th, 50th and 90th percentile of the state less the delayed command.
    gaps: Array
    #: How far the command gets while the joint stands still, and from which point to which.
    ignored: Array
    still: Array

    @classmethod
    def of(cls, state: Summaries, action: Summaries, pair: Pair) -> "Tracking":
        """Compare the traces of a pair."""
        joint, command, gain = pair
        follower = state["levels"][:, joint, :POINTS].astype(np.float32)
        leader = action["levels"][:, command, :POINTS].astype(np.float32)
        commanded = action.ranges[:, command] * gain
        is_commanded = commanded > state.notable(COMMANDED)[joint]
        rows_per_point = state["rows"] / POINTS
        delay = np.where(is_commanded, _delay(follower, leader) * rows_per_point, np.nan)

        usual = 0 if np.isnan(delay).all() else np.nanmedian(delay)
        shift = np.round(usual / rows_per_point).clip(-MAX_DELAY, MAX_DELAY).astype(int)
        leader = _shifts(leader, "edge")[np.arange(len(state)), MAX_DELAY - shift]
        fit = np.einsum("et,et->e", _standard(follower), _standard(leader))

        leader *= np.float32(commanded[:, None] / LEVELS)
        gaps = np.sort(follower * np.float32(state.ranges[:, joint, None] / LEVELS) - leader)
        gaps = gaps[:, [POINTS // 10, POINTS // 2, -POINTS // 10]]
        gaps = gaps + (state["low"][:, joint] - action["low"][:, command] * gain)[:, None]
        fit = np.where(is_commanded, fit, np.nan)
        return cls(pair, commanded, delay, fit, gaps, *_standstill(follower, leader))


def _shifts(traces: Array, padding: str) -> Array:
    """A view of each trace at every delay, from the longest to the most negative."""
    padded = np.pad(traces, ((0, 0), (MAX_DELAY, MAX_DELAY)), padding)  # type: ignore[call-overload]
    return sliding_window_view(padded, traces.shape[1], 1)


def _delay(follower: Array, leader: Array) -> Array:
    """In points and fractions of them: where the speeds of the two agree best."""
    late, early = (_standard(x[:, 2:] - x[:, :-2]) for x in (follower, leader))
    fits = np.einsum("edt,et->ed", _shifts(early, "constant"), late)
    best = fits[:, 1:-1].argmax(1) + 1
    before, peak, after = np.take_along_axis(fits, best[:, None] + [-1, 0, 1], 1).T
    vertex = (after - before) / np.maximum(2 * (2 * peak - before - after), 1e-9)  # of a parabola
    return np.where(peak > 0.7, MAX_DELAY - best - vertex.clip(-1, 1), np.nan)


def _standstill(follower: Array, leader: Array) -> tuple[Array, Array]:
    """The furthest that the leader gets while the follower stands, and the points of that stand."""
    since = np.zeros(follower.shape, np.uint8)
    since[:, 1:] = (follower[:, 1:] != follower[:, :-1]) * np.arange(1, POINTS, dtype=np.uint8)
    since = np.maximum.accumulate(since, 1)
    episodes = np.arange(len(leader))
    distances = abs(leader - leader.take(since + POINTS * episodes[:, None]))
    worst = distances.argmax(1)
    start = since[episodes, worst]
    stop = (since <= start[:, None]).sum(1)
    return distances[episodes, worst], np.stack([start, stop], 1)
