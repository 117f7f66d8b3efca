"""What `infer` needs to know of an array to choose its spec, in a form that adds up over chunks."""

import math
from dataclasses import dataclass, replace
from decimal import ROUND_CEILING, ROUND_FLOOR, Context
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tensorspecs.core.arrays import as_tensor
from tensorspecs.core.dtypes import as_dtype, dtype_name, widen
from tensorspecs.core.errors import SpecError
from tensorspecs.core.nested import is_non_tensor
from tensorspecs.core.shapes import Shape
from tensorspecs.core.spec import TensorSpec
from tensorspecs.kinds import Binary, Bounded, Categorical, NonTensor, OneHot, Unbounded

#: A single integer in each row is taken for a category if all lie in this many from 0 on.
MAX_CATEGORIES = 256


@dataclass(frozen=True)
class Summary:
    """The summary of tensors, or if it has no dtype, of strings and other Python objects."""

    shape: Shape
    dtype: torch.dtype | None = None
    device: torch.device | None = None
    #: The minimum and the maximum, stacked: of all elements, or of each. They are NaN if any value
    #: is, and `None` if there are no values. They keep their dtype, as float64 rounds integers.
    extremes: Tensor | None = None
    #: How many rows are one-hot, or `None` if some are not.
    one_hot_rows: int | None = 0
    labels: tuple[str, ...] | None = None
    #: The batch dims of a dense tensor.
    batch: Shape | None = None

    def merged(self, other: "Summary") -> "Summary":
        """The summary of the data of both."""
        if self.dtype != other.dtype:
            names = [dtype_name(x.dtype) if x.dtype else "objects" for x in (self, other)]
            raise SpecError(f"the data is stored as both {' and '.join(names)}")
        if self.labels and other.labels and self.labels != other.labels:
            both = f"{list(self.labels)} and {list(other.labels)}"
            raise SpecError(f"the data is labelled both {both}")
        if len(self.shape) != len(other.shape):
            shapes = f"{self.shape} and {other.shape}"
            raise SpecError(f"the data has the shapes {shapes}, which differ in ndim")
        shape = tuple(x if x == y else -1 for x, y in zip(self.shape, other.shape, strict=True))

        known = [x.extremes for x in (self, other) if x.extremes is not None]
        if -1 in shape:
            known = [_extremes(x.flatten()) for x in known]
        extremes = _extremes(torch.cat(known)) if known else None
        one_hot_rows = None
        if self.one_hot_rows is not None and other.one_hot_rows is not None:
            one_hot_rows = self.one_hot_rows + other.one_hot_rows
        labels = None if -1 in shape else self.labels or other.labels
        return Summary(shape, self.dtype, self.device, extremes, one_hot_rows, labels)

    def spec(self) -> TensorSpec:
        """The narrowest kind that contains the data."""
        shape, device, dtype = self.shape, self.device, self.dtype
        if dtype is None:
            return NonTensor(shape)
        low, high = math.nan, math.nan
        if self.extremes is not None:
            low, high = _extremes(self.extremes.flatten()).tolist()
        if self.extremes is None or not (low < math.inf and high > -math.inf):
            return Unbounded(shape, device, dtype, labels=self.labels)
        if dtype.is_floating_point:
            lows = _rounded(self.extremes[0], ROUND_FLOOR, -math.inf)
            highs = _rounded(self.extremes[1], ROUND_CEILING, math.inf)
            return Bounded(lows, highs, shape, device, dtype, labels=self.labels)
        if shape and 1 < shape[-1] < (self.one_hot_rows or 0):  # fewer rows may be chance
            return OneHot(shape[-1], shape, device, dtype)
        if dtype is torch.bool:
            return Binary(None, shape, device, dtype)
        if dtype is torch.uint8 and len(shape) > 1:  # an image
            return Bounded(0, 255, shape, device, dtype)
        if shape in ((), (1,)) and low >= 0 and high < MAX_CATEGORIES:
            return Categorical(int(high) + 1, shape, device, dtype)
        return Bounded(self.extremes[0], self.extremes[1], shape, device, dtype, labels=self.labels)


def summarise(data: Any, batch_dims: int, per_element: bool) -> Summary:
    """The summary of a tensor, an array, a list or any object."""
    if is_non_tensor(data):
        return Summary(tuple(data.shape[batch_dims:]))
    if not _is_numeric(data):
        return Summary(())
    if isinstance(data, list | tuple) and len({getattr(x, "shape", ()) for x in data}) > 1:
        raise SpecError("the tensors differ in shape; pad them, or make them a nested tensor")
    x = data if isinstance(data, Tensor) else as_tensor(data)
    if x.ndim < batch_dims:
        raise SpecError(f"data of {x.ndim} dims has no {batch_dims} batch dims; lower batch_dims")
    if not x.is_nested:
        return _of_dense(x, batch_dims, per_element)
    rows = [_of_dense(row, max(batch_dims - 1, 0), False) for row in x.unbind()]
    summary = replace(reduce(Summary.merged, rows), one_hot_rows=None, batch=None)
    if batch_dims == 0:
        return replace(summary, shape=(len(rows), *summary.shape))
    return summary


def _is_numeric(data: Any) -> bool:
    while isinstance(data, list | tuple) and data:
        data = data[0]
    if isinstance(data, np.ndarray | np.generic):
        return data.dtype.kind not in "OSU"
    return isinstance(data, Tensor | int | float)


def _of_dense(x: Tensor, batch_dims: int, per_element: bool) -> Summary:
    try:
        dtype = as_dtype(x.dtype)
    except TypeError as error:
        raise SpecError(str(error)) from None
    if x.layout != torch.strided:
        raise SpecError("the tensor is sparse, and specs describe dense ones; use .to_dense()")
    batch, shape = tuple(x.shape[:batch_dims]), tuple(x.shape[batch_dims:])
    if not x.numel() or x.is_meta:
        return Summary(shape, dtype, x.device, batch=batch)
    x = widen(x.detach())
    extremes = _extremes(x.reshape(-1, *shape) if per_element else x.flatten()).cpu()
    one_hot_rows = None
    are_bits = not dtype.is_floating_point and extremes.min() == 0 and extremes.max() == 1
    if shape and are_bits and (x.sum(-1) == 1).all():
        one_hot_rows = x.numel() // shape[-1]
    return Summary(shape, dtype, x.device, extremes, one_hot_rows, batch=batch)


def _extremes(rows: Tensor) -> Tensor:
    """The minimum and the maximum along the first dim, stacked."""
    return torch.stack(rows.aminmax(dim=0) if rows.ndim > 1 else rows.aminmax())


def _rounded(bounds: Tensor, rounding: str, open_end: float) -> Tensor:
    """Bounds rounded outward to one digit, so that -0.93 becomes -1."""
    context = Context(prec=1, rounding=rounding)

    def outward(bound: float) -> float:
        if math.isinf(bound):  # an element that is always infinite has no bound on the finite side
            return open_end
        rounded = float(context.create_decimal_from_float(bound))
        return bound if math.isinf(rounded) else rounded + 0.0  # which turns -0.0 into 0.0

    rounded = list(map(outward, bounds.flatten().tolist()))
    return torch.tensor(rounded, dtype=torch.float64, device="cpu").reshape(bounds.shape)
