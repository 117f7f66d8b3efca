"""Turning numbers, lists and arrays into tensors. Data that would change is refused."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_compiling

from tensorspecs.core.devices import HOST, widest_float
from tensorspecs.core.dtypes import RANGES, dtype_name, inexact, saturate
from tensorspecs.core.errors import SpecError
from tensorspecs.core.shapes import Shape, concrete, ends_with
from tensorspecs.core.tracing import is_readable

#: The NumPy dtype of every supported dtype that has one.
AS_NUMPY = {dtype: np.dtype(dtype_name(dtype)) for dtype in RANGES if dtype is not torch.bfloat16}

_SHARED_DTYPES = frozenset(AS_NUMPY.values()) - {np.dtype(np.uint64)}


def as_tensor(data: Any) -> Tensor:
    """Numbers, lists or an array as a tensor of the same values, sharing memory if it can."""
    if isinstance(data, Tensor):
        if data.dtype not in RANGES:
            raise TypeError(f"tensors of dtype {dtype_name(data.dtype)} are not supported")
        return data
    if is_compiling():
        return torch.as_tensor(data, device=HOST)
    if type(data) is np.ndarray and data.dtype in _SHARED_DTYPES and data.flags.carray:
        try:
            return torch.from_numpy(data)
        except ValueError:  # a reversed dim of size 1 counts as contiguous
            pass
    if is_object_array(data):
        data = present_rows(data)
    if isinstance(data, (list, tuple)) and data and all(isinstance(x, Tensor) for x in data):
        if len({(x.dtype, x.shape) for x in data}) == 1:
            return torch.stack(list(data))
        data = [x.tolist() for x in data]
    if hasattr(data, "filled") and np.ma.is_masked(data):
        raise SpecError("the array has masked elements, which have no value; fill them first")
    try:
        array = np.asarray(data)
    except ValueError as error:
        raise SpecError(f"the data is not a regular array: {error}") from None
    if isinstance(data, (list, tuple)) and array.dtype.kind == "f":
        array = _without_rounding(data, array)
    if array.dtype.kind == "u" and array.dtype.itemsize == 8:
        # Torch can compute with int64, so that serves wherever it holds the values.
        array = array.astype(np.int64 if array.max(initial=0) < 2**63 else np.uint64)
    if array.dtype.kind not in "biuf" or array.dtype.itemsize > 8:
        raise SpecError(f"expected real numbers of at most 64 bits, got {data!r:.60}")
    regular = all(stride >= 0 and stride % array.itemsize == 0 for stride in array.strides)
    if not (regular and array.dtype.isnative and array.flags.writeable):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    return torch.from_numpy(array)


def as_own_tensor(data: Any) -> Tensor:
    """`as_tensor` that shares no memory with an array, which its owner may go on writing to."""
    x = as_tensor(data)
    if isinstance(data, (Tensor, int, float, list, tuple, np.generic)):
        return x
    return x.clone()


def _without_rounding(data: Any, floats: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """NumPy reads integers among floats, or beyond int64, as float64, which has only 53 bits."""
    if not (abs(floats) >= 2.0**53).any():
        return floats
    numbers = np.asarray(data, object)
    if all(isinstance(given, (int, np.integer)) and given >= 0 for given in numbers.flat):
        return numbers.astype(np.uint64)
    for given, read in zip(numbers.flat, floats.flat, strict=True):
        if isinstance(given, (int, np.integer)) and int(given) != float(read):
            raise SpecError(f"{given} would be rounded among floats; give only integers")
    return floats


def is_object_array(data: Any) -> bool:
    """Whether the data is an array of objects, in which a vector environment keeps its rows."""
    return isinstance(data, np.ndarray) and data.ndim > 0 and data.dtype == object


def present_rows(objects: np.ndarray[Any, Any]) -> list[Any]:
    """The rows of an array of objects, none of which may be `None`."""
    rows: list[Any] = objects.tolist()
    for position, row in enumerate(rows):
        if row is None:
            raise SpecError(
                f"row {position} is None; select the rows that have a value, "
                'as in info["final_obs"][info["_final_obs"]]'
            )
    return rows


def column_of(rows: list[Any], key: Any) -> np.ndarray[Any, Any]:
    """One item of each row, as an array of objects. A row that is `None` gives `None`."""
    return np.fromiter((None if row is None else row[key] for row in rows), object, len(rows))


def on_host(x: Tensor) -> Tensor:
    """A tensor's values on the host, without a gradient."""
    if not isinstance(x, Tensor):
        raise TypeError(f"expected a tensor, got a {type(x).__name__}")
    if x.requires_grad or not x.is_cpu:
        return x.detach().cpu()
    return x


