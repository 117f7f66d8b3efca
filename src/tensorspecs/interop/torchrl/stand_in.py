"""What TorchRL 0.15 expects of its spec module beyond the public interface."""

import enum
from collections.abc import Callable, Iterator
from typing import Any

import torch

from tensorspecs import containers, kinds
from tensorspecs.containers.keyed import Keyed
from tensorspecs.containers.keys import require_key
from tensorspecs.containers.stack import Stack
from tensorspecs.core.devices import DeviceLike
from tensorspecs.core.dtypes import RANGES
from tensorspecs.core.shapes import concrete
from tensorspecs.core.spec import TensorSpec


class _NoDefault(enum.Enum):
    NO_DEFAULT = 1


def names() -> dict[str, Any]:
    """The contents of the module."""
    public = {name: getattr(part, name) for part in (kinds, containers) for name in part.__all__}
    return public | {
        "TensorSpec": TensorSpec,
        "DEVICE_TYPING": DeviceLike,
        "NO_DEFAULT_RL": _NoDefault.NO_DEFAULT,
        "_minmax_dtype": RANGES.__getitem__,
    }


def add_private_attributes() -> None:
    """Give the specs the private attributes that TorchRL's other modules use."""
    additions: dict[type, dict[str, Any]] = {
        TensorSpec: {
            "_device": property(lambda spec: spec.device),
            "_safe_shape": property(lambda spec: torch.Size(concrete(spec.shape))),
        },
        containers.Composite: {"_specs": property(lambda spec: spec.entries)},
        Stack: {"_specs": property(lambda spec: spec.members)},
        Keyed: {"_walk": _opening_stacks(Keyed._walk)},
    }
    for cls, attributes in additions.items():
        for name, value in attributes.items():
            setattr(cls, name, value)


class _Members:
    """The members of a stack, by their position as a string."""

    def __init__(self, stack: Stack) -> None:
        self._get = lambda name: stack.members[int(name)]


def _opening_stacks(walk: Callable[..., Iterator[Any]]) -> Callable[..., Iterator[Any]]:
    """With a private `is_leaf` of tensordict's, TorchRL asks for the members of lazy stacks."""
    from tensordict.base import _NESTED_TENSORS_AS_LISTS

    def opened(spec: Any, nested: bool, leaves: bool) -> Iterator[Any]:
        lazy = isinstance(spec, Stack)
        holder = _Members(spec) if lazy else spec
        for name in map(str, range(len(spec.members))) if lazy else spec._names():
            child = holder._get(name)
            branch = isinstance(child, Keyed | Stack)
            for key, *place in opened(child, nested, leaves) if nested and branch else ():
                yield (name, *require_key(key)), *place
            if not (leaves and branch):
                yield name, holder, name

    def either(spec: Any, nested: bool, leaves: bool, is_leaf: Any, dynamic: bool) -> Iterator[Any]:
        if is_leaf is _NESTED_TENSORS_AS_LISTS:
            return opened(spec, nested, leaves)
        return walk(spec, nested, leaves, is_leaf, dynamic)

    return either
