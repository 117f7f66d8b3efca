"""A spec from data."""

import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from decimal import ROUND_CEILING, ROUND_FLOOR, Context
from functools import reduce
from typing import Any, Self, overload

import numpy as np
import torch
from torch import Tensor

from tensorspecs.containers import Composite
from tensorspecs.core.arrays import as_tensor
from tensorspecs.core.devices import HOST
from tensorspecs.core.dtypes import as_dtype, dtype_name, widen
from tensorspecs.core.errors import Key, SpecError, dotted, errors_at_key
from tensorspecs.core.nested import entry, is_batched_tree, is_non_tensor, is_tree, names_of
from tensorspecs.core.shapes import Shape
from tensorspecs.core.spec import TensorSpec
from tensorspecs.datasets.chunks import Chunk
from tensorspecs.datasets.columns import STORED_TWICE, Undecoded
from tensorspecs.datasets.keys import Ignore
from tensorspecs.datasets.scan import Accumulator, scan, warn_of_notes
from tensorspecs.datasets.selection import Selection
from tensorspecs.kinds import Binary, Bounded, Categorical, NonTensor, OneHot, Unbounded
from tensorspecs.statistics.stats import flat_name

#: A single integer in each row is taken for a category if all lie in this many from 0 on.
MAX_CATEGORIES = 256
#: The names of numbers that go on growing with more or longer episodes, and so get no bounds.
COUNTER = re.compile(
    r"(.*\.)?(index|t|(frame|episode|step)(_index|_id)?|(\w*_)?time(_?stamp|_?step)?s?(_[mun]?s)?)"
)


@overload
def infer(
    data: Mapping[str, object],
    batch_dims: int = 1,
    *,
    episodes: str | None = None,
    ignore: str | Iterable[str | Key] = (),
    per_element: bool = False,
) -> Composite: ...


@overload
def infer(
    data: object,
    batch_dims: int = 1,
    *,
    episodes: str | None = None,
    ignore: str | Iterable[str | Key] = (),
    per_element: bool = False,
) -> TensorSpec: ...


def infer(
    data: object,
    batch_dims: int = 1,
    *,
    episodes: str | None = None,
    ignore: str | Iterable[str | Key] = (),
    per_element: bool = False,
) -> TensorSpec:
    """Make a spec that contains the data. It is a draft: data shows only some of what is allowed.

    The first line of this table that fits decides.

    | data | spec |
    |---|---|
    | no values, a NaN, or a counter or a time by name, such as `frame_index` | Unbounded |
    | floats | Bounded by their range, rounded outward to one digit |
    | one-hot rows, more of them than categories | OneHot |
    | bools | Binary |
    | uint8 of two or more dims | `Bounded(0, 255)` |
    | one integer from 0 to 255 for each row | Categorical |
    | other integers | Bounded by their range |
    | strings and other objects | NonTensor |

    A dim that varies among files, or within a nested tensor, becomes -1. A lazy stack whose members
    differ in shape is refused. LeRobot's labels are kept, and Minari's `infos` are left out. A
    file's `arm/pos` becomes the nested key `("arm", "pos")`, while `arm.pos` stays one key, as in
    LeRobot's batches.

    Args:
        data: A tensor, an array, or a nested mapping or TensorDict of them. Or a path or a list of
            paths that `check_dataset` reads, whose data is streamed.
        batch_dims: How many leading dims count samples, and so are no part of the spec's shape.
        episodes: A pattern for the groups of a file that are episodes, such as `"data/demo_*"`.
        ignore: A name such as `"arm.pos"`, or a list of names or nested keys, to leave out. They
            may have wildcards.
        per_element: Give each element of a Bounded, other than an image, its own bounds.

    Returns:
        The spec. A file's arrays that hold no rows are left out, with a warning.

    Raises:
        SpecError: If no spec describes the data, or some of a file cannot be read.

    Example:
        >>> import tensorspecs as ts
        >>> ts.infer(torch.tensor([[0.25, -0.93], [0.5, 0.97]]))
        Bounded(low=-1, high=1, shape=(2,), dtype=float32, device=cpu)
        >>> ts.infer({"move": torch.tensor([0, 3, 1])})["move"]
        Categorical(n=4, shape=(), dtype=int64, device=cpu)
    """
    selection = Selection(None, batch_dims, episodes, Ignore(ignore))
    if isinstance(data, Iterator):  # such as Path.glob gives
        data = list(data)
    items: list[Any] = list(data) if isinstance(data, list | tuple | set | frozenset) else [data]
    if not all(isinstance(item, str | os.PathLike) for item in items):
        if episodes is not None:
            raise SpecError("episodes is a pattern for the groups of a file, not of data in memory")
        return _spec_of(data, selection, per_element, (), [])
    if batch_dims == 0:
        raise SpecError("the first dim of a file's arrays counts rows, so batch_dims is at least 1")
    draft = Draft(per_element)
    warn_of_notes(scan(items, selection, [draft]))
    specs = {key: summary.spec(key) for key, summary in draft.summaries.items()}
    return specs[()] if () in specs else Composite(specs)


