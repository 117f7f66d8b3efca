"""A tree flattened once, so that a call need not walk it or check its leaves one by one.

A plan only shortcuts the usual case. Whatever is unusual about a value, it answers `None`, and the
tree's plain code takes over, which also words the errors.
"""

import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from tensorspecs.containers.bundles import Bundle, Single, Step
from tensorspecs.containers.mapping import SpecMapping
from tensorspecs.containers.watch import Watch
from tensorspecs.core import nested
from tensorspecs.core.devices import HOST
from tensorspecs.core.overrides import has_public_overrides, has_unprojected_rules
from tensorspecs.core.shapes import Shape, ends_with

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")

#: On the host, copying leaves together pays only up to this many elements of an average leaf,
#: and only from this many leaves on.
_MOST_JOINED_ELEMENTS = 1024
_FEWEST_JOINED_LEAVES = 3
#: How many results `derive` holds on to, since batch sizes may vary without end.
_MOST_DERIVED = 64


class Node:
    """A Composite or a Tuple whose entries the plan lists.

    Args:
        tree: The spec.
        parent: The place of the node that holds it; `None` for the root.
        name: Its name there.
        row: Its dims behind the root's.
        in_dict: Whether the samples of a node above it are plain dicts, which makes its samples so.
    """

    def __init__(self, tree: Any, parent: int | None, name: str, row: Shape, in_dict: bool) -> None:
        #: The root holds the plan, so the plan does not hold the root.
        self.spec = None if parent is None else tree
        self.parent, self.name, self.row = parent or 0, name, row
        self.is_tuple = not isinstance(tree, SpecMapping)
        self.is_dict = in_dict or (not self.is_tuple and tree.data_cls is dict)
        #: The names of the entries that have a spec, in order, each with the value `None`.
        self.blank: dict[str, Any] = dict.fromkeys(tree._known_entries())


class Reading(NamedTuple):
    """A value that has the structure of the plan's tree."""

    #: The value of each slot.
    values: list[Any]
    #: Its leading dims, followed by those of the tree.
    batch: Shape
    device: torch.device
    #: The `Plan.steps` for that batch and device.
    steps: list[Step]
    #: The entries of each node.
    dicts: list[dict[str, Any]]
    #: The values of the nodes that are TensorDicts rather than dicts.
    tensordicts: list[Any]


