"""Whether the values that one spec without entries allows are all allowed by another.

Shape and dtype are left to the caller. Every answer errs towards no.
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
from tensorspecs.core.support import Envelope, Support
from tensorspecs.kinds import Bounded, MultiOneHot, OneHot, Simplex, Text, Unbounded
from tensorspecs.kinds.non_tensor import NonTensor, PythonData
from tensorspecs.supports.numbers import Bits, Numbers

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
