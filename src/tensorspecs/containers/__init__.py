"""The kinds of spec that are made of other specs. Importing this registers every built-in kind."""

from tensorspecs.containers.choice import Choice
from tensorspecs.containers.composite import Composite
from tensorspecs.containers.graph import Graph
from tensorspecs.containers.one_of import OneOf
from tensorspecs.containers.sequence import Sequence
from tensorspecs.containers.stacked import (
    Stacked,
    StackedComposite,
    check_no_exclusive_keys,
    consolidate_spec,
    contains_lazy_spec,
)
from tensorspecs.containers.tuple import Tuple

__all__ = [
    "Choice",
    "Composite",
    "Graph",
    "OneOf",
    "Sequence",
    "Stacked",
    "StackedComposite",
    "Tuple",
    "check_no_exclusive_keys",
    "consolidate_spec",
    "contains_lazy_spec",
]
