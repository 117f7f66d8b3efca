"""Where the entries of a tree lie among the *parts* of a packed value.

The first parts are the tables. Then comes a part for each entry that cannot be joined: a leaf's
tensor, or for any other kind a TensorDict that holds its value.
"""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Generator, Tensor

from tensorspecs.containers.bundles import Bundle, Entry, Step, bundled
from tensorspecs.containers.container import descendants
from tensorspecs.containers.division import Division, batch_of_all
from tensorspecs.containers.plan import Plan
from tensorspecs.core import nested
from tensorspecs.core.arrays import as_array, has_nan
from tensorspecs.core.call import Call
from tensorspecs.core.devices import HOST
from tensorspecs.core.errors import SpecError, dotted
from tensorspecs.core.leaf import Leaf
from tensorspecs.core.nested import MISSING
from tensorspecs.core.shapes import Shape, drop_last, ends_with
from tensorspecs.core.support import Support
from tensorspecs.core.tracing import derived, remembered
from tensorspecs.kinds import Bounded, NonTensor, Text
from tensorspecs.supports.one_hots import OneHots
from tensorspecs.supports.range import FullRange, Range

#: The one key of the TensorDict that holds the value of an entry that is no leaf.
_VALUE = "value"


class Table(Step):
    """Plain leaves whose rows lie side by side in one part, in the order of their keys.

    They are of one family, except that bounded and unbounded floats share a table.

    Args:
        members: The leaves.
        slot: The place of its part, counted from the end of the parts.
    """

    def __init__(self, members: list[Entry], slot: int) -> None:
        self.members, self.slot, self._supports = members, slot, {}
        self._indices: dict[Any, Tensor] = {}
        self.dtype: torch.dtype = members[0].spec.dtype
        #: A step for each family among the members.
        self.families = bundled(members)
        self._bundle = Bundle(members)
        self.row, ends = self._bundle.row, list(accumulate(self._bundle.widths))
        #: The columns of each member, by its place in the plan.
        self.columns = {
            leaf.index: slice(start, end)
            for leaf, start, end in zip(members, [0, *ends], ends, strict=False)
        }

    @cached_property
    def spec(self) -> Leaf:
        """The joined leaf. For two families, it is only a box around their members."""
        if len(self.families) == 1:
            return self._bundle.spec
        bounds = [leaf.support(HOST).parameters(leaf.row) for leaf in self.members]
        low, high = map(torch.cat, zip(*bounds, strict=True))
        return Bounded(low, high, self.row, self.members[0].spec.device, self.dtype)

    def support(self, device: torch.device) -> Support:
        support = self._supports.get(device)
        if support is None:
            support = self._supports[device] = self.spec._support_on(device)
            if len(self.families) > 1:
                is_free = [leaf.support(HOST).allows_all for leaf in self.members]
                free = np.repeat(is_free, self._bundle.widths)
                support = self._supports[device] = _PartlyBounded(self.spec, device, free)
        return support

    def gather(self, values: Sequence[Any]) -> Any:
        return values[self.slot]

    def draw(self, batch: Shape, device: torch.device, generator: Generator | None) -> Tensor:
        """A table of random members."""
        if len(self.families) == 1:
            return self.support(device).draw((*batch, *self.row), generator)
        draws = [f.support(device).draw((*batch, *f.row), generator) for f in self.families]
        return self.put_together(tuple(self.families), draws, batch)

    def cut(self, table: Tensor, bundle: Step) -> Tensor:
        """The joined value of some members."""
        if len(bundle.members) == len(self.members):
            return table
        return table.index_select(-1, self._index(self._columns_of, (bundle,), table.device))

    def put_together(self, steps: tuple[Step, ...], values: list[Tensor], batch: Shape) -> Tensor:
        """The table, from new values of steps that have all members between them."""
        pieces = [
            x if len(step.row) == 1 else x.reshape(*batch, math.prod(step.row))
            for step, x in zip(steps, values, strict=True)
        ]
        if len(pieces) == 1:
            return pieces[0]
        order = self._index(self._order_of, steps, pieces[0].device)
        return torch.cat(pieces, -1).index_select(-1, order)

    def _columns_of(self, steps: tuple[Step, ...], device: torch.device) -> Tensor:
        spans = [self.columns[leaf.index] for step in steps for leaf in step.members]
        columns = [column for span in spans for column in range(span.start, span.stop)]
        return torch.tensor(columns, device=device)

    def _order_of(self, steps: tuple[Step, ...], device: torch.device) -> Tensor:
        return self._columns_of(steps, HOST).argsort().to(device)

    def _index(self, make: Callable[..., Tensor], *arguments: Any) -> Tensor:
        key = make.__name__, arguments
        index = self._indices.get(key)
        return remembered(self._indices, key, make, *arguments) if index is None else index

    def arrays(self, table: Tensor) -> list[np.ndarray[Any, Any]] | None:
        """What `to_numpy` gives for each member, if it only copies them from this host tensor."""
        support = self.support(HOST)
        if table.ndim == 1 or table.dtype is not self.dtype or isinstance(support, OneHots):
            return None
        if support.categories is not None and not support.contains(table):
            return None
        array, batch = as_array(table), table.shape[:-1]
        columns = zip(self.members, self.columns.values(), strict=True)
        return [array[..., span].copy().reshape(*batch, *leaf.row) for leaf, span in columns]

    def join(self, values: Sequence[Any], batch: Shape) -> Tensor:
        """A new table from the members' values, which are all tensors or else all arrays."""
        bundle = self._bundle
        if type(values[bundle.indices[0]]) is not np.ndarray:
            return bundle.gather(values)
        pairs = zip(bundle.indices, bundle.widths, strict=True)
        arrays = [values[index].reshape((*batch, width)) for index, width in pairs]
        return torch.from_numpy(np.ascontiguousarray(np.concatenate(arrays, -1)))


