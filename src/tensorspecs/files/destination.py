"""Writing bytes to what a path names: a file, a link, a pipe, a device or an open descriptor."""

import errno
import os
import secrets
import shutil
from pathlib import Path

#: Here lie the names of open descriptors, behind which a shell may have put a regular file.
_DESCRIPTOR_FOLDERS = ("/dev", "/dev/fd", "/proc/self/fd")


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
