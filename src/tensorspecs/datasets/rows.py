"""Which arrays hold rows, and how many, in a file whose format does not say."""

from collections.abc import Callable
from typing import Any

from tensorspecs.core.errors import Key, dotted
from tensorspecs.core.shapes import Shape
from tensorspecs.datasets.chunks import error_at
from tensorspecs.datasets.columns import columns
from tensorspecs.datasets.coverage import DataError
from tensorspecs.datasets.keys import Ignore

#: The entries of a plain file that may have one more row, for the state after the last action.
WITH_FINAL_ROW = Ignore(
    [start + name for start in ("", "*.") for name in ("obs*", "state*", "info*")]
)


def keys_beside_rows(
    tree: Any, batch_dims: int, no_rows: Ignore, is_described: Callable[[Key], bool]
) -> list[Key]:
    """The single values, and the arrays that the format sets apart from the rows.

    What a spec describes is never among them, nor is an array as long as those that hold rows.
    """
    shapes = {key: column.shape for key, column in columns(tree)}
    apart = [
        key
        for key, shape in shapes.items()
        if (len(shape) < batch_dims or shape == (1,) or key in no_rows) and not is_described(key)
    ]
    batches = {shapes[key][:batch_dims] for key in shapes.keys() - apart}
    if (2,) in batches:  # an episode of one step, with its final observation
        batches.add((1,))
    if not batches:
        return [key for key in apart if not shapes[key]]
    return [key for key in apart if shapes[key][:batch_dims] not in batches]


def batch_shape(tree: Any, batch_dims: int, declared: int | None = None) -> Shape:
    """The leading dims that all arrays of the tree have. Without arrays, they are 0.

    Observations may have one row more than this, and any array another length than a `declared`.
    """
    keys_by_batch: dict[Shape, list[Key]] = {}
    for key, column in columns(tree):
        if not column.shape:
            raise error_at(key, "is a single value, not an array of rows")
        if len(column.shape) < batch_dims:
            raise error_at(key, f"has the shape {column.shape}, too few dims for {batch_dims=}")
        keys_by_batch.setdefault(column.shape[:batch_dims], []).append(key)
    if declared is not None:
        return (declared,)
    if len(keys_by_batch) == 2:
        shorter, longer = sorted(keys_by_batch)
        if longer == (shorter[0] + 1, *shorter[1:]) and _have_final_observation(
            keys_by_batch[longer], keys_by_batch[shorter]
        ):
            return shorter
    if len(keys_by_batch) > 1:
        counts = [
            f"{dotted(keys[0])} has {' x '.join(map(str, batch))} rows"
            for batch, keys in keys_by_batch.items()
        ]
        raise DataError(
            f"has arrays of unequal length: {', '.join(counts[:3])}; "
            "if one holds no rows, pass it to ignore (--ignore)"
        )
    return next(iter(keys_by_batch), (0,) * batch_dims)


def _have_final_observation(longer: list[Key], shorter: list[Key]) -> bool:
    """Whether the longer arrays are all the observations, rather than some having lost a row."""
    if any(key[0].lower().startswith("obs") for key in shorter):
        return False
    return all(tuple(name.lower() for name in key) in WITH_FINAL_ROW for key in longer)
