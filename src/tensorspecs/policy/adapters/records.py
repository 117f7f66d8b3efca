"""The adapters of the kinds whose values have entries by name."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from tensorspecs.containers import OneOf
from tensorspecs.containers.gated import Gated
from tensorspecs.containers.padding import blend
from tensorspecs.containers.record import Record
from tensorspecs.core.errors import SpecError
from tensorspecs.core.shapes import Shape, concrete
from tensorspecs.core.trees import is_batched_tree, require_tree
from tensorspecs.policy.adapters.adapter import Adapter, Masking, Sizes
from tensorspecs.policy.heads.categorical import MaskedCategorical
from tensorspecs.policy.heads.compound import Product, Tagged
from tensorspecs.policy.heads.head import Head
from tensorspecs.policy.values import entry_of, record_of, tensor_of

R = TypeVar("R", bound=Record)
G = TypeVar("G", bound=Gated)
T = TypeVar("T")
Child = Adapter[Any]


class _TreeAdapter(Adapter[R]):
    def _child_batch_dims(self) -> int:
        return self.batch_dims

    def _each(self, make: Callable[[str, Child], T]) -> dict[str, T]:
        """`make` for the adapter of every entry, with the entry's key added to any error."""
        dims = self._child_batch_dims()
        return self.spec._each(lambda name, spec: make(name, self.adapt(spec, dims)))

    def _map(self, value: Any, make: Callable[[str, Child, Any], T]) -> dict[str, T]:
        """`_each`, given also the value's entry."""
        require_tree(value)
        return self._each(lambda name, child: make(name, child, entry_of(value, name, child.spec)))

    def _by_key(self, sizes: Callable[[Child], Sizes]) -> Sizes:
        found = self._each(lambda _, child: sizes(child))
        return {(name, *key): size for name, own in found.items() for key, size in own.items()}

    def _split(self, flat: Tensor, width: Callable[[Child], int]) -> dict[str, Tensor]:
        widths = self._each(lambda _, child: width(child))
        parts = flat.split(list(widths.values()), -1) if widths else ()
        return dict(zip(widths, parts, strict=True))

    def _maskings(self, masking: Masking) -> dict[str, Masking]:
        masks = self.spec._by_entry(masking.mask, "mask")
        fallbacks = self.spec._fallbacks(masking.fallback)
        return {
            name: Masking(masks.get(name), fallbacks.get(name), masking.needed)
            for name in self.spec._entries()
        }

    def _rescaled(self, value: Any, scale: Callable[[Child, Any], Any]) -> Any:
        return _replaced(value, self._map(value, lambda _, child, x: scale(child, x)))

    def to_unit(self, value: Any) -> Any:
        return self._rescaled(value, lambda child, x: child.to_unit(x))

    def from_unit(self, value: Any) -> Any:
        return self._rescaled(value, lambda child, x: child.from_unit(x))


