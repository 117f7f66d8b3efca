"""What a path holds, as told by its first bytes, and writing to a file, a link or a stream."""

import errno
import os
import secrets
import shutil
from pathlib import Path

#: How many of a file's first bytes tell its format.
START_BYTES = 512

USE_INFER = "to get a spec for its data, use infer"

_BY_START = {
    b"\x93NUMPY": f"a NumPy .npy array; {USE_INFER}",
    b"\x89HDF\r\n": f"an HDF5 file; {USE_INFER}",
    b"PAR1\x15": f"a Parquet table; {USE_INFER}",
    b"version https://git-lfs": "a Git LFS pointer; fetch the real file with git lfs pull",
}
#: Here lie the names of open descriptors, behind which a shell may have put a regular file.
_DESCRIPTOR_FOLDERS = ("/dev", "/dev/fd", "/proc/self/fd")


def is_safetensors(start: bytes) -> bool:
    """Whether a file starts with the length of a JSON header, in eight bytes, and that header."""
    return start[4:9] == b"\0\0\0\0{"


def other_format(start: bytes) -> str | None:
    """What a file with these first bytes is and what to do with it, if that is known."""
    return next((name for magic, name in _BY_START.items() if start.startswith(magic)), None)


def write_bytes(path: str, content: bytes) -> None:
    """Replace a regular file atomically, and append to anything else."""
    try:
        if is_replaceable(path):
            _replace(Path(os.path.realpath(path)), content)
        else:
            with open(path, "ab") as stream:  # for a bad path, this raises the system's error
                stream.write(content)
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None


def is_replaceable(path: str) -> bool:
    """Whether the path names a regular file or a new one, rather than a stream or a folder."""
    folder, name = os.path.split(path)
    if os.path.lexists(path):
        return os.path.isfile(path) and os.path.abspath(folder) not in _DESCRIPTOR_FOLDERS
    return bool(name) and os.path.isdir(folder or ".")


def _replace(target: Path, content: bytes) -> None:
    if target.exists() and not os.access(target, os.W_OK):  # a rename would not ask
        raise OSError(errno.EACCES, os.strerror(errno.EACCES))
    draft = target.with_name(f".tensorspecs-{secrets.token_hex(8)}.tmp")
    try:
        with draft.open("xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
