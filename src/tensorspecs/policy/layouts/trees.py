"""The layouts of the kinds whose values have entries by name."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from tensorspecs.containers.dependent import has_functions
from tensorspecs.containers.slots import blend
from tensorspecs.containers.tree import Tree
from tensorspecs.core.arrays import tensor_of
from tensorspecs.core.call import Call
from tensorspecs.core.distribution import SpecDistribution
from tensorspecs.core.errors import SpecError, map_entries
from tensorspecs.core.nested import is_batched_tree, require_tree
from tensorspecs.core.shapes import concrete
from tensorspecs.policy.compound import Product, Tagged, entry_of
from tensorspecs.policy.layouts.layout import Layout, Sizes, refuse_nan

T = TypeVar("T")
Child = Layout[Any]


class _EntriesLayout(Layout[Any]):
    """What all trees share: a layout for each entry."""

    #: Whether the entries' shapes start with the tree's.
    entries_are_batched = True

    def __init__(self, spec: Tree, batch_dims: int, layout_of: Callable[..., Child]) -> None:
        super().__init__(spec, batch_dims, layout_of)
        dims = batch_dims if self.entries_are_batched else 0
        self.children = map_entries(spec._entries(), lambda _, entry: layout_of(entry, dims))

    def _map(self, value: Any, make: Callable[[str, Child, Any], T]) -> dict[str, T]:
        """`make` for the name, the layout and the value of each entry."""
        require_tree(value)
        return map_entries(
            self.children, lambda name, child: make(name, child, entry_of(value, name, child.spec))
        )

    def _by_key(self, sizes: Callable[[Child], Sizes]) -> Sizes:
        found = map_entries(self.children, lambda _, child: sizes(child))
        return {(name, *key): n for name, inner in found.items() for key, n in inner.items()}

    def find_log_scales(self) -> list[bool]:
        found = map_entries(self.children, lambda _, child: child.find_log_scales())
        return [flag for flags in found.values() for flag in flags]

    def _divide(self, flat: Tensor, width: Callable[[Child], int]) -> dict[str, Tensor]:
        widths = map_entries(self.children, lambda _, child: width(child))
        if not widths:
            return {}
        return dict(zip(widths, flat.split(list(widths.values()), -1), strict=True))

    def _rescale(self, value: Any, scale: Callable[[Child, Any], Any]) -> Any:
        return _replaced(value, self._map(value, lambda _, child, x: scale(child, x)))

    def to_unit(self, value: Any) -> Any:
        return self._rescale(value, lambda child, x: child.to_unit(x))

    def from_unit(self, value: Any) -> Any:
        return self._through_override(self._rescale(value, lambda child, x: child.from_unit(x)))


class TreeLayout(_EntriesLayout):
    """The entries lie side by side, in the order of their keys."""

    def feature_sizes(self) -> Sizes:
        return self._by_key(lambda child: child.feature_sizes())

    def feature_dim(self) -> int:
        return sum(self.feature_sizes().values())

    def to_features(self, value: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
        parts = self._map(value, lambda _, child, x: child.to_features(x, dtype, device))
        filled = {name: part for name, part in parts.items() if part.shape[-1]}
        if not filled:
            shape = self.spec._value_shape(value) or concrete(self.spec.shape)
            batch = shape[: len(shape) - self.spec.ndim + self.batch_dims]
            return torch.zeros((*batch, 0), dtype=dtype, device=device)
        _require_same_batch(filled)
        return torch.cat(list(filled.values()), -1)

    def from_features(self, features: Tensor) -> Any:
        parts = self._divide(features, lambda child: child.feature_dim())
        entries = map_entries(self.children, lambda name, child: child.from_features(parts[name]))
        batch = (*features.shape[:-1], *self.row)
        return self._through_override(self.spec._assemble(entries, batch, features.device))

    def param_sizes(self) -> Sizes:
        return self._by_key(lambda child: child.param_sizes())

    def param_dim(self) -> int:
        return sum(self.param_sizes().values())

    def param_shares(self, params: Tensor) -> dict[str, Tensor]:
        """The flat params of each entry."""
        return self._divide(params, lambda child: child.param_dim())

    def distribution(self, params: Tensor, call: Call) -> SpecDistribution:
        self.require_plain_rules()
        if call.mask is not None and has_functions(call.mask):  # in a stack or a OneOf
            from tensorspecs.policy.dependent import Dependent  # which imports this module

            return Dependent(self, params, params, call)
        shares = self.param_shares(params)
        calls = self.spec._split_call(call)
        parts = map_entries(
            self.children, lambda name, child: child.distribution(shares[name], calls[name])
        )
        return Product(self.spec, params, self.row, parts)


class PaddedLayout(_EntriesLayout):
    """The entries' specs describe one slot each, and only the slots in use are scaled."""

    entries_are_batched = False

    def feature_dim(self) -> int:
        raise self._lacks("layout of features")

    def _rescale(self, value: Any, scale: Callable[[Child, Any], Any]) -> Any:
        in_use = self.spec._live_slots(self._map(value, lambda _, child, x: x))
        items = self.spec._item_specs()

        def scaled(name: str, child: Child, x: Any) -> Any:
            if name not in items:
                return x
            live = blend(in_use[name], x)  # padding may hold anything, which must raise nothing
            new = scale(child, live)
            if new is live:
                return x
            return blend(in_use[name], new, x)

        return _replaced(value, self._map(value, scaled))


