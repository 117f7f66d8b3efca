"""Counting what a call asks of a device: its kernels, and the times that the host waits for it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

#: These read values on the host, to return them or to size a result. `lift_fresh` is the last
#: step of `torch.tensor(data, device=...)`.
_WAITING = {
    *("_local_scalar_dense", "is_nonzero", "equal", "lift_fresh"),
    *("nonzero", "masked_select", "_unique2", "unique_dim", "unique_consecutive", "bincount"),
}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}


class Traffic(TorchDispatchMode):
    """Records the names of the operations that touch a type of device.

    Attributes:
        touches: All of them.
        waits: Those that wait for the device, or copy between it and the host.
        kernels: The others, but for views and allocations.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.device_type = device.type
        self.touches: list[str] = []
        self.waits: list[str] = []
        self.kernels: list[str] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        name = func.overloadpacket.__name__
        tensors = [x for x in tree_leaves((args, kwargs, result)) if isinstance(x, Tensor)]
        if func.namespace != "aten" or all(x.device.type != self.device_type for x in tensors):
            return result
        self.touches.append(name)
        crosses = any(x.is_cpu and (x.ndim or "copy" in name) for x in tensors)
        by_flags = name in _INDEXING and any(
            i is not None and i.dtype is torch.bool for i in args[1]
        )
        if crosses or by_flags or name in _WAITING:
            self.waits.append(name)
        elif not (func.is_view or "empty" in name or name == "_unsafe_view"):
            self.kernels.append(name)
        return result


def warm_traffic(call: Callable[[], object], device: torch.device) -> Traffic:
    """The traffic of a call that has run before, and so has its parameters on the device."""
    call()
    traffic = Traffic(device)
    with traffic:
        call()
    return traffic
