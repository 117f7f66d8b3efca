"""The support of a leaf whose hooks decide its values: a user's kind, or a subclass."""

import math
from typing import TYPE_CHECKING, Any

import torch
from torch import Generator, Tensor
from torch.distributions import Distribution

from tensorspecs.core.arrays import as_tensor, tensor_of
from tensorspecs.core.call import EMPTY_ROW, Call
from tensorspecs.core.distribution import LeafDistribution
from tensorspecs.core.dtypes import widen
from tensorspecs.core.errors import SpecError, refuse_any
from tensorspecs.core.hook_distribution import HookDistribution
from tensorspecs.core.masks import call_fallback, call_mask, misfit
from tensorspecs.core.overrides import FEATURE_HOOKS, has_new_rules, has_overridden, nearest_member
from tensorspecs.core.report import Fault
from tensorspecs.core.shapes import Shape, broadcast, expands_to
from tensorspecs.core.support import Envelope, Support
from tensorspecs.core.tracing import derived
from tensorspecs.core.versions import DYNAMO_TRACES_OBJECTS

if TYPE_CHECKING:
    from tensorspecs.core.leaf import Leaf


class Hooks(Support):
    """Asks the leaf's hooks. It is made for one call, and has no quick test.

    Args:
        leaf: The leaf, with the mask of the call as its stored one.
        inherited: The support of the built-in kind from which the leaf's class derives, or a bare
            `Support` if there is none.
    """

    #: Whether `inherited` lies within the limits of a call, of which the hooks know nothing.
    has_limits = False

    def __init__(self, leaf: "Leaf", inherited: Support) -> None:
        super().__init__(leaf, inherited.device)
        self.leaf, self.inherited = leaf, inherited
        self.categories = inherited.categories
        self.is_subclass = type(inherited) is not Support
        self.event_shape = leaf._event_sizes
        if leaf._takes_masks:
            self.mask = leaf._param_tensor("mask", self.device)

    def _inherits(self, *hooks: str) -> bool:
        """Whether the built-in support can answer for the hooks, as none is overridden."""
        return self.is_subclass and not has_overridden(self.leaf, *hooks)

    def _refuse_limits(self, hook: str) -> None:
        if self.has_limits:
            raise SpecError(f"this {self.kind} overrides {hook}, which cannot apply Within")

    def signature(self) -> tuple[Any, ...]:
        if self.mask is None:
            return (self.leaf,)
        return (self.leaf._with_mask(None),)

    # Members

    def draw(self, size: Shape, generator: Generator | None, fallback: Any = None) -> Tensor:
        if self._inherits("_rand"):
            return self.inherited.draw(size, generator, fallback)
        self._refuse_limits("_rand")
        size = self._with_mask_rows(size)
        return self.fall_back(self.without_empty_rows()._rand(size, generator), fallback)

    def faults(self, x: Tensor) -> list[Fault]:
        if self.mask is not None and not expands_to(self._mask_rows, self._rows(x.shape)):
            return [Fault(None, misfit(x, self.mask))]
        return [*self.leaf._faults(x), *self.inherited.mask_faults(x)]

    def strict_faults(self, x: Tensor) -> list[Fault]:
        return self.inherited.strict_faults(x)

    def nearest(self, x: Tensor, fallback: Any = None) -> Tensor:
        if self._inherits("_project"):
            return self.inherited.nearest(x, fallback)
        self._refuse_limits("_project")
        if self.mask is not None and not expands_to(self._mask_rows, self._rows(x.shape)):
            raise SpecError(f"the value {misfit(x, self.mask)}")
        return self.fall_back(self.leaf._project(x), fallback)

    def envelope(self) -> Envelope | None:
        leaf = self.leaf
        if self._inherits("_enclosing_box") and not has_new_rules(leaf):
            return self.inherited.envelope()
        box = leaf._enclosing_box()
        if box is None:
            return None
        certain = not has_new_rules(leaf, since="_enclosing_box")
        return Envelope(*box, not self.dtype.is_floating_point, exact=False, certain=certain)

    # Masks

    def restrict(self, mask: Any) -> Support:
        if not self.leaf._takes_masks:
            limited = Hooks(self.leaf, self.inherited.restrict(mask))
            limited.has_limits = True
            return limited
        if self.categories:
            flags = self.inherited.restrict(mask).mask
        else:
            flags = call_mask(mask, self.leaf._mask_shape, self.kind, self.device)
            if self.mask is not None:
                flags = flags & self.mask
        return self.leaf._with_mask(flags)._support_on(self.device)

    def _rows(self, shape: Shape) -> Shape:
        """The dims in front of the event dims."""
        return shape[: len(shape) - len(self.event_shape)]

    @property
    def _mask_tail_ndim(self) -> int:
        return self.leaf._mask_ndim - self.batch_ndim

    @property
    def _mask_rows(self) -> Shape:
        if self.mask is None:
            return ()
        return self.mask.shape[: max(self.mask.ndim - self._mask_tail_ndim, 0)]

    def _with_mask_rows(self, shape: Shape) -> Shape:
        rows = self._rows(shape)
        return (*broadcast(rows, self._mask_rows), *shape[len(rows) :])

    def _breaks_mask(self, x: Tensor) -> Tensor:
        """Which values are no members, leaving aside a subclass's further rules."""
        support: Support = self.inherited if self.categories else self
        return ~support.holds(x, len(self._rows(x.shape)))

    @derived
    def empty_rows(self) -> Tensor | None:
        """The rows in which the mask allows nothing, as not even a projection is a member."""
        if self.mask is None:
            return None
        shape = self._with_mask_rows(self.sample_shape)
        zeros = torch.zeros(shape, dtype=self.dtype, device=self.device)
        if self.categories:
            return self._breaks_mask(self.inherited.nearest(zeros, fallback=0))
        return self._breaks_mask(self.leaf._project(zeros))

    def without_empty_rows(self) -> "Leaf":
        """The leaf with everything allowed in the rows that allow nothing, for its hooks to use."""
        if self.mask is None or self.categories:
            return self.leaf
        empty: Any = self.empty_rows
        return self.leaf._with_mask(self.mask | empty[(..., *[None] * self._mask_tail_ndim)])

    def fall_back(self, x: Tensor, fallback: Any) -> Tensor:
        empty = self.empty_rows
        if empty is None:
            return x
        if self.categories:  # so the subclass may have been written without it in mind
            refuse_any(
                self._breaks_mask(x) & ~empty,
                f"this {self.kind} gave a value{{}} that the mask forbids; its _rand, _project "
                'and _distribution must call super(), or apply self._param("mask", device)',
            )
            return self.inherited.fall_back(x, fallback)
        if fallback is None:
            refuse_any(empty, EMPTY_ROW)
            return x
        given = widen(call_fallback(as_tensor(fallback), self.dtype, x.shape).to(self.dtype))
        if given.ndim:  # torch takes a single number from the host without a copy
            given = given.to(x.device)
        empty = empty[(..., *[None] * len(self.event_shape))]
        return torch.where(empty, given, widen(x)).to(self.dtype)

    # Policies. The hooks are about one value, and a row holds its values one after another.

    def feature_dim(self, row: Shape) -> int:
        if self._inherits(*FEATURE_HOOKS):
            return self.inherited.feature_dim(row)
        return math.prod(self._rows(row)) * self.leaf._feature_dim()

    def to_features(self, x: Tensor, row: Shape, dtype: torch.dtype) -> Tensor:
        if self._inherits(*FEATURE_HOOKS):
            return self.inherited.to_features(x, row, dtype)
        features = self.leaf._to_features(x, dtype)
        wanted = (*self._rows(x.shape), self.leaf._feature_dim())
        if features.shape != wanted:
            raise SpecError(
                f"_to_features of this {self.kind} gave the shape {tuple(features.shape)}, "
                f"but its _feature_dim calls for {wanted}"
            )
        features = features.to(dtype, copy=True)  # the hook may have given a view of `x`
        return features.reshape(*x.shape[: x.ndim - len(row)], self.feature_dim(row))

    def from_features(self, features: Tensor, row: Shape) -> Tensor:
        if self._inherits(*FEATURE_HOOKS):
            return self.inherited.from_features(features, row)
        if has_overridden(self.leaf, "_to_features") != has_overridden(self.leaf, "_from_features"):
            raise SpecError(f"this {self.kind} needs both hooks, _to_features and _from_features")
        shape = (*features.shape[:-1], *self._rows(row), self.leaf._feature_dim())
        return self.leaf._from_features(features.reshape(shape))

    def to_unit(self, value: Any) -> Any:
        if not has_overridden(self.leaf, "_to_unit"):
            return self.inherited.to_unit(value)
        return self.leaf._to_unit(tensor_of(value, self.shape))

    def from_unit(self, value: Any) -> Any:
        if has_overridden(self.leaf, "_to_unit") != has_overridden(self.leaf, "_from_unit"):
            raise SpecError(f"this {self.kind} needs both hooks, _to_unit and _from_unit")
        if has_overridden(self.leaf, "_from_unit"):
            return nearest_member(self.leaf, self.leaf._from_unit(tensor_of(value, self.shape)))
        x = self.inherited.from_unit(value)
        if self.is_subclass and not self.categories:  # only a range is scaled
            return nearest_member(self.leaf, x)
        return x

    def param_dim(self, row: Shape) -> int:
        if self._inherits("_param_dim", "_distribution"):
            return self.inherited.param_dim(row)
        return math.prod(self._rows(row)) * self.leaf._param_dim()

    def distribution(self, params: Tensor, row: Shape, call: Call) -> LeafDistribution:
        if has_new_rules(self.leaf, since="_distribution"):
            raise SpecError(
                f"this {self.kind} has rules of its own, which an inherited distribution could "
                "break; give it the hook _distribution"
            )
        if self._inherits("_param_dim", "_distribution"):
            return self.inherited.distribution(params, row, call)
        self._refuse_limits("_distribution")
        shape = (*params.shape[:-1], *self._rows(row), self.leaf._param_dim())
        # The distribution keeps all three, which the caller may overwrite or edit.
        params, leaf = params.clone(), self.leaf
        if DYNAMO_TRACES_OBJECTS or not torch.compiler.is_dynamo_compiling():
            leaf = leaf.clone()
        if self.mask is not None:
            leaf = leaf._with_mask(self.mask.clone())
        kept = Hooks(leaf, self.inherited)
        return HookDistribution(kept, params, row, call, kept._call_hook(params.reshape(shape)))

    def _call_hook(self, params: Tensor) -> Distribution:
        """The result of `_distribution`, which under a mask must have been made with the mask.

        Otherwise forbidden values would keep their probability, and every score, entropy and KL
        would be wrong. No test of the result can tell that for all distributions.
        """
        if self.mask is None:
            return self.leaf._distribution(params)
        leaf = self.without_empty_rows()
        leaf = leaf._with_mask(leaf._param_tensor("mask", self.device))
        params_read: list[str] = []
        leaf.__dict__["_params_read"] = params_read
        distribution = leaf._distribution(params)
        if "mask" not in params_read:
            raise SpecError(
                f"_distribution of this {self.kind} ignores the mask, so forbidden values would "
                'keep their probability; it must apply self._param("mask", params.device), or '
                "call super()"
            )
        return distribution
