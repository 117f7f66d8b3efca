"""Under the switch: what is added to TorchRL's environments and modules.

They copy specs: to batch them, for `*_unbatched`, or to move them. A mask that held for one step
must not bind such a copy for ever. TorchRL relies on `expand`, indexing and `to` losing the masks
of most kinds. Ours keep them, so they are removed here.
"""

from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import wraps
from typing import Any

from tensorspecs.containers import Composite
from tensorspecs.containers.container import require_key
from tensorspecs.containers.lazy_stack import LazyStack
from tensorspecs.core.errors import Key
from tensorspecs.core.spec import TensorSpec
from tensorspecs.kinds import Categorical, MultiCategorical, OneHot
from tensorspecs.kinds.discrete import Discrete

Function = Callable[..., Any]


def _copied_leaves(spec: Any, key: Key = ()) -> Iterator[tuple[Key, Discrete]]:
    """The leaves that take masks, but for the members of lazy stacks, which are not copied."""
    if isinstance(spec, Discrete):
        yield key, spec
    elif isinstance(spec, Composite) and not isinstance(spec, LazyStack):
        for name, entry in spec.items():
            yield from _copied_leaves(entry, (*key, name))


def _keys_of_action_masks(env: Any) -> list[Key]:
    """The actions whose masks change at each step. TorchRL would freeze those of one-hots."""
    from torchrl.envs import ActionMask

    masks = [module for module in env.modules() if isinstance(module, ActionMask)]
    return [require_key(mask.in_keys[0]) for mask in masks]


def _metadata_without_action_masks(describe: Function) -> Function:
    def metadata_from_env(env: Any) -> Any:
        metadata = describe(env)
        keys = _keys_of_action_masks(env)
        if keys:
            metadata.specs = specs = metadata.specs.clone()  # the env's own keep their masks
            for key, leaf in _copied_leaves(specs["input_spec", "full_action_spec"]):
                if key in keys:
                    leaf.update_mask(None)
        return metadata

    return staticmethod(metadata_from_env)


def _batched_without_masks(set_specs: Function) -> Function:
    @wraps(set_specs)
    def method(env: Any, *arguments: Any, **options: Any) -> None:
        set_specs(env, *arguments, **options)
        for _, leaf in _copied_leaves(env.input_spec):
            if not isinstance(leaf, (OneHot, MultiCategorical)):
                leaf.update_mask(None)

    return method


def _unbatched_without_masks(first_row: Function) -> Function:
    @wraps(first_row)
    def method(env: Any, spec: Any) -> Any:
        single = first_row(env, spec)
        if single is not spec:
            for key, leaf in _copied_leaves(spec):
                if type(leaf) is not OneHot or _keys_of_action_masks(env):
                    (single[key] if key else single).update_mask(None)
        return single

    return method


def _moved_without_masks(set_spec: Function) -> Function:
    @wraps(set_spec)
    def method(module: Any, *arguments: Any, **options: Any) -> Any:
        given = (vars(module).get("_spec"), *arguments, *options.values())
        originals = [leaf for spec in given for _, leaf in _copied_leaves(spec)]
        result = set_spec(module, *arguments, **options)
        for _, leaf in _copied_leaves(getattr(module, "spec", None)):
            if type(leaf) is Categorical and not any(leaf is old for old in originals):
                leaf.update_mask(None)
        return result

    return method


#: While `check_env_specs` runs, the reports on the values that specs have refused.
_REFUSALS: ContextVar[list[str] | None] = ContextVar("refusals", default=None)


def _contains(spec: TensorSpec, item: Any) -> bool:
    is_member = spec.is_in(item)
    if not is_member and (refusals := _REFUSALS.get()) is not None:
        refusals.append(str(spec.check(item)))
    return is_member


def _naming_bad_values(check: Function) -> Function:
    @wraps(check)
    def check_env_specs(*arguments: Any, **options: Any) -> Any:
        refusals: list[str] = []
        token = _REFUSALS.set(refusals)
        try:
            return check(*arguments, **options)
        except AssertionError as error:
            if refusals:
                error.add_note(refusals[-1])
            raise
        finally:
            _REFUSALS.reset(token)

    return check_env_specs


ATTRIBUTES: dict[type, dict[str, Any]] = {TensorSpec: {"contains": _contains}}

#: For modules of TorchRL, the functions in them that are wrapped, each with its decorator.
WRAPPERS: dict[str, dict[str, Callable[[Function], Function]]] = {
    "torchrl.envs.common": {
        "EnvMetaData.metadata_from_env": _metadata_without_action_masks,
        "EnvBase._make_single_env_spec": _unbatched_without_masks,
    },
    "torchrl.envs.batched_envs": {"BatchedEnvBase._set_properties": _batched_without_masks},
    "torchrl.envs.async_envs": {"AsyncEnvPool.__init__": _batched_without_masks},
    "torchrl.envs.model_based.imagined": {"ImaginedEnv.__init__": _batched_without_masks},
    "torchrl.envs.model_based.world_model_env": {"WorldModelEnv.__init__": _batched_without_masks},
    "torchrl.envs.utils": {"check_env_specs": _naming_bad_values},
    "torchrl.modules.tensordict_module.common": {"SafeModule.to": _moved_without_masks},
    "torchrl.modules.tensordict_module.exploration": {
        "EGreedyModule.__init__": _moved_without_masks
    },
}
