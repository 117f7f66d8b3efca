"""Reading the values that callers pass, and building those that they get back."""

from typing import Any

import torch
from torch import Tensor

from tensorspecs.containers.record import Record
from tensorspecs.core.arrays import as_tensor
from tensorspecs.core.errors import SpecError
from tensorspecs.core.shapes import Shape, ends_with
from tensorspecs.core.spec import TensorSpec
from tensorspecs.core.trees import MISSING, entry, names_of


def tensor_of(spec: TensorSpec, value: Any) -> Tensor:
    """The value as a tensor that has the spec's shape behind any leading dims."""
    x = as_tensor(value)
    if not ends_with(x.shape, spec.shape):
        raise SpecError(
            f"the value has shape {tuple(x.shape)}, which does not end in {tuple(spec.shape)}"
        )
    return x


def entry_of(tree: Any, name: str, spec: TensorSpec) -> Any:
    """An entry of a value, which may be missing only if its spec describes nothing."""
    value = entry(tree, name)
    if value is not MISSING:
        return value
    if spec._is_vacant():
        return {}
    raise SpecError(f"the value lacks this entry; it has {names_of(tree)}")


def record_of(spec: Record, entries: dict[str, Any], batch: Shape, device: torch.device) -> Any:
    """Entries on `device` in the form of the spec's samples."""
    if spec.device is not None and spec.device != device:
        spec = spec._copy()
        spec.__dict__["device"] = device
    return spec._wrap(entries, batch)


def widest_float(device: torch.device) -> torch.dtype:
    """The most precise dtype that the device has."""
    return torch.float32 if device.type == "mps" else torch.float64
