"""Finding out, at every call, whether a tree is still as it was when its plan was made."""

import weakref
from collections.abc import Iterable
from itertools import chain
from operator import is_
from typing import Any

from tensorspecs.containers.bundles import join_key
from tensorspecs.core.leaf import Leaf
from tensorspecs.core.revision import current_revision


class Watch:
    """The state of a tree, as far as a plan relies on it.

    Most edits end the current revision, so the specs are looked at only after that. Users can also
    write to a container's dict or list, or to a lent tensor, which leaves no such trace.

    Args:
        trees: The Composites and Tuples, beginning with the root.
        slots: All other specs in them.
        earlier: Any other watch, such as that of the tree of which this one is a clone.
    """

    def __init__(self, trees: list[Any], slots: list[Any], earlier: "Watch | None") -> None:
        self._revision = current_revision()
        # The root holds the watch, and a copy of the root inherits it.
        self._root, self._inner_trees = weakref.ref(trees[0]), trees[1:]
        self._shape = trees[0].shape
        self._settings = list(map(_settings_of, trees))
        #: The dicts and lists in which the trees hold their entries.
        self._holders = list(map(_holder_of, trees))
        self._lengths = list(map(len, self._holders))
        #: What those hold whenever they are iterated, and what they held at first.
        self._views = [view for holder in self._holders for view in _live_views(holder)]
        self._contents = list(chain.from_iterable(self._views))

        self._others = [spec for spec in slots if not isinstance(spec, Leaf)]
        self._other_forms = list(map(self._form, self._others))
        self._leaves = [spec for spec in slots if isinstance(spec, Leaf)]
        #: Whether the leaves have the state, and the places, that those of `earlier` had.
        self.repeats_earlier = earlier is not None and earlier._had_leaves_of(self)
        #: For each leaf, its `join_key` and all else that the plan relies on if it runs alone.
        self.leaf_forms: list[tuple[Any, ...]]
        if earlier is not None and self.repeats_earlier:
            self.leaf_forms = earlier.leaf_forms
        else:
            self.leaf_forms = list(map(self._form, self._leaves))
        self._caches = [leaf._cache for leaf in self._leaves]
        #: The leaves that have lent a tensor, or have other edits that wait.
        self._lenders = [leaf for leaf in self._leaves if leaf._edits is not None]

    def _form(self, spec: Any) -> tuple[Any, ...]:
        return join_key(spec, len(self._shape)), spec.shape, spec.dtype, spec.device

    def _had_leaves_of(self, other: "Watch") -> bool:
        if self._others or other._others or self._shape != other._shape:
            return False
        if len(other._leaves) != len(self._caches):
            return False
        pairs = zip(other._leaves, self._caches, strict=True)
        return all(leaf._edits is None and leaf._cache is cache for leaf, cache in pairs)

    def is_current(self, root: Any) -> bool:
        """Whether this is the tree that is watched, and no edit has outdated its plan."""
        if self._root() is not root or list(map(len, self._holders)) != self._lengths:
            return False
        # An equal spec in the place of another is not the same: it may be edited later.
        if not all(map(is_, chain.from_iterable(self._views), self._contents)):
            return False
        if self._others and list(map(self._form, self._others)) != self._other_forms:
            return False
        for leaf in self._lenders:
            leaf._up_to_date()  # a write to a lent tensor becomes an edit here
        revision = current_revision()
        if revision is not self._revision:
            if not (self._trees_are_unedited(root) and self._catch_up_with_leaves()):
                return False
            self._revision = revision
        return True

    def _trees_are_unedited(self, root: Any) -> bool:
        trees = [root, *self._inner_trees]
        if list(map(_settings_of, trees)) != self._settings:
            return False
        return all(map(is_, map(_holder_of, trees), self._holders))

    def _catch_up_with_leaves(self) -> bool:
        """Apply and record the leaves' edits, and tell whether the plan outlives them.

        A leaf that runs alone may get a new mask at every step, which must not cost a new plan.
        """
        lenders = []
        for place, leaf in enumerate(self._leaves):
            if leaf._edits is not None:
                lenders.append(leaf._up_to_date())
            if leaf._cache is not self._caches[place]:
                form = self.leaf_forms[place]
                is_joinable = form[0] is not None
                if is_joinable or self._form(leaf) != form:
                    return False
                self._caches[place] = leaf._cache
        self._lenders = lenders
        return True


def _settings_of(tree: Any) -> tuple[Any, ...]:
    state = vars(tree)
    return tree.shape, tree.device, state.get("data_cls"), state.get("_dim_names")


def _holder_of(tree: Any) -> Any:
    """The dict of a Composite's entries, or the list of a Tuple's."""
    return getattr(tree, tree._child_fields[0].slot)


def _live_views(holder: Any) -> list[Iterable[Any]]:
    """What gives the names and the specs in a holder, at the time when it is iterated."""
    if isinstance(holder, dict):
        return [holder, holder.values()]
    return [holder]
