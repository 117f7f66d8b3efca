"""Lazy stacks of specs that differ, and `torch.stack` on specs."""

import copy
from collections.abc import Collection, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from tensorspecs.containers.composite import Composite
from tensorspecs.containers.keyed import Keyed
from tensorspecs.containers.keys import NestedKey, as_key, require_key
from tensorspecs.containers.stack import Stack
from tensorspecs.core.dtypes import dtype_name
from tensorspecs.core.errors import SpecError
from tensorspecs.core.printing import kind_of
from tensorspecs.core.registry import base_kind, built_in
from tensorspecs.core.shapes import as_dim
from tensorspecs.core.spec import TensorSpec
from tensorspecs.core.trees import MISSING, entry


@built_in
class Stacked(Stack):
    """Specs of one dtype and device that differ in bounds, masks or sizes, as from `torch.stack`.

    Members of one shape sample as a dense tensor. Others give a nested tensor if the stack dim
    comes first, and else a tuple with a tensor for each member.

    Args:
        *specs: The members, which the stack holds by reference.
        dim: The dim along which they lie.
    """

    def _validate(self) -> None:
        super()._validate()
        first = self.members[0]
        for member in self.members:
            if isinstance(member, Keyed):
                raise SpecError("Composites stack as a StackedComposite; use torch.stack")
            if (member.dtype, member.device) != (first.dtype, first.device):
                both = " and ".join(f"{dtype_name(s.dtype)} on {s.device}" for s in (first, member))
                raise SpecError(f"cannot stack {both}; bring them together with .to()")

    @property
    def dtype(self) -> Any:
        return self.members[0].dtype

    @dtype.setter
    def dtype(self, dtype: torch.dtype) -> None:
        self._become(self.to(dtype))

    @property
    def domain(self) -> Any:
        return self.members[0].domain

    def to_numpy(self, val: Any, safe: bool | None = None) -> Any:
        """One array if the members' arrays have one shape, and else a tuple of them."""
        if safe:
            self.assert_is_in(val)
        parts = self._usable_parts(val)
        arrays = [member.to_numpy(part) for member, part in zip(self.members, parts, strict=True)]
        if all(
            isinstance(a, np.ndarray | np.generic) and a.shape == arrays[0].shape for a in arrays
        ):
            return np.stack(arrays, self._place(self.members[0], parts[0]))
        return tuple(arrays)


