"""Choosing among the categories that a mask allows, for all rows and groups at once.

The last dim of a mask holds the categories of one group, or those of several groups in a row.
A result has one index for each row, with a further last dim if there are groups.
"""

import math
from typing import NamedTuple

import torch
from torch import Generator, Tensor

from tensorspecs.core.dtypes import RANGES, widen
from tensorspecs.core.shapes import Shape, broadcast
from tensorspecs.kinds.uniform import words


class Groups(NamedTuple):
    """Where several groups of categories lie along one dim."""

    sizes: Tensor
    offsets: Tensor

    @classmethod
    def of(cls, sizes: Tensor) -> "Groups":
        """The groups of these sizes, side by side."""
        return cls(sizes, sizes.cumsum(0) - sizes)

    def owners(self, width: int) -> Tensor:
        """The group of each of the `width` columns."""
        columns = torch.arange(width, device=self.sizes.device)
        return torch.searchsorted(self.offsets + self.sizes, columns, right=True)


class Picks(NamedTuple):
    """Indices within their groups. Where a group allows nothing, `empty` is true and they are 0."""

    indices: Tensor
    empty: Tensor | None = None


class _Ranks:
    """A running count over the flattened mask, which finds the n-th allowed category by search."""

    def __init__(self, mask: Tensor, groups: Groups | None) -> None:
        width, rows = mask.shape[-1], mask.shape[:-1]
        flags = mask.reshape(-1)
        counter = torch.int32 if flags.numel() < 2**31 else torch.int64
        self.totals = torch.nn.functional.pad(flags, (1, 0)).cumsum(0, dtype=counter)
        #: Where each group begins in the flattened mask.
        self.begin = (torch.arange(math.prod(rows), device=mask.device) * width).view(rows)
        if groups is not None:
            self.begin = self.begin[..., None] + groups.offsets
        self.first = self.rank(self.begin)
        self.count = (
            self.rank(self.begin + (width if groups is None else groups.sizes)) - self.first
        )

    def rank(self, position: Tensor) -> Tensor:
        """How many categories are allowed before a position."""
        return self.totals.index_select(0, position.reshape(-1)).view(position.shape)

    def select(self, rank: Tensor) -> Tensor:
        """The index, within its group, of the allowed category that has `rank` before it."""
        rank = rank.to(self.totals.dtype).contiguous()
        return torch.searchsorted(self.totals, rank, right=True) - 1 - self.begin

    def picks(self, index: Tensor) -> Picks:
        empty = self.count == 0
        return Picks(index.masked_fill(empty, 0), empty)


def draw(mask: Tensor, groups: Groups | None, size: Shape, generator: Generator | None) -> Picks:
    """Uniform allowed indices, in the shape to which `size` and the mask's rows broadcast."""
    ranks = _Ranks(mask, groups)
    noise = words(broadcast(size, ranks.begin.shape), mask.device, generator)
    return ranks.picks(ranks.select(ranks.first + noise % ranks.count.clamp(min=1)))


def nearest(mask: Tensor, groups: Groups | None, index: Tensor, leans_up: Tensor | bool) -> Picks:
    """The allowed indices nearest to ones in range. A tie goes down, unless the value leans up."""
    ranks = _Ranks(mask, groups)
    rank = ranks.rank(ranks.begin + index)
    below, above = ranks.select(rank - 1), ranks.select(rank)
    margin = (index - below) - (above - index) + leans_up
    up = (rank == ranks.first) | ((rank < ranks.first + ranks.count) & (margin > 0))
    return ranks.picks(torch.where(up, above, below))


def best(scores: Tensor, mask: Tensor | None, groups: Groups | None) -> Picks:
    """The first allowed index with the highest score. NaN is the lowest score."""
    scores = widen(scores.detach())
    lowest = -math.inf if scores.is_floating_point() else RANGES[scores.dtype][0]
    if scores.is_floating_point():
        scores = scores.nan_to_num(lowest, math.inf, lowest)
    if mask is not None:
        scores = torch.where(mask, scores, lowest)
    if groups is None:
        if mask is None:
            return Picks(scores.argmax(-1))
        # A forbidden category must lose even to an allowed one with the lowest score.
        winners = (scores == scores.amax(-1, keepdim=True)) & mask
        return Picks(winners.to(torch.uint8).argmax(-1), ~mask.any(-1))
    width, rows = scores.shape[-1], (*scores.shape[:-1], len(groups.sizes))
    owners = groups.owners(width).expand(scores.shape)
    top = scores.new_full(rows, lowest).scatter_reduce(-1, owners, scores, "amax")
    winners = scores == top.gather(-1, owners)
    columns = torch.arange(width, device=scores.device)
    columns = torch.where(winners if mask is None else winners & mask, columns, width)
    first = columns.new_full(rows, width).scatter_reduce(-1, owners, columns, "amin")
    empty = first == width
    return Picks((first - groups.offsets).masked_fill(empty, 0), None if mask is None else empty)


def allows(mask: Tensor, groups: Groups | None, index: Tensor) -> Tensor:
    """Whether the mask allows indices that are in range."""
    if groups is None:
        return mask.expand(*index.shape, -1).gather(-1, index[..., None])[..., 0]
    return mask.expand(*index.shape[:-1], -1).gather(-1, index + groups.offsets)


def counts(mask: Tensor, groups: Groups | None) -> Tensor:
    """How many categories each row, or each group of each row, allows."""
    return _Ranks(mask, groups).count


def nth(mask: Tensor, groups: Groups | None, rank: Tensor) -> Tensor:
    """The allowed index that has `rank` allowed ones before it in its group."""
    ranks = _Ranks(mask, groups)
    return ranks.select(ranks.first + rank)
