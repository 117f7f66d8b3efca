"""Comparing the frames with the metadata: episodes, statistics, counters, videos and totals."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import Any, Self

import torch
from torch import Tensor

from tensorspecs.containers.walk import flat_entries
from tensorspecs.core.leaf import Leaf
from tensorspecs.datasets.chunks import Chunk, OpenArrays
from tensorspecs.datasets.columns import STRING_BYTES, Broken, Column
from tensorspecs.datasets.coverage import Coverage, DataError, parsing
from tensorspecs.datasets.findings import Findings, entry_violation
from tensorspecs.datasets.formats.lerobot import stored_stats
from tensorspecs.datasets.formats.lerobot.counters import Counters
from tensorspecs.datasets.formats.lerobot.metadata import (
    BOOKKEEPING,
    CAMERAS,
    DTYPES,
    EPISODE_STATS,
    Episode,
    Metadata,
)
from tensorspecs.datasets.formats.lerobot.stored_stats import StoredStats
from tensorspecs.datasets.formats.lerobot.videos import video_faults
from tensorspecs.datasets.formats.source import Request, Rules
from tensorspecs.statistics.stats import flat_name

ACTION, STATE = "action", "observation.state"


class LeRobotRules(Rules):
    """Inspects every feature that is not ignored."""

    def __init__(
        self,
        metadata: Metadata,
        files: Mapping[str, list[Episode] | None],
        request: Request,
        coverage: Coverage,
    ) -> None:
        self.metadata, self.files, self.request = metadata, files, request
        self.location, self.coverage, self.findings = request.location, coverage, Findings()
        self.features = {n: f for n, f in metadata.features.items() if n not in request.ignore}
        self.specs = {flat_name(key): leaf for key, leaf in flat_entries(request.spec)}
        self.episodes = [episode for listed in files.values() for episode in listed or ()]
        #: The actions outside their stored range, which is no fault if that is of relative ones.
        self.action_findings = Findings()
        #: How many of the files that hold listed episodes were opened.
        self.listed_files = 0
        #: The number of rows that each episode turned out to have, and under `None` all files.
        self.lengths = Counter[int | None]()
        #: The episodes that have rows in a file where the metadata does not list them.
        self.unlisted: set[int] = set()
        #: The episodes of the open files.
        self.listed: dict[int, Episode] = {}
        if None in files.values():  # the cause is recorded before all that follows from it
            with coverage.skipping(self.location):
                metadata.episodes()
        self.stats = self._read_stats()
        self.counters = Counters(metadata, None)
        with coverage.skipping(self.location):
            self.counters.tasks = metadata.tasks()

    def add(self, chunk: Chunk) -> None:
        if chunk.rows is None:
            return
        if chunk.rows.start == 0:
            self._begin_files(chunk.opened)
        values, runs = self._values(chunk), list(chunk.location.runs(chunk.rows))
        of_counters = self.counters.faults(runs, values, self.listed)
        if self.metadata.is_for_groot and of_counters.pop("timestamp", None):
            self.coverage.notes.add("timestamp is not step / fps: GR00T allows that, LeRobot not")
        for name, x in values.items():
            feature, stats = self.features[name], self.stats.get(name)
            if feature.dtype not in CAMERAS:
                faults = [of_counters[name]] if name in of_counters else []
                faults += stats.add(x, runs) if stats is not None else []
                findings = self.action_findings if name == ACTION else self.findings
                findings.inspect((name,), x, faults, chunk.location, feature.labels)
            elif stats is not None and x.dtype is torch.uint8 and x.ndim == 4:
                frame = x[0].movedim(0, -1) if feature.is_channels_first else x[0]
                stats.add_picture(frame.numpy(), runs[0][0])

    def _values(self, chunk: Chunk) -> dict[str, Tensor]:
        """The features that were read and have their declared shape, however a spec spells them."""
        by_name, values = {flat_name(key): chunk.value(key) for key in chunk.columns}, {}
        for name, feature in self.features.items():
            x, shapes = by_name.get(flat_name(name)), (feature.shape, feature.shape or (1,))
            if isinstance(x, Tensor) and x.shape[1:] in shapes and x.numel():
                values[name] = x.reshape(len(x), *feature.shape)
        return values

    def finish(self) -> None:
        self.findings.count_episodes(len(self.episodes))
        for name in self.metadata.videos:
            if name in self.features:
                stats = self.stats.get(name)
                for number, rule, reason in video_faults(
                    self.metadata,
                    name,
                    self.episodes,
                    self.lengths,
                    stats,
                    self.request,
                    self.coverage,
                ):
                    self._note(number, name, rule, reason)

    def __getstate__(self) -> dict[str, Any]:
        """Only what outlasts a part, so that a worker need not send the rest back."""
        dropped = ("files", "episodes", "listed", "request", "specs", "counters", "coverage")
        return {name: value for name, value in vars(self).items() if name not in dropped}

    def merge(self, later: Self) -> None:
        self.findings.merge(later.findings)
        self.action_findings.merge(later.action_findings)
        self.listed_files += later.listed_files
        self.unlisted |= later.unlisted
        self.lengths.update(later.lengths)
        for name, stats in later.stats.items():
            if self.stats.setdefault(name, stats) is not stats:
                self.stats[name].merge(stats)

    def conclude(self, coverage: Coverage) -> None:
        coverage.notes.update(self._notes_on_features())
        episodes = []
        with coverage.skipping(self.location):
            episodes = self.metadata.episodes()
            self.findings.count_episodes(len(self.unlisted - {row.number for row in episodes}))
            self._compare_total("total_episodes", len(episodes), "episodes")
            self._compare_total("total_frames", sum(row.length for row in episodes), "frames")
            self._inspect_table(episodes)
        tables = [episode.file for episode in episodes]
        videos = [e.clips[name].file for e in episodes for name in e.clips if name in self.features]
        for template, files in (("data_path", tables), ("video_path", videos)):
            with coverage.skipping(self.location):  # the episodes themselves are sound
                self.metadata.require_in_place(template, files)
        if not episodes or self.listed_files < len(set(tables)):
            del self.lengths[None]  # the stored statistics describe rows that were not read
        self._compare_stats(max((episode.length for episode in episodes), default=0), coverage)

    def _notes_on_features(self) -> Iterable[str]:
        for name in self.metadata.unused_videos:
            yield f"{name} is declared but has no videos: GR00T allows that, LeRobot not"
        for name, feature in self.features.items():
            if feature.dtype not in (*DTYPES, *CAMERAS, "string"):
                yield f"{name} has the unknown dtype {feature.dtype!r:.40} in info.json"
        state, action = (getattr(self.features.get(n), "labels", None) for n in (STATE, ACTION))
        if state and action and state != action and sorted(state) == sorted(action):
            yield f"{STATE} and {ACTION} list the same joints in different orders"

    def _compare_stats(self, longest: int, coverage: Coverage) -> None:
        action, state = self.stats.get(ACTION), self.stats.get(STATE)
        is_relative = action is not None and state is not None and action.is_relative_to(state)
        if is_relative:
            coverage.notes.add(
                f"the stored statistics of {ACTION} are those of actions relative to the state, "
                "and suit only a policy that is trained on such"
            )
        else:
            self.findings.merge(self.action_findings)
        found = Findings()
        for name, stats in self.stats.items():
            broken = stats.unusable()
            if stats.feature.dtype not in CAMERAS and not (is_relative and name == ACTION):
                broken += stats.stale(self.lengths, longest)
                coverage.notes.update(filter(None, [stats.wrong_quantile(self.location.file)]))
            for episode, rule, violation in broken:
                if episode is None:
                    found.note(violation, self.location)
                else:
                    found.note_episode(rule, violation, self.location, episode)
        found.symptoms.update(found.broken_rules)
        self.findings.merge(found)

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

    def _begin_files(self, opened: OpenArrays) -> None:
        assert opened.boundaries is not None
        assert opened.files is not None
        assert isinstance(opened.arrays, Mapping)
        self.listed = {row.number: row for file in opened.files for row in self.files[file] or ()}
        for file, rows in opened.files.items():
            self.listed_files += bool(self.files[file])
            self.lengths[None] += len(rows)
            if (episodes := self.files[file]) is not None:
                runs, listed = list(opened.boundaries.runs(rows)), {e.number: e for e in episodes}
                self._inspect_lengths(file, runs, listed)
                self._inspect_order(file, [number for number, _ in runs if number in listed])
        location = opened.location_in(self.location)
        for name, reason in self._column_faults(opened.arrays):
            if name not in self.request.ignore:
                self.findings.note(entry_violation((name,), reason), location)

    def _column_faults(self, arrays: Mapping[str, Any]) -> Iterable[tuple[str, str]]:
        """The columns that are not what the info.json declares, or what the loader needs."""
        declared, is_version_3 = self.metadata.features, not self.metadata.has_file_per_episode
        needed = {"task_index": True, "index": is_version_3, "timestamp": self.metadata.videos}
        for name in needed:
            if needed[name] and name not in arrays and name not in declared:
                yield name, "is missing, and LeRobot reads it for each item"
        if is_version_3:
            for name in arrays.keys() - declared.keys():
                yield name, "is a column that info.json lacks, so LeRobot cannot load its table"
        for name, feature in self.features.items():
            column = arrays.get(name)
            is_right = column is not None
            if feature.dtype in DTYPES and column is not None and not isinstance(column, Broken):
                is_numeric = isinstance(column, Column) and column.itemsize != STRING_BYTES
                is_right = is_numeric and column.shape[1:] == feature.shape
            if not is_right and not self._is_checked_by_spec(name):
                yield name, "is missing, or is not what info.json declares"

    def _is_checked_by_spec(self, name: str) -> bool:
        """Whether the spec already reports a feature's absence, or a shape unlike the declared."""
        spec, declared = self.specs.get(flat_name(name)), self.features[name].shape
        if isinstance(spec, Leaf):
            return spec.shape in (declared, declared or (1,))
        return spec is not None

    def _inspect_lengths(
        self, file: str, runs: list[tuple[int, range]], listed: dict[int, Episode]
    ) -> None:
        lengths = Counter[int]()
        for number, steps in runs:
            lengths[number] += len(steps)
        for number in {**listed, **lengths}:
            if number not in listed:
                self.unlisted.add(number)
                reason = f"is in {file}, where the metadata does not list it"
                self._note(number, "episode_index", "unlisted", reason)
                continue
            found = self.lengths[number] = lengths[number]
            stated = listed[number].length
            if found != stated:
                reason = f"is {found} rows, but the metadata says {stated}"
                self._note(number, "length", "length" if found else "lost", reason)

    def _inspect_order(self, file: str, numbers: list[int]) -> None:
        """LeRobot finds the rows of an episode by position, whatever their `index` says."""
        misplaced = {later: earlier for earlier, later in pairwise(numbers) if later < earlier}
        for number, earlier in misplaced.items():
            self._note(number, "episode_index", "position", f"follows {earlier} in {file}")

    def _note(self, episode: int, name: str, rule: str, reason: str) -> None:
        self.findings.note_episode(rule, entry_violation((name,), reason), self.location, episode)

    def _read_stats(self) -> dict[str, StoredStats]:
        """The statistics that a policy may be normalised by. None uses those of the indices."""
        parsed: dict[str, dict[int | None, stored_stats.Parsed]] = {
            name: {}
            for name, feature in self.features.items()
            if feature.dtype in (*DTYPES, *CAMERAS) and name not in BOOKKEEPING
        }

        def parse(stored: Mapping[str, Any], episode: int | None) -> None:
            for name in parsed:
                if name not in stored:
                    self.coverage.notes.add(f"found no stored statistics to compare {name} with")
                    continue
                try:
                    feature = self.features[name]
                    parsed[name][episode] = stored_stats.parse(name, stored[name], feature)
                except DataError as error:
                    self.coverage.skip(self.location._replace(episode=episode), str(error))

        if self.metadata.has_episode_stats:
            for episode in self.episodes:
                location = self.location._replace(episode=episode.number)
                with self.coverage.skipping(location), parsing(f"line in {EPISODE_STATS}"):
                    line = json.loads(episode.stats) if episode.stats else {"stats": {}}
                    parse(line["stats"], episode.number)
        else:
            with self.coverage.skipping(self.location):
                parse(self.metadata.stats(), None)
        stats = {}
        for name, by_episode in parsed.items():
            with self.coverage.skipping(self.location):
                if by_episode:
                    stats[name] = StoredStats(name, self.features[name], by_episode)
        return stats
