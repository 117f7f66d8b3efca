"""Specs to and from TorchRL's own classes, and distributions in the form that it scores."""

import contextlib
from collections.abc import Callable
from copy import deepcopy
from typing import TYPE_CHECKING, Any

from tensorspecs import kinds
from tensorspecs.containers import Choice, Composite, Stacked, StackedComposite
from tensorspecs.containers.dependent import has_functions
from tensorspecs.core.errors import SpecError, map_entries
from tensorspecs.core.leaf import Leaf
from tensorspecs.core.nested import join
from tensorspecs.core.optional import require
from tensorspecs.core.overrides import has_new_rules
from tensorspecs.core.printing import kind_of
from tensorspecs.core.spec import TensorSpec
from tensorspecs.interop.forms import refuse_overrides
from tensorspecs.interop.torchrl.attributes import added_attributes, with_added
from tensorspecs.kinds import Binary, Categorical, MultiCategorical, MultiOneHot, OneHot
from tensorspecs.kinds.non_tensor import Constant
from tensorspecs.policy import distribution

if TYPE_CHECKING:
    import torchrl.data

#: The module in which TorchRL defines its specs.
MODULE = "torchrl.data.tensor_specs"

_CONTAINERS = (StackedComposite, Composite, Stacked, Choice)
_DISCRETE = (MultiOneHot, OneHot, MultiCategorical, Binary, Categorical)
#: The kinds that both libraries have, each before any that it counts as an instance of.
KINDS: Any = (*_CONTAINERS, *_DISCRETE, kinds.NonTensor, kinds.Bounded, kinds.Unbounded)

#: The methods about values, which a subclass in either library may have written.
_METHODS = ("rand", "sample", "zero", "one", "project", "_project", "encode", "to_numpy")
_THEIR_METHODS = (*_METHODS, "is_in", "contains", "assert_is_in", "_encode_eager")
_OUR_METHODS = (*_METHODS, "_rand")


def from_torchrl(spec: object) -> TensorSpec:
    """Convert one of TorchRL's specs.

    Args:
        spec: An instance of one of TorchRL's spec classes, or of a subclass. Under the switch it is
            a spec of this library already, and is returned as it is.

    Returns:
        A spec with the same values, masks, names, dynamic dims, locks, device and added attributes.

    Raises:
        SpecError: If it is none of TorchRL's kinds, has learned bounds, or is of a subclass that
            overrides a method about values. The message names the key.

    Example:
        >>> import torchrl.data
        >>> from_torchrl(torchrl.data.Bounded(-1, 1, (2,)))
        Bounded(low=-1, high=1, shape=(2,), dtype=float32, device=cpu)
    """
    if isinstance(spec, TensorSpec):
        return spec
    theirs = require(MODULE, "torchrl")
    for kind in KINDS:
        if isinstance(spec, getattr(theirs, kind.__name__)):
            way_out = f"derive it from tensorspecs.{kind.__name__} instead"
            refuse_overrides(spec, "torchrl", _THEIR_METHODS, way_out)
            ours, added = _from_kind(spec, kind), added_attributes(kind, vars(spec))
            return with_added(ours, deepcopy(added), ours) if added else ours
    raise SpecError(f"a {type(spec).__name__} is none of TorchRL's kinds of spec")


def _from_kind(spec: Any, kind: type) -> TensorSpec:
    if kind is Choice:
        their_base = require(MODULE, "torchrl").TensorSpec
        choices = list(spec._choices)  # noqa: SLF001 (TorchRL has no public way to read them)
        for position, choice in enumerate(choices):
            if isinstance(choice, their_base):  # any other is non-tensor data
                choices[position] = from_torchrl(choice)
        return Choice(choices)
    ours: TensorSpec = _rebuild(spec, kind, kind, from_torchrl)
    if getattr(spec, "locked", False):
        return ours._from_state(ours._state() | {"locked": True})
    return ours


