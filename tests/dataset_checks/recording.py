"""Datasets that the real Minari writes from real environments."""

import os
import warnings
from pathlib import Path

import gymnasium as gym
import minari
import numpy as np
import pytest
from minari.data_collector import EpisodeBuffer


def record(root, env, storage="hdf5", episodes=3, steps=20, spoil=None, **options):
    """The folder of a new dataset. `spoil(episode, actions)` may edit actions before writing.

    It fills Minari's buffers itself, because Minari's DataCollector needs jax.
    """
    env = gym.make(env) if isinstance(env, str) else env
    env.action_space.seed(0)
    buffers = []
    for episode in range(episodes):
        observations, actions, outcomes = [env.reset(seed=episode)[0]], [], []
        while len(actions) < steps and not (outcomes and any(outcomes[-1][1:])):
            actions.append(env.action_space.sample())
            observation, *outcome, _ = env.step(actions[-1])
            observations.append(observation)
            outcomes.append(outcome)
        if spoil:
            spoil(episode, actions)
        rewards, terminations, truncations = map(list, zip(*outcomes, strict=True))
        buffers.append(
            EpisodeBuffer(
                observations=_by_leaf(observations),
                actions=_by_leaf(actions),
                rewards=rewards,
                terminations=terminations,
                truncations=truncations,
                infos={"clock": np.arange(len(observations))[:, None]},
            )
        )
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
        patch.setenv("MINARI_DATASETS_PATH", os.fspath(root))
        warnings.simplefilter("ignore")  # about the author, the description and the like
        minari.create_dataset_from_buffers(
            f"{storage}-v0", buffers, env=env, data_format=storage, **options
        )
    return Path(root, f"{storage}-v0")


def _by_leaf(rows):
    if isinstance(rows[0], dict):
        return {name: _by_leaf([row[name] for row in rows]) for name in rows[0]}
    if isinstance(rows[0], tuple):
        return tuple(_by_leaf(list(column)) for column in zip(*rows, strict=True))
    return rows


def push_one_action(episode, actions):
    """Step 7 of episode 1 gets a torque beyond Pendulum's 2.0."""
    if episode == 1:
        actions[7] = np.array([2.5], np.float32)


class Sampler(gym.Env):
    """Observes samples of any space, after an optional `change(observation, step)`."""

    def __init__(self, observation_space, action_space=None, change=None):
        self.observation_space, self.change = observation_space, change
        self.action_space = action_space or gym.spaces.Discrete(2)

    def _observe(self):
        observation = self.observation_space.sample()
        return self.change(observation, self.clock) if self.change else observation

    def reset(self, *, seed=None, options=None):
        self.clock = 0
        if seed is not None:
            self.observation_space.seed(seed)
        return self._observe(), {}

    def step(self, action):
        self.clock += 1
        return self._observe(), 1.0, self.clock == 5, False, {}
