"""The fields of kinds, grouped as files need them."""

from typing import Any

from tensorspecs.core.fields import Child
from tensorspecs.core.spec import TensorSpec

Kind = type[TensorSpec]

#: The fields whose defaults follow from the kind and the container.
COMMON_FIELDS = ("shape", "dtype", "device")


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
