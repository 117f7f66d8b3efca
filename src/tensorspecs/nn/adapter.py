"""Values of one robot as those of another: order, names, units, signs and offsets."""

import math
from collections.abc import Mapping
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tensorspecs.containers import Choice, Composite
from tensorspecs.containers.container import descendants
from tensorspecs.containers.walk import leaves, map_leaves, paths_to
from tensorspecs.core.arrays import tensor_of
from tensorspecs.core.dtypes import saturate
from tensorspecs.core.errors import Key, SpecError, at_key, dotted, errors_at_key
from tensorspecs.core.labels import shape_of, texts_of
from tensorspecs.core.leaf import Leaf
from tensorspecs.core.nested import take
from tensorspecs.core.shapes import align
from tensorspecs.core.spec import TensorSpec
from tensorspecs.nn import units
from tensorspecs.nn.spec_module import Constant, SpecModule
from tensorspecs.policy.reordering import has_texts

_OPTIONS = ("rename", "sign", "offset")


class _Map(NamedTuple):
    """`x[..., order] * scale + shift` for one leaf. Without a scale, elements are only moved."""

    source: Leaf
    target: Leaf
    order: Constant | None
    scale: Constant | None
    shift: Constant


class Adapter(SpecModule[Composite]):
    """Converts values of one spec to those of another, by their labels and units.

    Each element goes to the place of its label and into the unit of that place. Then
    `y = sign * y + offset`. Containers are matched key by key. Nothing is clamped: put a `Guard`
    behind the adapter.

    Args:
        source: The spec of the values that come in.
        to: The spec of those that go out.
        rename: The label in `to` for each label of `source` that has another there.
        sign: -1 for each label of `source` whose direction is the opposite.
        offset: For labels of `source`, what to add, in the units of `to`. Like the other two, it
            may be nested by key, as in `{"position": {"pan": 0.1}}`.

    Attributes:
        spec: A Composite with the entries `"source"` and `"to"`.

    Raises:
        SpecError: If a label has no partner or names nothing, or two units cannot be converted.

    Example:
        >>> import tensorspecs as ts
        >>> sim = ts.Unbounded(2, labels=["pan", "lift"], units=["rad", "m"])
        >>> real = ts.Unbounded(2, labels=["lift", "base"], units=["mm", "deg"])
        >>> adapt = ts.nn.Adapter(sim, real, rename={"pan": "base"}, sign={"pan": -1})
        >>> adapt(torch.tensor([torch.pi / 2, 0.25]))
        tensor([250., -90.])
    """

    _spec_dtypes = ()

    def __init__(
        self,
        source: TensorSpec,
        to: TensorSpec,
        rename: Mapping[str, Any] | None = None,
        sign: Mapping[str, Any] | None = None,
        offset: Mapping[str, Any] | None = None,
    ) -> None:
        for spec in (source, to):
            if not isinstance(spec, TensorSpec):
                raise TypeError(f"expected a spec, got a {type(spec).__name__}")
        super().__init__(Composite(source=source, to=to))
        given = zip(_OPTIONS, (rename, sign, offset), strict=True)
        self._given = {name: _plain(name, option) for name, option in given}
        self._prepare()

    def _prepare(self) -> None:
        sources, targets = (_leaves_by_key(self.spec[side]) for side in ("source", "to"))
        for key in {**sources, **targets}:
            if key not in sources or (key not in targets and texts_of(sources[key], "labels")):
                raise SpecError(
                    f"only one of the specs has the leaf {dotted(key) or 'at its root'}"
                )
        # Each option as a value for each element, by its key and its label.
        found = {name: _by_element(name, self._given[name], sources) for name in _OPTIONS}
        self._maps: dict[Key, tuple[_Map, _Map]] = {}
        for key, target in targets.items():
            with errors_at_key(*key):
                options = [found[name].get(key, {}) for name in _OPTIONS]
                if maps := _maps_between(sources[key], target, *options):
                    self._maps[key] = maps
        self._paths = paths_to(self._maps)

    def forward(self, x: Any) -> Any:
        """Convert a value of `source`.

        Args:
            x: The value, behind any leading dims.

        Returns:
            The value for `to`, in the float dtype that it came in. A container is a shallow copy.

        Example:
            >>> import tensorspecs as ts
            >>> adapt = ts.nn.Adapter(ts.Unbounded(1, units="m"), ts.Unbounded(1, units="cm"))
            >>> adapt(torch.tensor([0.5]))
            tensor([50.])
        """
        return map_leaves(self.spec["source"], x, partial(self._convert, 0), self._paths)

    def inverse(self, y: Any) -> Any:
        """Convert a value of `to` back.

        Args:
            y: The value, behind any leading dims.

        Returns:
            The value for `source`.

        Example:
            >>> import tensorspecs as ts
            >>> adapt = ts.nn.Adapter(ts.Unbounded(1, units="m"), ts.Unbounded(1, units="cm"))
            >>> adapt.inverse(torch.tensor([50.0]))
            tensor([0.5000])
        """
        return map_leaves(self.spec["to"], y, partial(self._convert, 1), self._paths)

    def _convert(self, way: int, key: Key, _: Leaf, value: Any, in_use: Tensor | None) -> Tensor:
        source, target, order, scale, shift = self._maps[key][way]
        x = tensor_of(value, source.shape)
        y = x if source.shape else x[..., None]
        if order is not None:
            y = take(y, (..., order.on(x.device)))
        if scale is not None:
            dtype = x.dtype if x.is_floating_point() else torch.get_default_dtype()
            factors = scale.on(x.device)
            converted = saturate(y.to(factors.dtype) * factors + shift.on(x.device), dtype)
            y = converted if in_use is None else converted.where(align(in_use, y.ndim), y.to(dtype))
        return y if target.shape else y[..., 0]

    def _options(self) -> dict[str, Any]:
        return self._given

    def _take_options(self, stored: dict[str, Any]) -> None:
        self._given = {
            name: self._agreed(name, self._given[name], _plain(name, stored.get(name)))
            for name in _OPTIONS
        }
        self._prepare()

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        del state["_maps"], state["_paths"]
        return state

    def _restore(self, version: int) -> None:
        self._prepare()


