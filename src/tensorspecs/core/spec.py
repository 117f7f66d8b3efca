"""The base class of all specs.

A kind lists its state as fields. Building, copying, comparing, moving and reshaping are written
here, once, over that list. The methods about values are abstract, or follow from `_inspect`.
"""

import math
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from copy import deepcopy
from typing import Any, ClassVar, Self, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tensorspecs.core import overrides, pickling, printing
from tensorspecs.core.call import Call
from tensorspecs.core.devices import HOST, DeviceLike, read_to_arguments
from tensorspecs.core.dtypes import Number
from tensorspecs.core.errors import DETACHED, DimError, SpecError
from tensorspecs.core.fields import REQUIRED, Child, Field, Static
from tensorspecs.core.indexing import ALL, Index
from tensorspecs.core.masks import shape_of
from tensorspecs.core.nested import device_of, shallow_copy
from tensorspecs.core.printing import kind_of
from tensorspecs.core.report import Finding, Report, any_occurs
from tensorspecs.core.shape_ops import Expand, Regroup, ShapeOp, infer
from tensorspecs.core.shapes import Shape, ShapeLike, as_dim, as_shape, as_sizes

F = TypeVar("F", bound=Callable[..., Any])
S = TypeVar("S", bound="TensorSpec")

#: The most tensor elements that `enumerate` will produce.
_ENUMERATION_LIMIT = 2**27


