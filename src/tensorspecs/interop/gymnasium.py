"""Gymnasium's spaces as specs, and back."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch

from tensorspecs.containers import Composite, Graph, OneOf, Sequence, Stacked, Tuple
from tensorspecs.core import versions
from tensorspecs.core.devices import DeviceLike
from tensorspecs.core.leaf import Leaf
from tensorspecs.core.optional import require
from tensorspecs.core.printing import kind_of
from tensorspecs.core.spec import TensorSpec
from tensorspecs.interop.forms import (
    Form,
    NoFormError,
    convert_all,
    convert_each,
    fixed_shape,
    form_of,
    give_up,
    named_entries,
    naming,
    torch_dtype,
)
from tensorspecs.kinds import (
    Binary,
    Bounded,
    Categorical,
    MultiCategorical,
    NonTensor,
    Text,
    Unbounded,
)

F = TypeVar("F", bound=Callable[[Any], Any])

#: Users' conversions, by the class of space or of spec that each takes.
_REGISTERED: dict[type, Callable[[Any], Any]] = {}


def from_gymnasium(space: Any, device: DeviceLike | None = None) -> TensorSpec:
    """The spec of a Gymnasium space, whose `encode` and `to_numpy` translate its samples.

    Args:
        space: Any of Gymnasium's spaces, or one known through `register_gymnasium`.
        device: Where samples are made, by default torch's default device.

    Raises:
        TypeError: For an unknown space, a key that is no string, or uint64. It names the key.

    Example:
        >>> from gymnasium.spaces import Discrete
        >>> spec = from_gymnasium(Discrete(3, start=10))
        >>> spec.enumerate()
        tensor([10, 11, 12])
    """
    spec = _spec(space)
    return spec if device is None else spec.to(device)


def to_gymnasium(spec: TensorSpec, *, widen: bool = False) -> Any:
    """The Gymnasium space of the values that the spec's `to_numpy` gives.

    Batch dims are laid out as in `gymnasium.vector`.

    Args:
        spec: The spec. Its device plays no part.
        widen: Leave out what Gymnasium cannot say, such as a stored mask or a `max_len`, rather
            than raise. The space then holds more values than the spec.

    Raises:
        TypeError: For a spec that has no such space. It names the key.

    Example:
        >>> to_gymnasium(Bounded(-1, 1, (3,)))
        Box(-1.0, 1.0, (3,), float32)
    """
    spaces = _spaces()
    if not isinstance(spec, TensorSpec):
        raise NoFormError(f"expected a spec, got {spec!r:.60}")
    if convert := _registered(spec):
        return _checked(convert, spec, spaces.Space)
    inner = partial(to_gymnasium, widen=widen)
    if form := form_of(spec, widen):
        return _array_space(spec, form, widen)
    if isinstance(spec, Composite):
        options = {"sort_keys": False} if versions.has("Dict sort_keys") else {}
        return spaces.Dict(list(convert_each(inner, named_entries(spec)).items()), **options)
    if isinstance(spec, Tuple):
        return spaces.Tuple(convert_all(inner, spec.specs))
    if isinstance(spec, Stacked):
        return _side_by_side(convert_all(inner, spec.members))
    if isinstance(spec, Text | Sequence | Graph | OneOf) and fixed_shape(spec):
        return spaces.Tuple([inner(row) for row in spec.unbind(0)])
    if isinstance(spec, Text):
        return spaces.Text(spec.max_length, min_length=spec.min_length, charset=spec.charset)
    if isinstance(spec, OneOf):
        return spaces.OneOf(convert_all(inner, spec.specs))
    if isinstance(spec, Sequence):
        if spec.max_len is not None:
            give_up(widen, "Gymnasium's Sequence has no max_len", "leave it out")
        with naming("items"):
            return spaces.Sequence(inner(spec.item), stack=spec.stack)
    if isinstance(spec, Graph):
        if (spec.max_nodes, spec.max_edges) != (None, None):
            give_up(widen, "Gymnasium's Graph has no max_nodes or max_edges", "leave them out")
        parts = convert_each(inner, spec._item_specs().items())
        is_simple = all(isinstance(part, spaces.Box | spaces.Discrete) for part in parts.values())
        if not (is_simple or versions.has("Graph of any space")):
            needs = versions.needs("Graph of any space")
            raise NoFormError(f"a Graph of other spaces than Box and Discrete {needs}")
        return spaces.Graph(parts["nodes"], parts.get("edges"))
    hook = "give it the hook _enclosing_box, or " if isinstance(spec, Leaf) else ""
    raise NoFormError(f"a {kind_of(spec)} has no Gymnasium space; {hook}{_how_to_register(spec)}")


def register_gymnasium(cls: type) -> Callable[[F], F]:
    """A decorator that teaches the conversions a class of your own, at any depth of a nest.

    Args:
        cls: A class of space, whose function returns a spec, or a kind of spec, whose function
            returns a space. The function also serves subclasses, and replaces any earlier one.
    """
    if not (isinstance(cls, type) and issubclass(cls, (TensorSpec, _spaces().Space))):
        raise TypeError(f"expected a class of Gymnasium space or of spec, got {cls!r:.60}")

    def register(convert: F) -> F:
        _REGISTERED[cls] = convert
        return convert

    return register


def is_space_of_strings(space: Any) -> bool:
    """Whether a space holds single strings by rules of its own, as MiniGrid's missions do."""
    is_text = isinstance(space, _spaces().Text)
    return not is_text and not space.shape and space.dtype is not None and space.dtype.kind == "U"


