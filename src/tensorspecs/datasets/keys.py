"""The keys of entries, as specs have them and as people write them."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

from tensorspecs.containers import Composite, Graph, OneOf, Sequence, StackedComposite, Tuple
from tensorspecs.core.errors import Key
from tensorspecs.core.spec import TensorSpec
from tensorspecs.statistics.stats import flat_name

#: What joins the parts of a nested key in a flat name, as in `agent/pos` and `agent.pos`.
SEPARATOR = re.compile("[/.]")


def natural_order(name: str) -> list[str | int]:
    """A key for sorting that puts `demo_2` before `demo_10`."""
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]


def first_few(names: list[str]) -> str:
    """Some names for a message of one line."""
    listed = ", ".join(names[:3])
    if len(names) > 3:
        return f"{listed} and more"
    return listed


class Ignore:
    """The entries that are to be left out. A key may have wildcards, and covers all below it."""

    def __init__(self, keys: str | Iterable[str | Key] = ()) -> None:
        if isinstance(keys, str):
            keys = [keys]
        self._patterns = [flat_name(key) for key in keys]

    def __bool__(self) -> bool:
        return bool(self._patterns)

    def __contains__(self, key: str | Key) -> bool:
        name = flat_name(key)
        return any(
            name == pattern or fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")
            for pattern in self._patterns
        )


def has_fixed_entries(spec: TensorSpec | None) -> bool:
    """Whether every value has the same keys, unlike those of a Choice or a lazy stack."""
    if isinstance(spec, StackedComposite):
        return False
    return isinstance(spec, Composite | Tuple | Sequence | Graph | OneOf)


def entries_of(spec: TensorSpec | None) -> dict[str, TensorSpec | None]:
    """The spec of each entry of a value. A leaf has none."""
    if spec is None:
        return {}
    return spec._entries()


def describes(spec: TensorSpec | None, key: Key) -> bool:
    """Whether a spec has an entry at the key, or one above it that stands for all below."""
    for name in key:
        if not has_fixed_entries(spec):
            break
        spec = entries_of(spec).get(name)
    return spec is not None


def without(spec: TensorSpec | None, tree: Any, keys: Iterable[Key]) -> tuple[Any, Any]:
    """Copies of a spec, which may be `None`, and of nested dicts, without some keys.

    Only a Composite can lose an entry. Any other container that holds one of the keys is removed
    entirely, and if that is the spec itself, the result is `(None, None)`.
    """
    can_lose_entries = spec is None or (isinstance(spec, Composite) and has_fixed_entries(spec))
    inner_keys: dict[str, list[Key]] = {}
    for key in keys:
        if not key or not can_lose_entries:
            return None, None
        inner_keys.setdefault(key[0], []).append(key[1:])
    if not inner_keys:
        return spec, tree
    entries, tree = entries_of(spec), dict(tree)
    rest: Any = None
    if spec is not None:
        rest = spec.clone()  # which keeps the rules of a subclass
    for name, inner in inner_keys.items():
        entry_spec, tree[name] = without(entries.get(name), tree.get(name, {}), inner)
        if tree[name] is None:
            del tree[name]
        if name in entries and entry_spec is None:
            del rest[name]
        elif name in entries:
            rest[name] = entry_spec
    return rest, tree


def has_any_group(spec: TensorSpec, groups: tuple[str, ...]) -> bool:
    """Whether a key of the spec, flat or nested, lies in one of these top-level groups."""
    return any(SEPARATOR.split(name)[0] in groups for name in entries_of(spec))
