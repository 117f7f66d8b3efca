"""One of several specs, or of several pieces of data."""

import math
from functools import reduce
from operator import and_, or_
from typing import Any

import torch
from torch import Generator, Tensor

from tensorspecs.containers.stacked import Stacked
from tensorspecs.core.devices import HOST
from tensorspecs.core.dtypes import widen
from tensorspecs.core.errors import SpecError
from tensorspecs.core.fields import Child
from tensorspecs.core.printing import kind_of
from tensorspecs.core.registry import base_kind, built_in
from tensorspecs.core.report import Fault, Finding
from tensorspecs.core.shapes import Shape, ShapeLike, as_lead, broadcast
from tensorspecs.core.spec import TensorSpec
from tensorspecs.core.trees import device_of, is_non_tensor, join, length, take
from tensorspecs.kinds import uniform
from tensorspecs.kinds.non_tensor import Constant, nested, payloads


@built_in
class Choice(TensorSpec):
    """A member of any one of its choices, which holds for the Choice's whole shape.

    Each row of a batch of samples draws its own choice.

    Args:
        choices: A list of specs of one kind, shape, dtype and device; or of NonTensorData or
            NonTensorStack values.
    """

    choices = Child[list[Any]](list)

    def __init__(self, choices: list[Any]) -> None:
        if not isinstance(choices, list):
            raise TypeError(f"the choices must be a list, got a {type(choices).__name__}")
        specs = [_as_spec(choice) for choice in choices]
        if any(not isinstance(spec, base_kind(type(specs[0]))) for spec in specs):
            raise TypeError(f"the choices must be of one kind, got {[kind_of(s) for s in specs]}")
        self._declare({"choices": specs})

    def _validate(self) -> None:
        if not self.choices:
            raise SpecError("a Choice needs at least one choice")
        trees = self.choices[0].domain == "composite"
        for name in ("shape", "device") if trees else ("shape", "dtype", "device"):
            values = {getattr(choice, name) for choice in self.choices}
            if len(values) > 1:
                raise SpecError(f"the choices must have one {name}, got {sorted(map(str, values))}")

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        return self.choices[0].shape  # type: ignore[no-any-return]

    @property
    def dtype(self) -> Any:
        return self.choices[0].dtype

    @property
    def device(self) -> Any:
        return self.choices[0].device

    @property
    def num_choices(self) -> int:
        """How many choices there are."""
        return len(self.choices)

    @property
    def _event_dims(self) -> int:
        return int(self.choices[0]._event_dims)

    @property
    def _mask_ndim(self) -> int:
        return int(self.choices[0]._mask_ndim)

    def type_check(self, value: Any, key: Any = None) -> None:
        self.choices[0].type_check(value)

    def _mask_lead(self, mask: Any) -> Shape:
        return tuple(self.choices[0]._mask_lead(mask))

    def _elements(self) -> int:
        return int(self.choices[0]._elements())

    def rand(
        self,
        shape: ShapeLike | None = None,
        mask: Any = None,
        generator: Generator | None = None,
        fallback: Any = None,
    ) -> Any:
        lead = as_lead(shape) if mask is None else broadcast(as_lead(shape), self._mask_lead(mask))
        samples = [choice.rand(lead, mask, generator, fallback) for choice in self.choices]
        device = generator.device if generator else device_of(samples) or HOST
        return _select(
            samples, uniform.whole(0, len(samples) - 1, lead, torch.int64, device, generator)
        )

    def zero(self, shape: ShapeLike | None = None) -> Any:
        return self.choices[0].zero(shape)

    def one(self, shape: ShapeLike | None = None) -> Any:
        return self.choices[min(1, len(self.choices) - 1)].one(shape)

    def _extent(self, val: Any) -> Shape | None:
        extents = (choice._extent(val) for choice in self.choices)
        return next((extent for extent in extents if extent is not None), None)

    def _inspect(self, val: Any, mask: Any, strict: bool) -> list[Finding]:
        if hasattr(val, "tensordicts") and not is_non_tensor(val) and val.ndim > self.ndim:
            rows = val.unbind(0)  # the rows of a lazy stack may have the keys of different choices
            return [
                found._replace(stacks=(*found.stacks, (0, i, len(rows))))
                for i, row in enumerate(rows)
                for found in self._inspect(row, mask, strict)
            ]
        each = [choice._inspect(val, mask, False) for choice in self.choices]
        broken = [[f for f in found if f.fault.bad is None and not f.stacks] for found in each]
        # If no choice has the value's structure, its elements may still have been judged.
        usable = [found for found, own in zip(each, broken, strict=True) if all(broken) or not own]
        judged = [[f for f in found if f.fault.bad is not None or f.stacks] for found in usable]
        structure = broken[0] if all(broken) else []
        if not all(judged) or (structure and not isinstance(val, Tensor)):
            return structure
        lead = (self._extent(val) or ())[: -self.ndim or None]
        device = device_of(val) or HOST
        misses = [reduce(or_, [f.rows(len(lead), device) for f in found]) for found in judged]
        shown = nested(payloads(val), val.shape) if is_non_tensor(val) else val
        fault = Fault(reduce(and_, misses).expand(lead), "is in none of the choices")
        return [*structure, Finding(fault, shown)]

    def project(self, val: Any, mask: Any = None, fallback: Any = None) -> Any:
        """The nearest of the choices' projections. Other data is kept, or goes to the first."""
        if not isinstance(val, Tensor):
            return val if self.is_in(val, mask) else self.choices[0].project(val, mask, fallback)
        options = [choice.project(val, mask, fallback) for choice in self.choices]
        exact = torch.float32 if val.device.type == "mps" else torch.float64
        target = val.detach().to(exact).nan_to_num(0.0, 1e30, -1e30)
        gaps = torch.stack([option.detach().to(exact).nan_to_num() for option in options]) - target
        distances = gaps.square()[..., None].flatten(val.ndim - self.ndim + 1).sum(-1)
        members = torch.stack([choice.valid(val, mask) for choice in self.choices])
        return _select(options, distances.masked_fill(members, -1).argmin(0))

    def encode(self, val: Any, *, ignore_device: bool = False, batch_dims: int = 0) -> Any:
        return self.choices[0].encode(val, ignore_device=ignore_device, batch_dims=batch_dims)

    def to_numpy(self, val: Any, safe: bool | None = None) -> Any:
        if safe:
            self.assert_is_in(val)
        return self.choices[0].to_numpy(val)

    def cardinality(self) -> int | float:
        counts = [choice.cardinality() for choice in self.choices]
        return math.inf if math.inf in counts else sum(counts)

    def enumerate(self, use_mask: bool = False) -> Any:
        """The values of one choice after another; a value of several choices is repeated."""
        if not use_mask:
            self._check_enumerable(self.cardinality())
        lists = [choice.enumerate(use_mask) for choice in self.choices]
        if isinstance(lists[0], Tensor):
            return torch.cat(lists)
        return join([take(values, i) for values in lists for i in range(length(values))], 0)


def _as_spec(choice: Any) -> TensorSpec:
    if isinstance(choice, TensorSpec):
        return choice.clone()
    if not is_non_tensor(choice):
        raise TypeError(f"a choice is a spec, NonTensorData or NonTensorStack, got {choice!r:.60}")
    if hasattr(choice, "tensordicts"):
        return Stacked(*map(_as_spec, choice.tensordicts), dim=choice.stack_dim)
    return Constant(choice.shape, choice.device, example_data=choice.data, batched=True)


def _select(samples: list[Any], which: Tensor) -> Any:
    """For each cell of `which`, that row of the sample that it names."""
    first = samples[0]
    if isinstance(first, Tensor):
        chosen = widen(first)
        which = which.to(first.device)[(..., *[None] * (first.ndim - which.ndim))]
        for i, sample in enumerate(samples[1:], 1):
            chosen = torch.where(which == i, widen(sample), chosen)
        return chosen.to(first.dtype)
    if not which.numel():
        return first
    if not which.ndim:
        return samples[int(which)]
    rows = [_select([take(sample, i) for sample in samples], own) for i, own in enumerate(which)]
    return join(rows, 0)
