"""The categories in one row of features or params, which hold the groups side by side."""

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from tensorspecs.core.devices import HOST
from tensorspecs.core.errors import SpecError
from tensorspecs.core.shapes import Shape, expands_to
from tensorspecs.core.tracing import derived, is_readable, is_symbolic, is_tracing
from tensorspecs.distributions.tables import Tables
from tensorspecs.supports.masking import Groups

if TYPE_CHECKING:
    from tensorspecs.supports.categories import Categories


class _IntFallback(NamedTuple):
    """An int that was given as a fallback, and what has been worked out from it."""

    number: int
    indices: Tensor
    certain_logits: list[Tensor] | None


class Grid:
    """The groups in `row`, the last dims of a spec."""

    def __init__(self, categories: "Categories", row: Shape) -> None:
        summary = categories.summary
        self.categories, self.row = categories, row
        #: How the groups are arranged in a row, and how many there are.
        self.shape = tuple(categories.index_shape(row))
        self.count = math.prod(self.shape)
        if summary.fewest < 0:
            raise SpecError("a Categorical with n=-1 has no fixed size; call set_provisional_n(n)")
        if summary.ndim > len(self.shape):
            raise SpecError(
                "nvec differs along a batch dim, so the rows have no common layout; "
                f"pass batch_dims={len(categories.shape) - summary.ndim}, or index the spec"
            )
        #: The size of the largest group, and of all of them together.
        self.most = summary.most
        self.width = summary.total * (self.count // max(summary.numel, 1))
        self._last_fallback: _IntFallback | None = None

    @derived
    def tables(self) -> Tables:
        """Where a distribution has the groups."""
        categories = self.categories
        if categories.summary.fewest == self.most or not self.count:
            return Tables.even(self.count, self.most, categories.device)
        if is_symbolic():
            return Tables.padded(self.groups().sizes, self.most, self.width)
        sizes = torch.as_tensor(categories.sizes, device=HOST).expand(self.shape)
        return Tables.by_size(sizes.flatten(), categories.device)

    @derived
    def minus_infinity(self) -> Tensor:
        """The logit of a forbidden category. Torch takes a tensor sooner than a number."""
        return torch.full((), -math.inf, dtype=torch.float32, device=self.categories.device)

    def groups(self) -> Groups:
        """Where the groups lie when they are side by side."""
        sizes = self.categories.sizes_in(self.shape)
        return Groups.of(sizes.reshape(self.count))

    @derived
    def one_hot_places(self) -> tuple[Tensor, Tensor]:
        """Where each group's features begin, and each feature's group."""
        groups = self.groups()
        return groups.offsets, groups.owners(self.width)

    def spread(self, flat: Tensor, fill: float) -> Tensor:
        """Groups that lie side by side as one table, with each line padded to the largest."""
        if self.categories.summary.fewest == self.most:
            return flat.reshape(*flat.shape[:-1], self.count, self.most)
        sizes, offsets = self.groups()
        columns = torch.arange(self.most, device=flat.device)
        table = flat[..., (offsets[:, None] + columns).clamp(max=self.width - 1)]
        return table.masked_fill(columns >= sizes[:, None], fill)

    def allowed(self, mask: Tensor | None, flat: Tensor) -> Tensor | None:
        """The table of what a mask allows in the rows of `flat`."""
        if mask is None:
            return None
        return self.spread(self.flags(mask, flat), 0)

    def flags(self, mask: Tensor, flat: Tensor) -> Tensor:
        """What a mask allows in the rows of `flat`, in the shape of `flat`."""
        is_one_vector = len(self.shape) == (1 if self.categories.side_by_side else 0)
        if is_one_vector and mask.shape == flat.shape:
            return mask
        batch, categories = flat.shape[:-1], self.categories
        full = (*batch, *categories.mask_shape[len(categories.shape) - len(self.row) :])
        if not expands_to(mask.shape, full):
            raise SpecError(f"the mask has shape {tuple(mask.shape)}, but this call needs {full}")
        if categories.has_common_groups:
            return mask.expand(full).reshape(*batch, self.width)
        rows = self._rows(mask.device)
        owners = rows.owners(self.width)
        columns = torch.arange(self.width, device=mask.device) - rows.offsets[owners]
        return mask.expand(full).flatten(len(batch))[..., owners * full[-1] + columns]

    def as_mask(self, flags: Tensor) -> Tensor:
        """The inverse of `flags`."""
        categories = self.categories
        row = categories.mask_shape[len(categories.shape) - len(self.row) :]
        if not categories.has_common_groups:
            sizes, offsets = self._rows(flags.device)
            columns = torch.arange(row[-1], device=flags.device)
            places = (offsets[:, None] + columns).clamp(max=self.width - 1)
            flags = flags[..., places] & (columns < sizes[:, None])
            flags = flags.flatten(-2)
        return flags.reshape(*flags.shape[:-1], *row)

    def _rows(self, device: torch.device) -> Groups:
        """Where the groups of each row of a mask lie, taken together."""
        return Groups.of(self.categories.sizes_in(self.shape).sum(-1).flatten().to(device))

    def unflatten(self, per_group: Tensor) -> Tensor:
        """Something of each group, arranged as the groups are in a row."""
        return per_group.reshape((*per_group.shape[:-1], *self.shape))

    def indices(self, x: Tensor) -> Tensor:
        """For each group of a value, the index of its category, or -1 if it has none."""
        return self.categories.indices(x, self)

    def has_index_values(self, x: Tensor) -> bool:
        """Whether the host can read `x`, and takes its elements for indices as they are."""
        return self.categories.holds_indices and x.dtype is torch.int64 and is_readable(x)

    @derived
    def index_limits(self) -> tuple[Any, Any]:
        """The least and the greatest index of each group: two ints, or two vectors."""
        if self.categories.summary.fewest == self.most:
            return 0, self.most - 1
        sizes = self.groups().sizes
        return torch.zeros_like(sizes), sizes - 1

    def fallback_indices(self, fallback: Any, batch: Shape) -> Tensor:
        """The `indices` of a fallback, which broadcast over the batch. A bad one is refused."""
        if type(fallback) is not int or is_tracing():
            return self._fallback_indices(fallback, (*batch, *self.shape))
        return self._int_fallback(fallback).indices

    def certain_logits(self, fallback: Any, batch: Shape) -> list[Tensor] | None:
        """Tables of logits on the host that allow only the fallback. A bad one is refused.

        They are made only for an int that is a category of every group.
        """
        if type(fallback) is int:
            return self._int_fallback(fallback).certain_logits
        self.fallback_indices(fallback, batch)
        return None

    def _int_fallback(self, fallback: int) -> _IntFallback:
        known = self._last_fallback
        if known is not None and known.number == fallback:
            return known
        shape, tables = self.categories.index_shape(self.categories.sample_shape), None
        with torch.inference_mode(False):
            indices = self._fallback_indices(fallback, shape)
            if is_readable(indices) and not (indices < 0).any():
                logits = self.minus_infinity.expand(*indices.shape[:-1], self.width)
                tables = self.tables.spread(logits.scatter(-1, indices + self.groups().offsets, 0))
        known = self._last_fallback = _IntFallback(fallback, indices, tables)
        return known

    def _fallback_indices(self, fallback: Any, shape: Shape) -> Tensor:
        categories = self.categories
        zeros = torch.zeros(shape, dtype=torch.int64, device=categories.device)
        everywhere = zeros == 0
        value = categories.with_fallback(categories.values(zeros), everywhere, fallback)
        return self.indices(value)

    def values(self, indices: Tensor) -> Tensor:
        """The inverse of `indices`."""
        return self.categories.values(self.unflatten(indices))
