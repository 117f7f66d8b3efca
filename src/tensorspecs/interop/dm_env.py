"""The array specs of dm_env, and nests of them, as specs and back."""

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from tensorspecs.containers import Composite, Stacked, StackedComposite, Tuple
from tensorspecs.core.devices import DeviceLike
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
from tensorspecs.kinds import Categorical, NonTensor, Text, Unbounded

if TYPE_CHECKING:
    from dm_env.specs import Array, StringArray


@overload
def from_dm_env(nest: Mapping[str, Any], device: DeviceLike | None = None) -> Composite: ...
@overload
def from_dm_env(nest: list[Any] | tuple[Any, ...], device: DeviceLike | None = None) -> Tuple: ...
@overload
def from_dm_env(nest: object, device: DeviceLike | None = None) -> TensorSpec: ...
def from_dm_env(nest: object, device: DeviceLike | None = None) -> TensorSpec:
    """Convert a dm_env spec, or a nest of them.

    Args:
        nest: A dm_env spec, or a mapping, list, tuple or named tuple of nests.
        device: Where samples are made, by default torch's default device.

    Returns:
        A Composite for a mapping, and a Tuple for a list or a tuple. An `Array` gives an
        Unbounded, a `BoundedArray` a Bounded, a `DiscreteArray` a Categorical, and a
        `StringArray` a NonTensor.

    Raises:
        TypeError: For any other object, or a key that is no string. It names the key.

    Example:
        >>> from dm_env import specs
        >>> from_dm_env({"move": specs.DiscreteArray(3)})["move"].enumerate()
        tensor([0, 1, 2], dtype=torch.int32)
    """
    spec = _spec_of(nest)
    if device is None:
        return spec
    return spec.to(device)


def _spec_of(nest: Any) -> TensorSpec:
    specs = _import_specs()
    if isinstance(nest, specs.Array):
        refuse_overrides(nest, "dm_env", ["validate"], "write its spec yourself")
    match nest:
        case specs.StringArray():
            return NonTensor(nest.shape, example_data=nest.generate_value().tolist())
        case specs.DiscreteArray():
            return Categorical(nest.num_values, dtype=torch_dtype(nest.dtype))
        case specs.BoundedArray():
            return box_spec(nest.minimum, nest.maximum, nest.shape, nest.dtype)
        case specs.Array():
            return Unbounded(nest.shape, dtype=torch_dtype(nest.dtype))
        case Mapping():
            return Composite(convert_by_name(_spec_of, nest.items()))
        case list() | tuple():
            return Tuple(convert_by_position(_spec_of, nest))
    raise NoFormError(f"expected a dm_env spec, or a dict, list or tuple of them, got {nest!r:.60}")


@overload
def to_dm_env(
    spec: Composite[Any] | StackedComposite, *, widen: bool = False
) -> dict[str, Any]: ...
@overload
def to_dm_env(spec: Tuple, *, widen: bool = False) -> tuple[Any, ...]: ...
@overload
def to_dm_env(spec: Leaf, *, widen: bool = False) -> "Array": ...
@overload
def to_dm_env(spec: Text | NonTensor, *, widen: bool = False) -> "StringArray": ...
@overload
def to_dm_env(spec: TensorSpec, *, widen: bool = False) -> Any: ...
def to_dm_env(spec: TensorSpec, *, widen: bool = False) -> Any:
    """Convert a spec to the dm_env specs of the values that its `to_numpy` gives.

    Args:
        spec: The spec. Its device plays no part.
        widen: Leave out what dm_env cannot express, such as a stored mask, rather than raise.
            The result then allows more values than the spec.

    Returns:
        A dict for a Composite, with each array named after its key; a tuple for a Tuple, or for a
        stack of unlike shapes; and otherwise one of dm_env's arrays.

    Raises:
        TypeError: For a spec that dm_env cannot express. It names the key.

    Example:
        >>> grip = to_dm_env(Composite(grip=Categorical(2)))["grip"]
        >>> type(grip).__name__, grip.name, grip.num_values
        ('DiscreteArray', 'grip', 2)
    """
    specs = _import_specs()
    form = form_of(spec, widen)
    if form is not None:
        return _array_spec(form)

    convert = partial(to_dm_env, widen=widen)
    if isinstance(spec, Composite):
        entries = convert_entries(convert, spec)
        for name, entry in entries.items():
            if isinstance(entry, specs.Array):
                entries[name] = entry.replace(name=name)
        return entries
    if isinstance(spec, Tuple):
        return tuple(convert_by_position(convert, spec.specs))
    if isinstance(spec, Stacked):
        return tuple(convert_by_position(convert, spec.members))
    if isinstance(spec, Text):
        loss = "a StringArray has no lengths or charset"
        require_widen(widen, loss, "use a NonTensor of strings")
        return specs.StringArray(fixed_shape(spec))
    if isinstance(spec, NonTensor):
        return specs.StringArray(fixed_shape(spec), _string_type(spec))

    way_out = "use fixed arrays of numbers"
    if isinstance(spec, Leaf):
        way_out = f"give it the hook _enclosing_box, or {way_out}"
    raise NoFormError(f"dm_env has no form for a {kind_of(spec)}; {way_out}")


def _array_spec(form: Form) -> Any:
    specs = _import_specs()
    if form.meaning == "unbounded":
        return specs.Array(form.shape, form.dtype)
    if form.is_integer_categories and form.shape == () and form.low == 0:
        return specs.DiscreteArray(int(form.high) + 1, form.dtype)
    return specs.BoundedArray(form.shape, form.dtype, form.low, form.high)


def _string_type(spec: NonTensor) -> type:
    """`str` or `bytes`: the type of the strings in the spec's example."""
    example = np.asarray(spec.example_data, dtype=object)
    types = set(map(type, example.flat))
    if example.shape != spec.shape or types not in ({str}, {bytes}):
        raise NoFormError(
            f"dm_env has no form for a {kind_of(spec)}, unless its example_data is strings "
            f"nested to its shape {tuple(spec.shape)}"
        )
    return types.pop()


def _import_specs() -> Any:
    return require("dm_env.specs", "dm-env")
