"""The Parquet files of the frames, as the arrays that `info.json` declares."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch

from tensorspecs.core.optional import require
from tensorspecs.datasets import chunks
from tensorspecs.datasets.chunks import OpenArrays
from tensorspecs.datasets.columns import (
    STRING_BYTES,
    Broken,
    Column,
    LazyGroup,
    Tree,
    Undecoded,
)
from tensorspecs.datasets.coverage import (
    Boundaries,
    DataError,
    explain,
)
from tensorspecs.datasets.formats.disk import OpenFiles, require_file
from tensorspecs.datasets.formats.lerobot.metadata import Episode, Metadata
from tensorspecs.datasets.formats.parquet import Table, in_arrow
from tensorspecs.datasets.keys import first_few

#: Tables up to these sizes are read at once and joined, as each check has a fixed cost.
SMALL_BYTES, SMALL_ROWS = 2**21, 2**15


class DataFile(NamedTuple):
    """A Parquet file, and the episodes that the metadata places in it."""

    name: str
    #: `None` if the table of episodes cannot be read.
    episodes: list[Episode] | None


class NoFrames(DataError):
    """A table whose rows belong to no episodes."""


def open_tables(metadata: Metadata, files: list[DataFile]) -> Iterator[OpenArrays]:
    """The arrays of some files, in their order. Small ones of one form come joined."""
    small: list[tuple[DataFile, Any]] = []
    joined_form, size, strays = None, 0, []
    for file in files:
        table = _read_if_small(metadata, file)
        form = None if table is None else _form(table)
        if form != joined_form or size > chunks.MAX_CHUNK_BYTES // 2:
            yield from _joined(metadata, small)
            small, joined_form, size = [], form, 0
        if table is None:
            try:
                yield from _streamed(metadata, file)
            except NoFrames:
                strays.append(file.name)
        else:
            small.append((file, table))
            size += table.get_total_buffer_size()
    yield from _joined(metadata, small)
    if strays:
        reason = f"has tables without an episode_index: {first_few(strays)}"
        way_out = "LeRobot loads all tables in data, listed or not, so move stray ones out of it"
        yield OpenArrays(Broken(f"{reason}; {way_out}"))


def _read_if_small(metadata: Metadata, file: DataFile) -> Any:
    """The Arrow table of a small file. Of one that fails, streaming will tell the cause."""
    path = metadata.folder / file.name
    with suppress(Exception):
        if file.episodes and not metadata.has_images and path.stat().st_size <= SMALL_BYTES:
            content = require("pyarrow", "lerobot").BufferReader(path.read_bytes())
            parquet = require("pyarrow.parquet", "lerobot")
            stored = parquet.ParquetFile(content, pre_buffer=False, page_checksum_verification=True)
            if 0 < stored.metadata.num_rows <= SMALL_ROWS:
                return stored.read(use_threads=False)
    return None


def _joined(metadata: Metadata, tables: list[tuple[DataFile, Any]]) -> Iterator[OpenArrays]:
    if not tables:
        return
    try:
        table = require("pyarrow", "lerobot").concat_tables(part for _, part in tables)
        members = zip(table.column_names, table.columns, strict=True)
        stored = LazyGroup((name, partial(in_arrow, array)) for name, array in members)
        opened = _as_declared(metadata, stored, {file.name: len(part) for file, part in tables})
    except Exception:  # one by one, the fault is laid on its own file
        for file, _ in tables:
            yield from _streamed(metadata, file)
    else:
        yield opened


def _streamed(metadata: Metadata, file: DataFile) -> Iterator[OpenArrays]:
    with OpenFiles() as files:
        prefix = ""
        try:
            path, prefix = require_file(metadata.folder, file.name), f"{file.name} "
            table = Table(path, files)
            opened = [_as_declared(metadata, table.tree(), {file.name: len(table)})]
        except Exception as error:  # one bad file must not hide the next
            if isinstance(error, NoFrames) and not file.episodes:
                raise
            numbers: list[int | None] = [episode.number for episode in file.episodes or ()]
            opened = [
                OpenArrays(Broken(prefix + explain(error)), episode=n) for n in numbers or [None]
            ]
        yield from opened


def _as_declared(
    metadata: Metadata, stored: Mapping[str, Tree], lengths: dict[str, int]
) -> OpenArrays:
    """The features of some tables that lie end to end, given the rows of each."""
    features, length = metadata.features, sum(lengths.values())
    if not length:
        raise DataError("has no rows")

    @cache  # the rules ask for the columns again
    def member(name: str) -> Tree:
        if name not in features:
            return stored[name]
        if name in metadata.videos:
            dtype = torch.float32 if features[name].is_depth else torch.uint8
            return Undecoded((length, *features[name].shape), dtype)
        return features[name].column(stored[name])

    names = dict.fromkeys([*stored, *metadata.videos])
    arrays = LazyGroup((name, partial(member, name)) for name in names)
    edges = pairwise(accumulate(lengths.values(), initial=0))
    files = {name: range(*edge) for name, edge in zip(lengths, edges, strict=True)}
    boundaries = _boundaries(arrays.get("episode_index"), {at.start for at in files.values()})
    episode = int(boundaries.episodes[0]) if len(boundaries.episodes) == 1 else None
    return OpenArrays(arrays, None, episode, boundaries, length, files=files)


def _form(table: Any) -> object:
    """What tables must share to be joined: their types, and the length of their lists."""
    schema = table.schema
    lists = [at for at, kind in enumerate(schema.types) if str(kind).startswith("list")]
    return schema, [len(table[at][0].values or ()) for at in lists]


def _boundaries(numbers: "Tree | None", first_rows: set[int]) -> Boundaries:
    """The episodes as the rows themselves give them, which the metadata may contradict.

    `first_rows` are those of the files, in each of which the steps are counted anew.
    """
    if not isinstance(numbers, Column) or len(numbers.shape) != 1:
        raise NoFrames("has no episode_index")
    if numbers.itemsize == STRING_BYTES:
        raise DataError("has strings for its episode_index")
    starts: list[int] = []
    episodes: list[int] = []
    for rows in chunks.split(numbers, range(numbers.shape[0])):
        chunk = chunks.read({"episode_index": numbers}, rows)["episode_index"]
        chunk = chunk.numpy().astype(np.int64)
        changes = (np.flatnonzero(chunk[1:] != chunk[:-1]) + rows.start + 1).tolist()
        for row in sorted({rows.start, *changes, *filter(rows.__contains__, first_rows)}):
            if row in first_rows or episodes[-1] != chunk[row - rows.start]:
                starts.append(row)
                episodes.append(int(chunk[row - rows.start]))
    starts.append(numbers.shape[0])
    first_steps, seen = [], Counter[int]()
    for episode, start, stop in zip(episodes, starts, starts[1:], strict=False):
        if start in first_rows:
            seen.clear()
        first_steps.append(seen[episode])
        seen[episode] += stop - start
    return Boundaries(np.array(starts), np.array(episodes), np.array(first_steps))
