"""Dividing a tree's params and masks among the steps of its plan, for their distributions."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tensorspecs.containers.bundles import Bundle, Entry, Step
from tensorspecs.containers.plan import Plan
from tensorspecs.core.call import Call
from tensorspecs.core.devices import HOST
from tensorspecs.core.distribution import SpecDistribution, split_copies
from tensorspecs.core.errors import SpecError, at_key
from tensorspecs.core.masks import Within
from tensorspecs.core.shapes import Shape
from tensorspecs.core.support import Support


class Part:
    """The distribution of one step."""

    def __init__(self, step: Step, distribution: SpecDistribution) -> None:
        self.step, self.distribution = step, distribution

    def apart(self) -> "list[Part]":
        """A part for each member of the step."""
        return [self]


class _Member(NamedTuple):
    """A leaf of a bundle, as it was when the plan was made."""

    leaf: Entry
    support: Support
    #: Which of the bundle's params it has.
    params: list[slice]
    #: The dims of its mask behind the tree's, and a flat mask that allows all. Only for categories.
    mask_row: Shape
    all_allowed: Tensor


class _JoinedPart(Part):
    """The one distribution of a bundle, which keeps what it needs to make those of its members.

    Args:
        bundle: The step.
        members: Its leaves.
        params: A copy of its params.
        masks: The masks of its leaves, by their places in the plan.
        call: The options that all leaves share.
    """

    def __init__(
        self,
        bundle: Bundle,
        members: list[_Member],
        params: Tensor,
        masks: dict[int, Any],
        call: Call,
    ) -> None:
        self._members, self._params, self._call = members, params, call
        self._apart: list[Part] | None = None
        self._flags = None
        if masks and not masks.keys().isdisjoint(bundle.indices):
            self._flags = torch.cat([_flags_of(m, masks, params) for m in members], -1)
        try:
            support = bundle.support(params.device)
            super().__init__(bundle, self._distribution(support, params, bundle.row, self._flags))
        except SpecError:
            self.apart()  # to find the member that is at fault
            raise

    def _distribution(
        self, support: Support, params: Tensor, row: Shape, flags: Tensor | None
    ) -> SpecDistribution:
        if flags is not None:
            support = support.restrict(flags)
        return support.distribution(params, row, self._call)

    def apart(self) -> list[Part]:
        if self._apart is not None:
            return self._apart
        parts, column = [], 0
        with torch.enable_grad():  # the joined distribution may be in use for learning
            for leaf, support, places, mask_row, all_allowed in self._members:
                params = torch.cat([self._params[..., place] for place in places], -1)
                flags = self._flags
                if flags is not None:
                    flags = flags.narrow(-1, column, len(all_allowed)).unflatten(-1, mask_row)
                    column += len(all_allowed)
                try:
                    parts.append(Part(leaf, self._distribution(support, params, leaf.row, flags)))
                except SpecError as error:
                    raise at_key(leaf.key, error) from None
        self._apart = parts
        return parts


def _flags_of(member: _Member, masks: dict[int, Any], params: Tensor) -> Tensor:
    """What a member's mask allows in each row of the params, along one dim."""
    leaf, batch, flags = member.leaf, params.shape[:-1], masks.get(member.leaf.index)
    if flags is None:
        return member.all_allowed.expand(*batch, -1)
    is_usual = isinstance(flags, Tensor) and flags.dtype is torch.bool and member.mask_row
    if is_usual and flags.shape == (*batch, *member.mask_row) and flags.device == params.device:
        return flags.flatten(len(batch))  # type: ignore[no-any-return]
    try:
        masked = member.support.restrict(flags)
        return masked.categories.grid(leaf.row).flags(masked.mask, params)  # type: ignore[no-any-return]
    except SpecError as error:
        raise at_key(leaf.key, error) from None


