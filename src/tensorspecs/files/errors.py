"""The exception that every reader raises, and the pieces of its messages."""

import difflib
import reprlib
from collections.abc import Iterable

from tensorspecs.core.errors import Key, SpecError, dotted, printable
from tensorspecs.files.limits import MAX_LEVELS

_MAX_CAUSE_LENGTH = 500

_SHORT_REPR = reprlib.Repr()
_SHORT_REPR.maxlevel = 2
_SHORT_REPR.maxstring = _SHORT_REPR.maxother = 60


class LoadError(SpecError):
    """A file, a text or a dict from which no spec can be read.

    The arguments are also its attributes.

    Args:
        cause: What is wrong, and if possible the way out.
        key: The nested key of the spec that is wrong; `()` for the outermost.
        field: The field of that spec, if the fault lies in one.
        source: The path of the file, if there is one.

    Example:
        >>> import tensorspecs as ts
        >>> try:
        ...     ts.from_dict({"kind": "Categorical", "n": "many"})
        ... except ts.LoadError as error:
        ...     print(error.field, "|", error.cause)
        n | expected a whole number, got 'many'
    """

    def __init__(
        self, cause: str, key: Key = (), field: str | None = None, source: str | None = None
    ) -> None:
        super().__init__(cause)
        self.cause, self.key, self.field, self.source = cause, key, field, source

    def __str__(self) -> str:
        cause = self.cause
        if len(cause) > _MAX_CAUSE_LENGTH:
            cause = cause[:_MAX_CAUSE_LENGTH] + "..."
        parts = (self.source, describe_place(self.key, self.field), cause)
        return printable(": ".join(filter(None, parts)))


def describe_place(key: Key, field: str | None) -> str:
    """A field and a key as people say them: `low of arm.joints`."""
    return " of ".join(filter(None, (field, dotted(key))))


def located(error: Exception, *key: str, field: str | None = None) -> LoadError:
    """Any error as a `LoadError` under `key`, and in `field` unless it names a place already."""
    if not isinstance(error, LoadError):
        return LoadError(str(error).partition("\n")[0] or type(error).__name__, key, field)
    if error.key or error.field:
        field = error.field
    return LoadError(error.cause, (*key, *error.key), field, error.source)


def check_depth(depth: int) -> None:
    """Refuse a spec that lies within as many containers as there may be levels of specs."""
    if depth >= MAX_LEVELS:
        raise LoadError(f"there are more than {MAX_LEVELS} levels of specs, which is the limit")


def unknown(what: str, name: object, known: Iterable[str]) -> str:
    """The message for an unknown name, which suggests the closest known name or lists them all."""
    options = {option.lower(): option for option in known}
    hint = f"use {', '.join(options.values())}"
    if isinstance(name, str):
        closest = difflib.get_close_matches(name[:80].lower(), options, 1)
        if closest:
            hint = f"did you mean {options[closest[0]]!r}?"
    return f"unknown {what} {brief(name)}; {hint}"


def brief(value: object) -> str:
    """A short repr, at a cost that does not depend on the size of the value."""
    return _SHORT_REPR.repr(value)
