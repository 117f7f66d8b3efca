"""Statistics as JSON that keeps them whole, so that they can be merged later."""

import base64
import json
import math
import zlib
from typing import Any

from tensorspecs.core.dtypes import as_dtype
from tensorspecs.core.errors import SpecError
from tensorspecs.core.registry import KIND_KEY, VERSION_KEY
from tensorspecs.files.errors import MAX_BYTES, VERSION, LoadError, brief
from tensorspecs.statistics.stats import Stats, stats_from_plain, stats_to_plain

#: The key of the version of this format, by which its files are known.
STATS_KEY, STATS_VERSION = "statistics", 1
#: The most bytes that the arrays of one file may unpack to.
MAX_UNPACKED = 2**30


def is_stats(data: Any) -> bool:
    """Whether JSON data is meant as statistics of this library."""
    return (
        isinstance(data, dict) and {VERSION_KEY, STATS_KEY} <= data.keys() and KIND_KEY not in data
    )


def write_stats(stats: Stats) -> str:
    """The text of a file. The bytes of each array are compressed, and written in Base64."""

    def text_of(data: bytes) -> str:
        return base64.b64encode(zlib.compress(data, 1)).decode()

    data = {VERSION_KEY: VERSION, STATS_KEY: STATS_VERSION, **stats_to_plain(stats)}
    text = json.dumps(data, default=text_of)
    if len(text) >= MAX_BYTES:
        raise SpecError(
            f"as JSON these statistics are over the limit of {MAX_BYTES >> 20} MiB; "
            "ignore the largest arrays, or use pickle"
        )
    return text


def read_stats(data: dict[str, Any]) -> Stats:
    """The inverse of `write_stats`, from the parsed text."""
    if data[STATS_KEY] != STATS_VERSION:
        raise LoadError(
            f"its statistics have the format {brief(data[STATS_KEY])}; upgrade tensorspecs"
        )
    room = MAX_UNPACKED

    def packed(array: list[Any]) -> tuple[Any, ...]:
        nonlocal room
        dtype, shape, text = array
        size = math.prod(shape) * as_dtype(dtype).itemsize
        room -= abs(size)
        if room < 0:
            raise LoadError(f"its arrays exceed the limit of {MAX_UNPACKED >> 20:,} MiB")
        if not size:
            return dtype, tuple(shape), None
        unpacker = zlib.decompressobj()
        content = unpacker.decompress(base64.b64decode(text, validate=True), abs(size) + 1)
        if not unpacker.eof:  # by which its checksum has been compared
            raise SpecError("one of its arrays has another size than it states")
        return dtype, tuple(shape), content

    def restored(array: dict[str, Any]) -> dict[str, Any]:
        plain = {name: _as_tuples(array[name]) for name in ("key", "labels", "units")}
        if "fields" in array:
            return array | plain | {"fields": {n: packed(x) for n, x in array["fields"].items()}}
        plain |= {name: tuple(array[name]) for name in ("shape", "pooled_dims")}
        sketch = array["sketch"]
        if sketch is not None:
            sketch = sketch | {"levels": [list(map(packed, level)) for level in sketch["levels"]]}
        return array | plain | {"moments": list(map(packed, array["moments"])), "sketch": sketch}

    try:
        arrays = [(tuple(key), restored(array)) for key, array in data["arrays"]]
        unusual = [found | {"key": tuple(found["key"])} for found in data["unusual"]]
        stats = stats_from_plain({"rows": int(data["rows"]), "arrays": arrays, "unusual": unusual})
        str(stats)  # which reads every part
    except LoadError:
        raise
    except KeyError as error:
        raise LoadError(f"its statistics are damaged: they lack {error}") from None
    except Exception as error:  # any part may have any wrong form
        raise LoadError(f"its statistics are damaged: {error}") from None
    return stats


def _as_tuples(texts: Any) -> Any:
    if isinstance(texts, list):
        return tuple(map(_as_tuples, texts))
    if not (texts is None or isinstance(texts, str)):
        raise TypeError(f"expected a text, got {brief(texts)}")
    return texts
