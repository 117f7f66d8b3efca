"""Under the switch: building, reshaping, moving and comparing specs as TorchRL does."""

# ruff: noqa: SLF001

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tensorspecs.containers import Composite
from tensorspecs.containers.container import require_key
from tensorspecs.containers.lazy_stack import LazyStack
from tensorspecs.containers.mapping import Readers, SpecMapping
from tensorspecs.core.arrays import as_tensor
from tensorspecs.core.devices import HOST
from tensorspecs.core.dtypes import widen
from tensorspecs.core.fields import Field
from tensorspecs.core.indexing import ALL, Index
from tensorspecs.core.leaf import Leaf
from tensorspecs.core.params import Compact, Param
from tensorspecs.core.registry import base_kind
from tensorspecs.core.shape_ops import ShapeOp
from tensorspecs.core.shapes import Shape, as_shape, concrete, expands_to
from tensorspecs.core.spec import TensorSpec
from tensorspecs.kinds import (
    Binary,
    Bounded,
    Categorical,
    MultiCategorical,
    MultiOneHot,
    OneHot,
    Unbounded,
    UnboundedDiscrete,
)
from tensorspecs.kinds.discrete import Discrete
from tensorspecs.kinds.interval import Interval

_TREE_OPTIONS = ("shape", "batch_size", "device", "data_cls", "step_mdp_static")

# Building


class TruncatedBound(Param[Tensor]):
    """A bound whose fraction an integer dtype cuts off, as it cuts off those of the data."""

    def fit(self, spec: Leaf, value: Compact | None) -> Compact | None:
        if not spec.dtype.is_floating_point:
            if isinstance(value, Tensor) and value.is_floating_point():
                value = value.trunc()
            elif isinstance(value, float) and math.isfinite(value):
                value = math.trunc(value)
        return super().fit(spec, value)


def _default_dtype(spec: Interval, dtype: torch.dtype | None, domain: str | None) -> Any:
    """`domain` has no say in the dtype."""
    if dtype is None and isinstance(spec, UnboundedDiscrete):
        return torch.int64
    return dtype


_INIT_TREE, _INIT_GROUPS = Composite.__init__, MultiCategorical.__init__


def _init_tree(spec: Any, *entries: Any, **named: Any) -> None:
    """A nested key replaces what an earlier key has put there, as TorchRL's transforms expect."""
    if len(entries) != 1 or not isinstance(entries[0], dict):
        _INIT_TREE(spec, *entries, **named)
        return
    names = named.pop("names", None)
    _INIT_TREE(spec, **{name: named.pop(name) for name in _TREE_OPTIONS if name in named})
    for key, entry in (*entries[0].items(), *named.items()):
        spec.set(key, entry)
    if names is not None:
        spec.names = names


def _init_groups(spec: Any, nvec: Any, shape: Any = None, *arguments: Any, **options: Any) -> None:
    """A single number is one group."""
    if shape is None and as_tensor(nvec).ndim == 0:
        shape = (1,)
    _INIT_GROUPS(spec, nvec, shape, *arguments, **options)


# Shapes


def _expand(spec: Any, *shape: Any) -> Any:
    """A spec without bounds also expands to its own first dims, as model-based envs ask of it."""
    sizes = as_shape(shape[0] if len(shape) == 1 else shape)
    extra = spec.ndim - len(sizes)
    if sizes and extra > 0 and spec.shape[: len(sizes)] == sizes:
        return spec._rebatch(Index(spec.shape, (*[ALL] * len(sizes), *[0] * extra), 0))
    return TensorSpec.expand(spec, sizes)


def _rebatch_bits(spec: Binary, op: ShapeOp) -> Binary:
    """Any dim of a Binary may change."""
    if len(op.old) < spec.ndim or spec.scalar:
        return Leaf._rebatch(spec, op)
    single_bits = spec.clone()
    vars(single_bits)["scalar"] = True
    result = Leaf._rebatch(single_bits, op)
    vars(result)["scalar"] = not result.shape
    return result


def _squeeze(spec: Leaf, dim: Any = None) -> Leaf:
    """Without `dim`, a vector stays one, and any other spec loses all its dims of size 1."""
    if dim is None and spec.ndim == 1:
        return spec
    return TensorSpec.squeeze(spec, range(spec.ndim) if dim is None else dim)


def _assign_to_groups(spec: Any, field: Field, value: Any) -> None:
    """Keep the data in the spec when a transform assigns nothing but its new shape."""
    is_built_in = type(spec) in (OneHot, MultiOneHot, MultiCategorical)
    if field.name == "shape" and is_built_in and not _has_edits_or_options(spec):
        regrouped = _regrouped(spec, as_shape(value))
        if regrouped is not None:
            vars(spec).clear()
            vars(spec).update(vars(regrouped))
            object.__setattr__(spec, "__class__", type(regrouped))
            spec._open_edits()
            return
    Leaf._assign(spec, field, value)


def _has_edits_or_options(spec: Leaf) -> bool:
    """Whether there is more to the spec than `_regrouped` would keep."""
    if spec._edits is not None and spec._edits.are_pending():
        return True
    state = spec._state()
    return state["mask"] is not None or not spec._fields["start"].is_default(state["start"])


