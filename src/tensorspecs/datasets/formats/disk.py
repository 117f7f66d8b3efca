"""Opening the files of a dataset, and noticing when they change."""

import os
import zipfile
from contextlib import ExitStack
from difflib import get_close_matches
from pathlib import Path
from typing import Any
from weakref import WeakSet

from tensorspecs.datasets.columns import ReadAhead
from tensorspecs.datasets.coverage import DataError
from tensorspecs.files.errors import LoadError
from tensorspecs.files.paths import START_BYTES, other_format
from tensorspecs.files.text import loads

ZIP_START, ZIP_END = b"PK\x03\x04", b"PK\x05\x06"
ZIP_END_BYTES = 22


class OpenFiles(ExitStack):
    """Closes what was opened, and remembers the state in which each watched file was first seen."""

    def __init__(self) -> None:
        super().__init__()
        self._stamps: dict[Path, object] = {}
        self.reading_ahead: WeakSet[ReadAhead] = WeakSet()

    def watch(self, path: Path) -> Path:
        """The path, of a file that is about to be read."""
        if path not in self._stamps:
            self._stamps[path] = _stamp(path)
        return path

    def require_unchanged(self) -> None:
        """Raise if a watched file has been written to, replaced or removed."""
        if any(_stamp(path) != stamp for path, stamp in self._stamps.items()):
            raise DataError("changed while it was being read")


def _stamp(path: Path) -> object:
    try:
        status = path.stat()
    except OSError:
        return None
    # A program can set the time of modification back, but not that of the status.
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def first_bytes(path: Path) -> bytes:
    """Enough of a file to tell its format. A folder has none."""
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(START_BYTES)


def require_fetched(path: Path, name: str) -> None:
    """Raise if a file of metadata is something else, such as a pointer of Git LFS."""
    if other := other_format(first_bytes(path)):
        raise DataError(f"{name} is {other}")


def require_file(folder: Path, name: str) -> Path:
    """A file of a dataset. If it is lost with a folder, the error names that, and a near miss."""
    path = folder
    for part in name.split("/"):
        if not (path / part).exists():
            reason = f"{(path / part).relative_to(folder).as_posix()} is missing"
            if path == folder and (near := get_close_matches(part, os.listdir(path), 1, 0.8)):
                reason = f"its folder {part!r} is missing, though there is one named {near[0]!r}"
            raise DataError(reason)
        path /= part
    return path


def read_json(path: Path) -> dict[str, Any]:
    """The object in a file of metadata."""
    if not path.is_file():
        raise DataError(f"has lost its {path.name}")
    require_fetched(path, path.name)
    try:
        data = loads(path.read_bytes())
    except LoadError as error:
        raise DataError(f"has a damaged {path.name}: {error.cause.partition(';')[0]}") from None
    if not isinstance(data, dict):
        raise DataError(f"has a damaged {path.name}")
    return data


def json_keys(path: Path) -> set[str]:
    """The keys in a file of metadata, or none if it is absent or damaged."""
    try:
        return set(read_json(path))
    except DataError:
        return set()


def zip_names(path: Path) -> list[str]:
    """The members of a zip archive, or none if the path is something else."""
    if not first_bytes(path).startswith(ZIP_START):
        return []
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.namelist()
    except zipfile.BadZipFile:
        raise DataError("is a zip archive, as .npz and .pt are, but truncated or damaged") from None


def open_zip(path: Path, files: OpenFiles) -> zipfile.ZipFile:
    """The zip archive that fills the file. Of several in a row, a reader would see just one."""
    file = files.enter_context(files.watch(path).open("rb"))
    archive = files.enter_context(zipfile.ZipFile(file))
    start = min(member.header_offset for member in archive.infolist())
    file.seek(-ZIP_END_BYTES - len(archive.comment), os.SEEK_END)
    if start != 0 or file.read(len(ZIP_END)) != ZIP_END:
        raise DataError("has bytes outside its archive, as when one open file is saved to twice")
    return archive
