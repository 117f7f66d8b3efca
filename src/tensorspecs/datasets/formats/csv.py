"""Logs in CSV, whose dialect and header DuckDB works out."""

import glob
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import torch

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
from tensorspecs.datasets.keys import leaves_of
from tensorspecs.statistics.stats import flat_name

EXTRA = "csv"
CSV_SUFFIXES = (".csv", ".tsv")
OFFLINE = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
#: All rows decide on the dialect and on the types.
OPTIONS = "sample_size = -1, auto_type_candidates = ['BOOLEAN', 'DOUBLE', 'VARCHAR']"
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
        leaves = {flat_name(key): leaf for key, leaf in leaves_of(spec) if isinstance(leaf, Leaf)}
        return replace(self, dtypes={name: leaf.dtype for name, leaf in leaves.items()})

    def parts(self, files: OpenFiles, measure: Measure) -> list[Part]:
        require_fetched(files.watch(self.path), "the log")
        return [Part(range(1), self.path.stat().st_size)]

    def read(self, files: OpenFiles, part: Part) -> Iterator[OpenArrays]:
        duckdb = require("duckdb", EXTRA)
        require("pyarrow", EXTRA)
        folder = files.enter_context(TemporaryDirectory())
        limits = {"threads": 1, "memory_limit": "256MB", "temp_directory": folder}
        database = files.enter_context(duckdb.connect(config=limits | OFFLINE))
        path, copy = glob.escape(str(self.path)), Path(folder, "log.parquet")
        try:
            log = database.sql(f"FROM read_csv(?, {OPTIONS}, store_rejects = true)", params=[path])
            log.write_parquet(str(copy))
            rejects = database.sql("SELECT line, error_message FROM reject_errors ORDER BY line")
            for line, cause in rejects.limit(1).fetchall():
                raise DataError(f"has a damaged line {line}: {' '.join(cause.split()):.200}")
            sniffing = f"SELECT SkipRows FROM sniff_csv(?, {OPTIONS}, ignore_errors = true)"
            ((skipped,),) = database.sql(sniffing, params=[path]).fetchall()
        except duckdb.Error as error:
            cause = " ".join(str(error).partition("Possible")[0].split())
            raise DataError(f"is no CSV that can be read: {cause:.300}") from None

        table, log = Table(copy, files), database.read_parquet(str(copy))
        if not len(table):
            raise DataError("has no rows")
        arrays: dict[str, Column] = {}
        for name, column in table.tree().items():
            assert isinstance(column, Column)
            if column.itemsize == STRING_BYTES:
                arrays[name] = _misspelt_numbers(log, name) or column
            else:
                dtype = self.dtypes.get(flat_name(name), self.dtypes.get(""))
                arrays[name] = column if dtype is None else cast(column, dtype)
        if all(column.itemsize == STRING_BYTES for column in arrays.values()):
            raise DataError("has no column of numbers")
        if skipped:
            first = next(iter(arrays.values()))
            first.note = f"and the other columns of {self.path.name} begin after line {skipped}"
        yield OpenArrays(arrays, boundaries=by_numbers(arrays), is_table=True)


def _misspelt_numbers(log: Any, name: str) -> Broken | None:
    """Why a column is read as text, if most of its cells are meant as numbers."""
    quoted = name.replace('"', '""')
    cells = log.query(
        "log", f'SELECT "{quoted}" AS cell, row_number() OVER () - 1 AS at_row FROM log'
    )
    pattern = LIKE_A_NUMBER.replace("'", "''")
    share, cell, row = cells.aggregate(
        f"avg(regexp_full_match(cell, '{pattern}')::INT), "
        "arg_min(cell, at_row) FILTER (TRY_CAST(cell AS DOUBLE) IS NULL), "
        "min(at_row) FILTER (cell IS NOT NULL AND TRY_CAST(cell AS DOUBLE) IS NULL)"
    ).fetchall()[0]
    if share is None:
        return Broken("has only empty cells")
    if share < 0.5 or cell is None:
        return None
    return Broken(f"has {cell!r:.40} in row {row}, which is no number such as -1234.5")
