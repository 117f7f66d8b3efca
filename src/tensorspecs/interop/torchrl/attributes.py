"""A spec from the attributes that TorchRL 0.4 to 0.15 pickles.

TorchRL pickles each spec's `__dict__`, so this file knows its private attributes. The tests hold
files of every release, and exchange files with the installed release.
"""

from typing import Any

from torch import Tensor

from tensorspecs import kinds
from tensorspecs.containers import Choice, Composite, Stacked, StackedComposite
from tensorspecs.core.devices import HOST
from tensorspecs.core.errors import SpecError
from tensorspecs.core.pickling import fill, relocated
from tensorspecs.core.shapes import as_int
from tensorspecs.core.spec import TensorSpec

#: Our fields that are copied as they are, and TorchRL's attribute for each. Old releases lack some.
COPIED = {
    "shape": "shape",
    "dtype": "dtype",
    "provisional_n": "_provisional_n",
    "remove_singleton": "remove_singleton",
    "use_register": "use_register",
    "example_data": "example_data",
    "batched": "batched",
    "feature_dims": "feature_dims",
}
#: The attribute in which our pickles have labels, units and the fields that a subclass declares.
#: TorchRL carries it along and ignores it.
FURTHER_FIELDS = "_further_fields"
#: The fields of built-in kinds that go there.
OUR_FIELDS = ("labels", "units", "n_is_shape", "scalar")
#: The attributes that TorchRL gives its specs, but for those of `_OF_SOME_KINDS`.
_OF_TORCHRL = frozenset(
    [
        *COPIED.values(),
        *("space", "domain", "device", "_device", "_choices"),
        *("_specs", "_shape", "data_cls", "step_mdp_static", "_td_dim_names"),
        *("_locked", "_is_locked", "_lock_recurse", "__lock_parents_weakrefs"),
        *("_is_shared", "_is_memmap"),
        *("encode", "_encode", "_encode_memo_dict", "_bounds_cache"),
    ]
)
#: Names that a user may well give to an attribute of another kind.
_OF_SOME_KINDS = ("mask", "nvec", "dim")


def added_attributes(kind: type[TensorSpec], state: dict[str, Any]) -> dict[str, Any]:
    """The attributes that a user or a subclass has added to one of TorchRL's specs."""
    known = _OF_TORCHRL | {name for name in _OF_SOME_KINDS if name in kind._fields}
    return {name: value for name, value in state.items() if name not in known}


def with_added(spec: TensorSpec, added: dict[str, Any], blank: TensorSpec) -> TensorSpec:
    """Fill a blank instance with a spec's fields and its `added_attributes`."""
    extras = dict(added)
    further = extras.pop(FURTHER_FIELDS, {})
    fields = {name: value for name, value in spec._state().items() if name in blank._fields}
    return fill(blank, fields | further, extras)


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
        return kind._from_state(self._leaf_fields(kind, state))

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
        """Bounds, counts or a mask, on the CPU.

        `full_last_dim` tells an override that the spec will copy the last dim even where it is
        only expanded, as it does for a mask.
        """
        if x.is_meta:
            raise SpecError("its tensors were on the meta device, and so have no values")
        return x.to(HOST)

    def device_of(self, state: dict[str, Any]) -> Any:
        """The device that the spec gets."""
        device = stored_device(state)
        if device is None:
            return None
        return relocated(str(device))

    def refusal(self, name: str, value: object) -> Exception:
        """The error for an attribute of the wrong type."""
        return SpecError(f"TorchRL 0.4 to 0.15 would not have saved {value!r:.60} as its {name}")

    def _get(self, state: Any, name: str, expected_type: Any) -> Any:
        """One attribute, which must have the type."""
        value = state.get(name) if isinstance(state, dict) else None
        if not isinstance(value, expected_type):
            raise self.refusal(name.lstrip("_"), value)
        return value

    def _count(self, box: Any) -> int:
        return as_int(self._get(self.attributes_of(box), "n", object))

    def _composite(self, state: Any) -> TensorSpec:
        entries = dict(self._get(state, "_specs", dict))
        for name, entry in entries.items():
            if entry is not None:
                entries[name] = self.child(name, entry)
        spec = Composite(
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

    def _leaf_fields(self, kind: type[TensorSpec], state: Any) -> dict[str, Any]:
        shape, space = self._get(state, "shape", tuple), state.get("space")
        fields = {
            ours: state[theirs]
            for ours, theirs in COPIED.items()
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
