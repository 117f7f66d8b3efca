"""Nested values: dicts, TensorDicts and tensorclasses. Imports tensordict only to build one."""

import sys
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tensorspecs.core.errors import SpecError
from tensorspecs.core.shapes import Shape
from tensorspecs.core.versions import DYNAMO_TRACES_OBJECTS


def _lacks_tensordict() -> bool:
    """Whether it is not imported yet. Compiled code may not rely on that, as it may import it."""
    return not is_dynamo_compiling() and "tensordict" not in sys.modules


def is_non_tensor(x: object) -> bool:
    """Whether `x` is tensordict's wrapper of arbitrary data."""
    if isinstance(x, Tensor) or _lacks_tensordict():
        return False
    from tensordict import NonTensorData, NonTensorStack

    return isinstance(x, (NonTensorData, NonTensorStack))


def is_batched_tree(x: object) -> bool:
    """Whether `x` is a TensorDict or a tensorclass."""
    if type(x) is dict or type(x) is Tensor:
        return False
    if entries_in_place(x) is not None:  # the usual case, decided quickly
        return True
    if isinstance(x, (Tensor, dict)) or _lacks_tensordict():
        return False
    from tensordict import is_tensor_collection

    return bool(is_tensor_collection(x)) and not is_non_tensor(x)


def is_tree(x: object) -> bool:
    """Whether `x` has entries by name."""
    if type(x) is dict or is_batched_tree(x):
        return True
    return isinstance(x, Mapping) and not is_non_tensor(x)


def is_lazy(x: object) -> bool:
    """Whether `x` is a lazy stack of trees, whose members may differ in keys and shapes."""
    if type(x).__name__ in ("dict", "TensorDict"):  # the usual cases, decided quickly
        return False
    return is_batched_tree(x) and hasattr(x, "tensordicts")


def is_ordered(data: Any) -> bool:
    """Whether outside data holds items by position, as a tuple, a list or an array does."""
    return isinstance(data, (list, tuple)) or (not is_tree(data) and getattr(data, "ndim", 0) > 0)


#: What `entry` gives for a name that the tree lacks.
MISSING: Any = object()


def entry(tree: Any, name: str) -> Any:
    """One entry of a tree. Tensors of different shapes in a lazy stack come as a list."""
    try:
        return tree.get(name, MISSING)
    except RuntimeError:
        if not hasattr(tree, "tensordicts"):
            raise
        return [entry(member, name) for member in tree.tensordicts]


def require_entry(tree: Any, name: str) -> Any:
    """One entry of a tree, or a `KeyError` that lists the keys."""
    value = entry(tree, name)
    if value is MISSING:
        raise KeyError(f"the value has no entry {name!r}; its keys are {names_of(tree)}")
    return value


def entries_of(tree: Any) -> dict[str, Any]:
    """All entries of a tree, in a new dict."""
    return {name: entry(tree, name) for name in names_of(tree)}


def entries_in_place(tree: Any) -> dict[str, Any] | None:
    """A dict, or that in which a plain TensorDict holds its entries; `None` for any other value.

    A TensorDict's public methods cost several times as much as the tensor operation before them.
    """
    if type(tree) is dict:
        return tree
    if is_dynamo_compiling():
        return None
    if type(tree) is getattr(sys.modules.get("tensordict"), "TensorDict", None):
        return tree._tensordict  # type: ignore[no-any-return]
    return None


def names_of(tree: Any) -> list[Any]:
    """The keys of a tree."""
    return [name for name in tree.keys()]  # noqa: C416, SIM118  (torch 2.7 cannot trace `list`)


def nest(tree: Any) -> dict[str, Any]:
    """The entries of a tree, with keys such as `("a", "b")` spelled out as nested dicts."""
    if type(tree) is dict and tuple not in set(map(type, tree)):
        return tree
    nested: dict[str, Any] = {}
    for key in names_of(tree):
        if not isinstance(key, tuple):
            _merge_into(nested, key, entry(tree, key))
        elif len(key) == 1:
            _merge_into(nested, key[0], tree[key])
        else:
            _merge_into(nested, key[0], {key[1:]: tree[key]})
    return nested


def _merge_into(entries: dict[str, Any], name: str, value: Any) -> None:
    """Add an entry. If there is one of that name, both must be trees, and neither is lost."""
    if name in entries:
        if not (is_tree(entries[name]) and is_tree(value)):
            raise SpecError(f"the key {name!r} is given twice; keep one")
        merged = dict(nest(entries[name]))
        for inner_name, inner in nest(value).items():
            _merge_into(merged, inner_name, inner)
        value = merged
    entries[name] = value


def tensors_of(x: Any) -> list[Tensor]:
    """The tensors in a value."""
    if isinstance(x, Tensor):
        return [x]
    if is_tree(x):
        x = list(entries_of(x).values())
    if not isinstance(x, (list, tuple)):
        return []
    return [tensor for part in x for tensor in tensors_of(part)]


def device_of(x: Any) -> torch.device | None:
    """The device of the first tensor in a value."""
    if isinstance(x, Tensor):
        return x.device
    if is_tree(x):
        x = list((entries_in_place(x) or entries_of(x)).values())
    if not isinstance(x, (list, tuple)):
        return None
    for part in x:
        device = device_of(part)
        if device is not None:
            return device
    return None


def tensordict(
    entries: dict[str, Any], batch: Shape, device: torch.device | None, names: Any = None
) -> Any:
    """A TensorDict of entries that are known to fit it."""
    import tensordict as module

    # The public constructor checks every entry again, which costs as much as sampling it.
    size = batch if type(batch) is torch.Size else torch.Size(batch)
    nested = dict in set(map(type, entries.values()))
    return module.TensorDict._new_unsafe(entries, size, device, names, nested=nested)


