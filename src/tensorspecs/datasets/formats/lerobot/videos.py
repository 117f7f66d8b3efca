"""Comparing videos with their episodes, from the containers alone. Nothing is decoded."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tensorspecs.core.optional import require
from tensorspecs.datasets.coverage import Coverage, DataError, Location, explain
from tensorspecs.datasets.formats.lerobot.metadata import Clip, Episode, Metadata

DAMAGED = "is truncated, damaged or no MP4 video"


class Video(NamedTuple):
    """What the container of a video says."""

    #: The height and the width.
    size: tuple[int, int]
    #: The time of each frame in seconds, in order.
    times: np.ndarray[Any, Any]

    def times_in(self, clip: Clip, fps: float) -> np.ndarray[Any, Any]:
        """The times of a clip's frames. Its ends are rounded to the nearest frame."""
        start, end = self.times.searchsorted([clip.start - 0.5 / fps, clip.end - 0.5 / fps])
        return self.times[start:end]


def video_faults(
    metadata: Metadata,
    name: str,
    episodes: list[Episode],
    lengths: Mapping[int, int],
    location: Location,
    coverage: Coverage,
) -> Iterator[tuple[int, str, str]]:
    """The episode, rule and reason of each fault of a camera, given the episodes' real lengths."""
    by_file: dict[str, list[Episode]] = {}
    for episode in episodes:
        by_file.setdefault(episode.clips[name].file, []).append(episode)
    for file, shown in by_file.items():
        try:
            video = _read_video(metadata.folder / file)
        except Exception as error:  # one bad video must not hide the next
            reason = explain(error)
            if not isinstance(error, ImportError):
                reason = f"{file} {reason}"
            for episode in shown:
                coverage.skip(location._replace(episode=episode.number), reason)
            continue
        previous = None
        for episode in sorted(shown, key=lambda episode: episode.clips[name].start):
            rows = lengths.get(episode.number) or episode.length
            for rule, reason in _faults(video, metadata, name, episode, previous, rows):
                yield episode.number, rule, reason
            previous = episode


def _faults(
    video: Video,
    metadata: Metadata,
    name: str,
    episode: Episode,
    previous: Episode | None,
    rows: int,
) -> Iterator[tuple[str, str]]:
    """Each rule that an episode's clip breaks, with the reason. `previous` has the clip before."""
    clip, fps = episode.clips[name], metadata.fps
    times = video.times_in(clip, fps)
    if len(times) != rows:
        yield "frames", f"has {len(times)} frames of video for {rows} rows"
    elif rows:
        # LeRobot finds a frame by its time, not by its number.
        error = abs(times - times[0] - np.arange(rows) / fps).max()
        if error > 0.5 / fps:
            yield "rate", f"has frames up to {error:.3g} s from their times at {fps:g} fps"
    size = metadata.features[name].frame_size
    if video.size != size:
        yield "size", f"has frames of size {video.size}, not {size}"
    if previous is not None and clip.start < previous.clips[name].end - 0.5 / fps:
        yield "overlap", f"shares frames of video with episode {previous.number}"


def _read_video(path: Path) -> Video:
    """Read all packets of a video, since the count in its header survives a truncation."""
    av = require("av", "lerobot")
    if not path.is_file():
        raise DataError("is missing")
    try:
        # The format is not left to be guessed, as a playlist would lead to other files.
        with path.open("rb") as file, av.open(file, "r", format="mp4") as container:
            if not container.streams.video:
                raise DataError(DAMAGED)
            stream = container.streams.video[0]
            if stream.codec_context is None:
                raise DataError("has an unknown codec")
            ticks = [
                packet.pts
                for packet in container.demux(stream)
                if packet.pts is not None and not (packet.is_corrupt or packet.is_discard)
            ]
            size = stream.codec_context.height, stream.codec_context.width
            return Video(size, np.sort(ticks) * float(stream.time_base))
    except (av.FFmpegError, OSError) as error:
        if isinstance(error, PermissionError):
            raise
        raise DataError(DAMAGED) from None
