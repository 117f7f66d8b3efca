"""Holding the frames of a dataset to its metadata: indices, timestamps, videos and statistics."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tensorspecs.audit.entries import leaves_of
from tensorspecs.audit.moments import Array, Moments
from tensorspecs.audit.names import Ignore, flat_name
from tensorspecs.audit.places import Place
from tensorspecs.audit.sources.columns import STRING_BYTES, Broken, Column, DataError, why
from tensorspecs.audit.sources.lerobot.features import BOOKKEEPING, DTYPES
from tensorspecs.audit.sources.lerobot.metadata import Episode, Metadata
from tensorspecs.audit.sources.lerobot.stored_stats import StoredStats
from tensorspecs.audit.sources.lerobot.videos import read_video
from tensorspecs.audit.sources.source import Block, Inspector
from tensorspecs.audit.tally import Tally
from tensorspecs.core.errors import printable
from tensorspecs.core.report import Fault, Finding, Violation
from tensorspecs.core.spec import TensorSpec

#: By how many seconds a timestamp may be off, as in LeRobot, beside its own rounding.
TIME_TOLERANCE = 1e-4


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
        self.named = {flat_name(key) for key, _ in leaves_of(spec)}
        #: The number of rows that each episode turned out to have.
        self.lengths: dict[int, int] = {}
        self.listed: dict[int, Episode] = {}
        self.stats: dict[str, StoredStats] = {}
        #: For each counter, by how much it was off in the row before the chunk.
        self.offsets: dict[str, float] = {}
        #: In version 2.1, the episode of the file, and the moments and number of its rows so far.
        self.episode: Episode | None = None
        self.moments: dict[str, tuple[Moments, int]] = {}
        with _reported(place, tally):
            self.stats = _parse_stats(metadata, metadata.stats(), place, tally, ignore)

    def begin(self, block: Block) -> Mapping[str, Column]:
        assert block.boundaries is not None
        assert block.file is not None
        assert isinstance(block.arrays, Mapping)
        self._end_episode()
        episodes = self.files[block.file]
        self.tally.counts.update(listed_files=bool(episodes), rows=int(block.boundaries.starts[-1]))
        self.listed = {episode.number: episode for episode in episodes or ()}
        if episodes is not None:
            lengths = Counter[int]()
            for number, steps in block.boundaries.runs(range(block.boundaries.starts[-1])):
                lengths[number] += len(steps)
            self._inspect_lengths(block.file, lengths)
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
            elif flat_name(name) not in self.named:  # or else the spec's check has said so
                reason = "is missing, or is not what info.json declares"
                self.tally.note(Violation((name,), (), None, reason, 1), self.place)
        return needed

    def _inspect_lengths(self, file: str, lengths: Mapping[int, int]) -> None:
        for number in {**self.listed, **lengths}:
            found = lengths.get(number, 0)
            if number not in self.listed:
                self.tally.episodes += 1
                self._note(
                    number,
                    "episode_index",
                    "unlisted",
                    f"is in {file}, where the metadata does not list it",
                )
                continue
            self.lengths[number] = found
            stated = self.listed[number].length
            if found != stated:
                rule = "length" if found else "lost"
                self._note(
                    number, "length", rule, f"is {found} rows, but the metadata says {stated}"
                )

    def see(self, place: Place, rows: range, values: Mapping[str, Any]) -> None:
        values = {name: x for name, x in values.items() if x is not None}
        self._inspect_counters(place, rows, values)
        for name, x in values.items():
            self.tally.inspected[name,] += x.numel()
            faults = []
            if flat_name(name) not in self.named and x.is_floating_point():
                faults.append(Fault(~x.isfinite(), "is not finite"))
            if name in self.stats and x.numel():
                moments = Moments.of(x.numpy().reshape(len(x), -1))
                faults += self.stats[name].range_faults(x, moments)
                self._add_moments(name, moments, len(x))
            for fault in faults:
                labels = self.metadata.features[name].labels
                self.tally.note_values(Finding(fault, x, (name,), labels=labels), place)

    def _inspect_counters(self, place: Place, rows: range, values: Mapping[str, Tensor]) -> None:
        values = {name: x for name, x in values.items() if name in BOOKKEEPING and x.ndim == 1}
        runs = list(place.runs(rows))
        steps = np.concatenate([np.arange(run.start, run.stop) for _, run in runs])
        frames = steps
        if "frame_index" in values:
            frames = values["frame_index"].numpy()
            self._follow(place, "frame_index", values, steps, steps, "is not its step {}")
        if "index" in values and all(number in self.listed for number, _ in runs):
            firsts = [self.listed[number].indices.start for number, _ in runs if number is not None]
            indices = steps + np.repeat(firsts, [len(run) for _, run in runs])
            self._follow(
                place, "index", values, indices, steps, "is not {}, as the metadata has it"
            )
        if "timestamp" in values:
            times = frames / self.metadata.fps
            reason = f"is not {{}}, the time of its frame at {self.metadata.fps:g} fps"
            self._follow(place, "timestamp", values, times, steps, reason, TIME_TOLERANCE)
        tasks = self.metadata.info.get("total_tasks")
        if "task_index" in values and isinstance(tasks, int):
            x = values["task_index"]
            if x.numpy().min() < 0 or x.numpy().max() >= tasks:
                fault = Fault((x < 0) | (x >= tasks), f"is not among the {tasks} of total_tasks")
                self.tally.note_values(Finding(fault, x, ("task_index",)), place)

    def _follow(
        self,
        place: Place,
        name: str,
        values: Mapping[str, Tensor],
        expected: Array,
        steps: Array,
        reason: str,
        tolerance: float = 0,
    ) -> None:
        """Report where a counter leaves its course, and not each later row that is as far off."""
        x = values[name]
        offsets = x.numpy() - expected
        last, self.offsets[name] = self.offsets.get(name, 0), offsets[-1]
        if -tolerance <= offsets.min() and offsets.max() <= tolerance:
            return
        allowed: Any = tolerance
        if x.is_floating_point():
            allowed = tolerance + abs(expected) * torch.finfo(x.dtype).eps
        before = np.where(steps == 0, 0, np.concatenate([[last], offsets[:-1]]))
        with np.errstate(invalid="ignore"):
            bad = (
                np.isfinite(offsets)
                & (abs(offsets) > allowed)
                & ~(abs(offsets - before) <= allowed)
            )
        fault = Fault(torch.from_numpy(bad), reason, torch.from_numpy(expected).to(x.dtype))
        self.tally.note_values(Finding(fault, x, (name,)), place)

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
        if episode is not None and episode.stats is not None:
            place = self.place._replace(episode=episode.number)
            with _reported(place, self.tally):
                stored = json.loads(episode.stats)["stats"]
                self.stats = _parse_stats(self.metadata, stored, place, self.tally, self.ignore)

    def _end_episode(self) -> None:
        for name, (moments, rows) in self.moments.items():
            assert self.episode is not None
            if rows != self.lengths[self.episode.number]:  # some are unread
                continue
            place = self.place._replace(episode=self.episode.number)
            feature = self.metadata.features[name]
            for rule, violation in self.stats[name].stale(name, feature, moments, rows, rows):
                self.tally.note_episode(rule, violation, place)
        self.moments = {}

    def finish(self) -> None:
        self._end_episode()
        episodes = [episode for listed in self.files.values() for episode in listed or ()]
        self.tally.episodes += len(episodes)
        for name in self.metadata.videos:
            if flat_name(name) not in self.named:
                continue
            by_file: dict[str, list[Episode]] = {}
            for episode in episodes:
                by_file.setdefault(episode.clips[name].file, []).append(episode)
            for file, shown in by_file.items():
                self._inspect_video(name, file, shown)

    def _inspect_video(self, name: str, file: str, episodes: list[Episode]) -> None:
        try:
            video = read_video(self.metadata.folder / file)
        except Exception as error:  # one bad video must not hide the next
            reason = why(error) if isinstance(error, ImportError) else f"{file} {why(error)}"
            for episode in episodes:
                self.tally.skip(self.place._replace(episode=episode.number), reason)
            return
        size = self.metadata.features[name].picture_size
        for episode in episodes:
            frames = video.count_frames(episode.clips[name], self.metadata.fps)
            rows = self.lengths.get(episode.number) or episode.length
            if frames != rows:
                self._note(
                    episode.number, name, "frames", f"has {frames} frames of video for {rows} rows"
                )
            if video.size != size:
                self._note(
                    episode.number, name, "size", f"has frames of size {video.size}, not {size}"
                )

    def _note(self, episode: int, name: str, rule: str, reason: str) -> None:
        violation = Violation((name,), (), None, printable(reason), 1)
        self.tally.note_episode(rule, violation, self.place._replace(episode=episode))


def inspect_totals(metadata: Metadata, place: Place, tally: Tally) -> None:
    """Inspect what needs all rows, or none: the totals, and the statistics of version 3."""

    def compare(name: str, found: int, what: str) -> None:
        stated = metadata.info.get(name)
        if stated != found:
            reason = f"is {stated!r:.40} in info.json, but {found} {what} are listed"
            tally.note(Violation((name,), (), None, reason, 1), place)

    with _reported(place, tally):
        compare("total_tasks", metadata.count_tasks(), "tasks")
    episodes = metadata.episodes()
    compare("total_episodes", len(episodes), "episodes")
    compare("total_frames", sum(episode.length for episode in episodes), "frames")
    start, previous = 0, -1
    for episode in episodes:
        its_place = place._replace(episode=episode.number)
        if episode.number != previous + 1:
            reason = f"is listed where {previous + 1} is due"
            tally.note_episode(
                "order", Violation(("episode_index",), (), None, reason, 1), its_place
            )
        found = episode.indices
        if (found.start, found.stop) != (start, start + episode.length):
            due = f"from {start} to {start + episode.length}"
            reason = f"runs from {found.start} to {found.stop} in the metadata, not {due}"
            tally.note_episode("range", Violation(("index",), (), None, reason, 1), its_place)
        start, previous = found.stop, episode.number

    if not tally.moments or tally.counts["listed_files"] < len(
        {episode.file for episode in episodes}
    ):
        return  # the stored statistics describe rows that were not seen
    longest, stats = max((episode.length for episode in episodes), default=0), metadata.stats()
    for (_, name), moments in tally.moments.items():
        feature, rows = metadata.features[name], tally.counts["rows"]
        stored = StoredStats.parse(name, stats[name], feature)
        for _, violation in stored.stale(name, feature, moments, rows, longest):
            tally.note(violation, place)


def _parse_stats(
    metadata: Metadata, stored: Mapping[str, Any], place: Place, tally: Tally, ignore: Ignore
) -> dict[str, StoredStats]:
    """The statistics that a policy may be normalised by. No policy uses those of the indices."""
    stats = {}
    for name, feature in metadata.features.items():
        if (
            name in stored
            and feature.dtype in DTYPES
            and name not in BOOKKEEPING
            and name not in ignore
        ):
            with _reported(place, tally):
                stats[name] = StoredStats.parse(name, stored[name], feature)
    return stats


@contextmanager
def _reported(place: Place, tally: Tally) -> Iterator[None]:
    """Metadata that cannot be read is unread, and the inspection goes on without it."""
    try:
        yield
    except DataError as error:
        tally.skip(place, str(error))
