"""The adapter of lazy stacks."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tensorspecs.containers.stack import Stack
from tensorspecs.core.errors import SpecError
from tensorspecs.core.trees import join
from tensorspecs.policy.adapters.adapter import Adapter, Masking
from tensorspecs.policy.heads.compound import Members
from tensorspecs.policy.heads.head import Head

Member = Adapter[Any]


class StackAdapter(Adapter[Stack]):
    """If the stack dim is a batch dim, each member has its own rows; else they lie side by side."""

    @property
    def _in_batch(self) -> bool:
        return self.spec.dim < self.batch_dims

    @property
    def _dim(self) -> int:
        """Where the stack dim lies, counted from the end of the batch dims."""
        return self.spec.dim - self.batch_dims

    def _members(self) -> list[Member]:
        dims = self.batch_dims - 1 if self._in_batch else self.batch_dims
        return [self.adapt(member, dims) for member in self.spec.members]

    def _width(self, what: str, width: Callable[[Member], int]) -> int:
        members = self._members()
        widths = [width(member) for member in members]
        if any(member.own_batch != members[0].own_batch for member in members):
            raise SpecError(
                f"the members of the stack {tuple(self.spec.shape)} differ within its "
                f"{self.batch_dims} batch dims; pass fewer batch_dims, or index the stack"
            )
        if self._in_batch and any(own != widths[0] for own in widths):
            raise SpecError(
                f"the members of the stack have {widths} {what}, so they cannot be rows of one "
                f"batch; pass batch_dims={self.spec.dim} to lay them side by side"
            )
        return widths[0] if self._in_batch else sum(widths)

    def _shares(self, flat: Tensor, width: Callable[[Member], int]) -> Sequence[Tensor]:
        if self._in_batch:
            return flat.unbind(self._dim - 1)
        return torch.split(flat, [width(member) for member in self._members()], -1)

    def _map(self, value: Any, make: Callable[[Member, Any], Any]) -> list[Any]:
        pairs = zip(self._members(), self.spec._usable_parts(value), strict=True)
        return [make(member, share) for member, share in pairs]

    def _joined(self, parts: list[Any]) -> Any:
        return join(parts, self.spec._place(self.spec.members[0], parts[0]))

    def feature_dim(self) -> int:
        return self._width("features", lambda member: member.feature_dim())

    def to_features(self, value: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
        self.feature_dim()
        parts = self._map(value, lambda member, x: member.to_features(x, dtype, device))
        return torch.stack(parts, self._dim - 1) if self._in_batch else torch.cat(parts, -1)

    def from_features(self, v: Tensor) -> Any:
        shares = self._shares(v, lambda member: member.feature_dim())
        pairs = zip(self._members(), shares, strict=True)
        return join([member.from_features(own) for member, own in pairs], v.ndim - 1 + self._dim)

    def to_unit(self, value: Any) -> Any:
        return self._joined(self._map(value, lambda member, x: member.to_unit(x)))

    def from_unit(self, value: Any) -> Any:
        return self._joined(self._map(value, lambda member, x: member.from_unit(x)))

    def param_dim(self) -> int:
        return self._width("params", lambda member: member.param_dim())

    def head(self, params: Tensor, masking: Masking) -> Head:
        spec, needed = self.spec, masking.needed
        shares = self._shares(params, lambda member: member.param_dim())
        masks, fallbacks = spec._mask_parts(masking.mask), spec._fallback_parts(masking.fallback)
        rows: Sequence[Tensor | None] = [needed] * len(shares)
        if needed is not None and self._in_batch:
            rows = needed.unbind(self._dim)
        heads = [
            member.head(shares[i], Masking(masks[i], fallbacks[i], rows[i]))
            for i, member in enumerate(self._members())
        ]
        return Members(spec, params, tuple(spec.shape[self.batch_dims :]), heads)
