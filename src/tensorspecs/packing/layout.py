"""A snapshot of a tree, whose calls take and give packed values."""

import weakref
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Generator, Tensor
from torch.compiler import is_compiling

from tensorspecs.containers.bundles import Entry
from tensorspecs.containers.container import draw_child, fails_every_row
from tensorspecs.containers.plan import Plan
from tensorspecs.containers.tree import Tree, project_rest
from tensorspecs.containers.walk import entry_of
from tensorspecs.core import nested
from tensorspecs.core.call import NO_OPTIONS, Call
from tensorspecs.core.devices import HOST
from tensorspecs.core.errors import SpecError, at_key, dotted, require_format
from tensorspecs.core.leaf import Leaf
from tensorspecs.core.nested import MISSING
from tensorspecs.core.report import Report
from tensorspecs.core.shapes import ShapeLike, as_sample_shape, ends_with
from tensorspecs.core.tracing import is_tracing
from tensorspecs.interop.torchrl import from_torchrl
from tensorspecs.packing.packed import PICKLE_VERSION, Packed
from tensorspecs.packing.policy import PackedCodec
from tensorspecs.packing.tables import PackedDivision, Parts, copy_of


class Layout:
    """What `spec.layout()` gives: a snapshot of a Composite or a Tuple, for packed values.

    Its methods answer as the spec's do, but work on a whole table at once. They take dicts and
    TensorDicts too, and refuse a packed value of any other spec. `ts.distribution`, `ts.nn.Head`,
    `ts.nn.Normalize` and the functions of features take a layout in place of a spec.

    Args:
        spec: Internal: a copy that nothing else holds. Call `spec.layout()`.
        plan: Internal: its entries.

    Example:
        >>> import tensorspecs as ts
        >>> layout = ts.Composite(move=ts.Categorical(4), aim=ts.Bounded(-1, 1, (2,))).layout()
        >>> batch = layout.rand((8,))
        >>> layout.is_in(batch), layout.to_features(batch).shape
        (True, torch.Size([8, 6]))
    """

    def __init__(self, spec: Tree, plan: Plan) -> None:
        self._spec, self._arrangement = spec, Parts(plan)
        tables = self._arrangement.tables
        self._dtypes = [table.dtype for table in tables]
        devices = {table.members[0].spec.device for table in tables}
        self._device: torch.device = next(iter(devices), HOST)
        #: Whether a call can work on the tables. If not, it reads a packed value as a mapping.
        self._has_steps = plan.shape == spec.shape and len(devices) == 1
        #: Other layouts whose specs have been found equal to this one's.
        self._equals: weakref.WeakSet[Layout] = weakref.WeakSet()
        self._own_codec = PackedCodec(self, len(spec.shape))
        #: For each inner node, its layout, and the slot and the columns of each of its parts.
        self._branches = {i: self._branch(i) for i in range(1, len(plan.nodes))}

    def _branch(self, place: int) -> tuple["Layout", list[tuple[int, slice | None]]]:
        """Columns follow the order of the keys, so those of an inner tree are one range."""
        plan = self._arrangement.plan
        node = plan.nodes[place]
        inner_plan = Plan(node.spec, True, plan.shape) if node.row else node.spec._flat_plan()
        inner = Layout(node.spec, inner_plan)
        depth = len(node.key)
        first = next(entry.index for entry in plan.entries if entry.key[:depth] == node.key)
        places: Any = self._arrangement.places
        sources: list[tuple[int, slice | None]] = []
        for table in inner._arrangement.tables:
            slot, columns = places[first + table.members[0].index]
            sources.append((slot, slice(columns.start, columns.start + table.row[0])))
        return inner, sources + [places[first + entry.index] for entry in inner._arrangement.own]

    @property
    def spec(self) -> Any:
        """A copy of the spec, as it was when the layout was made."""
        return self._spec.clone()

    def __repr__(self) -> str:
        return f"{self._spec!r}.layout()"

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (PICKLE_VERSION, self._spec)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Layout":
        return self

    def _codec(self, batch_dims: int | None) -> PackedCodec:
        """What serves the functions of features and distributions."""
        if batch_dims is None and not is_tracing():  # a tracer gets no flat plan
            return self._own_codec
        return PackedCodec(self, len(self._spec.shape) if batch_dims is None else batch_dims)

    # Which way a value takes

    def _has_parts_of(self, x: Any) -> bool:
        """Whether a value is packed as this layout packs. One of another spec is refused."""
        if type(x) is not Packed:
            return False
        other = x.layout
        if other is self:
            return True
        # Compiled code cannot compare specs. It judges any value by this one, as it does a dict.
        if not (is_compiling() or other in self._equals):
            if not _is_cast_of(self._spec.to(HOST), other._spec.to(HOST)):
                raise SpecError(
                    "the value is packed in the layout of another spec; "
                    "to read it by its keys, pass value.to_dict()"
                )
            self._equals.add(other)
        return self._arrangement.signature == other._arrangement.signature

    def _takes_steps(self, mask: Any = None) -> bool:
        """Whether a call can work on whole tables. A tracer sees each leaf, as for any tree."""
        if not self._has_steps or is_tracing():
            return False
        return mask is None or not self._spec._is_dependent(mask)

    def _fits(self, x: Any, mask: Any = None, may_be_scaled: bool = False) -> bool:
        """Whether a call can work on this value's tables. If not, the spec reads it by its keys."""
        if not (self._has_parts_of(x) and self._takes_steps(mask)):
            return False
        for part, dtype in zip(x._parts, self._dtypes, strict=False):
            if part.dtype is not dtype and not may_be_scaled:
                return False
        return not self._spec.shape or ends_with(x.shape, self._spec.shape)

    def _divide(self, x: Packed, mask: Any = None, fallback: Any = None) -> PackedDivision:
        call = NO_OPTIONS if mask is None and fallback is None else Call(mask, fallback)
        return PackedDivision(self._spec, self._arrangement, call, x.shape, x)

    # Making packed values

    def pack(self, value: Any, *, extra: str = "error") -> Packed:
        """Copy a value's tensors into tables. Gradients flow through.

        Args:
            value: A dict, a TensorDict or a tensorclass with every key, behind any leading dims.
            extra: What to do with a key that has no spec: raise an `"error"`, or `"drop"` it.

        Returns:
            The packed value. Its numbers are not checked; `is_in` does that.

        Raises:
            SpecError: If an entry is missing, or has another dtype or shape than its spec.
            KeyError: If a key has no spec, and `extra` is `"error"`.

        Example:
            >>> import tensorspecs as ts
            >>> ts.Composite(move=ts.Categorical(4)).layout().pack({"move": torch.arange(3)}).shape
            torch.Size([3])
        """
        if extra not in ("error", "drop"):
            raise ValueError(f"extra is 'error' or 'drop', got {extra!r:.40}")
        self._has_parts_of(value)
        packed = self._packed(value, extra, checks_forms=True)
        if not ends_with(packed.shape, self._spec.shape):
            shapes = f"{tuple(packed.shape)}, which do not end in {tuple(self._spec.shape)}"
            raise SpecError(f"the value has the batch dims {shapes}")
        return packed

    def _packed(self, value: Any, extra: str = "error", checks_forms: bool = False) -> Packed:
        """`pack` for any batch dims and, unless it checks forms, for scaled values too."""
        arrangement = self._arrangement
        values = [MISSING] * len(arrangement.plan.entries)
        self._read(value, 0, extra, values)
        if checks_forms:
            for entry in arrangement.plan.entries:
                try:
                    self._require_form(entry, values[entry.index])
                except SpecError as error:
                    raise at_key(entry.key, error) from None
        return Packed(self, arrangement.join(values, arrangement.batch_of(values)))

    def _read(self, tree: Any, place: int, extra: str, values: list[Any]) -> None:
        """Put the values of the entries below a node into the list."""
        nodes = self._arrangement.plan.nodes
        nested.require_tree(tree)
        given, places = nested.nest(tree), nodes[place].places
        for name in given:
            if name not in places and extra == "error":
                key = dotted((*nodes[place].key, str(name)))
                raise KeyError(f"there is no spec for {key}, only for {list(places)}")
        for name, inner in places.items():
            try:
                if isinstance(inner, Entry):
                    values[inner.index] = entry_of(given, name, inner.spec)
                else:
                    self._read(entry_of(given, name, nodes[inner].spec), inner, extra, values)
            except SpecError as error:
                raise at_key(name, error) from None

    def _require_form(self, entry: Entry, value: Any) -> None:
        """Refuse what could not be told from a sample once it has been copied."""
        spec = entry.spec
        if not isinstance(spec, Leaf):
            for finding in filter(fails_every_row, spec._findings(value, None, False)):
                raise SpecError(str(next(iter(finding.violations()))))
        elif not isinstance(value, Tensor):
            raise SpecError(f"expected a tensor, got a {type(value).__name__}; encode converts it")
        elif value.dtype is not spec.dtype:
            raise SpecError(f"expected {spec.dtype}, got {value.dtype}")

    def encode(self, data: Any, *, batch_dims: int = 0, extra: str = "error") -> Packed:
        """Convert nested arrays, lists or numbers, with one copy to the device for each table.

        Args:
            data: As for the spec's `encode`, but with every key.
            batch_dims: How many leading dims the data has in front of the spec's shape.
            extra: What to do with a key that has no spec: raise an `"error"`, or `"drop"` it.

        Returns:
            A packed copy, on the spec's device.

        Example:
            >>> import tensorspecs as ts
            >>> layout = ts.Composite(move=ts.Categorical(4)).layout()
            >>> layout.encode({"move": [2, 3]}, batch_dims=1)["move"]
            tensor([2, 3])
        """
        spec, arrangement = self._spec, self._arrangement
        if not self._takes_steps():
            return self.pack(spec.encode(data, batch_dims=batch_dims, extra=extra))
        division = spec._divide_data(data, arrangement.plan, True, batch_dims, False, extra)
        if division.plan is not arrangement.plan:  # a key was missing or has been dropped
            return self._on_own_devices(self.pack(spec._assemble_data(division, False, None)))
        values = division.values
        if division.rest:
            values = [torch.tensor(x) if type(x) is np.ndarray else x for x in values]
        return self._on_own_devices(Packed(self, arrangement.join(values, division.common_batch())))

    def _on_own_devices(self, x: Packed) -> Packed:
        """A value with each part where its specs are."""
        arrangement, parts = self._arrangement, x._parts
        if self._device != HOST or not parts[0].is_cpu:
            for table in arrangement.tables:
                parts[table.slot] = parts[table.slot].to(self._device)
        for slot, entry in enumerate(arrangement.own, len(arrangement.tables)):
            if entry.spec.device is not None:
                parts[slot] = parts[slot].to(entry.spec.device)
        return x

    def rand(
        self,
        shape: ShapeLike | None = None,
        mask: Any = None,
        generator: Generator | None = None,
        fallback: Any = None,
    ) -> Packed:
        """Draw random members.

        Args:
            shape: The leading dims.
            mask: What is allowed in this call, by key.
            generator: The source of randomness.
            fallback: The value for a row of a mask that allows nothing.

        Returns:
            Packed members, distributed as those of the spec's `rand`.

        Example:
            >>> import tensorspecs as ts
            >>> layout = ts.Composite(move=ts.Categorical(2)).layout()
            >>> layout.rand((3,), mask={"move": [False, True]})["move"]
            tensor([1, 1, 1])
        """
        spec, arrangement = self._spec, self._arrangement
        if not self._takes_steps(mask):
            return self._packed(spec.rand(shape, **Call(mask, fallback, generator).options()))
        sample_shape = spec._sample_shape(shape, mask)
        batch = (*sample_shape, *spec.shape)
        parts = [table.draw(batch, self._device, generator) for table in arrangement.tables]
        if arrangement.own or mask is not None or fallback is not None:
            rest = PackedDivision(spec, arrangement, Call(mask, fallback, generator), batch)
            rest.update_rest(lambda e, _, c: draw_child(e.spec, sample_shape, c), sample_shape)
            parts = arrangement.completed(parts, rest)
        return Packed(self, parts)

    def zero(self, shape: ShapeLike | None = None) -> Packed:
        """Make zeros, such as the store of a replay buffer.

        Args:
            shape: The leading dims.

        Returns:
            A packed value, which need not be a member.

        Example:
            >>> import tensorspecs as ts
            >>> ts.Composite(move=ts.Categorical(4)).layout().zero((10_000,)).shape
            torch.Size([10000])
        """
        leading = as_sample_shape(shape)
        row = self._packed(self._spec.zero())
        return row._map(lambda part, _: copy_of(part.expand((*leading, *part.shape))))

    # Calls on values

    def is_in(self, x: Any, mask: Any = None) -> bool:
        """Tell whether every row is a member, with one wait for the device.

        Args:
            x: The value.
            mask: What is allowed in this call, by key.

        Returns:
            What the spec's `is_in` gives.

        Example:
            >>> import tensorspecs as ts
            >>> layout = ts.Composite(move=ts.Categorical(4)).layout()
            >>> layout.is_in(layout.encode({"move": 4}))
            False
        """
        if not self._fits(x, mask):
            return self._spec.is_in(x, **Call(mask).options())
        return self._spec._is_all_in(self._divide(x, mask))

    def valid(self, x: Any, mask: Any = None, batch_dims: int | None = None) -> Tensor:
        """Tell which rows are members, without waiting for the device.

        Args:
            x: The value.
            mask: What is allowed in this call, by key.
            batch_dims: How many dims the result has; by default the leading dims.

        Returns:
            What the spec's `valid` gives.

        Example:
            >>> import tensorspecs as ts
            >>> layout = ts.Composite(move=ts.Categorical(4)).layout()
            >>> layout.valid(layout.encode({"move": [3, 4]}, batch_dims=1))
            tensor([ True, False])
        """
        rows = None
        if self._fits(x, mask):
            rows = self._spec._valid_in(self._divide(x, mask), batch_dims)
        return self._spec.valid(x, mask, batch_dims) if rows is None else rows

    def check(self, x: Any, mask: Any = None, strict: bool = False) -> Report:
        """Say what is wrong with a value, by key and index.

        Args:
            x: The value.
            mask: What is allowed in this call, by key.
            strict: Also report NaN and infinity where the spec allows them.

        Returns:
            What the spec's `check` gives.

        Example:
            >>> import tensorspecs as ts
            >>> layout = ts.Composite(move=ts.Categorical(4)).layout()
            >>> layout.check(layout.encode({"move": 4})).ok
            False
        """
        self._has_parts_of(x)
        return self._spec.check(x, mask, strict)

    def project(self, x: Any, mask: Any = None, fallback: Any = None) -> Packed:
        """Find the nearest member.

        Args:
            x: The value, which is left as it is.
            mask: What is allowed in this call, by key.
            fallback: The value for a row of a mask that allows nothing.

        Returns:
            What the spec's `project` gives, in new tables.

        Example:
            >>> import tensorspecs as ts
            >>> layout = ts.Composite(move=ts.Categorical(4)).layout()
            >>> layout.project(layout.encode({"move": 9}))["move"]
            tensor(3)
        """
        if not self._fits(x, mask):
            options = Call(mask, fallback).options()
            return self._packed(self._spec.project(nested.shallow_copy(x), **options))
        arrangement, parts = self._arrangement, []
        for table, part in zip(arrangement.tables, x._parts, strict=False):
            nearest = table.support(part.device).nearest(part)
            parts.append(part.clone() if nearest is part else nearest)
        if arrangement.own or mask is not None or fallback is not None:
            rest = self._divide(x, mask, fallback)
            project_rest(rest)
            parts = arrangement.completed(parts, rest)
        return Packed(self, parts)

    def to_features(
        self, x: Any, dtype: torch.dtype | None = None, *, unit: bool = False
    ) -> Tensor:
        """Make one float vector for each row.

        Args:
            x: The value, which may have been scaled or normalised.
            dtype: That of the features; by default torch's.
            unit: Scale a value of the spec by its bounds, as `ts.to_features` does.

        Returns:
            What `ts.to_features` gives for the spec.

        Example:
            >>> import tensorspecs as ts
            >>> layout = ts.Composite(move=ts.Categorical(2), aim=ts.Unbounded(1)).layout()
            >>> layout.to_features(layout.encode({"move": 1, "aim": [5.0]}))
            tensor([0., 1., 5.])
        """
        return self._own_codec.features_of(x, dtype, unit)

    def to_unit(self, x: Any) -> Packed:
        """Scale each element that has two finite bounds to -1 and 1.

        Args:
            x: The value.

        Returns:
            What `ts.to_unit` gives for the spec, in new tables.

        Example:
            >>> import tensorspecs as ts
            >>> layout = ts.Composite(aim=ts.Bounded(0, 10, (2,))).layout()
            >>> layout.to_unit(layout.encode({"aim": [0.0, 7.5]}))["aim"]
            tensor([-1.0000,  0.5000])
        """
        return self._own_codec.to_unit(x)

    def to_numpy(self, x: Any) -> Any:
        """Convert a value to what an environment takes.

        Args:
            x: The value.

        Returns:
            What the spec's `to_numpy` gives.

        Example:
            >>> import tensorspecs as ts
            >>> layout = ts.Tuple([ts.Categorical(4)]).layout()
            >>> layout.to_numpy(layout.zero((2,)))
            (array([0, 0]),)
        """
        return x.numpy() if self._has_parts_of(x) else self._spec.to_numpy(x)


def _is_cast_of(spec: Tree, other: Tree) -> bool:
    """Whether a spec equals another, or what the cast of a model makes of that."""
    for cast in (other.clone, other.half, other.bfloat16, other.float, other.double):
        with suppress(SpecError):
            if spec == cast():
                return True
    return False


def layout_for(spec: Tree) -> Layout:
    """The layout of a copy of the spec."""
    if not (spec._has_independent_entries and spec._known_entries()):
        raise SpecError("only a Composite or a Tuple with entries has a layout; put this into one")
    copy = spec.clone()
    return Layout(copy, copy._flat_plan() or Plan(copy))


def _restore(version: object, spec: Any) -> Layout:
    require_format("layout", version, PICKLE_VERSION)
    tree: Any = from_torchrl(spec)  # the TorchRL switch pickles specs as TorchRL's
    return layout_for(tree)


torch.serialization.add_safe_globals([_restore])
