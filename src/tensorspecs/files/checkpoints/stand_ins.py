"""Inert classes that take the place of TorchRL's and NumPy's while torch reads a file."""

import math
import re
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import numpy as np
from torch import serialization

from tensorspecs.files.errors import LoadError

_LOADING = threading.Lock()


class StandIn:
    """Records the arguments and the state that a pickle gives it, and does nothing else."""

    name: ClassVar[str]
    arguments: tuple[Any, ...] = ()
    state: Any = None
    __hash__ = None  # type: ignore[assignment]  # so that none hides in a set or a dict's keys

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


def stand_in(name: str) -> tuple[Any, str]:
    """An entry of torch's allow-list that puts a `StandIn` under a dotted name."""
    return type(name.rpartition(".")[2], (StandIn,), {"name": name}), name


@contextmanager
def allowing(entries: Iterable[tuple[Any, str]]) -> Iterator[None]:
    """Put entries on torch's allow-list, and afterwards leave the list as it was."""
    with _LOADING:
        before = serialization.get_safe_globals()
        added = [entry for entry in entries if entry not in before and entry[0] not in before]
        names = {name for _, name in added}
        conflicting = [entry for entry in before if _dotted_name(entry) in names]
        # Of two entries for one name torch picks either, so the user's are taken off for now.
        # The only public way to remove an entry is to leave this context.
        with serialization.safe_globals(conflicting):
            pass
        try:
            with serialization.safe_globals(list(added)):
                yield
        finally:
            serialization.add_safe_globals(conflicting)


def _dotted_name(entry: Any) -> str:
    if isinstance(entry, tuple):
        return str(entry[1])
    return f"{entry.__module__}.{entry.__qualname__}"


# Specs made from Gymnasium's spaces hold NumPy numbers, and so do the metrics in checkpoints.
# NumPy's unpickling can build arrays of any objects, so plain numbers are read here instead.


def _read_numbers(dtype: Any, data: Any) -> np.ndarray[Any, Any]:
    match dtype:
        case StandIn(name="numpy.dtype", arguments=(str(code), *_), state=(_, str(order), *_)) if (
            re.fullmatch(r"[<>|=][biufc]\d\d?", order + code) and isinstance(data, bytes)
        ):
            return np.frombuffer(data, order + code)
    raise LoadError("it holds NumPy data other than plain numbers, which is not safe to load")


def _scalar(dtype: Any, data: Any) -> Any:
    (number,) = _read_numbers(dtype, data)
    return number


def as_ndarray(stored: StandIn) -> np.ndarray[Any, Any] | None:
    """The NumPy array that a stand-in recorded, or `None` if it recorded something else."""
    if not stored.name.endswith("multiarray._reconstruct"):
        return None
    _, shape, dtype, fortran_order, data = stored.state
    numbers = _read_numbers(dtype, data)
    is_shape = isinstance(shape, tuple) and all(type(size) is int for size in shape)
    if not is_shape or math.prod(shape) != numbers.size:
        raise LoadError("a NumPy array in it is damaged")
    return numbers.copy().reshape(shape, order="F" if fortran_order else "C")


def _no_bytes() -> bytes:
    return b""


_MULTIARRAY = ("numpy.core.multiarray", "numpy._core.multiarray")  # before and since NumPy 2
NUMPY = [
    stand_in("numpy.dtype"),
    stand_in("numpy.ndarray"),
    *[stand_in(f"{module}._reconstruct") for module in _MULTIARRAY],
    *[(_scalar, f"{module}.scalar") for module in _MULTIARRAY],
    (_no_bytes, "builtins.bytes"),  # the data of an empty array
]
