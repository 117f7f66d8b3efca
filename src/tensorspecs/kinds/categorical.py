"""One of n categories, as its number."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Generator, Tensor

from tensorspecs.core.arrays import as_tensor, exactly
from tensorspecs.core.devices import DeviceLike
from tensorspecs.core.dtypes import WHOLE_RANGES
from tensorspecs.core.errors import SpecError
from tensorspecs.core.fields import Static
from tensorspecs.core.printing import kind_of
from tensorspecs.core.registry import built_in
from tensorspecs.core.report import Fault
from tensorspecs.core.shapes import Shape, ShapeLike
from tensorspecs.kinds import uniform
from tensorspecs.kinds.indexed import Indexed
from tensorspecs.kinds.masking import allows
from tensorspecs.kinds.ranges import check_capacity, range_test
from tensorspecs.kinds.spaces import CategoricalBox

if TYPE_CHECKING:
    from tensorspecs.kinds.one_hot import OneHot


class _Count(Static[int]):
    """The field `n`, which reads as the provisional count while it is -1."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name, self.slot = name, f"_{name}"

    def __get__(self, spec: Any, owner: type) -> int:  # type: ignore[override]
        if spec is None:
            return self  # type: ignore[return-value]
        n = spec._n if spec._n >= 0 else spec.provisional_n
        if n is None:
            raise SpecError("this Categorical has n=-1; call set_provisional_n(n) or pass a mask")
        return int(n)


@built_in
class Categorical(Indexed):
    """Each element is one of the `n` whole numbers from `start` on.

    Args:
        n: The number of categories, or -1 if it changes; see `set_provisional_n`.
        shape: By default `()`.
        device: Where samples are made.
        dtype: Any dtype that holds every category exactly.
        mask: The allowed categories, broadcasting to `(*shape, n)`.
        start: The first category.

    Example:
        >>> Categorical(3, start=10).rand(mask=[False, False, True])
        tensor(12)
    """

    n = _Count(int)
    start = Static(int, default=0)
    provisional_n = Static[int | None](int, default=None)
    _n: int

    def __init__(
        self,
        n: int,
        shape: ShapeLike | None = None,
        device: DeviceLike | None = None,
        dtype: torch.dtype | None = torch.int64,
        mask: Any = None,
        start: int = 0,
    ) -> None:
        whole = as_tensor(n) if type(n) is not int else None  # 3.0 and tensor([3]) will do
        n = n if whole is None or whole.numel() != 1 else int(exactly(whole, torch.int64))
        super().__init__(() if shape is None else shape, device, dtype, n=n, mask=mask, start=start)

    def _validate(self) -> None:
        if self._n < -1 or (self.provisional_n or 0) < 0:
            raise SpecError("n is a number of categories, or -1 while that is not known")
        count = self._mask_tail()[-1]
        count = self._mask.shape[-1] if count < 0 and self._mask is not None else count
        self._check_width(count)

    def _check_width(self, width: int) -> None:
        check_capacity(kind_of(self), self.start, self.start + width - 1, self.dtype)

    def set_provisional_n(self, n: int | None) -> None:
        """Give a spec with `n=-1` its number of categories for now."""
        trial = self._copy()
        trial.provisional_n = n
        self._become(trial._current())
        self._current()

    @property
    def space(self) -> CategoricalBox:
        return CategoricalBox(self._n)

    @space.setter
    def space(self, box: CategoricalBox) -> None:
        self.n = box.n

    def _mask_tail(self) -> Shape:
        return (self._n if self._n >= 0 or self.provisional_n is None else self.provisional_n,)

    def _group_sizes(self) -> list[int]:
        return [self.n]

    def _has_members(self) -> bool:
        return self._mask_tail()[-1] != 0

    def _ends(self, device: torch.device) -> tuple[int, int]:
        n = self._n if self._n >= 0 else self._mask_tail()[-1]
        return self.start, self.start + n - 1 if n >= 0 else int(WHOLE_RANGES[self.dtype][1])

    def _rand(self, size: Shape, generator: Generator | None) -> Tensor:
        n, start = self._n, self.start
        if n <= 0:
            if self.n == 0 and 0 not in size:
                raise self._no_categories()
            n = max(self.n, 1)
        return uniform.whole(start, start + n - 1, size, self.dtype, self.device, generator)

    def _shortcut(self) -> Callable[[Tensor], bool] | None:
        if self._n <= 0 or self.dtype.is_floating_point:
            return None
        start, mask = self.start, self._mask
        in_range = range_test(start, start + self._n - 1)
        if mask is None:
            return in_range
        if self.dtype is not torch.int64 or not mask.is_cpu:
            return None
        return lambda x: in_range(x) and bool(allows(mask, None, x - start if start else x).all())

    def _masked_faults(self, x: Tensor, mask: Tensor) -> list[Fault]:
        faults = super()._masked_faults(x, mask)
        if self._mask_tail()[-1] < 0:  # only the mask knows how many categories there are
            last = min(self.start + mask.shape[-1] - 1, self._ends(x.device)[1])
            faults.append(Fault(x > last, "is above {}", last))
        return faults

    def to_numpy(self, val: Any, safe: bool | None = None) -> Any:
        """The categories as an array, or as a NumPy scalar if there is one."""
        return super().to_numpy(val, safe)[()]

    def to_one_hot(self, val: Tensor, safe: bool | None = None) -> Tensor:
        """The categories as bool one-hots along a new last dim."""
        if safe:
            self.assert_is_in(val)
        return self.to_one_hot_spec()._codes(val)

    def to_one_hot_spec(self) -> "OneHot":
        """The OneHot of the same categories, mask and start."""
        from tensorspecs.kinds.one_hot import OneHot

        spec = self._current()
        shape = (*spec.shape, spec.n)
        return OneHot(spec.n, shape, spec.device, mask=spec._mask, start=spec.start)
