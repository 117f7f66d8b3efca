"""Building a spec from plain data, by the fields that its kind declares."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any, NamedTuple, cast

import torch

from tensorspecs.core.devices import as_device
from tensorspecs.core.dtypes import RANGES, as_dtype, dtype_name
from tensorspecs.core.fields import REQUIRED, Child, Field, Static
from tensorspecs.core.params import Param
from tensorspecs.core.registry import KIND_KEY, KINDS, VERSION_KEY, find_kind
from tensorspecs.core.shapes import Shape, as_shape, as_sizes
from tensorspecs.core.spec import TensorSpec
from tensorspecs.files.defaults import (
    COMMON_FIELDS,
    Kind,
    child_fields,
    default_device,
    default_dtype,
    default_shape,
    shape_dependent_defaults,
    takes_n,
)
from tensorspecs.files.errors import VERSION, LoadError, brief, check_depth, located, unknown
from tensorspecs.files.numbers import read_array, read_integer, read_number, read_sizes
from tensorspecs.kinds import Unbounded

#: Torch's other names for dtypes, except `float` and `int`, which mean something else to NumPy.
_DTYPE_ALIASES = {"half": "float16", "double": "float64", "long": "int64"}


class _Parent(NamedTuple):
    """The shape and device that a spec inherits, and the number of containers around it."""

    shape: Shape = ()
    device: torch.device | None = None
    depth: int = 0


_NO_PARENT = _Parent()


def read_spec(data: Any, device: torch.device | None, parent: _Parent = _NO_PARENT) -> TensorSpec:
    """Build the spec that the data describes. `device`, if given, replaces the stored ones."""
    check_depth(parent.depth)
    kind = _read_kind(data)
    fields = kind._fields
    values = _read_fields(kind, data, device)
    for field in child_fields(kind):
        if field.name in data:
            shape = values.get("shape", parent.shape) if field.batched else ()
            container = _Parent(shape, values.get("device", parent.device), parent.depth + 1)
            values[field.name] = _read_children(field, data[field.name], device, container)
    edits = {name: values.pop(name) for name in _typed_bounds(kind, data)}
    try:
        if "shape" in fields and "shape" not in values:
            values["shape"] = default_shape(kind, values, parent.shape)
        if "device" in fields and "device" not in values:
            values["device"] = default_device(kind, values, parent.device)
        spec = kind._from_state(shape_dependent_defaults(kind, values) | values)
        for name, value in edits.items():
            setattr(spec, name, value)  # which refuses a bound that would limit nothing
        spec._state()
    except Exception as error:  # a user's kind may refuse its state in any way
        raise located(error) from error
    return spec


def _typed_bounds(kind: Kind, data: dict[str, Any]) -> list[str]:
    """The bounds that someone has given to an Unbounded, unlike the hints that `save` has stored.

    It writes them before the shape, and leaves out neither that nor the dtype and the device.
    """
    if not issubclass(kind, Unbounded):
        return []
    names = list(data)
    is_complete = all(name in data for name in COMMON_FIELDS)
    typed = names[names.index("shape") :] if is_complete else names
    return [name for name in ("low", "high") if name in typed]


def _read_kind(data: Any) -> Kind:
    """Find the class that the data names, and check that the data has the keys of that class."""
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
    kind: Any = find_kind(name.strip()) if isinstance(name, str) else None
    if kind is None:
        cause = unknown("kind", name, KINDS)
        raise LoadError(f"{cause} (a kind of your own needs register_kind before loading)")
    allowed, required = keys_of(kind)
    for key in data:
        if key not in allowed and key not in (KIND_KEY, VERSION_KEY):
            raise LoadError(unknown(f"{kind.__name__} field", key, allowed))
    for key in required:
        if key not in data:
            raise LoadError(f"this {kind.__name__} needs a value for {key}")
    return cast(Kind, kind)


@cache
def keys_of(kind: Kind) -> tuple[list[str], list[str]]:
    """The keys that a stored spec of a kind may have, and those that it must have."""
    fields = kind._fields
    required = [n for n in fields if fields[n].default is REQUIRED and n not in COMMON_FIELDS]
    if takes_n(kind):
        return [*fields, "n"], required
    return list(fields), required


def _check_version(stored: object) -> None:
    try:
        version = read_integer(stored)
    except ValueError:
        version = 0
    if version > VERSION:
        raise LoadError(
            f"this is format version {brief(version)}, but this release reads up to {VERSION}; "
            "upgrade tensorspecs"
        )
    if version < 1:
        raise LoadError(f'"{VERSION_KEY}" is the format version, {VERSION}, got {brief(stored)}')


def _read_fields(kind: Kind, data: dict[str, Any], device: torch.device | None) -> dict[str, Any]:
    """The value of every field in the data, except the children."""
    fields = kind._fields
    values: dict[str, Any] = {}
    name = "dtype"  # it comes first, as bounds are read in it
    try:
        if "dtype" in fields and data.get("dtype") is not None:
            values["dtype"] = _find_dtype(_read_name(data["dtype"]))
        elif "dtype" in fields and fields["dtype"].default is REQUIRED:
            values["dtype"] = default_dtype(kind)
        if "device" in fields and device is not None:
            values["device"] = device
        for name, value in data.items():
            field = fields.get(name)
            if field is None or name in values or isinstance(field, Child):
                continue
            if value is not None:
                values[name] = _read_value(field, value, values.get("dtype"))
            elif name not in COMMON_FIELDS or field.default is None:  # else null means "left out"
                values[name] = field.read(None)
        if "n" in data and takes_n(kind):
            name = "n"
            n = read_integer(data["n"])
            shape = values.setdefault("shape", as_shape(n))
            if shape[-1:] != (n,):
                raise LoadError(f"the shape {brief(list(shape))} must end in n={n}")
    except Exception as error:
        raise located(error, field=name) from error
    return values


def _read_value(field: Field, value: Any, dtype: Any) -> Any:
    """Convert a JSON value to what the field takes."""
    if isinstance(field, Param):
        if field.side is None:  # a mask or a count, which does not follow the spec's dtype
            dtype = torch.int64
        return read_array(value, dtype, field.side)
    if field.name == "device":
        return _find_device(_read_name(value))
    if isinstance(field, Static):
        if field.reader is int:
            return read_integer(value)
        if field.reader is float:
            return read_number(value)
        if field.reader in (as_shape, as_sizes):
            return field.reader(read_sizes(value))
    field.read(value)  # only to raise here, where the error can name the field
    return value


def _read_name(value: object) -> str:
    if not isinstance(value, str):
        raise LoadError(f"expected a name in quotes, got {brief(value)}")
    return value.strip().lower()


@lru_cache
def _find_dtype(name: str) -> torch.dtype:
    short_name = name.rpartition(".")[2]  # torch.float32, np.float32
    try:
        return as_dtype(_DTYPE_ALIASES.get(short_name, short_name))
    except TypeError:
        raise LoadError(unknown("dtype", name, map(dtype_name, RANGES))) from None


def _find_device(name: str) -> torch.device:
    with suppress(RuntimeError, ValueError):
        device = torch.device(name)
        if str(device) == name:  # torch wraps a large index around
            return as_device(device)
    raise LoadError(
        f'expected a device such as "cpu" or "cuda:0", got {brief(name)}; '
        "correct it, or load with device="
    )


def _read_children(
    field: Child[Any], data: Any, device: torch.device | None, parent: _Parent
) -> Any:
    def read(key: str, child: Any, optional: bool) -> TensorSpec | None:
        if child is None and optional:
            return None
        try:
            return read_spec(child, device, parent)
        except LoadError as error:
            raise located(error, key) from error.__cause__

    if field.form is dict:
        return {key: read(key, child, optional=True) for key, child in _entries(field, data)}
    if field.form is None:
        return read(field.name, data, optional=field.default is None)
    if not isinstance(data, list):
        raise LoadError(f"expected a list of specs, got {brief(data)}", field=field.name)
    return [read(str(position), child, optional=False) for position, child in enumerate(data)]


def _entries(field: Field, data: Any) -> Iterator[tuple[str, Any]]:
    """The keys and children in a list of objects, or in one object."""
    if not isinstance(data, list):
        data = [data]
    seen = set()
    for group in data:
        if not isinstance(group, dict) or isinstance(group.get(KIND_KEY), str):
            cause = f'expected specs by name, as in [{{"name": {{...}}}}], got {brief(group)}'
            raise LoadError(cause, field=field.name)
        for key, child in group.items():
            if key in seen:
                raise LoadError(f"the key {brief(key)} appears twice; keep one", field=field.name)
            seen.add(key)
            yield key, child
