"""The pickled form of a spec, which is independent of classes' private attributes.

Version 1 is the call `restore(1, kind, fields, extras)`:

- `kind` is the name of a built-in kind, or else the class itself. In a file of `torch.save` a
  registered kind goes by its name too, as the weights-only loader imports nothing;
- `fields` has the declared state by public name. The shape is a tuple, the dtype and the device
  are strings, and a tensor is `(dtype, shape, little-endian bytes)`, which `map_location` cannot
  send to a device;
- `extras` has the attributes that a user added.

`torch.load` lets any file call `restore`, so nothing that reaches it is trusted.
"""

import inspect
import math
import sys
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tensorspecs.core.devices import HOST
from tensorspecs.core.dtypes import as_dtype, dtype_name
from tensorspecs.core.errors import SpecError, require_format
from tensorspecs.core.labels import ElementText
from tensorspecs.core.overrides import OPTIONAL_HOOKS, is_ours
from tensorspecs.core.params import Param
from tensorspecs.core.registry import BUILT_IN, KINDS, NAMES, base_kind
from tensorspecs.core.shapes import as_shape

if TYPE_CHECKING:
    from tensorspecs.core.spec import TensorSpec

VERSION = 1


def reduce(spec: "TensorSpec") -> tuple[Any, ...]:
    """The call that rebuilds the spec."""
    spec._up_to_date()._validate()  # refuse now what could not be loaded later
    fields: dict[str, Any] = {}
    for name, value in spec._state().items():
        field = spec._fields[name]
        if isinstance(field, Param) and isinstance(value, Tensor):
            fields[name] = pack(value)
        elif name in ("dtype", "device") and value is not None:
            fields[name] = str(value).removeprefix("torch.")
        elif not field.is_default(value):
            fields[name] = _portable(name, value)
    kind = base_kind(type(spec))
    # A worker process finds a class by importing its module, which a name would not make it do.
    by_name = kind in BUILT_IN or (kind in NAMES and _torch_call("save") is not None)
    stored_kind = NAMES[kind] if by_name else kind
    return restore, (VERSION, stored_kind, fields, spec._extras())


def _portable(name: str, value: Any) -> Any:
    """A static value in a form that the weights-only loader accepts, if it has one."""
    if name == "shape":
        return tuple(value)
    tensordict = getattr(sys.modules.get("tensordict"), "TensorDict", None)
    if name == "data_cls" and value is dict:
        return "dict"
    if name == "data_cls" and value is tensordict:
        return "TensorDict"
    return value


def restore(version: object, kind: object, fields: object, extras: object) -> "TensorSpec":
    """The spec that `reduce` described. All that it is given is checked."""
    from tensorspecs.core.spec import TensorSpec

    require_format("spec", version, VERSION)
    cls = KINDS.get(kind) if isinstance(kind, str) else kind
    if not (isinstance(cls, type) and issubclass(cls, TensorSpec)) or inspect.isabstract(cls):
        raise SpecError(f"{kind!r:.60} is no known kind of spec; call register_kind before loading")
    if not (isinstance(fields, dict) and isinstance(extras, dict)):
        raise SpecError("the pickled state of a spec is damaged")
    try:
        values = {name: _stored_value(cls, name, value) for name, value in fields.items()}
        if isinstance(values.get("device"), str):
            values["device"] = relocated(values["device"])
        return fill(object.__new__(cls), values, extras)
    except Exception as error:  # a user's kind may refuse its state in any way
        raise SpecError(f"cannot restore a pickled {cls.__name__}: {error}") from error


# Stored files name it by this module, which `_moved.py` provides.
restore.__module__ = "tensorspecs._unpickle"
torch.serialization.add_safe_globals([restore])


def fill(spec: "TensorSpec", fields: dict[str, Any], extras: dict[Any, Any]) -> "TensorSpec":
    """Give a blank instance its fields and a user's attributes, after checking them."""
    spec._declare(fields)
    for name, value in extras.items():
        if isinstance(spec._fields.get(name), ElementText):  # an attribute older than that field
            name = f"own_{name}"
        if not isinstance(name, str) or _is_reserved(spec, name):
            raise SpecError(f"a pickled spec may not replace its attribute {name!r:.60}")
        spec.__dict__[name] = value
    return spec


def _stored_value(cls: "type[TensorSpec]", name: str, value: object) -> Any:
    if isinstance(cls._fields.get(name), Param):
        if isinstance(value, (int, float)):
            return value
        return unpack(value)
    # A view of one byte can claim any length, and a reader of sizes would go through all of it.
    if isinstance(value, Tensor) and value.numel() > value.untyped_storage().nbytes():
        raise SpecError(f"its {name} claims more data than it has")
    return value


def _is_reserved(spec: "TensorSpec", name: str) -> bool:
    """Whether an extra attribute of this name would hide state or a method of the spec."""
    if name in OPTIONAL_HOOKS:  # which are younger than the format, so old files may use the names
        return False
    if name.startswith("__") or name in spec.__dict__ or name in spec._transient:
        return True
    hidden = inspect.getattr_static(type(spec), name, None)
    if callable(hidden) or hasattr(hidden, "__get__"):
        return True
    return any(name in vars(base) for base in type(spec).__mro__ if is_ours(base))


def pack(x: Tensor) -> tuple[str, tuple[int, ...], bytes | None]:
    """A tensor as plain data."""
    if x.is_meta:
        raise SpecError("a mask on the meta device has no values to save; remove or replace it")
    data = (
        _little_endian(x.to(HOST).reshape(-1).clone(memory_format=torch.contiguous_format))
        .view(torch.uint8)
        .numpy()
        .tobytes()
    )
    return dtype_name(x.dtype), tuple(x.shape), data or None  # torch.load refuses empty bytes


def unpack(packed: object) -> Tensor:
    """The tensor that `pack` described, on the CPU."""
    damaged = SpecError("one of its tensors is damaged")
    layouts = ((str, tuple, bytes), (str, tuple, type(None)))
    if not isinstance(packed, tuple) or tuple(map(type, packed)) not in layouts:
        raise damaged
    dtype, shape, data = as_dtype(packed[0]), as_shape(packed[1]), packed[2] or b""
    if -1 in shape or math.prod(shape) * dtype.itemsize != len(data):
        raise damaged
    if not data:
        return torch.empty(shape, dtype=dtype, device=HOST)
    raw = torch.frombuffer(bytearray(data), dtype=torch.uint8)
    if dtype is torch.bool:
        return (raw != 0).reshape(shape)
    return _little_endian(raw.view(dtype)).reshape(shape)


def _little_endian(x: Tensor) -> Tensor:
    if sys.byteorder == "little":
        return x
    return x.view(torch.uint8).reshape(-1, x.dtype.itemsize).flip(1).reshape(-1).view(x.dtype)


def relocated(device: str) -> Any:
    """Where the `torch.load` in progress, if there is one, sends a tensor from `device`.

    Torch has no public way to ask. Its private record misses the legacy format and outlives a
    failed load, so this reads the documented argument from the call itself.
    """
    frame = _torch_call("load")
    if frame is None:
        return device
    target = frame.f_locals["map_location"]
    if isinstance(target, dict):
        return target.get(device, device)
    if callable(target):
        storage = target(torch.empty(0, device=HOST).untyped_storage(), device)
        if storage is None:
            return device
        return storage.device
    if target is None:
        return device
    return target


def _torch_call(name: str) -> FrameType | None:
    """The call of `torch.save` or `torch.load` within which this runs."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals is vars(torch.serialization) and frame.f_code.co_name == name:
            return frame
        frame = frame.f_back
    return None
