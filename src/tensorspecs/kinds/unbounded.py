"""A tensor of any values."""

from typing import Any

import torch
from torch import Tensor

from tensorspecs.core.arrays import as_tensor
from tensorspecs.core.devices import HOST, DeviceLike
from tensorspecs.core.dtypes import RANGES, Number, saturate, widen
from tensorspecs.core.errors import SpecError
from tensorspecs.core.labels import ElementText
from tensorspecs.core.leaf import Leaf
from tensorspecs.core.params import Compact, Param
from tensorspecs.core.registry import built_in, follow_dtype
from tensorspecs.core.shape_ops import ShapeOp
from tensorspecs.core.shapes import ShapeLike
from tensorspecs.kinds.interval import Interval, given_texts
from tensorspecs.supports.range import FullRange, Range


class _Hint(Param[Tensor]):
    """A bound that limits nothing, and so is dropped where it no longer suits the spec.

    Stored specs and TorchRL's transforms can bring any value. A user's edit cannot.
    """

    def check_edit(self, spec: Leaf, value: Compact | None) -> None:
        if value is None:
            return
        given, end = widen(saturate(as_tensor(value).cpu(), spec.dtype)), self.when_unset(spec)
        if not (given <= end if self.name == "low" else given >= end).all():
            raise SpecError(
                f"an Unbounded allows every value, so this {self.name} would limit nothing; "
                "use a Bounded in its place"
            )

    def when_unset(self, spec: Leaf) -> Number:
        least, most = RANGES[spec.dtype]
        if self.name == "low":
            return least
        return most

    def fit(self, spec: Leaf, value: Compact | None) -> Compact | None:
        try:
            return super().fit(spec, value)
        except ValueError:
            return None

    def rebatch(self, spec: Leaf, value: Tensor, op: ShapeOp) -> Compact | None:
        try:
            return super().rebatch(spec, value, op)
        except ValueError:
            return None


@built_in
class Unbounded(Interval):
    """A tensor of any values of its dtype, NaN included.

    Floats are sampled from a standard normal and integers from the dtype's full range.
    `.low` and `.high` read as the ends of that range, and refuse bounds that would limit it.

    Args:
        shape: The shape of a sample.
        device: Where samples are made.
        dtype: By default torch's default float dtype.
        domain: `"discrete"` makes int64 the default dtype.
        labels: A name for each element of the last dim, such as the joints of an arm.
        units: The unit of each element of the last dim, or one for all.

    Example:
        >>> import tensorspecs as ts
        >>> spec, value = ts.Unbounded((2,)), torch.tensor([1e30, float("nan")])
        >>> spec.is_in(value), spec.check(value, strict=True).ok
        (True, False)
    """

    low = _Hint("sample", default=None, compare=False)
    high = _Hint("sample", default=None, compare=False)
    labels = ElementText()
    units = ElementText()

    def __init__(
        self,
        shape: ShapeLike = (1,),
        device: DeviceLike | None = None,
        dtype: torch.dtype | None = None,
        domain: str | None = None,
        *,
        labels: Any = None,
        units: Any = None,
    ) -> None:
        dtype = self._default_dtype(dtype, domain)
        super().__init__(shape, device, dtype, **given_texts(labels, units))

    def _make_support(self, device: torch.device) -> Range:
        return FullRange(self, device)

    def _host_bounds(self) -> tuple[Tensor, Tensor]:
        low, high = torch.tensor(RANGES[self.dtype], dtype=self.dtype, device=HOST)
        return low, high


class UnboundedContinuous(Unbounded):
    """The class of every Unbounded with a floating dtype. It takes the same arguments.

    Example:
        >>> import tensorspecs as ts
        >>> isinstance(ts.Unbounded((2,)), ts.UnboundedContinuous)
        True
    """


class UnboundedDiscrete(Unbounded):
    """The class of every Unbounded with an integer or bool dtype.

    It takes the same arguments, and its default dtype is int64.

    Example:
        >>> import tensorspecs as ts
        >>> ts.UnboundedDiscrete((2,)).dtype
        torch.int64
    """

    _domain = "discrete"


follow_dtype(Unbounded, UnboundedDiscrete, UnboundedContinuous)
