"""A spec from the attributes that TorchRL 0.4 to 0.15 pickles, and those attributes from a spec.

TorchRL pickles each spec's `__dict__`, so this file knows its private attributes. The tests hold
files of every release, and exchange files with the installed release.
"""

from typing import Any

import torch
from torch import Tensor

from tensorspecs import containers, kinds
from tensorspecs.containers import Choice, Composite, Stacked, StackedComposite
from tensorspecs.core.devices import HOST
from tensorspecs.core.dtypes import RANGES
from tensorspecs.core.errors import SpecError
from tensorspecs.core.pickling import relocated
from tensorspecs.core.shapes import as_int, concrete
from tensorspecs.core.spec import TensorSpec
from tensorspecs.interop.torchrl.convert import as_choice, shared_kind

#: Our fields that are copied as they are, and TorchRL's attribute for each. Old releases lack some.
_COPIED = {
    "shape": "shape",
    "dtype": "dtype",
    "provisional_n": "_provisional_n",
    "remove_singleton": "remove_singleton",
    "use_register": "use_register",
    "example_data": "example_data",
    "batched": "batched",
    "feature_dims": "feature_dims",
}
#: All attributes that TorchRL gives its specs. Any other was added by a user or a subclass.
KNOWN = frozenset(
    [
        *_COPIED.values(),
        *("space", "domain", "device", "_device", "mask", "nvec", "_choices"),
        *("_specs", "_shape", "dim", "data_cls", "step_mdp_static", "_td_dim_names"),
        *("_locked", "_is_locked", "_lock_recurse", "__lock_parents_weakrefs"),
        *("encode", "_encode", "_encode_memo_dict", "_bounds_cache"),
    ]
)


class Reader:
    """Builds validated specs from attributes whose inner specs and boxes are unpickled already.

    A reader of untrusted files overrides the methods that take one part of the attributes.
    """

    def read(self, kind: type[TensorSpec], state: Any) -> TensorSpec:
        """The spec of a kind that both libraries have, from TorchRL's attributes."""
        if kind is Composite:
            return self._composite(state)
        if kind is Choice:
            choices = enumerate(self._get(state, "_choices", list))
            spec = Choice([self.choice(position, choice) for position, choice in choices])
            return spec.to(self.device_of(state))
        if kind in (Stacked, StackedComposite):
            stacked = enumerate(self._get(state, "_specs", list))
            members = [self.child(position, member) for position, member in stacked]
            fields = {"members": members, "dim": self._get(state, "dim", int)}
            if kind is StackedComposite:
                fields["locked"] = _is_locked(state)
            return kind._from_state(fields)
        return kind._from_state(self._leaf(kind, state))

    def child(self, key: object, stored: Any) -> Any:
        """The spec of an entry or a member."""
        return stored

    def choice(self, position: int, stored: Any) -> Any:
        """The spec or the non-tensor data of a choice."""
        return stored

    def payload(self, stored: Any) -> Any:
        """The example data of a NonTensor."""
        return stored

    def attributes_of(self, box: Any) -> Any:
        """The attributes of a spec's `space`."""
        return getattr(box, "__dict__", None)

    def tensor(self, x: Tensor, full_last_dim: bool = False) -> Tensor:
        """Bounds, counts or a mask on the CPU. A spec stores the last dim of a mask in full."""
        if x.is_meta:
            raise SpecError("its tensors were on the meta device, and so have no values")
        return x.to(HOST)

    def device_of(self, state: dict[str, Any]) -> Any:
        """The device that the spec gets."""
        device = stored_device(state)
        return None if device is None else relocated(str(device))

    def refusal(self, name: str, value: object) -> Exception:
        """The error for an attribute of the wrong type."""
        return SpecError(f"TorchRL 0.4 to 0.15 would not have saved {value!r:.60} as its {name}")

    def _get(self, state: Any, name: str, expected_type: Any) -> Any:
        value = state.get(name) if isinstance(state, dict) else None
        if not isinstance(value, expected_type):
            raise self.refusal(name.lstrip("_"), value)
        return value

    def _count(self, box: Any) -> int:
        return as_int(self._get(self.attributes_of(box), "n", object))

    def _composite(self, state: Any) -> TensorSpec:
        entries = {
            name: None if entry is None else self.child(name, entry)
            for name, entry in self._get(state, "_specs", dict).items()
        }
        spec = containers.Composite(
            entries,
            shape=self._get(state, "_shape", tuple),
            device=self.device_of(state),
            data_cls=state.get("data_cls"),
            step_mdp_static=state.get("step_mdp_static", False),
            names=state.get("_td_dim_names"),
        )
        if _is_locked(state):
            return Composite._from_state(spec._state() | {"locked": True})
        return spec

    def _leaf(self, kind: type[TensorSpec], state: Any) -> dict[str, Any]:
        shape, space = self._get(state, "shape", tuple), state.get("space")
        fields = {
            ours: state[theirs]
            for ours, theirs in _COPIED.items()
            if ours in kind._fields and state.get(theirs) is not None
        }
        fields["device"] = self.device_of(state)
        if "mask" in kind._fields and state.get("mask") is not None:
            fields["mask"] = self.tensor(self._get(state, "mask", Tensor), full_last_dim=True)
        if "scalar" in kind._fields:
            fields["scalar"] = not shape
        if kind is kinds.Bounded:
            for end in ("low", "high"):
                fields[end] = self.tensor(self._get(self.attributes_of(space), f"_{end}", Tensor))
        elif kind is kinds.Categorical:
            fields["n"] = self._count(space)
        elif kind is kinds.MultiCategorical:
            fields["nvec"] = self.tensor(self._get(state, "nvec", Tensor))
        elif kind is kinds.MultiOneHot:
            boxes = self._get(self.attributes_of(space), "boxes", list)
            fields["nvec"] = [self._count(box) for box in boxes]
        elif kind is kinds.NonTensor:
            fields["example_data"] = self.payload(fields.get("example_data"))
            fields.setdefault("feature_dims", 0 if fields.get("batched") is True else len(shape))
        return fields