def as_array(x: Tensor, copy: bool = False) -> np.ndarray[Any, Any]:
    """A tensor's values as an array. NumPy has no bfloat16, so that becomes float32."""
    if type(x) is not Tensor or x.requires_grad or not x.is_cpu:
        x, copy = on_host(x), copy and x.is_cpu
    if x.dtype is torch.bfloat16:
        return x.float().numpy()
    return x.numpy().copy() if copy else x.numpy()


def nudged(x: Tensor, is_too_high: Tensor, is_too_low: Tensor) -> Tensor:
    """The neighbouring float where rounding went too far. ONNX has no `nextafter`."""
    info, wide = torch.finfo(x.dtype), x.to(widest_float(x.device))
    # This is more than half of the gap to either neighbour, and less than one and a half.
    least = wide.new_full((), info.smallest_normal) * info.eps
    gap = torch.maximum(wide.detach().abs() * (0.625 * info.eps), least)
    moved = torch.where(is_too_high, wide - gap, torch.where(is_too_low, wide + gap, wide))
    return moved.to(x.dtype)


def exactly(x: Tensor, dtype: torch.dtype) -> Tensor:
    """The tensor in `dtype`, provided that no value changes except by narrowing a float."""
    if x.dtype is dtype:
        return x
    if x.is_floating_point() and dtype.is_floating_point:
        cast = x.to(dtype)
        if cast.is_meta or math.isfinite(cast.detach().sum()):  # then nothing has overflowed
            return cast
    cast = saturate(x, dtype)
    lost = inexact(x, cast)
    if lost.any():
        value = x.flatten()[int(lost.flatten().nonzero()[0])].item()
        raise SpecError(f"{dtype_name(dtype)} cannot hold {value}; fix the data or widen the dtype")
    return cast


def as_int64(x: Tensor) -> Tensor:
    """Integers in int64. A fraction is refused wherever looking costs no wait."""
    if is_readable(x):
        return exactly(x, torch.int64)
    return x.long()


def fitted(x: Tensor, shape: Shape, batch_dims: int) -> Tensor:
    """The tensor with `shape` behind its batch dims, by adding or dropping dims of size 1."""
    if x.shape == (0,) and (batch_dims == 1 or (not batch_dims and shape[:1] == (-1,))):
        return x.reshape(0, *concrete(shape)[1 - batch_dims :])  # an empty list of rows
    if not 0 <= batch_dims <= x.ndim:
        raise SpecError(f"data of shape {tuple(x.shape)} does not have {batch_dims} batch dims")
    if x.ndim == batch_dims + len(shape) and ends_with(x.shape, shape):
        return x
    given = [size for size in x.shape[batch_dims:] if size != 1]
    spare = sum(size != 1 for size in shape) - len(given)  # dynamic dims that have length one
    sizes = []
    for size in shape:
        if size == -1 and spare > 0:
            sizes.append(1)
            spare -= 1
        elif size != 1 and given:
            sizes.append(given.pop(0))
        else:
            sizes.append(1)
    if given or not ends_with(tuple(sizes), shape):
        raise SpecError(
            f"data of shape {tuple(x.shape)} does not fit the shape {tuple(shape)} behind "
            f"{batch_dims} batch dims; pass batch_dims= for leading dims, or reshape it yourself"
        )
    return x.reshape((*x.shape[:batch_dims], *sizes))


def tensor_of(value: Any, shape: Shape) -> Tensor:
    """The value as a tensor, which must have `shape` behind any leading dims."""
    x = as_tensor(value)
    if not ends_with(x.shape, shape):
        raise SpecError(
            f"the value has shape {tuple(x.shape)}, which does not end in {tuple(shape)}"
        )
    return x


def refuse_other_frames(x: Tensor, dtype: torch.dtype) -> None:
    """Refuse floats for bytes and bytes for floats, which tend to differ by a factor of 255."""
    is_mixed = x.is_floating_point() != dtype.is_floating_point
    if is_mixed and torch.uint8 in (x.dtype, dtype):
        raise SpecError(
            f"the value is {dtype_name(x.dtype)}, but the spec is {dtype_name(dtype)}, so its "
            "scale is in doubt; give values in the spec's dtype and range, or a spec of these"
        )


def has_nan(x: Tensor) -> bool:
    """Whether a readable tensor holds a NaN. For many elements, `inf` beside `-inf` counts too."""
    if x.numel() < 4096:
        return not torch.equal(x, x)
    if x.requires_grad:
        x = x.detach()
    return math.isnan(x.sum().item())


def flat(x: Tensor, shape: Shape) -> Tensor:
    """The elements of a tensor that broadcasts to `shape`, as a vector."""
    if x.ndim == 1 and x.shape == shape:
        return x
    return x.expand(shape).reshape(-1)
