"""Images that are stored as one JPEG for each row."""

import io
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorspecs.audit.sources.columns import Column, DataError, Sliced
from tensorspecs.core.optional import require
from tensorspecs.core.shapes import Shape


def jpeg_column(fetch: Callable[[slice], Any], shape: Shape) -> Column:
    """The decoded images, given a function that fetches the bytes of some rows."""
    image = require("PIL.Image", "minari")

    def decode(rows: slice) -> Any:
        files = [io.BytesIO(bytes(data)) for data in fetch(rows)]
        try:
            frames = [np.asarray(image.open(file, formats=["JPEG"])) for file in files]
        except OSError:
            raise DataError("holds an image that is no valid JPEG") from None
        if len({frame.shape for frame in frames}) > 1:
            raise DataError("holds images of different sizes")
        return np.stack(frames)

    return Sliced(decode, shape, 1)