def _regrouped(spec: Any, shape: Shape) -> Leaf | None:
    """A spec that holds the old one's values in a new shape, or `None` if the old one does."""
    old = spec.shape
    if not (old and shape and old[-1]) or -1 in (*old, *shape):
        return None
    is_one_hot = isinstance(spec, OneHot)
    nvec = torch.tensor(spec._group_sizes()) if is_one_hot else spec._param("nvec", HOST)
    if shape[-1] == old[-1] and (is_one_hot or expands_to(nvec.shape, shape)):
        return None
    options = {"shape": shape, "device": spec.device, "dtype": spec.dtype}
    copies, rest = divmod(shape[-1], old[-1])
    are_rows_joined = shape[:-1] == old[: len(shape) - 1] and copies > 1 and not rest
    if are_rows_joined and nvec.ndim <= 1:  # as CatFrames and FlattenObservation join them
        if is_one_hot:
            return MultiOneHot(nvec.repeat(copies).tolist(), **options)
        return MultiCategorical(nvec.expand(old[-1]).repeat(copies), **options)
    if not is_one_hot and [n for n in old if n != 1] == [n for n in shape if n != 1]:
        return MultiCategorical(nvec.expand(old).reshape(shape), **options)
    # Where the groups have gone is unknown, so the result holds more than the data.
    wider = Binary(**options) if is_one_hot else MultiCategorical(nvec.max(), **options)
    vars(wider)["_is_too_wide"] = True
    return wider


# Moving and walking


def _to(spec: Any, *arguments: Any, **options: Any) -> Any:
    """The entries that are there already stay the same objects, and so follow their masks."""
    result = TensorSpec.to(spec, *arguments, **options)
    if result is not spec and len(arguments) == 1 and not options:
        result.entries.update(Composite.entries.map(spec.entries, lambda x: x.to(*arguments)))
    return result


def _get_item(spec: Any, index: Any) -> Any:
    """TorchRL reads ten entries by name at each step of an environment."""
    if type(index) is str and index in spec.entries:
        return spec.entries[index]
    return SpecMapping.__getitem__(spec, index)


def walk_into_stacks(spec: Any, nested: bool, leaves_only: bool) -> Readers:
    """A walk in which the entries of a stack are its members, named `"0"`, `"1"`, and so on."""
    if isinstance(spec, LazyStack):
        children = {str(position): member for position, member in enumerate(spec.members)}
    else:
        children = dict(spec.items())
    for name, child in children.items():
        is_branch = isinstance(child, (SpecMapping, LazyStack))
        if nested and is_branch:
            for key, read in walk_into_stacks(child, nested, leaves_only):
                yield (name, *require_key(key)), read
        if not (leaves_only and is_branch):
            yield name, partial(children.get, name)


# Comparing


def _have_close_bounds(spec: Any, other: Any) -> bool:
    """Floating bounds need only be close, and an Unbounded has the ends of its dtype as bounds."""
    if TensorSpec.__eq__(spec, other):
        return True
    if base_kind(type(spec)) not in (Bounded, Unbounded) or base_kind(type(other)) is not Bounded:
        return False
    spec, other = spec._preview(), other._preview()
    if _differ(spec, other, "shape", "dtype", "device", "labels", "units"):
        return False
    compare = torch.isclose if spec.dtype.is_floating_point else torch.eq
    pairs = zip(spec._host_bounds(), other._host_bounds(), strict=True)
    return all(compare(widen(ours), widen(theirs)).all() for ours, theirs in pairs)


def _are_same_bits(spec: Any, other: Any) -> bool:
    """A Binary equals a Categorical of two categories."""
    if type(spec) is Binary and type(other) is Categorical:
        spec = Categorical(2, spec.shape, spec.device, spec.dtype, spec._state()["mask"])
    return TensorSpec.__eq__(spec, other)


def _differ(a: TensorSpec, b: TensorSpec, *names: str) -> bool:
    return any(getattr(a, name) != getattr(b, name) for name in names)


ATTRIBUTES: dict[type, dict[str, Any]] = {
    # TorchRL's other modules use these private attributes.
    TensorSpec: {
        "_device": property(lambda spec: spec.device),
        "_safe_shape": property(lambda spec: torch.Size(concrete(spec.shape))),
    },
    LazyStack: {"_specs": property(lambda spec: spec.members)},
    Composite: {
        "__init__": _init_tree,
        "_specs": property(lambda spec: spec.entries),
        "to": _to,
        "__getitem__": _get_item,
    },
    Interval: {"_default_dtype": _default_dtype, "squeeze": _squeeze, "__eq__": _have_close_bounds},
    Unbounded: {"expand": _expand},
    Categorical: {"expand": _expand, "squeeze": _squeeze},
    Discrete: {"_is_too_wide": False},
    Binary: {
        "_transient": (*Binary._transient, "_is_too_wide"),
        "_rebatch": _rebatch_bits,
        "__eq__": _are_same_bits,
    },
    OneHot: {"_assign": _assign_to_groups},
    MultiCategorical: {
        "_transient": (*MultiCategorical._transient, "_is_too_wide"),
        "__init__": _init_groups,
        "_assign": _assign_to_groups,
    },
}
