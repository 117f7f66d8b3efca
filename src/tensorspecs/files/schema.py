"""The JSON Schema of the format, derived from the declarations of the kinds."""

from collections.abc import Mapping
from typing import Any

from tensorspecs.core.dtypes import RANGES, as_dtype, dtype_name
from tensorspecs.core.fields import Child, Field, Static
from tensorspecs.core.labels import ElementText
from tensorspecs.core.params import Param
from tensorspecs.core.registry import KIND_KEY, KINDS, VERSION_KEY
from tensorspecs.core.shapes import as_shape, as_sizes
from tensorspecs.files.defaults import Kind
from tensorspecs.files.errors import VERSION
from tensorspecs.files.numbers import EMPTY
from tensorspecs.files.reader import keys_of

Schema = dict[str, Any]


def json_schema() -> Schema:
    """The JSON Schema of what `to_json` writes, for the built-in and the registered kinds.

    For the built-in kinds alone it ships in the package, as `tensorspecs/files/schema.json`.

    Returns:
        The schema, in draft 2020-12.

    Example:
        >>> import tensorspecs as ts
        >>> ts.json_schema()["$defs"]["kind.Bounded"]["required"]
        ['low', 'high']
    """
    return schema_of(KINDS)


def schema_of(kinds: Mapping[str, Any]) -> Schema:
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
            "texts": {"anyOf": [{"type": "string"}, _list_of(_ref("texts"))]},
            "dtype": {"enum": list(map(dtype_name, RANGES))},
            "device": {"type": "string", "pattern": "^[a-z_0-9]+(:[0-9]+)?$"},
            **{f"{KIND_KEY}.{name}": _kind_schema(kinds[name]) for name in names},
        },
    }


def _ref(name: str) -> Schema:
    return {"$ref": f"#/$defs/{name}"}


def _list_of(item: Schema) -> Schema:
    return {"type": "array", "items": item}


def _or_null(schema: Schema) -> Schema:
    if not schema:  # it allows anything already
        return schema
    return {"anyOf": [schema, {"type": "null"}]}


def _array(name: str, *elements: Schema) -> Schema:
    sizes = _list_of({"type": "integer", "minimum": 0})
    empty = {"type": "object", "properties": {EMPTY: sizes}, "required": [EMPTY]}
    return {"anyOf": [*elements, _list_of(_ref(name)), empty]}


def _kind_schema(kind: Kind) -> Schema:
    allowed, required = keys_of(kind)
    fields: dict[str, Schema] = {}
    for name in allowed:
        field = kind._fields.get(name)
        if field is None:  # `n`, which stands for the last dim
            fields[name] = {"type": "integer"}
        elif field.default is None:
            fields[name] = _or_null(_field_schema(field))
        else:
            fields[name] = _field_schema(field)
    return {
        "properties": {VERSION_KEY: {"const": VERSION}, KIND_KEY: {}, **fields},
        "required": list(required),
        "additionalProperties": False,
    }


def _field_schema(field: Field) -> Schema:
    if isinstance(field, Param):
        return _ref({"mask": "flags", "int64": "integers"}.get(field.role, "numbers"))
    if isinstance(field, Child) and field.form is dict:
        entry = {"type": "object", "minProperties": 1, "maxProperties": 1}
        return _list_of({**entry, "additionalProperties": _or_null(_ref("spec"))})
    if isinstance(field, Child) and field.form is list:
        return _list_of(_ref("spec"))
    if isinstance(field, Child):
        return _ref("spec")
    if isinstance(field, ElementText):
        return _ref("texts")
    if field.name == "device":
        return _ref("device")
    by_reader: dict[object, Schema] = {
        int: {"type": "integer"},
        bool: {"type": "boolean"},
        str: {"type": "string"},
        float: _ref("number"),
        as_dtype: _ref("dtype"),
        as_shape: _list_of({"type": "integer", "minimum": -1}),
        as_sizes: _list_of({"type": "integer"}),
    }
    if isinstance(field, Static) and field.reader in by_reader:
        return by_reader[field.reader]
    return {}  # anything: the field's reader checks the value when the file is loaded
