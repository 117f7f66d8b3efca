"""The base class of the kinds that describe one tensor."""

from abc import abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, NoReturn, Self

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_compiling

from tensorspecs.core.arrays import AS_NUMPY, as_array, as_tensor, exactly, fitted
from tensorspecs.core.devices import HOST, DeviceLike
from tensorspecs.core.dtypes import RANGES, dtype_name, inexact, saturate, widen
from tensorspecs.core.errors import SpecError
from tensorspecs.core.parametric import SHORTCUT, Parametric
from tensorspecs.core.printing import kind_of
from tensorspecs.core.report import Fault, Finding
from tensorspecs.core.shapes import Shape, ShapeLike, as_lead, concrete, ends_with


class Leaf(Parametric):
    """A spec of one tensor, and the class from which to derive a kind of your own.

    A kind declares its state with `Static` and `Param`, sets `event_dims`, and writes `_rand`,
    `_faults` and `_project`; `_validate` can refuse impossible state. Moves, casts, shape
    operations, equality, printing and saving follow from the declaration.

    Args:
        shape: The shape of a sample.
        device: Where samples are made, by default torch's default device.
        dtype: The dtype of a sample, by default torch's default dtype.
        **fields: The value of each declared field.
    """

    def __init__(
        self,
        shape: ShapeLike,
        device: DeviceLike | None = None,
        dtype: torch.dtype | None = None,
        **fields: Any,
    ) -> None:
        device = torch.get_default_device() if device is None else device
        dtype = torch.get_default_dtype() if dtype is None else dtype
        self._declare({"shape": shape, "device": device, "dtype": dtype, **fields})

    # What a kind writes

    @abstractmethod
    def _rand(self, size: Shape, generator: torch.Generator | None) -> Tensor:
        """A member of shape `size`, which is the spec's shape behind any leading dims."""

    @abstractmethod
    def _faults(self, x: Tensor) -> Iterable[Fault]:
        """The rules for a tensor of the right shape. Bools, uint16 and uint32 come as int64."""

    @abstractmethod
    def _project(self, x: Tensor) -> Tensor:
        """The nearest member, in the spec's dtype, to a tensor of the right shape and any dtype."""

    def _shortcut(self) -> Callable[[Tensor], bool] | None:
        """A quicker equal of `_faults` for host tensors of the right dtype and shape, if any."""
        return None

    # What follows

    @property
    def domain(self) -> str:
        return "continuous" if self.dtype.is_floating_point else "discrete"

    def _size(self, shape: ShapeLike | None) -> Shape:
        own = self.shape if -1 not in self.shape else concrete(self.shape)
        return own if shape is None else (*as_lead(shape), *own)

    def rand(
        self,
        shape: ShapeLike | None = None,
        mask: Any = None,
        generator: torch.Generator | None = None,
        fallback: Any = None,
    ) -> Tensor:
        if mask is not None:
            self._refuse_mask()
        spec = self if self._edits is None else self._current()
        return spec._rand(spec._size(shape), generator)

    def zero(self, shape: ShapeLike | None = None) -> Tensor:
        return torch.zeros(size=self._size(shape), dtype=self.dtype, device=self.device)

    def one(self, shape: ShapeLike | None = None) -> Tensor:
        return torch.ones(size=self._size(shape), dtype=self.dtype, device=self.device)

    def is_in(self, val: Any, mask: Any = None) -> bool:
        if mask is None and type(val) is Tensor and not is_compiling():
            if self._edits is not None:
                self._current()
            try:
                quick = self._cache[SHORTCUT]
            except KeyError:
                quick = self._cache[SHORTCUT] = self._shortcut()
            if quick is not None and val.dtype is self.dtype and val.is_cpu:
                try:
                    shape = val.shape
                    return (shape == self.shape or ends_with(shape, self.shape)) and quick(val)
                except (RuntimeError, TypeError, BufferError):
                    pass  # empty, nested and sparse tensors go the plain way
        return super().is_in(val, mask)

    def _inspect(self, val: Any, mask: Any, strict: bool) -> list[Finding]:
        spec = self._current()
        if not isinstance(val, Tensor):
            return [Finding(Fault(None, f"is a {type(val).__name__}, not a tensor"))]
        if val.is_nested:
            return spec._inspect_rows(val, mask, strict)
        if val.layout != torch.strided:
            return [Finding(Fault(None, "is a sparse tensor, not a dense one"))]
        faults = []
        if val.dtype is not spec.dtype:
            names = f"{dtype_name(val.dtype)}, not {dtype_name(spec.dtype)}"
            faults.append(Fault(None, f"has dtype {names}"))
        if not ends_with(val.shape, spec.shape):
            shapes = f"{tuple(val.shape)}, which does not end in {tuple(spec.shape)}"
            faults.append(Fault(None, f"has shape {shapes}"))
        elif val.dtype is spec.dtype:
            faults += spec._rules(widen(val), mask, strict)
        elif val.dtype in RANGES or val.dtype is torch.uint64:
            faults += spec._foreign_rules(val, mask, strict)
        return [Finding(fault, val) for fault in faults]

    def _foreign_rules(self, val: Tensor, mask: Any, strict: bool) -> list[Fault]:
        """The rules for the values of a tensor of another dtype."""
        given = val.view(torch.int64) if val.dtype is torch.uint64 else val
        x = saturate(given, self.dtype)
        lost = inexact(given, x) if given is val else inexact(given, x) | (given < 0)
        # Values that do not fit have been moved, so the other rules do not speak of them.
        others = [_except(fault, lost) for fault in self._rules(widen(x), mask, strict)]
        return [Fault(lost, f"does not fit {dtype_name(self.dtype)}"), *others]

    def _rows(self, nested: Tensor, mask: Any) -> list[tuple[Self, Tensor, Any]]:
        """The spec, the value and the mask of each row of a nested tensor."""
        rows, own = nested.unbind(), nested.ndim == self.ndim
        if own and (self.shape[0] not in (-1, len(rows)) or self.ndim <= self._event_dims):
            raise SpecError(f"has {len(rows)} rows, but the shape is {tuple(self.shape)}")
        masks = [mask] * len(rows)
        if mask is not None and as_tensor(mask).ndim == nested.ndim - self.ndim + self._mask_ndim:
            masks = list(as_tensor(mask).expand(len(rows), *as_tensor(mask).shape[1:]))
        return [(self[i] if own else self, row, masks[i]) for i, row in enumerate(rows)]

    def _inspect_rows(self, nested: Tensor, mask: Any, strict: bool) -> list[Finding]:
        try:
            rows = self._rows(nested, mask)
        except SpecError as error:
            return [Finding(Fault(None, str(error)))]
        return [
            finding._replace(stacks=((0, i, len(rows)),))
            for i, (spec, row, own) in enumerate(rows)
            for finding in spec._inspect(row, own, strict)
        ]

    def _rules(self, x: Tensor, mask: Any, strict: bool) -> list[Fault]:
        if mask is not None:
            self._refuse_mask()
        return list(self._faults(x))

    def _extent(self, val: Any) -> Shape | None:
        if not isinstance(val, Tensor):
            return None
        return (val.size(0), *[-1] * (val.ndim - 1)) if val.is_nested else val.shape

    def project(self, val: Any, mask: Any = None, fallback: Any = None) -> Tensor:
        spec = self if self._edits is None else self._current()
        x = val if type(val) is Tensor and val.dtype is spec.dtype else as_tensor(val)
        if x.is_nested:
            rows = [own.project(row, m, fallback) for own, row, m in spec._rows(x, mask)]
            return torch.nested.as_nested_tensor(rows, layout=x.layout)
        if not ends_with(x.shape, spec.shape):
            raise SpecError(
                f"cannot project a value of shape {tuple(x.shape)}, "
                f"which does not end in {tuple(spec.shape)}"
            )
        return spec._project_masked(x, mask, fallback)

    def _project_masked(self, x: Tensor, mask: Any, fallback: Any) -> Tensor:
        if mask is not None:
            self._refuse_mask()
        return self._project(x)

    def encode(self, val: Any, *, ignore_device: bool = False, batch_dims: int = 0) -> Tensor:
        if type(val) is np.ndarray:
            usual = val.dtype is AS_NUMPY.get(self.dtype) and val.shape == self.shape
            if usual and not batch_dims and val.flags.carray and self.device == HOST:
                try:
                    return torch.from_numpy(val)
                except ValueError:  # a reversed dim of size 1 counts as contiguous
                    pass
        x = as_tensor(val)
        if batch_dims or x.shape != self.shape:
            x = fitted(x, self.shape, _batch_dims(val, self.shape, batch_dims))
        if x.dtype is not self.dtype:
            x = exactly(x, self.dtype)
        return x if ignore_device or (x.is_cpu and self.device == HOST) else x.to(self.device)

    def to_numpy(self, val: Any, safe: bool | None = None) -> Any:
        if safe:
            self.assert_is_in(val)
        return as_array(val)

    def _refuse_mask(self) -> NoReturn:
        raise SpecError(f"this {kind_of(self)} takes no mask; only the categorical kinds do")


def _except(fault: Fault, skipped: Tensor) -> Fault:
    bad = fault.bad
    return (
        fault._replace(bad=bad & ~skipped)
        if bad is not None and bad.ndim == skipped.ndim
        else fault
    )


def _batch_dims(val: Any, shape: Shape, given: int) -> int:
    """A tensor that already is a batch of samples needs no `batch_dims`."""
    if given or not isinstance(val, Tensor) or not ends_with(val.shape, shape):
        return given
    return val.ndim - len(shape)
