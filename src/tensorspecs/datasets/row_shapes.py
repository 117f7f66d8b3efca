"""The rule that a row has exactly the shape of its spec.

A spec allows any leading dims, and its last dims may happen to match a chunk's length. So shapes
are judged on a single row, in which neither can hide.
"""

from dataclasses import replace
from typing import Any

from tensorspecs.containers import Composite, Tuple
from tensorspecs.core.errors import Key
from tensorspecs.core.leaf import Leaf
from tensorspecs.core.report import Violation
from tensorspecs.core.spec import TensorSpec
from tensorspecs.datasets.keys import entries_of, has_fixed_entries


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
    structural = [found for found in spec._findings(row, None, False) if found.is_structural()]
    violations = []
    for found in structural:
        (violation,) = found.violations()
        if found.code == "dims" and batch_dims and isinstance(spec, Leaf):
            shapes = f"{tuple(row.shape)}, which does not end in {tuple(spec.shape)}"
            violation = replace(violation, reason=f"has rows of shape {shapes}")
        elif found.code == "dims" and batch_dims:
            violation = replace(violation, reason=f"{violation.reason}, in each row")
        violations.append(violation)
    if any(found.code == "dims" for found in structural):
        return violations

    extra = tuple(spec.valid(row).shape)
    if not extra:
        return []
    if isinstance(row, dict):
        reason = f"has rows with the extra leading dims {extra}"
    else:
        reason = f"has rows of shape {tuple(row.shape)}, not {tuple(spec.shape)}"
    needed = batch_dims + len(extra)
    way_out = f"if {needed} dims count rows, pass batch_dims={needed} (--batch-dims {needed})"
    return [*violations, Violation((), (), None, f"{reason}; {way_out}", 1)]


def _first_row(chunk: Any, batch_dims: int) -> Any:
    if isinstance(chunk, dict):
        return {name: _first_row(part, batch_dims) for name, part in chunk.items()}
    if chunk is None or batch_dims == 0:
        return chunk
    return chunk[(0,) * batch_dims]
