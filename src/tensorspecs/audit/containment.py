"""Whether the values that one leaf allows are all allowed by another.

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
from tensorspecs.core.printing import kind_of
from tensorspecs.kinds import Binary, Bounded, OneHot, Simplex, Text, Unbounded
from tensorspecs.kinds.discrete import Discrete
from tensorspecs.kinds.indexed import Indexed
from tensorspecs.kinds.non_tensor import NonTensor, Opaque


def kind_keeps(a: Any, b: Any) -> bool:
    """Whether the values of `a` suit `b`, which is of another kind."""
    if type(b) is NonTensor:
        return isinstance(a, Opaque)
    if not isinstance(a, Leaf):
        return False
    if isinstance(b, Unbounded):
        return True
    if isinstance(b, Simplex):
        return kind_of(a) == "OneHot"
    if isinstance(b, Indexed):
        whole = isinstance(a, Discrete) or not a.dtype.is_floating_point
        return whole and b._mask is None and _range_fits(a, b)
    return isinstance(b, Bounded) and _range_fits(a, b)


def field_keeps(name: str, a: Any, b: Any) -> bool:
    """Whether the change of one field between two specs of a kind leaves all values valid."""
    for kinds, names, rule in _RULES:
        if isinstance(a, kinds) and name in names:
            return rule(a, b)
    if isinstance(a, Text) and name in _TEXT_RULES:
        return bool(_TEXT_RULES[name](getattr(a, name), getattr(b, name)))
    return type(a) is NonTensor


def _range(spec: Any) -> tuple[Any, Any] | None:
    """The least and the greatest value of each element, if the kind has such."""
    if isinstance(spec, Indexed):
        return spec._ends(HOST)
    if isinstance(spec, OneHot):
        return 0, 1
    if isinstance(spec, Simplex):
        return 0, math.inf  # a weight may pass 1 by the tolerance of the sum
    if isinstance(spec, Bounded) or (isinstance(spec, Unbounded) and spec.domain == "discrete"):
        return spec._bounds(HOST)
    return None


def _at_most(x: Any, y: Any) -> bool:
    exact = [
        widen(v) if isinstance(v, Tensor) else torch.tensor(v, dtype=_WIDEST[type(v)], device=HOST)
        for v in (x, y)
    ]
    work = torch.float64 if any(v.is_floating_point() for v in exact) else torch.int64
    try:
        return bool((exact[0].to(work) <= exact[1].to(work)).all())
    except RuntimeError:  # the shapes differ too, so the elements do not pair up
        return False


_WIDEST = {int: torch.int64, bool: torch.int64, float: torch.float64}


def _range_fits(a: Any, b: Any) -> bool:
    inner, outer = _range(a), _range(b)
    if inner is None or outer is None:
        return False
    return _at_most(outer[0], inner[0]) and _at_most(inner[1], outer[1])


def _categories_fit(a: Indexed, b: Indexed) -> bool:
    return _range_fits(a, b) and _mask_fits(a, b)


def _mask_fits(a: Discrete, b: Discrete) -> bool:
    """Whether the mask of `b` allows each category of `a` that it has a flag for."""
    if b._mask is None:
        return True
    if b._mask.is_meta or (a._mask is not None and a._mask.is_meta):
        return False
    try:
        ours, theirs = _shared_columns(a, b)
    except (SpecError, ValueError, RuntimeError):  # the groups do not pair up
        return False
    allowed = True if a._mask is None else a._param("mask", HOST)[..., ours]
    return _at_most(allowed, b._param("mask", HOST)[..., theirs])


def _shared_columns(a: Any, b: Any) -> tuple[list[int], list[int]]:
    """Where the masks of the two specs have the flags of the categories that both have."""
    if a._event_dims != b._event_dims:
        raise SpecError("one spec has groups and the other has none")
    ours, theirs, at_a, at_b = list[int](), list[int](), 0, 0
    for (first_a, n_a), (first_b, n_b) in zip(_groups(a), _groups(b), strict=True):
        shared = range(max(first_a, first_b), min(first_a + n_a, first_b + n_b))
        ours += [at_a + category - first_a for category in shared]
        theirs += [at_b + category - first_b for category in shared]
        at_a, at_b = at_a + n_a, at_b + n_b
    return ours, theirs


def _groups(spec: Discrete) -> list[tuple[int, int]]:
    """The first category and the number of categories of each run of flags in a mask."""
    if isinstance(spec, OneHot | Binary):  # their flags go by position, whatever `start` is
        return [(0, spec._mask_tail()[-1])]
    assert isinstance(spec, Indexed)
    sizes = spec._group_sizes()
    firsts = torch.as_tensor(spec._first(HOST), device=HOST).expand(len(sizes))
    return list(zip(firsts.tolist(), sizes, strict=True))


_RULES: list[tuple[Any, tuple[str, ...], Callable[[Any, Any], bool]]] = [
    (Bounded, ("low",), lambda a, b: _at_most(b._low, a._low)),
    (Bounded, ("high",), lambda a, b: _at_most(a._high, b._high)),
    (Discrete, ("mask",), _mask_fits),
    (Indexed, ("n", "nvec", "start", "provisional_n", "scalar"), _categories_fit),
    (OneHot, ("start", "use_register", "registered"), lambda a, b: True),
]

_TEXT_RULES: dict[str, Callable[[Any, Any], object]] = {
    "max_length": operator.le,
    "min_length": operator.ge,
    "charset": lambda old, new: set(old) <= set(new),
}
