"""JSON text: laid out for reading and diffing, and parsed within the limits."""

import json
import re
from collections import Counter
from typing import Any

import numpy as np

from tensorspecs.core.errors import Key
from tensorspecs.files.errors import LoadError, brief
from tensorspecs.files.limits import MAX_BRACKETS, MAX_BYTES

_one_line = json.JSONEncoder(ensure_ascii=False, allow_nan=False, check_circular=False).encode

NOT_JSON = "expected JSON or a torch.save file"

_STRING = re.compile(rb'"[^"]*"?')
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))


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


def decode(content: bytes) -> str:
    """The text for bytes in UTF-8, UTF-16 or UTF-32."""
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        if error.end == len(error.object) and error.start:
            raise LoadError("it ends in the middle of a character; is it cut short?") from None
        raise LoadError(
            f"byte {error.start} is not {error.encoding.upper()} text; "
            "if this is a text file, save it as UTF-8"
        ) from None


def loads(text: str | bytes) -> Any:
    """The data in a JSON text, or in its bytes."""
    check_size(len(text))
    if not isinstance(text, str):
        text = decode(text)
    text = text.lstrip("\ufeff")
    if not text.strip():
        raise LoadError("it is empty")
    if _bracket_depth(text) > MAX_BRACKETS:
        raise LoadError(f"it nests more than {MAX_BRACKETS} brackets, which is the limit")
    duplicates: list[tuple[dict[str, Any], str]] = []

    def as_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        members = dict(pairs)
        if len(members) < len(pairs):
            ((name, _),) = Counter(name for name, _ in pairs).most_common(1)
            duplicates.append((members, name))
        return members

    try:
        data = json.loads(text, object_pairs_hook=as_dict)
    except json.JSONDecodeError as error:
        raise LoadError(_explain_syntax_error(error)) from error
    except ValueError:
        raise LoadError("it holds a number of thousands of digits") from None
    if duplicates:
        parent, name = duplicates[-1]  # an earlier one may lie in a value that was overwritten
        key = _find_key(data, parent) or ()
        raise LoadError(f"the key {brief(name)} appears twice; keep one", key)
    return data


def _bracket_depth(text: str) -> int:
    """The deepest nesting of brackets, found without the recursion that a parser needs."""
    unescaped = text.encode(errors="replace").replace(b"\\\\", b"").replace(b'\\"', b"")
    brackets = np.frombuffer(_STRING.sub(b"", unescaped).translate(None, _NOT_BRACKETS), np.int8)
    steps = (brackets & 2) - 1  # that bit is set in [ and {, and clear in ] and }
    return int(steps.cumsum(dtype=np.int32).max(initial=0))


def _explain_syntax_error(error: json.JSONDecodeError) -> str:
    text = error.doc
    where = f"line {error.lineno}, column {error.colno}"
    before, rest = text[: error.pos].rstrip(), text[error.pos :].strip()
    if not text.lstrip().startswith(("{", "[", '"', "/")) or re.match(r"\s*\[+[a-z_]", text):
        return f"{NOT_JSON}, but it starts with {brief(text[:20])}"
    if error.msg == "Extra data" and rest.startswith(("{", "[")):
        return f"{where}: a second JSON value starts here, as in JSON Lines; a spec is one value"
    if error.msg.startswith("Unterminated") or re.fullmatch(r"[\w.+-]*", rest):
        return f"the JSON ends too early, at {where}; is it cut short?"
    if rest.startswith(("//", "/*", "#")):
        return f"{where}: JSON has no comments; remove this one"
    if "trailing" in error.msg or (before.endswith(",") and rest.startswith(("]", "}"))):
        return f"{where}: JSON allows no comma before a closing bracket; remove it"
    fault = error.msg.removesuffix(" at")
    return f"{where}: invalid JSON at {brief(rest[:20])}: {fault[0].lower()}{fault[1:]}"


def _find_key(data: Any, wanted: object, in_entries: bool = False) -> Key | None:
    """The key of an object in the data, without `entries` and the positions in that list."""
    if data is wanted:
        return ()
    steps = data.items() if isinstance(data, dict) else enumerate(data)
    for step, value in steps:
        if not isinstance(value, list | dict):
            continue
        hidden = isinstance(data, list) if in_entries else step == "entries"
        rest = _find_key(value, wanted, hidden)
        if rest is not None:
            return rest if hidden else (str(step), *rest)
    return None
