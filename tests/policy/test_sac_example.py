"""A short run of examples/sac.py. The full runs are in docs/policies.md."""

import runpy
from pathlib import Path

import torch

SAC = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "sac.py"))


def test_a_saturated_policy_is_pulled_back_and_evaluated(capsys):
    agent = SAC["run"]("Pendulum-v1", steps=SAC["WARM_UP"] + 20, mean=12, episodes=1)
    assert "of 1 new episodes" in capsys.readouterr().out
    assert agent.actor(torch.tensor([1.0, 0, 0]))[0] < 11.5
