"""Stable-Baselines3 learns a hybrid action through `FlatAction`. With `-s` it prints its scores."""

import os

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, Tuple
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

from tensorspecs.wrappers import FlatAction


class Workshop(gym.Env):
    """Each of three jobs needs its own tool, switches, depth and speed. The optimum earns 1."""

    observation_space = Discrete(3)
    action_space = Dict(
        tool=Discrete(3, start=1),
        setting=Tuple([MultiBinary(2), Box(0, 0.002, (1,)), Box(500, 3000, (1,))]),
    )
    JOBS = ((3, [0, 1], 0.0005, 2500), (1, [1, 1], 0.0016, 900), (2, [0, 0], 0.001, 1500))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.job = int(self.np_random.integers(3))
        return self.job, {}

    def step(self, action):
        assert self.action_space.contains(action)
        return self.job, self.reward(self.job, action), True, False, {}

    def reward(self, job, action):
        tool, switches, depth, speed = self.JOBS[job]
        given = action["setting"]
        errors = [abs(given[1][0] - depth) / 0.002, abs(given[2][0] - speed) / 2500]
        return float(1 - np.mean([action["tool"] != tool, *(given[0] != switches), *errors]))


def score(steps, rate, seed):
    """The mean reward of the deterministic policy over the three jobs."""
    torch.set_num_threads(1)
    envs = make_vec_env(lambda: FlatAction(Workshop()), 8)
    options = {"n_steps": 32, "batch_size": 128, "learning_rate": lambda left: rate * left}
    model = PPO("MlpPolicy", envs, seed=seed, device="cpu", **options).learn(steps)
    env = FlatAction(Workshop())
    actions = [env.action(model.predict(job, deterministic=True)[0]) for job in range(3)]
    return np.mean([env.unwrapped.reward(job, action) for job, action in enumerate(actions)])


def test_a_short_run_comes_near_the_optimum():
    assert score(2048, 0.01, seed=0) > 0.934  # so every tool and switch is right


@pytest.mark.skipif("SB3_RUNS" not in os.environ, reason="slow; set SB3_RUNS=all")
@pytest.mark.parametrize("seed", range(3))
def test_a_full_run_reaches_the_optimum(seed):
    reward = score(20_000, 0.003, seed)
    print(f"seed {seed}: {reward:.4f}")
    assert reward > 0.99
