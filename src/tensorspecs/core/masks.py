"""Reading the masks that callers give."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tensorspecs.core.arrays import as_tensor, column_of, exactly, is_object_array
from tensorspecs.core.errors import SpecError, assert_none
from tensorspecs.core.shapes import Shape, broadcast, ends_with, expands_to
from tensorspecs.core.tracing import is_readable, is_tracing


@dataclass(frozen=True, eq=False)
class Within:
    """Limits on a Bounded or an Unbounded for one call, given wherever a category takes a mask.

    They are intersected with the spec's bounds. An element that they leave without a value, as a
    limit of NaN does, is like a mask row that allows nothing. An array is rounded inward to the
    spec's dtype, and a Python float to the nearest. Under limits, an Unbounded does not take NaN.
    A TensorDict refuses a `Within` of arrays, which would not follow its rows: store the arrays.

    Args:
        low: The least allowed value, or `None` for no limit. A tensor, array or list broadcasts to
            the spec's shape, behind any leading dims, which are batch dims.
        high: The greatest allowed value, likewise.

    Example:
        >>> import tensorspecs as ts
        >>> cash = torch.tensor([3.0, 50.0])
        >>> ts.Bounded(0, 10, ()).project(torch.tensor([20.0, 20.0]), mask=ts.Within(high=cash))
        tensor([ 3., 10.])
    """

    low: Any = None
    high: Any = None

    def _parts(self) -> list[Any]:
        return [self.low, self.high]

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            # A TensorDict asks for `numpy` before it wraps an object as data without batch dims.
            if name == "numpy" and not all(map(is_number, self._parts())):
                raise TypeError(
                    "a TensorDict would not index or shuffle the limits of a Within with its rows; "
                    "store the tensors, and make the Within from them where you need it"
                )
            raise AttributeError(f"a Within has no attribute {name!r}")


@dataclass(frozen=True, eq=False)
class PartlyWithin(Within):
    """Limits that hold only where `applies` is true, such as outside padding."""

    applies: Tensor | None = None

    def _parts(self) -> list[Any]:
        return [self.low, self.high, self.applies]


def is_number(limit: Any) -> bool:
    """Whether a limit is a single number or `None`, rather than an array."""
    return limit is None or isinstance(limit, (int, float))


def as_mask(mask: Any) -> Tensor:
    """A bool tensor from bools or from zeros and ones."""
    given = mask if isinstance(mask, Tensor) else _read(mask)
    if given.dtype is torch.bool:
        return given
    flags = given.bool()
    # An additive mask must not pass, as its 0 and -inf would be read as their opposites.
    assert_none(flags.to(given.dtype) != given, "a mask holds 0 or 1, but not its element{}")
    return flags


def _read(mask: Any) -> Tensor:
    refuse_function(mask)
    if isinstance(mask, Within):
        raise SpecError("Within is for a Bounded or an Unbounded, but this mask needs flags")
    return as_tensor(collate(mask))


def is_function(mask: Any) -> bool:
    """Whether a mask is a function, rather than data."""
    if isinstance(mask, (dict, tuple, list)):  # of which compiled code cannot ask `callable`
        return False
    return callable(mask) and not hasattr(mask, "keys")  # a TensorDict can be called


def refuse_function(mask: Any) -> None:
    """Catch a function that no tree has evaluated."""
    if is_function(mask):
        raise SpecError("only the mask of an entry of a Composite or a Tuple can be a function")


def shape_of(mask: Any) -> Shape:
    """The shape of flags, or that to which limits broadcast."""
    if not isinstance(mask, Within):
        return tuple(_read(mask).shape)
    shape: Shape = ()
    for part in mask._parts():
        if not is_number(part):
            shape = broadcast(shape, as_tensor(part).shape)
    return shape


def map_arrays(mask: Any, change: Callable[[Any], Any]) -> Any:
    """`change(mask)` for flags; for limits, the same with each array changed."""
    if not isinstance(mask, Within):
        return change(mask)
    return type(mask)(*[part if is_number(part) else change(part) for part in mask._parts()])


def collate(mask: Any) -> Any:
    """A vector environment's array of masks as one mask, in which `None` allows everything."""
    if not is_object_array(mask):
        return mask
    rows = mask.tolist()
    first = next((row for row in rows if row is not None), None)
    if isinstance(first, tuple):
        return tuple(collate(column_of(rows, position)) for position in range(len(first)))
    if isinstance(first, Mapping):
        return {name: collate(column_of(rows, name)) for name in first}
    if first is None:
        return None
    return [np.ones_like(first) if row is None else row for row in rows]


