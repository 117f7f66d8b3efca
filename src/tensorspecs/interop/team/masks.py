"""What each agent may do, as a mask of the team's action."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from tensorspecs.core.errors import Key, SpecError, errors_at_key
from tensorspecs.core.leaf import Leaf
from tensorspecs.core.masks import Within
from tensorspecs.core.spec import TensorSpec
from tensorspecs.interop.env_masks import Choices, action_leaves, choices_of, join_mask, split_mask
from tensorspecs.interop.forms import Array
from tensorspecs.interop.team.widest import bounds_of, corner
from tensorspecs.kinds.interval import Interval


class TeamMasks:
    """Makes masks from two parts, because a `Within` cannot be stored with a batch of rows.

    The flags of all discrete leaves lie side by side, in a row for each agent. The limits of the
    ranges never change, so they are looked up by agent.

    Args:
        spec: The team's action, on the host.
        own_specs: Each agent's.
        device: Where the limits are kept.

    Attributes:
        unmasked: For each agent, the flags of all its own categories. Padding has one flag set.
    """

    def __init__(self, spec: TensorSpec, own_specs: list[TensorSpec], device: torch.device) -> None:
        self._own_specs = own_specs
        self._choices = choices_of(spec)
        self._own_choices = [choices_of(own) for own in own_specs]
        self._columns: dict[Key, slice] = {}
        width = 0
        for key, choices in self._choices.items():
            self._columns[key] = slice(width, width + int(choices.counts.sum()))
            width = self._columns[key].stop
        #: For each agent and key, the column of each of the agent's own flags.
        self._own_columns = [
            {key: self._place(key, choices) for key, choices in own.items()}
            for own in self._own_choices
        ]
        self.unmasked = np.stack([self._all_flags(row, width) for row in range(len(own_specs))])

        self._limits: dict[Key, tuple[Tensor, Tensor]] = {}
        own_leaves = [action_leaves(own) for own in own_specs]
        for key, leaf in action_leaves(spec).items():
            column = [leaves.get(key) for leaves in own_leaves]
            if isinstance(leaf, Interval) and any(own != leaf for own in column):
                low, high = _limits_of(leaf, column)
                self._limits[key] = low.to(device), high.to(device)

    def _place(self, key: Key, own: Choices) -> Array:
        team, index = self._choices[key], corner(own.counts.shape)
        firsts = self._columns[key].start + team.offsets[index] + own.first - team.first[index]
        shifts = np.repeat(np.ravel(firsts - own.offsets), own.counts.ravel())
        return np.asarray(shifts + np.arange(len(shifts)))

    def _all_flags(self, row: int, width: int) -> Array:
        flags = np.zeros(width, bool)
        for key, choices in self._choices.items():
            is_padding = np.ones(choices.counts.shape, bool)
            if key in self._own_choices[row]:
                flags[self._own_columns[row][key]] = True
                is_padding[corner(self._own_choices[row][key].counts.shape)] = False
            flags[self._columns[key].start + np.asarray(choices.offsets)[is_padding]] = True
        return flags

    def flags_under(self, row: int, mask: Any) -> Array:
        """An agent's flags under a mask of its own action."""
        flags: Array = self.unmasked[row].copy()
        for key, share in split_mask(self._own_specs[row], mask).items():
            with errors_at_key(*key):
                if key not in self._own_choices[row]:
                    raise SpecError("a Team reads an agent's mask only for discrete actions")
                flags[self._own_columns[row][key]] = self._own_choices[row][key].read(share)
        return flags

    def mask_of(self, flags: Tensor, rows: Tensor) -> Any:
        """The mask for rows of flags, and the positions of the agents that they belong to."""
        shares: dict[Key, Any] = {}
        for key, columns in self._columns.items():
            shares[key] = self._choices[key].as_mask(flags[..., columns])
        for key, (low, high) in self._limits.items():
            shares[key] = Within(low.to(rows.device)[rows], high.to(rows.device)[rows])
        return join_mask(shares)


def _limits_of(leaf: Leaf, own_leaves: list[Leaf | None]) -> tuple[Tensor, Tensor]:
    """Each agent's own bounds, along a first dim. They meet in the padding, so it is certain."""
    least, most = bounds_of(leaf)
    blank = np.clip(np.zeros_like(least), least, most)
    low, high = np.stack([[blank] * len(own_leaves)] * 2)
    for row, own in enumerate(own_leaves):
        if own is not None:
            index = (row, *corner(own.shape))
            low[index], high[index] = bounds_of(own)
    return torch.from_numpy(low), torch.from_numpy(high)
