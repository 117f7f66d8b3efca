"""Applying the rules to all episodes of a dataset, and noting what holds for all of them."""

from collections.abc import Iterator
from itertools import chain

import numpy as np

from tensorspecs.core.errors import dotted
from tensorspecs.core.verdicts import EpisodeFinding
from tensorspecs.datasets.episodes import rules
from tensorspecs.datasets.episodes.accumulator import MAX_ROWS, Episodes, is_named
from tensorspecs.datasets.episodes.pairs import MIN_PAIRED_ROWS, Pair, Tracking, find_pairs
from tensorspecs.datasets.episodes.rules import MIN_ROWS, Suspects, joint_name
from tensorspecs.datasets.episodes.summaries import Summaries, among_peers
from tensorspecs.datasets.keys import first_few
from tensorspecs.statistics.quantiles import Array
from tensorspecs.statistics.stats import flat_name

#: With fewer episodes, there are no peers to differ from.
MIN_EPISODES = 3
#: The most findings that the rules give an episode.
MAX_FINDINGS = 3
#: Each of these causes would also set off later rules, which are then not reported.
EXPLAIN_THE_REST = ("scale", "frozen", "zeros", "wrap", "cut", "swap", "lag")


class Comparison:
    """What the episodes of a scan show beside each other."""

    def __init__(self, scanned: Episodes) -> None:
        #: The episodes that have rows. All else here names them by their positions in this list.
        self.episodes = sorted(scanned.rows, key=lambda episode: episode.order)
        self.arrays = scanned.summaries({episode: at for at, episode in enumerate(self.episodes)})
        self._rows = np.array([scanned.rows[episode] for episode in self.episodes])
        self.state = self._likeliest(scanned.state_names)
        self.action = self._likeliest(scanned.action_names)
        self.pairs: list[Pair] = []
        self.findings: dict[int, list[EpisodeFinding]] = {}
        self.notes: list[str] = []
        with np.errstate(all="ignore"):
            self._compare()

    def _likeliest(self, names: tuple[str, ...]) -> Summaries | None:
        """The array with the first name that occurs."""
        for name in names:
            found = [
                array
                for array in self.arrays
                if array.labels and is_named(flat_name(array.key), (name,))
            ]
            if found:
                return min(found, key=_oddity)
        return None

    def _compare(self) -> None:
        state, action = (_usable(array) for array in (self.state, self.action))
        trackings, suspects = [], list[Suspects]()
        for array in filter(None, map(_usable, self.arrays)):
            suspects += [rules.other_scale(array), rules.frozen(array), rules.zeros(array)]
        if state and action and len(both := _long_in_both(state, action)):
            follower, leader = (x.only(np.isin(x.episodes, both)) for x in (state, action))
            self.pairs = find_pairs(follower, leader)
            self.notes += _notes_on_pairs(follower, leader, self.pairs)
            trackings = [Tracking.of(follower, leader, pair) for pair in self.pairs]
        for array in filter(None, (state, action)):
            self.notes += _notes_on_joints(array)
            suspects.append(self._wraps(array))
        if state:
            suspects.append(rules.cuts(state))
        if trackings:
            suspects += [rules.swaps(follower, leader, trackings), rules.lags(leader, trackings)]
            suspects += [rules.stuck(follower, tracking) for tracking in trackings]
            suspects += [rules.strays(follower, tracking) for tracking in trackings]
            suspects += [rules.offsets(follower, tracking) for tracking in trackings]
        suspects += [rules.spikes(array) for array in (state, action) if array]
        if state:
            unpaired = set(range(len(state.spans))) - {pair.joint for pair in self.pairs}
            suspects += [rules.jumps(state), rules.constant(state, sorted(unpaired))]
        if len(self.episodes) >= MIN_EPISODES:
            self._find_copies(state)
            self._find_aborted()
            self._record(chain(*suspects))
        self.notes += self._skipped()

    def _wraps(self, array: Summaries) -> Suspects:
        """A joint that wraps in over a third of the episodes, as Euler angles do, gets a note."""
        found = list(rules.wraps(array))
        counts = np.bincount([suspect.joint or 0 for suspect in found])
        is_habit = counts > max(len(array) / 3, 1)
        for joint in np.flatnonzero(is_habit).tolist():
            name = f"{dotted(array.key)} {joint_name(array, joint)}"
            self.notes.append(f"{name} wraps around by a full turn in {counts[joint]} episodes")
        return (suspect for suspect in found if not is_habit[suspect.joint or 0])

    def _find_aborted(self) -> None:
        is_episode = [episode.number is not None for episode in self.episodes]
        rows = np.where(is_episode & (self._rows > 0), self._rows, np.nan)
        low, usual, high = (among_peers(rows, q) for q in (0.25, 0.5, 0.75))
        least = low / 2 * np.minimum(1, 1.5 * low / high)  # an agent's episodes may vary widely
        for at in np.flatnonzero(rows < least).tolist():
            reason = f"ends after {rows[at]:.0f} of the usual {usual[at]:.0f} rows, as if aborted"
            self.findings.setdefault(at, []).append(EpisodeFinding("short", (), reason))

    def _find_copies(self, array: Summaries | None) -> None:
        if array is None:
            return
        for record, other in rules.copies(array):
            at = int(array.episodes[record])
            copy, original = self.episodes[at], self.episodes[array.episodes[other]]
            source = original.file if original.number is None else f"episode {original.number}"
            if original.number is not None and original.file != copy.file:
                source += f" of {original.file}"
            if array["rows"][record] < array["rows"][other]:
                source = f"a part of {source}"
            self.findings[at] = [EpisodeFinding("duplicate", array.key, f"repeats {source}")]

    def _record(self, suspects: Suspects) -> None:
        """Keep the first finding about each joint, unless a cause has been found already."""
        for array, record, rule, reason, joint, rows in suspects:
            found = self.findings.setdefault(int(array.episodes[record]), [])
            is_explained = any(
                (earlier.key, earlier.element) == (array.key, joint)
                or (earlier.rule in EXPLAIN_THE_REST and (joint is not None or rule == "lag"))
                or earlier.rule == "short"
                for earlier in found
            )
            if not is_explained and len(found) < MAX_FINDINGS:
                label = array.labels[joint] if array.labels and joint is not None else ""
                found.append(EpisodeFinding(rule, array.key, reason, rows, joint, label or None))

    def _skipped(self) -> Iterator[str]:
        """Which rules could not be applied. Plain files of any arrays need no such note."""
        is_recording = any(episode.number is not None for episode in self.episodes)
        if not (is_recording or (self.state and self.action)):
            return
        if len(self.episodes) < MIN_EPISODES:
            yield "episodes were not compared with each other, which takes three"
            return
        if count := int((self._rows > MAX_ROWS).sum()):
            yield f"episodes of over {MAX_ROWS:,} rows were not compared with the others: {count}"
        paired_rules = "the rules for lag, offset, swap and flip were skipped"
        if not self.state:
            yield "found no state, so the rules for joints were skipped; name it (state=, --state)"
        elif not self.action:
            yield f"found no action, so {paired_rules}; name it (action=, --action)"
        elif self._rows.max() < MIN_PAIRED_ROWS:
            yield f"no episode has {MIN_PAIRED_ROWS} rows, so {paired_rules}"
        elif not self.pairs:
            state, action = (dotted(array.key) for array in (self.state, self.action))
            yield (
                f"{paired_rules}: they need target positions for {state}, which {action} "
                "does not seem to hold, as is normal for deltas, torques and discrete actions"
            )


