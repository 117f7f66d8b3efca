"""Torch's tracers, under which tensors only stand for values: none may be read or cached."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch
from torch import _C, Tensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from tensorspecs.core import versions

T = TypeVar("T")

#: How many dispatch modes are active. Most calls need only this to know that none traces them.
count_dispatch_modes = _C._len_torch_dispatch_stack

_KEYS = _C._TorchDispatchModeKey
_TRACING_MODES = (_KEYS.FAKE, _KEYS.PROXY, _KEYS.FUNCTIONAL)


def is_symbolic() -> bool:
    """Whether Python cannot branch on a value: under compile, export, make_fx or fake tensors."""
    if is_compiling():
        return True
    if count_dispatch_modes() and any(map(_C._get_dispatch_mode, _TRACING_MODES)):
        return True
    # `make_fx(pre_dispatch=True)` has a stack of modes of its own.
    return bool(
        _C._len_torch_function_stack() and torch._ops._len_torch_dispatch_stack_pre_dispatch()
    )


def is_tracing() -> bool:
    """Whether tensors stand for more than their values, which a detour through NumPy would lose.

    That is so under `is_symbolic`, `torch.func`, `torch.jit.trace` and forward-mode gradients.
    """
    if is_symbolic() or _C._are_functorch_transforms_active() or _C._is_tracing():
        return True
    return forward_ad._current_level >= 0


def is_onnx_export() -> bool:
    """Whether the code is being traced for ONNX."""
    return is_tracing() and versions.is_in_onnx_export()


def is_capturing() -> bool:
    """Whether a CUDA graph is being captured. New tensors then hold nothing until its replay."""
    if is_compiling() or not torch.cuda.is_initialized():
        return False
    return torch.cuda.is_current_stream_capturing()


def is_readable(x: Tensor) -> bool:
    """Whether Python may look at the values: they are on the host, and nothing traces them."""
    return not is_tracing() and type(x) is Tensor and x.is_cpu


class derived(Generic[T]):
    """A cached property of an immutable object, which caches nothing that a tracer has made."""

    def __init__(self, make: Callable[[Any], T]) -> None:
        self.make = make
        self.name = make.__name__
        self.__doc__ = make.__doc__

    def __get__(self, owner: Any, cls: type | None = None) -> T:
        if owner is None:
            return self  # type: ignore[return-value]
        return remembered(owner.__dict__, self.name, self.make, owner)


def remembered(cache: dict[Any, Any], key: Any, make: Callable[..., T], *arguments: Any) -> T:
    """`make(*arguments)`, which is also put into the cache unless it only stands for a value."""
    if is_tracing() or is_capturing():
        return make(*arguments)
    if torch.is_inference_mode_enabled():  # whose tensors could not serve in training later
        with torch.inference_mode(False):
            return remembered(cache, key, make, *arguments)
    made = cache[key] = make(*arguments)
    return made
