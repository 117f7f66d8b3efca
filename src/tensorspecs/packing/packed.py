"""A value of a tree as a mapping of views into a few tables."""

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils._pytree import SequenceKey, register_pytree_node

from tensorspecs.containers.bundles import Entry
from tensorspecs.containers.container import as_key, child_to_numpy
from tensorspecs.core import nested
from tensorspecs.core.arrays import as_tensor, exactly
from tensorspecs.core.devices import HOST, DeviceLike, as_device
from tensorspecs.core.errors import DimError, Key, SpecError, at_key, dotted, require_format
from tensorspecs.core.indexing import ALL
from tensorspecs.core.leaf import Leaf
from tensorspecs.core.shapes import ShapeLike, expands_to
from tensorspecs.core.tracing import is_readable, is_tracing
from tensorspecs.packing.tables import copy_of

if TYPE_CHECKING:
    from tensordict import TensorDictBase

    from tensorspecs.packing.layout import Layout

#: The form in which a packed value and its layout are pickled.
PICKLE_VERSION = 1


class Packed(Mapping[str, Any]):
    """A value of a `Layout`, which makes it: a mapping of views into a few tables.

    A key gives a leaf's view, or a packed value for an inner tree. Any other index selects from the
    batch dims, as for a tensor. Assigning to either copies into the tables. `torch.stack` and
    `torch.cat` join packed values, and every call that takes a dict takes one.

    Args:
        layout: The layout, which is also an attribute, and has the spec.
        parts: Internal: the tables. Call `layout.pack` or `layout.encode`.

    Example:
        >>> import tensorspecs as ts
        >>> layout = ts.Composite(move=ts.Categorical(4), aim=ts.Bounded(0, 1, (2,))).layout()
        >>> store = layout.zero((1000,))
        >>> store[:2] = layout.encode({"move": [3, 1], "aim": [[0, 1], [1, 0]]}, batch_dims=1)
        >>> store[torch.tensor([1, 0])]["move"]
        tensor([1, 3])
    """

    #: Whether it was indexed or reshaped out of another, whose non-tensor data it cannot reach.
    _is_derived = False

    def __init__(self, layout: "Layout", parts: list[Any]) -> None:
        self.layout, self._parts = layout, parts

    @property
    def shape(self) -> torch.Size:
        """The batch dims: any leading dims, followed by those of the spec."""
        shape: torch.Size = self._parts[0].shape
        return shape[: len(shape) - self.layout._arrangement.row_ndims[0]]

    @property
    def device(self) -> torch.device:
        """The device of the first tensor."""
        first = self._parts[0]
        return first.device if isinstance(first, Tensor) else nested.device_of(self._parts) or HOST

    def __iter__(self) -> Iterator[str]:
        return iter(self.layout._arrangement.plan.nodes[0].places)

    def __len__(self) -> int:
        """The number of keys, as for a dict."""
        return len(self.layout._arrangement.plan.nodes[0].places)

    def __contains__(self, key: object) -> bool:
        return as_key(key) is not None and super().__contains__(key)

    def __repr__(self) -> str:
        return f"Packed(keys={list(self)}, shape={tuple(self.shape)}, device={self.device})"

    # Reading and writing

    def __getitem__(self, index: Any) -> Any:
        key = as_key(index)
        if key is None:
            return self._derive(partial(_select, index))
        found, rest = self._find(key)
        if isinstance(found, Packed):
            return found
        value = self.layout._arrangement.value_of(self._parts, found)
        if rest:
            return value[rest]
        return _saved_alone(value) if isinstance(value, Tensor) else value

    def _find(self, key: Key) -> tuple["Entry | Packed", Key]:
        """What a key leads to, and the names that are left for within that entry."""
        nodes, node = self.layout._arrangement.plan.nodes, 0
        for depth, name in enumerate(key):
            place = nodes[node].places.get(name)
            if place is None:
                holder, names = dotted(key[:depth]) or "the value", list(nodes[node].places)
                raise KeyError(f"{holder} has no entry {name!r}; its keys are {names}")
            if isinstance(place, Entry):
                if depth + 1 < len(key) and isinstance(place.spec, Leaf):
                    raise KeyError(f"{dotted(place.key)} is a leaf, so it has no entries")
                return place, key[depth + 1 :]
            node = place
        layout, sources = self.layout._branches[node]
        parts = [
            self._parts[slot] if columns is None else self._parts[slot][..., columns]
            for slot, columns in sources
        ]
        inner = Packed(layout, parts)
        inner._is_derived = self._is_derived
        return inner, ()

    def __setitem__(self, index: Any, value: Any) -> None:
        key = as_key(index)
        if key is None:
            self._write_rows(index, value)
            return
        found, rest = self._find(key)
        try:
            if isinstance(found, Packed):
                found._write_rows(..., value)
            elif isinstance(found.spec, Leaf) or rest:
                _write_leaf(self[key], value, len(self.shape))
            else:
                arrangement = self.layout._arrangement
                self._require_writable([found])
                self.layout._require_form(found, value)
                source = arrangement.own_part(found, value, self.shape)
                self._parts[arrangement.places[found.index][0]].update_(source)
        except SpecError as error:
            raise at_key(key, error) from None

    def _write_rows(self, index: Any, value: Any) -> None:
        layout = self.layout
        self._require_writable(layout._arrangement.own)
        if not layout._has_parts_of(value):
            value = layout._packed(value, "error", checks_forms=True)
        _require_same_forms([self, value])
        pairs = zip(self._parts, value._parts, layout._arrangement.row_ndims, strict=True)
        for part, source, row_ndim in pairs:
            if source.device != part.device:
                source = source.to(part.device)
            part[_of_batch(index, row_ndim)] = (
                source if isinstance(part, Tensor) else copy_of(source)
            )

    def _require_writable(self, entries: list[Entry]) -> None:
        if self._is_derived and not self.layout._arrangement.with_payloads.isdisjoint(entries):
            raise SpecError(
                "non-tensor data cannot be written through some rows of a packed value; "
                "write them in one step, as in store[i, j] = rows, or clone() them first"
            )

    def __getitems__(self, indices: Any) -> Any:
        """A DataLoader asks for this. It would take the number of keys for that of the rows."""
        raise TypeError("a packed value is no dataset; draw batches as in store[indices]")

    # Copies

    def _map(self, change: Callable[[Any, int], Any]) -> "Packed":
        """The value with `change(part, row_ndim)` in place of each part."""
        row_ndims = self.layout._arrangement.row_ndims
        pairs = zip(self._parts, row_ndims, strict=True)
        return Packed(self.layout, [change(part, row_ndim) for part, row_ndim in pairs])

    def _derive(self, select: Callable[[Any, int], Any]) -> "Packed":
        """`_map` for a selection of rows. Non-tensor data is copied, as writes go into it."""
        rows, arrangement = self._map(select), self.layout._arrangement
        rows._is_derived = True
        for entry in arrangement.with_payloads:
            slot = arrangement.places[entry.index][0]
            rows._parts[slot] = copy_of(rows._parts[slot])
        return rows

    def to(self, device: DeviceLike, *, non_blocking: bool = False) -> "Packed":
        """Move the value, with one copy for each table.

        Args:
            device: Where to.
            non_blocking: As for a tensor.

        Returns:
            A value of the same layout, which serves on any device.

        Example:
            >>> import tensorspecs as ts
            >>> ts.Composite(move=ts.Categorical(4)).layout().rand().to("meta").device
            device(type='meta')
        """
        device = as_device(device)
        return self._map(lambda part, _: part.to(device, non_blocking=non_blocking))

    def clone(self) -> "Packed":
        """Copy the value.

        Returns:
            A value with tables of its own.

        Example:
            >>> import tensorspecs as ts
            >>> store = ts.Composite(move=ts.Categorical(4)).layout().zero((8,))
            >>> kept = store[0].clone()
            >>> store["move"] = 3
            >>> kept["move"]
            tensor(0)
        """
        return self._map(lambda part, _: copy_of(part))

    def detach(self) -> "Packed":
        """Leave the graph of gradients.

        Returns:
            A value that shares the tables' memory, and has no gradient.

        Example:
            >>> import tensorspecs as ts
            >>> layout = ts.Composite(aim=ts.Unbounded(2)).layout()
            >>> layout.pack({"aim": torch.ones(2, requires_grad=True)}).detach()["aim"]
            tensor([1., 1.])
        """
        return self._map(lambda part, _: part.detach())

    def reshape(self, *shape: ShapeLike) -> "Packed":
        """Give the batch dims another shape.

        Args:
            *shape: The sizes, of which one may be -1.

        Returns:
            The value, which shares its memory where a tensor's would.

        Example:
            >>> import tensorspecs as ts
            >>> ts.Composite(move=ts.Categorical(4)).layout().zero((128, 8)).reshape(-1).shape
            torch.Size([1024])
        """
        sizes: Any = shape[0] if len(shape) == 1 else shape
        batch = torch.empty(self.shape, device="meta").reshape(sizes).shape
        return self._derive(lambda part, dims: part.reshape(batch + part.shape[part.ndim - dims :]))

    def _copies(self) -> list[Any]:
        """A copy of each entry's value."""
        arrangement = self.layout._arrangement
        return [copy_of(arrangement.value_of(self._parts, e)) for e in arrangement.plan.entries]

    def to_dict(self) -> dict[str, Any]:
        """Unpack the value.

        Returns:
            Nested dicts of contiguous copies.

        Example:
            >>> import tensorspecs as ts
            >>> ts.Composite({("arm", "grip"): ts.Categorical(2)}).layout().zero().to_dict()
            {'arm': {'grip': tensor(0)}}
        """
        values = [nested.plain(x) for x in self._copies()]
        return self.layout._arrangement.plan.nest(values)  # type: ignore[no-any-return]

    def to_tensordict(self) -> "TensorDictBase":
        """Unpack the value.

        Returns:
            A TensorDict of contiguous copies.

        Example:
            >>> import tensorspecs as ts
            >>> ts.Composite(move=ts.Categorical(4)).layout().zero((8,)).to_tensordict().shape
            torch.Size([8])
        """
        batch = self.shape
        return self.layout._arrangement.plan.nest(
            self._copies(), lambda node, entries: nested.tensordict(entries, batch + node.row, None)
        )

    def numpy(self) -> Any:
        """Convert the value to what an environment takes, with one wait for each table.

        Returns:
            What the spec's `to_numpy` gives: nested dicts and tuples of copies.

        Example:
            >>> import tensorspecs as ts
            >>> ts.Composite(move=ts.OneHot(4)).layout().encode({"move": [2]}, batch_dims=1).numpy()
            {'move': array([2])}
        """
        arrangement, parts = self.layout._arrangement, self._parts
        if self.device != HOST:
            parts = self.to(HOST)._parts
        spec, plan = self.layout._spec, arrangement.plan
        if not plan.is_flat:  # a subclass may have a `to_numpy` of its own
            return spec.to_numpy(Packed(self.layout, parts))
        values, rest = [nested.MISSING] * len(plan.entries), list(arrangement.own)
        for table, part in zip(arrangement.tables, parts, strict=False):
            arrays = table.arrays(part)
            if arrays is None:
                rest += table.members
            for leaf, array in zip(table.members, arrays or (), strict=False):
                values[leaf.index] = array
        for entry in rest:
            try:
                values[entry.index] = child_to_numpy(entry.spec, arrangement.value_of(parts, entry))
            except SpecError as error:
                raise at_key(entry.key, error) from None
        return plan.nest(values, lambda node, x: (node.spec if node.key else spec)._arrange(x))

    def __reduce__(self) -> tuple[Any, ...]:
        """Leaf by leaf, so that a file depends on no arrangement, and has only these rows."""
        # A TensorDict would keep its device even if `map_location` moved its tensors.
        values = [
            x if isinstance(x, Tensor) else x.clear_device_() for x in self.detach()._copies()
        ]
        entries = self.layout._arrangement.plan.nest(values)
        return _restore, (PICKLE_VERSION, self.layout, entries)

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is not torch.stack and func is not torch.cat:
            return NotImplemented
        return _combine(func, *args, **(kwargs or {}))


