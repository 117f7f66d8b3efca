"""Independent choices of one category in each group, under a mask."""

import math
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor

from tensorspecs.core.call import EMPTY_ROW, Call
from tensorspecs.core.devices import widest_float
from tensorspecs.core.distribution import LeafDistribution, refuse_nan
from tensorspecs.core.errors import SpecError, refuse_any
from tensorspecs.core.shapes import Shape

if TYPE_CHECKING:
    from tensorspecs.supports.grid import Grid

#: In a larger group, the rounding errors of torch's softmax show in the log-probabilities.
_LARGE_GROUP = 1024


class MaskedCategorical(LeafDistribution):
    """A softmax over the allowed categories of each group.

    Args:
        grid: The layout of the groups.
        logits: One for each category, with the groups side by side. `-inf` forbids a category.
        mask: The allowed categories, if not all.
        call: The fallback, which is certain in a group that allows nothing, and the rows in which
            such a group is an error without one.
    """

    def __init__(self, grid: "Grid", logits: Tensor, mask: Tensor | None, call: Call) -> None:
        super().__init__(grid.categories, logits, grid.row)
        fallback, reachable = call.fallback, call.reachable
        self._grid, self._fallback = grid, fallback
        #: The groups that allow nothing, if they are looked for. Otherwise such a group scores NaN.
        self._empty: Tensor | None = None
        self._fallback_index: Tensor | None = None
        allowed = grid.allowed(mask, logits)
        logits = grid.spread(logits, -math.inf)
        if allowed is not None:
            logits = torch.where(allowed, logits, -math.inf)
            self._find_empty_groups(logits, reachable)
        elif fallback is not None:
            # One fallback may serve all entries of a container, and need only suit the masked ones.
            try:
                self._find_empty_groups(logits, reachable)
            except SpecError:
                self._empty = None
        if self._empty is not None:
            logits = logits.masked_fill(self._empty[..., None], 0)
        self._logits = logits
        #: The log-probability of every category, of shape `(*batch, groups, categories)`.
        self.log_masses = log_softmax(logits)
        if self._empty is not None and self._fallback_index is not None:
            columns = torch.arange(grid.most, device=logits.device)
            certain = torch.where(columns == self._fallback_index[..., None], 0, -math.inf)
            certain = certain.to(logits.dtype)
            self.log_masses = torch.where(self._empty[..., None], certain, self.log_masses)

    def _find_empty_groups(self, logits: Tensor, reachable: Tensor | None) -> None:
        """Note the groups that allow nothing and their fallback; without one, refuse them."""
        self._empty = empty = (logits == -math.inf).all(-1)
        if self._fallback is not None:
            self._fallback_index = self._grid.indices(self._values(torch.zeros_like(empty).long()))
            return
        if reachable is not None:
            empty = empty & reachable[..., None]
        refuse_any(self._grid.unflatten(empty), EMPTY_ROW)

    def _values(self, index: Tensor) -> Tensor:
        grid, empty = self._grid, self._empty
        if empty is None:
            return grid.values(index)
        index = index.masked_fill(empty, 0)
        if self._fallback is None:
            return grid.values(index)
        x = grid.values(index)
        return grid.categories.with_fallback(x, grid.unflatten(empty), self._fallback)

    def _logits_to_act_on(self) -> Tensor:
        """The logits, which give an allowed action even where a NaN cannot be refused."""
        # One NaN or +inf, or nothing but -inf, makes every log-probability of its group NaN.
        fault = "hold NaN or +inf, or forbid every category"
        refuse_nan(self._grid.unflatten(self.log_masses[..., 0]), fault)
        return self._logits.detach().nan_to_num(0.0, neginf=-math.inf)

    def draw(self, sample_shape: Shape) -> Tensor:
        logits = self._logits_to_act_on()
        groups = logits.shape[:-1]
        size = (*groups, math.prod(sample_shape))
        u = torch.rand(size, dtype=widest_float(self._device), device=self._device)
        index = inverse_cdf(logits, u).movedim(-1, 0).contiguous()
        return self._values(index.view(*sample_shape, *groups))

    @property
    def mode(self) -> Tensor:
        # Log-probabilities would not do: normalising rounds close logits to a tie.
        return self._values(self._logits_to_act_on().argmax(-1))

    def log_prob(self, value: Any) -> Tensor:
        index = self._grid.indices(self.read(value))
        index, _ = torch.broadcast_tensors(index, self.log_masses[..., 0])
        masses = self.log_masses.expand(*index.shape, self._grid.most)
        found = masses.gather(-1, index.clamp(min=0)[..., None])[..., 0]
        found = torch.where(index < 0, found.detach() - math.inf, found)  # a NaN stays
        if self._empty is not None and self._fallback_index is not None:
            found = found.masked_fill(self._empty & (index == self._fallback_index), 0)
        return self._total(found, 1)

    def entropy(self) -> Tensor:
        return -self._total(self.log_masses.exp() * _finite(self.log_masses), 2)

    def _kl(self, other: Self) -> Tensor:
        p, q = self.log_masses, other.log_masses
        terms = p.exp() * (_finite(p) - _finite(q))
        return self._total(terms.masked_fill((q == -math.inf) & (p > -math.inf), math.inf), 2)


def log_softmax(logits: Tensor) -> Tensor:
    """Log-probabilities along the last dim, which sum to one however many there are."""
    log_masses = logits.log_softmax(-1)
    if logits.shape[-1] > _LARGE_GROUP:
        # Torch's running sum drops tiny terms, where that of `logsumexp` adds them in pairs.
        log_masses = log_masses - log_masses.logsumexp(-1, keepdim=True)
    return log_masses


def inverse_cdf(logits: Tensor, u: Tensor) -> Tensor:
    """The categories at the quantiles `u`. None has a logit of `-inf`, even for a `u` of 0 or 1.

    Args:
        logits: Of shape `(*groups, categories)`, without NaN or `+inf`.
        u: Of shape `(*groups, draws)`, from 0 to 1.
    """
    # The running sum is in fixed point. In floats it would drop a long tail of tiny masses, and a
    # parallel sum could leave a rounding error as the mass of a forbidden category.
    masses = (logits.softmax(-1).nan_to_num(0.0) * 2.0**62).long()
    cdf = masses.cumsum(-1)
    total = cdf[..., -1:]
    rank = (u * total).long().clamp(max=total - 1)
    return torch.searchsorted(cdf.contiguous(), rank, right=True)


def _finite(log_masses: Tensor) -> Tensor:
    """Zero in place of `-inf`, whose product with a mass of zero would be NaN."""
    return log_masses.masked_fill(log_masses == -math.inf, 0)
