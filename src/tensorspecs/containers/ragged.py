"""The values of unlike agents as one dense batch, and back."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tensorspecs.containers.gated import Gated
from tensorspecs.containers.padding import blend, grow, like, slots_of
from tensorspecs.containers.record import Record
from tensorspecs.containers.stack import Stack
from tensorspecs.core.dtypes import dtype_name
from tensorspecs.core.errors import SpecError, at_key
from tensorspecs.core.indexing import ALL
from tensorspecs.core.shapes import Shape, ends_with
from tensorspecs.core.spec import TensorSpec
from tensorspecs.core.trees import (
    MISSING,
    entry,
    is_batched_tree,
    is_tree,
    join,
    names_of,
    plain,
    require_tree,
    take,
    tensordict,
)


class Padded(NamedTuple):
    """A dense value, and bools of the same keys and shapes that are true where it is no padding."""

    value: Any
    valid: Any


def pad(spec: TensorSpec, value: Any) -> Padded:
    """A value of a stack, with its members' tensors zero-padded to one size and stacked densely.

    A key that only some members have is all padding in the others. The slots of a Sequence, Graph
    or OneOf that do not count are not valid either. Gradients pass through.

    Args:
        spec: A stack of specs, or a spec that holds some. Any other spec needs no padding.
        value: A value with any leading dims. It may lack entries, and those that the spec does
            not name are left out.

    Returns:
        The named tuple `(value, valid)`.

    Example:
        >>> from tensorspecs import Unbounded
        >>> spec = torch.stack([Unbounded((1,)), Unbounded((2,))])
        >>> pad(spec, spec.one()).valid
        tensor([[ True, False],
                [ True,  True]])
    """
    if isinstance(spec, Stack):
        parts = spec._usable_parts(value)
        values, flags = zip(*map(pad, spec.members, parts), strict=True)
        dim = spec._place(spec.members[0], parts[0])
        return Padded(_stack(list(values), dim), _stack(list(flags), dim))
    if not isinstance(spec, Record):
        _require_tensor(value)
        if not ends_with(value.shape, spec.shape):
            raise SpecError(f"the shape {tuple(value.shape)} does not end in {tuple(spec.shape)}")
        return Padded(value, torch.ones_like(value, dtype=torch.bool))
    require_tree(value)
    padded = _each_given(spec, value, lambda _, part, x: pad(part, x))
    valid = {name: own.valid for name, own in padded.items()}
    if isinstance(spec, Gated):
        given = {name: spec._required(value, name) for name in spec._entries()}
        live = spec._live(given, spec._widths_of(given))
        valid = {name: blend(live[name], x) if name in live else x for name, x in valid.items()}
    dense = {name: own.value for name, own in padded.items()}
    return Padded(like(value, dense), like(value, valid))


def unpad(spec: TensorSpec, value: Any) -> Any:
    """The inverse of `pad`: each member's own part of a dense value, in the form of a sample.

    The sizes come from the spec, so the value may be new, such as the output of a policy.

    Args:
        spec: The spec that `pad` takes. Its members may have no dynamic dims.
        value: A dense value with any leading dims. It may lack entries.
    """
    if isinstance(spec, Stack):
        spec._usable_parts(value)  # says why, if the value does not divide among the members
    extent = spec._extent(value)
    if extent is None or len(extent) < spec.ndim:
        raise SpecError(f"expected a padded value with the dims {tuple(spec.shape)} of the spec")
    return _cut(spec, plain(value), tuple(extent[: len(extent) - spec.ndim]))


def _each_given(spec: Record, value: Any, make: Any) -> dict[str, Any]:
    """`make(name, spec, value)` for the entries that the value has."""

    def made(name: str, part: TensorSpec) -> Any:
        x = entry(value, name)
        return x if x is MISSING else make(name, part, x)

    return {name: x for name, x in spec._each(made).items() if x is not MISSING}


def _require_tensor(x: Any) -> None:
    if not isinstance(x, Tensor) or x.is_nested:
        found = "nested tensor" if isinstance(x, Tensor) else type(x).__name__
        raise SpecError(f"expected a dense tensor, got a {found}; encode it, or leave it out")


def _stack(parts: list[Any], dim: int) -> Any:
    """Dense values along a new dim, each grown to the largest. A missing one is all zeros."""
    present = [part for part in parts if part is not MISSING]
    first = present[0]
    if len({_describe(part) for part in present}) > 1:
        found = " and ".join(dict.fromkeys(map(_describe, present)))
        raise SpecError(f"the members have {found}; make them alike, or give them different keys")
    size = tuple(map(max, zip(*(getattr(part, "shape", ()) for part in present), strict=False)))
    if not is_tree(first):
        return torch.stack(
            [first.new_zeros(size) if part is MISSING else grow(part, size) for part in parts], dim
        )
    entries = {}
    for name in dict.fromkeys(name for part in present for name in names_of(part)):
        try:
            entries[name] = _stack([p if p is MISSING else entry(p, name) for p in parts], dim)
        except SpecError as error:
            raise at_key(name, error) from None
    if not is_batched_tree(first):
        return entries
    return tensordict(entries, (*size[:dim], len(parts), *size[dim:]), first.device)


def _describe(x: Any) -> str:
    """What values must share to be stacked."""
    return "nested entries" if is_tree(x) else f"{dtype_name(x.dtype)} in {x.ndim} dims"


def _cut(spec: TensorSpec, x: Any, lead: Shape) -> Any:
    """`unpad` for tensors in plain dicts, behind the dims `lead`."""
    if isinstance(spec, Stack):
        dim, count = len(lead) + spec.dim, len(spec.members)
        if slots_of(x, dim) not in (count, None):
            raise SpecError(f"dim {dim} has size {slots_of(x, dim)}, but there are {count} members")
        parts = [take(x, (*[ALL] * dim, i)) for i in range(count)]
        return join([_cut(m, own, lead) for m, own in zip(spec.members, parts, strict=True)], dim)
    if -1 in spec.shape:
        raise SpecError(f"the spec's shape {tuple(spec.shape)} does not say where padding begins")
    batch = (*lead, *spec.shape)
    if not isinstance(spec, Record):
        _require_tensor(x)
        if x.ndim != len(batch) or any(a < b for a, b in zip(x.shape, batch, strict=True)):
            raise SpecError(f"the shape {tuple(x.shape)} is no padding of {batch}")
        return x[tuple(map(slice, batch))]
    require_tree(x)

    def cut(name: str, part: TensorSpec, own: Any) -> Any:
        if not isinstance(spec, Gated):
            return _cut(part, own, lead)
        if name not in spec._padded:
            return _cut(part, own, batch)
        width, most = slots_of(own, len(batch)) or 0, spec._limits()[name]
        return _cut(part, own, (*batch, width if most is None else min(width, most)))

    return spec._wrap(_each_given(spec, x, cut), batch)
