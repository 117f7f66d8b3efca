"""The base class of all specs.

A kind lists its state as fields. Building, copying, comparing, moving and reshaping are written
here, once, over that list. The methods about values are abstract, or follow from `_inspect`.
"""

import copy as copying
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Self, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tensorspecs.core import overrides, pickling, printing
from tensorspecs.core.call import Call
from tensorspecs.core.devices import HOST, DeviceLike, as_device
from tensorspecs.core.dtypes import Number, as_dtype
from tensorspecs.core.errors import DimError, SpecError
from tensorspecs.core.fields import REQUIRED, Child, Field, Static
from tensorspecs.core.indexing import ALL, Index
from tensorspecs.core.masks import shape_of
from tensorspecs.core.nested import device_of, shallow_copy
from tensorspecs.core.printing import kind_of
from tensorspecs.core.report import Finding, Report, any_occurs
from tensorspecs.core.shape_ops import Expand, Regroup, ShapeOp, infer
from tensorspecs.core.shapes import Shape, ShapeLike, as_dim, as_shape, as_sizes

F = TypeVar("F", bound=Callable[..., Any])

#: The most tensor elements that `enumerate` will produce.
ENUMERATION_LIMIT = 2**27

_PYTHON_TYPES = {id(float): torch.float64, id(int): torch.int64, id(bool): torch.bool}


