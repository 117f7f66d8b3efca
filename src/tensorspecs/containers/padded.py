"""The base class of Sequence, Graph and OneOf: dense entries in which only some slots count."""

import math
from abc import abstractmethod
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor

from tensorspecs.containers.container import (
    descendants,
    detach_entry,
    draw_child,
    project_child,
)
from tensorspecs.containers.slots import blend, collate, move
from tensorspecs.containers.tree import Tree, common_device
from tensorspecs.core import nested
from tensorspecs.core.arrays import as_tensor, is_object_array, present_rows
from tensorspecs.core.call import Call
from tensorspecs.core.devices import HOST, DeviceLike, as_device
from tensorspecs.core.errors import SpecError, map_entries
from tensorspecs.core.fields import Static
from tensorspecs.core.leaf import Leaf
from tensorspecs.core.masks import PartlyWithin, Within, as_mask, is_function
from tensorspecs.core.nested import entry, is_tree, require_entry, take
from tensorspecs.core.printing import kind_of
from tensorspecs.core.report import Fault, Finding
from tensorspecs.core.shapes import Shape, ShapeLike, align, ends_with
from tensorspecs.core.spec import TensorSpec
from tensorspecs.core.versions import default_device
from tensorspecs.kinds import Unbounded
from tensorspecs.supports.comparisons import range_faults

if TYPE_CHECKING:
    from tensordict import TensorDictBase

#: The dtype and shape of a count. Its range depends on the value, so each kind checks that itself.
COUNT = Unbounded((), HOST, torch.int64)
#: A number of slots for each entry that has a dim of slots.
Widths = dict[str, int]


