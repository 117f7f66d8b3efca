"""What Bounded and Unbounded share: a range for each element, shown as a ContinuousBox."""

import math
from abc import abstractmethod
from typing import Any, ClassVar

import torch
from torch import Generator, Tensor

from tensorspecs.core.devices import HOST
from tensorspecs.core.errors import SpecError
from tensorspecs.core.leaf import Leaf
from tensorspecs.core.report import Fault
from tensorspecs.core.shapes import Shape
from tensorspecs.kinds.spaces import ContinuousBox
from tensorspecs.supports.counting import check_countable, combinations, power_product
from tensorspecs.supports.range import Range


class Interval(Leaf):
    """A leaf whose support is a `Range`."""

    low: Any
    high: Any
    #: The domain that decides the default dtype, unless the caller names one.
    _domain: ClassVar[str | None] = None

    @abstractmethod
    def _make_support(self, device: torch.device) -> Range: ...

    def _rand(self, size: Shape, generator: Generator | None) -> Tensor:
        return self._built_in_support(self.device).draw(size, generator)

    def _faults(self, x: Tensor) -> list[Fault]:
        return self._built_in_support(x.device).faults(x)

    def _project(self, x: Tensor) -> Tensor:
        return self._built_in_support(x.device).nearest(x)

    def _default_dtype(self, dtype: torch.dtype | None, domain: str | None) -> torch.dtype | None:
        if domain not in (None, "continuous", "discrete"):
            raise ValueError(f"domain is 'continuous' or 'discrete', got {domain!r}")
        if dtype is None and (domain or self._domain) == "discrete":
            return torch.int64
        return dtype

    def _host_bounds(self) -> tuple[Tensor, Tensor]:
        """The bounds that `.space` shows, as small as they broadcast."""
        return self._make_support(HOST).bounds

    @property
    def space(self) -> ContinuousBox:
        return ContinuousBox._view(self)

    @space.setter
    def space(self, box: ContinuousBox) -> None:
        self.low, self.high = box._on_host()

    def cardinality(self) -> int | float:
        if self.dtype.is_floating_point:
            return math.inf
        if -1 in self.shape:
            raise SpecError("a spec with dynamic dims has no fixed number of values")
        low, high = torch.broadcast_tensors(*self._up_to_date()._host_bounds())
        check_countable(low.numel())
        ends = zip(low.flatten().tolist(), high.flatten().tolist(), strict=True)
        counts = [last - first + 1 for first, last in ends]
        return power_product(counts, math.prod(self.shape) // max(len(counts), 1))

    def enumerate(self, use_mask: bool = False) -> Tensor:
        count = self._check_enumerable(self.cardinality())
        bounds = self._up_to_date()._host_bounds()
        low, high = (bound.long().expand(self.shape).flatten() for bound in bounds)
        values = combinations((high - low + 1).tolist(), HOST) + low
        return values.reshape(count, *self.shape).to(self.device, self.dtype)
