"""Locking Composites. One that was locked along with its parent cannot be unlocked alone."""

import gc
import weakref
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tensorspecs.containers.mapping import SpecMapping


def lock(spec: "SpecMapping", recurse: bool) -> None:
    """Lock the spec, and with `recurse` all Composites inside it."""
    spec.__dict__["locked"] = True
    if recurse:
        for inner in spec._child_mappings():
            add_locker(inner.lock_(), spec)


def unlock(spec: "SpecMapping", recurse: bool) -> None:
    """Unlock the spec, and with `recurse` all Composites inside it. On an error none is."""
    group = [spec]
    if recurse:
        for member in group:  # which grows
            group += member._child_mappings()
    if _is_locked_from_outside(group):
        gc.collect()  # the locker may be garbage in a reference cycle
        if _is_locked_from_outside(group):
            raise RuntimeError("this spec lies in a locked one; unlock the outermost first")
    for member in group:
        member.__dict__.update(locked=False, _lockers=())


def add_locker(spec: "SpecMapping", parent: "SpecMapping") -> None:
    """Record that the spec must stay locked for as long as this parent is."""
    others = [ref for ref in spec._lockers if ref() is not None and ref() is not parent]
    spec.__dict__["_lockers"] = (*others, weakref.ref(parent))


def _is_locked_from_outside(group: "list[SpecMapping]") -> bool:
    """Whether a spec of the group has a locked parent that is not in the group."""
    inside = set(map(id, group))
    for spec in group:
        for ref in spec._lockers:
            parent = ref()
            if parent is not None and parent.locked and id(parent) not in inside:
                return True
    return False
