"""Converting the parts of a nest one by one, so that an error names the key of its part."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from tensorspecs.containers import Composite, StackedComposite, check_no_exclusive_keys
from tensorspecs.core.errors import SpecError, at_key
from tensorspecs.core.spec import TensorSpec
from tensorspecs.interop.forms import NoFormError

T = TypeVar("T")


@contextmanager
def errors_at_key(*key: str) -> Iterator[None]:
    """Add a nested key to any `SpecError` that arises."""
    try:
        yield
    except SpecError as error:
        for name in reversed(key):
            error = at_key(name, error)
        raise error from None


def convert_by_name(convert: Callable[[Any], T], parts: Iterable[tuple[Any, Any]]) -> dict[str, T]:
    """Convert pairs of a name and a part. The names must be strings."""
    converted = {}
    for name, part in parts:
        if not isinstance(name, str):
            raise NoFormError(f"the key {name!r} is not a string, as a spec's keys are; rename it")
        with errors_at_key(name):
            converted[str(name)] = convert(part)
    return converted


def convert_by_position(convert: Callable[[Any], T], parts: Iterable[Any]) -> list[T]:
    """Convert parts whose keys are their positions."""
    converted = []
    for position, part in enumerate(parts):
        with errors_at_key(str(position)):
            converted.append(convert(part))
    return converted


def convert_entries(convert: Callable[[TensorSpec], T], spec: Composite) -> dict[str, T]:
    """Convert the entries of a Composite, or of a stack of them. An entry of `None` is skipped."""
    if isinstance(spec, StackedComposite) and not check_no_exclusive_keys(spec, recurse=False):
        raise NoFormError("the members of this stack differ in their keys; convert each member")
    entries = [(name, entry) for name, entry in spec.items() if entry is not None]
    return convert_by_name(convert, entries)
