"""The base class of the lazy stacks: specs that differ, side by side along one dim."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_compiling

from tensorspecs.containers.container import (
    Container,
    EntrySpec,
    dims_before_entry,
    draw_child,
    encode_child,
    in_stack,
    look_up,
    project_child,
)
from tensorspecs.containers.tree import Tree
from tensorspecs.core.arrays import as_tensor
from tensorspecs.core.call import Call
from tensorspecs.core.errors import DimError, Key, SpecError
from tensorspecs.core.fields import Child, Static
from tensorspecs.core.indexing import ALL, Index, selects_all
from tensorspecs.core.masks import Within, is_function, map_arrays
from tensorspecs.core.nested import device_of, is_batched_tree, is_tree, join, nest, rebind
from tensorspecs.core.printing import kind_of
from tensorspecs.core.report import Fault, Finding
from tensorspecs.core.shape_ops import Cell, Expand, ShapeOp
from tensorspecs.core.shapes import Shape, ShapeLike, as_dim, as_sample_shape, as_shape, broadcast
from tensorspecs.core.spec import TensorSpec


class LazyStack(Container[Any]):
    """Members of equal ndim. Where their sizes differ, the stack's size is -1."""

    members = Child[list[Any]](list)
    dim = Static(int, default=0)
    _drops_extras = True

    def __init__(self, *specs: TensorSpec, dim: int = 0) -> None:
        ndim = specs[0].ndim if specs and isinstance(specs[0], TensorSpec) else 0
        self._declare({"members": specs, "dim": as_dim(dim, ndim + 1)})

    def _validate(self) -> None:
        if not self.members:
            raise SpecError("a stack needs at least one spec")
        first = self.members[0]
        for member in self.members:
            if member.ndim != first.ndim:
                shapes = f"{tuple(first.shape)} and {tuple(member.shape)}"
                raise SpecError(f"cannot stack the shapes {shapes}, which differ in ndim")
            if not 0 <= self.dim <= member.ndim - member._event_dims:
                raise DimError(
                    f"cannot stack a {kind_of(member)} of shape {tuple(member.shape)} along dim "
                    f"{self.dim}, which is not among its batch dims"
                )

    @property
    def stack_dim(self) -> int:
        """Another name for `dim`."""
        return self.dim

    @property
    def shape(self) -> torch.Size:
        """The members' shape with the stack dim inserted, and -1 where their sizes differ."""
        sizes = _common_sizes([member.shape for member in self.members])
        return torch.Size((*sizes[: self.dim], len(self.members), *sizes[self.dim :]))

    @shape.setter
    def shape(self, shape: ShapeLike) -> None:
        sizes, count = list(as_shape(shape)), len(self.members)
        if len(sizes) <= self.dim or sizes.pop(self.dim) != count:
            raise SpecError(f"dim {self.dim} of this stack must keep its {count} members")
        for member in self._clones_then_members():
            # Where the new size is -1, each member keeps the size that it has.
            pairs = zip(sizes, (*member.shape, *sizes), strict=False)
            member.shape = [old if new == -1 else new for new, old in pairs]
            member._up_to_date()

    def _clones_then_members(self) -> list[Any]:
        """The specs to edit in turn, so that an edit that fails does so before any real change."""
        return [member.clone() for member in self.members] + self.members

    @property
    def device(self) -> torch.device | None:
        """The device of the members if they have just one, and else `None`."""
        devices = {member.device for member in self.members} - {None}
        return devices.pop() if len(devices) == 1 else None

    @device.setter
    def device(self, device: Any) -> None:
        self._become(self.to(device))

    @property
    def ndim(self) -> int:
        return len(self.members[0].shape) + 1

    @property
    def _event_dims(self) -> int:
        return int(max(member._event_dims for member in self.members))

    def __setattr__(self, name: str, value: Any) -> None:
        if not hasattr(type(self), name) and any(name in m._fields for m in self.members):
            raise SpecError(f"a lazy stack has no {name} of its own; set that of each member")
        super().__setattr__(name, value)

    def __len__(self) -> int:
        return max(self.shape[0], 0)

    # Shape operations

    if TYPE_CHECKING:  # the inherited methods, which may give a member rather than a stack

        def __getitem__(self, index: Any) -> EntrySpec: ...
        def unbind(self, dim: int = 0) -> tuple[EntrySpec, ...]: ...

    @classmethod
    def _from_members(cls, members: Sequence[TensorSpec], dim: int) -> Any:
        """The members stacked: as one dense spec if they are interchangeable, or else lazily."""
        first = members[0]
        # Equality ignores the order of keys, but the layout of features follows it.
        if all(member == first and _key_order(member) == _key_order(first) for member in members):
            shape = first.shape
            return first.unsqueeze(dim).expand((*shape[:dim], len(members), *shape[dim:]))
        return cls(*members, dim=dim)

    def _index(self, index: Any) -> Any:
        # The general way needs the stack's shape, which takes a pass over all members.
        items = index if isinstance(index, tuple) else (index,)
        if len(items) == self.dim + 1 and all(map(selects_all, items[:-1])):
            position = items[-1]
            if type(position) is int and -len(self.members) <= position < len(self.members):
                return self.members[position]
        part = self._rebatch(Index(self.shape, index, self._event_dims))
        if not is_compiling():
            self._detach_part(part)
        return part

    def _rebatch(self, op: ShapeOp) -> Any:
        shape = op.shape(self.shape)
        if op.old and len(op.old) > self.ndim - self._event_dims:
            raise DimError(f"this would change the last dim of {tuple(self.shape)}, a single value")
        if isinstance(op, Expand) and len(self.members) == 1:
            return self._from_members(self.members, self.dim)._rebatch(op)
        dim, sizes, cells = op.split(self.dim, len(self.members))
        if not cells:  # the result has no elements, so any member can stand for it
            spec = self.members[0]
            if 0 not in spec.shape:
                spec = spec._index((0,) * (spec.ndim - spec._event_dims))
            return spec.expand((*shape[: len(shape) - spec.ndim], *spec.shape))
        specs = [self._spec_of_cell(cell) for cell in cells]
        for size in reversed(sizes):
            groups = [specs[i : i + size] for i in range(0, len(specs), size)]
            specs = [self._from_members(group, dim) for group in groups]
        return specs[0]

    def _spec_of_cell(self, cell: Cell) -> Any:
        spec = self if cell.member is None else self.members[cell.member]
        if not all(map(selects_all, cell.key)):
            spec = spec._rebatch(Index(spec.shape, cell.key, spec._event_dims))
        if cell.make_op is None:
            return spec
        return spec._rebatch(cell.make_op(spec.shape))

    def make_neg_dim(self, dim: int) -> None:
        dim = as_dim(dim, self.ndim)
        if dim == self.dim:
            raise DimError("the dim along which specs are stacked cannot be dynamic")
        for member in self._clones_then_members():
            member.make_neg_dim(dim - 1 if dim > self.dim else dim)

    # Dividing values and calls among the members, and joining the results

    def _member_values(self, val: Any) -> Sequence[Any]:
        """Each member's part of a value, or a `SpecError` if it does not divide among them."""
        try:
            return self._unstack(val)
        except SpecError as error:
            raise SpecError(f"the value {error}") from None

    def _unstack(self, val: Any) -> Sequence[Any]:
        """As `_member_values`, but an error's message starts with "has", as findings do."""
        if is_batched_tree(val) and val.ndim >= self.ndim:
            values: Sequence[Any] = val.unbind(val.ndim - self.ndim + self.dim)
            check_length(self, len(values))
            return values
        return divide(self, val, _dims_before_value)

    def _split_call(self, call: Call) -> list[Call]:
        """Divide a call among the members.

        Args:
            call: Its mask and its fallback each have a dim for the members, broadcast over them,
                or are a tuple with an item for each. The other options pass on unchanged.

        Returns:
            A call for each member.
        """
        if call.mask is None and call.fallback is None:
            return [call] * len(self.members)
        masks = divide(self, call.mask, _dims_before_mask, may_broadcast=True, is_mask=True)
        fallbacks = divide(self, call.fallback, _dims_before_value, may_broadcast=True)
        return [call._replace(mask=m, fallback=f) for m, f in zip(masks, fallbacks, strict=True)]

    def _map_members(self, make: Callable[..., Any], *arguments: Sequence[Any]) -> list[Any]:
        """`make` for each member and its item of each argument. An error names the member."""
        results = []
        for position, items in enumerate(zip(self.members, *arguments, strict=True)):
            try:
                results.append(make(*items))
            except SpecError as error:
                raise type(error)(f"member {position}: {error}") from None
        return results

    def _join(self, parts: Sequence[Any]) -> Any:
        """The inverse of `_member_values`: one value of the stack from a value of each member."""
        return join(parts, self._value_dim(parts[0]))

    def _value_dim(self, part: Any) -> int:
        """Where the stack dim lies in a value, given the first member's part of that value."""
        first = self.members[0]
        return self.dim + max(len(first._value_shape(part) or ()) - int(first.ndim), 0)

    @property
    def _mask_ndim(self) -> int:
        return int(self.members[0]._mask_ndim) + 1

    def _mask_batch(self, mask: Any) -> Shape:
        batch: Shape = ()
        for member, call in zip(self.members, self._split_call(Call(mask)), strict=True):
            if call.mask is not None:
                batch = broadcast(batch, member._mask_batch(call.mask))
        return batch

    # Values

    def _draw_entries(self, sample_shape: Shape, call: Call) -> Any:
        samples = self._map_members(
            lambda spec, c: draw_child(spec, sample_shape, c), self._split_call(call)
        )
        return self._join_samples(samples, sample_shape)

    def zero(self, shape: ShapeLike | None = None) -> Any:
        return self._join_samples([member.zero(shape) for member in self.members], shape)

    def one(self, shape: ShapeLike | None = None) -> Any:
        return self._join_samples([member.one(shape) for member in self.members], shape)

    def _join_samples(self, samples: list[Any], shape: ShapeLike | None) -> Any:
        self._validate()  # a member may have been edited in place
        return join(samples, len(as_sample_shape(shape)) + self.dim)

    def _value_shape(self, val: Any) -> Shape | None:
        try:
            parts = self._unstack(val)
        except SpecError:
            return tuple(val.shape) if isinstance(val, Tensor) and not val.is_nested else None
        shapes = self._map_members(lambda member, part: member._value_shape(part), parts)
        shapes = [shape for shape in shapes if shape is not None]
        if not shapes:
            return None
        sizes = _common_sizes(shapes)
        dim = self.dim + max(len(sizes) + 1 - self.ndim, 0)
        return (*sizes[:dim], len(self.members), *sizes[dim:])

    def _inspect(self, val: Any, mask: Any, strict: bool) -> list[Finding]:
        calls = self._split_call(Call(mask))
        try:
            parts = self._unstack(val)
        except SpecError as error:
            return [Finding(Fault(None, str(error)), code="dims")]
        by_member, dims, batches = [], [], []
        for member, part, call in zip(self.members, parts, calls, strict=True):
            by_member.append(member._findings(part, call.mask, strict))
            shape = member._value_shape(part)
            batch_dims = max(len(shape or ()) - member.ndim, 0)
            dims.append(batch_dims + self.dim)
            if shape is not None:
                batches.append(tuple(shape[:batch_dims]))
        findings = in_stack(by_member, dims)
        # Sizes are compared, not put in a set: hashing one makes torch.compile specialise on it.
        if any(batch != batches[0] for batch in batches):
            reason = f"has members with the leading dims {sorted(set(batches))}"
            findings.append(Finding(Fault(None, reason), code="dims"))
        return findings

    def _projection(self, val: Any, mask: Any, fallback: Any) -> Any:
        parts, calls = self._member_values(val), self._split_call(Call(mask, fallback))
        return self._join(self._map_members(project_row, parts, calls))

    def encode(
        self,
        val: Any,
        *,
        ignore_device: bool = False,
        batch_dims: int = 0,
        copy: bool = True,
        extra: str = "error",
    ) -> Any:
        """Convert arrays, lists or numbers to tensors of the members' dtypes and shapes.

        Args:
            val: A tuple with an item for each member, or data that has a dim for the members.
            ignore_device: Leave the result on the device of the data.
            batch_dims: How many leading dims the data has in front of the spec's shape.
            copy: Has no effect, as the result is always new.
            extra: What to do with a key that has no spec: raise an `"error"`, or `"drop"` it.

        Returns:
            A value in the form of a sample.

        Raises:
            SpecError: If the data has another shape, or a cast would change it.

        Example:
            >>> import tensorspecs as ts
            >>> spec = torch.stack([ts.Unbounded((1,)), ts.Unbounded((2,))])
            >>> spec.encode(([1], [2, 3])).unbind()
            (tensor([1.]), tensor([2., 3.]))
        """
        is_sequence = isinstance(val, (list, tuple))
        if not batch_dims and not is_sequence and device_of(val) is not None:
            batch_dims = max(len(self._value_shape(val) or ()) - self.ndim, 0)  # a batch of samples
        try:
            data = divide(self, val, lambda spec, ndim: batch_dims)
        except SpecError as error:
            raise SpecError(f"the data {error}") from None
        options = (ignore_device, batch_dims, extra)
        parts = self._map_members(lambda member, x: encode_child(member, x, *options), data)
        if not is_sequence and self._value_dim(parts[0]) != batch_dims + self.dim:
            raise SpecError("the data has more leading dims than batch_dims says")
        return self._join(parts)

    def type_check(self, value: Any, key: Any = None) -> None:
        self._map_members(lambda member, part: member.type_check(part), self._member_values(value))

    # Counting: like the rows of a dense spec, the members step through their values together

    def cardinality(self) -> int | float:
        return _common_count([member.cardinality() for member in self.members])

    def enumerate(self, use_mask: bool = False) -> Any:
        return join(self._enumerate_each(self.members, use_mask, _common_count), self.dim + 1)

    def _elements(self) -> int:
        return sum(member._elements() for member in self.members)


