"""Gymnasium's spaces as specs, and back."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar, overload

import numpy as np
import torch

from tensorspecs.containers import (
    Composite,
    Graph,
    OneOf,
    Sequence,
    Stacked,
    StackedComposite,
    Tuple,
)
from tensorspecs.containers.container import descendants
from tensorspecs.containers.padded import check_limit
from tensorspecs.core import versions
from tensorspecs.core.devices import DeviceLike
from tensorspecs.core.errors import errors_at_key
from tensorspecs.core.leaf import Leaf
from tensorspecs.core.optional import require
from tensorspecs.core.printing import kind_of
from tensorspecs.core.spec import TensorSpec
from tensorspecs.interop.forms import (
    Form,
    NoFormError,
    box_spec,
    convert_by_name,
    convert_by_position,
    convert_entries,
    fixed_shape,
    form_of,
    refuse_overrides,
    require_widen,
    torch_dtype,
)
from tensorspecs.kinds import (
    Binary,
    Bounded,
    Categorical,
    MultiCategorical,
    MultiOneHot,
    NonTensor,
    OneHot,
    Permutation,
    Simplex,
    Text,
    Unbounded,
)

if TYPE_CHECKING:
    from gymnasium import spaces as gym

F = TypeVar("F", bound=Callable[[Any], Any])

#: Users' conversions, by the class of space or of spec that each takes.
_REGISTERED: dict[type, Callable[[Any], Any]] = {}


# From spaces to specs


@overload
def from_gymnasium(
    space: "gym.Box[Any]", device: DeviceLike | None = None, *, max_len: int | None = None
) -> Bounded | Unbounded: ...
@overload
def from_gymnasium(
    space: "gym.Discrete[Any]", device: DeviceLike | None = None, *, max_len: int | None = None
) -> Categorical: ...
@overload
def from_gymnasium(
    space: "gym.MultiDiscrete[Any]", device: DeviceLike | None = None, *, max_len: int | None = None
) -> MultiCategorical: ...
@overload
def from_gymnasium(
    space: "gym.MultiBinary", device: DeviceLike | None = None, *, max_len: int | None = None
) -> Binary: ...
@overload
def from_gymnasium(
    space: "gym.Text", device: DeviceLike | None = None, *, max_len: int | None = None
) -> Text: ...
@overload
def from_gymnasium(
    space: "gym.Dict", device: DeviceLike | None = None, *, max_len: int | None = None
) -> Composite: ...
@overload
def from_gymnasium(
    space: "gym.Tuple[Any]", device: DeviceLike | None = None, *, max_len: int | None = None
) -> Tuple: ...
@overload
def from_gymnasium(
    space: "gym.OneOf[Any]", device: DeviceLike | None = None, *, max_len: int | None = None
) -> OneOf: ...
@overload
def from_gymnasium(
    space: "gym.Sequence", device: DeviceLike | None = None, *, max_len: int | None = None
) -> Sequence: ...
@overload
def from_gymnasium(
    space: "gym.Graph", device: DeviceLike | None = None, *, max_len: int | None = None
) -> Graph: ...
@overload
def from_gymnasium(
    space: "gym.Space[Any]", device: DeviceLike | None = None, *, max_len: int | None = None
) -> TensorSpec: ...
def from_gymnasium(
    space: "gym.Space[Any]", device: DeviceLike | None = None, *, max_len: int | None = None
) -> TensorSpec:
    """Convert a Gymnasium space to a spec, whose `encode` and `to_numpy` translate its samples.

    Args:
        space: Any of Gymnasium's spaces, or one known through `register_gymnasium`.
        device: Where samples are made, by default torch's default device.
        max_len: The most items of every Sequence, and the most nodes and the most edges of every
            Graph, at any depth. All values then have one shape, and `encode` refuses a longer one.
            Without it, a value is padded to the longest of its batch.

    Returns:
        For a `Box` a Bounded, or an Unbounded if no bound is finite. `Discrete` gives a
        Categorical, `MultiDiscrete` a MultiCategorical, `MultiBinary` a Binary and `Dict` a
        Composite. Each other space gives the kind of the same name.

    Raises:
        TypeError: For an unknown space, or a key that is no string. It names the key.

    Example:
        >>> from gymnasium import spaces
        >>> from_gymnasium(spaces.Discrete(3, start=10)).enumerate()
        tensor([10, 11, 12])
        >>> from_gymnasium(spaces.Sequence(spaces.Discrete(9)), max_len=4).encode((7, 8))["items"]
        tensor([7, 8, 0, 0])
    """
    spec = _spec_of(space)
    if max_len is not None:
        spec = _limited(spec, max_len)
    if device is None:
        return spec
    return spec.to(device)


def _limited(spec: TensorSpec, max_len: int) -> TensorSpec:
    """A copy with this limit wherever there is none, as a user's conversion may have set one."""
    check_limit("max_len", Sequence.max_len.read(max_len))
    spec = spec.clone()
    for part in [spec, *descendants(spec)]:
        if isinstance(part, Sequence) and part.max_len is None:
            part.max_len = max_len
        if isinstance(part, Graph) and part.max_nodes is None:
            part.max_nodes = max_len
        if isinstance(part, Graph) and part.edge is not None and part.max_edges is None:
            part.max_edges = max_len
    return spec.clone()  # a clone has the edits applied, so it is ready for compiled code


