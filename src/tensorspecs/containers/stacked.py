"""Lazy stacks of specs that differ, and `torch.stack` on specs."""

from collections.abc import Callable, Collection, Sequence
from copy import deepcopy
from functools import partial
from typing import Any, Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from tensorspecs.containers.composite import Composite
from tensorspecs.containers.container import (
    NestedKey,
    as_key,
    child_to_numpy,
    descendants,
    detach_entry,
    require_key,
)
from tensorspecs.containers.lazy_stack import LazyStack
from tensorspecs.containers.mapping import SpecMapping, Write
from tensorspecs.containers.tree import map_values
from tensorspecs.core.dtypes import dtype_name
from tensorspecs.core.errors import Key, SpecError
from tensorspecs.core.nested import entry
from tensorspecs.core.printing import kind_of
from tensorspecs.core.registry import base_kind, built_in
from tensorspecs.core.shapes import as_dim
from tensorspecs.core.spec import TensorSpec


@built_in
class Stacked(LazyStack):
    """Specs of one dtype and device that differ in bounds, masks or sizes, as from `torch.stack`.

    Members of one shape sample as a dense tensor. Others give a nested tensor if the stack dim
    comes first, and else a tuple with a tensor for each member.

    Args:
        *specs: The members, which the stack holds by reference.
        dim: The dim along which they lie.

    Example:
        >>> import tensorspecs as ts
        >>> spec = torch.stack([ts.Bounded(0, 1, ()), ts.Bounded(5, 6, ())])
        >>> type(spec).__name__, spec.project(torch.tensor([3.0, 3.0]))
        ('Stacked', tensor([1., 5.]))
    """

    def _validate(self) -> None:
        super()._validate()
        first = self.members[0]
        for member in self.members:
            if isinstance(member, SpecMapping):
                raise SpecError("Composites stack as a StackedComposite; use torch.stack")
            if (member.dtype, member.device) != (first.dtype, first.device):
                both = " and ".join(f"{dtype_name(s.dtype)} on {s.device}" for s in (first, member))
                raise SpecError(f"cannot stack {both}; bring them together with .to()")

    @property
    def dtype(self) -> Any:
        """The dtype that all members have."""
        return self.members[0].dtype

    @dtype.setter
    def dtype(self, dtype: torch.dtype) -> None:
        self._become(self.to(dtype))

    @property
    def domain(self) -> Any:
        return self.members[0].domain

    def to_numpy(self, val: Any, safe: bool | None = None, *, copy: bool = True) -> Any:
        """Convert a value to NumPy, member by member.

        Args:
            val: A value in the form of a sample, with any leading dims.
            safe: Raise an `AssertionError` if the value is no member.
            copy: Has no effect, as the result is always new.

        Returns:
            One array if the members' arrays have one shape, and else a tuple of them.

        Example:
            >>> import tensorspecs as ts
            >>> spec = torch.stack([ts.Unbounded((1,)), ts.Unbounded((2,))])
            >>> spec.to_numpy(spec.one())
            (array([1.], dtype=float32), array([1., 1.], dtype=float32))
        """
        if safe:
            self.assert_is_in(val)
        parts = self._member_values(val)
        arrays = self._map_members(partial(child_to_numpy, safe=safe), parts)
        is_numeric = all(isinstance(array, (np.ndarray, np.generic)) for array in arrays)
        if is_numeric and len({array.shape for array in arrays}) == 1:
            return np.stack(arrays, self._value_dim(parts[0]))
        return tuple(arrays)


