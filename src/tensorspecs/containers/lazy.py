"""Questions about lazy stacks, and filling in the keys that only some of their members have."""

from typing import Any, TypeVar

from tensorspecs.containers.container import descendants
from tensorspecs.containers.lazy_stack import LazyStack
from tensorspecs.containers.mapping import SpecMapping
from tensorspecs.containers.stacked import Stacked, StackedComposite
from tensorspecs.core.errors import SpecError
from tensorspecs.core.spec import TensorSpec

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
        for name, entry in result.items():
            if entry is not None and contains_lazy_spec(entry):
                result.set(name, consolidate(entry))
    return result


def _add_missing_entries(members: list[Any]) -> None:
    """Give each member an entry without elements for every key that only others have."""
    examples: dict[str, list[Any]] = {}
    for member in members:
        for name, entry in member.items():
            examples.setdefault(name, []).append(entry)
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
