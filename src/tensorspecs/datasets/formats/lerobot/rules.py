"""Comparing the frames with the metadata: episodes, statistics, counters, videos and totals."""

import json
from collections import Counter
from collections.abc import Mapping
from itertools import pairwise
from typing import Any, Self

from torch import Tensor

from tensorspecs.core.errors import Key
from tensorspecs.core.leaf import Leaf
from tensorspecs.core.report import Fault
from tensorspecs.core.spec import TensorSpec
from tensorspecs.datasets import chunks
from tensorspecs.datasets.chunks import Chunk, OpenArrays
from tensorspecs.datasets.columns import STRING_BYTES, Broken, Column
from tensorspecs.datasets.coverage import Coverage, Location, parsing
from tensorspecs.datasets.findings import Findings, entry_violation, not_finite
from tensorspecs.datasets.formats.lerobot.counters import Counters
from tensorspecs.datasets.formats.lerobot.metadata import BOOKKEEPING, DTYPES, Episode, Metadata
from tensorspecs.datasets.formats.lerobot.stored_stats import StoredStats
from tensorspecs.datasets.formats.lerobot.videos import video_faults
from tensorspecs.datasets.formats.source import Rules
from tensorspecs.datasets.keys import Ignore, leaves_of
from tensorspecs.statistics.moments import Moments
from tensorspecs.statistics.stats import flat_name


