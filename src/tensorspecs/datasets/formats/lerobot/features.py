"""The features that a dataset declares, as specs and as columns."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from tensorspecs.core.dtypes import RANGES, dtype_name
from tensorspecs.core.shapes import Shape
from tensorspecs.core.spec import TensorSpec
from tensorspecs.datasets.errors import DataError
from tensorspecs.datasets.formats.columns import Broken, Column, Tree
from tensorspecs.kinds import Binary, Bounded, NonTensor, Unbounded

#: The features that LeRobot adds to every frame.
BOOKKEEPING = ("timestamp", "frame_index", "episode_index", "index", "task_index")
DTYPES = {dtype_name(dtype): dtype for dtype in (*RANGES, torch.bool)}
CAMERAS = ("image", "video")
MAX_CHANNELS = 4


class Feature(NamedTuple):
    """One entry of `features` in info.json."""

    dtype: str
    #: Of one row. What is declared as `[1]` is stored, and given by LeRobot, as a single value.
    shape: Shape
    labels: tuple[str, ...] | None

    @classmethod
    def parse(cls, name: str, declared: Any) -> "Feature":
        """The feature that a part of info.json declares."""
        shape = declared.get("shape") if isinstance(declared, dict) else None
        if not isinstance(shape, list) or not all(isinstance(n, int) and n >= 0 for n in shape):
            raise DataError(f"has no valid shape for {name!r:.60} in its info.json")
        dtype = str(declared.get("dtype"))
        if shape == [1]:
            return cls(dtype, (), None)
        if dtype not in DTYPES or len(shape) != 1:  # the names are those of dims
            return cls(dtype, tuple(shape), None)
        return cls(dtype, tuple(shape), _labels(declared.get("names"), shape[0]))

    @property
    def is_channels_first(self) -> bool:
        """Whether a camera is declared as (channels, height, width)."""
        return len(self.shape) == 3 and self.shape[0] <= MAX_CHANNELS < self.shape[2]

    @property
    def frame_size(self) -> Shape:
        """The height and width of a camera."""
        if self.is_channels_first:
            return self.shape[1:]
        return self.shape[:2]

    def spec(self) -> TensorSpec:
        """What the feature allows. LeRobot declares no bounds."""
        if self.dtype in CAMERAS:
            return Bounded(0, 255, self.shape, "cpu", torch.uint8)
        if self.dtype == "bool":
            return Binary(None, self.shape, "cpu", torch.bool)
        if self.dtype in DTYPES:
            return Unbounded(self.shape, "cpu", DTYPES[self.dtype], labels=self.labels)
        return NonTensor((), "cpu")

    def column(self, stored: Tree) -> Tree:
        """The stored column, in the layout that the feature declares."""
        if not isinstance(stored, Column) or isinstance(stored, Broken):
            return stored
        if self.dtype == "image" and len(self.shape) == 3:
            return _Images(stored, self.is_channels_first)
        if not self.shape and stored.shape[1:] in ((), (1,)):
            return _Scalars(stored, ())
        if stored.shape[1:] == self.shape:
            stored.labels = self.labels
        return stored


def _labels(names: Any, size: int) -> tuple[str, ...] | None:
    """The names, if there is one for each element. They may be grouped, or map to positions."""
    if isinstance(names, Mapping):
        if all(isinstance(group, list) for group in names.values()):
            names = [name for group in names.values() for name in group]
        elif all(isinstance(position, int) for position in names.values()):
            names = sorted(names, key=names.__getitem__)
    if isinstance(names, list) and len(names) == size and all(isinstance(n, str) for n in names):
        return tuple(names)
    return None


@dataclass
class _Scalars(Column):
    """One value for each row, which a spec may describe with the shape `()` or `(1,)`."""

    stored: Column
    row_shape: Shape

    def __post_init__(self) -> None:
        self.shape, self.itemsize = (self.stored.shape[0], *self.row_shape), self.stored.itemsize

    def read(self, start: int, stop: int) -> Any:
        return self.stored.read(start, stop).reshape(-1, *self.row_shape)

    def as_described_by(self, row_shape: Shape) -> Column:
        if row_shape == (1,):
            return _Scalars(self.stored, row_shape)
        return self


@dataclass
class _Images(Column):
    """Decoded images with a dim for their channels, even if there is just one."""

    stored: Column
    channels_first: bool

    def __post_init__(self) -> None:
        self.shape = tuple(self._arranged(torch.empty(self.stored.shape, device="meta")).shape)
        self.itemsize = self.stored.itemsize

    def read(self, start: int, stop: int) -> Any:
        return self._arranged(self.stored.read(start, stop))

    def _arranged(self, frames: Any) -> Any:
        if frames.ndim == 3:
            frames = frames.unsqueeze(-1)
        if self.channels_first:
            return frames.movedim(-1, 1)
        return frames
