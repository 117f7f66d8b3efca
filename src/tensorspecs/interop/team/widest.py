"""One spec that holds the values of unlike agents, and the way into it and out of it."""

from collections.abc import Hashable
from typing import Any

import numpy as np
from torch import Tensor

from tensorspecs.containers import Composite, Tuple
from tensorspecs.containers.walk import entry_of
from tensorspecs.core.errors import SpecError, map_entries
from tensorspecs.core.leaf import Leaf
from tensorspecs.core.nested import entry
from tensorspecs.core.overrides import has_new_rules
from tensorspecs.core.printing import kind_of
from tensorspecs.core.shapes import Shape
from tensorspecs.core.spec import TensorSpec
from tensorspecs.interop.forms import Array, box_spec, form_of, torch_dtype
from tensorspecs.kinds import Binary, Categorical, MultiCategorical, Unbounded
from tensorspecs.kinds.interval import Interval

#: The spec of each agent at one key, or `None` if the agent lacks that key.
ByAgent = dict[Hashable, TensorSpec | None]
_WAY_OUT = "make a Team for each sort of agent with agents=, or make their spaces alike"


def widest(specs: ByAgent, is_action: bool) -> TensorSpec:
    """The spec with every agent's keys, elements and values."""
    present = {agent: spec for agent, spec in specs.items() if spec is not None}
    first = next(iter(present.values()))
    are_equal = all(spec == first for spec in present.values())
    if are_equal and len(present) == len(specs):
        return first
    _require_one_sort(present)
    if isinstance(first, (Composite, Tuple)):
        return _widest_tree(specs, isinstance(first, Tuple), is_action)
    if _can_widen(first):
        return _widest_leaf(list(present.values()))
    if not are_equal:
        a, b = _two_that_differ(present)
        raise SpecError(
            f"the agents {a!r} and {b!r} differ in their {kind_of(first)}, which cannot be padded; "
            + _WAY_OUT
        )
    if is_action:  # no mask could make it certain for the others
        a, b = _two_that_differ(specs)
        raise SpecError(
            f"only one of the agents {a!r} and {b!r} has this {kind_of(first)}; {_WAY_OUT}"
        )
    return first


def _can_widen(spec: TensorSpec) -> bool:
    return isinstance(spec, (Interval, Categorical, MultiCategorical)) and not has_new_rules(spec)


def _require_one_sort(specs: dict[Hashable, TensorSpec]) -> None:
    sorts = {agent: _sort_of(spec) for agent, spec in specs.items()}
    if len(set(sorts.values())) > 1:
        a, b = _two_that_differ(sorts)
        raise SpecError(f"agent {a!r} has {sorts[a]}, but agent {b!r} has {sorts[b]}; {_WAY_OUT}")


def _sort_of(spec: TensorSpec) -> str:
    """What the specs of one key must share."""
    if not _can_widen(spec):
        return f"a {kind_of(spec)}"
    if not isinstance(spec, Interval):
        return f"a {spec.ndim}-d {kind_of(spec)}"
    if spec.dtype.is_floating_point:
        return f"a {spec.ndim}-d box of floats"
    return f"a {spec.ndim}-d box of integers"


def _two_that_differ(by_agent: dict[Hashable, Any]) -> tuple[Hashable, Hashable]:
    first = next(iter(by_agent))
    return first, next(agent for agent, x in by_agent.items() if x != by_agent[first])


def _widest_tree(specs: ByAgent, is_tuple: bool, is_action: bool) -> TensorSpec:
    columns: dict[str, ByAgent] = {}
    for agent, spec in specs.items():
        if spec is not None:
            for name, child in spec._entries().items():
                if child is not None:
                    columns.setdefault(name, dict.fromkeys(specs))[agent] = child
    entries = map_entries(columns, lambda _, column: widest(column, is_action))
    if is_tuple:
        return Tuple(entries.values())
    return Composite(entries)


def _widest_leaf(leaves: list[TensorSpec]) -> TensorSpec:
    shape = tuple(map(max, zip(*(leaf.shape for leaf in leaves), strict=True)))
    bounds = [bounds_of(leaf) for leaf in leaves]
    dtype = np.result_type(*(low.dtype for low, _ in bounds))
    first = leaves[0]
    if isinstance(first, Binary):
        return Binary(shape=shape, dtype=torch_dtype(dtype))
    if all(isinstance(leaf, Unbounded) for leaf in leaves):
        return Unbounded(shape, None, torch_dtype(dtype))
    # Numbers and categories keep their values, and padding adds none.
    is_own = np.stack([padded_array(np.ones(low.shape, bool), shape, False) for low, _ in bounds])
    lows, highs = (
        np.ma.masked_array([padded_array(end.astype(dtype), shape, 0) for end in ends], ~is_own)
        for ends in zip(*bounds, strict=True)
    )
    # No agent has the corner between a row and a column.
    start, last = (np.asarray(np.ma.filled(x, 0), dtype) for x in (lows.min(0), highs.max(0)))
    if isinstance(first, Interval):
        return box_spec(start, last, shape, dtype)
    start, last = start.astype(np.int64), last.astype(np.int64)
    if isinstance(first, MultiCategorical):
        return MultiCategorical(last - start + 1, shape, None, torch_dtype(dtype), start=start)
    least, most = int(start.min()), int(last.max())
    return Categorical(most - least + 1, shape, None, torch_dtype(dtype), start=least)


def bounds_of(leaf: TensorSpec) -> tuple[Array, Array]:
    """The least and the greatest value of each element."""
    form = form_of(leaf, widen=True)
    assert form is not None
    return form.full_bounds()


def corner(shape: Shape) -> tuple[Any, ...]:
    """The index of an agent's own elements among padded ones."""
    return (*map(slice, shape), ...)


def padded_array(array: Array, shape: Shape, fill: Any) -> Array:
    """A copy of a larger shape, with `fill` in the new elements."""
    result = np.full(shape, fill, array.dtype)
    result[corner(array.shape)] = array
    return result


def pad_value(spec: TensorSpec, own: TensorSpec, value: Any, blank: Any) -> Any:
    """A value of an agent's `own` spec as one of the widest, with padding from `blank`."""
    if isinstance(spec, (Composite, Tuple)):
        own_entries = own._entries()

        def pad_entry(name: str, child: TensorSpec) -> Any:
            own_child = own_entries.get(name)
            if own_child is None:
                return entry(blank, name)
            return pad_value(child, own_child, entry_of(value, name, own_child), entry(blank, name))

        return spec._assemble(map_entries(spec._entries(), pad_entry), ())
    if not isinstance(value, Tensor):
        return value
    if value.shape == spec.shape:
        return value.to(spec.dtype)
    padded = blank.clone()
    padded[corner(value.shape)] = value
    return padded


def cut_value(own: TensorSpec, value: Any) -> Any:
    """The inverse of `pad_value`, for the agent whose spec is `own`."""
    if isinstance(own, (Composite, Tuple)):
        entries = map_entries(
            own._entries(), lambda name, child: cut_value(child, entry_of(value, name, child))
        )
        return own._assemble(entries, ())
    if isinstance(own, Leaf) and isinstance(value, Tensor):
        return own.encode(value[corner(own.shape)])
    return value
