"""A tensor between lower and upper bounds."""

import math
from typing import Any

import torch
from torch import Tensor

from tensorspecs.core.arrays import as_tensor
from tensorspecs.core.devices import DeviceLike
from tensorspecs.core.dtypes import dtype_name
from tensorspecs.core.errors import SpecError
from tensorspecs.core.labels import ElementText, shape_of
from tensorspecs.core.params import Compact, Param
from tensorspecs.core.registry import built_in, follow_dtype
from tensorspecs.core.shapes import ShapeLike, broadcast
from tensorspecs.kinds.interval import Interval, given_texts
from tensorspecs.supports.comparisons import extreme_against
from tensorspecs.supports.range import Range


@built_in
class Bounded(Interval):
    """A tensor whose elements lie from `low` to `high`, both included.

    Samples are uniform, but normal towards an infinite bound.

    Args:
        low: The lower bounds: a number, or an array that broadcasts to the shape. `-inf` will do.
        high: The upper bounds, in the same form. `inf` will do.
        shape: The shape of a sample, by default that of the bounds or of the labels.
        device: Where samples are made.
        dtype: By default torch's default float dtype. For an integer dtype, bounds round inward.
        domain: `"discrete"` makes int64 the default dtype.
        labels: A name for each element of the last dim, such as the joints of an arm.
        units: The unit of each element of the last dim, or one for all.

    Example:
        >>> import tensorspecs as ts
        >>> ts.Bounded(-1, 1, (3,)).project(torch.tensor([-5.0, 0.5, float("nan")]))
        tensor([-1.0000,  0.5000,  0.0000])
    """

    low = Param[Tensor]("lower")
    high = Param[Tensor]("upper")
    labels = ElementText()
    units = ElementText()
    _stored_low: Compact
    _stored_high: Compact

    def __init__(
        self,
        low: Any = None,
        high: Any = None,
        shape: ShapeLike | None = None,
        device: DeviceLike | None = None,
        dtype: torch.dtype | None = None,
        domain: str | None = None,
        *,
        labels: Any = None,
        units: Any = None,
    ) -> None:
        if shape is None and low is not None and high is not None:
            shape = broadcast(as_tensor(low).shape, as_tensor(high).shape)
            shape = shape or shape_of(Bounded.labels.read(labels)) or None
        if shape is None:
            raise SpecError("a Bounded needs low, high, and a shape unless the bounds have one")
        dtype = self._default_dtype(dtype, domain)
        super().__init__(shape, device, dtype, low=low, high=high, **given_texts(labels, units))

    def _validate(self) -> None:
        low, high = self._stored_low, self._stored_high
        if isinstance(low, Tensor) or isinstance(high, Tensor):
            lows, highs = self._host_bounds()
            lows, highs = extreme_against(lows, highs, True), extreme_against(highs, lows, False)
            lows, highs = torch.broadcast_tensors(lows, highs)
            empty = ~(lows <= highs) | (lows == math.inf) | (highs == -math.inf)
            if not empty.any():
                return
            low, high = lows[empty][0].item(), highs[empty][0].item()
        if not low <= high or low == math.inf or high == -math.inf:
            raise SpecError(
                f"no {dtype_name(self.dtype)} value lies from low={low} to high={high}; once "
                "rounded to the dtype, low must be at most high, and neither may be NaN"
            )

    def _make_support(self, device: torch.device) -> Range:
        return Range(self, device, self._stored_low, self._stored_high)


class BoundedContinuous(Bounded):
    """The class of every Bounded with a floating dtype. It takes the same arguments.

    Example:
        >>> import tensorspecs as ts
        >>> isinstance(ts.Bounded(0, 9, (2,)), ts.BoundedContinuous)
        True
    """


class BoundedDiscrete(Bounded):
    """The class of every Bounded with an integer or bool dtype.

    It takes the same arguments, and its default dtype is int64.

    Example:
        >>> import tensorspecs as ts
        >>> ts.BoundedDiscrete(0, 9, (2,)).dtype
        torch.int64
    """

    _domain = "discrete"


follow_dtype(Bounded, BoundedDiscrete, BoundedContinuous)
