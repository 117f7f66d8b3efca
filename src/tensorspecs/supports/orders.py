"""The support of a Permutation: `k` different items of `n`, in order."""

import math
from typing import Any

import torch
from torch import Generator, Tensor
from torch.nn.functional import pad

from tensorspecs.core.call import EMPTY_ROW, Call
from tensorspecs.core.devices import widest_float
from tensorspecs.core.distribution import draw_noise
from tensorspecs.core.dtypes import saturate
from tensorspecs.core.errors import SpecError, refuse_any
from tensorspecs.core.masks import call_mask, misfit
from tensorspecs.core.report import Fault
from tensorspecs.core.shapes import Shape, align, broadcast, expands_to
from tensorspecs.core.support import Envelope, Support
from tensorspecs.distributions.plackett_luce import PlackettLuce, ranking
from tensorspecs.supports import masking
from tensorspecs.supports.numbers import Numbers


class Orders(Support):
    """The values of `items` in whose last dim no item repeats, under a mask if there is one."""

    def __init__(self, items: Numbers, mask: Tensor | None) -> None:
        self.items, self.mask = items, mask
        self.n, self.k = items.summary.most, items.shape[-1]
        self.kind, self.dtype, self.device = items.kind, items.dtype, items.device
        self.shape, self.sample_shape = items.shape, items.sample_shape
        self.batch_ndim = items.batch_ndim

    def signature(self) -> tuple[Any, ...]:
        return *super().signature(), self.n

    # Members

    def draw(self, size: Shape, generator: Generator | None, fallback: Any = None) -> Tensor:
        rows = size[:-1] if self.mask is None else broadcast(size[:-1], self.mask.shape[:-1])
        keys = draw_noise(
            torch.rand, (*rows, self.n), widest_float(self.device), self.device, generator
        )
        if self.mask is not None:
            keys = torch.where(self.mask, keys, -1)
        return self.fall_back(self.items.values(keys.topk(self.k).indices), fallback)

    def faults(self, x: Tensor) -> list[Fault]:
        repeats = (saturate(x, torch.int64).sort(-1).values.diff() == 0).any(-1)
        return [*self.items.faults(x), Fault(repeats, "has an item twice"), *self.mask_faults(x)]

    def nearest(self, x: Tensor, fallback: Any = None) -> Tensor:
        # The nearest member has its items in the same order of size as the value has its numbers.
        numbers = x.detach().to(widest_float(x.device)).nan_to_num()
        places = ranking(-numbers)
        allowed, ranks = self._allowed(x.shape[:-1]), places.argsort(-1)
        if self.k < self.n:
            ranks = _nearest_rising(numbers.gather(-1, places), allowed).gather(-1, ranks)
        return self.fall_back(self.items.values(ranks), fallback)

    def envelope(self) -> Envelope:
        return self.items.envelope()._replace(exact=False)

    # Masks

    def restrict(self, mask: Any) -> "Orders":
        flags = call_mask(mask, (*self.shape[:-1], self.n), self.kind, self.device)
        return Orders(self.items, flags if self.mask is None else flags & self.mask)

    def with_mask(self, mask: Tensor) -> "Orders":
        return Orders(self.items, mask)

    def _allowed(self, rows: Shape) -> Tensor:
        """The flags of the items, for each of these rows."""
        if self.mask is None:
            return torch.ones(self.n, dtype=torch.bool, device=self.device).expand(*rows, -1)
        if not expands_to(self.mask.shape[:-1], rows):
            wanted = (*rows, self.n)
            raise SpecError(
                f"the mask has shape {tuple(self.mask.shape)}, but this call needs {wanted}"
            )
        return self.mask.expand(*rows, -1)

    def mask_faults(self, x: Tensor) -> list[Fault]:
        if self.mask is None:
            return []
        if not expands_to(self.mask.shape[:-1], x.shape[:-1]):
            return [Fault(None, misfit(x, self.mask))]
        return [Fault(self.items.forbidden(x, self.mask[..., None, :]), "is forbidden by the mask")]

    def fall_back(self, x: Tensor, fallback: Any) -> Tensor:
        if self.mask is None or 0 in x.shape:
            return x
        empty = self.mask.sum(-1) < self.k
        if fallback is not None:
            return self.items.with_fallback(x, empty[..., None], fallback)
        refuse_any(empty, EMPTY_ROW)
        return x

    # Policies

    def feature_dim(self, row: Shape) -> int:
        return self.items.feature_dim(row)

    def to_features(self, x: Tensor, row: Shape, dtype: torch.dtype) -> Tensor:
        return self.items.to_features(x, row, dtype)

    def from_features(self, features: Tensor, row: Shape) -> Tensor:
        """Each place in turn takes its best item among those that are left."""
        scores = features.reshape(*features.shape[:-1], *row, self.n)
        left, order = self._allowed(scores.shape[:-2]), []
        for place in scores.unbind(-2):
            order.append(masking.best(place, left, None).indices[..., None])
            left = left & (order[-1] != torch.arange(self.n, device=self.device))
        return self.items.values(torch.cat(order, -1))

    def param_dim(self, row: Shape) -> int:
        return math.prod(row[:-1]) * self.n

    def distribution(self, params: Tensor, row: Shape, call: Call) -> PlackettLuce:
        logits = params.reshape(*params.shape[:-1], *row[:-1], self.n)
        logits = torch.where(self._allowed(logits.shape[:-1]), logits, -math.inf)
        short = (logits != -math.inf).sum(-1) < self.k
        empty, fallback = self._empty_rows(short, call)
        # Too many logits of `-inf` are as bad as a NaN, unless the row counts as empty.
        logits = logits.masked_fill(short[..., None], math.nan).masked_fill(empty[..., None], 0)
        return PlackettLuce(self, params, row, logits, empty, fallback)

    def _empty_rows(self, short: Tensor, call: Call) -> tuple[Tensor, Tensor]:
        """Which of the rows that are short of items count as empty, and the value for those."""
        zeros = torch.zeros((*short.shape, self.k), dtype=self.dtype, device=self.device)
        if call.fallback is not None:
            try:
                return short, self.items.with_fallback(zeros, short[..., None], call.fallback)
            except SpecError:
                # One fallback may serve all entries of a tree, and need only suit the masked ones.
                if self.mask is not None:
                    raise
        if self.mask is None:
            return torch.zeros_like(short), zeros
        reached = short if call.reachable is None else short & align(call.reachable, short.ndim)
        refuse_any(reached, EMPTY_ROW)
        return short, zeros


def _nearest_rising(ascending: Tensor, allowed: Tensor) -> Tensor:
    """The allowed indices, strictly rising, with the least squared distance from sorted numbers."""
    n = allowed.shape[-1]
    items = torch.arange(n, device=allowed.device)
    # A number beyond either end gets the same index however far out it lies.
    costs = (ascending.clamp(0, n - 1)[..., None] - items).square()
    first, *others = costs.masked_fill(~allowed[..., None, :], math.inf).unbind(-2)
    # For each place and item, the least cost up to that place if it takes the item.
    totals = [first]
    for cost in others:
        totals.append(cost + _least_before(totals[-1]))
    chosen = [totals.pop().argmin(-1, keepdim=True)]
    for total in reversed(totals):
        chosen.append(total.masked_fill(items >= chosen[-1], math.inf).argmin(-1, keepdim=True))
    return torch.cat(chosen[::-1], -1)


def _least_before(x: Tensor) -> Tensor:
    """The least number before each one of the last dim. ONNX has no `cummin`."""
    x, reach = pad(x[..., :-1], (1, 0), value=math.inf), 1
    while reach < x.shape[-1]:
        x = x.minimum(pad(x[..., :-reach], (reach, 0), value=math.inf))
        reach *= 2
    return x
