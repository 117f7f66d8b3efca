"""The supported dtypes, and casts between them that never wrap or overflow."""

import math
from array import array
from collections.abc import Callable
from functools import lru_cache

import torch
from torch import Tensor

from tensorspecs.core.errors import SpecError

Number = int | float

_INTEGERS = (torch.int8, torch.int16, torch.int32, torch.int64)
_UNSIGNED = (torch.uint8, torch.uint16, torch.uint32, torch.uint64)
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

#: The smallest and the largest finite value of every supported dtype.
RANGES: dict[torch.dtype, tuple[Number, Number]] = {
    torch.bool: (0, 1),
    **{t: (torch.iinfo(t).min, torch.iinfo(t).max) for t in _INTEGERS + _UNSIGNED},
    **{t: (torch.finfo(t).min, torch.finfo(t).max) for t in FLOATS},
}

#: Torch cannot order uint64, so its bounds and categories are compared in int64, and end here.
INT64_MAX = 2**63 - 1

#: The run of integers that every supported dtype holds without a gap, and that torch can compare.
INTEGER_RANGES: dict[torch.dtype, tuple[Number, Number]] = {
    **RANGES,
    **{t: (-int(2 / torch.finfo(t).eps), int(2 / torch.finfo(t).eps)) for t in FLOATS},
    torch.uint64: (0, INT64_MAX),
}

#: Torch stores these but lacks most arithmetic on them.
_STORAGE_ONLY = (torch.bool, torch.uint16, torch.uint32, torch.uint64)


def dtype_name(dtype: torch.dtype) -> str:
    """`float32` for `torch.float32`."""
    return str(dtype).removeprefix("torch.")


DTYPES = {dtype_name(dtype): dtype for dtype in RANGES}


def as_dtype(dtype: object) -> torch.dtype:
    """A supported dtype from itself or its name."""
    if isinstance(dtype, torch.dtype) and dtype in RANGES:
        return dtype
    if isinstance(dtype, str) and dtype.removeprefix("torch.") in DTYPES:
        return DTYPES[dtype.removeprefix("torch.")]
    raise TypeError(f"dtype {dtype!r} is not supported; use one of torch's {', '.join(DTYPES)}")


def widen(x: Tensor) -> Tensor:
    """The same values in a dtype that torch can compare and clamp.

    A uint64 keeps its bits, so one beyond int64 is negative: equal to itself, and within no bounds.
    """
    dtype = x.dtype
    # ONNX Runtime has no Where, Min or Max for int16.
    if dtype in _STORAGE_ONLY or (dtype is torch.int16 and torch.compiler.is_exporting()):
        return x.long()
    return x


def at_least_single(dtype: torch.dtype) -> torch.dtype:
    """The float dtype in which to compute values of `dtype`."""
    if dtype is torch.float64:
        return dtype
    return torch.float32


def saturate(x: Tensor, dtype: torch.dtype) -> Tensor:
    """The nearest values that `dtype` holds: finite stays finite, and NaN as an integer is 0."""
    if x.dtype is dtype:
        return x
    low, high = RANGES[dtype]
    if x.dtype is torch.uint64:
        if dtype.is_floating_point:
            return x.to(at_least_single(dtype)).clamp(max=high).to(dtype)
        x = x.long().masked_fill(x.long() < 0, INT64_MAX)
    x = widen(x)
    if not x.is_floating_point():
        least, most = RANGES[x.dtype]
        if low > least or high < most:
            x = x.clamp(int(max(low, least)), int(min(high, most)))
        return x.to(dtype)
    x = x.to(at_least_single(x.dtype))
    if dtype.is_floating_point:
        if high < RANGES[x.dtype][1]:
            x = torch.where(x.isinf(), x, x.clamp(low, high))
        return x.to(dtype)
    # `high + 1` is a power of two, which a float holds exactly where `high` may round up.
    x = x.nan_to_num(0.0).round().clamp(min=float(low))
    over = x >= float(high + 1)
    if dtype is torch.uint64:  # all bits are set in -1
        return x.masked_fill(over, 0).to(dtype).long().masked_fill(over, -1).to(dtype)
    return x.masked_fill(over, 0).long().masked_fill(over, high).to(dtype)


