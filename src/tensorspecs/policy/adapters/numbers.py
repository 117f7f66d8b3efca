"""The adapters of the kinds whose elements are quantities."""

import math
from typing import Any, TypeVar

import torch
from torch import Tensor

from tensorspecs.core.dtypes import at_least_single, saturate
from tensorspecs.kinds import Bounded, Simplex, Unbounded
from tensorspecs.kinds.interval import Interval
from tensorspecs.policy import boxes
from tensorspecs.policy.adapters.adapter import Adapter, Masking
from tensorspecs.policy.boxes import FloatBox, IntegerBox
from tensorspecs.policy.heads.dirichlet import SimplexDirichlet
from tensorspecs.policy.heads.head import Head
from tensorspecs.policy.heads.normal import SquashedNormal
from tensorspecs.policy.heads.rounded import RoundedNormal
from tensorspecs.policy.values import tensor_of

S = TypeVar("S", bound=Interval)


class _IntervalAdapter(Adapter[S]):
    """A mean and a log-scale for each element."""

    def _float_box(self, x: Tensor) -> FloatBox:
        """The ranges on the device of `x`, and in float64 if `x` or the spec is."""
        make = boxes.float64_box if x.dtype is torch.float64 else boxes.float_box
        return self.spec._derived(make, x.device)

    def _integer_box(self, x: Tensor) -> IntegerBox:
        return self.spec._derived(boxes.integer_box, x.device)

    def param_dim(self) -> int:
        return 2 * math.prod(self.event)

    def head(self, params: Tensor, masking: Masking) -> Head:
        if self.spec.dtype.is_floating_point:
            return SquashedNormal(self.spec, params, self.event, self._float_box(params))
        return RoundedNormal(self.spec, params, self.event, self._integer_box(params))


class UnboundedAdapter(_IntervalAdapter[Unbounded]):
    def from_unit(self, value: Any) -> Tensor:
        return self.spec._project(tensor_of(self.spec, value))


class BoundedAdapter(_IntervalAdapter[Bounded]):
    def to_unit(self, value: Any) -> Tensor:
        x, dtype = tensor_of(self.spec, value), self.spec.dtype
        if dtype.is_floating_point:
            x = saturate(x, at_least_single(dtype))
            return saturate(self._float_box(x).squash.to_unit(x), dtype)
        return self._integer_box(x).to_unit(saturate(x, torch.int64)).to(torch.get_default_dtype())

    def from_unit(self, value: Any) -> Tensor:
        u = tensor_of(self.spec, value)
        if self.spec.dtype.is_floating_point:
            box = self._float_box(u)
            return self.spec._project(box.squash.from_unit(u.to(box.least.dtype)))
        return self.spec._project(self._integer_box(u).from_unit(u))


class SimplexAdapter(Adapter[Simplex]):
    def param_dim(self) -> int:
        return math.prod(self.event)

    def head(self, params: Tensor, masking: Masking) -> Head:
        return SimplexDirichlet(self.spec, params, self.event)
