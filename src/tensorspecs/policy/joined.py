"""The distribution of a tree, in which like leaves have one distribution between them.

This shortcuts the usual case. Whatever is unusual goes to `Product`, which also words the errors.
"""

import contextlib
import math
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from tensorspecs.containers.bundles import Bundle, Step
from tensorspecs.containers.plan import Plan
from tensorspecs.core.call import Call
from tensorspecs.core.distribution import SpecDistribution, split_copies
from tensorspecs.core.errors import SpecError
from tensorspecs.core.printing import kind_of
from tensorspecs.core.shapes import Shape, ends_with, expands_to
from tensorspecs.core.support import Support
from tensorspecs.core.tracing import derived, is_tracing
from tensorspecs.policy.compound import Product
from tensorspecs.policy.param_plan import Member, ParamPlan, make_param_plan


def joined_distribution(
    plan: Plan, spec: Any, params: Tensor, mask: Any, fallback: Any
) -> "JoinedProduct | None":
    """The distribution of a tree of leaves, if the arguments are as usual."""
    if isinstance(fallback, np.integer):
        fallback = int(fallback)
    if not plan.has_only_leaves or not (fallback is None or type(fallback) is int):
        return None
    layout = plan.derive(make_param_plan, params.device)
    if params.shape[-1] != layout.total or not ends_with(params.shape[:-1], plan.shape):
        return None
    masks: dict[int, Any] = {}
    if mask is not None:
        layout.read_masks(mask, 0, masks)
    return JoinedProduct(plan, layout, spec, params, masks, fallback)


def _joined_mask(members: list[Member], masks: dict[int, Any], params: Tensor) -> Tensor | None:
    """The flags of all members side by side, for every row of the params."""
    if not any(member.slot in masks for member in members):
        return None
    batch, parts = params.shape[:-1], []
    for member in members:
        if member.all_allowed is None:
            raise SpecError("only categories take a mask")
        flags, full = masks.get(member.slot), (*batch, *member.mask_row)
        if flags is None:
            parts.append(member.all_allowed.expand(*batch, -1))
            continue
        if flags.dtype is not torch.bool or flags.shape != full:
            flags = member.support.categories.restrict(flags).mask
            if not expands_to(flags.shape, full):
                raise SpecError("the mask has further batch dims")
            flags = flags.expand(full)
        parts.append(flags.flatten(len(batch)))
    return torch.cat(parts, -1)


def _leaf_distribution(
    support: Support, params: Tensor, row: Shape, flags: Tensor | None, fallback: Any
) -> SpecDistribution:
    if flags is not None:
        support = support.restrict(flags)
    return support.distribution(params, row, Call(flags, fallback))


