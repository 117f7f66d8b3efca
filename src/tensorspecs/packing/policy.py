"""Features and distributions of packed values."""

from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Generator, Tensor

from tensorspecs.containers.bundles import Step
from tensorspecs.containers.division import Division
from tensorspecs.containers.plan import Plan
from tensorspecs.core.call import Call
from tensorspecs.core.devices import HOST
from tensorspecs.core.distribution import SpecDistribution
from tensorspecs.core.shapes import Shape
from tensorspecs.core.tracing import is_tracing, remembered
from tensorspecs.packing.packed import Packed
from tensorspecs.policy.codecs import TreeCodec, codec_of
from tensorspecs.policy.product import Product

if TYPE_CHECKING:
    from tensorspecs.packing.layout import Layout


class PackedCodec(TreeCodec):
    """Works on the tables of a packed value, reads any other by its keys, and packs results."""

    def __init__(self, layout: "Layout", batch_dims: int) -> None:
        super().__init__(layout._spec, batch_dims, codec_of)
        self._layout, self._arrangement = layout, layout._arrangement
        self._known_dims: list[int] | None = None
        #: The order of the features of the parts, by device.
        self._orders: dict[torch.device, Tensor | None] = {}

    def _divide_value(self, value: Any) -> Division:
        if is_tracing():  # which may not see the flat plan
            return TreeCodec(self.spec, self.batch_dims, codec_of)._divide_value(value)
        return super()._divide_value(value)

    def device_for(self, value: Any) -> torch.device:
        return value.device if type(value) is Packed else super().device_for(value)

    def to_features(
        self, value: Any, dtype: torch.dtype, device: torch.device, unit: bool
    ) -> Tensor:
        if not self._layout._fits(value, may_be_scaled=True) or self._flat_plan is None:
            return super().to_features(value, dtype, device, unit)
        pieces = []
        for table, part in zip(self._arrangement.tables, value._parts, strict=False):
            support = table.support(device)
            x = support.to_unit(part) if unit else part
            is_its_own = x.dtype is dtype and support.categories is None
            pieces.append(x if is_its_own else support.to_features(x, table.row, dtype))
        if self._arrangement.own:
            own = self._layout._divide(value).map_rest(
                lambda entry, x, _: self.codec_for(entry).to_features(x, dtype, device, unit)
            )
            pieces += [x for x in own if x.shape[-1]]  # an empty Composite shows no batch dims
        if device not in self._orders:
            order = remembered(self._orders, device, self._feature_order, device)
        else:
            order = self._orders[device]
        joined = torch.cat(pieces, -1)
        return joined if order is None else joined.index_select(-1, order)

    def _feature_order(self, device: torch.device) -> Tensor | None:
        """Where each feature lies among those of the parts; `None` if they are in order."""
        arrangement = self._arrangement
        widths = [self.codec_for(entry).feature_dim() for entry in arrangement.plan.entries]
        columns = torch.arange(sum(widths), device=HOST).split(widths)
        entries = [leaf for table in arrangement.tables for leaf in table.members] + arrangement.own
        order = torch.cat([columns[entry.index] for entry in entries]).argsort()
        return None if order.diff().eq(1).all() else order.to(device)

    def from_features(self, features: Tensor, call: Call, unit: bool) -> Packed:
        return self._layout._packed(super().from_features(features, call, unit))

    def to_unit(self, value: Any) -> Packed:
        if not self._layout._fits(value, may_be_scaled=True) or self._flat_plan is None:
            return self._layout._packed(super().to_unit(value))
        arrangement, parts = self._arrangement, []
        for table, part in zip(arrangement.tables, value._parts, strict=False):
            scaled = table.support(part.device).to_unit(part)
            parts.append(part.clone() if scaled is part else scaled)
        if arrangement.own:
            rest = self._layout._divide(value)
            rest.update_rest(lambda entry, x, _: self.codec_for(entry).to_unit(x))
            parts = arrangement.completed(parts, rest)
        return Packed(self._layout, parts)

    def from_unit(self, value: Any) -> Packed:
        self._layout._has_parts_of(value)
        return self._layout._packed(super().from_unit(value))

    def _param_dims(self, plan: Plan) -> list[int]:
        if self._known_dims is None:  # nothing can edit the spec
            self._known_dims = super()._param_dims(plan)
        return self._known_dims

    def finished(self, distribution: SpecDistribution, params: Tensor) -> SpecDistribution:
        return _PackedDistribution(self._layout, distribution, params)


class _PackedDistribution(SpecDistribution):
    """A tree's distribution, whose actions are packed.

    Args:
        layout: That of the actions.
        inner: The distribution of the spec.
        params: Any tensor with the batch shape, the dtype and the device of its params.
    """

    def __init__(self, layout: "Layout", inner: SpecDistribution, params: Tensor) -> None:
        super().__init__(inner._kind, params, inner._row)
        self._layout, self._inner, self._params = layout, inner, params

    @property
    def has_rsample(self) -> bool:  # type: ignore[override]
        return self._inner.has_rsample

    def _joined(self) -> Product | None:
        """The distribution, if its steps can be cut from the tables."""
        inner, layout = self._inner, self._layout
        if type(inner) is Product and inner.plan is layout._arrangement.plan and not is_tracing():
            return inner if layout._has_steps else None
        return None

    def _actions(self, make: Any, sample_shape: Shape) -> Packed:
        layout, product = self._layout, self._joined()
        if product is None:
            return layout._packed(make(self._inner))
        steps = [part.step for part in product.step_parts]
        values = product.map_parts(lambda _, part: make(part))
        batch = (*sample_shape, *self._batch_shape, *self._row)
        return Packed(layout, layout._arrangement.join_steps(steps, values, batch))

    def draw(self, sample_shape: Shape, generator: Generator | None) -> Packed:
        return self._actions(lambda part: part.draw(sample_shape, generator), sample_shape)

    @property
    def mode(self) -> Any:
        return self._actions(lambda part: part.mode, ())

    def log_prob(self, value: Any) -> Tensor:
        def score(step: Step, part: SpecDistribution) -> Tensor:
            return part.log_prob(layout._arrangement.value_of_step(value._parts, step))

        layout, product = self._layout, self._joined()
        if not layout._has_parts_of(value) or product is None:
            return self._inner.log_prob(value)
        return self._add(product.map_parts(score))

    def log_probs(self, value: Any) -> Any:
        self._layout._has_parts_of(value)
        return self._inner.log_probs(value)

    def entropy(self, unit: bool = False) -> Tensor:
        return self._inner.entropy(unit)

    def given(self, value: Any) -> SpecDistribution:
        self._layout._has_parts_of(value)
        fixed = self._inner.given(value)
        if fixed is self._inner:
            return self
        params = self._params.new_empty(()).expand(*fixed.batch_shape, 1)
        return _PackedDistribution(self._layout, fixed, params)

    def __getitem__(self, key: Any) -> Any:
        return self._inner[key]

    def _matches(self, other: Any) -> bool:
        return isinstance(other, _PackedDistribution)

    def _kl(self, other: Self) -> Tensor:
        return torch.distributions.kl_divergence(self._inner, other._inner)
