"""Independent choices of one category in each group, under a mask."""

import math
from typing import Any, Self

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.distributions import Categorical

from tensorspecs.core.errors import refuse_any
from tensorspecs.core.shapes import Shape
from tensorspecs.kinds.discrete import EMPTY_ROW, Discrete
from tensorspecs.kinds.masking import Picks
from tensorspecs.policy.grids import Grid
from tensorspecs.policy.heads.head import Head


class MaskedCategorical(Head):
    """A softmax over the allowed categories of each group.

    Args:
        grid: The layout of the groups.
        logits: One for each category, with the groups side by side.
        mask: The mask of the call.
        fallback: The value that is certain in a group that allows nothing.
        needed: The rows in which such a group is an error without a fallback; by default all.
    """

    def __init__(
        self, grid: Grid[Any], logits: Tensor, mask: Any, fallback: Any, needed: Tensor | None
    ) -> None:
        super().__init__(grid.spec, logits, grid.event)
        self._grid, self._fallback = grid, fallback
        self._empty: Tensor | None = None
        self._fallback_index: Tensor | None = None
        allowed = grid.allowed(mask, logits)
        logits = grid.spread(logits, -math.inf)
        if allowed is not None:
            self._empty = empty = ~allowed.any(-1)
            logits = logits.masked_fill(~allowed, -math.inf).masked_fill(empty[..., None], 0)
            if fallback is None:
                stuck = grid.unflatten(empty if needed is None else empty & needed[..., None])
                refuse_any(stuck, EMPTY_ROW)
        self._logits = logits.log_softmax(-1)
        #: The log-probability of every category, of shape `(*batch, groups, categories)`.
        self.log_masses = self._logits
        if allowed is not None and fallback is not None:
            self._fallback_index = grid.indices(self._values(torch.zeros_like(empty).long()))
            columns = torch.arange(grid.most, device=logits.device)
            certain = torch.where(columns == self._fallback_index[..., None], 0, -math.inf)
            self.log_masses = torch.where(empty[..., None], certain.to(logits.dtype), self._logits)

    def _values(self, index: Tensor) -> Tensor:
        grid, empty = self._grid, self._empty
        if empty is None:
            return grid.values(index)
        index = index.masked_fill(empty, 0)
        if self._fallback is None:
            return grid.values(index)
        picks = Picks(grid.unflatten(index), grid.unflatten(empty))
        return grid.spec._fall_back(picks, self._fallback)  # type: ignore[no-any-return]

    def _draw(self, lead: Shape) -> Tensor:
        size = (*lead, *self._logits.shape[:-1])
        if 0 in size:
            return self._values(torch.zeros(size, dtype=torch.int64, device=self._device))
        return self._values(Categorical(logits=self._logits, validate_args=False).sample(lead))

    @property
    def mode(self) -> Tensor:
        return self._values(self._logits.argmax(-1))

    def log_prob(self, value: Any) -> Tensor:
        index = self._grid.indices(self._read(value))
        index, _ = torch.broadcast_tensors(index, self.log_masses[..., 0])
        masses = self.log_masses.expand(*index.shape, self._grid.most)
        found = masses.gather(-1, index.clamp(min=0)[..., None])[..., 0]
        found = found.masked_fill(index < 0, -math.inf)
        if self._empty is not None and self._fallback_index is not None:
            found = found.masked_fill(self._empty & (index == self._fallback_index), 0)
        return self._total(found, 1)

    def entropy(self) -> Tensor:
        return -self._total(self.log_masses.exp() * _finite(self.log_masses), 2)

    def _matches(self, other: Self) -> bool:
        own, theirs = self._grid.spec, other._grid.spec
        return self._event == other._event and (
            own is theirs or is_compiling() or _unmasked(own) == _unmasked(theirs)
        )

    def _kl(self, other: Self) -> Tensor:
        p, q = self.log_masses, other.log_masses
        terms = p.exp() * (_finite(p) - _finite(q))
        return self._total(terms.masked_fill((q == -math.inf) & (p > -math.inf), math.inf), 2)


def _unmasked(spec: Discrete) -> Discrete:
    twin = spec.clone()
    twin.update_mask(None)
    return twin


def _finite(log_masses: Tensor) -> Tensor:
    """Zero in place of `-inf`, whose product with a mass of zero would be NaN."""
    return log_masses.masked_fill(log_masses == -math.inf, 0)
