"""A spec from data."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial, reduce
from typing import overload

import torch

from tensorspecs.containers import Composite
from tensorspecs.core.devices import HOST
from tensorspecs.core.errors import Key, SpecError, at_key
from tensorspecs.core.spec import TensorSpec
from tensorspecs.datasets.formats import as_paths, find_source, list_files
from tensorspecs.datasets.formats.columns import Undecoded
from tensorspecs.datasets.formats.disk import OpenFiles
from tensorspecs.datasets.stream import Rows, Stream, errors_naming
from tensorspecs.datasets.summaries import Entries, Numbers, Summariser, Summary, merged
from tensorspecs.datasets.work import give_notices
from tensorspecs.statistics.names import Ignore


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
    if not isinstance(batch_dims, int) or batch_dims < 0:
        raise SpecError(f"batch_dims counts dims, so it cannot be {batch_dims!r}")
    if isinstance(data, Iterator):  # such as Path.glob gives
        data = list(data)
    items = [data]
    if isinstance(data, list | tuple | set | frozenset):
        items = list(data)
    if not all(isinstance(item, str | os.PathLike) for item in items):
        if episodes is not None:
            raise SpecError("episodes is a pattern for the groups of a file, not of data in memory")
        return Summariser(batch_dims, per_element, Ignore(ignore)).of(data).spec()
    if batch_dims == 0:
        raise SpecError("the first dim of a file's arrays counts rows, so batch_dims is at least 1")

    total: Summary | None = None
    notices, ignored = set[str](), Ignore(ignore)
    for place in list_files(as_paths(items), notices):
        with errors_naming(place.file):
            stream = Stream(place, find_source(place.file, episodes), None, batch_dims, ignored)
            for summary in _summarise_source(stream, per_element, notices):
                if total is not None:
                    summary = merged(total, summary)
                total = summary
    assert total is not None
    give_notices(notices)
    return total.spec()


def _summarise_source(stream: Stream, per_element: bool, notices: set[str]) -> Iterator[Summary]:
    """A summary for each block."""
    with OpenFiles() as watched:
        spans = stream.divide(watched)
    summarise = partial(_summarise_array, batch_dims=stream.batch_dims, per_element=per_element)
    total = 0
    for span in spans:
        for _, rows, arrays in stream.blocks(span, notices):
            total += rows
            yield _nested({array.key: summarise(array) for array in arrays})
    watched.require_unchanged()
    stream.source.verify_counts(total)


def _summarise_array(array: Rows, batch_dims: int, per_element: bool) -> Summary:
    column = array.column
    if isinstance(column, Undecoded):
        shape = column.shape[batch_dims:]
        return Numbers(shape, torch.uint8, HOST, count=1, low=0, high=255, one_hot=False)
    try:
        parts = (Summariser(batch_dims, per_element).of(x) for _, x in array.chunks())
        summary = reduce(merged, parts)
    except SpecError as error:
        raise reduce(lambda inner, name: at_key(name, inner), array.key[::-1], error) from None
    if isinstance(summary, Numbers):
        return replace(summary, labels=column.labels)
    return summary


def _nested(by_key: dict[Key, Summary]) -> Summary:
    if () in by_key:
        return by_key[()]
    groups: dict[str, dict[Key, Summary]] = {}
    for key, summary in by_key.items():
        groups.setdefault(key[0], {})[key[1:]] = summary
    return Entries({name: _nested(group) for name, group in groups.items()})
