"""Where the params and the masks of a tree's leaves go, once like leaves are joined."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tensorspecs.containers.bundles import Bundle, Step
from tensorspecs.containers.plan import Plan
from tensorspecs.core.devices import HOST
from tensorspecs.core.errors import SpecError
from tensorspecs.core.masks import is_function
from tensorspecs.core.nested import is_tree, nest
from tensorspecs.core.shapes import Shape
from tensorspecs.core.support import Support


class Member(NamedTuple):
    """A leaf of a bundle."""

    slot: int
    row: Shape
    support: Support
    #: Where it lies among the bundle's elements, and which of the bundle's params it has.
    elements: slice
    params: list[slice]
    #: The dims of its mask behind the tree's, and a flat mask that allows all. Only for categories.
    mask_row: Shape
    all_allowed: Tensor | None


class ParamPlan:
    """Where the params and the masks of a plan's leaves go, on one device."""

    def __init__(self, plan: Plan, device: torch.device) -> None:
        # Leaves are joined at any batch size, so that acting and learning use the same formulas.
        self.steps: list[Step] = plan.steps((), on_host=False)
        sizes = [slot.spec._support_on(HOST).param_dim(slot.row) for slot in plan.slots]
        self.total = sum(sizes)
        columns = torch.arange(self.total, device=HOST).split(sizes)
        #: How many params each step takes.
        self.widths = [sum(sizes[slot] for slot in step.slots) for step in self.steps]
        #: For each step, the members if it is a bundle.
        self.members: list[list[Member]] = []
        order = torch.empty(self.total, dtype=torch.int64, device=HOST)
        for step, share in zip(self.steps, order.split(self.widths), strict=True):
            if not isinstance(step, Bundle):
                self.members.append([])
                share.copy_(columns[step.slots[0]])
                continue
            self.members.append(_members(step, sizes, len(plan.shape), device))
            for member in self.members[-1]:
                pieces = columns[member.slot].chunk(len(member.params))
                for place, piece in zip(member.params, pieces, strict=True):
                    share[place] = piece
        #: The columns of the params in the order of the steps; `None` if they lie so already.
        self.order: Tensor | None = None
        if not order.diff().eq(1).all():
            self.order = order.to(device)
        #: The slot, and the inner node, under each name of each node.
        self.slot_at = {address: slot for slot, address in enumerate(plan.addresses)}
        self.node_at = {(node.parent, node.name): i for i, node in enumerate(plan.nodes) if i}

    def read_masks(self, mask: Any, node: int, masks: dict[int, Any]) -> None:
        """Put the masks of a node's leaves into `masks`, by slot. Raise if any is unusual."""
        if not is_tree(mask):
            raise SpecError("a mask is a mapping")
        for name, entry in nest(mask).items():
            if (node, name) in self.slot_at:
                if is_function(entry):
                    raise SpecError("the mask depends on earlier entries")
                if entry is not None:
                    masks[self.slot_at[node, name]] = entry
            elif (node, name) in self.node_at:
                if entry is not None:
                    self.read_masks(entry, self.node_at[node, name], masks)
            else:
                raise SpecError("a mask has an unknown key")


def make_param_plan(plan: Plan, device: torch.device) -> ParamPlan:
    """The `ParamPlan`, for `Plan.derive` to keep."""
    with torch.inference_mode(False):  # whose tensors could not serve in training later
        return ParamPlan(plan, device)


def _members(bundle: Bundle, sizes: list[int], ndim: int, device: torch.device) -> list[Member]:
    """The members of a bundle, given each slot's number of params and the tree's number of dims."""
    members, element, param = [], 0, 0
    for single, width in zip(bundle.members, bundle.widths, strict=True):
        slot, support = single.slots[0], single.spec._support_on(device)
        elements = slice(element, element + width)
        mask_row, all_allowed = (), None
        if support.categories is None:  # all means come before all log-scales
            params = [elements, slice(bundle.row[0] + element, bundle.row[0] + elements.stop)]
        else:
            params = [slice(param, param + sizes[slot])]
            mask_row = support.mask_shape[ndim:]
            all_allowed = torch.ones(math.prod(mask_row), dtype=torch.bool, device=device)
        members.append(Member(slot, single.row, support, elements, params, mask_row, all_allowed))
        element, param = elements.stop, param + sizes[slot]
    return members
