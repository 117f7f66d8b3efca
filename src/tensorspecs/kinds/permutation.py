"""Some of `n` items, in order."""

import itertools
import math
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Generator, Tensor

from tensorspecs.core.arrays import as_array, exactly, on_host
from tensorspecs.core.devices import HOST, DeviceLike
from tensorspecs.core.errors import SpecError
from tensorspecs.core.fields import Static
from tensorspecs.core.leaf import Leaf
from tensorspecs.core.masks import as_mask
from tensorspecs.core.overrides import has_new_rules
from tensorspecs.core.params import Param
from tensorspecs.core.registry import built_in
from tensorspecs.core.report import Fault
from tensorspecs.core.shapes import Shape, ShapeLike, ending_in
from tensorspecs.supports.categories import check_capacity
from tensorspecs.supports.numbers import Numbers
from tensorspecs.supports.orders import Orders


class Permutation(Leaf):
    """`k` different indices from 0 to `n - 1`, in order, such as a route or a ranking.

    Its features are the one-hots of the indices. Its distribution takes a logit for each item, and
    draws one item after another by a softmax over those that are left. `log_prob` is exact.
    So are the entropy and KL divergences up to `n=8`. For any `n`, `policy.given(action)` has
    quick, unbiased estimates of those two. Features, `project` and the distribution's scores work
    on `k * n` numbers for each value.

    Args:
        n: The number of items.
        k: How many of them a value has, by default all.
        shape: By default `(k,)`. Its last dim is `k`.
        device: Where samples are made.
        dtype: Any dtype that holds every index exactly.
        mask: The items that may be chosen, broadcasting to `(*shape[:-1], n)`. A row with fewer
            than `k` of them allows nothing.

    Example:
        >>> import tensorspecs as ts
        >>> podium = ts.Permutation(5, 3)
        >>> podium.project(torch.tensor([4, 0, 9]))
        tensor([3, 0, 4])
        >>> ts.distribution(podium, torch.arange(5.0), mask=[1, 1, 1, 0, 1]).mode
        tensor([4, 2, 1])
    """

    event_dims = 1
    n = Static(int)
    mask = Param[Tensor | None]("mask", tail=lambda spec: (spec.n,), default=None)

    def __init__(
        self,
        n: int,
        k: int | None = None,
        shape: ShapeLike | None = None,
        device: DeviceLike | None = None,
        dtype: torch.dtype | None = torch.int64,
        mask: Any = None,
    ) -> None:
        shape = ending_in(n if k is None else k, shape)
        super().__init__(shape, device, dtype or torch.int64, n=n, mask=mask)

    def _validate(self) -> None:
        if not 1 <= self.k <= self.n:
            raise SpecError(f"a Permutation needs 1 <= k <= n, got k={self.k} and n={self.n}")
        check_capacity("Permutation", 0, self.n - 1, self.dtype)

    @property
    def k(self) -> int:
        """How many items a value has."""
        return self.shape[-1]

    @property
    def domain(self) -> str:
        return "discrete"

    def _make_support(self, device: torch.device) -> Orders:
        return Orders(Numbers(self, device, self.n, 0), None)

    # These hooks run only for a subclass. `Hooks` then puts in the caller's fallback.

    def _rand(self, size: Shape, generator: Generator | None) -> Tensor:
        return self._built_in_support(self.device).draw(size, generator, fallback=0)

    def _faults(self, x: Tensor) -> list[Fault]:
        return self._make_support(x.device).faults(x)

    def _project(self, x: Tensor) -> Tensor:
        return self._built_in_support(x.device).nearest(x, fallback=0)

    def update_mask(self, mask: Any) -> None:
        """Store a mask, which then applies to every call until it is replaced.

        Args:
            mask: A flag for each item in the last dim. It is copied. `None` removes the mask.

        Example:
            >>> import tensorspecs as ts
            >>> spec = ts.Permutation(3, 2)
            >>> spec.update_mask([True, False, True])
            >>> spec.enumerate(use_mask=True).tolist()
            [[0, 2], [2, 0]]
        """
        if mask is not None:
            mask = Permutation.mask.fit(self._preview(), as_mask(mask))
        self._replace_mask(mask)

    def to_numpy(self, val: Any, safe: bool | None = None, *, copy: bool = True) -> NDArray[Any]:
        if safe:
            self.assert_is_in(val)
        x = exactly(on_host(val), self.dtype)  # a buffer may have held them in another dtype
        if safe is None:
            self._make_support(HOST).items.refuse_others(x)
        return as_array(x, copy)

    def cardinality(self) -> int:
        if has_new_rules(self):
            return len(self.enumerate())
        if self.k * math.log2(self.n) > 2**24:
            raise SpecError("the count has more than 2**24 bits; count a part of the spec instead")
        return math.perm(self._up_to_date().n, self.k)

    def enumerate(self, use_mask: bool = False) -> Tensor:
        mask = self._up_to_date()._param("mask", HOST) if use_mask else None
        counts = [self.n] if mask is None else mask.sum(-1).unique().tolist()
        if len(counts) > 1:
            raise SpecError(
                "the rows of the mask allow different numbers of items, so their values do not "
                "line up; enumerate one row at a time"
            )
        count = max(counts, default=self.n)
        total = self._check_enumerable(math.perm(count, self.k))
        orders = torch.tensor(list(itertools.permutations(range(count), self.k)), device=HOST)
        orders = orders.long().view(total, *[1] * (self.ndim - 1), self.k)
        orders = orders.expand(self._full_shape((total,)))
        if mask is not None:
            allowed_first = (~mask).argsort(dim=-1, stable=True)
            orders = allowed_first.expand(*orders.shape[:-1], -1).gather(-1, orders)
        return self._members_among(orders.contiguous().to(self.device, self.dtype))


# In files, the bare name belongs to the users who have registered a class of their own under it.
built_in(Permutation, "ts.Permutation")
