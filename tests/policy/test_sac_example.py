"""A short run of examples/sac.py. The full runs are in docs/policies.md."""

import runpy
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch

SAC = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "sac.py"))


def test_a_saturated_policy_is_pulled_back_and_evaluated(capsys):
    agent = SAC["run"]("Pendulum-v1", steps=SAC["WARM_UP"] + 20, mean=12, episodes=1)
    assert "of 1 new episodes" in capsys.readouterr().out
    assert agent.actor(torch.tensor([1.0, 0, 0]))[0] < 11.5


def test_the_range_of_the_actions_does_not_change_what_is_learnt(monkeypatch):
    def train(limit):
        def make():
            ends = np.float32([-limit]), np.float32([limit])
            return gym.wrappers.RescaleAction(gym.make("Pendulum-v1"), *ends)

        registered = gym.envs.registration.EnvSpec("Scaled-v0", make, disable_env_checker=True)
        monkeypatch.setitem(gym.registry, "Scaled-v0", registered)
        agent = SAC["train"]("Scaled-v0", SAC["WARM_UP"] + 20, seed=0, mean=0)
        return agent.log_temperature, agent.actor(torch.eye(3))

    torch.testing.assert_close(train(0.01), train(100), atol=0.01, rtol=0)
