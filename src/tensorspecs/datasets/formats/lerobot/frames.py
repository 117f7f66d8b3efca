"""A sample of a camera's frames, for its statistics."""

import math
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

from tensorspecs.core.optional import require
from tensorspecs.datasets.coverage import DataError
from tensorspecs.datasets.formats.disk import require_fetched, require_file
from tensorspecs.datasets.formats.lerobot.metadata import Episode, Metadata
from tensorspecs.datasets.formats.lerobot.videos import as_pixels
from tensorspecs.statistics.quantiles import Array

#: About how many frames of a dataset are decoded. Each episode gives at least one.
FRAMES = 2000
#: About how many pixels of each row of a frame are taken.
PIXELS = 64


def sample_frames(metadata: Metadata, name: str, episodes: Iterable[Episode]) -> Iterator[Array]:
    """Some pixels of evenly spaced frames of each episode, as uint8 with the channels last."""
    if metadata.features[name].is_depth:
        raise DataError("is a depth map")
    av = require("av", "lerobot")
    stride = max(metadata.info["total_frames"] / FRAMES, 1)
    for file, shown in groupby(episodes, lambda episode: episode.clips[name].file):
        path = require_file(metadata.folder, file)
        require_fetched(path, file)
        # The format is not left to be guessed, as a playlist would lead to other files.
        with path.open("rb") as data, av.open(data, "r", format="mp4") as container:
            stream = container.streams.video[0]
            stream.codec_context.thread_count = 1  # it is the executor that shares out work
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
