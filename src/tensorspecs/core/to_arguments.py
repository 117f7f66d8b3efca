"""The many ways of calling `Tensor.to`, which the `to` of a spec takes too."""

from typing import Any

import torch

from tensorspecs.core.devices import as_device
from tensorspecs.core.dtypes import as_dtype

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
