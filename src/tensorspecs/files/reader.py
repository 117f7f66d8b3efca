"""A spec from plain data, read by walking the declaration of its kind."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any

import torch

from tensorspecs.core.declared import Declared
from tensorspecs.core.devices import as_device
from tensorspecs.core.dtypes import RANGES, as_dtype, dtype_name
from tensorspecs.core.fields import REQUIRED, Child, Field, Static
from tensorspecs.core.params import Param
from tensorspecs.core.registry import KIND_KEY, KINDS, VERSION_KEY, find_kind
from tensorspecs.core.shapes import as_shape, as_sizes
from tensorspecs.files import implied
from tensorspecs.files.errors import LoadError, brief, located, unknown
from tensorspecs.files.implied import Surroundings
from tensorspecs.files.limits import MAX_LEVELS, VERSION
from tensorspecs.files.numbers import read_array, read_number, read_sizes, read_whole

_TOP = Surroundings()
#: The fields whose defaults follow from the kind and the container.
_COMMON = ("shape", "dtype", "device")
#: Torch's other names for dtypes, but for `float` and `int`, which mean something else to NumPy.
_DTYPE_ALIASES = {"half": "float16", "double": "float64", "long": "int64"}


def read_spec(
    data: Any, device: torch.device | None, outer: Surroundings = _TOP, level: int = 0
) -> Any:
    """The spec that the data describes, with `device`, if given, in the place of stored ones."""
    if level >= MAX_LEVELS:
        raise LoadError(f"there are more than {MAX_LEVELS} levels of specs, which is the limit")
    cls = _kind(data)
    values = _own_values(cls, data, device)
    inner = Surroundings(values.get("shape", outer.shape), values.get("device", outer.device))
    for field in cls._child_fields:
        if field.name in data:
            around = inner if field.batched else inner._replace(shape=())
            values[field.name] = _children(field, data[field.name], device, around, level + 1)
    try:
        if "shape" in cls._fields and "shape" not in values:
            values["shape"] = implied.implied_shape(cls, values, outer)
        if "device" in cls._fields and "device" not in values:
            values["device"] = implied.implied_device(cls, values, outer)
        return cls._from_state(implied.implied_options(cls, values) | values)
    except Exception as error:  # a user's kind may refuse its state in any way
        raise located(error) from error


def _kind(data: Any) -> type[Declared]:
    """The class that the data names, once it is known to have the right fields."""
    if not isinstance(data, dict):
        raise LoadError(f'expected a spec, such as {{"kind": "Bounded", ...}}, got {brief(data)}')
    if VERSION_KEY in data:
        _check_version(data[VERSION_KEY])
    if KIND_KEY not in data:
        cause = f'a spec needs a "kind", but this has only the keys {brief(list(data))}'
        if any(isinstance(value, dict) for value in data.values()):
            cause += "; if the spec is a part of a config, give that part to from_dict"
        raise LoadError(cause)
    name = data[KIND_KEY]
    cls = find_kind(name.strip()) if isinstance(name, str) else None
    if cls is None:
        cause = unknown("kind", name, KINDS)
        raise LoadError(f"{cause} (a kind of your own needs register_kind before loading)")
    allowed, needed = members(cls)
    for key in data:
        if key not in allowed and key != KIND_KEY and key != VERSION_KEY:
            raise LoadError(unknown(f"{cls.__name__} field", key, allowed))
    for key in needed:
        if key not in data:
            raise LoadError(f"this {cls.__name__} needs a value for {key}")
    return cls


@cache
def members(cls: type[Declared]) -> tuple[list[str], list[str]]:
    """The fields that a stored spec of a kind may have, and those that it must have."""
    needed = [
        name
        for name, field in cls._fields.items()
        if field.default is REQUIRED and name not in _COMMON
    ]
    return [*cls._fields, *["n"] * implied.takes_n(cls)], needed


def _check_version(stored: object) -> None:
    try:
        version = read_whole(stored)
    except ValueError:
        version = 0
    if version > VERSION:
        raise LoadError(
            f"this is format version {brief(version)}, but this release reads up to {VERSION}; "
            "upgrade tensorspecs"
        )
    if version < 1:
        raise LoadError(f'"{VERSION_KEY}" is the format version, {VERSION}, got {brief(stored)}')


def _own_values(
    cls: type[Declared], data: dict[str, Any], device: torch.device | None
) -> dict[str, Any]:
    """The value of every given field but the children."""
    fields, values, name = cls._fields, dict[str, Any](), "dtype"
    try:
        if "dtype" in fields and data.get("dtype") is not None:
            values["dtype"] = _dtype(_name(data["dtype"]))
        elif "dtype" in fields and fields["dtype"].default is REQUIRED:
            values["dtype"] = implied.implied_dtype(cls)
        if "device" in fields and device is not None:
            values["device"] = device
        for name, value in data.items():
            field = fields.get(name)
            if field is None or name in values or isinstance(field, Child):
                continue
            if value is not None:
                values[name] = _value(field, value, values.get("dtype"))
            elif name not in _COMMON or field.default is None:  # else null is as good as nothing
                values[name] = field.read(None)
        if "n" in data and implied.takes_n(cls):
            name, n = "n", read_whole(data["n"])
            if values.setdefault("shape", as_shape(n))[-1:] != (n,):
                raise LoadError(f"the shape {brief(list(values['shape']))} must end in n={n}")
    except Exception as error:
        raise located(error, field=name) from error
    return values


def _value(field: Field, value: Any, dtype: Any) -> Any:
    """What to give a field for a value in JSON's terms."""
    if isinstance(field, Param):
        return read_array(value, torch.int64 if field.side is None else dtype, field.side)
    if field.name == "device":
        return _device(_name(value))
    reader = field.reader if isinstance(field, Static) else None
    if reader is int:
        return read_whole(value)
    if reader is float:
        return read_number(value)
    if reader is as_shape or reader is as_sizes:
        return reader(read_sizes(value))
    field.read(value)  # here an error still has its field
    return value


