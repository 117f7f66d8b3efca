"""A tree as a list of entries, so that a call need not walk it."""

import math
from collections.abc import Callable, Hashable
from itertools import chain
from operator import is_, itemgetter
from typing import Any, NamedTuple, TypeVar

from tensorspecs.containers.bundles import Bundle, Entry, Step, bundled, is_plain
from tensorspecs.containers.container import common_share, is_same_for_all
from tensorspecs.core import nested
from tensorspecs.core.call import Call
from tensorspecs.core.devices import HOST
from tensorspecs.core.errors import Key, SpecError, at_key
from tensorspecs.core.nested import MISSING
from tensorspecs.core.shapes import Shape

T = TypeVar("T")

#: On the host, copying leaves together pays only up to this many elements of an average leaf,
#: and only from this many leaves on.
_MOST_JOINED_ELEMENTS = 1024
_FEWEST_JOINED_LEAVES = 3
#: How many results `derive` holds on to, since batch sizes may vary without end.
_MOST_DERIVED = 64

_CACHE = itemgetter("_cache")


#: The value of each entry, the dict of each node, and the TensorDicts that hold some of those.
Reading = tuple[list[Any], list[dict[str, Any]], list[Any]]


class Node(NamedTuple):
    """The root, or an inner Composite or Tuple whose entries the plan lists."""

    #: `None` for the root, which holds the plan.
    spec: Any
    parent: int
    key: Key
    #: Its dims behind the root's.
    row: Shape
    #: Whether its samples are dicts, as they are anywhere below a Composite of dicts.
    is_dict: bool
    #: What each of its names stands for: an entry, or the place of a node.
    places: dict[str, Entry | int]


class Schedule(NamedTuple):
    """How a call works through a plan."""

    #: The leaves whose supports are asked directly, alone or in bundles.
    steps: list[Step]
    #: All other entries, whose own methods are called.
    rest: list[Entry]


