"""What an adapter answers, and the answers for a kind that has no adapter of its own."""

import math
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from tensorspecs.core.dtypes import saturate
from tensorspecs.core.errors import Key, SpecError
from tensorspecs.core.printing import kind_of
from tensorspecs.core.shapes import Shape
from tensorspecs.core.spec import TensorSpec
from tensorspecs.policy.heads.head import Head
from tensorspecs.policy.values import tensor_of

S = TypeVar("S", bound=TensorSpec)

#: How much of a flat vector each key takes.
Sizes = dict[Key, int]


class Masking(NamedTuple):
    """A spec's share of the mask and the fallback of a call."""

    mask: Any
    fallback: Any
    #: The rows that can be drawn, if not all: a OneOf's forbidden branches may allow nothing.
    needed: Tensor | None = None


class Adapter(Generic[S]):
    """Translates between a spec's values and the flat vectors of a network.

    By default a tensor's elements are its features, nothing is scaled, and there is no
    distribution.

    Args:
        spec: The spec, with all edits applied.
        batch_dims: How many of its leading dims are batch dims.
        adapt: Gives the adapter of a child.
    """

    def __init__(
        self, spec: S, batch_dims: int, adapt: Callable[[TensorSpec, int], "Adapter[Any]"]
    ) -> None:
        self.spec, self.batch_dims, self.adapt = spec, batch_dims, adapt

    @property
    def own_batch(self) -> Shape:
        """The spec's batch dims."""
        return tuple(self.spec.shape[: self.batch_dims])

    @property
    def event(self) -> Shape:
        """The spec's other dims, which are flattened."""
        event = tuple(self.spec.shape[self.batch_dims :])
        if -1 in event:
            raise SpecError(
                f"the shape {tuple(self.spec.shape)} is dynamic, so it has no fixed size; "
                "give the dim a size, or count it among the batch_dims"
            )
        return event

    # Features

    def feature_dim(self) -> int:
        if self.spec.dtype is None or _has_entries(self.spec):
            raise self._lacks("fixed size")
        return math.prod(self.event)

    def feature_sizes(self) -> Sizes:
        return {(): self.feature_dim()}

    def to_features(self, value: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
        """The features of a value; on `device` if it holds no tensor."""
        width, x = self.feature_dim(), tensor_of(self.spec, value)
        return saturate(x, dtype).reshape(*x.shape[: x.ndim - len(self.event)], width)

    def from_features(self, v: Tensor) -> Any:
        return self.spec.project(v.reshape((*v.shape[:-1], *self.event)))

    # The unit range

    def to_unit(self, value: Any) -> Any:
        return value

    def from_unit(self, value: Any) -> Any:
        return value

    # Distributions

    def param_dim(self) -> int:
        raise self._lacks("distribution")

    def param_sizes(self) -> Sizes:
        return {(): self.param_dim()}

    def head(self, params: Tensor, masking: Masking) -> Head:
        """The distribution for params that have the whole batch shape."""
        raise self._lacks("distribution")

    def _lacks(self, what: str) -> SpecError:
        return SpecError(
            f"a {kind_of(self.spec)} has no {what}; leave it out of the spec, "
            "or describe it with a kind that has one"
        )


def _has_entries(spec: Any) -> bool:
    """Whether samples are trees, as those of a Choice among Composites are."""
    return bool(spec._entries()) or any(_has_entries(child) for child in spec._children())
