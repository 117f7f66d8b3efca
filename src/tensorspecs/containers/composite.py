"""Named specs that describe a TensorDict, a tensorclass or a dict."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Self, TypeGuard, overload

import torch

from tensorspecs.containers.container import (
    BatchIndex,
    EntrySpec,
    NestedKey,
    S,
    in_stack,
    require_key,
)
from tensorspecs.containers.lazy_stack import project_row
from tensorspecs.containers.mapping import SpecMapping, Write
from tensorspecs.containers.tree import Tree
from tensorspecs.core import nested
from tensorspecs.core.call import Call
from tensorspecs.core.devices import DeviceLike, as_device
from tensorspecs.core.errors import Key, SpecError, at_key, printable
from tensorspecs.core.fields import Child, Field, Static
from tensorspecs.core.indexing import ALL
from tensorspecs.core.registry import built_in
from tensorspecs.core.report import Finding
from tensorspecs.core.shape_ops import ShapeOp
from tensorspecs.core.shapes import Shape, ShapeLike
from tensorspecs.core.spec import TensorSpec
from tensorspecs.kinds.non_tensor import NonTensor

Names = tuple[str | None, ...]


def _as_names(names: Any) -> Names | None:
    is_list = isinstance(names, (list, tuple))
    if not (is_list and all(name is None or isinstance(name, str) for name in names)):
        raise TypeError(f"names is a list with a string or None for each dim, got {names!r:.60}")
    given = [name for name in names if name is not None]
    if len(set(given)) < len(given):
        raise SpecError(f"no two dims may have one name, got {list(names)}")
    return tuple(names) if given else None


def _as_data_cls(cls: Any) -> type:
    if cls is dict or (isinstance(cls, str) and cls == "dict"):
        return dict
    if isinstance(cls, str) and cls == "TensorDict":
        from tensordict import TensorDict

        return TensorDict  # type: ignore[no-any-return]
    if not (isinstance(cls, type) and hasattr(cls, "from_dict")):
        raise TypeError(f"data_cls is dict, TensorDict or a tensorclass, got {cls!r:.60}")
    return cls


class _Names(Static[Any]):
    """The field `names`, which reads as a list with an item for every dim."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name, self.slot = name, "_dim_names"

    def __get__(self, spec: Any, owner: type) -> list[str | None]:  # type: ignore[override]
        if spec is None:
            return self  # type: ignore[return-value]
        return list(spec._dim_names or [None] * spec.ndim)