class Plan:
    """The entries of a tree, in the order of its keys.

    A *flat* plan opens the inner Composites and Tuples, and knows which leaves are plain. The tree
    keeps it until something in it is edited. A *shallow* plan has only the tree's own entries, none
    of which counts as plain. It is made for one call, and suits any tree, value and tracer.
    """

    def __init__(self, tree: Any, is_flat: bool = False, shape: Shape | None = None) -> None:
        #: The dims that all entries share: those of the tree, or of one around it.
        self.shape = tree.shape if shape is None else shape
        self.is_flat = is_flat
        self.nodes: list[Node] = []
        self.entries: list[Entry] = []
        #: The entries, divided by `is_plain`.
        self.plain: list[Entry] = []
        self.others: list[Entry] = []
        self._derived: dict[Hashable, Any] = {}
        self._add_node(tree, 0, (), False)
        self._addresses = [(entry.node, entry.name) for entry in self.entries]
        self._node_addresses = [(node.parent, node.key and node.key[-1]) for node in self.nodes]
        self.is_on_host = all(leaf.spec.device == HOST for leaf in self.plain)

    def __getstate__(self) -> dict[str, Any]:
        """A distribution is pickled with its plan."""
        return vars(self) | {"_derived": {}}

    def _add_node(self, tree: Any, parent: int, key: Key, in_dict: bool) -> None:
        place, ndim = len(self.nodes), len(self.shape)
        is_dict = in_dict or getattr(tree, "data_cls", None) is dict
        node = Node(tree if key else None, parent, key, tuple(tree.shape)[ndim:], is_dict, {})
        self.nodes.append(node)
        for name, spec in tree._known_entries().items():
            if self.is_flat and can_open(spec):
                node.places[name] = len(self.nodes)
                self._add_node(spec, place, (*key, name), is_dict)
                continue
            entry = node.places[name] = Entry(spec, len(self.entries), place, (*key, name))
            self.entries.append(entry)
            if self.is_flat and _is_plain(entry, ndim):
                entry.row = tuple(spec.shape)[ndim:]
                self.plain.append(entry)
            else:
                self.others.append(entry)

    def derive(self, make: Callable[..., T], *arguments: Hashable) -> T:
        """`make(self, *arguments)`, worked out once. It may rely only on nodes and plain leaves."""
        key = make, arguments
        made: T | None = self._derived.get(key)
        if made is None:
            if len(self._derived) > _MOST_DERIVED:
                self._derived = {}
            made = self._derived[key] = make(self, *arguments)
        return made

    def schedule(self, aside: tuple[int, ...], host_batch: Shape | None = None) -> Schedule:
        """The steps and the rest, to which also the entries at the places `aside` belong.

        For a batch on the host, a bundle that would not pay is taken apart.
        """
        if host_batch is None:
            taken = [leaf for leaf in self.plain if leaf.index not in aside]
            rest = {entry.index for entry in self.others}.union(aside)
            return Schedule(bundled(taken), [self.entries[i] for i in sorted(rest)])
        joined = self.derive(Plan.schedule, aside)
        steps: list[Step] = []
        for step in joined.steps:
            steps += [step] if _pays(step, host_batch) else step.members
        return Schedule(steps, joined.rest)

    def split_call(self, tree: Any, call: Call) -> tuple[Call, dict[int, Call]]:
        """The share of a call that most entries get, and by their places those of the others."""
        shares: dict[int, Call] = {}
        if is_same_for_all(call):
            return call, shares
        pending = [(self.nodes[0], call)]
        for node, node_call in pending:  # which grows
            try:
                calls = (node.spec if node.key else tree)._own_calls(node_call)
            except SpecError as error:
                raise at_key(node.key, error) from None
            for name, share in calls.items():
                place = node.places[name]
                if isinstance(place, int):
                    pending.append((self.nodes[place], share))
                else:
                    shares[place.index] = share
        return common_share(call), shares

    # Nested values and lists of values

    def read(self, value: Any) -> Reading | None:
        """A value taken apart; `None` unless it is made of dicts and TensorDicts with all keys."""
        holders: list[Any] = []
        tensordicts = []
        try:
            for parent, name in self._node_addresses:
                holder = tree = holders[parent][name] if holders else value
                if type(tree) is not dict:
                    holder = nested.entries_in_place(tree)
                    if holder is None:
                        return None
                    tensordicts.append(tree)
                holders.append(holder)
            return [holders[node][name] for node, name in self._addresses], holders, tensordicts
        except KeyError:
            return None

    def has_only_keys_of(self, holders: list[dict[str, Any]]) -> bool:
        """Whether the holders have no key beyond those of the spec."""
        return sum(map(len, holders)) == len(self.entries) + len(self.nodes) - 1

    def write(self, values: list[Any], holders: list[dict[str, Any]]) -> None:
        """Put the value of each entry into the dict of its node."""
        for (node, name), x in zip(self._addresses, values, strict=True):
            holders[node][name] = x

    def nest(self, values: list[Any], wrap: Any = None, like: Any = None) -> Any:
        """The inverse of `read`, as nested dicts. A value that is `MISSING` is left out.

        Args:
            values: The value of each entry.
            wrap: Given a node and its dict, makes what is to stand in the place of that dict.
            like: Holders whose order of keys to follow, rather than the spec's.
        """
        dicts = list(map(dict, like or [node.places for node in self.nodes]))
        self.write(values, dicts)
        for entry in self.others:
            if values[entry.index] is MISSING:
                del dicts[entry.node][entry.name]
        for inner in reversed(self.nodes):
            value = dicts.pop() if wrap is None else wrap(inner, dicts.pop())
            if dicts:
                dicts[inner.parent][inner.key[-1]] = value
        return value

    def assemble(
        self, tree: Any, values: list[Any], batch: Shape, device: Any, like: Any = None
    ) -> Any:
        """The values of the entries in the classes that samples have.

        Args:
            tree: The root.
            values: The value of each entry.
            batch: The leading dims, followed by those of the root.
            device: What the trees that have a device are to name in its place, even `None`, or
                `MISSING` for their own.
            like: As for `nest`.
        """

        def wrap(node: Node, entries: dict[str, Any]) -> Any:
            if self.is_flat and node.is_dict:
                return entries
            spec = node.spec if node.key else tree
            place = spec.device if device is MISSING or spec.device is None else device
            make = spec._wrap if self.is_flat else spec._new_value
            return make(entries, (*batch, *node.row), place)

        for entry in self.others:
            if self.nodes[entry.node].is_dict:
                values[entry.index] = nested.plain(values[entry.index])
        return self.nest(values, None if self.is_flat and self.nodes[0].is_dict else wrap, like)


