"""A tree's methods about values, by way of its plan. `None` says to go the plain way instead."""

from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tensorspecs.containers.bundles import Bundle
from tensorspecs.containers.plan import Plan, Reading
from tensorspecs.core.arrays import AS_NUMPY
from tensorspecs.core.call import Call
from tensorspecs.core.devices import HOST
from tensorspecs.core.leaf import Leaf
from tensorspecs.core.nested import entries_in_place
from tensorspecs.core.shapes import Shape
from tensorspecs.kinds import Categorical, OneHot

Converter = Callable[[Any], Any]

_ARRAY_FORM = attrgetter("__class__", "dtype", "shape", "flags.writeable")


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


def encode(plan: Plan, tree: Any, data: Any, ignore_device: bool, batch_dims: int) -> Any:
    """`encode` of dicts that have just the tree's keys, and mostly arrays that fit."""
    found = plan.entries(data)
    if found is None or not (plan.has_only_leaves and (ignore_device or plan.is_on_host)):
        return None
    arrays, dicts, _ = found
    if sum(map(len, dicts)) != len(plan.slots) + len(plan.nodes) - 1:  # there are extra keys
        return None
    batch = (*getattr(arrays[0], "shape", ())[:batch_dims], *plan.shape)
    wanted = plan.derive(_array_forms, batch)
    try:
        fit = list(map(_ARRAY_FORM, arrays)) == wanted
    except AttributeError:  # such as a Python number
        fit = False
    if fit and len(batch) == batch_dims + len(plan.shape):
        values = list(map(torch.from_numpy, arrays))
        return plan.assemble(tree, values, batch, not ignore_device, dicts)
    values = []
    for slot, array, (_, _, shape, _) in zip(plan.slots, arrays, wanted, strict=True):
        values.append(slot.spec.encode(array, ignore_device=ignore_device, batch_dims=batch_dims))
        if values[-1].shape != shape:
            return None
    return plan.assemble(tree, values, batch, not ignore_device, dicts)


def _array_forms(plan: Plan, batch: Shape) -> list[tuple[Any, ...]]:
    """For each slot, the `_ARRAY_FORM` of an array that can serve as its tensor."""
    return [(np.ndarray, _array_dtype(s.spec), (*batch, *s.row), True) for s in plan.slots]


def _array_dtype(spec: Any) -> Any:
    """The NumPy dtype of a leaf whose arrays hold just the elements of its tensors, or `False`.

    `None` would not do, as NumPy takes it for float64 in a comparison.
    """
    if isinstance(spec, OneHot) or not isinstance(spec, Leaf):
        return False
    return AS_NUMPY.get(spec.dtype, False)


def to_numpy(plan: Plan, value: Any) -> Any:
    """`to_numpy` of a value on the host that lacks no entry."""
    try:
        return plan.derive(_converter, None)(value)
    except KeyError:
        return None


def _converter(plan: Plan, _: None) -> Converter:
    """The root's converter, which calls those of its entries."""
    by_node = plan.dicts([_slot_converter(slot.spec) for slot in plan.slots])
    for node in reversed(plan.nodes):
        convert = partial(_node_to_numpy, list(by_node.pop().items()), node.is_tuple)
        if by_node:
            by_node[node.parent][node.name] = convert
    return convert


def _node_to_numpy(converters: list[tuple[str, Converter]], is_tuple: bool, value: Any) -> Any:
    entries: Any = value if type(value) is dict else entries_in_place(value)
    if entries is None:
        raise TypeError("the plain way knows what to do with this value")
    arrays = {}
    for name, convert in converters:
        arrays[name] = convert(entries[name])
    if is_tuple:
        return tuple(arrays.values())
    return arrays


def _slot_converter(spec: Any) -> Converter:
    if _array_dtype(spec) is False:
        return spec.to_numpy  # type: ignore[no-any-return]
    if isinstance(spec, Categorical):
        return partial(_category_to_numpy, spec)
    return Tensor.numpy


def _category_to_numpy(spec: Any, x: Tensor) -> Any:
    if x.ndim and x.dtype is spec.dtype:
        return x.numpy()
    return spec.to_numpy(x)
