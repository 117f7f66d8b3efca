"""Reading the masks that callers give."""

from typing import Any

import torch
from torch import Tensor

from tensorspecs.core.arrays import as_tensor
from tensorspecs.core.errors import SpecError, refuse_any
from tensorspecs.core.shapes import Shape


def as_mask(mask: Any) -> Tensor:
    """A bool tensor from bools or from zeros and ones."""
    given = mask if isinstance(mask, Tensor) else as_tensor(mask)
    if given.dtype is torch.bool:
        return given
    flags = given.bool()
    if given.is_cpu:  # elsewhere the check would wait for the device
        refuse_any(flags.to(given.dtype) != given, "a mask holds 0 or 1, but not its element{}")
    return flags


def call_mask(mask: Any, full: Shape, kind: str, device: torch.device) -> Tensor:
    """The mask of one call on `device`. Behind any leading dims, it must broadcast to `full`."""
    flags = as_mask(mask)
    if flags.shape[-len(full) :] != full and not _fits(flags.shape, full):
        raise SpecError(
            f"the mask has shape {tuple(flags.shape)}, but this {kind} needs {tuple(full)} "
            "behind any leading dims, with one flag per category in the last dim"
        )
    return flags if flags.device == device else flags.to(device)


def _fits(given: Shape, full: Shape) -> bool:
    if not given or full[-1] not in (-1, given[-1]):
        return False
    pairs = zip(given[-2::-1], full[-2::-1], strict=False)
    return all(size in (1, wanted) or wanted == -1 for size, wanted in pairs)


def misfit(x: Tensor, mask: Tensor) -> str:
    """What to say of a value over whose rows the rows of the mask do not broadcast."""
    return f"has shape {tuple(x.shape)}, which does not suit a mask of shape {tuple(mask.shape)}"
