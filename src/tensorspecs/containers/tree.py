"""The base class of the kinds whose values have named entries, each with a spec of its own."""

import math
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar, overload

import numpy as np
import torch
from torch import Tensor

from tensorspecs.containers import container, dependent
from tensorspecs.containers.bundles import Bundle, Entry, Step
from tensorspecs.containers.container import (
    Batch,
    BatchIndex,
    Container,
    EntrySpec,
    NestedKey,
    S,
    child_to_numpy,
    common_share,
    dims_before_entry,
    draw_child,
    fails_every_row,
    project_child,
)
from tensorspecs.containers.division import Division
from tensorspecs.containers.plan import CachedPlan, Plan, can_open
from tensorspecs.core import nested
from tensorspecs.core.arrays import as_tensor, column_of, is_object_array, present_rows
from tensorspecs.core.call import NO_OPTIONS, Call
from tensorspecs.core.devices import HOST, as_device
from tensorspecs.core.errors import SpecError, at_key, map_entries
from tensorspecs.core.fields import Static
from tensorspecs.core.masks import allow_absent, collate, is_function
from tensorspecs.core.nested import MISSING, is_tree, require_entry
from tensorspecs.core.overrides import has_new_rules
from tensorspecs.core.report import Fault, Finding, any_occurs
from tensorspecs.core.shapes import (
    Shape,
    ShapeLike,
    as_sample_shape,
    common_batch,
    concrete,
    drop_last,
    same_batch,
)
from tensorspecs.core.spec import TensorSpec
from tensorspecs.core.tracing import is_tracing
from tensorspecs.supports.counting import combinations

if TYPE_CHECKING:
    from tensorspecs.packing import Layout

K = TypeVar("K")
V = TypeVar("V")


