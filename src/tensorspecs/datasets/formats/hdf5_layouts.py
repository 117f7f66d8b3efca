"""The HDF5 files of robomimic and LIBERO, of ALOHA and Mobile ALOHA, and of D4RL."""

from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Self

from tensorspecs.core.errors import Key
from tensorspecs.core.spec import TensorSpec
from tensorspecs.datasets.chunks import OpenArrays
from tensorspecs.datasets.columns import Broken, Column, Tree, converted, decoded, mapped, of_length
from tensorspecs.datasets.coverage import Boundaries, DataError, parsing
from tensorspecs.datasets.formats.boundaries import by_flags
from tensorspecs.datasets.formats.disk import OpenFiles
from tensorspecs.datasets.formats.hdf5 import Hdf5File, Hdf5Groups, has_layout, open_file, tree_of
from tensorspecs.datasets.formats.images import image_column
from tensorspecs.datasets.formats.source import GroupEpisodes, Part, Source
from tensorspecs.datasets.keys import Ignore, has_any_group

DEMOS = "demo_[0-9]*"
ACTION, POSITIONS = "action", "observations/qpos"
D4RL_ARRAYS = ("observations", "actions", "rewards", "terminals")


class Robomimic(GroupEpisodes):
    """A group `data/demo_N` for each episode, with counts that the data must agree with."""

    no_rows = Ignore(["initial_state", "meta", "metadata"])  # the first is Isaac Lab's

    @classmethod
    def detect(cls, path: Path) -> Self | None:
        if has_layout(path, lambda file: bool(_demos(file))):
            return cls(path, Hdf5Groups(path), f"data/{DEMOS}")
        return None

    def as_described_by(self, spec: TensorSpec) -> Source:
        if has_any_group(spec, ("data", "mask")):
            return self.inner
        return self

    def read(self, files: OpenFiles, part: Part) -> Iterator[OpenArrays]:
        file = open_file(self.path, files)
        for key, opened in zip(part.detail, super().read(files, part), strict=True):
            steps, stated = _steps(file.get("/".join(key)))
            if steps != stated:
                reason = f"has {steps} actions, but its num_samples says {stated!s:.40}"
                opened = opened._replace(arrays=Broken(reason))
            elif steps is not None:
                opened = opened._replace(arrays=with_rows(opened.arrays, steps, self.no_rows))
            yield opened

    def verify_counts(self, rows: int | None) -> None:
        with OpenFiles() as files:
            file = open_file(self.path, files)
            demos, attributes = _demos(file), file["data"].attrs
            if (stated := attributes.get("num_demos", len(demos))) != len(demos):
                raise DataError(f"has {len(demos)} demos, but its num_demos says {stated!s:.40}")
            _require_masked_demos(file, set(demos))
            if rows is not None and "total" in attributes:
                steps = [_steps(file["data"].get(name))[0] for name in demos]
                if None not in steps and (total := sum(filter(None, steps))) != attributes["total"]:
                    raise DataError(
                        f"has {total} steps, but its total says {attributes['total']!s:.40}"
                    )


def with_rows(tree: Tree, actions: int, no_rows: Ignore) -> Tree:
    """The tree in which each array that lacks a row for each action is broken."""

    def checked(key: Key, column: Column) -> Column:
        return column if key in no_rows else of_length(column, actions, "the actions have")

    return mapped(tree, checked)


def _require_masked_demos(file: Any, demos: set[str]) -> None:
    """A filter key, such as `mask/train`, lists the demos that training opens."""
    with parsing("mask"):
        for name, listed in list(file.get("mask", {}).items()):
            if lost := [demo for demo in decoded(listed[()]).flat if demo not in demos]:
                raise DataError(f"has no {lost[0]!s:.40}, which its mask/{name} lists")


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


class AlohaFile(Hdf5File):
    """One episode, whose cameras may be stored as padded JPEG bytes."""

    no_rows = Ignore(["compress_len", "meta", "metadata"])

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
        tree = with_rows(tree_of(file, files), actions, self.no_rows)
        return mapped(tree, _decoded_camera) if file.attrs.get("compress") else tree


def _is_aloha(file: Any) -> bool:
    return "sim" in file.attrs and ACTION in file and POSITIONS in file


def _decoded_camera(key: Key, stored: Column) -> Column:
    """For a camera its frames, or as an alternative their bytes."""
    if key[:-1] != ("observations", "images") or len(stored.shape) != 2 or not stored.shape[0]:
        return stored
    stored.verify()  # before a row is read, which may be huge if it is not really stored

    def fetch(rows: slice) -> Any:
        return stored.read(rows.start, rows.stop).numpy()

    frames: Column = image_column(fetch, stored.shape[0], fetch(slice(0, 1))[0], "hdf5")
    if frames.shape[3:] == (3,):  # OpenCV, which wrote them, takes the first channel for blue
        frames = converted(frames, lambda x: x.flip(-1), frames.shape[1:])
    frames.alternative = stored
    return frames


class D4rlFile(Hdf5File):
    """D4RL's plain arrays of transitions."""

    @classmethod
    def detect(cls, path: Path) -> Self | None:
        if has_layout(path, lambda file: all(name in file for name in D4RL_ARRAYS)):
            return cls(path)
        return None

    def open(self, files: OpenFiles) -> Tree:
        tree = super().open(files)
        assert isinstance(tree, Mapping)
        actions = tree["actions"]
        if not isinstance(actions, Column) or not actions.shape:
            return tree
        return with_rows(tree, actions.shape[0], self.no_rows)

    def boundaries(self, arrays: Tree) -> Boundaries | None:
        return by_flags(arrays, ("terminals", "timeouts"))