class JoinedProduct(Product):
    """Independent leaves, with a distribution for each step of the plan.

    Args:
        plan: The plan of the tree.
        layout: Where its params go.
        spec: The tree.
        params: The network's output.
        masks: The masks by slot. They may not add to the batch dims.
        fallback: One for all leaves.
    """

    def __init__(
        self,
        plan: Plan,
        layout: ParamPlan,
        spec: Any,
        params: Tensor,
        masks: dict[int, Any],
        fallback: int | None,
    ) -> None:
        SpecDistribution.__init__(self, kind_of(spec), params, ())
        self._plan, self.layout, self._spec, self._fallback = plan, layout, spec, fallback
        if layout.order is not None:
            params = params.index_select(-1, layout.order)
        # These are copies, so each leaf's distribution can be made from them at any time.
        self._shares = split_copies(params, layout.widths, -1)
        #: For each step, its members' flags side by side if it is a bundle, and its distribution.
        self._masks: list[Tensor | None] = []
        self._steps: list[Any] = []
        for i, step in enumerate(layout.steps):
            self._steps.append(self._step_distribution(i, step, masks))
        self.has_rsample = all(part.has_rsample for part in self._steps)

    def _step_distribution(self, i: int, step: Step, masks: dict[int, Any]) -> SpecDistribution:
        support: Any = step.spec._support_on(self._device)
        params = self._shares[i]
        if isinstance(step, Bundle):
            flags = _joined_mask(self.layout.members[i], masks, params)
            self._masks.append(flags)
            if flags is not None and len(support.mask_shape) > 1:
                flags = flags.unflatten(-1, support.mask_shape)
            return _leaf_distribution(support, params, step.row, flags, self._fallback)
        flags = masks.get(step.slots[0])
        self._masks.append(None)
        # A leaf that runs alone may have been edited without outdating the plan.
        if support.param_dim(step.row) != params.shape[-1]:
            raise SpecError("the leaf has changed its size")
        if flags is not None:
            leading = self._batch_shape[: len(self._batch_shape) - len(self._plan.shape)]
            if not expands_to(step.spec._mask_batch(flags), leading):
                raise SpecError("the mask has further batch dims")
        return _leaf_distribution(support, params, step.row, flags, self._fallback)

    @derived
    def _leaves(self) -> list[Any]:
        """A separate distribution for each slot."""
        leaves: list[Any] = [None] * len(self._plan.slots)
        with torch.enable_grad():
            for i, step in enumerate(self.layout.steps):
                leaves[step.slots[0]] = self._steps[i]
                for member, part in zip(self.layout.members[i], self._divide(i), strict=True):
                    leaves[member.slot] = part
        return leaves

    @derived
    def parts(self) -> dict[str, Any]:
        """The distribution of each entry, made when it is first needed."""
        dicts = self._plan.dicts(self._leaves)
        for node in reversed(self._plan.nodes[1:]):
            spec: Any = node.spec
            inner = Product(spec, self._shares[0], node.row, dicts.pop())
            dicts[node.parent][node.name] = inner
        return dicts[0]

    def _divide(self, i: int) -> list[SpecDistribution]:
        """The distribution of each member of a step."""
        parts, joined_flags, column = [], self._masks[i], 0
        for member in self.layout.members[i]:
            params = torch.cat([self._shares[i][..., place] for place in member.params], -1)
            flags, width = None, math.prod(member.mask_row)
            if joined_flags is not None:
                flags = joined_flags[..., column : column + width].unflatten(-1, member.mask_row)
            parts.append(
                _leaf_distribution(member.support, params, member.row, flags, self._fallback)
            )
            column += width
        return parts

    def _values(self, make: Callable[[SpecDistribution], Any], sample_shape: Shape) -> Any:
        if is_tracing():
            return super()._values(make, sample_shape)
        plan = self._plan
        values: list[Any] = [None] * len(plan.slots)
        for step, part in zip(self.layout.steps, self._steps, strict=True):
            try:
                x = make(part)
            except SpecError:
                return super()._values(make, sample_shape)
            if isinstance(step, Bundle) and x.requires_grad:
                self._scatter_rsample(step, x, values)
            else:
                step.scatter(x, values)
        dicts, batch = plan.dicts(values), (*sample_shape, *self._batch_shape)
        for node in reversed(plan.nodes[1:]):
            spec: Any = node.spec
            inner = spec._assemble(dicts.pop(), (*batch, *node.row), self._device)
            dicts[node.parent][node.name] = inner
        return self._spec._assemble(dicts[0], batch, self._device)

    def _scatter_rsample(self, bundle: Bundle, x: Tensor, values: list[Any]) -> None:
        """`Bundle.scatter` that keeps the gradient."""
        for member, part in zip(bundle.members, split_copies(x, bundle.widths, -1), strict=True):
            values[member.slots[0]] = part.view((*x.shape[:-1], *member.row))

    def log_prob(self, value: Any) -> Tensor:
        found = None if is_tracing() else self._plan.entries(value)
        if found is not None:
            steps = zip(self.layout.steps, self._steps, strict=True)
            with contextlib.suppress(SpecError):
                return self._add([part.log_prob(self._gather(s, found[0])) for s, part in steps])
        return super().log_prob(value)

    def given(self, value: Any) -> Self:
        return self

    def _gather(self, step: Step, values: list[Any]) -> Any:
        """The value of a step.

        Raises:
            SpecError: If the entries must be scored one by one instead.
        """
        if not isinstance(step, Bundle):
            return step.gather(values)
        first, batch = values[step.slots[0]], None
        if isinstance(first, Tensor):
            batch = first.shape[: first.ndim - len(step.members[0].row)]
        for member in step.members:
            x = values[member.slots[0]]
            is_alike = batch is not None and isinstance(x, Tensor) and x.dtype is first.dtype
            is_alike = is_alike and x.requires_grad == first.requires_grad  # it changes the score
            if not (is_alike and x.shape == batch + member.row):  # type: ignore[operator]
                raise SpecError("the parts cannot be joined")
        return step.gather(values)

    def entropy(self) -> Tensor:
        return self._add([part.entropy() for part in self._steps])

    def _has_same_plan(self, other: Product) -> bool:
        return isinstance(other, JoinedProduct) and other.layout is self.layout

    def _has_same_keys(self, other: Product) -> bool:
        return self._has_same_plan(other) or super()._has_same_keys(other)

    def _kl(self, other: Self) -> Tensor:
        if self._has_same_plan(other):
            with contextlib.suppress(SpecError):
                return self._add([p.kl(q) for p, q in zip(self._steps, other._steps, strict=True)])
        return super()._kl(other)
