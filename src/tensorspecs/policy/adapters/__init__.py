"""One adapter for each family of kinds, and the one place that chooses among them."""

import operator
from typing import Any

from tensorspecs.containers import OneOf
from tensorspecs.containers.gated import Gated
from tensorspecs.containers.record import Record
from tensorspecs.containers.stack import Stack
from tensorspecs.core.errors import DimError
from tensorspecs.core.printing import kind_of
from tensorspecs.core.spec import TensorSpec
from tensorspecs.kinds import (
    Binary,
    Bounded,
    Categorical,
    MultiCategorical,
    OneHot,
    Simplex,
    Text,
    Unbounded,
)
from tensorspecs.policy.adapters import categories, numbers, records, stacks, text
from tensorspecs.policy.adapters.adapter import Adapter, Masking, Sizes

__all__ = ["Adapter", "Masking", "Sizes", "adapt"]

#: A kind gets the adapter of its nearest base class here, or else the plain `Adapter`.
_FAMILIES: dict[type, type[Adapter[Any]]] = {
    Bounded: numbers.BoundedAdapter,
    Unbounded: numbers.UnboundedAdapter,
    Simplex: numbers.SimplexAdapter,
    Categorical: categories.CategoricalAdapter,
    MultiCategorical: categories.MultiCategoricalAdapter,
    OneHot: categories.OneHotAdapter,
    Binary: categories.BinaryAdapter,
    Text: text.TextAdapter,
    Record: records.RecordAdapter,
    Gated: records.GatedAdapter,
    OneOf: records.OneOfAdapter,
    Stack: stacks.StackAdapter,
}


def adapt(spec: TensorSpec, batch_dims: int | None) -> Adapter[Any]:
    """The adapter of a spec whose first `batch_dims` dims are batch dims."""
    if not isinstance(spec, TensorSpec):
        raise TypeError(f"expected a spec, got a {type(spec).__name__}")
    spec = spec._current()
    if batch_dims is None:
        batch_dims = spec.ndim if _is_container(spec) else 0
    elif not 0 <= operator.index(batch_dims) <= spec.ndim - spec._event_dims:
        raise DimError(
            f"batch_dims is {batch_dims}, but a {kind_of(spec)} of shape {tuple(spec.shape)} "
            f"has from 0 to {spec.ndim - spec._event_dims}"
        )
    families = [_FAMILIES[kind] for kind in type(spec).__mro__ if kind in _FAMILIES]
    return (families[0] if families else Adapter)(spec, batch_dims, adapt)


def _is_container(spec: TensorSpec) -> bool:
    return _is_container(spec.members[0]) if isinstance(spec, Stack) else isinstance(spec, Record)
