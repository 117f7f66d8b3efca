"""The PPO example against its twin: the same agent, written by hand for one environment.

The twin swaps every call of tensorspecs for plain torch, and shares the training loop. Pendulum's
twin estimates the entropy of its squashed Normal from one sample.
"""

import math
import runpy
import time
from pathlib import Path
from types import SimpleNamespace

import torch
from torch import distributions as td
from torch import nn
from torch.testing import assert_close

from benchmarks.distributions import SquashedNormal
from benchmarks.timing import table

PPO = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "ppo.py"))
ROUNDS = 12


class Twin(nn.Module):
    action_spec = SimpleNamespace(to_numpy=torch.Tensor.numpy)

    def __init__(self, inputs, outputs):
        super().__init__()
        self.actor, self.critic = PPO["mlp"](inputs, outputs), PPO["mlp"](inputs, 1)


class CartPole(Twin):
    def __init__(self, envs):
        super().__init__(4, 2)
        self.radius = torch.from_numpy(envs.single_observation_space.high).nan_to_num(posinf=1.0)

    def features(self, obs):
        return torch.from_numpy(obs) / self.radius

    def policy(self, features, mask):
        return td.Categorical(logits=self.actor(features), validate_args=False)


class Pendulum(Twin):
    def __init__(self, envs):
        super().__init__(3, 2)
        self.radius = torch.from_numpy(envs.single_observation_space.high)

    def features(self, obs):
        return torch.from_numpy(obs) / self.radius

    def policy(self, features, mask):
        return SquashedNormal(self.actor(features), mask)


class TicTacToe(Twin):
    def __init__(self, envs):
        super().__init__(27, 9)

    def features(self, obs):
        return nn.functional.one_hot(torch.from_numpy(obs) + 1, 3).flatten(1).float()

    def policy(self, features, mask):
        # A finite logit keeps the row of a full board from being NaN.
        logits = self.actor(features).masked_fill(~torch.as_tensor(mask), -1e9)
        return td.Categorical(logits=logits, validate_args=False)


TWINS = {"CartPole-v1": CartPole, "Pendulum-v1": Pendulum, "TicTacToe": TicTacToe}


class Run:
    """An agent in training, with the least CPU time that each phase of an update has taken."""

    def __init__(self, make_agent, name):
        torch.manual_seed(0)
        self.envs = PPO["make"](name, PPO["ENVS"])
        self.agent = make_agent(self.envs)
        self.optimizer = torch.optim.Adam(self.agent.parameters(), PPO["RATE"])
        self.state = (*self.envs.reset(seed=0), torch.ones(PPO["ENVS"], dtype=torch.bool).numpy())
        self.rollout = self.update = math.inf

    def advance(self):
        start = time.process_time()
        data, self.state = PPO["rollout"](self.agent, self.envs, *self.state)
        middle = time.process_time()
        PPO["update"](self.agent, self.optimizer, data)
        self.rollout = min(self.rollout, middle - start)
        self.update = min(self.update, time.process_time() - middle)


def check(ours, twin, obs, mask):
    """With the same weights, both see the same features and give the same scores."""
    assert_close(ours.features(obs), twin.features(obs))
    policies = [agent.policy(agent.features(obs), mask) for agent in (ours, twin)]
    action = policies[0].sample()
    assert_close(*[policy.log_prob(action) for policy in policies], rtol=0, atol=1e-3)


def compare(name):
    ours, twin = Run(PPO["Agent"], name), Run(TWINS[name], name)
    obs, info, _ = ours.state
    check(ours.agent, twin.agent, obs, info.get("action_mask"))
    for _ in range(ROUNDS):
        ours.advance()
        twin.advance()
    times = [1e3 * x for x in (ours.rollout, twin.rollout, ours.update, twin.update)]
    return name, *times, f"{(twin.rollout + twin.update) / (ours.rollout + ours.update):.2f}"


def main(device):
    """The example runs on the host, whatever the device."""
    header = ["ms for 4,096 steps", "acting", "by hand", "learning", "by hand", "times faster"]
    table(header, map(compare, TWINS))


if __name__ == "__main__":
    main("cpu")