class _PartlyBounded(Range):
    """Floats with bounds, but for the `free` columns: those of an Unbounded, which allows NaN.

    It is never traced, and gets only tensors of its dtype.
    """

    def __init__(self, box: Leaf, device: torch.device, free: np.ndarray[Any, Any]) -> None:
        bounds: Any = box._support_on(HOST)
        super().__init__(box, device, bounds.low, bounds.high)
        self._flags = free

    @derived
    def _free(self) -> Tensor:
        return torch.tensor(self._flags, device=self.device)

    def holds(self, x: Tensor, batch_dims: int) -> Tensor:
        return ((x.clamp(*self.limits) == x) | self._free).flatten(batch_dims).all(-1)

    def contains(self, x: Tensor) -> bool:
        return super().contains(x) or bool(self.holds(x, 0))

    def nearest(self, x: Tensor, fallback: Any = None) -> Tensor:
        if x.is_cpu and not has_nan(x):  # without a NaN, a free column is like any other
            return x.clamp(*self.limits)
        return torch.where(self._free, x, super().nearest(x))


class Parts:
    """The arrangement of a tree's packed values. It depends on neither their batch nor the host.

    Args:
        plan: A plan of the tree.
    """

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        groups: dict[Any, list[Entry]] = {}
        for leaf in plan.plain:
            family = leaf.family()
            if family is not None:
                kind, dtype, device = family
                if kind is FullRange and dtype.is_floating_point:
                    kind = Range
                groups.setdefault((kind, dtype, device), []).append(leaf)
        joined = {leaf.index for members in groups.values() for leaf in members}
        #: The entries that have a part of their own.
        self.own = [entry for entry in plan.entries if entry.index not in joined]
        #: Those of them that hold non-tensor data.
        self.with_payloads = {
            entry
            for entry in self.own
            if any(isinstance(s, (NonTensor, Text)) for s in (entry.spec, *descendants(entry.spec)))
        }
        count = len(groups) + len(self.own)
        self.tables = [Table(members, i - count) for i, members in enumerate(groups.values())]
        #: For each entry, the place of its part, and its columns if that is a table.
        self.places: dict[int, tuple[int, slice | None]] = {}
        for slot, table in enumerate(self.tables):
            self.places |= {index: (slot, columns) for index, columns in table.columns.items()}
        for slot, entry in enumerate(self.own, len(self.tables)):
            self.places[entry.index] = slot, None
        #: How many dims each part has behind the batch dims.
        self.row_ndims = [1] * len(self.tables) + [len(self.row_of(entry)) for entry in self.own]
        #: Equal for two trees whose values lie alike.
        self.signature = repr(
            [(entry.key, self.row_of(entry), self.places[entry.index]) for entry in plan.entries]
            + [table.dtype for table in self.tables]
        )

    def row_of(self, entry: Entry) -> Shape:
        """The dims of a leaf behind the batch dims. The holder of any other value has none."""
        return tuple(entry.spec.shape[len(self.plan.shape) :]) if _is_leaf(entry) else ()

    def value_of(self, parts: Sequence[Any], entry: Entry) -> Any:
        """An entry's value, which shares its memory with the parts."""
        slot, columns = self.places[entry.index]
        part = parts[slot]
        if columns is None:
            return part if _is_leaf(entry) else part.get(_VALUE)
        if not entry.row:
            return part.select(-1, columns.start)
        x = part[..., columns]
        return x if len(entry.row) == 1 else x.unflatten(-1, entry.row)

    def batch_of(self, values: Sequence[Any]) -> Shape:
        """The batch shape of the entries' values, or an error if they have none in common."""
        batches = {}
        for entry in self.plan.entries:
            shape = entry.spec._value_shape(values[entry.index])
            if shape is None or entry.spec._describes_nothing():
                continue
            row = entry.spec.shape[len(self.plan.shape) :]
            if not ends_with(shape, row):
                given = f"{dotted(entry.key)} has shape {tuple(shape)}"
                raise SpecError(f"{given}, which does not end in {tuple(row)}")
            batches[entry.key] = tuple(drop_last(shape, len(row)))
        return batch_of_all(batches, tuple(self.plan.shape))

    def join(self, values: Sequence[Any], batch: Shape) -> list[Any]:
        """New parts from the value of each entry."""
        tables = [table.join(values, batch) for table in self.tables]
        return tables + [self.own_part(entry, values[entry.index], batch) for entry in self.own]

    def own_part(self, entry: Entry, value: Any, batch: Shape) -> Any:
        """The part for a copy of a value that lies in no table."""
        if type(value) is np.ndarray:
            return torch.from_numpy(value.copy())
        if _is_leaf(entry):
            return copy_of(value)
        if isinstance(value, tuple):
            raise SpecError(f"{dotted(entry.key)} has tensors of unlike shapes; stack Composites")
        from tensordict import TensorDict

        return copy_of(TensorDict({_VALUE: value}, batch))

    def completed(self, tables: list[Tensor], division: Division) -> list[Any]:
        """All parts, given new tables and a division that has the results of its rest."""
        parts, values = list(tables), division.values
        parts += [self.own_part(entry, values[entry.index], division.batch) for entry in self.own]
        for entry in division.rest:
            if self.places[entry.index][1] is not None:
                self.value_of(parts, entry).copy_(values[entry.index])
        return parts

    # The steps of a plan, for which a table may be cut or put together

    def value_of_step(self, parts: Sequence[Any], step: Step) -> Any:
        """What `step.gather` gives for the values of the entries."""
        if isinstance(step, Entry):
            return self.value_of(parts, step)
        slot = self.places[step.members[0].index][0]
        return self.tables[slot].cut(parts[slot], step)

    def join_steps(self, steps: Sequence[Step], values: Sequence[Any], batch: Shape) -> list[Any]:
        """The inverse of `value_of_step`, for new values of steps that cover all entries."""
        by_slot: list[dict[Step, Any]] = [{} for _ in self.row_ndims]
        for step, x in zip(steps, values, strict=True):
            by_slot[self.places[step.members[0].index][0]][step] = x
        parts = [
            table.put_together(tuple(given), list(given.values()), batch)
            for table, given in zip(self.tables, by_slot, strict=False)
        ]
        for entry, given in zip(self.own, by_slot[len(parts) :], strict=True):
            parts.append(self.own_part(entry, given[entry], batch))
        return parts


