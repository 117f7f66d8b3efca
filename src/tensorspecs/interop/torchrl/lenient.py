"""What TorchRL's own code gets when it calls `encode`, `to_numpy` or `project` under the switch.

Its results are those of TorchRL's specs, even where they break our laws, so that a program
computes what it did before. The switch sends only the calls in `CALLERS` here.
"""

import inspect
import warnings
import weakref
from types import CodeType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tensorspecs.containers import Composite, StackedComposite
from tensorspecs.core import nested
from tensorspecs.core.arrays import as_array
from tensorspecs.core.dtypes import RANGES
from tensorspecs.core.errors import SpecError, dotted, printable, refuse_any
from tensorspecs.core.leaf import Leaf
from tensorspecs.core.overrides import has_new_rules, has_overridden
from tensorspecs.core.spec import TensorSpec
from tensorspecs.kinds import (
    Bounded,
    Categorical,
    MultiCategorical,
    MultiOneHot,
    NonTensor,
    OneHot,
    Unbounded,
)

_ENVIRONMENT_MODULES = (
    "gym_like",
    "libs.jumanji",
    "libs.lbforaging",
    "libs.meltingpot",
    "libs.pettingzoo",
    "libs.smacv2",
)
_PROJECTING_MODULES = (
    "tensordict_module.common",
    "tensordict_module.exploration",
    "planners.common",
    "planners.cem",
    "planners.mppi",
)
#: TorchRL's modules, each with the names that it uses only as methods of specs.
CALLERS: dict[str, tuple[str, ...]] = {
    **{f"torchrl.envs.{name}": ("encode", "to_numpy") for name in _ENVIRONMENT_MODULES},
    **{f"torchrl.modules.{name}": ("project",) for name in _PROJECTING_MODULES},
}

#: The dtypes that torch can neither clamp nor promote to another integer dtype.
_UNCLAMPED = (torch.bool, torch.uint16, torch.uint32)

#: For each environment, the keys about which it has warned.
_WARNED: "weakref.WeakKeyDictionary[Any, set[str]]" = weakref.WeakKeyDictionary()


def redirect(code: CodeType, methods: tuple[str, ...]) -> CodeType:
    """The code of a module, with each `x.method` in it turned into `x._lenient_method`.

    The calls lie deep inside long functions that differ from release to release, and a method
    cannot ask who calls it under `torch.compile`.
    """
    names = tuple(f"_lenient_{name}" if name in methods else name for name in code.co_names)
    constants = list(code.co_consts)
    for position, constant in enumerate(constants):
        if isinstance(constant, CodeType):  # a function or a class
            constants[position] = redirect(constant, methods)
    return code.replace(co_names=names, co_consts=tuple(constants))


def encode(spec: Any, val: Any, *, ignore_device: bool = False) -> Any:
    """As `spec.encode`, but data that does not fit is cast and reshaped, with one warning."""
    if _is_plain_composite(spec, "encode") and spec.data_cls is None and nested.is_tree(val):
        entries = {
            name: encode(spec[name], data, ignore_device=ignore_device)
            for name, data in nested.nest(val).items()
        }
        return nested.tensordict(entries, spec.shape, None)
    if has_overridden(spec, "encode") or not isinstance(spec, Leaf):
        return spec.encode(val, ignore_device=ignore_device)

    # TorchRL returns a tensor as it is, unless it has to make one-hots of it.
    stays_unchanged = isinstance(val, Tensor) and not isinstance(spec, OneHot)
    try:
        encoded = spec.encode(val, ignore_device=ignore_device)
    except SpecError as error:
        if not stays_unchanged:
            try:
                encoded = _cast_and_reshape(spec, val, ignore_device)
            except (ValueError, TypeError, RuntimeError):
                raise error from None
        _warn_once(spec, error)
    if stays_unchanged:
        return val
    return encoded


def _cast_and_reshape(spec: Leaf, val: Any, ignore_device: bool) -> Any:
    if not isinstance(val, (Tensor, int, float)):
        val = np.array(val)  # a copy, as torch refuses negative strides
    if isinstance(spec, OneHot):
        indices = torch.as_tensor(val).long()
        if isinstance(spec, MultiOneHot):
            indices = indices.reshape(*spec.shape[:-1], -1)
        return spec.encode(indices, ignore_device=ignore_device)
    device = None if ignore_device else spec.device
    return torch.as_tensor(val, dtype=spec.dtype, device=device).reshape(spec.shape)


def _warn_once(spec: TensorSpec, error: SpecError) -> None:
    env, agent = _calling_env()
    if env is None:
        key = "data"
    elif agent is not None:  # each agent's spec is made anew at each step
        key = f"data for {printable(str(agent))}"
    else:
        key = _key_of(spec, env.output_spec) or "data"
    # Outside any environment, each kind warns once.
    warned = _WARNED.setdefault(type(spec) if env is None else env, set())
    if key not in warned:
        warned.add(key)
        cause = str(error).partition("; ")[0]
        warnings.warn(
            f"the environment's {key} does not fit its spec: {cause}. It is accepted as "
            "TorchRL would accept it; correct the environment's space or its data",
            stacklevel=1,
        )


