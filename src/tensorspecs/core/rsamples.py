"""What a distribution remembers of its reparameterised samples."""

import weakref
from typing import Generic, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_compiling

T = TypeVar("T")


class Rsamples(Generic[T]):
    """What each sample that carries a gradient was made from.

    Rounding loses that: once tanh saturates, all samples are the same float. A sample is known by
    its identity, so a copy of it is a value like any other.
    """

    def __init__(self) -> None:
        self._records: list[tuple[weakref.ref[Tensor], int, T]] = []

    def remember(self, sample: Tensor, source: T) -> None:
        """Note the source of a sample, and forget those of samples that no longer exist."""
        if not _carries_gradient(sample):
            return
        alive = [record for record in self._records if record[0]() is not None]
        self._records = [*alive, (weakref.ref(sample), version_of(sample), source)]

    def source_of(self, value: Tensor) -> T | None:
        """The source of a value that is a remembered sample, unless it was edited in place."""
        for sample, version, source in self._records:
            if sample() is value and version_of(value) == version:
                return source
        return None

    def items(self) -> list[tuple[Tensor, T]]:
        """The samples that `source_of` knows, each with its source."""
        known = []
        for reference, version, source in self._records:
            sample = reference()
            if sample is not None and version_of(sample) == version:
                known.append((sample, source))
        return known

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A copy remembers nothing, since weak references cannot be pickled."""
        return Rsamples, ()


def _carries_gradient(x: Tensor) -> bool:
    """`requires_grad`, which under `vmap` only the wrapped tensor reports."""
    if x.requires_grad or is_compiling():
        return x.requires_grad
    wrapped = torch.func.debug_unwrap(x, recurse=False)
    return wrapped is not x and _carries_gradient(wrapped)


def version_of(x: Tensor) -> int:
    """How often a tensor was edited in place. Compiled code cannot tell."""
    if is_compiling():
        return 0
    return x._version
