"""A user's module in place of the network for one entry."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor, nn

from tensorspecs.containers.slots import blend
from tensorspecs.core.arrays import tensor_of
from tensorspecs.core.devices import HOST
from tensorspecs.core.errors import SpecError
from tensorspecs.core.leaf import Leaf
from tensorspecs.core.nested import entries_of, is_non_tensor, is_tree
from tensorspecs.core.shapes import Shape, drop_last
from tensorspecs.kinds.non_tensor import payloads
from tensorspecs.nn.encoder.part import Context, Part
from tensorspecs.policy.leaf_codecs import Child


class Overridden(Part):
    """Gives the module the entry's value with one batch dim, and flattens what it returns."""

    def __init__(self, codec: Child, module: nn.Module) -> None:
        super().__init__()
        self.module = module
        tensors = itertools.chain(module.parameters(), module.buffers())
        device = next((x.device for x in tensors), HOST)
        modes = {inner: inner.training for inner in module.modules()}
        try:
            module.eval()  # so that this trial leaves no trace in a batch norm
            with torch.no_grad():
                trial = codec.spec.to(device).zero((2,))
                self.width = self._features(codec, trial).shape[-1]
        except (RuntimeError, TypeError) as error:
            raise SpecError(
                "the module in overrides= fails on a batch of zeros, which it gets unscaled and in "
                f"the spec's dtype: {error}"
            ) from error
        finally:
            for inner, mode in modes.items():
                inner.training = mode

    def forward(self, codec: Child, value: Any, context: Context) -> Tensor:
        if context.live is not None:
            value = blend(context.live, value)
        return context.cleared(self._features(codec, value)).to(context.dtype)

    def _features(self, codec: Child, value: Any) -> Tensor:
        spec = codec.spec
        if isinstance(spec, Leaf):
            value = tensor_of(value, spec.shape)
        batch = drop_last(spec._value_shape(value) or (), spec.ndim - codec.batch_dims)
        result = self.module(_as_rows(value, batch))
        if not isinstance(result, Tensor) or result.shape[:1] != (math.prod(batch),):
            found = tuple(result.shape) if isinstance(result, Tensor) else type(result).__name__
            raise SpecError(f"the module in overrides= must give a tensor row by row, not {found}")
        return result.reshape(*batch, math.prod(result.shape[1:]))


def _as_rows(x: Any, batch: Shape) -> Any:
    """A value with one batch dim, in plain dicts. Strings and other objects come as a list."""
    if isinstance(x, Tensor):
        return x.reshape(math.prod(batch), *x.shape[len(batch) :])
    if is_non_tensor(x):
        return list(payloads(x))
    if is_tree(x):
        return {name: _as_rows(part, batch) for name, part in entries_of(x).items()}
    return [x] * math.prod(batch)
