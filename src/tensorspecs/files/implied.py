"""What a file may leave out: the constructors' defaults, fixed so that no setting changes them."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from tensorspecs import containers, kinds
from tensorspecs.containers.record import common_device
from tensorspecs.core.declared import Declared
from tensorspecs.core.devices import HOST
from tensorspecs.core.fields import REQUIRED
from tensorspecs.core.shapes import Shape, broadcast
from tensorspecs.files.errors import LoadError

Values = Mapping[str, Any]


class Surroundings(NamedTuple):
    """What a spec takes from its container unless it says otherwise."""

    shape: Shape = ()
    device: torch.device | None = None


def takes_n(cls: type[Declared]) -> bool:
    """Whether `n` may stand for the kind's last dim, as it does in the constructor."""
    return cls in (kinds.OneHot, kinds.Binary, kinds.Simplex)


def implied_dtype(cls: type[Declared]) -> torch.dtype:
    """The dtype of a spec that names none."""
    return _nearest(_DTYPES, cls) or torch.float32


def implied_shape(cls: type[Declared], values: Values, outer: Surroundings) -> Shape:
    """The shape of a spec that names none."""
    rule = _nearest(_SHAPES, cls)
    shape = outer.shape if rule is None else rule(values)
    if shape is None:
        raise LoadError(f"this {cls.__name__} needs a shape" + " or n" * takes_n(cls))
    return shape


def implied_device(cls: type[Declared], values: Values, outer: Surroundings) -> torch.device | None:
    """The device of a spec that names none."""
    if outer.device is not None or issubclass(cls, containers.Composite):
        return outer.device
    parts = [part for f in cls._child_fields for part in f.specs(values.get(f.name))]
    return common_device(parts) or (HOST if cls._fields["device"].default is REQUIRED else None)


def implied_options(cls: type[Declared], values: Values) -> dict[str, Any]:
    """The defaults that depend on the shape, in the place of the declared ones."""
    if "scalar" in cls._fields and issubclass(cls, kinds.Binary | kinds.MultiCategorical):
        return {"scalar": not values["shape"]}
    if "feature_dims" in cls._fields and issubclass(cls, kinds.NonTensor):
        return {"feature_dims": 0 if values.get("batched") else len(values["shape"])}
    return {}


def _nearest(table: Mapping[type, Any], cls: type) -> Any:
    return next((table[base] for base in cls.__mro__ if base in table), None)


def _shape_of(value: Any) -> Shape:
    return tuple(getattr(value, "shape", ()))


_DTYPES: dict[type, torch.dtype] = {
    kinds.Categorical: torch.int64,
    kinds.MultiCategorical: torch.int64,
    kinds.OneHot: torch.bool,
    kinds.Binary: torch.int8,
}

_SHAPES: dict[type, Callable[[Values], Shape | None]] = {
    kinds.Bounded: lambda v: broadcast(_shape_of(v["low"]), _shape_of(v["high"])) or None,
    kinds.Unbounded: lambda v: (1,),
    kinds.NonTensor: lambda v: (1,),
    kinds.MultiCategorical: lambda v: _shape_of(v["nvec"]),
    kinds.MultiOneHot: lambda v: (sum(v["nvec"]),),
    kinds.OneHot: lambda v: None,
    kinds.Binary: lambda v: None,
    kinds.Simplex: lambda v: None,
}