def allow_absent(mask: Any, present: Any) -> Any:
    """Allow everything in the rows for which a vector environment got no mask, and wrote zeros."""
    if not isinstance(mask, np.ndarray) or is_object_array(mask):
        return mask  # the entries of a mapping have flags of their own
    present = np.asarray(present, bool)
    return np.where(present.reshape(-1, *[1] * (mask.ndim - 1)), mask, np.ones_like(mask))


def is_grouped(mask: Any) -> bool:
    """Whether the mask is a sequence of masks, which may be those of groups or of rows."""
    if isinstance(mask, (tuple, list)):
        return len(mask) > 0 and all(isinstance(x, (tuple, list)) or _is_array(x) for x in mask)
    return is_object_array(mask)


def _is_array(x: Any) -> bool:
    return isinstance(x, (Tensor, np.ndarray)) and x.ndim > 0


def join_groups(mask: Any, sizes: list[Any]) -> Any:
    """Gymnasium's nested tuples with a mask for each group as one mask; any other mask as it is.

    `sizes` are those of the groups in a row, or nested lists of them where the rows differ.
    """
    mask = collate(mask)
    if not is_grouped(mask):
        return mask
    depth, size_depth = _depth(mask), np.ndim(sizes)
    if depth < size_depth:
        return mask
    if depth > 1:  # the groups of each row
        each = sizes if depth == size_depth else [sizes] * len(mask)
        if len(mask) != len(each):
            raise SpecError(f"expected the masks of {len(each)} rows, got {len(mask)}")
        rows = [as_mask(join_groups(*pair)) for pair in zip(mask, each, strict=True)]
        if depth == size_depth:
            rows = _padded(rows, [int(np.sum(part, -1).max()) for part in sizes])
        if len({row.shape for row in rows}) > 1:
            raise SpecError(f"the rows' masks differ: {[tuple(row.shape) for row in rows]}")
        is_batch = isinstance(mask, list) and depth > size_depth
        return torch.stack(rows, 0 if is_batch else -depth)
    if len(mask) != len(sizes) or (len(sizes) == 1 and isinstance(mask, list)):
        return mask
    parts = [as_mask(part) for part in mask]
    if [part.shape[-1] for part in parts] != sizes:
        widths = [part.shape[-1] for part in parts]
        if len(set(widths)) == 1 and widths[0] % max(sum(sizes), 1) == 0:  # a batch of joined masks
            return mask
        raise SpecError(f"the masks have {widths} flags, but the groups have {sizes} categories")
    batch: Shape = ()
    for part in parts:
        batch = broadcast(batch, part.shape[:-1])
    return torch.cat([part.expand(*batch, -1) for part in parts], -1)


def _depth(mask: Any) -> int:
    """How many levels of a grouped mask lie above its groups' own."""
    if isinstance(mask[0], tuple) and is_grouped(mask[0]):
        return 1 + _depth(mask[0])
    return 1


def _padded(rows: list[Tensor], widths: list[int]) -> list[Tensor]:
    """Masks of these widths, with unused flags up to the widest."""
    found = [row.shape[-1] for row in rows]
    if found != widths:
        raise SpecError(f"the masks have {found} flags, but the rows have {widths} categories")
    return [torch.nn.functional.pad(row, (0, max(widths) - row.shape[-1])) for row in rows]


