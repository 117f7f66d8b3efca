"""Dividing a value, a mask or outside data among the members of a lazy stack."""

import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from tensorspecs.containers.container import dims_before_entry, look_up
from tensorspecs.containers.tree import Tree
from tensorspecs.core.arrays import as_tensor
from tensorspecs.core.errors import DimError, Key, SpecError
from tensorspecs.core.indexing import ALL
from tensorspecs.core.masks import is_function, map_arrays
from tensorspecs.core.nested import is_tree, nest
from tensorspecs.core.within import Within

if TYPE_CHECKING:
    from tensorspecs.containers.lazy_stack import LazyStack


def divide(
    stack: "LazyStack",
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


def check_length(stack: "LazyStack", length: int) -> None:
    """Raise unless data of this length has one part for each member."""
    if length != len(stack.members):
        raise SpecError(f"has {length} parts where the stack has its {len(stack.members)} members")


def _any_member_has(stack: "LazyStack", path: Key) -> bool:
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
