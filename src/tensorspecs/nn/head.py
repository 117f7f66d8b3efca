"""The last layer of a policy."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from tensorspecs.audit.differences import diff
from tensorspecs.containers import OneOf
from tensorspecs.containers.lazy_stack import LazyStack
from tensorspecs.core.errors import SpecError, map_entries
from tensorspecs.core.overrides import has_overridden
from tensorspecs.core.spec import TensorSpec
from tensorspecs.kinds.interval import Interval
from tensorspecs.nn.spec_module import SpecModule
from tensorspecs.policy import distribution, param_dim

#: Small first weights make the first policy nearly the same in every state.
_INITIAL_GAIN = 0.01


class Head(SpecModule):
    """A linear layer whose output is a distribution over the actions of a spec.

    Args:
        action_spec: Any spec that has a distribution.
        in_features: The size of the input's last dim.
        std: With `"state"` the layer gives the log-scales too. With `"param"` each continuous
            element has one learned log-scale, whatever the input.

    Attributes:
        linear: The layer. Its weights start small, and its biases at zero.
        log_scale: The learned log-scales, which start at zero; `None` if there are none.

    Example:
        >>> from tensorspecs import Bounded, Categorical, Composite
        >>> head = Head(Composite(move=Categorical(3), aim=Bounded(-90, 90, (1,))), 16)
        >>> policy = head(torch.randn(8, 16), mask={"move": [False, True, False]})
        >>> policy.sample()["move"]
        tensor([1, 1, 1, 1, 1, 1, 1, 1])
    """

    def __init__(self, action_spec: TensorSpec, in_features: int, std: str = "state") -> None:
        super().__init__(action_spec)
        if std not in ("state", "param"):
            raise ValueError(f"std is 'state' or 'param', got {std!r}")
        self.std = std
        width = param_dim(action_spec)
        is_learned = [False] * width
        if std == "param":
            batch_dims = action_spec.ndim if action_spec.domain == "composite" else 0
            is_learned = _find_log_scales(action_spec, batch_dims)
        #: The flat params as runs: whether each comes from `log_scale`, and its length.
        self._runs = [(flag, len(list(run))) for flag, run in itertools.groupby(is_learned)]
        self.linear = torch.nn.Linear(in_features, width - sum(is_learned))
        self.log_scale: torch.nn.Parameter | None = None
        if any(is_learned):
            self.log_scale = torch.nn.Parameter(torch.empty(sum(is_learned)))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Give the parameters their starting values again."""
        bound = _INITIAL_GAIN / math.sqrt(max(self.linear.in_features, 1))
        torch.nn.init.uniform_(self.linear.weight, -bound, bound)
        torch.nn.init.zeros_(self.linear.bias)
        if self.log_scale is not None:
            torch.nn.init.zeros_(self.log_scale)

    def forward(self, hidden: Tensor, mask: Any = None, fallback: Any = None) -> Distribution:
        """The distribution for each row of `hidden`.

        Args:
            hidden: Floats of shape `(*batch, in_features)`.
            mask: As for `distribution`.
            fallback: Likewise.
        """
        params = self.linear(hidden)
        if self.log_scale is not None:
            params = self._with_log_scales(params, self.log_scale)
        return distribution(self.spec, params, mask, fallback)

    def _with_log_scales(self, outputs: Tensor, log_scale: Tensor) -> Tensor:
        log_scale = log_scale.expand(*outputs.shape[:-1], -1)
        if len(self._runs) == 2:  # all log-scales come last
            return torch.cat([outputs, log_scale], -1)
        sources = {False: outputs, True: log_scale}
        used = {False: 0, True: 0}
        parts = []
        for is_learned, length in self._runs:
            parts.append(sources[is_learned].narrow(-1, used[is_learned], length))
            used[is_learned] += length
        return torch.cat(parts, -1)

    def _check_cast(self, before: TensorSpec, after: TensorSpec) -> None:
        for difference in diff(before, after, for_policy=True):
            if not difference.compatible:
                raise SpecError(
                    f"this cast would change the head's actions, as the dtype cannot hold a bound: "
                    f"{difference}; use a dtype of wider range, such as bfloat16"
                )

    def _settings(self) -> dict[str, str]:
        return {"std": self.std}


def _find_log_scales(spec: TensorSpec, batch_dims: int) -> list[bool]:
    """For each of the spec's flat params, whether it is a log-scale."""
    if isinstance(spec, LazyStack):
        return _find_in_members(spec, batch_dims)
    if spec.domain == "composite":
        entry_dims, repeats = batch_dims, 1
        if isinstance(spec, OneOf):  # whose entries describe one element of it
            entry_dims, repeats = 0, math.prod(spec.shape[batch_dims:])
        by_name = map_entries(spec._entries(), lambda _, entry: _find_log_scales(entry, entry_dims))
        return list(itertools.chain(*by_name.values())) * repeats
    width = param_dim(spec, batch_dims)
    if isinstance(spec, Interval) and not has_overridden(spec, "_param_dim", "_distribution"):
        return [False] * (width // 2) + [True] * (width // 2)
    return [False] * width


def _find_in_members(stack: LazyStack, batch_dims: int) -> list[bool]:
    if stack.dim >= batch_dims:  # side by side
        return [flag for member in stack.members for flag in _find_log_scales(member, batch_dims)]
    first, *others = (_find_log_scales(member, batch_dims - 1) for member in stack.members)
    if any(other != first for other in others):
        raise SpecError(
            "the members of the stack have their log-scales in different places, so they cannot "
            "share them; use std='state', or a Head for each member"
        )
    return first