def _spec_of(space: Any) -> TensorSpec:
    spaces = _import_spaces()
    if not isinstance(space, spaces.Space):
        raise NoFormError(f"expected a Gymnasium space, got {space!r:.60}")
    registered: TensorSpec | None = _convert_if_registered(space, TensorSpec)
    if registered is not None:
        return registered
    if is_space_of_strings(space):
        return NonTensor((), example_data="")
    refuse_overrides(space, "gymnasium", ("contains", "__contains__"), _how_to_register(space))
    match space:
        case spaces.Box():
            if space.low.size and not (space.bounded_below.any() or space.bounded_above.any()):
                return Unbounded(space.shape, dtype=torch_dtype(space.dtype))
            return box_spec(space.low, space.high, space.shape, space.dtype)
        case spaces.Discrete():
            return Categorical(int(space.n), dtype=torch_dtype(space.dtype), start=int(space.start))
        case spaces.MultiDiscrete():
            return MultiCategorical(space.nvec, dtype=torch_dtype(space.dtype), start=space.start)
        case spaces.MultiBinary():
            bits = Binary(shape=space.shape)
            bits.n_is_shape = isinstance(space.n, tuple) and len(space.n) == 1
            return bits.clone()  # a clone has the edit applied, so it is ready for compiled code
        case spaces.Text():
            characters = space.character_list
            if space.character_set is spaces.text.alphanumeric:
                characters = sorted(characters)  # old releases order them anew in each process
            return Text(space.max_length, space.min_length, characters)
        case spaces.Dict():
            return Composite(convert_by_name(_spec_of, space.spaces.items()))
        case spaces.Tuple():
            return Tuple(convert_by_position(_spec_of, space.spaces))
        case spaces.OneOf():
            return OneOf(convert_by_position(_spec_of, space.spaces))
        case spaces.Sequence():
            with errors_at_key("items"):
                return Sequence(_spec_of(space.feature_space), stack=bool(space.stack))
        case spaces.Graph():
            parts = {"nodes": space.node_space}
            if space.edge_space is not None:
                parts["edges"] = space.edge_space
            specs = convert_by_name(_spec_of, parts.items())
            return Graph(specs["nodes"], specs.get("edges"))
    raise NoFormError(f"a {type(space).__name__} has no spec; {_how_to_register(space)}")


def is_space_of_strings(space: Any) -> bool:
    """Whether a space other than `Text` holds single strings, as MiniGrid's missions do."""
    if isinstance(space, _import_spaces().Text) or space.shape or space.dtype is None:
        return False
    return bool(space.dtype.kind == "U")


# From specs to spaces