class PaddedTree(Tree):
    """A tree in which the spec of an entry describes one slot, whatever the shape of the tree.

    The *items* are the entries that the user's specs describe. The *controls*, such as a length or
    an index, are int64 entries that the kind adds. They say which slots are *live*. The other
    slots are padding: zero when sampled, and ignored when checked or projected.
    """

    device = Static[torch.device](as_device)
    #: The entries that have a dim of slots, with the width of a sample if there is no limit.
    _default_widths: ClassVar[Widths] = {}
    _drops_extras = False
    _control_names: ClassVar[tuple[str, ...]]
    #: The controls that are drawn and projected under a mask. The others refuse one.
    _masked_controls: ClassVar[tuple[str, ...]] = ()

    def _declare_on(self, device: DeviceLike | None, items: list[Any], **fields: Any) -> None:
        """Declare a spec of shape `()` on `device`, by default the device of its items."""
        shared = common_device(item for item in items if isinstance(item, TensorSpec))
        self._declare({"shape": (), "device": shared or default_device(), **fields})
        if device is not None:
            self._become(self.to(device, copy=True))

    def _validate(self) -> None:
        self._check_devices()
        for spec in descendants(self):
            if -1 in spec.shape:
                raise SpecError(
                    f"the parts of a {kind_of(self)} need fixed shapes, got {tuple(spec.shape)}; "
                    "describe a dim that varies with a Sequence"
                )

    # The hooks of Sequence, Graph and OneOf

    def _max_counts(self) -> dict[str, int | None]:
        """The most live slots in each entry that has a dim of slots; `None` for no limit."""
        return {}

    @abstractmethod
    def _draw_controls(self, batch: Shape, calls: dict[str, Call]) -> dict[str, Tensor]:
        """Random controls, given each entry's share of the call."""

    @abstractmethod
    def _live_from(self, controls: Any, widths: Widths) -> dict[str, Tensor]:
        """`_live_slots`, given only the controls and the widths of a value."""

    def _control_findings(self, val: Any, widths: Widths) -> list[Finding]:
        """The rules for the controls beyond their specs, for a value of the right structure."""
        return []

    def _nearest_controls(self, controls: dict[str, Tensor], widths: Widths) -> dict[str, Tensor]:
        """The nearest controls that obey `_control_findings`."""
        return controls

    @abstractmethod
    def _encode_each(self, rows: list[Any]) -> dict[str, Any]:
        """The entries for one or more values as Gymnasium writes them, along a first dim."""

    @abstractmethod
    def _decode_one(self, val: Any, safe: bool | None) -> Any:
        """One value as Gymnasium writes it."""

    # Structure

    def _item_specs(self) -> dict[str, TensorSpec]:
        """The specs that the user gave, by the name of their entry: all but the controls."""
        return {n: s for n, s in self._known_entries().items() if n not in self._control_names}

    def _live_slots(self, value: Any) -> dict[str, Tensor]:
        """Which slots of a value count.

        Args:
            value: A value with all entries. If its dims are not the spec's, that is a `SpecError`.

        Returns:
            Bools for each entry that can hold padding, with the batch shape followed by the
            entry's dim of slots if it has one.
        """
        nested.require_tree(value)
        for name in self._control_names:
            if not isinstance(entry(value, name), Tensor):
                raise SpecError(f"the value has no tensor {name!r}; encode makes one")
        return self._live_from(value, self._value_widths(value))

    def _get(self, name: str) -> Any:
        spec = super()._get(name)
        # Many specs share the specs of the controls.
        return detach_entry(spec.clone()) if name in self._control_names else spec

    def _inner_ndim(self, name: str, spec: TensorSpec) -> int:
        return spec.ndim + int(name in self._default_widths)

    def _sample_widths(self) -> Widths:
        """How many slots each entry has in a sample."""
        limits = {name: limit for name, limit in self._max_counts().items() if limit is not None}
        return {**self._default_widths, **limits}

    def _capacity(self, name: str, widths: Widths) -> int:
        """The most slots of an entry that may be live in a value of these widths."""
        limit = self._max_counts()[name]
        return widths[name] if limit is None else min(widths[name], limit)

    def _slots_shape(self, name: str, batch: Shape) -> Shape:
        """The dims that an entry of a sample has before those of its spec."""
        if name in self._default_widths:
            return (*batch, self._sample_widths()[name])
        return batch

    def _value_widths(self, val: Any) -> Widths:
        """How many slots each entry of a value has; a `SpecError` if it lacks the spec's dims."""
        widths, batches = self._sample_widths(), []
        for name, spec in self._known_entries().items():
            shape = spec._value_shape(entry(val, name))
            if shape is None:
                continue
            batch_dims = len(shape) - self._inner_ndim(name, spec)
            if batch_dims < 0 or not ends_with(shape[:batch_dims], self.shape):
                raise SpecError(f"has {name} of shape {tuple(shape)}, which lacks the spec's dims")
            batches.append(tuple(shape[:batch_dims]))
            if name in widths:
                widths[name] = shape[batch_dims]
        # Sizes are compared, not put in a set: hashing one makes torch.compile specialise on it.
        if any(batch != batches[0] for batch in batches):
            raise SpecError(f"has entries with the different batch dims {sorted(set(batches))}")
        return widths

    def _elements(self) -> int:
        batch, specs = self._batch_shape(None), self._known_entries()
        return sum(math.prod(self._slots_shape(n, batch)) * specs[n]._elements() for n in specs)

    def _own_calls(self, call: Call) -> dict[str, Call]:
        calls = super()._own_calls(call)
        for name in self._control_names:
            if name in calls and calls[name].mask is not None and name not in self._masked_controls:
                items = list(self._item_specs())
                raise SpecError(f"a {kind_of(self)} takes no mask for {name!r}, only for {items}")
        return calls

    # Values

    def _draw_entries(self, sample_shape: Shape, call: Call) -> Any:
        batch, calls = self._batch_shape(sample_shape), self._split_call(call)
        controls = self._draw_controls(batch, calls)
        live = self._live_from(controls, self._sample_widths())

        def draw(name: str, spec: TensorSpec) -> Any:
            if name in controls:
                return controls[name]
            item_call = ignoring_padding(spec, calls[name], live[name])
            return blend(live[name], draw_child(spec, live[name].shape, item_call))

        return self._assemble(map_entries(self._entries(), draw), batch)

    def zero(self, shape: ShapeLike | None = None) -> "TensorDictBase":
        return self._filled(0, self._batch_shape(shape))

    def one(self, shape: ShapeLike | None = None) -> "TensorDictBase":
        return self._filled(1, self._batch_shape(shape))

    def _filled(self, number: int, batch: Shape) -> "TensorDictBase":
        """A value of zeros or of ones."""

        def fill(name: str, spec: TensorSpec) -> Any:
            slots = self._slots_shape(name, batch)
            if name in self._control_names:  # their specs are shared, and name the CPU
                size = (*slots, *spec.shape)
                return torch.full(size, number, dtype=spec.dtype, device=self.device)
            return spec.one(slots) if number else spec.zero(slots)

        return self._assemble(move(map_entries(self._entries(), fill), self.device), batch)

    def _inspect(self, val: Any, mask: Any, strict: bool) -> list[Finding]:
        findings = super()._inspect(val, mask, strict)
        structural = [found for found in findings if found.is_structural()]
        if any(not found.key or found.key[0] in self._control_names for found in structural):
            return structural  # without the controls, padding cannot be told from data
        try:
            widths = self._value_widths(val)
        except SpecError as error:
            return structural or [Finding(Fault(None, str(error)), code="dims")]
        live = self._live_from(val, widths)
        in_live_slots = []
        for found in findings + self._control_findings(val, widths):
            flags, bad = live.get(found.key[0]), found.fault.bad
            if flags is None or bad is None:
                in_live_slots.append(found)
            # An entry with a structural fault may lack the dims of the slots.
            elif not structural or bad.shape[: flags.ndim] == flags.shape:
                in_live_slots.append(found.only_where(flags))
        return in_live_slots

    def _projection(self, val: Any, mask: Any, fallback: Any) -> dict[str, Any]:
        nested.require_tree(val)
        val = _with_tensors(self, val)
        calls, specs = self._split_call(Call(mask, fallback)), self._known_entries()

        def project(name: str, spec: TensorSpec) -> Any:
            return project_child(spec, require_entry(val, name), calls[name])

        controls = map_entries({name: specs[name] for name in self._control_names}, project)
        try:
            widths = self._value_widths(val)
        except SpecError as error:
            raise SpecError(f"the value {error}") from None
        controls = self._nearest_controls(controls, widths)
        live = self._live_from(controls, widths)
        for name, spec in self._item_specs().items():
            calls[name] = ignoring_padding(spec, calls[name], live[name])
        entries = {**map_entries(self._item_specs(), project), **controls}
        for name in entries:
            if name in live:
                entries[name] = blend(live[name], entries[name], entry(val, name))
        return {name: entries[name] for name in specs}

    def encode(  # type: ignore[override]
        self, val: Any, *, ignore_device: bool = False, batch_dims: int = 0, copy: bool = True
    ) -> "TensorDictBase":
        """Convert a value of Gymnasium's Sequence, Graph or OneOf space to padded tensors.

        Args:
            val: A tuple of items, a `GraphInstance`, or a pair of an index and a value. A batch is
                a tuple of those. A value that has the form of a sample is only copied.
            ignore_device: Leave the result on the device of the data.
            batch_dims: How many leading dims the data has in front of the spec's shape.
            copy: `False` lets such a value share its memory with the result.

        Returns:
            A TensorDict with the keys of a sample.

        Raises:
            SpecError: If there are too many items, or one does not fit its spec.

        Example:
            >>> import tensorspecs as ts
            >>> spec = ts.Sequence(ts.Categorical(9), max_len=3)
            >>> batch = spec.encode([(7, 8), (5,)], batch_dims=1)
            >>> batch["items"].tolist(), batch["length"].tolist()
            ([[7, 8, 0], [5, 0, 0]], [2, 1])
        """
        if ignore_device:
            return self.to(nested.device_of(val) or HOST).encode(
                val, batch_dims=batch_dims, copy=copy
            )
        if self._has_sample_form(val):
            moved = move(val, self.device, copy)
            if isinstance(moved, dict):
                return self._assemble(moved, self._value_shape(val) or ())
            return moved
        encoded = self._encode_rows(val, batch_dims + self.ndim)
        if not ends_with(encoded.shape, self.shape):
            raise SpecError(f"a batch of shape {tuple(encoded.shape)} is not {tuple(self.shape)}")
        return encoded

    def _has_sample_form(self, val: Any) -> bool:
        """Whether a value has the keys, dtypes and shapes of a sample, be it a member or not."""
        if not is_tree(val) or set(nested.names_of(val)) != set(self._entries()):
            return False
        return not any(found.is_structural() for found in self._inspect(val, None, False))

    def _encode_rows(self, data: Any, ndim: int) -> Any:
        if not ndim:
            return self._assemble(move(take(self._encode_each([data]), 0), self.device), ())
        if is_object_array(data):
            data = present_rows(data)
        if not isinstance(data, (list, tuple)) or hasattr(data, "edge_links"):
            raise SpecError(f"a batch of a {kind_of(self)} is a tuple of values, got {data!r:.40}")
        if not data:
            return self._filled(0, (0,) * ndim)
        if ndim == 1:
            return self._assemble(move(self._encode_each(list(data)), self.device), (len(data),))
        rows = [self._encode_rows(row, ndim - 1) for row in data]
        if len({row.shape for row in rows}) > 1:
            raise SpecError("the rows of a batch differ in length")
        return collate(rows)

    def to_numpy(self, val: Any, safe: bool | None = None, *, copy: bool = True) -> Any:
        """Convert a value to one of Gymnasium's Sequence, Graph or OneOf space, without padding.

        Args:
            val: A value in the form of a sample, with any leading dims.
            safe: Raise an `AssertionError` if the value is no member.
            copy: Has no effect, as the result is always new.

        Returns:
            What `encode` takes. A batch gives nested tuples.

        Example:
            >>> import tensorspecs as ts
            >>> spec = ts.Sequence(ts.Categorical(9), max_len=4, stack=True)
            >>> spec.to_numpy({"items": torch.tensor([7, 8, 0, 0]), "length": torch.tensor(2)})
            array([7, 8])
        """
        if safe:
            self.assert_is_in(val)
        nested.require_tree(val)
        entries = {name: require_entry(val, name) for name in self._entries()}
        val = nested.plain(move(entries, HOST))  # one transfer, and dicts, which index quickly
        return self._decode_rows(val, self._value_shape(val) or (), safe)

    def _decode_rows(self, val: Any, batch: Shape, safe: bool | None) -> Any:
        if not batch:
            return self._decode_one(val, safe)
        return tuple(self._decode_rows(take(val, i), batch[1:], safe) for i in range(batch[0]))

    def _repeat_over_shape(self, column: Tensor) -> Tensor:
        """A column of an enumeration, with the spec's dims inserted behind its first dim."""
        count, *rest = column.shape
        column = column.view(count, *[1] * self.ndim, *rest).to(self.device)
        return column.expand(*self._batch_shape(count), *rest).contiguous()


