"""JSON text: laid out for reading and diffing, and parsed within the limits."""

import json
import re
from typing import Any

import numpy as np

from tensorspecs.core.errors import Key
from tensorspecs.files.errors import LoadError, brief
from tensorspecs.files.limits import MAX_BRACKETS, MAX_BYTES

_one_line = json.JSONEncoder(ensure_ascii=False, allow_nan=False, check_circular=False).encode

_STRING = re.compile(rb'"[^"]*"?')
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))


def dumps(data: Any) -> str:
    """The data with one line for each leaf spec and for each row of a matrix."""
    text = _laid_out(data, "\n")
    if text.replace("\n", "").isprintable():
        return text
    return re.sub(
        r"[^\n -~]", lambda c: c[0] if c[0].isprintable() else json.dumps(c[0])[1:-1], text
    )


def _laid_out(data: Any, newline: str) -> str:
    inner = newline + "  "
    if isinstance(data, list) and _nests(data):
        return f"[{inner}{f',{inner}'.join([_laid_out(x, inner) for x in data])}{newline}]"
    if isinstance(data, dict) and len(data) == 1:
        ((name, value),) = data.items()
        return f"{{{_one_line(name)}: {_laid_out(value, newline)}}}"
    if isinstance(data, dict) and any(map(_nests, data.values())):
        lines = [f"{_one_line(name)}: {_laid_out(value, inner)}" for name, value in data.items()]
        return f"{{{inner}{f',{inner}'.join(lines)}{newline}}}"
    return _one_line(data)


def _nests(value: Any) -> bool:
    return type(value) is dict or (
        type(value) is list and value != [] and type(value[0]) in (list, dict)
    )


def check_size(size: int) -> None:
    """Refuse a text of more bytes than the limit."""
    if size > MAX_BYTES:
        raise LoadError(f"it is larger than {MAX_BYTES >> 20} MiB, the limit for a spec")


def loads(text: str | bytes) -> Any:
    """The data in a text, or in its bytes in UTF-8, UTF-16 or UTF-32."""
    check_size(len(text))
    text = (text if isinstance(text, str) else _decoded(text)).lstrip("\ufeff")
    if not text.strip():
        raise LoadError("it is empty")
    if _depth(text) > MAX_BRACKETS:
        raise LoadError(f"it nests more than {MAX_BRACKETS} brackets, which is the limit")
    repeats: list[tuple[dict[str, Any], str]] = []

    def as_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        members = dict(pairs)
        if len(members) < len(pairs):
            left = set(members)
            for name, _ in pairs:
                if name not in left:
                    repeats.append((members, name))
                left.discard(name)
        return members

    try:
        data = json.loads(text, object_pairs_hook=as_dict)
    except json.JSONDecodeError as error:
        raise LoadError(_syntax_fault(error)) from None
    except ValueError:
        raise LoadError("it holds a number of thousands of digits") from None
    if repeats:
        holder, name = repeats[-1]  # an earlier one may lie in a value that was overwritten
        raise LoadError(f"the key {brief(name)} appears twice; keep one", _path(data, holder) or ())
    return data


def _decoded(raw: bytes) -> str:
    encoding = json.detect_encoding(raw)
    try:
        return raw.decode(encoding)
    except UnicodeDecodeError as error:
        if error.end == len(error.object) and error.start:
            raise LoadError("it ends in the middle of a character; is it cut short?") from None
        raise LoadError(
            f"byte {error.start} is not {error.encoding.upper()} text; "
            "if this is a JSON file, save it as UTF-8"
        ) from None


def _depth(text: str) -> int:
    """The deepest nesting of brackets, found without the recursion that a parser needs."""
    raw = text.encode(errors="replace").replace(b"\\\\", b"").replace(b'\\"', b"")
    brackets = np.frombuffer(_STRING.sub(b"", raw).translate(None, _NOT_BRACKETS), np.int8)
    steps = (brackets & 2) - 1  # that bit is set in [ and {, and clear in ] and }
    return int(steps.cumsum(dtype=np.int32).max(initial=0))


def _syntax_fault(error: json.JSONDecodeError) -> str:
    text, at = error.doc, error.pos
    where, rest = f"line {error.lineno}, column {error.colno}", text[at:].strip()
    if not text.lstrip().startswith(("{", "[", '"', "/")):
        return f"expected JSON or a torch.save file, but it starts with {brief(text[:20])}"
    if error.msg.startswith("Unterminated") or re.fullmatch(r"[\w.+-]*", rest):
        return f"the JSON ends too early, at {where}; is it cut short?"
    if rest.startswith(("//", "/*", "#")):
        return f"{where}: JSON has no comments; remove this one"
    if (
        rest.startswith(("]", "}")) and text[:at].rstrip().endswith(",")
    ) or "trailing" in error.msg:
        return f"{where}: JSON allows no comma before a closing bracket; remove it"
    fault = error.msg.removesuffix(" at")
    return f"{where}: invalid JSON at {brief(rest[:20])}: {fault[0].lower()}{fault[1:]}"


def _path(data: Any, wanted: object, in_entries: bool = False) -> Key | None:
    """The key of an object in the data, without the steps that only the format has."""
    if data is wanted:
        return ()
    steps = data.items() if isinstance(data, dict) else enumerate(data)
    for step, value in steps:
        silent = isinstance(data, list) if in_entries else step == "entries"
        if isinstance(value, list | dict) and (rest := _path(value, wanted, silent)) is not None:
            return rest if silent else (str(step), *rest)
    return None
