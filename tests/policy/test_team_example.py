"""Short runs of examples/team.py. The full runs are in docs/policies.md."""

import runpy
from pathlib import Path

import numpy as np
import pettingzoo
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete

PATH = str(Path(__file__).parents[2] / "examples" / "team.py")
# The functions read their own globals, of which run_path gives only a copy.
TEAM = runpy.run_path(PATH)["train"].__globals__
TEAM.update(ENVS=4, HORIZON=16, MINIBATCHES=1, RATE=0.01)


class Errand(pettingzoo.ParallelEnv):
    """The scout has one step, to say 2. The rover has two, to say 3 and push fully."""

    def __init__(self, unit=1):
        self.possible_agents, self.unit = ["scout", "rover"], unit
        self.spaces = {
            "scout": Dict(say=Discrete(3)),
            "rover": Dict(say=Discrete(4), push=Box(0, unit, (1,))),
        }

    def observation_space(self, agent):
        return Discrete(2)

    def action_space(self, agent):
        return self.spaces[agent]

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return dict.fromkeys(self.agents, 0), {
            "rover": {"action_mask": {"say": np.int8([0, 1, 1, 1])}}
        }

    def step(self, actions):
        assert list(actions) == self.agents
        rover = actions["rover"]
        rewards = {"rover": (rover["say"] == 3) + rover["push"][0] / self.unit}
        if "scout" in actions:
            assert rover["say"] != 0
            rewards["scout"] = actions["scout"]["say"] == 2
        ended = {agent: agent == self.agents[0] for agent in actions}
        self.agents.pop(0)
        return dict.fromkeys(actions, 1), rewards, ended, {}, {}


def test_unlike_agents_learn_the_same_in_any_unit():
    scores = []
    for unit in (1, 1000):
        agent = TEAM["train"](lambda unit=unit: Errand(unit), 384, seed=0)
        scores.append(TEAM["evaluate"](lambda unit=unit: Errand(unit), 1, agent).item())
    assert scores[0] > 2.3  # the best is 2.5, and random play earns about 1
    assert scores[1] == pytest.approx(scores[0], abs=1e-3)
    assert agent.scale(torch.tensor(1.0)) != 1
    assert any(key.startswith("scale.") for key in agent.state_dict())


@pytest.mark.parametrize(
    "name", ["mpe/simple_speaker_listener", "butterfly/knights_archers_zombies"]
)
def test_it_runs_on_real_environments(name):
    def make():
        return pettingzoo.make("parallel", name, max_cycles=20)

    agent = TEAM["train"](make, 64, seed=0)
    assert all(weights.isfinite().all() for weights in agent.parameters())
    for player in (agent, None):
        assert TEAM["evaluate"](make, 1, player).isfinite().all()