def _spaces() -> Any:
    return require("gymnasium.spaces", "gymnasium")


def _registered(source: object) -> Callable[[Any], Any] | None:
    return next((_REGISTERED[cls] for cls in type(source).__mro__ if cls in _REGISTERED), None)


def _checked(convert: Callable[[Any], Any], source: object, wanted: type) -> Any:
    result = convert(source)
    if not isinstance(result, wanted):
        raise NoFormError(
            f"the function registered for {type(source).__name__} must return a "
            f"{wanted.__name__}, but returned {result!r:.60}"
        )
    return result


def _how_to_register(source: object) -> str:
    return f"write a conversion under @register_gymnasium({type(source).__name__})"


def _spec(space: Any) -> TensorSpec:
    spaces = _spaces()
    if isinstance(space, spaces.Space) and (convert := _registered(space)):
        return _checked(convert, space, TensorSpec)  # type: ignore[no-any-return]
    match space:
        case spaces.Box():
            dtype = torch_dtype(space.dtype)
            if space.low.size and not (space.bounded_below.any() or space.bounded_above.any()):
                return Unbounded(space.shape, dtype=dtype)
            return Bounded(space.low, space.high, space.shape, dtype=dtype)
        case spaces.Discrete():
            return Categorical(int(space.n), dtype=torch_dtype(space.dtype), start=int(space.start))
        case spaces.MultiDiscrete():
            return MultiCategorical(space.nvec, dtype=torch_dtype(space.dtype), start=space.start)
        case spaces.MultiBinary():
            bits = Binary(shape=space.shape)
            bits.n_is_shape = isinstance(space.n, tuple) and len(space.n) == 1
            return bits.clone()  # which applies the edit
        case spaces.Text():
            characters = space.character_list
            if space.character_set is spaces.text.alphanumeric:
                characters = sorted(characters)  # old releases order them anew in each process
            return Text(space.max_length, space.min_length, characters)
        case spaces.Dict():
            return Composite(convert_each(_spec, space.spaces.items()))
        case spaces.Tuple():
            return Tuple(convert_all(_spec, space.spaces))
        case spaces.OneOf():
            return OneOf(convert_all(_spec, space.spaces))
        case spaces.Sequence():
            with naming("items"):
                return Sequence(_spec(space.feature_space), stack=bool(space.stack))
        case spaces.Graph():
            parts = {"nodes": space.node_space, "edges": space.edge_space}
            specs = convert_each(_spec, [part for part in parts.items() if part[1] is not None])
            return Graph(specs["nodes"], specs.get("edges"))
        case spaces.Space() if is_space_of_strings(space):
            return NonTensor((), example_data="")
        case spaces.Space():
            raise NoFormError(f"a {type(space).__name__} has no spec; {_how_to_register(space)}")
    raise NoFormError(f"expected a Gymnasium space, got {space!r:.60}")


def _array_space(spec: TensorSpec, form: Form, widen: bool) -> Any:
    spaces, (low, high) = _spaces(), form.bounds()
    if isinstance(spec, Binary):
        if spec.dtype is torch.int8 and low.size:
            plain = len(form.shape) == 1 and not spec.n_is_shape
            return spaces.MultiBinary(form.shape[0] if plain else form.shape)
    elif form.meaning == "categories" and form.dtype.kind != "b":
        counts = high.astype(np.int64) - low + 1
        if (counts <= np.iinfo(form.dtype).max).all():  # Gymnasium keeps counts in the dtype too
            if form.shape or isinstance(spec, MultiCategorical):
                return spaces.MultiDiscrete(counts, dtype=form.dtype, start=low)
            if versions.has("Discrete dtype"):
                return spaces.Discrete(int(counts), start=int(low), dtype=form.dtype)
            if form.dtype != np.int64:
                loss = f"a Discrete of {form.dtype} {versions.needs('Discrete dtype')}"
                give_up(widen, loss, "use .to(torch.long)")
            return spaces.Discrete(int(counts), start=int(low))
    box = spaces.Box(low, high, form.shape, form.dtype)
    if form.dtype.kind == "i" and (form.meaning == "unbounded" or form.dtype.itemsize >= 4):
        # An integer Box stores an infinite bound as the end of its dtype, and a flag. Without the
        # flag, its sampler overflows at the end of int64.
        ends = np.iinfo(form.dtype)
        box.bounded_below, box.bounded_above = np.array(low > ends.min), np.array(high < ends.max)
    return box


def _side_by_side(members: list[Any]) -> Any:
    """The space of a stack whose `to_numpy` gives a tuple."""
    shapes = {member.shape for member in members}
    if len(shapes) == 1 and None not in shapes:
        raise NoFormError("the members of this stack share no form; convert each member")
    return _spaces().Tuple(members)
