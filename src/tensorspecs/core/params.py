"""Tensor parameters: their roles, and how they are kept as small as they broadcast.

A kept parameter is a Python number or a tensor without leading dims of size 1. It is never
written to, so derived specs share it freely.
"""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, Literal, Self, TypeVar, overload

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_compiling

from tensorspecs.core.arrays import as_tensor, exactly
from tensorspecs.core.devices import HOST
from tensorspecs.core.dtypes import (
    Number,
    cast_bound,
    cast_number,
    round_inward,
    whole_bound,
    widen,
)
from tensorspecs.core.errors import SpecError, refuse_any
from tensorspecs.core.fields import REQUIRED, Field
from tensorspecs.core.reshaping import Reshaping
from tensorspecs.core.shapes import Shape, concrete, expands_to

if TYPE_CHECKING:
    from tensorspecs.core.parametric import Parametric

T = TypeVar("T", bound=Tensor | None)
Kept = Number | Tensor
Role = Literal["lower", "upper", "sample", "mask", "int64"]

#: The roles that follow the samples' dtype, and the way in which each rounds to whole numbers.
_SIDES = {"lower": -1, "sample": 0, "upper": 1}


class Param(Field, Generic[T]):
    """A tensor that broadcasts over the batch dims. As an attribute it reads at full shape.

    Args:
        role: `"sample"` follows the samples' dtype, as do `"lower"` and `"upper"`, which round
            inward. `"mask"` is always bool and `"int64"` always int64.
        tail: Gives, for a spec, the trailing sizes that shape operations never touch. By default
            they are the spec's event dims.
        default: The value when none is given. `None` makes the parameter optional.
        compare: Whether the value counts for equality.
    """

    def __init__(
        self,
        role: Role,
        *,
        tail: Callable[[Any], Shape] | None = None,
        default: Any = REQUIRED,
        compare: bool = True,
    ) -> None:
        super().__init__(default, compare)
        self.role = role
        self.tail = tail
        self.side = _SIDES.get(role)

    def __set_name__(self, owner: type, name: str) -> None:
        self.name, self.slot = name, f"_{name}"

    @overload
    def __get__(self, spec: None, owner: type) -> Self: ...
    @overload
    def __get__(self, spec: "Parametric", owner: type) -> T: ...
    def __get__(self, spec: "Parametric | None", owner: type) -> Any:
        return self if spec is None else spec._lend(self)

    def __set__(self, spec: "Parametric", value: Any) -> None:
        spec._assign(self, value)

    def dtype(self, spec: "Parametric") -> torch.dtype:
        """The dtype that the parameter has in the spec."""
        if self.side is not None:
            return spec.dtype
        return torch.bool if self.role == "mask" else torch.int64

    def shape(self, spec: "Parametric") -> Shape:
        """The full shape of the parameter in the spec."""
        if self.tail is None:
            return spec.shape
        return (*spec.shape[: len(spec.shape) - spec._event_dims], *self.tail(spec))

    def read(self, value: Any) -> Any:
        if value is None and self.default is not None:
            raise TypeError(f"{self.name} must be a number or an array, got None")
        if value is None or (isinstance(value, int | float) and self.role != "mask"):
            return value if value is None else _plain(value)
        if isinstance(value, Tensor) and value.requires_grad:
            return value.detach()
        if isinstance(value, np.ndarray) and 0 in value.strides and value.size:  # from broadcast_to
            small = value[tuple(slice(1 if stride == 0 else None) for stride in value.strides)]
            return as_tensor(small).expand(value.shape)
        return as_tensor(value)

    def fit(self, spec: "Parametric", value: Kept | None) -> Kept | None:
        """What to keep for a value of any dtype and size: a private, cast and compact copy."""
        if value is None:
            return None
        if not isinstance(value, Tensor):
            return self._number(value, self.dtype(spec))
        if self.role == "mask":
            return self._fit_mask(spec, as_mask(value))
        given = value.shape
        with torch.inference_mode(False):
            value = _unbroadcast(value).to(HOST, copy=True)
            if self.side is None:
                value = exactly(value, torch.int64)
            else:
                value = cast_bound(value, spec.dtype, self.side)
            kept = _squeeze_repeats(value)
        self._check_shape(spec, given, kept.shape)
        return _lean(kept)

    def cast(self, spec: "Parametric", value: Kept | None) -> Kept | None:
        """`fit` without its checks, for compiled code."""
        dtype, inward = self.dtype(spec), self.side or 0
        if isinstance(value, Tensor):
            return value if value.dtype is dtype else round_inward(value, dtype, inward)
        if value is None or dtype.is_floating_point:
            return value if value is None else float(value)
        return whole_bound(value, dtype, inward)

    def rebatch(self, spec: "Parametric", value: Tensor, op: Reshaping) -> Kept | None:
        """The kept value after a shape operation on the spec."""
        absent = len(self.shape(spec)) - value.ndim
        if absent >= len(op.old):
            return value
        with torch.inference_mode(False):
            value = op.tensor(value[(None,) * absent])
        if any(n == -1 and own != 1 for n, own in zip(op.new, value.shape, strict=False)):
            raise SpecError(f"a dim cannot become dynamic while {self.name} varies along it")
        if self.role == "mask":
            return _strip(_unbroadcast(value, keep=1), keep=1)
        return _lean(_squeeze_repeats(value))

    def same(self, a: Any, b: Any) -> bool:
        if not isinstance(a, Tensor) or not isinstance(b, Tensor):
            return not isinstance(a, Tensor) and not isinstance(b, Tensor) and a == b
        if a is b or a.is_meta or b.is_meta:  # a meta tensor has no values to compare
            return a.is_meta == b.is_meta
        return same_tensor(a, b)

    def _number(self, value: Number, dtype: torch.dtype) -> Number:
        if self.side is not None:
            return cast_number(value, dtype, self.side)
        if not (-(2**63) <= value < 2**63 and value == int(value)):
            raise SpecError(f"{self.name} must be whole and within int64, got {value}")
        return int(value)

    def _fit_mask(self, spec: "Parametric", mask: Tensor) -> Tensor:
        full = self.shape(spec)
        width = mask.shape[-1] if mask.ndim and full[-1] == -1 else full[-1]
        if mask.ndim > 1 and mask.numel() == width and width in (*mask.shape, math.prod(full)):
            mask = mask.reshape(width)  # a column, or a board where no dim can be the batch's
        given = mask.shape
        if not mask.is_contiguous():
            mask = _unbroadcast(mask, keep=1)
        if given[-1:] != (width,):
            raise SpecError(
                f"{self.name} has shape {tuple(given)}, but its last dim must have one flag "
                f"for each of the {width} categories"
            )
        if given != full:
            self._check_shape(spec, (*given[:-1], 1), (*mask.shape[:-1], 1), given)
        return _strip(mask, keep=1).to(
            spec.device if mask.device == spec.device else HOST, copy=True
        )

    def _check_shape(
        self, spec: "Parametric", given: Shape, kept: Shape, shown: Shape | None = None
    ) -> None:
        full = self.shape(spec)
        dynamic = [1 if n == -1 else size for size, n in zip(given[::-1], full[::-1], strict=False)]
        fixed = (*given[: len(given) - len(dynamic)], *dynamic[::-1])
        if not (expands_to(fixed, concrete(full)) and expands_to(kept, concrete(full))):
            raise SpecError(
                f"{self.name} has shape {tuple(shown or given)}, which does not broadcast to "
                f"{tuple(full)}" + ("; it may not vary along a dynamic dim" if -1 in full else "")
            )


