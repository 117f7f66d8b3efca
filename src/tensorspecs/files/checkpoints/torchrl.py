"""Specs from the state that TorchRL 0.4 to 0.15 pickles.

TorchRL pickles each spec's `__dict__`, so this file knows its private attributes. The tests hold
files of every release, and write one with the installed release.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tensorspecs import containers, kinds
from tensorspecs.core.devices import HOST
from tensorspecs.core.shapes import as_int
from tensorspecs.core.spec import TensorSpec
from tensorspecs.files.checkpoints.stand_ins import StandIn, stand_in
from tensorspecs.files.errors import LoadError, brief, located
from tensorspecs.files.limits import MAX_BYTES, MAX_LEVELS

_MODULE = "torchrl.data.tensor_specs"
_OTHER_NAMES: dict[type[TensorSpec], str] = {
    kinds.Bounded: "BoundedContinuous BoundedDiscrete BoundedTensorSpec",
    kinds.Unbounded: "UnboundedContinuous UnboundedDiscrete "
    "UnboundedContinuousTensorSpec UnboundedDiscreteTensorSpec",
    kinds.Categorical: "DiscreteTensorSpec",
    kinds.MultiCategorical: "MultiDiscreteTensorSpec",
    kinds.OneHot: "OneHotDiscreteTensorSpec",
    kinds.MultiOneHot: "MultiOneHotDiscreteTensorSpec",
    kinds.Binary: "BinaryDiscreteTensorSpec",
    kinds.NonTensor: "NonTensorSpec",
    containers.Choice: "",
    containers.Composite: "CompositeSpec",
    containers.Stacked: "LazyStackedTensorSpec",
    containers.StackedComposite: "LazyStackedCompositeSpec",
}
KINDS = {
    f"{_MODULE}.{name}": kind
    for kind, others in _OTHER_NAMES.items()
    for name in (kind.__name__, *others.split())
}
_BOXES = ("ContinuousBox", "CategoricalBox", "DiscreteBox", "BinaryBox", "BoxList")
#: `getattr` is there for the bound method that every spec since 0.8 keeps as `encode`.
STAND_INS = [
    stand_in(name) for name in (*KINDS, *[f"{_MODULE}.{box}" for box in _BOXES], "builtins.getattr")
]

#: Our fields that are copied as they are, and TorchRL's attribute for each. Old releases lack some.
_ATTRIBUTES = {
    "shape": "shape",
    "dtype": "dtype",
    "mask": "mask",
    "provisional_n": "_provisional_n",
    "remove_singleton": "remove_singleton",
    "use_register": "use_register",
    "example_data": "example_data",
    "batched": "batched",
    "feature_dims": "feature_dims",
}
#: What one spec takes from the budget, in which one element of a tensor costs 1.
_SPEC_COST = 128


class Converter:
    """Turns the stand-ins of one file into specs. A spec that occurs twice is converted once.

    Args:
        device: Replaces the stored devices.
        file_size: Bounds the work, as a small file can refer to its parts any number of times.
        resolve: Replaces the stand-ins in non-tensor data.
    """

    def __init__(
        self, device: torch.device | None, file_size: int, resolve: Callable[[Any], Any]
    ) -> None:
        self._device, self._resolve = device, resolve
        self._budget = MAX_BYTES + file_size
        #: By id, each stand-in with its spec and its cost.
        self._memo: dict[int, tuple[StandIn, TensorSpec, int]] = {}

    def spec(self, stored: Any, depth: int = 0) -> Any:
        """The spec for a stand-in."""
        if not (isinstance(stored, StandIn) and stored.name in KINDS):
            raise LoadError(f"expected one of TorchRL's specs, got {brief(stored)}")
        if depth >= MAX_LEVELS:
            raise LoadError(f"there are more than {MAX_LEVELS} levels of specs, which is the limit")
        if id(stored) in self._memo:
            _, spec, cost = self._memo[id(stored)]
            self._spend(cost)
            return spec
        budget_before = self._budget
        self._spend(_SPEC_COST)
        spec = self._convert(KINDS[stored.name], stored, depth + 1)
        self._memo[id(stored)] = stored, spec, budget_before - self._budget
        return spec

    def _convert(self, kind: type[TensorSpec], stored: StandIn, depth: int) -> TensorSpec:
        if kind is containers.Composite:
            return self._composite(stored, depth)
        if kind is containers.Choice:
            choices = []
            for position, choice in enumerate(_get(stored, "_choices", list)):
                if isinstance(choice, StandIn):
                    choices.append(self._child(position, choice, depth))
                else:
                    choices.append(self._resolve(choice))
            return containers.Choice(choices).to(self._device)
        if kind in (containers.Stacked, containers.StackedComposite):
            stacked = enumerate(_get(stored, "_specs", list))
            members = [self._child(position, member, depth) for position, member in stacked]
            return kind._from_state({"members": members, "dim": _get(stored, "dim", int)})
        return kind._from_state(self._leaf(kind, stored))

    def _child(self, key: object, stored: Any, depth: int) -> Any:
        try:
            return self.spec(stored, depth)
        except Exception as error:
            raise located(error, str(key)) from error.__cause__

    def _composite(self, stored: StandIn, depth: int) -> TensorSpec:
        entries = {
            name: None if entry is None else self._child(name, entry, depth)
            for name, entry in _get(stored, "_specs", dict).items()
        }
        state = stored.state
        spec = containers.Composite(
            entries,
            shape=_get(stored, "_shape", tuple),
            device=self._device_of(stored),
            data_cls=state.get("data_cls"),
            step_mdp_static=state.get("step_mdp_static", False),
            names=state.get("_td_dim_names"),
        )
        if state.get("_is_locked") is True or state.get("_locked") is True:
            return containers.Composite._from_state(spec._state() | {"locked": True})
        return spec

    def _leaf(self, kind: type[TensorSpec], stored: StandIn) -> dict[str, Any]:
        shape, state = _get(stored, "shape", tuple), stored.state
        values = {
            ours: state[theirs]
            for ours, theirs in _ATTRIBUTES.items()
            if ours in kind._fields and state.get(theirs) is not None
        }
        values["device"] = self._device_of(stored)
        if "mask" in values:
            values["mask"] = self._tensor(_get(stored, "mask", Tensor), full_last_dim=True)
        if "scalar" in kind._fields:
            values["scalar"] = not shape
        if kind is kinds.Bounded:
            for end in ("low", "high"):
                values[end] = self._tensor(_get(state.get("space"), f"_{end}", Tensor))
        elif kind is kinds.Categorical:
            values["n"] = _count(state.get("space"))
        elif kind is kinds.MultiCategorical:
            values["nvec"] = self._tensor(_get(stored, "nvec", Tensor))
        elif kind is kinds.MultiOneHot:
            values["nvec"] = list(map(_count, _get(state.get("space"), "boxes", list)))
        elif kind is kinds.NonTensor:
            values["example_data"] = self._resolve(values.get("example_data"))
            values.setdefault("feature_dims", 0 if values.get("batched") is True else len(shape))
        return values

    def _device_of(self, stored: StandIn) -> Any:
        return self._device or stored.state.get("_device", stored.state.get("device"))

    def _tensor(self, x: Tensor, full_last_dim: bool = False) -> Tensor:
        """Move a tensor to the CPU, and charge the budget for the copy that a spec will make."""
        if x.is_meta:
            raise LoadError("its tensors were on the meta device, and so have no values")
        # A spec stores an expanded dim, whose stride is 0, only once.
        copied = [n if stride else min(n, 1) for n, stride in zip(x.shape, x.stride(), strict=True)]
        if full_last_dim:
            copied[-1:] = x.shape[-1:]
        self._spend(math.prod(copied))
        return x.to(HOST)

    def _spend(self, cost: int) -> None:
        self._budget -= cost
        if self._budget < 0:
            raise LoadError("its specs stand for far more data than the file has")


def _get(stored: Any, name: str, expected_type: Any) -> Any:
    """An attribute of a pickled object, checked for its type."""
    value = None
    if isinstance(stored, StandIn) and isinstance(stored.state, dict):
        value = stored.state.get(name)
    if not isinstance(value, expected_type):
        cause = f"TorchRL 0.4 to 0.15 would not have saved {brief(value)} here"
        raise LoadError(cause, field=name.lstrip("_"))
    return value


def _count(box: Any) -> int:
    return as_int(_get(box, "n", object))
