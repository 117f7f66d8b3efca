"""How the values of each family of specs lie in flat vectors, and the choice among them."""

import operator
from typing import Any

from tensorspecs.containers import OneOf
from tensorspecs.containers.lazy_stack import LazyStack
from tensorspecs.containers.padded import PaddedTree
from tensorspecs.containers.tree import Tree
from tensorspecs.core.errors import DimError
from tensorspecs.core.leaf import Leaf
from tensorspecs.core.printing import kind_of
from tensorspecs.core.spec import TensorSpec
from tensorspecs.kinds import Text
from tensorspecs.policy.layouts.layout import Layout, LeafLayout
from tensorspecs.policy.layouts.stacks import StackLayout
from tensorspecs.policy.layouts.text import TextLayout
from tensorspecs.policy.layouts.trees import OneOfLayout, PaddedLayout, TreeLayout

#: The first that fits serves a spec. All leaves share one, which asks their supports.
_LAYOUTS: list[tuple[type, type[Layout[Any]]]] = [
    (Leaf, LeafLayout),
    (LazyStack, StackLayout),  # ahead of Tree, as a StackedComposite counts as a Composite
    (OneOf, OneOfLayout),
    (PaddedTree, PaddedLayout),
    (Tree, TreeLayout),
    (Text, TextLayout),
    (TensorSpec, Layout),
]


def layout_of(spec: TensorSpec, batch_dims: int | None) -> Layout[Any]:
    """The layout of a spec whose first `batch_dims` dims are batch dims."""
    is_default = batch_dims is None or (type(batch_dims) is int and batch_dims == 0)
    if is_default and isinstance(spec, Leaf):  # the usual case, decided quickly
        return LeafLayout(spec, 0, layout_of)
    layouts = [layout for kind, layout in _LAYOUTS if isinstance(spec, kind)]
    if not layouts:
        raise TypeError(f"expected a spec, got a {type(spec).__name__}")
    if batch_dims is None:
        batch_dims = spec.ndim if spec.domain == "composite" else 0
    elif not 0 <= operator.index(batch_dims) <= spec.ndim - spec._event_dims:
        raise DimError(
            f"batch_dims is {batch_dims}, but a {kind_of(spec)} of shape {tuple(spec.shape)} "
            f"has from 0 to {spec.ndim - spec._event_dims}"
        )
    return layouts[0](spec, batch_dims, layout_of)
