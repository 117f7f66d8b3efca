"""What the categorical and one-hot kinds share: a sample is an index into each of its groups."""

import math
from abc import abstractmethod
from typing import Any

import torch
from torch import Generator, Tensor
from torch.compiler import is_compiling

from tensorspecs.core.devices import HOST
from tensorspecs.core.errors import SpecError, refuse_any
from tensorspecs.core.leaf import Leaf
from tensorspecs.core.params import Param, as_mask
from tensorspecs.core.printing import kind_of
from tensorspecs.core.report import Fault
from tensorspecs.core.shapes import Shape, ShapeLike, concrete, expands_to
from tensorspecs.kinds import masking
from tensorspecs.kinds.masking import Groups, Picks, Ranks
from tensorspecs.kinds.ranges import combinations, power_product

EMPTY_ROW = "mask row{} allows nothing; pass fallback= for such rows"


class Discrete(Leaf):
    """A choice of one category in each of one or more groups, under an optional mask."""

    mask = Param[Tensor | None]("mask", tail=lambda spec: spec._mask_tail(), default=None)
    _mask: Tensor | None

    # What a kind writes

    @abstractmethod
    def _mask_tail(self) -> Shape:
        """The mask's dims behind the batch dims. The last is the number of categories in all."""

    @abstractmethod
    def _group_sizes(self) -> list[int]:
        """The number of categories in each group."""

    def _groups(self, device: torch.device) -> Groups | None:
        """The layout of the groups, or `None` for one group that has no dim of its own."""
        return None

    def _index_shape(self, size: Shape) -> Shape:
        """The shape of the indices of a sample of shape `size`."""
        return size

    @abstractmethod
    def _values(self, index: Tensor) -> Tensor:
        """The sample that stands for indices."""

    @abstractmethod
    def _fall_back(self, picks: Picks, fallback: Any) -> Tensor:
        """`_values`, with the fallback where nothing is allowed."""

    @abstractmethod
    def _masked_faults(self, x: Tensor, mask: Tensor) -> list[Fault]:
        """`_faults`, and where the mask forbids the value."""

    @abstractmethod
    def _nearest(self, x: Tensor, mask: Tensor, stored: bool) -> Picks:
        """`_project` under a mask, which may be just the stored one."""

    @property
    def domain(self) -> str:
        return "discrete"

    # Masks

    def update_mask(self, mask: Any) -> None:
        """Store a copy of the mask, or remove the stored one with `None`.

        A mask is bools, or zeros and ones, with one flag per category in its last dim. A row may
        allow nothing, as long as it is only used with a `fallback`.
        """
        edits, spec = self._edits, self
        if edits is not None and not is_compiling() and edits.pending():
            spec = self._with_edits(edits, without="mask")
        if mask is not None:
            mask = _MASK.fit(spec, as_mask(mask))
            spec._check_width(mask.shape[-1])
        self._keep("mask", mask)

    def _check_width(self, width: int) -> None:
        """Refuse a number of categories that only a mask has told."""

    @property
    def _mask_ndim(self) -> int:
        return len(_MASK.shape(self))

    def _allowed(self, mask: Any, device: torch.device) -> Tensor:
        """The mask of a call, ANDed with the stored one."""
        if mask is None:
            return self._param("mask", device)
        flags, full = as_mask(mask), _MASK.shape(self)
        given = flags.shape
        if given[-len(full) :] != full and not _mask_fits(given, full):
            raise SpecError(
                f"the mask has shape {tuple(given)}, but this {kind_of(self)} needs {tuple(full)} "
                "behind any leading dims, with one flag per category in the last dim"
            )
        if full[-1] == -1:
            self._check_width(given[-1])
            if self._mask is not None and self._mask.shape[-1] != given[-1]:
                raise SpecError(
                    f"the mask has {given[-1]} flags, but the stored one has {self._mask.shape[-1]}"
                )
        flags = flags if flags.device == device else flags.to(device)
        return flags if self._mask is None else flags & self._param("mask", device)

    def _ranks(self, mask: Any, device: torch.device) -> Ranks:
        """The search structure of `_allowed`. That of the stored mask alone is kept."""
        if mask is None:
            return self._derived(_stored_ranks, device, "mask")
        return masking.ranks(self._allowed(mask, device), self._groups(device))

    def _finish(self, picks: Picks, fallback: Any) -> Tensor:
        if picks.empty is not None and picks.indices.numel():
            if fallback is not None:
                return self._fall_back(picks, fallback)
            refuse_any(picks.empty, EMPTY_ROW)
        return self._values(picks.indices)

    def _rows_differ(self, x: Tensor, mask: Tensor) -> str | None:
        rows = self._index_shape(x.shape)
        rows = rows if self._groups(x.device) is None else rows[:-1]
        if expands_to(mask.shape[:-1], rows):
            return None
        return (
            f"has shape {tuple(x.shape)}, which does not suit a mask of shape {tuple(mask.shape)}"
        )

    # Values

    def rand(
        self,
        shape: ShapeLike | None = None,
        mask: Any = None,
        generator: Generator | None = None,
        fallback: Any = None,
    ) -> Tensor:
        spec = self if self._edits is None else self._current()
        if mask is None and spec._mask is None:
            return spec._rand(spec._size(shape), generator)
        picks = spec._ranks(mask, spec.device).draw(spec._index_shape(spec._size(shape)), generator)
        return spec._finish(picks, fallback)

    def _rules(self, x: Tensor, mask: Any, strict: bool) -> list[Fault]:
        if mask is None and self._mask is None:
            return list(self._faults(x))
        allowed = self._allowed(mask, x.device)
        if misfit := self._rows_differ(x, allowed):
            return [Fault(None, misfit)]
        return self._masked_faults(x, allowed) if allowed.shape[-1] else list(self._faults(x))

    def _project_masked(self, x: Tensor, mask: Any, fallback: Any) -> Tensor:
        if mask is None and self._mask is None:
            return self._project(x)
        allowed = self._allowed(mask, x.device)
        if misfit := self._rows_differ(x, allowed):
            raise SpecError(f"the value {misfit}")
        return self._finish(self._nearest(x, allowed, stored=mask is None), fallback)

    def _no_categories(self) -> SpecError:
        return SpecError(f"this {kind_of(self)} has a group of no categories, and so no member")

    # Counting

    def cardinality(self) -> int:
        return power_product(self._current()._group_sizes())

    def enumerate(self, use_mask: bool = False) -> Tensor:
        spec = self._current()
        shape, groups = spec._index_shape(concrete(spec.shape)), spec._groups(HOST)
        masked = use_mask and spec._mask is not None
        ranks = spec._ranks(None, HOST) if masked else None
        sizes = spec._group_sizes() if ranks is None else spec._allowed_counts(ranks.count)
        count = spec._check_enumerable(power_product(sizes))
        index = combinations(sizes, HOST)
        own = () if groups is None and len(sizes) == 1 else (len(sizes),)
        index = index.view(count, *[1] * (len(shape) - len(own)), *own).expand(count, *shape)
        index = index if ranks is None else ranks.nth(index)
        return spec._values(index.to(spec.device).contiguous())

    def _allowed_counts(self, counts: Tensor) -> list[int]:
        width = len(self._group_sizes())
        counts = counts.expand(*counts.shape[:-1], width) if width > 1 else counts
        rows = counts.reshape(math.prod(counts.shape) // width, width).unique(dim=0)
        if len(rows) > 1:
            raise SpecError(
                "the rows of the mask allow different numbers of categories, so their values do "
                "not line up; enumerate one row at a time"
            )
        return rows[0].tolist() if len(rows) else self._group_sizes()


_MASK = Discrete.mask


def _stored_ranks(spec: Discrete, device: torch.device) -> Ranks:
    return masking.ranks(spec._param("mask", device), spec._groups(device))


def _mask_fits(given: Shape, full: Shape) -> bool:
    sizes = zip(given[-2::-1], full[-2::-1], strict=False)
    return (
        bool(given)
        and full[-1] in (-1, given[-1])
        and all(own in (1, wanted) or wanted == -1 for own, wanted in sizes)
    )
