"""Counting and listing the values of a Composite or a Tuple."""

import math
from typing import Any

from tensorspecs.containers.container import S
from tensorspecs.containers.tree import Tree
from tensorspecs.core import nested
from tensorspecs.core.devices import HOST
from tensorspecs.core.overrides import has_new_rules
from tensorspecs.supports.counting import combinations


def count_combinations(tree: Tree[Any]) -> int | float:
    """The cardinality of a tree whose entries are independent of each other."""
    counts = [spec.cardinality() for spec in tree._required_entries().values()]
    if not counts or 0 in counts:
        return 0
    if math.inf in counts:
        return math.inf
    if has_new_rules(tree):  # a subclass may refuse some combinations
        return nested.length(tree.enumerate())
    return math.prod(counts)


def list_combinations(tree: Tree[S], use_mask: bool) -> S:
    """The values of a tree whose entries are independent, with the last one changing fastest."""
    specs = tree._required_entries()
    if not specs:
        return tree._assemble({}, tree._batch_shape(0))
    lists = tree._enumerate_each(specs.values(), use_mask, math.prod)
    rows = combinations([nested.length(values) for values in lists], HOST)
    entries = {name: nested.take(lists[i], rows[:, i]) for i, name in enumerate(specs)}
    values = tree._assemble(entries, tree._batch_shape(len(rows)))
    if has_new_rules(tree):
        values = nested.take(values, tree.valid(values))
    return values
