"""Specs from the stand-ins of TorchRL's classes, at a cost that the size of the file bounds."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tensorspecs import containers, kinds
from tensorspecs.core.pickling import fill
from tensorspecs.core.spec import TensorSpec
from tensorspecs.files.checkpoints.stand_ins import StandIn, stand_in
from tensorspecs.files.errors import MAX_BYTES, LoadError, brief, check_depth, located
from tensorspecs.interop.torchrl.attributes import (
    FURTHER_FIELDS,
    OUR_FIELDS,
    Reader,
    added_attributes,
    stored_device,
)
from tensorspecs.interop.torchrl.convert import MODULE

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
    f"{MODULE}.{name}": kind
    for kind, others in _OTHER_NAMES.items()
    for name in (kind.__name__, *others.split())
}
_BOXES = ("ContinuousBox", "CategoricalBox", "DiscreteBox", "BinaryBox", "BoxList")
_CLASSES = [stand_in(name) for name in (*KINDS, *[f"{MODULE}.{box}" for box in _BOXES])]


def _resolve_name(name: Any) -> Any:
    """The stand-in for a class of TorchRL's, which the switch names in this way."""
    for cls, dotted in _CLASSES:
        if isinstance(name, str) and dotted == name.replace(":", "."):
            return cls
    raise LoadError(f"it asks for {brief(name)}, which is none of TorchRL's specs")


def _new_instance(cls: Any, base: object, state: object) -> StandIn:
    if not (isinstance(cls, type) and issubclass(cls, StandIn)):
        raise LoadError(f"it builds {brief(cls)}, which is none of TorchRL's specs")
    return cls()


#: `getattr` is there for the bound method that every spec since 0.8 keeps as `encode`.
STAND_INS = [
    *_CLASSES,
    stand_in("builtins.getattr"),
    stand_in("builtins.object"),
    (_resolve_name, "pkgutil.resolve_name"),
    (_new_instance, "copyreg._reconstructor"),
]

#: What one spec takes from the budget, in which one element of a tensor costs 1.
_SPEC_COST = 128


class Converter(Reader):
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
        self._depth = 0
        #: By id, each stand-in with its spec and its cost.
        self._memo: dict[int, tuple[StandIn, TensorSpec, int]] = {}

    def spec(self, stored: Any) -> Any:
        """The spec for a stand-in."""
        if not (isinstance(stored, StandIn) and stored.name in KINDS):
            raise LoadError(f"expected one of TorchRL's specs, got {brief(stored)}")
        check_depth(self._depth)
        if id(stored) in self._memo:
            _, spec, cost = self._memo[id(stored)]
            self._spend(cost)
            return spec
        budget_before = self._budget
        self._spend(_SPEC_COST)
        self._depth += 1
        try:
            spec = self.read(KINDS[stored.name], stored.state)
        finally:
            self._depth -= 1
        self._memo[id(stored)] = stored, spec, budget_before - self._budget
        return spec

    def read(self, kind: type[TensorSpec], state: Any) -> TensorSpec:
        """Also restore added attributes, and the fields that only tensorspecs has."""
        spec = super().read(kind, state)
        added = added_attributes(kind, state)
        if not added:
            return spec
        further = self._get(added, FURTHER_FIELDS, dict) if FURTHER_FIELDS in added else {}
        fields = spec._state() | {name: further[name] for name in OUR_FIELDS if name in further}
        extras = {name: self._resolve(x) for name, x in added.items() if name != FURTHER_FIELDS}
        return fill(object.__new__(kind), fields, extras)

    def child(self, key: object, stored: Any) -> Any:
        try:
            return self.spec(stored)
        except Exception as error:
            raise located(error, str(key)) from error.__cause__

    def choice(self, position: int, stored: Any) -> Any:
        if isinstance(stored, StandIn):
            return self.child(position, stored)
        return self._resolve(stored)

    def payload(self, stored: Any) -> Any:
        return self._resolve(stored)

    def attributes_of(self, box: Any) -> Any:
        return box.state if isinstance(box, StandIn) else None

    def device_of(self, state: dict[str, Any]) -> Any:
        return self._device or stored_device(state)

    def refusal(self, name: str, value: object) -> Exception:
        cause = f"TorchRL 0.4 to 0.15 would not have saved {brief(value)} here"
        return LoadError(cause, field=name)

    def tensor(self, x: Tensor, full_last_dim: bool = False) -> Tensor:
        """Also charge the budget for the copy that a spec will make."""
        # A spec stores an expanded dim, whose stride is 0, only once.
        copied = [n if stride else min(n, 1) for n, stride in zip(x.shape, x.stride(), strict=True)]
        if full_last_dim:
            copied[-1:] = x.shape[-1:]
        self._spend(math.prod(copied))
        return super().tensor(x)

    def _spend(self, cost: int) -> None:
        self._budget -= cost
        if self._budget < 0:
            raise LoadError("its specs stand for far more data than the file has")
