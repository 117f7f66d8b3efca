"""Gradients that are worked out in the backward pass, so that nothing large is saved for it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from tensorspecs.core.tracing import is_tracing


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