def _plain(name: str, option: Any) -> dict[str, Any] | None:
    """An option as nested dicts of checked values, which JSON can hold."""
    if option is None:
        return None
    if not isinstance(option, Mapping):
        raise TypeError(f"{name} is a mapping by the source's labels, got {option!r:.40}")
    plain: dict[str, Any] = {}
    for label, value in option.items():
        if isinstance(value, Mapping):
            plain[label] = _plain(name, value)
        elif name == "rename":
            plain[label] = str(value)
        elif isinstance(value, (Real, Tensor)) and math.isfinite(value):
            plain[label] = float(value)
            if name == "sign" and abs(plain[label]) != 1:
                raise SpecError(f"a sign is 1 or -1, but that of {label!r} is {value!r}")
        else:
            raise SpecError(f"the {name} of {label!r} must be a finite number, got {value!r:.40}")
    return plain


def _leaves_by_key(spec: TensorSpec) -> dict[Key, Leaf]:
    for part in (spec, *descendants(spec)):
        if isinstance(part, Choice) and has_texts(part):
            raise SpecError("a value does not tell which choice it is, so its labels are unknown")
    return {leaf.key: leaf.spec for leaf in leaves(spec, 0)}


def _texts(leaf: Leaf, field: str) -> tuple[Any, ...]:
    """The label or the unit of each element of the last dim, or `None` for each."""
    texts = texts_of(leaf, field)
    if len(shape_of(texts)) > 1:
        raise SpecError(f"the {field} vary along a dim other than the last; flatten the spec")
    return texts if isinstance(texts, tuple) else (texts,) * abs(math.prod(leaf.shape[-1:]))


