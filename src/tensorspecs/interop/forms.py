"""Specs as NumPy-based libraries see them: arrays with a dtype and a range for each element."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from tensorspecs.containers import Stacked, StackedComposite, check_no_exclusive_keys
from tensorspecs.core.arrays import as_array
from tensorspecs.core.devices import HOST
from tensorspecs.core.dtypes import RANGES, dtype_name, widen
from tensorspecs.core.errors import SpecError, at_key
from tensorspecs.core.leaf import Leaf
from tensorspecs.core.overrides import has_new_rules, has_overridden
from tensorspecs.core.printing import kind_of
from tensorspecs.core.shapes import Shape
from tensorspecs.core.spec import TensorSpec
from tensorspecs.core.support import Envelope, Support
from tensorspecs.kinds import OneHot, Unbounded

T = TypeVar("T")
Array = np.ndarray[Any, Any]

_BOX_HOOK = "_enclosing_box"
_TORCH_DTYPES = {dtype_name(dtype): dtype for dtype in RANGES}


class NoFormError(SpecError, TypeError):
    """Something that the other library has no way to say."""


class Form(NamedTuple):
    """The arrays that a spec's `to_numpy` gives.

    Attributes:
        shape: Their shape.
        low: Their least values, in their dtype and as small as they broadcast.
        high: Their greatest values, likewise.
        meaning: `"categories"`, `"bounded"` or `"unbounded"`.
    """

    shape: Shape
    low: Array
    high: Array
    meaning: str

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(self.low.dtype)

    def bounds(self) -> tuple[Array, Array]:
        """`low` and `high` at full shape, in new arrays."""
        return np.full(self.shape, self.low), np.full(self.shape, self.high)


def form_of(spec: TensorSpec, widen: bool) -> Form | None:
    """The form of a spec whose values are one array of numbers in a known box, or else `None`."""
    support = spec._support_on(HOST) if isinstance(spec, Leaf) else None
    envelope = None if support is None else support.envelope()
    if support is not None and envelope is None:
        return None
    if has_new_rules(spec):
        give_up(widen, f"the rules of this {kind_of(spec)} would be lost", "convert it yourself")
    if has_overridden(spec, "to_numpy"):
        give_up(widen, f"this {kind_of(spec)} overrides to_numpy", "convert it yourself")
    if isinstance(spec, Stacked):
        return _stacked([form_of(member, widen) for member in spec.members], spec.dim)
    if support is None or envelope is None:
        return None
    shape = fixed_shape(spec)
    if not envelope.certain:
        _require_inside(spec, envelope)
    if isinstance(spec, OneHot) or (support.categories and not has_overridden(spec, _BOX_HOOK)):
        return _categories(spec, support, widen)
    if spec.dtype is torch.bfloat16:
        give_up(widen, "NumPy has no bfloat16", "cast the spec with .float()")
    if not envelope.exact:
        give_up(widen, f"bounds cannot say what a {kind_of(spec)} allows", "use a Bounded")
    low, high = _numbers(envelope.low, spec.dtype), _numbers(envelope.high, spec.dtype)
    is_unbounded = isinstance(spec, Unbounded) and not has_overridden(spec, _BOX_HOOK)
    return Form(shape, low, high, "unbounded" if is_unbounded else "bounded")


def _require_inside(spec: TensorSpec, envelope: Envelope) -> None:
    """Refuse an inherited box if a subclass's rules accept the values just beyond it."""
    for bound, side in ((envelope.low, -1), (envelope.high, 1)):
        edge = torch.as_tensor(bound, dtype=spec.dtype, device=HOST)
        if spec.dtype.is_floating_point:
            beyond = edge.nextafter(torch.full_like(edge, side * math.inf))
        else:
            at_end = widen(edge) == RANGES[spec.dtype][side > 0]
            beyond = (edge.long() + side * ~at_end).to(spec.dtype)
        if not torch.equal(widen(beyond), widen(edge)) and spec.is_in(beyond.expand(spec.shape)):
            raise NoFormError(
                f"this {kind_of(spec)} has members outside the box that it inherits; "
                f"give it the hook {_BOX_HOOK}"
            )