@built_in
class StackedComposite(Stack, Keyed):
    """Composites of one shape that differ, such as those of unlike agents, as from `torch.stack`.

    Its keys are those that all members share; index it to reach the others. Its samples are lazy
    stacks of TensorDicts, or dense ones where the members' samples allow.

    Args:
        *specs: The members, which the stack holds by reference.
        dim: The dim along which they lie.
    """

    def _validate(self) -> None:
        super()._validate()
        first = self.members[0]
        for member in self.members:
            if not isinstance(member, Keyed):
                raise SpecError(f"cannot stack a {kind_of(member)} with Composites")
            if member.shape != first.shape:
                shapes = f"{tuple(first.shape)} and {tuple(member.shape)}"
                raise SpecError(f"cannot stack Composites of the different shapes {shapes}")

    @property
    def data_cls(self) -> Any:
        """The class of the first member's samples."""
        return self.members[0].data_cls

    @property
    def names(self) -> list[str | None]:
        """The members' dim names, with `None` for the stack dim."""
        own = self.members[0].names
        return [*own[: self.dim], None, *own[self.dim :]]

    @names.setter
    def names(self, names: Sequence[str | None] | None) -> None:
        if names and (len(names) != self.ndim or names[self.dim] is not None):
            raise SpecError(f"a stack takes {self.ndim} names, with None for its dim {self.dim}")
        for member in self.members:
            member.names = names and [*names[: self.dim], *names[self.dim + 1 :]]

    def _names(self) -> Collection[str]:
        first, *others = (member._names() for member in self.members)
        return [name for name in first if all(name in names for names in others)]

    def _get(self, name: str) -> Any:
        specs = [member._get(name) for member in self.members]
        if all(spec is None for spec in specs):
            return None
        if any(spec is None for spec in specs):
            raise SpecError(f"{name!r} is None in only some members; index the stack to read it")
        return stack_of(specs, self.dim)

    def _kind_of_entry(self, name: str) -> type:
        return type(self.members[0]._get(name))

    def _entries(self) -> dict[str, TensorSpec | None]:
        return {name: self._get(name) for name in self._names()}

    def __setitem__(self, key: NestedKey, value: Any) -> None:
        if as_key(key) is None:
            raise SpecError(f"a stack's entries are set by key, not by the index {key!r}")
        super().__setitem__(key, value)

    def _shares(self, spec: Any) -> Sequence[Any]:
        """Each member's share of a new entry."""
        if spec is None:
            return [None] * len(self.members)
        if not isinstance(spec, TensorSpec):
            spec = Composite(spec, shape=self.shape)
        if spec.shape[: self.ndim] != self.shape:
            shapes = f"{tuple(spec.shape)} does not start with the stack's {tuple(self.shape)}"
            raise SpecError(f"the shape {shapes}")
        return spec.unbind(self.dim)  # type: ignore[no-any-return]

    def set(self, name: NestedKey, spec: Any) -> Self:
        return self._edit(lambda member, share: member.set(name, share), self._shares(spec))

    def update(self, dict_or_spec: Any) -> Self:
        """Add or replace entries, merging nested Composites. On an error nothing changes."""
        shares = {key: self._shares(spec) for key, spec in dict_or_spec.items()}
        updates = [{key: own[i] for key, own in shares.items()} for i in range(len(self.members))]
        return self._edit(lambda member, update: member.update(update), updates)

    def __delitem__(self, key: NestedKey) -> None:
        holders = [_holds(member, require_key(key)) for member in self.members]
        if not any(holders):
            raise KeyError(f"no member has an entry {key!r}")
        self._edit(
            lambda member, holds: holds and _holds(member, key) and member.__delitem__(key), holders
        )

    def _edit(self, change: Any, arguments: Sequence[Any]) -> Self:
        """Change every member, after a trial on copies."""
        self._require_unlocked()
        for members in (copy.deepcopy(self.members), self.members):
            for member, argument in zip(members, arguments, strict=True):
                change(member, argument)
        return self

    def empty(self) -> Any:
        return stack_of([member.empty() for member in self.members], self.dim)

    def type_check(self, value: Any, selected_keys: Any = None) -> None:
        """Raise a `TypeError` unless the entries, or the selected ones, have their dtypes."""
        if selected_keys is None:
            return super().type_check(value)
        for name in [selected_keys] if isinstance(selected_keys, str) else selected_keys:
            self[name].type_check(value if isinstance(value, Tensor) else entry(value, name))

    def to_numpy(self, val: Any, safe: bool | None = None) -> Any:
        """The arrays of the shared keys; for a tuple of the members' values, a tuple of theirs."""
        if safe:
            self.assert_is_in(val)
        if isinstance(val, tuple):
            return tuple(self._each(lambda spec, x: spec.to_numpy(x), self._usable_parts(val)))
        values = ((name, spec, entry(val, name)) for name, spec in self.items() if spec is not None)
        return {name: spec.to_numpy(value) for name, spec, value in values if value is not MISSING}


def _holds(spec: Any, key: NestedKey) -> bool:
    """Whether the spec, or any member of it, has the entry."""
    if isinstance(spec, StackedComposite):
        return any(_holds(member, key) for member in spec.members)
    name, *rest = require_key(key)
    return (
        isinstance(spec, Keyed) and name in spec and (not rest or _holds(spec[name], tuple(rest)))
    )


# Code written for TorchRL asks `isinstance(spec, Composite)` of this kind too.
Composite.register(StackedComposite)


def stack_of(specs: Sequence[TensorSpec], dim: int) -> Any:
    """The specs along a new dim, whatever their kinds."""
    return (StackedComposite if isinstance(specs[0], Keyed) else Stacked)._of(specs, dim)


def _family(spec: TensorSpec) -> type:
    if isinstance(spec, Keyed):
        return Composite
    return _family(spec.members[0]) if isinstance(spec, Stacked) else base_kind(type(spec))


@TensorSpec.implements_for_spec(torch.stack)
def _stack(tensors: Sequence[Any], dim: int = 0, out: None = None) -> Any:
    if out is not None:
        raise NotImplementedError("specs cannot be stacked into an existing one")
    first = tensors[0]
    for spec in tensors:
        if not isinstance(spec, TensorSpec) or not issubclass(_family(spec), _family(first)):
            raise SpecError(
                f"cannot stack a {kind_of(first)} and a {kind_of(spec)}: the kinds differ"
            )
    return stack_of(tensors, as_dim(dim, first.ndim + 1))
