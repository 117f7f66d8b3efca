"""Playing random legal actions in the environments of Gymnasium, PettingZoo and TorchRL.

Steps are named and numbered as in a Minari episode: the observation from `reset` is step 0, and so
are the first action and its reward. The members of a batch start anew one by one, so a batch is
one long episode.
"""

import contextlib
import itertools
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from tensorspecs.containers.lazy_stack import LazyStack
from tensorspecs.containers.walk import flat_entries
from tensorspecs.core.devices import HOST
from tensorspecs.core.errors import Key, SpecError
from tensorspecs.core.nested import MISSING
from tensorspecs.core.optional import require
from tensorspecs.core.shapes import Shape
from tensorspecs.core.spec import TensorSpec
from tensorspecs.datasets.coverage import DataError
from tensorspecs.datasets.keys import entries_of
from tensorspecs.interop.env_masks import MASK, asked_mask, choices_of, mask_in, read_mask
from tensorspecs.interop.gymnasium import from_gymnasium
from tensorspecs.interop.torchrl import from_torchrl
from tensorspecs.kinds.discrete import Discrete

#: In the place of a space or a spec, for an entry that ought to have one.
UNDECLARED: Any = object()


class Entry(NamedTuple):
    """One value that passes into or out of an environment."""

    episode: int
    step: int
    key: Key
    value: Any
    #: The space or the spec that the environment declares for it, if any.
    declared: Any = None


#: Entries without end, and `None` after those of each step.
Play = Iterator[Entry | None]


def play(env: Any, seed: int) -> tuple[Play, Shape]:
    """The play of an environment of any of the libraries, and the shape of its batch."""
    if is_torchrl(env):
        return _torchrl(env, seed), tuple(env.batch_size)
    if is_instance(env, "pettingzoo", "ParallelEnv"):
        return _parallel(env, seed), ()
    if is_instance(env, "pettingzoo", "AECEnv"):
        return _agent_by_agent(env, seed), ()
    if is_instance(env, "gymnasium.vector", "VectorEnv"):
        return _vector(env, seed), (env.num_envs,)
    if is_instance(env, "gymnasium", "Env"):
        return _gymnasium(env, seed), ()
    raise TypeError(
        f"expected an environment of Gymnasium, PettingZoo or TorchRL, got {env!r:.60}; "
        "for an id, pass gymnasium.make(id)"
    )


def is_torchrl(env: Any) -> bool:
    """Whether the environment is TorchRL's, whose entries have keys of its own choice."""
    return is_instance(env, "torchrl.envs", "EnvBase")


