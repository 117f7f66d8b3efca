"""One of several specs, or of several pieces of data."""

import math
from collections.abc import Callable
from functools import reduce
from operator import and_, or_
from typing import Any

import torch
from torch import Generator, Tensor

from tensorspecs.containers.padding import blend
from tensorspecs.containers.stacked import Stacked
from tensorspecs.core.arrays import as_tensor
from tensorspecs.core.devices import HOST
from tensorspecs.core.dtypes import widen
from tensorspecs.core.errors import SpecError, refuse_any
from tensorspecs.core.fields import Child
from tensorspecs.core.printing import kind_of
from tensorspecs.core.registry import base_kind, built_in
from tensorspecs.core.report import Fault, Finding
from tensorspecs.core.shapes import Shape, ShapeLike, as_lead, broadcast
from tensorspecs.core.spec import TensorSpec
from tensorspecs.core.trees import (
    device_of,
    entry,
    is_lazy,
    is_non_tensor,
    is_tree,
    join,
    length,
    names_of,
    rebind,
    take,
)
from tensorspecs.kinds import masking, uniform
from tensorspecs.kinds.discrete import EMPTY_ROW
from tensorspecs.kinds.non_tensor import Constant, nested, payloads


@built_in
class Choice(TensorSpec):
    """A member of any one of its choices, which holds for the Choice's whole shape.

    Each row of a batch of samples draws its own choice, among those that its mask leaves a value.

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
        for name in ("shape", "device") if self._of_trees else ("shape", "dtype", "device"):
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
    def _of_trees(self) -> bool:
        return bool(self.choices[0].domain == "composite")

    @property
    def _event_dims(self) -> int:
        return int(self.choices[0]._event_dims)

    @property
    def _mask_ndim(self) -> int:
        return int(self.choices[0]._mask_ndim)

    def _mask_lead(self, mask: Any) -> Shape:
        return tuple(self.choices[0]._mask_lead(mask))

    def _elements(self) -> int:
        return int(self.choices[0]._elements())

    def _is_masked(self, mask: Any) -> bool:
        """Whether a choice may have no value in some row."""
        specs: list[Any] = [self]
        for spec in specs:
            specs += spec._children()
        return mask is not None or any(
            getattr(s._current(), "_mask", None) is not None for s in specs
        )

    def rand(
        self,
        shape: ShapeLike | None = None,
        mask: Any = None,
        generator: Generator | None = None,
        fallback: Any = None,
    ) -> Any:
        lead = as_lead(shape) if mask is None else broadcast(as_lead(shape), self._mask_lead(mask))
        samples = [
            choice.rand(lead, mask, generator, _or_zero(fallback)) for choice in self.choices
        ]
        device = generator.device if generator else device_of(samples) or HOST
        if not self._is_masked(mask):
            return _select(
                samples, uniform.whole(0, len(samples) - 1, lead, torch.int64, device, generator)
            )
        usable = [choice.valid(x, mask) for choice, x in zip(self.choices, samples, strict=True)]
        which, empty = masking.ranks(torch.stack(usable, -1).to(device), None).draw(lead, generator)
        if empty is not None and fallback is None:
            refuse_any(empty, EMPTY_ROW)
        return _select(samples, which)

    def zero(self, shape: ShapeLike | None = None) -> Any:
        return self.choices[0].zero(shape)

    def one(self, shape: ShapeLike | None = None) -> Any:
        return self.choices[min(1, len(self.choices) - 1)].one(shape)

    def _rows(self, val: Any) -> Any:
        """The rows of a batch in which they may have the keys of different choices, or `None`."""
        if is_lazy(val) and val.ndim > self.ndim:
            return val.unbind(0)
        return (
            val
            if self._of_trees and type(val) is tuple and all(map(is_tree, val)) and val
            else None
        )

    def _extent(self, val: Any) -> Shape | None:
        if (rows := self._rows(val)) and (inner := self._extent(rows[0])) is not None:
            return (len(rows), *inner)
        extents = (choice._extent(val) for choice in self.choices)
        return next((extent for extent in extents if extent is not None), None)

    def _lead(self, val: Any) -> Shape:
        return (self._extent(val) or ())[: -self.ndim or None]

    def _inspect(self, val: Any, mask: Any, strict: bool) -> list[Finding]:
        if mask is None and (rows := self._rows(val)):
            return [
                found._replace(stacks=(*found.stacks, (0, i, len(rows))))
                for i, row in enumerate(rows)
                for found in self._inspect(row, None, strict)
            ]
        each = [choice._inspect(val, mask, strict) for choice in self.choices]
        broken = [[f for f in found if f.fault.bad is None and not f.stacks] for found in each]
        # If no choice has the value's structure, its elements may still have been judged.
        usable = [found for found, own in zip(each, broken, strict=True) if all(broken) or not own]
        judged = [[f for f in found if f.fault.bad is not None or f.stacks] for found in usable]
        structure = broken[0] if all(broken) else []
        if not all(judged) or (structure and not isinstance(val, Tensor)):
            return structure
        lead, device = self._lead(val), device_of(val) or HOST
        misses = [reduce(or_, [f.rows(len(lead), device) for f in found]) for found in judged]
        shown = nested(payloads(val), val.shape) if is_non_tensor(val) else val
        fault = Fault(reduce(and_, misses).expand(lead), "is in none of the choices")
        return [*structure, Finding(fault, shown)]

    def type_check(self, value: Any, key: Any = None) -> None:
        self._try_each(lambda choice: choice.type_check(value))

    def _try_each(self, use: Callable[[Any], Any]) -> list[tuple[Any, Any]]:
        """The choices that can be used on a value, with the results; or the first one's error."""
        results, errors = [], []
        for choice in self.choices:
            try:
                results.append((choice, use(choice)))
            except (KeyError, TypeError, SpecError) as error:
                errors.append(error)
        if not results:
            raise errors[0]
        return results

    def project(self, val: Any, mask: Any = None, fallback: Any = None) -> Any:
        projected = self._projection(val, mask, fallback)
        return rebind(val, projected) if is_tree(val) else projected

    def _projection(self, val: Any, mask: Any, fallback: Any) -> Any:
        if mask is None and (rows := self._rows(val)):
            return join([self.project(row.copy(), None, fallback) for row in rows], 0)
        val = val if self._of_trees or self.dtype is None else as_tensor(val)
        options = self._try_each(lambda choice: choice._projection(val, mask, _or_zero(fallback)))
        lead, (first, best) = self._lead(val), options[0]
        usable, member = first.valid(best, mask), first.valid(val, mask)
        for choice, option in options[1:]:
            if is_tree(best) and set(names_of(option)) != set(names_of(best)):
                continue  # its distance is over other entries
            fits, holds = choice.valid(option, mask), choice.valid(val, mask)
            nearer = _advantage(option, best, val, len(lead)) > 0
            better = fits & ~member & (holds | ~usable | nearer)
            best, usable, member = blend(better, option, best), usable | fits, member | holds
        if fallback is None and self._is_masked(mask):
            refuse_any(~usable, EMPTY_ROW)
        return best

    def encode(self, val: Any, *, ignore_device: bool = False, batch_dims: int = 0) -> Any:
        options = {"ignore_device": ignore_device, "batch_dims": batch_dims}
        return self._try_each(lambda choice: choice.encode(val, **options))[0][1]

    def to_numpy(self, val: Any, safe: bool | None = None) -> Any:
        if safe:
            self.assert_is_in(val)
        if rows := self._rows(val):
            return tuple(map(self.to_numpy, rows))
        keys = set(names_of(val)) if is_tree(val) else set()
        return max(self.choices, key=lambda own: len(keys & set(own._names()))).to_numpy(val)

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


