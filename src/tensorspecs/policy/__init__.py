"""From a spec to a policy: features, scaling to the unit range, and distributions."""

from tensorspecs.policy.functions import (
    distribution,
    feature_dim,
    from_features,
    from_unit,
    param_dim,
    to_features,
    to_unit,
)
from tensorspecs.policy.reordering import reorder

__all__ = [
    "distribution",
    "feature_dim",
    "from_features",
    "from_unit",
    "param_dim",
    "reorder",
    "to_features",
    "to_unit",
]
