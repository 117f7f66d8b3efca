"""The fields of kinds as files need them, and the values of those that a file leaves out.

Those are the constructors' defaults, but fixed: torch's default dtype and device play no part.
"""

from collections.abc import Mapping
from typing import Any

import torch

from tensorspecs import containers, kinds
from tensorspecs.containers.tree import common_device
from tensorspecs.core.devices import HOST
from tensorspecs.core.fields import REQUIRED, Child
from tensorspecs.core.labels import ElementText, shape_of
from tensorspecs.core.shapes import Shape, broadcast
from tensorspecs.core.spec import TensorSpec
from tensorspecs.files.errors import LoadError

Kind = type[TensorSpec]

#: The fields whose defaults follow from the kind and the container.
COMMON_FIELDS = ("shape", "dtype", "device")
Values = Mapping[str, Any]


def child_fields(kind: Kind) -> tuple[Child[Any], ...]:
    """The fields that hold other specs."""
    return tuple(field for field in kind._fields.values() if isinstance(field, Child))


def named_children(spec: TensorSpec) -> list[tuple[str, TensorSpec | None]]:
    """The specs directly inside a spec, each with its key, its position or its field's name."""
    state = spec._state()
    children: list[tuple[str, TensorSpec | None]] = []
    for field in child_fields(type(spec)):
        name = field.name
        if field.form is dict:
            children += state[name].items()
        elif field.form is list:
            children += [(str(position), child) for position, child in enumerate(state[name])]
        elif state[name] is not None:
            children.append((name, state[name]))
    return children


def takes_n(kind: Kind) -> bool:
    """Whether `n` may stand for the kind's last dim, as it does in the constructor."""
    return kind in (kinds.OneHot, kinds.Binary, kinds.Simplex)


def default_dtype(kind: Kind) -> torch.dtype:
    """The dtype of a spec that names none."""
    if issubclass(kind, kinds.Binary):
        return torch.int8
    if issubclass(kind, kinds.OneHot):
        return torch.bool
    if issubclass(kind, (kinds.Categorical, kinds.MultiCategorical, kinds.Permutation)):
        return torch.int64
    return torch.float32


def default_shape(kind: Kind, values: Values, parent_shape: Shape) -> Shape:
    """The shape of a spec that names none."""
    if issubclass(kind, (kinds.Unbounded, kinds.NonTensor)):
        return (1,)
    if issubclass(kind, kinds.MultiCategorical):
        return _shape_of(values["nvec"])
    if issubclass(kind, kinds.MultiOneHot):
        return (sum(values["nvec"]),)
    if issubclass(kind, kinds.Permutation):
        return (values["n"],)
    if issubclass(kind, kinds.Bounded):
        shape = broadcast(_shape_of(values["low"]), _shape_of(values["high"]))
        if not shape and isinstance(kind._fields.get("labels"), ElementText):
            shape = shape_of(values.get("labels"))
        if shape:
            return shape
    if takes_n(kind):
        raise LoadError(f"this {kind.__name__} needs a shape or n")
    if issubclass(kind, (kinds.Bounded, kinds.OneHot, kinds.Binary, kinds.Simplex)):
        raise LoadError(f"this {kind.__name__} needs a shape")
    return parent_shape


def default_device(
    kind: Kind, values: Values, parent_device: torch.device | None
) -> torch.device | None:
    """The device of a spec that names none."""
    if parent_device is not None or issubclass(kind, containers.Composite):
        return parent_device
    children = [child for f in child_fields(kind) for child in f.specs(values.get(f.name))]
    device = common_device(children)
    if device is None and kind._fields["device"].default is REQUIRED:
        return HOST
    return device


def shape_dependent_defaults(kind: Kind, values: Values) -> dict[str, Any]:
    """The defaults that follow from the shape, and so override those that the fields declare."""
    fields = kind._fields
    if "scalar" in fields and issubclass(kind, (kinds.Binary, kinds.MultiCategorical)):
        return {"scalar": not values["shape"]}
    if "feature_dims" in fields and issubclass(kind, kinds.NonTensor):
        return {"feature_dims": 0 if values.get("batched") else len(values["shape"])}
    return {}


def _shape_of(value: Any) -> Shape:
    return tuple(getattr(value, "shape", ()))
