"""Under the switch: `is_in`, `project` and `index` with TorchRL's results.

Where TorchRL would fail, or cannot express the spec, the methods of `Leaf` answer.
"""

# ruff: noqa: SLF001

from typing import Any

import torch
from torch import Tensor

from tensorspecs.containers import Choice, Composite
from tensorspecs.containers.lazy_stack import LazyStack
from tensorspecs.core import nested
from tensorspecs.core.dtypes import inexact, saturate, widen
from tensorspecs.core.errors import SpecError, map_entries, refuse_any
from tensorspecs.core.leaf import Leaf
from tensorspecs.core.overrides import has_overridden
from tensorspecs.core.shapes import ends_with
from tensorspecs.core.spec import TensorSpec
from tensorspecs.core.tracing import is_tracing
from tensorspecs.interop.torchrl.samples import can_split, choose, group_sizes, join_groups
from tensorspecs.interop.torchrl.sharing import bounds_of
from tensorspecs.kinds import (
    Bounded,
    Categorical,
    MultiCategorical,
    OneHot,
    Unbounded,
)
from tensorspecs.kinds.discrete import Discrete
from tensorspecs.kinds.interval import Interval

_ENUMERATE_CHOICE = Choice.enumerate

# Membership


def _leaf_is_in(spec: Any, val: Any) -> bool:
    """Whether a value is a member. Except in a Bounded, a dim of size 1 stands for any size."""
    if not _is_dense(val):
        return Leaf.is_in(spec, val)
    if _is_squeezed(spec, val):
        val = val[None]
    if not isinstance(spec, Bounded):
        val = _with_spec_dims(spec, val)
    support = spec._support_on(val.device)
    if support.mask is not None and val.dtype is not spec.dtype:  # any dtype will do then
        cast = saturate(val, spec.dtype)
        return not inexact(val, cast).any() and Leaf.is_in(spec, cast)
    if _has_unknown_size(spec):
        return val.dtype is spec.dtype and ends_with(val.shape, spec.shape)
    return Leaf.is_in(spec, val)


def _with_spec_dims(spec: Leaf, x: Tensor) -> Tensor:
    """The tensor with each dim along which the spec broadcasts moved to the front."""
    for dim in range(-min(spec.ndim, x.ndim), 0):
        if spec.shape[dim] == 1 and x.shape[dim] != 1:
            x = x.unsqueeze(0).transpose(0, dim)
    return x


def _is_squeezed(spec: Leaf, x: Tensor) -> bool:
    """Whether it is a scalar for a spec of one element, which these two kinds take."""
    return x.ndim == 0 and spec.shape == (1,) and isinstance(spec, (Bounded, MultiCategorical))


def _is_dense(val: Any) -> bool:
    return isinstance(val, Tensor) and not val.is_nested and val.layout is torch.strided


def _has_unknown_size(spec: Any) -> bool:
    """Whether it is a Categorical with n=-1, of which TorchRL holds any number a member."""
    return getattr(spec, "_stored_n", 0) < 0 and spec._support_on(spec.device).mask is None


def _composite_is_in(spec: Any, val: Any) -> bool:
    """Whether each entry is a member, whatever its leading dims."""
    if not nested.is_tree(val) or nested.is_ragged(val) or has_overridden(spec, "valid", "check"):
        return TensorSpec.is_in(spec, val)
    if spec.data_cls not in (None, dict, type(val)):
        return False
    for name, entry in _entries_with_values(spec).items():
        part = nested.entry(val, name)
        if part is nested.MISSING or not entry.is_in(part):
            return False
    return True


def _entries_with_values(spec: Composite) -> dict[str, TensorSpec]:
    entries = spec._entries().items()
    return {name: x for name, x in entries if x is not None and not x._describes_nothing()}


# Projection


def _leaf_project(spec: Any, val: Any) -> Any:
    """The value if it is a member, and else what the hook `_project` makes of it."""
    if not _is_dense(val):
        return Leaf.project(spec, val)
    if spec._overrides and not is_tracing() and spec.is_in(val):
        return val
    if _is_squeezed(spec, val):
        return spec._project(val[None])[0]
    return spec._project(val)


def _clamp(spec: Any, x: Tensor) -> Tensor:
    """A value within the bounds, in a dtype that is at least as wide as its own. NaN stays."""
    _require_shape(spec, x)
    low, high = bounds_of(spec, x.device)
    if x.is_floating_point() or spec.dtype.is_floating_point:
        dtype = torch.promote_types(x.dtype, spec.dtype)
        return x.to(dtype).clamp(low.to(dtype), high.to(dtype))
    dtype = x.dtype if x.dtype.itemsize > spec.dtype.itemsize else spec.dtype
    return saturate(x, torch.int64).clamp(low.long(), high.long()).to(dtype)


def _cast(spec: Any, x: Tensor) -> Tensor:
    """A value of an Unbounded, in its dtype."""
    _require_shape(spec, x)
    _refuse_nan(x, spec.dtype)
    return x.to(spec.dtype)