class _Arrangement:
    """Where the params of a plan's steps lie, on one device.

    Args:
        plan: A flat plan.
        aside: The places of the plain leaves that are not to be joined.
        dims: How many params each entry takes.
        device: That of the params.
    """

    def __init__(
        self, plan: Plan, aside: tuple[int, ...], dims: tuple[int, ...], device: torch.device
    ) -> None:
        for leaf in plan.plain:  # no mask has a shape for groups that differ from row to row
            categories = leaf.support(HOST).categories
            if categories is not None and not categories.has_common_groups:
                aside += (leaf.index,)
        # Leaves are joined at any batch size, so that acting and learning use the same formulas.
        schedule = plan.derive(Plan.schedule, aside)
        self.steps = [*schedule.steps, *schedule.rest]
        self.widths = [sum(dims[leaf.index] for leaf in step.members) for step in self.steps]
        self.members: dict[Step, list[_Member]] = {}
        #: The columns of the params in the order of the steps; `None` if they lie so already.
        self.order: Tensor | None = None
        with torch.inference_mode(False):  # whose tensors could not serve in training later
            columns = torch.arange(sum(dims), device=HOST).split(dims)
            order = torch.empty(sum(dims), dtype=torch.int64, device=HOST)
            for step, share in zip(self.steps, order.split(self.widths), strict=True):
                if not isinstance(step, Bundle):
                    share.copy_(columns[step.members[0].index])
                    continue
                self.members[step] = _members_of(step, dims, len(plan.shape), device)
                for member in self.members[step]:
                    pieces = columns[member.leaf.index].chunk(len(member.params))
                    for place, piece in zip(member.params, pieces, strict=True):
                        share[place] = piece
            if not order.diff().eq(1).all():
                self.order = order.to(device)


def _members_of(
    bundle: Bundle, dims: tuple[int, ...], ndim: int, device: torch.device
) -> list[_Member]:
    """The members of a bundle, given each entry's number of params and the tree's ndim."""
    members, start = [], 0
    for leaf, width in zip(bundle.members, bundle.widths, strict=True):
        support: Any = leaf.support(device)
        if support.categories is None:  # all means come before all log-scales
            log_scales = bundle.row[0] + start
            params = [slice(start, start + width), slice(log_scales, log_scales + width)]
            mask_row = ()
        else:
            params, mask_row = [slice(start, start + dims[leaf.index])], support.mask_shape[ndim:]
        all_allowed = torch.ones(math.prod(mask_row), dtype=torch.bool, device=device)
        members.append(_Member(leaf, support, params, mask_row, all_allowed))
        start = params[0].stop
    return members


def distributions_of_steps(
    plan: Plan,
    tree: Any,
    params: Tensor,
    dims: list[int],
    call: Call,
    codec_for: Callable[[Entry], Any],
) -> list[Part]:
    """The parts of a tree's distribution.

    Masks of categories are joined like the params. A leaf with limits or with a fallback of its
    own is set aside, and so are all if the fallback is an array, whose dims are those of a leaf.

    Args:
        plan: A plan of the tree.
        tree: The spec.
        params: Flat params with the full batch shape.
        dims: How many of them each entry takes.
        call: The mask and the fallback.
        codec_for: Gives the codec of an entry that is not joined.
    """
    common, own = plan.split_call(tree, call)
    steps: list[Any] = plan.entries
    members: dict[Step, list[_Member]] = {}
    if plan.plain and (common.fallback is None or isinstance(common.fallback, (int, np.integer))):
        aside = tuple(
            index
            for index, share in own.items()
            if share.fallback is not common.fallback or isinstance(share.mask, Within)
        )
        arrangement = plan.derive(_Arrangement, aside, tuple(dims), params.device)
        steps, members = arrangement.steps, arrangement.members
        if arrangement.order is None:  # either way a copy, as the caller may overwrite them
            shares = split_copies(params, arrangement.widths, -1)
        else:
            params = params.index_select(-1, arrangement.order)
            shares = params.split_with_sizes(arrangement.widths, -1)
    else:
        shares = params.split(dims, -1) if dims else ()
    masks = {index: share.mask for index, share in own.items()}
    parts: list[Part] = []
    for step, share in zip(steps, shares, strict=True):
        if isinstance(step, Bundle):
            parts.append(_JoinedPart(step, members[step], share, masks, common))
            continue
        try:
            distribution = codec_for(step).distribution(share, own.get(step.index, common))
        except SpecError as error:
            raise at_key(step.key, error) from None
        parts.append(Part(step, distribution))
    return parts
