"""Gradients that autograd would not give by itself, or not without saving much."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.compiler import is_compiling

from tensorspecs.core.tracing import is_tracing


def carries_gradient(x: Tensor) -> bool:
    """`requires_grad`, but also in forward mode, and under `vmap`, which wraps the tensor."""
    if x.requires_grad or is_compiling() or not is_tracing():
        return x.requires_grad
    wrapped = torch.func.debug_unwrap(x, recurse=False)
    if wrapped is not x and carries_gradient(wrapped):
        return True
    is_batched = wrapped.ndim > x.ndim  # such a wrapper has no tangent, and raises if asked
    return not is_batched and unpack_dual(x).tangent is not None


def with_value(x: Tensor, value: Tensor) -> Tensor:
    """A tensor that equals `value`, and has the gradient of `x`, which must be finite."""
    return value.detach() + (x - x.detach())


def chance_factor(log_prob: Tensor) -> Tensor:
    """Ones with the gradient of `log_prob`.

    Times a result of a random choice, it adds to the gradient how the params change that choice.
    """
    finite = log_prob.where(log_prob.isfinite(), 0)
    return (finite - finite.detach()).exp()


def clamp_params(x: Tensor, low: float, high: float) -> Tensor:
    """`clamp`, after which a param beyond a limit still gets any gradient that leads it back."""
    function: Any = _Clamp if is_compiling() else _ClampInBothModes
    is_scripted = not is_compiling() and torch._C._is_tracing()  # its files hold no Function
    if is_scripted or not carries_gradient(x):
        return x.clamp(low, high)
    return function.apply(x, low, high)  # type: ignore[no-any-return]


class _Clamp(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, low: float, high: float) -> Tensor:
        return x.clamp(low, high)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(inputs[0], output)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        x, clamped = ctx.saved_tensors
        leads_away = (x - clamped) * grad < 0  # a descent goes against the gradient
        return grad.masked_fill(leads_away, 0), None, None


class _ClampInBothModes(_Clamp):
    """With the derivative of a plain clamp in forward mode. Compiled code refuses a `jvp`."""

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(inputs[0], output)
        ctx.save_for_forward(inputs[0], output)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        x, clamped = ctx.saved_tensors
        return tangents[0].masked_fill(x != clamped, 0)


def needs_only_backward(*inputs: Tensor) -> bool:
    """Whether a gradient is wanted, and only from plain autograd, which any Function can serve."""
    if is_tracing() or not torch.is_grad_enabled():
        return False
    is_wanted = False
    for x in inputs:
        if unpack_dual(x).tangent is not None:
            return False
        is_wanted = is_wanted or x.requires_grad
    return is_wanted


def gradients(f: Callable[..., Tensor], inputs: Sequence[Tensor], grad: Tensor) -> tuple[Any, ...]:
    """The backward pass of `f(*inputs)`, by running it again. It can be differentiated in turn."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Each gets a node of its own, as one input may have been computed from another.
        copies = [x.view_as(x) if x.requires_grad else x.detach().requires_grad_() for x in inputs]
        return torch.autograd.grad(f(*copies), copies, grad, create_graph=create_graph)


class Recomputed(torch.autograd.Function):
    """`apply(f, *inputs)` is `f(*inputs)`. Torch's checkpoint would import the whole compiler."""

    @staticmethod
    def forward(ctx: Any, f: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        ctx.f = f
        ctx.save_for_backward(*inputs)
        return f(*inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        return None, *gradients(ctx.f, ctx.saved_tensors, grad)