def _oddity(array: Summaries) -> tuple[bool, int, int]:
    """Puts `obs.joint_pos` before `action.joint_pos`, a rarer width, and `next_obs.joint_pos`."""
    name = flat_name(array.key)
    return "action" in name, -array["rows"].sum(), len(name)


def _usable(array: Summaries | None) -> Summaries | None:
    """The episodes that the rules can judge."""
    if array is None:
        return None
    return array.only(array["is_finite"] & (array["rows"] >= MIN_ROWS)) or None


def _long_in_both(state: Summaries, action: Summaries) -> Array:
    """The episodes in which the two can be paired. A state may have a final row more."""
    both, left, right = np.intersect1d(state.episodes, action.episodes, return_indices=True)
    rows = action["rows"][right]
    return both[(rows >= MIN_PAIRED_ROWS) & (abs(state["rows"][left] - rows) <= 1)]


def _notes_on_joints(array: Summaries) -> Iterator[str]:
    name, idle = dotted(array.key), np.flatnonzero(~array.ranges.any(0)).tolist()
    if not (array["low"].any() or array["high"].any()):
        yield f"{name} is zero in every row of every episode"
    elif idle:
        joints = first_few([joint_name(array, joint) for joint in idle])
        yield f"{name} never moves in {len(idle)} of its {len(array.spans)} joints: {joints}"


def _notes_on_pairs(state: Summaries, action: Summaries, pairs: list[Pair]) -> Iterator[str]:
    follower, leader = dotted(state.key), dotted(action.key)
    if pairs and all(np.array_equal(state[field], action[field]) for field in ("levels", "high")):
        yield f"{leader} is a copy of {follower} in the same row, so a policy learns to stand still"
    if scaled := [pair for pair in pairs if pair.gain != 1]:
        joints = first_few([joint_name(state, pair.joint) for pair in scaled])
        ratio = f"{np.median([pair.gain for pair in scaled]):.3g} times as far"
        yield f"{follower} seems to have other units than {leader}: it moves {ratio} in {joints}"
    commands = [pair.command for pair in pairs]
    if commands != sorted(commands):
        moved = [
            f"[{joint}] follows [{command}]" for joint, command, _ in pairs if joint != command
        ]
        yield f"{follower} seems to be in another order than {leader}: {first_few(moved)}"
