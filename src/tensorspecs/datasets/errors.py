"""Why data cannot be read, in one line."""

import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from zipfile import BadZipFile

from tensorspecs.core.errors import SpecError

NOTHING_NAMED = "was not checked, as the spec names no array with values in it"
STEPS_ARE_ROWS = "has episodes of steps, so batch_dims must be at least 1"


class DataError(ValueError):
    """Data that cannot be read. The message is one line for the user, without the file's name."""


def explain(error: BaseException) -> str:
    """The cause of a failed read, on one line."""
    text = " ".join(str(error).split())
    if isinstance(error, DataError | SpecError | ImportError):
        return text
    if isinstance(error, FileNotFoundError):
        return "does not exist"
    if isinstance(error, BadZipFile | zlib.error):
        return f"is a damaged zip archive: {text:.200}"
    if isinstance(error, OSError) and error.errno:
        return f"cannot be read: {os.strerror(error.errno)}"
    return f"cannot be read, and may be damaged: {type(error).__name__}: {text:.200}"


@contextmanager
def parsing(what: str) -> Iterator[None]:
    """Blame the metadata for the errors that a missing field, or one of a wrong type, causes."""
    try:
        yield
    except DataError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError):
        raise DataError(f"has a damaged {what}") from None
