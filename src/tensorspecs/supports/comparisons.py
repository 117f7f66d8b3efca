"""Whether elements lie in a range: the rules, and quicker tests for tensors on the host."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tensorspecs.core.dtypes import Number, widen
from tensorspecs.core.report import Fault
from tensorspecs.core.tracing import derived, is_readable

#: Up to this many elements, Python's comparisons are quicker than a call into torch.
FEW = 32
#: From this many elements on, a pass that writes nothing is worth some extra calls.
_MANY = 2**16
#: NumPy compares these dtypes, and reduces the results, several times faster than torch.
_QUICK_IN_NUMPY = (torch.float32, torch.int64, torch.float64, torch.int32)


def range_faults(x: Tensor, low: Tensor | Number, high: Tensor | Number) -> list[Fault]:
    """The rules of a closed range."""
    faults = [Fault(x < low, "is below {}", low), Fault(x > high, "is above {}", high)]
    if x.is_floating_point():
        faults.append(Fault(x.isnan(), "is not a number"))
    return faults


def range_test(low: Number, high: Number) -> Callable[[Tensor], bool]:
    """A quick test that no `range_faults` occur."""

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
        least, most = x.aminmax() if x.numel() < _MANY else (x.amin(), x.amax())
        return low <= least.item() and most.item() <= high

    return test


def bounds_test(low: Tensor, high: Tensor) -> Callable[[Tensor], bool]:
    """`range_test` for bounds that differ from element to element, in a dtype at least as wide."""
    ndim, dtype = max(low.ndim, high.ndim), low.dtype

    def test(x: Tensor) -> bool:
        if x.dtype is not dtype:
            x = x.to(dtype)
        if x.numel() > _MANY and x.ndim > ndim:  # only each column's extremes matter
            x = _extremes(x.flatten(0, -ndim - 1))
        return torch.equal(x.clamp(low, high), x)

    return test


def _extremes(rows: Tensor) -> Tensor:
    """Fewer rows with the same least and greatest value in each column.

    Torch reduces wide rows much faster than narrow ones, above all if they fill whole vector
    registers. So several rows are laid side by side in a block, and the blocks are reduced.
    """
    width = rows[0].numel()
    aligned = 64 // math.gcd(width, 64) if width < 4096 else 1
    per_block = min(aligned * max(1024 // (aligned * width), 1), len(rows))
    in_blocks = len(rows) // per_block * per_block
    blocks = rows[:in_blocks].unflatten(0, (-1, per_block))
    return torch.cat([blocks.amin(0), blocks.amax(0), rows[in_blocks:]])


def extreme_against(x: Tensor, other: Tensor, greatest: bool) -> Tensor:
    """`x` reduced along the dims in which `other` does not vary, so that they meet at no cost."""
    sizes = (*[1] * x.ndim, *other.shape)
    dims = [dim for dim in range(-x.ndim, 0) if sizes[dim] == 1 and x.shape[dim] > 1]
    if not dims:
        return x
    if greatest:
        return x.amax(dims, keepdim=True)
    return x.amin(dims, keepdim=True)


class RowTest:
    """Finds the rows in which no `range_faults` occur."""

    def __init__(self, low: Any, high: Any) -> None:
        self.low, self.high = low, high

    @derived
    def _arrays(self) -> list[Any]:
        return [b.numpy() if isinstance(b, Tensor) else b for b in (self.low, self.high)]

    def __call__(self, x: Tensor, batch_dims: int) -> Tensor:
        if x.dtype in _QUICK_IN_NUMPY and is_readable(x):
            low, high = self._arrays
            array = np.from_dlpack(x.detach())  # unlike `.numpy()`, this leaves `x` resizable
            inside = (array >= low) & (array <= high)
            return torch.from_numpy(np.asarray(inside.all(tuple(range(batch_dims, x.ndim)))))
        x = widen(x)
        flags = x.clamp(self.low, self.high) == x  # NaN does not equal its clamp
        if x.ndim > batch_dims:
            return flags.flatten(batch_dims).all(-1)
        return flags