@built_in
class Composite(SpecMapping, Tree[S]):
    """Specs by name, which describe a TensorDict, a dict or a tensorclass.

    It works like a dict of specs: `spec["arm", "angle"]` reads a nested entry, while an int or
    a slice indexes the batch dims.

    Args:
        *entries: At most one mapping of specs. Keys may be tuples and values nested dicts;
            `None` marks an entry about which nothing is known.
        shape: The batch dims with which every entry's shape starts, by default none.
            `batch_size` is another name for it.
        device: If given, all entries must be on it.
        data_cls: The class of samples: TensorDict by default, `dict`, or a tensorclass.
        step_mdp_static: Tells TorchRL that the entries stay the same from step to step.
        names: A name or `None` for each dim.
        **named: More entries.

    Example:
        >>> import tensorspecs as ts
        >>> spec = ts.Composite(arm={"angle": ts.Bounded(-1, 1, (2,))}, move=ts.Categorical(4))
        >>> spec.rand((8,))["arm", "angle"].shape
        torch.Size([8, 2])
        >>> value = spec.encode({"arm": {"angle": [0.0, 1.5]}, "move": 3})
        >>> print(spec.check(value))
        arm.angle[1] = 1.5 is above 1.0 (1 of 2 values)
    """

    entries = Child[dict[str, Any]](dict)
    names = _Names(_as_names, default=None, compare=False)
    data_cls = Static[Any](_as_data_cls, default=None)
    step_mdp_static = Static(bool, default=False, compare=False)
    _dim_names: Names | None
    _has_independent_entries = True
    _transient = (*SpecMapping._transient, *Tree._transient)

    def __init__(
        self,
        *entries: Any,
        shape: ShapeLike | None = None,
        device: DeviceLike | None = None,
        data_cls: type[S] | None = None,
        step_mdp_static: bool = False,
        names: Sequence[str | None] | None = None,
        **named: Any,
    ) -> None:
        batch_size = named.pop("batch_size", None)
        if batch_size is not None and shape is not None:
            raise TypeError("shape and batch_size are the same thing; give only one")
        if len(entries) > 1 or (entries and not isinstance(entries[0], (Mapping, SpecMapping))):
            raise SpecError("a Composite takes one mapping of specs, or specs as keywords")
        if shape is None:
            shape = () if batch_size is None else batch_size
        options = {"device": device, "data_cls": data_cls, "step_mdp_static": step_mdp_static}
        self._declare({"entries": {}, "shape": shape, **options})
        for name, spec in _by_name([item for given in (*entries, named) for item in given.items()]):
            self.entries[name] = self._adopt(name, spec)
        if names is not None:
            self.names = names

    def _validate(self) -> None:
        if self._dim_names is not None and len(self._dim_names) != self.ndim:
            raise SpecError(f"there are {len(self._dim_names)} names for {self.ndim} dims")
        for name, spec in self._known_entries().items():
            self._check_entry(name, spec)

    def _check_entry(self, name: str, spec: TensorSpec) -> None:
        if self.device is not None and spec.device not in (self.device, None):
            raise SpecError(
                f"{printable(name)} is on {spec.device}, but its Composite is on {self.device}; "
                "move it there with .to(), or call clear_device_() on the Composite"
            )
        if self.shape and spec.shape[: self.ndim] != self.shape:
            raise SpecError(
                f"{printable(name)} has shape {tuple(spec.shape)}, which does not start with its "
                f"Composite's shape {tuple(self.shape)}; expand it to that"
            )

    def _entries(self) -> dict[str, TensorSpec | None]:
        return self.entries

    def __len__(self) -> int:
        return len(self.entries)

    if TYPE_CHECKING:  # the inherited methods, with more exact types

        @overload
        def __getitem__(self, index: BatchIndex) -> Self: ...
        @overload
        def __getitem__(self, index: NestedKey) -> EntrySpec: ...
        def __getitem__(self, index: Any) -> Any: ...
        def to_numpy(
            self, val: Any, safe: bool | None = None, *, copy: bool = True
        ) -> dict[str, Any]: ...

    # Writing

    def _require_unlocked(self) -> None:
        self._require_attached()
        super()._require_unlocked()

    def set(self, name: NestedKey, spec: Any) -> Self:
        first, *rest = require_key(name)
        inner = self.entries.get(first)
        if rest and isinstance(inner, SpecMapping):
            inner.set(tuple(rest), spec)
            return self
        if rest and inner is not None:
            raise KeyError(f"{first!r} is a leaf, so it cannot hold {rest[0]!r}")
        self._require_unlocked()
        if rest:
            spec = {tuple(rest): spec}
        self.entries[first] = self._adopt(first, spec)
        return self

    def _adopt(self, name: str, spec: Any) -> TensorSpec | None:
        """The entry to store: the spec itself, or a copy with this Composite's shape or device."""
        if spec is None:
            return None
        if not isinstance(spec, (TensorSpec, Mapping)):
            raise TypeError(f"the entry {name!r} must be a spec, a dict or None, got {spec!r:.60}")
        if not isinstance(spec, TensorSpec):
            data_cls = dict if self.data_cls is dict else None
            try:
                spec = Composite(spec, shape=self.shape, device=self.device, data_cls=data_cls)
            except SpecError as error:
                raise at_key(name, error) from None
        if spec._is_detached():
            spec = spec.clone()
        if spec.device is None and self.device is not None:
            spec = spec.to(self.device)
        shorter = spec.ndim < self.ndim and self.shape[: spec.ndim] == spec.shape
        if shorter and isinstance(spec, (Composite, NonTensor)):
            spec = spec.clone()
            spec.shape = self.shape
        self._check_entry(name, spec)
        return spec  # type: ignore[no-any-return]

    def __delitem__(self, key: NestedKey) -> None:
        *path, name = require_key(key)
        if path:
            holder = self[tuple(path)]
            if not isinstance(holder, SpecMapping):
                raise KeyError(f"{path[-1]!r} is a leaf, so it has no entry {name!r}")
            del holder[name]
        else:
            self.get(name)  # if the entry is missing, this error lists the keys
            self._require_unlocked()
            del self.entries[name]

    def _keep_only(self, paths: list[Key]) -> None:
        for name, spec in list(self.entries.items()):
            inner_paths = [path[1:] for path in paths if path[0] == name]
            if not inner_paths:
                del self.entries[name]
            elif () not in inner_paths:
                spec._keep_only(inner_paths)

    def _plan_update(self, items: list[tuple[NestedKey, Any]]) -> list[Write]:
        writes: list[Write] = []
        for name, spec in _by_name(items):
            entry = self.entries.get(name)
            if isinstance(entry, SpecMapping) and isinstance(spec, (SpecMapping, Mapping)):
                writes += entry._plan_update(list(spec.items()))
                continue
            self._require_unlocked()
            if isinstance(spec, TensorSpec) and spec.device != self.device:
                spec = spec.to(self.device, copy=True)
            writes.append(partial(self.entries.update, {name: self._adopt(name, spec)}))
        return writes

    def empty(self) -> Self:
        result = self._copy()
        result.__dict__["entries"] = {}
        return result

    def lock_(self, recurse: bool | None = None) -> Self:
        self._require_attached()
        return super().lock_(recurse)

    def clear_device_(self) -> Self:
        self._require_attached()
        self.__dict__["device"] = None
        return super().clear_device_()

    def _assign(self, field: Field, value: Any) -> None:
        if field.name == "locked":
            self.is_locked = value
        elif field.name == "device":
            self._assign_device(value)
        elif field.name == "shape":
            self._assign_shape(field.read(value))
        else:
            super()._assign(field, value)
            if field.name == "names" and value is not None:
                for inner in filter(_is_dense_composite, self.entries.values()):
                    inner.names = [*value, *inner.names[self.ndim :]]

    def _assign_device(self, device: DeviceLike | None) -> None:
        if device is None and self.device is not None:
            raise SpecError("use clear_device_() to make a Composite forget its device")
        if device is not None and as_device(device) != self.device:
            self._require_unlocked()
            moved = Composite.entries.map(self.entries, lambda spec: spec.to(device))
            self.__dict__.update(entries=moved, device=as_device(device))

    def _assign_shape(self, shape: torch.Size) -> None:
        for spec in self._plan_resize(shape):
            names = [*spec.names, *[None] * len(shape)][: len(shape)]
            spec.__dict__.update(shape=shape, _dim_names=_as_names(names))

    def _plan_resize(self, shape: torch.Size) -> "list[Composite[Any]]":
        """This Composite and those within it that need the new shape. Raises if a leaf lacks it."""
        self._require_unlocked()
        composites: list[Composite[Any]] = [self]
        trial = self.empty()
        trial.__dict__.update(shape=shape, device=None)
        for name, spec in self._known_entries().items():
            if spec.shape[: len(shape)] != shape and _is_dense_composite(spec):
                composites += spec._plan_resize(shape)
            else:
                trial._check_entry(name, spec)
        return composites

    def _rebatch(self, op: ShapeOp) -> Self:
        result = super()._rebatch(op)
        names = self._dim_names
        if names is not None:
            moved = [None if source is None else names[source] for source in op.sources]
            result.__dict__["_dim_names"] = _as_names([*moved, *names[len(op.old) :]])
        return result

    # Values

    def _new_value(self, entries: dict[str, Any], batch: Shape, device: torch.device | None) -> Any:
        if self.shape or self.device is not None:
            self._validate()  # an entry may have been edited in place
        return self._wrap(entries, batch, device)

    def _wrap(self, entries: dict[str, Any], batch: Shape, device: torch.device | None) -> Any:
        if self.data_cls is dict:
            return {name: nested.plain(value) for name, value in entries.items()}
        if tuple in set(map(type, entries.values())):
            raise SpecError(
                "a TensorDict cannot hold tensors of different shapes behind leading dims; "
                "stack the Composites rather than their leaves, or use data_cls=dict"
            )
        names = None
        if self._dim_names is not None:
            names = [*[None] * (len(batch) - self.ndim), *self._dim_names]
        if self.data_cls is None:
            return nested.tensordict(entries, batch, device, names)
        value = self.data_cls.from_dict(entries, batch_size=batch, device=device)
        if names:
            value.names = names
        return value

    def _ragged_rows(self, val: Any, mask: Any) -> list[tuple[Any, Any]]:
        """The spec and the value of each row, if the value is a lazy stack of unlike TensorDicts.

        A rollout with dynamic shapes is such a value. Any other gives an empty list.
        """
        if mask is not None or not nested.is_ragged(val):
            return []
        dim, rows = val.stack_dim - val.ndim + self.ndim, val.tensordicts
        if dim < 0:  # the value is stacked along a leading dim
            return [(self, row) for row in rows]
        if self.shape[dim] not in (-1, len(rows)):
            return []
        return [(self._index((*[ALL] * dim, i)), row) for i, row in enumerate(rows)]

    def _value_shape(self, val: Any) -> Shape | None:
        if self._ragged_rows(val, None):
            return tuple(val.shape)
        return super()._value_shape(val)

    def _inspect(self, val: Any, mask: Any, strict: bool) -> list[Finding]:
        rows = self._ragged_rows(val, mask)
        if not rows:
            return super()._inspect(val, mask, strict)
        by_row = [spec._inspect(row, None, strict) for spec, row in rows]
        return in_stack(by_row, [val.stack_dim] * len(rows))

    def _projection(self, val: Any, mask: Any, fallback: Any) -> Any:
        rows = self._ragged_rows(val, mask)
        if not rows:
            return super()._projection(val, mask, fallback)
        call = Call(fallback=fallback)
        return nested.join([project_row(spec, row, call) for spec, row in rows], val.stack_dim)


def _by_name(items: list[tuple[NestedKey, Any]]) -> Iterable[tuple[str, Any]]:
    """Keys and specs by the first name of the key, so that no spelling of a key undoes another."""
    specs: dict[str, Any] = {}
    for key, spec in items:
        name, *rest = require_key(key)
        if rest:
            spec = {tuple(rest): spec}
        specs[name] = _merged(name, specs[name], spec) if name in specs else spec
    return specs.items()


def _merged(name: str, first: Any, second: Any) -> Any:
    """The entries of two dicts or Composites under one name, neither of which is changed."""
    if not all(isinstance(part, (SpecMapping, Mapping)) for part in (first, second)):
        raise SpecError(f"the key {name!r} is given twice; keep one")
    entries = dict(_by_name([*first.items(), *second.items()]))
    for part in (first, second):
        if isinstance(part, SpecMapping):  # whose shape, device and options are to be kept
            return part.empty().update(entries)
    return entries


def _is_dense_composite(spec: object) -> TypeGuard[Composite[Any]]:
    """Whether the spec is a Composite but no StackedComposite, which `isinstance` counts as one."""
    return Composite in type(spec).__mro__
