"""Following the arrays of every episode through the scan."""

from collections import Counter
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from tensorspecs.containers.walk import flat_entries
from tensorspecs.core.errors import Key, dotted
from tensorspecs.core.labels import texts_of
from tensorspecs.datasets.chunks import Chunk
from tensorspecs.datasets.coverage import Boundaries, EpisodeId
from tensorspecs.datasets.episodes.summaries import POINTS, Summaries, record_type, summarise
from tensorspecs.datasets.scan import Accumulator
from tensorspecs.statistics.moments import pixel_dims
from tensorspecs.statistics.quantiles import Array
from tensorspecs.statistics.stats import flat_name

#: What a state and an action are called, the likeliest first.
STATE_NAMES = (
    *("observation.state", "state", "*qpos", "*joint_pos", "*joint_position*", "*joint_states"),
    *("joints", "*.state", "observation*.observation", "observation", "observations", "obs"),
    "states",
)
ACTION_NAMES = ("action", "actions", "acts", "*.action")
#: A wider array, such as an image, is followed by the size of this many of its elements.
MAX_JOINTS = 256
#: An episode is held until it is complete, so a longer one is not followed.
MAX_ROWS = 100_000
#: About how many values are summarised at once: few enough for the CPU's cache.
BATCH_VALUES = 2**18


class ArrayId(NamedTuple):
    """Episodes are only compared where an array has the same name and width."""

    name: str
    #: 0 if the array is followed only by the size of its rows.
    joints: int


@dataclass
class _Records:
    key: Key
    labels: tuple[str, ...] | None
    is_state: bool
    episodes: list[EpisodeId] = field(default_factory=list)
    data: bytearray = field(default_factory=bytearray)
    #: Entire episodes that are not yet summarised, and the number of their values.
    waiting: dict[EpisodeId, Array] = field(default_factory=dict)
    waiting_values: int = 0

    def append(self, episode: EpisodeId, x: Array) -> None:
        self.waiting[episode] = x
        self.waiting_values += x.size + len(x) * POINTS
        if self.waiting_values > BATCH_VALUES:
            self.flush()

    def flush(self) -> None:
        if self.waiting:
            self.episodes += self.waiting
            self.data += summarise(list(self.waiting.values()), self.is_state).tobytes()
            self.waiting, self.waiting_values = {}, 0


