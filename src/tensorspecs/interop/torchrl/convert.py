"""Specs to and from TorchRL's own classes."""

import contextlib
from typing import Any

from tensorspecs.containers import Choice, Composite, Stacked, StackedComposite
from tensorspecs.core.errors import SpecError, at_key
from tensorspecs.core.extras import require
from tensorspecs.core.printing import kind_of
from tensorspecs.core.spec import TensorSpec
from tensorspecs.core.trees import join
from tensorspecs.kinds import (
    Binary,
    Bounded,
    Categorical,
    MultiCategorical,
    MultiOneHot,
    NonTensor,
    OneHot,
    Unbounded,
)
from tensorspecs.kinds.non_tensor import Constant

#: The kinds that both libraries have, each before any that it counts as an instance of.
_KINDS: tuple[Any, ...] = (
    StackedComposite,
    Composite,
    Stacked,
    Choice,
    NonTensor,
    Bounded,
    Unbounded,
    MultiOneHot,
    OneHot,
    MultiCategorical,
    Binary,
    Categorical,
)


def from_torchrl(spec: Any) -> TensorSpec:
    """The spec for one of TorchRL's, with its masks, names, dynamic dims, locks and device."""
    if isinstance(spec, TensorSpec):  # as it is when the switch is on
        return spec
    theirs = require("torchrl.data.tensor_specs", "torchrl")
    kind = next((k for k in _KINDS if isinstance(spec, getattr(theirs, k.__name__))), None)
    if kind is None:
        raise SpecError(f"a {type(spec).__name__} is none of TorchRL's kinds of spec")
    if kind is Choice:  # TorchRL offers no public way to read the choices
        choices = spec._choices
        return Choice([from_torchrl(c) if isinstance(c, theirs.TensorSpec) else c for c in choices])
    return _locked_like(spec, _rebuild(spec, kind, kind, from_torchrl))  # type: ignore[no-any-return]


def to_torchrl(spec: TensorSpec) -> Any:
    """TorchRL's spec for this one. What TorchRL cannot express is an error that names the key."""
    theirs = require("torchrl.data.tensor_specs", "torchrl")
    if theirs.TensorSpec is TensorSpec:  # the switch is on
        return spec
    kind = next((k for k in _KINDS if isinstance(spec, k)), None)
    lacking = f"a kind like {kind_of(spec)}" if kind is None else _inexpressible(spec)
    if kind is None or lacking:
        raise SpecError(f"TorchRL has no way to express {lacking}")
    if isinstance(spec, Choice):
        return theirs.Choice([_as_choice(choice) for choice in spec.choices])
    source = spec if spec._child_fields else spec.clone()  # reading a leaf's bounds lends them
    return _locked_like(spec, _rebuild(source, kind, getattr(theirs, kind.__name__), to_torchrl))


def _locked_like(spec: Any, built: Any) -> Any:
    if getattr(spec, "locked", False):
        built.lock_(recurse=False)
        if isinstance(built, TensorSpec):
            built._link()
    return built


def _inexpressible(spec: TensorSpec) -> str | None:
    state = spec._state()
    if not all(spec._fields[name].is_default(state[name]) for name in {"start"} & state.keys()):
        return "categories that do not start at 0"
    if state.get("registered"):
        return "a register that belongs to one spec"
    if state.get("data_cls") is dict:
        return "data_cls=dict"
    if isinstance(spec, MultiCategorical) and spec.scalar:
        return "a MultiCategorical without a dim of groups; use a Categorical"
    return "fixed data outside a Choice" if isinstance(spec, Constant) else None


def _as_choice(spec: TensorSpec) -> Any:
    first: Any = spec
    while isinstance(first, Stacked):
        first = first.members[0]
    if not isinstance(first, Constant):
        return to_torchrl(spec)
    return (
        join(list(map(_as_choice, spec.members)), spec.dim)
        if isinstance(spec, Stacked)
        else spec.zero()
    )


def _rebuild(spec: Any, kind: type, target: Any, convert: Any) -> Any:
    """A spec of the class `target`, through the public interface that both libraries share."""
    if kind in (Stacked, StackedComposite):
        built = target(*map(convert, spec.unbind(spec.stack_dim)), dim=spec.stack_dim)
    elif kind is Composite:
        built = _composite(spec, target, convert)
    else:
        built = target(
            shape=spec.shape, device=spec.device, dtype=spec.dtype, **_arguments(spec, kind)
        )
    if kind is Categorical and spec.space.n < 0:
        with contextlib.suppress(RuntimeError):  # there is no provisional n
            built.set_provisional_n(spec.n)
    if getattr(spec, "mask", None) is not None:
        built.update_mask(spec.mask)
    return built


def _composite(spec: Any, target: Any, convert: Any) -> Any:
    names = spec.names if any(spec.names) else None
    options = {"data_cls": spec.data_cls, "step_mdp_static": spec.step_mdp_static, "names": names}
    built = target(shape=spec.shape, device=spec.device, **options)
    for name, entry in spec.items():
        try:
            built.set(name, None if entry is None else convert(entry))
        except SpecError as error:
            raise at_key(name, error) from None
    return built


def _arguments(spec: Any, kind: type) -> dict[str, Any]:
    if kind is Bounded:
        # TorchRL's public bounds visit the spec's device, which this machine may lack.
        ours = isinstance(spec, Bounded)
        low, high = (spec.low, spec.high) if ours else (spec.space._low, spec.space._high)
        return {"low": low, "high": high}
    if kind is NonTensor:
        layout = {"batched": True} if spec.batched else {"feature_dims": spec.feature_dims}
        return {"example_data": spec.example_data, **layout}
    if kind is MultiOneHot:
        return {"nvec": [box.n for box in spec.space], "use_register": spec.use_register}
    if kind is OneHot:
        return {"n": spec.n, "use_register": spec.use_register}
    if kind is MultiCategorical:
        return {"nvec": spec.nvec, "remove_singleton": spec.remove_singleton}
    return {"n": spec.space.n} if kind is Categorical else {}
