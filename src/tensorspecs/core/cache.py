"""All that a leaf has worked out from its state. An edit replaces the object."""

from typing import Any

import torch
from torch import Tensor

from tensorspecs.core.support import Support


class Cache:
    """Supports and copies of parameters, by device. None was made under a tracer."""

    def __init__(self) -> None:
        self.supports: dict[torch.device, Support] = {}
        #: Those with a stored mask on an accelerator.
        self.masked: dict[torch.device, Support] = {}
        #: The supports before the stored mask is applied, which outlive a new mask.
        self.unmasked: dict[torch.device, Support] = {}
        self.params: dict[tuple[str, torch.device], Tensor] = {}
        #: The joined leaves of the bundles that begin with this leaf, by their other members.
        self.joined: dict[Any, Any] = {}

    def renewed(self) -> "Cache":
        """A new object with the same contents, by which a tree's plan sees that edits may wait."""
        cache = Cache()
        if self is not EMPTY:
            vars(cache).update(vars(self))
        return cache

    def without_mask(self) -> "Cache":
        """A cache for the same state with another mask."""
        cache = Cache()
        cache.unmasked = dict(self.unmasked)
        cache.params = {key: x for key, x in self.params.items() if key[0] != "mask"}
        return cache


#: The cache of every leaf that has not been used yet, so that copying a leaf makes none.
EMPTY = Cache()