@dataclass(frozen=True)
class Summary:
    """The summary of tensors, or if it has no dtype, of strings and other Python objects."""

    shape: Shape
    dtype: torch.dtype | None = None
    device: torch.device | None = None
    #: The minimum and the maximum, stacked: of all elements, or of each. They are NaN if any value
    #: is, and `None` if there are no values. They keep their dtype, as float64 rounds integers.
    extremes: Tensor | None = None
    #: How many rows are one-hot, or `None` if some are not.
    one_hot_rows: int | None = 0
    labels: tuple[str, ...] | None = None
    #: The batch dims of a dense tensor.
    batch: Shape | None = None

    def merged(self, other: "Summary") -> "Summary":
        """The summary of the data of both."""
        if self.dtype != other.dtype:
            names = [dtype_name(x.dtype) if x.dtype else "objects" for x in (self, other)]
            raise SpecError(f"the data is stored as both {' and '.join(names)}")
        if self.labels and other.labels and self.labels != other.labels:
            both = f"{list(self.labels)} and {list(other.labels)}"
            raise SpecError(f"the data is labelled both {both}")
        if len(self.shape) != len(other.shape):
            shapes = f"{self.shape} and {other.shape}"
            raise SpecError(f"the data has the shapes {shapes}, which differ in ndim")
        shape = tuple(x if x == y else -1 for x, y in zip(self.shape, other.shape, strict=True))

        known = [x.extremes for x in (self, other) if x.extremes is not None]
        if -1 in shape:
            known = [_extremes(x.flatten()) for x in known]
        extremes = _extremes(torch.cat(known)) if known else None
        one_hot_rows = None
        if self.one_hot_rows is not None and other.one_hot_rows is not None:
            one_hot_rows = self.one_hot_rows + other.one_hot_rows
        labels = None if -1 in shape else self.labels or other.labels
        return Summary(shape, self.dtype, self.device, extremes, one_hot_rows, labels)

    def spec(self, key: Key) -> TensorSpec:
        """The narrowest kind that contains the data, unless the key is that of a counter."""
        shape, device, dtype = self.shape, self.device, self.dtype
        if dtype is None:
            return NonTensor(shape)
        low, high = math.nan, math.nan
        if self.extremes is not None:
            low, high = _extremes(self.extremes.flatten()).tolist()
        is_counter = shape in ((), (1,)) and COUNTER.fullmatch(flat_name(key).lower())
        if is_counter or self.extremes is None or not (low < math.inf and high > -math.inf):
            return Unbounded(shape, device, dtype, labels=self.labels)
        if dtype.is_floating_point:
            lows = _rounded(self.extremes[0], ROUND_FLOOR, -math.inf)
            highs = _rounded(self.extremes[1], ROUND_CEILING, math.inf)
            return Bounded(lows, highs, shape, device, dtype, labels=self.labels)
        if shape and 1 < shape[-1] < (self.one_hot_rows or 0):  # fewer rows may be chance
            return OneHot(shape[-1], shape, device, dtype)
        if dtype is torch.bool:
            return Binary(None, shape, device, dtype)
        if dtype is torch.uint8 and len(shape) > 1:  # an image
            return Bounded(0, 255, shape, device, dtype)
        if shape in ((), (1,)) and low >= 0 and high < MAX_CATEGORIES:
            return Categorical(int(high) + 1, shape, device, dtype)
        return Bounded(self.extremes[0], self.extremes[1], shape, device, dtype, labels=self.labels)


class Draft(Accumulator):
    """A summary of each array, all of which every file and episode must have."""

    def __init__(self, per_element: bool) -> None:
        self.per_element = per_element
        self.summaries: dict[Key, Summary] = {}

    def add(self, chunk: Chunk) -> None:
        keys = {key: _nested(key) for key in chunk.columns}
        if len(set(keys.values())) < len(keys):
            raise SpecError(f"an array {STORED_TWICE}")
        if chunk.steps:
            self._require_keys(set(keys.values()))
        for key, column in chunk.columns.items():
            if isinstance(column, Undecoded):
                ends = None
                if column.dtype is torch.uint8:
                    ends = torch.tensor([0, 255], dtype=torch.uint8, device=HOST)
                self._extend(keys[key], Summary(column.shape[1:], column.dtype, HOST, ends))
            elif (value := chunk.value(key)) is not None:
                with errors_at_key(*key):
                    summary = _summarise(value, chunk.batch_dims, self.per_element)
                self._extend(keys[key], replace(summary, labels=column.labels))

    def merge(self, later: Self) -> None:
        if later.summaries:
            self._require_keys(set(later.summaries))
        for key, summary in later.summaries.items():
            self._extend(key, summary)

    def _require_keys(self, later: set[Key]) -> None:
        if self.summaries and (unshared := self.summaries.keys() ^ later):
            raise SpecError(f"{dotted(min(unshared))}: only some of the data has this entry")

    def _extend(self, key: Key, later: Summary) -> None:
        if key in self.summaries:
            with errors_at_key(*key):
                later = self.summaries[key].merged(later)
        self.summaries[key] = later


