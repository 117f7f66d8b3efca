"""What is to be read of a dataset, and finding it among the arrays of a file."""

import string
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from tensorspecs.containers.walk import flat_entries
from tensorspecs.core.errors import Key, SpecError
from tensorspecs.core.leaf import Leaf
from tensorspecs.core.spec import TensorSpec
from tensorspecs.datasets.columns import (
    STORED_TWICE,
    Broken,
    Column,
    LazyGroup,
    PythonObjects,
    SkippedObjects,
    Tree,
)
from tensorspecs.datasets.coverage import DataError
from tensorspecs.datasets.formats.source import Source
from tensorspecs.datasets.keys import (
    SEPARATOR,
    Ignore,
    entries_of,
    first_few,
    has_any_group,
    has_fixed_entries,
    natural_order,
    without,
)
from tensorspecs.datasets.skipping import Skip
from tensorspecs.kinds import NonTensor, Text
from tensorspecs.statistics.stats import flat_name


@dataclass
class Selection:
    """What a scan reads: the arrays that a spec names, or else all that hold rows."""

    spec: TensorSpec | None
    batch_dims: int
    #: A pattern for the groups of a file that are episodes.
    episodes: str | None
    ignore: Ignore
    #: A check reads all arrays, and a dataset's own spec serves it if there is no other.
    is_check: bool = False
    skip: Skip = field(default_factory=Skip)

    def __post_init__(self) -> None:
        if not isinstance(self.batch_dims, int) or self.batch_dims < 0:
            raise SpecError(f"batch_dims counts dims, so it cannot be {self.batch_dims!r}")
        self.spec = on_host(self.spec)

    def spec_for(self, source: Source) -> TensorSpec | None:
        """The spec by which a source is read, without the ignored keys."""
        spec = source.spec if self.spec is None and self.is_check else self.spec
        if spec is None or not self.ignore:
            return spec
        keys = {key for key, _ in flat_entries(spec)}
        ignored = {key for key in keys if key and key in self.ignore}
        rest: TensorSpec | None = without(spec, {}, ignored)[0]
        if dict(flat_entries(rest)).keys() != keys - ignored:
            raise DataError("cannot be checked: only a Composite can have an entry ignored")
        return rest


def on_host(spec: TensorSpec | None) -> TensorSpec | None:
    """The user's spec on the CPU, where data is checked. A worker may have no other device."""
    if spec is None:
        return None
    if not isinstance(spec, TensorSpec):
        raise TypeError(f"expected a spec, got a {type(spec).__name__}; ts.load reads a spec file")
    return spec.to("cpu")


def select_in_file(spec: TensorSpec, tree: Tree, with_rest: bool) -> Any:
    """`select` for all the arrays of a file. Some formats must name even a lone array."""
    if isinstance(tree, Column):
        return select(spec, tree, with_rest)
    if not tree:
        raise DataError("holds no arrays")
    if isinstance(spec, Leaf) and len(tree) == 1:
        (tree,) = tree.values()
    return select(spec, tree, with_rest)


def select(spec: TensorSpec, tree: Tree, with_rest: bool) -> Any:
    """The tree under the keys of the spec, and if `with_rest` the entries that the spec lacks."""
    if isinstance(tree, PythonObjects) and type(spec) is NonTensor:
        return SkippedObjects(tree)
    if isinstance(tree, Column):
        other = tree.alternative
        return other if other is not None and len(other.shape) == 1 + spec.ndim else tree
    if isinstance(spec, Leaf | NonTensor | Text):
        return {}
    if not has_fixed_entries(spec):
        return open_all(tree, skips_objects=False)

    entries = entries_of(spec)
    members = LazyGroup(_members(tree, entries, _by_prefix(entries), ""))
    unnamed = dict.fromkeys(name for name in members if name not in entries)
    unnamed_by_prefix = _by_prefix(unnamed)
    selected: dict[str, Any] = {}
    for name, entry_spec in entries.items():
        stored = [flat for flat in unnamed_by_prefix.get(flat_name(name), ()) if flat in unnamed]
        if name in members and not has_fixed_entries(entry_spec):  # `a.b` is no part of a leaf `a`
            stored = [flat for flat in stored if len(flat) == len(name)]
        for flat in stored:
            del unnamed[flat]
        if name in members:
            stored.append(name)
        if stored and entry_spec is not None:
            selected[name] = select(entry_spec, _joined(members, stored, len(name)), with_rest)
        elif stored and with_rest:
            selected[name] = open_all(_joined(members, stored, len(name)))
    if with_rest:
        selected |= {name: open_all(members[name]) for name in unnamed}
    return selected


