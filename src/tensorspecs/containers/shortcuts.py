"""A tree's methods about values, by way of its plan. `None` says to go the plain way instead."""

from typing import Any

import torch
from torch import Tensor

from tensorspecs.containers.bundles import Bundle
from tensorspecs.containers.plan import Plan, Reading
from tensorspecs.core.call import Call
from tensorspecs.core.devices import HOST
from tensorspecs.core.shapes import Shape


def sample(plan: Plan, tree: Any, sample_shape: Shape, options: Call) -> Any:
    """`rand` without a mask."""
    batch = (*sample_shape, *plan.shape)
    values: list[Any] = [None] * len(plan.slots)
    for step in plan.steps(batch, plan.is_on_host):
        if step.is_leaf:
            support = step.spec._support_on(step.spec.device)
            x = support.draw((*batch, *step.row), options.generator, options.fallback)
        else:
            x = step.spec._draw_for(sample_shape, options)
        step.scatter(x, values)
    return plan.assemble(tree, values, batch)


def is_in(plan: Plan, value: Any) -> bool | None:
    """`is_in` without a mask. On an accelerator it waits once."""
    reading = plan.read(value)
    if reading is None:
        return None
    values, device = reading.values, reading.device
    if device != HOST:
        return device.type == "meta" or bool(_valid_rows(reading, 0))
    for step in reading.steps:
        if step.is_leaf:
            support = step.spec._support_on(HOST)
            if support.allows_all:
                continue
            x, test = step.gather(values), support.quick_test
            is_member = bool(support.holds(x, 0)) if test is None else test(x)
            if not is_member:
                return False
        elif not step.spec.is_in(step.gather(values)):
            return False
    return True


def valid(plan: Plan, value: Any, batch_dims: int | None) -> Tensor | None:
    """`valid` without a mask."""
    reading = plan.read(value)
    if reading is None:
        return None
    if batch_dims is None:
        batch_dims = len(reading.batch) - len(plan.shape)
    if not 0 <= batch_dims <= len(reading.batch):
        return None
    return _valid_rows(reading, batch_dims)


def _valid_rows(reading: Reading, batch_dims: int) -> Tensor:
    values, batch, device = reading.values, reading.batch, reading.device
    on_host, result = device == HOST, None
    for step in reading.steps:
        if step.is_leaf:
            support = step.spec._support_on(device)
            if support.allows_all:
                continue
            x = step.gather(values)
            # On the host, to find that all rows are members takes a third of the time.
            if on_host and support.quick_test is not None and support.quick_test(x):
                continue
            rows = support.holds(x, batch_dims)
        else:
            rows = step.spec.valid(step.gather(values), batch_dims=batch_dims).to(device)
        result = rows if result is None else result & rows
    if result is None:
        return torch.ones(size=batch[:batch_dims], dtype=torch.bool, device=device)
    return result


def project(plan: Plan, value: Any, fallback: Any) -> bool:
    """`project` without a mask, which rebinds the value's entries. Tells whether it could."""
    reading = plan.read(value) if plan.has_only_leaves else None
    if reading is None:
        return False
    if len(set(map(id, reading.dicts))) < len(reading.dicts):
        return False
    for tree in reading.tensordicts:
        if tree.is_locked:
            return False
    values, device = reading.values, reading.device
    on_host = device == HOST
    for step in reading.steps:
        if on_host and isinstance(step, Bundle) and step.clamp_each(values):
            continue
        support = step.spec._support_on(device)
        if support.allows_all:
            continue
        x = step.gather(values)
        if step.is_joined and x.requires_grad:  # which would spread to all of the bundle
            return False
        step.scatter(support.nearest(x, fallback), values)
    plan.rebind(reading.dicts, values)
    return True
