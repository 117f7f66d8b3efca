"""The one way through a tree: steps take the leaves that fit, and the rest go one by one."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tensorspecs.containers import dependent
from tensorspecs.containers.bundles import Bundle, Entry, Step
from tensorspecs.containers.plan import Plan, Schedule
from tensorspecs.core import nested
from tensorspecs.core.arrays import AS_NUMPY
from tensorspecs.core.call import Call
from tensorspecs.core.devices import HOST
from tensorspecs.core.errors import Key, SpecError, at_key, dotted
from tensorspecs.core.nested import MISSING
from tensorspecs.core.shapes import Shape, concrete, drop_last, ends_with, same_batch
from tensorspecs.kinds import OneHot


class Division:
    """One call on a tree, divided among its entries.

    At first every entry is in `rest`. A `take_` method then gives to `steps` each plain leaf that
    has no mask or fallback of its own, and whose value has just the dtype and the shape of a
    sample. A step raises no error. The rest are left to their own methods, which word the errors
    and respect overrides.

    Args:
        tree: The spec.
        call: The options of the call.
        value: The value that the call is about, if any.
        plan: The tree's flat plan. Without one, or if it does not suit the value, a shallow plan
            serves, and each inner tree divides its own share.
    """

    #: The leading dims and the tree's dims, and the device. These are known once there are steps.
    batch: Shape
    device: torch.device
    steps: Sequence[Step] = ()
    #: The value of each entry, or `MISSING`. Results take their places.
    values: list[Any]
    #: For a flat plan, the dict in which the value has the entries of each node.
    holders: list[dict[str, Any]] | None = None
    _tensordicts: Sequence[Any] = ()
    #: The shares of the entries that have a mask or a fallback of their own, by their places.
    _own_calls: dict[int, Call] | None = None

    def __init__(self, tree: Any, call: Call, value: Any, plan: Plan | None) -> None:
        self.tree, self.call, self.value = tree, call, value
        found = None if plan is None or value is MISSING else plan.read(value)
        if plan is None or (found is None and value is not MISSING):
            plan = Plan(tree)
        if found is not None:
            self.values, self.holders, self._tensordicts = found
        elif value is MISSING:
            self.values = [MISSING] * len(plan.entries)
        else:
            self.values = [nested.entry(value, entry.name) for entry in plan.entries]
        self.plan, self.rest = plan, plan.entries
        self._common_call = call
        if call.mask is not None or call.fallback is not None:
            self._common_call, self._own_calls = plan.split_call(tree, call)

    def call_of(self, entry: Entry) -> Call:
        """An entry's share of the call."""
        return (self._own_calls or {}).get(entry.index, self._common_call)

    # Choosing the steps

    def take_all(self, batch: Shape) -> None:
        """Choose the steps of a call that makes values of this batch shape."""
        if self.plan.plain:
            self._take(batch, (), self.plan.is_on_host)

    def take_tensors(self) -> None:
        """Choose the steps for a value. Its first plain leaf decides the batch and the device."""
        plan = self.plan
        first = self.values[plan.plain[0].index] if plan.plain else None
        if not isinstance(first, Tensor) or first.is_nested:
            return
        self.device = device = first.device
        batch, forms, schedule = plan.derive(_expected_tensors, first.shape, device)
        if batch is None:
            return
        on_host = first.is_cpu
        cls = Tensor if on_host else type(first)  # a back end may have a class of its own
        strided, values, aside = torch.strided, self.values, []
        for index, dtype, shape in forms:
            x = values[index]
            try:
                fits = type(x) is cls and x.dtype is dtype and x.shape == shape
            except RuntimeError:  # a nested tensor has no shape
                fits = False
            if not (fits and x.layout is strided and (x.is_cpu if on_host else x.device == device)):
                aside.append(index)
        if aside or self._own_calls:
            self._take(batch, tuple(aside), on_host)
        else:
            self.batch, (self.steps, self.rest) = batch, schedule

    def take_arrays(self, batch_dims: int) -> None:
        """Choose the steps for outside data: the arrays that are tensors but for their class."""
        first = self.values[self.plan.plain[0].index] if self.plan.plain else None
        if type(first) is np.ndarray and 0 <= batch_dims <= first.ndim:
            batch = (*first.shape[:batch_dims], *self.plan.shape)
            values, aside = self.values, []
            for index, dtype, shape in self.plan.derive(_expected_arrays, batch):
                x = values[index]
                if not (type(x) is np.ndarray and x.dtype is dtype and x.shape == shape):
                    aside.append(index)
            self._take(batch, tuple(aside), False)

    def _take(self, batch: Shape, aside: tuple[int, ...], on_host: bool) -> None:
        if self._own_calls:
            aside += tuple(self._own_calls)
        self.batch = batch
        self.steps, self.rest = self.plan.derive(Plan.schedule, aside, batch if on_host else None)

    # Working through the entries

    def update_step(self, step: Step, change: Callable[[Step, Tensor], Tensor]) -> None:
        """Replace a step's value by `change(step, value)`."""
        x = step.gather(self.values)
        if x.requires_grad and isinstance(step, Bundle):  # it would spread to all the members
            for member in step.members:
                self.update_step(member, change)
        else:
            step.scatter(change(step, x), self.values)

    def update_each(self, change: Callable[[Any], Any]) -> None:
        """Replace the value of each leaf that a step has taken by `change(value)`."""
        if not self.rest:
            self.values = list(map(change, self.values))
            return
        for step in self.steps:
            for leaf in step.members:
                self.values[leaf.index] = change(self.values[leaf.index])

    def update_rest(
        self, change: Callable[[Entry, Any, Call], Any], sample_shape: Shape | None = None
    ) -> None:
        """Replace each value of the rest by `change(entry, value, call)`, whose errors get the key.

        Args:
            change: Makes the result for one entry.
            sample_shape: The leading dims of the results, if the call has no value that shows them.
        """
        if self.rest:
            results = self.map_rest(change, sample_shape, sees_results=True)
            for entry, x in zip(self.rest, results, strict=True):
                self.values[entry.index] = x

    def map_rest(
        self,
        make: Callable[[Entry, Any, Call], Any],
        sample_shape: Shape | None = None,
        sees_results: bool = False,
    ) -> list[Any]:
        """`make(entry, value, call)` for the rest, with functions in their masks evaluated.

        Those functions see the earlier entries of the value, or with `sees_results` those made.
        """
        if self.tree._is_dependent(self.call.mask):
            return self._map_in_order(make, sample_shape, MISSING if sees_results else self.value)
        results = []
        for entry in self.rest:
            try:
                results.append(make(entry, self.values[entry.index], self.call_of(entry)))
            except SpecError as error:
                raise at_key(entry.key, error) from None
        return results

    def _map_in_order(self, make: Any, sample_shape: Shape | None, given: Any) -> list[Any]:
        entries = {entry.name: entry for entry in self.rest}
        if sample_shape is None:
            sample_shape = drop_last(self.tree._value_shape(self.value) or (), self.tree.ndim)
        results = dependent.map_in_order(
            {name: entry.spec for name, entry in entries.items()},
            {name: self.call_of(entry) for name, entry in entries.items()},
            sample_shape,
            lambda name, _, call: make(entries[name], self.values[entries[name].index], call),
            None if given is MISSING else given,
        )
        return list(results.values())

    # Results

    def can_write(self) -> bool:
        """Whether the results are tensors that can go straight into the dicts of the value."""
        if self.holders is None or self.plan.others:
            return False
        for tree in self._tensordicts:
            if tree.is_locked:
                return False
        return len(set(map(id, self.holders))) == len(self.holders)

    def replaced(self) -> Any:
        """A shallow copy of the value, with the results in the places of its entries."""
        if self.holders is None or self._tensordicts:
            return nested.replace(self.value, self.plan.nest(self.values))
        return self.plan.nest(self.values, like=self.holders)

    def batch_of(self, entry: Entry, value: Any) -> Shape | None:
        """The batch shape that an entry's value shows; `None` if it has no tensor to tell by."""
        node = self.plan.nodes[entry.node]
        batch = (node.spec if node.key else self.tree)._entry_batch(entry.name, entry.spec, value)
        return None if batch is None else tuple(drop_last(batch, len(node.row)))

    def common_batch(self) -> Shape:
        """The batch shape of all values, or an error if they differ in it."""
        if self.steps and not self.rest:
            return self.batch
        batches = {self.steps[0].members[0].key: self.batch} if self.steps else {}
        for entry in self.rest:
            value = self.values[entry.index]
            if value is not MISSING and not entry.spec._describes_nothing():
                batch = self.batch_of(entry, value)
                if batch is not None:
                    batches[entry.key] = batch
        return batch_of_all(batches, concrete(self.plan.shape))