def _nested(key: Key) -> Key:
    """The key of `arm/pos` as a group and its member, which is how data in memory has it."""
    return tuple(part for name in key for part in name.split("/") if part) or key


def _spec_of(
    data: Any, selection: Selection, per_element: bool, key: Key, batches: list[Shape]
) -> TensorSpec:
    """The spec of data in memory. `batches` collects the batch dims, which all tensors share."""
    batch_dims = selection.batch_dims
    if not is_tree(data):
        summary = _summarise(data, batch_dims, per_element)
        if summary.batch is not None:
            batches.append(summary.batch)
            if summary.batch != batches[0]:
                raise SpecError(f"its batch dims are {summary.batch}, but others have {batches[0]}")
        return summary.spec(key)
    entries = {}
    for name in names_of(data):
        if not isinstance(name, str):
            raise SpecError(f"the keys of the data must be strings, got {name!r:.60}")
        if (inner := (*key, name)) not in selection.ignore:
            with errors_at_key(name):
                entries[name] = _spec_of(entry(data, name), selection, per_element, inner, batches)
    return Composite(entries, shape=data.shape[batch_dims:] if is_batched_tree(data) else ())


def _summarise(data: Any, batch_dims: int, per_element: bool) -> Summary:
    """The summary of a tensor, an array, a list or any object."""
    if is_non_tensor(data):
        return Summary(tuple(data.shape[batch_dims:]))
    if not _is_numeric(data):
        return Summary(())
    if isinstance(data, list | tuple) and len({getattr(x, "shape", ()) for x in data}) > 1:
        raise SpecError("the tensors differ in shape; pad them, or make them a nested tensor")
    x = data if isinstance(data, Tensor) else as_tensor(data)
    if x.ndim < batch_dims:
        raise SpecError(f"data of {x.ndim} dims has no {batch_dims} batch dims; lower batch_dims")
    if not x.is_nested:
        return _of_dense(x, batch_dims, per_element)
    rows = [_of_dense(row, max(batch_dims - 1, 0), False) for row in x.unbind()]
    summary = replace(reduce(Summary.merged, rows), one_hot_rows=None, batch=None)
    if batch_dims == 0:
        return replace(summary, shape=(len(rows), *summary.shape))
    return summary


def _is_numeric(data: Any) -> bool:
    while isinstance(data, list | tuple) and data:
        data = data[0]
    if isinstance(data, np.ndarray | np.generic):
        return data.dtype.kind not in "OSU"
    return isinstance(data, Tensor | int | float)


def _of_dense(x: Tensor, batch_dims: int, per_element: bool) -> Summary:
    try:
        dtype = as_dtype(x.dtype)
    except TypeError as error:
        raise SpecError(str(error)) from None
    if x.layout != torch.strided:
        raise SpecError("the tensor is sparse, and specs describe dense ones; use .to_dense()")
    batch, shape = tuple(x.shape[:batch_dims]), tuple(x.shape[batch_dims:])
    if not x.numel() or x.is_meta:
        return Summary(shape, dtype, x.device, batch=batch)
    x = widen(x.detach())
    extremes = _extremes(x.reshape(-1, *shape) if per_element else x.flatten()).cpu()
    one_hot_rows = None
    are_bits = not dtype.is_floating_point and extremes.min() == 0 and extremes.max() == 1
    if shape and are_bits and (x.sum(-1) == 1).all():
        one_hot_rows = x.numel() // shape[-1]
    return Summary(shape, dtype, x.device, extremes, one_hot_rows, batch=batch)


def _extremes(rows: Tensor) -> Tensor:
    """The minimum and the maximum along the first dim, stacked."""
    return torch.stack(rows.aminmax(dim=0) if rows.ndim > 1 else rows.aminmax())


def _rounded(bounds: Tensor, rounding: str, open_end: float) -> Tensor:
    """Bounds rounded outward to one digit, so that -0.93 becomes -1."""
    context = Context(prec=1, rounding=rounding)

    def outward(bound: float) -> float:
        if math.isinf(bound):  # an element that is always infinite has no bound on the finite side
            return open_end
        rounded = float(context.create_decimal_from_float(bound))
        return bound if math.isinf(rounded) else rounded + 0.0  # which turns -0.0 into 0.0

    rounded = list(map(outward, bounds.flatten().tolist()))
    return torch.tensor(rounded, dtype=torch.float64, device="cpu").reshape(bounds.shape)
