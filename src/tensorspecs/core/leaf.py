"""The base class of the kinds that describe one tensor."""

from abc import abstractmethod
from collections.abc import Iterable
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Generator, Tensor
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.distributions import Distribution

from tensorspecs.core import printing
from tensorspecs.core.arrays import AS_NUMPY, as_array, as_tensor, exactly, fitted
from tensorspecs.core.cache import EMPTY, Cache
from tensorspecs.core.call import Call
from tensorspecs.core.devices import HOST, DeviceLike, as_device, dtype_on
from tensorspecs.core.dtypes import RANGES, as_dtype, dtype_name, inexact, saturate, widen
from tensorspecs.core.edits import Edits
from tensorspecs.core.errors import SpecError
from tensorspecs.core.fields import Field, Static
from tensorspecs.core.hooks import Hooks
from tensorspecs.core.masks import map_arrays, refuse_size
from tensorspecs.core.overrides import has_new_rules
from tensorspecs.core.params import Param
from tensorspecs.core.registry import VARIANTS
from tensorspecs.core.report import Fault, Finding
from tensorspecs.core.shape_ops import ShapeOp
from tensorspecs.core.shapes import Shape, ShapeLike, as_sample_shape, concrete, ends_with
from tensorspecs.core.spec import TensorSpec
from tensorspecs.core.support import Support
from tensorspecs.core.tracing import count_dispatch_modes, is_capturing, is_tracing, remembered
from tensorspecs.core.versions import default_device


