"""What all distributions over a spec's members share."""

import math
from abc import ABC, abstractmethod
from typing import Any, Self

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.distributions import Distribution, constraints, register_kl

from tensorspecs.core.devices import is_readable
from tensorspecs.core.errors import SpecError, refuse_any
from tensorspecs.core.printing import kind_of
from tensorspecs.core.shapes import Shape, ShapeLike, as_lead, broadcast
from tensorspecs.core.spec import TensorSpec
from tensorspecs.policy.values import tensor_of


class Head(Distribution, ABC):
    """A distribution over the members of a spec.

    Args:
        spec: The spec.
        params: The network's output, which gives the batch shape and the results' dtype and device.
        event: The dims of a sample behind the batch dims.
    """

    def __init__(self, spec: TensorSpec, params: Tensor, event: Shape) -> None:
        self._spec, self._event = spec, event
        self._dtype, self._device = params.dtype, params.device
        # Torch's checks of the params would wait for the device.
        super().__init__(params.shape[:-1], torch.Size(event), validate_args=False)

    @property
    def arg_constraints(self) -> dict[str, constraints.Constraint]:
        return {}

    @abstractmethod
    def _draw(self, sample_shape: Shape) -> Any:
        """A sample, reparameterised if it can be."""

    @abstractmethod
    def _kl(self, other: Self) -> Tensor:
        """The divergence from a distribution over the same values."""

    def sample(self, sample_shape: ShapeLike = ()) -> Any:
        with torch.no_grad():
            return self._draw(as_lead(sample_shape))

    def rsample(self, sample_shape: ShapeLike = ()) -> Any:
        if not self.has_rsample:
            raise NotImplementedError(
                f"samples of this {kind_of(self._spec)} hold whole numbers, which have no "
                "gradient; use sample() and log_prob(), or a distribution of the continuous parts"
            )
        return self._draw(as_lead(sample_shape))

    def kl(self, other: "Head") -> Tensor:
        """`kl_divergence(self, other)`."""
        if not (isinstance(other, type(self)) and self._matches(other)):
            raise SpecError(
                "a KL divergence needs two distributions of one spec and batch_dims, "
                f"got those of {self._spec!r} and {other._spec!r}"
            )
        return self._kl(other)

    def _matches(self, other: Self) -> bool:
        """Whether both are over the same values. Compiled code cannot compare bounds."""
        return self._event == other._event and (
            self._spec is other._spec or is_compiling() or self._spec == other._spec
        )

    def _read(self, value: Any) -> Tensor:
        """A value of a leaf, whose leading dims broadcast with the batch."""
        x = tensor_of(self._spec, value)
        broadcast(x.shape[: x.ndim - len(self._event)], self.batch_shape)
        return x

    def _total(self, x: Tensor, dims: int) -> Tensor:
        """The sum over the last dims, in the dtype of results."""
        if dims:
            x = x.sum(tuple(range(-dims, 0)))
        return x.to(self._dtype)

    def _rule_out(self, log_prob: Tensor, outside: Tensor, dims: int) -> Tensor:
        """`-inf` for each value that has an element `outside` in its last dims. A NaN stays."""
        if dims:
            outside = outside.flatten(-dims).any(-1)
        return torch.where(outside, log_prob.detach() - math.inf, log_prob)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({kind_of(self._spec)}, batch={tuple(self.batch_shape)})"


register_kl(Head, Head)(Head.kl)


def spread_nan(params: Tensor, dim: int) -> Tensor:
    """The params, but NaN all along `dim` wherever one of them is NaN or infinite.

    Left alone, an infinite param would be squashed or clamped into an ordinary action.
    """
    plain = params.detach()
    return params + (plain - plain).sum(dim, keepdim=True)


def refuse_nan(x: Tensor, fault: str) -> None:
    """Raise if `x` holds a NaN, which a discrete action cannot show, unless looking would wait."""
    if is_readable(x):
        refuse_any(x.isnan(), f"the params{{}} {fault}, so they give no action")
