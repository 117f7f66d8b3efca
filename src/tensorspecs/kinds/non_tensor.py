"""Data that is not a tensor, which tensordict carries as NonTensorData or NonTensorStack."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Generator

from tensorspecs.core.devices import HOST, DeviceLike, as_device
from tensorspecs.core.dtypes import as_dtype
from tensorspecs.core.errors import SpecError
from tensorspecs.core.fields import Static, same_value
from tensorspecs.core.printing import kind_of
from tensorspecs.core.registry import built_in
from tensorspecs.core.report import Fault, Finding
from tensorspecs.core.shapes import Shape, ShapeLike, as_lead, as_shape, concrete, ends_with
from tensorspecs.core.spec import TensorSpec
from tensorspecs.core.trees import is_batched_tree, is_non_tensor


def wrap(data: Any, batch: Shape, device: torch.device | None) -> Any:
    """One payload that stands for a whole batch."""
    from tensordict import NonTensorData

    return NonTensorData(data, batch_size=batch, device=device)


def wrap_each(make: Callable[[], Any], batch: Shape, device: torch.device | None) -> Any:
    """A batch whose elements come, in row-major order, wrapped from `make`."""
    from tensordict import NonTensorStack

    if 0 in batch:
        return wrap(None, batch, device)
    if not batch:
        return make()
    return NonTensorStack(*[wrap_each(make, batch[1:], device) for _ in range(batch[0])])


def payloads(wrapped: Any) -> Iterator[Any]:
    """The payload of every element of a batch, in row-major order."""
    if hasattr(wrapped, "tensordicts"):
        rows = wrapped.tolist()
        for _ in range(wrapped.ndim - 1):
            rows = itertools.chain.from_iterable(rows)
        yield from rows
    else:
        yield from [wrapped.data] * math.prod(wrapped.shape)


def nested(flat: Iterator[Any], batch: Shape) -> Any:
    """Values in row-major order as nested tuples."""
    return tuple(nested(flat, batch[1:]) for _ in range(batch[0])) if batch else next(flat)


class Opaque(TensorSpec):
    """What the kinds share whose elements are Python objects."""

    device = Static[torch.device | None](as_device, default=None)

    def _size(self, shape: ShapeLike | None) -> Shape:
        return (*as_lead(shape), *concrete(self.shape))

    def _refuse(self, mask: Any) -> None:
        if mask is not None:
            raise SpecError(f"a {kind_of(self)} takes no mask; only the categorical kinds do")

    def type_check(self, value: Any, key: Any = None) -> None:
        """Does nothing, as such data has no dtype."""

    def _extent(self, val: Any) -> Shape | None:
        return tuple(val.shape) if is_non_tensor(val) else None

    def _inspect(self, val: Any, mask: Any, strict: bool) -> list[Finding]:
        self._refuse(mask)
        if isinstance(val, torch.Tensor) or is_batched_tree(val):
            return [Finding(Fault(None, f"is a {type(val).__name__}, not non-tensor data"))]
        if is_non_tensor(val) and not ends_with(val.shape, self.shape):
            shapes = f"{tuple(val.shape)}, which does not end in {tuple(self.shape)}"
            return [Finding(Fault(None, f"has shape {shapes}"))]
        return self._inspect_elements(val)

    def _inspect_elements(self, val: Any) -> list[Finding]:
        return []

    def _judge(self, val: Any, rules: Mapping[str, Callable[[Any], object]]) -> list[Finding]:
        """Apply rules, each true of a bad payload, to every element. A bare payload is one."""
        batch = self._extent(val) or ()
        values = list(payloads(val)) if is_non_tensor(val) else [val]
        tree = nested(iter(values), batch)
        flags = {reason: [bool(rule(value)) for value in values] for reason, rule in rules.items()}
        return [
            Finding(
                Fault(torch.tensor(bad, dtype=torch.bool, device=HOST).view(batch), reason), tree
            )
            for reason, bad in flags.items()
        ]


@built_in
class NonTensor(Opaque):
    """Any data but tensors. Its samples hold `example_data`.

    Args:
        shape: The batch size of a sample.
        device: The device that samples are labelled with, if any.
        dtype: Kept for code written for TorchRL; it has no effect.
        example_data: The payload of samples.
        batched: Whether one payload stands for a whole batch of samples.
        feature_dims: How many trailing dims one payload stands for, by default all of `shape`.
    """

    example_data = Static[Any](lambda data: data, default=None)
    batched = Static(bool, default=False, compare=False)
    feature_dims = Static(int, default=0, compare=False)
    dtype = Static[torch.dtype | None](as_dtype, default=None, compare=False)

    def __init__(
        self,
        shape: ShapeLike = (1,),
        device: DeviceLike | None = None,
        dtype: torch.dtype | None = None,
        example_data: Any = None,
        batched: bool | None = None,
        feature_dims: int | None = None,
    ) -> None:
        if batched is not None and feature_dims is not None:
            raise SpecError("give a NonTensor either batched or feature_dims, not both")
        if feature_dims is None:
            feature_dims = 0 if batched else len(as_shape(shape))
        own = {"example_data": example_data, "batched": bool(batched), "feature_dims": feature_dims}
        self._declare({"shape": shape, "device": device, "dtype": dtype, **own})

    def _validate(self) -> None:
        if self.feature_dims < 0:
            raise SpecError(f"feature_dims counts dims, so it cannot be {self.feature_dims}")

    def _holding(self, data: Any, size: Shape) -> Any:
        stacked = max(len(size) - self.feature_dims, 0) if self.feature_dims else 0
        if 0 in size[:stacked]:
            return wrap(data, size, self.device)
        return wrap_each(
            lambda: wrap(data, size[stacked:], self.device), size[:stacked], self.device
        )

    def rand(
        self,
        shape: ShapeLike | None = None,
        mask: Any = None,
        generator: Generator | None = None,
        fallback: Any = None,
    ) -> Any:
        self._refuse(mask)
        return self.zero(shape)

    def zero(self, shape: ShapeLike | None = None) -> Any:
        return self._holding(self.example_data, self._size(shape))

    def one(self, shape: ShapeLike | None = None) -> Any:
        return self.zero(shape)

    def project(self, val: Any, mask: Any = None, fallback: Any = None) -> Any:
        if not self.is_in(val, mask):
            raise SpecError(
                f"no member of this {kind_of(self)} is nearest, as its {self.check(val)}"
            )
        return val

    def encode(self, val: Any, *, ignore_device: bool = False, batch_dims: int = 0) -> Any:
        if is_non_tensor(val):
            return val
        if batch_dims and isinstance(val, str):
            raise SpecError(f"expected a batch, got the one string {val!r:.40}")
        if batch_dims:
            rows = [self.encode(row, batch_dims=batch_dims - 1) for row in val]
        elif type(val) is tuple and math.prod(self.shape) > 1 and len(val) == self.shape[0]:
            rows = [self[0].encode(row) for row in val]  # as `to_numpy` writes payloads that differ
        else:
            return self._holding(val, self._size(None))
        return wrap_each(iter(rows).__next__, (len(rows),), self.device)

    def to_numpy(self, val: Any, safe: bool | None = None) -> Any:
        """The payload; nested tuples of payloads for a batch, or if they differ."""
        if safe:
            self.assert_is_in(val)
        if not is_non_tensor(val):
            return val
        if val.ndim > self.ndim:
            return tuple(map(self.to_numpy, val.unbind(0)))
        if not hasattr(val, "tensordicts"):
            return val.data
        first, *others = list(payloads(val)) or [self.example_data]
        alike = all(same_value(first, other) for other in others)
        return first if alike else nested(payloads(val), val.shape)


@built_in
class Constant(NonTensor):
    """Exactly its `example_data`: the form in which a Choice holds non-tensor data."""

    def _inspect_elements(self, val: Any) -> list[Finding]:
        return self._judge(
            val, {"is another value": lambda x: not same_value(x, self.example_data)}
        )

    def project(self, val: Any, mask: Any = None, fallback: Any = None) -> Any:
        if self.is_in(val, mask):
            return val
        return self._holding(self.example_data, self._extent(val) or self._size(None))

    def cardinality(self) -> int:
        return 1

    def enumerate(self, use_mask: bool = False) -> Any:
        return self.zero((1,))
