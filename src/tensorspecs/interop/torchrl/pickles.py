"""Under the switch: opening TorchRL's pickles, and writing them for all that it can express."""

# ruff: noqa: SLF001

import copyreg
import pickle
import pkgutil
from multiprocessing.reduction import ForkingPickler
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from tensorspecs import kinds
from tensorspecs.containers import Choice, Composite, Stacked, StackedComposite
from tensorspecs.core import pickling
from tensorspecs.core.devices import HOST
from tensorspecs.core.errors import SpecError, map_entries
from tensorspecs.core.overrides import is_ours
from tensorspecs.core.shapes import concrete
from tensorspecs.core.spec import TensorSpec
from tensorspecs.interop.torchrl.attributes import (
    COPIED,
    FURTHER_FIELDS,
    OUR_FIELDS,
    Reader,
    added_attributes,
    with_added,
)
from tensorspecs.interop.torchrl.convert import MODULE, kind_in_torchrl, shared_kind, torchrl_choice
from tensorspecs.interop.torchrl.sharing import share_mask, shared_tensors

Reduction = tuple[Any, ...]

# Opening


def _load_spec(blank: TensorSpec, state: Any) -> None:
    kind = kind_in_torchrl(type(blank))
    try:
        if kind is None:
            raise SpecError("it is none of TorchRL's kinds")
        with_added(Reader().read(kind, state), added_attributes(kind, state), blank)
    except (ValueError, TypeError) as error:
        raise SpecError(f"cannot restore TorchRL's {type(blank).__name__}: {error}") from error
    if "mask" in kind._fields:
        share_mask(blank, state.get("mask"))


def _load_bounds(blank: kinds.ContinuousBox, state: dict[str, Any]) -> None:
    if "_low" in state:  # TorchRL's box, which may store one row for a whole batch
        batch = state.get("_batch_size") or ()
        low, high = (end.expand((*batch, *end.shape)) for end in (state["_low"], state["_high"]))
        owner = SimpleNamespace(low=low, high=high, device=low.device)
        vars(blank).update(_owner=owner, _low=low, _high=high)
    else:
        vars(blank).update(state)


def _load_count(blank: kinds.CategoricalBox, state: dict[str, Any]) -> None:
    vars(blank).update({"register": {}} | state)


# Writing


class _Deferred:
    """Unpickles as the result of a call."""

    def __init__(self, *reduction: Any) -> None:
        self.reduction = reduction

    def __reduce__(self) -> Reduction:
        return self.reduction


class _Temporary:
    """Pickles as a tensor that was made for this pickle.

    A worker would get it through shared memory, which is gone by the time that a spawned one looks.
    """

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.tensor.__reduce_ex__(protocol)


ForkingPickler.register(_Temporary, lambda given: (pickle.loads, (pickle.dumps(given.tensor),)))


def _instance_of(cls: type, state: dict[str, Any]) -> Reduction:
    """The reduction of an instance. A class of ours goes by its name in TorchRL's module."""
    named: Any = cls
    if is_ours(cls):
        named = _Deferred(pkgutil.resolve_name, (f"{MODULE}:{cls.__name__}",))
    return copyreg._reconstructor, (named, object, None), state  # type: ignore[attr-defined]


def _reduce_spec(spec: TensorSpec) -> Reduction:
    try:
        _require_expressible(spec)
    except SpecError:
        return _reduce_as_ours(spec)
    return _reduce_as_torchrls(spec)


def _reduce_or_refuse(spec: TensorSpec) -> Reduction:
    try:
        _require_expressible(spec)
    except SpecError as error:
        raise SpecError(f"{error}, so this spec has no portable pickle; use ts.save") from None
    return _reduce_as_torchrls(spec)


def refuse_what_torchrl_lacks() -> None:
    """Make it an error to pickle a spec that TorchRL cannot express."""
    TensorSpec.__reduce__ = _reduce_or_refuse  # type: ignore[method-assign, assignment]


def _require_expressible(spec: TensorSpec) -> None:
    """Raise, with its key, for a spec at any depth that TorchRL cannot express."""
    kind = shared_kind(spec)
    if kind is Composite:
        map_entries(spec._entries(), lambda _, entry: _require_expressible(entry))
    elif isinstance(spec, Choice):
        for choice in spec.choices:
            torchrl_choice(choice, _require_expressible)
    else:
        for member in spec._children():
            _require_expressible(member)


def _reduce_as_ours(spec: TensorSpec) -> Reduction:
    """Our own pickle of the spec and of all inside it, which opens without TorchRL."""
    inside = spec._map_children(lambda child: _Deferred(*_reduce_as_ours(child)))
    restore, (version, kind, fields, extras) = pickling.reduce(spec)
    children = {field.name: vars(inside)[field.slot] for field in spec._child_fields}
    return restore, (version, kind, fields | children, extras)


