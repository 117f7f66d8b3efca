"""The mapping interface and the locks that Composite and StackedComposite share."""

import copy
import gc
import weakref
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator
from types import EllipsisType
from typing import Any, Self, TypeVar, cast

import torch

from tensorspecs.containers.keys import NestedKey, as_key, find, require_key
from tensorspecs.core.declared import Declared
from tensorspecs.core.errors import SpecError
from tensorspecs.core.fields import Static
from tensorspecs.core.spec import TensorSpec
from tensorspecs.core.trees import MISSING

T = TypeVar("T")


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
        return any(own == item for own in self._walk())

    def __repr__(self) -> str:
        return repr(list(self))


class Keyed(TensorSpec):
    """A spec with named entries that can be added, removed and locked."""

    locked = Static(bool, default=False, compare=False)
    step_mdp_static: Any = False
    names: Any

    _transient = ("_lockers",)
    #: The specs that have locked this one along with themselves.
    _lockers: tuple["weakref.ref[Keyed]", ...] = ()

    def _kind_of_entry(self, name: str) -> type:
        return type(self._get(name))

    @abstractmethod
    def set(self, name: NestedKey, spec: Any) -> Self:
        """Add or replace an entry, creating the Composites on the way to it."""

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
        dtypes = {
            spec.dtype for spec in self._children() if not cast(TensorSpec, spec)._is_vacant()
        }
        return dtypes.pop() if len(dtypes) == 1 else None

    @dtype.setter
    def dtype(self, dtype: torch.dtype) -> None:
        self._become(self.to(dtype))

    def refine_names(self, *names: str | EllipsisType | None) -> Self:
        """Name unnamed dims, in place. One `...` stands for dims that stay as they are."""
        wanted, own = list(names), self.names
        if ... in wanted:
            at = wanted.index(...)
            wanted[at : at + 1] = own[at : at + len(own) - len(wanted) + 1]
        if any(old not in (None, new) for old, new in zip(own, wanted, strict=False)):
            raise SpecError(f"refining cannot rename {own} to {wanted}; assign to .names instead")
        self.names = wanted
        return self

    # Reading

    def __getitem__(self, index: Any) -> Any:
        path = as_key(index)
        return self._index(index) if path is None else find(self, path)

    def get(self, item: NestedKey, default: Any = MISSING) -> Any:
        """The entry, or `default` if there is one and the entry is missing."""
        try:
            return self[item]
        except KeyError:
            if default is MISSING:
                raise
            return default

    def __contains__(self, key: Any) -> bool:
        path = as_key(key)
        spec: Any = self
        for name in path[:-1] if path else ():
            spec = spec._get(name) if isinstance(spec, Keyed) and name in spec._names() else None
        return bool(path and isinstance(spec, Keyed) and path[-1] in spec._names())

    def _walk(
        self, nested: bool, leaves: bool, is_leaf: Callable[[type], bool] | None, dynamic: bool
    ) -> Iterator[tuple[Any, "Keyed", str]]:
        """Each key, children first, with the spec that holds the entry and its name there."""
        for name in () if dynamic and self.step_mdp_static else self._names():
            if not (nested or leaves):
                yield name, self, name
                continue
            kind = self._kind_of_entry(name)
            branch = issubclass(kind, Keyed)
            if nested and branch:
                for key, holder, last in self._get(name)._walk(nested, leaves, is_leaf, dynamic):
                    yield (name, *require_key(key)), holder, last
            whole = dynamic and branch and self._get(name).step_mdp_static
            if whole or not leaves or (not branch if is_leaf is None else is_leaf(kind)):
                yield name, self, name

    def keys(
        self,
        include_nested: bool = False,
        leaves_only: bool = False,
        *,
        is_leaf: Callable[[type], bool] | None = None,
        step_mdp_static_only: bool = False,
    ) -> View[Any]:
        """The keys, in order.

        Args:
            include_nested: Also give the keys inside Composites, as tuples.
            leaves_only: Leave out the keys of Composites.
            is_leaf: Decides from an entry's class whether it is a leaf.
            step_mdp_static_only: Treat a Composite marked `step_mdp_static` as one leaf.
        """
        options = (include_nested, leaves_only, is_leaf, step_mdp_static_only)
        return View(lambda: (key for key, _, _ in self._walk(*options)), of_keys=True)

    def items(
        self,
        include_nested: bool = False,
        leaves_only: bool = False,
        *,
        is_leaf: Callable[[type], bool] | None = None,
        step_mdp_static_only: bool = False,
    ) -> View[tuple[Any, Any]]:
        """The pairs of a key and its entry. The arguments are those of `keys`."""
        options = (include_nested, leaves_only, is_leaf, step_mdp_static_only)
        return View(lambda: ((key, spec._get(name)) for key, spec, name in self._walk(*options)))

    def values(
        self,
        include_nested: bool = False,
        leaves_only: bool = False,
        *,
        is_leaf: Callable[[type], bool] | None = None,
        step_mdp_static_only: bool = False,
    ) -> View[Any]:
        """The entries. The arguments are those of `keys`."""
        options = (include_nested, leaves_only, is_leaf, step_mdp_static_only)
        return View(lambda: (spec._get(name) for _, spec, name in self._walk(*options)))

    def __iter__(self) -> Iterator[str]:
        return iter(self._names())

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
        """Remove an entry and return it, or `default` if there is one and the entry is missing."""
        if key not in self and default is not MISSING:
            return default
        spec = self[key]
        del self[key]
        return spec

    def separates(self, *keys: NestedKey, default: Any = None) -> Any:
        """Move some entries into a new spec, which is `None` if there are none."""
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
        _ = self.lock_() if locked else self.unlock_()

    def lock_(self, recurse: bool | None = None) -> Self:
        """Freeze the entries and the shape, and unless `recurse` is false those of all inside."""
        self.__dict__["locked"] = True
        for inner in self._inner() if recurse is not False else ():
            inner.lock_()._add_locker(self)
        return self

    def unlock_(self, recurse: bool | None = None) -> Self:
        """Undo `lock_`. A spec cannot be unlocked while one that holds it stays locked."""
        group: list[Keyed] = [self]
        for spec in group if recurse is not False else ():
            group += spec._inner()
        if self._held_from_outside(group):
            gc.collect()  # the holder may be garbage in a cycle
            if self._held_from_outside(group):
                raise RuntimeError("this spec lies in a locked one; unlock the outermost first")
        for spec in group:
            spec.__dict__.update(locked=False, _lockers=())
        return self

    @staticmethod
    def _held_from_outside(group: "list[Keyed]") -> bool:
        inside = set(map(id, group))
        holders = (locker() for spec in group for locker in spec._lockers)
        return any(h is not None and h.locked and id(h) not in inside for h in holders)

    def _inner(self) -> "list[Keyed]":
        return [child for child in self._children() if isinstance(child, Keyed)]

    def _add_locker(self, holder: "Keyed") -> None:
        others = (ref for ref in self._lockers if ref() is not None and ref() is not holder)
        self.__dict__["_lockers"] = (*others, weakref.ref(holder))

    def _require_unlocked(self) -> None:
        if self.locked:
            raise RuntimeError("this Composite is locked; call unlock_() or edit a clone()")

    def _copy(self) -> Self:
        twin = super()._copy()
        if twin.locked:
            twin.__dict__.update(locked=False, _lockers=())
        return twin

    def _link(self) -> None:
        for inner in self._inner() if self.locked else ():
            if inner.locked:
                inner._add_locker(self)

    def _become(self, other: Declared) -> None:
        self._require_unlocked()
        super()._become(other)  # type: ignore[arg-type]
