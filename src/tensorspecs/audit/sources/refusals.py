"""What a file or folder is, if no source reads it."""

import pickle
from pathlib import Path

from tensorspecs.audit.sources.disk import ZIP_END, ZIP_START, first_bytes, json_keys
from tensorspecs.audit.sources.replay_buffer import STORAGE_META
from tensorspecs.files.signatures import format_name

#: What only a check of data refuses: `load` reads specs from some of these.
_BY_START = {
    ZIP_START: "a zip archive of other files",
    ZIP_END: "an empty zip archive",
    pickle.PROTO: "a Python pickle",
    b"{": "a JSON text",
}
_KNOWN_FILES = "the known ones are .npy, .npz, .safetensors, .pt and HDF5"


def refusal(path: Path) -> str:
    """Why a path is unread."""
    info = path if path.name == "info.json" else path / "meta" / "info.json"
    if "codebase_version" in json_keys(info):
        return "is a LeRobot dataset, a format that cannot be read"
    if path.is_dir():
        return _folder_refusal(path)
    start = first_bytes(path)
    name = format_name(start) or _BY_START.get(start[:4]) or _BY_START.get(start[:1])
    if name is None:
        return f"is of no known format; {_KNOWN_FILES}"
    return f"is {name}, which is no known format of data; {_KNOWN_FILES}"


def _folder_refusal(path: Path) -> str:
    if any((path / name).exists() for name in (".zgroup", ".zarray", "zarr.json")):
        return "is a zarr store, a format that cannot be read"
    if (path / "storage" / STORAGE_META).exists():
        return "is a TorchRL replay buffer; give the folder named storage in it"
    if (path / STORAGE_META).exists():
        return "is a TorchRL storage that holds no TensorDict"
    return (
        "is neither a Minari dataset nor a TensorDict memmap folder; "
        "to check the files in it, list them"
    )
