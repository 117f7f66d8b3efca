"""The JSON Schema of the format, derived from the declarations of the kinds."""

from collections.abc import Mapping
from typing import Any

from tensorspecs.core.declared import Declared
from tensorspecs.core.dtypes import RANGES, as_dtype, dtype_name
from tensorspecs.core.fields import Child, Field, Static
from tensorspecs.core.params import Param
from tensorspecs.core.registry import KIND_KEY, KINDS, VERSION_KEY
from tensorspecs.core.shapes import as_shape, as_sizes
from tensorspecs.files.limits import VERSION
from tensorspecs.files.numbers import EMPTY
from tensorspecs.files.reader import members

Schema = dict[str, Any]


def json_schema() -> Schema:
    """The JSON Schema of what `to_json` writes, for the built-in and the registered kinds.

    For the built-in kinds alone it ships in the package, as `tensorspecs/files/schema.json`.
    """
    return schema_of(KINDS)


def schema_of(kinds: Mapping[str, type[Declared]]) -> Schema:
    """The schema of files that hold these kinds."""
    names = sorted(kinds)
    by_kind = [
        {"if": {"properties": {KIND_KEY: {"const": name}}}, "then": _ref(f"{KIND_KEY}.{name}")}
        for name in names
    ]
    spec = {"type": "object", "required": [KIND_KEY], "properties": {KIND_KEY: {"enum": names}}}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": f"A tensorspecs file, version {VERSION}",
        **_ref("spec"),
        "$defs": {
            "spec": {**spec, "allOf": by_kind},
            "number": {"anyOf": [{"type": "number"}, {"enum": ["inf", "-inf", "nan"]}]},
            "numbers": _array("numbers", {"type": "boolean"}, _ref("number")),
            "integers": _array("integers", {"type": "integer"}),
            "flags": _array("flags", {"enum": [False, True, 0, 1]}),
            "dtype": {"enum": list(map(dtype_name, RANGES))},
            "device": {"type": "string", "pattern": "^[a-z_0-9]+(:[0-9]+)?$"},
            **{f"{KIND_KEY}.{name}": _kind(kinds[name]) for name in names},
        },
    }


def _ref(name: str) -> Schema:
    return {"$ref": f"#/$defs/{name}"}


def _list(item: Schema) -> Schema:
    return {"type": "array", "items": item}


def _or_null(schema: Schema) -> Schema:
    return {"anyOf": [schema, {"type": "null"}]} if schema else schema


def _array(name: str, *elements: Schema) -> Schema:
    sizes = _list({"type": "integer", "minimum": 0})
    empty = {"type": "object", "properties": {EMPTY: sizes}, "required": [EMPTY]}
    return {"anyOf": [*elements, _list(_ref(name)), empty]}


def _kind(cls: type[Declared]) -> Schema:
    allowed, needed = members(cls)
    shorthands = {name: {"type": "integer"} for name in allowed if name not in cls._fields}
    fields = {
        name: _or_null(_field(field)) if field.default is None else _field(field)
        for name, field in cls._fields.items()
    }
    return {
        "properties": {VERSION_KEY: {"const": VERSION}, KIND_KEY: {}, **fields, **shorthands},
        "required": list(needed),
        "additionalProperties": False,
    }


def _field(field: Field) -> Schema:
    if isinstance(field, Param):
        return _ref({"mask": "flags", "int64": "integers"}.get(field.role, "numbers"))
    if isinstance(field, Child) and field.form is dict:
        one = {"minProperties": 1, "maxProperties": 1}
        return _list({"type": "object", **one, "additionalProperties": _or_null(_ref("spec"))})
    if isinstance(field, Child):
        return _list(_ref("spec")) if field.form is list else _ref("spec")
    if field.name == "device":
        return _ref("device")
    by_reader: dict[object, Schema] = {
        int: {"type": "integer"},
        bool: {"type": "boolean"},
        str: {"type": "string"},
        float: _ref("number"),
        as_dtype: _ref("dtype"),
        as_shape: _list({"type": "integer", "minimum": -1}),
        as_sizes: _list({"type": "integer"}),
    }
    # A field with a reader of its own is checked by that reader when the file is loaded.
    return by_reader.get(field.reader, {}) if isinstance(field, Static) else {}
