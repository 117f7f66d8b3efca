"""A spec from data."""

import math
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from decimal import ROUND_CEILING, ROUND_FLOOR, Context
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tensorspecs.audit import chunks
from tensorspecs.audit.readers import open_arrays, why
from tensorspecs.audit.readers.columns import Broken, Column, DataError, Objects, columns
from tensorspecs.audit.readers.minari import Minari, data_folder
from tensorspecs.containers import Composite
from tensorspecs.core.arrays import as_tensor
from tensorspecs.core.dtypes import Number, as_dtype, dtype_name, widen
from tensorspecs.core.errors import SpecError, at_key, printable
from tensorspecs.core.shapes import Shape
from tensorspecs.core.spec import TensorSpec
from tensorspecs.core.trees import entry, is_batched_tree, is_non_tensor, is_tree, names_of
from tensorspecs.kinds import Binary, Bounded, Categorical, NonTensor, OneHot, Unbounded

#: Whole numbers from 0 up to below this, one to a row, are taken for categories.
MOST_CATEGORIES = 256


def infer(data: Any, batch_dims: int = 1) -> TensorSpec:
    """A spec that contains the data: a first draft, as data shows only some of what is allowed.

    Bools become a Binary, one-hot rows a OneHot, small whole numbers a Categorical, and other
    numbers a Bounded around their range, or an Unbounded if there is a NaN.

    Args:
        data: A tensor, an array, or a nested mapping or TensorDict of them. Or a path that
            `check_dataset` reads, whose data is streamed.
        batch_dims: How many leading dims count samples, and so are no part of the spec's shape.

    Example:
        >>> infer(torch.tensor([[0.25, -0.93], [0.5, 0.97]]))
        Bounded(low=-1, high=1, shape=(2,), dtype=float32, device=cpu)
    """
    if batch_dims < 0:
        raise SpecError(f"batch_dims counts dims, so it cannot be {batch_dims}")
    if isinstance(data, str | os.PathLike):
        return infer_files([os.fspath(data)], batch_dims)
    return _summarise(data, batch_dims, []).spec()


def infer_files(files: Iterable[str], batch_dims: int = 1) -> TensorSpec:
    """One spec for the rows of all the files."""
    if batch_dims < 1:
        raise SpecError("the first dim of a file's arrays counts rows, so batch_dims is at least 1")
    whole = None
    for file in files:
        try:
            own = None
            for summary in _summaries(Path(file), batch_dims):
                own = summary if own is None else _merged(own, summary)
            if own is None:
                raise DataError("has no rows")
            whole = own if whole is None else _merged(whole, own)
        except Exception as error:  # each format's library has errors of its own for damaged files
            reason = str(error) if isinstance(error, SpecError) else why(error)
            raise SpecError(printable(f"{file}: {reason}")) from error
    assert whole is not None
    return whole.spec()


# Summaries: all that the choice of a spec rests on, in a form that adds up over chunks


@dataclass(frozen=True)
class _Numbers:
    shape: Shape
    dtype: torch.dtype
    device: torch.device
    count: int = 0
    low: Number = math.inf
    high: Number = -math.inf
    nan: bool = False
    one_hot: bool = True

    def merged(self, other: "_Numbers") -> "_Numbers":
        if self.dtype != other.dtype:
            both = f"{dtype_name(self.dtype)} and {dtype_name(other.dtype)}"
            raise SpecError(f"the data is stored as both {both}, but a spec has one dtype")
        return _Numbers(
            _common(self.shape, other.shape),
            self.dtype,
            self.device,
            self.count + other.count,
            min(self.low, other.low),
            max(self.high, other.high),
            self.nan or other.nan,
            self.one_hot and other.one_hot,
        )

    def spec(self) -> TensorSpec:
        shape, device, dtype = self.shape, self.device, self.dtype
        if self.nan or self.low == math.inf or self.high == -math.inf:
            return Unbounded(shape, device, dtype)
        if dtype.is_floating_point:
            low, high = _rounded(self.low, ROUND_FLOOR), _rounded(self.high, ROUND_CEILING)
            return Bounded(low, high, shape, device, dtype)
        width = shape[-1] if shape else 0
        if self.one_hot and width > 1 and self.count > width * width:  # fewer rows may be chance
            return OneHot(width, shape, device, dtype)
        if dtype is torch.bool:
            return Binary(None, shape, device, dtype)
        if dtype is torch.uint8 and len(shape) > 1:  # an image
            return Bounded(0, 255, shape, device, dtype)
        if shape in ((), (1,)) and self.low >= 0 and self.high < MOST_CATEGORIES:
            return Categorical(int(self.high) + 1, shape, device, dtype)
        return Bounded(self.low, self.high, shape, device, dtype)


@dataclass(frozen=True)
class _Objects:
    shape: Shape = ()

    def merged(self, other: "_Objects") -> "_Objects":
        return _Objects(_common(self.shape, other.shape))

    def spec(self) -> TensorSpec:
        return NonTensor(self.shape)


@dataclass(frozen=True)
class _Entries:
    entries: dict[str, Any]
    shape: Shape = ()

    def merged(self, other: "_Entries") -> "_Entries":
        for name in sorted(self.entries.keys() ^ other.entries.keys()):
            raise at_key(name, SpecError("only some of the data has this entry"))
        pairs = {name: (own, other.entries[name]) for name, own in self.entries.items()}
        return _Entries(_each(pairs, lambda pair: _merged(*pair)), self.shape)

    def spec(self) -> TensorSpec:
        return Composite({name: own.spec() for name, own in self.entries.items()}, shape=self.shape)


