"""The `.space` views, which show a spec's allowed values as TorchRL's boxes do."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, Self

import torch
from torch import Tensor

from tensorspecs.core.devices import HOST, DeviceLike
from tensorspecs.core.params import same_tensor
from tensorspecs.core.printing import show
from tensorspecs.core.shapes import concrete


class Box:
    """The base class of the `.space` views."""

    def to(self, dest: torch.dtype | DeviceLike) -> Self:
        """A copy for another dtype or device."""
        return self.clone()

    def clone(self) -> Self:
        """A copy that is tied to no spec."""
        return copy.deepcopy(self)


class ContinuousBox(Box):
    """Lower and upper bounds. As the `.space` of a spec, it reads and writes that spec's."""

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

    def _on_host(self) -> tuple[Tensor, Tensor]:
        """The bounds at full shape, without touching a spec's device or allocating that shape."""
        owner = self._owner
        if isinstance(owner, SimpleNamespace):
            return owner.low.to(HOST), owner.high.to(HOST)
        spec = owner._preview()
        low, high = (b.to(spec.dtype).expand(concrete(spec.shape)) for b in spec._host_bounds())
        return low, high

    def to(self, dest: torch.dtype | DeviceLike) -> Self:
        owner = self._owner
        if isinstance(owner, SimpleNamespace) or isinstance(dest, torch.dtype):
            return type(self)(self.low.to(dest), self.high.to(dest))
        return self._view(owner.to(dest, copy=True))

    def clone(self) -> Self:
        return self.to(self.device)

    def unbind(self, dim: int = 0) -> tuple[Self, ...]:
        """The boxes along one dim."""
        return tuple(map(type(self), self.low.unbind(dim), self.high.unbind(dim)))

    def __iter__(self) -> Iterator[Tensor]:
        return iter((self.low, self.high))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ContinuousBox) or self.device != other.device:
            return False
        pairs = zip(self._on_host(), other._on_host(), strict=True)
        return all((a.dtype, a.shape) == (b.dtype, b.shape) and same_tensor(a, b) for a, b in pairs)

    def __repr__(self) -> str:
        low, high = self._on_host()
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
