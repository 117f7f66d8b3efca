"""The register of a one-hot spec, which gives raw values codes in their order of appearance."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from tensorspecs.core.arrays import as_array
from tensorspecs.core.errors import CategoryError, SpecError
from tensorspecs.core.fields import same_value
from tensorspecs.kinds.spaces import CategoricalBox

#: For each group, its raw values. A register that has seen nothing is `()`.
Register = tuple[tuple[int | float | str, ...], ...]


def read(groups: Any) -> Register:
    """A register from nested lists."""
    if isinstance(groups, (list, tuple)) and all(
        isinstance(raw, (list, tuple)) and all(isinstance(v, (int, float, str)) for v in raw)
        for raw in groups
    ):
        return tuple(map(tuple, groups))
    raise TypeError(f"a register holds a list of numbers or strings per group, got {groups!r:.60}")


def check(register: Register, sizes: Sequence[int]) -> None:
    """Refuse a register that does not suit groups of these sizes."""
    fits = (len(set(raw)) == len(raw) <= n for raw, n in zip(register, sizes, strict=False))
    if register and not (len(register) == len(sizes) and all(fits)):
        raise SpecError(f"the register does not give distinct values to {list(sizes)} categories")


def boxes(register: Register, sizes: Sequence[int]) -> list[CategoricalBox]:
    """The `.space` view of each group."""
    groups = zip(sizes, register or [()] * len(sizes), strict=True)
    return [CategoricalBox(n, {value: code for code, value in enumerate(raw)}) for n, raw in groups]


def lookup_tables(register: Register, count: int, old: Any) -> list[dict[Any, int]]:
    """For each of `count` groups, the code of each raw value. `old` serves if it is up to date.

    Copies of a spec share their tables, so a table may have grown past this register.
    """
    groups = register or [()] * count
    if old is not None and old[0] is register and list(map(len, old[1])) == list(map(len, groups)):
        return old[1]  # type: ignore[no-any-return]
    return [{value: code for code, value in enumerate(raw)} for raw in groups]


def encode(
    raw: Any, tables: list[dict[Any, int]], sizes: Sequence[int], starts: Sequence[int]
) -> tuple[np.ndarray[Any, Any], Register]:
    """The categories of raw values, and each group's new values, which enter its table."""
    values = np.asarray(as_array(raw) if isinstance(raw, Tensor) else raw, dtype=object)
    categories = []
    added: list[list[Any]] = [[] for _ in sizes]
    for position, value in enumerate(values.flat):
        group = position % len(sizes)
        if isinstance(value, np.generic):
            value = value.item()
        table = tables[group]
        if value not in table:
            if len(table) >= sizes[group]:
                raise CategoryError(f"no code is left for {value!r}: all {sizes[group]} are taken")
            table[value] = len(table)
            added[group].append(value)
        categories.append(table[value] + starts[group])
    return np.array(categories, np.int64).reshape(values.shape), read(added)


def decode(codes: np.ndarray[Any, Any], register: Register) -> np.ndarray[Any, Any]:
    """The raw values of codes."""
    try:
        raw = [register[i % len(register)][code] for i, code in enumerate(np.ravel(codes))]
    except (IndexError, ZeroDivisionError):
        raise CategoryError(
            "the register has no raw value for this code; encode it first"
        ) from None
    array = np.array(raw)
    if not same_value(array.tolist(), raw):  # a common dtype would change some, such as 1 to "1"
        array = np.array(raw, dtype=object)
    return array.reshape(np.shape(codes))
