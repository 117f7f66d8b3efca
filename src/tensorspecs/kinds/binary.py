"""A vector of bits."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tensorspecs.core.devices import DeviceLike
from tensorspecs.core.errors import SpecError
from tensorspecs.core.fields import Static
from tensorspecs.core.leaf import Leaf
from tensorspecs.core.masks import pair_flags
from tensorspecs.core.registry import built_in
from tensorspecs.core.shapes import Shape, ShapeLike, as_shape
from tensorspecs.kinds.categorical import Categorical
from tensorspecs.supports.numbers import Bits


@built_in
class Binary(Categorical):
    """`n` zeros or ones: a Categorical of two categories whose last dim is one value.

    As in TorchRL, the attribute `n` is the number of categories, 2. The bits are `shape[-1]`.

    Args:
        n: The number of bits, by default the last dim of the shape.
        shape: By default `(n,)`. With `()`, a value is a single bit that has no dim.
        device: Where samples are made.
        dtype: By default int8.

    Example:
        >>> import tensorspecs as ts
        >>> ts.Binary(3).project(torch.tensor([0.2, 0.9, 5.0]))
        tensor([0, 1, 1], dtype=torch.int8)
    """

    #: Whether a value is a single bit, so that every dim is a batch dim.
    scalar = Static(bool, default=False, compare=False)
    #: Whether the bits were given as a shape, as Gymnasium tells `[8]` from `8`.
    n_is_shape = Static(bool, default=False, compare=False)

    # These follow from the kind, so they are no part of its state and cannot be assigned.
    n: Any = property(lambda self: 2, doc="The number of categories of each bit, which is 2.")
    start: Any = property(lambda self: 0, doc="The first category, which is 0.")
    provisional_n: Any = property(lambda self: None, doc="Always `None`, as `n` is fixed.")
    _stored_n = 2

    def __init__(
        self,
        n: int | None = None,
        shape: ShapeLike | None = None,
        device: DeviceLike | None = None,
        dtype: torch.dtype | None = torch.int8,
    ) -> None:
        if n is None and shape is None:
            raise TypeError("a Binary needs n or a shape")
        shape = as_shape(n if shape is None else shape)
        if n is not None and n != (shape[-1] if shape else 0):
            raise SpecError(f"the last dim of the shape {tuple(shape)} must be n={n}")
        Leaf.__init__(self, shape, device, dtype, scalar=not shape)

    @property
    def _event_dims(self) -> int:
        if self.scalar or not self.shape:
            return 0
        return 1

    def _mask_tail(self) -> Shape:
        if self._event_dims:
            return (self.shape[-1], 2)
        return (2,)

    @property
    def _mask_ndim(self) -> int:
        return len(self.shape) + 1

    def _read_mask(self, mask: Any) -> Tensor:
        return pair_flags(mask, self._mask_shape)

    def _make_support(self, device: torch.device) -> Bits:
        return Bits(self, device, 2, 0)

    def to_numpy(self, val: Any, safe: bool | None = None, *, copy: bool = True) -> NDArray[Any]:
        return np.asarray(super().to_numpy(val, safe, copy=copy))
