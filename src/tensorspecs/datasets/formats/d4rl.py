"""The HDF5 files of D4RL."""

from pathlib import Path
from typing import Self

from tensorspecs.datasets.formats.hdf5 import Hdf5File, has_layout

REQUIRED = ("observations", "actions", "rewards", "terminals")


class D4rlFile(Hdf5File):
    """Plain arrays of transitions."""

    needs_spec = False

    @classmethod
    def detect(cls, path: Path) -> Self | None:
        if has_layout(path, lambda file: all(name in file for name in REQUIRED)):
            return cls(path)
        return None
