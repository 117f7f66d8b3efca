"""Gymnasium's spaces as Minari and Isaac Lab serialize them, translated to our format.

The specs are those that `from_gymnasium` gives, but Gymnasium is not needed.
"""

import math
from typing import Any

import torch

from tensorspecs.core.registry import KIND_KEY, VERSION_KEY
from tensorspecs.files.errors import LoadError, brief, check_depth, located, unknown
from tensorspecs.files.numbers import EMPTY, read_array
from tensorspecs.files.text import loads

Data = dict[str, Any]
Names = tuple[str, ...]

#: Minari's name for each space of a dataset, and the key of its values in an episode.
_DATASET = {"observation_space": "observations", "action_space": "actions"}
#: Isaac Lab's two forms, and the field in which each stores the children of a Dict or a Tuple.
_ISAAC_FORMS = {"gymnasium": "spaces", "python": "value"}
#: The required fields of each space without children, and the optional ones that old files lack.
_FIELDS = {
    "Box": (("low", "high", "shape"), ("dtype",)),
    "Discrete": (("n",), ("start", "dtype")),
    "MultiDiscrete": (("nvec",), ("start", "dtype")),
    "MultiBinary": (("n",), ()),
    "Text": (("max_length",), ("min_length", "charset")),
}
#: Many documents have a "type". It is a space's only if one of these keys is there too.
_SPACE_KEYS = {"space", "subspaces", "low", "high", "shape", "n", "nvec", "max_length"}
_KINDS = {"Discrete": "Categorical", "MultiDiscrete": "MultiCategorical", "Text": "Text"}
#: The kind and the field for what Isaac Lab writes as `3` or `[3, 4]`, `{3}`, and `[{3}, {4}]`.
_SHORTHANDS = {
    "Box": ("Unbounded", "shape"),
    "Discrete": ("Categorical", "n"),
    "MultiDiscrete": ("MultiCategorical", "nvec"),
}


def translate_spaces(data: Any) -> Any:
    """Translate a serialized space or Minari's metadata. Other data is returned as it is."""
    if isinstance(data, str) and data.lstrip().startswith("{"):  # JSON that was encoded twice
        data = loads(data)
    if not isinstance(data, dict) or data.keys() & {KIND_KEY, VERSION_KEY}:
        return data
    if "codebase_version" in data:  # it has `total_episodes` too
        raise LoadError("it is the info.json of a LeRobot dataset; load the dataset's folder")
    if data.keys() & {*_DATASET, "total_episodes"}:
        return _dataset(data)
    if "type" in data and (data.keys() & _SPACE_KEYS or str(data["type"]) in _FIELDS):
        return _space(data, 0)
    return data


def _dataset(metadata: Data) -> Data:
    for name in _DATASET:
        if metadata.get(name) is None:
            raise LoadError(
                f"it has no {name}; if it is Minari's metadata, open the dataset with Minari, "
                "and give its spaces to from_gymnasium"
            )
    entries = {key: _subspace(key, metadata[name], 1) for name, key in _DATASET.items()}
    return {KIND_KEY: "Composite", "entries": entries}


def _subspace(key: str, data: Any, depth: int) -> Data:
    try:
        if isinstance(data, str):
            data = loads(data)
        return _space(data, depth)
    except LoadError as error:
        raise located(error, key) from None


def _space(data: Any, depth: int) -> Data:
    """Minari writes `{"type": NAME}`, and Isaac Lab `{"type": FORM, "space": NAME}`."""
    check_depth(depth)
    if not (isinstance(data, dict) and "type" in data):
        raise LoadError(f'expected a space, such as {{"type": "Box", ...}}, got {brief(data)}')
    fields = dict(data)
    name = form = fields.pop("type")
    if str(form) in _ISAAC_FORMS:
        name = fields.pop("space", None)
    elif "space" in fields:
        raise LoadError(unknown("type", form, _ISAAC_FORMS))
    if name in ("Dict", "Tuple"):
        return _container(name, fields, _ISAAC_FORMS.get(form, "subspaces"), depth + 1)
    known = _SHORTHANDS if form == "python" else _FIELDS
    if not (isinstance(name, str) and name in known):
        cause = unknown("space", name, [*known, "Dict", "Tuple"])
        raise LoadError(f'{cause} (a spec of this library has a "kind" in the place of "type")')
    if form == "python":
        _check_fields(name, fields, ("value",))
        kind, field = _SHORTHANDS[name]
        return {KIND_KEY: kind, field: fields["value"]}
    _check_fields(name, fields, *_FIELDS[name])
    if name == "MultiBinary":
        n = fields["n"]
        return {KIND_KEY: "Binary", "shape": n, "n_is_shape": isinstance(n, list) and len(n) == 1}
    if name == "Box":
        return _box(fields)
    return {KIND_KEY: _KINDS[name], **fields}


def _check_fields(name: str, fields: Data, required: Names, optional: Names = ()) -> None:
    for key in fields:
        if key not in required + optional:
            raise LoadError(unknown(f"{name} field", key, required + optional))
    for key in required:
        if fields.get(key) is None:
            raise LoadError(f"this {name} needs a value for {key}")


def _container(name: str, fields: Data, field: str, depth: int) -> Data:
    _check_fields(name, fields, (field,))
    children = fields[field]
    if name == "Tuple" and isinstance(children, list):
        specs = [_subspace(str(position), child, depth) for position, child in enumerate(children)]
        return {KIND_KEY: "Tuple", "specs": specs}
    if name == "Dict" and isinstance(children, dict):
        keys = list(children)
        if field == "value":  # Isaac Lab hands this Python dict to Gymnasium, which sorts it
            keys.sort()
        entries = {key: _subspace(key, children[key], depth) for key in keys}
        return {KIND_KEY: "Composite", "entries": entries}
    raise LoadError(f"expected the spaces of a {name}, got {brief(children)}", field=field)


def _box(fields: Data) -> Data:
    unbounded = True
    for name, infinity in (("low", -math.inf), ("high", math.inf)):
        try:
            values = read_array(fields[name], torch.float64, 0)
            bound = torch.as_tensor(values, dtype=torch.float64, device="cpu")
        except (ValueError, OverflowError, RuntimeError) as error:
            raise located(error, field=name) from None
        if bound.numel() == 0:  # its nested lists stop at the first empty dim
            fields[name] = {EMPTY: fields["shape"]}
        if bound.numel() == 0 or (bound != infinity).any():
            unbounded = False
    if unbounded:
        return {KIND_KEY: "Unbounded", "shape": fields["shape"], "dtype": fields.get("dtype")}
    return {KIND_KEY: "Bounded", **fields}
