"""All that a leaf has worked out from its state. An edit replaces the object."""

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

    def without_mask(self) -> "Cache":
        """A cache for the same state with another mask."""
        cache = Cache()
        cache.unmasked = dict(self.unmasked)
        cache.params = {key: x for key, x in self.params.items() if key[0] != "mask"}
        return cache


#: The cache of every leaf that has not been used yet, so that copying a leaf makes none.
EMPTY = Cache()