@built_in
class StackedComposite(LazyStack, SpecMapping):
    """Composites of one shape that differ, as `torch.stack` gives for heterogeneous agents.

    Its keys are those that all members share; index it to reach the others. Its samples are lazy
    stacks of TensorDicts, or dense ones where the members' samples allow.

    Args:
        *specs: The members, which the stack holds by reference.
        dim: The dim along which they lie.

    Example:
        >>> import tensorspecs as ts
        >>> scout = ts.Composite(move=ts.Categorical(4))
        >>> archer = ts.Composite(move=ts.Categorical(4), shoot=ts.Binary(1))
        >>> team = torch.stack([scout, archer])
        >>> team.keys(), team[1].keys()
        (['move'], ['move', 'shoot'])
    """

    def _validate(self) -> None:
        super()._validate()
        first = self.members[0]
        for member in self.members:
            if not isinstance(member, SpecMapping):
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
        names = self.members[0].names
        return [*names[: self.dim], None, *names[self.dim :]]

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
        entry = stack_of(specs, self.dim)
        holds_members = isinstance(entry, LazyStack) and entry.members[0] is specs[0]
        return detach_entry(entry, None if holds_members else specs[0])

    def _kind_of_entry(self, name: str) -> type:
        return type(self.members[0]._get(name))

    def _entries(self) -> dict[str, TensorSpec | None]:
        return {name: self._get(name) for name in self._names()}

    def __setitem__(self, key: NestedKey, value: Any) -> None:
        if as_key(key) is None:
            raise SpecError(f"a stack's entries are set by key, not by the index {key!r}")
        super().__setitem__(key, value)

    def _unbind_entry(self, spec: Any) -> Sequence[Any]:
        """Each member's part of a new entry."""
        if spec is None:
            return [None] * len(self.members)
        if not isinstance(spec, TensorSpec):
            spec = Composite(spec, shape=self.shape)
        if spec.shape[: self.ndim] != self.shape:
            shapes = f"{tuple(spec.shape)} does not start with the stack's {tuple(self.shape)}"
            raise SpecError(f"the shape {shapes}")
        return spec.unbind(self.dim)  # type: ignore[no-any-return]

    def set(self, name: NestedKey, spec: Any) -> Self:
        parts = self._unbind_entry(spec)
        return self._edit_members(lambda member, part: member.set(name, part), parts)

    def _plan_update(self, items: list[tuple[NestedKey, Any]]) -> list[Write]:
        self._require_unlocked()
        unbound = [(key, self._unbind_entry(spec)) for key, spec in items]
        writes: list[Write] = []
        for position, member in enumerate(self.members):
            writes += member._plan_update([(key, parts[position]) for key, parts in unbound])
        return writes

    def __delitem__(self, key: NestedKey) -> None:
        if not _has_entry(self, key):
            raise KeyError(f"no member has an entry {key!r}")

        def delete(member: Any, key: NestedKey) -> None:
            if _has_entry(member, key):
                del member[key]

        self._edit_members(delete, [key] * len(self.members))

    def _keep_only(self, paths: list[Key]) -> None:
        for member in self.members:
            member._keep_only(paths)

    def _edit_members(self, change: Callable[[Any, Any], object], arguments: Sequence[Any]) -> Self:
        """Call `change(member, argument)` for each member, after a trial on copies."""
        self._require_unlocked()
        for members in (deepcopy(self.members), self.members):
            for member, argument in zip(members, arguments, strict=True):
                change(member, argument)
        return self

    def empty(self) -> Any:
        return stack_of([member.empty() for member in self.members], self.dim)

    def type_check(self, value: Any, selected_keys: Any = None) -> None:
        """Check only the dtypes of a value's entries.

        Args:
            value: A value in the form of a sample, or the tensor of the one selected key.
            selected_keys: A name, or a list of keys, to check among those that all members share.
                By default all entries of all members are checked.

        Raises:
            TypeError: If an entry has another dtype than its spec.

        Example:
            >>> import tensorspecs as ts
            >>> team = torch.stack([ts.Composite(move=ts.Categorical(n)) for n in (3, 4)])
            >>> team.type_check({"move": torch.zeros(2)})
            Traceback (most recent call last):
            TypeError: expected torch.int64 for 'move', got torch.float32
        """
        if selected_keys is None:
            return super().type_check(value)
        if isinstance(selected_keys, str):
            selected_keys = [selected_keys]
        for name in selected_keys:
            if isinstance(value, Tensor):
                self[name].type_check(value)
            else:
                self[name].type_check(entry(value, name))

    def to_numpy(self, val: Any, safe: bool | None = None, *, copy: bool = True) -> Any:
        """Convert a value to NumPy.

        Args:
            val: A value in the form of a sample, or a tuple with the value of each member.
            safe: Raise an `AssertionError` if the value is no member.
            copy: Has no effect, as the result is always new.

        Returns:
            A dict with the keys that all members share. For a tuple, a tuple of each member's
            dict, which has all its keys.

        Example:
            >>> import tensorspecs as ts
            >>> move = ts.Categorical(4)
            >>> team = torch.stack([ts.Composite(move=move), ts.Composite(move=move, aim=move)])
            >>> team.to_numpy(team.zero())
            {'move': array([0, 0])}
            >>> [list(arrays) for arrays in team.to_numpy(team.zero().unbind(0))]
            [['move'], ['move', 'aim']]
        """
        if safe:
            self.assert_is_in(val)
        convert = partial(child_to_numpy, safe=safe)
        if isinstance(val, tuple):
            return tuple(self._map_members(convert, self._member_values(val)))
        return map_values(self._entries(), val, lambda _, spec, value: convert(spec, value))


def _has_entry(spec: Any, key: NestedKey) -> bool:
    """Whether the spec, or any member of it, has the entry."""
    if isinstance(spec, StackedComposite):
        return any(_has_entry(member, key) for member in spec.members)
    name, *rest = require_key(key)
    if not isinstance(spec, SpecMapping) or name not in spec:
        return False
    return not rest or _has_entry(spec[name], tuple(rest))


# Code written for TorchRL asks `isinstance(spec, Composite)` of this kind too.
Composite.register(StackedComposite)


def stack_of(specs: Sequence[TensorSpec], dim: int) -> Any:
    """The specs along a new dim, whatever their kinds."""
    if isinstance(specs[0], SpecMapping):
        return StackedComposite._from_members(specs, dim)
    return Stacked._from_members(specs, dim)


