"""Under the switch: what is added to TorchRL's environments.

A batched or model-based environment copies the specs of another, and so does `*_unbatched`. A mask
that held for one step of that other must not bind the copy for ever. TorchRL relies on `expand`
and indexing to lose such masks. Ours keep them, so they are removed here.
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
from tensorspecs.kinds import OneHot
from tensorspecs.kinds.discrete import Discrete

Function = Callable[..., Any]


def _leaves_at(spec: Any, key: Key) -> Iterator[Any]:
    """The leaves that hold an entry: one, or one in each member of a lazy stack."""
    if isinstance(spec, LazyStack):
        for member in spec.members:
            yield from _leaves_at(member, key)
    elif not key:
        yield spec
    elif isinstance(spec, Composite) and key[0] in spec:
        yield from _leaves_at(spec[key[0]], key[1:])


def _remove_masks(spec: Any, keys: list[Key]) -> None:
    for key in keys:
        for leaf in _leaves_at(spec, key):
            if isinstance(leaf, Discrete):
                leaf.update_mask(None)


def _keys_whose_masks_torchrl_loses(spec: Any, keeps: Callable[[Any], bool]) -> list[Key]:
    """Those of dense entries. The members of a lazy stack are not copied, and keep theirs."""
    entries = spec.items(True, True) if isinstance(spec, Composite) else [((), spec)]
    dense = [(key, entry) for key, entry in entries if isinstance(entry, Discrete)]
    return [key and require_key(key) for key, entry in dense if not keeps(entry)]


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
            _remove_masks(specs, [("input_spec", "full_action_spec", *key) for key in keys])
        return metadata

    return staticmethod(metadata_from_env)


def _without_copied_masks(set_specs: Function) -> Function:
    @wraps(set_specs)
    def method(env: Any, *arguments: Any, **options: Any) -> None:
        set_specs(env, *arguments, **options)
        for spec in (env.input_spec, env.output_spec):
            keys = _keys_whose_masks_torchrl_loses(spec, lambda entry: isinstance(entry, OneHot))
            _remove_masks(spec, keys)

    return method


def _unbatched_without_masks(first_row: Function) -> Function:
    @wraps(first_row)
    def method(env: Any, spec: Any) -> Any:
        single = first_row(env, spec)
        if single is not spec and not isinstance(spec, LazyStack):
            are_constant = not _keys_of_action_masks(env)
            keys = _keys_whose_masks_torchrl_loses(
                spec, lambda x: are_constant and type(x) is OneHot
            )
            _remove_masks(single, keys)
        return single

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
    "torchrl.envs.batched_envs": {"BatchedEnvBase._set_properties": _without_copied_masks},
    "torchrl.envs.async_envs": {"AsyncEnvPool.__init__": _without_copied_masks},
    "torchrl.envs.model_based.imagined": {"ImaginedEnv.__init__": _without_copied_masks},
    "torchrl.envs.model_based.world_model_env": {"WorldModelEnv.__init__": _without_copied_masks},
    "torchrl.envs.utils": {"check_env_specs": _naming_bad_values},
}
