"""The adapters of the kinds whose elements are quantities."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from tensorspecs.core.dtypes import at_least_single, saturate
from tensorspecs.kinds import Bounded, Simplex, Unbounded
from tensorspecs.kinds.interval import Interval
from tensorspecs.policy import boxes
from tensorspecs.policy.adapters.adapter import Adapter, Masking
from tensorspecs.policy.boxes import Lattice
from tensorspecs.policy.heads.dirichlet import SimplexDirichlet
from tensorspecs.policy.heads.head import Head
from tensorspecs.policy.heads.normal import SquashedNormal
from tensorspecs.policy.heads.rounded import RoundedNormal
from tensorspecs.policy.squash import Squash, between, shares
from tensorspecs.policy.values import tensor_of

S = TypeVar("S", bound=Interval)


class _IntervalAdapter(Adapter[S]):
    """A mean and a log-scale for each element."""

    def param_dim(self) -> int:
        return 2 * math.prod(self.event)

    def _normal(
        self,
        params: Tensor,
        real: Callable[[S, torch.device], Squash],
        whole: Callable[[S, torch.device], Lattice],
    ) -> Head:
        spec, device = self.spec, params.device
        if spec.dtype.is_floating_point:
            return SquashedNormal(spec, params, self.event, spec._derived(real, device))
        return RoundedNormal(spec, params, self.event, spec._derived(whole, device))


class UnboundedAdapter(_IntervalAdapter[Unbounded]):
    def from_unit(self, value: Any) -> Tensor:
        return self.spec._project(tensor_of(self.spec, value))

    def head(self, params: Tensor, masking: Masking) -> Head:
        return self._normal(params, boxes.real_line, boxes.whole_line)


class BoundedAdapter(_IntervalAdapter[Bounded]):
    def to_unit(self, value: Any) -> Tensor:
        spec = self.spec
        x = tensor_of(spec, value)
        if spec.dtype.is_floating_point:
            box = spec._derived(boxes.real_box, x.device)
            x = saturate(x, box.low.dtype)
            below, above = shares(*box.ends, x)
            u = torch.where(box.closed, below - above, x)
            return saturate(u if box.point is None else u.masked_fill(box.point, 0), spec.dtype)
        lattice = spec._derived(boxes.whole_box, x.device)
        offset, top = lattice.offset(saturate(x, torch.int64)), lattice.top
        u = (2 * offset - top) / top.clamp(min=1)
        return torch.where(lattice.squash.closed, u, x.to(u.dtype)).to(torch.get_default_dtype())

    def from_unit(self, value: Any) -> Tensor:
        spec = self.spec
        u = tensor_of(spec, value)
        if spec.dtype.is_floating_point:
            box = spec._derived(boxes.real_box, u.device)
            u = u.to(torch.promote_types(at_least_single(u.dtype), box.low.dtype))
            return spec._project(torch.where(box.closed, between(*box.ends, u.clamp(-1, 1)), u))
        lattice = spec._derived(boxes.whole_box, u.device)
        scaled = lattice.value((u.to(lattice.top.dtype) + 1) / 2 * lattice.top)
        return spec._project(torch.where(lattice.squash.closed, scaled, saturate(u, torch.int64)))

    def head(self, params: Tensor, masking: Masking) -> Head:
        return self._normal(params, boxes.real_box, boxes.whole_box)


class SimplexAdapter(Adapter[Simplex]):
    def param_dim(self) -> int:
        return math.prod(self.event)

    def head(self, params: Tensor, masking: Masking) -> Head:
        return SimplexDirichlet(self.spec, params, self.event)
