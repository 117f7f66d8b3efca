"""What TorchRL expects of its spec module beyond the public interface."""

import enum
from functools import partial
from typing import Any

import torch

from tensorspecs import containers, kinds, legacy
from tensorspecs.containers.container import require_key
from tensorspecs.containers.lazy_stack import LazyStack
from tensorspecs.containers.mapping import CUSTOM_WALKS, SpecMapping, Walk
from tensorspecs.core.devices import DeviceLike
from tensorspecs.core.dtypes import RANGES
from tensorspecs.core.shapes import concrete
from tensorspecs.core.spec import TensorSpec


class _NoDefault(enum.Enum):
    NO_DEFAULT = 1


def module_contents() -> dict[str, Any]:
    """The names of TorchRL's module of specs, with those that only old pickles use."""
    parts = (kinds, containers, legacy)
    public = {name: getattr(part, name) for part in parts for name in part.__all__}
    return public | {
        "DEVICE_TYPING": DeviceLike,
        "NO_DEFAULT_RL": _NoDefault.NO_DEFAULT,
        "_minmax_dtype": RANGES.__getitem__,
    }


#: The private attributes of specs that TorchRL's other modules use.
ATTRIBUTES: dict[type, dict[str, Any]] = {
    TensorSpec: {
        "_device": property(lambda spec: spec.device),
        "_safe_shape": property(lambda spec: torch.Size(concrete(spec.shape))),
    },
    containers.Composite: {"_specs": property(lambda spec: spec.entries)},
    LazyStack: {"_specs": property(lambda spec: spec.members)},
}


def add_walk_into_stacks() -> None:
    """Accept the `is_leaf` of tensordict's with which TorchRL asks for the members of stacks."""
    from tensordict.base import _NESTED_TENSORS_AS_LISTS

    CUSTOM_WALKS[id(_NESTED_TENSORS_AS_LISTS)] = _walk_into_stacks


def _walk_into_stacks(spec: Any, nested: bool, leaves_only: bool) -> Walk:
    """A walk in which the entries of a stack are its members, named `"0"`, `"1"`, and so on."""
    if isinstance(spec, LazyStack):
        children = {str(position): member for position, member in enumerate(spec.members)}
    else:
        children = dict(spec.items())
    for name, child in children.items():
        is_branch = isinstance(child, (SpecMapping, LazyStack))
        if nested and is_branch:
            for key, read in _walk_into_stacks(child, nested, leaves_only):
                yield (name, *require_key(key)), read
        if not (leaves_only and is_branch):
            yield name, partial(children.get, name)
