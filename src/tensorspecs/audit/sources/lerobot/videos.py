"""The number and size of a video's frames, from its container. Nothing is decoded."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tensorspecs.audit.sources.columns import DataError
from tensorspecs.audit.sources.lerobot.metadata import Clip
from tensorspecs.core.optional import require

DAMAGED = "is truncated, damaged or no MP4 video"


class Video(NamedTuple):
    """What the container of a video says."""

    #: The height and the width.
    size: tuple[int, int]
    #: The time of each frame in seconds, in order.
    times: np.ndarray[Any, Any]

    def count_frames(self, clip: Clip, fps: float) -> int:
        """The frames of a clip, whose ends are rounded to the nearest frame."""
        start, end = self.times.searchsorted([clip.start - 0.5 / fps, clip.end - 0.5 / fps])
        return int(end - start)


def read_video(path: Path) -> Video:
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
