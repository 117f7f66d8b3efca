"""The mapping interface and the locks that Composite and StackedComposite share."""

import copy
import gc
import weakref
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator
from functools import partial
from types import EllipsisType
from typing import Any, ClassVar, Self, TypeVar

import torch

from tensorspecs.containers.container import NestedKey, as_key, look_up, require_key
from tensorspecs.core.errors import Key, SpecError
from tensorspecs.core.fields import Static
from tensorspecs.core.nested import MISSING
from tensorspecs.core.spec import TensorSpec

T = TypeVar("T")
IsLeaf = Callable[[type], bool] | None
#: Keys, each with a function that reads its entry. Reading an entry of a stack builds a new spec.
Walk = Iterator[tuple[Any, Callable[[], Any]]]

#: Other ways to walk a spec, by the `id` of the `is_leaf` that asks for them. Each is called with
#: the spec, `include_nested` and `leaves_only`.
CUSTOM_WALKS: dict[int, Callable[[Any, bool, bool], Walk]] = {}


class View(Collection[T]):
    """The keys, values or items of a spec. Iteration is over a snapshot, so edits are safe."""

    def __init__(self, walk: Callable[[], Iterator[T]], of_keys: bool = False) -> None:
        self._walk = walk
        self._of_keys = of_keys

    def __iter__(self) -> Iterator[T]:
        return iter(list(self._walk()))

    def __len__(self) -> int:
        return sum(1 for _ in self._walk())

    def __contains__(self, item: object) -> bool:
        if self._of_keys and isinstance(item, tuple):
            path = as_key(item) or ()
            item = path[0] if len(path) == 1 else path
        return item in list(self._walk())

    def __repr__(self) -> str:
        return repr(list(self))


