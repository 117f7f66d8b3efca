"""The limits of files, which hold for writing as for reading, and the error of every reader."""

import difflib
import os
import reprlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from tensorspecs.core.errors import Key, SpecError, dotted, printable

#: The version of the JSON format.
VERSION = 1

#: The longest JSON text, and the longest description of the objects in a `torch.save` file.
MAX_BYTES = 128 * 2**20
#: The longest YAML or TOML text. Their parsers are written in Python, and are far slower.
MAX_CONFIG_BYTES = 4 * 2**20
#: The most levels of specs within specs.
MAX_LEVELS = 64
#: The most dims of an array, as in NumPy, and the most levels within any other field's value.
MAX_DIMS = 64
#: The most levels of a config or a checkpoint. A level of specs takes up to three.
MAX_BRACKETS = 3 * MAX_LEVELS + MAX_DIMS
#: The most values that a pickle, or the data given to `from_dict`, may repeat by reference.
MAX_VALUES = 2**24
#: The most values that the aliases of a YAML file may repeat.
MAX_ALIASED_VALUES = 2**20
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


@contextmanager
def reading(path: str | os.PathLike[str]) -> Iterator[str]:
    """The path as a string, which is added to any error that names no file yet."""
    source = os.path.expanduser(os.fsdecode(path))
    try:
        yield source
    except OSError as error:
        place = os.fsdecode(error.filename or source)
        raise LoadError(f"cannot read it: {error.strerror or error}", source=place) from error
    except LoadError as error:
        error.source = error.source or source
        raise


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