def pair_flags(mask: Any, full: Shape) -> Tensor:
    """A mask of bits with a last dim of two flags, also from Gymnasium's or MaskablePPO's."""
    is_int8 = isinstance(mask, np.ndarray) and mask.dtype == np.int8
    if is_int8 and len(full) > 1 and ends_with(mask.shape, full[:-1]):
        return _gymnasium_bits(mask, full)
    flags = as_mask(mask)
    if len(full) > 1 and flags.shape[-1:] == (2 * full[-2],) and not mask_fits(flags.shape, full):
        return flags.reshape(*flags.shape[:-1], full[-2], 2)
    return flags


def _gymnasium_bits(mask: np.ndarray[Any, Any], full: Shape) -> Tensor:
    """The flags for an array in which 0 and 1 fix a bit, and 2 leaves it free."""
    if mask_fits(mask.shape, full):
        readings = "an int8 array fixes each bit, as in Gymnasium; for two flags a bit, pass bools"
        if mask.ndim >= len(full):
            raise SpecError(f"this mask could be a batch or pairs of flags: {readings}")
        warnings.warn(readings, stacklevel=1)
    if not np.isin(mask, (0, 1, 2)).all():
        raise SpecError("Gymnasium's mask of bits holds 0, 1, or 2 for a free bit")
    return torch.from_numpy(np.stack([mask != 1, mask != 0], -1))


def refuse_size(mask: Any) -> None:
    """Catch `rand(2, 3)`, written as for `torch.rand`, in which the 3 would be the mask."""
    if type(mask) is int:
        raise SpecError("rand takes its shape as one argument, as in rand((2, 3)), and then a mask")


def call_mask(mask: Any, full: Shape, kind: str, device: torch.device) -> Tensor:
    """The mask of one call on `device`. Behind any leading dims, it must broadcast to `full`."""
    flags = as_mask(mask)
    if flags.shape[-len(full) :] != full and not mask_fits(flags.shape, full):
        raise SpecError(
            f"the mask has shape {tuple(flags.shape)}, but this {kind} needs {tuple(full)} "
            "behind any leading dims, with one flag per category in the last dim"
        )
    if flags.device == device:
        return flags
    return flags.to(device)


def call_fallback(given: Tensor, dtype: torch.dtype, shape: Shape) -> Tensor:
    """A fallback for values of this shape. If the host can read it, the dtype must hold it."""
    if not expands_to(given.shape, shape):
        shapes = f"{tuple(given.shape)}, which does not broadcast to {tuple(shape)}"
        raise SpecError(f"the fallback has shape {shapes}")
    return exactly(given, dtype) if is_readable(given) else given


def mask_fits(given: Shape, full: Shape) -> bool:
    """Whether a mask of the shape `given` broadcasts to `full`, behind any leading dims."""
    if not given or full[-1] not in (-1, given[-1]):
        return False
    for dim in range(-min(len(given), len(full)), -1):
        if given[dim] not in (1, full[dim]) and full[dim] != -1:
            return False
    return True


def unexpanded(mask: Tensor) -> Tensor:
    """The mask with `expand` undone, so that a row which is repeated is worked on only once."""
    if is_dynamo_compiling() or mask.is_contiguous() or is_tracing():
        return mask
    return unbroadcast(mask, keep=1)


def unbroadcast(x: Tensor, keep: int = 0) -> Tensor:
    """Undo `expand`, except in the last `keep` dims."""
    for dim in range(x.ndim - keep):
        if x.stride(dim) == 0 and x.shape[dim] > 1:
            x = x.narrow(dim, 0, 1)
    return x


def misfit(x: Tensor, mask: Tensor) -> str:
    """The message for a mask whose rows do not broadcast to those of the value."""
    return f"has shape {tuple(x.shape)}, which does not suit a mask of shape {tuple(mask.shape)}"
