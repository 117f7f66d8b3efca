"""Distributions for TorchRL's actors."""

from typing import Any

from tensorspecs.containers import Composite
from tensorspecs.core.errors import SpecError
from tensorspecs.core.masks import is_function
from tensorspecs.policy import distribution


def by_entry(spec: Composite, params: Any, mask: Any = None) -> Any:
    """Make the distribution of a Composite in the form in which TorchRL scores each entry.

    Give it to a `ProbabilisticActor` as its `distribution_class`.

    Args:
        spec: The Composite of the actions.
        params: A network's output, as for `distribution`.
        mask: The masks of the entries, as for `distribution`. None may be a function.

    Returns:
        A `tensordict.nn.CompositeDistribution` with a part for each leaf.

    Raises:
        SpecError: If an entry depends on another, which that class cannot express.

    Example:
        >>> import torch, tensorspecs as ts
        >>> spec = ts.Composite(move=ts.Categorical(4), aim=ts.Bounded(-1, 1, (2,)))
        >>> policy = by_entry(spec, torch.zeros(8, ts.param_dim(spec)))
        >>> policy.sample()["aim"].shape
        torch.Size([8, 2])
    """
    from tensordict import TensorDict
    from tensordict.nn import CompositeDistribution

    if _has_function(mask):
        raise SpecError("by_entry needs independent entries; use distribution for a mask function")
    policy: Any = distribution(spec, params, mask)
    parts = {key: policy[key] for key, entry in spec.items(True, True) if entry is not None}
    return CompositeDistribution.from_distributions(TensorDict({}, policy.batch_shape), parts)


def _has_function(mask: Any) -> bool:
    if isinstance(mask, dict):
        return any(map(_has_function, mask.values()))
    return is_function(mask)