def _by_element(
    name: str, option: Any, sources: dict[Key, Leaf], prefix: Key = ()
) -> dict[Key, dict[str, Any]]:
    """What an option says of each leaf below a prefix, by label. The inner word wins."""
    below = {key: leaf for key, leaf in sources.items() if key[: len(prefix)] == prefix}
    found: dict[Key, dict[str, Any]] = {key: {} for key in below}
    for label, value in sorted((option or {}).items(), key=lambda item: type(item[1]) is dict):
        if isinstance(value, dict):
            for key, inner in _by_element(name, value, sources, (*prefix, label)).items():
                found[key] |= inner
            continue
        labelled = [key for key, leaf in below.items() if label in _texts(leaf, "labels")]
        if not labelled:
            place = f" in {dotted(prefix)}" if prefix else ""
            raise SpecError(f"{name} has {label!r}, but the source has no such label{place}")
        quantities = set()
        for key in labelled:
            found[key][label] = value
            place_of_label = _texts(below[key], "labels").index(label)
            quantities.add(units.dimensions(_texts(below[key], "units")[place_of_label]))
        if name == "offset" and len(quantities) > 1:  # as a position and a speed are
            raise SpecError(
                f"{label!r} labels unlike quantities in {list(map(dotted, labelled))}; "
                f"give its offset by key, as in {{{labelled[0][-1]!r}: {{{label!r}: {value}}}}}"
            )
    return found


def _order(labels: list[Any], wanted: tuple[Any, ...]) -> list[int]:
    """For each wanted label, its place among the labels."""
    if labels == list(wanted):
        return list(range(len(labels)))
    if None in (*labels, *wanted):
        raise SpecError("the elements cannot be matched; give both specs labels")
    for side in (labels, wanted):
        if len(set(side)) < len(side):
            raise SpecError(f"several elements share a label in {list(side)}; name them apart")
    if set(labels) != set(wanted):
        left, lacking = (
            [x for x in labels if x not in wanted],
            [x for x in wanted if x not in labels],
        )
        raise SpecError(
            f"these labels have no partner: {left} of the source, and {lacking} of the target; "
            "pair them with rename=, or drop elements with ts.reorder"
        )
    return [labels.index(label) for label in wanted]


def _maps_between(
    source: Leaf,
    target: Leaf,
    rename: dict[str, str],
    sign: dict[str, float],
    offset: dict[str, float],
) -> tuple[_Map, _Map] | None:
    """The map from one leaf to another, and its inverse; `None` if the values are the same."""
    if not (has_texts(source) or has_texts(target)):
        shared = min(source.ndim, target.ndim)  # one spec may be that of a batch
        is_lone = not shared and source.ndim != target.ndim and source.dtype.is_floating_point
        if is_lone or source.shape[source.ndim - shared :] != target.shape[target.ndim - shared :]:
            raise SpecError(f"the shapes {tuple(source.shape)} and {tuple(target.shape)} differ")
        return None
    labels, given_units = _texts(source, "labels"), _texts(source, "units")
    order = _order([rename.get(label, label) for label in labels], _texts(target, "labels"))
    scales, shifts = [], [offset.get(labels[place], 0.0) for place in order]
    for place, unit in zip(order, _texts(target, "units"), strict=True):
        try:
            scales.append(sign.get(labels[place], 1.0) * units.factor(given_units[place], unit))
        except SpecError as error:
            raise at_key(labels[place] or (), error) from None
    converts = any(shifts) or any(scale != 1 for scale in scales)
    if converts and not (source.dtype.is_floating_point and target.dtype.is_floating_point):
        raise SpecError("converted values are no whole numbers; describe both sides with floats")
    back = sorted(range(len(order)), key=order.__getitem__)
    inverse = [1 / scales[i] for i in back], [-shifts[i] / scales[i] for i in back]

    def make(a: Leaf, b: Leaf, places: list[int], scale: list[float], shift: list[float]) -> _Map:
        is_dynamic = a.shape[-1:] == (-1,)  # and so has one text for all elements
        moves = None if is_dynamic else Constant(places)
        return _Map(a, b, moves, Constant(scale) if converts else None, Constant(shift))

    return make(source, target, order, scales, shifts), make(target, source, back, *inverse)