def stored_device(state: dict[str, Any]) -> Any:
    """The device among TorchRL's attributes, which name it in two ways."""
    return state.get("_device", state.get("device"))


def _is_locked(state: dict[str, Any]) -> bool:
    return state.get("_is_locked") is True or state.get("_locked") is True


def attributes_for_torchrl(spec: Any) -> dict[str, Any]:
    """The attributes that TorchRL's spec of the same meaning has, but for its `encode`.

    Raises:
        SpecError: If TorchRL cannot express the spec itself. Inner specs are left as they are.
    """
    kind, fields = shared_kind(spec), spec._state()
    if kind is Stacked:
        return {"_specs": list(spec.members), "dim": spec.dim}
    if kind is StackedComposite:
        return {"_specs": list(spec.members), "dim": spec.dim, "_is_locked": spec.locked}
    state: dict[str, Any] = {"_device": spec.device, "_encode_memo_dict": {}}
    if kind is Composite:
        return state | {
            "_shape": spec.shape,
            "_specs": dict(spec.items()),
            "_td_dim_names": spec.names if any(spec.names) else None,
            "_is_locked": spec.locked,
            "data_cls": spec.data_cls,
            "step_mdp_static": spec.step_mdp_static,
        }
    if kind is Choice:
        choices = [as_choice(choice, lambda inner: inner) for choice in spec.choices]
        common = {"shape": spec.shape, "dtype": spec.dtype, "space": None, "domain": None}
        return state | common | {"_choices": choices}

    state |= {theirs: fields[ours] for ours, theirs in _COPIED.items() if ours in fields}
    state["domain"] = spec.domain
    if kind in (kinds.Bounded, kinds.Unbounded):
        state["space"] = _box_on_host(spec)
    else:
        state["space"] = spec.space
    if "mask" in fields:
        # TorchRL's discrete kinds hold their device as a plain attribute.
        state["device"] = state.pop("_device")
        state["mask"] = spec.clone().mask
    if kind is kinds.Binary:
        state["_provisional_n"] = None
    elif kind is kinds.MultiCategorical:
        state["nvec"] = spec.to(HOST, copy=True).nvec
    elif kind is kinds.MultiOneHot:
        state["nvec"] = list(spec.nvec)
    return state


def _box_on_host(spec: Any) -> kinds.ContinuousBox:
    """The full-size bounds, labelled with the spec's device. TorchRL moves them when it reads."""
    if isinstance(spec, kinds.Bounded):
        host = spec.to(HOST, copy=True)
        low, high = host.low, host.high
    else:
        shape, dtype = concrete(spec.shape), spec.dtype
        low, high = (torch.full(shape, end, dtype=dtype, device=HOST) for end in RANGES[dtype])
    box = kinds.ContinuousBox(low, high)
    box.device = spec.device
    return box
