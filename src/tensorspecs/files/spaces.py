"""Gymnasium's spaces as Minari and Isaac Lab serialize them, put in the terms of our format.

The specs are those that `from_gymnasium` gives, but Gymnasium is not needed.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

from tensorspecs.core.registry import KIND_KEY, VERSION_KEY
from tensorspecs.files.errors import LoadError, brief, located, unknown
from tensorspecs.files.limits import MAX_LEVELS
from tensorspecs.files.numbers import EMPTY, read_array
from tensorspecs.files.signatures import refuse_other_documents
from tensorspecs.files.text import loads

Data = dict[str, Any]

#: Minari's name for each space of a dataset, and the key of its values in an episode.
_DATASET = {"observation_space": "observations", "action_space": "actions"}
_ISAAC_FORMS = ("gymnasium", "python")
#: The fields that each plain space needs, and those that older files lack.
_FIELDS = {
    "Box": (("low", "high", "shape"), ("dtype",)),
    "Discrete": (("n",), ("start", "dtype")),
    "MultiDiscrete": (("nvec",), ("start", "dtype")),
    "MultiBinary": (("n",), ()),
    "Text": (("max_length",), ("min_length", "charset")),
}
#: Many documents have a "type". One of these beside it is the sign of a space.
_SPACE_KEYS = {"space", "subspaces", "low", "high", "shape", "n", "nvec", "max_length"}
_KINDS = {"Discrete": "Categorical", "MultiDiscrete": "MultiCategorical", "Text": "Text"}


def translate_spaces(data: Any) -> Any:
    """The data of a foreign format as ours; any other data as it is."""
    if isinstance(data, str) and data.lstrip().startswith("{"):  # a space's text, encoded again
        data = loads(data)
    if not isinstance(data, dict) or data.keys() & {KIND_KEY, VERSION_KEY}:
        return data
    refuse_other_documents(data.keys())
    if data.keys() & {*_DATASET, "total_episodes"}:
        return _dataset(data)
    if "type" in data and (data.keys() & _SPACE_KEYS or str(data["type"]) in _FIELDS):
        return _space(data, 0)
    return data


def _dataset(metadata: Data) -> Data:
    for name in (name for name in _DATASET if metadata.get(name) is None):
        raise LoadError(
            f"it has no {name}; if it is Minari's metadata, open the dataset with Minari, "
            "and give its spaces to from_gymnasium"
        )
    entries = {key: _part(key, metadata[name], 1) for name, key in _DATASET.items()}
    return {KIND_KEY: "Composite", "entries": entries}


def _part(key: str, data: Any, level: int) -> Data:
    try:
        return _space(loads(data) if isinstance(data, str) else data, level)
    except LoadError as error:
        raise located(error, key) from None


def _space(data: Any, level: int) -> Data:
    if level >= MAX_LEVELS:
        raise LoadError(f"there are more than {MAX_LEVELS} levels of spaces, which is the limit")
    if not (isinstance(data, dict) and "type" in data):
        raise LoadError(f'expected a space, such as {{"type": "Box", ...}}, got {brief(data)}')
    fields = dict(data)
    form = fields.pop("type")
    if "space" in fields and form not in _ISAAC_FORMS:
        raise LoadError(unknown("type", form, _ISAAC_FORMS))
    name = fields.pop("space", None) if form in _ISAAC_FORMS else form
    if name in ("Dict", "Tuple"):
        member = "value" if form == "python" else "spaces" if form == "gymnasium" else "subspaces"
        _check_fields(name, fields, (member,), ())
        return _nest(name, member, fields[member], level + 1)
    known = _SHORTHANDS if form == "python" else _FIELDS
    if not (isinstance(name, str) and name in known):
        cause = unknown("space", name, [*known, "Dict", "Tuple"])
        raise LoadError(f'{cause} (a spec of this library has a "kind" in the place of "type")')
    if form == "python":
        _check_fields(name, fields, ("value",), ())
        return _SHORTHANDS[name](fields["value"])
    _check_fields(name, fields, *_FIELDS[name])
    if name == "MultiBinary":
        n = fields["n"]
        return {KIND_KEY: "Binary", "shape": n, "n_is_shape": isinstance(n, list) and len(n) == 1}
    return _box(fields) if name == "Box" else {KIND_KEY: _KINDS[name], **fields}


def _check_fields(name: str, fields: Data, needed: tuple[str, ...], other: tuple[str, ...]) -> None:
    for extra in (key for key in fields if key not in needed + other):
        raise LoadError(unknown(f"{name} field", extra, needed + other))
    for missing in (key for key in needed if fields.get(key) is None):
        raise LoadError(f"this {name} needs a value for {missing}")


def _nest(name: str, member: str, parts: Any, level: int) -> Data:
    if not isinstance(parts, dict if name == "Dict" else list):
        raise LoadError(f"expected the spaces of a {name}, got {brief(parts)}", field=member)
    if name == "Tuple":
        specs = [_part(str(position), part, level) for position, part in enumerate(parts)]
        return {KIND_KEY: "Tuple", "specs": specs}
    # Isaac Lab hands a Python dict to Gymnasium, which sorts it. A space is stored in its order.
    keys = sorted(parts) if member == "value" else parts
    return {KIND_KEY: "Composite", "entries": {key: _part(key, parts[key], level) for key in keys}}


def _box(fields: Data) -> Data:
    endless = []
    for name, end in (("low", -math.inf), ("high", math.inf)):
        try:
            bound = torch.as_tensor(
                read_array(fields[name], torch.float64, 0), dtype=torch.float64, device="cpu"
            )
        except (ValueError, OverflowError, RuntimeError) as error:
            raise located(error, field=name) from None
        endless.append(bool(bound.numel() and (bound == end).all()))
        if not bound.numel():  # its lists stop at the first empty dim
            fields[name] = {EMPTY: fields["shape"]}
    if all(endless):
        return {KIND_KEY: "Unbounded", "shape": fields["shape"], "dtype": fields.get("dtype")}
    return {KIND_KEY: "Bounded", **fields}


#: What Isaac Lab means by `3` or `[3, 4]`, by `{3}`, and by `[{3}, {4}]`.
_SHORTHANDS: dict[str, Callable[[Any], Data]] = {
    "Box": lambda value: {KIND_KEY: "Unbounded", "shape": value},
    "Discrete": lambda value: {KIND_KEY: "Categorical", "n": value},
    "MultiDiscrete": lambda value: {KIND_KEY: "MultiCategorical", "nvec": value},
}