def _or_zero(fallback: Any) -> Any:
    """One choice's empty row is no error, as another choice may have a value there."""
    return 0 if fallback is None else fallback


def _select(samples: list[Any], which: Tensor) -> Any:
    """For each cell of `which`, that row of the sample that it names."""
    chosen = samples[0]
    if isinstance(chosen, Tensor):
        for i, sample in enumerate(samples[1:], 1):
            chosen = blend(which.to(sample.device) == i, sample, chosen)
        return chosen
    if not which.numel():
        return chosen
    if not which.ndim:
        return samples[int(which)]
    rows = [_select([take(sample, i) for sample in samples], own) for i, own in enumerate(which)]
    return join(rows, 0)


def _advantage(a: Any, b: Any, x: Any, lead: int) -> Any:
    """For each row, how much nearer to `x` the value `a` is than `b`, in squared distance."""
    if is_tree(a):
        return sum(_advantage(entry(a, n), entry(b, n), entry(x, n), lead) for n in names_of(a))
    if not isinstance(a, Tensor):
        return 0
    # As a product, the difference of the squares survives an `x` that is far from both.
    return (_gap(b, a) * (_gap(a, x) + _gap(b, x)))[..., None].flatten(lead).sum(-1)


def _gap(a: Tensor, other: Any) -> Tensor:
    """`a - b` as finite floats, and exactly for whole numbers that are close."""
    a, b = widen(a.detach()), widen(as_tensor(other).detach())
    real, most = (torch.float32, 1e15) if a.device.type == "mps" else (torch.float64, 1e150)
    gap = a.to(real).nan_to_num().clamp(-most, most) - b.to(real).nan_to_num().clamp(-most, most)
    if a.is_floating_point() or b.is_floating_point():
        return gap
    return torch.where(gap.abs() < 2.0**62, (a.long() - b.long()).to(real), gap)