def as_mask(mask: Any) -> Tensor:
    """A bool tensor from bools or from zeros and ones."""
    given = mask if isinstance(mask, Tensor) else as_tensor(mask)
    if given.dtype is torch.bool:
        return given
    flags = given.bool()
    if given.is_cpu and not is_compiling():  # elsewhere the check would wait for the device
        refuse_any(flags.to(given.dtype) != given, "a mask holds 0 or 1, but not its element{}")
    return flags


def same_tensor(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors are equal wherever both broadcast to."""
    a, b = (_strip(_squeeze_repeats(_unbroadcast(x).to(HOST))) for x in (a, b))
    return a.shape == b.shape and torch.equal(widen(a), widen(b))


def _unbroadcast(x: Tensor, keep: int = 0) -> Tensor:
    """Undo `expand`, except in the last `keep` dims."""
    for dim in range(x.ndim - keep):
        if x.stride(dim) == 0 and x.shape[dim] > 1:
            x = x.narrow(dim, 0, 1)
    return x


def _squeeze_repeats(x: Tensor) -> Tensor:
    """Shrink to size 1 every dim along which nothing changes."""
    whole = x
    for dim in range(x.ndim):
        if x.shape[dim] > 1:
            first = x.narrow(dim, 0, 1)
            x = first if torch.equal(widen(first).expand_as(x), widen(x)) else x
    return x if x is whole else x.clone()


def _strip(x: Tensor, keep: int = 0) -> Tensor:
    while x.ndim > keep and x.shape[0] == 1:
        x = x[0]
    return x


def _plain(number: Number) -> Number:
    """A built-in int or float, with no bool, no NumPy scalar and no negative zero."""
    return float(number) + 0.0 if isinstance(number, float) else int(number)


def _lean(x: Tensor) -> Kept:
    return _plain(x.item()) if x.numel() == 1 else _strip(x).contiguous()
