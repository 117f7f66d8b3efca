"""The statistics by which a LeRobot checkpoint normalises, as a single row."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Self

from tensorspecs.datasets import chunks
from tensorspecs.datasets.errors import DataError, parsing
from tensorspecs.datasets.formats.columns import Column, Group, Tree, in_memory
from tensorspecs.datasets.formats.disk import OpenFiles, read_json
from tensorspecs.datasets.formats.safetensors import SafetensorsFile
from tensorspecs.datasets.formats.source import ArraySource

CONFIG = "policy_preprocessor.json"


class LeRobotNormalizer(ArraySource):
    """The tensors of the steps in a checkpoint's folder, under names such as `action.mean`."""

    needs_spec = False
    always_finite = True

    @classmethod
    def detect(cls, path: Path) -> Self | None:
        if (path / CONFIG).is_file():
            return cls(path)
        return None

    @parsing(CONFIG)
    def open(self, files: OpenFiles) -> Tree:
        stored = {path.name: path for path in self.path.iterdir()}  # so no name leads elsewhere
        members = []
        for step in read_json(files.watch(self.path / CONFIG)).get("steps", ()):
            if "state_file" not in step:
                continue
            if step["state_file"] not in stored:
                raise DataError(f"has lost its {step['state_file']!s:.80}")
            tensors = SafetensorsFile(stored[step["state_file"]]).open(files)
            assert isinstance(tensors, Mapping)
            members += [(name, partial(_as_row, tensor)) for name, tensor in tensors.items()]
        return Group(members)


def _as_row(tensor: Tree) -> Column:
    return in_memory(chunks.read_all(tensor)[None])