class Tree(Container[S]):
    """Describes a TensorDict or a dict that has one entry for each item of `_entries()`.

    The shape of every entry's value starts with the batch shape: any leading dims, followed by
    the shape of the tree.
    """

    device = Static[torch.device | None](as_device, default=None)
    #: Whether each entry is judged by its spec alone, which is what a plan needs.
    _has_independent_entries: ClassVar[bool] = False
    _drops_extras = True
    _transient: ClassVar[tuple[str, ...]] = ("_cached_plan",)
    _cached_plan: CachedPlan | None = None

    @property
    def domain(self) -> str:
        return "composite"

    @overload
    def __getitem__(self, index: BatchIndex) -> Self: ...
    @overload
    def __getitem__(self, index: NestedKey) -> EntrySpec: ...
    def __getitem__(self, index: Any) -> Any:
        return container.look_up(self, index)

    def _known_entries(self) -> dict[str, TensorSpec]:
        """The entries that have a spec, rather than `None`."""
        return {name: spec for name, spec in self._entries().items() if spec is not None}

    def _required_entries(self) -> dict[str, TensorSpec]:
        """The entries that every member has: all but `None` and empty Composites."""
        specs = self._known_entries()
        return {name: spec for name, spec in specs.items() if not spec._describes_nothing()}

    def _check_devices(self) -> None:
        if self.device is None:
            return
        for child in self._children():
            if child.device not in (None, self.device):
                devices = f"{self.device} and {child.device}"
                raise SpecError(f"the parts are on {devices}; bring them together with .to()")

    # The plan

    def _flat_plan(self) -> Plan | None:
        """The tree flattened, if it can be. A tracer may read no cache, and gets none."""
        if is_tracing():
            return None
        cached = self._cached_plan
        if cached is None or not cached.is_current(self):
            if not can_open(self):
                return None
            cached = self.__dict__["_cached_plan"] = CachedPlan(self)
        return cached.plan

    def _divide(self, call: Call, value: Any = MISSING) -> Division:
        """The call divided among the entries. Functions as masks need them all in order."""
        if call.mask is not None and self._is_dependent(call.mask):
            return Division(self, call, value, None)
        return Division(self, call, value, self._flat_plan())

    def layout(self) -> "Layout":
        """Take a snapshot for packed values, on which a call costs the same for any leaves.

        Returns:
            The layout, which later edits of the spec do not reach. Make it once, and keep it.

        Example:
            >>> import tensorspecs as ts
            >>> layout = ts.Composite(move=ts.Categorical(4), aim=ts.Unbounded(2)).layout()
            >>> layout.rand((8,))
            Packed(keys=['move', 'aim'], shape=(8,), device=cpu)
        """
        from tensorspecs.packing.layout import layout_for

        return layout_for(self)

    # Building values

    def _batch_shape(self, shape: ShapeLike | None) -> Shape:
        """The batch size of a sample with the leading dims `shape`."""
        return (*as_sample_shape(shape), *concrete(self.shape))

    def _assemble(
        self, entries: dict[str, Any], batch: Shape, device: torch.device | None = None
    ) -> S:
        """Put the values of the entries into the class that samples have. Nothing is moved.

        Args:
            entries: The values by name. They are not checked.
            batch: The batch shape: any leading dims, followed by the shape of the tree.
            device: Where the values are, if not on the tree's device. If the tree has no device,
                the result has none either.
        """
        if device is None or self.device is None:
            device = self.device
        return self._new_value(entries, batch, device)  # type: ignore[no-any-return]

    def _new_value(self, entries: dict[str, Any], batch: Shape, device: torch.device | None) -> Any:
        """As `_assemble`, but the value gets exactly this `device`, even `None`."""
        return self._wrap(entries, batch, device)

    def _wrap(self, entries: dict[str, Any], batch: Shape, device: torch.device | None) -> Any:
        """`_new_value` for a tree that is known to be valid."""
        return nested.tensordict(entries, batch, device)

    # Masks and fallbacks

    def _split_call(self, call: Call) -> dict[str, Call]:
        """Divide a call among the entries.

        Args:
            call: Its mask is `None` or a mapping over some of the keys. Its fallback is such a
                mapping too, or one value for all entries. The other options pass on unchanged.

        Returns:
            A call for every name in `_entries()`.
        """
        return {**dict.fromkeys(self._entries(), common_share(call)), **self._own_calls(call)}

    def _own_calls(self, call: Call) -> dict[str, Call]:
        """The part of `_split_call` for the entries that have a mask or fallback of their own."""
        masks, fallbacks, common = {}, {}, common_share(call)
        if call.mask is not None:
            masks = self._by_name(self._read_mask(call.mask), "mask")
        if call.fallback is not common.fallback:
            fallbacks = self._by_name(call.fallback, "fallback")
        calls = {}
        for name in {**masks, **fallbacks}:
            mask, fallback = masks.get(name), fallbacks.get(name, common.fallback)
            if mask is not None or fallback is not common.fallback:
                calls[name] = Call(mask, fallback, call.generator, call.reachable)
        return calls

    def _read_mask(self, mask: Any) -> Any:
        """The mask as a mapping, also from Gymnasium's tuple or a vector environment's dict.

        In that dict, `"_a"` flags the rows that have a mask for `"a"`.
        """
        mask = collate(mask)
        if isinstance(mask, tuple) and self._positions():
            names = self._positions()
            if len(mask) != len(names):
                raise SpecError(f"expected a tuple of {len(names)} masks, got {len(mask)}")
            return dict(zip(names, mask, strict=True))
        if type(mask) is not dict:
            return mask
        specs, masks = self._entries(), dict(mask)
        for name in mask:
            if f"_{name}" in mask and name in specs and f"_{name}" not in specs:
                masks[name] = allow_absent(mask[name], masks.pop(f"_{name}"))
        return masks

    def _positions(self) -> list[str]:
        """The names of the entries that Gymnasium knows by their position."""
        return []

    def _by_name(self, option: Any, what: str) -> dict[str, Any]:
        """A mask or fallback as a dict, which may name only entries that have a spec."""
        if option is None:
            return {}
        if not is_tree(option):
            raise SpecError(f"the {what} of a nested spec is a mapping by key, got {option!r:.40}")
        by_name, specs = nested.nest(option), self._entries()
        for name in by_name:
            if specs.get(name) is None:
                raise SpecError(f"the {what} has an entry {name!r}, but the keys are {list(specs)}")
        return by_name

    def _mask_batch(self, mask: Any) -> Shape:
        calls, specs = self._own_calls(Call(mask)), self._entries()

        def leading_dims(name: str, call: Call) -> Shape:
            spec: Any = specs[name]
            if is_function(call.mask):
                return ()
            return drop_last(spec._mask_batch(call.mask), dims_before_entry(self, name, spec))

        return common_batch(map_entries(calls, leading_dims), "the masks' leading dims")

    def _is_dependent(self, mask: Any) -> bool:
        """Whether the mask has functions that this tree is to evaluate."""
        return mask is not None and self._has_independent_entries and dependent.has_functions(mask)

    # Sampling

    def _draw_entries(self, sample_shape: Shape, call: Call) -> S:
        batch, division = self._batch_shape(sample_shape), self._divide(call)
        division.take_all(batch)
        division.update_rest(lambda e, _, c: draw_child(e.spec, sample_shape, c), sample_shape)
        for step in division.steps:
            x = step.support(step.spec.device).draw((*batch, *step.row), call.generator)
            step.scatter(x, division.values)
        if call.mask is not None and -1 in self.shape:  # the mask gives a dynamic dim its length
            return self._assemble_found(division)
        return division.plan.assemble(self, division.values, batch, MISSING)  # type: ignore[no-any-return]

    def _assemble_found(self, division: Division, device: Any = MISSING, like: Any = None) -> S:
        """A sample with the batch shape that its values show. Empty trees are remade with it."""
        batch, values = division.common_batch(), division.values
        for entry in division.rest:
            if values[entry.index] is not MISSING and entry.spec._describes_nothing():
                values[entry.index] = entry.spec.zero(drop_last(batch, self.ndim))
        return division.plan.assemble(self, values, batch, device, like)  # type: ignore[no-any-return]

    def zero(self, shape: ShapeLike | None = None) -> S:
        entries = map_entries(self._entries(), lambda _, spec: spec.zero(shape))
        return self._assemble(entries, self._batch_shape(shape))

    def one(self, shape: ShapeLike | None = None) -> S:
        entries = map_entries(self._entries(), lambda _, spec: spec.one(shape))
        return self._assemble(entries, self._batch_shape(shape))

    # Membership

    def _describes_nothing(self) -> bool:
        entries = self._known_entries().values()
        return all(spec._describes_nothing() for spec in entries) and not has_new_rules(self)

    def _entry_batch(self, name: str, spec: TensorSpec, value: Any) -> Shape | None:
        """The batch shape of one entry's value, or `None` if it has no tensor to tell it by."""
        shape = spec._value_shape(value)
        if shape is None:
            return None
        return drop_last(shape, self._inner_ndim(name, spec))

    def _value_shape(self, val: Any) -> Shape | None:
        if not is_tree(val):
            return None
        for name, spec in self._known_entries().items():
            batch = self._entry_batch(name, spec, nested.entry(val, name))
            if batch is not None:
                return batch
        return tuple(val.shape) if nested.is_batched_tree(val) else None

    def is_in(self, val: Any, mask: Any = None) -> bool:
        division = self._divide_tensors(val, mask)
        return super().is_in(val, mask) if division is None else self._is_all_in(division)

    def _is_all_in(self, division: Division) -> bool:
        """`is_in` for a value of which steps have taken a part."""
        if division.device != HOST:  # where each look at a value would wait
            return division.device.type == "meta" or bool(self._rows_in(division, 0))
        for step in division.steps:
            support = step.support(HOST)
            if not (support.allows_all or support.contains(step.gather(division.values))):
                return False
        return not (division.rest and any_occurs(self._inspect_rest(division, False)))

    def valid(self, val: Any, mask: Any = None, batch_dims: int | None = None) -> Tensor:
        division = self._divide_tensors(val, mask)
        rows = None if division is None else self._valid_in(division, batch_dims)
        return super().valid(val, mask, batch_dims) if rows is None else rows

    def _valid_in(self, division: Division, batch_dims: int | None) -> Tensor | None:
        """`_rows_in`, unless the batch dims would reach into the leaves."""
        dims = len(division.batch) - len(self.shape) if batch_dims is None else batch_dims
        return self._rows_in(division, dims) if 0 <= dims <= len(division.batch) else None

    def _divide_tensors(self, val: Any, mask: Any) -> Division | None:
        """A division of a value for `is_in` or `valid`; `None` if no step takes any of it."""
        if type(val) is not dict and not is_tree(val):
            return None
        division = self._divide(NO_OPTIONS if mask is None else Call(mask), val)
        division.take_tensors()
        return division if division.steps else None

    def _rows_in(self, division: Division, batch_dims: int) -> Tensor:
        """`valid` for a value of which steps have taken a part."""
        device, rows = division.device, None
        if division.rest:
            findings = self._inspect_rest(division, False)
            if any(map(fails_every_row, findings)):
                return self._valid_rows(findings, division.value, batch_dims)
            for finding in findings:
                allowed = ~finding.rows(batch_dims, device)
                rows = allowed if rows is None else rows & allowed
        for step in division.steps:
            support = step.support(device)
            if support.allows_all:
                continue
            x = step.gather(division.values)
            # On the host, to find that all rows are members takes a third of the time.
            if not (device == HOST and support.quick_test is not None and support.contains(x)):
                allowed = support.holds(x, batch_dims)
                rows = allowed if rows is None else rows & allowed
        shape = division.batch[:batch_dims]
        if rows is None:
            return torch.ones(size=shape, dtype=torch.bool, device=device)
        return rows if rows.shape == shape else rows.expand(shape).clone()

    def _inspect(self, val: Any, mask: Any, strict: bool) -> list[Finding]:
        if not is_tree(val):
            self._own_calls(Call(mask))  # a bad mask is an error, whatever the value
            return [Finding(Fault(None, f"is a {type(val).__name__}, not a mapping"))]
        # Functions see only values of the right form.
        if self._is_dependent(mask) and any(map(fails_every_row, self._inspect(val, None, False))):
            mask = None
        findings = self._inspect_rest(Division(self, Call(mask), val, None), strict)
        if strict:
            specs, fault = self._entries(), Fault(None, "is not in the spec")
            extra = [str(name) for name in nested.names_of(val) if name not in specs]
            findings += [Finding(fault, key=(name,), code="extra key") for name in extra]
        return findings

    def _inspect_rest(self, division: Division, strict: bool) -> list[Finding]:
        """The findings of the entries that no step has taken."""
        batches = [division.batch] if division.steps else []

        def inspect(entry: Entry, value: Any, call: Call) -> list[Finding]:
            if value is MISSING:
                is_needed = not entry.spec._describes_nothing()
                return [Finding(Fault(None, "is missing"))] if is_needed else []
            found: list[Finding] = entry.spec._findings(value, call.mask, strict)
            batch = division.batch_of(entry, value)
            if batch is None or any(map(fails_every_row, found)) or entry.spec._describes_nothing():
                return found
            batches.append(batch)
            if same_batch(batch, batches[0]):
                return found
            reason = f"has the batch dims {batch}, but others have {batches[0]}"
            return [*found, Finding(Fault(None, reason), code="dims")]

        by_entry = zip(division.rest, division.map_rest(inspect), strict=True)
        return [finding.under(entry.name) for entry, found in by_entry for finding in found]

    def type_check(self, value: Any, selected_keys: Any = None) -> None:
        """Check only the dtypes of a value's entries.

        Args:
            value: A TensorDict or a dict, or the tensor of the one selected key.
            selected_keys: A name, or a list of keys, to check; by default all. As in TorchRL, one
                that has no spec is skipped.

        Raises:
            TypeError: If an entry has another dtype than its spec.
            KeyError: If an entry is missing.

        Example:
            >>> import tensorspecs as ts
            >>> ts.Composite(move=ts.Categorical(4)).type_check({"move": torch.tensor(1.0)})
            Traceback (most recent call last):
            TypeError: expected torch.int64 for 'move', got torch.float32
        """
        if isinstance(selected_keys, str):
            if isinstance(value, Tensor):
                value = {selected_keys: value}
            selected_keys = [selected_keys]
        specs = self._required_entries()
        if selected_keys is None:
            selected_keys = specs
        for key in selected_keys:
            name, *rest = container.require_key(key)
            if name not in specs:
                continue
            spec, inner = specs[name], require_entry(value, name)
            if rest:
                spec.type_check(inner, [tuple(rest)])
            elif spec.domain == "composite":
                spec.type_check(inner)
            else:
                spec.type_check(inner, name)  # for its message

    # Converting

    @overload
    def project(self, val: Batch, mask: Any = None, fallback: Any = None) -> Batch: ...
    @overload  # a dict of arrays or numbers comes back as one of tensors
    def project(
        self, val: dict[K, Any], mask: Any = None, fallback: Any = None
    ) -> dict[K, Any]: ...
    @overload
    def project(self, val: V, mask: Any = None, fallback: Any = None) -> V: ...
    def project(self, val: Any, mask: Any = None, fallback: Any = None) -> Any:
        division = self._divide(Call(mask, fallback), val) if is_tree(val) else None
        if division is None or not division.can_write():
            return super().project(val, mask, fallback)
        _project_entries(division)
        division.plan.write(division.values, division.holders)  # type: ignore[arg-type]
        return val

    def _projection(self, val: Any, mask: Any, fallback: Any) -> dict[str, Any]:
        nested.require_tree(val)
        division = self._divide(Call(mask, fallback), val)
        _project_entries(division)
        return division.plan.nest(division.values)  # type: ignore[no-any-return]

    def _has_unprojected_rules(self) -> bool:
        plan = self._flat_plan()
        if plan is None:
            return super()._has_unprojected_rules()
        return any(entry.spec._has_unprojected_rules() for entry in plan.others)

    def encode(
        self,
        val: Any,
        *,
        ignore_device: bool = False,
        batch_dims: int = 0,
        copy: bool = True,
        extra: str = "error",
    ) -> S:
        """Convert nested arrays, lists or numbers to tensors of the entries' dtypes and shapes.

        Args:
            val: A mapping, which may lack some keys, or a vector environment's array of mappings.
                A Tuple also takes one item for each member, which in a batch holds all its rows.
            ignore_device: Leave the result on the device of the data.
            batch_dims: How many leading dims the data has in front of the spec's shape.
            copy: `False` lets the result share memory with arrays that need no change.
            extra: What to do with a key that has no spec: raise an `"error"`, or `"drop"` it.

        Returns:
            A value of the class that samples have, by default a TensorDict.

        Raises:
            SpecError: If the data has another shape, or a cast would change it.
            KeyError: If a key has no spec, and `extra` is `"error"`.

        Example:
            >>> import tensorspecs as ts
            >>> spec = ts.Composite(move=ts.Categorical(4))
            >>> spec.encode({"move": [2, 3], "info": "x"}, batch_dims=1, extra="drop").to_dict()
            {'move': tensor([2, 3])}
        """
        division = self._divide_data(val, self._flat_plan(), ignore_device, batch_dims, copy, extra)
        return self._assemble_data(division, copy, None if ignore_device else MISSING)

    def _divide_data(
        self,
        val: Any,
        plan: Plan | None,
        ignore_device: bool,
        batch_dims: int,
        copy: bool,
        extra: str,
    ) -> Division:
        """Outside data, of which the rest is encoded. The steps have arrays that need no change."""
        if extra not in ("error", "drop"):
            raise ValueError(f"extra is 'error' or 'drop', got {extra!r:.40}")
        if type(val) is not dict:
            val = self._data_by_name(val, batch_dims)
        division = Division(self, NO_OPTIONS, val, plan)
        if division.holders is None or not division.plan.has_only_keys_of(division.holders):
            division = Division(self, NO_OPTIONS, self._known_data(nested.nest(val), extra), None)
        if ignore_device or division.plan.is_on_host:
            division.take_arrays(batch_dims)

        def encode(entry: Entry, x: Any, _: Call) -> Any:
            if x is MISSING:
                return x
            return container.encode_child(entry.spec, x, ignore_device, batch_dims, extra, copy)

        division.update_rest(encode)
        return division

    def _data_by_name(self, val: Any, batch_dims: int) -> Any:
        """Outside data as a mapping."""
        if is_object_array(val) and (batch_dims or self.shape):
            return self._columns(present_rows(val))
        positions = self._positions()
        if (positions or not self._entries()) and not is_tree(val):
            if batch_dims and type(val) is list and set(map(type, val)) == {tuple}:
                raise SpecError(
                    "a list of tuples may hold rows or columns; give a batch as a tuple with a "
                    "column for each member, as in tuple(zip(*rows))"
                )
            if not nested.is_ordered(val) or len(val) != len(positions):
                raise SpecError(f"expected a tuple of {len(positions)} items, got {val!r:.60}")
            return dict(zip(positions, val, strict=True))
        nested.require_tree(val)
        return val

    def _assemble_data(self, division: Division, copy: bool, device: Any) -> S:
        if copy:
            division.update_each(np.ndarray.copy)
        division.update_each(torch.from_numpy if copy else as_tensor)
        return self._assemble_found(division, device, division.holders or [division.value])

    def _known_data(self, data: dict[str, Any], extra: str) -> dict[str, Any]:
        """The data without the keys that have no spec, or an error if those may not be dropped."""
        specs = self._entries()
        unknown = [name for name in data if specs.get(name) is None]
        if unknown and extra == "error":
            known = list(self._known_entries())
            raise KeyError(f"there is no spec for {unknown[0]!r}, only for {known}")
        return {name: x for name, x in data.items() if name not in unknown} if unknown else data

    def _columns(self, rows: list[Any]) -> dict[str, Any]:
        """The data of each entry, from the data of each row."""
        positions = self._positions()
        if positions and all(nested.is_ordered(row) and len(row) == len(positions) for row in rows):
            return {name: column_of(rows, int(name)) for name in positions}
        if not rows:
            return {name: column_of(rows, name) for name in self._known_entries()}
        if not all(isinstance(row, Mapping) and row.keys() == rows[0].keys() for row in rows):
            raise SpecError(
                f"each row must hold the same entries, but the first is {rows[0]!r:.60}"
            )
        return {name: column_of(rows, name) for name in rows[0]}

    def to_numpy(self, val: Any, safe: bool | None = None, *, copy: bool = True) -> Any:
        if safe:
            self.assert_is_in(val)
        nested.require_tree(val)
        given, arrays = nested.entries_in_place(val), {}
        for name, spec in self._entries().items():  # no two leaves could share any work
            x = nested.entry(val, name) if given is None else given.get(name, MISSING)
            if spec is not None and x is not MISSING:
                try:
                    arrays[name] = child_to_numpy(spec, x, copy, safe)
                except SpecError as error:
                    raise at_key(name, error) from None
        return self._arrange(arrays)

    def _arrange(self, arrays: dict[str, Any]) -> Any:
        """The result of `to_numpy`, given the arrays of the entries."""
        return arrays

    # Counting: the entries are independent, and the last one changes fastest

    def cardinality(self) -> int | float:
        counts = [spec.cardinality() for spec in self._required_entries().values()]
        if not counts or 0 in counts:
            return 0
        if math.inf in counts:
            return math.inf
        if has_new_rules(self):  # a subclass may refuse some combinations
            return nested.length(self.enumerate())
        return math.prod(counts)

    def enumerate(self, use_mask: bool = False) -> S:
        specs = self._required_entries()
        if not specs:
            return self._assemble({}, self._batch_shape(0))
        lists = self._enumerate_each(specs.values(), use_mask, math.prod)
        rows = combinations([nested.length(values) for values in lists], HOST)
        entries = {name: nested.take(lists[i], rows[:, i]) for i, name in enumerate(specs)}
        values = self._assemble(entries, self._batch_shape(len(rows)))
        if has_new_rules(self):
            values = nested.take(values, self.valid(values))
        return values


