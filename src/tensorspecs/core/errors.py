"""The exceptions of the library, and how users' text is put into messages."""

import torch
from torch import Tensor
from torch.compiler import is_compiling

Key = tuple[str, ...]


class SpecError(ValueError, RuntimeError):
    """An impossible spec, or a shape, mask or value that a spec cannot work with.

    Torch reports such faults as `RuntimeError` and Python as `ValueError`, so it is both.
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


def at_key(key: str, error: SpecError) -> SpecError:
    """The same error, naming the entry in which it arose."""
    path, message = getattr(error, "_place", ((), str(error)))
    located = type(error)(f"{dotted((key, *path))}: {message}")
    vars(located)["_place"] = ((key, *path), message)
    return located


def refuse_any(bad: Tensor, message: str) -> None:
    """Raise `message`, its `{}` filled with an index, if any element of `bad` is true.

    This waits for the device. Compiled code cannot branch on a value, so it asserts instead.
    """
    if is_compiling():
        torch._assert_async(~bad.any(), message.format(""))
        return
    bad = torch.func.debug_unwrap(bad)  # under vmap, look at the whole batch
    if not bad.is_meta and bad.any():
        index = bad.nonzero()[0].tolist()
        raise SpecError(message.format(f" {index}" if index else ""))
