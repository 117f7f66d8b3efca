"""Which arrays of a file hold rows, and how many, where the format does not declare it."""

from typing import Any

from tensorspecs.core.errors import Key, dotted
from tensorspecs.core.shapes import Shape
from tensorspecs.datasets.chunks import error_at
from tensorspecs.datasets.columns import Tree, columns
from tensorspecs.datasets.coverage import DataError
from tensorspecs.datasets.keys import SEPARATOR, without
from tensorspecs.statistics.stats import flat_name

#: Groups that usually hold no rows, such as the weights of D4RL's policies.
METADATA_GROUPS = ("meta", "metadata")
#: Entries with these prefixes may have one more row, for the state after the last action.
OBSERVATION_PREFIXES = ("obs", "state", "info")


def divide_by_length(tree: Tree, notes: set[str]) -> tuple[Any, Any]:
    """The arrays that hold rows, and the others that are no metadata, when no spec names any."""
    lengths = {key: column.shape[0] for key, column in columns(tree) if column.shape}
    step_keys = {key for key in lengths if _is_named(key, ("obs", "action"))}
    metadata_keys = set(filter(_is_metadata, lengths))
    candidates = (step_keys - metadata_keys) or (lengths.keys() - metadata_keys) or lengths.keys()
    rows = max((lengths[key] for key in candidates), default=0)

    left_out = set()
    for key, length in lengths.items():
        if key in metadata_keys:
            holds_rows = length == rows
        else:
            # A length near that of the others is more likely damage, which reading reports.
            holds_rows = key in step_keys or rows / 2 <= length <= rows * 2
        if not holds_rows:
            left_out.add(key)
            notes.add(f"left out {dotted(key)}, whose first dim does not count rows")
    not_beside = {key for key, _ in columns(tree)} - (left_out - metadata_keys)
    return without(None, tree, left_out)[1], without(None, tree, not_beside)[1]


def _is_metadata(key: Key) -> bool:
    return bool(key) and SEPARATOR.split(key[0])[0] in METADATA_GROUPS


def _is_named(key: Key, prefixes: tuple[str, ...]) -> bool:
    """Whether a part of the key starts with one of the prefixes."""
    return any(part.startswith(prefixes) for part in flat_name(key).lower().split("."))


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
        raise DataError(f"has arrays of unequal length: {', '.join(counts[:3])}")
    return next(iter(keys_by_batch), (0,) * batch_dims)


def _have_final_observation(longer: list[Key], shorter: list[Key]) -> bool:
    """Whether the longer arrays are all the observations, rather than some having lost a row."""
    if any(_is_named(key[:1], ("obs",)) for key in shorter):
        return False
    return all(_is_named(key, OBSERVATION_PREFIXES) for key in longer)