class Plan:
    """The nodes and the slots of a tree, in the order of its keys.

    A *node* is a Composite or a Tuple whose entries the plan lists. A *slot* is any other entry: a
    leaf, or a container that runs its plain code. A *step* is one slot, or a bundle of like leaves.

    Args:
        tree: The spec.
        earlier: Any other plan, such as that of the tree of which this one is a clone. If its
            leaves had the same state, what it has worked out from them is reused.
    """

    def __init__(self, tree: Any, earlier: "Plan | None" = None) -> None:
        self.shape: Shape = tree.shape
        self.nodes: list[Node] = []
        self.slots: list[Single] = []
        #: For each slot, its node and its name there.
        self.addresses: list[tuple[int, str]] = []
        self._open(tree, None, "", False)
        self._blanks = [node.blank for node in self.nodes]
        specs = [slot.spec for slot in self.slots]
        self._leaves = [slot for slot in self.slots if slot.is_leaf]
        leaf_specs = [slot.spec for slot in self._leaves]
        trees = [tree, *[node.spec for node in self.nodes[1:]]]
        self.watch: Watch = Watch(trees, specs, None if earlier is None else earlier.watch)
        self.is_on_host = all(spec.device == HOST for spec in leaf_specs)
        self.has_only_leaves = len(self._leaves) == len(self.slots)
        #: Whether the shortcuts may be taken at all.
        self.is_usable = bool(self._leaves) and not any(map(has_public_overrides, specs))
        self.is_usable &= not any(map(has_unprojected_rules, specs))
        self.is_usable &= all(-1 not in spec.shape for spec in leaf_specs)
        self._steps: list[Step] = self._bundle()
        if earlier is not None and self.watch.repeats_earlier:
            for step, known in zip(self._steps, earlier._steps, strict=False):
                if isinstance(step, Bundle) and isinstance(known, Bundle):
                    step.reuse(known)
        self._derived: dict[Hashable, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        """A distribution is pickled with its plan, of which it needs no watch."""
        return {name: value for name, value in vars(self).items() if name != "watch"}

    def _open(self, tree: Any, parent: int | None, name: str, in_dict: bool) -> None:
        tree._validate()
        index, ndim = len(self.nodes), len(self.shape)
        self.nodes.append(Node(tree, parent, name, tuple(tree.shape)[ndim:], in_dict))
        for key, spec in tree._known_entries().items():
            if can_open(spec):
                self._open(spec, index, key, self.nodes[index].is_dict)
            else:
                self.slots.append(Single(spec, len(self.slots), tuple(spec.shape)[ndim:]))
                self.addresses.append((index, key))

    def _bundle(self) -> list[Step]:
        groups: dict[Hashable, list[Single]] = {}
        for slot, (key, *_) in zip(self._leaves, self.watch.leaf_forms, strict=True):
            groups.setdefault(slot if key is None else key, []).append(slot)
        steps: list[Step] = [slot for slot in self.slots if not slot.is_leaf]
        for group in groups.values():
            steps.append(Bundle(group) if len(group) > 1 else group[0])
        return steps

    def derive(self, make: Callable[["Plan", K], T], key: K) -> T:
        """`make(self, key)`, worked out once. The key is a batch shape, say, or a dtype."""
        try:
            return self._derived[make, key]  # type: ignore[no-any-return]
        except KeyError:
            if len(self._derived) > _MOST_DERIVED:
                self._derived = {}
            made = self._derived[make, key] = make(self, key)
            return made

    def steps(self, batch: Shape, on_host: bool) -> list[Step]:
        """The bundles and the single slots in which to work through a batch."""
        if on_host:
            return self.derive(Plan._host_steps, batch)
        return self._steps

    def _host_steps(self, batch: Shape) -> list[Step]:
        steps: list[Step] = []
        for step in self._steps:
            elements = math.prod(batch) * math.prod(step.row) / len(step.slots)
            pays = elements <= _MOST_JOINED_ELEMENTS and len(step.slots) >= _FEWEST_JOINED_LEAVES
            if isinstance(step, Bundle) and not pays:
                steps += step.members
            else:
                steps.append(step)
        return steps

    def entries(self, value: Any) -> tuple[list[Any], list[dict[str, Any]], list[Any]] | None:
        """The value of each slot, the entries of each node, and the TensorDicts met."""
        dicts: list[dict[str, Any]] = []
        tensordicts = []
        try:
            for node in self.nodes:
                tree = dicts[node.parent][node.name] if dicts else value
                if type(tree) is dict:
                    dicts.append(tree)
                    continue
                entries = nested.entries_in_place(tree)
                if entries is None:
                    return None
                dicts.append(entries)
                tensordicts.append(tree)
            return [dicts[node][name] for node, name in self.addresses], dicts, tensordicts
        except KeyError:
            return None

    def read(self, value: Any) -> Reading | None:
        """The parts of a value, provided that every tensor has the right dtype and shape."""
        found = self.entries(value)
        if found is None:
            return None
        values, dicts, tensordicts = found
        first = values[self._leaves[0].slots[0]]
        if not isinstance(first, Tensor) or first.is_nested:
            return None
        device, strided = first.device, torch.strided
        on_host = device == HOST
        expected = self.derive(Plan._expect, (first.shape, on_host))
        if expected is None:
            return None
        batch, steps, forms = expected
        cls = Tensor if on_host else type(first)  # a back end may have a class of its own
        for slot, dtype, shape in forms:
            x = values[slot]
            if not (type(x) is cls and x.dtype is dtype and x.layout is strided):
                return None
            if x.shape != shape:
                return None
        if not self.has_only_leaves:
            for other, part in zip(self.slots, values, strict=True):
                if not other.is_leaf and other.spec._value_shape(part) != (*batch, *other.row):
                    return None
        return Reading(values, batch, device, steps, dicts, tensordicts)

    def _expect(self, key: tuple[Shape, bool]) -> tuple[Shape, list[Step], list[Any]] | None:
        """The batch, its steps, and each leaf's slot, dtype and shape.

        Args:
            key: The shape of the first leaf's value, and whether it is on the host.
        """
        first, on_host = key
        batch = tuple(first[: max(len(first) - len(self._leaves[0].row), 0)])
        if not ends_with(batch, self.shape):
            return None
        forms = [(leaf.slots[0], leaf.spec.dtype, (*batch, *leaf.row)) for leaf in self._leaves]
        return batch, self.steps(batch, on_host), forms

    def rebind(self, dicts: list[dict[str, Any]], values: list[Any]) -> None:
        """Put new values of the slots into the entries of the nodes."""
        for (node, name), x in zip(self.addresses, values, strict=True):
            dicts[node][name] = x

    def replaced(self, value: Any, reading: Reading, values: list[Any]) -> Any:
        """A copy of the value that was read, in new containers, with new values of the slots."""
        if reading.tensordicts:
            result = nested.shallow_copy(value)
            _, dicts, _ = self.entries(result)  # type: ignore[misc]
        else:
            dicts = list(map(dict, reading.dicts))
            for node, entries in zip(self.nodes[1:], dicts[1:], strict=True):
                dicts[node.parent][node.name] = entries
            result = dicts[0]
        self.rebind(dicts, values)
        return result

    def dicts(self, values: list[Any], like: list[Any] | None = None) -> list[dict[str, Any]]:
        """The entries of each node, with the slots' values and still without the inner nodes.

        The keys have the order of the spec's, or of the dicts that they are to be `like`.
        """
        dicts = list(map(dict, like or self._blanks))
        self.rebind(dicts, values)
        return dicts

    def assemble(
        self, tree: Any, values: list[Any], batch: Shape, placed: bool = True, like: Any = None
    ) -> Any:
        """A sample of the slots' values. Unless it is `placed`, it names no device."""
        dicts = self.dicts(values, like)
        for node in reversed(self.nodes):
            value = dicts.pop()
            if not (node.is_dict and self.has_only_leaves):
                spec = tree if node.spec is None else node.spec
                value = spec._wrap(value, (*batch, *node.row), spec.device if placed else None)
            if dicts:
                dicts[node.parent][node.name] = value
        return value


def can_open(spec: Any) -> bool:
    """Whether the spec is a Composite or a Tuple of fixed shape that overrides nothing."""
    is_plain = getattr(spec, "_has_independent_entries", False) and not spec._overrides
    return is_plain and -1 not in spec.shape
