"""Plain data as JSON that is laid out for reading, and from JSON, YAML, TOML and config objects."""

import json
import re
import tomllib
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from tensorspecs.core.optional import require
from tensorspecs.core.registry import VERSION_KEY
from tensorspecs.files.errors import (
    MAX_BRACKETS,
    MAX_BYTES,
    MAX_CONFIG_BYTES,
    MAX_VALUES,
    LoadError,
    brief,
    located,
)

_one_line = json.JSONEncoder(ensure_ascii=False, allow_nan=False, check_circular=False).encode

#: How a file of `save` starts, which is JSON whatever its suffix.
_SAVED = re.compile(rf'\{{\s*"{VERSION_KEY}": '.encode())
_TOML_STRING_OR_COMMENT = re.compile(
    r"""\#.*
    | '{3} [\s\S]*? (?:'{3,5}|\Z) | "{3} (?:\\[\s\S]?|[^\\])*? (?:"{3,5}|\Z)
    | ' [^'\n]* '? | " (?:\\.|[^"\\\n])* "?
    """,
    re.VERBOSE,
)
_USUAL_CAUSES = (
    "is it cut short, not UTF-8, or with a comment or a trailing comma? "
    "YAML and TOML are read from files named .yaml, .yml or .toml"
)


def dumps(data: Any) -> str:
    """The data with one line for each leaf spec and for each row of a matrix."""
    text = _format(data, "\n")
    if text.replace("\n", "").isprintable():
        return text
    return re.sub(r"[^\n -~]", _escape_unprintable, text)


def _escape_unprintable(character: re.Match[str]) -> str:
    if character[0].isprintable():
        return character[0]
    return json.dumps(character[0]).strip('"')


def _format(data: Any, newline: str) -> str:
    indented = newline + "  "
    separator = "," + indented
    if isinstance(data, list) and _is_nested(data):
        lines = [_format(item, indented) for item in data]
        return "[" + indented + separator.join(lines) + newline + "]"
    if isinstance(data, dict) and len(data) == 1:
        ((name, value),) = data.items()
        return "{" + _one_line(name) + ": " + _format(value, newline) + "}"
    if isinstance(data, dict) and any(map(_is_nested, data.values())):
        lines = [f"{_one_line(name)}: {_format(value, indented)}" for name, value in data.items()]
        return "{" + indented + separator.join(lines) + newline + "}"
    return _one_line(data)


def _is_nested(value: Any) -> bool:
    """Whether the value is an object, or a list of lists or of objects."""
    if type(value) is list and value:
        return type(value[0]) in (list, dict)
    return type(value) is dict


def check_size(size: int) -> None:
    """Refuse a text of more bytes than the limit."""
    if size > MAX_BYTES:
        raise LoadError(f"it is larger than {MAX_BYTES >> 20} MiB, the limit for a spec")


def loads(text: str | bytes) -> Any:
    """The data in a JSON text, or in its bytes."""
    check_size(len(text))
    if not text.strip():
        raise LoadError("it is empty")
    if isinstance(text, str):
        text = text.removeprefix("\ufeff")
    try:
        return json.loads(text, object_pairs_hook=_without_duplicates)
    except LoadError:
        raise
    except RecursionError:
        raise LoadError("it nests too many brackets") from None
    except json.JSONDecodeError as error:
        found = brief(error.doc[error.pos : error.pos + 20])
        raise LoadError(f"invalid JSON at {found}: {error}; {_USUAL_CAUSES}") from None
    except ValueError as error:
        raise LoadError(f"invalid JSON: {error}; {_USUAL_CAUSES}") from None


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        ((name, _),) = Counter(name for name, _ in pairs).most_common(1)
        raise LoadError(f"the key {brief(name)} appears twice; keep one")
    return members


def parse_text(content: bytes, path: str) -> Any:
    """The data in a text file: JSON, or the YAML or TOML that its suffix announces."""
    suffix = PurePath(path).suffix.lower()
    if suffix not in (".yaml", ".yml", ".toml") or _SAVED.match(content):
        return loads(content)
    if len(content) > MAX_CONFIG_BYTES:
        raise LoadError(
            f"it is larger than {MAX_CONFIG_BYTES >> 20} MiB, the limit for YAML and TOML; use JSON"
        )
    try:
        text = content.decode(json.detect_encoding(content))
        data = _parse_toml(text) if suffix == ".toml" else _parse_yaml(text)
    except LoadError:
        raise
    except (ValueError, RecursionError) as error:
        raise LoadError(f"invalid {suffix[1:].upper()}: {error}") from None
    if data is None or data == {}:
        raise LoadError("it is empty")
    return as_plain(data)


def _parse_toml(text: str) -> dict[str, Any]:
    # The memory that tomllib needs for a key such as a.b.c grows with the square of its parts.
    words = re.findall(r"[\w \t.-]+", _TOML_STRING_OR_COMMENT.sub("", text))
    if any(word.count(".") > MAX_BRACKETS for word in words):
        raise LoadError(f"it has more than {MAX_BRACKETS} levels, which is the limit")
    return tomllib.loads(text)


def _parse_yaml(text: str) -> Any:
    require("yaml", "yaml")
    from tensorspecs.files.yaml_text import parse_yaml

    return parse_yaml(text)


def as_plain(data: Any) -> Any:
    """A copy of any mappings and sequences, refused if it would be past the limits."""
    # By id, each original with its copy and size. Holding the original stops its id being reused.
    memo: dict[int, tuple[Any, Any, int]] = {}
    repeated = 0

    def convert(value: Any, depth: int) -> tuple[Any, int]:
        """The plain value, and the number of values in it. A shared object is converted once."""
        nonlocal repeated
        if value is None or type(value) in (bool, int, float, str):
            return value, 1
        if id(value) in memo:
            _, plain, size = memo[id(value)]
            repeated += size
            if repeated > MAX_VALUES:
                raise LoadError(f"it repeats more than {MAX_VALUES:,} values, which is the limit")
            return plain, size
        if depth >= MAX_BRACKETS:
            raise LoadError(f"it has more than {MAX_BRACKETS} levels, or holds itself")
        plain, size = convert_object(value, depth + 1)
        memo[id(value)] = value, plain, size
        return plain, size

    def convert_object(value: Any, depth: int) -> tuple[Any, int]:
        if isinstance(value, torch.dtype | torch.device):
            return str(value), 1
        if isinstance(value, np.ndarray | np.generic | torch.Tensor):
            return convert(value.tolist(), depth)
        if isinstance(value, str | bytes) or not isinstance(value, Mapping | Sequence):
            return value, 1
        items, total = [], 1
        for item in value.values() if isinstance(value, Mapping) else value:
            plain, size = convert(item, depth)
            items.append(plain)
            total += size
        if not isinstance(value, Mapping):
            return items, total
        for key in value:
            if not isinstance(key, str):
                raise LoadError(f"the key {brief(key)} is not a string; in YAML, put it in quotes")
        return dict(zip(value, items, strict=True)), total

    try:
        return convert(data, 0)[0]
    except Exception as error:  # a config may fail to resolve a value
        raise located(error) from error.__cause__
