"""The leaves of any spec, and their parts of a value."""

from collections.abc import Callable, Iterable, Iterator, Set
from typing import Any, NamedTuple

from torch import Tensor

from tensorspecs.containers.composite import Composite
from tensorspecs.containers.lazy_stack import LazyStack
from tensorspecs.containers.padded import PaddedTree
from tensorspecs.containers.tuple import Tuple
from tensorspecs.core.errors import Key, SpecError, map_entries
from tensorspecs.core.leaf import Leaf
from tensorspecs.core.nested import MISSING, entry, names_of, replace, require_tree
from tensorspecs.core.shapes import Shape, align
from tensorspecs.core.spec import TensorSpec

#: Gives a leaf's new value from its key, its spec, its value, and flags for the value's leading
#: dims that are false in padding; `None` if there can be none.
Change = Callable[[Key, Leaf, Any, Tensor | None], Any]


class KeyedLeaf(NamedTuple):
    """A leaf in its place."""

    #: A member of a lazy stack goes by its position, as a string.
    key: Key
    spec: Leaf
    #: Its dims behind the batch dims.
    row: Shape
    #: Equal members along a batch dim are like rows of a batch. This is the key in the first one.
    shared_key: Key


def leaves(spec: TensorSpec, batch_dims: int) -> Iterator[KeyedLeaf]:
    """Each leaf, in key order, but for the controls of padding and the branches of a Choice.

    Args:
        spec: Any spec.
        batch_dims: How many of its leading dims are batch dims.
    """
    if isinstance(spec, Leaf):
        yield KeyedLeaf((), spec, tuple(spec.shape[batch_dims:]), ())
        return
    children, shared_names = _children(spec), {}
    if isinstance(spec, PaddedTree):
        batch_dims = 0
    elif isinstance(spec, LazyStack) and spec.dim < batch_dims:
        batch_dims -= 1
        shared_names = {name: str(spec.members.index(child)) for name, child in children.items()}
    for name, child in children.items():
        for leaf in leaves(child, batch_dims):
            shared_key = (shared_names.get(name, name), *leaf.shared_key)
            yield leaf._replace(key=(name, *leaf.key), shared_key=shared_key)


def _children(spec: TensorSpec) -> dict[str, TensorSpec]:
    if isinstance(spec, LazyStack):
        return {str(position): member for position, member in enumerate(spec.members)}
    if isinstance(spec, PaddedTree):
        return spec._item_specs()
    return {name: child for name, child in spec._entries().items() if child is not None}


def flat_entries(
    spec: TensorSpec | None, opened: tuple[type, ...] = (Composite, Tuple)
) -> Iterator[tuple[Key, TensorSpec]]:
    """The specs at the ends of nested trees, with their keys. Unlike `leaves`, of any kind."""
    if spec is None:
        return
    if not isinstance(spec, opened) or isinstance(spec, LazyStack):
        yield (), spec
        return
    for name, child in spec._entries().items():
        for key, end in flat_entries(child, opened):
            yield (name, *key), end


def paths_to(keys: Iterable[Key]) -> set[Key]:
    """The keys, with those of all the containers that they lie in."""
    return {key[:length] for key in keys for length in range(len(key) + 1)}


def map_leaves(
    spec: TensorSpec, value: Any, change: Change, paths: Set[Key], optional: Set[Key] = frozenset()
) -> Any:
    """A shallow copy of a value, with `change` applied to some leaves. An error gains their key.

    Args:
        spec: Any spec.
        value: A value, behind any leading dims. It needs only those leaves, and may have more.
        change: What to do with each.
        paths: The `paths_to` the keys of those leaves.
        optional: Those of the paths that the value may lack.
    """
    return _map(spec, value, change, paths, optional, (), None)


def _map(
    spec: TensorSpec,
    value: Any,
    change: Change,
    paths: Set[Key],
    optional: Set[Key],
    key: Key,
    in_use: "Tensor | None",
) -> Any:
    if key not in paths:
        return value
    if isinstance(spec, Leaf):
        return change(key, spec, value, in_use)
    children = _children(spec)
    if isinstance(spec, LazyStack):
        parts = spec._member_values(value)

        def change_member(name: str, member: TensorSpec) -> Any:
            return _map(member, parts[int(name)], change, paths, optional, (*key, name), in_use)

        return spec._join(list(map_entries(children, change_member).values()))
    require_tree(value)
    live_slots = {}
    if isinstance(spec, PaddedTree):
        given = map_entries(spec._entries(), lambda name, child: entry_of(value, name, child))
        live_slots = spec._live_slots(given)

    def change_entry(name: str, child: TensorSpec) -> Any:
        slots = live_slots.get(name, in_use)
        if name in live_slots and in_use is not None:
            slots = live_slots[name] & align(in_use, live_slots[name].ndim)
        part = entry_of(value, name, child)
        return _map(child, part, change, paths, optional, (*key, name), slots)

    wanted = {
        name: child
        for name, child in children.items()
        if (*key, name) in paths
        and not ((*key, name) in optional and entry(value, name) is MISSING)
    }
    return replace(value, map_entries(wanted, change_entry))


def entry_of(tree: Any, name: str, spec: TensorSpec) -> Any:
    """An entry of a value, which may be missing only if its spec describes nothing."""
    value = entry(tree, name)
    if value is not MISSING:
        return value
    if spec._describes_nothing():
        return {}
    raise SpecError(f"the value lacks this entry; it has {names_of(tree)}")
