"""Rules about ranges of values that several kinds share."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tensorspecs.core.dtypes import WHOLE_RANGES, Number, dtype_name, widen
from tensorspecs.core.errors import SpecError
from tensorspecs.core.report import Fault

#: Up to this many elements, Python's comparisons are quicker than a call into torch.
FEW = 32
#: From this many elements on, a pass that writes nothing is worth some extra calls.
MANY = 2**16


def range_faults(x: Tensor, low: Tensor | Number, high: Tensor | Number) -> list[Fault]:
    """The rules of a closed range."""
    faults = [Fault(x < low, "is below {}", low), Fault(x > high, "is above {}", high)]
    return [*faults, Fault(x.isnan(), "is not a number")] if x.is_floating_point() else faults


def range_test(low: Number, high: Number) -> Callable[[Tensor], bool]:
    """A quick test that no `range_faults` occur in a tensor on the host."""

    def test(x: Tensor) -> bool:
        ndim = x.ndim
        if ndim == 0:
            return low <= x.item() <= high
        if ndim == 1 and x.numel() <= FEW:
            for value in x.tolist():  # noqa: SIM110  (twice as quick as `all`)
                if not low <= value <= high:
                    return False
            return True
        x = widen(x)
        least, most = x.aminmax() if x.numel() < MANY else (x.amin(), x.amax())
        return low <= least.item() and most.item() <= high

    return test


def bounds_test(low: Tensor, high: Tensor) -> Callable[[Tensor], bool]:
    """`range_test` for bounds that differ from element to element."""
    ndim = max(low.ndim, high.ndim)

    def test(x: Tensor) -> bool:
        x = widen(x)
        if x.numel() > MANY and x.ndim > ndim:  # only each column's extremes matter
            x = _extremes(x.flatten(0, -ndim - 1))
        return torch.equal(x.clamp(low, high), x)

    return test


def _extremes(rows: Tensor) -> Tensor:
    """Fewer rows with the same least and greatest values. Torch reduces wide rows much faster."""
    width = rows[0].numel()
    unit = 64 // math.gcd(width, 64) if width < 4096 else 1  # and rows of whole vector registers
    fold = min(unit * max(1024 // (unit * width), 1), len(rows))
    whole = len(rows) // fold * fold
    blocks = rows[:whole].unflatten(0, (-1, fold))
    return torch.cat([blocks.amin(0), blocks.amax(0), rows[whole:]])


def extreme_against(x: Tensor, other: Tensor, greatest: bool) -> Tensor:
    """`x` reduced along the dims in which `other` does not vary, so that they meet at no cost."""
    sizes = (*[1] * x.ndim, *other.shape)
    dims = [dim for dim in range(-x.ndim, 0) if sizes[dim] == 1 and x.shape[dim] > 1]
    return x if not dims else x.amax(dims, True) if greatest else x.amin(dims, True)


def is_dense(x: Tensor) -> bool:
    """The quick test of a spec that allows every value."""
    return x.layout is torch.strided


def check_capacity(kind: str, first: int, last: int, dtype: torch.dtype) -> None:
    """Refuse categories from `first` to `last` unless the dtype holds each of them exactly."""
    low, high = WHOLE_RANGES[dtype]
    if first < low or max(first, last) > high:
        wider = (t for t in _WIDER if WHOLE_RANGES[t][0] <= first and last <= WHOLE_RANGES[t][1])
        way_out = next((f"use {dtype_name(t)} or wider" for t in wider), "use fewer")
        raise SpecError(
            f"the categories {first} to {last} of this {kind} do not fit {dtype_name(dtype)}, "
            f"which holds {low} to {high} exactly; {way_out}"
        )


_WIDER = (torch.int8, torch.int16, torch.int32, torch.int64)


def check_countable(elements: int) -> None:
    """Refuse to count the combinations of very many elements."""
    if not 0 <= elements <= 2**24:
        amount = "a dynamic number of" if elements < 0 else elements
        raise SpecError(f"cannot count the combinations of {amount} elements; the limit is 2**24")


def power_product(counts: Sequence[int], repeats: int = 1) -> int:
    """The product of the counts, each taken `repeats` times."""
    if sum(math.log2(count) for count in counts if count) * repeats > 2**24:
        raise SpecError("the count has more than 2**24 bits; count a part of the spec instead")
    return int(math.prod(counts) ** repeats)


def combinations(counts: Sequence[int], device: torch.device) -> Tensor:
    """Every vector of indices below `counts` as a row, with the last one changing fastest."""
    total = math.prod(counts)
    strides, stride = [], max(total, 1)
    for count in counts:
        stride //= max(count, 1)
        strides.append(max(stride, 1))
    steps, sizes = torch.tensor([strides, list(counts)], dtype=torch.int64, device=device)
    return (
        torch.arange(total, device=device)[:, None]
        .floor_divide(steps)
        .remainder(sizes.clamp(min=1))
    )


def geometric_sum(base: int, first: int, last: int) -> int:
    """The sum of `base ** n` for `n` from `first` to `last`."""
    if base == 1:
        return last - first + 1
    return (power_product([base], last + 1) - power_product([base], first)) // (base - 1)
