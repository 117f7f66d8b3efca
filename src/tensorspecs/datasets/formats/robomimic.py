"""The HDF5 files of robomimic and LIBERO, with a group `data/demo_N` for each episode."""

from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Self

from tensorspecs.core.spec import TensorSpec
from tensorspecs.datasets.entries import has_any_group
from tensorspecs.datasets.errors import DataError
from tensorspecs.datasets.formats.columns import Broken
from tensorspecs.datasets.formats.disk import OpenFiles
from tensorspecs.datasets.formats.groups import GroupEpisodes
from tensorspecs.datasets.formats.hdf5 import Hdf5File, has_layout
from tensorspecs.datasets.formats.hdf5_storage import open_file
from tensorspecs.datasets.formats.source import Block, Source, Span

DEMOS = "demo_[0-9]*"


class Robomimic(GroupEpisodes):
    """The demos, whose numbers and lengths must be those in the file's attributes."""

    @classmethod
    def detect(cls, path: Path) -> Self | None:
        if has_layout(path, lambda file: bool(_demos(file))):
            return cls(path, Hdf5File(path), f"data/{DEMOS}")
        return None

    def as_described_by(self, spec: TensorSpec) -> Source:
        if has_any_group(spec, ("data", "mask")):
            return self.inner
        return self

    def read(self, files: OpenFiles, span: Span) -> Iterator[Block]:
        file = open_file(self.path, files)
        for key, block in zip(span.detail, super().read(files, span), strict=True):
            steps, stated = _steps(file.get("/".join(key)))
            if steps != stated:
                reason = f"has {steps} actions, but its num_samples says {stated!s:.40}"
                block = block._replace(arrays=Broken(reason))
            yield block

    def verify_counts(self, rows: int | None) -> None:
        with OpenFiles() as files:
            file = open_file(self.path, files)
            demos, attributes = _demos(file), file["data"].attrs
            if (stated := attributes.get("num_demos", len(demos))) != len(demos):
                raise DataError(f"has {len(demos)} demos, but its num_demos says {stated!s:.40}")
            if rows is not None and "total" in attributes:
                steps = [_steps(file["data"].get(name))[0] for name in demos]
                if None not in steps and (total := sum(filter(None, steps))) != attributes["total"]:
                    raise DataError(
                        f"has {total} steps, but its total says {attributes['total']!s:.40}"
                    )


def _demos(file: Any) -> list[str]:
    data = file.get("data")
    if not hasattr(data, "keys"):
        return []
    return [name for name in data if fnmatchcase(name, DEMOS)]


def _steps(demo: Any) -> tuple[int | None, Any]:
    """The number of actions in a demo, and the number that it states."""
    if not hasattr(demo, "keys") or not getattr(demo.get("actions"), "shape", None):
        return None, None
    steps = len(demo["actions"])
    return steps, demo.attrs.get("num_samples", steps)
