"""Specs as NumPy-based libraries see them: nests of arrays, each with a dtype and ranges."""

import math
from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np
import torch

from tensorspecs.containers import Composite, Stacked, StackedComposite, check_no_exclusive_keys
from tensorspecs.core.arrays import as_array
from tensorspecs.core.devices import HOST
from tensorspecs.core.dtypes import DTYPES, RANGES, widen
from tensorspecs.core.errors import SpecError, errors_at_key
from tensorspecs.core.leaf import Leaf
from tensorspecs.core.overrides import has_new_rules, has_overridden
from tensorspecs.core.printing import kind_of
from tensorspecs.core.shapes import Shape
from tensorspecs.core.spec import TensorSpec
from tensorspecs.core.support import Envelope, Support
from tensorspecs.kinds import Bounded, OneHot, Permutation, Unbounded

Array = np.ndarray[Any, Any]
T = TypeVar("T")


class NoFormError(SpecError, TypeError):
    """A spec that the other library cannot express, or an object of that library with no spec."""


class Form(NamedTuple):
    """The arrays that a spec's `to_numpy` gives.

    Attributes:
        shape: Their shape.
        low: Their least values, in their dtype. It broadcasts to the shape.
        high: Their greatest values, likewise.
        meaning: Whether the numbers are categories, quantities within bounds, or any at all.
    """

    shape: Shape
    low: Array
    high: Array
    meaning: Literal["categories", "bounded", "unbounded"]

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(self.low.dtype)

    @property
    def is_integer_categories(self) -> bool:
        """Whether these are categories in a dtype that the others' discrete spaces take."""
        return self.meaning == "categories" and self.dtype != np.bool_

    def full_bounds(self) -> tuple[Array, Array]:
        """`low` and `high` at full shape, in new arrays."""
        return np.full(self.shape, self.low), np.full(self.shape, self.high)


def form_of(spec: TensorSpec, widen: bool) -> Form | None:
    """The form of a spec whose values are one array of numbers in a known box, or else `None`.

    Every conversion starts here, so this also refuses what is no spec, and a subclass whose
    overrides would be lost.
    """
    if not isinstance(spec, TensorSpec):
        raise NoFormError(f"expected a spec, got {spec!r:.60}")
    if isinstance(spec, Leaf):
        return _leaf_form(spec, widen)
    _check_overrides(spec, widen)
    if isinstance(spec, Stacked):
        return _stacked_form(spec, widen)
    return None


def _check_overrides(spec: TensorSpec, widen: bool) -> None:
    way_out = "convert it yourself"
    if has_new_rules(spec):
        require_widen(widen, f"the rules of this {kind_of(spec)} would be lost", way_out)
    if has_overridden(spec, "to_numpy"):
        require_widen(widen, f"this {kind_of(spec)} overrides to_numpy", way_out)


def _leaf_form(spec: Leaf, widen: bool) -> Form | None:
    support = spec._support_on(HOST)
    envelope = support.envelope()
    if envelope is None:
        return None
    _check_overrides(spec, widen)
    shape = fixed_shape(spec)
    if not envelope.certain:
        _require_members_inside(spec, envelope)
    has_custom_box = has_overridden(spec, "_enclosing_box")
    if isinstance(spec, OneHot) or (support.categories and not has_custom_box):
        return _category_form(spec, support, widen)

    if spec.dtype is torch.bfloat16:
        require_widen(widen, "NumPy has no bfloat16", "cast the spec with .float()")
    if not envelope.exact:
        require_widen(widen, f"bounds cannot say what a {kind_of(spec)} allows", "use a Bounded")
    low, high = _bound_array(envelope.low, spec.dtype), _bound_array(envelope.high, spec.dtype)
    if isinstance(spec, Unbounded) and not has_custom_box:
        return Form(shape, low, high, "unbounded")
    if isinstance(spec, Permutation) and not spec.dtype.is_floating_point:
        return Form(shape, low, high, "categories")
    return Form(shape, low, high, "bounded")


def _require_members_inside(spec: Leaf, envelope: Envelope) -> None:
    """Refuse an inherited box if a subclass's rules accept the values just beyond it."""
    least, greatest = RANGES[spec.dtype]
    for bound, direction, dtype_end in ((envelope.low, -1, least), (envelope.high, 1, greatest)):
        edge = torch.as_tensor(bound, dtype=spec.dtype, device=HOST)
        if spec.dtype.is_floating_point:
            beyond = edge.nextafter(torch.full_like(edge, direction * math.inf))
        else:
            can_step = widen(edge) != dtype_end
            beyond = (edge.long() + direction * can_step).to(spec.dtype)
        if not torch.equal(widen(beyond), widen(edge)) and spec.is_in(beyond.expand(spec.shape)):
            raise NoFormError(
                f"this {kind_of(spec)} has members outside the box that it inherits; "
                "give it the hook _enclosing_box"
            )


