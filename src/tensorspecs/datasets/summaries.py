"""What `infer` needs to know of data to choose its spec, in a form that adds up over chunks."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from decimal import ROUND_CEILING, ROUND_FLOOR, Context
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tensorspecs.containers import Composite
from tensorspecs.core.arrays import as_tensor
from tensorspecs.core.dtypes import Number, as_dtype, dtype_name, widen
from tensorspecs.core.errors import Key, SpecError, at_key
from tensorspecs.core.nested import entry, is_batched_tree, is_non_tensor, is_tree, names_of
from tensorspecs.core.shapes import Shape
from tensorspecs.core.spec import TensorSpec
from tensorspecs.kinds import Binary, Bounded, Categorical, NonTensor, OneHot, Unbounded
from tensorspecs.statistics.names import Ignore

#: A single integer in each row is taken for a category if all lie in this many from 0 on.
MAX_CATEGORIES = 256


@dataclass(frozen=True)
class Numbers:
    """The summary of tensors."""

    shape: Shape
    dtype: torch.dtype
    device: torch.device
    count: int = 0
    low: Number = math.inf
    high: Number = -math.inf
    nan: bool = False
    one_hot: bool = True
    #: With `per_element`, the minimum and the maximum of each element, stacked.
    extremes: Tensor | None = None
    labels: tuple[str, ...] | None = None

    def merged(self, other: "Numbers") -> "Numbers":
        if self.dtype != other.dtype:
            both = f"{dtype_name(self.dtype)} and {dtype_name(other.dtype)}"
            raise SpecError(f"the data is stored as both {both}, but a spec has one dtype")
        if self.labels and other.labels and self.labels != other.labels:
            both = f"{list(self.labels)} and {list(other.labels)}"
            raise SpecError(f"the data is labelled both {both}")
        extremes = labels = None
        if self.shape == other.shape:
            labels = self.labels or other.labels
            if self.extremes is not None and other.extremes is not None:
                lows, highs = torch.stack([self.extremes, other.extremes], 1)
                extremes = torch.stack([lows.amin(0), highs.amax(0)])
        return Numbers(
            _common_shape(self.shape, other.shape),
            self.dtype,
            self.device,
            self.count + other.count,
            min(self.low, other.low),
            max(self.high, other.high),
            self.nan or other.nan,
            self.one_hot and other.one_hot,
            extremes,
            labels,
        )

    def spec(self) -> TensorSpec:
        shape, device, dtype = self.shape, self.device, self.dtype
        if self.nan or self.low == math.inf or self.high == -math.inf:
            return Unbounded(shape, device, dtype, labels=self.labels)
        if dtype.is_floating_point:
            return self._bounded(
                partial(_rounded, rounding=ROUND_FLOOR), partial(_rounded, rounding=ROUND_CEILING)
            )
        width = shape[-1] if shape else 0
        if self.one_hot and width > 1 and self.count > width * width:  # fewer rows may be chance
            return OneHot(width, shape, device, dtype)
        if dtype is torch.bool:
            return Binary(None, shape, device, dtype)
        if dtype is torch.uint8 and len(shape) > 1:  # an image
            return Bounded(0, 255, shape, device, dtype)
        if shape in ((), (1,)) and self.low >= 0 and self.high < MAX_CATEGORIES:
            return Categorical(int(self.high) + 1, shape, device, dtype)
        return self._bounded(int, int)

    def _bounded(self, lower: Callable[[Any], Number], upper: Callable[[Any], Number]) -> Bounded:
        low: Any = lower(self.low)
        high: Any = upper(self.high)
        if self.extremes is not None and self.shape:
            lows, highs = self.extremes.flatten(1).tolist()
            # An element that is always infinite has no bound on the finite side.
            lows = [-math.inf if x == math.inf else lower(x) for x in lows]
            highs = [math.inf if x == -math.inf else upper(x) for x in highs]
            dtype = torch.float64 if self.dtype.is_floating_point else self.dtype
            bounds = torch.tensor([lows, highs], dtype=dtype, device="cpu")
            low, high = bounds.reshape(2, *self.shape)
        return Bounded(low, high, self.shape, self.device, self.dtype, labels=self.labels)


@dataclass(frozen=True)
class Objects:
    """The summary of strings and other Python objects."""

    shape: Shape = ()

    def merged(self, other: "Objects") -> "Objects":
        return Objects(_common_shape(self.shape, other.shape))

    def spec(self) -> TensorSpec:
        return NonTensor(self.shape)


@dataclass(frozen=True)
class Entries:
    """The summary of nested values."""

    entries: dict[str, Any]
    shape: Shape = ()

    def merged(self, other: "Entries") -> "Entries":
        unshared = self.entries.keys() ^ other.entries.keys()
        if unshared:
            raise at_key(min(unshared), SpecError("only some of the data has this entry"))
        both = _each(self.entries, lambda name: merged(self.entries[name], other.entries[name]))
        return Entries(both, self.shape)

    def spec(self) -> TensorSpec:
        specs = {name: summary.spec() for name, summary in self.entries.items()}
        return Composite(specs, shape=self.shape)


Summary = Numbers | Objects | Entries


def merged(a: Any, b: Any) -> Summary:
    """The summary of the data of both."""
    if type(a) is not type(b):
        raise SpecError("the data is of different kinds in different places")
    both: Summary = a.merged(b)
    return both


def _common_shape(a: Shape, b: Shape) -> Shape:
    """The shape that is dynamic where the two differ."""
    if len(a) != len(b):
        raise SpecError(f"the data has the shapes {a} and {b}, which differ in ndim")
    return tuple(x if x == y else -1 for x, y in zip(a, b, strict=True))


def _rounded(bound: Number, rounding: str) -> float:
    """The bound rounded outward to one digit, so that -0.93 becomes -1."""
    if math.isinf(bound):
        return bound
    rounded = float(Context(prec=1, rounding=rounding).create_decimal_from_float(bound))
    if math.isinf(rounded):
        return bound
    return rounded + 0.0  # which turns -0.0 into 0.0


def _each(names: Iterable[str], make: Callable[[str], Summary]) -> dict[str, Summary]:
    """`make` for each name of an entry, with that name added to any error."""
    made = {}
    for name in names:
        try:
            made[name] = make(name)
        except SpecError as error:
            raise at_key(name, error) from None
    return made


@dataclass
class Summariser:
    """Summarises one value, all of whose tensors must have the same batch dims."""

    batch_dims: int
    per_element: bool = False
    ignore: Ignore = field(default_factory=Ignore)
    batch: Shape | None = None

    def of(self, data: Any, key: Key = ()) -> Summary:
        """The summary of the value, or of its entry at a key."""
        if is_tree(data):
            for name in names_of(data):
                if not isinstance(name, str):
                    raise SpecError(f"the keys of the data must be strings, got {name!r:.60}")
            names = [name for name in names_of(data) if (*key, name) not in self.ignore]
            shape: Shape = ()
            if is_batched_tree(data):
                shape = tuple(data.shape[self.batch_dims :])
            return Entries(
                _each(names, lambda name: self.of(entry(data, name), (*key, name))), shape
            )
        if is_non_tensor(data):
            return Objects(tuple(data.shape[self.batch_dims :]))
        if not _is_numeric(data):
            return Objects()
        if isinstance(data, list | tuple) and len({getattr(x, "shape", ()) for x in data}) > 1:
            raise SpecError("the tensors differ in shape; pad them, or make them a nested tensor")
        if not isinstance(data, Tensor):
            data = as_tensor(data)
        return self._of_tensor(data)

    def _of_tensor(self, x: Tensor) -> Numbers:
        batch_dims = self.batch_dims
        if x.ndim < batch_dims:
            raise SpecError(
                f"data of {x.ndim} dims has no {batch_dims} batch dims; lower batch_dims"
            )
        if x.is_nested:
            return _ragged(x, batch_dims)
        batch, shape = tuple(x.shape[:batch_dims]), tuple(x.shape[batch_dims:])
        if self.batch is None:
            self.batch = batch
        if batch != self.batch:
            raise SpecError(f"its batch dims are {batch}, but others have {self.batch}")
        summary = _numbers(x, shape)
        if not self.per_element or not summary.count:
            return summary
        rows = widen(x.detach()).reshape(-1, *shape)
        return replace(summary, extremes=torch.stack(rows.aminmax(dim=0)))


def _is_numeric(data: Any) -> bool:
    while isinstance(data, list | tuple) and data:
        data = data[0]
    if isinstance(data, np.ndarray | np.generic):
        return data.dtype.kind not in "OSU"
    return isinstance(data, Tensor | int | float)


def _ragged(x: Tensor, batch_dims: int) -> Numbers:
    rows = [_numbers(row, tuple(row.shape[max(batch_dims - 1, 0) :])) for row in x.unbind()]
    summary = replace(reduce(Numbers.merged, rows), one_hot=False)
    if batch_dims == 0:
        return replace(summary, shape=(len(rows), *summary.shape))
    return summary


def _numbers(x: Tensor, shape: Shape) -> Numbers:
    try:
        dtype = as_dtype(x.dtype)
    except TypeError as error:
        raise SpecError(str(error)) from None
    if x.layout != torch.strided:
        raise SpecError("the tensor is sparse, and specs describe dense ones; use .to_dense()")
    if not x.numel() or x.is_meta:
        return Numbers(shape, dtype, x.device)
    x = widen(x.detach())
    low, high = (extreme.item() for extreme in x.aminmax())
    if math.isnan(low):
        return Numbers(shape, dtype, x.device, nan=True)
    bits = not dtype.is_floating_point and bool(shape) and (low, high) == (0, 1)
    one_hot = bits and bool((x.sum(-1) == 1).all())
    return Numbers(shape, dtype, x.device, x.numel(), low, high, False, one_hot)