def to_torchrl(spec: TensorSpec) -> "torchrl.data.TensorSpec":
    """Convert a spec to TorchRL's classes.

    Args:
        spec: The spec. Under the switch it is returned as it is.

    Returns:
        TorchRL's spec with the same values, masks, names, dynamic dims, locks and device.

    Raises:
        SpecError: If TorchRL cannot express it. The message names the key.

    Example:
        >>> theirs = to_torchrl(Categorical(3))
        >>> type(theirs), theirs.n
        (<class 'torchrl.data.tensor_specs.Categorical'>, 3)
    """
    theirs = require(MODULE, "torchrl")
    if not isinstance(spec, TensorSpec):
        cls = type(spec)
        raise SpecError(f"expected a spec of tensorspecs, got a {cls.__module__}.{cls.__name__}")
    if theirs.TensorSpec is TensorSpec:  # the switch is on
        return spec
    kind = shared_kind(spec)
    if has_new_rules(spec):
        raise SpecError(f"the rules of this {kind_of(spec)} would be lost; convert it yourself")
    refuse_overrides(spec, "tensorspecs", _OUR_METHODS, "convert it yourself")
    if isinstance(spec, (Leaf, kinds.NonTensor)):
        spec = spec.clone()  # TorchRL's spec holds on to the very bounds, mask or data it is given
    if isinstance(spec, Choice):
        converted = theirs.Choice([torchrl_choice(choice, to_torchrl) for choice in spec.choices])
    else:
        converted = _rebuild(spec, kind, getattr(theirs, kind.__name__), to_torchrl)
    if getattr(spec, "locked", False):
        converted.lock_(recurse=False)
    own_fields = {name: getattr(spec, name) for name in spec._fields if name not in kind._fields}
    vars(converted).update(deepcopy(own_fields | spec._extras()))
    return converted


def kind_in_torchrl(cls: type) -> Any:
    """The one of `KINDS` from which a class of ours derives, or `None`."""
    return next((kind for kind in KINDS if issubclass(cls, kind)), None)


def shared_kind(spec: TensorSpec) -> Any:
    """The spec's kind among `KINDS`, or an error if TorchRL cannot express it.

    The specs inside a container are not looked at.
    """
    kind = kind_in_torchrl(type(spec))
    if kind is None:
        raise SpecError(f"TorchRL has no way to express a kind like {kind_of(spec)}")
    lacking = _feature_that_torchrl_lacks(spec)
    if lacking is not None:
        raise SpecError(f"TorchRL has no way to express {lacking}")
    return kind


def _feature_that_torchrl_lacks(spec: TensorSpec) -> str | None:
    state = spec._state()
    if "start" in state and not spec._fields["start"].is_default(state["start"]):
        return "categories that do not start at 0"
    if state.get("registered"):
        return "a register that belongs to one spec"
    if state.get("data_cls") is dict:
        return "data_cls=dict"
    if isinstance(spec, MultiCategorical) and spec.scalar:
        return "a MultiCategorical without a dim of groups; use a Categorical"
    is_masked = isinstance(spec, MultiCategorical) and state["mask"] is not None
    if is_masked and getattr(state["nvec"], "ndim", 0) > 1:
        return "a mask for an nvec that differs from row to row"
    if isinstance(spec, Constant):
        return "fixed data outside a Choice"
    return None


def torchrl_choice(spec: TensorSpec, convert: Callable[[TensorSpec], Any]) -> Any:
    """One choice as TorchRL holds it: a converted spec, or for constants the data itself."""
    first: Any = spec
    while isinstance(first, Stacked):
        first = first.members[0]
    if not isinstance(first, Constant):
        return convert(spec)
    if isinstance(spec, Stacked):
        return join([torchrl_choice(member, convert) for member in spec.members], spec.dim)
    return spec.zero()


