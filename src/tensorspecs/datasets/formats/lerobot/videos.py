"""Comparing videos with their episodes, as LeRobot's loader finds their frames."""

import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np

from tensorspecs.core.optional import require
from tensorspecs.datasets.coverage import Coverage, DataError, explain
from tensorspecs.datasets.formats.disk import require_fetched, require_file
from tensorspecs.datasets.formats.lerobot.counters import TIME_TOLERANCE
from tensorspecs.datasets.formats.lerobot.metadata import Clip, Episode, Metadata
from tensorspecs.datasets.formats.lerobot.stored_stats import StoredStats
from tensorspecs.datasets.formats.source import Decode, Request
from tensorspecs.statistics.quantiles import Array

DAMAGED = "is truncated, damaged or no MP4 video"
#: The sample has a key frame for about so many frames, and at least one of each video.
FRAMES_PER_SAMPLE = 600


class Video(NamedTuple):
    """What a video holds. All times are in seconds, and in order."""

    #: The height and the width.
    size: tuple[int, int]
    times: Array
    #: The times of the frames that were to be decoded, and were not.
    undecodable: Array
    #: The sample, as uint8 with the channels last, by time. Only the first is large enough to show.
    pictures: dict[float, Array]


def video_faults(
    metadata: Metadata,
    name: str,
    episodes: list[Episode],
    lengths: Mapping[int | None, int],
    stats: StoredStats | None,
    request: Request,
    coverage: Coverage,
) -> Iterator[tuple[int, str, str]]:
    """The episode, rule and reason of each fault of a camera, given the episodes' real lengths."""
    by_file: dict[str, list[Episode]] = {}
    for episode in episodes:
        by_file.setdefault(episode.clips[name].file, []).append(episode)
    for file, shown in by_file.items():
        try:
            with open_video(metadata, file) as (container, stream):
                video = _read_stream(container, stream, request.decode)
        except Exception as error:  # one bad video must not hide the next
            way_out = f"to check without this camera, pass --ignore {shlex.quote(name)} (ignore=)"
            reason = f"{explain(error)}; {way_out}"
            for episode in shown:
                coverage.skip(request.location._replace(episode=episode.number), reason)
            continue
        previous = None
        for episode in sorted(shown, key=lambda episode: episode.clips[name].start):
            clip, rows = episode.clips[name], lengths.get(episode.number) or episode.length
            if len(_within(video.undecodable, clip, metadata.fps)):
                location = request.location._replace(episode=episode.number)
                coverage.skip(location, f"{file} has frames that cannot be decoded")
            if len(_within(video.times, clip, metadata.fps)) > rows:
                coverage.notes.add(f"{name} has more frames than rows, and may be out of step")
            for time in _within(np.array(sorted(video.pictures)), clip, metadata.fps):
                coverage.pictures.setdefault(name, video.pictures[time])
                if stats is not None:
                    stats.add_picture(video.pictures[time], episode.number)
            for rule, reason in _faults(video, metadata, name, episode, previous, rows):
                yield episode.number, rule, reason
            previous = episode


def _within(times: Array, clip: Clip, fps: float) -> Array:
    """The times that lie in a clip. Its ends are rounded to the nearest frame."""
    start, end = times.searchsorted([clip.start - 0.5 / fps, clip.end - 0.5 / fps])
    return times[start:end]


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
    times = _within(video.times, clip, fps)
    if len(times) < rows:
        yield "frames", f"has {len(times)} frames of video for {rows} rows"
    elif rows > 0:
        # LeRobot finds a frame by its time, not by its number.
        wanted = clip.start + np.arange(rows) / fps
        nearest = times[((times[1:] + times[:-1]) / 2).searchsorted(wanted)]
        error = abs(nearest - wanted).max()
        tolerance = 0.5 / fps if metadata.is_for_groot else TIME_TOLERANCE
        if not error <= tolerance:
            off = f"has frames up to {error:.3g} s from their times at {fps:g} fps"
            yield "rate", f"{off}, where its loader allows {tolerance:.3g} s"
    size = metadata.features[name].frame_size
    if video.size != size:
        yield "size", f"has frames of size {video.size}, not {size}"
    if previous is not None and clip.start < previous.clips[name].end - 0.5 / fps:
        yield "overlap", f"shares frames of video with episode {previous.number}"


