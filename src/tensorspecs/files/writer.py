"""A spec as plain data, written by the fields that its kind declares."""

import math
from typing import Any

import torch

from tensorspecs.core.errors import Key, SpecError, printable
from tensorspecs.core.fields import Child, Field, Static
from tensorspecs.core.params import Param
from tensorspecs.core.registry import KIND_KEY, NAMES, base_kind
from tensorspecs.core.spec import TensorSpec
from tensorspecs.files.defaults import COMMON_FIELDS, child_fields, shape_dependent_defaults
from tensorspecs.files.errors import MAX_DIMS, MAX_LEVELS, brief, describe_place
from tensorspecs.files.numbers import write_array, write_float
from tensorspecs.kinds import MultiCategorical

#: An `nvec` of equal sizes is written as a list up to this length, and beyond it as one number.
_MAX_LISTED_SIZES = 64


def write_spec(spec: TensorSpec, key: Key = ()) -> dict[str, Any]:
    """The kind, shape and device of a spec, and its other fields that are not at their default."""
    kind = type(spec)
    name = None
    try:
        _check_storable(spec, depth=len(key))
        state = spec._state()
        spec._validate()  # a child may have been edited since it was added
        data: dict[str, Any] = {KIND_KEY: NAMES[base_kind(kind)]}
        defaults = shape_dependent_defaults(kind, state)
        for name, field in kind._fields.items():
            if isinstance(field, Child):
                continue
            if name in ("shape", "device") or not _is_default(field, state[name], defaults):
                data[name] = _write_value(spec, field, state[name])
    except (ValueError, TypeError) as error:
        place = describe_place(key, name) or "the spec"
        raise SpecError(printable(f"cannot save {place}: {error}")) from None
    for field in child_fields(kind):
        if not _is_default(field, state[field.name], defaults):
            data[field.name] = _write_children(field, state[field.name], key)
    return data


def _check_storable(spec: TensorSpec, depth: int) -> None:
    if depth >= MAX_LEVELS:
        raise SpecError(f"files hold at most {MAX_LEVELS} levels of specs; flatten the tree")
    if base_kind(type(spec)) not in NAMES:
        kind = type(spec).__name__
        raise SpecError(f"{kind} is not registered; call tensorspecs.register_kind({kind})")
    undeclared = list(spec._extras())
    if undeclared:
        raise SpecError(
            f"its attribute {undeclared[0]!r} is no declared field; delete it, declare it with "
            "Static, or use torch.save"
        )


def _is_default(field: Field, value: Any, defaults: dict[str, Any]) -> bool:
    if field.name in defaults:
        return bool(value == defaults[field.name])
    if field.default is None:
        return value is None
    return field.is_default(value)


def _write_children(field: Child[Any], value: Any, key: Key) -> Any:
    def write(name: str, child: TensorSpec | None) -> Any:
        return None if child is None else write_spec(child, (*key, name))

    if field.form is dict:
        # A list, as tools may reorder an object. `str.__str__` gives a str enum's value.
        return [{str.__str__(name): write(name, child)} for name, child in value.items()]
    if field.form is list:
        return [write(str(position), child) for position, child in enumerate(value)]
    return write(field.name, value)


def _write_value(spec: Any, field: Field, value: Any) -> Any:
    if isinstance(field, Param):
        if field.name == "nvec" and isinstance(value, int) and _lists_sizes(spec):
            return [value] * spec.shape[-1]
        return write_array(value, field.dtype(spec))
    if isinstance(field, Static) and field.reader is float and value is not None:
        return write_float(value)
    data = _json_value(value, 0)
    if field.name not in COMMON_FIELDS and not _round_trips(field, data, value):
        raise _unstorable(value)
    return data


def _lists_sizes(spec: TensorSpec) -> bool:
    if not isinstance(spec, MultiCategorical) or spec.scalar or not spec.shape:
        return False
    return 0 < spec.shape[-1] <= _MAX_LISTED_SIZES


def _json_value(value: Any, depth: int) -> Any:
    if depth >= MAX_DIMS:
        raise SpecError(f"it has more than {MAX_DIMS} levels, or holds itself")
    if value is None or type(value) in (bool, int, str):
        return value
    if type(value) is float and math.isfinite(value):
        return value
    if isinstance(value, torch.dtype | torch.device):
        return str(value).removeprefix("torch.")
    if isinstance(value, list | tuple):
        return [_json_value(item, depth + 1) for item in value]
    if isinstance(value, dict) and all(type(name) is str for name in value):
        return {name: _json_value(item, depth + 1) for name, item in value.items()}
    if isinstance(value, type):
        return value.__name__
    raise _unstorable(value)


def _round_trips(field: Field, data: Any, value: Any) -> bool:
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
