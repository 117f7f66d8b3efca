"""Text files, in JSON or in the YAML or TOML that their suffix announces."""

import json
import re
import tomllib
from pathlib import PurePath
from typing import Any

from tensorspecs.core.optional import require
from tensorspecs.files.errors import LoadError
from tensorspecs.files.limits import MAX_BRACKETS, MAX_CONFIG_BYTES
from tensorspecs.files.plain import as_plain
from tensorspecs.files.text import NOT_JSON, decode, loads

_TOML_STRING_OR_COMMENT = re.compile(
    r"""\#.*
    | '{3} [\s\S]*? (?:'{3,5}|\Z) | "{3} (?:\\[\s\S]?|[^\\])*? (?:"{3,5}|\Z)
    | ' [^'\n]* '? | " (?:\\.|[^"\\\n])* "?
    """,
    re.VERBOSE,
)


def parse_text(content: bytes, path: str) -> Any:
    """The data in a text file."""
    suffix = PurePath(path).suffix.lower()
    if suffix not in (".yaml", ".yml", ".toml"):
        try:
            return loads(content)
        except LoadError as error:
            if error.cause.startswith(NOT_JSON):
                error.cause += "; YAML and TOML are read from files named .yaml, .yml or .toml"
            raise
    text = decode(content)
    if text.lstrip().startswith(("{", '"')):  # `save` writes JSON whatever the suffix
        try:
            return loads(text)
        except LoadError as error:
            if not isinstance(error.__cause__, json.JSONDecodeError):
                raise
    if len(content) > MAX_CONFIG_BYTES:
        raise LoadError(
            f"it is larger than {MAX_CONFIG_BYTES >> 20} MiB, the limit for YAML and TOML; use JSON"
        )
    try:
        data = _parse_toml(text) if suffix == ".toml" else _parse_yaml(text)
    except LoadError as error:
        if "\xa0" in text:  # text from a web page has them, and no editor shows them
            line = text.count("\n", 0, text.index("\xa0")) + 1
            error.cause += f"; line {line} has a no-break space"
        raise
    if data is None or data == {}:
        raise LoadError("it is empty")
    return as_plain(data)


def _parse_yaml(text: str) -> Any:
    require("yaml", "yaml")
    from tensorspecs.files.yaml_text import parse_yaml

    return parse_yaml(text)


def _parse_toml(text: str) -> dict[str, Any]:
    too_deep = LoadError(f"it has more than {MAX_BRACKETS} levels, which is the limit")
    # The memory that tomllib needs for a key such as a.b.c grows with the square of its parts.
    words = re.findall(r"[\w \t.-]+", _TOML_STRING_OR_COMMENT.sub("", text))
    if any(word.count(".") > MAX_BRACKETS for word in words):
        raise too_deep
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise LoadError(f"invalid TOML: {error}") from None
