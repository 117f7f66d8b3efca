"""One of several specs, or of several pieces of data."""

from collections.abc import Callable
from functools import reduce
from operator import and_, or_
from typing import Any

import torch
from torch import Tensor

from tensorspecs.containers import container
from tensorspecs.containers.container import (
    Container,
    common_dtype,
    draw_child,
    fails_every_row,
    project_child,
)
from tensorspecs.containers.lazy_stack import project_row
from tensorspecs.containers.slots import blend
from tensorspecs.containers.stacked import Stacked
from tensorspecs.containers.tree import sample_shape_of
from tensorspecs.core import nested
from tensorspecs.core.arrays import as_tensor
from tensorspecs.core.call import EMPTY_ROW, Call
from tensorspecs.core.devices import HOST
from tensorspecs.core.dtypes import widen
from tensorspecs.core.errors import SpecError, refuse_any
from tensorspecs.core.fields import Child
from tensorspecs.core.nested import device_of, entry, is_non_tensor, is_tree, join, names_of, take
from tensorspecs.core.printing import kind_of
from tensorspecs.core.registry import base_kind, built_in
from tensorspecs.core.report import Fault, Finding
from tensorspecs.core.shapes import Shape, ShapeLike
from tensorspecs.core.spec import TensorSpec
from tensorspecs.kinds.non_tensor import Constant, as_tuples, payloads
from tensorspecs.supports import masking, uniform


