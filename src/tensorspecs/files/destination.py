"""Writing bytes to what a path names: a file, a link, a pipe, a device or an open descriptor."""

import errno
import os
import secrets
import shutil
import stat
from pathlib import Path

#: Linux follows this many symbolic links before it reports a loop.
_MAX_LINKS = 40


def write_bytes(path: str, content: bytes) -> None:
    """Replace a regular file atomically, and write into anything else."""
    try:
        target = _follow_links(path)
        if isinstance(target, int):
            # Opening it again by name would empty a file that the shell opened with `>>`.
            with open(target, "wb", closefd=False) as stream:
                stream.write(content)
        elif is_replaceable(path):
            _replace(Path(target), content)
        else:
            with open(path, "wb") as stream:  # for a folder, this raises the system's error
                stream.write(content)
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None


def is_replaceable(path: str) -> bool:
    """Whether the path names a regular file or a new one, rather than a stream or a folder."""
    target = _follow_links(path)
    if isinstance(target, int) or os.path.basename(target) in ("", ".", ".."):
        return False
    try:
        return stat.S_ISREG(os.stat(path).st_mode)
    except FileNotFoundError:
        return True


def _follow_links(path: str) -> str | int:
    """The path at the end of a chain of links, or the descriptor for one like `/dev/stdout`."""
    for _ in range(_MAX_LINKS):
        folder, name = os.path.split(path)
        if name.isdecimal() and os.path.realpath(folder) == os.path.realpath("/dev/fd"):
            return int(name)
        if not os.path.islink(path):
            break
        path = os.path.join(folder, os.readlink(path))
    return path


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
        if draft.exists():
            draft.unlink()