def inexact(x: Tensor, cast: Tensor) -> Tensor:
    """Where `cast`, the saturation of `x`, is another number. Narrowing a float is no change."""
    if x.dtype is not cast.dtype and torch.uint64 in (x.dtype, cast.dtype):
        unsigned, other = (x, cast) if x.dtype is torch.uint64 else (cast, x)
        other = other.to(at_least_single(other.dtype)) if other.is_floating_point() else other
        differs = widen(saturate(other, torch.uint64)) != widen(unsigned)
        if other.is_floating_point():
            return differs | (other != other.round()) | (other < 0) | (other >= 2.0**64)
        return differs | (widen(other) < 0)
    x, cast = widen(x), widen(cast)
    if x.is_floating_point():
        if cast.is_floating_point():
            return x.isfinite() & x.to(cast.dtype).isinf()
        return (cast.to(x.dtype) != x) | (x >= 2.0**63) | x.isinf() | _misses(cast, x)
    if cast.is_floating_point():
        return _misses(x, cast)
    return x.long() != cast.long()


def _misses(integers: Tensor, real: Tensor) -> Tensor:
    """Where a float is not the integer, compared in int64, which loses no digit."""
    return (saturate(real, torch.int64) != integers.long()) | (real >= 2.0**63)


def cast_bound(bound: Tensor, dtype: torch.dtype, side: int) -> Tensor:
    """Cast lower (`side` -1) or upper (+1) bounds, rounding inward for an integer dtype."""
    if not dtype.is_floating_point and bound.numel():
        extremes = [extreme.item() for extreme in widen(bound).aminmax()]
        for extreme in extremes:
            cast_number(extreme % 2**64 if bound.dtype is torch.uint64 else extreme, dtype, side)
    return round_inward(bound, dtype, side)


def round_inward(bound: Tensor, dtype: torch.dtype, side: int) -> Tensor:
    """`cast_bound` without its check."""
    if side and bound.is_floating_point() and not dtype.is_floating_point:
        bound = bound.ceil() if side < 0 else bound.floor()
    return saturate(bound, dtype)


_INWARD: dict[int, Callable[[Number], int]] = {-1: math.ceil, 0: round, 1: math.floor}


@lru_cache(maxsize=4096, typed=True)
def cast_number(bound: Number, dtype: torch.dtype, side: int) -> Number:
    """`cast_bound` for one number."""
    low, high = RANGES[dtype]
    if dtype.is_floating_point:
        if bound != bound or abs(bound) == math.inf:
            return bound
        nearest = float(min(max(bound, low), high))
        if dtype.itemsize >= 4:  # Python rounds to these as torch does, and much sooner
            return array("f" if dtype is torch.float32 else "d", [nearest])[0] + 0.0
        return torch.tensor(nearest, dtype=torch.float64, device="cpu").to(dtype).item() + 0.0
    if bound != bound or (side < 0 and bound > high) or (side > 0 and bound < low):
        raise SpecError(
            f"no {dtype_name(dtype)} value lies within a bound of {bound}: "
            f"its values run from {low} to {high}; change the bound or the dtype"
        )
    if side and dtype is torch.uint64 and bound > INT64_MAX:
        raise SpecError(
            f"torch cannot order uint64 values beyond 2**63 - 1, so {bound} cannot be a bound; "
            "lower it, or use an Unbounded"
        )
    return integer_bound(bound, dtype, side)


def integer_bound(bound: Number, dtype: torch.dtype, side: int) -> int:
    """`round_inward` for one number and an integer dtype."""
    low, high = RANGES[dtype]
    return int(_INWARD[side](min(max(bound, low), high)))
