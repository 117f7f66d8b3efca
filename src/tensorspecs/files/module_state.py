"""A module's spec and settings as one tensor of bytes, which any format of weights can hold."""

import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from tensorspecs.core.devices import HOST
from tensorspecs.core.registry import VERSION_KEY
from tensorspecs.core.spec import TensorSpec
from tensorspecs.files.errors import VERSION, LoadError
from tensorspecs.files.reader import read_spec
from tensorspecs.files.text import check_size, loads
from tensorspecs.files.writer import write_spec

#: The name under which torch puts the tensor in a `state_dict`.
STATE_KEY = "_extra_state"
#: How the bytes start, which tells them from the extra state of other modules.
_SIGNATURE = f'{{"spec": {{"{VERSION_KEY}"'.encode()


def write_module_state(spec: TensorSpec, settings: Mapping[str, str]) -> Tensor:
    """The JSON text `{"spec": ..., "settings": ...}` as a uint8 tensor on the host."""
    text = json.dumps({"spec": {VERSION_KEY: VERSION, **write_spec(spec)}, "settings": settings})
    return torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)


def is_module_state(value: object) -> bool:
    """Whether `write_module_state` made the value, which may since have become floating."""
    if not isinstance(value, Tensor) or value.layout is not torch.strided:
        return False
    if value.ndim != 1 or value.is_meta:
        return False
    return _rounded(value[: len(_SIGNATURE)]).tolist() == list(_SIGNATURE)


def _rounded(state: Tensor) -> Tensor:
    """The bytes again after a cast of all weights, or an average such as for a target network."""
    if state.is_floating_point():
        return state.detach().float().round()
    return state


def read_module_state(state: Any, device: torch.device | None) -> tuple[TensorSpec, dict[str, Any]]:
    """The inverse of `write_module_state`. `device`, if given, replaces the stored ones."""
    if not is_module_state(state):
        raise LoadError("it is not the stored spec of a module")
    check_size(len(state))
    data = loads(_rounded(state).to(HOST, torch.uint8).numpy().tobytes())
    if not isinstance(data.get("settings"), dict):
        raise LoadError("the stored spec of this module lacks its settings")
    return read_spec(data["spec"], device), data["settings"]