def _of_batch(index: Any, row_ndim: int) -> tuple[Any, ...]:
    """An index that cannot reach a part's last dims, not even with an ellipsis."""
    return *(index if isinstance(index, tuple) else (index,)), *[ALL] * row_ndim


def _select(index: Any, part: Any, row_ndim: int) -> Any:
    is_vector = isinstance(index, Tensor) and index.ndim == 1 and index.dtype is torch.int64
    if is_vector and is_readable(index) and is_readable(part) and part.ndim > row_ndim:
        try:
            return part.index_select(0, index)  # several times quicker
        except IndexError:  # which it raises for a negative index too
            pass
    return part[_of_batch(index, row_ndim)]


def _write_leaf(target: Tensor, value: Any, batch_ndim: int) -> None:
    """Copy into a leaf. Only the batch dims broadcast, and a number."""
    x = value if isinstance(value, Tensor) else exactly(as_tensor(value), target.dtype)
    if x.dtype is not target.dtype:
        raise SpecError(f"expected {target.dtype}, got {x.dtype}")
    row = target.shape[batch_ndim:]
    has_row = isinstance(value, (int, float)) or x.shape[max(x.ndim - len(row), 0) :] == row
    if not (has_row and expands_to(x.shape, target.shape)):
        raise SpecError(f"expected the shape {tuple(target.shape)}, got {tuple(x.shape)}")
    target.copy_(x)


