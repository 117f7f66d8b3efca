"""Tensor parameters: their roles, and how they are stored as small as they broadcast.

A stored parameter is a Python number or a tensor without leading dims of size 1. It is never
written to, so derived specs share it freely.
"""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, Literal, Self, overload

import numpy as np
import torch
from torch import Tensor
from typing_extensions import TypeVar

from tensorspecs.core.arrays import as_tensor, exactly
from tensorspecs.core.devices import HOST
from tensorspecs.core.dtypes import (
    Number,
    cast_bound,
    cast_number,
    integer_bound,
    round_inward,
    widen,
)
from tensorspecs.core.errors import SpecError
from tensorspecs.core.fields import REQUIRED, Field
from tensorspecs.core.masks import as_mask, unbroadcast
from tensorspecs.core.shape_ops import ShapeOp
from tensorspecs.core.shapes import Shape, concrete, expands_to

if TYPE_CHECKING:
    from tensorspecs.core.leaf import Leaf

#: What the parameter reads as: `Tensor`, or `Tensor | None` if it is optional.
T = TypeVar("T", bound=Tensor | None, default=Any)
#: A parameter as it is stored.
Compact = Number | Tensor
Role = Literal["lower", "upper", "sample", "mask", "int64"]

#: The roles that follow the samples' dtype, and the way in which each rounds to integers.
_SIDES = {"lower": -1, "sample": 0, "upper": 1}