def _category_form(spec: Leaf, support: Support, widen: bool) -> Form:
    """The form of the categories' numbers, which is what `to_numpy` makes of one-hots too."""
    categories = support.categories
    if support.mask is not None:
        require_widen(widen, "a stored mask would be lost", "remove it with update_mask(None)")
    dtype = spec.dtype
    if isinstance(spec, OneHot):
        if spec.use_register:
            raise NoFormError("a OneHot with use_register stands for any values; use a Categorical")
        dtype = torch.int64
    if categories.summary.fewest < 0:
        raise NoFormError("this Categorical has n=-1; call set_provisional_n(n) first")
    if categories.summary.fewest == 0:
        raise NoFormError(f"this {kind_of(spec)} has no categories; give it at least one")

    shape = tuple(categories.index_shape(spec.shape))
    low, high = (_bound_array(end, dtype) for end in categories.ends)
    if dtype.is_floating_point:
        loss = "categories in a floating dtype would become a range"
        require_widen(widen, loss, "use .to(torch.long)")
        return Form(shape, low, high, "bounded")
    return Form(shape, low, high, "categories")


def _stacked_form(spec: Stacked, widen: bool) -> Form | None:
    """The form of a stack whose members all give arrays of one shape."""
    member_forms = [form_of(member, widen) for member in spec.members]
    forms = [form for form in member_forms if form is not None]
    if len(forms) < len(member_forms) or len({form.shape for form in forms}) > 1:
        return None
    lows, highs = zip(*(form.full_bounds() for form in forms), strict=True)
    low, high = np.stack(lows, spec.dim), np.stack(highs, spec.dim)
    if len({form.meaning for form in forms}) > 1:
        return Form(low.shape, low, high, "bounded")
    return Form(low.shape, low, high, forms[0].meaning)


def _bound_array(bound: Any, dtype: torch.dtype) -> Array:
    return as_array(torch.as_tensor(bound, dtype=dtype, device=HOST))


def require_widen(widen: bool, loss: str, way_out: str) -> None:
    """Refuse to lose a part of a spec's meaning, unless the caller has passed `widen=True`."""
    if not widen:
        raise NoFormError(f"{loss}; {way_out}, or pass widen=True to allow more values")


def fixed_shape(spec: TensorSpec) -> Shape:
    """The spec's shape. A dynamic dim is an error."""
    if -1 in spec.shape:
        raise NoFormError(
            f"the shape {tuple(spec.shape)} has a dynamic dim; fix its size, or use a Sequence"
        )
    return tuple(spec.shape)


def refuse_overrides(source: object, package: str, methods: Iterable[str], way_out: str) -> None:
    """Refuse another library's object if a class from outside its package wrote such a method."""
    for name in methods:
        owner = next((cls for cls in type(source).__mro__ if name in vars(cls)), None)
        if owner is not None and owner.__module__.partition(".")[0] != package:
            raise NoFormError(f"{owner.__name__} overrides {name}, which would be lost; {way_out}")


def box_spec(low: Array, high: Array, shape: Shape, dtype: np.dtype[Any]) -> Bounded | Unbounded:
    """The spec of an array within bounds. Torch cannot order all of uint64, and need not."""
    if dtype == np.uint64 and not low.any() and (high == np.iinfo(dtype).max).all():
        return Unbounded(shape, dtype=torch.uint64)
    return Bounded(low, high, shape, dtype=torch_dtype(dtype))


def torch_dtype(dtype: np.dtype[Any]) -> torch.dtype:
    """The supported dtype that holds the same values."""
    if dtype.name in DTYPES:
        return DTYPES[dtype.name]
    way_out = "an array must hold real numbers or bools"
    if dtype.kind == "f":
        way_out = "declare the values as float64"
    raise NoFormError(f"specs have no dtype {dtype}; {way_out}")


# Nests, whose parts are converted one by one so that an error names the key of its part


def convert_by_name(convert: Callable[[Any], T], parts: Iterable[tuple[Any, Any]]) -> dict[str, T]:
    """Convert pairs of a name and a part. The names must be strings."""
    converted = {}
    for name, part in parts:
        if not isinstance(name, str):
            raise NoFormError(f"the key {name!r} is not a string, as a spec's keys are; rename it")
        with errors_at_key(name):
            converted[str(name)] = convert(part)
    return converted


def convert_by_position(convert: Callable[[Any], T], parts: Iterable[Any]) -> list[T]:
    """Convert parts whose keys are their positions."""
    converted = []
    for position, part in enumerate(parts):
        with errors_at_key(str(position)):
            converted.append(convert(part))
    return converted


def convert_entries(convert: Callable[[TensorSpec], T], spec: Composite) -> dict[str, T]:
    """Convert the entries of a Composite, or of a stack of them. An entry of `None` is skipped."""
    if isinstance(spec, StackedComposite) and not check_no_exclusive_keys(spec, recurse=False):
        raise NoFormError("the members of this stack differ in their keys; convert each member")
    entries = [(name, entry) for name, entry in spec.items() if entry is not None]
    return convert_by_name(convert, entries)
