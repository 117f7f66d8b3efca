"""A spec from data."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Self, overload

import torch

from tensorspecs.containers import Composite
from tensorspecs.core.devices import HOST
from tensorspecs.core.errors import Key, SpecError, at_key, dotted
from tensorspecs.core.nested import entry, is_batched_tree, is_tree, names_of
from tensorspecs.core.shapes import Shape
from tensorspecs.core.spec import TensorSpec
from tensorspecs.datasets.chunks import Chunk
from tensorspecs.datasets.columns import Undecoded
from tensorspecs.datasets.keys import Ignore
from tensorspecs.datasets.scan import Accumulator, give_notices, scan
from tensorspecs.datasets.selection import Selection
from tensorspecs.datasets.summaries import Summary, summarise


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

    Args:
        data: A tensor, an array, or a nested mapping or TensorDict of them. Or a path or a list of
            paths that `check_dataset` reads, whose data is streamed.
        batch_dims: How many leading dims count samples, and so are no part of the spec's shape.
        episodes: A pattern for the groups of a file that are episodes, such as `"data/demo_*"`.
        ignore: A name such as `"arm.pos"`, or a list of names or nested keys, to leave out. They
            may have wildcards.
        per_element: Give each element of a Bounded its own bounds.

    Returns:
        For bools a Binary, for one-hot rows a OneHot, for small integers a Categorical, and for
        other numbers a Bounded around their range, or an Unbounded if there is a NaN. A file's
        arrays that hold no rows are left out, with a warning.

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
    give_notices(scan(items, selection, [draft]))
    specs = {key: summary.spec() for key, summary in draft.summaries.items()}
    return specs[()] if () in specs else Composite(specs)


class Draft(Accumulator):
    """A summary of each array, all of which every file and episode must have."""

    def __init__(self, per_element: bool) -> None:
        self.per_element = per_element
        self.summaries: dict[Key, Summary] = {}

    def add(self, chunk: Chunk) -> None:
        if chunk.steps:
            self._require_keys(chunk.columns)
        for key, column in chunk.columns.items():
            if isinstance(column, Undecoded):
                frames = Summary(
                    column.shape[1:],
                    torch.uint8,
                    HOST,
                    torch.tensor([0, 255], dtype=torch.uint8, device=HOST),
                )
                self._extend(key, frames)
            elif (value := chunk.value(key)) is not None:
                with _errors_at(key):
                    summary = summarise(value, chunk.batch_dims, self.per_element)
                self._extend(key, replace(summary, labels=column.labels))

    def merge(self, later: Self) -> None:
        if later.summaries:
            self._require_keys(later.summaries)
        for key, summary in later.summaries.items():
            self._extend(key, summary)

    def _require_keys(self, later: Mapping[Key, object]) -> None:
        if self.summaries and (unshared := self.summaries.keys() ^ later.keys()):
            raise SpecError(f"{dotted(min(unshared))}: only some of the data has this entry")

    def _extend(self, key: Key, later: Summary) -> None:
        if key in self.summaries:
            with _errors_at(key):
                later = self.summaries[key].merged(later)
        self.summaries[key] = later


def _spec_of(
    data: Any, selection: Selection, per_element: bool, key: Key, batches: list[Shape]
) -> TensorSpec:
    """The spec of data in memory. `batches` collects the batch dims, which all tensors share."""
    batch_dims = selection.batch_dims
    if not is_tree(data):
        summary = summarise(data, batch_dims, per_element)
        if summary.batch is not None:
            batches.append(summary.batch)
            if summary.batch != batches[0]:
                raise SpecError(f"its batch dims are {summary.batch}, but others have {batches[0]}")
        return summary.spec()
    entries = {}
    for name in names_of(data):
        if not isinstance(name, str):
            raise SpecError(f"the keys of the data must be strings, got {name!r:.60}")
        if (inner := (*key, name)) not in selection.ignore:
            with _errors_at((name,)):
                entries[name] = _spec_of(entry(data, name), selection, per_element, inner, batches)
    return Composite(entries, shape=data.shape[batch_dims:] if is_batched_tree(data) else ())


@contextmanager
def _errors_at(key: Key) -> Iterator[None]:
    try:
        yield
    except SpecError as error:
        for name in reversed(key):
            error = at_key(name, error)
        raise error from None
