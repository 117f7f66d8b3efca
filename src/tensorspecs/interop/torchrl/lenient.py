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
from tensorspecs.core.errors import SpecError, dotted, printable, refuse_any
from tensorspecs.core.leaf import Leaf
from tensorspecs.core.overrides import has_new_rules, has_overridden
from tensorspecs.core.spec import TensorSpec
from tensorspecs.kinds import Bounded, Categorical, MultiCategorical, MultiOneHot, NonTensor, OneHot

_WRAPPERS = ("jumanji", "lbforaging", "meltingpot", "pettingzoo", "smacv2")
_PROJECTING = (
    *("tensordict_module.common", "tensordict_module.exploration"),
    *("planners.common", "planners.cem", "planners.mppi"),
)
#: TorchRL's modules, each with the names that it uses only as methods of specs.
CALLERS: dict[str, tuple[str, ...]] = {
    "torchrl.envs.gym_like": ("encode", "to_numpy"),
    **{f"torchrl.envs.libs.{name}": ("encode", "to_numpy") for name in _WRAPPERS},
    **{f"torchrl.modules.{name}": ("project",) for name in _PROJECTING},
}

#: For each environment, the keys about which it has warned.
_WARNED: "weakref.WeakKeyDictionary[Any, set[str]]" = weakref.WeakKeyDictionary()


def redirect(code: CodeType, methods: tuple[str, ...]) -> CodeType:
    """The code of a module, with each `x.method` in it turned into `x._lenient_method`.

    The calls lie deep inside long functions that differ from release to release, and a method
    cannot ask who calls it under `torch.compile`.
    """
    names = tuple(f"_lenient_{name}" if name in methods else name for name in code.co_names)
    constants = tuple(
        redirect(constant, methods) if isinstance(constant, CodeType) else constant
        for constant in code.co_consts
    )
    return code.replace(co_names=names, co_consts=constants)


def add_methods() -> None:
    """Give all specs the methods that redirected code calls."""
    for method in (encode, to_numpy, project):
        setattr(TensorSpec, f"_lenient_{method.__name__}", method)


def encode(spec: Any, val: Any, *, ignore_device: bool = False) -> Any:
    """As `spec.encode`, but data that does not fit is cast and reshaped, with one warning."""
    if _is_plain_composite(spec, "encode") and spec.data_cls is None and nested.is_tree(val):
        entries = {
            name: encode(spec[name], data, ignore_device=ignore_device)
            for name, data in nested.nest(val).items()
        }
        return nested.tensordict(entries, spec.shape, None)
    is_ready = isinstance(val, Tensor) and isinstance(spec, Leaf) and not isinstance(spec, OneHot)
    try:
        x = spec.encode(val, ignore_device=ignore_device)
    except SpecError as error:
        if has_overridden(spec, "encode") or not isinstance(spec, Leaf):
            raise
        try:
            x = val if is_ready else _coerce(spec, val, ignore_device)
        except (ValueError, TypeError, RuntimeError):
            raise error from None
        _warn_once(spec, error)
    if is_ready and not has_overridden(spec, "encode"):
        return val
    return x


def _coerce(spec: Leaf, val: Any, ignore_device: bool) -> Any:
    if not isinstance(val, Tensor | int | float):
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
    """The environment whose method is running, and the agent at which it is, if it has agents."""
    from torchrl.envs import EnvBase

    frame = inspect.currentframe()
    while frame is not None:
        if isinstance(frame.f_locals.get("self"), EnvBase):
            return frame.f_locals["self"], frame.f_locals.get("agent")
        frame = frame.f_back
    return None, None


def _key_of(spec: TensorSpec, output_spec: Any) -> str | None:
    for (_, *key), entry in output_spec.items(True, True):  # such as "full_reward_spec", "reward"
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
    is_category = isinstance(spec, Categorical) and not isinstance(spec, MultiCategorical)
    is_custom = has_new_rules(spec) or has_overridden(spec, "project", "_project")
    if not is_custom and val.is_floating_point():
        if isinstance(spec, Bounded):
            return _clamp(spec, val.to(torch.promote_types(val.dtype, spec.dtype)))
        if is_category and spec._support_on(val.device).mask is None:
            return _clamp(spec, val.round())

    projected = spec.project(val)
    if is_category and not is_custom:
        projected = projected.to(val.dtype)
    if not val.is_floating_point():
        return projected
    if projected.is_floating_point():
        return projected.masked_fill(val.isnan(), torch.nan)
    refuse_any(val.isnan(), "the element{} to be projected is NaN, which is near no category")
    return projected


def _clamp(spec: Leaf, x: Tensor) -> Tensor:
    box: Any = spec._support_on(x.device).envelope()
    return x.clamp_min(box.low).clamp_max(box.high)


def _is_plain_composite(spec: TensorSpec, method: str) -> bool:
    is_dense = isinstance(spec, Composite) and not isinstance(spec, StackedComposite)
    return is_dense and not has_overridden(spec, method)