def _name(value: object) -> str:
    if not isinstance(value, str):
        raise LoadError(f"expected a name in quotes, got {brief(value)}")
    return value.strip().lower()


@lru_cache
def _dtype(name: str) -> torch.dtype:
    bare = name.rpartition(".")[2]  # torch.float32, np.float32
    try:
        return as_dtype(_DTYPE_ALIASES.get(bare, bare))
    except TypeError:
        raise LoadError(unknown("dtype", name, map(dtype_name, RANGES))) from None


def _device(name: str) -> torch.device:
    with suppress(RuntimeError, ValueError):
        if str(device := torch.device(name)) == name:  # torch wraps a large index around
            return as_device(device)
    raise LoadError(
        f'expected a device such as "cpu" or "cuda:0", got {brief(name)}; '
        "correct it, or load with device="
    )


def _children(
    field: Child[Any], data: Any, device: torch.device | None, outer: Surroundings, level: int
) -> Any:
    def read(name: str, child: Any, optional: bool) -> Any:
        try:
            return None if child is None and optional else read_spec(child, device, outer, level)
        except LoadError as error:
            raise located(error, name) from error.__cause__

    if field.form is dict:
        return {name: read(name, child, True) for name, child in _named(field, data)}
    if field.form is None:
        return read(field.name, data, field.default is None)
    if not isinstance(data, list):
        raise LoadError(f"expected a list of specs, got {brief(data)}", field=field.name)
    return [read(str(position), child, False) for position, child in enumerate(data)]


def _named(field: Field, data: Any) -> Iterator[tuple[str, Any]]:
    """The children in a list of objects, or in one object."""
    seen = set()
    for group in data if isinstance(data, list) else [data]:
        if not isinstance(group, dict) or isinstance(group.get(KIND_KEY), str):
            cause = f'expected specs by name, as in [{{"name": {{...}}}}], got {brief(group)}'
            raise LoadError(cause, field=field.name)
        for name, child in group.items():
            if name in seen:
                raise LoadError(f"the key {brief(name)} appears twice; keep one", field=field.name)
            seen.add(name)
            yield name, child
