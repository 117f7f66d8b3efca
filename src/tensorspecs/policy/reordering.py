"""Moving the elements of a value to the places that their labels have in another spec."""

from collections import Counter
from typing import Any, overload

import numpy as np
import torch
from torch import Tensor

from tensorspecs.containers import Choice
from tensorspecs.containers.container import Batch, descendants
from tensorspecs.containers.lazy_stack import LazyStack
from tensorspecs.containers.tree import Tree
from tensorspecs.containers.walk import entry_of
from tensorspecs.core.arrays import tensor_of
from tensorspecs.core.errors import SpecError, map_entries
from tensorspecs.core.labels import TEXT_FIELDS, Texts, as_text_array, shape_of, texts_of
from tensorspecs.core.nested import replace, require_tree, take
from tensorspecs.core.printing import kind_of
from tensorspecs.core.spec import TensorSpec


@overload
def reorder(x: Tensor, spec: TensorSpec, to: TensorSpec) -> Tensor: ...
@overload
def reorder(x: Batch, spec: TensorSpec, to: TensorSpec) -> Batch: ...
@overload
def reorder(x: dict[str, Any], spec: TensorSpec, to: TensorSpec) -> dict[str, Any]: ...
@overload
def reorder(x: Any, spec: TensorSpec, to: TensorSpec) -> Any: ...
def reorder(x: Any, spec: TensorSpec, to: TensorSpec) -> Any:
    """The value with its elements in the order of another spec's labels.

    Args:
        x: A value of `spec`, behind any leading dims.
        spec: The spec whose labels the elements have now.
        to: The spec whose labels they should have. It may leave some out.

    Returns:
        The same numbers, neither cast nor checked against bounds. A container comes back as a
        shallow copy, in which entries without labels and those that `to` lacks are unchanged.

    Raises:
        SpecError: If a label is missing or ambiguous, or the two specs give it different units.

    Example:
        >>> import tensorspecs as ts
        >>> arm = ts.Unbounded(3, labels=["pan", "lift", "grip"])
        >>> other = ts.Unbounded(2, labels=["grip", "pan"])
        >>> ts.reorder(torch.tensor([1.0, 2.0, 3.0]), arm, to=other)
        tensor([3., 1.])
    """
    for given in (spec, to):
        if not isinstance(given, TensorSpec):
            raise TypeError(f"expected a spec, got a {type(given).__name__}")
    if isinstance(spec, LazyStack) or isinstance(to, LazyStack):
        return _reorder_members(x, spec, to)
    if isinstance(spec, Tree) and isinstance(to, Tree):
        return _reorder_entries(x, spec, to)
    if isinstance(spec, Tree) or isinstance(to, Tree):
        raise SpecError(f"a {kind_of(spec)} cannot be reordered to a {kind_of(to)}")
    if isinstance(spec, Choice) or isinstance(to, Choice):
        if (has_texts(spec) or has_texts(to)) and spec != to:
            raise SpecError("a value does not tell which choice it is, so its labels are unknown")
        return x
    return _reorder_elements(x, spec, to)


def _reorder_entries(x: Any, spec: TensorSpec, to: TensorSpec) -> Any:
    require_tree(x)
    sources = spec._entries()

    def reorder_entry(name: str, target: TensorSpec) -> Any:
        source = sources.get(name)
        if source is None:
            raise SpecError(f"the first spec lacks this entry; it has {list(sources)}")
        return reorder(entry_of(x, name, source), source, target)

    targets = {
        name: target
        for name, target in to._entries().items()
        if target is not None and not target._describes_nothing()
    }
    return replace(x, map_entries(targets, reorder_entry))