class SpecMapping(TensorSpec):
    """A spec with named entries that can be added, removed and locked."""

    locked = Static(bool, default=False, compare=False)
    step_mdp_static: Any = False
    names: Any

    _transient: ClassVar[tuple[str, ...]] = ("_lockers",)
    #: The specs that have locked this one along with themselves.
    _lockers: tuple["weakref.ref[SpecMapping]", ...] = ()

    def _kind_of_entry(self, name: str) -> type:
        return type(self._get(name))

    @abstractmethod
    def set(self, name: NestedKey, spec: Any) -> Self:
        """Add or replace an entry, creating the Composites on the way to it.

        Args:
            name: A string, or a tuple of strings for a nested entry.
            spec: A spec, a dict of specs, or `None` for an entry about which nothing is known.

        Returns:
            This spec.
        """

    @abstractmethod
    def _plan_update(self, given: Any) -> list[Callable[[], object]]:
        """Check an `update`, and return the writes that carry it out, which cannot fail."""

    @abstractmethod
    def __delitem__(self, key: NestedKey) -> None: ...

    @abstractmethod
    def empty(self) -> Any:
        """A spec like this one without entries."""

    @property
    def domain(self) -> str:
        return "composite"

    @property
    def batch_size(self) -> Any:
        """Another name for `shape`."""
        return self.shape

    @batch_size.setter
    def batch_size(self, shape: Any) -> None:
        self.shape = shape

    @property
    def dtype(self) -> torch.dtype | None:
        """The dtype of the entries if they have just one, and else `None`."""
        children: Any = self._children()
        dtypes = {child.dtype for child in children if not child._describes_nothing()}
        return dtypes.pop() if len(dtypes) == 1 else None

    @dtype.setter
    def dtype(self, dtype: torch.dtype) -> None:
        self._become(self.to(dtype))

    def refine_names(self, *names: str | EllipsisType | None) -> Self:
        """Name the dims that have no name yet, in place.

        Args:
            *names: A name or `None` for each dim. One `...` stands for dims that stay as they are.

        Returns:
            This spec.
        """
        wanted, known = list(names), self.names
        if ... in wanted:
            start = wanted.index(...)
            wanted[start : start + 1] = known[start : start + len(known) - len(wanted) + 1]
        if any(old not in (None, new) for old, new in zip(known, wanted, strict=False)):
            raise SpecError(f"refining cannot rename {known} to {wanted}; assign to .names instead")
        self.names = wanted
        return self

    # Reading

    def __getitem__(self, index: Any) -> Any:
        return look_up(self, index)

    def get(self, item: NestedKey, default: Any = MISSING) -> Any:
        """The spec of an entry.

        Args:
            item: A string, or a tuple of strings for a nested entry.
            default: The result if there is no such entry. Without it, that is a `KeyError`.
        """
        try:
            return self[item]
        except KeyError:
            if default is MISSING:
                raise
            return default

    def __contains__(self, key: Any) -> bool:
        path = as_key(key)
        if path is None or path[0] not in self._names():
            return False
        if len(path) == 1:
            return True
        inner = self._get(path[0])
        return isinstance(inner, SpecMapping) and path[1:] in inner

    def _walk(self, nested: bool, leaves_only: bool, is_leaf: IsLeaf, skip_static: bool) -> Walk:
        """The entries that `keys` gives for these arguments. Children come before their parent."""
        if id(is_leaf) in CUSTOM_WALKS:
            yield from CUSTOM_WALKS[id(is_leaf)](self, nested, leaves_only)
            return
        if skip_static and self.step_mdp_static:
            return
        for name in self._names():
            read = partial(self._get, name)
            if not (nested or leaves_only):
                yield name, read
                continue
            kind = self._kind_of_entry(name)
            is_branch = issubclass(kind, SpecMapping)
            if nested and is_branch:
                for key, read_inner in read()._walk(nested, leaves_only, is_leaf, skip_static):
                    yield (name, *require_key(key)), read_inner
            is_static = skip_static and is_branch and read().step_mdp_static
            if is_static or not leaves_only or (is_leaf(kind) if is_leaf else not is_branch):
                yield name, read

    def keys(
        self,
        include_nested: bool = False,
        leaves_only: bool = False,
        *,
        is_leaf: IsLeaf = None,
        step_mdp_static_only: bool = False,
    ) -> View[Any]:
        """The keys, in order.

        Args:
            include_nested: Also give the keys inside Composites, as tuples.
            leaves_only: Leave out the keys of Composites.
            is_leaf: Decides from an entry's class whether it is a leaf.
            step_mdp_static_only: Treat a Composite marked `step_mdp_static` as one leaf.

        Example:
            >>> from tensorspecs import Binary, Composite
            >>> Composite({("arm", "grip"): Binary(1)}).keys(include_nested=True)
            [('arm', 'grip'), 'arm']
        """
        options = (include_nested, leaves_only, is_leaf, step_mdp_static_only)
        return View(lambda: (key for key, _ in self._walk(*options)), of_keys=True)

    def items(
        self,
        include_nested: bool = False,
        leaves_only: bool = False,
        *,
        is_leaf: IsLeaf = None,
        step_mdp_static_only: bool = False,
    ) -> View[tuple[Any, Any]]:
        """The pairs of a key and its entry. The arguments are those of `keys`."""
        options = (include_nested, leaves_only, is_leaf, step_mdp_static_only)
        return View(lambda: ((key, read()) for key, read in self._walk(*options)))

    def values(
        self,
        include_nested: bool = False,
        leaves_only: bool = False,
        *,
        is_leaf: IsLeaf = None,
        step_mdp_static_only: bool = False,
    ) -> View[Any]:
        """The entries. The arguments are those of `keys`."""
        options = (include_nested, leaves_only, is_leaf, step_mdp_static_only)
        return View(lambda: (read() for _, read in self._walk(*options)))

    def __iter__(self) -> Iterator[str]:
        return iter(self._names())

    def select(self, *keys: NestedKey) -> Self:
        """A copy with only some entries, which stay in the spec's order.

        Args:
            *keys: Strings, or tuples of strings for nested entries. A missing one is a `KeyError`.

        Example:
            >>> from tensorspecs import Binary, Composite
            >>> spec = Composite(arm={"grip": Binary(1), "lift": Binary(1)}, done=Binary(1))
            >>> spec.select(("arm", "grip")).keys(True, True)
            [('arm', 'grip')]
        """
        for key in keys:
            if key not in self:
                self[require_key(key)]  # if the entry is missing, this error lists the keys
                raise KeyError(f"{key!r} lies in a spec whose entries cannot be left out")
        result = self.clone()
        result._keep_only([require_key(key) for key in keys])
        return result

    def exclude(self, *keys: NestedKey) -> Self:
        """A copy without some entries. The arguments are those of `select`.

        Example:
            >>> from tensorspecs import Binary, Composite, Text
            >>> Composite(image=Binary(8), mission=Text(20)).exclude("mission").keys()
            ['image']
        """
        result = self.clone()
        paths = dict.fromkeys(map(require_key, keys))
        for path in sorted(paths, key=len, reverse=True):  # an entry before the one that holds it
            del result[path]
        return result

    @abstractmethod
    def _keep_only(self, paths: list[Key]) -> None:
        """Remove every entry that neither has one of the paths nor lies on the way to one."""

    def is_empty(self, recurse: bool = False) -> bool:
        """Whether there are no entries; with `recurse`, none but `None` and empty Composites."""
        if not recurse:
            return not self._names()
        return all(spec is None for spec in self.values(True, True))

    # Writing

    def __setitem__(self, key: NestedKey, value: Any) -> None:
        path = require_key(key)
        if path[-1] in ("shape", "device", "dtype", "space"):
            raise AttributeError(
                f"{path[-1]!r} names an attribute of a spec; assign to .{path[-1]}, "
                "or use set() if you do mean an entry"
            )
        self.set(path, value)

    def pop(self, key: NestedKey, default: Any = MISSING) -> Any:
        """Remove an entry and return its spec. The arguments are those of `get`."""
        if key not in self and default is not MISSING:
            return default
        spec = self[key]
        del self[key]
        return spec

    def separates(self, *keys: NestedKey, default: Any = None) -> Any:
        """Move some entries into a new spec. On an error nothing changes.

        Args:
            *keys: The entries to remove.
            default: Stands in for an entry that is missing.

        Returns:
            A spec of the removed entries, or `None` if there are none.
        """
        trial = copy.deepcopy(self)
        for key in keys:  # so that a failure comes before any change
            trial.pop(key, default)
        taken = [(key, self.pop(key, default)) for key in keys]
        result = self.empty()
        for key, spec in taken:
            if spec is not None:
                result.set(key, spec)
        return None if result.is_empty() else result

    def rand_update(self, val: Any) -> Any:
        """Update `val` with a random member."""
        val.update(self.rand())
        return val

    def zeros_update(self, val: Any) -> Any:
        """Update `val` with zeros."""
        val.update(self.zero())
        return val

    def ones_update(self, val: Any) -> Any:
        """Update `val` with ones."""
        val.update(self.one())
        return val

    # Locks

    @property
    def is_locked(self) -> bool:
        """Whether entries and shape are frozen."""
        return self.locked

    @is_locked.setter
    def is_locked(self, locked: bool) -> None:
        if locked:
            self.lock_()
        else:
            self.unlock_()

    def lock_(self, recurse: bool | None = None) -> Self:
        """Freeze the entries and the shape.

        Args:
            recurse: Unless it is false, lock all Composites inside too.

        Returns:
            This spec.
        """
        self.__dict__["locked"] = True
        if recurse is not False:
            for inner in self._child_mappings():
                inner.lock_()._add_locker(self)
        return self

    def unlock_(self, recurse: bool | None = None) -> Self:
        """Undo `lock_`. A spec cannot be unlocked while one that holds it stays locked.

        Args:
            recurse: Unless it is false, unlock all Composites inside too.

        Returns:
            This spec.
        """
        group: list[SpecMapping] = [self]
        if recurse is not False:
            for spec in group:
                group += spec._child_mappings()
        if _locked_from_outside(group):
            gc.collect()  # the holder may be garbage in a cycle
            if _locked_from_outside(group):
                raise RuntimeError("this spec lies in a locked one; unlock the outermost first")
        for spec in group:
            spec.__dict__.update(locked=False, _lockers=())
        return self

    def _child_mappings(self) -> "list[SpecMapping]":
        return [child for child in self._children() if isinstance(child, SpecMapping)]

    def _add_locker(self, holder: "SpecMapping") -> None:
        others = (ref for ref in self._lockers if ref() is not None and ref() is not holder)
        self.__dict__["_lockers"] = (*others, weakref.ref(holder))

    def _require_unlocked(self) -> None:
        if self.locked:
            raise RuntimeError("this Composite is locked; call unlock_() or edit a clone()")

    def _copy(self) -> Self:
        result = super()._copy()
        if result.locked:
            result.__dict__.update(locked=False, _lockers=())
        return result

    def _link(self) -> None:
        for inner in self._child_mappings():
            if self.locked and inner.locked:
                inner._add_locker(self)

    def _become(self, other: Self) -> None:
        self._require_unlocked()
        super()._become(other)


def _locked_from_outside(group: list[SpecMapping]) -> bool:
    """Whether a spec of the group is held by a locked spec that is not in the group."""
    inside = set(map(id, group))
    holders = (locker() for spec in group for locker in spec._lockers)
    return any(h is not None and h.locked and id(h) not in inside for h in holders)