def _family(spec: TensorSpec) -> type:
    """The kind that other specs must have for `torch.stack` to put them beside this one."""
    if isinstance(spec, SpecMapping):
        return Composite
    if isinstance(spec, Stacked):
        return _family(spec.members[0])
    return base_kind(type(spec))


@TensorSpec.implements_for_spec(torch.stack)
def _stack(tensors: Sequence[Any], dim: int = 0, out: None = None) -> Any:
    if out is not None:
        raise NotImplementedError("specs cannot be stacked into an existing one")
    first = tensors[0]
    for spec in tensors:
        if not isinstance(spec, TensorSpec) or not issubclass(_family(spec), _family(first)):
            kinds = f"a {kind_of(first)} and a {kind_of(spec)}"
            raise SpecError(f"cannot stack {kinds}: the kinds differ")
    members = [spec.clone() if spec._is_detached() else spec for spec in tensors]
    return stack_of(members, as_dim(dim, first.ndim + 1))


T = TypeVar("T", bound=TensorSpec)


def contains_lazy_spec(spec: TensorSpec) -> bool:
    """Whether a spec is a lazy stack, or holds one at any depth.

    Args:
        spec: Any spec.

    Returns:
        True if there is a Stacked or a StackedComposite in it.

    Example:
        >>> import torch
        >>> import tensorspecs as ts
        >>> ts.contains_lazy_spec(torch.stack([ts.Binary(2), ts.Binary(2)]))
        False
        >>> ts.contains_lazy_spec(torch.stack([ts.Binary(2), ts.Binary(3)]))
        True
    """
    return any(isinstance(part, LazyStack) for part in (spec, *descendants(spec)))


def check_no_exclusive_keys(spec: TensorSpec, recurse: bool = True) -> bool:
    """Whether all members of a stack of Composites have the same keys.

    Args:
        spec: Any spec.
        recurse: Also look at every stack inside the spec.

    Returns:
        False if some member has a key that another lacks. True for a spec without stacks.

    Example:
        >>> import torch
        >>> import tensorspecs as ts
        >>> team = torch.stack([ts.Composite(a=ts.Unbounded((2,))), ts.Composite()])
        >>> ts.check_no_exclusive_keys(team)
        False
    """
    inner = list(spec._children())
    if isinstance(spec, StackedComposite):
        shared = len(spec.keys())
        if any(len(member.keys()) != shared for member in spec.members):
            return False
        inner += spec.values()
    return not recurse or all(map(check_no_exclusive_keys, inner))


def consolidate_spec(
    spec: T, recurse_through_entries: bool = True, recurse_through_stack: bool = True
) -> T:
    """Give all members of a stack of Composites the same keys.

    Args:
        spec: Any spec.
        recurse_through_entries: Also consolidate the entries.
        recurse_through_stack: Also consolidate the members of a stack.

    Returns:
        A copy, in which a member that lacked a key has an entry without elements for it.

    Example:
        >>> import torch
        >>> import tensorspecs as ts
        >>> team = torch.stack([ts.Composite(a=ts.Unbounded((2,))), ts.Composite()])
        >>> ts.consolidate_spec(team)[1]["a"].shape
        torch.Size([0])
    """

    def consolidate(inner: Any) -> Any:
        return consolidate_spec(inner, recurse_through_entries, recurse_through_stack)

    if not isinstance(spec, SpecMapping):
        if recurse_through_entries:
            return spec._map_children(consolidate)
        return spec.clone()
    result = spec.clone()
    if isinstance(result, StackedComposite):
        if recurse_through_stack:
            result.members = list(map(consolidate, result.members))
        _add_missing_entries(result.members)
    if recurse_through_entries:
        for name, inner in result.items():
            if inner is not None and contains_lazy_spec(inner):
                result.set(name, consolidate(inner))
    return result


def _add_missing_entries(members: list[Any]) -> None:
    """Give each member an entry without elements for every key that only others have."""
    examples: dict[str, list[Any]] = {}
    for member in members:
        for name, inner in member.items():
            examples.setdefault(name, []).append(inner)
    for member in members:
        for name in examples:
            if name not in member:
                member.set(name, _blank(examples[name], member.ndim))


def _blank(examples: list[Any], batch_dims: int) -> Any:
    """A spec like the examples that has no elements."""
    first = examples[0]
    if any(type(example) is not type(first) for example in examples):
        raise SpecError("the members that have this key disagree on its kind of spec")
    if first is None:
        return None
    if isinstance(first, SpecMapping):
        return first.empty()
    if isinstance(first, Stacked):
        member_dims = batch_dims - int(first.dim < batch_dims)
        return Stacked(*[_blank(first.members, member_dims) for _ in first.members], dim=first.dim)
    dims = range(first.ndim - first._event_dims)
    differing = [dim for dim in dims if any(e.shape[dim] != first.shape[dim] for e in examples)]
    emptied = differing or dims[batch_dims:]
    return first[tuple(slice(0 if dim in emptied else None) for dim in dims)]
