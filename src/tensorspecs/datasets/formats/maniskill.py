"""ManiSkill's trajectories: an HDF5 file, and a JSON file of the same name that lists them."""

from collections.abc import Iterator, Mapping
from fnmatch import filter as matching
from functools import partial
from pathlib import Path
from typing import Any, Self

from tensorspecs.core.errors import Key
from tensorspecs.core.spec import TensorSpec
from tensorspecs.datasets.chunks import OpenArrays
from tensorspecs.datasets.columns import Column, columns, mapped, of_length
from tensorspecs.datasets.coverage import DataError, parsing
from tensorspecs.datasets.formats.disk import OpenFiles, read_json
from tensorspecs.datasets.formats.hdf5 import Hdf5Groups, has_layout, open_file
from tensorspecs.datasets.formats.source import GroupEpisodes, Part, Source
from tensorspecs.datasets.keys import entries_of

TRAJECTORIES = "traj_[0-9]*"
#: These have one more row, for the state after the last action.
STATES = ("obs", "env_states")


class ManiSkill(GroupEpisodes):
    """A group `traj_N` for each episode."""

    @classmethod
    def detect(cls, path: Path) -> Self | None:
        if has_layout(path, _is_maniskill):
            return cls(path, Hdf5Groups(path), TRAJECTORIES)
        return None

    def as_described_by(self, spec: TensorSpec) -> Source:
        return self.inner if matching(entries_of(spec), TRAJECTORIES) else self

    def read(self, files: OpenFiles, part: Part) -> Iterator[OpenArrays]:
        for opened in super().read(files, part):
            actions = opened.arrays.get("actions") if isinstance(opened.arrays, Mapping) else None
            steps = next((column.shape[0] for _, column in columns(actions) if column.shape), None)
            if steps is not None:
                arrays = mapped(opened.arrays, partial(_of_steps, steps))
                opened = opened._replace(arrays=arrays, length=steps)
            yield opened

    def verify_counts(self, rows: int | None) -> None:
        listing = self.path.with_suffix(".json")
        if not listing.exists():
            return
        with OpenFiles() as files, parsing(listing.name):
            file = open_file(self.path, files)
            for episode in read_json(listing)["episodes"]:
                name = f"traj_{episode['episode_id']:d}"
                if name not in file:
                    raise DataError(f"has no {name}, which {listing.name} lists")
                stated, actions = episode.get("elapsed_steps"), file[name].get("actions")
                if stated is not None and hasattr(actions, "shape") and len(actions) != stated:
                    says = f"{listing.name} says {stated!s:.40}"
                    raise DataError(f"has {len(actions)} actions in {name}, but {says}")


def _is_maniskill(file: Any) -> bool:
    names = matching(file, TRAJECTORIES)
    first = file.get(names[0]) if names else None
    return isinstance(first, Mapping) and ("env_states" in first or "terminated" in first)


def _of_steps(steps: int, key: Key, column: Column) -> Column:
    return of_length(column, steps + (key[0] in STATES), f"{steps} actions need")