@contextmanager
def open_video(metadata: Metadata, name: str) -> Iterator[tuple[Any, Any]]:
    """PyAV's container of a file in a dataset, and its stream of video."""
    name = metadata.find(name)
    path, av = require_file(metadata.folder, name), require("av", "lerobot")
    require_fetched(path, name)
    try:
        # The format is not left to be guessed, as a playlist would lead to other files.
        with path.open("rb") as file, av.open(file, "r", format="mp4") as container:
            if not container.streams.video:
                raise DataError(f"{name} {DAMAGED}")
            stream = container.streams.video[0]
            if stream.codec_context is None:
                raise DataError(f"{name} has an unknown codec")
            stream.codec_context.thread_count = 1  # it is the executor that shares out work
            yield container, stream
    except (av.FFmpegError, OSError) as error:
        cause = explain(error) if isinstance(error, PermissionError) else DAMAGED
        raise DataError(f"{name} {cause}") from None


def _read_stream(container: Any, stream: Any, decode: Decode) -> Video:
    """Read all packets, since the count in the header survives a truncation."""
    codec, unit = stream.codec_context, float(stream.time_base)
    size, ticks, pending = (codec.height, codec.width), list[int](), set[int]()
    pictures: dict[float, Array] = {}
    stated = stream.frames  # 0 in a fragmented file
    stride = stated // (1 + stated // FRAMES_PER_SAMPLE) or FRAMES_PER_SAMPLE
    key_frame, sample = None, set[int]()

    def feed(packet: Any) -> None:
        with suppress(require("av", "lerobot").FFmpegError):
            for frame in codec.decode(packet):
                if not frame.is_corrupt:
                    pending.discard(frame.pts)
                if frame.pts in sample:
                    pictures[frame.pts * unit] = _thumbnail(frame, 32 if pictures else 320)

    for packet in container.demux(stream):
        if packet.pts is None or packet.is_corrupt:
            continue
        is_due = len(ticks) % stride == min(stride, stated) // 2
        if not packet.is_discard:
            ticks.append(packet.pts)
            key_frame = packet if packet.is_keyframe else key_frame
            # No frame begins with so many zeros, but the gaps of an aborted download do.
            if decode == "all" or (decode == "sample" and memoryview(packet)[:8] == bytes(8)):
                pending.add(packet.pts)
        if decode == "all":
            sample.update([packet.pts] if is_due else ())
            feed(packet)
        elif decode == "sample" and is_due and key_frame is not None:
            pending.add(key_frame.pts)
            sample.add(key_frame.pts)
            feed(key_frame)
            feed(None)
            codec.flush_buffers()
            key_frame = None
    if decode == "all":
        feed(None)
    elif decode == "sample" and not sample and key_frame is None:  # decoding can begin nowhere
        pending.update(ticks)
    return Video(size, np.sort(ticks) * unit, np.sort(list(pending)) * unit, pictures)


def _thumbnail(frame: Any, min_width: int) -> Array:
    """Single pixels of a frame, as averaging them would lower their deviation."""
    step = max(frame.width // min_width, 1)
    width, height = frame.width // step, max(frame.height // step, 1)
    return as_pixels(frame, width=width, height=height, interpolation="POINT")


def as_pixels(frame: Any, **options: Any) -> Array:
    """A frame as RGB. PyAV's own converter is shared, and its threads do not survive a fork."""
    converter = require("av.video.reformatter", "lerobot").VideoReformatter()
    return converter.reformat(frame, format="rgb24", **options).to_ndarray()  # type: ignore[no-any-return]
