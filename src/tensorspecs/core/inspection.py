"""Applying a leaf's rules to any value: of another type, dtype or shape, or a nested tensor."""

from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tensorspecs.core.arrays import as_tensor
from tensorspecs.core.devices import HOST
from tensorspecs.core.dtypes import RANGES, dtype_name, inexact, saturate, widen
from tensorspecs.core.errors import SpecError
from tensorspecs.core.masks import map_arrays
from tensorspecs.core.report import Fault, Finding
from tensorspecs.core.shapes import ends_with
from tensorspecs.core.support import Support

if TYPE_CHECKING:
    from tensorspecs.core.leaf import Leaf


def inspect_value(leaf: "Leaf", val: Any, mask: Any, strict: bool) -> list[Finding]:
    """Every rule of the leaf, with where the value breaks it."""
    support = leaf._support_on(val.device if isinstance(val, Tensor) else HOST)
    if not isinstance(val, Tensor):
        return [Finding(Fault(None, f"is a {type(val).__name__}, not a tensor"))]
    if val.is_nested:
        return _inspect_nested(leaf, val, mask, strict)
    if val.layout != torch.strided:
        return [Finding(Fault(None, "is a sparse tensor, not a dense one"))]
    findings = []
    if val.dtype is not leaf.dtype:
        names = f"{dtype_name(val.dtype)}, not {dtype_name(leaf.dtype)}"
        findings.append(Finding(Fault(None, f"has dtype {names}"), val))
    if not ends_with(val.shape, leaf.shape):
        shapes = f"{tuple(val.shape)}, which does not end in {tuple(leaf.shape)}"
        return [*findings, Finding(Fault(None, f"has shape {shapes}"), val, code="dims")]
    if mask is not None:
        support = support.restrict(mask)
    if val.dtype is leaf.dtype:
        return [Finding(fault, val) for fault in _all_faults(support, val, strict)]
    if val.dtype in RANGES:
        findings += [Finding(fault, val) for fault in _faults_after_cast(support, val, strict)]
    return findings


def _all_faults(support: Support, x: Tensor, strict: bool) -> list[Fault]:
    x = widen(x)
    if strict:
        return [*support.faults(x), *support.strict_faults(x)]
    return support.faults(x)


def _faults_after_cast(support: Support, val: Tensor, strict: bool) -> list[Fault]:
    """The rules for the elements of a tensor whose dtype is not the spec's."""
    x = saturate(val, support.dtype)
    changed = inexact(val, x)
    faults = [Fault(changed, f"does not fit {dtype_name(support.dtype)}")]
    for fault in _all_faults(support, x, strict):
        # The cast has moved the elements that do not fit, so other rules do not speak of them.
        if fault.bad is not None and fault.bad.ndim == changed.ndim:
            fault = fault._replace(bad=fault.bad & ~changed)
        faults.append(fault)
    return faults


def _inspect_nested(leaf: "Leaf", nested: Tensor, mask: Any, strict: bool) -> list[Finding]:
    try:
        rows = nested_rows(leaf, nested, mask)
    except SpecError as error:
        return [Finding(Fault(None, str(error)), code="dims")]
    findings = []
    for position, (spec, row, row_mask) in enumerate(rows):
        for finding in spec._inspect(row, row_mask, strict):
            findings.append(finding._replace(stacks=((0, position, len(rows)),)))
    return findings


def nested_rows(leaf: "Leaf", nested: Tensor, mask: Any) -> "list[tuple[Leaf, Tensor, Any]]":
    """The spec, the value and the mask of each row of a nested tensor."""
    rows = nested.unbind()
    specs, masks = [leaf] * len(rows), [mask] * len(rows)
    if nested.ndim == leaf.ndim:  # the rows lie along the spec's first dim
        if leaf.shape[0] not in (-1, len(rows)) or leaf.ndim <= leaf._event_dims:
            raise SpecError(f"has {len(rows)} rows, but the shape is {tuple(leaf.shape)}")
        specs = [leaf[i] for i in range(len(rows))]

    def row_of(part: Any, position: int) -> Any:
        x = as_tensor(part)
        if x.ndim != nested.ndim - leaf.ndim + leaf._mask_ndim:  # it is the same for all rows
            return part
        return x.expand(len(rows), *x.shape[1:])[position]

    if mask is not None:
        masks = [map_arrays(mask, partial(row_of, position=i)) for i in range(len(rows))]
    return list(zip(specs, rows, masks, strict=True))
