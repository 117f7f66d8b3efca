"""Images that are stored as one JPEG, PNG or TIFF for each row."""

import io
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorspecs.core.optional import require
from tensorspecs.core.shapes import Shape
from tensorspecs.datasets.columns import Sliced
from tensorspecs.datasets.coverage import DataError

#: None of the formats compresses further, so a header that claims more is damaged.
MAX_PIXELS_PER_BYTE = 10_000
INVALID = "holds an image that is no valid JPEG, PNG or TIFF"
#: How a JPEG and a PNG begin.
SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG")


def image_column(fetch: Callable[[slice], Any], length: int, first: Any, extra: str) -> Sliced:
    """The decoded images, which must all have the shape of the first.

    Args:
        fetch: Gives the bytes of each of some rows.
        length: The number of rows.
        first: The bytes of the first row.
        extra: The extra that installs Pillow for this format.
    """
    shape: Shape = _decoded(first, extra).shape

    def decode(rows: slice) -> Any:
        frames = []
        for data in fetch(rows):
            frames.append(_decoded(data, extra))
            if frames[-1].shape != shape:
                raise DataError(f"holds images of different sizes: {shape} and {frames[-1].shape}")
        return np.stack(frames)

    return Sliced(decode, (length, *shape), 1)


def _decoded(data: Any, extra: str) -> Any:
    if data is None:
        raise DataError("holds an image without its bytes; a path to another file is not followed")
    pillow = require("PIL.Image", extra)
    try:
        stored = memoryview(data).tobytes()
        image = pillow.open(io.BytesIO(stored), formats=["JPEG", "PNG", "TIFF"])
        if image.width * image.height > MAX_PIXELS_PER_BYTE * len(stored):
            raise DataError(INVALID)
        return np.asarray(image)
    # Pillow raises a SyntaxError for some damaged PNGs.
    except (OSError, SyntaxError, TypeError, ValueError, pillow.DecompressionBombError):
        raise DataError(INVALID) from None
