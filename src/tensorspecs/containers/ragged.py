"""The values of heterogeneous agents as one dense batch, and back."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tensorspecs.containers.lazy_stack import LazyStack
from tensorspecs.containers.padded import PaddedTree
from tensorspecs.containers.slots import blend, dim_size, pad_to, with_entries
from tensorspecs.containers.tree import Tree, map_values
from tensorspecs.core import nested
from tensorspecs.core.dtypes import dtype_name
from tensorspecs.core.errors import SpecError, map_entries
from tensorspecs.core.indexing import ALL
from tensorspecs.core.nested import MISSING, entry, is_tree, names_of, require_tree
from tensorspecs.core.shapes import Shape, drop_last, ends_with
from tensorspecs.core.spec import TensorSpec


class Padded(NamedTuple):
    """A dense value, and bools of the same keys and shapes that are false in the padding."""

    value: Any
    valid: Any


def pad(spec: TensorSpec, value: Any) -> Padded:
    """Zero-pad the members' tensors in a value of a lazy stack to one size, and stack them.

    A key that only some members have is all padding in the others. The padding of a Sequence,
    Graph or OneOf is marked as not valid too. Gradients pass through.

    Args:
        spec: A stack of specs, or a spec that holds some. Any other spec needs no padding.
        value: A value with any leading dims. It may lack entries, and those that the spec does
            not name are left out.

    Returns:
        The named tuple `(value, valid)`: the dense value, and bool tensors of the same keys
        and shapes that are false in the padding.

    Example:
        >>> import tensorspecs as ts
        >>> spec = torch.stack([ts.Unbounded((1,)), ts.Unbounded((2,))])
        >>> dense, valid = ts.pad(spec, spec.one())
        >>> dense.tolist(), valid.tolist()
        ([[1.0, 0.0], [1.0, 1.0]], [[True, False], [True, True]])
    """
    if isinstance(spec, LazyStack):
        parts = spec._member_values(value)
        values, flags = zip(*map(pad, spec.members, parts), strict=True)
        dim = spec._value_dim(parts[0])
        return Padded(_stack(list(values), dim), _stack(list(flags), dim))
    if not isinstance(spec, Tree):
        _require_tensor(value)
        if not ends_with(value.shape, spec.shape):
            raise SpecError(f"the shape {tuple(value.shape)} does not end in {tuple(spec.shape)}")
        return Padded(value, torch.ones_like(value, dtype=torch.bool))
    require_tree(value)
    results = map_values(spec._entries(), value, lambda _, child, x: pad(child, x))
    dense = {name: result.value for name, result in results.items()}
    valid = {name: result.valid for name, result in results.items()}
    if isinstance(spec, PaddedTree):
        live = spec._live_slots({n: nested.require_entry(value, n) for n in spec._entries()})
        valid |= {name: blend(live[name], valid[name]) for name in valid if name in live}
    return Padded(with_entries(value, dense), with_entries(value, valid))


def unpad(spec: TensorSpec, value: Any) -> Any:
    """The inverse of `pad`: cut each member's part out of a dense value.

    The sizes come from the spec, so the value may be new, such as the output of a policy.

    Args:
        spec: The spec that `pad` takes. Its members may have no dynamic dims.
        value: A dense value with any leading dims. It may lack entries.

    Returns:
        The value in the form of the spec's samples.

    Example:
        >>> import tensorspecs as ts
        >>> spec = torch.stack([ts.Unbounded((1,)), ts.Unbounded((2,))])
        >>> ts.unpad(spec, torch.tensor([[1.0, 0.0], [2.0, 3.0]])).unbind()
        (tensor([1.]), tensor([2., 3.]))
    """
    if isinstance(spec, LazyStack):
        spec._member_values(value)  # says why, if the value does not divide among the members
    shape = spec._value_shape(value)
    if shape is None or len(shape) < spec.ndim:
        raise SpecError(f"expected a padded value with the dims {tuple(spec.shape)} of the spec")
    return _cut(spec, nested.plain(value), tuple(drop_last(shape, spec.ndim)))


def _require_tensor(x: Any) -> None:
    if not isinstance(x, Tensor) or x.is_nested:
        found = "nested tensor" if isinstance(x, Tensor) else type(x).__name__
        raise SpecError(f"expected a dense tensor, got a {found}; encode it, or leave it out")


def _stack(parts: list[Any], dim: int) -> Any:
    """Dense values along a new dim, each padded to the largest. A missing one is all zeros."""
    present = [part for part in parts if part is not MISSING]
    first = present[0]
    if len({_describe(part) for part in present}) > 1:
        found = " and ".join(dict.fromkeys(map(_describe, present)))
        raise SpecError(f"the members have {found}; make them alike, or give them different keys")
    size = tuple(map(max, zip(*(getattr(part, "shape", ()) for part in present), strict=False)))
    shape = (*size[:dim], len(parts), *size[dim:])
    if is_tree(first):
        names = dict.fromkeys(name for part in present for name in names_of(part))
        columns = {name: [x if x is MISSING else entry(x, name) for x in parts] for name in names}
        entries = map_entries(columns, lambda _, column: _stack(column, dim))
        return with_entries(first, entries, shape)
    padded = [first.new_zeros(size) if x is MISSING else pad_to(x, size) for x in parts]
    return torch.stack(padded, dim)


def _describe(x: Any) -> str:
    """What values must share to be stacked."""
    return "nested entries" if is_tree(x) else f"{dtype_name(x.dtype)} in {x.ndim} dims"


def _cut(spec: TensorSpec, x: Any, sample_shape: Shape) -> Any:
    """`unpad` for tensors in plain dicts, behind the dims `sample_shape`."""
    if isinstance(spec, LazyStack):
        dim, count = len(sample_shape) + spec.dim, len(spec.members)
        if dim_size(x, dim) not in (count, None):
            raise SpecError(f"dim {dim} has size {dim_size(x, dim)}, but there are {count} members")
        parts = [nested.take(x, (*[ALL] * dim, i)) for i in range(count)]
        pairs = zip(spec.members, parts, strict=True)
        return nested.join([_cut(member, part, sample_shape) for member, part in pairs], dim)
    if -1 in spec.shape:
        raise SpecError(f"the spec's shape {tuple(spec.shape)} does not say where padding begins")
    batch = (*sample_shape, *spec.shape)
    if not isinstance(spec, Tree):
        _require_tensor(x)
        if x.ndim != len(batch) or any(a < b for a, b in zip(x.shape, batch, strict=True)):
            raise SpecError(f"the shape {tuple(x.shape)} is no padding of {batch}")
        return x[tuple(map(slice, batch))]
    require_tree(x)

    def cut(name: str, child: TensorSpec, value: Any) -> Any:
        if not isinstance(spec, PaddedTree):
            return _cut(child, value, sample_shape)
        if name not in spec._default_widths:
            return _cut(child, value, batch)
        width = dim_size(value, len(batch)) or 0
        return _cut(child, value, (*batch, spec._capacity(name, {name: width})))

    return spec._assemble(map_values(spec._entries(), x, cut), batch)