@overload
def to_gymnasium(spec: Bounded | Unbounded | Simplex, *, widen: bool = False) -> "gym.Box[Any]": ...
@overload
def to_gymnasium(spec: Binary, *, widen: bool = False) -> "gym.MultiBinary | gym.Box[Any]": ...
@overload
def to_gymnasium(
    spec: Categorical, *, widen: bool = False
) -> "gym.Discrete[Any] | gym.MultiDiscrete[Any] | gym.MultiBinary | gym.Box[Any]": ...
@overload
def to_gymnasium(
    spec: MultiCategorical | Permutation, *, widen: bool = False
) -> "gym.MultiDiscrete[Any] | gym.Box[Any]": ...
@overload
def to_gymnasium(spec: MultiOneHot, *, widen: bool = False) -> "gym.MultiDiscrete[Any]": ...
@overload
def to_gymnasium(
    spec: OneHot, *, widen: bool = False
) -> "gym.Discrete[Any] | gym.MultiDiscrete[Any]": ...
@overload
def to_gymnasium(spec: Composite[Any] | StackedComposite, *, widen: bool = False) -> "gym.Dict": ...
@overload
def to_gymnasium(spec: Tuple, *, widen: bool = False) -> "gym.Tuple[Any]": ...
@overload
def to_gymnasium(spec: Text, *, widen: bool = False) -> "gym.Text | gym.Tuple[Any]": ...
@overload
def to_gymnasium(spec: OneOf, *, widen: bool = False) -> "gym.OneOf[Any] | gym.Tuple[Any]": ...
@overload
def to_gymnasium(spec: Sequence, *, widen: bool = False) -> "gym.Sequence | gym.Tuple[Any]": ...
@overload
def to_gymnasium(spec: Graph, *, widen: bool = False) -> "gym.Graph | gym.Tuple[Any]": ...
@overload
def to_gymnasium(spec: TensorSpec, *, widen: bool = False) -> "gym.Space[Any]": ...
def to_gymnasium(spec: TensorSpec, *, widen: bool = False) -> Any:
    """Convert a spec to the Gymnasium space of the values that its `to_numpy` gives.

    Args:
        spec: The spec. Its device plays no part.
        widen: Leave out what Gymnasium cannot express, such as a stored mask or a `max_len`,
            rather than raise. The space then holds more values than the spec.

    Returns:
        The space. Batch dims are laid out as in `gymnasium.vector`: a Categorical with a shape
        gives a `MultiDiscrete`, and a Text, OneOf, Sequence or Graph with one gives a `Tuple`.

    Raises:
        TypeError: For a spec that has no such space. It names the key.

    Example:
        >>> to_gymnasium(Bounded(-1, 1, (3,)))
        Box(-1.0, 1.0, (3,), float32)
        >>> to_gymnasium(Categorical(4).expand(2))
        MultiDiscrete([4 4])
    """
    spaces = _import_spaces()
    if isinstance(spec, TensorSpec):
        registered = _convert_if_registered(spec, spaces.Space)
        if registered is not None:
            return registered
    form = form_of(spec, widen)
    if form is not None:
        return _array_space(spec, form, widen)

    convert = partial(to_gymnasium, widen=widen)
    if isinstance(spec, Composite):
        # Gymnasium would sort the keys of a dict, but keeps the order of pairs.
        pairs = list(convert_entries(convert, spec).items())
        if versions.has("Dict sort_keys"):
            return spaces.Dict(pairs, sort_keys=False)
        return spaces.Dict(pairs)
    if isinstance(spec, Tuple):
        return spaces.Tuple(convert_by_position(convert, spec.specs))
    if isinstance(spec, Stacked):
        return _stack_space(convert_by_position(convert, spec.members))
    if isinstance(spec, (Text, Sequence, Graph, OneOf)) and fixed_shape(spec):
        return spaces.Tuple([convert(row) for row in spec.unbind(0)])
    if isinstance(spec, Text):
        return spaces.Text(spec.max_length, min_length=spec.min_length, charset=spec.charset)
    if isinstance(spec, OneOf):
        return spaces.OneOf(convert_by_position(convert, spec.specs))
    if isinstance(spec, Sequence):
        if spec.max_len is not None:
            require_widen(widen, "Gymnasium's Sequence has no max_len", "leave it out")
        with errors_at_key("items"):
            return spaces.Sequence(convert(spec.item), stack=spec.stack)
    if isinstance(spec, Graph):
        return _graph_space(spec, widen)

    way_out = _how_to_register(spec)
    if isinstance(spec, Leaf):
        way_out = f"give it the hook _enclosing_box, or {way_out}"
    raise NoFormError(f"a {kind_of(spec)} has no Gymnasium space; {way_out}")


