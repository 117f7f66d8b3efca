"""Choosing among the categories that a mask allows, for all rows and groups at once.

The last dim of a mask holds the categories of one group, or those of several groups in a row.
A result has one index for each row, with a further last dim if there are groups.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Generator, Tensor
from torch.compiler import is_compiling

from tensorspecs.core.devices import widest_float
from tensorspecs.core.dtypes import RANGES, widen
from tensorspecs.core.shapes import Shape, broadcast
from tensorspecs.core.tracing import is_readable
from tensorspecs.supports.uniform import words


class Groups(NamedTuple):
    """Where several groups of categories lie along one dim, alike in all rows or not."""

    sizes: Tensor
    offsets: Tensor

    @classmethod
    def of(cls, sizes: Tensor) -> "Groups":
        """The groups of these sizes, side by side."""
        return cls(sizes, sizes.cumsum(-1) - sizes)

    def owners(self, width: int) -> Tensor:
        """The group of each of the `width` columns."""
        ends = self.offsets + self.sizes
        ones = torch.ones_like(ends, dtype=torch.float32)
        return ones.new_zeros(width + 1).scatter_add(0, ends, ones)[:width].cumsum(0).long()


class Picks(NamedTuple):
    """Indices within their groups. Any will do for a group that is `empty`, and allows nothing."""

    indices: Tensor
    empty: Tensor | None = None


class Ranks:
    """Finds the n-th allowed category of each group, by way of a running count of the mask."""

    #: Where each group begins in the flattened mask, and how many are allowed before and in it.
    begin: Tensor
    first: Tensor
    count: Tensor
    #: The groups that allow nothing, or `None` if it is known that there are none.
    empty: Tensor | None

    def __init__(self, mask: Tensor, groups: Groups | None) -> None:
        width, rows = mask.shape[-1], mask.shape[:-1]
        flags = mask.reshape(-1)
        counter = torch.int64 if is_compiling() or flags.numel() >= 2**31 else torch.int32
        self._totals = torch.nn.functional.pad(flags, (1, 0)).cumsum(0, dtype=counter)
        self.begin = (torch.arange(math.prod(rows), device=mask.device) * width).view(rows)
        if groups is not None:
            self.begin = self.begin[..., None] + groups.offsets
        self.first = self._rank(self.begin)
        end = self.begin + (width if groups is None else groups.sizes)
        self.count = self._rank(end) - self.first
        self.empty = self.count == 0
        # Each allowed position goes to its rank, and all others to a spare place at the end.
        positions = torch.arange(flags.numel(), device=mask.device)
        places = torch.where(flags, self._totals[:-1].long(), flags.numel())
        self._positions = positions.new_zeros(flags.numel() + 1).scatter(0, places, positions)

    def _rank(self, position: Tensor) -> Tensor:
        """How many categories are allowed before a position in the flattened mask."""
        return _lookup(self._totals, position)

    def _position(self, rank: Tensor) -> Tensor:
        """The inverse of `_rank`. A rank out of range gives any position."""
        return _lookup(self._positions, rank.long().clamp(0, self._positions.shape[0] - 1))

    def _picks(self, index: Tensor) -> Picks:
        if self.empty is not None:
            index = index.masked_fill(self.empty, 0)
        return Picks(index, self.empty)

    def nth(self, n: Tensor) -> Tensor:
        """The allowed indices that have `n` allowed ones before them in their groups."""
        return self._position(self.first + n) - self.begin

    def draw(self, size: Shape, generator: Generator | None) -> Picks:
        """Uniform allowed indices, in the shape to which `size` and the mask's rows broadcast."""
        count = self.count if self.empty is None else self.count.clamp(min=1)
        noise = words(broadcast(size, count.shape), count.device, generator)
        return self._picks(self.nth(noise % count))

    def nearest(self, index: Tensor, leans_up: Tensor | int) -> Picks:
        """The allowed indices nearest to ones in range. A tie goes down, unless it leans up."""
        position = (self.begin + index).contiguous()
        rank = self._rank(position)
        below, above = self._position(rank - 1), self._position(rank)
        margin = (position - below) - (above - position) + leans_up
        up = (rank == self.first) | ((rank < self.first + self.count) & (margin > 0))
        return self._picks(torch.where(up, above, below) - self.begin)