def copy_of(x: Any) -> Any:
    """A contiguous copy. A TensorDict's `clone` adds zero, which torch cannot do in every dtype."""
    if isinstance(x, Tensor):
        return x.clone(memory_format=torch.contiguous_format)
    if nested.is_non_tensor(x):
        return x.clone()
    return x.apply(copy_of, filter_empty=False, is_leaf=_is_tensor_or_payload)


def _is_tensor_or_payload(cls: type) -> bool:
    return issubclass(cls, Tensor) or cls.__name__.startswith("NonTensor")


def _is_leaf(entry: Entry) -> bool:
    return Leaf in type(entry.spec).__mro__  # `isinstance` is slow on abstract classes


class PackedDivision(Division):
    """A call whose steps are the tables, which follow the entries in `values`.

    A leaf with a mask or a fallback of its own belongs to the rest, although its table is a step.

    Args:
        tree: The spec.
        arrangement: Where its entries lie.
        call: The options of the call.
        batch: The leading dims and the tree's dims.
        value: The packed value that the call is about, if any.
    """

    def __init__(
        self, tree: Any, arrangement: Parts, call: Call, batch: Shape, value: Any = None
    ) -> None:
        super().__init__(tree, call, MISSING, arrangement.plan)
        self.batch, self.steps, self.rest = batch, arrangement.tables, arrangement.own
        if self._own_calls:
            aside = {entry.index for entry in self.rest}.union(self._own_calls)
            self.rest = [self.plan.entries[index] for index in sorted(aside)]
        if value is not None:
            parts = value._parts
            self.value, self.device = value, value.device
            for entry in self.rest:
                self.values[entry.index] = arrangement.value_of(parts, entry)
            self.values += parts
