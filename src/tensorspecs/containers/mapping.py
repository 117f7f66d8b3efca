"""The mapping interface that Composite and StackedComposite share."""

import copy
import gc
import weakref
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator
from functools import partial
from types import EllipsisType
from typing import Any, ClassVar, Self, TypeVar

import torch

from tensorspecs.containers.container import (
    EntrySpec,
    NestedKey,
    as_key,
    common_dtype,
    look_up,
    require_key,
)
from tensorspecs.core.errors import Key, SpecError
from tensorspecs.core.fields import Static
from tensorspecs.core.nested import MISSING
from tensorspecs.core.spec import TensorSpec

IsLeaf = Callable[[type], bool] | None
#: Keys, each with a function that reads its entry. Reading an entry of a stack builds a new spec.
Readers = Iterator[tuple[Any, Callable[[], Any]]]
#: One step of an edit, which has been checked and is still to be done.
Write = Callable[[], object]

#: Other ways to walk a spec, by the `id` of the `is_leaf` that asks for them. Each is called with
#: the spec, `include_nested` and `leaves_only`.
CUSTOM_WALKS: dict[int, Callable[[Any, bool, bool], Readers]] = {}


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
        """The class of an entry, which a stack can tell without building the entry."""
        return type(self._get(name))

    @abstractmethod
    def set(self, name: NestedKey, spec: Any) -> Self:
        """Add or replace an entry, in place. Missing Composites on the way to it are created.

        `spec[name] = value` does the same.

        Args:
            name: A string, or a tuple of strings for a nested entry.
            spec: A spec, a dict of specs, or `None` for an entry about which nothing is known.

        Returns:
            This spec.

        Raises:
            SpecError: If the entry's shape or device does not suit this spec.
            RuntimeError: If the Composite that would get the entry is locked.

        Example:
            >>> import tensorspecs as ts
            >>> ts.Composite().set(("arm", "grip"), ts.Binary(1)).keys(include_nested=True)
            [('arm', 'grip'), 'arm']
        """

    def update(self, dict_or_spec: Any) -> Self:
        """Add or replace entries in place, merging nested Composites. On an error nothing changes.

        Args:
            dict_or_spec: A Composite, or a mapping of specs as its constructor takes it.

        Returns:
            This spec.

        Example:
            >>> import tensorspecs as ts
            >>> spec = ts.Composite(arm={"grip": ts.Binary(1)})
            >>> spec.update({"arm": {"lift": ts.Binary(1)}})["arm"].keys()
            ['grip', 'lift']
        """
        for write in self._plan_update(list(dict_or_spec.items())):
            write()
        return self

    @abstractmethod
    def _plan_update(self, items: list[tuple[NestedKey, Any]]) -> list[Write]:
        """Check an `update` with these keys and specs, and return writes that cannot fail."""

    @abstractmethod
    def __delitem__(self, key: NestedKey) -> None: ...

    @abstractmethod
    def empty(self) -> Any:
        """A spec like this one without entries.

        Returns:
            A new spec with the same shape, device and options. It is not locked.

        Example:
            >>> import tensorspecs as ts
            >>> empty = ts.Composite(done=ts.Binary(1)).expand(4).empty()
            >>> empty.keys(), empty.shape
            ([], torch.Size([4]))
        """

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
        return common_dtype(self._children())

    @dtype.setter
    def dtype(self, dtype: torch.dtype) -> None:
        self._become(self.to(dtype))

    def refine_names(self, *names: str | EllipsisType | None) -> Self:
        """Name the dims that have no name yet, in place.

        Args:
            *names: A name or `None` for each dim. One `...` stands for dims that stay as they are.

        Returns:
            This spec.

        Raises:
            SpecError: If a dim has another name already.

        Example:
            >>> import tensorspecs as ts
            >>> ts.Composite(shape=(4, 10)).refine_names(..., "time").names
            [None, 'time']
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

    def get(self, item: NestedKey, default: Any = MISSING) -> EntrySpec:
        """The spec of an entry, or a default.

        Args:
            item: A string, or a tuple of strings for a nested entry.
            default: The result if there is no such entry.

        Returns:
            The entry, as `spec[item]` gives it.

        Raises:
            KeyError: If there is no such entry and no default.

        Example:
            >>> import tensorspecs as ts
            >>> spec = ts.Composite(move=ts.Categorical(4))
            >>> spec.get("move").n, spec.get("jump", None)
            (4, None)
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

    def _walk(self, nested: bool, leaves_only: bool, is_leaf: IsLeaf, skip_static: bool) -> Readers:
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
            if not leaves_only or (skip_static and is_branch and read().step_mdp_static):
                is_wanted = True
            elif is_leaf is None:
                is_wanted = not is_branch
            else:
                is_wanted = is_leaf(kind)
            if is_wanted:
                yield name, read

    def keys(
        self,
        include_nested: bool = False,
        leaves_only: bool = False,
        *,
        is_leaf: IsLeaf = None,
        step_mdp_static_only: bool = False,
    ) -> View[Any]:
        """The keys, in order. The keys inside a Composite come before its own.

        Args:
            include_nested: Also go into the Composites inside, whose keys are then tuples.
            leaves_only: Leave out the Composites themselves.
            is_leaf: Decides from an entry's class whether it is a leaf.
            step_mdp_static_only: Treat a Composite marked `step_mdp_static` as one leaf.

        Returns:
            A view that supports iteration, `len` and `in`.

        Example:
            >>> import tensorspecs as ts
            >>> spec = ts.Composite(arm={"grip": ts.Binary(1)}, done=ts.Binary(1))
            >>> spec.keys()
            ['arm', 'done']
            >>> spec.keys(include_nested=True, leaves_only=True)
            [('arm', 'grip'), 'done']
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
    ) -> View[tuple[Any, EntrySpec]]:
        """The pairs of a key and its spec, in the order of `keys`.

        Args:
            include_nested: Also go into the Composites inside, whose keys are then tuples.
            leaves_only: Leave out the Composites themselves.
            is_leaf: Decides from an entry's class whether it is a leaf.
            step_mdp_static_only: Treat a Composite marked `step_mdp_static` as one leaf.

        Returns:
            A view that supports iteration, `len` and `in`.

        Example:
            >>> import tensorspecs as ts
            >>> spec = ts.Composite(move=ts.Categorical(4), gear=ts.Categorical(2))
            >>> {key: entry.n for key, entry in spec.items()}
            {'move': 4, 'gear': 2}
        """
        options = (include_nested, leaves_only, is_leaf, step_mdp_static_only)
        return View(lambda: ((key, read()) for key, read in self._walk(*options)))

    def values(
        self,
        include_nested: bool = False,
        leaves_only: bool = False,
        *,
        is_leaf: IsLeaf = None,
        step_mdp_static_only: bool = False,
    ) -> View[EntrySpec]:
        """The specs of the entries, in the order of `keys`.

        Args:
            include_nested: Also go into the Composites inside, whose keys are then tuples.
            leaves_only: Leave out the Composites themselves.
            is_leaf: Decides from an entry's class whether it is a leaf.
            step_mdp_static_only: Treat a Composite marked `step_mdp_static` as one leaf.

        Returns:
            A view that supports iteration, `len` and `in`.

        Example:
            >>> import tensorspecs as ts
            >>> spec = ts.Composite(move=ts.Categorical(4), arm={"gear": ts.Categorical(2)})
            >>> [entry.n for entry in spec.values(include_nested=True, leaves_only=True)]
            [4, 2]
        """
        options = (include_nested, leaves_only, is_leaf, step_mdp_static_only)
        return View(lambda: (read() for _, read in self._walk(*options)))

    def __iter__(self) -> Iterator[str]:
        return iter(self._names())

    def select(self, *keys: NestedKey) -> Self:
        """A copy with only some entries.

        Args:
            *keys: Strings, or tuples of strings for nested entries.

        Returns:
            A new spec, whose entries keep the order that they have in this one.

        Raises:
            KeyError: If an entry is missing.

        Example:
            >>> import tensorspecs as ts
            >>> bit = ts.Binary(1)
            >>> spec = ts.Composite(arm={"grip": bit, "lift": bit}, done=bit)
            >>> spec.select(("arm", "grip")).keys(include_nested=True, leaves_only=True)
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
        """A copy without some entries.

        Args:
            *keys: Strings, or tuples of strings for nested entries.

        Returns:
            A new spec with the other entries.

        Raises:
            KeyError: If an entry is missing.

        Example:
            >>> import tensorspecs as ts
            >>> ts.Composite(image=ts.Binary(8), mission=ts.Text(20)).exclude("mission").keys()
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
        """Whether the spec has no entries.

        Args:
            recurse: Do not count entries that are `None`, or Composites that are empty in turn.

        Returns:
            True if there are none.

        Example:
            >>> import tensorspecs as ts
            >>> spec = ts.Composite(info=ts.Composite())
            >>> spec.is_empty(), spec.is_empty(recurse=True)
            (False, True)
        """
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

    def pop(self, key: NestedKey, default: Any = MISSING) -> EntrySpec:
        """Remove an entry, in place.

        Args:
            key: A string, or a tuple of strings for a nested entry.
            default: The result if there is no such entry.

        Returns:
            The spec of the entry.

        Raises:
            KeyError: If there is no such entry and no default.

        Example:
            >>> import tensorspecs as ts
            >>> spec = ts.Composite(move=ts.Categorical(4), done=ts.Binary(1))
            >>> spec.pop("move").n, spec.keys()
            (4, ['done'])
        """
        if key not in self and default is not MISSING:
            return default
        spec = self[key]
        del self[key]
        if spec is not None and spec._is_detached():
            return spec.clone()
        return spec

    def separates(self, *keys: NestedKey, default: Any = None) -> Any:
        """Move some entries out of this spec into a new one. On an error nothing changes.

        Args:
            *keys: Strings, or tuples of strings for nested entries.
            default: The spec to use for an entry that is missing. By default it is left out.

        Returns:
            A spec of the removed entries, or `None` if there are none.

        Example:
            >>> import tensorspecs as ts
            >>> spec = ts.Composite(move=ts.Categorical(4), done=ts.Binary(1))
            >>> spec.separates("done").keys(), spec.keys()
            (['done'], ['move'])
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
        """Write a random sample into a value, in place.

        Args:
            val: A TensorDict or a dict. Its other entries stay as they are.

        Returns:
            `val`.

        Example:
            >>> import tensorspecs as ts
            >>> ts.Composite(move=ts.Categorical(1, start=5)).rand_update({"step": 7})
            {'step': 7, 'move': tensor(5)}
        """
        val.update(self.rand())
        return val

    def zeros_update(self, val: Any) -> Any:
        """Write the entries of `zero()` into a value, in place.

        Args:
            val: A TensorDict or a dict. Its other entries stay as they are.

        Returns:
            `val`.

        Example:
            >>> import tensorspecs as ts
            >>> ts.Composite(move=ts.Categorical(4)).zeros_update({"step": 7})
            {'step': 7, 'move': tensor(0)}
        """
        val.update(self.zero())
        return val

    def ones_update(self, val: Any) -> Any:
        """Write the entries of `one()` into a value, in place.

        Args:
            val: A TensorDict or a dict. Its other entries stay as they are.

        Returns:
            `val`.

        Example:
            >>> import tensorspecs as ts
            >>> ts.Composite(move=ts.Categorical(4)).ones_update({"step": 7})
            {'step': 7, 'move': tensor(1)}
        """
        val.update(self.one())
        return val

    # Locks

    @property
    def is_locked(self) -> bool:
        """Whether adding or removing an entry, or changing the shape, is an error."""
        return self.locked

    @is_locked.setter
    def is_locked(self, locked: bool) -> None:
        if locked:
            self.lock_()
        else:
            self.unlock_()

    def lock_(self, recurse: bool | None = None) -> Self:
        """Forbid changes to the keys and the shape, in place. The leaves can still be edited.

        Args:
            recurse: Unless it is `False`, lock all Composites inside too.

        Returns:
            This spec.

        Example:
            >>> import tensorspecs as ts
            >>> spec = ts.Composite(move=ts.Categorical(4)).lock_()
            >>> del spec["move"]
            Traceback (most recent call last):
            RuntimeError: this Composite is locked; call unlock_() or edit a clone()
        """
        self.__dict__["locked"] = True
        if recurse is not False:
            for inner in self._child_mappings():
                _add_locker(inner.lock_(), self)
        return self

    def unlock_(self, recurse: bool | None = None) -> Self:
        """Undo `lock_`, in place.

        Args:
            recurse: Unless it is `False`, unlock all Composites inside too.

        Returns:
            This spec.

        Raises:
            RuntimeError: If it was locked along with a Composite that holds it, and that one is
                still locked.

        Example:
            >>> import tensorspecs as ts
            >>> ts.Composite(move=ts.Categorical(4)).lock_().unlock_().is_locked
            False
        """
        group: list[SpecMapping] = [self]
        if recurse is not False:
            for member in group:  # which grows
                group += member._child_mappings()
        if _is_locked_from_outside(group):
            gc.collect()  # the locker may be garbage in a reference cycle
            if _is_locked_from_outside(group):
                raise RuntimeError("this spec lies in a locked one; unlock the outermost first")
        for member in group:
            member.__dict__.update(locked=False, _lockers=())
        return self

    def _child_mappings(self) -> "list[SpecMapping]":
        return [child for child in self._children() if isinstance(child, SpecMapping)]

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
                _add_locker(inner, self)

    def _become(self, other: Self) -> None:
        self._require_unlocked()
        super()._become(other)


def _add_locker(spec: SpecMapping, parent: SpecMapping) -> None:
    """Record that the spec must stay locked for as long as this parent is."""
    others = [ref for ref in spec._lockers if ref() is not None and ref() is not parent]
    spec.__dict__["_lockers"] = (*others, weakref.ref(parent))


def _is_locked_from_outside(group: list[SpecMapping]) -> bool:
    """Whether a spec of the group has a locked parent that is not in the group."""
    inside = set(map(id, group))
    for spec in group:
        for ref in spec._lockers:
            parent = ref()
            if parent is not None and parent.locked and id(parent) not in inside:
                return True
    return False
