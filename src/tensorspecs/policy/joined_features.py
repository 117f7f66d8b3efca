"""`to_features` and `to_unit` of a tree, by way of its plan. `None` says to go the plain way."""

import math
from typing import Any

import torch
from torch import Tensor

from tensorspecs.containers.bundles import Bundle, Single, Step
from tensorspecs.containers.plan import Plan
from tensorspecs.core.devices import HOST
from tensorspecs.core.shapes import Shape
from tensorspecs.core.support import Support
from tensorspecs.supports.numbers import Bits, Numbers

#: Up to this many categories, the host looks one-hots up sooner than it writes them.
_MOST_LOOKED_UP = 64


def to_features(plan: Plan, value: Any, dtype: torch.dtype) -> Tensor | None:
    """The features of a tree all of whose dims are batch dims."""
    reading = plan.read(value) if plan.has_only_leaves else None
    if reading is None:
        return None
    parts, device = reading.values, reading.device
    recipe = plan.derive(_Recipe, (reading.batch, device == HOST, dtype))
    try:
        for slot, table in recipe.tables:
            parts[slot] = torch.embedding(table, parts[slot])
    except IndexError:  # a number that is no category
        return None
    for step, widths in recipe.steps:
        features = step.spec._support_on(device).to_features(step.gather(parts), step.row, dtype)
        if widths is None:
            parts[step.slots[0]] = features
        else:
            for slot, part in zip(step.slots, features.split_with_sizes(widths, -1), strict=True):
                parts[slot] = part
    return torch.cat(parts, -1)


class _Recipe:
    """How to get the features of those leaves whose values are not features already.

    Args:
        plan: The plan of the tree.
        key: The batch shape, whether the values are on the host, and the dtype of the features.
    """

    def __init__(self, plan: Plan, key: tuple[Shape, bool, torch.dtype]) -> None:
        batch, on_host, dtype = key
        #: The slots whose features are looked up, each with its table.
        self.tables: list[tuple[int, Tensor]] = []
        #: The steps whose features are computed, each with its members' widths if it is a bundle.
        self.steps: list[tuple[Step, list[int] | None]] = []
        for step in plan.steps(batch, on_host):
            members = step.members if isinstance(step, Bundle) else [step]
            support = members[0].spec._support_on(HOST)
            are_features = type(support).to_features is Support.to_features
            if are_features and support.dtype is dtype:  # so a vector needs no work at all
                self.steps += [(member, None) for member in members if len(member.row) != 1]
                continue
            # An accelerator would not report an index out of range, but abort.
            tables = [_table(member, plan, dtype) for member in members] if on_host else []
            if tables and all(table is not None for table in tables):
                self.tables += zip(step.slots, tables, strict=True)
            elif isinstance(step, Bundle):
                widths = [m.spec._support_on(HOST).feature_dim(m.row) for m in members]
                self.steps.append((step, widths))
            elif step.spec.ndim - step.spec._event_dims >= len(plan.shape) and math.prod(step.row):
                self.steps.append((step, None))
            else:
                raise ValueError("the plain way knows what to do with this leaf")


def _table(leaf: Single, plan: Plan, dtype: torch.dtype) -> Any:
    """The features of each value of a leaf, if it is one index into a few categories."""
    support = leaf.spec._support_on(HOST)
    if leaf.row or not isinstance(support, Numbers) or isinstance(support, Bits):
        return None
    count = support.sizes
    if not (support.holds_indices and isinstance(count, int) and 0 < count <= _MOST_LOOKED_UP):
        return None
    return plan.derive(_identity, (count, dtype))


def _identity(plan: Plan, key: tuple[int, torch.dtype]) -> Tensor:
    return torch.eye(key[0], dtype=key[1], device=HOST)


def to_unit(plan: Plan, value: Any) -> Any:
    """A tree's value in new dicts or TensorDicts, with its leaves scaled."""
    reading = plan.read(value) if plan.has_only_leaves else None
    if reading is None:
        return None
    values, device = reading.values, reading.device
    scaled = list(values)
    for step in reading.steps:
        support = step.spec._support_on(device)
        if not step.is_joined or support.is_scaled:
            x = step.gather(values)
            if step.is_joined and x.requires_grad:  # which would spread to all of the bundle
                return None
            step.scatter(support.to_unit(x), scaled)
    return plan.replaced(value, reading, scaled)
