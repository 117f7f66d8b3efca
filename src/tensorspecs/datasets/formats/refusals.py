"""What a file or folder is, if no source reads it."""

import pickle
from pathlib import Path

from tensorspecs.datasets.formats.disk import ZIP_END, ZIP_START, first_bytes
from tensorspecs.datasets.formats.replay_buffer import STORAGE_META
from tensorspecs.files.signatures import format_name

#: What only a check of data refuses: `load` reads specs from some of these.
_BY_START = {
    ZIP_START: "a zip archive of other files",
    ZIP_END: "an empty zip archive",
    pickle.PROTO: "a Python pickle",
    b"{": "a JSON text",
}
_KNOWN_FILES = "the known ones are .npy, .npz, .safetensors, .pt, HDF5, Parquet and zarr"


def refusal(path: Path) -> str:
    """Why a path is unread."""
    if path.is_dir():
        return _folder_refusal(path)
    start = first_bytes(path)
    name = format_name(start) or _BY_START.get(start[:4]) or _BY_START.get(start[:1])
    if name is None:
        return f"is of no known format; {_KNOWN_FILES}"
    return f"is {name}, which is no known format of data; {_KNOWN_FILES}"


def _folder_refusal(path: Path) -> str:
    if (path / STORAGE_META).exists() or (path / "storage" / STORAGE_META).exists():
        return "is a TorchRL storage that holds no TensorDict"
    return "is neither a Minari dataset nor of another known layout, and holds no files of data"