def _categories(spec: Any, support: Support, widen: bool) -> Form:
    """The form of the categories' numbers, which is what `to_numpy` makes of one-hots too."""
    categories, is_one_hot = support.categories, isinstance(spec, OneHot)
    if support.mask is not None:
        give_up(widen, "a stored mask would be lost", "remove it with update_mask(None)")
    if is_one_hot and spec.use_register:
        raise NoFormError("a OneHot with use_register stands for any values; use a Categorical")
    if categories.summary.fewest < 0:
        raise NoFormError("this Categorical has n=-1; call set_provisional_n(n) first")
    if categories.summary.fewest == 0:
        raise NoFormError(f"this {kind_of(spec)} has no categories; give it at least one")
    dtype = torch.int64 if is_one_hot else spec.dtype
    if dtype.is_floating_point:
        give_up(widen, "categories in a floating dtype would become a range", "use .to(torch.long)")
    low, high = (_numbers(end, dtype) for end in categories.ends)
    meaning = "bounded" if dtype.is_floating_point else "categories"
    return Form(tuple(categories.index_shape(spec.shape)), low, high, meaning)


def _stacked(members: list[Form | None], dim: int) -> Form | None:
    forms = [form for form in members if form is not None]
    if len(forms) < len(members) or len({form.shape for form in forms}) > 1:
        return None
    low, high = (np.stack(ends, dim) for ends in zip(*map(Form.bounds, forms), strict=True))
    meanings = {form.meaning for form in forms}
    return Form(low.shape, low, high, meanings.pop() if len(meanings) == 1 else "bounded")


def _numbers(values: Any, dtype: torch.dtype) -> Array:
    return as_array(torch.as_tensor(values, dtype=dtype, device=HOST))


def give_up(widen: bool, loss: str, way_out: str) -> None:
    """Refuse to lose a part of a spec's meaning, unless the caller has agreed to it."""
    if not widen:
        raise NoFormError(f"{loss}; {way_out}, or pass widen=True to allow more values")


def fixed_shape(spec: TensorSpec) -> Shape:
    """The spec's shape, which may have no dynamic dim."""
    if -1 in spec.shape:
        raise NoFormError(
            f"the shape {tuple(spec.shape)} has a dynamic dim; fix its size, or use a Sequence"
        )
    return tuple(spec.shape)


def named_entries(spec: Any) -> list[tuple[str, TensorSpec]]:
    """The entries that the values of a Composite, or of a stack of them, have."""
    if isinstance(spec, StackedComposite) and not check_no_exclusive_keys(spec, recurse=False):
        raise NoFormError("the members of this stack differ in their keys; convert each member")
    return [(name, entry) for name, entry in spec.items() if entry is not None]


def torch_dtype(dtype: np.dtype[Any]) -> torch.dtype:
    """The supported dtype that holds the same values."""
    if dtype.name not in _TORCH_DTYPES:
        nearest = "int64" if dtype.kind == "u" else "float64"
        raise NoFormError(f"specs have no dtype {dtype}; declare the values as {nearest}")
    return _TORCH_DTYPES[dtype.name]


@contextmanager
def naming(*key: str) -> Iterator[None]:
    """Add a nested key to any `SpecError` that arises."""
    try:
        yield
    except SpecError as error:
        for name in key[::-1]:
            error = at_key(name, error)
        raise error from None


def convert_each(convert: Callable[[Any], T], parts: Iterable[tuple[Any, Any]]) -> dict[str, T]:
    """Convert the parts of a nest by name, with the name added to any error."""
    converted = {}
    for name, part in parts:
        if not isinstance(name, str):
            raise NoFormError(f"the key {name!r} is not a string, as a spec's keys are; rename it")
        with naming(name):
            converted[str(name)] = convert(part)
    return converted


def convert_all(convert: Callable[[Any], T], parts: Iterable[Any]) -> list[T]:
    """`convert_each` for parts that are known by their position."""
    return list(convert_each(convert, ((str(i), part) for i, part in enumerate(parts))).values())
