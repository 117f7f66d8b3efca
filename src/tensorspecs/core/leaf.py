"""The base class of the kinds that describe one tensor."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import torch
from torch import Generator, Tensor
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.distributions import Distribution

from tensorspecs.core import printing
from tensorspecs.core.arrays import AS_NUMPY, as_array, as_own_tensor, as_tensor, exactly, fitted
from tensorspecs.core.call import Call
from tensorspecs.core.devices import HOST, DeviceLike, as_device, dtype_on
from tensorspecs.core.dtypes import as_dtype, widen
from tensorspecs.core.edits import Edits
from tensorspecs.core.errors import SpecError
from tensorspecs.core.fields import Field, Static
from tensorspecs.core.hooks import Hooks
from tensorspecs.core.inspection import inspect_value, nested_rows
from tensorspecs.core.masks import refuse_size
from tensorspecs.core.overrides import has_new_rules, has_unprojected_rules, require_member
from tensorspecs.core.params import Param
from tensorspecs.core.registry import VARIANTS
from tensorspecs.core.report import Fault, Finding
from tensorspecs.core.shape_ops import ShapeOp
from tensorspecs.core.shapes import Shape, ShapeLike, as_sample_shape, concrete, ends_with
from tensorspecs.core.spec import TensorSpec
from tensorspecs.core.support import EMPTY, Cache, Support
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

    Example:
        >>> import tensorspecs as ts
        >>> class Sign(ts.Leaf):
        ...     def _rand(self, size, generator):
        ...         noise = torch.randn(size, device=self.device, generator=generator)
        ...         return self._project(noise)
        ...
        ...     def _faults(self, x):
        ...         return [ts.Fault(x.abs() != 1, "is neither -1 nor 1")]
        ...
        ...     def _project(self, x):
        ...         return torch.where(x < 0, -1, 1).to(self.dtype)
        >>> print(Sign((2,)).check(torch.tensor([1.0, 0.5])))
        value[1] = 0.5 is neither -1 nor 1 (1 of 2 values)
    """

    dtype = Static[torch.dtype](as_dtype)
    device = Static[torch.device](as_device)

    _params: ClassVar[tuple[Param[Any], ...]] = ()
    _takes_masks: ClassVar[bool] = False
    #: Whether the hooks decide the allowed values, rather than a built-in support alone.
    _uses_hooks: ClassVar[bool] = True
    _transient: ClassVar[tuple[str, ...]] = (
        "_edits",
        "_cache",
        "_has_call_mask",
        "_params_read",
        "_original",
    )
    _edits: Edits | None
    _cache: Cache
    _stored_mask: Tensor | None
    #: Whether this is a copy whose mask is that of one call.
    _has_call_mask = False
    #: In the copy on which `_distribution` runs under a mask, the parameters that it has read.
    _params_read: list[str] | None = None
    #: In an entry that was read through a stack, the first member's leaf that it stands for.
    _original: "Leaf | None" = None

    @classmethod
    def _read_class_body(cls) -> None:
        super()._read_class_body()
        cls._params = tuple(field for field in cls._fields.values() if isinstance(field, Param))
        cls._takes_masks = any(param.name == param.role == "mask" for param in cls._params)
        # Leaf defines this method, and a built-in kind with a support defines it again.
        has_support = sum("_make_support" in vars(base) for base in cls.__mro__) > 1
        cls._uses_hooks = bool(cls._overrides) or not has_support

    def __init__(
        self,
        shape: ShapeLike,
        device: DeviceLike | None = None,
        dtype: torch.dtype | None = None,
        **fields: Any,
    ) -> None:
        if device is None:
            device = default_device()
        if dtype is None:
            dtype = torch.get_default_dtype()
        self._declare({"shape": shape, "device": device, "dtype": dtype, **fields})

    # The hooks that every kind writes

    @abstractmethod
    def _rand(self, size: Shape, generator: Generator | None) -> Tensor:
        """Draw a random member, for `rand`.

        Args:
            size: The shape of the result: any batch dims, and then the spec's shape.
            generator: The source of randomness, to pass on to torch's samplers.

        Returns:
            A tensor in the spec's dtype and on its device.

        Example:
            >>> import tensorspecs as ts
            >>> class Centred(ts.Bounded):
            ...     def _rand(self, size, generator):
            ...         return (super()._rand(size, generator) + super()._rand(size, generator)) / 2
            >>> Centred(-1, 1, (2,)).rand((5,)).shape
            torch.Size([5, 2])
        """

    @abstractmethod
    def _faults(self, x: Tensor) -> Iterable[Fault]:
        """State the rules that members obey, for `is_in`, `valid` and `check`.

        It should not branch on the values, which would wait for the device and not compile.

        Args:
            x: A tensor of the right shape and dtype, on any device. Bools, uint16 and uint32 come
                as int64.

        Returns:
            A `Fault` for each rule, whether or not it is broken.

        Example:
            >>> import tensorspecs as ts
            >>> class Even(ts.Categorical):
            ...     def _faults(self, x):
            ...         return [*super()._faults(x), ts.Fault(x % 2 == 1, "is odd")]
            >>> Even(10).valid(torch.tensor([2, 3, 12]))
            tensor([ True, False, False])
        """

    @abstractmethod
    def _project(self, x: Tensor) -> Tensor:
        """Find the nearest member, for `project`.

        Args:
            x: A tensor of the right shape, in any dtype and on any device. Do not write to it.

        Returns:
            A member in the spec's dtype and on the device of `x`. A member must keep its values.

        Example:
            >>> import tensorspecs as ts
            >>> class Angle(ts.Bounded):
            ...     def _project(self, x):
            ...         is_outside = (x < 0) | (x > 360)
            ...         return super()._project(torch.where(is_outside, x % 360, x))
            >>> Angle(0, 360, ()).project(torch.tensor([370.0, -90.0]))
            tensor([ 10., 270.])
        """

    # The optional hooks. By default each asks the support of the built-in kind, if there is one.

    def _feature_dim(self) -> int:
        """Count the features of one value, for `feature_dim`.

        Returns:
            The size of the last dim of `_to_features`. By default that of the built-in base
            class, or else the number of the value's elements.

        Example:
            >>> import tensorspecs as ts
            >>> class Angle(ts.Bounded):
            ...     def _feature_dim(self):
            ...         return 2  # a cosine and a sine
            >>> ts.feature_dim(Angle(-3, 3, (5,)))
            10
        """
        return self._built_in_support(HOST).feature_dim(self._event_sizes)

    def _to_features(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        """Turn values into a network's input, for `to_features`.

        Args:
            x: A tensor of the right shape, with any batch dims.
            dtype: The floating dtype of the result.

        Returns:
            The features of each value, along a last dim that takes the place of the event dims.

        Example:
            >>> import tensorspecs as ts
            >>> class Angle(ts.Bounded):
            ...     def _feature_dim(self):
            ...         return 2
            ...
            ...     def _to_features(self, x, dtype):
            ...         return torch.stack([x.cos(), x.sin()], -1).to(dtype)
            >>> ts.to_features(Angle(-3, 3, (1,)), torch.zeros(1))
            tensor([1., 0.])
        """
        return self._built_in_support(x.device).to_features(x, self._event_sizes, dtype)

    def _from_features(self, features: Tensor) -> Tensor:
        """Undo `_to_features`, for `from_features`. A kind writes both hooks or neither.

        Args:
            features: The features of each value, along the last dim.

        Returns:
            The values. They are projected afterwards, so they need not be members.

        Example:
            >>> import tensorspecs as ts
            >>> class Count(ts.Bounded):
            ...     def _to_features(self, x, dtype):
            ...         return x.to(dtype).log1p()[..., None]
            ...
            ...     def _from_features(self, features):
            ...         return features[..., 0].expm1()
            >>> ts.from_features(Count(0, 100, (2,)), torch.tensor([0.0, 50.0]))
            tensor([  0., 100.])
        """
        return self._built_in_support(features.device).from_features(features, self._event_sizes)

    def _to_unit(self, x: Tensor) -> Tensor:
        """Scale values to the range from -1 to 1, for `to_unit`.

        Args:
            x: A tensor of the right shape, with any batch dims.

        Returns:
            A tensor of the same shape. By default that of the built-in base class, or else `x`.

        Example:
            >>> import tensorspecs as ts
            >>> class Speed(ts.Unbounded):
            ...     def _to_unit(self, x):
            ...         return x / (1 + x.abs())
            >>> ts.to_unit(Speed((2,)), torch.tensor([0.0, 3.0]))
            tensor([0.0000, 0.7500])
        """
        return self._built_in_support(x.device).to_unit(x)  # type: ignore[no-any-return]

    def _from_unit(self, u: Tensor) -> Tensor:
        """Undo `_to_unit`, for `from_unit`. A kind writes both hooks or neither.

        Args:
            u: A scaled tensor of the right shape, with any batch dims.

        Returns:
            The values. They are projected afterwards, so they need not be members.

        Example:
            >>> import tensorspecs as ts
            >>> class Speed(ts.Unbounded):
            ...     def _to_unit(self, x):
            ...         return x / (1 + x.abs())
            ...
            ...     def _from_unit(self, u):
            ...         return u / (1 - u.abs())
            >>> ts.from_unit(Speed((2,)), torch.tensor([0.0, 0.75]))
            tensor([0., 3.])
        """
        return self._built_in_support(u.device).from_unit(u)  # type: ignore[no-any-return]

    def _param_dim(self) -> int:
        """Count the params that the distribution of one value takes, for `param_dim`.

        Returns:
            The size of the last dim of what `_distribution` is given.

        Example:
            >>> import tensorspecs as ts
            >>> class FixedNoise(ts.Unbounded):
            ...     def _param_dim(self):
            ...         return 1  # only a mean
            >>> ts.param_dim(FixedNoise((6,)))
            6
        """
        return self._built_in_support(HOST).param_dim(self._event_sizes)

    def _distribution(self, params: Tensor) -> Distribution:
        """Make a distribution over the members from a network's output, for `distribution`.

        In a kind that takes masks, it must give no probability to what `_param("mask", device)`
        forbids, or build on `super()`. Under a mask, a hook that does not read it is refused.

        Args:
            params: The params of each value, along a last dim of size `_param_dim()`.

        Returns:
            Any torch distribution that gives one value for each vector of params. Its samples
            must be members. Its `log_prob` gets only members, since all else scores `-inf`.

        Example:
            >>> import tensorspecs as ts
            >>> class FixedNoise(ts.Unbounded):
            ...     def _param_dim(self):
            ...         return 1
            ...
            ...     def _distribution(self, params):
            ...         return torch.distributions.Normal(params[..., 0], 0.1)
            >>> ts.distribution(FixedNoise((2,)), torch.tensor([1.0, 2.0])).mode
            tensor([1., 2.])
        """
        self._note_read("mask")
        support = self._built_in_support(params.device)
        return support.distribution(params, self._event_sizes, Call(fallback=0))

    def _enclosing_box(self) -> tuple[Any, Any] | None:
        """Give bounds around all members, for `diff`, and for conversions with `widen=True`.

        Returns:
            The least and the greatest value of each element, as numbers or as CPU tensors that
            broadcast to the shape; or `None` if they are not known.

        Example:
            >>> import tensorspecs as ts
            >>> class Share(ts.Unbounded):
            ...     def _faults(self, x):
            ...         return [ts.Fault(~((x >= 0) & (x <= 1)), "is no share")]
            ...
            ...     def _enclosing_box(self):
            ...         return 0.0, 1.0
            >>> ts.diff(Share((2,)), ts.Bounded(0, 1, (2,))).compatible
            True
        """
        envelope = self._built_in_support(HOST).envelope()
        if envelope is None:
            return None
        return envelope.low, envelope.high

    def _param(self, name: str, device: torch.device) -> Any:
        """Read a `Param` inside a hook. Unlike reading the attribute, this makes no copy.

        Args:
            name: The name of the parameter.
            device: Where the result is needed, usually the device of the value.

        Returns:
            A tensor that is as small as it broadcasts, or `None` for an optional parameter that
            has no value. Do not write to it. The mask includes that of the present call, so it
            may have further leading dims.

        Example:
            >>> import tensorspecs as ts
            >>> class AtMost(ts.Bounded):
            ...     def _rand(self, size, generator):
            ...         return self._param("high", self.device).expand(size).clone()
            >>> AtMost(0, [1, 2]).rand()
            tensor([1., 2.])
        """
        self._note_read(name)
        return self._param_tensor(name, device)

    def _note_read(self, name: str) -> None:
        if self._params_read is not None:
            self._params_read.append(name)

    def _param_tensor(self, name: str, device: torch.device) -> Any:
        """`_param` for the library's use, which does not count as a hook's reading it."""
        if self._edits is not None and (leaf := self._up_to_date()) is not self:
            return leaf._param_tensor(name, device)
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

    # The support: the set of allowed values

    def _make_support(self, device: torch.device) -> Support:
        """What a built-in kind allows without its stored mask."""
        return Support(self, device)

    def _support_on(self, device: torch.device) -> Support:
        """The allowed values. All code about values starts here, so that edits are applied."""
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
        if support.mask is not None and device != HOST:
            return leaf._cache.masked.setdefault(device, support)
        return leaf._cache.supports.setdefault(device, support)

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
        if not self._takes_masks or self._stored_mask is None:
            return support
        if not self._has_call_mask:
            self._refuse_capture(device)
        return support.with_mask(self._param_tensor("mask", device))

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
        if self.dtype.is_floating_point:
            return "continuous"
        return "discrete"

    @property
    def _event_sizes(self) -> Shape:
        return tuple(self.shape[self.ndim - self._event_dims :])

    @property
    def _mask_ndim(self) -> int:
        if self._takes_masks:
            return len(self._mask_shape)
        return super()._mask_ndim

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
        result = object.__new__(type(self))
        result.__dict__.update(self.__dict__)  # the cache too: the same state has the same supports
        return result

    def _unedited_copy(self) -> Self:
        result = object.__new__(type(self))
        result.__dict__.update(self.__dict__, _edits=None, _cache=EMPTY)
        return result

    def _is_at(
        self, device: torch.device | None, dtype: torch.dtype | None, floats_only: bool
    ) -> bool:
        if floats_only and not self.dtype.is_floating_point:
            dtype = None
        return dtype in (None, self.dtype) and device in (None, self.device)

    def _convert(
        self, device: torch.device | None, dtype: torch.dtype | None, floats_only: bool
    ) -> Self:
        result = self._copy()
        state = result.__dict__
        if device is not None:
            state["device"] = device
        if dtype is not None and (not floats_only or self.dtype.is_floating_point):
            state["dtype"] = dtype
        result._follow_dtype()
        is_cast = result.dtype is not self.dtype
        for param in self._params:
            value = state[param.slot]
            if is_cast and param.side is not None:
                state[param.slot] = param.fit(result, value)
            elif isinstance(value, Tensor) and value.device != result.device:
                state[param.slot] = value.to(HOST)
        if is_cast:
            result._validate()
        return result

    def _rebatch(self, op: ShapeOp) -> Self:
        result = super()._rebatch(op)
        if op.old:
            state = result.__dict__
            for param in self._params:
                if isinstance(state[param.slot], Tensor):
                    state[param.slot] = param.rebatch(self, state[param.slot], op)
        return result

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
        if self._edits is None:
            return self
        try:
            return self._edits.checked_copy(self)
        except (ValueError, TypeError):
            return self

    def _open_edits(self, edits: Edits | None = None) -> Edits:
        if self._edits is None:
            self.__dict__.update(_edits=edits or Edits(), _cache=self._cache.renewed())
        return self._edits  # type: ignore[return-value]

    def _assign(self, field: Field, value: Any) -> None:
        value = field.read(value)
        self._open_edits().assign(self, field, value)
        self._follow_dtype()

    def _become(self, other: Self) -> None:
        super()._become(other)
        self._open_edits().unchecked = True

    def _lend(self, param: Param[Any]) -> Tensor | None:
        """What reading a parameter as an attribute gives: a copy whose changes are edits."""
        self._note_read(param.name)
        edits = self._edits or Edits()
        tensor = edits.lend(self, param)
        if self._original is not None and self._is_detached():
            self._original._open_edits().guard(edits.copies.get(param.name), param.name)
        if edits.copies and not is_tracing():
            self._open_edits(edits)
        return tensor

    def _with_mask(self, mask: Tensor | None) -> Self:
        """A copy for one call, whose mask may have further leading dims."""
        result = self._unedited_copy()
        result.__dict__.update(_stored_mask=mask, _cache=self._cache.without_mask())
        result.__dict__["_has_call_mask"] = True
        return result

    def _replace_mask(self, mask: Tensor | None) -> None:
        """Store a mask that fits, at once. What is derived from the other state stays cached."""
        self._require_attached()
        edits = self._edits
        if edits is not None:
            edits.copies.pop("mask", None)
            edits.assigned.discard("mask")
            if not (edits.copies or edits.unchecked or edits.guarded):
                object.__setattr__(self, "_edits", None)
        object.__setattr__(self, "_stored_mask", mask)
        if is_dynamo_compiling() and self.device == HOST:  # reading the cache would tie code to it
            object.__setattr__(self, "_cache", EMPTY)
        else:
            object.__setattr__(self, "_cache", self._cache.without_mask())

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

    if TYPE_CHECKING:  # inherited methods, whose results are more exactly known for a leaf

        def sample(self, shape: ShapeLike | None = None, **options: Any) -> Tensor: ...
        def zeros(self, shape: ShapeLike | None = None) -> Tensor: ...
        def ones(self, shape: ShapeLike | None = None) -> Tensor: ...
        def enumerate(self, use_mask: bool = False) -> Tensor: ...
        def __iter__(self) -> Iterator[Self]: ...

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
        """Whether the value is a dense tensor of the right dtype, which the support can check."""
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
        return inspect_value(self, val, mask, strict)

    def _value_shape(self, val: Any) -> Shape | None:
        if not isinstance(val, Tensor):
            return None
        if val.is_nested:
            return (val.size(0), *[-1] * (val.ndim - 1))
        return val.shape

    def project(self, val: Any, mask: Any = None, fallback: Any = None) -> Tensor:
        projected = self._projection(val, mask, fallback)
        if self._overrides and fallback is None and has_unprojected_rules(self):
            require_member(self, projected, mask)
        return projected

    def _projection(self, val: Any, mask: Any, fallback: Any) -> Tensor:
        x = val if type(val) is Tensor and val.dtype is self.dtype else as_own_tensor(val)
        support = self._support_on(x.device)
        if x.is_nested:
            parts = nested_rows(self, x, mask)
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

    def encode(
        self, val: Any, *, ignore_device: bool = False, batch_dims: int = 0, copy: bool = True
    ) -> Tensor:
        if type(val) is np.ndarray and copy and self.device == HOST:  # the usual case, quickly
            fits = val.shape[batch_dims:] == self.shape and 0 <= batch_dims <= val.ndim
            if fits and val.dtype is AS_NUMPY.get(self.dtype):
                return torch.from_numpy(val.copy())
        x = as_tensor(val)
        if batch_dims or x.shape != self.shape:
            if not batch_dims and isinstance(val, Tensor) and ends_with(x.shape, self.shape):
                batch_dims = x.ndim - self.ndim  # a batch of samples need not say so
            x = fitted(x, self.shape, batch_dims)
        if x.dtype is not self.dtype:
            x, copy = exactly(x, self.dtype), False
        return x.to(x.device if ignore_device else self.device, copy=copy)

    def _members_among(self, values: Tensor) -> Tensor:
        """Those of a built-in kind's values that the rules of a subclass accept, masks aside."""
        if not has_new_rules(self):
            return values
        leaf = self._up_to_date()
        if leaf._takes_masks and leaf._param("mask", HOST) is not None:
            leaf = leaf._with_mask(None)
        return widen(values)[leaf.valid(values)].to(values.dtype)

    def to_numpy(self, val: Any, safe: bool | None = None, *, copy: bool = True) -> Any:
        if safe:
            self.assert_is_in(val)
        return as_array(val, copy)