def _nearest_category(spec: Any, x: Tensor) -> Any:
    """Categories in range. Each that the mask forbids is replaced by a random legal one."""
    if _has_unknown_size(spec):
        return x
    _require_shape(spec, x)
    support = spec._support_on(x.device)
    categories = support.categories
    if support.mask is None and not isinstance(spec, MultiCategorical):
        whole = x.round() if x.is_floating_point() else x.long()
        return whole.clamp(*categories.ends).to(x.dtype)
    _refuse_nan(x, torch.int64)
    if support.mask is None or not can_split(categories):
        return support.nearest(x)
    indices = saturate(x, torch.int64) - categories.first
    groups = indices.unbind(-1) if categories.side_by_side else [indices]
    masks = support.mask.split(group_sizes(categories), -1)
    groups = [_legal_indices(*pair) for pair in zip(groups, masks, strict=True)]
    return (join_groups(categories, groups) + categories.first).to(x.dtype)


def _legal_indices(indices: Tensor, flags: Tensor) -> Tensor:
    flags = flags.expand(*indices.shape, -1)
    in_range = indices.clamp(0, flags.shape[-1] - 1)
    illegal = (in_range != indices) | ~flags.gather(-1, in_range[..., None])[..., 0]
    return indices.masked_scatter(illegal, choose(flags[illegal]))


def _drawn_one_hot(spec: Any, x: Tensor) -> Any:
    """One-hots that are drawn with the value as weights, or under a mask from the legal ones."""
    _require_shape(spec, x)
    _refuse_nan(x, torch.bool)
    support = spec._support_on(x.device)
    categories, mask = support.categories, support.mask
    if is_tracing() or (mask is not None and x.is_floating_point()):
        return support.nearest(x)
    if Leaf.is_in(spec, x):
        return x
    sizes = group_sizes(categories)
    groups = widen(x).split(sizes, -1)
    if mask is not None:
        chosen = [_legal_choice(*pair) for pair in zip(groups, mask.split(sizes, -1), strict=True)]
        return categories.values(join_groups(categories, chosen)).to(x.dtype)
    if not all(map(_are_weights, groups)):
        return support.nearest(x)
    return categories.values(join_groups(categories, [choose(group) for group in groups]))


def _legal_choice(one_hot: Tensor, flags: Tensor) -> Tensor:
    legal = one_hot * flags
    return _legal_indices(legal.argmax(-1).where(legal.any(-1), -1), flags)


def _are_weights(x: Tensor) -> bool:
    return bool(((x >= 0) & x.isfinite()).all() and x.any(-1).all())


def _require_shape(spec: Leaf, x: Tensor) -> None:
    if x.ndim < spec.ndim or not ends_with(_with_spec_dims(spec, x).shape, spec.shape):
        raise SpecError(
            f"cannot project a value of shape {tuple(x.shape)}, "
            f"which does not end in {tuple(spec.shape)}"
        )


def _refuse_nan(x: Tensor, dtype: torch.dtype) -> None:
    if x.is_floating_point() and not dtype.is_floating_point:
        refuse_any(x.isnan(), "the element{} to be projected is NaN, which is near no member")


def _composite_project(spec: Any, val: Any) -> Any:
    """The value, with each of its entries projected."""
    if nested.is_ragged(val):
        return nested.rebind(val, spec._projection(val, None, None))
    nested.require_tree(val)
    projected = map_entries(
        _entries_with_values(spec),
        lambda name, entry: entry.project(nested.require_entry(val, name)),
    )
    return nested.rebind(val, projected)


def _stack_is_in(spec: Any, val: Any) -> bool:
    """Whether each member holds its part of the value."""
    try:
        parts = spec._member_values(val)
    except SpecError:
        return False
    return all(member.is_in(part) for member, part in zip(spec.members, parts, strict=True))


def _stack_project(spec: Any, val: Any) -> Any:
    """The members' projections of their parts of the value, side by side."""
    pairs = zip(spec.members, spec._member_values(val), strict=True)
    return spec._join([member.project(nested.shallow_copy(part)) for member, part in pairs])


# Indexing


def _index(spec: Categorical, index: Tensor, tensor_to_index: Tensor) -> Tensor:
    """One number picks one element of a vector, without a dim."""
    picked = Discrete.index(spec, index, tensor_to_index)
    return picked[0] if index.ndim == 0 and tensor_to_index.ndim == 1 else picked


#: For a method with TorchRL's parameters, the function that serves it in each class.
METHODS: dict[tuple[str, ...], dict[type, Any]] = {
    ("is_in", "val"): {
        Interval: _leaf_is_in,
        Discrete: _leaf_is_in,
        Composite: _composite_is_in,
        LazyStack: _stack_is_in,
    },
    ("project", "val"): {
        Interval: _leaf_project,
        Discrete: _leaf_project,
        Composite: _composite_project,
        LazyStack: _stack_project,
    },
}

ATTRIBUTES: dict[type, dict[str, Any]] = {
    Bounded: {"_project": _clamp},
    Unbounded: {"_project": _cast},
    Discrete: {"_project": _nearest_category},
    OneHot: {"_project": _drawn_one_hot},
    Categorical: {"index": _index},
    Choice: {"enumerate": lambda spec, use_mask=False: list(_ENUMERATE_CHOICE(spec, use_mask))},
}
