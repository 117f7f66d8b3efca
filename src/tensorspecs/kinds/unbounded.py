"""A tensor of any values."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Generator, Tensor

from tensorspecs.core.devices import DeviceLike
from tensorspecs.core.dtypes import RANGES, saturate, widen
from tensorspecs.core.parametric import Parametric
from tensorspecs.core.params import Kept, Param
from tensorspecs.core.registry import built_in, follow_dtype
from tensorspecs.core.report import Fault
from tensorspecs.core.reshaping import Reshaping
from tensorspecs.core.shapes import Shape, ShapeLike
from tensorspecs.kinds import uniform
from tensorspecs.kinds.interval import Interval, default_dtype
from tensorspecs.kinds.ranges import is_dense


class _Hint(Param[Tensor]):
    """A bound that binds nothing, and so gives way where it no longer suits the spec."""

    def fit(self, spec: Parametric, value: Kept | None) -> Kept | None:
        try:
            return super().fit(spec, value)
        except ValueError:
            return None

    def rebatch(self, spec: Parametric, value: Tensor, op: Reshaping) -> Kept | None:
        try:
            return super().rebatch(spec, value, op)
        except ValueError:
            return None


@built_in
class Unbounded(Interval):
    """A tensor of any values of its dtype, NaN included.

    Floats are sampled from a standard normal and whole numbers from the dtype's full range.
    `.low` and `.high` read as the ends of that range. Bounds assigned to them are kept as a
    hint, and play no part in sampling, membership or equality.

    Args:
        shape: The shape of a sample.
        device: Where samples are made.
        dtype: By default torch's default float dtype.
        domain: `"discrete"` makes int64 the default dtype.
    """

    low = _Hint("sample", default=None, compare=False)
    high = _Hint("sample", default=None, compare=False)
    _domain: ClassVar[str | None] = None

    def __init__(
        self,
        shape: ShapeLike = (1,),
        device: DeviceLike | None = None,
        dtype: torch.dtype | None = None,
        domain: str | None = None,
    ) -> None:
        super().__init__(shape, device, default_dtype(dtype, domain or self._domain))

    def _lend(self, param: Param[Any], default: Any = None) -> Tensor | None:
        ends = dict(zip(("low", "high"), RANGES[self.dtype], strict=True))
        return super()._lend(param, ends.get(param.name))

    def _bounds(self, device: torch.device) -> tuple[Tensor, Tensor]:
        low, high = widen(torch.tensor(RANGES[self.dtype], dtype=self.dtype, device=device))
        return low, high

    def _rand(self, size: Shape, generator: Generator | None) -> Tensor:
        if self.dtype.is_floating_point:
            return uniform.normal(size, self.dtype, self.device, generator)
        low, high = RANGES[self.dtype]
        return uniform.whole(int(low), int(high), size, self.dtype, self.device, generator)

    def _faults(self, x: Tensor) -> list[Fault]:
        return []

    def _rules(self, x: Tensor, mask: Any, strict: bool) -> list[Fault]:
        faults = super()._rules(x, mask, strict)
        return [*faults, Fault(~x.isfinite(), "is not finite")] if strict else faults

    def _shortcut(self) -> Callable[[Tensor], bool]:
        return is_dense

    def _project(self, x: Tensor) -> Tensor:
        return saturate(x, self.dtype)


class UnboundedContinuous(Unbounded):
    """The class of every Unbounded with a floating dtype."""


class UnboundedDiscrete(Unbounded):
    """The class of every Unbounded with a whole or bool dtype. Its default dtype is int64."""

    _domain = "discrete"


follow_dtype(Unbounded, UnboundedDiscrete, UnboundedContinuous)
