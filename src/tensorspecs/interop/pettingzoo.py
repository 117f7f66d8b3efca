"""The per-agent spaces of a PettingZoo environment as one spec."""

from collections.abc import Hashable, Iterable
from typing import Any, Literal, overload

from tensorspecs.containers import Composite, StackedComposite
from tensorspecs.core.devices import DeviceLike
from tensorspecs.core.errors import SpecError
from tensorspecs.core.spec import TensorSpec
from tensorspecs.interop.forms import NoFormError, errors_at_key
from tensorspecs.interop.gymnasium import from_gymnasium

_ROLES = ("observation", "action")


@overload
def from_pettingzoo(
    env: Any,
    device: DeviceLike | None = None,
    *,
    agents: Iterable[Hashable] | None = None,
    stack: Literal[False] = False,
) -> Composite: ...
@overload
def from_pettingzoo(
    env: Any,
    device: DeviceLike | None = None,
    *,
    agents: Iterable[Hashable] | None = None,
    stack: Literal[True],
) -> StackedComposite: ...
@overload
def from_pettingzoo(
    env: Any,
    device: DeviceLike | None = None,
    *,
    agents: Iterable[Hashable] | None = None,
    stack: bool,
) -> Composite | StackedComposite: ...
def from_pettingzoo(
    env: Any,
    device: DeviceLike | None = None,
    *,
    agents: Iterable[Hashable] | None = None,
    stack: bool = False,
) -> Composite | StackedComposite:
    """Describe the observations and actions of all agents of a PettingZoo environment.

    An `action_mask` array serves as a `mask=` just as the environment gives it.

    Args:
        env: An AEC or a parallel environment.
        device: Where samples are made, by default torch's default device.
        agents: The agents to describe, by default `env.possible_agents`.
        stack: Put the agents along a first dim instead of under their names. They may then have
            ids of any type.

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
    if not stack and not all(isinstance(agent, str) for agent in ids):
        raise NoFormError(f"the agents {ids!r:.60} are not all strings; pass stack=True")

    def convert(role: str, agent: Hashable) -> TensorSpec:
        try:
            space = getattr(env, f"{role}_space")(agent)
        except KeyError as error:
            raise KeyError(
                f"the environment has no agent {agent!r}; agents= takes a list of its ids"
            ) from error
        with errors_at_key(role, str(agent)):
            spec: TensorSpec = from_gymnasium(space)
        return spec

    spec: Composite | StackedComposite
    if stack:
        members = [Composite({role: convert(role, agent) for role in _ROLES}) for agent in ids]
        spec = StackedComposite(*members)
    else:
        spec = Composite({role: {agent: convert(role, agent) for agent in ids} for role in _ROLES})
    if device is None:
        return spec
    return spec.to(device)
