"""One of n categories, as its number."""

from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor

from tensorspecs.core.arrays import as_tensor, exactly
from tensorspecs.core.devices import DeviceLike
from tensorspecs.core.errors import SpecError
from tensorspecs.core.fields import Static
from tensorspecs.core.printing import kind_of
from tensorspecs.core.registry import built_in
from tensorspecs.core.shapes import Shape, ShapeLike
from tensorspecs.kinds.discrete import Discrete
from tensorspecs.kinds.spaces import CategoricalBox
from tensorspecs.supports.categories import check_capacity
from tensorspecs.supports.numbers import Numbers

if TYPE_CHECKING:
    from tensorspecs.kinds.one_hot import OneHot


class _Count(Static[int]):
    """The field `n`, which reads as the provisional count while it is -1."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name, self.slot = name, "_stored_n"

    def __get__(self, spec: Any, owner: type) -> int:  # type: ignore[override]
        if spec is None:
            return self  # type: ignore[return-value]
        if spec._effective_n < 0:
            raise SpecError("this Categorical has n=-1; call set_provisional_n(n) or pass a mask")
        return int(spec._effective_n)


@built_in
class Categorical(Discrete):
    """Each element is one of the `n` integers from `start` on.

    Args:
        n: The number of categories, or -1 for a pointer, which takes it from the mask or the
            params of each call, or from `set_provisional_n`.
        shape: By default `()`.
        device: Where samples are made.
        dtype: Any dtype that holds every category exactly.
        mask: The allowed categories, broadcasting to `(*shape, n)`.
        start: The first category.

    Example:
        >>> import tensorspecs as ts
        >>> ts.Categorical(3, start=10).rand(mask=[False, False, True])
        tensor(12)
    """

    n = _Count(int)
    start = Static(int, default=0)
    provisional_n = Static[int | None](int, default=None)
    _stored_n: int

    def __init__(
        self,
        n: int,
        shape: ShapeLike | None = None,
        device: DeviceLike | None = None,
        dtype: torch.dtype | None = torch.int64,
        mask: Any = None,
        start: int = 0,
    ) -> None:
        if type(n) is not int and as_tensor(n).numel() == 1:  # 3.0 and tensor([3]) will do
            n = int(exactly(as_tensor(n), torch.int64))
        super().__init__(() if shape is None else shape, device, dtype, n=n, mask=mask, start=start)

    def _validate(self) -> None:
        if self._stored_n < -1 or (self.provisional_n or 0) < 0:
            raise SpecError("n is a number of categories, or -1 while that is not known")
        count = self._effective_n
        if count < 0 and self._stored_mask is not None:
            count = self._stored_mask.shape[-1]
        check_capacity(kind_of(self), self.start, self.start + count - 1, self.dtype)

    @property
    def _effective_n(self) -> int:
        """The number of categories, or -1 if it is not known."""
        if self._stored_n < 0 and self.provisional_n is not None:
            return self.provisional_n
        return self._stored_n

    def _make_support(self, device: torch.device) -> Numbers:
        return Numbers(self, device, self._effective_n, self.start)

    def _mask_tail(self) -> Shape:
        return (self._effective_n,)

    def set_provisional_n(self, n: int | None) -> None:
        """Give a spec with `n=-1` its present number of categories, in place.

        Args:
            n: The number of categories until the next call, or `None` if it is not known.

        Example:
            >>> import tensorspecs as ts
            >>> spec = ts.Categorical(-1)
            >>> spec.set_provisional_n(3)
            >>> spec.enumerate()
            tensor([0, 1, 2])
        """
        trial = self._copy()
        trial.provisional_n = n
        self._become(trial._up_to_date())
        self._up_to_date()

    @property
    def space(self) -> CategoricalBox:
        return CategoricalBox(self._stored_n)

    @space.setter
    def space(self, box: CategoricalBox) -> None:
        self.n = box.n

    def to_numpy(self, val: Any, safe: bool | None = None, *, copy: bool = True) -> Any:
        return super().to_numpy(val, safe, copy=copy)[()]  # a NumPy scalar if there are no dims

    def to_categorical_spec(self) -> Self:
        """Describe the categories by their numbers, as this kind already does.

        Returns:
            The spec itself.

        Example:
            >>> import tensorspecs as ts
            >>> ts.Categorical(3).to_categorical_spec()
            Categorical(n=3, shape=(), dtype=int64, device=cpu)
        """
        return self

    def to_one_hot(self, val: Tensor, safe: bool | None = None) -> Tensor:
        """Convert a sample to one-hot vectors.

        Args:
            val: The sample, or a batch.
            safe: Check first that it is a member.

        Returns:
            A sample of `to_one_hot_spec()`: bools, with a new last dim of size `n`.

        Raises:
            SpecError: If an element is not one of the categories.

        Example:
            >>> import tensorspecs as ts
            >>> ts.Categorical(3).to_one_hot(torch.tensor(2))
            tensor([False, False,  True])
        """
        from tensorspecs.kinds.one_hot import OneHot

        if safe:
            self.assert_is_in(val)
        one_hot = OneHot(self.n, device=val.device, start=self.start)
        return one_hot._unmasked_support(val.device).encode(val)  # type: ignore[no-any-return]

    def to_one_hot_spec(self) -> "OneHot":
        """Describe the categories as one-hot vectors.

        Returns:
            The OneHot with the same categories, mask and start.

        Example:
            >>> import tensorspecs as ts
            >>> ts.Categorical(3, shape=(8,)).to_one_hot_spec()
            OneHot(shape=(8, 3), dtype=bool, device=cpu)
        """
        from tensorspecs.kinds.one_hot import OneHot

        spec = self._without_own_rules()
        shape = (*spec.shape, spec.n)
        return OneHot(spec.n, shape, spec.device, mask=spec._stored_mask, start=spec.start)