class Episodes(Accumulator):
    """Summarises each array of each episode: states and actions by joint, others by their size."""

    def __init__(self, state: str | Key | None = None, action: str | Key | None = None) -> None:
        self.state_names = STATE_NAMES if state is None else (flat_name(state),)
        self.action_names = ACTION_NAMES if action is None else (flat_name(action),)
        self.given = {role: key for role, key in (("state", state), ("action", action)) if key}
        self.rows = Counter[EpisodeId]()
        #: The files that are plain tables, whose episodes share what is wrong with the file.
        self.tables: set[int] = set()
        self._records: dict[ArrayId, _Records] = {}
        #: The length and the rows so far of what goes on in a later chunk, or in a later part.
        self._unfinished: dict[tuple[ArrayId, EpisodeId], tuple[int, list[Array]]] = {}

    def add(self, chunk: Chunk) -> None:
        location, rows = chunk.location, chunk.rows or range(1)
        if location.boundaries is not chunk.opened.boundaries:  # rows beyond the last episode
            return
        if chunk.opened.is_table:
            self.tables.add(location.shard)
        runs = [
            (EpisodeId(location.shard, location.file, number), len(steps))
            for number, steps in location.runs(rows)
        ]
        for episode, length in runs:
            self.rows[episode] += length if chunk.steps else 0
        if chunk.rows is None:
            return
        lengths = _lengths(location.boundaries)
        for key, column in chunk.columns.items():
            _keep_picture(chunk, key)
            if lengths or column.shape[0] <= MAX_ROWS:
                array, values = self._follow(chunk, key)
                start = 0
                for episode, length in runs if len(values) else ():
                    total = lengths.get(episode.number, column.shape[0])
                    self._extend(array, episode, total, values[start : start + length].T.copy())
                    start += length

    def finish(self) -> None:
        for records in self._records.values():
            records.flush()

    def merge(self, later: Self) -> None:
        self.rows.update(later.rows)
        self.tables |= later.tables
        for array, theirs in later._records.items():
            ours = self._records.setdefault(
                array, _Records(theirs.key, theirs.labels, theirs.is_state)
            )
            ours.episodes += theirs.episodes
            ours.data += theirs.data
        for (array, episode), (total, pieces) in later._unfinished.items():
            self._extend(array, episode, total, np.concatenate(pieces, 1))
        self.finish()

    def summaries(self, positions: dict[EpisodeId, int]) -> list[Summaries]:
        """The records of each array, in the order of the episodes' positions."""
        found = []
        for array, kept in sorted(self._records.items()):
            records = np.frombuffer(kept.data, record_type(array.joints or 1))
            at = [positions[episode] for episode in kept.episodes]
            episodes, order = np.unique(at, return_index=True)
            if at != episodes.tolist():
                records = records[order]
            if at:
                found.append(Summaries(kept.key, kept.labels, episodes, records))
        return found

    def _follow(self, chunk: Chunk, key: Key) -> tuple[ArrayId, Array]:
        """The rows of an array as floats of two dims. It has none if it is not followed."""
        x, name = chunk.value(key), flat_name(key)
        if not isinstance(x, Tensor) or x.is_complex() or not x.numel():
            return ArrayId(name, 0), np.empty(0)
        x = x.reshape(len(x), -1)
        width = x.shape[1]
        has_role = is_named(name, self.state_names + self.action_names)
        by_joint = has_role and width <= MAX_JOINTS and chunk.batch_dims == 1
        array = ArrayId(name, width if by_joint else 0)
        if width == 1 and not by_joint:  # a reward or a flag is often constant, or zero
            return array, np.empty(0)
        if array not in self._records:
            labels = _labels(chunk, key, width) if by_joint else None
            self._records[array] = _Records(key, labels, is_named(name, self.state_names))
        if width > MAX_JOINTS:
            x = x[:, np.linspace(0, width - 1, MAX_JOINTS).astype(int)]
        values = x.to(torch.float64 if x.itemsize == 8 else torch.float32).numpy(force=True)
        if by_joint:
            return array, values
        # Unequal weights tell apart rows that only differ in order, such as one-hots.
        weights = np.linspace(0.5, 1.5, values.shape[1]) / values.shape[1]
        return array, np.einsum("ij,j->i", abs(values), weights)[:, None]

    def _extend(self, array: ArrayId, episode: EpisodeId, total: int, piece: Array) -> None:
        if total > MAX_ROWS:
            return
        if piece.shape[1] < total:
            _, pieces = self._unfinished.setdefault((array, episode), (total, []))
            pieces.append(piece)
            if sum(piece.shape[1] for piece in pieces) < total:
                return
            piece = np.concatenate(self._unfinished.pop((array, episode))[1], 1)
        self._records[array].append(episode, piece)


def _keep_picture(chunk: Chunk, key: Key) -> None:
    """Keep the first frame of an array of images, as the check of a video does."""
    x = chunk.value(key)
    if isinstance(x, Tensor) and x.dtype == torch.uint8 and x.ndim == 4 and x.numel():
        frame = x[0] if pixel_dims(x.shape[1:]) == (0, 1) else x[0].permute(1, 2, 0)
        if frame.shape[2] in (1, 3, 4) and dotted(key) not in chunk.coverage.pictures:
            chunk.coverage.pictures[dotted(key)] = frame.numpy(force=True).copy()


def _lengths(boundaries: Boundaries | None) -> dict[int | None, int]:
    """The rows of each episode of a table: the end of its last run."""
    if boundaries is None:
        return {}
    ends = boundaries.first_steps + np.diff(boundaries.starts)
    return dict(zip(boundaries.episodes.tolist(), ends.tolist(), strict=True))


@lru_cache(1024)
def is_named(name: str, patterns: tuple[str, ...]) -> bool:
    """Whether a flat name matches any of some patterns."""
    return any(name == pattern or fnmatchcase(name, pattern) for pattern in patterns)


def _labels(chunk: Chunk, key: Key, width: int) -> tuple[str, ...]:
    spec = dict(flat_entries(chunk.spec)).get(key)
    for labels in (spec is not None and texts_of(spec, "labels"), chunk.columns[key].labels):
        if isinstance(labels, tuple) and len(labels) == width:
            return labels
    return ("",) * width
