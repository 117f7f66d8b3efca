"""One of n categories, as a one-hot vector."""

import math
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from torch import Generator, Tensor

from tensorspecs.core.arrays import as_array, as_int64, as_tensor, exactly, fitted
from tensorspecs.core.devices import DeviceLike, is_readable
from tensorspecs.core.errors import CategoryError, SpecError, refuse_any
from tensorspecs.core.fields import Static
from tensorspecs.core.registry import built_in
from tensorspecs.core.report import Fault
from tensorspecs.core.shapes import Shape, ShapeLike, ending_in, ends_with, expands_to
from tensorspecs.kinds import masking, register, uniform
from tensorspecs.kinds.categorical import Categorical
from tensorspecs.kinds.discrete import Discrete
from tensorspecs.kinds.indexed import pick_columns
from tensorspecs.kinds.masking import Picks
from tensorspecs.kinds.ranges import check_capacity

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

    def _first(self, device: torch.device) -> Tensor | int:
        return int(self.start)

    def _index_shape(self, size: Shape) -> Shape:
        return size[:-1]

    def _values(self, index: Tensor) -> Tensor:
        groups = self._groups(index.device)
        return self._ones_at(index.unsqueeze(-1) if groups is None else index + groups.offsets)

    def _ones_at(self, columns: Tensor) -> Tensor:
        if columns.ndim == 1 and is_readable(columns):  # one value is quicker to write in NumPy
            flags = np.zeros(self.shape[-1], bool)
            flags.put(columns.tolist(), True)
            x = torch.from_numpy(flags)
            return x if self.dtype is torch.bool else x.to(self.dtype)
        work = _WORK.get(self.dtype, self.dtype)
        x = columns.new_zeros(size=(*columns.shape[:-1], self.n), dtype=work).scatter(
            -1, columns, 1
        )
        return x if work is self.dtype else x.to(self.dtype)

    def _codes(self, categories: Tensor) -> Tensor:
        """The one-hots of categories, which must be in range."""
        index = as_int64(categories) - self._first(categories.device)
        groups = self._groups(index.device)
        outside = (index < 0) | (index >= (self.n if groups is None else groups.sizes))
        try:
            refuse_any(outside, "element{} has no one-hot code")
        except SpecError:
            groups_ends = zip(self._starts(), self._group_sizes(), strict=True)
            ranges = ", ".join(f"{first} to {first + n - 1}" for first, n in groups_ends)
            value = categories.long()[outside][0].item()
            raise CategoryError(
                f"{value} has no one-hot code; the categories are {ranges}"
            ) from None
        return self._values(index)

    def _spread(self, per_group: Tensor) -> Tensor:
        """Each group's value at each of its columns."""
        groups = self._groups(per_group.device)
        return per_group[..., None] if groups is None else per_group[..., groups.owners(self.n)]

    def _fall_back(self, picks: Picks, fallback: Any) -> Tensor:
        assert picks.empty is not None
        x, device = self._values(picks.indices), picks.indices.device
        given = fallback if isinstance(fallback, int) else as_tensor(fallback)
        if isinstance(given, int) or not self._is_sample(given, picks.indices.shape):
            groups = self._groups(device)
            given = given if isinstance(given, int) else as_int64(given).to(device)
            column = torch.zeros_like(picks.indices) + given - self._first(device)
            column = column if groups is None else column + groups.offsets
            given = self._spread(column) == torch.arange(self.n, device=device)
        return torch.where(self._spread(picks.empty), given.to(device, torch.bool), x.bool()).to(
            self.dtype
        )

    def _is_sample(self, fallback: Tensor, indices: Shape) -> bool:
        """Whether a fallback is one-hots rather than categories. If both fit, its dtype tells."""
        one_hots, categories = fallback.shape[-1:] == (self.n,), expands_to(fallback.shape, indices)
        if not (one_hots or categories):
            raise SpecError(f"a fallback of shape {tuple(fallback.shape)} does not fit the sample")
        return one_hots and (not categories or fallback.dtype in (self.dtype, torch.bool))

    def _rand(self, size: Shape, generator: Generator | None) -> Tensor:
        n = self.shape[-1]
        if n == 0:
            if 0 not in size[:-1]:
                raise self._no_categories()
            return torch.zeros(size, dtype=self.dtype, device=self.device)
        return self._ones_at(
            uniform.whole(0, n - 1, (*size[:-1], 1), torch.int64, self.device, generator)
        )

    def _faults(self, x: Tensor) -> list[Fault]:
        groups, ones = self._groups(x.device), x == 1
        counts = ones.sum(-1, keepdim=True) if groups is None else masking.ranks(ones, groups).count
        bad = (counts != 1).any(-1) | ((x != 0) & ~ones).any(-1)
        return [Fault(bad, "is not one-hot")]

    def _masked_faults(self, x: Tensor, mask: Tensor) -> list[Fault]:
        return [*self._faults(x), Fault(((x == 1) & ~mask).any(-1), "is forbidden by the mask")]

    def _project(self, x: Tensor) -> Tensor:
        return self._values(self._nearest(x, None).indices)

    def _nearest(self, x: Tensor, mask: Tensor | None, stored: bool = False) -> Picks:
        if 0 in self._group_sizes():
            raise self._no_categories()
        return masking.best(x, mask, self._groups(x.device))

    def encode(self, val: Any, *, ignore_device: bool = False, batch_dims: int = 0) -> Tensor:
        """The one-hots of categories, or of raw values if the spec uses its register."""
        spec, known = self._current(), None
        shape = spec._index_shape(spec.shape)
        if spec.use_register:
            val, known = register.encode(val, spec.registered, spec._group_sizes(), spec._starts())
        x = as_tensor(val)
        batch_dims = batch_dims or spec._own_batch_dims(x)
        codes = spec._codes(exactly(fitted(x, shape, batch_dims), torch.int64))
        if known is not None:
            self.registered = known
        return codes if ignore_device else codes.to(spec.device)

    def _own_batch_dims(self, categories: Tensor) -> int:
        """More categories than one sample has can only be a batch."""
        own = self.shape[:-1]
        more = ends_with(categories.shape, own) and categories.numel() != abs(math.prod(own))
        return categories.ndim - len(own) if more else 0

    def to_numpy(self, val: Any, safe: bool | None = None) -> Any:
        """The categories, or the raw values if the spec uses its register."""
        spec = self._current()
        categories: Any = as_array(spec.to_categorical(val, safe))
        if spec.use_register:
            categories = register.decode(categories - np.squeeze(spec._starts()), spec.registered)
        return categories[()]

    def index(self, index: Tensor, tensor_to_index: Tensor) -> Tensor:
        if not isinstance(index, Tensor):
            raise SpecError(f"the index must be a one-hot tensor, got a {type(index).__name__}")
        groups = self._current()._groups(index.device)
        chosen = masking.best(index, None, groups).indices
        return pick_columns(
            tensor_to_index, chosen + groups.offsets if groups else chosen[..., None]
        )

    def to_categorical(self, val: Tensor, safe: bool | None = None) -> Tensor:
        """The categories for which one-hots stand, in int64."""
        if safe:
            self.assert_is_in(val)
        spec = self._current()
        return masking.best(val, None, spec._groups(val.device)).indices + spec._first(val.device)

    def to_categorical_spec(self) -> "Categorical | MultiCategorical":
        """The Categorical of the same categories, mask and start."""
        spec = self._current()
        return Categorical(spec.n, spec.shape[:-1], spec.device, mask=spec._mask, start=spec.start)

    def to_one_hot(self, val: Tensor, safe: bool | None = None) -> Tensor:
        """The value itself."""
        if safe:
            self.assert_is_in(val)
        return val

    def to_one_hot_spec(self) -> Self:
        """The spec itself."""
        return self


_WORK = {torch.uint16: torch.int32, torch.uint32: torch.int32}