def project_rest(division: Division) -> None:
    """Replace the values of a division's rest by their projections."""

    def project(entry: Entry, value: Any, call: Call) -> Any:
        if entry.spec._describes_nothing():
            return MISSING if value is MISSING else {}
        if value is MISSING:
            require_entry(division.value, entry.name)
        return project_child(entry.spec, value, call)

    if division.rest:
        division.update_rest(project)
        division.common_batch()  # entries with unlike batch dims are no member


def _project_entries(division: Division) -> None:
    """Replace all values of a division by their projections."""
    division.take_tensors()
    project_rest(division)
    for step in division.steps:
        if step.support(division.device).allows_all:
            continue
        on_host = division.device == HOST
        if not (on_host and isinstance(step, Bundle) and step.clamp_each(division.values)):
            division.update_step(step, _nearest)


def _nearest(step: Step, x: Tensor) -> Tensor:
    return step.support(x.device).nearest(x)


def map_values(specs: dict[str, Any], value: Any, make: Any) -> dict[str, Any]:
    """`make(name, spec, entry)` for each entry of the value that has a spec."""
    given = {name: nested.entry(value, name) for name in specs}
    specs = {name: spec for name, spec in specs.items() if given[name] is not MISSING}
    return map_entries(specs, lambda name, spec: make(name, spec, given[name]))


def common_device(specs: Iterable[Any]) -> torch.device | None:
    """The device of the specs if they have just one. A spec without one stands for its children."""
    pending, devices = list(specs), set()
    for spec in pending:
        if spec.device is None:
            pending += spec._children()
        else:
            devices.add(spec.device)
    return devices.pop() if len(devices) == 1 else None


def sample_shape_of(spec: TensorSpec, value: Any) -> Shape:
    """The leading dims of a value: those in front of the spec's shape."""
    return drop_last(spec._value_shape(value) or (), spec.ndim)
