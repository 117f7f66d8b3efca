"""A spec from data."""

import os
from collections.abc import Iterator, Mapping
from functools import reduce
from typing import Any

from tensorspecs.audit import chunks
from tensorspecs.audit.selection import Unseen
from tensorspecs.audit.sources import as_paths, find_source
from tensorspecs.audit.sources.columns import Broken, Column, DataError, Objects, columns, why
from tensorspecs.audit.sources.disk import OpenFiles
from tensorspecs.audit.sources.source import Block, Source
from tensorspecs.audit.summaries import Entries, Summary, merged, summarise
from tensorspecs.core.errors import SpecError, printable
from tensorspecs.core.spec import TensorSpec


def infer(data: Any, batch_dims: int = 1) -> TensorSpec:
    """A spec that contains the data: a first draft, as data shows only some of what is allowed.

    Args:
        data: A tensor, an array, or a nested mapping or TensorDict of them. Or a path or a list of
            paths that `check_dataset` reads, whose data is streamed.
        batch_dims: How many leading dims count samples, and so are no part of the spec's shape.

    Returns:
        For bools a Binary, for one-hot rows a OneHot, for small integers a Categorical, and for
        other numbers a Bounded around their range, or an Unbounded if there is a NaN.

    Raises:
        SpecError: If no spec describes the data, or some of a file cannot be read.

    Example:
        >>> import torch
        >>> infer(torch.tensor([[0.25, -0.93], [0.5, 0.97]]))
        Bounded(low=-1, high=1, shape=(2,), dtype=float32, device=cpu)
    """
    if batch_dims < 0:
        raise SpecError(f"batch_dims counts dims, so it cannot be {batch_dims}")
    if isinstance(data, Iterator):  # such as Path.glob gives
        data = list(data)
    items = data if isinstance(data, list | tuple | set | frozenset) else [data]
    if not all(isinstance(item, str | os.PathLike) for item in items):
        return summarise(data, batch_dims, []).spec()
    if batch_dims == 0:
        raise SpecError("the first dim of a file's arrays counts rows, so batch_dims is at least 1")

    total = None
    for file in as_paths(items):
        try:
            summary = reduce(merged, _summarise_source(find_source(file), batch_dims))
            total = summary if total is None else merged(total, summary)
        except Exception as error:  # each format's library has its errors for damaged files
            raise SpecError(printable(f"{file}: {why(error)}")) from error
    assert total is not None
    return total.spec()


def _summarise_source(source: Source, batch_dims: int) -> Iterator[Summary]:
    """A summary for each chunk of a file, or for each episode."""
    with OpenFiles() as watched:
        spans = source.spans(watched, lambda tree: chunks.measure(_with_rows(tree), batch_dims))
    rows = 0
    for span in spans:
        with OpenFiles() as files:
            for block in source.read(files, span):
                rows += len(block.rows)
                if block.episode is None:
                    yield from _summarise_rows(_with_rows(block.arrays), block.rows, batch_dims)
                else:
                    yield _summarise_episode(source, block, batch_dims)
    watched.require_unchanged()
    source.verify_counts(rows)


def _summarise_episode(source: Source, block: Block, batch_dims: int) -> Summary:
    if isinstance(block.arrays, Broken):
        raise DataError(f"episode {block.episode}: {block.arrays.reason}")
    assert isinstance(block.arrays, Mapping)
    arrays = {name: tree for name, tree in block.arrays.items() if name not in source.optional}
    entries = {}
    for name, tree in _with_rows(arrays).items():
        chunks.verify({name: tree})
        rows = range(chunks.batch_shape({name: tree}, batch_dims)[0])
        if rows:
            entries[name] = reduce(merged, _summarise_rows(tree, rows, batch_dims))
    return Entries(entries)


def _summarise_rows(tree: Any, rows: range, batch_dims: int) -> Iterator[Summary]:
    for chunk_rows in chunks.split(tree, rows):
        yield summarise(chunks.read(tree, chunk_rows), batch_dims, [])


def _with_rows(tree: Any) -> Any:
    """The tree without single values, such as a version, and with all objects left unread."""
    if isinstance(tree, Objects):
        return Unseen(tree.shape)
    if isinstance(tree, Column):
        return tree
    branches = {name: _with_rows(branch) for name, branch in tree.items()}
    return {
        name: branch
        for name, branch in branches.items()
        if any(column.shape or isinstance(column, Broken) for _, column in columns(branch))
    }