class HostRanks(Ranks):
    """The same answers from a list of the allowed positions, which NumPy makes quickly."""

    def __init__(self, mask: Tensor, groups: Groups | None) -> None:
        flags = np.from_dlpack(mask)  # unlike `.numpy()`, this leaves the storage resizable
        shape, width = flags.shape[:-1], flags.shape[-1]
        positions = flags.reshape(-1).nonzero()[0]
        begin = np.arange(0, flags.size, width)
        if groups is not None:
            shape, begin = (*shape, -1), np.add.outer(begin, groups.offsets.numpy()).reshape(-1)
        edges = positions.searchsorted(np.concatenate([begin, [flags.size]]))
        count = edges[1:] - edges[:-1]
        self.begin, self.first, self.count = (
            torch.from_numpy(x.reshape(shape)) for x in (begin, edges[:-1], count)
        )
        self.empty = None if np.count_nonzero(count) == count.size else self.count == 0
        self._positions = torch.from_numpy(positions if positions.size else begin)

    def _rank(self, position: Tensor) -> Tensor:
        return torch.searchsorted(self._positions, position)

    def nth(self, n: Tensor) -> Tensor:
        if self.empty is not None:
            return super().nth(n)
        return self._positions.take(self.first + n).sub_(self.begin)


def _lookup(table: Tensor, index: Tensor) -> Tensor:
    """`table[index]`, which would read an index without dims back to the host."""
    return table.index_select(0, index.reshape(-1)).view(index.shape)


def ranks(mask: Tensor, groups: Groups | None) -> Ranks:
    """The quickest `Ranks` that can serve the mask."""
    if is_readable(mask) and mask.numel() and (groups is None or groups.sizes.ndim == 1):
        return HostRanks(mask, groups)
    return Ranks(mask, groups)


def draw_from_rows(mask: Tensor, generator: Generator | None) -> Picks:
    """One draw of `Ranks` for each row of a mask without groups, in half as many kernels."""
    totals = mask.cumsum(-1)
    count = totals[..., -1]
    rank = words(count.shape, mask.device, generator) % count.clamp(min=1)
    return Picks((totals[..., :-1] <= rank[..., None]).sum(-1), count == 0)


def nearest_in_rows(mask: Tensor, index: Tensor, leans_up: Tensor | int) -> Picks:
    """`Ranks.nearest` for one index in each row of a mask without groups, in fewer kernels."""
    width = mask.shape[-1]
    doubled = torch.arange(0, 2 * width, 2, device=mask.device)
    distances = (doubled - (2 * index + leans_up)[..., None]).abs()
    least, nearest = distances.masked_fill(~mask, 2 * width).min(-1)
    return Picks(nearest, least == 2 * width)


def best(scores: Tensor, mask: Tensor | None, groups: Groups | None) -> Picks:
    """The first allowed index with the highest score. NaN is the lowest score."""
    scores = scores.detach()
    if scores.dtype is torch.uint64:  # flipping the top bit keeps their order in int64
        scores = scores.long() ^ RANGES[torch.int64][0]
    # MPS cannot scatter the maxima of integers. Elsewhere, no float would hold those of 64 bits.
    is_long = scores.dtype is torch.int64 and not scores.is_mps
    if groups is not None and not (scores.is_floating_point() or is_long):
        scores = scores.to(widest_float(scores.device) if scores.itemsize > 2 else torch.float32)
    scores = widen(scores)
    if scores.is_floating_point():
        lowest = -math.inf
        scores = scores.nan_to_num(lowest, math.inf, lowest)
    else:
        lowest = RANGES[scores.dtype][0]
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
    counter = torch.float32 if width <= 2**24 else widest_float(scores.device)
    columns = torch.arange(width, dtype=counter, device=scores.device)
    if mask is not None:
        winners = winners & mask
    columns = torch.where(winners, columns, width)
    first = columns.new_full(rows, width).scatter_reduce(-1, owners, columns, "amin").long()
    empty = first == width
    indices = (first - groups.offsets).masked_fill(empty, 0)
    if mask is None:
        return Picks(indices)
    return Picks(indices, empty)


def allows(mask: Tensor, groups: Groups | None, index: Tensor) -> Tensor:
    """Whether the mask allows indices that are in range."""
    if groups is None:
        rows = mask if mask.shape[:-1] == index.shape else mask.expand(*index.shape, -1)
        return rows.gather(-1, index.unsqueeze(-1)).squeeze(-1)
    return mask.expand(*index.shape[:-1], -1).gather(-1, index + groups.offsets)
