"""The exceptions of the library, and how users' text is put into messages."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import Tensor

from tensorspecs.core.call import EMPTY_ROW
from tensorspecs.core.tracing import is_onnx_export, is_symbolic, is_tracing

Key = tuple[str, ...]
S = TypeVar("S")
T = TypeVar("T")

DETACHED = (
    "an entry that is read through a lazy stack, or the index of a OneOf, is a new spec, so an "
    "edit of it would be lost; edit a member, as in team[0][key], assign an edited clone() back, "
    "or pass mask= to the call"
)


class SpecError(ValueError, RuntimeError):
    """An impossible spec, or a shape, mask or value that a spec cannot work with.

    Torch reports such faults as `RuntimeError` and Python as `ValueError`, so it is both.

    Example:
        >>> import tensorspecs as ts
        >>> try:
        ...     ts.Composite(move=ts.Categorical(2)).rand(mask={"move": [False, False]})
        ... except ts.SpecError as error:
        ...     print(error)
        move: mask row allows nothing; pass fallback= for such rows
    """


class DimError(SpecError, IndexError):
    """A dim that the spec does not have, or may not change."""


class CategoryError(SpecError, AssertionError):
    """A category that has no one-hot code."""


def printable(text: str) -> str:
    """The text with its control characters escaped, so that it cannot steer a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def dotted(key: Key) -> str:
    """A nested key as people write it: `agent.pos`."""
    return printable(".".join(key))


def at_key(key: str | Key, error: SpecError) -> SpecError:
    """The same error, naming the entry in which it arose."""
    path, message = getattr(error, "_place", ((), str(error)))
    path = (key, *path) if isinstance(key, str) else (*key, *path)
    if not path:
        return error
    located = type(error)(f"{dotted(path)}: {message}")
    vars(located)["_place"] = (path, message)
    return located


@contextmanager
def errors_at_key(*key: str) -> Iterator[None]:
    """Add a key to any `SpecError` that arises. Code that is hot or compiled uses `at_key`."""
    try:
        yield
    except SpecError as error:
        raise at_key(key, error) from None


def map_entries(entries: Mapping[str, S | None], make: Callable[[str, S], T]) -> dict[str, T]:
    """`make(name, entry)` for each entry that is not `None`, with its name added to any error."""
    made = {}
    for name, entry in entries.items():
        if entry is not None:
            try:
                made[name] = make(name, entry)
            except SpecError as error:
                raise at_key(name, error) from None
    return made


def require_format(what: str, found: object, known: int) -> None:
    """Refuse the pickle of a later release."""
    if type(found) is not int or found != known:
        raise SpecError(f"this {what} was pickled in format {found!r:.20}; upgrade tensorspecs")


def refuse_any(bad: Tensor, message: str) -> None:
    """Raise `message`, its `{}` filled with an index, if any element of `bad` is true.

    This waits for the device. Compiled code cannot branch on a value, so it asserts instead.
    """
    if message == EMPTY_ROW and is_onnx_export():
        raise SpecError(
            "ONNX drops assertions, so a mask row that allows nothing would give a forbidden "
            "value; pass fallback= with the mask"
        )
    if is_symbolic():
        torch._assert_async(~bad.any(), message.format(""))
        return
    bad = torch.func.debug_unwrap(bad)  # under vmap, look at the whole batch
    if not bad.is_meta and bad.any():
        index = bad.nonzero()[0].tolist()
        raise SpecError(message.format(f" {index}" if index else ""))


def assert_none(bad: Tensor, message: str) -> None:
    """`refuse_any` that never waits: an accelerator asserts, and so fails at some later call."""
    if bad.is_cpu or is_tracing():
        refuse_any(bad, message)
    else:
        torch._assert_async(~bad.any(), message.format(""))
