"""The adapters of the kinds whose values are choices among categories."""

import math
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from tensorspecs.core.errors import refuse_any
from tensorspecs.kinds import masking as masks
from tensorspecs.kinds.discrete import Discrete
from tensorspecs.policy.adapters.adapter import Adapter, Masking
from tensorspecs.policy.grids import (
    CategoricalGrid,
    Grid,
    MultiCategoricalGrid,
    NumberGrid,
    OneHotGrid,
)
from tensorspecs.policy.heads.categorical import MaskedCategorical
from tensorspecs.policy.values import tensor_of

G = TypeVar("G", bound=Grid[Any])


class _DiscreteAdapter(Adapter[Discrete], Generic[G]):
    """A logit for each category. Unless a subclass codes them, values are their own features."""

    _grid_class: type[G]

    def _grid(self) -> G:
        return self._grid_class(self.spec, self.event)

    def param_dim(self) -> int:
        return self._grid().width

    def head(self, params: Tensor, masking: Masking) -> MaskedCategorical:
        grid = self._grid()
        grid.require_members()
        return MaskedCategorical(grid, params, masking.mask, masking.fallback, masking.needed)


class OneHotAdapter(_DiscreteAdapter[OneHotGrid]):
    _grid_class = OneHotGrid


class BinaryAdapter(_DiscreteAdapter[CategoricalGrid]):
    """One logit for each bit: a choice between that and zero, so masks work as for any group."""

    _grid_class = CategoricalGrid

    def param_dim(self) -> int:
        return math.prod(self.event)

    def head(self, params: Tensor, masking: Masking) -> MaskedCategorical:
        logits = torch.stack([torch.zeros_like(params), params], -1).flatten(-2)
        return super().head(logits, masking)


class CategoricalAdapter(_DiscreteAdapter[NumberGrid[Any]]):
    """The features are one-hots."""

    _grid_class: type[NumberGrid[Any]] = CategoricalGrid

    def feature_dim(self) -> int:
        return self._grid().width

    def to_features(self, value: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
        grid, x = self._grid(), tensor_of(self.spec, value)
        grid.require_members()
        return grid.one_hots(x, dtype)

    def from_features(self, v: Tensor) -> Tensor:
        grid = self._grid()
        grid.require_members()
        scores = v if v.is_floating_point() else v.float()
        picks = masks.best(grid.spread(scores, -math.inf), grid.allowed(None, v), None)
        if picks.empty is not None:
            message = "the stored mask allows nothing in row{}, so there is no member to give"
            refuse_any(grid.unflatten(picks.empty), message)
        return grid.values(picks.indices)


class MultiCategoricalAdapter(CategoricalAdapter):
    _grid_class = MultiCategoricalGrid
