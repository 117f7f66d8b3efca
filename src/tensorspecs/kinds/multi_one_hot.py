"""The one-hot vectors of several groups, side by side."""

from typing import TYPE_CHECKING, Any

import torch

from tensorspecs.core.devices import DeviceLike
from tensorspecs.core.fields import Static
from tensorspecs.core.leaf import Leaf
from tensorspecs.core.registry import built_in
from tensorspecs.core.shapes import Shape, ShapeLike, as_sizes, ending_in
from tensorspecs.kinds import register
from tensorspecs.kinds.one_hot import OneHot
from tensorspecs.kinds.spaces import BoxList
from tensorspecs.supports.one_hots import OneHots

if TYPE_CHECKING:
    from tensorspecs.kinds.multi_categorical import MultiCategorical


def _as_starts(start: Any) -> int | Shape:
    """One int if all groups start alike."""
    starts = as_sizes(start)
    return starts if len(set(starts)) > 1 else next(iter(starts), 0)


@built_in
class MultiOneHot(OneHot):
    """One category from each group, as a last dim that holds the groups' one-hots in a row.

    Args:
        nvec: The number of categories of each group.
        shape: By default `(sum(nvec),)`. Its last dim is `sum(nvec)`.
        device: Where samples are made.
        dtype: By default bool.
        use_register: Let `encode` give each new raw value the next free code of its group.
        mask: The allowed categories, broadcasting to the shape.
        start: The first category of all groups, or of each.
    """

    nvec = Static(as_sizes)
    start: Any = Static(_as_starts, default=0)

    def __init__(
        self,
        nvec: Any,
        shape: ShapeLike | None = None,
        device: DeviceLike | None = None,
        dtype: torch.dtype | None = torch.bool,
        use_register: bool = False,
        mask: Any = None,
        start: Any = 0,
    ) -> None:
        shape = ending_in(sum(as_sizes(nvec)), shape)
        fields = {"nvec": nvec, "use_register": use_register, "mask": mask, "start": start}
        Leaf.__init__(self, shape, device, dtype, **fields)

    @property
    def space(self) -> BoxList:
        return BoxList(register.boxes(self.registered, self.nvec))

    def _group_sizes(self) -> list[int]:
        return list(self.nvec)

    def _starts(self) -> Shape:
        return (self.start,) * len(self.nvec) if isinstance(self.start, int) else self.start

    def _make_support(self, device: torch.device) -> OneHots:
        return OneHots(self, device, self.nvec, self.start, side_by_side=True)

    def to_categorical_spec(self) -> "MultiCategorical":
        """The MultiCategorical of the same groups, mask and start."""
        from tensorspecs.kinds.multi_categorical import MultiCategorical

        spec = self._up_to_date()
        shape, mask = (*spec.shape[:-1], len(spec.nvec)), spec._stored_mask
        return MultiCategorical(spec.nvec, shape, spec.device, mask=mask, start=spec.start)
