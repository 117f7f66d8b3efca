"""What the lazy stacks share: members that differ, side by side along one dim."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Generator, Tensor

from tensorspecs.containers.keys import find
from tensorspecs.core.arrays import as_tensor
from tensorspecs.core.errors import DimError, Key, SpecError
from tensorspecs.core.fields import Child, Static
from tensorspecs.core.indexing import ALL
from tensorspecs.core.printing import kind_of
from tensorspecs.core.report import Fault, Finding
from tensorspecs.core.reshaping import Expand, Part, Reshaping
from tensorspecs.core.shapes import Shape, ShapeLike, as_dim, as_lead, as_shape, broadcast
from tensorspecs.core.spec import TensorSpec
from tensorspecs.core.trees import (
    device_of,
    is_batched_tree,
    is_tree,
    join,
    length,
    nest,
    rebind,
)


class Stack(TensorSpec):
    """Members of equal ndim. Where their sizes differ, the stack's size is -1."""

    members = Child[list[Any]](list)
    dim = Static(int, default=0)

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
        columns = zip(*[member.shape for member in self.members], strict=True)
        sizes = [own[0] if own.count(own[0]) == len(own) else -1 for own in columns]
        return torch.Size((*sizes[: self.dim], len(self.members), *sizes[self.dim :]))

    @shape.setter
    def shape(self, shape: ShapeLike) -> None:
        sizes = list(as_shape(shape))
        if len(sizes) <= self.dim or sizes.pop(self.dim) != len(self.members):
            raise SpecError(
                f"dim {self.dim} of this stack must keep its {len(self.members)} members"
            )
        trials = [member.clone() for member in self.members]
        for member in (*trials, *self.members):  # the clones fail first, if any do
            own = zip(sizes, (*member.shape, *sizes), strict=False)
            member.shape = [old if new == -1 else new for new, old in own]
            member._current()

    @property
    def device(self) -> torch.device | None:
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

    def __len__(self) -> int:
        return max(self.shape[0], 0)

    # Shape operations

    @classmethod
    def _of(cls, members: Sequence[TensorSpec], dim: int) -> Any:
        """The members stacked: as one dense spec if they are all equal, and else lazily."""
        first = members[0]
        if all(member == first for member in members):
            shape = first.shape
            return first.unsqueeze(dim).expand((*shape[:dim], len(members), *shape[dim:]))
        return cls(*members, dim=dim)

    def _rebatch(self, op: Reshaping) -> Any:
        shape = op.shape(self.shape)
        if op.old and len(op.old) > self.ndim - self._event_dims:
            raise DimError(
                f"this would change the last dim of {tuple(self.shape)}, one whole value"
            )
        if isinstance(op, Expand) and len(self.members) == 1:
            return self._of(self.members, self.dim)._rebatch(op)
        at, sizes, parts = op.split(self.dim, len(self.members))
        if not parts:  # nothing is left, and the first member can describe that as well as any
            first = self.members[0]
            event = first.shape[first.ndim - first._event_dims :]
            one = first._index((0,) * (first.ndim - len(event))) if 0 not in first.shape else first
            return one.expand((*shape[: len(shape) - one.ndim], *one.shape))
        cells = [self._cell(part) for part in parts]
        for size in sizes[::-1]:
            cells = [self._of(cells[i : i + size], at) for i in range(0, len(cells), size)]
        return cells[0]

    def _cell(self, part: Part) -> Any:
        spec = self if part.member is None else self.members[part.member]
        if not all(isinstance(item, slice) and item == ALL for item in part.key):
            spec = spec._index(part.key)
        return spec if part.then is None else spec._rebatch(part.then(spec.shape))

    def make_neg_dim(self, dim: int) -> None:
        dim = as_dim(dim, self.ndim)
        if dim == self.dim:
            raise DimError("the dim along which specs are stacked cannot be dynamic")
        trials = [member.clone() for member in self.members]
        for member in (*trials, *self.members):
            member.make_neg_dim(dim - (dim > self.dim))

    # Taking values and masks apart

    def _parts(self, val: Any) -> Sequence[Any]:
        """Each member's share of a value. Raises if the value does not divide among them."""
        if is_batched_tree(val) and val.ndim >= self.ndim:
            return self._unbound(val, val.ndim - self.ndim + self.dim)
        return self._divide(val, lambda spec, ndim: ndim - spec.ndim - 1, shared=False)

    def _mask_parts(self, mask: Any) -> Sequence[Any]:
        if mask is None:
            return [None] * len(self.members)
        return self._divide(mask, lambda spec, ndim: ndim - spec._mask_ndim - 1, shared=True)

    def _fallback_parts(self, fallback: Any) -> Sequence[Any]:
        if fallback is None:
            return [None] * len(self.members)
        return self._divide(fallback, lambda spec, ndim: ndim - spec.ndim - 1, shared=True)

    def _divide(self, whole: Any, lead: Callable[[Any, int], int], shared: bool) -> Sequence[Any]:
        """Divide an array, a tree, or a tuple or ragged list with an item per member.

        An array of `ndim` dims has `lead(member, ndim)` leading ones. If `shared`, it may
        broadcast over the members.
        """

        def part(spec: Any, x: Any, i: int, outer: int, path: Key) -> Any:
            if is_tree(x) and spec.domain == "composite":
                own = {n: s for n, s in spec._entries().items() if s is not None}
                return {
                    n: part(own[n], v, i, outer + _between(spec, n), (*path, n)) if n in own else v
                    for n, v in nest(x).items()
                    if n in own or not self._any_member_has((*path, n))  # a stray key stays
                }
            x = _as_array(x)
            if isinstance(x, list | tuple) or getattr(x, "is_nested", False):
                return self._unbound(x, 0)[i]
            ndim = getattr(x, "ndim", 0)
            dim = lead(spec, ndim - outer) + self.dim
            if shared and (dim < 0 or x.shape[dim] == 1):
                return x if dim < 0 else x.squeeze(dim)
            self._check_length(x.shape[dim] if self.dim <= dim < ndim else None)
            return x[(*[ALL] * dim, i)]

        return [part(member, whole, i, 0, ()) for i, member in enumerate(self.members)]

    def _any_member_has(self, path: Key) -> bool:
        for member in self.members:
            with contextlib.suppress(KeyError):
                find(member, path)
                return True
        return False

    def _each(self, use: Callable[..., Any], *shares: Sequence[Any]) -> list[Any]:
        """`use` on every member and its shares, with the member's position added to any error."""
        results = []
        for i, arguments in enumerate(zip(self.members, *shares, strict=True)):
            try:
                results.append(use(*arguments))
            except SpecError as error:
                raise type(error)(f"member {i}: {error}") from None
        return results

    def _unbound(self, x: Any, dim: int) -> Sequence[Any]:
        parts: Sequence[Any] = x if isinstance(x, list | tuple) else x.unbind(dim)
        self._check_length(len(parts))
        return parts

    def _check_length(self, found: int | None) -> None:
        if found != len(self.members):
            has = "no dim" if found is None else f"{found} parts"
            raise SpecError(f"has {has} where the stack has its {len(self.members)} members")

    @property
    def _mask_ndim(self) -> int:
        return int(self.members[0]._mask_ndim) + 1

    def _mask_lead(self, mask: Any) -> Shape:
        lead: Shape = ()
        for member, part in zip(self.members, self._mask_parts(mask), strict=True):
            lead = lead if part is None else broadcast(lead, member._mask_lead(part))
        return lead

    # Values

    def rand(
        self,
        shape: ShapeLike | None = None,
        mask: Any = None,
        generator: Generator | None = None,
        fallback: Any = None,
    ) -> Any:
        lead = as_lead(shape)
        if mask is None and generator is None and fallback is None:
            return self._join(self._each(lambda spec: spec.rand(lead)), lead)
        lead = broadcast(lead, self._mask_lead(mask))
        shares = self._mask_parts(mask), self._fallback_parts(fallback)
        return self._join(self._each(lambda s, m, f: s.rand(lead, m, generator, f), *shares), lead)

    def zero(self, shape: ShapeLike | None = None) -> Any:
        return self._join([member.zero(shape) for member in self.members], as_lead(shape))

    def one(self, shape: ShapeLike | None = None) -> Any:
        return self._join([member.one(shape) for member in self.members], as_lead(shape))

    def _join(self, samples: list[Any], lead: Shape) -> Any:
        self._validate()  # a member may have been edited in place
        return join(samples, len(lead) + self.dim)

    def _place(self, member: TensorSpec, part: Any) -> int:
        """Where the stack dim lies in a value of which `part` is the member's share."""
        extent = member._extent(part)
        return self.dim + (0 if extent is None else max(len(extent) - member.ndim, 0))

    def _extent(self, val: Any) -> Shape | None:
        try:
            parts = self._parts(val)
        except SpecError:
            return tuple(val.shape) if isinstance(val, Tensor) and not val.is_nested else None
        found = [member._extent(part) for member, part in zip(self.members, parts, strict=True)]
        extents = [extent for extent in found if extent is not None]
        if not extents:
            return None
        sizes = [own[0] if len(set(own)) == 1 else -1 for own in zip(*extents, strict=False)]
        at = self.dim + max(len(sizes) + 1 - self.ndim, 0)
        return (*sizes[:at], len(self.members), *sizes[at:])

    def _inspect(self, val: Any, mask: Any, strict: bool) -> list[Finding]:
        masks = self._mask_parts(mask)
        try:
            parts = self._parts(val)
        except SpecError as error:
            return [Finding(Fault(None, str(error)))]
        findings, leads = [], set()
        for i, (member, part) in enumerate(zip(self.members, parts, strict=True)):
            at, extent = self._place(member, part), member._extent(part)
            leads |= set() if extent is None else {tuple(extent[: at - self.dim])}
            for found in member._inspect(part, masks[i], strict):
                findings.append(found._replace(stacks=(*found.stacks, (at, i, len(parts)))))
        if len(leads) > 1:
            findings.append(
                Finding(Fault(None, f"has members with the leading dims {sorted(leads)}"))
            )
        return findings

    def _usable_parts(self, val: Any) -> Sequence[Any]:
        try:
            return self._parts(val)
        except SpecError as error:
            raise SpecError(f"the value {error}") from None

    def project(self, val: Any, mask: Any = None, fallback: Any = None) -> Any:
        projected = self._projection(val, mask, fallback)
        return rebind(val, projected) if is_tree(val) and is_tree(projected) else projected

    def _projection(self, val: Any, mask: Any, fallback: Any) -> Any:
        parts = [part.copy() if is_batched_tree(part) else part for part in self._usable_parts(val)]
        shares = parts, self._mask_parts(mask), self._fallback_parts(fallback)
        projected = self._each(lambda spec, *own: spec.project(*own), *shares)
        return join(projected, self._place(self.members[0], projected[0]))

    def encode(self, val: Any, *, ignore_device: bool = False, batch_dims: int = 0) -> Any:
        """Data as one array, or as a tuple with an item for each member."""
        if not batch_dims and not isinstance(val, list | tuple) and device_of(val) is not None:
            batch_dims = max(len(self._extent(val) or ()) - self.ndim, 0)  # a batch of samples
        try:
            data = self._divide(val, lambda spec, ndim: batch_dims, shared=False)
        except SpecError as error:
            raise SpecError(f"the data {error}") from None
        options = {"ignore_device": ignore_device, "batch_dims": batch_dims}
        parts = self._each(lambda spec, x: spec.encode(x, **options), data)
        dim = self._place(self.members[0], parts[0])
        if dim != batch_dims + self.dim and not isinstance(val, list | tuple):
            raise SpecError("the data has more leading dims than batch_dims says")
        return join(parts, dim)

    def type_check(self, value: Any, key: Any = None) -> None:
        for member, part in zip(self.members, self._usable_parts(value), strict=True):
            member.type_check(part)

    # Counting: like the rows of a dense spec, the members step through their values together

    def cardinality(self) -> int | float:
        return self._common([member.cardinality() for member in self.members])

    def enumerate(self, use_mask: bool = False) -> Any:
        if not use_mask:
            self._check_enumerable(self.cardinality())
        lists = [member.enumerate(use_mask) for member in self.members]
        self._common([length(values) for values in lists])
        return join(lists, self.dim + 1)

    @staticmethod
    def _common(counts: list[Any]) -> int | float:
        if len(set(counts)) > 1 and math.inf not in counts:
            raise NotImplementedError(f"the members have {counts} values; ask each of them")
        return max(counts)  # type: ignore[no-any-return]

    def _elements(self) -> int:
        return sum(member._elements() for member in self.members)


def _between(spec: Any, name: str) -> int:
    """How many dims an entry's value has between the leading ones and those of its own spec."""
    inner = spec._get(name)
    return int(spec.ndim + spec._inner_ndim(name, inner) - inner.ndim)


def _as_array(x: Any) -> Any:
    """A regular nested list of numbers as a tensor, and anything else as it is."""
    first = x
    while isinstance(first, list) and first:
        first = first[0]
    if isinstance(x, list) and isinstance(first, int | float | np.generic):
        with contextlib.suppress(SpecError):
            return as_tensor(x)
    return x
