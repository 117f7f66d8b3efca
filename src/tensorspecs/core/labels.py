"""Labels and units: text for each element, which follows it through every shape operation.

A stored value is one string for all elements, a tuple with a string for each element of the last
dim, or, once an operation has moved or split that dim, nested tuples that broadcast to the shape.
"""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self, overload

import numpy as np
import torch

from tensorspecs.core.devices import HOST
from tensorspecs.core.errors import SpecError
from tensorspecs.core.fields import Field
from tensorspecs.core.shape_ops import ShapeOp
from tensorspecs.core.shapes import Shape, concrete, expands_to

if TYPE_CHECKING:
    from tensorspecs.core.spec import TensorSpec

Texts = str | tuple[Any, ...]
TextArray = np.ndarray[Any, np.dtype[np.object_]]

#: The fields of this sort that Bounded and Unbounded have.
TEXT_FIELDS = ("labels", "units")
_MAX_TEXTS = 2**20
_MAX_DIMS = 32


class ElementText(Field):
    """An optional field with a string for each element."""

    def __init__(self) -> None:
        super().__init__(default=None)

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name
        self.slot = f"_stored_{name}"

    @overload
    def __get__(self, spec: None, owner: type) -> Self: ...
    @overload
    def __get__(self, spec: object, owner: type) -> Texts | None: ...
    def __get__(self, spec: object, owner: type) -> Any:
        if spec is None:
            return self
        return getattr(spec, self.slot)

    if TYPE_CHECKING:

        def __set__(self, spec: object, value: Any) -> None: ...

    def read(self, value: Any) -> Texts | None:
        if value is None:
            return None
        if isinstance(value, np.ndarray):
            value = value.tolist()
        shape = shape_of(value)
        if len(shape) > _MAX_DIMS:
            raise SpecError(f"{self.name} has more than {_MAX_DIMS} levels, or holds itself")
        self._check_count([max(size, 1) for size in shape])
        return self._read_items(value, shape)

    def _read_items(self, value: Any, shape: Shape) -> Texts:
        if not (isinstance(value, str) or _is_list(value)):
            raise TypeError(f"{self.name} must be a string or a list of strings, got {value!r:.60}")
        if isinstance(value, str) and not shape:
            return str.__str__(value)  # a plain string, also for an enum or NumPy's
        if isinstance(value, str) or shape[:1] != (len(value),):
            raise SpecError(f"the nested lists of {self.name} differ in length")
        return tuple(self._read_items(item, shape[1:]) for item in value)

    def _check_count(self, shape: Sequence[int]) -> None:
        if math.prod(shape) > _MAX_TEXTS:
            raise SpecError(
                f"{self.name} would hold more than {_MAX_TEXTS:,} strings, which is the limit; "
                f"use a spec without {self.name}"
            )

    def fit(self, value: Texts | None, shape: Shape) -> Texts | None:
        """What to store in a spec of this shape, or an error if the value does not suit it."""
        if value is None or isinstance(value, str):
            return value
        given = shape_of(value)
        if len(given) == 1 and given == shape[-1:]:
            return value or None
        if len(given) == 1:
            raise SpecError(
                f"there are {given[0]} {self.name}, but the shape is {tuple(shape)}; give one "
                "for each element of the last dim, or a single string for all"
            )
        if not expands_to(given, concrete(shape)):
            raise SpecError(
                f"{self.name} has shape {given}, which does not broadcast to {tuple(shape)}"
            )
        return _compact(as_text_array(value), shape)

    def rebatch(self, value: Texts | None, shape: Shape, op: ShapeOp) -> Texts | None:
        """The stored value after an operation on a spec of this shape."""
        if value is None:
            return None
        absent = len(shape) - len(shape_of(value))
        if isinstance(value, str) or absent >= len(op.old):
            return value
        texts, new_shape = as_text_array(value), op.shape(shape)
        places = torch.arange(texts.size, device=HOST).reshape((1,) * absent + texts.shape)
        if abs(math.prod(new_shape)) > _MAX_TEXTS:
            self._check_count(op.tensor(places.to("meta")).shape)
        moved = _compact(as_text_array(texts.flatten()[op.tensor(places).numpy()]), new_shape)
        if moved is not None and not expands_to(shape_of(moved), concrete(new_shape)):
            raise SpecError(f"a dim cannot become dynamic while {self.name} vary along it")
        return moved

    def same(self, a: Any, b: Any) -> bool:
        if a is None or b is None or a == b:
            return bool(a == b)
        try:
            return bool((as_text_array(a) == as_text_array(b)).all())
        except ValueError:  # the shapes differ
            return False


def texts_of(spec: "TensorSpec", name: str) -> Texts | None:
    """The labels or the units of any spec; `None` if it has none."""
    field = spec._fields.get(name)
    if not isinstance(field, ElementText):
        return None
    return getattr(spec._up_to_date(), field.slot)  # type: ignore[no-any-return]


def text_at(texts: Texts | None, index: Shape) -> str | None:
    """The string of one element. The index may have leading dims."""
    if texts is None:
        return None
    found: Any = texts
    for position in index[len(index) - len(shape_of(texts)) :]:
        found = found[position if len(found) > 1 else 0]
    return str(found)


def as_text_array(texts: Any) -> TextArray:
    """The strings as an array that broadcasts to the spec's shape."""
    return np.array(texts, dtype=object)


def shape_of(texts: Any) -> Shape:
    """The sizes of nested lists, going by the first item of each."""
    shape: list[int] = []
    while _is_list(texts) and len(shape) <= _MAX_DIMS:
        shape.append(len(texts))
        texts = texts[0] if len(texts) else ""
    return tuple(shape)


def _is_list(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, (str, bytes))


def _compact(texts: TextArray, shape: Shape) -> Texts | None:
    """The smallest stored form, except that a string for each element of the last dim remains."""
    if texts.size == 0:
        return None
    for dim in range(texts.ndim - 1):
        first = texts.take([0], dim)
        if (texts == first).all():
            texts = first
    while texts.ndim > 1 and len(texts) == 1:
        texts = texts[0]
    if texts.ndim == 1 and texts.shape != shape[-1:] and (texts == texts[0]).all():
        return str(texts[0])
    return _as_tuples(texts.tolist())


def _as_tuples(texts: Any) -> Texts:
    if isinstance(texts, str):
        return texts
    return tuple(map(_as_tuples, texts))
