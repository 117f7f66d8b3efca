"""How a spec is shown: as text by `repr`, and as a table in a notebook."""

from collections.abc import Iterator
from textwrap import indent
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tensorspecs.core import html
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
        return repr(_fewest_digits(value, dtype))
    if isinstance(value, torch.Size):
        return repr(tuple(value))
    if isinstance(value, (torch.dtype, torch.device)):
        return str(value).removeprefix("torch.")
    if isinstance(value, type):
        return printable(value.__name__)
    return printable(repr(value))


def _fewest_digits(value: float, dtype: torch.dtype) -> float:
    """The shortest decimal number that rounds to `value` in `dtype`."""
    if value.is_integer() and abs(value) < 1e6:
        return value
    for digits in range(1, 18):
        rounded = float(f"{value:.{digits}g}")
        if torch.tensor(rounded, dtype=dtype, device="cpu").item() == value:
            return rounded
    return value


def settings_of(spec: "TensorSpec") -> str:
    """Every field that is neither a child nor at its default, as in a call."""
    return _as_arguments(_settings(spec))


def _settings(spec: "TensorSpec") -> dict[str, str]:
    state = vars(spec)
    settings = {}
    for name, field in spec._fields.items():
        value = state[field.slot]
        if not isinstance(field, Child) and not field.is_default(value):
            settings[name] = show(value, state.get("dtype")).removesuffix(".0")
    if "shape" not in settings:
        settings["shape"] = show(spec.shape)
    return settings


def _as_arguments(settings: dict[str, str]) -> str:
    return ", ".join(f"{name}={text}" for name, text in settings.items())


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


def as_html(spec: "TensorSpec") -> str:
    """A table with a row for each leaf. A container at the root is described above it."""
    header = ("key", "kind", "shape", "dtype", "device", "details")
    if not spec._child_fields:
        return html.table(header[1:], [_cells(spec)])
    return html.table(header, _rows_below(spec, ""), f"{kind_of(spec)}({settings_of(spec)})")


def _rows_below(spec: "TensorSpec", key: str) -> Iterator[list[str]]:
    for child_key, child in _children_by_key(spec, key).items():
        if child is None:
            yield [child_key, "None", "", "", "", ""]
            continue
        # The keys of its entries say all that there is to say of a nested Composite.
        is_composite = any(field.form is dict for field in child._child_fields)
        if not (is_composite and child._entries()):
            yield [child_key, *_cells(child)]
        yield from _rows_below(child, child_key)


def _children_by_key(spec: "TensorSpec", key: str) -> "dict[str, TensorSpec | None]":
    """The specs that a container was given, without the entries that it adds, such as a length."""
    children = list(spec._children())
    if "shape" not in spec._fields:  # a stack or a Choice, whose children have no names
        return {f"{key}[{position}]": child for position, child in enumerate(children)}
    given = set(map(id, children))
    prefix = f"{key}." if key else ""
    entries = spec._entries().items()
    return {prefix + name: entry for name, entry in entries if entry is None or id(entry) in given}


def _cells(spec: "TensorSpec") -> list[str]:
    settings = _settings(spec._preview())
    common = [settings.pop(name, "") for name in ("shape", "dtype", "device")]
    return [kind_of(spec), *common, _as_arguments(settings)]
