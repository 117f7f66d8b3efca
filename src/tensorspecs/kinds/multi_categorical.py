"""One category from each of several groups, as their numbers."""

from typing import TYPE_CHECKING, Any, Self

import torch
from numpy.typing import NDArray
from torch import Tensor

from tensorspecs.core.arrays import as_int64, as_tensor
from tensorspecs.core.devices import HOST, DeviceLike
from tensorspecs.core.errors import SpecError
from tensorspecs.core.fields import Static
from tensorspecs.core.nested import join
from tensorspecs.core.params import Param
from tensorspecs.core.registry import built_in
from tensorspecs.core.shape_ops import ShapeOp
from tensorspecs.core.shapes import Shape, ShapeLike, as_shape, concrete
from tensorspecs.kinds.categorical import Categorical
from tensorspecs.kinds.discrete import Discrete
from tensorspecs.kinds.multi_one_hot import MultiOneHot
from tensorspecs.kinds.spaces import BoxList, CategoricalBox
from tensorspecs.supports.categories import SizeSummary, check_capacity
from tensorspecs.supports.comparisons import extreme_against
from tensorspecs.supports.numbers import Numbers


@built_in
class MultiCategorical(Discrete):
    """Each element is one of `nvec` integers from `start` on. The last dim is one value.

    Args:
        nvec: The number of categories of each element, broadcasting to the shape.
        shape: By default that of `nvec`.
        device: Where samples are made.
        dtype: Any dtype that holds every category exactly.
        mask: The allowed categories of all groups in a row, broadcasting to
            `(*shape[:-1], sum(nvec))`. Where `nvec` differs by row, that is the greatest sum.
            A table of `nvec` also takes Gymnasium's nested tuples, or all flags in one flat row.
        remove_singleton: Kept for code written for TorchRL; samples always have the spec's shape.
        start: The first category of each element, broadcasting to the shape.

    Example:
        >>> import tensorspecs as ts
        >>> ts.MultiCategorical([2, 3]).rand(mask=[0, 1, 0, 0, 1])
        tensor([1, 2])
    """

    nvec = Param[Tensor]("int64")
    start = Param[Tensor]("int64", default=0)
    remove_singleton = Static(bool, default=True, compare=False)
    #: Whether a value is a single category, so that every dim is a batch dim.
    scalar = Static(bool, default=False)
    _stored_nvec: int | Tensor
    _stored_start: int | Tensor
    _nvec_summary: SizeSummary
    _transient = (*Discrete._transient, "_nvec_summary")

    def __init__(
        self,
        nvec: Any,
        shape: ShapeLike | None = None,
        device: DeviceLike | None = None,
        dtype: torch.dtype | None = torch.int64,
        mask: Any = None,
        remove_singleton: bool = True,
        start: Any = 0,
    ) -> None:
        nvec = as_tensor(nvec)
        shape = nvec.shape if shape is None else as_shape(shape)
        if nvec.ndim and shape[-1:] != nvec.shape[-1:]:
            raise SpecError(
                f"the shape {tuple(shape)} must end in the {nvec.shape[-1]} groups of nvec"
            )
        if mask is not None and nvec.ndim > 1:
            mask = MultiCategorical(nvec, shape, HOST)._read_mask(mask)
        options = {"remove_singleton": remove_singleton, "scalar": not shape}
        super().__init__(shape, device, dtype, nvec=nvec, mask=mask, start=start, **options)

    @property
    def _event_dims(self) -> int:
        if self.scalar or not self.shape:
            return 0
        return 1

    def _complete(self) -> None:
        # The mask's width follows from nvec, so nvec comes first.
        nvec: Any = MultiCategorical.nvec.fit(self, self._stored_nvec)
        self.__dict__.update(_stored_nvec=nvec, _nvec_summary=SizeSummary.of(nvec))
        super()._complete()

    def _rebatch(self, op: ShapeOp) -> Self:
        result = super()._rebatch(op)
        if result._stored_nvec is not self._stored_nvec:
            result.__dict__["_nvec_summary"] = SizeSummary.of(result._stored_nvec)
            if result._stored_mask is not None:  # the widest row may be gone
                (width,) = result._mask_tail()
                result.__dict__["_stored_mask"] = result._stored_mask[..., :width]
        return result

    def _validate(self) -> None:
        if self._event_dims and self.shape[-1] < 0:
            raise SpecError(
                "the last dim of a MultiCategorical holds its groups, so it is not dynamic"
            )
        nvec, start = self._param("nvec", HOST), self._param("start", HOST)
        if not (nvec.numel() and start.numel()):
            return
        if self._nvec_summary.fewest < 0:
            raise SpecError(f"nvec counts categories, so it cannot hold {int(nvec.min())}")
        first = extreme_against(start, nvec, True)
        last = first + (extreme_against(nvec, start, True) - 1).clamp(min=0)
        greatest = 2**63 if (last < first).any() else int(last.max())  # int64 has wrapped around
        check_capacity("MultiCategorical", int(start.min()), greatest, self.dtype)

    def _make_support(self, device: torch.device) -> Numbers:
        nvec, start, has_groups = self._stored_nvec, self._stored_start, bool(self._event_dims)
        return Numbers(self, device, nvec, start, has_groups, self._nvec_summary)

    def _read_mask(self, mask: Any) -> Any:
        if len(self.shape) > 1:
            return self._unmasked_support(self.device).read_mask(mask)
        return super()._read_mask(mask)

    def _mask_tail(self) -> Shape:
        return self._make_support(HOST).mask_shape[-1:]

    @property
    def space(self) -> BoxList | CategoricalBox:
        nvec = self._up_to_date()._param("nvec", HOST)
        return BoxList.from_nvec(nvec.expand(concrete(self.shape)))

    if TYPE_CHECKING:  # the inherited method, whose result is always an array for this kind

        def to_numpy(
            self, val: Any, safe: bool | None = None, *, copy: bool = True
        ) -> NDArray[Any]: ...

    def to_categorical_spec(self) -> Self:
        """Describe the categories by their numbers, as this kind already does.

        Returns:
            The spec itself.

        Example:
            >>> import tensorspecs as ts
            >>> ts.MultiCategorical([2, 3]).to_categorical_spec().nvec
            tensor([2, 3])
        """
        return self

    def to_one_hot(self, val: Tensor, safe: bool | None = None) -> Any:
        """Convert a sample to the one-hot vectors of its groups, side by side.

        Args:
            val: The sample, or a batch.
            safe: Check first that it is a member.

        Returns:
            A sample of `to_one_hot_spec()`: bools, with a last dim of size `sum(nvec)`. If that
            size differs between rows, the result is a nested tensor or a tuple of tensors.

        Raises:
            SpecError: If an element is not one of the categories.

        Example:
            >>> import tensorspecs as ts
            >>> ts.MultiCategorical([2, 3]).to_one_hot(torch.tensor([1, 0]))
            tensor([False,  True,  True, False, False])
        """
        if safe:
            self.assert_is_in(val)
        self._require_value_shape(val)
        categories = self._unmasked_support(val.device)
        if not categories.has_common_groups:
            dim = val.ndim - self.ndim
            rows = zip(self.unbind(0), val.unbind(dim), strict=True)
            return join([row.to_one_hot(part) for row, part in rows], dim)
        indices = as_int64(val) - categories.first
        if not self._event_dims:
            indices = indices[..., None]
        one_hots = MultiOneHot(categories.independent_sizes(), device=val.device)
        return one_hots._unmasked_support(val.device).encode(indices)

    def to_one_hot_spec(self) -> Any:
        """Describe the categories as one-hot vectors.

        Returns:
            The MultiOneHot with the same groups, mask and start, or a stack of those if `nvec` or
            `start` differs between rows.

        Example:
            >>> import tensorspecs as ts
            >>> ts.MultiCategorical([2, 3]).to_one_hot_spec()
            MultiOneHot(nvec=(2, 3), shape=(5,), dtype=bool, device=cpu)
        """
        spec, categories = self._without_own_rules(), self._unmasked_support(HOST)
        start = spec._param("start", HOST)
        if not categories.has_common_groups or start.ndim > spec._event_dims:
            return torch.stack([row.to_one_hot_spec() for row in spec.unbind(0)])
        nvec = categories.independent_sizes().flatten().tolist()
        shape = (*spec.shape[: categories.batch_ndim], sum(nvec))
        start = start.expand(len(nvec)).tolist()
        return MultiOneHot(nvec, shape, spec.device, mask=spec._stored_mask, start=start)


# Code written for TorchRL asks `isinstance(spec, Categorical)` of this kind too.
Categorical.register(MultiCategorical)
