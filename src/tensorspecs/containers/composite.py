"""Named specs that describe a TensorDict, a tensorclass or a dict."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from tensorspecs.containers.keyed import Keyed
from tensorspecs.containers.keys import NestedKey, find, require_key
from tensorspecs.containers.record import Record, S
from tensorspecs.core.devices import DeviceLike, as_device
from tensorspecs.core.errors import SpecError, at_key, printable
from tensorspecs.core.fields import Child, Field, Static
from tensorspecs.core.indexing import ALL
from tensorspecs.core.registry import built_in
from tensorspecs.core.report import Finding
from tensorspecs.core.reshaping import Reshaping
from tensorspecs.core.shapes import Shape, ShapeLike
from tensorspecs.core.spec import TensorSpec
from tensorspecs.core.trees import (
    MISSING,
    getter,
    is_lazy,
    is_ragged,
    is_tree,
    join,
    plain,
    tensordict,
)
from tensorspecs.kinds.non_tensor import NonTensor

Names = tuple[str | None, ...]


def _as_names(names: Any) -> Names | None:
    if not isinstance(names, list | tuple) or not all(isinstance(n, str | None) for n in names):
        raise TypeError(f"names is a list with a string or None for each dim, got {names!r:.60}")
    given = [name for name in names if name is not None]
    if len(set(given)) < len(given):
        raise SpecError(f"no two dims may have one name, got {list(names)}")
    return tuple(names) if any(name is not None for name in names) else None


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
        return self if spec is None else list(spec._dim_names or [None] * spec.ndim)  # type: ignore[return-value]


@built_in
class Composite(Keyed, Record[S]):
    """Specs by name, each of whose shapes starts with the Composite's own.

    Args:
        *entries: At most one mapping of specs. Keys may be tuples and values nested dicts; `None`
            marks an entry about which nothing is known.
        shape: The batch dims that all entries share. `batch_size` is another name for it.
        device: If given, all entries must be on it.
        data_cls: The class of samples: TensorDict by default, `dict`, or a tensorclass.
        step_mdp_static: Marks entries that stay the same from step to step.
        names: A name or `None` for each dim.
        **named: More entries.

    Example:
        >>> from tensorspecs import Bounded
        >>> spec = Composite({("arm", "angle"): Bounded(-1, 1, (2,))}, data_cls=dict)
        >>> print(spec.check({"arm": {"angle": torch.tensor([0.0, 1.5])}}))
        arm.angle[1] = 1.5 is above 1.0 (1 of 2 values)
    """

    entries = Child[dict[str, Any]](dict)
    names = _Names(_as_names, default=None, compare=False)
    data_cls = Static[Any](_as_data_cls, default=None)
    step_mdp_static = Static(bool, default=False, compare=False)
    _dim_names: Names | None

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
        if len(entries) > 1 or (entries and not isinstance(entries[0], Mapping | Keyed)):
            raise SpecError("a Composite takes one mapping of specs, or specs as keywords")
        shape = batch_size if shape is None else shape
        options = {"device": device, "data_cls": data_cls, "step_mdp_static": step_mdp_static}
        self._declare({"entries": {}, "shape": () if shape is None else shape, **options})
        for given in (*entries, named):
            for key, spec in given.items():
                self.set(key, spec)
        if names is not None:
            self.names = names

    def _validate(self) -> None:
        if self._dim_names is not None and len(self._dim_names) != self.ndim:
            raise SpecError(f"there are {len(self._dim_names)} names for {self.ndim} dims")
        for name, spec in self._present():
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

    # Writing

    def set(self, name: NestedKey, spec: Any) -> Self:
        first, *rest = require_key(name)
        inner = self.entries.get(first)
        if rest and isinstance(inner, Keyed):
            inner.set(tuple(rest), spec)
            return self
        if rest and inner is not None:
            raise KeyError(f"{first!r} is a leaf, so it cannot hold {rest[0]!r}")
        self._require_unlocked()
        self.entries[first] = self._adopt(first, {tuple(rest): spec} if rest else spec)
        return self

    def _adopt(self, name: str, spec: Any) -> TensorSpec | None:
        """The spec as an entry: itself, or a copy that has taken on the shape and the device."""
        if spec is None:
            return None
        if not isinstance(spec, TensorSpec):
            if not isinstance(spec, Mapping):
                raise TypeError(
                    f"the entry {name!r} must be a spec, a dict or None, got {spec!r:.60}"
                )
            data_cls = dict if self.data_cls is dict else None
            try:
                spec = Composite(spec, shape=self.shape, device=self.device, data_cls=data_cls)
            except SpecError as error:
                raise at_key(name, error) from None
        if spec.device is None and self.device is not None:
            spec = spec.to(self.device)
        shorter = spec.ndim < self.ndim and self.shape[: spec.ndim] == spec.shape
        if shorter and isinstance(spec, Composite | NonTensor):
            spec = spec.clone()
            spec.shape = self.shape
        self._check_entry(name, spec)
        return spec  # type: ignore[no-any-return]

    def __delitem__(self, key: NestedKey) -> None:
        *path, name = require_key(key)
        if path:
            holder = self[tuple(path)]
            if not isinstance(holder, Keyed):
                raise KeyError(f"{path[-1]!r} is a leaf, so it has no entry {name!r}")
            del holder[name]
        else:
            find(self, (name,))
            self._require_unlocked()
            del self.entries[name]

    def update(self, dict_or_spec: Any) -> Self:
        """Add or replace entries, merging nested Composites. On an error nothing changes."""
        for holder, name, spec in self._changes(dict_or_spec):
            if isinstance(holder, Composite) and name is not None:
                holder.entries[name] = spec
            else:
                holder.update(spec)
        return self

    def _changes(self, given: Any) -> list[tuple[Any, str | None, Any]]:
        """What `update` will write, all checked: a holder, a name there and a spec."""
        changes: list[tuple[Any, str | None, Any]] = []
        added: dict[str, Any] = {}
        for key, spec in given.items():
            name, *rest = require_key(key)
            spec = {tuple(rest): spec} if rest else spec
            inner = added[name] if name in added else self.entries.get(name)
            if isinstance(inner, Keyed) and isinstance(spec, Keyed | Mapping):
                if type(inner)._fields.get("entries"):
                    changes += inner._changes(spec)  # type: ignore[attr-defined]
                else:
                    inner._require_unlocked()
                    inner.clone().update(spec)  # type: ignore[attr-defined]
                    changes.append((inner, None, spec))
                continue
            self._require_unlocked()
            if isinstance(spec, TensorSpec) and spec.device != self.device:
                spec = spec.to(self.device, copy=True)
            added[name] = self._adopt(name, spec)
            changes.append((self, name, added[name]))
        return changes

    def empty(self) -> Self:
        twin = self._copy()
        twin.__dict__["entries"] = {}
        return twin

    def clear_device_(self) -> Self:
        self.__dict__["device"] = None
        return super().clear_device_()

    def _assign(self, field: Field, value: Any) -> None:
        if field.name == "locked":
            self.is_locked = value
        elif field.name == "device":
            if value is None and self.device is not None:
                raise SpecError("use clear_device_() to make a Composite forget its device")
            if value is not None and as_device(value) != self.device:
                self._require_unlocked()
                moved = Composite.entries.map(self.entries, lambda spec: spec.to(value))
                self.__dict__.update(entries=moved, device=as_device(value))
        elif field.name == "shape":
            shape = field.read(value)
            for spec in self._resized(shape):
                names = spec._dim_names and [*spec._dim_names, *[None] * len(shape)][: len(shape)]
                spec.__dict__.update(shape=shape, _dim_names=names and _as_names(names))
        else:
            super()._assign(field, value)
            for inner in self._inner() if field.name == "names" and value is not None else ():
                if "entries" in inner._fields:  # a stack's own dim has no name
                    inner.names = [*value, *inner.names[self.ndim :]]

    def _resized(self, shape: torch.Size) -> "list[Composite]":
        """The Composites that must take on a new shape, provided that their leaves suit it."""
        self._require_unlocked()
        trial, group = self.empty(), [self]
        trial.__dict__.update(shape=shape, device=None)
        for name, spec in self._present():
            if spec.shape[: len(shape)] != shape and "entries" in spec._fields:
                group += spec._resized(shape)  # type: ignore[attr-defined]
            else:
                trial._check_entry(name, spec)
        return group

    def _rebatch(self, op: Reshaping) -> Self:
        twin = super()._rebatch(op)
        names = self._dim_names
        if names is not None:
            moved = [None if source is None else names[source] for source in op.sources]
            twin.__dict__["_dim_names"] = _as_names([*moved, *names[len(op.old) :]])
        return twin

    # Values

    def _wrap(self, entries: dict[str, Any], batch: Shape) -> Any:
        if self.shape or self.device is not None:
            self._validate()  # an entry may have been edited in place
        if self.data_cls is dict:
            return {name: plain(value) for name, value in entries.items()}
        if tuple in set(map(type, entries.values())):
            raise SpecError(
                "a TensorDict cannot hold tensors of different shapes behind leading dims; "
                "stack whole Composites rather than their leaves, or use data_cls=dict"
            )
        names = self._dim_names and [*[None] * (len(batch) - self.ndim), *self._dim_names]
        if self.data_cls is None:
            return tensordict(entries, batch, self.device, names)
        value = self.data_cls.from_dict(entries, batch_size=batch, device=self.device)
        if names:
            value.names = names
        return value

    def _rows(self, val: Any, mask: Any) -> list[tuple[Any, Any]]:
        """The members of a ragged lazy stack, such as a dynamic rollout, with their specs."""
        if mask is not None or not is_ragged(val):
            return []
        dim, rows = val.stack_dim - val.ndim + self.ndim, val.tensordicts
        if dim >= 0 and self.shape[dim] not in (-1, len(rows)):
            return []
        return [
            (self if dim < 0 else self._index((*[ALL] * dim, i)), row) for i, row in enumerate(rows)
        ]

    def _extent(self, val: Any) -> Shape | None:
        return tuple(val.shape) if self._rows(val, None) else super()._extent(val)

    def _inspect(self, val: Any, mask: Any, strict: bool) -> list[Finding]:
        if not (rows := self._rows(val, mask)):
            return super()._inspect(val, mask, strict)
        return [
            found._replace(stacks=(*found.stacks, (val.stack_dim, i, len(rows))))
            for i, (spec, row) in enumerate(rows)
            for found in spec._inspect(row, None, strict)
        ]

    def _projection(self, val: Any, mask: Any, fallback: Any) -> Any:
        if not (rows := self._rows(val, mask)):
            return super()._projection(val, mask, fallback)
        return join([spec.project(row.copy(), None, fallback) for spec, row in rows], val.stack_dim)

    def is_in(self, val: Any, mask: Any = None) -> bool:
        if mask is not None or not is_tree(val) or is_lazy(val):
            return super().is_in(val, mask)
        # The plain way, but with the leaves' own shortcuts, and stopping at the first fault.
        shared, get = None, getter(val)
        for name, spec in self.entries.items():
            if spec is None:
                continue
            value = get(name, MISSING)
            if value is MISSING:
                if not spec._is_vacant():
                    return False
                continue
            if not spec.is_in(value):
                return False
            if type(value) is Tensor and not (self.shape or value.ndim > len(spec.shape)):
                dims: Shape | None = self.shape
            else:
                dims = self._shared_dims(name, spec, value)
            if shared is None:
                shared = dims
            elif dims is not None and dims != shared:
                return super().is_in(val)
        return True