class Leaf(TensorSpec):
    """A spec of one tensor, and the class from which to derive a kind of your own.

    A kind declares its state with `Static` and `Param`, sets `event_dims`, and writes `_rand`,
    `_faults` and `_project`. Moves, casts, shape operations, equality, printing and saving follow
    from the declaration. The other hooks are optional, and each is about one value: the last
    `event_dims` dims of a tensor. A kind takes masks if it declares a `Param("mask")` named `mask`.

    Args:
        shape: The shape of a sample.
        device: Where samples are made, by default torch's default device.
        dtype: The dtype of a sample, by default torch's default dtype.
        **fields: The value of each declared field.
    """

    dtype = Static[torch.dtype](as_dtype)
    device = Static[torch.device](as_device)

    _params: ClassVar[tuple[Param[Any], ...]] = ()
    _takes_masks: ClassVar[bool] = False
    #: Whether the kind's meaning lies in its hooks, rather than in a built-in support alone.
    _uses_hooks: ClassVar[bool] = True
    _transient: ClassVar[tuple[str, ...]] = ("_edits", "_cache", "_has_call_mask")
    _edits: Edits | None
    _cache: Cache
    _stored_mask: Tensor | None
    #: Whether this is a copy whose mask is that of one call.
    _has_call_mask = False

    @classmethod
    def _read_class_body(cls) -> None:
        super()._read_class_body()
        cls._params = tuple(field for field in cls._fields.values() if isinstance(field, Param))
        cls._takes_masks = any(param.name == param.role == "mask" for param in cls._params)
        has_support = sum("_make_support" in vars(base) for base in cls.__mro__) > 1  # Leaf has one
        cls._uses_hooks = bool(cls._overrides) or not has_support

    def __init__(
        self,
        shape: ShapeLike,
        device: DeviceLike | None = None,
        dtype: torch.dtype | None = None,
        **fields: Any,
    ) -> None:
        device = default_device() if device is None else device
        dtype = torch.get_default_dtype() if dtype is None else dtype
        self._declare({"shape": shape, "device": device, "dtype": dtype, **fields})

    # The hooks that every kind writes

    @abstractmethod
    def _rand(self, size: Shape, generator: Generator | None) -> Tensor:
        """A member of shape `size`, which is the spec's shape behind any leading dims."""

    @abstractmethod
    def _faults(self, x: Tensor) -> Iterable[Fault]:
        """The rules for a tensor of the right shape. Bools, uint16 and uint32 come as int64."""

    @abstractmethod
    def _project(self, x: Tensor) -> Tensor:
        """The nearest member, in the spec's dtype, to a tensor of the right shape and any dtype."""

    # The optional hooks. By default each asks the support of the built-in kind, if there is one.

    def _feature_dim(self) -> int:
        """How many features one value has; by default its number of elements."""
        return self._built_in_support(HOST).feature_dim(self._event_sizes)

    def _to_features(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        """The features of each value, along a last dim that takes the place of the event dims."""
        return self._built_in_support(x.device).to_features(x, self._event_sizes, dtype)

    def _from_features(self, features: Tensor) -> Tensor:
        """The inverse of `_to_features`. The result is projected, so it need not be a member."""
        return self._built_in_support(features.device).from_features(features, self._event_sizes)

    def _to_unit(self, x: Tensor) -> Tensor:
        """The tensor scaled to the range from -1 to 1; by default as it is."""
        return self._built_in_support(x.device).to_unit(x)  # type: ignore[no-any-return]

    def _from_unit(self, u: Tensor) -> Tensor:
        """The inverse of `_to_unit`. The result is projected, so it need not be a member."""
        return self._built_in_support(u.device).from_unit(u)  # type: ignore[no-any-return]

    def _param_dim(self) -> int:
        """How many params the distribution of one value takes."""
        return self._built_in_support(HOST).param_dim(self._event_sizes)

    def _distribution(self, params: Tensor) -> Distribution:
        """A distribution of one value for each vector along the last dim of `params`."""
        support = self._built_in_support(params.device)
        return support.distribution(params, self._event_sizes, Call(fallback=0))

    def _enclosing_box(self) -> tuple[Any, Any] | None:
        """The least and the greatest value of each element, as numbers or host tensors."""
        envelope = self._built_in_support(HOST).envelope()
        return None if envelope is None else (envelope.low, envelope.high)

    def _param(self, name: str, device: torch.device) -> Any:
        """A parameter as a tensor on `device`, as small as it broadcasts. Do not write to it.

        An optional one may be `None`. The mask has that of the present call applied, so it may
        have further leading dims.
        """
        if self._edits is not None and (leaf := self._up_to_date()) is not self:
            return leaf._param(name, device)
        param: Any = self._fields[name]
        value = getattr(self, param.slot)
        if value is None or (isinstance(value, Tensor) and value.device == device):
            return value
        if not is_tracing():
            copies = self._writable_cache().params
            if (name, device) in copies:
                return copies[name, device]
            return remembered(copies, (name, device), param.tensor, self, value, device)
        if device != HOST and (name, device) in self._cache.params:  # see `_built_in_support`
            return self._cache.params[name, device]
        return param.tensor(self, value, device)

    # Meaning

    def _make_support(self, device: torch.device) -> Support:
        """What a built-in kind allows without its stored mask."""
        return Support(self, device)

    def _support_on(self, device: torch.device) -> Support:
        """What the leaf allows. All code about values comes in by this gate."""
        leaf = self if self._edits is None else self._up_to_date()
        if not (is_dynamo_compiling() or count_dispatch_modes()):
            support = leaf._cache.supports.get(device)
            if support is not None:
                return support
        support = leaf._built_in_support(device)
        if leaf._uses_hooks:
            return Hooks(leaf, support)
        if is_tracing():
            return support
        # A stored mask on an accelerator is left out of the quick look-up above, so that every
        # call passes `_built_in_support`, which refuses it in a CUDA graph.
        cache = leaf._cache
        supports = cache.supports if support.mask is None or device == HOST else cache.masked
        return supports.setdefault(device, support)

    def _built_in_support(self, device: torch.device) -> Support:
        """What the leaf would allow if no subclass overrode anything."""
        if not is_tracing():
            unmasked = self._writable_cache().unmasked
            if device not in unmasked:
                unmasked[device] = self._make_support(device)
            support = unmasked[device]
        elif device != HOST and device in self._cache.unmasked:
            # Reading the cache ties compiled code to it, which pays only if it saves a transfer.
            support = self._cache.unmasked[device]
        else:
            support = self._make_support(device)
        if self._takes_masks and self._stored_mask is not None and not self._has_call_mask:
            self._refuse_capture(device)
        mask = self._param("mask", device) if self._takes_masks else None
        return support if mask is None else support.with_mask(mask)

    def _refuse_capture(self, device: torch.device) -> None:
        """A graph would go on reading the stored mask after `update_mask` has replaced it."""
        if device != HOST and is_capturing():
            raise SpecError(
                f"this {printing.kind_of(self)} has a stored mask, which a CUDA graph cannot "
                "follow; call update_mask(None), and pass mask= a tensor that you fill in place"
            )

    def _writable_cache(self) -> Cache:
        if self._cache is EMPTY:
            self.__dict__["_cache"] = Cache()
        return self._cache

    @property
    def domain(self) -> str:
        return "continuous" if self.dtype.is_floating_point else "discrete"

    @property
    def _event_sizes(self) -> Shape:
        return tuple(self.shape[self.ndim - self._event_dims :])

    @property
    def _mask_ndim(self) -> int:
        return len(self._mask_shape) if self._takes_masks else super()._mask_ndim

    @property
    def _mask_shape(self) -> Shape:
        mask: Any = self._fields["mask"]
        return tuple(mask.shape(self))

    # State

    def _complete(self) -> None:
        self.__dict__.update(_edits=None, _cache=EMPTY)
        self._follow_dtype()
        if len(self.shape) < self._event_dims:
            raise SpecError(f"the shape {tuple(self.shape)} needs a last dim to hold one value")
        for param in self._params:
            self.__dict__[param.slot] = param.fit(self, self.__dict__[param.slot])
        self._validate()

    def _follow_dtype(self) -> None:
        """Take a dtype that the device has, and the subclass that goes with it, if any."""
        state = self.__dict__
        state["dtype"] = dtype = dtype_on(state["device"], state["dtype"])
        variants = VARIANTS.get(type(self))
        if variants is not None and variants[dtype.is_floating_point] is not type(self):
            object.__setattr__(self, "__class__", variants[dtype.is_floating_point])

    def _copy(self) -> Self:
        leaf = self if self._edits is None else self._up_to_date()
        return leaf._unedited_copy()

    def clone(self) -> Self:
        if self._edits is not None:
            return self._copy()
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__)  # the cache too: the same state has the same supports
        return twin

    def _unedited_copy(self) -> Self:
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__, _edits=None, _cache=EMPTY)
        return twin

    def _is_at(
        self, device: torch.device | None, dtype: torch.dtype | None, floats_only: bool
    ) -> bool:
        spared = floats_only and not self.dtype.is_floating_point
        return (spared or dtype in (None, self.dtype)) and device in (None, self.device)

    def _convert(
        self, device: torch.device | None, dtype: torch.dtype | None, floats_only: bool
    ) -> Self:
        twin = self._copy()
        state = twin.__dict__
        if device is not None:
            state["device"] = device
        if dtype is not None and (not floats_only or self.dtype.is_floating_point):
            state["dtype"] = dtype
        twin._follow_dtype()
        is_cast = twin.dtype is not self.dtype
        for param in self._params:
            value = state[param.slot]
            if is_cast and param.side is not None:
                state[param.slot] = param.fit(twin, value)
            elif isinstance(value, Tensor) and value.device != twin.device:
                state[param.slot] = value.to(HOST)
        if is_cast:
            twin._validate()
        return twin

    def _rebatch(self, op: ShapeOp) -> Self:
        twin = super()._rebatch(op)
        if op.old:
            state = twin.__dict__
            for param in self._params:
                if isinstance(state[param.slot], Tensor):
                    state[param.slot] = param.rebatch(self, state[param.slot], op)
        return twin

    # Edits in place

    def _up_to_date(self) -> Self:
        edits = self._edits
        if edits is None:
            return self
        if is_dynamo_compiling():
            return edits.unchecked_copy(self)
        if not edits.are_pending():
            return self
        if is_compiling():  # an export
            return edits.unchecked_copy(self)
        if is_tracing():
            return edits.checked_copy(self)
        edits.apply(self)
        return self

    def _preview(self) -> Self:
        try:
            return self if self._edits is None else self._edits.checked_copy(self)
        except (ValueError, TypeError):
            return self

    def _open_edits(self) -> Edits:
        edits = self.__dict__["_edits"] = self._edits or Edits()
        return edits

    def _assign(self, field: Field, value: Any) -> None:
        value = field.read(value)
        self._open_edits().assign(self, field, value)
        self._follow_dtype()

    def _become(self, other: Self) -> None:
        super()._become(other)
        self._open_edits().unchecked = True

    def _lend(self, param: Param[Any]) -> Tensor | None:
        edits = self._edits or Edits()
        tensor = edits.lend(self, param)
        if edits.loans and not is_tracing():
            self.__dict__["_edits"] = edits
        return tensor

    def _with_mask(self, mask: Tensor | None) -> Self:
        """A copy for one call, whose mask may have further leading dims."""
        twin = self._unedited_copy()
        twin.__dict__.update(_stored_mask=mask, _cache=self._cache.without_mask())
        twin.__dict__["_has_call_mask"] = True
        return twin

    def _replace_mask(self, mask: Tensor | None) -> None:
        """Store a mask that fits, at once. What is derived from the other state stays cached."""
        edits = self._edits
        if edits is not None:
            edits.loans.pop("mask", None)
            edits.assigned.discard("mask")
            if not (edits.loans or edits.unchecked):
                object.__setattr__(self, "_edits", None)
        object.__setattr__(self, "_stored_mask", mask)
        untraced = not is_dynamo_compiling() or self.device != HOST
        object.__setattr__(self, "_cache", self._cache.without_mask() if untraced else EMPTY)

    # Values

    def rand(
        self,
        shape: ShapeLike | None = None,
        mask: Any = None,
        generator: Generator | None = None,
        fallback: Any = None,
    ) -> Tensor:
        support = self._support_on(self.device)
        size = support.sample_shape
        if shape is not None:
            size = (*as_sample_shape(shape), *size)
        if mask is not None:
            refuse_size(mask)
            support = support.restrict(mask)
        return support.draw(size, generator, fallback)

    def zero(self, shape: ShapeLike | None = None) -> Tensor:
        return torch.zeros(size=self._full_shape(shape), dtype=self.dtype, device=self.device)

    def one(self, shape: ShapeLike | None = None) -> Tensor:
        return torch.ones(size=self._full_shape(shape), dtype=self.dtype, device=self.device)

    def _full_shape(self, shape: ShapeLike | None) -> Shape:
        if shape is None:
            return concrete(self.shape)
        return (*as_sample_shape(shape), *concrete(self.shape))

    def is_in(self, val: Any, mask: Any = None) -> bool:
        if mask is None and type(val) is Tensor and val.is_cpu and not is_dynamo_compiling():
            support = self._cache.supports.get(HOST) if self._edits is None else None
            test = (support or self._support_on(HOST)).quick_test
            if test is not None and val.dtype is self.dtype:
                try:
                    shape = val.shape
                    return (shape == self.shape or ends_with(shape, self.shape)) and test(val)
                except (RuntimeError, TypeError, BufferError):
                    pass  # empty, nested and sparse tensors go the plain way
        elif mask is None and self._is_usual(val) and not (val.is_cpu or val.is_meta):
            return bool(self.valid(val, batch_dims=0))  # in fewer kernels than the rules take
        return super().is_in(val, mask)

    def _is_usual(self, val: Any) -> bool:
        """Whether the value is a dense tensor of the right dtype, which the support may judge."""
        if not isinstance(val, Tensor) or val.dtype is not self.dtype or self._overrides:
            return False
        return val.layout is torch.strided and not val.is_nested

    def valid(self, val: Any, mask: Any = None, batch_dims: int | None = None) -> Tensor:
        if mask is None and self._is_usual(val):
            support, extra_dims = self._support_on(val.device), val.ndim - len(self.shape)
            dims = extra_dims if batch_dims is None else batch_dims
            if ends_with(val.shape, self.shape) and 0 <= dims <= extra_dims + support.batch_ndim:
                return support.holds(val, dims)
        return super().valid(val, mask, batch_dims)

    def _inspect(self, val: Any, mask: Any, strict: bool) -> list[Finding]:
        support = self._support_on(val.device if isinstance(val, Tensor) else HOST)
        if not isinstance(val, Tensor):
            return [Finding(Fault(None, f"is a {type(val).__name__}, not a tensor"))]
        if val.is_nested:
            return self._inspect_nested(val, mask, strict)
        if val.layout != torch.strided:
            return [Finding(Fault(None, "is a sparse tensor, not a dense one"))]
        findings = []
        if val.dtype is not self.dtype:
            names = f"{dtype_name(val.dtype)}, not {dtype_name(self.dtype)}"
            findings.append(Finding(Fault(None, f"has dtype {names}"), val))
        if not ends_with(val.shape, self.shape):
            shapes = f"{tuple(val.shape)}, which does not end in {tuple(self.shape)}"
            return [*findings, Finding(Fault(None, f"has shape {shapes}"), val)]
        if mask is not None:
            support = support.restrict(mask)
        if val.dtype is self.dtype:
            return [Finding(fault, val) for fault in _all_faults(support, val, strict)]
        if val.dtype in RANGES or val.dtype is torch.uint64:
            findings += [Finding(fault, val) for fault in _faults_after_cast(support, val, strict)]
        return findings

    def _nested_rows(self, nested: Tensor, mask: Any) -> list[tuple[Self, Tensor, Any]]:
        """The spec, the value and the mask of each row of a nested tensor."""
        rows = nested.unbind()
        specs, masks = [self] * len(rows), [mask] * len(rows)
        if nested.ndim == self.ndim:  # the rows lie along the spec's first dim
            if self.shape[0] not in (-1, len(rows)) or self.ndim <= self._event_dims:
                raise SpecError(f"has {len(rows)} rows, but the shape is {tuple(self.shape)}")
            specs = [self[i] for i in range(len(rows))]

        def row_of(part: Any, position: int) -> Any:
            x = as_tensor(part)
            if x.ndim != nested.ndim - self.ndim + self._mask_ndim:
                return part
            return x.expand(len(rows), *x.shape[1:])[position]

        if mask is not None:
            masks = [map_arrays(mask, partial(row_of, position=i)) for i in range(len(rows))]
        return list(zip(specs, rows, masks, strict=True))

    def _inspect_nested(self, nested: Tensor, mask: Any, strict: bool) -> list[Finding]:
        try:
            rows = self._nested_rows(nested, mask)
        except SpecError as error:
            return [Finding(Fault(None, str(error)))]
        return [
            finding._replace(stacks=((0, i, len(rows)),))
            for i, (spec, row, row_mask) in enumerate(rows)
            for finding in spec._inspect(row, row_mask, strict)
        ]

    def _value_shape(self, val: Any) -> Shape | None:
        if not isinstance(val, Tensor):
            return None
        return (val.size(0), *[-1] * (val.ndim - 1)) if val.is_nested else val.shape

    def project(self, val: Any, mask: Any = None, fallback: Any = None) -> Tensor:
        x = val if type(val) is Tensor and val.dtype is self.dtype else as_tensor(val)
        support = self._support_on(x.device)
        if x.is_nested:
            parts = self._nested_rows(x, mask)
            rows = [spec._projected(row, Call(row_mask, fallback)) for spec, row, row_mask in parts]
            return torch.nested.as_nested_tensor(rows, layout=x.layout)
        if not ends_with(x.shape, self.shape):
            raise SpecError(
                f"cannot project a value of shape {tuple(x.shape)}, "
                f"which does not end in {tuple(self.shape)}"
            )
        if mask is not None:
            support = support.restrict(mask)
        return support.nearest(x, fallback)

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
            if not batch_dims and isinstance(val, Tensor) and ends_with(x.shape, self.shape):
                batch_dims = x.ndim - self.ndim  # a batch of samples need not say so
            x = fitted(x, self.shape, batch_dims)
        if x.dtype is not self.dtype:
            x = exactly(x, self.dtype)
        if ignore_device or (x.is_cpu and self.device == HOST):
            return x
        return x.to(self.device)

    def _members_among(self, values: Tensor) -> Tensor:
        """Those of a built-in kind's values that the rules of a subclass accept, masks aside."""
        if not has_new_rules(self):
            return values
        leaf = self._up_to_date()
        if leaf._takes_masks and leaf._param("mask", HOST) is not None:
            leaf = leaf._with_mask(None)
        return widen(values)[leaf.valid(values)].to(values.dtype)

    def to_numpy(self, val: Any, safe: bool | None = None) -> Any:
        if safe:
            self.assert_is_in(val)
        return as_array(val)


def _all_faults(support: Support, x: Tensor, strict: bool) -> list[Fault]:
    x = widen(x)
    return [*support.faults(x), *support.strict_faults(x)] if strict else support.faults(x)


def _faults_after_cast(support: Support, val: Tensor, strict: bool) -> list[Fault]:
    """The rules for the elements of a tensor whose dtype is not the spec's."""
    given = val.view(torch.int64) if val.dtype is torch.uint64 else val
    x = saturate(given, support.dtype)
    changed = inexact(given, x)
    if val.dtype is torch.uint64:
        changed |= given < 0
    faults = [Fault(changed, f"does not fit {dtype_name(support.dtype)}")]
    for fault in _all_faults(support, x, strict):
        # The cast has moved the elements that do not fit, so other rules do not speak of them.
        if fault.bad is not None and fault.bad.ndim == changed.ndim:
            fault = fault._replace(bad=fault.bad & ~changed)
        faults.append(fault)
    return faults