def project_row(spec: TensorSpec, row: Any, call: Call) -> Any:
    """The projection of one row of a lazy value. A TensorDict row is not changed."""
    if is_batched_tree(row):
        row = row.copy()
    return rebind(row, project_child(spec, row, call))


def _dims_before_value(spec: TensorSpec, ndim: int) -> int:
    """The leading dims of a stacked value of `ndim` dims, beside the stack dim and the spec's."""
    return ndim - spec.ndim - 1


def _dims_before_mask(spec: TensorSpec, ndim: int) -> int:
    return ndim - spec._mask_ndim - 1


def _key_order(spec: Any) -> list[Any]:
    """The keys of a spec and of all specs within it, in order."""
    return [*spec._names(), *map(_key_order, spec._children())]


def _common_sizes(shapes: list[Shape]) -> list[int]:
    """The size of each dim in which all shapes agree, and -1 for the others."""
    columns = zip(*shapes, strict=False)
    return [first if all(size == first for size in others) else -1 for first, *others in columns]


def _common_count(counts: list[Any]) -> int | float:
    if len(set(counts)) > 1 and math.inf not in counts:
        raise NotImplementedError(f"the members have {counts} values; ask each of them")
    return max(counts)  # type: ignore[no-any-return]


def divide(
    stack: LazyStack,
    data: Any,
    leading_dims: Callable[[Any, int], int],
    may_broadcast: bool = False,
    is_mask: bool = False,
) -> list[Any]:
    """Each member's part of an array, a tree, or a tuple or ragged list with an item for each.

    Args:
        stack: The stack.
        data: What to divide.
        leading_dims: Given a spec within a member and the ndim of an array for it, says how many
            of the array's dims come before those of the stack.
        may_broadcast: Whether one array, or `None`, may serve all members.
        is_mask: Whether the data is a mask, whose arrays may have another library's layout.
    """

    def select(spec: Any, x: Any, position: int, extra_dims: int, path: Key) -> Any:
        """The part of `x` for one member. `spec` is that member's entry at `path`."""
        if x is None and may_broadcast:
            return None
        if is_mask and is_function(x):
            raise SpecError("a stack takes functions only in a tuple of its members' masks")
        if is_mask and isinstance(x, Within):
            return map_arrays(x, lambda part: select(spec, part, position, extra_dims, path))
        if is_tree(x) and spec.domain == "composite":
            return select_in_tree(spec, x, position, extra_dims, path)
        return select_in_array(spec, _as_array(x), position, extra_dims)

    def select_in_tree(spec: Any, tree: Any, position: int, extra_dims: int, path: Key) -> Any:
        specs, selected = spec._entries(), {}
        if is_mask and isinstance(spec, Tree):
            tree = spec._read_mask(tree)
        for name, value in nest(tree).items():
            child = specs.get(name)
            if child is not None:
                dims = extra_dims + dims_before_entry(spec, name, child)
                selected[name] = select(child, value, position, dims, (*path, name))
            elif not _any_member_has(stack, (*path, name)):
                selected[name] = value  # so that the member reports the unknown key
        return selected

    def select_in_array(spec: Any, x: Any, position: int, extra_dims: int) -> Any:
        if isinstance(x, Tensor) and x.is_nested:
            x = x.unbind(0)
        if isinstance(x, (list, tuple)):
            check_length(stack, len(x))
            return x[position]
        if is_mask:
            x = spec._read_mask(x)
        ndim = getattr(x, "ndim", 0)
        dim = leading_dims(spec, ndim - extra_dims) + stack.dim
        if may_broadcast and dim < 0:
            return x
        if may_broadcast and x.shape[dim] == 1:
            return x.squeeze(dim)
        if not stack.dim <= dim < ndim:
            raise SpecError(f"has no dim where the stack has its {len(stack.members)} members")
        check_length(stack, x.shape[dim])
        return x[(*[ALL] * dim, position)]

    return [select(member, data, i, 0, ()) for i, member in enumerate(stack.members)]


def check_length(stack: LazyStack, length: int) -> None:
    """Raise unless data of this length has one part for each member."""
    if length != len(stack.members):
        raise SpecError(f"has {length} parts where the stack has its {len(stack.members)} members")


def _any_member_has(stack: LazyStack, path: Key) -> bool:
    for member in stack.members:
        with contextlib.suppress(KeyError, DimError):
            look_up(member, path)
            return True
    return False


def _as_array(x: Any) -> Any:
    """A regular nested list of numbers as a tensor, and anything else as it is."""
    first = x
    while isinstance(first, list) and first:
        first = first[0]
    if isinstance(x, list) and isinstance(first, (int, float, np.generic)):
        with contextlib.suppress(SpecError):
            return as_tensor(x)
    return x
