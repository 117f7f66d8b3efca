"""Tensor parameters as JSON numbers and nested lists, exactly and in both directions."""

import math
import re
from functools import lru_cache
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tensorspecs.core.devices import HOST
from tensorspecs.core.dtypes import Number, cast_number
from tensorspecs.core.errors import SpecError
from tensorspecs.core.shapes import Shape
from tensorspecs.files.errors import MAX_DIMS, LoadError, brief

#: `{"empty": [0, 3]}` is an array without elements, whose shape nested lists cannot show.
EMPTY = "empty"

_INTEGER = re.compile(r"[+-]?[0-9]+")
_REAL = re.compile(r"[+-]?(([0-9]+(\.[0-9]*)?|\.[0-9]+)(e[+-]?[0-9]+)?|inf|infinity|nan)", re.I)


def write_array(value: Number | Tensor, dtype: torch.dtype) -> Any:
    """A number or nested lists, with each float in the fewest digits that give it back."""
    write = write_float if dtype is torch.float64 else _write_float32
    if not isinstance(value, Tensor):
        return write(value) if isinstance(value, float) else value
    if value.is_meta:
        raise SpecError("a mask on the meta device has no values to save; remove or replace it")
    if value.ndim > 1 and not value.numel():
        return {EMPTY: list(value.shape)}
    if not value.is_floating_point():
        return value.tolist()
    flat = [write(x) for x in value.flatten().tolist()]
    return np.array(flat, dtype=object).reshape(value.shape).tolist()


def write_float(x: float) -> float | str:
    """The float, or a string for NaN and the infinities, which JSON lacks."""
    return x if math.isfinite(x) else repr(x)


def _write_float32(x: float) -> float | str:
    if x == 0 or not math.isfinite(x):  # the cache would take -0.0 for 0.0
        return write_float(x)
    return _shortest_float32(x)


@lru_cache(maxsize=4096)
def _shortest_float32(x: float) -> float:
    # Readers round twice, to float64 and then to float32, which a few short forms do not survive.
    short = float(np.format_float_scientific(np.float32(x), unique=True))
    return short if float(np.float32(short)) == x else x


def read_number(value: object) -> Number:
    """A number, or a string that spells one: `"inf"`, or `1e-3` as YAML 1.1 reads it."""
    if isinstance(value, int | float):
        return value
    if isinstance(value, str) and _REAL.fullmatch(text := value.strip()):
        return int(text) if _INTEGER.fullmatch(text) else float(text)
    raise LoadError(f'expected a number, "inf" or "-inf", got {brief(value)}')


def read_integer(value: object) -> int:
    """An int, also where a tool has made it `3.0` or `"3"`."""
    if type(value) is int:
        return value
    if isinstance(value, str) and _INTEGER.fullmatch(value.strip()):
        return int(value)
    if isinstance(value, float) and value.is_integer() and abs(value) <= 2**53:
        return int(value)
    raise LoadError(f"expected a whole number, got {brief(value)}")


def read_sizes(value: object) -> Shape:
    """Sizes from a list of them, or from a single one."""
    if isinstance(value, list):
        return tuple(map(read_integer, value))
    return (read_integer(value),)


def read_array(value: object, dtype: torch.dtype, side: int | None) -> Number | Tensor:
    """A number or a tensor that holds the values exactly, to be cast to `dtype` afterwards.

    `side` is -1 for a lower bound, 1 for an upper bound, 0 for a sample, and `None` for a count.
    """
    if isinstance(value, dict) and value.keys() == {EMPTY}:
        shape = read_sizes(value[EMPTY])
        if 0 not in shape or min(shape) < 0 or len(shape) > MAX_DIMS:
            raise LoadError(f"{brief(shape)} is not the shape of an empty array")
        return torch.empty(shape, dtype=dtype, device=HOST)
    if not isinstance(value, list):
        return read_number(value)
    shape, flat = _flatten(value)
    types = set(map(type, flat))
    if not types <= {bool, int, float}:
        flat = list(map(read_number, flat))
        types = set(map(type, flat))
    if types == {bool}:
        return _tensor(flat, np.bool_, shape)
    if float not in types and min(flat, default=0) >= -(2**63) and max(flat, default=0) < 2**63:
        return _tensor(flat, np.int64, shape)
    if int not in types or dtype.is_floating_point:
        return _tensor(flat, np.float64, shape)
    # Integers beside floats, as in [2**63 - 1, "inf"]: float64 would round the integers.
    if side is None:
        return _tensor(list(map(read_integer, flat)), np.int64, shape)
    return _tensor([cast_number(x, dtype, side) for x in flat], np.int64, shape)


def _tensor(flat: list[Any], dtype: type, shape: Shape) -> Tensor:
    return torch.from_numpy(np.array(flat, dtype).reshape(shape))


def _flatten(rows: list[Any]) -> tuple[Shape, list[Any]]:
    shape = [len(rows)]
    while rows and isinstance(rows[0], list):
        shape.append(len(rows[0]))
        if len(shape) > MAX_DIMS:
            raise LoadError(f"an array has at most {MAX_DIMS} dims")
        for row in rows:
            if not isinstance(row, list) or len(row) != shape[-1]:
                raise LoadError(
                    f"the rows differ in length: {brief(rows[0])} and {brief(row)}; "
                    "give each as many values as the first"
                )
        rows = list(chain.from_iterable(rows))
    return tuple(shape), rows
