"""Specs with a dtype, a device and tensor parameters, and how users may edit them in place.

A setter only records, and reading a parameter lends a copy. At the next use, `_current` takes in
all that was assigned or written, and checks it as a constructor would.
"""

import math
import threading
from collections.abc import Callable
from typing import Any, ClassVar, Self, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_compiling

from tensorspecs.core.arrays import as_tensor
from tensorspecs.core.devices import HOST, as_device, dtype_on
from tensorspecs.core.dtypes import as_dtype, inexact, saturate
from tensorspecs.core.edits import Edits, Loan
from tensorspecs.core.errors import SpecError
from tensorspecs.core.fields import Field, Static
from tensorspecs.core.params import Param
from tensorspecs.core.registry import VARIANTS
from tensorspecs.core.reshaping import Reshaping
from tensorspecs.core.shapes import Shape, concrete, expands_to
from tensorspecs.core.spec import TensorSpec

T = TypeVar("T")

#: The key under which a leaf caches its quick test of membership.
SHORTCUT = "is_in"
# Threads that only read a spec can each be the first to find its edits.
_TAKING_IN = threading.RLock()


class Parametric(TensorSpec):
    """The state of a spec of one tensor."""

    dtype = Static[torch.dtype](as_dtype)
    device = Static[torch.device](as_device)

    _params: ClassVar[tuple[Param[Any], ...]] = ()
    _transient: ClassVar[tuple[str, ...]] = ("_edits", "_cache")
    _edits: Edits | None
    #: What has been worked out from the state, or copied to a device. An edit empties it.
    _cache: dict[Any, Any]

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls._params = tuple(field for field in cls._fields.values() if isinstance(field, Param))

    def _complete(self) -> None:
        self.__dict__.update(_edits=None, _cache={})
        self._follow_dtype()
        if len(self.shape) < self._event_dims:
            raise SpecError(f"the shape {tuple(self.shape)} needs a last dim to hold one value")
        for param in self._params:
            self.__dict__[param.slot] = param.fit(self, self.__dict__[param.slot])
        self._validate()

    def _summarise(self) -> None:
        """Note plain facts about reshaped parameters, which compiled code cannot read off them."""

    def _follow_dtype(self) -> None:
        state = self.__dict__
        state["dtype"] = dtype = dtype_on(state["device"], state["dtype"])
        variants = VARIANTS.get(type(self))
        if variants is not None and variants[dtype.is_floating_point] is not type(self):
            object.__setattr__(self, "__class__", variants[dtype.is_floating_point])

    # The two primitives

    def _copy(self) -> Self:
        return (self if self._edits is None else self._current())._bare_copy()

    def _bare_copy(self) -> Self:
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__, _edits=None, _cache={})
        return twin

    def _is_at(self, device: torch.device | None, dtype: torch.dtype | None, floats: bool) -> bool:
        keeps_dtype = dtype in (None, self.dtype) or (floats and not self.dtype.is_floating_point)
        return keeps_dtype and device in (None, self.device)

    def _convert(
        self, device: torch.device | None, dtype: torch.dtype | None, floats: bool
    ) -> Self:
        twin = self._copy()
        state = twin.__dict__
        if device is not None:
            state["device"] = device
        if dtype is not None and (not floats or self.dtype.is_floating_point):
            state["dtype"] = dtype
        twin._follow_dtype()
        cast = twin.dtype is not self.dtype
        for param in self._params:
            value = state[param.slot]
            if cast and param.side is not None:
                state[param.slot] = param.fit(twin, value)
            elif isinstance(value, Tensor) and value.device != twin.device:
                state[param.slot] = value.to(HOST)
        if cast:
            twin._validate()
        return twin

    def _rebatch(self, op: Reshaping) -> Self:
        twin = super()._rebatch(op)
        if op.old:
            state = twin.__dict__
            for param in self._params:
                if isinstance(state[param.slot], Tensor):
                    state[param.slot] = param.rebatch(self, state[param.slot], op)
            twin._summarise()
        return twin

    def _become(self, other: Self) -> None:
        super()._become(other)
        self._touch()

    # Parameters for value code

    def _param(self, name: str, device: torch.device) -> Tensor:
        """A parameter as a tensor on `device`, as small as it broadcasts. Do not write to it."""
        value = getattr(self, f"_{name}")
        if isinstance(value, Tensor) and value.device == device:
            return value
        if not is_compiling():
            copies = self._cache.setdefault(name, {})
            if device not in copies:
                with torch.inference_mode(False):
                    copies[device] = self._tensor(name, value, device)
            return copies[device]  # type: ignore[no-any-return]
        # Looking into the cache ties compiled code to its contents, so only do it to save a copy.
        if device != HOST and isinstance(value, Tensor) and device in self._cache.get(name, ()):
            return self._cache[name][device]  # type: ignore[no-any-return]
        return self._tensor(name, value, device)

    def _tensor(self, name: str, value: Any, device: torch.device) -> Tensor:
        dtype = self._fields[name].dtype(self)  # type: ignore[attr-defined]
        if isinstance(value, Tensor):
            return value.to(device, dtype)
        return torch.full((), value, dtype=dtype, device=device)

    def _derived(
        self, make: Callable[[Self, torch.device], T], device: torch.device, param: str = ""
    ) -> T:
        """`make(self, device)`, worked out once. If it reads a mask, name that as `param`."""
        if is_compiling():
            return make(self, device)
        try:
            return self._cache[param][make, device]  # type: ignore[no-any-return]
        except KeyError:
            with torch.inference_mode(False):
                made = make(self, device)
            self._cache.setdefault(param, {})[make, device] = made
            return made

    # Edits in place

    def _touch(self) -> Edits:
        """Note that a setter has run."""
        edits = self.__dict__["_edits"] = self._edits or Edits()
        edits.assigned = True
        return edits

    def _assign(self, field: Field, value: Any) -> None:
        value = field.read(value)
        edits = self._touch()
        if isinstance(field, Param) and isinstance(value, Tensor):
            with torch.inference_mode(False):
                edits.loans[field.name] = Loan(_owned(value, field.dtype(self)), True)
        else:
            edits.loans.pop(field.name, None)
            edits.numbers.add(field.name)
            self.__dict__[field.slot] = value
            self._follow_dtype()

    def _keep(self, name: str, value: Any) -> None:
        """Replace a parameter by a fitted value, and drop what was derived from it."""
        edits = self._edits
        if edits is not None:
            edits.loans.pop(name, None)
            if not (edits.loans or edits.assigned):
                object.__setattr__(self, "_edits", None)
        object.__setattr__(self, f"_{name}", value)
        if is_compiling() and self.device == HOST:  # a look inside would tie the code to the cache
            object.__setattr__(self, "_cache", {})
        else:
            self._cache.pop(name, None)
            self._cache.pop(SHORTCUT, None)

    def _lend(self, param: Param[Any], default: Any = None) -> Tensor | None:
        """The parameter at full shape, in a copy whose changes the spec will take in.

        Between a setter and the next use, an assigned tensor reads back in its own shape.
        """
        edits = self._edits
        loan = None if edits is None else edits.loans.get(param.name)
        if loan is not None and (loan.assigned or self._suits(param, loan)):
            loan.out = True
            return loan.tensor
        if loan is not None and loan.written():  # for a shape, dtype or device that has changed
            self.__dict__[param.slot] = loan.tensor.detach().clone()
            self._touch()
        value = getattr(self, param.slot)
        if value is None and default is None:
            return None
        with torch.inference_mode(False):
            small = self._as_recorded(param, default if value is None else value)
            full = concrete(param.shape(self))
            if param.role == "mask":
                full = (*full[:-1], small.shape[-1])
            if expands_to(small.shape, full):  # it may not, between two setters
                small = small.expand(full)
            tensor = small.clone(memory_format=torch.contiguous_format)
        if not is_compiling():
            edits = self.__dict__["_edits"] = edits or Edits()
            edits.loans[param.name] = Loan(tensor, False)
        return tensor

    def _as_recorded(self, param: Param[Any], value: Any) -> Tensor:
        """A parameter on the spec's device, in its dtype unless that would alter an assignment."""
        edits = self._edits
        if edits is None or not edits.assigned:
            return self._tensor(param.name, value, self.device)
        try:
            fitted = param.fit(self, value)
        except ValueError:
            fitted = None
        rounded = (
            param.name in edits.numbers
            and not self.dtype.is_floating_point
            and not param.same(fitted, value)
        )
        if fitted is None or rounded:
            return as_tensor(value).to(self.device)
        return self._tensor(param.name, fitted, self.device)

    def _suits(self, param: Param[Any], loan: Loan) -> bool:
        x = loan.tensor
        own = (concrete(param.shape(self)), param.dtype(self), self.device)
        return (x.shape, x.dtype, x.device) == own

    def _current(self) -> Self:
        edits = self._edits
        if edits is None:
            return self
        if is_compiling():  # values cannot be checked here, only cast
            twin = self._bare_copy()
            for param in self._params:
                loan = edits.loans.get(param.name)
                value = getattr(self, param.slot) if loan is None else loan.tensor
                twin.__dict__[param.slot] = param.cast(self, value)
            return twin
        if edits.pending():
            with _TAKING_IN:
                self._take_in(edits)
        return self

    def _take_in(self, edits: Edits) -> None:
        self.__dict__.update(self._with_edits(edits).__dict__, _edits=edits)
        for param in self._params:
            loan = edits.loans.get(param.name)
            if loan is not None and loan.out and self._suits(param, loan):
                loan.mark()
                loan.assigned = False
            else:
                edits.loans.pop(param.name, None)
        edits.numbers.clear()
        edits.assigned = False
        if not edits.loans:
            self.__dict__["_edits"] = None

    def _with_edits(self, edits: Edits, without: str = "") -> Self:
        """A copy that has taken in the edits, and lacks the optional parameter `without`."""
        twin = self._bare_copy()
        for param in self._params:
            loan = edits.loans.get(param.name)
            if param.name == without:
                twin.__dict__[param.slot] = None
            elif loan is not None and loan.changed():
                if (
                    loan.written()
                    and loan.assigned
                    and _smears(loan.tensor.shape, param.shape(self))
                ):
                    raise SpecError(
                        f"an item of {param.name} was written while it had the shape "
                        f"{tuple(loan.tensor.shape)}, so the write would be broadcast; "
                        f"assign {param.name} again"
                    )
                twin.__dict__[param.slot] = loan.tensor.detach()
        twin._complete()
        return twin

    def _printable(self) -> Self:
        try:
            return self if self._edits is None else self._with_edits(self._edits)
        except (ValueError, TypeError):
            return self


def _owned(x: Tensor, dtype: torch.dtype) -> Tensor:
    """A copy of an assigned tensor, in `dtype` if that changes no value and allows fractions."""
    if dtype.is_floating_point and not x.is_floating_point():
        cast = saturate(x, dtype)
        x = x if x.is_meta or inexact(x, cast).any() else cast
    return x.clone(memory_format=torch.contiguous_format)


def _smears(small: Shape, full: Shape) -> bool:
    return expands_to(small, full) and math.prod(small) < math.prod(full)
