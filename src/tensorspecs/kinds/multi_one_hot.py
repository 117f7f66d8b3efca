"""The one-hot vectors of several groups, side by side."""

from typing import TYPE_CHECKING, Any

import torch
from numpy.typing import NDArray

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
    if len(set(starts)) > 1:
        return starts
    if starts:
        return starts[0]
    return 0


@built_in
class MultiOneHot(OneHot):
    """One category from each of several groups, as their one-hot vectors side by side.

    Args:
        nvec: The number of categories of each group.
        shape: By default `(sum(nvec),)`. Its last dim is `sum(nvec)`.
        device: Where samples are made.
        dtype: By default bool.
        use_register: Let `encode` give each new raw value the next free position in its group.
        mask: The allowed categories, broadcasting to the shape.
        start: The first category of all groups, or of each.

    Example:
        >>> import tensorspecs as ts
        >>> ts.MultiOneHot([2, 3]).encode([1, 0])
        tensor([False,  True,  True, False, False])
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
        if isinstance(self.start, int):
            return (self.start,) * len(self.nvec)
        return tuple(self.start)

    def _make_support(self, device: torch.device) -> OneHots:
        return OneHots(self, device, self.nvec, self.start, side_by_side=True)

    if TYPE_CHECKING:  # the inherited method, whose result is always an array for this kind

        def to_numpy(
            self, val: Any, safe: bool | None = None, *, copy: bool = True
        ) -> NDArray[Any]: ...

    # A MultiCategorical is a Categorical by `register`, which type checkers do not see.
    def to_categorical_spec(self) -> "MultiCategorical":  # type: ignore[override]
        from tensorspecs.kinds.multi_categorical import MultiCategorical

        spec = self._without_own_rules()
        shape, mask = (*spec.shape[:-1], len(spec.nvec)), spec._stored_mask
        return MultiCategorical(spec.nvec, shape, spec.device, mask=mask, start=spec.start)
