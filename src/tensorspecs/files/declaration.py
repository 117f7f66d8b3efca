"""The declared fields and state of specs. No other code for files touches their privates."""

from collections.abc import Mapping
from typing import Any

from tensorspecs.core.fields import Child, Field
from tensorspecs.core.spec import TensorSpec

Kind = type[TensorSpec]


def fields_of(kind: Kind) -> Mapping[str, Field]:
    """The fields of a kind by name, in the order in which files list them."""
    return kind._fields


def state_of(spec: TensorSpec) -> dict[str, Any]:
    """The value of each field by name, with any edits in place applied."""
    return spec._state()


def named_children(spec: TensorSpec) -> list[tuple[str, TensorSpec | None]]:
    """The specs directly inside a spec, each with its key, its position or its field's name."""
    state = state_of(spec)
    children: list[tuple[str, TensorSpec | None]] = []
    for name, field in fields_of(type(spec)).items():
        if not isinstance(field, Child):
            continue
        if field.form is dict:
            children += state[name].items()
        elif field.form is list:
            children += [(str(position), child) for position, child in enumerate(state[name])]
        elif state[name] is not None:
            children.append((name, state[name]))
    return children