def plain(x: Any) -> Any:
    """The value with plain dicts in place of all its trees."""
    if isinstance(x, Tensor) or not is_tree(x):
        return x
    if is_ragged(x):
        return x  # one dict cannot express how its members differ
    return {name: plain(value) for name, value in entries_of(x).items()}


def is_ragged(x: Any) -> bool:
    """Whether `x` is a lazy stack whose members differ in keys, or in their tensors' form."""
    if not is_lazy(x):
        return False
    layouts = [{n: _layout(v) for n, v in entries_of(member).items()} for member in x.tensordicts]
    return any(layout != layouts[0] for layout in layouts)


def _layout(x: Any) -> tuple[Shape, torch.dtype] | None:
    if type(x) is Tensor and not x.is_nested:
        return (x.shape, x.dtype)
    return None


def rebind(tree: Any, entries: Any, written: dict[int, Any] | None = None) -> Any:
    """The tree with new values for some of its entries: itself, or a copy if it is read-only.

    Unless both arguments are trees, the result is just `entries`. New tensors must have the batch
    dims and the device of the old ones. An inner tree that two keys share can hold the values of
    only one, so the second key gets a copy; `written` records the trees that have been met.
    """
    if not (is_tree(tree) and is_tree(entries)):
        return entries
    if written is None:
        written = {}
    is_batched = is_batched_tree(tree)
    is_read_only = tree.is_locked if is_batched else not isinstance(tree, (dict, MutableMapping))
    if _is_met_again(tree, written) or is_read_only:
        tree = tree.copy() if is_batched else dict(tree)
    if not isinstance(entries, dict):
        if is_batched:
            return tree.update(entries)
        entries = entries_of(entries)
    holder, write = entries_in_place(tree), tree.set if is_batched else tree.__setitem__
    for name, new in entries.items():
        if holder is not None and type(new) is Tensor:
            holder[name] = new
            continue
        old = entry(tree, name) if holder is None else holder.get(name, MISSING)
        new = rebind(old, new, written)
        if is_dynamo_compiling() or new is not old:  # torch 2.7 traces no `is` of dicts
            write(name, new)
    return tree


def _is_met_again(tree: Any, met: dict[int, Any]) -> bool:
    if not is_dynamo_compiling():  # which cannot take the `id` of every object
        key, is_known = id(tree), id(tree) in met
    elif DYNAMO_TRACES_OBJECTS:
        key, is_known = len(met), any(tree is other for other in met.values())
    else:  # any inner tree may be shared
        key, is_known = len(met), len(met) > 0
    met[key] = tree
    return is_known


def join(parts: Sequence[Any], dim: int) -> Any:
    """Values side by side along a new dim: dense where they can be, and else lazily.

    Tensors of different shapes become a nested tensor, which can only stack along the first dim;
    along a later one they stay a tuple.
    """
    first = parts[0]
    if isinstance(first, Tensor):
        if all(_dtypes(part) == first.dtype and not part.is_nested for part in parts):
            if all(part.shape == first.shape for part in parts):
                return torch.stack(list(parts), dim)
            if dim == 0:
                return torch.nested.as_nested_tensor(list(parts))
        return tuple(parts)
    if all(isinstance(part, dict) and part.keys() == first.keys() for part in parts):
        return {name: join([part[name] for part in parts], dim) for name in first}
    if all(is_non_tensor(part) for part in parts):
        from tensordict import NonTensorStack

        return NonTensorStack(*parts, stack_dim=dim)
    if all(is_batched_tree(part) for part in parts):
        from tensordict import LazyStackedTensorDict

        if any(_dtypes(part) != _dtypes(first) for part in parts):  # a dense stack would promote
            return LazyStackedTensorDict.lazy_stack(list(parts), dim)
        return LazyStackedTensorDict.maybe_dense_stack(list(parts), dim)
    return tuple(parts)


def _dtypes(x: Any) -> Any:
    if is_lazy(x):
        return list(map(_dtypes, x.tensordicts))
    if is_tree(x):
        return {name: _dtypes(value) for name, value in entries_of(x).items()}
    if isinstance(x, Tensor):
        return x.dtype
    return None


def require_tree(x: object) -> None:
    """Raise unless `x` has entries by name."""
    if type(x) is not dict and not is_tree(x):
        way_out = "; the spec's encode converts it" if isinstance(x, tuple) else ""
        raise SpecError(
            f"expected a dict, TensorDict or tensorclass, got a {type(x).__name__}{way_out}"
        )


def length(x: Any) -> int:
    """The size of a value's first dim."""
    if isinstance(x, dict):
        if x:
            return length(next(iter(x.values())))
        return 0
    return len(x)


def take(x: Any, index: Any) -> Any:
    """A value indexed along its leading dims."""
    if isinstance(x, dict):
        return {name: take(part, index) for name, part in x.items()}
    if isinstance(x, Tensor) and x.dtype in (torch.uint16, torch.uint32, torch.uint64):
        return x.long()[index].to(x.dtype)  # torch cannot gather these
    return x[index]


def shallow_copy(x: Any) -> Any:
    """The value in new containers that hold the same tensors."""
    if is_batched_tree(x):
        return x.copy()
    if is_tree(x):
        return {n: part if type(part) is Tensor else shallow_copy(part) for n, part in x.items()}
    return x


def replace(tree: Any, entries: Any) -> Any:
    """`rebind` on a shallow copy, which leaves the tree as it is."""
    return rebind(shallow_copy(tree), entries)
