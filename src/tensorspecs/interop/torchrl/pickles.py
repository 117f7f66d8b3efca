"""Under the switch: opening what TorchRL pickled, and pickling as TorchRL does."""

import copyreg
from importlib import import_module
from typing import Any

from tensorspecs import kinds
from tensorspecs.containers import Composite, Stacked, StackedComposite
from tensorspecs.core.errors import SpecError, map_entries
from tensorspecs.core.labels import TEXT_FIELDS
from tensorspecs.core.pickling import fill
from tensorspecs.core.registry import VARIANTS
from tensorspecs.core.spec import TensorSpec
from tensorspecs.interop.torchrl.attributes import KNOWN, Reader, attributes_for_torchrl
from tensorspecs.interop.torchrl.convert import KINDS, MODULE, kind_in_torchrl, shared_kind

_COUNTING_BOXES = (kinds.CategoricalBox, kinds.BinaryBox)
#: An attribute that TorchRL ignores, for labels, units and the fields that a subclass declares.
_FURTHER_FIELDS = "_further_fields"


def accept_torchrl_pickles() -> None:
    """Let `pickle` build our specs from TorchRL's attributes, as it now finds them by its names."""
    # TorchRL's specs hold one of two methods as their `encode`, which a pickle looks up by name.
    encode = property(lambda spec: spec.encode)
    additions: dict[type, dict[str, Any]] = {
        TensorSpec: {"__setstate__": _load_spec, "_encode_eager": encode, "_encode_memo": encode},
        kinds.ContinuousBox: {"__setstate__": _load_bounds},
        kinds.CategoricalBox: {"__setstate__": _load_count},
    }
    for cls, attributes in additions.items():
        for name, value in attributes.items():
            setattr(cls, name, value)


def _load_spec(blank: TensorSpec, state: Any) -> None:
    kind = kind_in_torchrl(type(blank))
    try:
        if kind is None:
            raise SpecError("it is none of TorchRL's kinds")
        fields = Reader().read(kind, state)._state()
        extras = {name: value for name, value in state.items() if name not in KNOWN}
        fields = {name: value for name, value in fields.items() if name not in TEXT_FIELDS}
        fill(blank, fields | extras.pop(_FURTHER_FIELDS, {}), extras)
    except (ValueError, TypeError) as error:
        raise SpecError(f"cannot restore TorchRL's {type(blank).__name__}: {error}") from error


def _load_bounds(blank: kinds.ContinuousBox, state: dict[str, Any]) -> None:
    if "_low" in state:  # TorchRL's box, which may store one row for a whole batch
        batch = state.get("_batch_size") or ()
        low, high = (end.expand((*batch, *end.shape)) for end in (state["_low"], state["_high"]))
        vars(blank).update(vars(kinds.ContinuousBox(low, high)), _low=low, _high=high)
    else:
        vars(blank).update(state)


def _load_count(blank: kinds.CategoricalBox, state: dict[str, Any]) -> None:
    vars(blank).update({"register": {}} | state)


def write_torchrl_pickles() -> None:
    """Make every later pickle of a spec or a box the one that TorchRL would write."""
    TensorSpec.__reduce__ = _reduce_spec  # type: ignore[method-assign, assignment]
    kinds.Box.__reduce__ = _reduce_box  # type: ignore[method-assign, assignment]


def take_torchrl_names() -> None:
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
        state = attributes_for_torchrl(spec)
    except SpecError as error:
        raise SpecError(f"{error}, so this spec has no portable pickle; use ts.save") from None
    if not isinstance(spec, Stacked | StackedComposite):
        state["encode"] = _EncodeMethod(spec)
    shared = shared_kind(spec)._fields.keys() - set(TEXT_FIELDS)
    further = {
        name: value
        for name, value in spec._state().items()
        if name not in shared and not spec._fields[name].is_default(value)
    }
    if further:
        state[_FURTHER_FIELDS] = further
    return _reduction(spec, state | spec._extras())


def _require_expressible(spec: TensorSpec) -> None:
    """Raise before the entries are pickled, as only here can the error name their keys."""
    if shared_kind(spec) is Composite:
        map_entries(spec._entries(), lambda _, entry: _require_expressible(entry))


def _reduce_box(box: Any) -> tuple[Any, ...]:
    if isinstance(box, kinds.ContinuousBox):
        state = {"_low": box.low, "_high": box.high, "device": box.device, "_batch_size": None}
    elif isinstance(box, _COUNTING_BOXES):
        state = {"n": box.n}
    else:
        state = {"boxes": box.boxes}
    return _reduction(box, state)


def _reduction(instance: object, state: dict[str, Any]) -> tuple[Any, ...]:
    import_module(MODULE)  # which renames the classes
    return copyreg.__newobj__, (type(instance),), state  # type: ignore[attr-defined]
