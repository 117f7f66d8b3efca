"""Wrappers for Gymnasium environments. Importing this module needs Gymnasium."""

from typing import TYPE_CHECKING, Any, SupportsFloat

import numpy as np
import torch

from tensorspecs.containers.walk import leaves
from tensorspecs.core.devices import HOST
from tensorspecs.core.errors import SpecError, errors_at_key
from tensorspecs.core.leaf import Leaf
from tensorspecs.core.optional import require
from tensorspecs.interop.env_masks import MASK, asked_mask, choices_of, mask_in, read_mask
from tensorspecs.interop.forms import Array
from tensorspecs.interop.gymnasium import from_gymnasium
from tensorspecs.kinds.interval import Interval
from tensorspecs.policy import feature_dim, from_features
from tensorspecs.policy.leaf_codecs import scaled_widths

if TYPE_CHECKING:
    import gymnasium as gym
else:
    gym = require("gymnasium", "gymnasium")

__all__ = ["FlatAction"]

#: The float32 numbers from -1 to 1 can tell this many evenly spaced values apart.
_MOST_INTEGERS = 2**24


class FlatAction(gym.ActionWrapper[Any, Array, Any], gym.utils.RecordConstructorArgs):
    """Any action space of a fixed size as one float32 `Box` from -1 to 1, as for Stable-Baselines3.

    A point is read by `from_features(..., unit=True)`: a range is stretched to its bounds, each
    category has a score of which the largest wins, and a bit is set above 0.5.

    Args:
        env: The environment, which is no vector environment.
        masked: Choose only among what the environment's mask allows: the `"action_mask"` in the
            latest info or observation, or else the result of its method `action_masks`.

    Raises:
        SpecError: If the box cannot reach every action: for an infinite bound, more than 2²⁴
            integers in an element, a Sequence or a Graph.

    Example:
        >>> env = FlatAction(gym.make("CartPole-v1"))
        >>> env.action_space, int(env.action([-0.3, 0.2]))
        (Box(-1.0, 1.0, (2,), float32), 1)
    """

    def __init__(self, env: gym.Env[Any, Any], masked: bool = True) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, masked=masked)
        if isinstance(env, gym.vector.VectorEnv):
            raise TypeError("FlatAction wraps one environment; pass it in make_vec's wrappers=")
        gym.ActionWrapper.__init__(self, env)
        self._inner = from_gymnasium(env.action_space, HOST)
        try:
            width = feature_dim(self._inner)
        except SpecError as error:
            raise SpecError(f"FlatAction needs actions of a fixed size: {error}") from None
        self.action_space = gym.spaces.Box(-1, 1, (width,), np.float32)
        for leaf in leaves(self._inner, 0):
            with errors_at_key(*leaf.key):
                _require_reachable(leaf.spec)
        self._is_masked, self._choices = masked, choices_of(self._inner)
        self._mask: Any = None

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Reset the inner environment, and take note of its mask.

        Args:
            seed: Passed on.
            options: Passed on.

        Returns:
            Its observation and info, unchanged.

        Example:
            >>> FlatAction(gym.make("FrozenLake-v1")).reset(seed=0)[0]
            0
        """
        observation, info = super().reset(seed=seed, options=options)
        self._keep_mask(observation, info)
        return observation, info

    def step(self, action: Array) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        """Step the inner environment, and take note of its next mask.

        Args:
            action: A point of the box.

        Returns:
            Its five results, unchanged.

        Example:
            >>> env = FlatAction(gym.make("FrozenLake-v1", is_slippery=False))
            >>> _ = env.reset(seed=0)
            >>> env.step([0, 0, 1, 0])[0]  # to the right
            1
        """
        observation, reward, terminated, truncated, info = super().step(action)
        self._keep_mask(observation, info)
        return observation, reward, terminated, truncated, info

    def _keep_mask(self, observation: Any, info: dict[str, Any]) -> None:
        if not self._is_masked:
            return
        mask = mask_in(info, observation)
        if mask is None:
            mask = asked_mask(self.env)
        try:
            self._mask = read_mask(self._inner, self._choices, mask)
        except SpecError as error:
            raise SpecError(
                f"the {MASK} does not suit the action space: {error}; "
                "to ignore it, pass masked=False"
            ) from None

    def action(self, action: Any) -> Any:
        """The inner environment's action for a point of the box.

        Args:
            action: The point. What lies beyond a bound counts as that bound.

        Returns:
            A member of the inner action space, which the latest mask allows.

        Raises:
            SpecError: If the point has another shape, or a NaN.

        Example:
            >>> FlatAction(gym.make("Pendulum-v1")).action([0.5]).tolist()
            [1.0]
        """
        point = np.array(action, np.float64)
        if point.shape != self.action_space.shape:
            raise SpecError(f"the action has shape {point.shape}, not {self.action_space.shape}")
        if np.isnan(point).any():
            raise SpecError("the action has a NaN; has the network diverged?")
        value = from_features(self._inner, torch.from_numpy(point), unit=True, mask=self._mask)
        return self._inner.to_numpy(value)


def _require_reachable(leaf: Leaf) -> None:
    """Refuse a range that -1 to 1 does not cover. Any scale for it would be a guess."""
    if not isinstance(leaf, Interval):
        return
    widths = scaled_widths(leaf)
    if widths.isnan().any():
        raise SpecError(
            "this action is unbounded, so -1 to 1 cannot cover it; give its Box finite bounds, "
            "in the environment or as the action_space of a gymnasium.Wrapper around it"
        )
    if not leaf.dtype.is_floating_point and (widths >= _MOST_INTEGERS).any():
        raise SpecError(
            f"this action has over {_MOST_INTEGERS:,} integers, which float32 cannot tell apart; "
            "narrow its Box, or make it one of floats"
        )
