"""The layout of lazy stacks."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tensorspecs.containers.lazy_stack import LazyStack
from tensorspecs.core.call import Call
from tensorspecs.core.distribution import SpecDistribution
from tensorspecs.core.errors import SpecError
from tensorspecs.core.nested import join
from tensorspecs.policy.compound import Members
from tensorspecs.policy.layouts.layout import Layout

Member = Layout[Any]


class StackLayout(Layout[LazyStack]):
    """If the stack dim is a batch dim, each member has its own rows; else they lie side by side."""

    def __init__(self, spec: LazyStack, batch_dims: int, layout_of: Callable[..., Member]) -> None:
        super().__init__(spec, batch_dims, layout_of)
        #: Where the stack dim lies, counted from the end of the batch dims.
        self.dim = spec.dim - batch_dims
        self.members_are_rows = self.dim < 0
        member_dims = batch_dims - 1 if self.members_are_rows else batch_dims
        self.members = [layout_of(member, member_dims) for member in spec.members]

    def _width(self, what: str, width: Callable[[Member], int]) -> int:
        widths = [width(member) for member in self.members]
        if any(member.batch_shape != self.members[0].batch_shape for member in self.members):
            raise SpecError(
                f"the members of the stack {tuple(self.spec.shape)} differ within its "
                f"{self.batch_dims} batch dims; pass fewer batch_dims, or index the stack"
            )
        if not self.members_are_rows:
            return sum(widths)
        if min(widths) != max(widths):
            raise SpecError(
                f"the members of the stack have {widths} {what}, so they cannot be rows of one "
                f"batch; pass batch_dims={self.spec.dim} to lay them side by side"
            )
        return widths[0]

    def _divide(self, flat: Tensor, width: Callable[[Member], int]) -> Sequence[Tensor]:
        if self.members_are_rows:
            return flat.unbind(self.dim - 1)
        return torch.split(flat, [width(member) for member in self.members], -1)

    def _map(self, value: Any, make: Callable[[Member, Any], Any]) -> list[Any]:
        return list(map(make, self.members, self.spec._member_values(value)))

    def feature_dim(self) -> int:
        return self._width("features", lambda member: member.feature_dim())

    def to_features(self, value: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
        self.feature_dim()  # which says why, if the members have no common layout
        parts = self._map(value, lambda member, x: member.to_features(x, dtype, device))
        if self.members_are_rows:
            return torch.stack(parts, self.dim - 1)
        return torch.cat(parts, -1)

    def from_features(self, features: Tensor) -> Any:
        shares = self._divide(features, lambda member: member.feature_dim())
        parts = [m.from_features(share) for m, share in zip(self.members, shares, strict=True)]
        return self._through_override(join(parts, features.ndim - 1 + self.dim))

    def to_unit(self, value: Any) -> Any:
        return self.spec._join(self._map(value, lambda member, x: member.to_unit(x)))

    def from_unit(self, value: Any) -> Any:
        parts = self._map(value, lambda member, x: member.from_unit(x))
        return self._through_override(self.spec._join(parts))

    def param_dim(self) -> int:
        return self._width("params", lambda member: member.param_dim())

    def find_log_scales(self) -> list[bool]:
        by_member = [member.find_log_scales() for member in self.members]
        if not self.members_are_rows:
            return [flag for flags in by_member for flag in flags]
        if any(flags != by_member[0] for flags in by_member):
            raise SpecError(
                "the members of the stack have their log-scales in different places, so they "
                "cannot share them; use std='state', or a Head for each member"
            )
        return by_member[0]

    def distribution(self, params: Tensor, call: Call) -> SpecDistribution:
        self.require_plain_rules()
        shares = self._divide(params, lambda member: member.param_dim())
        calls = self.spec._split_call(call)
        if call.reachable is not None and self.members_are_rows:
            pairs = zip(calls, call.reachable.unbind(self.dim), strict=True)
            calls = [member_call._replace(reachable=rows) for member_call, rows in pairs]
        parts = [member.distribution(shares[i], calls[i]) for i, member in enumerate(self.members)]
        return Members(self.spec, params, tuple(self.spec.shape[self.batch_dims :]), parts)
