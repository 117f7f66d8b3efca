"""The base class of the kinds whose values have named entries, each with a spec of its own."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor

from tensorspecs.containers import container, dependent, shortcuts
from tensorspecs.containers.container import Container, S, dims_before_entry, fails_every_row
from tensorspecs.containers.plan import Plan, can_open
from tensorspecs.core import nested
from tensorspecs.core.arrays import column_of, is_object_array, present_rows
from tensorspecs.core.call import Call
from tensorspecs.core.devices import HOST, as_device
from tensorspecs.core.errors import SpecError, at_key, map_entries
from tensorspecs.core.fields import Static
from tensorspecs.core.masks import allow_absent, collate, is_function
from tensorspecs.core.nested import MISSING, entry, is_tree, require_entry
from tensorspecs.core.overrides import has_new_rules
from tensorspecs.core.report import Fault, Finding
from tensorspecs.core.shapes import Shape, ShapeLike, as_sample_shape, common_batch, concrete
from tensorspecs.core.spec import TensorSpec
from tensorspecs.core.tracing import is_tracing
from tensorspecs.supports.counting import combinations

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
    #: A copy starts with its original's plan, which is outdated there but a head start.
    _cached_plan: Plan | None = None

    @property
    def domain(self) -> str:
        return "composite"

    def __getitem__(self, index: Any) -> Any:
        return container.look_up(self, index)

    def _known_entries(self) -> dict[str, TensorSpec]:
        """The entries that have a spec, rather than `None`."""
        return {name: spec for name, spec in self._entries().items() if spec is not None}

    def _check_devices(self) -> None:
        for child in self._children():
            if self.device is not None and child.device not in (None, self.device):
                devices = f"{self.device} and {child.device}"
                raise SpecError(f"the parts are on {devices}; bring them together with .to()")

    # The plan

    def _current_plan(self) -> Plan | None:
        """The tree flattened, if it can be. Tracers get the plain code, which reads no cache."""
        if is_tracing():
            return None
        plan = self._cached_plan
        try:
            if plan is None or not plan.is_current(self):
                if not can_open(self):
                    return None
                plan = self.__dict__["_cached_plan"] = Plan(self, plan)
        except (ValueError, TypeError):  # an edit is at fault, and the plain code will say which
            return None
        return plan if plan.is_usable else None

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
        """A value that is labelled with exactly this device."""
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
        if call.mask is None and call.fallback is None:
            return dict.fromkeys(self._entries(), call)
        masks = self._by_name(self._read_mask(call.mask), "mask")
        fallbacks = dict.fromkeys(self._entries(), call.fallback)
        if call.fallback is not None and is_tree(call.fallback):
            fallbacks = self._by_name(call.fallback, "fallback")
        return {
            name: Call(masks.get(name), fallbacks.get(name), call.generator, call.reachable)
            for name in self._entries()
        }

    def _read_mask(self, mask: Any) -> Any:
        """Also takes a vector environment's dict, where `"_a"` flags the rows that have `"a"`."""
        mask = collate(mask)
        if self._positions() and isinstance(mask, tuple):
            names = self._positions()
            if len(mask) != len(names):
                raise SpecError(f"expected a tuple of {len(names)} masks, got {len(mask)}")
            return dict(zip(names, mask, strict=True))
        if type(mask) is not dict:
            return mask
        specs, masks = self._entries(), dict(mask)
        for name in specs:
            if f"_{name}" in mask and name in mask and f"_{name}" not in specs:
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
        calls = self._split_call(Call(mask))

        def leading_dims(name: str, spec: TensorSpec) -> Shape:
            if calls[name].mask is None or is_function(calls[name].mask):
                return ()
            dims = spec._mask_batch(calls[name].mask)
            return drop_last(dims, dims_before_entry(self, name, spec))

        return common_batch(map_entries(self._entries(), leading_dims), "the masks' leading dims")

    def _is_dependent(self, calls: dict[str, Call]) -> bool:
        """Whether the masks have functions that this tree is to evaluate."""
        masks = tuple([call.mask for call in calls.values() if call.mask is not None])
        return self._has_independent_entries and dependent.has_functions(masks)

    def _leading_dims(self, val: Any) -> Shape:
        """The dims of a value in front of those of the tree."""
        return drop_last(self._value_shape(val) or (), self.ndim)

    # Sampling

    def _draw_entries(self, sample_shape: Shape, call: Call) -> S:
        if call.mask is None and (call.fallback is None or not is_tree(call.fallback)):
            sample: S | None = self._shortcut(shortcuts.sample, self, sample_shape, call)
            if sample is not None:
                return sample
        calls = self._split_call(call)
        specs = self._known_entries()

        def draw(name: str, spec: TensorSpec, call: Call) -> Any:
            return spec._draw_for(sample_shape, call)

        if self._is_dependent(calls):
            entries = dependent.map_in_order(specs, calls, sample_shape, draw)
        else:
            entries = map_entries(specs, lambda name, spec: draw(name, spec, calls[name]))
        if call.mask is not None and -1 in self.shape:  # the mask gives a dynamic dim its length
            return self._assemble(*self._infer_batch(entries))
        return self._assemble(entries, self._batch_shape(sample_shape))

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
        """The batch shape that the value of one entry shows, if it shows any."""
        shape = spec._value_shape(value)
        if shape is None:
            return None
        return drop_last(shape, self._inner_ndim(name, spec))

    def _value_shape(self, val: Any) -> Shape | None:
        if not is_tree(val):
            return None
        for name, spec in self._known_entries().items():
            batch = self._entry_batch(name, spec, entry(val, name))
            if batch is not None:
                return batch
        return tuple(val.shape) if nested.is_batched_tree(val) else None

    def is_in(self, val: Any, mask: Any = None) -> bool:
        answer = self._shortcut(shortcuts.is_in, val) if mask is None else None
        return super().is_in(val, mask) if answer is None else answer

    def valid(self, val: Any, mask: Any = None, batch_dims: int | None = None) -> Tensor:
        rows = self._shortcut(shortcuts.valid, val, batch_dims) if mask is None else None
        return super().valid(val, mask, batch_dims) if rows is None else rows

    def _inspect(self, val: Any, mask: Any, strict: bool) -> list[Finding]:
        calls = self._split_call(Call(mask))
        if not is_tree(val):
            return [Finding(Fault(None, f"is a {type(val).__name__}, not a mapping"))]
        batches: list[Shape] = []

        def inspect(name: str, spec: TensorSpec, call: Call) -> list[Finding]:
            value = entry(val, name)
            if value is MISSING:
                return [] if spec._describes_nothing() else [Finding(Fault(None, "is missing"))]
            found = spec._findings(value, call.mask, strict)
            batch = self._entry_batch(name, spec, value)
            if batch is None or any(map(fails_every_row, found)):
                return found
            batches.append(batch)
            if _same_batch(batch, batches[0]):
                return found
            reason = f"has the batch dims {tuple(batch)}, but others have {tuple(batches[0])}"
            return [*found, Finding(Fault(None, reason))]

        specs = self._known_entries()
        if not self._is_dependent(calls):
            by_name = map_entries(specs, lambda name, spec: inspect(name, spec, calls[name]))
        elif any(map(fails_every_row, self._inspect(val, None, False))):
            return self._inspect(val, None, strict)  # no function is shown such a value
        else:
            by_name = dependent.map_in_order(specs, calls, self._leading_dims(val), inspect, val)
        findings = [finding.under(name) for name in by_name for finding in by_name[name]]
        if strict:
            extra = [str(name) for name in nested.names_of(val) if name not in calls]
            findings += [Finding(Fault(None, "is not in the spec"), key=(name,)) for name in extra]
        return findings

    def type_check(self, value: Any, selected_keys: Any = None) -> None:
        """Raise a `TypeError` unless the entries have the dtypes of their specs.

        Args:
            value: A nested value, or the tensor of the one selected key.
            selected_keys: The name or the names of the entries to check, by default all.
        """
        if isinstance(selected_keys, str):
            if isinstance(value, Tensor):
                value = {selected_keys: value}
            selected_keys = [selected_keys]
        for name, spec in self._known_entries().items():
            if selected_keys is None or name in selected_keys:
                # A leaf takes a name for its message, but a tree would take it as a selection.
                spec.type_check(require_entry(value, name), None if spec._entries() else name)

    # Converting

    def project(self, val: V, mask: Any = None, fallback: Any = None) -> V:
        is_usual = mask is None and (fallback is None or not is_tree(fallback))
        if is_usual and self._shortcut(shortcuts.project, val, fallback):
            return val
        return super().project(val, mask, fallback)  # type: ignore[no-any-return]

    def _projection(self, val: Any, mask: Any, fallback: Any) -> dict[str, Any]:
        nested.require_tree(val)
        calls = self._split_call(Call(mask, fallback))
        specs = _required_entries(self)

        def project(name: str, spec: TensorSpec, call: Call) -> Any:
            return spec._projected(require_entry(val, name), call)

        if self._is_dependent(calls):
            return dependent.map_in_order(specs, calls, self._leading_dims(val), project)
        return map_entries(specs, lambda name, spec: project(name, spec, calls[name]))

    def encode(
        self, val: Any, *, ignore_device: bool = False, batch_dims: int = 0, extra: str = "error"
    ) -> S:
        """Outside data in the form of a sample. Data that would change is refused.

        Args:
            val: A mapping, or a vector environment's array of them.
            ignore_device: Leave the result where the data is.
            batch_dims: How many leading dims the data has in front of the spec's own.
            extra: Whether an entry without a spec is an `"error"`, or is to `"drop"` out.
        """
        if extra not in ("error", "drop"):
            raise ValueError(f"extra is 'error' or 'drop', got {extra!r:.40}")
        if is_object_array(val) and (batch_dims or self.shape):
            val = self._columns(present_rows(val))
        encoded: S | None = self._shortcut(shortcuts.encode, self, val, ignore_device, batch_dims)
        if encoded is not None:
            return encoded
        nested.require_tree(val)
        specs, entries = self._entries(), {}
        unbatched = not batch_dims and -1 not in self.shape
        for name, data in nested.nest(val).items():
            spec = specs.get(name)
            if spec is None and extra == "drop":
                continue
            if spec is None:
                known = list(self._known_entries())
                raise KeyError(f"there is no spec for {name!r}, only for {known}")
            try:
                x = container.encode_child(spec, data, ignore_device, batch_dims, extra)
            except SpecError as error:
                raise at_key(name, error) from None
            unbatched = unbatched and type(x) is Tensor and x.ndim == len(spec.shape)
            entries[name] = x
        batch: Shape = self.shape
        if not unbatched:
            entries, batch = self._infer_batch(entries)
        device = None if ignore_device else self.device
        return self._new_value(entries, batch, device)  # type: ignore[no-any-return]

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

    def _infer_batch(self, entries: dict[str, Any]) -> tuple[dict[str, Any], Shape]:
        """The entries and their batch shape. Empty trees show none, and are rebuilt to fit."""
        specs = self._known_entries()
        empty = [name for name in entries if specs[name]._describes_nothing()]
        batches = {}
        for name, value in entries.items():
            shown = self._entry_batch(name, specs[name], value)
            if shown is not None and name not in empty:
                batches[name] = tuple(shown)
        batch = next(iter(batches.values()), concrete(self.shape))
        if not all(_same_batch(other, batch) for other in batches.values()):
            raise SpecError(f"the entries differ in their batch dims: {batches}")
        rebuilt = {name: specs[name].zero(drop_last(batch, self.ndim)) for name in empty}
        return entries | rebuilt, batch

    def to_numpy(self, val: Any, safe: bool | None = None) -> Any:
        if safe:
            self.assert_is_in(val)
        arrays = self._shortcut(shortcuts.to_numpy, val)
        if arrays is not None:
            return arrays
        nested.require_tree(val)
        return self._arrange(map_values(self._entries(), val, lambda _, spec, x: spec.to_numpy(x)))

    def _arrange(self, arrays: dict[str, Any]) -> Any:
        """What `to_numpy` makes of the entries' arrays."""
        return arrays


