"""What the networks for all kinds of spec have in common."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tensorspecs.core.errors import Key
from tensorspecs.core.shapes import align


class Context(NamedTuple):
    """The place of a value in one call of an encoder."""

    #: The dtype and the device of the weights.
    dtype: torch.dtype
    device: torch.device
    #: Collects the embeddings of items, by the key of their Sequence or Graph.
    items: dict[Key, Tensor]
    key: Key = ()
    #: Flags for the value's leading dims that are false in padding; `None` if there is none.
    live: Tensor | None = None

    def at(self, name: str, live: Tensor | None = None) -> "Context":
        """That of an entry, of which only the slots that are `live` count."""
        if live is None:
            live = self.live
        elif self.live is not None:
            live = live & align(self.live, live.ndim)
        return Context(self.dtype, self.device, self.items, (*self.key, name), live)

    def cleared(self, x: Tensor) -> Tensor:
        """Zeros in place of padding, which may hold NaN and must not reach any gradient."""
        return x if self.live is None else torch.where(align(self.live, x.ndim), x, 0)


class Part(nn.Module):
    """Turns a value into `(*batch, width)` floats.

    A part holds no spec. Each call brings it the codec, so that it follows the model's casts.
    """

    width: int


class Block(Part):
    """A part, followed by two layers."""

    def __init__(self, part: Part, width: int) -> None:
        super().__init__()
        self.part, self.width = part, width
        self.first, self.second = nn.Linear(part.width, width), nn.Linear(width, width)

    def forward(self, codec: Any, value: Any, context: Context) -> Tensor:
        return torch.tanh(self.second(self.first(self.part(codec, value, context)).tanh()))


def pooled(items: Tensor, live: Tensor) -> Tensor:
    """The maximum and the mean of the live items, and their number: `2 * width + 1` features.

    Args:
        items: Of shape `(*batch, slots, width)`. None is negative, and padding is zero.
        live: Of shape `(*batch, slots)`.
    """
    count = live.sum(-1, keepdim=True)
    mean = items.sum(-2, dtype=torch.promote_types(items.dtype, torch.float32)) / count.clamp(min=1)
    most = items.amax(-2) if items.shape[-2] else mean
    return torch.cat([x.to(items.dtype) for x in (most, mean, count.float().log1p())], -1)
