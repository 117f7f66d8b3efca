"""How the values of containers lie in flat vectors, and which codec serves a spec."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from tensorspecs.containers import OneOf
from tensorspecs.containers.bundles import Entry, Step
from tensorspecs.containers.container import project_child
from tensorspecs.containers.dependent import map_in_order
from tensorspecs.containers.division import Division
from tensorspecs.containers.lazy_stack import LazyStack
from tensorspecs.containers.padded import PaddedTree, ignoring_padding
from tensorspecs.containers.plan import Plan
from tensorspecs.containers.slots import blend
from tensorspecs.containers.tree import Tree
from tensorspecs.containers.walk import entry_of
from tensorspecs.core.arrays import tensor_of
from tensorspecs.core.call import NO_OPTIONS, Call
from tensorspecs.core.devices import HOST
from tensorspecs.core.distribution import SpecDistribution, split_copies
from tensorspecs.core.errors import DimError, Key, SpecError, at_key, dotted, map_entries
from tensorspecs.core.leaf import Leaf
from tensorspecs.core.nested import MISSING, join, replace, require_tree
from tensorspecs.core.overrides import nearest_member
from tensorspecs.core.printing import kind_of
from tensorspecs.core.shapes import concrete, drop_last
from tensorspecs.core.spec import TensorSpec
from tensorspecs.core.support import Support
from tensorspecs.kinds import Text
from tensorspecs.policy.compound import Members, Tagged
from tensorspecs.policy.dependent import Dependent
from tensorspecs.policy.joining import distributions_of_steps
from tensorspecs.policy.leaf_codecs import (
    Child,
    Codec,
    LeafCodec,
    Sizes,
    TextCodec,
    index_from_unit,
    index_to_unit,
    refuse_nan,
)
from tensorspecs.policy.product import Product

T = TypeVar("T")


class _EntriesCodec(Codec[Any]):
    """What all trees share: a codec for each entry."""

    #: Whether the entries' shapes start with the tree's.
    entries_are_batched = True

    _children: dict[str, Child] | None = None

    @property
    def children(self) -> dict[str, Child]:
        if self._children is None:
            dims = self.batch_dims if self.entries_are_batched else 0
            entries = self.spec._entries()
            self._children = map_entries(entries, lambda name, x: self._codec_at((name,), x, dims))
        return self._children

    def _map(self, value: Any, make: Callable[[str, Child, Any], T]) -> dict[str, T]:
        """`make` for the name, the codec and the value of each entry."""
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

    def _rescale(self, value: Any, scale: Callable[[Child, Any], Any]) -> Any:
        """A shallow copy of the value, with `scale` applied to the entries."""
        raise NotImplementedError

    def to_unit(self, value: Any) -> Any:
        return self._rescale(value, lambda child, x: child.to_unit(x))

    def from_unit(self, value: Any) -> Any:
        return self._through_override(
            self._rescale(value, lambda child, x: child.from_unit(x)), NO_OPTIONS
        )


class TreeCodec(_EntriesCodec):
    """The entries of a Composite or a Tuple lie side by side, in the order of their keys."""

    is_product = takes_keys = True

    def __init__(self, spec: Tree, batch_dims: int, codec_of: Callable[..., Child]) -> None:
        super().__init__(spec, batch_dims, codec_of)
        # Leaves are joined behind the tree's dims, so all of those must be batch dims.
        self._flat_plan: Plan | None = spec._flat_plan() if batch_dims == len(spec.shape) else None

    def codec_for(self, entry: Entry) -> Child:
        """The codec of an entry of the plan."""
        return self._codec_at(entry.key, entry.spec, self.batch_dims)

    def unsized_pointers(self) -> list[Key]:
        others = (self._flat_plan or Plan(self.spec)).others  # no pointer is plain
        return [(*e.key, *key) for e in others for key in self.codec_for(e).unsized_pointers()]

    def _divide_value(self, value: Any) -> Division:
        require_tree(value)
        division = Division(self.spec, NO_OPTIONS, value, self._flat_plan)
        division.take_tensors()
        return division

    def _present(self, division: Division, entry: Entry, x: Any) -> Any:
        return entry_of(division.value, entry.name, entry.spec) if x is MISSING else x

    def feature_sizes(self) -> Sizes:
        return self._by_key(lambda child: child.feature_sizes())

    def feature_dim(self) -> int:
        return sum(self.feature_sizes().values())

    def to_features(
        self, value: Any, dtype: torch.dtype, device: torch.device, unit: bool
    ) -> Tensor:
        def features(entry: Entry, x: Any, _: Call) -> Tensor:
            x = self._present(division, entry, x)
            return self.codec_for(entry).to_features(x, dtype, device, unit)

        division = self._divide_value(value)
        division.update_rest(features)
        parts = division.values
        if unit:
            _scale_steps(division, lambda child, x: child.to_unit(x))
        if division.steps:
            _put_features(division, dtype)
        if division.rest or not parts:
            filled = [entry for entry in division.plan.entries if parts[entry.index].shape[-1]]
            require_same_batch({dotted(entry.key): parts[entry.index] for entry in filled})
            parts = [parts[entry.index] for entry in filled]
        if parts:
            return torch.cat(parts, -1)
        shape = self.spec._value_shape(value) or concrete(self.spec.shape)
        batch = shape[: len(shape) - self.spec.ndim + self.batch_dims]
        return torch.zeros((*batch, 0), dtype=dtype, device=device)

    def from_features(self, features: Tensor, call: Call, unit: bool) -> Any:
        parts = self._divide(features, lambda child: child.feature_dim())
        specs = {name: child.spec for name, child in self.children.items()}
        entries = map_in_order(
            specs,
            self.spec._split_call(call),
            drop_last(features.shape[:-1], self.batch_dims),
            lambda name, _, share: self.children[name].from_features(parts[name], share, unit),
        )
        batch = (*features.shape[:-1], *self.row)
        return self._through_override(self.spec._assemble(entries, batch, features.device), call)

    def _rescale(self, value: Any, scale: Callable[[Child, Any], Any]) -> Any:
        def scaled(entry: Entry, x: Any, _: Call) -> Any:
            new = scale(self.codec_for(entry), self._present(division, entry, x))
            return MISSING if x is MISSING else new

        division = self._divide_value(value)
        division.update_rest(scaled)
        _scale_steps(division, scale)
        return division.replaced()

    def param_sizes(self) -> Sizes:
        return self._by_key(lambda child: child.param_sizes())

    def param_dim(self) -> int:
        return sum(self._param_dims(self._flat_plan or Plan(self.spec)))

    def _param_dims(self, plan: Plan) -> list[int]:
        """How many params each entry of the plan takes."""
        dims = list(plan.derive(_plain_param_dims)) if plan.plain else [0] * len(plan.entries)
        for entry in plan.others:
            try:
                dims[entry.index] = self.codec_for(entry).param_dim()
            except SpecError as error:
                raise at_key(entry.key, error) from None
        return dims

    def distribution(self, params: Tensor, call: Call) -> SpecDistribution:
        self.require_plain_rules()
        if self.spec._is_dependent(call.mask):  # in a stack or a OneOf
            return Dependent(self, params, params, call)
        plan = self._flat_plan or Plan(self.spec)
        parts = distributions_of_steps(
            plan, self.spec, params, self._param_dims(plan), call, self.codec_for
        )
        return Product(self.spec, params, self.row, parts, plan)


def _scale_steps(division: Division, scale: Callable[[Child, Any], Any]) -> None:
    for step in division.steps:
        if step.support(division.device).is_scaled:
            division.update_step(step, lambda s, x: scale(LeafCodec(s.spec, 0, codec_of), x))


def _put_features(division: Division, dtype: torch.dtype) -> None:
    """Replace the values of the leaves that steps have taken by their features."""
    values, device = division.values, division.device
    for step, widths in division.plan.derive(_feature_steps, tuple(division.steps), dtype):
        features = step.support(device).to_features(step.gather(values), step.row, dtype)
        parts = split_copies(features, widths, -1) if len(widths) > 1 else [features]
        for leaf, part in zip(step.members, parts, strict=True):
            values[leaf.index] = part


def _feature_steps(
    _: Plan, steps: tuple[Step, ...], dtype: torch.dtype
) -> list[tuple[Step, list[int]]]:
    """The steps whose features must be computed, each with the widths of its members."""
    computed: list[Step] = []
    for step in steps:
        support = step.support(HOST)
        if support.dtype is dtype and type(support).to_features is Support.to_features:
            computed += [leaf for leaf in step.members if len(leaf.row) != 1]  # a vector is its own
        else:
            computed.append(step)
    return [
        (step, [leaf.support(HOST).feature_dim(leaf.row) for leaf in step.members])
        for step in computed
    ]


def _plain_param_dims(plan: Plan) -> list[int]:
    """How many params each plain leaf takes, and 0 for the other entries."""
    dims = [0] * len(plan.entries)
    for leaf in plan.plain:
        dims[leaf.index] = leaf.support(HOST).param_dim(leaf.row)
    return dims


class PaddedCodec(_EntriesCodec):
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

        return replace(value, self._map(value, scaled))


class OneOfCodec(PaddedCodec):
    """The branches share their features, behind the index, but each has params of its own."""

    takes_keys = True

    def unsized_pointers(self) -> list[Key]:
        branches = self.children.items()
        return [(name, *key) for name, child in branches for key in child.unsized_pointers()]

    def _branch_width(self) -> int:
        """The most features that a branch has."""
        widths = map_entries(self.children, lambda _, child: child.feature_dim())
        return max(width for name, width in widths.items() if name != "index")

    def feature_dim(self) -> int:
        return math.prod(self.row) * (1 + self._branch_width())

    def to_features(
        self, value: Any, dtype: torch.dtype, device: torch.device, unit: bool
    ) -> Tensor:
        def features(name: str, child: Child, x: Any) -> Tensor:
            if name == "index":
                return tensor_of(x, self.spec.shape)[..., None]
            return child.to_features(x, dtype, device, unit)

        width, parts = self._branch_width(), self._map(value, features)
        require_same_batch(parts)
        index = parts.pop("index")
        chosen = torch.zeros((*index.shape[:-1], width), dtype=dtype, device=index.device)
        for name, part in parts.items():
            if part.shape[-1]:  # Gymnasium pads with copies of the first feature
                padding = part[..., :1].expand(*part.shape[:-1], width - part.shape[-1])
                chosen = torch.where(index == int(name), torch.cat([part, padding], -1), chosen)
        batch = index.shape[: index.ndim - 1 - len(self.row)]
        tag = index_to_unit(index, len(parts) - 1) if unit else index
        joined = torch.cat([tag.to(dtype), chosen], -1)
        is_branch = nearest_member(self.children["index"].spec, index) == index
        return torch.where(is_branch, joined, math.nan).reshape(*batch, self.feature_dim())

    def from_features(self, features: Tensor, call: Call, unit: bool) -> Any:
        slots = features.reshape(*features.shape[:-1], *self.row, 1 + self._branch_width())
        refuse_nan(slots[..., 0])
        tag, calls = slots[..., 0], self.spec._split_call(call)
        if unit:
            tag = index_from_unit(tag, len(self.spec.specs) - 1)
        index = project_child(self.children["index"].spec, tag, calls["index"])

        def decode(name: str, child: Child) -> Any:
            if name == "index":
                return index
            chosen = index == int(name)
            own = blend(chosen, slots[..., 1 : 1 + child.feature_dim()])  # no other branch's NaN
            share = ignoring_padding(child.spec, calls[name], chosen)
            return blend(chosen, child.from_features(own, share, unit))

        value = self.spec._assemble(
            map_entries(self.children, decode), index.shape, features.device
        )
        return self._through_override(value, call)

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


def require_same_batch(features: dict[str, Tensor]) -> None:
    """Refuse the features of entries that differ in any dim but the last."""
    batches = {name: tuple(part.shape[:-1]) for name, part in features.items()}
    shapes = list(batches.values())
    if any(shape != shapes[0] for shape in shapes):
        raise SpecError(f"the entries differ in their batch dims: {batches}")


class StackCodec(Codec[LazyStack]):
    """If the stack dim is a batch dim, each member has its own rows; else they lie side by side."""

    def __init__(self, spec: LazyStack, batch_dims: int, codec_of: Callable[..., Child]) -> None:
        super().__init__(spec, batch_dims, codec_of)
        #: Where the stack dim lies, counted from the end of the batch dims.
        self.dim = spec.dim - batch_dims
        self.members_are_rows = self.dim < 0
        member_dims = batch_dims - 1 if self.members_are_rows else batch_dims
        self.members = [codec_of(member, member_dims) for member in spec.members]

    def _width(self, what: str, width: Callable[[Child], int]) -> int:
        widths = [width(member) for member in self.members]
        if any(member.batch_shape != self.members[0].batch_shape for member in self.members):
            raise SpecError(
                f"the members of the stack {tuple(self.spec.shape)} differ within its "
                f"{self.batch_dims} batch dims; pass fewer batch_dims, or index the stack"
            )
        if not self.members_are_rows:
            return sum(widths)
        if min(widths) != max(widths):
            raise SpecError(
                f"the members of the stack have {widths} {what}, so they cannot be rows of one "
                f"batch; pass batch_dims={self.spec.dim} to lay them side by side"
            )
        return widths[0]

    def _shares(self, flat: Tensor, width: Callable[[Child], int]) -> Sequence[Tensor]:
        if self.members_are_rows:
            return flat.unbind(self.dim - 1)
        return torch.split(flat, [width(member) for member in self.members], -1)

    def _map(self, value: Any, make: Callable[[Child, Any], Any]) -> list[Any]:
        return list(map(make, self.members, self.spec._member_values(value)))

    def feature_dim(self) -> int:
        return self._width("features", lambda member: member.feature_dim())

    def to_features(
        self, value: Any, dtype: torch.dtype, device: torch.device, unit: bool
    ) -> Tensor:
        self.feature_dim()  # which says why, if the members have no common layout
        parts = self._map(value, lambda member, x: member.to_features(x, dtype, device, unit))
        if self.members_are_rows:
            return torch.stack(parts, self.dim - 1)
        return torch.cat(parts, -1)

    def from_features(self, features: Tensor, call: Call, unit: bool) -> Any:
        shares = self._shares(features, lambda member: member.feature_dim())
        calls = self.spec._split_call(call)
        parts = [m.from_features(shares[i], calls[i], unit) for i, m in enumerate(self.members)]
        return self._through_override(join(parts, features.ndim - 1 + self.dim), call)

    def to_unit(self, value: Any) -> Any:
        return self.spec._join(self._map(value, lambda member, x: member.to_unit(x)))

    def from_unit(self, value: Any) -> Any:
        parts = self._map(value, lambda member, x: member.from_unit(x))
        return self._through_override(self.spec._join(parts), NO_OPTIONS)

    def param_dim(self) -> int:
        return self._width("params", lambda member: member.param_dim())

    def find_log_scales(self) -> list[bool]:
        by_member = [member.find_log_scales() for member in self.members]
        if not self.members_are_rows:
            return [flag for flags in by_member for flag in flags]
        if any(flags != by_member[0] for flags in by_member):
            raise SpecError(
                "the members of the stack have their log-scales in different places, so they "
                "cannot share them or an init_scale; use the defaults, or a Head for each member"
            )
        return by_member[0]

    def distribution(self, params: Tensor, call: Call) -> SpecDistribution:
        self.require_plain_rules()
        shares = self._shares(params, lambda member: member.param_dim())
        calls = self.spec._split_call(call)
        if call.reachable is not None and self.members_are_rows:
            pairs = zip(calls, call.reachable.unbind(self.dim), strict=True)
            calls = [member_call._replace(reachable=rows) for member_call, rows in pairs]
        parts = [member.distribution(shares[i], calls[i]) for i, member in enumerate(self.members)]
        return Members(self.spec, params, tuple(self.spec.shape[self.batch_dims :]), parts)


#: The first that fits serves a spec. All leaves share one, which asks their supports.
_CODECS: list[tuple[type, type[Codec[Any]]]] = [
    (Leaf, LeafCodec),
    (LazyStack, StackCodec),
    (OneOf, OneOfCodec),
    (PaddedTree, PaddedCodec),
    (Tree, TreeCodec),
    (Text, TextCodec),
    (TensorSpec, Codec),
]


def codec_of(spec: Any, batch_dims: int | None) -> Codec[Any]:
    """The codec of a spec, or of its layout, whose first `batch_dims` dims are batch dims."""
    classes = type(spec).__mro__  # `isinstance` is slow on abstract classes
    for kind, codec in _CODECS:  # noqa: B007
        if kind in classes:
            break
    else:
        if hasattr(spec, "_codec"):  # what `spec.layout()` gives
            return spec._codec(batch_dims)  # type: ignore[no-any-return]  # noqa: SLF001
        raise TypeError(f"expected a spec, got a {type(spec).__name__}")
    if batch_dims is None:
        batch_dims = 0 if codec is LeafCodec or spec.domain != "composite" else len(spec.shape)
    elif not 0 <= operator.index(batch_dims) <= spec.ndim - spec._event_dims:
        raise DimError(
            f"batch_dims is {batch_dims}, but a {kind_of(spec)} of shape {tuple(spec.shape)} "
            f"has from 0 to {spec.ndim - spec._event_dims}"
        )
    return codec(spec, batch_dims, codec_of)
