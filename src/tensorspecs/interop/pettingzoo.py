"""The per-agent spaces of a PettingZoo environment as one spec."""

from collections.abc import Hashable, Iterable
from typing import Any, Literal, overload

from tensorspecs.containers import Composite, StackedComposite
from tensorspecs.core.devices import DeviceLike
from tensorspecs.core.errors import SpecError, errors_at_key
from tensorspecs.core.spec import TensorSpec
from tensorspecs.interop.forms import NoFormError
from tensorspecs.interop.gymnasium import from_gymnasium

_ROLES = ("observation", "action")


@overload
def from_pettingzoo(
    env: Any,
    device: DeviceLike | None = None,
    *,
    agents: Iterable[Hashable] | None = None,
    stack: Literal[False] = False,
    max_len: int | None = None,
) -> Composite: ...
@overload
def from_pettingzoo(
    env: Any,
    device: DeviceLike | None = None,
    *,
    agents: Iterable[Hashable] | None = None,
    stack: Literal[True],
    max_len: int | None = None,
) -> StackedComposite: ...
@overload
def from_pettingzoo(
    env: Any,
    device: DeviceLike | None = None,
    *,
    agents: Iterable[Hashable] | None = None,
    stack: bool,
    max_len: int | None = None,
) -> Composite | StackedComposite: ...
def from_pettingzoo(
    env: Any,
    device: DeviceLike | None = None,
    *,
    agents: Iterable[Hashable] | None = None,
    stack: bool = False,
    max_len: int | None = None,
) -> Composite | StackedComposite:
    """Describe the observations and actions of all agents of a PettingZoo environment.

    An `action_mask` array serves as a `mask=` just as the environment gives it.

    Args:
        env: An AEC or a parallel environment.
        device: Where samples are made, by default torch's default device.
        agents: The agents to describe, by default `env.possible_agents`.
        stack: Put the agents along a first dim instead of under their names. They may then have
            ids of any type.
        max_len: For Sequences and Graphs, as in `from_gymnasium`.

    Returns:
        A Composite with the entries `"observation"` and `"action"`, each a Composite by agent
        name, as in the dicts of the parallel API. With `stack`, a StackedComposite with one
        member for each agent, which has those two entries.

    Raises:
        TypeError: For a space that has no spec, or ids that are no strings without `stack`.

    Example:
        >>> import pettingzoo
        >>> spec = from_pettingzoo(pettingzoo.make("aec", "classic/tictactoe"))
        >>> list(spec["action"])
        ['player_1', 'player_2']
        >>> spec["action", "player_1"]
        Categorical(n=9, shape=(), dtype=int64, device=cpu)
    """
    specs = specs_by_agent(env, agents, device, max_len)
    if stack:
        return StackedComposite(*(Composite(own, device=device) for own in specs.values()))
    if not all(isinstance(agent, str) for agent in specs):
        raise NoFormError(f"the agents {list(specs)!r:.60} are not all strings; pass stack=True")
    by_role = {role: {agent: own[role] for agent, own in specs.items()} for role in _ROLES}
    return Composite(by_role, device=device)


def specs_by_agent(
    env: Any,
    agents: Iterable[Hashable] | None,
    device: DeviceLike | None,
    max_len: int | None,
) -> dict[Hashable, dict[str, TensorSpec]]:
    """The `"observation"` and the `"action"` of each agent, by default of all possible ones."""
    if not all(callable(getattr(env, f"{role}_space", None)) for role in _ROLES):
        raise NoFormError(
            f"expected a PettingZoo environment, whose spaces depend on the agent, got "
            f"{env!r:.60}; for a single space, use from_gymnasium"
        )
    if agents is None:
        agents = getattr(env, "possible_agents", ())
    ids = list(agents)
    if not ids:
        raise SpecError("there are no agents to describe; name them with agents=")
    if len(set(ids)) < len(ids):
        raise SpecError(f"the agents {ids!r:.60} must all differ")

    def convert(role: str, agent: Hashable) -> TensorSpec:
        try:
            space = getattr(env, f"{role}_space")(agent)
        except KeyError as error:
            raise KeyError(
                f"the environment has no agent {agent!r}; agents= takes a list of its ids"
            ) from error
        with errors_at_key(role, str(agent)):
            spec: TensorSpec = from_gymnasium(space, device, max_len=max_len)
        return spec

    return {agent: {role: convert(role, agent) for role in _ROLES} for agent in ids}