def ignoring_padding(spec: TensorSpec, call: Call, live: Tensor) -> Call:
    """The call with a mask that allows everything in padding, so that no row there is empty."""

    def relax(spec: Any, mask: Any) -> Any:
        if mask is None or spec is None:
            return mask
        if is_function(mask):
            return lambda earlier: relax(spec, mask(earlier))
        if isinstance(mask, Within):
            return PartlyWithin(mask.low, mask.high, align(live, live.ndim + spec._mask_ndim))
        mask = spec._read_mask(mask)
        if not is_tree(mask):
            return as_mask(mask).to(live.device) | ~align(live, live.ndim + spec._mask_ndim)
        if isinstance(spec, PaddedTree):
            return mask
        return {name: relax(spec._entries().get(name), x) for name, x in nested.nest(mask).items()}

    return Call(relax(spec, call.mask), call.fallback, call.generator, call.reachable)


def _with_tensors(spec: TensorSpec | None, value: Any) -> Any:
    """The value with tensors in place of the arrays, lists and numbers that stand for them."""
    if isinstance(spec, Leaf):
        return as_tensor(value)
    if spec is None or not isinstance(value, dict):
        return value
    specs = spec._entries()
    return {name: _with_tensors(specs.get(name), inner) for name, inner in value.items()}


def check_limit(name: str, limit: int | None) -> None:
    """Raise unless a field such as `max_len` is `None`, or a count that int64 can hold."""
    if limit is not None and not 0 <= limit < 2**63:
        raise SpecError(f"{name} counts items, so it cannot be {limit}")


def count_findings(val: Any, name: str, capacity: int) -> list[Finding]:
    """The rule that the entry `name` lies from zero to `capacity`."""
    count = entry(val, name)
    return [Finding(fault, count, (name,)) for fault in range_faults(count, 0, capacity)]
