"""Whether one change to a spec leaves its data valid, and the meaning of trained weights as it was.

Every answer errs towards no. For data, shape and dtype are left to the caller.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tensorspecs.core.devices import HOST
from tensorspecs.core.dtypes import widen
from tensorspecs.core.errors import SpecError
from tensorspecs.core.leaf import Leaf
from tensorspecs.core.overrides import has_new_rules
from tensorspecs.core.params import Param
from tensorspecs.core.support import Envelope, Support
from tensorspecs.distributions.boxes import open_ends
from tensorspecs.kinds import Bounded, MultiOneHot, OneHot, Permutation, Simplex, Text, Unbounded
from tensorspecs.kinds.discrete import Discrete
from tensorspecs.kinds.non_tensor import NonTensor, PythonData
from tensorspecs.supports.numbers import Bits, Numbers

#: The fields that limit a number of items. What is learned about one item holds for any number.
SLOT_LIMITS = ("max_len", "max_nodes", "max_edges")
_TEXT_RULES: dict[str, Callable[[Any, Any], object]] = {
    "max_length": operator.le,
    "min_length": operator.ge,
    "charset": lambda old, new: set(old) <= set(new),
}


def kind_fits(a: Any, b: Any) -> bool:
    """Whether the values of `a` suit `b`, which is of another kind."""
    if type(b) is NonTensor:
        return isinstance(a, PythonData)
    if not (isinstance(a, Leaf) and isinstance(b, Leaf)) or has_new_rules(b):
        return False
    if isinstance(b, Unbounded):
        return True
    if isinstance(b, Simplex):
        return isinstance(a, OneHot) and not (isinstance(a, MultiOneHot) or has_new_rules(a))
    if _has_meta_mask(a) or _has_meta_mask(b):
        return False
    inner, outer = a._support_on(HOST).envelope(), b._support_on(HOST).envelope()
    if inner is None or outer is None or not (inner.certain and outer.exact) or inner.has_nan:
        return False
    if isinstance(a, Simplex):  # a weight may pass 1 by the tolerance of the sum
        inner = inner._replace(high=math.inf)
    return (inner.integers or not outer.integers) and _lies_within(inner, outer)


def field_fits(name: str, a: Any, b: Any) -> bool:
    """Whether the change of one field between two specs of a kind leaves all values valid."""
    if has_new_rules(a):
        return False
    old, new = a._state()[name], b._state()[name]
    if isinstance(a, Text) and name in _TEXT_RULES:
        return bool(_TEXT_RULES[name](old, new))
    if isinstance(a, Bounded) and name == "low":
        return _at_most(new, old)
    if isinstance(a, Bounded) and name == "high":
        return _at_most(old, new)
    if not isinstance(a, Leaf):
        return type(a) is NonTensor
    if _has_meta_mask(a) or _has_meta_mask(b):
        return False
    inner, outer = a._support_on(HOST), b._support_on(HOST)
    if isinstance(a, Permutation) and name in ("n", "mask"):
        allowed = True if inner.mask is None else inner.mask
        return a.n <= b.n and (outer.mask is None or _at_most(allowed, outer.mask[..., : a.n]))
    if inner.categories is None:
        return False
    if name == "mask":
        return _mask_fits(inner, outer)
    if not isinstance(inner.categories, Numbers):  # the rest only says how `encode` reads data
        return name in ("start", "use_register", "registered")
    return (
        name in ("n", "nvec", "start", "provisional_n", "scalar")
        and _lies_within(inner.categories.envelope(), outer.categories.envelope())
        and _mask_fits(inner, outer)
    )


def _has_meta_mask(spec: Leaf) -> bool:
    """Whether the spec has a mask whose values cannot be known."""
    return bool(getattr(spec._state().get("mask"), "is_meta", False))


def _lies_within(inner: Envelope, outer: Envelope) -> bool:
    return _at_most(outer.low, inner.low) and _at_most(inner.high, outer.high)


def _at_most(x: Any, y: Any) -> bool:
    """`x <= y` for all elements, in the widest dtype."""
    x, y = _exact(x), _exact(y)
    work = torch.float64 if x.is_floating_point() or y.is_floating_point() else torch.int64
    try:
        return bool((x.to(work) <= y.to(work)).all())
    except RuntimeError:  # the shapes differ too, so the elements do not pair up
        return False


def _exact(x: Any) -> Tensor:
    if isinstance(x, Tensor):
        return widen(x)
    dtype = torch.float64 if isinstance(x, float) or x >= 2**63 else torch.int64
    return torch.tensor(x, dtype=dtype, device=HOST)


def _mask_fits(a: Support, b: Support) -> bool:
    """Whether the mask of `b` allows each category of `a` that it has a flag for."""
    if b.mask is None:
        return True
    flags_a, flags_b = list[int](), list[int]()
    try:
        for (numbers_a, at_a), (numbers_b, at_b) in zip(_runs(a), _runs(b), strict=True):
            shared = range(
                max(numbers_a.start, numbers_b.start), min(numbers_a.stop, numbers_b.stop)
            )
            flags_a += [at_a + number - numbers_a.start for number in shared]
            flags_b += [at_b + number - numbers_b.start for number in shared]
    except (SpecError, RuntimeError, ValueError):  # the groups do not pair up
        return False
    if len(a.shape) - a.batch_ndim != len(b.shape) - b.batch_ndim:
        return False
    allowed = True if a.mask is None else a.mask[..., flags_a]
    return _at_most(allowed, b.mask[..., flags_b])


def _runs(support: Support) -> list[tuple[range, int]]:
    """For each run of flags in a mask, its categories and the place at which it begins."""
    categories = support.categories
    if isinstance(categories, Bits) or not isinstance(categories, Numbers):
        return [(range(categories.mask_shape[-1]), 0)]  # these go by position, whatever `start` is
    categories.require_common_groups()
    sizes = categories.independent_sizes().flatten()
    firsts = _exact(categories.first).expand(len(sizes))
    columns = zip(firsts.tolist(), sizes.tolist(), (sizes.cumsum(0) - sizes).tolist(), strict=True)
    return [(range(first, first + size), place) for first, size, place in columns]


def dtype_keeps_meaning(a: Any, b: Any) -> bool:
    """Whether the specs' dtypes only store the same features and actions in another way."""
    if isinstance(a, Discrete | Permutation) and isinstance(b, Discrete | Permutation):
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
        return a.domain == "composite" and name in ("data_cls", "stack", *SLOT_LIMITS)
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