def _reorder_members(x: Any, spec: Any, to: Any) -> Any:
    stack = spec if isinstance(spec, LazyStack) else to
    dim, count = stack.dim, len(stack.members)
    if spec.ndim != to.ndim or not spec.shape[dim] == to.shape[dim] == count:
        raise SpecError(
            f"the shapes {tuple(spec.shape)} and {tuple(to.shape)} do not both divide into the "
            f"{count} members of the stack"
        )
    parts, sources, targets = stack._member_values(x), spec.unbind(dim), to.unbind(dim)
    members = zip(parts, sources, targets, strict=True)
    by_position = {str(position): member for position, member in enumerate(members)}
    reordered = map_entries(by_position, lambda _, member: reorder(*member))
    return stack._join(list(reordered.values()))


def _reorder_elements(x: Any, spec: TensorSpec, to: TensorSpec) -> Any:
    labels, wanted = texts_of(spec, "labels"), texts_of(to, "labels")
    units, wanted_units = texts_of(spec, "units"), texts_of(to, "units")
    if (labels is None) != (wanted is None):
        raise SpecError("only one of the specs has labels, so the elements cannot be matched")
    if labels == wanted and _have_same_last_dim(spec, to):
        _require_same_units(units, wanted_units, labels)
        if labels is None:
            return x
        return tensor_of(x, spec.shape)
    if labels is None or wanted is None:
        raise SpecError(
            f"the shapes {tuple(spec.shape)} and {tuple(to.shape)} differ, and there are no "
            "labels by which to match their elements"
        )
    places = _places(_along_last_dim(labels, spec), _along_last_dim(wanted, to))
    if units is not None:
        listed = _along_last_dim(units, spec)
        _require_same_units(tuple(listed[place] for place in places), wanted_units, wanted)
    elements: Tensor = tensor_of(x, spec.shape)
    if not spec.shape:
        elements = elements[..., None]
    index = torch.tensor(places, device=elements.device)
    reordered = take(elements, (..., index))
    if not to.shape:
        return reordered[..., 0]
    return reordered


def _have_same_last_dim(spec: TensorSpec, to: TensorSpec) -> bool:
    """Whether the last dims agree. The others may not, as one spec may be that of a batch."""
    if spec.shape and to.shape:
        return spec.shape[-1] == to.shape[-1]
    return spec.shape == to.shape or texts_of(spec, "labels") is None


def _along_last_dim(texts: Texts, spec: TensorSpec) -> tuple[str, ...]:
    if len(shape_of(texts)) > 1:
        raise SpecError("labels or units vary along a dim other than the last; flatten the spec")
    if not isinstance(texts, str):
        return texts
    if spec.shape[-1:] == (-1,):
        raise SpecError("the last dim is dynamic, so its elements cannot be matched")
    if not spec.shape:
        return (texts,)
    return (texts,) * spec.shape[-1]


def _places(labels: tuple[str, ...], wanted: tuple[str, ...]) -> list[int]:
    place_of = {label: place for place, label in enumerate(labels)}
    missing = [label for label in wanted if label not in place_of]
    if missing:
        raise SpecError(f"no element is labelled {missing}; the labels are {list(labels)}")
    if len(place_of) < len(labels):
        counts = Counter(labels)
        repeated = [label for label in wanted if counts[label] > 1]
        if repeated:
            raise SpecError(f"several elements are labelled {repeated[0]!r}; name them apart")
    return [place_of[label] for label in wanted]


def _require_same_units(units: Texts | None, wanted: Texts | None, labels: Texts | None) -> None:
    if units is None or wanted is None or units == wanted:
        return
    arrays = [as_text_array(texts) for texts in (units, wanted, labels)]
    try:
        elements = np.broadcast(*arrays)
    except ValueError:
        raise SpecError(f"the units {units} do not pair up with {wanted}") from None
    for unit, wanted_unit, label in elements:
        if unit != wanted_unit:
            subject = "an element" if label is None else repr(label)
            raise SpecError(
                f"{subject} is in {unit!r}, but is wanted in {wanted_unit!r}; convert the values, "
                "and describe them with a spec in the new units"
            )


def has_texts(spec: TensorSpec) -> bool:
    """Whether there are labels or units anywhere in the spec."""
    return any(texts_of(part, name) for part in (spec, *descendants(spec)) for name in TEXT_FIELDS)
