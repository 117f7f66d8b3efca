"""Under `install(portable=True)`: pickling specs as TorchRL does, so that it can open them."""

import copyreg
from importlib import import_module
from typing import Any

import torch

from tensorspecs import kinds
from tensorspecs.containers import Choice, Composite, Stacked, StackedComposite
from tensorspecs.core.devices import HOST
from tensorspecs.core.dtypes import RANGES
from tensorspecs.core.errors import SpecError, map_entries
from tensorspecs.core.labels import TEXT_FIELDS
from tensorspecs.core.registry import VARIANTS
from tensorspecs.core.shapes import concrete
from tensorspecs.core.spec import TensorSpec
from tensorspecs.interop.torchrl.attributes import COPIED
from tensorspecs.interop.torchrl.convert import KINDS, MODULE, shared_kind, torchrl_choice
from tensorspecs.interop.torchrl.pickles import FURTHER_FIELDS

_COUNTING_BOXES = (kinds.CategoricalBox, kinds.BinaryBox)


def write_torchrl_pickles() -> None:
    """Make every later pickle of a spec or a box the one that TorchRL would write."""
    TensorSpec.__reduce__ = _reduce_spec  # type: ignore[method-assign, assignment]
    kinds.Box.__reduce__ = _reduce_box  # type: ignore[method-assign, assignment]


def rename_classes() -> None:
    """Give the shared classes TorchRL's module as theirs, which is how a pickle names a class."""
    for cls in (*KINDS, *VARIANTS, *_COUNTING_BOXES, kinds.ContinuousBox, kinds.BoxList):
        cls.__module__ = MODULE


class _EncodeMethod:
    """Unpickles as the bound method that each of TorchRL's specs holds as `encode`."""

    def __init__(self, spec: TensorSpec) -> None:
        self.spec = spec

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.spec, "_encode_eager")


def _reduce_spec(spec: TensorSpec) -> tuple[Any, ...]:
    spec._validate()
    try:
        _require_expressible(spec)
        state = _attributes_for_torchrl(spec)
    except SpecError as error:
        raise SpecError(f"{error}, so this spec has no portable pickle; use ts.save") from None
    if not isinstance(spec, (Stacked, StackedComposite)):
        state["encode"] = _EncodeMethod(spec)
    shared = shared_kind(spec)._fields.keys() - set(TEXT_FIELDS)
    further = {
        name: value
        for name, value in spec._state().items()
        if name not in shared and not spec._fields[name].is_default(value)
    }
    if further:
        state[FURTHER_FIELDS] = further
    return _reduction(spec, state | spec._extras())


def _require_expressible(spec: TensorSpec) -> None:
    """Raise before the entries are pickled, as only here can the error name their keys."""
    if shared_kind(spec) is Composite:
        map_entries(spec._entries(), lambda _, entry: _require_expressible(entry))


def _attributes_for_torchrl(spec: Any) -> dict[str, Any]:
    """The attributes that TorchRL's spec of the same meaning has, but for its `encode`."""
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
        choices = [torchrl_choice(choice, lambda inner: inner) for choice in spec.choices]
        common = {"shape": spec.shape, "dtype": spec.dtype, "space": None, "domain": None}
        return state | common | {"_choices": choices}

    state |= {theirs: fields[ours] for ours, theirs in COPIED.items() if ours in fields}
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


def _reduce_box(box: Any) -> tuple[Any, ...]:
    if isinstance(box, kinds.ContinuousBox):
        state = {"_low": box.low, "_high": box.high, "device": box.device, "_batch_size": None}
    elif isinstance(box, _COUNTING_BOXES):
        state = {"n": box.n}
    else:
        state = {"boxes": box.boxes}
    return _reduction(box, state)


def _reduction(instance: object, state: dict[str, Any]) -> tuple[Any, ...]:
    import_module(MODULE)  # its first import calls `rename_classes`
    return copyreg.__newobj__, (type(instance),), state  # type: ignore[attr-defined]
