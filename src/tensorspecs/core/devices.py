"""Devices as labels: nothing here touches the device that it names."""

import warnings
from typing import Any

import torch

from tensorspecs.core.dtypes import as_dtype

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


# By identity, since an argument may not be hashable.
_PYTHON_TYPES: dict[int, Any] = {
    id(float): torch.float64,
    id(int): torch.int64,
    id(bool): torch.bool,
}
#: What torch and TorchRL call the first argument.
_FIRST_ARGUMENT = ("dest", "other", "tensor")


def read_to_arguments(
    args: tuple[Any, ...], keywords: dict[str, Any], device: Any, dtype: Any
) -> tuple[torch.device | None, torch.dtype | None, bool]:
    """The device and the dtype that a call names, and whether it passes `copy=True` by position.

    Args:
        args: The positional arguments.
        keywords: The keyword arguments that `to` does not name. The known ones are removed.
        device: The keyword argument of that name.
        dtype: The keyword argument of that name.
    """
    args += tuple(keywords.pop(name) for name in _FIRST_ARGUMENT if name in keywords)
    flags = [arg for arg in args if isinstance(arg, bool)]  # non_blocking and copy
    targets = [_PYTHON_TYPES.get(id(arg), arg) for arg in args if not isinstance(arg, bool)]
    if targets and isinstance(targets[0], torch.dtype):
        targets.insert(0, None)
    elif targets and hasattr(targets[0], "device"):  # a tensor or a spec
        targets[:1] = [targets[0].device, targets[0].dtype]
    devices = [given for given in (*targets[:1], device) if given is not None]
    dtypes = [given for given in (*targets[1:], dtype) if given is not None]
    if keywords or len(devices) > 1 or len(dtypes) > 1 or len(targets) > 2 or len(flags) > 2:
        raise TypeError("to() takes a device, a dtype, both in that order, or a tensor")
    new_device = as_device(devices[0]) if devices else None
    new_dtype = as_dtype(dtypes[0]) if dtypes else None
    return new_device, new_dtype, flags[1:] == [True]
