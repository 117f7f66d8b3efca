"""The columns of Arrow and Parquet tables."""

import math
from pathlib import Path
from typing import Any

from tensorspecs.core.optional import require
from tensorspecs.core.shapes import Shape
from tensorspecs.datasets.errors import DataError
from tensorspecs.datasets.formats.columns import STRING_BYTES, Column, Objects, Sliced


def read_table(paths: list[Path]) -> Any:
    """The rows of some .arrow or .parquet files as one table."""
    arrow = require("pyarrow", "minari")
    tables = []
    try:
        for path in paths:
            if path.suffix == ".arrow":
                tables.append(arrow.ipc.open_file(arrow.memory_map(str(path))).read_all())
                continue
            parquet = require("pyarrow.parquet", "minari")
            with parquet.ParquetFile(path, page_checksum_verification=True) as file:
                tables.append(file.read())
        table = arrow.concat_tables(tables)
        table.validate(full=True)
    except (arrow.ArrowInvalid, OSError) as error:
        if getattr(error, "errno", None):  # a permission rather than the contents
            raise
        raise DataError(f"is truncated or damaged: {error}") from None
    return table


def arrow_column(array: Any, row_shape: Shape | None) -> Column:
    """A column of numbers, strings, or lists of one size, which take `row_shape` if it fits."""
    types, element = require("pyarrow", "minari").types, array.type
    is_list = types.is_fixed_size_list(element)
    shape: Shape = ()
    if is_list:
        shape, element = (element.list_size,), element.value_type
        if row_shape is not None and math.prod(row_shape) == shape[0]:
            shape = row_shape
    itemsize = itemsize_of_type(element)
    if itemsize is None:
        return Objects(f"has the type {element}, which no spec has", (len(array),))

    def fetch(rows: slice) -> Any:
        part = array[rows].combine_chunks()
        values = part.flatten() if is_list else part
        if part.null_count or values.null_count:
            raise DataError("has null values")
        return values.to_numpy(zero_copy_only=False).reshape(len(part), *shape)

    return Sliced(fetch, (len(array), *shape), itemsize)


def itemsize_of_type(element: Any) -> int | None:
    """What a number or a string of an Arrow type counts as in memory. Other types give `None`."""
    types = require("pyarrow", "parquet").types
    if types.is_string(element) or types.is_large_string(element):
        return STRING_BYTES
    if types.is_integer(element) or types.is_floating(element) or types.is_boolean(element):
        return max(int(element.bit_width) // 8, 1)
    return None
