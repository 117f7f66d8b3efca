"""Independent choices of one category in each group, under a mask."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Generator, Tensor
from torch.nn.functional import hardtanh

from tensorspecs.core.arrays import has_nan
from tensorspecs.core.call import EMPTY_ROW, Call
from tensorspecs.core.devices import widest_float
from tensorspecs.core.distribution import LeafDistribution, draw_noise, refuse_nan, snapshot
from tensorspecs.core.errors import SpecError, refuse_any
from tensorspecs.core.shapes import Shape
from tensorspecs.core.tracing import is_readable

if TYPE_CHECKING:
    from tensorspecs.supports.grid import Grid

#: In a larger group, the rounding errors of torch's softmax show in the log-probabilities.
_LARGE_GROUP = 1024
#: A log-probability whose mass is zero even in float64.
_NO_MASS = -1000.0
#: What `logits` shows for a forbidden category. Losses multiply it by its probability of zero.
_FORBIDDEN_LOGIT = -1e4
#: From this many elements on, the host's `exp2` of a product is quicker than its `exp`.
_MANY_MASSES = 4096
_LOG2_E = math.log2(math.e)


class MaskedCategorical(LeafDistribution):
    """A softmax over the allowed categories of each group.

    Args:
        grid: The layout of the groups.
        logits: One for each category, with the groups side by side. `-inf` forbids a category.
        mask: The allowed categories, if not all.
        call: The fallback, which is certain in a group that allows nothing, and the rows in which
            such a group is an error without one.
    """

    #: The groups that allow nothing, if they are looked for. Otherwise such a group scores NaN.
    _empty: Tensor | None = None
    _fallback_index: Tensor | None = None
    #: Whether the host has seen that every group allows something, and that no logit is NaN.
    _is_regular = False

    def __init__(self, grid: "Grid", logits: Tensor, mask: Tensor | None, call: Call) -> None:
        super().__init__(grid.categories, logits, grid.row)
        self._grid, self._tables, self._fallback = grid, grid.tables, snapshot(call.fallback)
        if mask is not None:
            logits = torch.where(grid.flags(mask, logits), logits, grid.minus_infinity)
        else:
            logits = logits.clone()  # the caller may overwrite them
        self._logits = self._tables.spread(logits)
        looks_for_empty = mask is not None or call.fallback is not None
        can_look = is_readable(logits)
        if looks_for_empty and not can_look:
            self._allow_empty_groups(mask is not None, call.reachable)
            return
        self._set_log_masses([log_softmax(table) for table in self._logits])
        # One NaN or +inf, or nothing but -inf, makes every log-probability of its group NaN.
        self._is_regular = can_look and not has_nan(self._packed)
        if mask is not None and call.fallback is not None:
            certain = grid.certain_logits(call.fallback, self._batch_shape)  # refuses a bad one
            if certain is not None and not self._is_regular:
                self._fill_empty_groups(certain)
        if looks_for_empty and not self._is_regular:
            self._allow_empty_groups(mask is not None, call.reachable)

    def _fill_empty_groups(self, certain: list[Tensor]) -> None:
        """Give the groups that allow nothing other logits, after which they are like any group."""
        self._logits = [
            torch.where(table.isneginf().all(-1, keepdim=True), filling, table)
            for table, filling in zip(self._logits, certain, strict=True)
        ]
        self._set_log_masses([log_softmax(table) for table in self._logits])
        self._is_regular = not has_nan(self._packed)

    def _set_log_masses(self, log_masses: list[Tensor]) -> None:
        self._log_masses, self._packed = log_masses, self._tables.pack(log_masses)

    def _allow_empty_groups(self, has_mask: bool, reachable: Tensor | None) -> None:
        """Note the groups that allow nothing and their fallback; without one, refuse them."""
        if self._fallback is not None:
            try:
                self._fallback_index = self._grid.fallback_indices(self._fallback, self.batch_shape)
            except SpecError:
                if has_mask:
                    raise
                # One fallback may serve all entries of a tree, and need only suit the masked ones.
                self._set_log_masses([log_softmax(table) for table in self._logits])
                return
        empties = [(table == -math.inf).all(-1, keepdim=True) for table in self._logits]
        self._empty = empty = self._tables.by_group(empties).squeeze(-1)
        if self._fallback is None:
            if reachable is not None:
                empty = empty & reachable[..., None]
            refuse_any(self._grid.unflatten(empty), EMPTY_ROW)
        self._logits = [x.masked_fill(at, 0) for x, at in zip(self._logits, empties, strict=True)]
        pairs = zip(self._logits, empties, strict=True)
        self._set_log_masses([log_softmax(table).masked_fill(at, -math.inf) for table, at in pairs])

    @property
    def log_masses(self) -> Tensor:
        """The log-probability of every category, with the groups side by side."""
        packed = self._packed
        if self._empty is not None and self._fallback_index is not None:
            index = self._fallback_index.expand(self._empty.shape)
            places = self._tables.places(index.clamp(min=0))
            certain = packed.gather(-1, places).masked_fill(self._empty & (index >= 0), 0)
            packed = packed.scatter(-1, places, certain)
        return self._tables.unpack(packed, self._grid.width)

    def _as_mask(self, flat: Tensor) -> Tensor:
        """Something of every category, laid out as a mask is."""
        if not self._grid.categories.has_common_groups:
            return flat
        return self._grid.as_mask(flat)

    @property
    def logits(self) -> Tensor:
        """The log-probability of every category, but finite for a forbidden one."""
        log_masses = self._as_mask(self.log_masses)
        return log_masses.masked_fill(log_masses == -math.inf, _FORBIDDEN_LOGIT)

    @property
    def probs(self) -> Tensor:
        """The probability of every category."""
        return self._as_mask(self.log_masses).exp()

    def _values(self, index: Tensor, sample_shape: Shape) -> Tensor:
        """The value for indices in the order of `(*sample_shape, *batch, groups)`."""
        grid = self._grid
        index = index.reshape((*sample_shape, *self._batch_shape, *grid.shape))
        if self._empty is None:
            return grid.categories.values(index)
        empty = grid.unflatten(self._empty)
        x = grid.categories.values(index.masked_fill(empty, 0))
        if self._fallback is None:
            return x
        return grid.categories.with_fallback(x, empty, self._fallback)

    def _logits_to_act_on(self) -> list[Tensor]:
        """The logits, which give an allowed action even where a NaN is refused only later."""
        if self._is_regular:
            return self._logits
        firsts = self._tables.by_group([table[..., :1] for table in self._log_masses])
        fault = "hold NaN or +inf, or forbid every category"
        refuse_nan(self._grid.unflatten(firsts.squeeze(-1)), fault)
        return [table.detach().nan_to_num(0.0, neginf=-math.inf) for table in self._logits]

    def draw(self, sample_shape: Shape, generator: Generator | None) -> Tensor:
        search: Callable[[Tensor, Tensor], Tensor] = search_on_host
        tables = self._log_masses
        if not (self._is_regular and is_readable(self._packed)):
            search, tables = inverse_cdf, self._logits_to_act_on()
        draws, device = math.prod(sample_shape), self._device
        found = []
        for table in tables:
            shape = (*table.shape[:-1], draws)
            u = draw_noise(torch.rand, shape, widest_float(device), device, generator)
            found.append(search(table, u))
        if sample_shape:
            index = self._tables.by_group(found).movedim(-1, 0).contiguous()
        elif len(found) == 1:
            index = found[0]
        else:
            index = self._tables.by_group(found)
        return self._values(index, sample_shape)

    @property
    def mode(self) -> Tensor:
        # Log-probabilities would not do: normalising rounds close logits to a tie.
        best = [table.argmax(-1, keepdim=True) for table in self._logits_to_act_on()]
        return self._values(self._tables.by_group(best), ())

    def log_prob(self, value: Any) -> Tensor:
        x = self.read(value)
        if self._is_regular and self._grid.has_index_values(x):
            scores = self._score_members(x)
            if scores is not None:
                return scores
        index = self._grid.indices(x)
        found = self._look_up(index.clamp(min=0))
        found = torch.where(index < 0, found.detach() - math.inf, found)  # a NaN stays
        if self._empty is not None and self._fallback_index is not None:
            found = found.masked_fill(self._empty & (index == self._fallback_index), 0)
        return found.sum(-1)

    def _score_members(self, indices: Tensor) -> Tensor | None:
        """The same scores sooner, if the host finds that every index is that of a category."""
        grid = self._grid
        if not self._row:
            indices = indices.unsqueeze(-1)
        elif len(self._row) > 1:
            indices = indices.reshape(*indices.shape[: indices.ndim - len(self._row)], grid.count)
        if self._tables.is_single:
            try:
                return self._look_up(indices).squeeze(-1)
            except RuntimeError:  # on the host, `gather` checks its indices
                return None
        if not torch.equal(indices.clamp(*grid.index_limits), indices):
            return None
        return self._look_up(indices).sum(-1)

    def _look_up(self, index: Tensor) -> Tensor:
        """The log-probability of one category of each group."""
        packed, places = self._packed, self._tables.places(index)
        if places.shape[:-1] != self._batch_shape:
            batch = torch.broadcast_shapes(places.shape[:-1], self._batch_shape)
            packed, places = packed.expand(*batch, -1), places.expand(*batch, -1)
        return packed.gather(-1, places)

    def entropy(self, unit: bool = False) -> Tensor:
        masses = _exp_on_host(self._packed) if self._is_regular else self._packed.exp()
        # A floor, as zero times `-inf` is NaN. Of all clamps, this has the quickest gradient.
        return -(masses * hardtanh(self._packed, _NO_MASS, 1.0)).sum(-1)

    def _kl(self, other: Self) -> Tensor:
        return self._total(kl_terms(self.log_masses, other.log_masses), 1)


class MaskedBernoulli(MaskedCategorical):
    """Groups of two categories, which show one probability and one logit for each bit."""

    @property
    def logits(self) -> Tensor:
        """The log-odds of a one."""
        pairs = self.log_masses.reshape(*self._batch_shape, *self._row, 2)
        return pairs[..., 1] - pairs[..., 0]

    @property
    def probs(self) -> Tensor:
        """The probability of a one."""
        return self.log_masses[..., 1::2].exp().reshape((*self._batch_shape, *self._row))


def log_softmax(logits: Tensor) -> Tensor:
    """Log-probabilities along the last dim, which sum to one however many there are."""
    log_masses = logits.log_softmax(-1)
    if logits.shape[-1] > _LARGE_GROUP:
        # Torch's running sum drops tiny terms, where that of `logsumexp` adds them in pairs.
        log_masses = log_masses - log_masses.logsumexp(-1, keepdim=True)
    return log_masses


def kl_terms(p: Tensor, q: Tensor) -> Tensor:
    """What each category adds to a KL divergence, given its two log-probabilities."""
    terms = p.exp() * (_finite(p) - _finite(q))
    return terms.masked_fill((q == -math.inf) & (p > -math.inf), math.inf)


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


def search_on_host(log_masses: Tensor, u: Tensor) -> Tensor:
    """`inverse_cdf` for normalised logits on the host, which adds in order and has float64."""
    cdf = _exp_on_host(log_masses).cumsum(-1, dtype=torch.float64)
    # The first category to reach a positive height has some mass.
    height = (u * cdf[..., -1:]).clamp_min_(1e-300)
    return torch.searchsorted(cdf.contiguous(), height)


def _exp_on_host(x: Tensor) -> Tensor:
    """`exp`, by way of `exp2` where that is quicker: up to four times, above all with `-inf`."""
    if x.numel() < _MANY_MASSES:
        return x.exp()
    return (x * _LOG2_E).exp2()


def _finite(log_masses: Tensor) -> Tensor:
    """Zero in place of `-inf`, whose product with a mass of zero would be NaN."""
    return log_masses.masked_fill(log_masses == -math.inf, 0)