def _rebuild(spec: Any, kind: type, target: Any, convert: Any) -> Any:
    """Build a spec of one library from the other's, through the interface that they share.

    Args:
        spec: The spec of either library.
        kind: Its kind among `KINDS`.
        target: The other library's class for that kind.
        convert: Converts the specs inside a container.
    """
    if kind in (Stacked, StackedComposite):
        built = target(*map(convert, spec.unbind(spec.stack_dim)), dim=spec.stack_dim)
    elif kind is Composite:
        built = _rebuild_composite(spec, target, convert)
    else:
        arguments = _leaf_arguments(spec, kind)
        built = target(shape=spec.shape, device=spec.device, dtype=spec.dtype, **arguments)
    if kind is Categorical and spec.space.n < 0:
        with contextlib.suppress(RuntimeError):  # there is no provisional n
            built.set_provisional_n(spec.n)
    if getattr(spec, "mask", None) is not None:
        built.update_mask(spec.mask)
    return built


def _rebuild_composite(spec: Any, target: Any, convert: Any) -> Any:
    built = target(
        shape=spec.shape,
        device=spec.device,
        data_cls=spec.data_cls,
        step_mdp_static=spec.step_mdp_static,
        names=spec.names if any(spec.names) else None,
    )
    entries = dict(spec.items())
    converted = map_entries(entries, lambda _, entry: convert(entry))
    for name in entries:  # `converted` lacks the entries that are None
        built.set(name, converted.get(name))
    return built


def _leaf_arguments(spec: Any, kind: type) -> dict[str, Any]:
    """What the constructor of a leaf takes beside the shape, the device and the dtype."""
    if kind is kinds.Bounded:
        if isinstance(spec, kinds.Bounded):
            return {"low": spec.low, "high": spec.high}
        # TorchRL's public bounds visit the spec's device, which this machine may lack.
        low, high = spec.space._low, spec.space._high  # noqa: SLF001
        if low.requires_grad or high.requires_grad:
            raise SpecError("the gradients of learned bounds would be lost; detach them")
        return {"low": low, "high": high}
    if kind is kinds.NonTensor:
        if spec.batched:
            return {"example_data": spec.example_data, "batched": True}
        return {"example_data": spec.example_data, "feature_dims": spec.feature_dims}
    if kind is MultiOneHot:
        return {"nvec": [box.n for box in spec.space], "use_register": spec.use_register}
    if kind is OneHot:
        return {"n": spec.n, "use_register": spec.use_register}
    if kind is MultiCategorical:
        return {"nvec": spec.nvec, "remove_singleton": spec.remove_singleton}
    if kind is Categorical:
        return {"n": spec.space.n}
    return {}


def by_entry(spec: Composite, params: Any, mask: Any = None) -> Any:
    """Make the distribution of a Composite in the form in which TorchRL scores each entry.

    Give it to a `ProbabilisticActor` as its `distribution_class`.

    Args:
        spec: The Composite of the actions.
        params: A network's output, as for `distribution`.
        mask: The masks of the entries, as for `distribution`. None may be a function.

    Returns:
        A `tensordict.nn.CompositeDistribution` with a part for each leaf.

    Raises:
        SpecError: If an entry depends on another, which that class cannot express.

    Example:
        >>> import torch, tensorspecs as ts
        >>> spec = ts.Composite(move=ts.Categorical(4), aim=ts.Bounded(-1, 1, (2,)))
        >>> policy = by_entry(spec, torch.zeros(8, ts.param_dim(spec)))
        >>> policy.sample()["aim"].shape
        torch.Size([8, 2])
    """
    from tensordict import TensorDict
    from tensordict.nn import CompositeDistribution

    if has_functions(mask):
        raise SpecError("by_entry needs independent entries; use distribution for a mask function")
    policy: Any = distribution(spec, params, mask)
    parts = {key: policy[key] for key, entry in spec.items(True, True) if entry is not None}
    return CompositeDistribution.from_distributions(TensorDict({}, policy.batch_shape), parts)
