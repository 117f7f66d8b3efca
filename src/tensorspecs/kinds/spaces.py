"""The `.space` views, which show a spec's allowed values as TorchRL's boxes do."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, Self

import torch
from torch import Tensor

from tensorspecs.core.devices import DeviceLike
from tensorspecs.core.fields import same_value
from tensorspecs.core.printing import show


class Box:
    """The base class of the `.space` views."""

    def to(self, dest: torch.dtype | DeviceLike) -> Self:
        """A copy for another dtype or device."""
        return self.clone()

    def clone(self) -> Self:
        """A copy that is tied to no spec."""
        return copy.deepcopy(self)


class ContinuousBox(Box):
    """Lower and upper bounds. As the `.space` of a spec, it reads and writes that spec's own."""

    _owner: Any

    def __init__(self, low: Tensor, high: Tensor, device: DeviceLike | None = None) -> None:
        low, high = (bound.to(device, copy=True) for bound in (low, high))
        self._owner = SimpleNamespace(low=low, high=high, device=low.device)

    @classmethod
    def _view(cls, spec: object) -> Self:
        box = object.__new__(cls)
        box._owner = spec
        return box

    @property
    def low(self) -> Tensor:
        """The lower bounds, at full shape."""
        return self._owner.low  # type: ignore[no-any-return]

    @low.setter
    def low(self, value: Any) -> None:
        self._owner.low = value

    @property
    def high(self) -> Tensor:
        """The upper bounds, at full shape."""
        return self._owner.high  # type: ignore[no-any-return]

    @high.setter
    def high(self, value: Any) -> None:
        self._owner.high = value

    @property
    def device(self) -> torch.device:
        """Where the bounds are read."""
        return self._owner.device  # type: ignore[no-any-return]

    @device.setter
    def device(self, value: DeviceLike) -> None:
        self._owner.device = value

    def to(self, dest: torch.dtype | DeviceLike) -> Self:
        return type(self)(self.low.to(dest), self.high.to(dest))

    def clone(self) -> Self:
        return type(self)(self.low, self.high)

    def unbind(self, dim: int = 0) -> tuple[Self, ...]:
        """The boxes along one dim."""
        return tuple(map(type(self), self.low.unbind(dim), self.high.unbind(dim)))

    def __iter__(self) -> Iterator[Tensor]:
        return iter((self.low, self.high))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ContinuousBox) and all(
            a.dtype == b.dtype and same_value(a, b) for a, b in zip(self, other, strict=True)
        )

    def __repr__(self) -> str:
        owner = self._owner  # a spec's kept bounds need no device and no memory
        low, high = (getattr(owner, "_low", None), getattr(owner, "_high", None))
        if low is None or high is None or owner._edits is not None:
            low, high = self
        return f"ContinuousBox(low={show(low)}, high={show(high)})"


@dataclass(frozen=True)
class CategoricalBox(Box):
    """A number of categories, and the codes that a OneHot's register has given out."""

    n: int
    register: dict[Any, int] = field(default_factory=dict, compare=False, repr=False)


@dataclass(frozen=True)
class BinaryBox(Box):
    """A number of bits."""

    n: int


@dataclass
class BoxList(Box):
    """One box for each group of categories."""

    boxes: list[Any]

    @staticmethod
    def from_nvec(nvec: Tensor) -> "CategoricalBox | BoxList":
        """Boxes nested from the last dim of `nvec` inward."""
        if nvec.ndim == 0:
            return CategoricalBox(int(nvec))
        return BoxList([BoxList.from_nvec(part) for part in nvec.unbind(-1)])

    def __iter__(self) -> Iterator[Any]:
        return iter(self.boxes)

    def __len__(self) -> int:
        return len(self.boxes)

    def __getitem__(self, index: int) -> Any:
        return self.boxes[index]
