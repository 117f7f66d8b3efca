"""One of n categories, as a one-hot vector."""

import math
from operator import add
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from tensorspecs.core.arrays import as_array, as_tensor, exactly, fitted, on_host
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
        >>> import tensorspecs as ts
        >>> ts.OneHot(3).project(torch.tensor([0.1, 2.0, 0.5]), mask=[True, False, True])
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

    def encode(
        self, val: Any, *, ignore_device: bool = False, batch_dims: int = 0, copy: bool = True
    ) -> Tensor:
        """Convert the numbers of categories to one-hot vectors.

        Args:
            val: The categories. With `use_register`, any numbers or strings: each new one gets the
                next free position.
            ignore_device: Leave the result on the device of the data.
            batch_dims: How many batch dims the data has.
            copy: Has no effect, as the result is always new.

        Returns:
            One-hot vectors with the spec's shape, dtype and device.

        Raises:
            SpecError: If a value is not one of the categories, or the register is full.

        Example:
            >>> import tensorspecs as ts
            >>> ts.OneHot(3).encode(2)
            tensor([False, False,  True])
            >>> ts.OneHot(3, use_register=True).encode("left")
            tensor([ True, False, False])
        """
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
        if ignore_device:
            return codes
        return codes.to(spec.device)

    def to_numpy(self, val: Any, safe: bool | None = None, *, copy: bool = True) -> Any:
        """Convert one-hot vectors to their categories. This is the inverse of `encode`.

        Args:
            val: The sample, or a batch, on any device. Of scores, the highest wins.
            safe: Check first that it is a member.
            copy: Has no effect, as the result is always new.

        Returns:
            An array of categories, or a NumPy scalar for a single one. With `use_register`, the
            values that `encode` was given.

        Raises:
            SpecError: If a vector has no single highest element, as one of zeros has not.

        Example:
            >>> import tensorspecs as ts
            >>> ts.OneHot(3).to_numpy(torch.tensor([[False, False, True], [True, False, False]]))
            array([2, 0])
        """
        categories: Any = as_array(self.to_categorical(on_host(val), safe))
        if self.use_register:
            categories = register.decode(categories - np.squeeze(self._starts()), self.registered)
        return categories[()]

    def to_categorical(self, val: Tensor, safe: bool | None = None) -> Tensor:
        val = super().to_categorical(val, safe)
        self._require_value_shape(val)
        return self._unmasked_support(val.device).decode(val)  # type: ignore[no-any-return]

    def to_categorical_spec(self) -> Categorical:
        """Describe the categories by their numbers.

        Returns:
            The Categorical with the same categories, mask and start. A MultiOneHot gives a
            MultiCategorical.

        Example:
            >>> import tensorspecs as ts
            >>> ts.OneHot(3, shape=(8, 3)).to_categorical_spec()
            Categorical(n=3, shape=(8,), dtype=int64, device=cpu)
        """
        spec = self._without_own_rules()
        mask = spec._stored_mask
        return Categorical(spec.n, spec.shape[:-1], spec.device, mask=mask, start=spec.start)

    def to_one_hot(self, val: Tensor, safe: bool | None = None) -> Tensor:
        """Convert a sample to one-hot vectors, which it already is.

        Args:
            val: The sample, or a batch.
            safe: Check first that it is a member.

        Returns:
            `val` itself.

        Example:
            >>> import tensorspecs as ts
            >>> ts.OneHot(2).to_one_hot(torch.tensor([False, True]))
            tensor([False,  True])
        """
        if safe:
            self.assert_is_in(val)
        return val

    def to_one_hot_spec(self) -> Self:
        """Describe the categories as one-hot vectors, as this kind already does.

        Returns:
            The spec itself.

        Example:
            >>> import tensorspecs as ts
            >>> ts.OneHot(3).to_one_hot_spec()
            OneHot(shape=(3,), dtype=bool, device=cpu)
        """
        return self
