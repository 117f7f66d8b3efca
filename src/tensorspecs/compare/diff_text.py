"""The two sides of a difference as short text."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from tensorspecs.containers import Composite
from tensorspecs.core.devices import HOST
from tensorspecs.core.dtypes import widen
from tensorspecs.core.labels import Texts, as_text_array
from tensorspecs.core.printing import MOST_VALUES, kind_of, show
from tensorspecs.core.shapes import Shape


def first_change(old: Any, new: Any) -> tuple[Shape, Any, Any]:
    """Two values; or if one is too large to print, where they first differ and the values there."""
    if old is None or new is None or not any(map(_is_elided, (old, new))):
        return (), old, new
    try:
        x, y = torch.broadcast_tensors(_on_host(old), _on_host(new))
        index = tuple((widen(x) != widen(y)).nonzero()[0].tolist())
    except (RuntimeError, IndexError):  # they differ in shape, or only beyond float64
        return (), old, new
    if isinstance(old, Tensor):
        old = x[index]
    if isinstance(new, Tensor):
        new = y[index]
    return index, old, new


def _on_host(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value.to(HOST)
    return torch.tensor(value, dtype=torch.float64, device=HOST)


def first_text_change(old: Texts | None, new: Texts | None) -> tuple[Shape, tuple[str, str]]:
    """`first_change` for labels or units, with the two sides as text."""
    x, y = as_text_array(old), as_text_array(new)
    if x.shape != y.shape or x.size <= MOST_VALUES:
        return (), (show(old), show(new))
    index = tuple(np.argwhere(x != y)[0].tolist())
    return index, (show(x[index]), show(y[index]))


def _is_elided(value: Any) -> bool:
    return isinstance(value, Tensor) and not value.is_meta and show(value).startswith("<")


def kind_or_none(spec: Any) -> str:
    """The kind of an entry, which may be `None`."""
    if spec is None:
        return "None"
    return kind_of(spec)


def outline(specs: Any) -> str:
    """A spec or a list of them on one line, without the children of containers."""
    if isinstance(specs, list):
        return f"[{', '.join(map(outline, specs))}]"
    text = repr(specs)
    if "\n" not in text:
        return text
    keys = ""
    if isinstance(specs, Composite):
        keys = f"keys={show(list(specs.keys())):.60}, "
    return f"{kind_of(specs)}({keys}shape={show(specs.shape)})"