def _calling_env() -> tuple[Any, Any]:
    """The environment whose method is running, and its local variable `agent`, if any."""
    from torchrl.envs import EnvBase

    frame = inspect.currentframe()
    while frame is not None:
        if isinstance(frame.f_locals.get("self"), EnvBase):
            return frame.f_locals["self"], frame.f_locals.get("agent")
        frame = frame.f_back
    return None, None


def _key_of(spec: TensorSpec, output_spec: Any) -> str | None:
    # The first name of each key is that of a group, such as "full_reward_spec".
    for (_, *key), entry in output_spec.items(include_nested=True, leaves_only=True):
        if entry is spec:
            return dotted(tuple(key))
    return None


def to_numpy(spec: Any, val: Any, safe: bool | None = None) -> Any:
    """As `spec.to_numpy`, but always arrays in the tensors' dtypes, and in the value's order."""
    if has_overridden(spec, "to_numpy"):
        return spec.to_numpy(val, safe)
    if safe:
        spec.assert_is_in(val)
    if isinstance(spec, Composite):
        return {name: to_numpy(spec[name], part) for name, part in val.items()}
    if isinstance(spec, NonTensor):
        return val
    if isinstance(spec, OneHot):
        return np.asarray(spec.to_numpy(val))
    if isinstance(val, Tensor) and not val.is_nested:
        return as_array(val)
    return spec.to_numpy(val)


def project(spec: Any, val: Any) -> Any:
    """As `spec.project`, but bounds and categories do not cast, and NaN never becomes legal."""
    if _is_plain_composite(spec, "project"):
        specs = {name: entry for name, entry in spec.items() if entry is not None}
        entries = {name: project(specs[name], nested.require_entry(val, name)) for name in specs}
        return nested.rebind(val, entries)
    if not isinstance(val, Tensor) or val.is_nested:
        return spec.project(val)
    is_custom = has_new_rules(spec) or has_overridden(spec, "project", "_project")
    is_category = isinstance(spec, Categorical) and not isinstance(spec, MultiCategorical)
    if not is_custom and _can_clamp(spec, val):
        if isinstance(spec, Bounded) and _broadcasts_to(spec, val):
            return _clamp(spec, val.to(torch.promote_types(val.dtype, spec.dtype)))
        if is_category and spec._support_on(val.device).mask is None:
            if spec.space.n < 0:  # TorchRL takes any value while the number is unknown
                return val
            return _clamp(spec, val.round())

    if not is_custom and isinstance(spec, Unbounded) and _broadcasts_to(spec, val):
        projected = val.to(spec.dtype)
    elif not is_custom and is_category:
        projected = spec.project(val).to(val.dtype)
    else:
        projected = spec.project(val)
    return _with_nans_of(val, projected)


def _can_clamp(spec: TensorSpec, x: Tensor) -> bool:
    return x.is_floating_point() or (x.dtype not in _UNCLAMPED and spec.dtype not in _UNCLAMPED)


def _broadcasts_to(spec: Leaf, x: Tensor) -> bool:
    """Whether the spec's shape expands to the tensor's, which is all that TorchRL asks."""
    if x.ndim < spec.ndim:
        return False
    sizes = zip(spec.shape, x.shape[x.ndim - spec.ndim :], strict=True)
    return all(size in (1, -1) or size == actual for size, actual in sizes)


def _clamp(spec: Leaf, x: Tensor) -> Tensor:
    """Clamp in the tensor's dtype. NaN stays NaN."""
    box: Any = spec._support_on(x.device).envelope()
    low, high = box.low, box.high
    # Torch refuses an integer bound that the tensor's dtype cannot hold.
    least, greatest = RANGES[x.dtype]
    if isinstance(low, int):
        low = max(low, least)
    if isinstance(high, int):
        high = min(high, greatest)
    return x.clamp_min(low).clamp_max(high)


def _with_nans_of(original: Tensor, projected: Tensor) -> Tensor:
    """Put the original's NaNs back, or raise if the projection's dtype cannot hold them."""
    if not original.is_floating_point():
        return projected
    if projected.is_floating_point():
        return projected.masked_fill(original.isnan(), torch.nan)
    refuse_any(original.isnan(), "the element{} to be projected is NaN, which is near no category")
    return projected


def _is_plain_composite(spec: TensorSpec, method: str) -> bool:
    """Whether the spec is a Composite that is no stack, and has not overridden the method."""
    is_dense = isinstance(spec, Composite) and not isinstance(spec, StackedComposite)
    return is_dense and not has_overridden(spec, method)


#: The methods that redirected code calls.
ATTRIBUTES: dict[type, dict[str, Any]] = {
    TensorSpec: {
        "_lenient_encode": encode,
        "_lenient_to_numpy": to_numpy,
        "_lenient_project": project,
    }
}
