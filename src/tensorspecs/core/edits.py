"""Edits in place, which a leaf checks and applies at its next use.

Assigning to a field only records the value, so that related fields can be set in any order.
Reading a parameter lends a full-size copy, and writes to that copy are edits too.
"""

import math
import threading
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from tensorspecs.core.arrays import as_tensor
from tensorspecs.core.devices import HOST
from tensorspecs.core.dtypes import inexact, saturate
from tensorspecs.core.errors import DETACHED, SpecError
from tensorspecs.core.fields import Field
from tensorspecs.core.params import Param, same_tensor
from tensorspecs.core.shapes import concrete, expands_to
from tensorspecs.core.tracing import is_tracing

if TYPE_CHECKING:
    from tensorspecs.core.leaf import Leaf

L = TypeVar("L", bound="Leaf")

#: Up to this many bytes, a copy is compared with a snapshot of itself, which is quickest.
_SNAPSHOT_BYTES = 4096
# Threads that only read a spec can each be the first to find its edits.
_APPLYING = threading.RLock()


class WritableCopy:
    """A copy of a parameter that is handed to a user, who may write to it.

    Writes through NumPy or `.data` leave no trace in torch, so on the host the contents are
    compared. On an accelerator that would wait for the device, so torch's count of writes serves.

    Args:
        tensor: The copy.
        original: Its present contents, as small as they broadcast.
    """

    def __init__(self, tensor: Tensor, original: Tensor) -> None:
        self.tensor = tensor
        self._version = tensor._version
        self._contents = self._snapshot = None
        if tensor.is_cpu:
            self._address, self._contents = tensor.data_ptr(), _bits(tensor)
            self._stored, self._original = original, _bits(original)
            if tensor.nbytes <= _SNAPSHOT_BYTES and tensor.is_contiguous():
                self._snapshot, self._buffer = self._contents.tobytes(), self._contents.data

    def is_written(self) -> bool:
        """Whether the contents have changed."""
        if self._contents is None:
            return self._version != self.tensor._version
        if self._address != self.tensor.data_ptr():
            return True
        if self._snapshot is not None:
            return not self._snapshot.startswith(self._buffer)  # a memcmp
        if (self._contents == self._original).all():
            return False
        # A negative zero is stored as zero, so bits that differ may be the same number.
        return not same_tensor(self.tensor.detach(), self._stored)


def _bits(x: Tensor) -> np.ndarray[Any, Any]:
    """A view of the tensor as integers, in which a NaN equals itself."""
    integer = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[x.dtype.itemsize]
    return x.detach().view(integer).numpy()


