"""What all distributions over a spec's members share."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from torch import Generator, Tensor
from torch.compiler import is_compiling
from torch.distributions import constraints, register_kl

from tensorspecs.core.action_distribution import ActionDistribution
from tensorspecs.core.arrays import tensor_of
from tensorspecs.core.errors import SpecError, assert_none
from tensorspecs.core.fields import same_value
from tensorspecs.core.masks import Within
from tensorspecs.core.nested import is_batched_tree
from tensorspecs.core.shapes import Shape, ShapeLike, as_sample_shape, broadcast
from tensorspecs.core.support import Support

#: `split` into contiguous copies, in one kernel. Torch's annotations say that it returns nothing.
split_copies: Any = torch.split_with_sizes_copy


class SpecDistribution(ActionDistribution):
    """The internal base of every `ActionDistribution`.

    Args:
        kind: The name of the spec's kind.
        params: The network's output, which gives the batch shape and the results' dtype and device.
        row: The dims of a sample behind the batch dims.
    """

    # Torch's checks of the params would wait for the device.
    _validate_args = False

    def __init__(self, kind: str, params: Tensor, row: Shape) -> None:
        self._kind, self._row = kind, row
        self._dtype, self._device = params.dtype, params.device
        # This is all that is left for torch's constructor to do.
        self._batch_shape, self._event_shape = params.shape[:-1], torch.Size(row)

    @property
    def arg_constraints(self) -> dict[str, constraints.Constraint]:
        return {}

    @abstractmethod
    def draw(self, sample_shape: Shape, generator: Generator | None) -> Any:
        """A sample, reparameterised if it can be."""

    @abstractmethod
    def _matches(self, other: Any) -> bool:
        """Whether both are over the same values."""

    @abstractmethod
    def _kl(self, other: Self) -> Tensor:
        """The divergence from a distribution over the same values."""

    def sample(self, sample_shape: ShapeLike = (), *, generator: Generator | None = None) -> Any:
        if not torch.is_grad_enabled():
            return self.draw(as_sample_shape(sample_shape), generator)
        with torch.no_grad():
            return self.draw(as_sample_shape(sample_shape), generator)

    def rsample(self, sample_shape: ShapeLike = (), *, generator: Generator | None = None) -> Any:
        if not self.has_rsample:
            raise NotImplementedError(
                f"samples of this {self._kind} hold integers, which have no "
                "gradient; use sample() and log_prob(), or a distribution of the continuous parts"
            )
        return self.draw(as_sample_shape(sample_shape), generator)

    if TYPE_CHECKING:  # the inherited method, with a more exact type

        def given(self, value: Any) -> "SpecDistribution": ...

    def kl(self, other: "SpecDistribution") -> Tensor:
        """`kl_divergence(self, other)`."""
        if not self._matches(other):
            raise SpecError(
                "a KL divergence needs two distributions of one spec and batch_dims, "
                f"got {self!r} and {other!r}"
            )
        return self._kl(other)

    def _total(self, x: Tensor, dims: int) -> Tensor:
        """The sum over the last dims, in the dtype of results."""
        if dims == 1:
            x = x.sum(-1)
        elif dims:
            x = x.sum(tuple(range(-dims, 0)))
        if x.dtype is self._dtype:
            return x
        return x.to(self._dtype)

    def _add(self, terms: Iterable[Tensor]) -> Tensor:
        """The sum of the terms of independent parts, of which there may be none."""
        listed = list(terms)
        if not listed:
            return torch.zeros(self.batch_shape, dtype=self._dtype, device=self._device)
        return sum(listed[1:], listed[0])

    def _rule_out(self, log_prob: Tensor, outside: Tensor, dims: int) -> Tensor:
        """`-inf` for each value that has an element `outside` in its last dims. A NaN stays."""
        if dims:
            outside = outside.flatten(-dims).any(-1)
        return torch.where(outside, log_prob.detach() - math.inf, log_prob)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._kind}, shape={(*self.batch_shape, *self._row)})"


class LeafDistribution(SpecDistribution):
    """A distribution over the members of a support."""

    def __init__(self, support: Support, params: Tensor, row: Shape) -> None:
        super().__init__(support.kind, params, row)
        self._members = support

    def _matches(self, other: Any) -> bool:
        if not isinstance(other, type(self)) or self._row != other._row:
            return False
        ours, theirs = self._members, other._members
        if ours is theirs:
            return True
        if not is_compiling():
            return same_value(ours.signature(), theirs.signature())
        return _may_match(ours.signature(), theirs.signature())

    def read(self, value: Any) -> Tensor:
        """A value as a tensor, whose leading dims must broadcast with the batch."""
        is_usual = type(value) is Tensor and value.dtype is self._members.dtype
        if is_usual and value.shape == (*self._batch_shape, *self._row):
            return value  # type: ignore[no-any-return]
        x = tensor_of(value, self._members.shape)
        broadcast(x.shape[: x.ndim - len(self._row)], self.batch_shape)
        return x


register_kl(SpecDistribution, SpecDistribution)(SpecDistribution.kl)


def _may_match(ours: tuple[Any, ...], theirs: tuple[Any, ...]) -> bool:
    """Compare two signatures in compiled code, which can only assert that tensors are equal."""
    if len(ours) != len(theirs):
        return False
    for a, b in zip(ours, theirs, strict=True):
        if isinstance(a, Tensor) and isinstance(b, Tensor):
            assert_none(a != b, "a KL divergence needs the same bounds and limits on both sides")
        elif isinstance(a, (int, float)) and isinstance(b, (int, float)) and a != b:
            return False
    return True


def draw_noise(
    sampler: Callable[..., Tensor],
    shape: Shape,
    dtype: torch.dtype,
    device: torch.device,
    generator: Generator | None,
) -> Tensor:
    """Call `torch.rand` or `torch.randn`, which take a traced shape only without `generator=`.

    Callers allow for both ends of `torch.rand`, as back ends differ in which they give.
    """
    if generator is None:
        return sampler(shape, dtype=dtype, device=device)
    return sampler(shape, dtype=dtype, device=device, generator=generator)


def snapshot(option: Any) -> Any:
    """A copy of params, a mask, a fallback or a value, to keep: its owner may overwrite it."""
    if option is None or isinstance(option, int):  # the usual fallbacks
        return option
    if isinstance(option, Tensor) or is_batched_tree(option):
        return option.clone()
    if isinstance(option, np.ndarray):
        return option.copy()
    if isinstance(option, dict):
        return {name: snapshot(part) for name, part in option.items()}
    if isinstance(option, list):
        return [snapshot(part) for part in option]
    if isinstance(option, tuple):
        return tuple([snapshot(part) for part in option])
    if isinstance(option, Within):
        return type(option)(*snapshot(option._parts()))
    return option


def spread_nan(params: Tensor, dim: int) -> Tensor:
    """The params, but NaN all along `dim` wherever one of them is NaN or infinite.

    Left alone, an infinite param would be squashed or clamped into an ordinary action.
    """
    plain = params.detach()
    return params + (plain - plain).sum(dim, keepdim=True)


def refuse_nan(x: Tensor, fault: str) -> None:
    """Raise if `x` holds a NaN, which a discrete action cannot show."""
    assert_none(x.isnan(), f"the params{{}} {fault}, so they give no action")
