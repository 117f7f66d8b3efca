"""The `.space` views, which show a spec's allowed values as TorchRL's boxes do."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, Self

import torch
from torch import Tensor

from tensorspecs.core.devices import HOST, DeviceLike
from tensorspecs.core.dtypes import round_inward
from tensorspecs.core.params import same_tensor
from tensorspecs.core.printing import show
from tensorspecs.core.shapes import concrete


class Box:
    """The base class of `spec.space`, which shows the allowed values as code for TorchRL expects.

    Example:
        >>> import tensorspecs as ts
        >>> isinstance(ts.Categorical(3).space, ts.Box)
        True
    """

    def to(self, dest: torch.dtype | DeviceLike) -> Self:
        """Copy the box for another dtype or device. Only a ContinuousBox has either.

        Args:
            dest: The dtype or the device. For an integer dtype, bounds round inward.

        Returns:
            A new box. Writing to it changes no spec.

        Example:
            >>> import tensorspecs as ts
            >>> ts.Bounded(0.5, 3.5, (2,)).space.to(torch.int64)
            ContinuousBox(low=[1, 1], high=[3, 3])
        """
        return self.clone()

    def clone(self) -> Self:
        """Copy the box.

        Returns:
            An equal box. Writing to it changes no spec.

        Example:
            >>> import tensorspecs as ts
            >>> spec = ts.Bounded(0, 1, (2,))
            >>> spec.space.clone().high = 5
            >>> spec.high
            tensor([1., 1.])
        """
        return copy.deepcopy(self)


class ContinuousBox(Box):
    """Lower and upper bounds. As the `space` of a spec, it reads and writes that spec's bounds.

    Args:
        low: The lower bounds, which are copied.
        high: The upper bounds, which are copied.
        device: Where the copies are put, by default where the bounds are.

    Example:
        >>> import tensorspecs as ts
        >>> spec = ts.Bounded(0, 1, (2,))
        >>> spec.space.high = 5
        >>> spec.space
        ContinuousBox(low=[0.0, 0.0], high=[5.0, 5.0])
    """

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
        if isinstance(dest, torch.dtype):
            return type(self)(round_inward(self.low, dest, -1), round_inward(self.high, dest, 1))
        if isinstance(owner, SimpleNamespace):
            return type(self)(self.low.to(dest), self.high.to(dest))
        return self._view(owner.to(dest, copy=True))

    def clone(self) -> Self:
        return self.to(self.device)

    def unbind(self, dim: int = 0) -> tuple[Self, ...]:
        """Take the box apart along one dim.

        Args:
            dim: The dim to remove.

        Returns:
            A box for each index of that dim.

        Example:
            >>> import tensorspecs as ts
            >>> ts.Bounded(0, [1, 2]).space.unbind(0)
            (ContinuousBox(low=0.0, high=1.0), ContinuousBox(low=0.0, high=2.0))
        """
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
    """The `space` of a Categorical or a OneHot.

    Attributes:
        n: The number of categories.
        register: For a OneHot with `use_register`, the position of each raw value seen so far.

    Example:
        >>> import tensorspecs as ts
        >>> ts.Categorical(3).space
        CategoricalBox(n=3)
    """

    n: int
    register: dict[Any, int] = field(default_factory=dict, compare=False, repr=False)


@dataclass(frozen=True)
class BinaryBox(Box):
    """A number of bits, for code written for TorchRL. A Binary's `space` is a CategoricalBox.

    Attributes:
        n: The number of bits.

    Example:
        >>> import tensorspecs as ts
        >>> ts.BinaryBox(4).n
        4
    """

    n: int


@dataclass
class BoxList(Box):
    """The `space` of a MultiCategorical or a MultiOneHot.

    Attributes:
        boxes: A box for each group of categories.

    Example:
        >>> import tensorspecs as ts
        >>> [box.n for box in ts.MultiCategorical([2, 3]).space]
        [2, 3]
    """

    boxes: list[Any]

    @staticmethod
    def from_nvec(nvec: Tensor) -> "CategoricalBox | BoxList":
        """Make the boxes for numbers of categories.

        Args:
            nvec: The number of categories of each element.

        Returns:
            Nested lists of boxes, the outermost for the last dim; one box for a single number.

        Example:
            >>> import tensorspecs as ts
            >>> ts.BoxList.from_nvec(torch.tensor([2, 3]))
            BoxList(boxes=[CategoricalBox(n=2), CategoricalBox(n=3)])
        """
        if nvec.ndim == 0:
            return CategoricalBox(int(nvec))
        return BoxList([BoxList.from_nvec(part) for part in nvec.unbind(-1)])

    def __iter__(self) -> Iterator[Any]:
        return iter(self.boxes)

    def __len__(self) -> int:
        return len(self.boxes)

    def __getitem__(self, index: int) -> Any:
        return self.boxes[index]
