"""A spec as plain data, written by walking its declaration."""

import math
from typing import Any

import torch

from tensorspecs.core.declared import Declared
from tensorspecs.core.errors import Key, SpecError, printable
from tensorspecs.core.fields import Child, Field, Static
from tensorspecs.core.params import Param
from tensorspecs.core.registry import KIND_KEY, NAMES, base_kind
from tensorspecs.files.errors import brief, place
from tensorspecs.files.implied import implied_options
from tensorspecs.files.limits import MAX_DIMS, MAX_LEVELS
from tensorspecs.files.numbers import write_array, write_float

#: Up to this many equal groups, `nvec` lists each of them.
_LISTED_GROUPS = 64


def write_spec(spec: Declared, key: Key = ()) -> dict[str, Any]:
    """The kind and the fields of a spec, without those that go without saying."""
    cls, name = type(spec), None
    try:
        state = _storable_state(spec, len(key))
        data: dict[str, Any] = {KIND_KEY: NAMES[base_kind(cls)]}
        implied = implied_options(cls, state)
        for name, field in cls._fields.items():
            value = state[name]
            is_implied = value == implied[name] if name in implied else _is_default(field, value)
            if not isinstance(field, Child) and (not is_implied or name in ("shape", "device")):
                data[name] = _write_value(spec, field, value)
    except (ValueError, TypeError) as error:
        raise SpecError(
            printable(f"cannot save {place(key, name) or 'the spec'}: {error}")
        ) from None
    for child in cls._child_fields:
        if not _is_default(child, state[child.name]):
            data[child.name] = _write_children(child, state[child.name], key)
    return data


def _storable_state(spec: Declared, level: int) -> dict[str, Any]:
    if level >= MAX_LEVELS:
        raise SpecError(f"files hold at most {MAX_LEVELS} levels of specs; flatten the tree")
    if base_kind(type(spec)) not in NAMES:
        kind = type(spec).__name__
        raise SpecError(f"{kind} is not registered; call tensorspecs.register_kind({kind})")
    for name in spec._extras():
        raise SpecError(
            f"its attribute {name!r} is no declared field; delete it, declare it with Static, "
            "or use torch.save"
        )
    spec._current()._validate()  # a child may have been edited since its container took it in
    return spec._state()


def _is_default(field: Field, value: Any) -> bool:
    return value is None if field.default is None else field.is_default(value)


def _write_children(field: Child[Any], value: Any, key: Key) -> Any:
    def write(name: str, child: Declared | None) -> Any:
        return None if child is None else write_spec(child, (*key, name))

    if field.form is dict:  # a list, as tools are free to reorder the members of an object
        return [{str.__str__(name): write(name, child)} for name, child in value.items()]
    if field.form is list:
        return [write(str(position), child) for position, child in enumerate(value)]
    return write(field.name, value)


def _write_value(spec: Any, field: Field, value: Any) -> Any:
    if isinstance(field, Param):
        groups = spec.shape[-1] if field.name == "nvec" and spec._event_dims else 0
        if isinstance(value, int) and 0 < groups <= _LISTED_GROUPS:
            return [value] * groups
        return write_array(value, field.dtype(spec))
    if isinstance(field, Static) and field.reader is float and value is not None:
        return write_float(value)
    data = _plain(value, 0)
    if field.name not in ("shape", "dtype", "device") and not _comes_back(field, data, value):
        raise _unstorable(value)
    return data


def _plain(value: Any, level: int) -> Any:
    if level >= MAX_DIMS:
        raise SpecError(f"it has more than {MAX_DIMS} levels, or holds itself")
    if value is None or type(value) in (bool, int, str):
        return value
    if type(value) is float and math.isfinite(value):
        return value
    if isinstance(value, torch.dtype | torch.device):
        return str(value).removeprefix("torch.")
    if isinstance(value, list | tuple):
        return [_plain(item, level + 1) for item in value]
    if isinstance(value, dict) and all(type(name) is str for name in value):
        return {name: _plain(item, level + 1) for name, item in value.items()}
    if isinstance(value, type):
        return value.__name__
    raise _unstorable(value)


def _comes_back(field: Field, data: Any, value: Any) -> bool:
    """Whether reading `data` gives `value` again, down to the types of its parts."""
    try:
        return _identical(field.read(data), value)
    except (ValueError, TypeError):
        return False


def _identical(a: Any, b: Any) -> bool:
    if type(a) is not type(b):
        return False
    if isinstance(a, dict):
        return _identical(list(a.items()), list(b.items()))
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(_identical, a, b))
    return bool(a == b)


def _unstorable(value: Any) -> SpecError:
    return SpecError(
        f"{brief(value)} would not come back from JSON as it is; use strings, finite numbers, "
        "bools, lists and dicts with string keys, or use torch.save"
    )
