"""Images that are stored as one JPEG or PNG for each row."""

import io
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorspecs.audit.sources.columns import DataError, Sliced
from tensorspecs.core.optional import require
from tensorspecs.core.shapes import Shape


def image_column(fetch: Callable[[slice], Any], shape: Shape, extra: str) -> Sliced:
    """The decoded images, given a function that fetches the bytes of some rows."""

    def decode(rows: slice) -> Any:
        frames = [_decoded(data, extra) for data in fetch(rows)]
        if len({frame.shape for frame in frames}) > 1:
            raise DataError("holds images of different sizes")
        return np.stack(frames)

    return Sliced(decode, shape, 1)


def image_shape(data: Any, extra: str) -> Shape:
    """The shape of the image in some bytes."""
    return tuple(_decoded(data, extra).shape)


def _decoded(data: Any, extra: str) -> Any:
    if data is None:
        raise DataError("holds an image without its bytes; a path to another file is not followed")
    image = require("PIL.Image", extra)
    try:
        return np.asarray(image.open(io.BytesIO(bytes(data)), formats=["JPEG", "PNG"]))
    except (OSError, SyntaxError):  # Pillow's error for some damaged PNGs
        raise DataError("holds an image that is no valid JPEG or PNG") from None