def is_instance(value: Any, module: str, name: str) -> bool:
    """`isinstance` for a library that need not be installed: unless imported, it has none."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


# Gymnasium


def _gymnasium(env: Any, seed: int) -> Play:
    env.action_space.seed(seed)
    for episode in itertools.count():
        observation, info = env.reset(seed=None if episode else seed)
        yield from _observed(episode, 0, (), observation, info, env.observation_space)
        for step in itertools.count():
            mask = mask_in(info, observation)
            action = _legal_action(env.action_space, asked_mask(env) if mask is None else mask)
            yield Entry(episode, step, ("actions",), action, env.action_space)
            observation, reward, terminated, truncated, info = env.step(action)
            yield from _observed(episode, step + 1, (), observation, info, env.observation_space)
            yield from _outcomes(episode, step, (), reward, terminated, truncated)
            yield None
            if terminated or truncated:
                break


def _vector(env: Any, seed: int) -> Play:
    utils, space = require("gymnasium.vector.utils", "gymnasium"), env.single_action_space
    space.seed(seed)
    env.action_space.seed(seed)
    resets_itself = getattr(env.metadata.get("autoreset_mode"), "name", None) != "DISABLED"
    # An AsyncVectorEnv shuts down if it is asked for a method that its members lack.
    call: Any = getattr(env.unwrapped, "call", None)
    is_asked = call is not None and all(call("has_wrapper_attr", "action_masks"))
    observation, info = env.reset(seed=seed)
    yield from _observed(0, 0, (), observation, info, env.observation_space)
    masks = _member_masks(info, observation, env.num_envs)
    for step in itertools.count():
        if is_asked and not masks:
            masks = dict(enumerate(call("action_masks")))
        if masks:
            actions = [_legal_action(space, masks.get(i)) for i in range(env.num_envs)]
            action = utils.concatenate(
                space, actions, utils.create_empty_array(space, len(actions))
            )
        else:
            action = env.action_space.sample()
        yield Entry(0, step, ("actions",), action, env.action_space)
        observation, reward, terminated, truncated, info = env.step(action)
        yield from _observed(0, step + 1, (), observation, info, env.observation_space)
        yield from _outcomes(0, step, (), reward, terminated, truncated)
        masks = _member_masks(info, observation, env.num_envs)
        for final in info.get("final_obs", ()):  # what a reset within the step has replaced
            if final is not None:
                yield Entry(0, step + 1, ("final_obs",), final, env.single_observation_space)
        if not resets_itself and (done := np.logical_or(terminated, truncated)).any():
            observation, info = env.reset(options={"reset_mask": done})
            yield Entry(0, step + 1, ("observations",), observation, env.observation_space)
            masks = {i: mask for i, mask in masks.items() if not done[i]}
            masks |= _member_masks(info, observation, env.num_envs)
        yield None


def _member_masks(info: Any, observation: Any, members: int) -> dict[int, Any]:
    """The mask of each member of a vector environment that has given one."""
    masks = mask_in(info, observation)
    if masks is None:
        return {}
    given = info.get(f"_{MASK}", [True] * members)
    return {i: _member(masks, i) for i in range(members) if given[i]}


def _member(batch: Any, i: int) -> Any:
    if isinstance(batch, Mapping):  # beside each entry of an info, `_name` flags who gave it
        return {name: _member(part, i) for name, part in batch.items() if name[:1] != "_"}
    if isinstance(batch, tuple):
        return tuple(_member(part, i) for part in batch)
    return batch[i]


def _observed(
    episode: int, step: int, agent: Key, observation: Any, info: Any, space: Any
) -> Iterator[Entry]:
    yield Entry(episode, step, ("observations", *agent), observation, space)
    yield Entry(episode, step, ("infos", *agent), info)


def _outcomes(episode: int, step: int, agent: Key, *values: Any) -> Iterator[Entry]:
    for name, value in zip(("rewards", "terminations", "truncations"), values, strict=True):
        yield Entry(episode, step, (name, *agent), value)


def _legal_action(space: Any, mask: Any) -> Any:
    """An action under a mask in Gymnasium's layout or in ours. If none is legal, the first."""
    if mask is None:
        return space.sample()
    if is_instance(space, "gymnasium.spaces", "Box") and isinstance(mask, np.ndarray):
        return space.sample()  # a Box takes no flags; these are of an environment inside a wrapper
    with contextlib.suppress(Exception):  # Gymnasium refuses a mask in many ways
        return space.sample(mask)
    try:
        spec = from_gymnasium(space, HOST)
        return spec.to_numpy(spec.rand(mask=read_mask(spec, choices_of(spec), mask)))
    except (SpecError, TypeError) as error:
        raise DataError(f"has an {MASK} that does not suit its action space: {error}") from None


# PettingZoo


def _parallel(env: Any, seed: int) -> Play:
    action_space = _seeded_spaces(env, seed)
    for episode in itertools.count():
        observations, infos = env.reset(seed=None if episode else seed)
        agents, step = list(env.agents), 0
        if not agents:
            raise DataError("has no agents after a reset")
        while True:
            for agent in dict.fromkeys([*agents, *env.agents]):
                seen, space = observations.get(agent, MISSING), env.observation_space(agent)
                yield from _observed(episode, step, (str(agent),), seen, infos.get(agent), space)
            if step:
                yield None
            agents, actions = list(env.agents), {}
            if not agents:
                break
            for agent in agents:
                space = action_space(agent)
                mask = mask_in(infos.get(agent), observations.get(agent))
                actions[agent] = _legal_action(space, mask)
                yield Entry(episode, step, ("actions", str(agent)), actions[agent], space)
            observations, *outcomes, infos = env.step(actions)
            for agent in agents:
                values = [by_agent.get(agent, MISSING) for by_agent in outcomes]
                yield from _outcomes(episode, step, (str(agent),), *values)
            step += 1


