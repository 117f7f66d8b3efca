"""Groups of categories as tables with a line for each, so that one softmax serves many groups."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from tensorspecs.core.tracing import is_tracing

#: One table serves all groups if padding makes it at most this many times as large as they are,
#: or as lines of one vector register would be.
#: An accelerator pays more for the kernels of a further table, and less for padding.
_MOST_PADDING_ON_HOST, _MOST_PADDING = 1.5, 8
#: The host's softmax is several times slower for lines that do not fill a vector register.
_VECTOR_WIDTH = 8


class Tables:
    """Where the groups of a row lie in one or more tables. A line is padded to its table's width.

    A *packed* tensor has all tables, line after line, in its last dim. A single group is its own
    table, without a dim for the line.

    Args:
        shapes: The number of lines and the width of each table.
    """

    def __init__(self, shapes: list[tuple[int, int]]) -> None:
        self._shapes = shapes
        self.is_single = len(shapes) == 1 and shapes[0][0] == 1
        #: For each packed place, its column among the groups side by side; `None` if the same.
        #: Padding has the column behind the last.
        self._columns: Tensor | None = None
        #: The line of each group, counted through all tables; `None` if they are in order.
        self._lines: Tensor | None = None
        #: The packed place at which each group begins; `None` for a single group.
        self._starts: Tensor | None = None

    @classmethod
    def even(cls, count: int, size: int, device: torch.device) -> "Tables":
        """One table for groups of one size."""
        tables = Tables([(count, size)])
        if count != 1:
            tables._starts = torch.arange(count, device=device) * size
        return tables

    @classmethod
    def padded(cls, sizes: Tensor, most: int, width: int) -> "Tables":
        """One table for groups of any sizes, which are not read and so may be traced."""
        tables = Tables.even(len(sizes), most, sizes.device)
        tables._columns = _columns(sizes, sizes.cumsum(0) - sizes, most, width)
        return tables

    @classmethod
    def by_size(cls, sizes: Tensor, device: torch.device) -> "Tables":
        """Tables of groups of like sizes, given on the host. Padding stays in proportion."""
        # Under `torch.func.grad`, torch 2.7 has no `tolist`.
        listed = [int(size) for size in sizes] if is_tracing() else sizes.tolist()
        width, most = sum(listed), max(listed)
        allowance = _MOST_PADDING_ON_HOST if device.type == "cpu" else _MOST_PADDING
        if len(listed) * most <= allowance * max(width, len(listed) * _VECTOR_WIDTH):
            return Tables.padded(sizes.to(device), _line_width(most), width)
        # A table for the groups of up to 8 categories, one for those of up to 16, and so on.
        classes: dict[int, list[int]] = {}
        for group, size in enumerate(listed):
            classes.setdefault(max((size - 1).bit_length(), 3), []).append(group)
        offsets = sizes.cumsum(0) - sizes
        shapes, columns, order, line_widths = [], [], [], []
        for groups in classes.values():
            widest = _line_width(max(listed[group] for group in groups))
            shapes.append((len(groups), widest))
            columns.append(_columns(sizes[groups], offsets[groups], widest, width))
            order += groups
            line_widths += [widest] * len(groups)
        tables = Tables(shapes)
        lines, widths = sizes.new_tensor(order).argsort(), sizes.new_tensor(line_widths)
        tables._starts = (widths.cumsum(0) - widths)[lines].to(device)
        is_in_order = order == sorted(order)
        if not is_in_order:
            tables._lines = lines.to(device)
        if not is_in_order or sum(line_widths) != width:
            tables._columns = torch.cat(columns).to(device)
        return tables

    def spread(self, logits: Tensor) -> list[Tensor]:
        """The tables of logits that lie side by side, padded with `-inf`."""
        if self.is_single:
            return [logits]
        if self._columns is not None:
            logits = torch.nn.functional.pad(logits, (0, 1), value=-math.inf)
            logits = logits.index_select(-1, self._columns)
        parts: Sequence[Tensor] = [logits]
        if len(self._shapes) > 1:
            parts = logits.split_with_sizes([lines * width for lines, width in self._shapes], -1)
        batch = logits.shape[:-1]
        return [x.reshape(*batch, *shape) for x, shape in zip(parts, self._shapes, strict=True)]

    def pack(self, tables: list[Tensor]) -> Tensor:
        """The tables along one dim."""
        if self.is_single:
            return tables[0]
        if len(tables) == 1:
            return tables[0].flatten(-2)
        return torch.cat([table.flatten(-2) for table in tables], -1)

    def unpack(self, packed: Tensor, width: int) -> Tensor:
        """The groups of a packed tensor side by side, in `width` columns."""
        if self._columns is None:
            return packed
        spare = packed.new_zeros((*packed.shape[:-1], width + 1))
        return spare.scatter(-1, self._columns.expand(packed.shape), packed)[..., :width]

    def places(self, indices: Tensor) -> Tensor:
        """Where a packed tensor has the categories with these indices, one for each group."""
        if self._starts is None:
            return indices
        return indices + self._starts

    def by_group(self, results: list[Tensor]) -> Tensor:
        """Results along the last dim of each line, as one tensor of shape `(*batch, groups, n)`."""
        if self.is_single:
            return results[0].unsqueeze(-2)
        if len(results) == 1:
            return results[0]
        joined = torch.cat(results, -2)
        if self._lines is None:
            return joined
        return joined.index_select(-2, self._lines)


def _line_width(most: int) -> int:
    """How wide to make a padded table whose largest group has this size."""
    if _VECTOR_WIDTH // 2 <= most < _VECTOR_WIDTH:
        return _VECTOR_WIDTH
    return most


def _columns(sizes: Tensor, offsets: Tensor, most: int, padding: int) -> Tensor:
    """The column for each place of a table that is `most` wide."""
    steps = torch.arange(most, device=sizes.device)
    return torch.where(steps < sizes[:, None], offsets[:, None] + steps, padding).flatten()
