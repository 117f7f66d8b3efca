"""Questions about lazy stacks, and filling in the keys that only some of their members have."""

from typing import Any

from tensorspecs.containers.lazy_stack import LazyStack
from tensorspecs.containers.mapping import SpecMapping
from tensorspecs.containers.stacked import Stacked, StackedComposite
from tensorspecs.core.errors import SpecError
from tensorspecs.core.spec import TensorSpec


def contains_lazy_spec(spec: TensorSpec) -> bool:
    """Whether the spec is, or holds, a lazy stack."""
    if isinstance(spec, LazyStack):
        return True
    return isinstance(spec, SpecMapping) and any(map(contains_lazy_spec, spec.values()))


def check_no_exclusive_keys(spec: TensorSpec, recurse: bool = True) -> bool:
    """Whether all members of a stack have the same keys.

    Args:
        spec: Any spec. One that is no stack of Composites has no such keys itself.
        recurse: Also look at every stack inside the spec.
    """
    if not isinstance(spec, SpecMapping):
        return True
    inner = spec._child_mappings()
    if isinstance(spec, StackedComposite):
        shared = len(spec.keys())
        if any(len(member.keys()) != shared for member in spec.members):
            return False
        inner += spec.values()
    return not recurse or all(map(check_no_exclusive_keys, inner))


def consolidate_spec(
    spec: TensorSpec, recurse_through_entries: bool = True, recurse_through_stack: bool = True
) -> Any:
    """A copy in which every member of a stack has every key, with no elements where it had none.

    Args:
        spec: The spec.
        recurse_through_entries: Also consolidate the entries.
        recurse_through_stack: Also consolidate the members of a stack.

    Example:
        >>> import torch
        >>> from tensorspecs import Composite, Unbounded
        >>> team = torch.stack([Composite(a=Unbounded((2,))), Composite()])
        >>> _, second = consolidate_spec(team).unbind(0)
        >>> second["a"].shape
        torch.Size([0])
    """
    spec = spec.clone()
    if not isinstance(spec, SpecMapping):
        return spec
    options = (recurse_through_entries, recurse_through_stack)
    if isinstance(spec, StackedComposite):
        if recurse_through_stack:
            spec.members = [consolidate_spec(member, *options) for member in spec.members]
        examples: dict[str, list[Any]] = {}
        for member in spec.members:
            for name, entry in member.items():
                examples.setdefault(name, []).append(entry)
        for member in spec.members:
            for name in [name for name in examples if name not in member]:
                member.set(name, _blank(examples[name], member.ndim))
    if not recurse_through_entries:
        return spec
    for name, entry in spec.items():
        if isinstance(entry, SpecMapping):
            spec.set(name, consolidate_spec(entry, *options))
    return spec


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
