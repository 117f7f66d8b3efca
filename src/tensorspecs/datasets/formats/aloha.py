"""One episode of ALOHA or Mobile ALOHA, whose cameras may be stored as padded JPEG bytes."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, Self

from tensorspecs.core.shapes import Shape
from tensorspecs.datasets.errors import DataError
from tensorspecs.datasets.formats.columns import Column, Group, Tree
from tensorspecs.datasets.formats.disk import OpenFiles
from tensorspecs.datasets.formats.hdf5 import Hdf5File, has_layout, tree_of
from tensorspecs.datasets.formats.hdf5_storage import open_file
from tensorspecs.datasets.formats.images import image_column

ACTION, POSITIONS = "action", "observations/qpos"


class AlohaFile(Hdf5File):
    """A file with as many observations as actions."""

    needs_spec = False

    @classmethod
    def detect(cls, path: Path) -> Self | None:
        if has_layout(path, _is_aloha):
            return cls(path)
        return None

    def open(self, files: OpenFiles) -> Tree:
        file = open_file(self.path, files)
        for name in (ACTION, POSITIONS):
            if not getattr(file.get(name), "shape", None):
                raise DataError(f"has no array of rows in {name}")
        actions, positions = len(file[ACTION]), len(file[POSITIONS])
        if actions != positions:
            raise DataError(f"has {actions} actions, but {positions} observations")
        if not file.attrs.get("compress"):
            return tree_of(file, files)
        return _with_cameras(tree_of(file, files), ("observations", "images"))


def _is_aloha(file: Any) -> bool:
    return "sim" in file.attrs and ACTION in file and POSITIONS in file


def _with_cameras(tree: Tree, path: tuple[str, ...]) -> Tree:
    """The tree with the arrays of the group at `path` decoded."""
    if not isinstance(tree, Mapping):
        return tree

    def member(name: str) -> Tree:
        if not path:
            return _camera(tree[name])
        if name == path[0]:
            return _with_cameras(tree[name], path[1:])
        return tree[name]

    return Group((name, partial(member, name)) for name in tree)


class _Camera(Column):
    """Decoded frames, unless the spec describes their bytes."""

    itemsize = 1

    def __init__(self, stored: Column) -> None:
        stored.verify()  # before a row is read, which may be huge if it is not really stored
        self._stored = stored
        first = self._bytes(slice(0, 1))[0]
        self._frames = image_column(self._bytes, stored.shape[0], first, "hdf5")
        self.shape = self._frames.shape

    def _bytes(self, rows: slice) -> Any:
        return self._stored.read(rows.start, rows.stop).numpy()

    def read(self, start: int, stop: int) -> Any:
        return self._frames.read(start, stop)

    def as_described_by(self, row_shape: Shape) -> Column:
        if len(row_shape) == 1:
            return self._stored
        return self


def _camera(stored: Tree) -> Tree:
    if isinstance(stored, Column) and len(stored.shape) == 2 and stored.shape[0]:
        return _Camera(stored)
    return stored