class Param(Field, Generic[T]):
    """Declares a tensor of a kind, such as a bound or a mask, that broadcasts to the spec's shape.

    It follows moves, casts and shape operations, and is printed, compared and saved. As an
    attribute it reads at full shape; hooks read it with `_param`.

    Args:
        role: `"sample"` follows the samples' dtype, as do `"lower"` and `"upper"`, which round
            inward. `"mask"` is always bool and `"int64"` always int64.
        tail: Gives, for a spec, the trailing sizes that shape operations never touch. By default
            they are the spec's event dims.
        default: The value when none is given. `None` makes the parameter optional.
        compare: Whether the value counts for equality.

    Example:
        >>> import tensorspecs as ts
        >>> class Joint(ts.Unbounded):
        ...     rest = ts.Param("sample", default=0.0)
        >>> spec = Joint((3,))
        >>> spec.rest = [0.0, 0.5, 1.0]
        >>> spec[1:].double().rest
        tensor([0.5000, 1.0000], dtype=torch.float64)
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
        self.name = name
        self.slot = f"_stored_{name}"  # no method has this prefix, so any name will do

    @overload
    def __get__(self, spec: None, owner: type) -> Self: ...
    @overload
    def __get__(self, spec: "Leaf", owner: type) -> T: ...
    def __get__(self, spec: "Leaf | None", owner: type) -> Any:
        if spec is None:
            return self
        return spec._lend(self)

    def __set__(self, spec: "Leaf", value: Any) -> None:
        spec._assign(self, value)

    def dtype(self, spec: "Leaf") -> torch.dtype:
        """The dtype that the parameter has in the spec."""
        if self.side is not None:
            return spec.dtype
        if self.role == "mask":
            return torch.bool
        return torch.int64

    def shape(self, spec: "Leaf") -> Shape:
        """The full shape of the parameter in the spec."""
        if self.tail is None:
            return spec.shape
        return (*spec.shape[: len(spec.shape) - spec._event_dims], *self.tail(spec))

    def when_unset(self, spec: "Leaf") -> Number | None:
        """What an optional parameter reads as while it has no value."""
        return None

    def tensor(self, spec: "Leaf", value: Compact, device: torch.device) -> Tensor:
        """A stored value as a tensor on `device`."""
        if isinstance(value, Tensor):
            return value.to(device, self.dtype(spec))
        return torch.full((), value, dtype=self.dtype(spec), device=device)

    def read(self, value: Any) -> Any:
        if value is None and self.default is not None:
            raise TypeError(f"{self.name} must be a number or an array, got None")
        if value is None:
            return None
        if isinstance(value, (int, float)) and self.role != "mask":
            return _plain(value)
        if isinstance(value, Tensor) and value.requires_grad:
            return value.detach()
        if isinstance(value, np.ndarray) and 0 in value.strides and value.size:  # from broadcast_to
            small = value[tuple(slice(1 if stride == 0 else None) for stride in value.strides)]
            return as_tensor(small).expand(value.shape)
        return as_tensor(value)

    def check_edit(self, spec: "Leaf", value: Compact | None) -> None:
        """Raise if a value that a user assigned or wrote would have no effect."""

    def fit(self, spec: "Leaf", value: Compact | None) -> Compact | None:
        """What to store for a value of any dtype and size: a private, cast and compact copy."""
        if value is None:
            return None
        if not isinstance(value, Tensor):
            return self._number(value, self.dtype(spec))
        if self.role == "mask":
            return self._fit_mask(spec, as_mask(value))
        given = value.shape
        with torch.inference_mode(False):
            value = unbroadcast(value).to(HOST, copy=True)
            if self.side is None:
                value = exactly(value, torch.int64)
            else:
                value = cast_bound(value, spec.dtype, self.side)
            value = _squeeze_repeats(value)
        self._check_shape(given, value.shape, self.shape(spec))
        return _compact(value)

    def cast(self, spec: "Leaf", value: Compact | None) -> Compact | None:
        """`fit` without its checks, for compiled code."""
        dtype, inward = self.dtype(spec), self.side or 0
        if value is None:
            return None
        if isinstance(value, Tensor):
            return round_inward(value, dtype, inward)
        if dtype.is_floating_point:
            return float(value)
        return integer_bound(value, dtype, inward)

    def rebatch(self, spec: "Leaf", value: Tensor, op: ShapeOp) -> Compact | None:
        """The stored value after a shape operation on the spec."""
        absent = len(self.shape(spec)) - value.ndim
        if absent >= len(op.old):
            return value
        with torch.inference_mode(False):
            value = op.tensor(value[(None,) * absent])
        if any(new == -1 and size != 1 for new, size in zip(op.new, value.shape, strict=False)):
            raise SpecError(f"a dim cannot become dynamic while {self.name} varies along it")
        if self.role == "mask":
            return _strip(unbroadcast(value, keep=1), keep=1)
        return _compact(_squeeze_repeats(value))

    def same(self, a: Any, b: Any) -> bool:
        if isinstance(a, Tensor) != isinstance(b, Tensor):
            return False
        if not isinstance(a, Tensor):
            return bool(a == b)
        if a is b or a.is_meta or b.is_meta:  # a meta tensor has no values to compare
            return bool(a.is_meta == b.is_meta)
        return same_tensor(a, b)

    def _number(self, value: Number, dtype: torch.dtype) -> Number:
        if self.side is not None:
            return cast_number(value, dtype, self.side)
        if not (-(2**63) <= value < 2**63 and value == int(value)):
            raise SpecError(f"{self.name} must be an integer within int64, got {value}")
        return int(value)

    def _fit_mask(self, spec: "Leaf", mask: Tensor) -> Tensor:
        full = self.shape(spec)
        width = mask.shape[-1] if mask.ndim and full[-1] == -1 else full[-1]
        if mask.ndim > 1 and mask.numel() == width and width in (*mask.shape, math.prod(full)):
            mask = mask.reshape(width)  # a column, or a board where no dim can be the batch's
        given = mask.shape
        if not mask.is_contiguous():
            mask = unbroadcast(mask, keep=1)
        if given[-1:] != (width,):
            raise SpecError(
                f"{self.name} has shape {tuple(given)}, but its last dim must have one flag "
                f"for each of the {width} categories"
            )
        if given != full:
            self._check_shape(given, mask.shape, (*full[:-1], width))
        home = spec.device if mask.device == spec.device else HOST
        return _strip(mask, keep=1).to(home, copy=True)

    def _check_shape(self, given: Shape, compact: Shape, full: Shape) -> None:
        """A dynamic dim may be given at any length, provided that nothing varies along it."""
        pairs = zip(given[::-1], full[::-1], strict=False)
        fits = len(given) <= len(full) and all(n == -1 or size in (1, n) for size, n in pairs)
        if not (fits and expands_to(compact, concrete(full))):
            hint = "; it may not vary along a dynamic dim" if -1 in full else ""
            raise SpecError(
                f"{self.name} has shape {tuple(given)}, which does not broadcast to "
                f"{tuple(full)}{hint}"
            )


def same_tensor(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors are equal wherever both broadcast to."""
    a, b = (_strip(_squeeze_repeats(unbroadcast(x).to(HOST))) for x in (a, b))
    return a.shape == b.shape and torch.equal(widen(a), widen(b))


def _squeeze_repeats(x: Tensor) -> Tensor:
    """Shrink to size 1 every dim along which nothing changes."""
    original = x
    for dim in range(x.ndim):
        if x.shape[dim] > 1:
            first = x.narrow(dim, 0, 1)
            if torch.equal(widen(first).expand_as(x), widen(x)):
                x = first
    if x is original:
        return x
    return x.clone()


def _strip(x: Tensor, keep: int = 0) -> Tensor:
    """Drop leading dims of size 1, down to `keep` dims."""
    while x.ndim > keep and x.shape[0] == 1:
        x = x[0]
    return x


def _plain(number: Number) -> Number:
    """A built-in int or float, with no bool, no NumPy scalar and no negative zero."""
    if isinstance(number, float):
        return float(number) + 0.0
    return int(number)


def _compact(x: Tensor) -> Compact:
    if x.numel() == 1:
        return _plain(x.item())
    return _strip(x).contiguous()
