"""One visit to the leaves of a packed value, table by table."""

from collections.abc import Callable, Set
from typing import Any

from torch import Tensor

from tensorspecs.containers.bundles import Entry
from tensorspecs.containers.walk import Change, map_leaves
from tensorspecs.core.errors import Key, SpecError, at_key
from tensorspecs.core.leaf import Leaf
from tensorspecs.packing.layout import Layout
from tensorspecs.packing.packed import Packed
from tensorspecs.packing.tables import copy_of

#: Gives a new table from the keys of its leaves, its joined spec and its value; or `None` to have
#: the leaves visited one by one.
ChangeTable = Callable[[list[Key], Leaf, Tensor], Tensor | None]


def has_tables(layout: Any, value: Any, may_be_scaled: bool = False) -> bool:
    """Whether this is a layout that can work on the value's tables. It refuses another spec's."""
    return type(layout) is Layout and layout._fits(value, None, may_be_scaled)


def packed_like(layout: Any, value: Any, result: Any) -> Any:
    """The result for a value, packed if the first argument is a layout or the value is packed."""
    if type(layout) is Layout:
        return layout._packed(result)
    if type(value) is Packed:
        return value.layout._packed(result)
    return result


def map_tables(x: Packed, change_table: ChangeTable, change: Change, paths: Set[Key]) -> list[Any]:
    """`map_leaves` for a value that `has_tables`.

    Returns:
        The new value of each table, and then of each entry that lies in none; `None` for those
        that have no leaf to change. `repacked` makes a packed value of them.
    """
    arrangement = x.layout._arrangement

    def change_entry(entry: Entry) -> Any:
        value, depth = arrangement.value_of(x._parts, entry), len(entry.key)
        inner = {path[depth:] for path in paths if path[:depth] == entry.key}
        try:
            return map_leaves(
                entry.spec, value, lambda key, *rest: change(entry.key + key, *rest), inner
            )
        except SpecError as error:
            raise at_key(entry.key, error) from None

    results = []
    for table, part in zip(arrangement.tables, x._parts, strict=False):
        keys, new = [leaf.key for leaf in table.members], None
        if not paths.isdisjoint(keys):
            new = change_table(keys, table.spec, part)
            if new is None:
                values: Any = {leaf.index: change_entry(leaf) for leaf in table.members}
                new = table.join(values, x.shape)
        results.append(new)
    return results + [change_entry(e) if e.key in paths else None for e in arrangement.own]


def repacked(layout: Layout, x: Packed, results: list[Any]) -> Packed:
    """The results of `map_tables` as a value that shares no memory with `x`."""
    arrangement, parts = layout._arrangement, []
    entries = [None] * len(arrangement.tables) + arrangement.own
    for old, new, entry in zip(x._parts, results, entries, strict=True):
        if new is None:
            new = copy_of(old)
        elif entry is not None and not isinstance(entry.spec, Leaf):
            new = arrangement.own_part(entry, new, x.shape)
        parts.append(new)
    return Packed(layout, parts)
