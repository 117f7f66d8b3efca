"""What follows from the declaration alone: building, copying, comparing, moving and casting."""

import copy as copying
from abc import ABC
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from tensorspecs.core import pickling, printing
from tensorspecs.core.devices import DeviceLike, as_device
from tensorspecs.core.dtypes import as_dtype
from tensorspecs.core.fields import REQUIRED, Child, Field, Static
from tensorspecs.core.shapes import as_shape

_PYTHON_TYPES = {id(float): torch.float64, id(int): torch.int64, id(bool): torch.bool}


class Declared(ABC):  # noqa: B024
    """An object whose whole state is listed by the fields of its class."""

    shape = Static(as_shape)
    dtype: Any = None
    device: Any = None

    _fields: ClassVar[dict[str, Field]] = {}
    _child_fields: ClassVar[tuple[Child[Any], ...]] = ()
    #: Instance attributes that are neither declared nor a user's, and are never stored.
    _transient: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        members = {name: v for base in cls.__mro__[::-1] for name, v in vars(base).items()}
        fields = {name: v for name, v in members.items() if isinstance(v, Field)}
        common = [name for name in ("shape", "dtype", "device") if name in fields]
        order = [name for name in fields if name not in common] + common
        cls._fields = {name: fields[name] for name in order}
        cls._child_fields = tuple(v for v in fields.values() if isinstance(v, Child))

    # Building

    def _declare(self, values: Mapping[str, Any]) -> None:
        """Fill a new spec from values by field name, trusting none of them."""
        fields, state = self._fields, self.__dict__
        for name in values.keys() - fields.keys():
            known = ", ".join(fields)
            raise TypeError(f"{printing.kind_of(self)} has no field {name!r}; it has {known}")
        for name, field in fields.items():
            value = values.get(name, field.default)
            if value is REQUIRED:
                raise TypeError(f"{printing.kind_of(self)} needs a value for {name}")
            state[field.slot] = value if value is field.default else field.read(value)
        self._complete()
        self._link()

    def _link(self) -> None:  # noqa: B027
        """Tell the children whatever they must know of a parent that was loaded or copied."""

    def _complete(self) -> None:
        """Make freshly read state usable, or raise."""
        self._validate()

    def _validate(self) -> None:  # noqa: B027
        """Raise if the fields contradict each other. Runs after any build, load, cast or edit."""

    @classmethod
    def _from_state(cls, values: Mapping[str, Any]) -> Self:
        """The inverse of `_state`. It checks everything, and runs no constructor."""
        spec = object.__new__(cls)
        spec._declare(values)
        return spec

    def _state(self) -> dict[str, Any]:
        """The kept value of every field, by name."""
        state = self._current().__dict__
        return {name: state[field.slot] for name, field in self._fields.items()}

    def _extras(self) -> dict[str, Any]:
        """The attributes that a user or a subclass added without declaring them."""
        own = {field.slot for field in self._fields.values()}.union(self._transient)
        return {name: value for name, value in self.__dict__.items() if name not in own}

    def _children(self) -> Iterator["Declared"]:
        for field in self._child_fields:
            yield from field.specs(self.__dict__[field.slot])

    # Editing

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

    def _current(self) -> Self:
        """The spec with every edit checked and applied."""
        return self

    def _printable(self) -> Self:
        """The spec as `_current` would give it, but without committing to an edit or raising."""
        return self

    # Copying

    def _copy(self) -> Self:
        """The replace primitive: all state in a new object, which shares the children."""
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__)
        return twin

    def _map_children(self, change: Any) -> Self:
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
        own = {slot: self.__dict__[slot] for slot in slots} | self._extras()
        twin.__dict__.update(copying.deepcopy(own, memo))
        twin._link()
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        return pickling.reduce(self)

    def __setstate__(self, state: object) -> None:
        # Otherwise a file could write past all checks into an instance of an allow-listed class.
        raise TypeError("this pickle holds another library's spec; open it with tensorspecs.load")

    # Comparing and printing

    def __eq__(self, other: object) -> bool:
        if self is other:
            return True
        if not isinstance(other, Declared):
            return False
        try:
            a, b = self._state(), other._state()
        except (ValueError, TypeError):  # edits that contradict each other describe nothing
            return False
        return type(self) is type(other) and all(
            field.same(a[name], b[name]) for name, field in self._fields.items() if field.compare
        )

    def __repr__(self) -> str:
        return printing.describe(self._printable())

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
        args = (*args, *[other.pop(name) for name in ("dest", "other", "tensor") if name in other])
        targets: list[Any] = [
            _PYTHON_TYPES.get(id(arg), arg) for arg in args if not isinstance(arg, bool)
        ]
        flags = args[len(targets) :]
        if targets and isinstance(targets[0], Tensor | Declared):
            targets[:1] = [targets[0].device, targets[0].dtype]
        elif targets and isinstance(targets[0], torch.dtype):
            targets.insert(0, None)
        targets += [None] * (2 - len(targets))
        twice = any(None not in pair for pair in zip(targets, (device, dtype), strict=False))
        if other or twice or len(targets) > 2 or len(flags) > 2:
            raise TypeError("to() takes a device, a dtype, both in that order, or a tensor")
        device = targets[0] if device is None else device
        dtype = targets[1] if dtype is None else dtype
        target = None if device is None else as_device(device)
        cast = None if dtype is None else as_dtype(dtype)
        return self._to(target, cast, False, copy or flags[1:] == (True,))

    def cpu(self) -> Self:
        """The spec on the CPU."""
        return self.to("cpu")

    def cuda(self, device: DeviceLike | None = None) -> Self:
        """The spec on a CUDA device, by default the current one."""
        return self.to(f"cuda:{device}" if isinstance(device, int) else device or "cuda")

    def half(self) -> Self:
        """The spec with its floating leaves in float16."""
        return self._to(None, torch.float16, True)

    def bfloat16(self) -> Self:
        """The spec with its floating leaves in bfloat16."""
        return self._to(None, torch.bfloat16, True)

    def float(self) -> Self:
        """The spec with its floating leaves in float32."""
        return self._to(None, torch.float32, True)

    def double(self) -> Self:
        """The spec with its floating leaves in float64."""
        return self._to(None, torch.float64, True)

    def clear_device_(self) -> Self:
        """Make every Composite in the spec forget its device. Leaves keep theirs."""
        for child in self._children():
            child.clear_device_()
        return self

    def _to(
        self,
        device: torch.device | None,
        dtype: torch.dtype | None,
        floats: bool,
        copy: bool = False,
    ) -> Self:
        if not copy and self._is_at(device, dtype, floats):
            return self
        return self._convert(device, dtype, floats)

    def _is_at(self, device: torch.device | None, dtype: torch.dtype | None, floats: bool) -> bool:
        if device is not None and self.device != device:
            return False
        return all(child._is_at(device, dtype, floats) for child in self._children())

    def _convert(
        self, device: torch.device | None, dtype: torch.dtype | None, floats: bool
    ) -> Self:
        """A copy on `device` in `dtype`, where `None` keeps and `floats` spares whole dtypes."""
        twin = self._map_children(lambda child: child._convert(device, dtype, floats))
        if device is not None and "device" in self._fields:
            twin.__dict__["device"] = device
        return twin


def _clone(spec: Declared) -> Declared:
    return spec.clone()