class TensorSpec(ABC):
    """The base class of all specs. A spec describes a tensor, or a tree of tensors.

    It has a shape, a dtype, a device and a set of allowed values, which are called its members.
    Every method about values also takes a batch, whose dims come before the spec's shape. To write
    a new kind of spec, derive from `Leaf`.

    Attributes:
        shape: The shape of a sample. A size of -1 is dynamic: it stands for any length.
        dtype: The dtype of a sample, or `None` if the spec has no single one.
        device: Where samples are made, or `None` if the spec has no single device.

    Example:
        >>> import tensorspecs as ts
        >>> spec = ts.Bounded(-1, 1, (2,))
        >>> isinstance(spec, ts.TensorSpec), spec.shape, spec.dtype
        (True, torch.Size([2]), torch.float32)
        >>> spec.is_in(spec.rand((64,)))
        True
    """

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

    #: For a spec that `detach_entry` has made read-only, a reference to itself.
    _detached: "weakref.ref[TensorSpec] | None" = None

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls._read_class_body()

    @classmethod
    def _read_class_body(cls) -> None:
        """Note the fields that the class declares, and what it overrides."""
        members = {name: v for base in cls.__mro__[::-1] for name, v in vars(base).items()}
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
        """Another name for `ndim`, as on a tensor.

        Returns:
            The number of dims.

        Example:
            >>> import tensorspecs as ts
            >>> ts.Unbounded((4, 3)).ndimension()
            2
        """
        return len(self.shape)

    @property
    def _event_dims(self) -> int:
        """`event_dims`, which for some kinds depends on the spec's state."""
        return self.event_dims

    # State

    def _declare(self, values: Mapping[str, Any]) -> None:
        """Set the fields of a new spec from values by name, and check them."""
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
            if value is not field.default:
                value = field.read(value)
            self.__dict__[field.slot] = value
        self._complete()
        self._link()

    def _complete(self) -> None:
        """Bring freshly read state into its stored form, or raise."""
        self._validate()

    def _validate(self) -> None:  # noqa: B027
        """Raise if the fields are impossible, or contradict each other.

        It runs whenever a spec is built, loaded, cast or edited.

        Raises:
            SpecError: If the state is impossible.

        Example:
            >>> import tensorspecs as ts
            >>> class Signed(ts.Unbounded):
            ...     def _validate(self):
            ...         super()._validate()
            ...         if not self.dtype.is_signed:
            ...             raise ts.SpecError("a Signed needs a signed dtype")
            >>> Signed((2,)).to(torch.uint8)
            Traceback (most recent call last):
            tensorspecs.core.errors.SpecError: a Signed needs a signed dtype
        """

    def _link(self) -> None:  # noqa: B027
        """Connect a container to its children, after it was loaded or copied."""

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
        known = {"_detached", *self._transient, *[field.slot for field in self._fields.values()]}
        return {name: value for name, value in self.__dict__.items() if name not in known}

    def _children(self) -> Iterator["TensorSpec"]:
        for field in self._child_fields:
            yield from field.specs(self.__dict__[field.slot])

    def __setattr__(self, name: str, value: Any) -> None:
        field = self._fields.get(name)
        if field is None:
            object.__setattr__(self, name, value)
        else:
            self._require_attached()
            self._assign(field, value)

    def _is_detached(self) -> bool:
        """Whether the spec only stands for an entry. A copy of such a spec is like any other."""
        return self._detached is not None and self._detached() is self

    def _require_attached(self) -> None:
        if self._is_detached():
            raise SpecError(DETACHED)

    def _assign(self, field: Field, value: Any) -> None:
        """Set a field. The value is tried on a copy first, so a bad one changes nothing."""
        trial = self._copy()
        trial.__dict__[field.slot] = value = field.read(value)
        trial._validate()
        self.__dict__[field.slot] = value

    def _become(self, other: Self) -> None:
        """Take over the fields of a spec that was derived from this one."""
        self._require_attached()
        for field in self._fields.values():
            self.__dict__[field.slot] = other.__dict__[field.slot]

    def _up_to_date(self) -> Self:
        """The spec with every edit checked and applied. Only a leaf has edits that wait."""
        return self

    def _preview(self) -> Self:
        """The spec with its edits if they are valid, without committing to them or raising."""
        return self

    # Copying, comparing and printing

    def _copy(self) -> Self:
        """All state in a new object, which shares the children. No constructor runs."""
        result = object.__new__(type(self))
        result.__dict__.update(self.__dict__)
        return result

    def _map_children(self, change: Callable[[Any], Any]) -> Self:
        """A copy with `change(child)` in the place of each child."""
        result = self._copy()
        state = result.__dict__
        for field in self._child_fields:
            state[field.slot] = field.map(state[field.slot], change)
        return result

    def clone(self) -> Self:
        """Copy the spec, with all the specs inside it.

        Returns:
            An equal spec. Editing one of the two leaves the other as it is.

        Example:
            >>> import tensorspecs as ts
            >>> spec = ts.Bounded(0, 1, (2,))
            >>> wider = spec.clone()
            >>> wider.high = 5
            >>> spec.high, wider.high
            (tensor([1., 1.]), tensor([5., 5.]))
        """
        if self._child_fields:
            return self._map_children(_clone)
        return self._copy()

    def __copy__(self) -> Self:
        return self._map_children(lambda child: child)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        result = memo[id(self)] = self._map_children(lambda child: deepcopy(child, memo))
        slots = [field.slot for field in self._fields.values() if isinstance(field, Static)]
        plain_values = {slot: self.__dict__[slot] for slot in slots} | self._extras()
        result.__dict__.update(deepcopy(plain_values, memo))
        result._link()
        return result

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
        """Move the spec to a device, cast it to a dtype, or both, as `Tensor.to` does.

        The device is first used when values are needed, so it need not exist on this machine. A
        container casts all its leaves, integer ones too; `half` and `float` cast only floats.

        Args:
            *args: A device, a dtype, both in that order, or a tensor or spec that has both.
            device: The new device.
            dtype: The new dtype. For an integer dtype, bounds round inward.
            non_blocking: Has no effect.
            copy: Return a new spec even if nothing changes.
            memory_format: Has no effect.
            **other: The first argument by name: `dest`, `other` or `tensor`.

        Returns:
            A new spec, or the spec itself if nothing changes and `copy` is false.

        Raises:
            SpecError: If the dtype cannot hold the categories, or any value within the bounds.

        Example:
            >>> import tensorspecs as ts
            >>> ts.Bounded(0.5, 3.5, (2,)).to("cuda:1", torch.int64)
            Bounded(low=1, high=3, shape=(2,), dtype=int64, device=cuda:1)
        """
        new_device, new_dtype, positional_copy = read_to_arguments(args, other, device, dtype)
        return self._to(new_device, new_dtype, floats_only=False, copy=copy or positional_copy)

    def cpu(self) -> Self:
        """Move the spec to the CPU.

        Returns:
            The result of `to("cpu")`.

        Example:
            >>> import tensorspecs as ts
            >>> ts.Categorical(3, device="cuda:1").cpu().device
            device(type='cpu')
        """
        return self.to("cpu")

    def cuda(self, device: DeviceLike | None = None) -> Self:
        """Move the spec to a CUDA device.

        Args:
            device: The device or its index, by default the current CUDA device.

        Returns:
            The result of `to` for that device.

        Example:
            >>> import tensorspecs as ts
            >>> ts.Categorical(3).cuda(1).device
            device(type='cuda', index=1)
        """
        if isinstance(device, int):
            return self.to(f"cuda:{device}")
        return self.to(device or "cuda")

    def half(self) -> Self:
        """Cast the floating leaves to float16, as `nn.Module.half` casts parameters.

        Returns:
            A spec in which integer and bool leaves keep their dtypes.

        Example:
            >>> import tensorspecs as ts
            >>> spec = ts.Composite(force=ts.Unbounded((2,)), move=ts.Categorical(3)).half()
            >>> spec["force"].dtype, spec["move"].dtype
            (torch.float16, torch.int64)
        """
        return self._to(None, torch.float16, floats_only=True)

    def bfloat16(self) -> Self:
        """Cast the floating leaves to bfloat16.

        Returns:
            A spec in which integer and bool leaves keep their dtypes.

        Example:
            >>> import tensorspecs as ts
            >>> ts.Unbounded((2,)).bfloat16().dtype
            torch.bfloat16
        """
        return self._to(None, torch.bfloat16, floats_only=True)

    def float(self) -> Self:
        """Cast the floating leaves to float32.

        Returns:
            A spec in which integer and bool leaves keep their dtypes.

        Example:
            >>> import tensorspecs as ts
            >>> ts.Unbounded((2,), dtype=torch.float64).float().dtype
            torch.float32
            >>> ts.Categorical(3).float().dtype
            torch.int64
        """
        return self._to(None, torch.float32, floats_only=True)

    def double(self) -> Self:
        """Cast the floating leaves to float64.

        Returns:
            A spec in which integer and bool leaves keep their dtypes.

        Example:
            >>> import tensorspecs as ts
            >>> ts.Unbounded((2,)).double().dtype
            torch.float64
        """
        return self._to(None, torch.float64, floats_only=True)

    def clear_device_(self) -> Self:
        """Set the device of every Composite in the spec to `None`, in place.

        Leaves keep their devices. Such a Composite can then hold entries on different devices.

        Returns:
            The spec itself.

        Example:
            >>> import tensorspecs as ts
            >>> spec = ts.Composite(move=ts.Categorical(3), device="cpu").clear_device_()
            >>> spec.device, spec["move"].device
            (None, device(type='cpu'))
        """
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
        result = self._map_children(lambda child: child._convert(device, dtype, floats_only))
        if device is not None and "device" in self._fields:
            result.__dict__["device"] = device
        return result

    # Shape operations, each of which mirrors the method of `Tensor`

    def _rebatch(self, op: ShapeOp) -> Self:
        """A copy with one operation applied to the batch dims of every parameter and child."""
        result = self._copy()
        state = result.__dict__
        if op.old and len(op.old) > len(result.shape) - result._event_dims:
            raise DimError(
                f"this would change the last dim of a {kind_of(self)} of shape "
                f"{tuple(self.shape)}, which holds a single value; use the dims before it"
            )
        if "shape" in state:
            state["shape"] = op.shape(state["shape"])
        for field in self._child_fields:
            if field.batched:
                state[field.slot] = field.map(state[field.slot], lambda child: child._rebatch(op))
            else:
                state[field.slot] = field.map(state[field.slot], _clone)
        return result

    def expand(self, *shape: ShapeLike) -> Self:
        """Add leading dims, or repeat dims of size 1. No bound or mask is copied.

        Args:
            *shape: The new shape. Unlike in `Tensor.expand`, a size of -1 makes that dim dynamic.

        Returns:
            A spec of that shape.

        Example:
            >>> import tensorspecs as ts
            >>> ts.Bounded(0, [1, 2]).expand(8, 2)
            Bounded(low=0, high=[1.0, 2.0], shape=(8, 2), dtype=float32, device=cpu)
        """
        return self._rebatch(Expand(self.shape, as_shape(shape[0] if len(shape) == 1 else shape)))

    def reshape(self, *shape: ShapeLike) -> Self:
        """Arrange the same elements in another shape. `view` is another name for this.

        Args:
            *shape: The new shape. One size may be -1, and is then worked out. In a spec that has
                dynamic dims, -1 stands for those instead.

        Returns:
            A spec of that shape, in which bounds and masks have moved with their elements.

        Raises:
            SpecError: If the sizes do not fit, or if a dim that holds a single value would
                change, such as the last dim of a OneHot.

        Example:
            >>> import tensorspecs as ts
            >>> ts.Bounded(0, [1, 2, 3, 4]).reshape(2, -1).high
            tensor([[1., 2.],
                    [3., 4.]])
        """
        sizes = as_shape(shape[0] if len(shape) == 1 else shape)
        return self._rebatch(Regroup.reshape(self.shape, sizes))

    view = reshape

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> Self:
        """Merge neighbouring dims into one.

        Args:
            start_dim: The first dim to merge.
            end_dim: The last dim to merge.

        Returns:
            A spec with fewer dims.

        Example:
            >>> import tensorspecs as ts
            >>> ts.OneHot(3, shape=(4, 2, 3)).flatten(0, 1).shape
            torch.Size([8, 3])
        """
        start, end = (as_dim(dim, max(self.ndim, 1)) for dim in (start_dim, end_dim))
        if start > end:
            raise DimError(f"start_dim {start_dim} comes after end_dim {end_dim}")
        merged = self.shape[start : end + 1]
        size = -1 if -1 in merged else math.prod(merged)
        return self._rebatch(Regroup.replace(self.shape, start, end + 1, as_shape(size)))

    def unflatten(self, dim: int, sizes: Sequence[int]) -> Self:
        """Split one dim into several.

        Args:
            dim: The dim to split.
            sizes: The sizes of the new dims. One may be -1, and is then worked out.

        Returns:
            A spec with more dims.

        Example:
            >>> import tensorspecs as ts
            >>> ts.Unbounded((8, 3)).unflatten(0, (2, -1)).shape
            torch.Size([2, 4, 3])
        """
        dim = as_dim(dim, self.ndim)
        if self.shape[dim] == -1 or not len(sizes):
            raise SpecError(f"cannot split dim {dim} of {tuple(self.shape)} into {tuple(sizes)}")
        split = infer(self.shape[dim : dim + 1], as_sizes(sizes))
        return self._rebatch(Regroup.replace(self.shape, dim, dim + 1, split))

    def squeeze(self, dim: ShapeLike | None = None) -> Self:
        """Remove dims of size 1.

        Args:
            dim: The dim or dims to remove if their size is 1. By default all, except one that
                holds a single value, such as the last dim of a OneHot.

        Returns:
            A spec without those dims.

        Example:
            >>> import tensorspecs as ts
            >>> ts.Unbounded((1, 3, 1)).squeeze(0).shape
            torch.Size([3, 1])
        """
        dims: Sequence[int] = range(self.ndim - self._event_dims)
        if dim is not None:
            dims = [as_dim(d, max(self.ndim, 1)) for d in as_sizes(dim)]
        return self._rebatch(Regroup.squeeze(self.shape, dims))

    def unsqueeze(self, dim: int) -> Self:
        """Insert a dim of size 1.

        Args:
            dim: The position of the new dim.

        Returns:
            A spec with one more dim.

        Example:
            >>> import tensorspecs as ts
            >>> ts.Unbounded((3,)).unsqueeze(0).shape
            torch.Size([1, 3])
        """
        dim = as_dim(dim, self.ndim + 1)
        batch_dims = self.ndim - self._event_dims
        if all(size == 1 for size in self.shape[batch_dims:]):
            dim = min(dim, batch_dims)  # the same result, and a one-element value stays last
        return self._rebatch(Regroup.replace(self.shape, dim, dim, (1,)))

    def unbind(self, dim: int = 0) -> tuple[Self, ...]:
        """Take the spec apart along one dim.

        Args:
            dim: The dim to remove.

        Returns:
            A spec for each index of that dim.

        Example:
            >>> import tensorspecs as ts
            >>> [spec.high for spec in ts.Bounded(0, [1, 2]).unbind(0)]
            [tensor(1.), tensor(2.)]
        """
        dim = as_dim(dim, self.ndim)
        if self.shape[dim] == -1 or dim >= self.ndim - self._event_dims:
            raise DimError(f"dim {dim} of {tuple(self.shape)} is not a batch dim of fixed size")
        return tuple(self._index((*[ALL] * dim, i)) for i in range(self.shape[dim]))

    def make_neg_dim(self, dim: int) -> None:
        """Make one dim dynamic, in place, so that values may have any length along it.

        Args:
            dim: The dim whose size becomes -1.

        Raises:
            SpecError: If a bound or a mask varies along that dim.

        Example:
            >>> import tensorspecs as ts
            >>> spec = ts.Unbounded((5, 3))
            >>> spec.make_neg_dim(0)
            >>> spec.shape, spec.is_in(torch.zeros(9, 3))
            (torch.Size([-1, 3]), True)
        """
        dim = as_dim(dim, self.ndim)
        self._become(self.expand(*self.shape[:dim], -1, *self.shape[dim + 1 :]))

    def __getitem__(self, index: Any) -> Self:
        return self._index(index)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.unbind(0))

    def _index(self, index: Any) -> Self:
        part = self._rebatch(Index(self.shape, index, self._event_dims))
        if self._is_detached():
            self._detach_part(part)
        return part

    def _detach_part(self, part: "TensorSpec") -> None:
        """Make what was indexed out of this spec refuse edits, which would not reach it."""
        part.__dict__["_detached"] = weakref.ref(part)

    @classmethod
    def implements_for_spec(cls, torch_function: Callable[..., Any]) -> Callable[[F], F]:
        """Define what a torch function does when it is given specs.

        Args:
            torch_function: A function that supports `__torch_function__`, such as `torch.clone`.

        Returns:
            A decorator for the implementation, which then serves all kinds of spec.

        Example:
            >>> import tensorspecs as ts
            >>> @ts.TensorSpec.implements_for_spec(torch.numel)
            ... def numel(spec):
            ...     return spec.shape.numel()
            >>> torch.numel(ts.Unbounded((4, 3)))
            12
        """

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
        """Draw a random member.

        Args:
            shape: Batch dims to put before the spec's shape.
            mask: What is allowed in this call: a flag for each category, `Within` for a Bounded
                or an Unbounded, or a mapping over some keys for a container. A stored mask
                applies too. The mask's leading dims broadcast with `shape`.
            generator: The source of randomness, by default torch's global one.
            fallback: The value for a mask row that allows nothing. Without it such a row is an
                error, and finding out waits for the device.

        Returns:
            A tensor in the spec's dtype and on its device. A container gives a TensorDict, or
            what its class describes.

        Raises:
            SpecError: If the mask does not fit, or a row of it allows nothing and there is no
                `fallback`.

        Example:
            >>> import tensorspecs as ts
            >>> ts.Bounded(-1, 1, (2,)).rand((64,)).shape
            torch.Size([64, 2])
            >>> legal = torch.tensor([[False, True, False], [False, False, False]])
            >>> ts.Categorical(3).rand(mask=legal, fallback=-1)
            tensor([ 1, -1])
        """

    def sample(self, shape: ShapeLike | None = None, **options: Any) -> Any:
        """Another name for `rand`.

        Args:
            shape: Batch dims to put before the spec's shape.
            **options: `mask`, `generator` and `fallback`, as for `rand`.

        Returns:
            A random member.

        Example:
            >>> import tensorspecs as ts
            >>> ts.Categorical(3).sample((2,), mask=[False, False, True])
            tensor([2, 2])
        """
        return self.rand(shape, **options)

    @abstractmethod
    def zero(self, shape: ShapeLike | None = None) -> Any:
        """Make zeros in the form of a sample, for example to fill a buffer.

        Args:
            shape: Batch dims to put before the spec's shape.

        Returns:
            Zeros, whether or not they are a member. A Text gives empty strings, and a NonTensor
            its `example_data`.

        Example:
            >>> import tensorspecs as ts
            >>> ts.Bounded(1, 2, (3,)).zero()
            tensor([0., 0., 0.])
        """

    @abstractmethod
    def one(self, shape: ShapeLike | None = None) -> Any:
        """Make ones in the form of a sample.

        Args:
            shape: Batch dims to put before the spec's shape.

        Returns:
            Ones, whether or not they are a member. A Text gives the first character of its
            charset, and a NonTensor its `example_data`.

        Example:
            >>> import tensorspecs as ts
            >>> ts.Categorical(3).one((2,))
            tensor([1, 1])
        """

    def zeros(self, shape: ShapeLike | None = None) -> Any:
        """Another name for `zero`.

        Args:
            shape: Batch dims to put before the spec's shape.

        Returns:
            Zeros in the form of a sample.

        Example:
            >>> import tensorspecs as ts
            >>> ts.Categorical(3).zeros((2,))
            tensor([0, 0])
        """
        return self.zero(shape)

    def ones(self, shape: ShapeLike | None = None) -> Any:
        """Another name for `one`.

        Args:
            shape: Batch dims to put before the spec's shape.

        Returns:
            Ones in the form of a sample.

        Example:
            >>> import tensorspecs as ts
            >>> ts.Unbounded((2,)).ones()
            tensor([1., 1.])
        """
        return self.one(shape)

    # Membership: `is_in`, `valid` and `check` all follow from `_inspect`

    @abstractmethod
    def _inspect(self, val: Any, mask: Any, strict: bool) -> list[Finding]:
        """Every rule of the spec, with where the value breaks it. A bad value never raises."""

    @abstractmethod
    def _value_shape(self, val: Any) -> Shape | None:
        """The leading dims of a value and then the spec's dims; `None` if it has no shape."""

    def is_in(self, val: Any, mask: Any = None) -> bool:
        """Tell whether a value, or every row of a batch, is a member.

        A member has the spec's dtype, and its shape after any batch dims. It may be on any device.

        Args:
            val: The value. It may be anything: a wrong one gives `False`, never an error.
            mask: What is allowed in this call, as for `rand`.

        Returns:
            A Python bool, which on an accelerator means a wait. `valid` avoids that.

        Example:
            >>> import tensorspecs as ts
            >>> spec = ts.Bounded(0, 1, (2,))
            >>> spec.is_in(torch.tensor([0.0, 0.5])), spec.is_in(torch.tensor([0.0, 1.5]))
            (True, False)
            >>> spec.is_in(torch.zeros(2, dtype=torch.float64))
            False
        """
        return not any_occurs(self._findings(val, mask, False, "is_in"))

    def contains(self, item: Any) -> bool:
        """Another name for `is_in`, as is `item in spec`.

        Args:
            item: The value.

        Returns:
            Whether it is a member.

        Example:
            >>> import tensorspecs as ts
            >>> ts.Categorical(3).contains(torch.tensor(3))
            False
        """
        return self.is_in(item)

    def __contains__(self, item: Any) -> bool:
        return self.is_in(item)

    def valid(self, val: Any, mask: Any = None, batch_dims: int | None = None) -> Tensor:
        """Tell which rows of a batch are members, without waiting for the device.

        Args:
            val: The batch.
            mask: What is allowed in this call, as for `rand`.
            batch_dims: How many of the value's dims the result keeps, by default those before
                the spec's shape.

        Returns:
            A bool tensor on the value's device. It is all false if the dtype or shape is wrong.

        Example:
            >>> import tensorspecs as ts
            >>> ts.Bounded(0, 1, (2,)).valid(torch.tensor([[0.0, 0.5], [0.0, 1.5]]))
            tensor([ True, False])
        """
        return self._valid_rows(self._findings(val, mask, False, "valid"), val, batch_dims)

    def _valid_rows(self, findings: list[Finding], val: Any, batch_dims: int | None) -> Tensor:
        """The rows of a value that none of the findings is about."""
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
        """Say what is wrong with a value, by key and index.

        Args:
            val: The value, or a batch. A wrong one is reported, and never raises.
            mask: What is allowed in this call, as for `rand`.
            strict: Also report keys that the spec lacks, NaN and infinity.

        Returns:
            A report, which is true if nothing is wrong. It has the first place at which each
            rule is broken, and how often that happens.

        Example:
            >>> import tensorspecs as ts
            >>> spec = ts.Composite(force=ts.Bounded(0, 1, (2,)))
            >>> print(spec.check({"force": torch.tensor([0.5, 1.5])}))
            force[1] = 1.5 is above 1.0 (1 of 2 values)
        """
        findings = self._findings(val, mask, strict, "check")
        return Report(tuple(v for finding in findings for v in finding.violations()))

    def assert_is_in(self, value: Any, mask: Any = None) -> None:
        """Raise unless a value is a member.

        Args:
            value: The value, or a batch.
            mask: What is allowed in this call, as for `rand`.

        Raises:
            AssertionError: With the text of `check`.

        Example:
            >>> import tensorspecs as ts
            >>> ts.Categorical(3).assert_is_in(torch.tensor([0, 7]))
            Traceback (most recent call last):
            AssertionError: value[1] = 7 is above 2 (1 of 2 values)
        """
        options = Call(mask).options()  # an override that was written for TorchRL takes no mask
        if not self.is_in(value, **options):
            raise AssertionError(str(self.check(value, **options)))

    def type_check(self, value: Any, key: Any = None) -> None:
        """Raise unless a tensor has the spec's dtype. A Text or a NonTensor checks nothing.

        Args:
            value: The tensor.
            key: A name for it in the message.

        Raises:
            TypeError: If the dtype is another.

        Example:
            >>> import tensorspecs as ts
            >>> ts.Categorical(3).type_check(torch.tensor(1.0), "move")
            Traceback (most recent call last):
            TypeError: expected torch.int64 for 'move', got torch.float32
        """
        if self.dtype is not None and value.dtype is not self.dtype:
            place = "" if key is None else f" for {key!r}"
            raise TypeError(f"expected {self.dtype}{place}, got {value.dtype}")

    # Converting

    @abstractmethod
    def project(self, val: Any, mask: Any = None, fallback: Any = None) -> Any:
        """Find the nearest member, for example by clamping to the bounds.

        No tensor is written to. A container puts the new tensors into the TensorDict or dict that
        it was given, and returns that.

        Args:
            val: The value, or a batch, in any dtype.
            mask: What is allowed in this call, as for `rand`.
            fallback: The value for a mask row that allows nothing, as for `rand`.

        Returns:
            A member in the spec's dtype, on the value's device. A member keeps its values.

        Raises:
            SpecError: If the value's shape does not end in the spec's.

        Example:
            >>> import tensorspecs as ts
            >>> ts.Bounded(-1, 1, (3,)).project(torch.tensor([-5.0, 0.5, 2.0]))
            tensor([-1.0000,  0.5000,  1.0000])
            >>> ts.Categorical(4).project(torch.tensor(3), mask=[True, True, False, False])
            tensor(1)
        """

    def _projection(self, val: Any, mask: Any, fallback: Any) -> Any:
        """As `project`, but leaving a nested value as it is."""
        return self.project(val, mask, fallback)

    @abstractmethod
    def encode(
        self, val: Any, *, ignore_device: bool = False, batch_dims: int = 0, copy: bool = True
    ) -> Any:
        """Convert data, such as an environment's observation, to the form of a sample.

        Bounds are not checked; `is_in` does that. Arrays and tensors are copied, since
        environments reuse theirs.

        Args:
            val: Numbers, lists, arrays or tensors, nested as the spec is.
            ignore_device: Leave the result on the device of the data.
            batch_dims: How many dims the data has before the spec's shape.
            copy: `False` lets the result share memory with arrays that need no change.

        Returns:
            The data with the spec's shape, dtype and device.

        Raises:
            SpecError: If the shape does not fit, or the dtype cannot hold a value, as an integer
                dtype cannot hold 1.5. Rounding to a narrower float is allowed.

        Example:
            >>> import tensorspecs as ts
            >>> ts.Unbounded((2,)).encode([[1, 2], [3, 4]], batch_dims=1)
            tensor([[1., 2.],
                    [3., 4.]])
        """

    @abstractmethod
    def to_numpy(self, val: Any, safe: bool | None = None, *, copy: bool = True) -> Any:
        """Convert a sample to what an environment takes. This is the inverse of `encode`.

        Args:
            val: The sample, or a batch, on any device.
            safe: Check first that it is a member.
            copy: `False` lets the result share memory with a CPU tensor.

        Returns:
            A new array; bfloat16 becomes float32. A single category is a NumPy scalar, and a
            container gives a dict or a tuple.

        Raises:
            AssertionError: If `safe` is true and the value is not a member.
            SpecError: If a number is none of the categories, nor the fallback -1. `safe=False`
                lets any number pass.

        Example:
            >>> import tensorspecs as ts
            >>> ts.Unbounded((2,)).to_numpy(torch.tensor([1.0, 2.0]))
            array([1., 2.], dtype=float32)
        """

    def memoize_encode(self, mode: bool = True) -> None:  # noqa: B027
        """Do nothing. Code written for TorchRL calls this to speed up `encode`.

        Args:
            mode: Has no effect.

        Example:
            >>> import tensorspecs as ts
            >>> spec = ts.Categorical(3)
            >>> spec.memoize_encode()
            >>> spec.encode(2)
            tensor(2)
        """

    def erase_memoize_cache(self) -> None:  # noqa: B027
        """Do nothing. Code written for TorchRL calls this to undo `memoize_encode`.

        Example:
            >>> import tensorspecs as ts
            >>> spec = ts.Categorical(3)
            >>> spec.erase_memoize_cache()
            >>> spec.encode(2)
            tensor(2)
        """

    # Counting

    def cardinality(self) -> Number:
        """Count the values that `enumerate` lists, ignoring any mask.

        Returns:
            An exact int, or `math.inf` for a continuous spec.

        Raises:
            NotImplementedError: If the kind cannot be counted, as a NonTensor cannot.
            SpecError: If the count would have more than 2**24 bits.

        Example:
            >>> import tensorspecs as ts
            >>> ts.MultiCategorical([2, 3]).cardinality(), ts.Bounded(0, 1, ()).cardinality()
            (6, inf)
        """
        raise NotImplementedError(f"the values of a {kind_of(self)} cannot be counted")

    def enumerate(self, use_mask: bool = False) -> Any:
        """List all values.

        An integer Bounded lists every combination of its elements. A categorical kind or a Text
        lists the choices for one value, and repeats each along the other dims of its shape.

        Args:
            use_mask: Leave out what the stored mask forbids.

        Returns:
            The values, stacked along a new first dim.

        Raises:
            NotImplementedError: If the spec is continuous, or its kind cannot be listed.
            SpecError: If the result would have more than 2**27 elements.

        Example:
            >>> import tensorspecs as ts
            >>> ts.Categorical(4, mask=[True, False, True, True]).enumerate(use_mask=True)
            tensor([0, 2, 3])
        """
        raise NotImplementedError(f"the values of a {kind_of(self)} cannot be listed")

    def index(self, index: Tensor, tensor_to_index: Tensor) -> Tensor:
        """Pick the elements that a discrete sample chooses, such as the Q-value of an action.

        Args:
            index: A sample of this spec, or a batch.
            tensor_to_index: A tensor with an element for each category along its last dim.

        Returns:
            The chosen elements along a last dim, one for each group of categories.

        Raises:
            NotImplementedError: If the spec is not of a categorical or one-hot kind.
            SpecError: If an index on the CPU is not one of the categories.

        Example:
            >>> import tensorspecs as ts
            >>> q_values = torch.tensor([[0.0, 1.0, 2.0], [3.0, 4.0, 5.0]])
            >>> ts.Categorical(3).index(torch.tensor([2, 0]), q_values)
            tensor([[2.],
                    [3.]])
        """
        raise NotImplementedError(f"the values of a {kind_of(self)} are not indices")

    def _elements(self) -> int:
        """How many tensor elements one sample has."""
        children = [child._elements() for child in self._entries().values() if child is not None]
        if children:
            return sum(children)
        return abs(math.prod(self.shape))

    def _check_enumerable(self, count: Number) -> int:
        """Refuse to list `count` values if they are too many."""
        if count == math.inf:
            raise NotImplementedError(f"a continuous {kind_of(self)} has no list of values")
        if count * max(self._elements(), 1) > _ENUMERATION_LIMIT:
            amount = count if count < 10**18 else "over 10**18"
            raise SpecError(
                f"listing {amount} values of shape {tuple(self.shape)} would pass the limit of "
                f"{_ENUMERATION_LIMIT} elements; enumerate a part of the spec, or sample it"
            )
        return int(count)

    # How containers call their children. A subclass's override is used, and gets only the
    # options that were given, since one written for TorchRL takes none.

    def _draw_for(self, shape: Shape, call: Call) -> Any:
        if "rand" in self._overrides:
            return self.rand(shape or None, **call.options())
        return self.rand(shape or None, call.mask, call.generator, call.fallback)

    def _findings(self, val: Any, mask: Any, strict: bool, caller: str = "") -> list[Finding]:
        """`_inspect`, and the verdicts of a subclass's public methods other than `caller`."""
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

    def _has_unprojected_rules(self) -> bool:
        """Whether a subclass, here or further in, has rules that no projection knows of."""
        if overrides.has_unprojected_rules(self):
            return True
        return any(child._has_unprojected_rules() for child in self._children())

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


def cast_floats(spec: S, dtype: torch.dtype) -> S:
    """What `half`, `float` and the like give, for the dtype as an argument."""
    return spec._to(None, dtype, floats_only=True)


def _new_direct_subclass(cls: type[TensorSpec], *arguments: Any, **options: Any) -> TensorSpec:
    """Refuse a direct subclass with advice, where Python would list private abstract methods."""
    if cls._inspect is TensorSpec._inspect:  # not so if the subclass is only a mixin of a kind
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
