"""Logs in CSV, whose dialect and header DuckDB works out."""

import glob
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import torch

from tensorspecs.containers.walk import flat_entries
from tensorspecs.core.leaf import Leaf
from tensorspecs.core.optional import require
from tensorspecs.core.spec import TensorSpec
from tensorspecs.datasets.chunks import OpenArrays
from tensorspecs.datasets.columns import STRING_BYTES, Broken, Column, cast
from tensorspecs.datasets.coverage import DataError
from tensorspecs.datasets.formats.boundaries import by_numbers
from tensorspecs.datasets.formats.disk import OpenFiles, require_fetched
from tensorspecs.datasets.formats.parquet import Table
from tensorspecs.datasets.formats.source import Measure, Part, Source
from tensorspecs.statistics.stats import flat_name

EXTRA = "csv"
CSV_SUFFIXES = (".csv", ".tsv")
OFFLINE = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
#: All rows decide on the dialect and on the types.
OPTIONS = "sample_size = -1, auto_type_candidates = ['BOOLEAN', 'DOUBLE', 'VARCHAR']"
EMPTY = "has only empty cells"
#: What DuckDB calls a column that has no header.
UNNAMED = re.compile(r"column\d+")
#: A cell that is meant as a number, in whatever spelling.
LIKE_A_NUMBER = r"[^\pL\d]*\d[\d.,'\pZ]*([eE][-+]?\d+)?[^\pL\d]*"


@dataclass(frozen=True)
class CsvFile(Source):
    """Columns of numbers or text. An empty cell among numbers is NaN."""

    #: Text has no dtypes, so the numbers get those of the spec, by flat name.
    dtypes: Mapping[str, torch.dtype] = field(default_factory=dict)

    @classmethod
    def detect(cls, path: Path) -> Self | None:
        if path.is_file() and path.suffix.lower() in CSV_SUFFIXES:
            return cls(path)
        return None

    def as_described_by(self, spec: TensorSpec) -> Source:
        leaves = {
            flat_name(key): leaf for key, leaf in flat_entries(spec) if isinstance(leaf, Leaf)
        }
        return replace(self, dtypes={name: leaf.dtype for name, leaf in leaves.items()})

    def parts(self, files: OpenFiles, measure: Measure) -> list[Part]:
        require_fetched(files.watch(self.path), "the log")
        return [Part(range(1), self.path.stat().st_size)]

    def read(self, files: OpenFiles, part: Part) -> Iterator[OpenArrays]:
        duckdb = require("duckdb", EXTRA)
        require("pyarrow", EXTRA)
        folder = files.enter_context(TemporaryDirectory())
        limits = {"threads": 1, "memory_limit": "128MB", "temp_directory": folder}
        database = files.enter_context(duckdb.connect(config=limits | OFFLINE))
        database.execute("SET enable_progress_bar = false").fetchall()  # it would go to stdout
        copy = Path(folder, "log.parquet")
        try:
            skipped = _copy(database, self.path, copy)
        except duckdb.Error as error:
            cause = str(error).partition("\n")[0]
            raise DataError(f"is no UTF-8 whose lines end and are quoted alike: {cause}") from None
        table = Table(copy, files)
        if not len(table):
            raise DataError("has no rows")

        arrays: dict[str, Column] = {}
        for name, column in table.tree().items():
            assert isinstance(column, Column)
            if column.itemsize != STRING_BYTES:
                dtype = self.dtypes.get(flat_name(name), self.dtypes.get(""))
                arrays[name] = column if dtype is None else cast(column, dtype)
            elif reason := _why_text(database, copy, name):
                if reason != EMPTY or not UNNAMED.fullmatch(name):  # a separator ends each line
                    arrays[name] = Broken(reason)
            else:
                arrays[name] = column
        if all(column.itemsize == STRING_BYTES for column in arrays.values()):
            raise DataError("has no column of numbers")
        if skipped:
            first = next(iter(arrays.values()))
            first.note = f"and the other columns of {self.path.name} begin after line {skipped}"
        yield OpenArrays(arrays, boundaries=by_numbers(arrays), is_table=True)


def _copy(database: Any, path: Path, copy: Path) -> int:
    """Write a log as Parquet, from which it can be streamed. Gives the lines before its header."""
    pattern = glob.escape(str(path))
    sniffing = f"SELECT SkipRows, Columns FROM sniff_csv(?, {OPTIONS}, ignore_errors = true)"
    ((skipped, columns),) = database.execute(sniffing, [pattern]).fetchall()
    texts = [column["name"] for column in columns if column["type"] == "VARCHAR"]
    reading = f"FROM read_csv($log, {OPTIONS}, store_rejects = true, force_not_null = $texts)"
    names = {"log": pattern, "texts": texts, "copy": str(copy)}
    database.execute(f"COPY ({reading}) TO $copy", names).fetchall()
    rejects = "SELECT line, error_message FROM reject_errors ORDER BY line LIMIT 1"
    for line, cause in database.execute(rejects).fetchall():
        raise DataError(f"line {line} is no row in UTF-8: {' '.join(cause.split()):.200}")
    return int(skipped)


def _why_text(database: Any, copy: Path, name: str) -> str | None:
    """Why a column is read as text, if it has no cells or most are meant as numbers."""
    quoted = name.replace('"', '""')
    query = f"""
        SELECT avg(regexp_full_match(cell, $pattern)::INT),
            min((place, cell)) FILTER (TRY_CAST(cell AS DOUBLE) IS NULL)
        FROM (SELECT "{quoted}" AS cell, row_number() OVER () - 1 AS place FROM read_parquet($copy))
        WHERE cell <> ''
    """
    names = {"pattern": LIKE_A_NUMBER, "copy": str(copy)}
    ((share, first),) = database.execute(query, names).fetchall()
    if share is None:
        return EMPTY
    if share < 0.5 or first is None:
        return None
    row, cell = first
    return f"has {cell!r:.40} in row {row}; write numbers as -1234.5, below a header of one line"