def _joined(members: LazyGroup, names: list[str], length: int) -> Tree:
    """The entry that some members make up, whose names all spell its own in `length` letters.

    A longer name, such as `arm.pos` for `arm`, is a part of it.
    """
    if len(names) == 1 and len(names[0]) == length:
        return members[names[0]]
    parts = []
    for name in names:
        if len(name) > length:
            parts.append((name[length + 1 :], partial(members.__getitem__, name)))
        elif isinstance(group := members[name], Mapping):
            parts += [(inner, partial(group.__getitem__, inner)) for inner in group]
        else:
            return Broken(STORED_TWICE)
    return LazyGroup(parts)


def _by_prefix(names: Iterable[str]) -> dict[str, list[str]]:
    """The names under each flat name: `a.b/c` is listed under `a`, `a.b` and `a.b.c`."""
    found: dict[str, list[str]] = {}
    for name in names:
        ends = [separator.start() for separator in SEPARATOR.finditer(name)]
        for end in (*ends, len(name)):
            found.setdefault(flat_name(name[:end]), []).append(name)
    return found


def _members(
    tree: Mapping[str, Tree],
    entries: Mapping[str, Any],
    flat_keys: Mapping[str, list[str]],
    prefix: str,
) -> Iterator[tuple[str, Callable[[], Tree]]]:
    """The members of a tree. A group that the spec names only in flat keys gives its members."""
    for name in tree:
        path = prefix + name
        below = [key for key in flat_keys.get(flat_name(path), ()) if len(key) > len(path)]
        if below and path not in entries and isinstance(group := tree[name], Mapping):
            yield from _members(group, entries, flat_keys, below[0][: len(path) + 1])
        else:
            yield path, partial(tree.__getitem__, name)


def open_all(tree: Tree, skips_objects: bool = True) -> Tree:
    """The tree with each member opened once, not for each chunk, and with objects left unread."""
    if isinstance(tree, PythonObjects) and skips_objects:
        return SkippedObjects(tree)
    if isinstance(tree, Column):
        return tree
    return {name: open_all(branch, skips_objects) for name, branch in tree.items()}


def is_one_sample(spec: TensorSpec, selected: Any) -> bool:
    """Whether the arrays have just the shapes of their specs, and so no dim of rows."""
    if isinstance(selected, Column):
        return selected.shape == spec.shape
    entries = entries_of(spec)
    named = [(entries.get(name), branch) for name, branch in selected.items()]
    fits = [is_one_sample(entry, branch) for entry, branch in named if entry is not None]
    return bool(fits) and all(fits)


def without_ignored(tree: Tree, ignore: Ignore, key: Key = ()) -> Tree:
    """The tree without the ignored entries, which are never opened."""
    if not ignore or isinstance(tree, Column):
        return tree

    def member(name: str) -> Tree:
        return without_ignored(tree[name], ignore, (*key, name))

    return LazyGroup((name, partial(member, name)) for name in tree if (*key, name) not in ignore)


def note_numbered_groups(tree: Tree, spec: TensorSpec | None, notes: set[str]) -> None:
    """Suggest a pattern if a file has only groups such as `ep_0`, `ep_1`, and no spec has them."""
    if isinstance(tree, Column) or len(tree) < 2:
        return
    names = sorted(tree, key=natural_order)
    stems = {name.rstrip(string.digits) for name in names}
    if len(stems) > 1 or stems & set(names) or isinstance(tree[names[0]], Column):
        return
    if spec is None or not has_any_group(spec, tuple(names)):
        pattern = f"{stems.pop()}*"
        notes.add(
            f"if the groups {first_few(names)} are episodes, "
            f"pass episodes={pattern!r} (--episodes {pattern!r})"
        )