class CachedPlan:
    """A tree's flat plan, and the objects in the tree that an edit would replace."""

    def __init__(self, tree: Any) -> None:
        self.plan = plan = Plan(tree, is_flat=True)
        inner = [node.spec for node in plan.nodes[1:]]
        self._fields = itemgetter(*[field.slot for field in tree._fields.values()])
        holders = [getattr(spec, spec._child_fields[0].slot) for spec in (tree, *inner)]
        dicts = [holder for holder in holders if isinstance(holder, dict)]
        #: Live views of the specs in each tree, and of the attributes of the inner trees.
        self._views: list[Any] = [h.values() if isinstance(h, dict) else h for h in holders]
        self._views += [vars(spec).values() for spec in inner]
        self._objects = list(chain(self._fields(vars(tree)), *self._views))
        self._holders, self._dicts = holders, dicts
        self._leaves = [vars(leaf.spec) for leaf in plan.plain]
        self._marks = self._read_marks()
        self._edits = [state["_edits"] for state in self._leaves if state["_edits"] is not None]
        self._forms = list(map(self._form, plan.others))

    def _read_marks(self) -> list[Any]:
        """The sizes and keys of the trees, and the leaves' caches, which any edit replaces."""
        return [*map(len, self._holders), *chain(*self._dicts), *map(_CACHE, self._leaves)]

    def _form(self, entry: Entry) -> tuple[Any, ...]:
        """What the plan relies on for any other entry, which may get a new mask at each step."""
        spec = entry.spec
        return _is_plain(entry, len(self.plan.shape)), can_open(spec), spec.shape, spec.device

    def is_current(self, tree: Any) -> bool:
        """Whether the plan is still that of this tree."""
        # An equal spec in the place of another is not the same: it may be edited later.
        objects = chain(self._fields(vars(tree)), *self._views)
        if self._read_marks() != self._marks or not all(map(is_, objects, self._objects)):
            return False
        for edits in self._edits:
            if edits.are_pending():
                return False
        return not self._forms or self._forms == list(map(self._form, self.plan.others))


def can_open(spec: Any) -> bool:
    """Whether the spec is a Composite or a Tuple of fixed shape that its entries alone describe."""
    if not getattr(spec, "_has_independent_entries", False) or spec._overrides:
        return False
    shape, device, entries = spec.shape, spec.device, spec._known_entries().values()
    if -1 in shape or not entries:
        return False
    # An edit may have left an entry at odds with its tree.
    if shape and not all(entry.shape[: len(shape)] == shape for entry in entries):
        return False
    return device is None or all(entry.device in (device, None) for entry in entries)


def _is_plain(entry: Entry, batch_ndim: int) -> bool:
    try:
        return is_plain(entry.spec, batch_ndim)
    except SpecError as error:  # from edits that contradict each other
        raise at_key(entry.key, error) from None


def _pays(step: Step, host_batch: Shape) -> bool:
    if not isinstance(step, Bundle):
        return True
    count, elements = len(step.members), math.prod(host_batch) * step.row[0]
    return count >= _FEWEST_JOINED_LEAVES and elements <= count * _MOST_JOINED_ELEMENTS