class LeRobotRules(Rules):
    """Inspects every feature of numbers, and the videos that the spec names."""

    def __init__(
        self,
        metadata: Metadata,
        files: Mapping[str, list[Episode] | None],
        location: Location,
        spec: TensorSpec | None,
        ignore: Ignore,
        coverage: Coverage,
    ) -> None:
        self.metadata, self.files, self.location = metadata, files, location
        self.ignore, self.coverage, self.findings = ignore, coverage, Findings()
        self.specs = {flat_name(key): leaf for key, leaf in leaves_of(spec)}
        #: Of each feature with stored statistics: in version 2.1 for one episode, and else for all.
        self.moments: dict[str, Moments] = {}
        #: How many of the files that hold listed episodes were opened, and the rows of all files.
        self.listed_files = self.rows = 0
        #: The number of rows that each episode of the part turned out to have.
        self.lengths: dict[int, int] = {}
        #: The episodes, the stored statistics and the columns of numbers of the open file.
        self.listed: dict[int, Episode] = {}
        self.stats: dict[str, StoredStats] = {}
        self.columns: dict[str, Column] = {}
        self.counters = Counters(metadata)
        if not self.metadata.has_file_per_episode:
            with coverage.skipping(self.location):
                self.stats = self._parse_stats(self.metadata.stats(), self.location)

    def add(self, chunk: Chunk) -> None:
        assert chunk.rows is not None
        if chunk.rows.start == 0:
            self._end_file()
            self._begin_file(chunk.opened)
        # The spec may name fewer columns, whose chunks are then longer.
        for rows in chunks.split(self.columns, chunk.rows):
            location, failures = chunk.location._replace(row=rows.start), dict[Key, str]()
            values = chunks.read(self.columns, rows, failures)
            self.coverage.skip_rows(location, rows, failures.values())
            values = {name: x for name, x in values.items() if x is not None}
            of_counters = self.counters.faults(location, rows, values, self.listed)
            for name, x in values.items():
                faults = self._faults(name, x)
                if name in of_counters:
                    faults.append(of_counters[name])
                labels = self.metadata.features[name].labels
                self.findings.inspect((name,), x, faults, location, labels)
        if chunk.rows.stop == chunk.opened.length:
            self.columns = {}  # and their buffers, before the next file is read

    def finish(self) -> None:
        self._end_file()
        episodes = [episode for listed in self.files.values() for episode in listed or ()]
        self.findings.count_episodes(len(episodes))
        for name in self.metadata.videos:
            if flat_name(name) in self.specs:
                faults = video_faults(
                    self.metadata, name, episodes, self.lengths, self.location, self.coverage
                )
                for number, rule, reason in faults:
                    self._note(number, name, rule, reason)

    def __getstate__(self) -> dict[str, Any]:
        """Only what outlasts a part, since open columns cannot leave their worker."""
        kept = ("metadata", "findings", "location", "moments", "listed_files", "rows")
        return {name: vars(self)[name] for name in kept}

    def merge(self, later: Self) -> None:
        self.findings.merge(later.findings)
        self.listed_files += later.listed_files
        self.rows += later.rows
        if not self.metadata.has_file_per_episode:
            for name, moments in later.moments.items():
                self._add_moments(name, moments)

    def conclude(self, coverage: Coverage) -> None:
        with coverage.skipping(self.location):
            self._compare_total("total_tasks", self.metadata.count_tasks(), "tasks")
        episodes = self.metadata.episodes()
        self._compare_total("total_episodes", len(episodes), "episodes")
        self._compare_total("total_frames", sum(episode.length for episode in episodes), "frames")
        self._inspect_table(episodes)
        # Otherwise the stored statistics describe rows that were not read.
        is_complete = self.listed_files >= len({episode.file for episode in episodes})
        if is_complete and self.moments and not self.metadata.has_file_per_episode:
            longest = max((episode.length for episode in episodes), default=0)
            stats = self.metadata.stats()
            for name, moments in self.moments.items():
                feature = self.metadata.features[name]
                stored = StoredStats.parse(name, stats[name], feature)
                for _, violation in stored.stale(name, feature, moments, self.rows, longest):
                    self.findings.note(violation, self.location)

    def _compare_total(self, name: str, found: int, what: str) -> None:
        stated = self.metadata.info.get(name)
        if stated != found:
            reason = f"is {stated!r:.40} in info.json, but {found} {what} are listed"
            self.findings.note(entry_violation((name,), reason), self.location)

    def _inspect_table(self, episodes: list[Episode]) -> None:
        """The numbers, the ranges of rows and the files of the episodes must all follow on."""
        due, start, file = 0, 0, ""
        for episode in episodes:
            number, found, stop = episode.number, episode.indices, start + episode.length
            if number != due:
                self._note(number, "episode_index", "order", f"is listed where {due} is due")
            if (found.start, found.stop) != (start, stop):
                stated = f"from {found.start} to {found.stop} in the metadata"
                self._note(number, "index", "range", f"runs {stated}, not from {start} to {stop}")
            if episode.file < file:  # LeRobot joins the files in the order of their names
                reason = f"is in {episode.file}, but the episode before it in {file}"
                self._note(number, "episode_index", "file", reason)
            due, start, file = number + 1, found.stop, episode.file

    def _begin_file(self, opened: OpenArrays) -> None:
        assert opened.boundaries is not None
        assert opened.file is not None
        assert isinstance(opened.arrays, Mapping)
        episodes, length = self.files[opened.file], int(opened.boundaries.starts[-1])
        self.listed_files += bool(episodes)
        self.rows += length
        self.listed = {episode.number: episode for episode in episodes or ()}
        if episodes is not None:
            runs = list(opened.boundaries.runs(range(length)))
            self._inspect_lengths(opened.file, runs)
            self._inspect_order(opened.file, [number for number, _ in runs])
        if episodes and self.metadata.has_file_per_episode:
            self._read_episode_stats(episodes[0])

        for name, feature in self.metadata.features.items():
            if feature.dtype not in DTYPES or name in self.ignore:
                continue
            column = opened.arrays.get(name)
            if isinstance(column, Broken):
                self.coverage.skip(self.location, f"{name} {column.reason}")
            elif (
                isinstance(column, Column)
                and column.shape[1:] == feature.shape
                and column.itemsize != STRING_BYTES
            ):
                self.columns[name] = column
            elif not self._is_checked_by_spec(name):
                reason = "is missing, or is not what info.json declares"
                self.findings.note(entry_violation((name,), reason), self.location)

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
                self.findings.count_episodes(1)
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

    def _faults(self, name: str, x: Tensor) -> list[Fault]:
        faults = [] if self._is_checked_by_spec(name) else not_finite(x)
        if name in self.stats and x.numel():
            moments = Moments.of(x.reshape(len(x), -1))
            faults += self.stats[name].range_faults(x, moments)
            self._add_moments(name, moments)
        return faults

    def _add_moments(self, name: str, later: Moments) -> None:
        self.moments[name] = self.moments[name].merged(later) if name in self.moments else later

    def _read_episode_stats(self, episode: Episode) -> None:
        location = self.location._replace(episode=episode.number)
        with self.coverage.skipping(location), parsing("line in meta/episodes_stats.jsonl"):
            stored = {} if episode.stats is None else json.loads(episode.stats)["stats"]
            self.stats = self._parse_stats(stored, location)

    def _end_file(self) -> None:
        """In version 2.1, compare the file's episode with its own statistics."""
        self.columns = {}
        if not self.metadata.has_file_per_episode:
            return
        for name, moments in self.moments.items():
            number = next(iter(self.listed))
            feature, rows = self.metadata.features[name], self.lengths[number]
            for rule, violation in self.stats[name].stale(name, feature, moments, rows, rows):
                self.findings.note_episode(rule, violation, self.location, number)
        self.moments, self.stats = {}, {}

    def _note(self, episode: int, name: str, rule: str, reason: str) -> None:
        self.findings.note_episode(rule, entry_violation((name,), reason), self.location, episode)

    def _parse_stats(self, stored: Mapping[str, Any], location: Location) -> dict[str, StoredStats]:
        """The statistics that a policy may be normalised by. None uses those of the indices."""
        stats = {}
        for name, feature in self.metadata.features.items():
            if feature.dtype not in DTYPES or name in BOOKKEEPING or name in self.ignore:
                continue
            if name not in stored:
                self.coverage.notes.add(f"found no stored statistics to compare {name} with")
                continue
            with self.coverage.skipping(location):
                stats[name] = StoredStats.parse(name, stored[name], feature)
        return stats