class RecordAdapter(_TreeAdapter[Record]):
    """The entries lie side by side, in the order of their keys."""

    def feature_sizes(self) -> Sizes:
        return self._by_key(lambda child: child.feature_sizes())

    def feature_dim(self) -> int:
        return sum(self.feature_sizes().values())

    def to_features(self, value: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
        parts = self._map(value, lambda _, child, x: child.to_features(x, dtype, device))
        filled = {name: part for name, part in parts.items() if part.shape[-1]}
        if not filled:
            size = self.spec._extent(value) or concrete(self.spec.shape)
            batch = size[: len(size) - self.spec.ndim + self.batch_dims]
            return torch.zeros((*batch, 0), dtype=dtype, device=device)
        _require_same_batch({name: tuple(part.shape[:-1]) for name, part in filled.items()})
        return torch.cat(list(filled.values()), -1)

    def from_features(self, v: Tensor) -> Any:
        parts = self._split(v, lambda child: child.feature_dim())
        entries = self._each(lambda name, child: child.from_features(parts[name]))
        return record_of(self.spec, entries, (*v.shape[:-1], *self.event), v.device)

    def param_sizes(self) -> Sizes:
        return self._by_key(lambda child: child.param_sizes())

    def param_dim(self) -> int:
        return sum(self.param_sizes().values())

    def head(self, params: Tensor, masking: Masking) -> Head:
        parts, own = self._split(params, lambda child: child.param_dim()), self._maskings(masking)
        heads = self._each(lambda name, child: child.head(parts[name], own[name]))
        return Product(self.spec, params, self.event, heads)


class GatedAdapter(_TreeAdapter[G]):
    """The entries' specs describe one slot each, and only the live slots are scaled."""

    def _child_batch_dims(self) -> int:
        return 0

    def feature_dim(self) -> int:
        raise self._lacks("fixed size")

    def _rescaled(self, value: Any, scale: Callable[[Child, Any], Any]) -> Any:
        spec, given = self.spec, self._map(value, lambda _, child, x: x)
        live, parts = spec._live(given, spec._widths_of(given)), spec._parts()

        def scaled(name: str, child: Child, x: Any) -> Any:
            new = scale(child, x) if name in parts else x
            return x if new is x else blend(live[name], new, x)

        return _replaced(value, self._map(value, scaled))


class OneOfAdapter(GatedAdapter[OneOf]):
    """The branches share their features, behind the index, but each has params of its own."""

    def _room(self) -> int:
        """The most features that a branch has."""
        widths = self._each(lambda name, child: 0 if name == "index" else child.feature_dim())
        return max(widths.values())

    def feature_dim(self) -> int:
        return math.prod(self.event) * (1 + self._room())

    def to_features(self, value: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
        def code(name: str, child: Child, x: Any) -> Tensor:
            if name == "index":
                return tensor_of(self.spec, x)[..., None]
            return child.to_features(x, dtype, device)

        room, parts = self._room(), self._map(value, code)
        _require_same_batch({name: tuple(part.shape[:-1]) for name, part in parts.items()})
        index = parts.pop("index")
        chosen = torch.zeros((*index.shape[:-1], room), dtype=dtype, device=index.device)
        for name, part in parts.items():
            if part.shape[-1]:  # Gymnasium pads with copies of the first feature
                padding = part[..., :1].expand(*part.shape[:-1], room - part.shape[-1])
                chosen = torch.where(index == int(name), torch.cat([part, padding], -1), chosen)
        batch = index.shape[: index.ndim - 1 - len(self.event)]
        return torch.cat([index.to(dtype), chosen], -1).reshape(*batch, self.feature_dim())

    def from_features(self, v: Tensor) -> Any:
        v = v.reshape(*v.shape[:-1], *self.event, 1 + self._room())
        index = self.spec._get("index").project(v[..., 0])

        def decode(name: str, child: Child) -> Any:
            if name == "index":
                return index
            own = v[..., 1 : 1 + child.feature_dim()]
            return blend(index == int(name), child.from_features(own))

        return record_of(self.spec, self._each(decode), index.shape, v.device)

    def param_sizes(self) -> Sizes:
        sizes = self._by_key(lambda child: child.param_sizes())
        return {key: size * math.prod(self.event) for key, size in sizes.items()}

    def param_dim(self) -> int:
        return sum(self.param_sizes().values())

    def head(self, params: Tensor, masking: Masking) -> Head:
        event, needed = self.event, masking.needed
        width = sum(self._by_key(lambda child: child.param_sizes()).values())
        slots = params.reshape(*params.shape[:-1], *event, width)
        needed = None if needed is None else needed[(..., *[None] * len(event))]
        parts = self._split(slots, lambda child: child.param_dim())
        own = self._maskings(Masking(masking.mask, masking.fallback, needed))
        tags: list[MaskedCategorical] = []

        def build(name: str, child: Child) -> Head:
            if name == "index":  # the first entry
                tag = child.head(parts[name], own[name])
                assert isinstance(tag, MaskedCategorical)
                tags.append(tag)
                return tag
            log_mass = tags[0].log_masses[..., 0, int(name)]
            # The params of a forbidden branch are ignored, so a NaN there must reach no result.
            branch_params = parts[name].masked_fill((log_mass == -math.inf)[..., None], 0)
            possible = log_mass > -math.inf
            possible = possible if needed is None else possible & needed
            return child.head(branch_params, Masking(own[name].mask, own[name].fallback, possible))

        branches = {name: head for name, head in self._each(build).items() if name != "index"}
        return Tagged(self.spec, params, event, tags[0], branches)


def _replaced(value: Any, entries: dict[str, Any]) -> Any:
    """A shallow copy of a value, in its own class, with new entries for keys that it has."""
    if not is_batched_tree(value):
        return {name: entries.get(name, x) for name, x in value.items()}
    value = value.copy()
    for name, x in entries.items():
        if not isinstance(x, dict) or x:  # an empty dict stands for an entry that is missing
            value.set(name, x)
    return value


def _require_same_batch(batches: dict[str, Shape]) -> None:
    first, *others = batches.values()
    if any(other != first for other in others):
        raise SpecError(f"the entries differ in their batch dims: {batches}")