@built_in
class Choice(Container[Any]):
    """The union of several specs: a value is a member if any one of them contains all of it.

    Each row of a batch of samples draws its choice by itself. Under a mask, it draws among the
    choices in which the mask allows a value.

    Args:
        choices: A list of specs of one kind, shape, dtype and device; or of NonTensorData or
            NonTensorStack values.

    Example:
        >>> import tensorspecs as ts
        >>> spec = ts.Choice([ts.Bounded(0, 1, ()), ts.Bounded(5, 6, ())])
        >>> spec.project(torch.tensor([0.5, 2.0, 4.0]))
        tensor([0.5000, 1.0000, 5.0000])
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
        for name in ("shape", "dtype", "device"):
            if name == "dtype" and self._of_trees:
                continue
            values = {getattr(choice, name) for choice in self.choices}
            if len(values) > 1:
                raise SpecError(f"the choices must have one {name}, got {sorted(map(str, values))}")

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        """The shape that all choices have."""
        return self.choices[0].shape  # type: ignore[no-any-return]

    @property
    def dtype(self) -> Any:
        """The dtype of the choices; `None` for Composites with several dtypes."""
        return common_dtype(self.choices)

    @property
    def device(self) -> Any:
        """The device that all choices have."""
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

    def _read_mask(self, mask: Any) -> Any:
        return self.choices[0]._read_mask(mask)

    def _mask_batch(self, mask: Any) -> Shape:
        return tuple(self.choices[0]._mask_batch(mask))

    def _elements(self) -> int:
        return int(self.choices[0]._elements())

    def _is_masked(self, mask: Any) -> bool:
        """Whether there is a mask, in the call or stored, that could leave a choice no value."""
        states = (spec._state() for spec in container.descendants(self))
        return mask is not None or any(state.get("mask") is not None for state in states)

    def _call_for_choices(self, call: Call) -> Call:
        """A row that is empty for one choice is no error, as another may have a value there."""
        if call.fallback is None and self._is_masked(call.mask):
            return call._replace(fallback=0)
        return call

    def _draw_entries(self, sample_shape: Shape, call: Call) -> Any:
        mask, generator, choice_call = call.mask, call.generator, self._call_for_choices(call)
        samples = [draw_child(choice, sample_shape, choice_call) for choice in self.choices]
        device = generator.device if generator else device_of(samples) or HOST
        if not self._is_masked(mask):
            last = len(samples) - 1
            which = uniform.integers(0, last, sample_shape, torch.int64, device, generator)
            return _select(samples, which)
        usable = [choice.valid(x, mask) for choice, x in zip(self.choices, samples, strict=True)]
        ranks = masking.ranks(torch.stack(usable, -1).to(device), None)
        which, empty = ranks.draw(sample_shape, generator)
        if empty is not None and call.fallback is None:
            refuse_any(empty, EMPTY_ROW)
        return _select(samples, which)

    def zero(self, shape: ShapeLike | None = None) -> Any:
        return self.choices[0].zero(shape)

    def one(self, shape: ShapeLike | None = None) -> Any:
        return self.choices[min(1, len(self.choices) - 1)].one(shape)

    def _lazy_rows(self, val: Any) -> Any:
        """The rows of a lazy stack or a tuple, whose keys may differ. Other values give `()`."""
        if nested.is_lazy(val) and val.ndim > self.ndim:
            return val.unbind(0)
        if self._of_trees and type(val) is tuple and all(map(is_tree, val)):
            return val
        return ()

    def _value_shape(self, val: Any) -> Shape | None:
        rows = self._lazy_rows(val)
        if rows and (row_shape := self._value_shape(rows[0])) is not None:
            return (len(rows), *row_shape)
        shapes = (choice._value_shape(val) for choice in self.choices)
        return next((shape for shape in shapes if shape is not None), None)

    def _inspect(self, val: Any, mask: Any, strict: bool) -> list[Finding]:
        if mask is None and (rows := self._lazy_rows(val)):
            by_row = [self._inspect(row, None, strict) for row in rows]
            return container.in_stack(by_row, [0] * len(rows))
        by_choice = [choice._findings(val, mask, strict) for choice in self.choices]
        candidates = [found for found in by_choice if not any(map(fails_every_row, found))]
        structural = []
        if not candidates:
            # No choice has the value's dtype, shape or keys. A tensor's elements are still checked.
            structural = list(filter(fails_every_row, by_choice[0]))
            candidates = [[f for f in found if not fails_every_row(f)] for found in by_choice]
        if not all(candidates) or (structural and not isinstance(val, Tensor)):
            return structural
        batch, device = sample_shape_of(self, val), device_of(val) or HOST
        misses = [reduce(or_, [f.rows(len(batch), device) for f in found]) for found in candidates]
        fault = Fault(reduce(and_, misses).expand(batch), "is in none of the choices")
        if is_non_tensor(val):
            val = as_tuples(payloads(val), val.shape)
        return [*structural, Finding(fault, val)]

    def type_check(self, value: Any, key: Any = None) -> None:
        self._try_each(lambda choice: choice.type_check(value))

    def _try_each(self, use: Callable[[Any], Any]) -> list[tuple[Any, Any]]:
        """Each choice for which `use` succeeds, with its result. If none does, the first error."""
        results, errors = [], []
        for choice in self.choices:
            try:
                results.append((choice, use(choice)))
            except (KeyError, TypeError, SpecError) as error:
                errors.append(error)
        if not results:
            raise errors[0]
        return results

    def _projection(self, val: Any, mask: Any, fallback: Any) -> Any:
        if mask is None and (rows := self._lazy_rows(val)):
            return join([project_row(self, row.copy(), Call(None, fallback)) for row in rows], 0)
        if not self._of_trees and self.dtype is not None:
            val = as_tensor(val)
        call = self._call_for_choices(Call(mask, fallback))
        (first, best), *others = self._try_each(lambda choice: project_child(choice, val, call))
        batch_dims = len(sample_shape_of(self, val))
        # For each row: whether `best` is a member, and whether `val` is in a choice seen so far.
        usable, settled = first.valid(best, mask), first.valid(val, mask)
        for choice, option in others:
            if is_tree(best) and set(names_of(option)) != set(names_of(best)):
                continue  # its distance is over other entries
            fits, contains = choice.valid(option, mask), choice.valid(val, mask)
            nearer = _advantage(option, best, val, batch_dims) > 0
            best = blend(fits & ~settled & (contains | ~usable | nearer), option, best)
            usable, settled = usable | fits, settled | contains
        if fallback is None and self._is_masked(mask):
            refuse_any(~usable, EMPTY_ROW)
        return best

    def encode(
        self, val: Any, *, ignore_device: bool = False, batch_dims: int = 0, copy: bool = True
    ) -> Any:
        options = (ignore_device, batch_dims, "error")
        results = self._try_each(lambda choice: container.encode_child(choice, val, *options))
        first = results[0][1]
        # Choices may read the data differently, as Composites of different dtypes do.
        if not all(_have_one_form(encoded, first) for _, encoded in results):
            for choice, encoded in results:
                if choice.is_in(encoded):
                    return encoded
        return first

    def to_numpy(self, val: Any, safe: bool | None = None, *, copy: bool = True) -> Any:
        if safe:
            self.assert_is_in(val)
        if rows := self._lazy_rows(val):
            return tuple(map(self.to_numpy, rows))
        # One choice converts all rows, so it must not judge those that are of another.
        if not is_tree(val):
            return container.child_to_numpy(self.choices[0], val, safe=False)
        keys = set(names_of(val))

        def fit(choice: TensorSpec) -> tuple[int, bool]:
            """How many of the value's keys a choice has, and whether it has the value's form."""
            has_form = not any(map(fails_every_row, choice._findings(val, None, False)))
            return len(keys & set(choice._names())), has_form

        return container.child_to_numpy(max(self.choices, key=fit), val, safe=False)

    def cardinality(self) -> int | float:
        return container.count_alternatives(self.choices)

    def enumerate(self, use_mask: bool = False) -> Any:
        """List the values of one choice after another. A value in several choices is repeated.

        Args:
            use_mask: Leave out the values that a stored mask forbids.

        Returns:
            The values along a new first dim.

        Example:
            >>> import tensorspecs as ts
            >>> ts.Choice([ts.Categorical(2), ts.Categorical(2, start=5)]).enumerate()
            tensor([0, 1, 5, 6])
        """
        lists = self._enumerate_each(self.choices, use_mask, sum)
        if isinstance(lists[0], Tensor):
            return torch.cat(lists)
        return join([take(values, i) for values in lists for i in range(nested.length(values))], 0)


def _as_spec(choice: Any) -> TensorSpec:
    if isinstance(choice, TensorSpec):
        return choice.clone()
    if not is_non_tensor(choice):
        raise TypeError(f"a choice is a spec, NonTensorData or NonTensorStack, got {choice!r:.60}")
    if hasattr(choice, "tensordicts"):
        return Stacked(*map(_as_spec, choice.tensordicts), dim=choice.stack_dim)
    return Constant(choice.shape, choice.device, example_data=choice.data, batched=True)


def _select(samples: list[Any], which: Tensor) -> Any:
    """For each element of `which`, that row of the sample that it names."""
    chosen = samples[0]
    device = device_of(chosen)
    if device is not None and all(_have_one_form(sample, chosen) for sample in samples):
        for i, sample in enumerate(samples[1:], 1):
            chosen = nested.rebind(chosen, blend(which.to(device) == i, sample, chosen))
        return chosen
    if not which.numel():
        return chosen
    if not which.ndim:
        return samples[int(which)]
    rows = [_select([take(sample, i) for sample in samples], row) for i, row in enumerate(which)]
    return join(rows, 0)


def _have_one_form(a: Any, b: Any) -> bool:
    """Whether two values are tensors, or trees of tensors that are alike but for their elements."""
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return a.is_nested or (a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device)
    if not (is_tree(a) and is_tree(b)) or nested.is_lazy(a) or set(names_of(a)) != set(names_of(b)):
        return False
    return all(_have_one_form(entry(a, name), entry(b, name)) for name in names_of(a))


def _advantage(a: Any, b: Any, x: Any, batch_dims: int) -> Any:
    """For each row, how much nearer to `x` the value `a` is than `b`, in squared distance."""
    if is_tree(a):
        triples = [(entry(a, name), entry(b, name), entry(x, name)) for name in names_of(a)]
        return sum(_advantage(*triple, batch_dims) for triple in triples)
    if not isinstance(a, Tensor):
        return 0
    # Subtracting the two squares would round to zero for an `x` that is far from both.
    by_element = _gap(b, a) * (_gap(a, x) + _gap(b, x))
    return by_element[..., None].flatten(batch_dims).sum(-1)


def _gap(a: Tensor, other: Any) -> Tensor:
    """`a - b` as finite floats, and exactly for integers that are close."""
    a, b = widen(a.detach()), widen(as_tensor(other).detach())
    real, limit = torch.float64, 1e150  # the product of two gaps must stay finite
    if a.device.type == "mps":
        real, limit = torch.float32, 1e15
    finite_a, finite_b = (x.to(real).nan_to_num().clamp(-limit, limit) for x in (a, b))
    gap = finite_a - finite_b
    if a.is_floating_point() or b.is_floating_point():
        return gap
    return torch.where(gap.abs() < 2.0**62, (a.long() - b.long()).to(real), gap)
