"""A distribution in which torch's wrappers of a model can find the network's output."""

from collections.abc import Callable
from dataclasses import InitVar, dataclass
from functools import partial
from typing import Any

import torch
from torch import Generator, Tensor
from torch.distributions import constraints, kl_divergence, register_kl
from torch.utils._pytree import register_pytree_node

from tensorspecs.core.action_distribution import ActionDistribution
from tensorspecs.core.shapes import ShapeLike

Build = Callable[[Any], ActionDistribution]


def is_in_process_group() -> bool:
    """Whether this process is a rank of a distributed program."""
    return torch.distributed.is_available() and torch.distributed.is_initialized()


@dataclass(eq=False, repr=False)
class Exposed(ActionDistribution):
    """`build(params)`, as a dataclass and a pytree whose only tensors are the params.

    FSDP and DDP hook into the tensors that they find in a model's result, and some replace them.
    Behind any other object, the weights would get no gradients.

    Args:
        params: The network's output.
        build: Makes the distribution from it.
        built: That distribution, if it exists already.
    """

    params: Any
    build: Build
    built: InitVar[ActionDistribution | None] = None

    def __post_init__(self, built: ActionDistribution | None) -> None:
        self.inner = inner = self.build(self.params) if built is None else built
        self._batch_shape, self._event_shape = inner.batch_shape, inner.event_shape

    @property
    def arg_constraints(self) -> dict[str, constraints.Constraint]:
        return {}

    @property
    def has_rsample(self) -> bool:  # type: ignore[override]
        return self.inner.has_rsample

    def sample(self, sample_shape: ShapeLike = (), *, generator: Generator | None = None) -> Any:
        return self.inner.sample(sample_shape, generator=generator)

    def rsample(self, sample_shape: ShapeLike = (), *, generator: Generator | None = None) -> Any:
        return self.inner.rsample(sample_shape, generator=generator)

    @property
    def mode(self) -> Any:
        return self.inner.mode

    def log_prob(self, value: Any) -> Tensor:
        return self.inner.log_prob(value)

    def log_probs(self, value: Any) -> Any:
        return self.inner.log_probs(value)

    def entropy(self, unit: bool = False) -> Tensor:
        return self.inner.entropy(unit)

    def given(self, value: Any) -> ActionDistribution:
        fixed = self.inner.given(value)
        if fixed is self.inner:
            return self
        return Exposed(self.params, partial(_given, self.build, value), fixed)

    def __getitem__(self, key: Any) -> ActionDistribution:
        return Exposed(self.params, partial(_part, self.build, key), self.inner[key])

    def __getattr__(self, name: str) -> Any:
        """What only some distributions have, such as `probs`."""
        if name == "inner" or name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.inner, name)

    def __repr__(self) -> str:
        return repr(self.inner)


def _given(build: Build, value: Any, params: Any) -> ActionDistribution:
    return build(params).given(value)


def _part(build: Build, key: Any, params: Any) -> ActionDistribution:
    return build(params)[key]


def _kl(p: ActionDistribution, q: ActionDistribution) -> Tensor:
    return kl_divergence(*[x.inner if isinstance(x, Exposed) else x for x in (p, q)])


register_kl(Exposed, Exposed)(_kl)
register_kl(Exposed, ActionDistribution)(_kl)
register_kl(ActionDistribution, Exposed)(_kl)
register_pytree_node(
    Exposed,
    lambda policy: ([policy.params], policy.build),
    lambda children, build: Exposed(next(iter(children)), build),
)
