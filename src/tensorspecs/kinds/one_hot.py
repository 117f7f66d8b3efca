"""One of n categories, as a one-hot vector."""

import math
from operator import add
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from torch import Tensor

from tensorspecs.core.arrays import as_array, as_tensor, exactly, fitted
from tensorspecs.core.devices import DeviceLike
from tensorspecs.core.errors import SpecError
from tensorspecs.core.fields import Static
from tensorspecs.core.registry import built_in
from tensorspecs.core.shapes import Shape, ShapeLike, ending_in, ends_with
from tensorspecs.kinds import register
from tensorspecs.kinds.categorical import Categorical
from tensorspecs.kinds.discrete import Discrete
from tensorspecs.supports.categories import check_capacity
from tensorspecs.supports.one_hots import OneHots

if TYPE_CHECKING:
    from tensorspecs.kinds.multi_categorical import MultiCategorical


@built_in
class OneHot(Discrete):
    """One of `n` categories, as a last dim that holds a single one among zeros.

    Args:
        n: The number of categories.
        shape: By default `(n,)`. Its last dim is `n`.
        device: Where samples are made.
        dtype: By default bool.
        use_register: Let `encode` give each new raw value the next free code.
        mask: The allowed categories, broadcasting to the shape.
        start: The category for which the first position stands.

    Example:
        >>> OneHot(3).project(torch.tensor([0.1, 2.0, 0.5]), mask=[True, False, True])
        tensor([False, False,  True])
    """

    event_dims = 1
    start = Static(int, default=0)
    use_register = Static(bool, default=False)
    #: For each group, the raw values that have a code, in the order of their codes.
    registered = Static(register.read, default=())
    _register_tables: Any = None
    _transient = (*Discrete._transient, "_register_tables")

    def __init__(
        self,
        n: int,
        shape: ShapeLike | None = None,
        device: DeviceLike | None = None,
        dtype: torch.dtype | None = torch.bool,
        use_register: bool = False,
        mask: Any = None,
        start: int = 0,
    ) -> None:
        shape = ending_in(n, shape)
        super().__init__(shape, device, dtype, use_register=use_register, mask=mask, start=start)

    def _validate(self) -> None:
        sizes = self._group_sizes()
        if min(sizes, default=0) < 0 or sum(sizes) != self.shape[-1]:
            raise SpecError(f"the last dim of {tuple(self.shape)} cannot hold {sizes} categories")
        if len(self._starts()) != len(sizes):
            raise SpecError(f"start has {len(self._starts())} values for {len(sizes)} groups")
        for first, n in zip(self._starts(), sizes, strict=True):
            check_capacity("OneHot", first, first + n - 1, torch.int64)
        register.check(self.registered, sizes)

    @property
    def n(self) -> int:
        """The number of categories, in all groups together."""
        return self.shape[-1]

    @property
    def space(self) -> Any:
        return register.boxes(self.registered, self._group_sizes())[0]

    def _mask_tail(self) -> Shape:
        return (self.shape[-1],)

    def _group_sizes(self) -> list[int]:
        return [self.shape[-1]]

    def _starts(self) -> Shape:
        return (self.start,)

    def _make_support(self, device: torch.device) -> OneHots:
        return OneHots(self, device, self.shape[-1], self.start)

    def encode(self, val: Any, *, ignore_device: bool = False, batch_dims: int = 0) -> Tensor:
        """The one-hots of categories, or of raw values if the spec uses its register."""
        spec, added = self._up_to_date(), None
        if spec.use_register:
            sizes, starts = spec._group_sizes(), spec._starts()
            tables = register.lookup_tables(spec.registered, len(sizes), spec._register_tables)
            val, added = register.encode(val, tables, sizes, starts)
        x = as_tensor(val)
        one_hots = spec._unmasked_support(x.device)
        shape = one_hots.index_shape(spec.shape)
        is_batch = ends_with(x.shape, shape) and x.numel() != abs(math.prod(shape))
        if is_batch and not (batch_dims or one_hots.side_by_side):
            batch_dims = x.ndim - len(shape)
        codes: Tensor = one_hots.encode(exactly(fitted(x, shape, batch_dims), torch.int64))
        if added is not None:
            # An assignment would check all the values again, at every call.
            registered = spec.registered or ((),) * len(added)
            registered = tuple(map(add, registered, added))
            self.__dict__.update(registered=registered, _register_tables=(registered, tables))
        return codes if ignore_device else codes.to(spec.device)

    def to_numpy(self, val: Any, safe: bool | None = None) -> Any:
        """The categories, or the raw values if the spec uses its register."""
        categories: Any = as_array(self.to_categorical(val, safe))
        if self.use_register:
            categories = register.decode(categories - np.squeeze(self._starts()), self.registered)
        return categories[()]

    def to_categorical(self, val: Tensor, safe: bool | None = None) -> Tensor:
        val = super().to_categorical(val, safe)
        return self._unmasked_support(val.device).decode(val)  # type: ignore[no-any-return]

    def to_categorical_spec(self) -> "Categorical | MultiCategorical":
        """The Categorical of the same categories, mask and start."""
        spec = self._up_to_date()
        mask = spec._stored_mask
        return Categorical(spec.n, spec.shape[:-1], spec.device, mask=mask, start=spec.start)

    def to_one_hot(self, val: Tensor, safe: bool | None = None) -> Tensor:
        """The value itself."""
        if safe:
            self.assert_is_in(val)
        return val

    def to_one_hot_spec(self) -> Self:
        """The spec itself."""
        return self
