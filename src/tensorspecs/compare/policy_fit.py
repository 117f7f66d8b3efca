"""Whether a change to a spec leaves the meaning of a network's inputs and outputs as it was."""

import math
from typing import Any

import torch
from torch import Tensor

from tensorspecs.core.devices import HOST
from tensorspecs.core.params import Param
from tensorspecs.distributions.boxes import open_ends
from tensorspecs.kinds.discrete import Discrete


def dtype_keeps_meaning(a: Any, b: Any) -> bool:
    """Whether the specs' dtypes only store the same features and actions in another way."""
    if isinstance(a, Discrete) and isinstance(b, Discrete):
        return True
    if not _are_floating(a, b):
        return False
    # The same number may be a bound in one dtype, and stand for an open end in the other.
    old, new = a._state(), b._state()
    for name, field in a._fields.items():
        is_bound = isinstance(field, Param) and field.side in (-1, 1)
        if not is_bound or old[name] is None or new.get(name) is None:
            continue
        if field.same(old[name], new[name]) and not field_keeps_meaning(name, a, b):
            return False
    return True


def field_keeps_meaning(name: str, a: Any, b: Any) -> bool:
    """Whether a field that differs between two specs of a kind is harmless to trained weights."""
    field = a._fields[name]
    if not isinstance(field, Param):
        return a.domain == "composite" and name in ("data_cls", "stack")
    if field.role == "mask":  # it forbids some logits, and moves none
        return True
    old, new = a._state()[name], b._state()[name]
    if field.side is None or old is None or new is None or not _are_floating(a, b):
        return False
    old, new = _as_real(old, a.dtype, field.side), _as_real(new, b.dtype, field.side)
    relative = absolute = 0.0
    if a.dtype is not b.dtype:  # each may have been rounded by half a step
        for info in (torch.finfo(a.dtype), torch.finfo(b.dtype)):
            relative += info.eps / 2
            absolute += info.tiny * info.eps / 2
    try:
        size = torch.maximum(old.abs(), new.abs()).nan_to_num(posinf=0.0)
    except RuntimeError:  # the shapes differ too, so the elements do not pair up
        return False
    return bool(((old == new) | ((old - new).abs() <= absolute + relative * size)).all())


def _are_floating(a: Any, b: Any) -> bool:
    return bool(a.dtype.is_floating_point and b.dtype.is_floating_point)


def _as_real(value: Any, dtype: torch.dtype, side: int) -> Tensor:
    """A parameter in float64. A bound that policies take for an open end becomes infinite."""
    real = torch.as_tensor(value, dtype=torch.float64, device=HOST)
    infinity = torch.full_like(real, math.inf)
    if side < 0:
        real, _ = open_ends(real, infinity, dtype)
    elif side > 0:
        _, real = open_ends(-infinity, real, dtype)
    return real
