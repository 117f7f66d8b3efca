"""NumPy's .npz files."""

import shutil
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self
from zipfile import ZipFile, ZipInfo

from tensorspecs.datasets.formats.columns import Column, Group, Tree
from tensorspecs.datasets.formats.disk import OpenFiles, open_zip, zip_names
from tensorspecs.datasets.formats.npy import Fortran, array_in
from tensorspecs.datasets.formats.source import ArraySource


class NpzFile(ArraySource):
    """Arrays by name. Each is read front to back, so that its checksum is verified."""

    seekable = False

    @classmethod
    def detect(cls, path: Path) -> Self | None:
        if any(name.endswith(".npy") for name in zip_names(path)):
            return cls(path)
        return None

    def open(self, files: OpenFiles) -> Tree:
        archive = open_zip(self.path, files)
        return Group(
            (member.filename.removesuffix(".npy"), partial(_column, archive, member, files))
            for member in archive.infolist()
            if member.filename.endswith(".npy")
        )


def _column(archive: ZipFile, member: ZipInfo, files: OpenFiles) -> Column:
    @cache
    def unpacked() -> Path:
        path = Path(files.enter_context(TemporaryDirectory()), "array.npy")
        with archive.open(member) as packed, path.open("wb") as copy:
            shutil.copyfileobj(packed, copy)
        return path

    column = array_in(files.enter_context(archive.open(member)), member.file_size)
    if isinstance(column, Fortran):  # its rows cannot be read front to back
        column.open_stream = lambda: unpacked().open("rb")
    return column
