"""Specs to and from TorchRL's own classes."""

import contextlib
from collections.abc import Callable
from typing import Any

from tensorspecs import kinds
from tensorspecs.containers import Choice, Composite, Stacked, StackedComposite
from tensorspecs.core.errors import SpecError, map_entries
from tensorspecs.core.leaf import Leaf
from tensorspecs.core.nested import join
from tensorspecs.core.optional import require
from tensorspecs.core.overrides import has_new_rules
from tensorspecs.core.printing import kind_of
from tensorspecs.core.spec import TensorSpec
from tensorspecs.kinds import Binary, Categorical, MultiCategorical, MultiOneHot, OneHot
from tensorspecs.kinds.non_tensor import Constant

MODULE = "torchrl.data.tensor_specs"

# The kinds that both libraries have, each before any that it counts as an instance of.
_CONTAINERS = (StackedComposite, Composite, Stacked, Choice)
_DISCRETE = (MultiOneHot, OneHot, MultiCategorical, Binary, Categorical)
KINDS: Any = (*_CONTAINERS, *_DISCRETE, kinds.NonTensor, kinds.Bounded, kinds.Unbounded)


def from_torchrl(spec: Any) -> TensorSpec:
    """Convert a spec of TorchRL's.

    Args:
        spec: An instance of one of TorchRL's spec classes.

    Returns:
        A spec with the same values, masks, names, dynamic dims, locks and device.

    Raises:
        SpecError: If it is none of TorchRL's kinds.
    """
    if isinstance(spec, TensorSpec):  # as it is when the switch is on
        return spec
    theirs = require(MODULE, "torchrl")
    kind = next((k for k in KINDS if isinstance(spec, getattr(theirs, k.__name__))), None)
    if kind is None:
        raise SpecError(f"a {type(spec).__name__} is none of TorchRL's kinds of spec")
    if kind is Choice:  # TorchRL offers no public way to read the choices
        choices = spec._choices  # noqa: SLF001
        return Choice([from_torchrl(c) if isinstance(c, theirs.TensorSpec) else c for c in choices])
    return _locked_like(spec, _rebuild(spec, kind, kind, from_torchrl))  # type: ignore[no-any-return]


def to_torchrl(spec: TensorSpec) -> Any:
    """Convert a spec to TorchRL's classes.

    Args:
        spec: The spec, which is returned as it is if the switch is on.

    Returns:
        TorchRL's spec with the same values, masks, names, dynamic dims, locks and device.

    Raises:
        SpecError: If TorchRL cannot express it. The message names the key.
    """
    theirs = require(MODULE, "torchrl")
    if theirs.TensorSpec is TensorSpec:  # the switch is on
        return spec
    kind = shared_kind(spec)
    if has_new_rules(spec):
        raise SpecError(f"the rules of this {kind_of(spec)} would be lost; convert it yourself")
    if isinstance(spec, Choice):
        return theirs.Choice([as_choice(choice, to_torchrl) for choice in spec.choices])
    # A leaf keeps the full-size tensors that reading its bounds makes, so read those of a clone.
    source = spec.clone() if isinstance(spec, Leaf) else spec
    return _locked_like(spec, _rebuild(source, kind, getattr(theirs, kind.__name__), to_torchrl))


def kind_in_torchrl(cls: type) -> Any:
    """The kind that both libraries have and that one of our classes is, or else `None`."""
    return next((kind for kind in KINDS if issubclass(cls, kind)), None)


def shared_kind(spec: TensorSpec) -> Any:
    """As `kind_in_torchrl`, but what TorchRL cannot express of the spec itself is an error."""
    kind = kind_in_torchrl(type(spec))
    lacking = f"a kind like {kind_of(spec)}" if kind is None else _inexpressible(spec)
    if lacking:
        raise SpecError(f"TorchRL has no way to express {lacking}")
    return kind


def _locked_like(spec: Any, built: Any) -> Any:
    if getattr(spec, "locked", False):
        if isinstance(built, TensorSpec):
            return built._from_state(built._state() | {"locked": True})
        built.lock_(recurse=False)
    return built


def _inexpressible(spec: TensorSpec) -> str | None:
    """What TorchRL lacks to express a spec of a kind that it has, if anything."""
    state = spec._state()
    if "start" in state and not spec._fields["start"].is_default(state["start"]):
        return "categories that do not start at 0"
    if state.get("registered"):
        return "a register that belongs to one spec"
    if state.get("data_cls") is dict:
        return "data_cls=dict"
    if isinstance(spec, MultiCategorical) and spec.scalar:
        return "a MultiCategorical without a dim of groups; use a Categorical"
    return "fixed data outside a Choice" if isinstance(spec, Constant) else None


def as_choice(spec: TensorSpec, convert: Callable[[TensorSpec], Any]) -> Any:
    """One choice as TorchRL holds it: a converted spec, or for constants the data itself."""
    first: Any = spec
    while isinstance(first, Stacked):
        first = first.members[0]
    if not isinstance(first, Constant):
        return convert(spec)
    if isinstance(spec, Stacked):
        return join([as_choice(member, convert) for member in spec.members], spec.dim)
    return spec.zero()


def _rebuild(spec: Any, kind: type, target: Any, convert: Any) -> Any:
    """A spec of the class `target`, through the public interface that both libraries share."""
    if kind in (Stacked, StackedComposite):
        built = target(*map(convert, spec.unbind(spec.stack_dim)), dim=spec.stack_dim)
    elif kind is Composite:
        built = _composite(spec, target, convert)
    else:
        arguments = _arguments(spec, kind)
        built = target(shape=spec.shape, device=spec.device, dtype=spec.dtype, **arguments)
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
    specs = dict(spec.items())
    converted = map_entries(specs, lambda _, entry: convert(entry))
    for name in specs:
        built.set(name, converted.get(name))
    return built


def _arguments(spec: Any, kind: type) -> dict[str, Any]:
    """What the constructor of a leaf takes beside the shape, the device and the dtype."""
    if kind is kinds.Bounded:
        if isinstance(spec, kinds.Bounded):
            return {"low": spec.low, "high": spec.high}
        # TorchRL's public bounds visit the spec's device, which this machine may lack.
        return {"low": spec.space._low, "high": spec.space._high}  # noqa: SLF001
    if kind is kinds.NonTensor:
        layout = {"batched": True} if spec.batched else {"feature_dims": spec.feature_dims}
        return {"example_data": spec.example_data, **layout}
    if kind is MultiOneHot:
        return {"nvec": [box.n for box in spec.space], "use_register": spec.use_register}
    if kind is OneHot:
        return {"n": spec.n, "use_register": spec.use_register}
    if kind is MultiCategorical:
        return {"nvec": spec.nvec, "remove_singleton": spec.remove_singleton}
    return {"n": spec.space.n} if kind is Categorical else {}
