"""The repr of a spec: one line for a leaf, a tree for a container."""

from textwrap import indent
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tensorspecs.core.dtypes import dtype_name
from tensorspecs.core.errors import printable
from tensorspecs.core.fields import Child
from tensorspecs.core.registry import base_kind

if TYPE_CHECKING:
    from tensorspecs.core.spec import TensorSpec

MOST_VALUES = 12


def kind_of(spec: object) -> str:
    """The name of a spec's kind, which is `Bounded` for a `BoundedContinuous`."""
    return base_kind(type(spec)).__name__


def show(value: Any, dtype: torch.dtype | None = None) -> str:
    """A short form of a value. A float gets the fewest digits that name it in `dtype`."""
    if isinstance(value, Tensor):
        if value.numel() <= MOST_VALUES and not value.is_meta:
            return show(value.tolist(), value.dtype)
        return f"<{'x'.join(map(str, value.shape))} {dtype_name(value.dtype)}>"
    if isinstance(value, list):
        return f"[{', '.join(show(item, dtype) for item in value)}]"
    if isinstance(value, float) and dtype is not None and dtype.is_floating_point:
        if value.is_integer() and abs(value) < 1e6:
            return repr(value)
        guesses = (float(f"{value:.{digits}g}") for digits in range(1, 18))
        named = (g for g in guesses if torch.tensor(g, dtype=dtype, device="cpu").item() == value)
        return repr(next(named, value))
    if isinstance(value, torch.Size):
        return repr(tuple(value))
    if isinstance(value, (torch.dtype, torch.device)):
        return str(value).removeprefix("torch.")
    return printable(value.__name__ if isinstance(value, type) else repr(value))


def settings_of(spec: "TensorSpec") -> str:
    """Every field that is neither a child nor at its default, as in a call."""
    dtype = vars(spec).get("dtype")
    settings = [
        f"{name}={show(value, dtype).removesuffix('.0')}"
        for name, field in spec._fields.items()
        if not isinstance(field, Child) and not field.is_default(value := vars(spec)[field.slot])
    ]
    if "shape" not in spec._fields:
        settings.append(f"shape={show(spec.shape)}")
    return ", ".join(settings)


def describe(spec: "TensorSpec") -> str:
    """The kind, its children and its settings."""
    children = list[str]()
    for name, field in spec._fields.items():
        if not isinstance(field, Child):
            continue
        value = vars(spec)[field.slot]
        if field.form is dict:
            children += [f"{printable(key)}: {child!r}" for key, child in value.items()]
        elif field.form is list:
            children += map(repr, value)
        elif not field.is_default(value):
            children.append(f"{name}={value!r}")
    if not children:
        return f"{kind_of(spec)}({settings_of(spec)})"
    body = ",\n".join([*children, settings_of(spec)])
    return f"{kind_of(spec)}(\n{indent(body, '    ')})"
