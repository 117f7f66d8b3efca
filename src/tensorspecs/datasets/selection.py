"""Finding, among the arrays of a file, the ones that a spec names or that hold rows."""

import string
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

from tensorspecs.core.errors import Key, dotted
from tensorspecs.core.leaf import Leaf
from tensorspecs.core.spec import TensorSpec
from tensorspecs.datasets import chunks
from tensorspecs.datasets.entries import entries_of, has_any_group, has_fixed_entries, without
from tensorspecs.datasets.errors import DataError
from tensorspecs.datasets.formats.columns import (
    Broken,
    Column,
    Group,
    Objects,
    SkippedObjects,
    Tree,
    columns,
)
from tensorspecs.kinds.non_tensor import NonTensor
from tensorspecs.kinds.text import Text
from tensorspecs.statistics.names import SEPARATOR, Ignore, first_few, natural_order

#: Groups that usually hold no rows, such as the weights of D4RL's policies.
METADATA_GROUPS = ("meta", "metadata")


def select_in_file(spec: TensorSpec, tree: Tree) -> Any:
    """`select` for all the arrays of a file. Some formats must name even a lone array."""
    if isinstance(tree, Column):
        return select(spec, tree)
    if not tree:
        raise DataError("holds no arrays")
    if isinstance(spec, Leaf) and len(tree) == 1:
        (tree,) = tree.values()
    return select(spec, tree)


def select(spec: TensorSpec | None, tree: Tree) -> Any:
    """The tree under the keys of the spec, with `None` for each entry that the spec lacks."""
    if spec is None:
        return None
    if isinstance(tree, Objects) and type(spec) is NonTensor:
        return SkippedObjects(tree)
    if isinstance(tree, Column):
        return tree.as_described_by(tuple(spec.shape))
    if isinstance(spec, Leaf | NonTensor | Text):
        return {}
    if not has_fixed_entries(spec):
        return open_all(tree)

    entries = entries_of(spec)
    members = Group(_members(tree, entries, _by_prefix(entries), ""))
    unnamed = dict.fromkeys(name for name in members if name not in entries)
    unnamed_by_prefix = _by_prefix(unnamed)
    selected: dict[str, Any] = {}
    for name, entry_spec in entries.items():
        if name in members:
            selected[name] = None  # without opening an entry whose spec is None
            if entry_spec is not None:
                selected[name] = select(entry_spec, members[name])
            continue
        below = [flat for flat in unnamed_by_prefix.get(name, ()) if flat in unnamed]
        if below:
            nested = ((flat[len(name) + 1 :], partial(members.__getitem__, flat)) for flat in below)
            selected[name] = select(entry_spec, Group(nested))
        for flat in below:
            del unnamed[flat]
    return selected | unnamed


def _by_prefix(names: Iterable[str]) -> dict[str, list[str]]:
    """The flat names under each group: `a.b/c` is listed under `a` and under `a.b`."""
    found: dict[str, list[str]] = {}
    for name in names:
        for separator in SEPARATOR.finditer(name):
            found.setdefault(name[: separator.start()], []).append(name)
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
        if path in flat_keys and path not in entries and isinstance(group := tree[name], Mapping):
            with_separator = flat_keys[path][0][: len(path) + 1]
            yield from _members(group, entries, flat_keys, with_separator)
        else:
            yield path, partial(tree.__getitem__, name)


def open_all(tree: Tree) -> Tree:
    """The tree with each member opened once, rather than for each chunk."""
    if isinstance(tree, Column):
        return tree
    return {name: open_all(branch) for name, branch in tree.items()}


def is_one_sample(spec: TensorSpec, selected: Any) -> bool:
    """Whether the arrays have just the shapes of their specs, and so no dim of rows."""
    if isinstance(selected, Column):
        return selected.shape == spec.shape
    entries = entries_of(spec)
    named = {name: branch for name, branch in selected.items() if branch is not None}
    for name, branch in named.items():
        entry_spec = entries.get(name)
        if entry_spec is None or not is_one_sample(entry_spec, branch):
            return False
    return bool(named)


def without_ignored(tree: Tree, ignore: Ignore, key: Key = ()) -> Tree:
    """The tree without the ignored entries, which are never opened."""
    if not ignore or isinstance(tree, Column):
        return tree

    def member(name: str) -> Tree:
        return without_ignored(tree[name], ignore, (*key, name))

    return Group((name, partial(member, name)) for name in tree if (*key, name) not in ignore)


def select_rows(tree: Tree, notices: set[str]) -> Any:
    """The arrays that hold rows, when no spec names any. A notice names each other array."""
    tree = without_scalars(tree)
    lengths = {key: column.shape[0] for key, column in columns(tree) if column.shape}
    step_keys = {key for key in lengths if chunks.is_named(key, ("obs", "action"))}
    metadata_keys = set(filter(_is_metadata, lengths))
    candidates = (step_keys - metadata_keys) or (lengths.keys() - metadata_keys) or lengths.keys()
    rows = max((lengths[key] for key in candidates), default=0)

    left_out = []
    for key, length in lengths.items():
        if key in metadata_keys:
            holds_rows = length == rows
        else:
            # A length near that of the others is more likely damage, which reading reports.
            holds_rows = key in step_keys or rows / 2 <= length <= rows * 2
        if not holds_rows:
            left_out.append(key)
            notices.add(f"left out {dotted(key)}, whose first dim does not count rows")
    _, tree = without(None, tree, left_out)
    return without_scalars(tree)


def arrays_beside_rows(tree: Tree, rows: Any) -> dict[Key, Column]:
    """The arrays that `select_rows` has left out of `rows`, other than metadata."""
    selected = dict(columns(rows))
    return {
        key: column
        for key, column in columns(without_scalars(tree))
        if key not in selected and not _is_metadata(key)
    }


def _is_metadata(key: Key) -> bool:
    return bool(key) and SEPARATOR.split(key[0])[0] in METADATA_GROUPS


def notice_numbered_groups(tree: Tree, spec: TensorSpec | None, notices: set[str]) -> None:
    """Suggest a pattern if a file has only groups such as `ep_0`, `ep_1`, and no spec has them."""
    if isinstance(tree, Column) or len(tree) < 2:
        return
    names = sorted(tree, key=natural_order)
    stems = {name.rstrip(string.digits) for name in names}
    if len(stems) > 1 or stems & set(names) or isinstance(tree[names[0]], Column):
        return
    if spec is None or not has_any_group(spec, tuple(names)):
        pattern = f"{stems.pop()}*"
        notices.add(
            f"if the groups {first_few(names)} are episodes, "
            f"pass episodes={pattern!r} (--episodes {pattern!r})"
        )


def notice_uneven_names(name_sets: set[frozenset[str]], notices: set[str]) -> None:
    """Name the arrays that some files or episodes lack, which no spec is there to report."""
    if len(name_sets) > 1:
        uneven = frozenset.union(*name_sets) - frozenset.intersection(*name_sets)
        names = [name or "an array without a name" for name in sorted(uneven)]
        notices.add(f"only some files or episodes have {first_few(names)}")


def without_scalars(tree: Any) -> Any:
    """The tree without single values, such as a version, and with all objects left unread."""
    if isinstance(tree, Objects):
        return SkippedObjects(tree)
    if isinstance(tree, Column):
        return tree
    branches = {name: without_scalars(branch) for name, branch in tree.items()}
    return {
        name: branch
        for name, branch in branches.items()
        if any(column.shape or isinstance(column, Broken) for _, column in columns(branch))
    }