def _array_space(spec: TensorSpec, form: Form, widen: bool) -> Any:
    """A MultiBinary, MultiDiscrete or Discrete where one has the spec's dtype, or else a Box."""
    spaces = _import_spaces()
    low, high = form.full_bounds()
    if isinstance(spec, Binary):
        if spec.dtype is torch.int8 and low.size:
            if len(form.shape) == 1 and not spec.n_is_shape:
                return spaces.MultiBinary(form.shape[0])
            return spaces.MultiBinary(form.shape)
    elif form.is_integer_categories:
        counts = high.astype(np.int64) - low.astype(np.int64) + 1
        if (counts <= np.iinfo(form.dtype).max).all():  # Gymnasium keeps counts in the dtype too
            if form.shape or isinstance(spec, MultiCategorical):
                return spaces.MultiDiscrete(counts, dtype=form.dtype, start=low)
            return _discrete_space(int(counts), int(low), form.dtype, widen)

    box = spaces.Box(low, high, form.shape, form.dtype)
    if form.dtype.kind == "i" and (form.meaning == "unbounded" or form.dtype.itemsize >= 4):
        # An integer Box stores an infinite bound as the end of its dtype, and a flag. Without the
        # flag, its sampler overflows at the end of int64.
        ends = np.iinfo(form.dtype)
        box.bounded_below, box.bounded_above = np.array(low > ends.min), np.array(high < ends.max)
    return box


def _discrete_space(n: int, start: int, dtype: np.dtype[Any], widen: bool) -> Any:
    spaces = _import_spaces()
    if versions.has("Discrete dtype"):
        return spaces.Discrete(n, start=start, dtype=dtype)
    if dtype != np.int64:
        loss = f"a Discrete of {dtype} {versions.needs('Discrete dtype')}"
        require_widen(widen, loss, "use .to(torch.long)")
    return spaces.Discrete(n, start=start)


def _stack_space(members: list[Any]) -> Any:
    """The space of a stack that has no `Form`, from its members' spaces."""
    shapes = {member.shape for member in members}
    if len(shapes) == 1 and None not in shapes:  # `to_numpy` gives one array, not a tuple
        raise NoFormError("the members of this stack share no form; convert each member")
    return _import_spaces().Tuple(members)


def _graph_space(spec: Graph, widen: bool) -> Any:
    spaces = _import_spaces()
    if spec.max_nodes is not None or spec.max_edges is not None:
        require_widen(widen, "Gymnasium's Graph has no max_nodes or max_edges", "leave them out")
    parts = convert_by_name(partial(to_gymnasium, widen=widen), spec._item_specs().items())
    is_simple = all(isinstance(part, (spaces.Box, spaces.Discrete)) for part in parts.values())
    if not (is_simple or versions.has("Graph of any space")):
        needs = versions.needs("Graph of any space")
        raise NoFormError(f"a Graph of other spaces than Box and Discrete {needs}")
    return spaces.Graph(parts["nodes"], parts.get("edges"))


# Users' conversions


def register_gymnasium(cls: type) -> Callable[[F], F]:
    """Teach `from_gymnasium` or `to_gymnasium` a class of your own, at any depth of a nest.

    A type checker cannot see this: for a subclass of `Box`, say, it still expects what a `Box`
    gives. Use `typing.cast` where your function returns another kind.

    Args:
        cls: A class of space, whose function returns a spec, or a kind of spec, whose function
            returns a space. The function also serves subclasses, and replaces any earlier one.

    Returns:
        A decorator, which registers its function and returns it unchanged.

    Example:
        >>> from gymnasium.spaces import Box, Dict
        >>> class Weights(Box):
        ...     pass
        >>> @register_gymnasium(Weights)
        ... def weights_to_spec(space):
        ...     return Simplex(space.shape[0])
        >>> from_gymnasium(Dict(portfolio=Weights(0, 1, (3,))))["portfolio"]
        Simplex(shape=(3,), dtype=float32, device=cpu)
    """
    if not (isinstance(cls, type) and issubclass(cls, (TensorSpec, _import_spaces().Space))):
        raise TypeError(f"expected a class of Gymnasium space or of spec, got {cls!r:.60}")

    def register(convert: F) -> F:
        _REGISTERED[cls] = convert
        return convert

    return register


def _convert_if_registered(source: object, result_class: type) -> Any:
    """The result of the function registered for the nearest class, or `None` if there is none."""
    for cls in type(source).__mro__:
        if cls in _REGISTERED:
            result = _REGISTERED[cls](source)
            if not isinstance(result, result_class):
                raise NoFormError(
                    f"the function registered for {type(source).__name__} must return a "
                    f"{result_class.__name__}, but returned {result!r:.60}"
                )
            return result
    return None


def _how_to_register(source: object) -> str:
    return f"write a conversion under @register_gymnasium({type(source).__name__})"


def _import_spaces() -> Any:
    return require("gymnasium.spaces", "gymnasium")
