"""The `storage` folder of TorchRL's `ReplayBuffer.dumps`: a memmap folder that may not be full."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from tensorspecs.datasets.errors import DataError, parsing
from tensorspecs.datasets.formats.columns import Column, Tree
from tensorspecs.datasets.formats.disk import OpenFiles, read_json
from tensorspecs.datasets.formats.memmap import INNER, META, MemmapFolder
from tensorspecs.datasets.formats.source import ArraySource

STORAGE_META = "storage_metadata.json"


@dataclass(frozen=True)
class ReplayStorage(ArraySource):
    """The filled rows of a storage, or of a nested entry of it."""

    storage: Path

    @classmethod
    def detect(cls, path: Path) -> Self | None:
        if (path / "storage" / STORAGE_META).is_file():  # the folder that was given to `dumps`
            path = path / "storage"
        resolved = path.resolve()
        for folder in (resolved, *resolved.parents):
            if not (folder / META).is_file():
                break
            if (folder / STORAGE_META).is_file():
                return cls(path, folder)
        return None

    def open(self, files: OpenFiles) -> Tree:
        return _first_rows(MemmapFolder(self.path).open(files), self._filled_rows(files))

    @parsing("description of its storage or its writer")
    def _filled_rows(self, files: OpenFiles) -> int:
        length = read_json(files.watch(self.storage / STORAGE_META)).get("len")
        folder = self.storage
        if (folder / INNER).is_dir():
            folder /= INNER
        batch = read_json(folder / META).get("shape", [])
        writer_file = self.storage.parent / "writer" / "metadata.json"
        writer = {}
        if writer_file.exists():
            writer = read_json(files.watch(writer_file))

        # A storage of several dims counts the elements of them all, but does not say how many dims
        # it has. The writer counts rows, and without it the candidate with most rows is safest.
        candidates = []
        for ndim in range(1, len(batch) + 1):
            per_row = max(math.prod(batch[1:ndim]), 1)
            if isinstance(length, int) and length % per_row == 0:
                candidates.append(length // per_row)
        candidates = [rows for rows in candidates if writer.get("cursor", 0) <= rows <= batch[0]]
        if not candidates:
            raise DataError(
                f"has a len of {length!r:.40} in its {STORAGE_META}, which disagrees with "
                f"its batch size {tuple(batch)} or with its writer"
            )
        if writer.get("write_count") in candidates:
            return int(writer["write_count"])
        # Old writers give no count. Their cursor is at the end of the rows, unless all are filled.
        for rows in candidates:
            if rows in (writer.get("cursor"), batch[0]):
                return rows
        return candidates[0]


def _first_rows(tree: Tree, rows: int) -> Tree:
    if not isinstance(tree, Column):
        return {name: _first_rows(branch, rows) for name, branch in tree.items()}
    tree.shape = tree.shape_of_rows(0, rows)
    return tree
