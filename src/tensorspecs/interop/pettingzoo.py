"""The per-agent spaces of a PettingZoo environment as one spec."""

from collections.abc import Hashable, Iterable
from typing import Any

from tensorspecs.containers import Composite, StackedComposite
from tensorspecs.core.devices import DeviceLike
from tensorspecs.core.errors import SpecError
from tensorspecs.core.spec import TensorSpec
from tensorspecs.interop.forms import NoFormError, naming
from tensorspecs.interop.gymnasium import from_gymnasium

_ROLES = ("observation", "action")


def from_pettingzoo(
    env: Any,
    device: DeviceLike | None = None,
    *,
    agents: Iterable[Hashable] | None = None,
    stack: bool = False,
) -> TensorSpec:
    """The `"observation"` and `"action"` specs of all agents of an AEC or parallel environment.

    Each of the two is a Composite by agent name, as in the dicts of the parallel API. An
    `action_mask` array serves as a `mask=` just as the environment gives it.

    Args:
        env: The environment.
        device: Where samples are made, by default torch's default device.
        agents: The agents to describe, by default `env.possible_agents`.
        stack: Put the agents along a first dim instead, in a StackedComposite of which each
            member has the two entries. The agents may then have any ids.
    """
    if not all(callable(getattr(env, f"{role}_space", None)) for role in _ROLES):
        raise NoFormError(
            f"expected a PettingZoo environment, whose spaces depend on the agent, got "
            f"{env!r:.60}; for a single space, use from_gymnasium"
        )
    ids = list(getattr(env, "possible_agents", ()) if agents is None else agents)
    if not ids:
        raise SpecError("there are no agents to describe; name them with agents=")
    if not stack and not all(isinstance(agent, str) for agent in ids):
        raise NoFormError(f"the agents {ids!r:.60} are not all strings; pass stack=True")

    def convert(role: str, agent: Hashable) -> TensorSpec:
        with naming(role, str(agent)):
            return from_gymnasium(getattr(env, f"{role}_space")(agent))

    spec: TensorSpec
    if stack:
        members = ({role: convert(role, agent) for role in _ROLES} for agent in ids)
        spec = StackedComposite(*map(Composite, members))
    else:
        spec = Composite({role: {agent: convert(role, agent) for agent in ids} for role in _ROLES})
    return spec if device is None else spec.to(device)
