"""The categories in one row of features or params, as a table with a line for each group.

Features, logits and masks hold the groups side by side in one dim. Groups that are smaller than the
largest are padded in the table, so that one operation serves all of them.
"""

import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from tensorspecs.core.errors import SpecError
from tensorspecs.core.shapes import Shape, expands_to
from tensorspecs.supports.masking import Groups

if TYPE_CHECKING:
    from tensorspecs.supports.categories import Categories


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

    def groups(self) -> Groups:
        """Where the groups lie when they are side by side."""
        sizes = self.categories.sizes_in(self.shape)
        return Groups.of(sizes.reshape(self.count))

    def spread(self, flat: Tensor, fill: float) -> Tensor:
        """The table of groups that lie side by side."""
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
        batch, categories = flat.shape[:-1], self.categories
        full = (*batch, *categories.mask_shape[len(categories.shape) - len(self.row) :])
        if not expands_to(mask.shape, full):
            raise SpecError(f"the mask has shape {tuple(mask.shape)}, but this call needs {full}")
        return self.spread(mask.expand(full).reshape(*batch, self.width), 0)

    def unflatten(self, per_group: Tensor) -> Tensor:
        """Something of each group, arranged as the groups are in a row."""
        return per_group.reshape((*per_group.shape[:-1], *self.shape))

    def indices(self, x: Tensor) -> Tensor:
        """For each group of a value, the index of its category, or -1 if it has none."""
        return self.categories.indices(x, self)

    def values(self, indices: Tensor) -> Tensor:
        """The inverse of `indices`."""
        return self.categories.values(self.unflatten(indices))
