"""Devices as labels: nothing here touches the device that it names."""

import warnings
from typing import Any

import torch

DeviceLike = torch.device | str | int

HOST = torch.device("cpu")


def as_device(device: object) -> torch.device:
    """The device as its tensors would report it: `cuda` becomes `cuda:0`, `cpu:0` `cpu`."""
    if isinstance(device, int) and not isinstance(device, bool):
        accelerator = torch.accelerator.current_accelerator()
        device = torch.device(accelerator.type if accelerator else "cuda", device)
    elif isinstance(device, str):
        device = torch.device(device)
    elif not isinstance(device, torch.device):
        raise TypeError(f"expected a device such as 'cpu' or 'cuda:0', got {device!r}")
    if device.type == "cpu":
        return HOST  # one object, which a dict finds by its identity
    if device.type == "meta":
        return torch.device("meta")
    if device.index is not None:
        return device
    # Asking for the current device would start a back end that is not running yet.
    backend: Any = getattr(torch, device.type, None)
    if hasattr(backend, "is_initialized") and backend.is_initialized():
        return torch.device(device.type, backend.current_device())
    return torch.device(device.type, 0)


def dtype_on(device: torch.device, dtype: torch.dtype) -> torch.dtype:
    """The dtype that samples get on the device."""
    if dtype is torch.float64 and device.type == "mps":
        warnings.warn("MPS has no float64, so this spec uses float32", stacklevel=4)
        return torch.float32
    return dtype


def widest_float(device: torch.device) -> torch.dtype:
    """The most precise dtype that the device has."""
    if device.type == "mps":
        return torch.float32
    return torch.float64