def _reduce_as_torchrls(spec: TensorSpec) -> Reduction:
    spec._up_to_date()._validate()  # refuse now what could not be loaded later
    state = _attributes_for_torchrl(spec)
    if not isinstance(spec, (Stacked, StackedComposite)):
        state["encode"] = _Deferred(getattr, (spec, "_encode_eager"))
    known = shared_kind(spec)._fields.keys() - set(OUR_FIELDS)
    further = {
        name: value
        for name, value in spec._state().items()
        if name not in known and not spec._fields[name].is_default(value)
    }
    if further:
        state[FURTHER_FIELDS] = further
    return _instance_of(type(spec), state | spec._extras())


def _attributes_for_torchrl(spec: Any) -> dict[str, Any]:
    """The attributes that TorchRL's spec of the same meaning has, but for its `encode`."""
    kind, fields = shared_kind(spec), spec._state()
    if kind is Stacked:
        return {"_specs": list(spec.members), "dim": spec.dim}
    if kind is StackedComposite:
        return {"_specs": list(spec.members), "dim": spec.dim, "_is_locked": spec.locked}
    state: dict[str, Any] = {"_device": spec.device, "_encode_memo_dict": {}}
    if kind is Composite:
        for entry in spec.values():
            if isinstance(entry, kinds.Bounded):
                vars(entry)["_batch_size"] = spec.shape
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
        state["space"] = _bounds_for_torchrl(spec)
    else:
        state["space"] = spec.space
    if "mask" in fields:
        # TorchRL's discrete kinds hold their device as a plain attribute.
        state["device"] = state.pop("_device")
        state["mask"] = _mask_for_torchrl(spec)
    if kind is kinds.Binary:
        state["_provisional_n"] = None
    elif kind is kinds.MultiCategorical:
        state["nvec"] = _Temporary(spec._param("nvec", HOST).clone().expand(concrete(spec.shape)))
    elif kind is kinds.MultiOneHot:
        state["nvec"] = list(spec.nvec)
    return state


def _mask_for_torchrl(spec: Any) -> Any:
    """A view at full shape, of the user's own tensor if the spec shares that."""
    if "mask" in shared_tensors(spec) or spec._state()["mask"] is None:
        return spec.mask
    device = spec.device
    if device.index is not None and device.index >= torch.get_device_module(device).device_count():
        device = HOST  # the spec's is only a label on this machine
    mask = spec._param("mask", device).clone()
    return _Temporary(mask.expand(*concrete(spec._mask_shape)[:-1], -1))


def _bounds_for_torchrl(spec: Any) -> _Deferred:
    """The box, on the CPU but labelled with the spec's device. TorchRL moves it when it reads.

    Like TorchRL's, it has just one row if that serves all the rows of the spec's Composite.
    """
    shape = concrete(spec.shape)
    low, high = (end.to(spec.dtype) for end in spec._host_bounds())
    batch = vars(spec).pop("_batch_size", ())
    varies_by_row = max(low.ndim, high.ndim) > spec.ndim - len(batch)
    if varies_by_row or batch != shape[: len(batch)]:
        batch = ()
    low, high = (end.expand(shape[len(batch) :]) for end in (low, high))
    if isinstance(spec, kinds.Bounded):  # whose elements a user may write to
        low, high = low.clone(), high.clone()
    state: dict[str, Any] = {"_low": _Temporary(low), "_high": _Temporary(high)}
    state |= {"device": spec.device, "_batch_size": batch or None}
    return _Deferred(*_instance_of(kinds.ContinuousBox, state))


def _reduce_box(box: Any) -> Reduction:
    state = {name: value for name, value in vars(box).items() if name != "register" or value}
    if isinstance(box, kinds.ContinuousBox):
        state = {"_low": box.low, "_high": box.high, "device": box.device, "_batch_size": None}
    return _instance_of(type(box), state)


# TorchRL's specs hold one of two methods as their `encode`, which a pickle looks up by name.
_ENCODE = property(lambda spec: spec.encode)

ATTRIBUTES: dict[type, dict[str, Any]] = {
    TensorSpec: {
        "__reduce__": _reduce_spec,
        "__setstate__": _load_spec,
        "_encode_eager": _ENCODE,
        "_encode_memo": _ENCODE,
    },
    kinds.Bounded: {"_transient": (*kinds.Bounded._transient, "_batch_size")},
    kinds.Box: {"__reduce__": _reduce_box, "__copy__": lambda box: box.clone()},
    kinds.ContinuousBox: {"__setstate__": _load_bounds},
    kinds.CategoricalBox: {"__setstate__": _load_count},
}
