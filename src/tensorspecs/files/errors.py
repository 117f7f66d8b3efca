"""The one exception of the readers, and how it comes to know its place."""

import difflib
import reprlib
from collections.abc import Iterable

from tensorspecs.core.errors import Key, SpecError, dotted, printable

_LONGEST_CAUSE = 500


class LoadError(SpecError):
    """A file, a text or a dict from which no spec can be read.

    Attributes:
        cause: What is wrong, and if possible the way out.
        key: The path to the spec in which it is wrong; `()` for the outermost.
        field: The field of that spec, if the fault lies in one.
        source: The path of the file, if there is one.
    """

    def __init__(
        self, cause: str, key: Key = (), field: str | None = None, source: str | None = None
    ) -> None:
        super().__init__(cause)
        self.cause, self.key, self.field, self.source = cause, key, field, source

    def __str__(self) -> str:
        cause = self.cause[:_LONGEST_CAUSE] + "..." * (len(self.cause) > _LONGEST_CAUSE)
        parts = (self.source, place(self.key, self.field), cause)
        return printable(": ".join(part for part in parts if part))


def place(key: Key, field: str | None) -> str:
    """A place as people say it: `low of arm.joints`."""
    return " of ".join(part for part in (field, dotted(key)) if part)


def located(error: Exception, *key: str, field: str | None = None) -> LoadError:
    """Any error as a `LoadError` that lies under `key`, in `field` unless it has its place."""
    if not isinstance(error, LoadError):
        return LoadError(str(error).partition("\n")[0] or type(error).__name__, key, field)
    field = error.field if error.key else error.field or field
    return LoadError(error.cause, (*key, *error.key), field, error.source)


def unknown(what: str, name: object, known: Iterable[str]) -> str:
    """The cause for a name that is not among the known ones, with the nearest of them."""
    by_case = {option.lower(): option for option in known}
    near = difflib.get_close_matches(name[:80].lower(), by_case, 1) if isinstance(name, str) else []
    hint = f"did you mean {by_case[near[0]]!r}?" if near else f"use {', '.join(by_case.values())}"
    return f"unknown {what} {brief(name)}; {hint}"


def brief(value: object) -> str:
    """A short repr, at a cost that does not depend on the size of the value."""
    return _BRIEF.repr(value)


_BRIEF = reprlib.Repr()
_BRIEF.maxlevel, _BRIEF.maxstring, _BRIEF.maxother = 2, 60, 60
