"""The array specs of dm_env, and nests of them, as specs and back."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from tensorspecs.containers import Composite, Stacked, Tuple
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
    torch_dtype,
)
from tensorspecs.kinds import Bounded, Categorical, NonTensor, Text, Unbounded


def from_dm_env(nest: Any, device: DeviceLike | None = None) -> TensorSpec:
    """The spec of a dm_env spec, or of a nest of them.

    Args:
        nest: Mappings become Composites, and lists, tuples and named tuples become Tuples.
        device: Where samples are made, by default torch's default device.

    Raises:
        TypeError: For any other object, a key that is no string, or uint64. It names the key.

    Example:
        >>> from dm_env import specs
        >>> from_dm_env({"move": specs.DiscreteArray(3)})["move"].enumerate()
        tensor([0, 1, 2], dtype=torch.int32)
    """
    spec = _spec(nest)
    return spec if device is None else spec.to(device)


def to_dm_env(spec: TensorSpec, *, widen: bool = False) -> Any:
    """The dm_env specs, in dicts and tuples, of the values that the spec's `to_numpy` gives.

    Args:
        spec: The spec. Its device plays no part. An array in a Composite is named after its key.
        widen: Leave out what dm_env cannot say, such as a stored mask, rather than raise.

    Raises:
        TypeError: For a spec that has no such form. It names the key.
    """
    specs = _specs()
    if not isinstance(spec, TensorSpec):
        raise NoFormError(f"expected a spec, got {spec!r:.60}")
    inner = partial(to_dm_env, widen=widen)
    if form := form_of(spec, widen):
        return _array_spec(form)
    if isinstance(spec, Composite):
        return {
            name: part.replace(name=name) if isinstance(part, specs.Array) else part
            for name, part in convert_each(inner, named_entries(spec)).items()
        }
    if isinstance(spec, Tuple | Stacked):
        return tuple(convert_all(inner, spec.specs if isinstance(spec, Tuple) else spec.members))
    if isinstance(spec, Text):
        give_up(widen, "a StringArray has no lengths or charset", "use a NonTensor of strings")
        return specs.StringArray(fixed_shape(spec))
    if isinstance(spec, NonTensor) and (string_type := _string_type(spec)):
        return specs.StringArray(fixed_shape(spec), string_type)
    hook = "give it the hook _enclosing_box, or " if isinstance(spec, Leaf) else ""
    raise NoFormError(
        f"dm_env has no form for a {kind_of(spec)}; {hook}use fixed arrays of numbers"
    )


def _specs() -> Any:
    return require("dm_env.specs", "dm-env")


def _spec(nest: Any) -> TensorSpec:
    specs = _specs()
    match nest:
        case specs.StringArray():
            return NonTensor(nest.shape, example_data=nest.generate_value().tolist())
        case specs.DiscreteArray():
            return Categorical(nest.num_values, dtype=torch_dtype(nest.dtype))
        case specs.BoundedArray():
            dtype = torch_dtype(nest.dtype)
            return Bounded(nest.minimum, nest.maximum, nest.shape, dtype=dtype)
        case specs.Array():
            return Unbounded(nest.shape, dtype=torch_dtype(nest.dtype))
        case Mapping():
            return Composite(convert_each(_spec, nest.items()))
        case list() | tuple():
            return Tuple(convert_all(_spec, nest))
    raise NoFormError(f"expected a dm_env spec, or a dict, list or tuple of them, got {nest!r:.60}")


def _array_spec(form: Form) -> Any:
    specs = _specs()
    if form.meaning == "unbounded":
        return specs.Array(form.shape, form.dtype)
    if form.meaning == "categories" and not form.shape and form.dtype.kind != "b" and not form.low:
        return specs.DiscreteArray(int(form.high) + 1, form.dtype)
    return specs.BoundedArray(form.shape, form.dtype, form.low, form.high)


def _string_type(spec: NonTensor) -> type | None:
    """`str` or `bytes`, if the example is such strings, nested to the spec's shape."""
    example = np.asarray(spec.example_data, dtype=object)
    types = set(map(type, example.flat))
    return types.pop() if example.shape == spec.shape and types in ({str}, {bytes}) else None