class Edits:
    """What has been assigned to one leaf since its last use, and the copies that it has lent."""

    def __init__(self) -> None:
        self.copies: dict[str, WritableCopy] = {}
        #: The fields that hold a value just as it was assigned.
        self.assigned: set[str] = set()
        #: Whether the leaf's state has yet to be checked.
        self.unchecked = False
        #: Copies that were read through a stack, to which a write would be lost.
        self.guarded: dict[str, WritableCopy] = {}

    def guard(self, copy: WritableCopy | None, name: str) -> None:
        """Raise at the next use if this copy has been written to. It replaces the previous one."""
        self._check_guarded()
        if copy is not None:
            self.guarded[name] = copy

    def _check_guarded(self) -> None:
        for name, copy in tuple(self.guarded.items()):
            if copy.is_written():
                del self.guarded[name]
                raise SpecError(f"{name} was written to, but {DETACHED}")

    def are_pending(self) -> bool:
        """Whether there is anything to apply."""
        if self.guarded:
            self._check_guarded()
        if self.unchecked:
            return True
        for copy in tuple(self.copies.values()):  # noqa: SIM110  (this runs at every step)
            if copy.is_written():
                return True
        return False

    def assign(self, leaf: "Leaf", field: Field, value: Any) -> None:
        """Record a new value of a field."""
        if isinstance(field, Param):
            field.check_edit(leaf, value)
        if isinstance(field, Param) and isinstance(value, Tensor):
            with torch.inference_mode(False):
                value = _private_copy(value, field.dtype(leaf))
        leaf.__dict__[field.slot] = value
        self.copies.pop(field.name, None)
        self.assigned.add(field.name)
        self.unchecked = True

    def lend(self, leaf: "Leaf", param: Param[Any]) -> Tensor | None:
        """The parameter at full shape. An assigned tensor reads back as it is until it is used."""
        copy = self.copies.get(param.name)
        if copy is not None:
            if self._is_raw_tensor(leaf, param) or _suits(copy, leaf, param):
                return copy.tensor
            if copy.is_written():  # before the shape, the dtype or the device changed
                leaf.__dict__[param.slot] = copy.tensor.detach().clone()
                self.unchecked = True
        value = _value(leaf, param)
        if value is None:
            return None
        with torch.inference_mode(False):
            if self._is_raw_tensor(leaf, param):
                original = full = value
            else:
                original = self._readable(leaf, param, value)
                full = _at_full_shape(original, leaf, param)
            tensor = full.clone(memory_format=torch.contiguous_format)
        if not is_tracing():
            self.copies[param.name] = WritableCopy(tensor, original)
        return tensor  # type: ignore[no-any-return]

    def _is_raw_tensor(self, leaf: "Leaf", param: Param[Any]) -> bool:
        return param.name in self.assigned and isinstance(getattr(leaf, param.slot), Tensor)

    def _readable(self, leaf: "Leaf", param: Param[Any], value: Any) -> Tensor:
        """The value on the leaf's device, and in its dtype unless that would alter an edit."""
        if not self.unchecked:
            return param.tensor(leaf, value, leaf.device)
        try:
            fitted = param.fit(leaf, value)
        except ValueError:
            fitted = None
        # A fraction may have been assigned ahead of the floating dtype that will hold it.
        may_round = param.name in self.assigned and not leaf.dtype.is_floating_point
        if fitted is None or (may_round and not param.same(fitted, value)):
            return as_tensor(value).to(leaf.device)
        return param.tensor(leaf, fitted, leaf.device)

    def checked_copy(self, leaf: L, without: str = "") -> L:
        """A copy of the leaf with the edits applied, and without one optional parameter."""
        result = leaf._unedited_copy()
        for param in leaf._params:
            copy = self.copies.get(param.name)
            if param.name == without:
                result.__dict__[param.slot] = None
            elif copy is not None and copy.is_written():
                shape, full = copy.tensor.shape, param.shape(leaf)
                will_grow = expands_to(shape, full) and math.prod(shape) < math.prod(full)
                if will_grow and self._is_raw_tensor(leaf, param):
                    raise SpecError(
                        f"an item of {param.name} was written while it had the shape "
                        f"{tuple(shape)}, so the write would be broadcast; "
                        f"assign {param.name} again"
                    )
                param.check_edit(leaf, copy.tensor)
                result.__dict__[param.slot] = copy.tensor.detach()
        result._complete()
        return result

    def unchecked_copy(self, leaf: L) -> L:
        """`checked_copy` for compiled code, which can cast the values but not look at them."""
        result = leaf._unedited_copy()
        for param in leaf._params:
            copy = self.copies.get(param.name)
            value = getattr(leaf, param.slot) if copy is None else copy.tensor
            result.__dict__[param.slot] = param.cast(leaf, value)
        return result

    def apply(self, leaf: "Leaf") -> None:
        """Make the edits the leaf's state, which replaces its cache. Copies that fit stay live."""
        with _APPLYING:
            leaf.__dict__.update(self.checked_copy(leaf).__dict__, _edits=self)
            for param in leaf._params:
                copy, value = self.copies.get(param.name), _value(leaf, param)
                if copy is not None and value is not None and _suits(copy, leaf, param):
                    # A mask on an accelerator stays there: such a copy compares no contents.
                    home = value.device if isinstance(value, Tensor) else HOST
                    self.copies[param.name] = WritableCopy(
                        copy.tensor, param.tensor(leaf, value, home)
                    )
                else:
                    self.copies.pop(param.name, None)
            self.assigned.clear()
            self.unchecked = False
            if not (self.copies or self.guarded):
                leaf.__dict__["_edits"] = None


def _value(leaf: "Leaf", param: Param[Any]) -> Any:
    """What the parameter reads as, before it is brought to full shape."""
    value = getattr(leaf, param.slot)
    if value is None:
        return param.when_unset(leaf)
    return value


def _suits(copy: WritableCopy, leaf: "Leaf", param: Param[Any]) -> bool:
    """Whether the copy still has the parameter's shape, dtype and device."""
    wanted = concrete(param.shape(leaf)), param.dtype(leaf), leaf.device
    return (copy.tensor.shape, copy.tensor.dtype, copy.tensor.device) == wanted


def _at_full_shape(x: Tensor, leaf: "Leaf", param: Param[Any]) -> Tensor:
    full = concrete(param.shape(leaf))
    if param.role == "mask":  # which may be all that knows the number of categories
        full = (*full[:-1], x.shape[-1])
    if expands_to(x.shape, full):  # it may not, until a related field is assigned too
        return x.expand(full)
    return x


def _private_copy(x: Tensor, dtype: torch.dtype) -> Tensor:
    """A copy of an assigned tensor, in `dtype` if that changes no value and allows fractions."""
    if dtype.is_floating_point and not (x.is_floating_point() or x.is_meta):
        cast = saturate(x, dtype)
        if not inexact(x, cast).any():
            return cast
    return x.clone(memory_format=torch.contiguous_format)