def batch_of_all(batches: dict[Key, Shape], default: Shape) -> Shape:
    """The batch shape that entries show, if any does, or an error if they differ in it."""
    first = next(iter(batches.values())) if batches else default
    if not all(same_batch(batch, first) for batch in batches.values()):
        shown = {dotted(key): batch for key, batch in batches.items()}
        raise SpecError(f"the entries differ in their batch dims: {shown}")
    return first


def _expected_tensors(
    plan: Plan, first: Shape, device: torch.device
) -> tuple[Shape | None, list[tuple[int, torch.dtype, Shape]], Schedule]:
    """What follows from the first plain leaf's tensor.

    Returns:
        The batch shape, or `None` if it lacks the tree's dims; the place, the dtype and the shape
        of each plain leaf; and the schedule if all values have those.
    """
    batch = tuple(drop_last(first, len(plan.plain[0].row)))
    forms = [(leaf.index, leaf.spec.dtype, (*batch, *leaf.row)) for leaf in plan.plain]
    schedule = plan.derive(Plan.schedule, (), batch if device == HOST else None)
    return batch if ends_with(batch, plan.shape) else None, forms, schedule


def _expected_arrays(plan: Plan, batch: Shape) -> list[tuple[int, Any, Shape]]:
    """For each plain leaf, its place, and the dtype and shape of an array that is its tensor."""
    forms = []
    for leaf in plan.plain:
        is_converted = isinstance(leaf.spec, OneHot) or leaf.spec.dtype is torch.uint64
        dtype = None if is_converted else AS_NUMPY.get(leaf.spec.dtype)
        forms.append((leaf.index, dtype, (*batch, *leaf.row)))
    return forms
