"""Shape arithmetic. A size of -1 is dynamic: it stands for any length."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from tensorspecs.core.errors import DimError, SpecError

Shape = tuple[int, ...]
ShapeLike = int | Sequence[int]


def as_int(value: Any) -> int:
    """A Python int from any integer, refusing floats and bools."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"expected a whole number, got {value!r}")
    return operator.index(value)


def as_sizes(sizes: Any) -> Shape:
    """A tuple of ints from one size or from several."""
    if type(sizes) is tuple or (isinstance(sizes, Iterable) and getattr(sizes, "ndim", None) != 0):
        return tuple([size if type(size) is int else as_int(size) for size in sizes])
    return (as_int(sizes),)


def as_shape(shape: Any) -> torch.Size:
    """A spec's shape from one size or from several."""
    sizes = as_sizes(shape)
    if sizes and (min(sizes) < -1 or max(sizes) >= 2**63):
        raise SpecError(f"a size is -1 (dynamic) or from 0 to 2**63 - 1, but the shape is {sizes}")
    return torch.Size(sizes)


def as_sample_shape(shape: ShapeLike | None) -> Shape:
    """The leading dims that a caller asks samples to have."""
    if shape is None:
        return ()
    if isinstance(shape, (tuple, list)):
        return tuple(shape)
    if isinstance(shape, int):
        return (shape,)
    return as_sizes(shape)


def concrete(shape: Shape) -> Shape:
    """The shape of a sample, in which a dynamic dim has length one."""
    if -1 in shape:
        return tuple([abs(size) for size in shape])
    return shape


def ends_with(actual: Shape, wanted: Shape) -> bool:
    """Whether `actual` is `wanted` behind any leading dims."""
    extra_dims = len(actual) - len(wanted)
    if extra_dims < 0:
        return False
    tail = actual[extra_dims:]
    return tail == wanted or all(w in (-1, a) for a, w in zip(tail, wanted, strict=True))


def expands_to(small: Shape, full: Shape) -> bool:
    """Whether a tensor of shape `small` broadcasts to exactly `full`."""
    if len(small) > len(full):
        return False
    # Comparisons rather than `in`, which torch 2.7 cannot trace for sizes.
    return all(small[dim] == 1 or small[dim] == full[dim] for dim in range(-len(small), 0))


def broadcast(a: Shape, b: Shape) -> Shape:
    """The shape to which both broadcast."""
    if len(a) < len(b):
        a, b = b, a
    extra_dims = len(a) - len(b)
    if not b or a[extra_dims:] == b:
        return tuple(a)
    pairs = list(zip(a[extra_dims:], b, strict=True))
    if any(x != y and x != 1 and y != 1 for x, y in pairs):
        raise SpecError(f"the dims {tuple(a)} and {tuple(b)} do not broadcast together")
    return (*a[:extra_dims], *[y if x == 1 else x for x, y in pairs])


def common_batch(shapes: dict[str, Shape], what: str) -> Shape:
    """The shape to which the dims of all entries broadcast. `what` names those dims in an error."""
    batch: Shape = ()
    try:
        for shape in shapes.values():
            batch = broadcast(batch, shape)
    except SpecError:
        raise SpecError(f"{what} do not broadcast: {shapes}") from None
    return batch


def as_dim(dim: int, ndim: int) -> int:
    """The dim counted from the front."""
    if not -ndim <= as_int(dim) < ndim:
        choices = f"use {-ndim} to {ndim - 1}" if ndim else "the spec has no dims"
        raise DimError(f"dim {dim} is out of range; {choices}")
    return int(dim) % ndim


def ending_in(width: int, shape: ShapeLike | None) -> Shape:
    """The shape of a kind whose last dim is `width` long, by default just that dim."""
    full = as_shape(as_int(width) if shape is None else shape)
    if full[-1:] != (width,):
        raise SpecError(f"the shape {tuple(full)} must end in {width}, the length of one value")
    return full


def drop_last(shape: Shape, ndim: int) -> Shape:
    """The shape without its last `ndim` dims, or without any dim if it has fewer."""
    return shape[: max(len(shape) - ndim, 0)]


def same_batch(a: Shape, b: Shape) -> bool:
    """Whether two batch shapes agree. A ragged dim, of size -1, agrees with any size."""
    if a == b:
        return True
    return len(a) == len(b) and all(x == y or -1 in (x, y) for x, y in zip(a, b, strict=True))


def align(flags: torch.Tensor, ndim: int) -> torch.Tensor:
    """Flags for leading dims, unsqueezed so that they broadcast over a tensor of `ndim` dims."""
    if flags.ndim >= ndim:
        return flags
    return flags[(..., *[None] * (ndim - flags.ndim))]
