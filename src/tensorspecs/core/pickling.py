"""The pickled form of a spec, which is independent of classes' private attributes.

Version 1 is the call `restore(1, kind, fields, extras)`:

- `kind` is the name of a built-in kind, or else the class itself;
- `fields` has the declared state by public name. The shape is a tuple, the dtype and the device
  are strings, and a tensor is `(dtype, shape, little-endian bytes)`, which `map_location` cannot
  send to a device;
- `extras` has the attributes that a user added.

`torch.load` lets any file call `restore`, so nothing that reaches it is trusted.
"""

import inspect
import math
import sys
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tensorspecs._unpickle import restore
from tensorspecs.core.devices import HOST
from tensorspecs.core.dtypes import as_dtype, dtype_name
from tensorspecs.core.errors import SpecError
from tensorspecs.core.params import Param
from tensorspecs.core.registry import BUILT_IN, KINDS, base_kind
from tensorspecs.core.shapes import as_sizes

if TYPE_CHECKING:
    from tensorspecs.core.declared import Declared

VERSION = 1


def reduce(spec: "Declared") -> tuple[Any, ...]:
    """The call that rebuilds the spec."""
    spec._current()._validate()  # refuse now what could not be loaded later
    fields: dict[str, Any] = {}
    for name, value in spec._state().items():
        field = spec._fields[name]
        if isinstance(field, Param) and isinstance(value, Tensor):
            fields[name] = _pack(value)
        elif name in ("dtype", "device") and value is not None:
            fields[name] = str(value).removeprefix("torch.")
        elif not field.is_default(value):
            fields[name] = tuple(value) if name == "shape" else "dict" if value is dict else value
    kind = base_kind(type(spec))
    return restore, (VERSION, kind.__name__ if kind in BUILT_IN else kind, fields, spec._extras())


def rebuild(version: object, kind: object, fields: object, extras: object) -> "Declared":
    """The spec that `reduce` described."""
    from tensorspecs.core.declared import Declared

    if type(version) is not int or version != VERSION:
        raise SpecError(f"this spec was pickled in format {version!r:.20}; upgrade tensorspecs")
    cls = KINDS.get(kind) if isinstance(kind, str) else kind
    if not (isinstance(cls, type) and issubclass(cls, Declared)) or inspect.isabstract(cls):
        raise SpecError(f"{kind!r:.60} is not a kind of spec")
    if not (isinstance(fields, dict) and isinstance(extras, dict)):
        raise SpecError("the pickled state of a spec is damaged")
    values: dict[str, Any] = {
        name: _unpack(value)
        if isinstance(cls._fields.get(name), Param) and not isinstance(value, int | float)
        else value
        for name, value in fields.items()
    }
    if isinstance(values.get("device"), str):
        values["device"] = _relocated(values["device"])
    spec = cls._from_state(values)
    for name, value in extras.items():
        shadowed = inspect.getattr_static(cls, name, None) if isinstance(name, str) else cls
        own = name in spec.__dict__ or name in cls._transient or hasattr(Declared, str(name))
        if own or callable(shadowed) or hasattr(shadowed, "__get__") or _is_ours(cls, name):
            raise SpecError(f"a pickled spec may not replace its attribute {name!r:.60}")
        spec.__dict__[name] = value
    return spec


def _is_ours(cls: type, name: str) -> bool:
    ours = (base for base in cls.__mro__ if base.__module__.startswith("tensorspecs."))
    return name.startswith("__") or any(name in vars(base) for base in ours)


def _pack(x: Tensor) -> tuple[str, tuple[int, ...], bytes | None]:
    if x.is_meta:
        raise SpecError("a mask on the meta device has no values to save; remove or replace it")
    data = _little_endian(x.to(HOST).reshape(-1).contiguous()).view(torch.uint8).numpy().tobytes()
    return dtype_name(x.dtype), tuple(x.shape), data or None  # torch.load refuses empty bytes


def _unpack(packed: object) -> Tensor:
    if isinstance(packed, tuple) and len(packed) == 3 and isinstance(packed[2], bytes | None):
        dtype, shape, data = as_dtype(packed[0]), as_sizes(packed[1]), packed[2] or b""
        if min(shape, default=0) >= 0 and math.prod(shape) * dtype.itemsize == len(data):
            if not data:
                return torch.empty(shape, dtype=dtype, device=HOST)
            raw = torch.frombuffer(bytearray(data), dtype=torch.uint8)
            x = raw != 0 if dtype is torch.bool else _little_endian(raw.view(dtype))
            return x.reshape(shape)
    raise SpecError("a tensor in the pickled state of a spec is damaged")


def _little_endian(x: Tensor) -> Tensor:
    if sys.byteorder == "little":
        return x
    return x.view(torch.uint8).reshape(-1, x.dtype.itemsize).flip(1).reshape(-1).view(x.dtype)


def _relocated(device: str) -> Any:
    """Where the `torch.load` in progress, if there is one, sends a tensor from `device`.

    Torch has no public way to ask. Its private record misses the legacy format and outlives a
    failed load, so this reads the documented argument from the call itself.
    """
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "load" and frame.f_globals is vars(torch.serialization):
            break
        frame = frame.f_back
    target = None if frame is None else frame.f_locals["map_location"]
    if isinstance(target, dict):
        return target.get(device, device)
    if callable(target):
        storage = target(torch.empty(0, device=HOST).untyped_storage(), device)
        return device if storage is None else storage.device
    return device if target is None else target
