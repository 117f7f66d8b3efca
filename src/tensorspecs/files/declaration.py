"""The declared fields and state of specs. No other code for files touches their privates."""

from collections.abc import Mapping
from typing import Any

from tensorspecs.containers.tree import common_device as common_device
from tensorspecs.core.fields import Child, Field
from tensorspecs.core.spec import TensorSpec

Kind = type[TensorSpec]

#: The fields whose defaults follow from the kind and the container.
COMMON_FIELDS = ("shape", "dtype", "device")


def fields_of(kind: Kind) -> Mapping[str, Field]:
    """The fields of a kind by name, in the order in which files list them."""
    return kind._fields


def child_fields(kind: Kind) -> tuple[Child[Any], ...]:
    """The fields that hold other specs."""
    return tuple(field for field in kind._fields.values() if isinstance(field, Child))


def state_of(spec: TensorSpec) -> dict[str, Any]:
    """The value of each field by name, with any edits in place applied."""
    return spec._state()


def from_state(kind: Kind, state: Mapping[str, Any]) -> TensorSpec:
    """Build a spec from the values of its fields. This checks them, and runs no constructor."""
    return kind._from_state(state)


def undeclared_attributes(spec: TensorSpec) -> list[str]:
    """The names of the attributes that a user added to a spec, which are no fields."""
    return list(spec._extras())


def validated_state(spec: TensorSpec) -> dict[str, Any]:
    """The state, checked once more, as a child may have been edited since it was added."""
    state = spec._state()
    spec._validate()
    return state


def named_children(spec: TensorSpec) -> list[tuple[str, TensorSpec | None]]:
    """The specs directly inside a spec, each with its key, its position or its field's name."""
    state = state_of(spec)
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