def map_values(specs: dict[str, Any], value: Any, make: Any) -> dict[str, Any]:
    """`make(name, spec, entry)` for each entry of the value that has a spec."""
    given = {name: entry(value, name) for name in specs}
    specs = {name: spec for name, spec in specs.items() if given[name] is not MISSING}
    return map_entries(specs, lambda name, spec: make(name, spec, given[name]))


def _required_entries(tree: Tree[Any]) -> dict[str, TensorSpec]:
    """The entries that every member of the tree has."""
    return {n: spec for n, spec in tree._known_entries().items() if not spec._describes_nothing()}


def count_combinations(tree: Tree[Any]) -> int | float:
    """The cardinality of a tree whose entries are independent of each other."""
    counts = [spec.cardinality() for spec in _required_entries(tree).values()]
    if not counts or 0 in counts:
        return 0
    if math.inf in counts:
        return math.inf
    return nested.length(tree.enumerate()) if has_new_rules(tree) else math.prod(counts)


def list_combinations(tree: Tree[S], use_mask: bool) -> S:
    """The values of a tree whose entries are independent, with the last one changing fastest."""
    specs = _required_entries(tree)
    if not specs:
        return tree._assemble({}, tree._batch_shape(0))
    lists = tree._enumerate_each(specs.values(), use_mask, math.prod)
    rows = combinations([nested.length(values) for values in lists], HOST)
    entries = {name: nested.take(lists[i], rows[:, i]) for i, name in enumerate(specs)}
    values = tree._assemble(entries, tree._batch_shape(len(rows)))
    return nested.take(values, tree.valid(values)) if has_new_rules(tree) else values


def common_device(specs: Iterable[Any]) -> torch.device | None:
    """The device of the specs if they have just one. A spec without one stands for its children."""
    pending, devices = list(specs), set()
    for spec in pending:
        if spec.device is None:
            pending += spec._children()
        else:
            devices.add(spec.device)
    return devices.pop() if len(devices) == 1 else None


def drop_last(shape: Shape, ndim: int) -> Shape:
    """The shape without its last `ndim` dims, or without any dim if it has fewer."""
    return shape[: max(len(shape) - ndim, 0)]


def _same_batch(a: Shape, b: Shape) -> bool:
    """Whether two batch shapes agree. A ragged dim, of size -1, agrees with any size."""
    if a == b:
        return True
    return len(a) == len(b) and all(x == y or -1 in (x, y) for x, y in zip(a, b, strict=True))