_Summary = _Numbers | _Objects | _Entries


def _merged(a: Any, b: Any) -> _Summary:
    if type(a) is not type(b):
        raise SpecError("the data is of different kinds in different places")
    merged: _Summary = a.merged(b)
    return merged


def _common(a: Shape, b: Shape) -> Shape:
    """The shape that is dynamic where the two differ."""
    if len(a) != len(b):
        raise SpecError(f"the data has the shapes {a} and {b}, which differ in ndim")
    return tuple(x if x == y else -1 for x, y in zip(a, b, strict=True))


def _rounded(bound: Number, rounding: str) -> float:
    """The bound rounded outward to one digit, so that -0.93 becomes -1."""
    if math.isinf(bound):
        return bound
    rounded = float(Context(prec=1, rounding=rounding).create_decimal_from_float(bound))
    return (rounded if math.isfinite(rounded) else bound) + 0.0  # which turns -0.0 into 0.0


def _each(values: dict[str, Any], change: Any) -> dict[str, Any]:
    changed = {}
    for name, value in values.items():
        try:
            changed[name] = change(value)
        except SpecError as error:
            raise at_key(name, error) from None
    return changed


def _summarise(data: Any, batch_dims: int, batches: list[Shape]) -> _Summary:
    """The summary of a value. `batches` gathers the batch dims that its entries must share."""
    if is_tree(data):
        values = {name: entry(data, name) for name in names_of(data)}
        for name in values:
            if not isinstance(name, str):
                raise SpecError(f"the keys of the data must be strings, got {name!r:.60}")
        shape = tuple(data.shape[batch_dims:]) if is_batched_tree(data) else ()
        return _Entries(_each(values, lambda x: _summarise(x, batch_dims, batches)), shape)
    if is_non_tensor(data):
        return _Objects(tuple(data.shape[batch_dims:]))
    if not _is_numeric(data):
        return _Objects()
    if isinstance(data, list | tuple) and len({getattr(x, "shape", ()) for x in data}) > 1:
        raise SpecError("the tensors differ in shape; pad them, or make them a nested tensor")
    x = data if isinstance(data, Tensor) else as_tensor(data)
    if x.ndim < batch_dims:
        raise SpecError(f"data of {x.ndim} dims has no {batch_dims} batch dims; lower batch_dims")
    if x.is_nested:
        return _ragged(x, batch_dims)
    batches.append(tuple(x.shape[:batch_dims]))
    if batches[-1] != batches[0]:
        raise SpecError(f"its batch dims are {batches[-1]}, but others have {batches[0]}")
    return _numbers(x, tuple(x.shape[batch_dims:]))


def _is_numeric(data: Any) -> bool:
    while isinstance(data, list | tuple) and data:
        data = data[0]
    if isinstance(data, np.ndarray | np.generic):
        return data.dtype.kind not in "OSU"
    return isinstance(data, Tensor | int | float)


def _ragged(x: Tensor, batch_dims: int) -> _Numbers:
    rows = [_numbers(row, tuple(row.shape[max(batch_dims - 1, 0) :])) for row in x.unbind()]
    whole = reduce(_Numbers.merged, rows)
    own = () if batch_dims else (len(rows),)
    return replace(whole, shape=(*own, *whole.shape), one_hot=False)


def _numbers(x: Tensor, shape: Shape) -> _Numbers:
    try:
        dtype = as_dtype(x.dtype)
    except TypeError as error:
        raise SpecError(str(error)) from None
    if x.layout != torch.strided:
        raise SpecError("the tensor is sparse, and specs describe dense ones; use .to_dense()")
    if not x.numel() or x.is_meta:
        return _Numbers(shape, dtype, x.device)
    x = widen(x.detach())
    low, high = (end.item() for end in x.aminmax())
    if low != low:
        return _Numbers(shape, dtype, x.device, nan=True)
    bits = not dtype.is_floating_point and bool(shape) and (low, high) == (0, 1)
    one_hot = bits and bool((x.sum(-1) == 1).all())
    return _Numbers(shape, dtype, x.device, x.numel(), low, high, False, one_hot)


# Files


def _summaries(path: Path, batch_dims: int) -> Iterator[_Summary]:
    """A summary for each chunk of a file, or for each episode."""
    with ExitStack() as stack:
        folder = data_folder(path)
        if folder is None:
            yield from _chunk_summaries(open_arrays(path, stack), batch_dims)
            return
        minari = Minari.at(folder)
        for episode in map(minari.reader(stack), range(minari.episodes)):
            episode.pop("infos", None)
            entries: dict[str, Any] = {}
            for name, tree in episode.items():
                for own in _chunk_summaries(tree, batch_dims):
                    entries[name] = _merged(entries[name], own) if name in entries else own
            yield _Entries(entries)


def _chunk_summaries(tree: Any, batch_dims: int) -> Iterator[_Summary]:
    tree = _with_rows(tree)
    for start, stop in chunks.spans(tree, range(chunks.count_rows(tree))):
        yield _summarise(chunks.read(tree, start, stop), batch_dims, [])


def _with_rows(tree: Any) -> Any:
    """The tree without single values, such as a version, and with all objects left unread."""
    if isinstance(tree, Objects):
        return chunks.select(NonTensor(), tree)
    if isinstance(tree, Column):
        return tree
    parts = {name: _with_rows(part) for name, part in tree.items()}
    return {
        name: part
        for name, part in parts.items()
        if any(column.shape or isinstance(column, Broken) for _, column in columns(part))
    }