class TensorSpec(ABC):
    """Describes a tensor or a tree of tensors: shape, dtype, device and allowed values."""

    shape = Static(as_shape)
    dtype: Any = None
    device: Any = None
    #: How many trailing dims make up one value. No shape operation changes them.
    event_dims: ClassVar[int] = 0

    SPEC_HANDLED_FUNCTIONS: ClassVar[dict[Callable[..., Any], Callable[..., Any]]] = {}

    _fields: ClassVar[dict[str, Field]] = {}
    _child_fields: ClassVar[tuple[Child[Any], ...]] = ()
    #: Instance attributes that are neither fields nor a user's, and are never stored.
    _transient: ClassVar[tuple[str, ...]] = ()
    #: The hooks and methods that users' classes have written; see `overrides.py`.
    _overrides: ClassVar[dict[str, int]] = {}

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls._read_class_body()

    @classmethod
    def _read_class_body(cls) -> None:
        """Note the fields that the class declares, and what it overrides."""
        members = overrides.members_of(cls)
        fields = {name: v for name, v in members.items() if isinstance(v, Field)}
        for name, field in fields.items():
            field.__set_name__(cls, name)
        common = [name for name in ("shape", "dtype", "device") if name in fields]
        order = [name for name in fields if name not in common] + common
        cls._fields = {name: fields[name] for name in order}
        cls._child_fields = tuple(v for v in fields.values() if isinstance(v, Child))
        cls._overrides = overrides.find_overrides(cls)
        if cls._inspect is TensorSpec._inspect and not overrides.is_ours(cls):
            cls.__new__ = staticmethod(_new_direct_subclass)  # type: ignore[assignment]

    @property
    def domain(self) -> str | None:
        """`"continuous"` or `"discrete"` for a tensor, `"composite"` for a tree, else `None`."""
        return None

    @property
    def space(self) -> Any:
        """A view of the allowed values, for the kinds that have one."""
        return None

    @property
    def ndim(self) -> int:
        """The number of dims."""
        return len(self.shape)

    def ndimension(self) -> int:
        """The number of dims."""
        return len(self.shape)

    @property
    def _event_dims(self) -> int:
        """`event_dims`, which for some kinds depends on the spec's state."""
        return self.event_dims

    # State

    def _declare(self, values: Mapping[str, Any]) -> None:
        """Fill a new spec from values by field name, trusting none of them."""
        if not (overrides.is_ours(type(self)) or is_dynamo_compiling()):
            self._read_class_body()  # decorators and cloudpickle fill a class after it is made
        fields = self._fields
        for name in values:
            if name not in fields:
                known = ", ".join(fields)
                raise TypeError(f"{kind_of(self)} has no field {name!r}; it has {known}")
        for name, field in fields.items():
            value = values.get(name, field.default)
            if value is REQUIRED:
                raise TypeError(f"{kind_of(self)} needs a value for {name}")
            self.__dict__[field.slot] = value if value is field.default else field.read(value)
        self._complete()
        self._link()

    def _complete(self) -> None:
        """Bring freshly read state into its stored form, or raise."""
        self._validate()

    def _validate(self) -> None:  # noqa: B027
        """Raise if the fields contradict each other. Runs after any build, load, cast or edit."""

    def _link(self) -> None:  # noqa: B027
        """Tell the children whatever they must know of a parent that was loaded or copied."""

    @classmethod
    def _from_state(cls, values: Mapping[str, Any]) -> Self:
        """The inverse of `_state`. It checks everything, and runs no constructor."""
        spec = object.__new__(cls)
        spec._declare(values)
        return spec

    def _state(self) -> dict[str, Any]:
        """The stored value of every field, by name, with all edits applied."""
        state = self._up_to_date().__dict__
        return {name: state[field.slot] for name, field in self._fields.items()}

    def _extras(self) -> dict[str, Any]:
        """The attributes that a user or a subclass added without declaring them."""
        known = {field.slot for field in self._fields.values()}.union(self._transient)
        return {name: value for name, value in self.__dict__.items() if name not in known}

    def _children(self) -> Iterator["TensorSpec"]:
        for field in self._child_fields:
            yield from field.specs(self.__dict__[field.slot])

    def __setattr__(self, name: str, value: Any) -> None:
        field = self._fields.get(name)
        if field is None:
            object.__setattr__(self, name, value)
        else:
            self._assign(field, value)

    def _assign(self, field: Field, value: Any) -> None:
        trial = self._copy()
        trial.__dict__[field.slot] = value = field.read(value)
        trial._validate()
        self.__dict__[field.slot] = value

    def _become(self, other: Self) -> None:
        """Take over the fields of a spec that was derived from this one."""
        for field in self._fields.values():
            self.__dict__[field.slot] = other.__dict__[field.slot]

    def _up_to_date(self) -> Self:
        """The spec with every edit checked and applied. Only a leaf puts that off."""
        return self

    def _preview(self) -> Self:
        """The spec with its edits if they are valid, without committing to them or raising."""
        return self

    # Copying, comparing and printing

    def _copy(self) -> Self:
        """All state in a new object, which shares the children. No constructor runs."""
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__)
        return twin

    def _map_children(self, change: Callable[[Any], Any]) -> Self:
        twin = self._copy()
        state = twin.__dict__
        for field in self._child_fields:
            state[field.slot] = field.map(state[field.slot], change)
        return twin

    def clone(self) -> Self:
        """An equal spec that no write to this one can reach."""
        return self._map_children(_clone) if self._child_fields else self._copy()

    def __copy__(self) -> Self:
        return self._map_children(lambda child: child)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = self._map_children(lambda child: copying.deepcopy(child, memo))
        slots = [field.slot for field in self._fields.values() if isinstance(field, Static)]
        plain_values = {slot: self.__dict__[slot] for slot in slots} | self._extras()
        twin.__dict__.update(copying.deepcopy(plain_values, memo))
        twin._link()
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        return pickling.reduce(self)

    def __setstate__(self, state: object) -> None:
        # Otherwise a file could write past all checks into an instance of an allow-listed class.
        raise TypeError("this pickle holds another library's spec; open it with tensorspecs.load")

    def __eq__(self, other: object) -> bool:
        if self is other:
            return True
        if not isinstance(other, TensorSpec):
            return False
        try:
            a, b = self._state(), other._state()
        except (ValueError, TypeError):  # edits that contradict each other describe nothing
            return False
        return type(self) is type(other) and all(
            field.same(a[name], b[name]) for name, field in self._fields.items() if field.compare
        )

    def __repr__(self) -> str:
        return printing.describe(self._preview())

    def _repr_html_(self) -> str:
        return printing.as_html(self)

    # Moving and casting

    def to(
        self,
        *args: Any,
        device: DeviceLike | None = None,
        dtype: torch.dtype | None = None,
        non_blocking: bool = False,
        copy: bool = False,
        memory_format: torch.memory_format | None = None,
        **other: Any,
    ) -> Self:
        """The spec on another device, in another dtype, or both, in any form of `Tensor.to`.

        Only the label changes; the device is first touched when values are needed. A container
        casts all its leaves. If nothing changes and `copy` is false, the result is the spec itself.
        """
        args += tuple(other.pop(name) for name in ("dest", "other", "tensor") if name in other)
        targets = [_PYTHON_TYPES.get(id(arg), arg) for arg in args if not isinstance(arg, bool)]
        flags = args[len(targets) :]  # non_blocking and copy
        if targets and isinstance(targets[0], (Tensor, TensorSpec)):
            targets[:1] = [targets[0].device, targets[0].dtype]
        elif targets and isinstance(targets[0], torch.dtype):
            targets.insert(0, None)
        devices = [given for given in (*targets[:1], device) if given is not None]
        dtypes = [given for given in (*targets[1:], dtype) if given is not None]
        if other or len(devices) > 1 or len(dtypes) > 1 or len(targets) > 2 or len(flags) > 2:
            raise TypeError("to() takes a device, a dtype, both in that order, or a tensor")
        new_device = as_device(devices[0]) if devices else None
        new_dtype = as_dtype(dtypes[0]) if dtypes else None
        return self._to(new_device, new_dtype, False, copy or flags[1:] == (True,))

    def cpu(self) -> Self:
        """The spec on the CPU."""
        return self.to("cpu")

    def cuda(self, device: DeviceLike | None = None) -> Self:
        """The spec on a CUDA device, by default the current one."""
        return self.to(f"cuda:{device}" if isinstance(device, int) else device or "cuda")

    def half(self) -> Self:
        """The spec with its floating leaves in float16."""
        return self._to(None, torch.float16, floats_only=True)

    def bfloat16(self) -> Self:
        """The spec with its floating leaves in bfloat16."""
        return self._to(None, torch.bfloat16, floats_only=True)

    def float(self) -> Self:
        """The spec with its floating leaves in float32."""
        return self._to(None, torch.float32, floats_only=True)

    def double(self) -> Self:
        """The spec with its floating leaves in float64."""
        return self._to(None, torch.float64, floats_only=True)

    def clear_device_(self) -> Self:
        """Make every Composite in the spec forget its device. Leaves keep theirs."""
        for child in self._children():
            child.clear_device_()
        return self

    def _to(
        self,
        device: torch.device | None,
        dtype: torch.dtype | None,
        floats_only: bool,
        copy: bool = False,
    ) -> Self:
        if not copy and self._is_at(device, dtype, floats_only):
            return self
        return self._convert(device, dtype, floats_only)

    def _is_at(
        self, device: torch.device | None, dtype: torch.dtype | None, floats_only: bool
    ) -> bool:
        """Whether `_convert` would change nothing."""
        if device is not None and self.device != device:
            return False
        return all(child._is_at(device, dtype, floats_only) for child in self._children())

    def _convert(
        self, device: torch.device | None, dtype: torch.dtype | None, floats_only: bool
    ) -> Self:
        """A copy on `device` in `dtype`. `None` leaves either as it is."""
        twin = self._map_children(lambda child: child._convert(device, dtype, floats_only))
        if device is not None and "device" in self._fields:
            twin.__dict__["device"] = device
        return twin

    # Shape operations, each of which mirrors the method of `Tensor`

    def _rebatch(self, op: ShapeOp) -> Self:
        """A copy with one operation applied to the batch dims of every parameter and child."""
        twin = self._copy()
        state = twin.__dict__
        if op.old and len(op.old) > len(twin.shape) - twin._event_dims:
            raise DimError(
                f"this would change the last dim of a {kind_of(self)} of shape "
                f"{tuple(self.shape)}, which holds a single value; use the dims before it"
            )
        if "shape" in state:
            state["shape"] = op.shape(state["shape"])
        for field in self._child_fields:
            change = (lambda child: child._rebatch(op)) if field.batched else _clone
            state[field.slot] = field.map(state[field.slot], change)
        return twin

    def expand(self, *shape: ShapeLike) -> Self:
        """Add leading dims or grow dims of size 1, at no cost. A size of -1 makes a dim dynamic."""
        return self._rebatch(Expand(self.shape, as_shape(shape[0] if len(shape) == 1 else shape)))

    def reshape(self, *shape: ShapeLike) -> Self:
        """The same elements in another shape.

        One size of -1 is worked out; in a spec with dynamic dims, -1 stands for those instead.
        """
        sizes = as_shape(shape[0] if len(shape) == 1 else shape)
        return self._rebatch(Regroup.reshape(self.shape, sizes))

    view = reshape

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> Self:
        """Merge the dims from `start_dim` to `end_dim`, both included."""
        start, end = (as_dim(dim, max(self.ndim, 1)) for dim in (start_dim, end_dim))
        if start > end:
            raise DimError(f"start_dim {start_dim} comes after end_dim {end_dim}")
        merged = self.shape[start : end + 1]
        size = -1 if -1 in merged else math.prod(merged)
        return self._rebatch(Regroup.replace(self.shape, start, end + 1, as_shape(size)))

    def unflatten(self, dim: int, sizes: Sequence[int]) -> Self:
        """Split one dim into several."""
        dim = as_dim(dim, self.ndim)
        if self.shape[dim] == -1 or not len(sizes):
            raise SpecError(f"cannot split dim {dim} of {tuple(self.shape)} into {tuple(sizes)}")
        split = infer(self.shape[dim : dim + 1], as_sizes(sizes))
        return self._rebatch(Regroup.replace(self.shape, dim, dim + 1, split))

    def squeeze(self, dim: ShapeLike | None = None) -> Self:
        """Remove dims of size 1: the given ones, or all batch dims."""
        dims: Sequence[int] = range(self.ndim - self._event_dims)
        if dim is not None:
            dims = [as_dim(d, max(self.ndim, 1)) for d in as_sizes(dim)]
        return self._rebatch(Regroup.squeeze(self.shape, dims))

    def unsqueeze(self, dim: int) -> Self:
        """Insert a dim of size 1."""
        dim = as_dim(dim, self.ndim + 1)
        batch_dims = self.ndim - self._event_dims
        if all(size == 1 for size in self.shape[batch_dims:]):
            dim = min(dim, batch_dims)  # the same result, and a one-element value stays last
        return self._rebatch(Regroup.replace(self.shape, dim, dim, (1,)))

    def unbind(self, dim: int = 0) -> tuple[Self, ...]:
        """The specs along one dim."""
        dim = as_dim(dim, self.ndim)
        if self.shape[dim] == -1 or dim >= self.ndim - self._event_dims:
            raise DimError(f"dim {dim} of {tuple(self.shape)} is not a batch dim of fixed size")
        return tuple(self._index((*[ALL] * dim, i)) for i in range(self.shape[dim]))

    def make_neg_dim(self, dim: int) -> None:
        """Make one dim dynamic, in place."""
        dim = as_dim(dim, self.ndim)
        self._become(self.expand(*self.shape[:dim], -1, *self.shape[dim + 1 :]))

    def __getitem__(self, index: Any) -> Self:
        return self._index(index)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.unbind(0))

    def _index(self, index: Any) -> Self:
        return self._rebatch(Index(self.shape, index, self._event_dims))

    @classmethod
    def implements_for_spec(cls, torch_function: Callable[..., Any]) -> Callable[[F], F]:
        """A decorator that says what a torch function does when it is given specs."""

        def register(implementation: F) -> F:
            cls.SPEC_HANDLED_FUNCTIONS[torch_function] = implementation
            return implementation

        return register

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func not in cls.SPEC_HANDLED_FUNCTIONS:
            return NotImplemented
        return cls.SPEC_HANDLED_FUNCTIONS[func](*args, **kwargs or {})

    # Sampling

    @abstractmethod
    def rand(
        self,
        shape: ShapeLike | None = None,
        mask: Any = None,
        generator: torch.Generator | None = None,
        fallback: Any = None,
    ) -> Any:
        """A random member.

        Args:
            shape: Leading dims to put before the spec's own.
            mask: The categories allowed in this call, combined with a stored mask by AND. Its
                leading dims broadcast with `shape`. For a container, a mapping over some keys.
            generator: The source of randomness, by default torch's global one.
            fallback: The value for a mask row that allows nothing. Without it such a row is an
                error, and finding out waits for the device.
        """

    def sample(self, shape: ShapeLike | None = None, **options: Any) -> Any:
        """Another name for `rand`."""
        return self.rand(shape, **options)

    @abstractmethod
    def zero(self, shape: ShapeLike | None = None) -> Any:
        """Zeros in the form of a sample, whether or not they are a member."""

    @abstractmethod
    def one(self, shape: ShapeLike | None = None) -> Any:
        """Ones in the form of a sample, whether or not they are a member."""

    def zeros(self, shape: ShapeLike | None = None) -> Any:
        """Another name for `zero`."""
        return self.zero(shape)

    def ones(self, shape: ShapeLike | None = None) -> Any:
        """Another name for `one`."""
        return self.one(shape)

    # Membership: `is_in`, `valid` and `check` are three readings of `_inspect`

    @abstractmethod
    def _inspect(self, val: Any, mask: Any, strict: bool) -> list[Finding]:
        """Every rule of the spec, with where the value breaks it. A bad value never raises."""

    @abstractmethod
    def _value_shape(self, val: Any) -> Shape | None:
        """The leading dims of a value followed by the spec's own, if the value shows them."""

    def is_in(self, val: Any, mask: Any = None) -> bool:
        """Whether the value is a member: of the spec's dtype and shape, behind any leading dims.

        Args:
            val: The value. A bad one never raises.
            mask: As for `rand`.
        """
        return not any_occurs(self._findings(val, mask, False, "is_in"))

    def contains(self, item: Any) -> bool:
        """Another name for `is_in`."""
        return self.is_in(item)

    def __contains__(self, item: Any) -> bool:
        return self.is_in(item)

    def valid(self, val: Any, mask: Any = None, batch_dims: int | None = None) -> Tensor:
        """Which rows of a batch are members, as a bool tensor. It never waits for the device.

        Args:
            val: The batch.
            mask: As for `rand`.
            batch_dims: How many of the value's dims the result keeps: by default those in front
                of the spec's own shape.
        """
        findings = self._findings(val, mask, False, "valid")
        malformed = any(found.is_structural() and not found.stacks for found in findings)
        shape = self._value_shape(val) or ()
        if batch_dims is None:
            batch_dims = max(len(shape) - self.ndim, 0)
        elif batch_dims < 0 or (batch_dims > len(shape) - self._event_dims and not malformed):
            raise SpecError(f"a value of shape {tuple(shape)} has no {batch_dims} batch dims")
        device, batch = device_of(val) or HOST, shape[:batch_dims]
        if malformed or not findings:
            return torch.full(batch, not malformed, dtype=torch.bool, device=device)
        bad = findings[0].rows(batch_dims, device)
        for finding in findings[1:]:
            bad = bad | finding.rows(batch_dims, device)
        return ~bad.expand(batch)

    def check(self, val: Any, mask: Any = None, strict: bool = False) -> Report:
        """What is wrong with a value, by key and index.

        With `strict`, extra keys and values that are not finite count too.
        """
        findings = self._findings(val, mask, strict, "check")
        return Report(tuple(v for finding in findings for v in finding.violations()))

    def assert_is_in(self, value: Any, mask: Any = None) -> None:
        """Raise an `AssertionError` with the text of `check` unless the value is a member."""
        if not self.is_in(value, **Call(mask).options()):
            raise AssertionError(str(self.check(value, **Call(mask).options())))

    def type_check(self, value: Any, key: Any = None) -> None:
        """Raise a `TypeError` unless the value has the spec's dtype."""
        if self.dtype is not None and value.dtype is not self.dtype:
            place = "" if key is None else f" for {key!r}"
            raise TypeError(f"expected {self.dtype}{place}, got {value.dtype}")

    # Converting

    @abstractmethod
    def project(self, val: Any, mask: Any = None, fallback: Any = None) -> Any:
        """The nearest member, in the spec's dtype and on the value's device.

        No tensor is written to; a container rebinds the entries of the value and returns it.
        `mask` and `fallback` are as for `rand`.
        """

    def _projection(self, val: Any, mask: Any, fallback: Any) -> Any:
        """As `project`, but leaving a nested value as it is."""
        return self.project(val, mask, fallback)

    @abstractmethod
    def encode(self, val: Any, *, ignore_device: bool = False, batch_dims: int = 0) -> Any:
        """Outside data in the form of a sample. Data that would change is refused.

        Args:
            val: Numbers, lists, arrays or tensors, nested as the spec is.
            ignore_device: Leave the result where the data is.
            batch_dims: How many leading dims the data has in front of the spec's own.
        """

    @abstractmethod
    def to_numpy(self, val: Any, safe: bool | None = None) -> Any:
        """The inverse of `encode`. With `safe`, a value that is no member raises."""

    def memoize_encode(self, mode: bool = True) -> None:  # noqa: B027
        """Does nothing: `encode` is fast without a memo. Kept for code written for TorchRL."""

    def erase_memoize_cache(self) -> None:  # noqa: B027
        """Does nothing, as there is no memo. Kept for code written for TorchRL."""

    # Counting

    def cardinality(self) -> Number:
        """How many values `enumerate` lists, ignoring masks; `inf` for a continuous spec."""
        raise NotImplementedError(f"the values of a {kind_of(self)} cannot be counted")

    def enumerate(self, use_mask: bool = False) -> Any:
        """All values along a new first dim. A result of more than 2**27 elements is refused."""
        raise NotImplementedError(f"the values of a {kind_of(self)} cannot be listed")

    def index(self, index: Tensor, tensor_to_index: Tensor) -> Tensor:
        """The elements of the last dim of `tensor_to_index` that the sample `index` chooses."""
        raise NotImplementedError(f"the values of a {kind_of(self)} are not indices")

    def _elements(self) -> int:
        """How many tensor elements one sample has."""
        children = [child._elements() for child in self._entries().values() if child is not None]
        return sum(children) if children else abs(math.prod(self.shape))

    def _check_enumerable(self, count: Number) -> int:
        """Refuse to list `count` values if they are too many."""
        if count == math.inf:
            raise NotImplementedError(f"a continuous {kind_of(self)} has no list of values")
        if count * max(self._elements(), 1) > ENUMERATION_LIMIT:
            amount = count if count < 10**18 else "over 10**18"
            raise SpecError(
                f"listing {amount} values of shape {tuple(self.shape)} would pass the limit of "
                f"{ENUMERATION_LIMIT} elements; enumerate a part of the spec, or sample it"
            )
        return int(count)

    # How containers call their children. A subclass's override is used, and gets only the
    # options that were given, since one written for TorchRL takes none.

    def _draw_for(self, shape: Shape, call: Call) -> Any:
        if "rand" in self._overrides:
            return self.rand(shape or None, **call.options())
        return self.rand(shape or None, call.mask, call.generator, call.fallback)

    def _findings(self, val: Any, mask: Any, strict: bool, caller: str = "") -> list[Finding]:
        findings = self._inspect(val, mask, strict)
        if not self._overrides:
            return findings
        return overrides.apply_verdicts(self, val, findings, caller, mask is None and not strict)

    def _projected(self, val: Any, call: Call) -> Any:
        if "project" in self._overrides:
            return self.project(shallow_copy(val), **call.options())
        return self._projection(val, call.mask, call.fallback)

    # What containers ask of their children

    def _entries(self) -> "dict[str, TensorSpec | None]":
        """The specs of the entries that masks and values can name."""
        return {}

    def _names(self) -> Collection[str]:
        return self._entries()

    def _get(self, name: str) -> Any:
        return self._entries()[name]

    def _inner_ndim(self, name: str, spec: "TensorSpec") -> int:
        """How many dims an entry's value has behind those of this spec."""
        return spec.ndim - self.ndim

    def _current_plan(self) -> Any:
        """The `Plan` of a tree that has one."""
        return None

    def _shortcut(self, run: Callable[..., Any], *arguments: Any) -> Any:
        """`run(plan, *arguments)`; `None` if there is no plan, or anything is unusual.

        That includes all errors, since the plain code words them and names the key at fault.
        """
        plan = self._current_plan()
        try:
            return None if plan is None else run(plan, *arguments)
        except (RuntimeError, TypeError, ValueError, AttributeError):
            return None

    def _describes_nothing(self) -> bool:
        """Whether the spec asks nothing of a value, not even that it is there."""
        return False

    @property
    def _mask_ndim(self) -> int:
        """How many dims a mask has without leading dims."""
        raise SpecError(f"this {kind_of(self)} takes no mask tensor")

    def _read_mask(self, mask: Any) -> Any:
        """The mask in our layout, if it comes in that of another library."""
        return mask

    def _mask_batch(self, mask: Any) -> Shape:
        """The leading dims that a mask gives to samples."""
        shape = shape_of(self._read_mask(mask))
        return shape[: max(len(shape) - self._mask_ndim, 0)]


