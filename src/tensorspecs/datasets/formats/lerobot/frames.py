"""A sample of a camera's frames, for its statistics."""

import math
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

from tensorspecs.datasets.coverage import DataError
from tensorspecs.datasets.formats.lerobot.metadata import Episode, Metadata
from tensorspecs.datasets.formats.lerobot.videos import as_pixels, open_video
from tensorspecs.statistics.quantiles import Array

#: About how many frames of a dataset are decoded. Each episode gives at least one.
FRAMES = 2000
#: About how many pixels of each row of a frame are taken.
PIXELS = 64


def sample_frames(metadata: Metadata, name: str, episodes: Iterable[Episode]) -> Iterator[Array]:
    """Some pixels of evenly spaced frames of each episode, as uint8 with the channels last."""
    if metadata.features[name].is_depth:
        raise DataError("is a depth map")
    stride = max(metadata.info["total_frames"] / FRAMES, 1)
    for file, shown in groupby(episodes, lambda episode: episode.clips[name].file):
        with open_video(metadata, file) as (container, stream):
            frames: Any = None
            reached = math.inf
            for episode in shown:
                count = math.ceil(episode.length / stride)
                for i in range(count):
                    row = int((i + 0.5) * episode.length / count)
                    time = episode.clips[name].start + (row - 0.5) / metadata.fps
                    if not 0 < time - reached < 8 / metadata.fps:  # else decoding on is quicker
                        container.seek(max(int(time / stream.time_base), 0), stream=stream)
                        frames = container.decode(stream)
                    frame = next((frame for frame in frames if frame.time >= time), None)
                    if frame is None:
                        raise DataError(f"{file} has too few frames")
                    reached, step = frame.time, max(frame.width // PIXELS, 1)
                    yield as_pixels(frame)[step // 2 :: step, step // 2 :: step]