def _agent_by_agent(env: Any, seed: int) -> Play:
    """Each move of an agent is a step. An agent learns of its reward when it is next to move."""
    action_space = _seeded_spaces(env, seed)
    for episode in itertools.count():
        env.reset(seed=None if episode else seed)
        step = 0
        for agent in env.agent_iter():
            observation, reward, terminated, truncated, info = env.last()
            name, is_done = (str(agent),), terminated or truncated
            if observation is not None or not is_done:
                space = env.observation_space(agent)
                yield from _observed(episode, step, name, observation, info, space)
            yield from _outcomes(episode, max(step - 1, 0), name, reward, terminated, truncated)
            if is_done:
                env.step(None)
                continue
            if episode or step:
                yield None  # only now has all been seen that the last move gave
            action = _legal_action(action_space(agent), mask_in(info, observation))
            yield Entry(episode, step, ("actions", *name), action, action_space(agent))
            env.step(action)
            step += 1
        if not step:
            raise DataError("has no agents that can move after a reset")


def _seeded_spaces(env: Any, seed: int) -> Callable[[Any], Any]:
    """A function that gives an agent's action space, seeded when the agent first appears."""
    seeds = itertools.count(seed)

    @cache
    def action_space(agent: Any) -> Any:
        space = env.action_space(agent)
        space.seed(next(seeds))
        return space

    return action_space


# TorchRL


def _torchrl(env: Any, seed: int) -> Play:
    def leaves(*specs: Any) -> list[tuple[Key, TensorSpec]]:
        return [leaf for spec in specs for leaf in flat_entries(from_torchrl(spec).cpu())]

    observed = leaves(env.full_observation_spec, env.full_done_spec)
    rewards, actions = leaves(env.full_reward_spec), leaves(env.full_action_spec)
    known = {key for key, _ in [*observed, *rewards, *actions, *leaves(env.full_state_spec)]}

    def entries(specs: Any, data: Any, episode: int, step: int) -> Iterator[Entry]:
        for key, spec in specs:
            yield Entry(episode, step, key, data.get(key, MISSING) if key else data, spec)

    action_spec = from_torchrl(env.full_action_spec).cpu().clone()  # which is given the masks
    env.set_seed(seed)
    data, episode, step = env.reset(), 0, 0
    yield from entries(observed, data, episode, step)
    while True:
        data = env.rand_action(data)
        _obey_masks(action_spec, data)
        yield from entries([(key, None) for key, _ in actions], data, episode, step)
        played, data = env.step_and_maybe_reset(data)
        yield from entries(rewards, played["next"], episode, step)
        step += 1
        yield from entries(observed, played["next"], episode, step)
        for name in played["next"].keys(include_nested=True, leaves_only=True):
            key = (name,) if isinstance(name, str) else name
            if known.isdisjoint(key[:depth] for depth in range(len(key) + 1)):
                yield Entry(episode, step, key, played["next"].get(key), UNDECLARED)
        if env.any_done(played["next"].copy()):
            if not env.batch_size:
                episode, step = episode + 1, 0
            yield from entries(observed, data, episode, step)
        yield None


def _obey_masks(spec: TensorSpec, data: Any) -> None:
    """Draw the actions anew under the masks beside them, which a batch's specs do not follow."""
    if isinstance(spec, LazyStack):
        for member, part in zip(spec.members, data.unbind(spec.dim), strict=True):
            _obey_masks(member, part)
        return
    entries = {name: entry for name, entry in entries_of(spec).items() if entry is not None}
    for name, entry in entries.items():
        if entry.domain == "composite":
            _obey_masks(entry, data[name])
    discrete = [name for name, entry in entries.items() if _is_discrete(entry)]
    if MASK in data and len(discrete) == 1:  # or else whose is it?
        (name,) = discrete
        _draw_into(data[name], entries[name], data[MASK].bool().cpu())


def _is_discrete(spec: TensorSpec) -> bool:
    if isinstance(spec, LazyStack):
        return all(map(_is_discrete, spec.members))
    return isinstance(spec, Discrete)


def _draw_into(action: Any, spec: Any, mask: Any) -> None:
    if isinstance(spec, LazyStack):
        for row in zip(action.unbind(spec.dim), spec.members, mask.unbind(spec.dim), strict=True):
            _draw_into(*row)
        return
    spec.update_mask(mask | ~mask.any(-1, keepdim=True))  # if none is legal, any will do
    action.copy_(spec.rand())