def _new_direct_subclass(cls: type[TensorSpec], *arguments: Any, **options: Any) -> TensorSpec:
    """Say what to do, where Python would list private abstract methods. A mixin passes."""
    if cls._inspect is TensorSpec._inspect:
        raise TypeError(
            f"{cls.__name__} derives directly from TensorSpec; derive it from tensorspecs.Leaf and "
            "write _rand, _faults and _project, or from a built-in kind such as Bounded"
        )
    return object.__new__(cls)


def _clone(spec: TensorSpec) -> TensorSpec:
    return spec.clone()


@TensorSpec.implements_for_spec(torch.squeeze)
def _squeeze(input: TensorSpec, dim: int | None = None) -> TensorSpec:
    return input.squeeze(dim)


@TensorSpec.implements_for_spec(torch.unsqueeze)
def _unsqueeze(input: TensorSpec, dim: int) -> TensorSpec:
    return input.unsqueeze(dim)


@TensorSpec.implements_for_spec(torch.index_select)
def _index_select(input: TensorSpec, dim: int, index: Tensor) -> TensorSpec:
    if index.ndim > 1 or index.dtype is torch.bool or bool((index < 0).any()):
        raise DimError("index_select takes a vector of ints that are not negative")
    return input._index((*[ALL] * as_dim(dim, input.ndim), index.reshape(-1)))
