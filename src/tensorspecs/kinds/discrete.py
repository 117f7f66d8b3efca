"""What the categorical and one-hot kinds share: a stored mask, and counting."""

from abc import abstractmethod
from typing import Any, Self

import torch
from torch import Generator, Tensor
from torch.compiler import is_compiling

from tensorspecs.core.arrays import as_array, exactly, on_host
from tensorspecs.core.devices import HOST
from tensorspecs.core.dtypes import widen
from tensorspecs.core.errors import SpecError, refuse_any
from tensorspecs.core.leaf import Leaf
from tensorspecs.core.masks import as_mask, is_grouped
from tensorspecs.core.overrides import has_new_rules
from tensorspecs.core.params import Param
from tensorspecs.core.printing import kind_of
from tensorspecs.core.report import Fault
from tensorspecs.core.shapes import Shape, broadcast
from tensorspecs.core.tracing import is_readable
from tensorspecs.supports.categories import Categories
from tensorspecs.supports.counting import combinations, power_product
from tensorspecs.supports.masked import Masked
from tensorspecs.supports.one_hots import OneHots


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
        if isinstance(support, Masked):
            return support.categories
        return support

    @property
    def _mask_ndim(self) -> int:
        return len(self.shape) - self._event_dims + 1

    def _read_mask(self, mask: Any) -> Any:
        if is_grouped(mask):
            return self._unmasked_support(self.device).read_mask(mask)
        return mask

    def _require_value_shape(self, val: Tensor) -> None:
        """Refuse a last dim of another size, whose elements would be read as other categories."""
        if not self._event_dims or val.is_nested:
            return
        if self.shape[-1] not in (-1, *val.shape[-1:]):
            raise SpecError(
                f"the value has shape {tuple(val.shape)}, but the last dim of this "
                f"{kind_of(self)} has size {self.shape[-1]}"
            )

    def _without_own_rules(self) -> Self:
        """The spec with its edits applied, for a conversion to a built-in kind."""
        if has_new_rules(self):
            raise SpecError(
                f"this {kind_of(self)} has rules of its own, which a spec of another kind would "
                "drop; convert it by hand"
            )
        return self._up_to_date()

    # These hooks run only for a subclass. `Hooks` then puts in the caller's fallback.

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
        """Store a mask, which then applies to every call until it is replaced.

        A mask that changes at every step is better passed to each call as `mask=`.

        Args:
            mask: Bools, or zeros and ones, with a flag for each category in the last dim. It is
                copied. `None` removes the stored mask. A row may allow nothing, as long as it is
                only used with a `fallback`.

        Raises:
            SpecError: If the mask does not fit the spec's shape and categories.

        Example:
            >>> import tensorspecs as ts
            >>> spec = ts.Categorical(3)
            >>> spec.update_mask([False, True, False])
            >>> spec.rand((4,))
            tensor([1, 1, 1, 1])
        """
        edits, spec = self._edits, self
        if edits is not None and not is_compiling() and edits.are_pending():
            spec = edits.checked_copy(self, without="mask")
        if mask is not None:
            mask = Discrete.mask.fit(spec, as_mask(spec._read_mask(mask)))
            if spec._mask_tail()[-1] < 0:
                spec._make_support(HOST).check_width(mask.shape[-1])
        self._replace_mask(mask)

    def to_numpy(self, val: Any, safe: bool | None = None, *, copy: bool = True) -> Any:
        if safe:
            self.assert_is_in(val)
        x = exactly(on_host(val), self.dtype)  # a buffer may have held them in another dtype
        if safe is None:
            self._unmasked_support(HOST).refuse_others(x)
        return as_array(x, copy)

    def to_categorical(self, val: Tensor, safe: bool | None = None) -> Tensor:
        """Convert a sample to the numbers of its categories.

        Args:
            val: The sample, or a batch.
            safe: Check first that it is a member. Without this check, a vector that is not one-hot
                stands for its largest element.

        Returns:
            A sample of `to_categorical_spec()`. For a kind that is not one-hot, that is `val`.

        Example:
            >>> import tensorspecs as ts
            >>> ts.OneHot(3).to_categorical(torch.tensor([False, False, True]))
            tensor(2)
        """
        if safe:
            self.assert_is_in(val)
        return val

    def index(self, index: Tensor, tensor_to_index: Tensor) -> Tensor:
        if not isinstance(index, Tensor):
            raise SpecError(f"the index must be a sample, got a {type(index).__name__}")
        self._require_value_shape(index)
        categories = self._unmasked_support(index.device)
        if isinstance(categories, OneHots):
            categories.require_winners(index)
        elif is_readable(index):
            for fault in categories.faults(widen(exactly(index, self.dtype))):
                if fault.bad is not None:
                    refuse_any(fault.bad, "element{} of the index is not one of the categories")
        columns = torch.atleast_1d(categories.columns(index))
        batch = broadcast(tensor_to_index.shape[:-1], columns.shape[:-1])
        # Unlike `take_along_dim`, which wraps around, `gather` refuses a column that is not there.
        return tensor_to_index.expand(*batch, -1).gather(-1, columns.expand(*batch, -1))

    def cardinality(self) -> int:
        if has_new_rules(self):
            return len(Discrete.enumerate(self))
        return power_product(self._unmasked_support(HOST).independent_sizes().flatten().tolist())

    def enumerate(self, use_mask: bool = False) -> Tensor:
        support = self._up_to_date()._built_in_support(HOST)
        categories = self._unmasked_support(HOST)
        ranks = support.ranks if use_mask and isinstance(support, Masked) else None
        sizes = categories.independent_sizes()
        counts = sizes.flatten().tolist()
        if ranks is not None:
            counts = _allowed_per_group(ranks.count, sizes)
        total = self._check_enumerable(power_product(counts))
        shape = categories.index_shape(categories.sample_shape)
        indices = combinations(counts, HOST)
        indices = indices.view(total, *[1] * (len(shape) - sizes.ndim), *sizes.shape)
        indices = indices.expand(total, *shape)
        if ranks is not None:
            indices = ranks.nth(indices)
        return self._members_among(categories.values(indices.contiguous()).to(self.device))


def _allowed_per_group(allowed: Tensor, sizes: Tensor) -> list[int]:
    """How many categories each group of a value allows, which must be the same in all rows."""
    allowed = allowed.expand(broadcast(allowed.shape, sizes.shape))
    if not allowed.numel():
        return sizes.flatten().tolist()
    first = allowed[(0,) * (allowed.ndim - sizes.ndim)][tuple(map(slice, sizes.shape))]
    if (allowed != first).any():
        raise SpecError(
            "the rows of the mask allow different numbers of categories, so their values do "
            "not line up; enumerate one row at a time"
        )
    return first.flatten().tolist()
