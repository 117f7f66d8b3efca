"""The rule that a row has exactly the shape of its spec.

A spec allows any leading dims, and its last dims may happen to match a chunk's length. So shapes
are judged on a single row, in which neither can hide.
"""

from dataclasses import replace
from typing import Any

from tensorspecs.containers import Composite, Tuple
from tensorspecs.core.errors import Key
from tensorspecs.core.report import Violation
from tensorspecs.core.spec import TensorSpec
from tensorspecs.datasets.entries import entries_of, has_fixed_entries


def remove_misshapen(
    spec: TensorSpec, chunk: Any, batch_dims: int, found: dict[Key, list[Violation]], key: Key = ()
) -> Any:
    """The chunk with `None` for each entry whose rows have a wrong shape, noted in `found`."""
    if isinstance(spec, Composite | Tuple) and has_fixed_entries(spec):
        if not isinstance(chunk, dict):
            return chunk
        chunk = dict(chunk)
        for name, entry_spec in entries_of(spec).items():
            if entry_spec is not None and name in chunk:
                inner = (*key, name)
                chunk[name] = remove_misshapen(entry_spec, chunk[name], batch_dims, found, inner)
        return chunk
    violations = _shape_violations(spec, chunk, batch_dims)
    if not violations:
        return chunk
    found[key] = [replace(violation, key=(*key, *violation.key)) for violation in violations]
    return None


def _shape_violations(spec: TensorSpec, chunk: Any, batch_dims: int) -> list[Violation]:
    """All that is wrong with the structure of a row, if its shape is."""
    if not isinstance(chunk, dict) and chunk.shape[batch_dims:] == spec.shape:
        return []
    row = _first_row(chunk, batch_dims)
    structural = [found for found in spec.check(row).violations if found.total is None]
    if any(_is_about_dims(found.reason) for found in structural):
        if batch_dims == 0:
            return structural
        return [replace(found, reason=_in_each_row(found.reason)) for found in structural]

    extra = tuple(spec.valid(row).shape)
    if not extra:
        return []
    if isinstance(row, dict):
        reason = f"has rows with the extra leading dims {extra}"
    else:
        reason = f"has rows of shape {tuple(row.shape)}, not {tuple(spec.shape)}"
    needed = batch_dims + len(extra)
    way_out = f"if {needed} dims count rows, pass batch_dims={needed} (--batch-dims {needed})"
    return [*structural, Violation((), (), None, f"{reason}; {way_out}", 1)]


def _first_row(chunk: Any, batch_dims: int) -> Any:
    if isinstance(chunk, dict):
        return {name: _first_row(part, batch_dims) for name, part in chunk.items()}
    if chunk is None or batch_dims == 0:
        return chunk
    return chunk[(0,) * batch_dims]


def _is_about_dims(reason: str) -> bool:
    return "shape" in reason or " dim" in reason or "the stack has" in reason


def _in_each_row(reason: str) -> str:
    if reason.startswith("has shape"):
        return reason.replace("has shape", "has rows of shape", 1)
    if _is_about_dims(reason):
        return f"{reason}, in each row"
    return reason
