"""The first bytes and the keys of other formats, so that a refusal can say what a file is."""

import re
from collections.abc import Set

from tensorspecs.files.errors import LoadError

#: How many of a file's first bytes the signatures cover.
START_BYTES = 512

USE_INFER = "to get a spec for its data, use infer"
_UNPACK = "unpack it first"
_NO_SPEC = "it holds no spec"

#: A pattern for the first bytes, the name of the format, and what to do with such a file.
_BY_START = [
    (rb"\x93NUMPY", "a NumPy .npy array", USE_INFER),
    (rb"\x89HDF\r\n", "an HDF5 file", USE_INFER),
    (rb"PAR1\x15", "a Parquet table", USE_INFER),
    (rb"ARROW1\0|\xff\xff\xff\xff..\0\0", "an Arrow table", _NO_SPEC),
    (rb"SQLite format 3\0", "an SQLite database", _NO_SPEC),
    (rb"GGUF.\0", "a GGUF model", _NO_SPEC),
    (rb"\x89MCAP|#ROSBAG", "a ROS recording", _NO_SPEC),
    (rb"\x89PNG|\xff\xd8\xff|GIF8[79]a", "an image", _NO_SPEC),
    (rb"\0...ftyp", "a video", _NO_SPEC),
    (rb"%PDF-", "a PDF document", _NO_SPEC),
    (rb"\x1f\x8b", "a gzip archive", _UNPACK),
    (rb"BZh\d1AY", "a bzip2 archive", _UNPACK),
    (rb"\xfd7zXZ", "an xz archive", _UNPACK),
    (rb"\x28\xb5\x2f\xfd", "a Zstandard archive", _UNPACK),
    (rb".{257}ustar(\0| +\0)", "a tar archive", _UNPACK),
    (rb"\{\\rtf", "an RTF document", "save it as plain text"),
    (rb"(?i)\s*<(!doctype html|html)", "a web page", "download the raw file instead"),
    (rb"\s*<(\?xml|robot|mujoco)", "an XML document", _NO_SPEC),
    (rb"version https://git-lfs", "a Git LFS pointer", "fetch the real file with git lfs pull"),
]

#: Keys that the outermost object of other tools' JSON has, and the name of such a file.
_BY_KEYS = [
    ({"codebase_version", "features"}, "the info.json of a LeRobot dataset"),
    ({"input_features", "output_features"}, "the config of a LeRobot policy"),
    ({"_type", "shape"}, "the meta.json of a TensorDict memmap folder"),
    ({"zarr_format"}, "Zarr metadata"),
    ({"policy_class", "observation_space"}, "the data of a Stable-Baselines3 model"),
    ({"nbformat", "cells"}, "a Jupyter notebook"),
    ({"$schema", "$defs"}, "a JSON Schema"),
]


def is_safetensors(start: bytes) -> bool:
    """Whether a file starts with the length of a JSON header, in eight bytes, and that header."""
    return start[4:9] == b"\0\0\0\0{"


def format_name(start: bytes) -> str | None:
    """What a file with these first bytes is, such as "a Parquet table", if that is known."""
    for pattern, name, _ in _BY_START:
        if re.match(pattern, start, re.DOTALL):
            return name
    return None


def refuse_other_formats(start: bytes) -> None:
    """Raise if these are the first bytes of a known format that holds no specs."""
    for pattern, name, advice in _BY_START:
        if re.match(pattern, start, re.DOTALL):
            raise LoadError(f"it is {name}; {advice}")


def refuse_other_documents(keys: Set[str]) -> None:
    """Raise if these are the keys of a known JSON document that is no spec."""
    for required, name in _BY_KEYS:
        if required <= keys:
            raise LoadError(f"it is {name}, not a spec")
