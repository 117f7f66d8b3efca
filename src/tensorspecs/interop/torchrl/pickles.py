"""Under the switch: opening the pickles that TorchRL wrote."""

from typing import Any

from tensorspecs import kinds
from tensorspecs.core.errors import SpecError
from tensorspecs.core.labels import TEXT_FIELDS
from tensorspecs.core.pickling import fill
from tensorspecs.core.spec import TensorSpec
from tensorspecs.interop.torchrl.attributes import Reader, added_attributes
from tensorspecs.interop.torchrl.convert import kind_in_torchrl

#: The attribute in which a portable pickle has labels, units and the fields that a subclass
#: declares. TorchRL carries it along and ignores it.
FURTHER_FIELDS = "_further_fields"

# TorchRL's specs hold one of two methods as their `encode`, which a pickle looks up by name.
_ENCODE = property(lambda spec: spec.encode)


def _load_spec(blank: TensorSpec, state: Any) -> None:
    kind = kind_in_torchrl(type(blank))
    try:
        if kind is None:
            raise SpecError("it is none of TorchRL's kinds")
        fields = Reader().read(kind, state)._state()
        # The reader found no labels or units, and a subclass may use those names for itself.
        fields = {name: value for name, value in fields.items() if name not in TEXT_FIELDS}
        extras = added_attributes(kind, state)
        fields |= extras.pop(FURTHER_FIELDS, {})
        fill(blank, fields, extras)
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


#: What `pickle` needs on our classes, now that it finds them under TorchRL's names.
ATTRIBUTES: dict[type, dict[str, Any]] = {
    TensorSpec: {"__setstate__": _load_spec, "_encode_eager": _ENCODE, "_encode_memo": _ENCODE},
    kinds.ContinuousBox: {"__setstate__": _load_bounds},
    kinds.CategoricalBox: {"__setstate__": _load_count},
}
