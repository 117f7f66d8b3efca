"""The base class of the kinds whose values have named entries, each with a spec of its own."""

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Self, TypeVar, overload

import torch
from torch import Tensor

from tensorspecs.containers import container, dependent, shortcuts
from tensorspecs.containers.container import (
    Container,
    NestedKey,
    S,
    child_to_numpy,
    dims_before_entry,
    draw_child,
    fails_every_row,
    project_child,
)
from tensorspecs.containers.plan import Plan, can_open
from tensorspecs.containers.type_hints import Batch, BatchIndex, Entry
from tensorspecs.core import nested
from tensorspecs.core.arrays import column_of, is_object_array, present_rows
from tensorspecs.core.call import Call
from tensorspecs.core.devices import as_device
from tensorspecs.core.errors import SpecError, at_key, map_entries
from tensorspecs.core.fields import Static
from tensorspecs.core.masks import allow_absent, collate, is_function
from tensorspecs.core.nested import MISSING, entry, is_tree, require_entry
from tensorspecs.core.overrides import has_new_rules
from tensorspecs.core.report import Fault, Finding
from tensorspecs.core.shapes import Shape, ShapeLike, as_sample_shape, common_batch, concrete
from tensorspecs.core.spec import TensorSpec
from tensorspecs.core.tracing import is_tracing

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
    #: A copy inherits this plan. It is outdated there, but makes the copy's plan quicker to build.
    _cached_plan: Plan | None = None

    @property
    def domain(self) -> str:
        return "composite"

    @overload
    def __getitem__(self, index: BatchIndex) -> Self: ...
    @overload
    def __getitem__(self, index: NestedKey) -> Entry: ...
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

    def _current_plan(self) -> Plan | None:
        """The tree flattened, if it can be. Tracers get the plain code, which reads no cache."""
        if is_tracing():
            return None
        plan = self._cached_plan
        try:
            if plan is None or not plan.watch.is_current(self):
                if not can_open(self):
                    return None
                plan = self.__dict__["_cached_plan"] = Plan(self, plan)
        except (ValueError, TypeError):  # after an invalid edit, which the plain code reports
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
        """The mask as a mapping, also from Gymnasium's tuple or a vector environment's dict.

        In that dict, `"_a"` flags the rows that have a mask for `"a"`.
        """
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

    # Sampling

    def _draw_entries(self, sample_shape: Shape, call: Call) -> S:
        if call.mask is None and (call.fallback is None or not is_tree(call.fallback)):
            sample: S | None = self._shortcut(shortcuts.sample, self, sample_shape, call)
            if sample is not None:
                return sample
        calls = self._split_call(call)
        specs = self._known_entries()
        if self._is_dependent(calls):
            entries = dependent.map_in_order(
                specs, calls, sample_shape, lambda _, spec, c: draw_child(spec, sample_shape, c)
            )
        else:
            entries = map_entries(specs, lambda n, spec: draw_child(spec, sample_shape, calls[n]))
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
        """The batch shape of one entry's value, or `None` if it has no tensor to tell it by."""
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
            return [*found, Finding(Fault(None, reason), code="dims")]

        specs = self._known_entries()
        if not self._is_dependent(calls):
            by_name = map_entries(specs, lambda name, spec: inspect(name, spec, calls[name]))
        elif any(map(fails_every_row, self._inspect(val, None, False))):
            return self._inspect(val, None, strict)  # functions see only values of the right form
        else:
            by_name = dependent.map_in_order(specs, calls, sample_shape_of(self, val), inspect, val)
        findings = [finding.under(name) for name in by_name for finding in by_name[name]]
        if strict:
            extra = [str(name) for name in nested.names_of(val) if name not in calls]
            fault = Fault(None, "is not in the spec")
            findings += [Finding(fault, key=(name,), code="extra key") for name in extra]
        return findings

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
        is_unmasked = mask is None and (fallback is None or not is_tree(fallback))
        if is_unmasked and self._shortcut(shortcuts.project, val, fallback):
            return val
        return super().project(val, mask, fallback)

    def _projection(self, val: Any, mask: Any, fallback: Any) -> dict[str, Any]:
        nested.require_tree(val)
        calls = self._split_call(Call(mask, fallback))
        specs = self._required_entries()

        def project(name: str, spec: TensorSpec, call: Call) -> Any:
            return project_child(spec, require_entry(val, name), call)

        if self._is_dependent(calls):
            entries = dependent.map_in_order(specs, calls, sample_shape_of(self, val), project)
        else:
            entries = map_entries(specs, lambda name, spec: project(name, spec, calls[name]))
        return self._infer_batch(entries)[0]  # which refuses entries with unlike batch dims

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
        if extra not in ("error", "drop"):
            raise ValueError(f"extra is 'error' or 'drop', got {extra!r:.40}")
        if is_object_array(val) and (batch_dims or self.shape):
            val = self._columns(present_rows(val))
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
                x = container.encode_child(spec, data, ignore_device, batch_dims, extra, copy)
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
        """The entries and their common batch shape. Empty trees are rebuilt with that shape."""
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

    def to_numpy(self, val: Any, safe: bool | None = None, *, copy: bool = True) -> Any:
        if safe:
            self.assert_is_in(val)
        nested.require_tree(val)
        arrays = map_values(self._entries(), val, lambda _, spec, x: child_to_numpy(spec, x, copy))
        return self._arrange(arrays)

    def _arrange(self, arrays: dict[str, Any]) -> Any:
        """The result of `to_numpy`, given the arrays of the entries."""
        return arrays


def map_values(specs: dict[str, Any], value: Any, make: Any) -> dict[str, Any]:
    """`make(name, spec, entry)` for each entry of the value that has a spec."""
    given = {name: entry(value, name) for name in specs}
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


def drop_last(shape: Shape, ndim: int) -> Shape:
    """The shape without its last `ndim` dims, or without any dim if it has fewer."""
    return shape[: max(len(shape) - ndim, 0)]


def _same_batch(a: Shape, b: Shape) -> bool:
    """Whether two batch shapes agree. A ragged dim, of size -1, agrees with any size."""
    if a == b:
        return True
    return len(a) == len(b) and all(x == y or -1 in (x, y) for x, y in zip(a, b, strict=True))
