"""The zarr stores of Diffusion Policy: episodes end to end in `data`, and where each ends."""

from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np

from tensorspecs.core.spec import TensorSpec
from tensorspecs.datasets import chunks
from tensorspecs.datasets.entries import has_any_group
from tensorspecs.datasets.errors import DataError
from tensorspecs.datasets.formats.columns import Broken, Column, Group, Tree
from tensorspecs.datasets.formats.disk import OpenFiles, zip_names
from tensorspecs.datasets.formats.source import Block, Source, Span
from tensorspecs.datasets.formats.zarr import ZarrStore
from tensorspecs.statistics.places import Boundaries

ENDS = "meta/episode_ends"


class DiffusionPolicyStore(ZarrStore):
    """The arrays of `data`, under their names in it."""

    @classmethod
    def detect(cls, path: Path) -> Self | None:
        store = super().detect(path)
        if store is None or (path / ENDS).is_dir():
            return store
        if any(name.startswith(f"{store.root / ENDS}/") for name in zip_names(path)):
            return store
        return None

    def as_described_by(self, spec: TensorSpec) -> Source:
        if has_any_group(spec, ("data", "meta")):
            return ZarrStore(self.path, self.root)
        return self

    def open(self, files: OpenFiles) -> Tree:
        return self._open(files)[0]

    def read(self, files: OpenFiles, span: Span) -> Iterator[Block]:
        assert isinstance(span.numbers, range)
        arrays, boundaries = self._open(files)
        yield Block(arrays, span.numbers, boundaries=boundaries)

    def _open(self, files: OpenFiles) -> tuple[Tree, Boundaries]:
        root = super().open(files)
        data, meta = _member(root, "data"), _member(root, "meta")
        ends = chunks.read_all({ENDS: _member(meta, "episode_ends")})[ENDS].numpy()
        if ends.ndim != 1 or ends.dtype.kind not in "iu":
            raise DataError(f"has a {ENDS} that is no list of integers")
        starts = np.concatenate([[0], ends.astype(np.int64)])
        if (np.diff(starts) < 0).any():
            raise DataError(f"has a {ENDS} that goes back")
        boundaries = Boundaries(starts, np.arange(len(ends)), np.zeros(len(ends), np.int64))
        return _of_length(data, int(starts[-1])), boundaries


def _member(group: Tree, name: str) -> Tree:
    if isinstance(group, Broken):
        return group
    if isinstance(group, Column) or name not in group:
        raise DataError(f"has no {name}")
    return group[name]


def _of_length(tree: Tree, rows: int) -> Tree:
    if isinstance(tree, Mapping):
        return Group(
            (name, partial(lambda name: _of_length(tree[name], rows), name)) for name in tree
        )
    if tree.shape and tree.shape[0] != rows:
        return Broken(f"has {tree.shape[0]} rows, but {ENDS} says {rows}")
    return tree
