"""`to_features` and `to_unit` of a tree, by way of its plan. `None` says to go the plain way."""

import math
from typing import Any

import torch
from torch import Tensor

from tensorspecs.containers.bundles import Bundle
from tensorspecs.containers.plan import Plan
from tensorspecs.core.devices import HOST
from tensorspecs.core.shapes import Shape
from tensorspecs.core.support import Support


def to_features(plan: Plan, value: Any, dtype: torch.dtype) -> Tensor | None:
    """The features of a tree all of whose dims are batch dims."""
    reading = plan.read(value) if plan.has_only_leaves else None
    if reading is None:
        return None
    values, device = reading.values, reading.device
    parts = list(values)
    for step, widths in plan.derive(_coded_steps, (reading.batch, device == HOST, dtype)):
        features = step.spec._support_on(device).to_features(step.gather(values), step.row, dtype)
        if widths is None:
            parts[step.slots[0]] = features
        else:
            for slot, part in zip(step.slots, features.split_with_sizes(widths, -1), strict=True):
                parts[slot] = part
    return torch.cat(parts, -1)


def _coded_steps(plan: Plan, key: tuple[Shape, bool, torch.dtype]) -> list[tuple[Any, Any]]:
    """The steps whose values are not their own features, with a bundle's widths of features."""
    batch, on_host, dtype = key
    coded: list[tuple[Any, Any]] = []
    for step in plan.steps(batch, on_host):
        members = step.members if isinstance(step, Bundle) else [step]
        support = members[0].spec._support_on(HOST)
        if type(support).to_features is Support.to_features and support.dtype is dtype:
            coded += [(member, None) for member in members if len(member.row) != 1]
        elif isinstance(step, Bundle):
            coded.append((step, [m.spec._support_on(HOST).feature_dim(m.row) for m in members]))
        elif step.spec.ndim - step.spec._event_dims >= len(plan.shape) and math.prod(step.row):
            coded.append((step, None))
        else:
            raise ValueError("the plain way knows what to do with this leaf")
    return coded


def to_unit(plan: Plan, value: Any) -> Any:
    """A tree's value in new dicts or TensorDicts, with its leaves scaled."""
    reading = plan.read(value) if plan.has_only_leaves else None
    if reading is None:
        return None
    values, device = reading.values, reading.device
    scaled = list(values)
    for step in plan.steps(reading.batch, device == HOST):
        support = step.spec._support_on(device)
        if not step.is_joined or support.is_scaled:
            x = step.gather(values)
            if step.is_joined and x.requires_grad:  # which would spread to all of the bundle
                return None
            step.scatter(support.to_unit(x), scaled)
    return plan.replaced(value, reading, scaled)
