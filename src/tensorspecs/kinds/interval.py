"""What Bounded and Unbounded share: a range for each element, shown as a ContinuousBox."""

import math
from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor

from tensorspecs.core.devices import HOST
from tensorspecs.core.errors import SpecError
from tensorspecs.core.leaf import Leaf
from tensorspecs.kinds.ranges import check_countable, combinations, power_product
from tensorspecs.kinds.spaces import ContinuousBox


class Interval(Leaf):
    """A tensor whose elements each lie in a range of their own."""

    low: Any
    high: Any

    @abstractmethod
    def _bounds(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """The least and the greatest members, as small as they broadcast."""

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
        low, high = torch.broadcast_tensors(*self._current()._bounds(HOST))
        check_countable(low.numel())
        ends = zip(low.flatten().tolist(), high.flatten().tolist(), strict=True)
        counts = [last - first + 1 for first, last in ends]
        return power_product(counts, math.prod(self.shape) // max(len(counts), 1))

    def enumerate(self, use_mask: bool = False) -> Tensor:
        count = self._check_enumerable(self.cardinality())
        low, high = (b.long().expand(self.shape).flatten() for b in self._current()._bounds(HOST))
        values = combinations((high - low + 1).tolist(), HOST) + low
        return values.reshape(count, *self.shape).to(self.device, self.dtype)


def default_dtype(dtype: torch.dtype | None, domain: str | None) -> torch.dtype | None:
    """The dtype, or else the usual one for the domain."""
    if domain not in (None, "continuous", "discrete"):
        raise ValueError(f"domain is 'continuous' or 'discrete', got {domain!r}")
    return torch.int64 if dtype is None and domain == "discrete" else dtype
