"""`Team`, which translates between PettingZoo's dicts by agent and batches."""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tensorspecs.containers.slots import collate, move
from tensorspecs.core.devices import HOST, DeviceLike
from tensorspecs.core.errors import SpecError, errors_at_key
from tensorspecs.core.masks import as_mask
from tensorspecs.core.nested import take
from tensorspecs.interop.env_masks import MASK, mask_in
from tensorspecs.interop.forms import NoFormError
from tensorspecs.interop.gymnasium import from_gymnasium
from tensorspecs.interop.pettingzoo import specs_by_agent
from tensorspecs.interop.team.masks import TeamMasks
from tensorspecs.interop.team.widest import cut_value, pad_value, widest


class Team:
    """The agents of one PettingZoo parallel environment as a batch, for a shared policy.

    Every value has a row for each agent, alive or not, in the order of `agents`. Unlike spaces are
    padded to the widest, and numbers and categories keep their values.

    Args:
        env: The environment. The team asks it who is alive, so each copy needs a team of its own.
        device: Where values are made, by default torch's default device.
        agents: The agents in the team, by default `env.possible_agents`. Others are ignored.
        max_len: For Sequences and Graphs, as in `from_gymnasium`.

    Attributes:
        agents: The ids, in the order of the rows.
        observation_spec: The spec of one row of observations.
        action_spec: The spec of one row of actions.
        legal: The discrete part of `action_mask` as one row of bools for each agent, which can be
            stored and shuffled. `mask_of` makes the mask from it again.

    Raises:
        SpecError: If the agents' spaces cannot be padded to one. It names the key and two agents.

    Example:
        >>> from mpe2 import simple_speaker_listener_v4
        >>> team = Team(simple_speaker_listener_v4.parallel_env())
        >>> team.agents, team.action_spec.n
        (('speaker_0', 'listener_0'), 5)
    """

    def __init__(
        self,
        env: Any,
        device: DeviceLike | None = None,
        *,
        agents: Iterable[Hashable] | None = None,
        max_len: int | None = None,
    ) -> None:
        if hasattr(env, "agent_iter"):
            raise NoFormError(
                "a Team needs a parallel environment, but this one's agents take turns; use its "
                "parallel_env, or pettingzoo.utils.turn_based_aec_to_parallel"
            )
        specs = specs_by_agent(env, agents, None, max_len)
        self.agents = tuple(specs)
        self._env, self._max_len, self._has_everyone = env, max_len, agents is None
        self._own_observations = [own["observation"].clone().to(HOST) for own in specs.values()]
        self._own_actions = [own["action"].clone().to(HOST) for own in specs.values()]
        self._action_spaces = [env.action_space(agent) for agent in self.agents]
        with errors_at_key("observation"):
            observation = widest({a: own["observation"] for a, own in specs.items()}, False)
        with errors_at_key("action"):
            action = widest({a: own["action"] for a, own in specs.items()}, True)

        self.observation_spec: Any = observation if device is None else observation.to(device)
        self.action_spec: Any = action if device is None else action.to(device)

        # All work is done on the host, with copies that no edit of the public specs reaches.
        self._observation, self._action = observation.clone().to(HOST), action.clone().to(HOST)
        self._blank = self._observation.project(self._observation.zero())
        self._device = torch.get_default_device() if device is None else torch.device(device)
        self._masks = TeamMasks(self._action, self._own_actions, self._device)
        self._needs_infos = False
        self.legal = torch.tensor(self._masks.unmasked, device=self._device)

    def encode(
        self, observations: Mapping[Any, Any], infos: Mapping[Any, Any] | None = None
    ) -> tuple[Any, Tensor]:
        """Read what the environment's latest `reset` or `step` gave, and renew `action_mask`.

        Args:
            observations: The observations by agent.
            infos: The infos by agent. An agent's `"action_mask"` is read from here, or else from
                its observation.

        Returns:
            The observations with agents along the first dim, and a bool for each agent that says
            whether it acts next. One whose episode has just ended does not, but keeps its last
            observation. Padding and absent agents hold the member nearest zero.

        Raises:
            SpecError: If an observation or a mask does not suit its agent's space.

        Example:
            >>> from mpe2 import simple_speaker_listener_v4
            >>> env = simple_speaker_listener_v4.parallel_env()
            >>> obs, alive = Team(env).encode(*env.reset(seed=0))
            >>> obs.shape, alive
            (torch.Size([2, 11]), tensor([True, True]))
        """
        _require_by_agent(observations, "observations")
        infos = self._checked_infos(infos)
        acting = self._acting(observations)
        rows, legal = [], self._masks.unmasked.copy()
        for row, agent in enumerate(self.agents):
            seen = observations.get(agent)
            if seen is None:
                rows.append(self._blank)
                continue
            with _errors_of(agent, "observation"):
                own = self._own_observations[row]
                rows.append(pad_value(self._observation, own, own.encode(seen), self._blank))
            mask = mask_in(infos.get(agent), seen)
            if acting[row] and mask is not None:
                with _errors_of(agent, MASK):
                    legal[row] = self._masks.flags_under(row, mask)
        self.legal = torch.from_numpy(legal).to(self._device)
        return move(collate(rows), self._device), torch.tensor(acting, device=self._device)

    def _checked_infos(self, infos: Mapping[Any, Any] | None) -> Mapping[Any, Any]:
        """Once infos have held a mask, leaving them out would allow illegal actions."""
        if infos is None:
            if self._needs_infos:
                raise SpecError("this environment gives masks in its infos; pass them to encode")
            return {}
        _require_by_agent(infos, "infos")
        self._needs_infos |= any(mask_in(infos.get(a), None) is not None for a in self.agents)
        return infos

    def _acting(self, observations: Mapping[Any, Any]) -> list[bool]:
        """An agent that has just ended is still among the observations, but not in `env.agents`."""
        acting = set(getattr(self._env, "agents", self.agents))
        if self._has_everyone and (strangers := acting.difference(self.agents)):
            raise SpecError(
                f"the agent {strangers.pop()!r} is not among env.possible_agents, so it has no "
                "row; name all that can join with agents="
            )
        return [agent in acting and observations.get(agent) is not None for agent in self.agents]

    @property
    def action_mask(self) -> Any:
        """What each agent may do after the latest `encode`, as a `mask=` for `action_spec`.

        It keeps each agent to its own space and its own mask. Padding has one allowed value, so it
        adds nothing to a log-probability or an entropy. No row is empty: a dead agent has its whole
        space, and a mask that allows nothing leaves the first category, as in Gymnasium. It is
        `None` for ranges that are the same for all agents.
        """
        return self.mask_of(self.legal, torch.arange(len(self.agents), device=self._device))

    def mask_of(self, legal: Tensor, agent: Tensor) -> Any:
        """The `action_mask` of stored rows, such as a minibatch.

        Args:
            legal: Rows of `legal`, behind any leading dims.
            agent: For each row, the position of its agent in `agents`.

        Returns:
            A mask for `action_spec` with those leading dims.

        Example:
            >>> from mpe2 import simple_speaker_listener_v4
            >>> team = Team(simple_speaker_listener_v4.parallel_env())
            >>> speaker = torch.tensor([0])
            >>> team.mask_of(team.legal[speaker], speaker)
            tensor([[ True,  True,  True, False, False]])
        """
        needed = (*agent.shape, self.legal.shape[-1])
        if legal.shape != needed:
            raise SpecError(f"legal has shape {tuple(legal.shape)}, but these agents need {needed}")
        return self._masks.mask_of(legal, agent)

    def to_dict(self, actions: Any, alive: Any) -> dict[Any, Any]:
        """The actions by agent, as the environment's `step` takes them.

        Args:
            actions: A value of `action_spec` with agents along the first dim.
            alive: A bool for each agent, as from `encode`. The other rows are left out.

        Returns:
            For each living agent a member of its own space, without the padding.

        Raises:
            SpecError: If an action lies outside its agent's space, as it may without `action_mask`.

        Example:
            >>> from mpe2 import simple_speaker_listener_v4
            >>> team = Team(simple_speaker_listener_v4.parallel_env())
            >>> actions = team.to_dict(torch.tensor([2, 4]), [False, True])
            >>> list(actions), int(actions["listener_0"])
            (['listener_0'], 4)
        """
        flags, count = as_mask(alive), len(self.agents)
        if flags.shape != (count,):
            raise SpecError(f"alive has shape {tuple(flags.shape)}, but there are {count} agents")
        with errors_at_key("actions"):
            actions = self._action.encode(actions, batch_dims=1)
        if len(actions) != count:
            raise SpecError(f"the actions have {len(actions)} rows, but there are {count} agents")
        result = {}
        for row in flags.nonzero().flatten().tolist():
            with _errors_of(self.agents[row], "action"):
                result[self.agents[row]] = self._own_action(row, take(actions, row))
        return result

    def _own_action(self, row: int, padded: Any) -> Any:
        own = self._own_actions[row]
        try:
            value = cut_value(own, padded)
            action = own.to_numpy(value, safe=False)
            if not self._action_spaces[row].contains(action):
                raise SpecError(str(own.check(value, strict=True)))
        except SpecError as error:
            raise SpecError(f"{error}; draw or project it with mask=team.action_mask") from None
        return action

    def outcomes(
        self,
        rewards: Mapping[Any, Any],
        terminations: Mapping[Any, Any],
        truncations: Mapping[Any, Any],
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The other results of a `step`, in the order of `agents`.

        Args:
            rewards: A number for each agent.
            terminations: Whether each agent has reached a final state.
            truncations: Whether each agent's episode was cut short.

        Returns:
            The rewards in torch's default dtype, and two tensors of bools. An agent that a dict
            lacks has 0 or false.

        Example:
            >>> from mpe2 import simple_speaker_listener_v4
            >>> team = Team(simple_speaker_listener_v4.parallel_env())
            >>> team.outcomes({"listener_0": 2}, {"listener_0": True}, {})
            (tensor([0., 2.]), tensor([False,  True]), tensor([False, False]))
        """
        return (
            self._column(rewards, "reward", torch.get_default_dtype()),
            self._column(terminations, "termination", torch.bool),
            self._column(truncations, "truncation", torch.bool),
        )

    def _column(self, by_agent: Mapping[Any, Any], what: str, dtype: torch.dtype) -> Tensor:
        _require_by_agent(by_agent, f"{what}s")
        numbers = []
        for agent in self.agents:
            number = by_agent.get(agent, 0)
            try:
                numbers.append(float(np.asarray(number).item()))
            except (TypeError, ValueError):
                raise SpecError(
                    f"the {what} of agent {agent!r} must be one number, got {number!r:.60}"
                ) from None
        return torch.tensor(numbers, dtype=dtype, device=self._device)

    @cached_property
    def state_spec(self) -> Any:
        """The spec of the environment's `state_space`, or `None` if it has none."""
        space = getattr(self._env, "state_space", None)
        if space is None:
            return None
        with errors_at_key("state"):
            return from_gymnasium(space, self._device, max_len=self._max_len)

    def state(self) -> Any:
        """The environment's present global state, as for a centralised critic.

        Returns:
            A value of `state_spec`. It has no dim of agents.

        Raises:
            SpecError: If the environment has no `state_space`.

        Example:
            >>> from mpe2 import simple_speaker_listener_v4
            >>> env = simple_speaker_listener_v4.parallel_env()
            >>> _ = env.reset(seed=0)
            >>> Team(env).state().shape
            torch.Size([14])
        """
        if self.state_spec is None:
            raise SpecError("this environment has no state_space; use all agents' observations")
        return self.state_spec.encode(self._env.state())


def _require_by_agent(given: object, what: str) -> None:
    if not isinstance(given, Mapping):
        raise SpecError(f"expected the {what} as a dict by agent, got {given!r:.60}")


@contextmanager
def _errors_of(agent: Hashable, what: str) -> Iterator[None]:
    try:
        yield
    except SpecError as error:
        raise SpecError(f"the {what} of agent {agent!r}: {error}") from None
