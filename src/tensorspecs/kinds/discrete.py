"""What the categorical and one-hot kinds share: a stored mask, and counting."""

import math
from abc import abstractmethod
from typing import Any

import torch
from torch import Generator, Tensor
from torch.compiler import is_compiling

from tensorspecs.core.arrays import exactly
from tensorspecs.core.devices import HOST
from tensorspecs.core.errors import SpecError
from tensorspecs.core.leaf import Leaf
from tensorspecs.core.masks import as_mask, is_grouped
from tensorspecs.core.overrides import has_new_rules
from tensorspecs.core.params import Param
from tensorspecs.core.report import Fault
from tensorspecs.core.shapes import Shape
from tensorspecs.supports.categories import Categories
from tensorspecs.supports.counting import combinations, power_product
from tensorspecs.supports.masked import Masked


class Discrete(Leaf):
    """A leaf whose support is `Categories`, under a mask if it has one."""

    mask = Param[Tensor | None]("mask", tail=lambda spec: spec._mask_tail(), default=None)

    @abstractmethod
    def _make_support(self, device: torch.device) -> Categories: ...

    @abstractmethod
    def _mask_tail(self) -> Shape:
        """The mask's dims behind the batch dims. The last is the number of categories in all."""

    def _unmasked_support(self, device: torch.device) -> Any:
        """The support without the mask."""
        support = self._up_to_date()._built_in_support(device)
        return support.categories if isinstance(support, Masked) else support

    def _read_mask(self, mask: Any) -> Any:
        return self._unmasked_support(self.device).read_mask(mask) if is_grouped(mask) else mask

    # These run only for a subclass, whose real fallback is put in afterwards.

    def _rand(self, size: Shape, generator: Generator | None) -> Tensor:
        return self._built_in_support(self.device).draw(size, generator, fallback=0)

    def _faults(self, x: Tensor) -> list[Fault]:
        return self._unmasked_support(x.device).faults(x)  # type: ignore[no-any-return]

    def _project(self, x: Tensor) -> Tensor:
        return self._built_in_support(x.device).nearest(x, fallback=0)

    @property
    def domain(self) -> str:
        return "discrete"

    def update_mask(self, mask: Any) -> None:
        """Store a copy of the mask, or remove the stored one with `None`.

        A mask is bools, or zeros and ones, with one flag per category in its last dim. A row may
        allow nothing, as long as it is only used with a `fallback`.
        """
        edits, spec = self._edits, self
        if edits is not None and not is_compiling() and edits.are_pending():
            spec = edits.checked_copy(self, without="mask")
        if mask is not None:
            mask = Discrete.mask.fit(spec, as_mask(spec._read_mask(mask)))
            if spec._mask_tail()[-1] < 0:
                spec._make_support(HOST).check_width(mask.shape[-1])
        self._replace_mask(mask)

    def to_numpy(self, val: Any, safe: bool | None = None) -> Any:
        """The categories in the spec's dtype, even if a buffer has held them in another."""
        if not safe and isinstance(val, Tensor) and val.dtype is not self.dtype:
            val = exactly(val, self.dtype)
        return super().to_numpy(val, safe)

    def to_categorical(self, val: Tensor, safe: bool | None = None) -> Tensor:
        """The value as the numbers of its categories. With `safe`, a non-member raises."""
        if safe:
            self.assert_is_in(val)
        return val

    def index(self, index: Tensor, tensor_to_index: Tensor) -> Tensor:
        if not isinstance(index, Tensor):
            raise SpecError(f"the index must be a sample, got a {type(index).__name__}")
        columns = self._unmasked_support(index.device).columns(index)
        ndim = max(tensor_to_index.ndim, columns.ndim)
        table, columns = (x[(None,) * (ndim - x.ndim)] for x in (tensor_to_index, columns))
        return table.take_along_dim(columns, -1)

    def cardinality(self) -> int:
        if has_new_rules(self):
            return len(Discrete.enumerate(self))
        return power_product(self._unmasked_support(HOST).independent_sizes().flatten().tolist())

    def enumerate(self, use_mask: bool = False) -> Tensor:
        support = self._up_to_date()._built_in_support(HOST)
        categories = self._unmasked_support(HOST)
        ranks = support.ranks if use_mask and isinstance(support, Masked) else None
        sizes = categories.independent_sizes()
        counts = sizes.flatten().tolist() if ranks is None else _common(ranks.count, sizes)
        total = self._check_enumerable(power_product(counts))
        shape = categories.index_shape(categories.sample_shape)
        indices = combinations(counts, HOST)
        indices = indices.view(total, *[1] * (len(shape) - sizes.ndim), *sizes.shape)
        indices = indices.expand(total, *shape)
        if ranks is not None:
            indices = ranks.nth(indices)
        return self._members_among(categories.values(indices.contiguous()).to(self.device))


def _common(allowed: Tensor, sizes: Tensor) -> list[int]:
    """How many categories each group of a value allows, which must be the same in all rows."""
    groups = sizes.numel()
    if groups > 1:
        allowed = allowed.expand(*allowed.shape[:-1], groups)
    rows = allowed.reshape(math.prod(allowed.shape) // groups, groups).unique(dim=0)
    if len(rows) > 1:
        raise SpecError(
            "the rows of the mask allow different numbers of categories, so their values do "
            "not line up; enumerate one row at a time"
        )
    return rows[0].tolist() if len(rows) else sizes.flatten().tolist()