def _combine(join: Callable[..., Any], tensors: Sequence[Any], dim: int = 0) -> Packed:
    """`torch.stack` or `torch.cat`."""
    first = tensors[0]
    if not (isinstance(first, Packed) and all(first.layout._has_parts_of(x) for x in tensors)):
        raise SpecError("only packed values of one layout can be joined; see Layout.pack")
    _require_same_forms(tensors)
    ndim = len(first.shape) + (join is torch.stack)
    if not -ndim <= dim < ndim:
        raise DimError(f"the result would have {ndim} batch dims, so there is no dim {dim}")
    by_slot = zip(*[x._parts for x in tensors], strict=True)
    joined = Packed(first.layout, [join(list(parts), dim % ndim) for parts in by_slot])
    return joined.clone() if first.layout._arrangement.with_payloads else joined


def _require_same_forms(values: Sequence[Packed]) -> None:
    """Refuse to mix raw counts with scaled ones, which torch would cast without a word."""
    forms = [[part.dtype for part in x._parts if isinstance(part, Tensor)] for x in values]
    for form in forms:
        if form != forms[0]:
            raise SpecError(f"the values differ in their dtypes: {forms[0]} and {form}")


def _saved_alone(view: Tensor) -> Tensor:
    """Let a view be pickled and deep-copied as a copy would be, without the rest of its table."""
    if not is_tracing() and view._is_view():
        own: Any = weakref.ref(view)
        vars(view).update(
            __reduce_ex__=lambda protocol: copy_of(own().detach()).__reduce_ex__(protocol),
            __deepcopy__=lambda memo: copy_of(own().detach()),
        )
    return view


def _restore(version: object, layout: "Layout", entries: dict[str, Any]) -> Packed:
    require_format("packed value", version, PICKLE_VERSION)
    return layout._packed(entries, "error", checks_forms=False)


torch.serialization.add_safe_globals([_restore])
register_pytree_node(
    Packed,
    lambda x: (list(x._parts), x.layout),
    lambda parts, layout: Packed(layout, list(parts)),
    flatten_with_keys_fn=lambda x: (
        [(SequenceKey(i), part) for i, part in enumerate(x._parts)],
        x.layout,
    ),
)