class OneOfLayout(PaddedLayout):
    """The branches share their features, behind the index, but each has params of its own."""

    def _branch_width(self) -> int:
        """The most features that a branch has."""
        widths = map_entries(self.children, lambda _, child: child.feature_dim())
        return max(width for name, width in widths.items() if name != "index")

    def feature_dim(self) -> int:
        return math.prod(self.row) * (1 + self._branch_width())

    def to_features(self, value: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
        def features(name: str, child: Child, x: Any) -> Tensor:
            if name == "index":
                return tensor_of(x, self.spec.shape)[..., None]
            return child.to_features(x, dtype, device)

        width, parts = self._branch_width(), self._map(value, features)
        _require_same_batch(parts)
        index = parts.pop("index")
        chosen = torch.zeros((*index.shape[:-1], width), dtype=dtype, device=index.device)
        for name, part in parts.items():
            if part.shape[-1]:  # Gymnasium pads with copies of the first feature
                padding = part[..., :1].expand(*part.shape[:-1], width - part.shape[-1])
                chosen = torch.where(index == int(name), torch.cat([part, padding], -1), chosen)
        batch = index.shape[: index.ndim - 1 - len(self.row)]
        joined = torch.cat([index.to(dtype), chosen], -1)
        is_branch = self.children["index"].spec.project(index) == index
        return torch.where(is_branch, joined, math.nan).reshape(*batch, self.feature_dim())

    def from_features(self, features: Tensor) -> Any:
        slots = features.reshape(*features.shape[:-1], *self.row, 1 + self._branch_width())
        refuse_nan(slots[..., 0])
        index = self.children["index"].spec.project(slots[..., 0])

        def decode(name: str, child: Child) -> Any:
            if name == "index":
                return index
            chosen = index == int(name)
            own = blend(chosen, slots[..., 1 : 1 + child.feature_dim()])  # no other branch's NaN
            return blend(chosen, child.from_features(own))

        entries = map_entries(self.children, decode)
        return self._through_override(self.spec._assemble(entries, index.shape, features.device))

    def param_sizes(self) -> Sizes:
        sizes = self._by_key(lambda child: child.param_sizes())
        return {key: size * math.prod(self.row) for key, size in sizes.items()}

    def find_log_scales(self) -> list[bool]:
        return super().find_log_scales() * math.prod(self.row)

    def param_dim(self) -> int:
        return sum(self.param_sizes().values())

    def distribution(self, params: Tensor, call: Call) -> SpecDistribution:
        self.require_plain_rules()
        width = sum(self._by_key(lambda child: child.param_sizes()).values())
        slots = params.reshape(*params.shape[:-1], *self.row, width)
        shares = self._divide(slots, lambda child: child.param_dim())
        if call.reachable is not None:
            call = call._replace(reachable=call.reachable[(..., *[None] * len(self.row))])
        calls = self.spec._split_call(call)
        parts: dict[str, Any] = {}

        def build(name: str, child: Child) -> None:
            share, entry_call = shares[name], calls[name]
            if name != "index":  # which comes first
                log_mass = parts["index"].log_masses[..., int(name)]
                # The params of a forbidden branch are ignored, so a NaN there must reach no result.
                share = share.masked_fill((log_mass == -math.inf)[..., None], 0)
                reachable = log_mass > -math.inf
                if call.reachable is not None:
                    reachable = reachable & call.reachable
                entry_call = entry_call._replace(reachable=reachable)
            parts[name] = child.distribution(share, entry_call)

        map_entries(self.children, build)
        return Tagged(self.spec, params, self.row, parts)


def _replaced(value: Any, entries: dict[str, Any]) -> Any:
    """A shallow copy of a value, in its own class, with new entries for keys that it has."""
    if not is_batched_tree(value):
        return {name: entries.get(name, x) for name, x in value.items()}
    value = value.copy()
    for name, x in entries.items():
        if not isinstance(x, dict) or x:  # an empty dict stands for an entry that is missing
            value.set(name, x)
    return value


def _require_same_batch(features: dict[str, Tensor]) -> None:
    batches = {name: tuple(part.shape[:-1]) for name, part in features.items()}
    first, *others = batches.values()
    if any(other != first for other in others):
        raise SpecError(f"the entries differ in their batch dims: {batches}")
