"""Comparing the frames of a span with the metadata: episodes, statistics, counters and videos."""

import json
from collections import Counter
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

from tensorspecs.core.leaf import Leaf
from tensorspecs.core.report import Fault, Finding
from tensorspecs.core.spec import TensorSpec
from tensorspecs.datasets.entries import leaves_of
from tensorspecs.datasets.errors import parsing
from tensorspecs.datasets.formats.columns import STRING_BYTES, Broken, Column
from tensorspecs.datasets.formats.lerobot.counters import CounterInspector
from tensorspecs.datasets.formats.lerobot.features import BOOKKEEPING, DTYPES
from tensorspecs.datasets.formats.lerobot.metadata import Episode, Metadata
from tensorspecs.datasets.formats.lerobot.stored_stats import StoredStats
from tensorspecs.datasets.formats.lerobot.videos import inspect_videos
from tensorspecs.datasets.formats.source import Block, Inspector
from tensorspecs.datasets.tally import Tally, entry_violation
from tensorspecs.statistics.moments import Moments
from tensorspecs.statistics.names import Ignore, flat_name
from tensorspecs.statistics.places import Place


class FrameInspector(Inspector):
    """Inspects every feature of numbers, and the videos that the spec names."""

    def __init__(
        self,
        metadata: Metadata,
        files: Mapping[str, list[Episode] | None],
        place: Place,
        tally: Tally,
        spec: TensorSpec | None,
        ignore: Ignore,
    ) -> None:
        self.metadata, self.files, self.place, self.tally = metadata, files, place, tally
        self.ignore = ignore
        self.specs = {flat_name(key): leaf for key, leaf in leaves_of(spec)}
        #: The number of rows that each episode turned out to have.
        self.lengths: dict[int, int] = {}
        self.listed: dict[int, Episode] = {}
        self.stats: dict[str, StoredStats] = {}
        self.counters = CounterInspector(metadata, tally)
        #: In version 2.1, the episode of the file, and the moments and number of its rows so far.
        self.episode: Episode | None = None
        self.moments: dict[str, tuple[Moments, int]] = {}
        if not metadata.has_file_per_episode:
            with tally.skipping(place):
                self.stats = self._parse_stats(metadata.stats(), place)

    def begin_block(self, block: Block) -> Mapping[str, Column]:
        assert block.boundaries is not None
        assert block.file is not None
        assert isinstance(block.arrays, Mapping)
        self._end_episode()
        episodes = self.files[block.file]
        self.tally.counts.update(listed_files=bool(episodes), rows=int(block.boundaries.starts[-1]))
        self.listed = {episode.number: episode for episode in episodes or ()}
        if episodes is not None:
            runs = list(block.boundaries.runs(range(block.boundaries.starts[-1])))
            self._inspect_lengths(block.file, runs)
            self._inspect_order(block.file, [number for number, _ in runs])
        if self.metadata.has_file_per_episode:
            self._begin_episode(episodes[0] if episodes else None)

        needed = {}
        for name, feature in self.metadata.features.items():
            if feature.dtype not in DTYPES or name in self.ignore:
                continue
            column = block.arrays.get(name)
            if isinstance(column, Broken):
                self.tally.skip(self.place, f"{name} {column.reason}")
            elif (
                isinstance(column, Column)
                and column.shape[1:] == feature.shape
                and column.itemsize != STRING_BYTES
            ):
                needed[name] = column
            elif not self._is_checked_by_spec(name):
                reason = "is missing, or is not what info.json declares"
                self.tally.note(entry_violation((name,), reason), self.place)
        return needed

    def _is_checked_by_spec(self, name: str) -> bool:
        """Whether the spec already reports a NaN in a feature, or a shape unlike the declared."""
        spec, declared = self.specs.get(flat_name(name)), self.metadata.features[name].shape
        return isinstance(spec, Leaf) and spec.shape in (declared, declared or (1,))

    def _inspect_lengths(self, file: str, runs: list[tuple[int, range]]) -> None:
        lengths = Counter[int]()
        for number, steps in runs:
            lengths[number] += len(steps)
        for number in {**self.listed, **lengths}:
            if number not in self.listed:
                self.tally.episodes += 1
                reason = f"is in {file}, where the metadata does not list it"
                self._note(number, "episode_index", "unlisted", reason)
                continue
            found = self.lengths[number] = lengths[number]
            stated = self.listed[number].length
            if found != stated:
                reason = f"is {found} rows, but the metadata says {stated}"
                self._note(number, "length", "length" if found else "lost", reason)

    def _inspect_order(self, file: str, numbers: list[int]) -> None:
        """LeRobot finds the rows of an episode by position, whatever their `index` says."""
        listed = [number for number in numbers if number in self.listed]
        misplaced = {later: earlier for earlier, later in pairwise(listed) if later < earlier}
        for number, earlier in misplaced.items():
            self._note(number, "episode_index", "position", f"follows {earlier} in {file}")

    def inspect_rows(self, place: Place, rows: range, values: Mapping[str, Any]) -> None:
        values = {name: x for name, x in values.items() if x is not None}
        self.counters.inspect(place, rows, values, self.listed)
        for name, x in values.items():
            self.tally.inspected[name,] += x.numel()
            faults = []
            if x.is_floating_point() and not self._is_checked_by_spec(name):
                faults.append(Fault(~x.isfinite(), "is not finite"))
            if name in self.stats and x.numel():
                moments = Moments.of(x.numpy().reshape(len(x), -1))
                faults += self.stats[name].range_faults(x, moments)
                self._add_moments(name, moments, len(x))
            for fault in faults:
                labels = self.metadata.features[name].labels
                self.tally.note_values(Finding(fault, x, (name,), labels=labels), place)

    def _add_moments(self, name: str, moments: Moments, rows: int) -> None:
        if not self.metadata.has_file_per_episode:
            self.tally.add_moments((self.place.shard, name), moments)
            return
        if name in self.moments:
            earlier, earlier_rows = self.moments[name]
            moments, rows = earlier.merged(moments), earlier_rows + rows
        self.moments[name] = moments, rows

    def _begin_episode(self, episode: Episode | None) -> None:
        self.episode, self.stats = episode, {}
        if episode is None:
            return
        place = self.place._replace(episode=episode.number)
        with self.tally.skipping(place), parsing("line in meta/episodes_stats.jsonl"):
            stored = {}
            if episode.stats is not None:
                stored = json.loads(episode.stats)["stats"]
            self.stats = self._parse_stats(stored, place)

    def _end_episode(self) -> None:
        for name, (moments, rows) in self.moments.items():
            assert self.episode is not None
            if rows != self.lengths[self.episode.number]:  # some are unread
                continue
            feature = self.metadata.features[name]
            for rule, violation in self.stats[name].stale(name, feature, moments, rows, rows):
                self.tally.note_episode(rule, violation, self.place, self.episode.number)
        self.moments = {}

    def finish(self) -> None:
        self._end_episode()
        episodes = [episode for listed in self.files.values() for episode in listed or ()]
        self.tally.episodes += len(episodes)
        for name in self.metadata.videos:
            if flat_name(name) in self.specs:
                inspect_videos(self.metadata, name, episodes, self.lengths, self.place, self.tally)

    def _note(self, episode: int, name: str, rule: str, reason: str) -> None:
        self.tally.note_episode(rule, entry_violation((name,), reason), self.place, episode)

    def _parse_stats(self, stored: Mapping[str, Any], place: Place) -> dict[str, StoredStats]:
        """The statistics that a policy may be normalised by. None uses those of the indices."""
        stats = {}
        for name, feature in self.metadata.features.items():
            if feature.dtype not in DTYPES or name in BOOKKEEPING or name in self.ignore:
                continue
            if name not in stored:
                self.tally.notices.add(f"found no stored statistics to compare {name} with")
                continue
            with self.tally.skipping(place):
                stats[name] = StoredStats.parse(name, stored[name], feature)
        return stats
