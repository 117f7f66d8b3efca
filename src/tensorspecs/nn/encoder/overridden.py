"""A user's module in place of the network for one entry."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor, nn

from tensorspecs.containers.container import project_child
from tensorspecs.containers.slots import blend, move
from tensorspecs.core.arrays import tensor_of
from tensorspecs.core.call import Call
from tensorspecs.core.devices import HOST
from tensorspecs.core.errors import SpecError
from tensorspecs.core.leaf import Leaf
from tensorspecs.core.nested import entries_of, entry, is_non_tensor, is_tree
from tensorspecs.core.shapes import Shape, drop_last
from tensorspecs.core.spec import TensorSpec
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
                trial = codec.spec.to(HOST).expand(2, *codec.spec.shape)
                self.width = self._features(codec, _member(trial, device)).shape[-1]
        except (IndexError, RuntimeError, TypeError) as error:
            raise SpecError(
                f"the module in overrides= fails on values of the spec, which are unscaled: {error}"
            ) from error
        finally:
            for inner, mode in modes.items():
                inner.training = mode

    def forward(self, codec: Child, value: Any, context: Context) -> Tensor:
        if context.live is not None:
            value = _filled(value, _member(codec.spec, context.device), context.live)
        return context.cleared(self._features(codec, value)).to(context.dtype)

    def _features(self, codec: Child, value: Any) -> Tensor:
        spec = codec.spec
        if isinstance(spec, Leaf):
            value = tensor_of(value, spec.shape)
        batch = drop_last(spec._value_shape(value) or (), spec.ndim - codec.batch_dims)
        dtypes = [x.dtype for x in self.module.parameters() if x.is_floating_point()]
        result = self.module(_as_rows(value, batch, dtypes[0] if dtypes else None))
        if not isinstance(result, Tensor) or result.shape[:1] != (math.prod(batch),):
            found = tuple(result.shape) if isinstance(result, Tensor) else type(result).__name__
            raise SpecError(f"the module in overrides= must give a tensor row by row, not {found}")
        return result.reshape(*batch, math.prod(result.shape[1:]))


def _member(spec: TensorSpec, device: torch.device) -> Any:
    """The member that is nearest to zero."""
    return move(project_child(spec, spec.zero(), Call(fallback=0)), device)


def _filled(x: Any, member: Any, live: Tensor) -> Any:
    """A value with a member in its padding, since a module may turn anything else into NaN."""
    if not is_tree(x):
        return blend(live, x, member)
    return {name: _filled(entry(x, name), part, live) for name, part in entries_of(member).items()}


def _as_rows(x: Any, batch: Shape, dtype: torch.dtype | None) -> Any:
    """A value with one batch dim, in plain dicts, with floats in `dtype` and objects in lists."""
    if isinstance(x, Tensor):
        x = x.reshape(math.prod(batch), *x.shape[len(batch) :])
        return x.to(dtype) if dtype and x.is_floating_point() else x
    if is_non_tensor(x):
        return list(payloads(x))
    if is_tree(x):
        return {name: _as_rows(part, batch, dtype) for name, part in entries_of(x).items()}
    return [x] * math.prod(batch)
