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
#: A whole run of the example. With fewer updates, noise hides a difference of a few percent.
ROUNDS = 49


class RunningNorm:
    """The running mean and standard deviation in float64, by Chan's formula."""

    def __init__(self):
        self.count, self.mean, self.squares = 0, 0.0, 0.0
        self.offset, self.scale = 0.0, 1.0

    def update(self, obs):
        rows = obs.flatten(0, -2).double()
        variance, mean = torch.var_mean(rows, 0, correction=0)
        share, change = len(rows) / (self.count + len(rows)), mean - self.mean
        self.squares += len(rows) * variance + self.count * share * change.square()
        self.count += len(rows)
        self.mean += share * change
        self.offset = self.mean.float()
        self.scale = ((self.squares / self.count).sqrt() + 1e-8).float()

    def __call__(self, obs):
        return ((obs - self.offset) / self.scale).clamp(-10, 10)


class Logits(td.Categorical):
    def __init__(self, logits):
        super().__init__(logits=logits, validate_args=False)

    def given(self, action):
        return self


class Torque(SquashedNormal):
    def __init__(self, loc, log_scale):
        self.normal = td.Normal(loc, log_scale.clamp(-10, 10).exp(), validate_args=False)

    def given(self, action):
        return self


class Twin(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.norm = RunningNorm()
        self.actor, self.critic = PPO["mlp"](inputs), PPO["mlp"](inputs).append(nn.Linear(64, 1))
        self.head = nn.ModuleDict({"linear": nn.Linear(64, outputs)})

    def for_env(self, action):
        return action.numpy()

    def observe(self, obs):
        obs = torch.from_numpy(obs)
        return obs, self.norm(obs)


class CartPole(Twin):
    def __init__(self, envs):
        super().__init__(4, 2)

    def policy(self, x, mask):
        return Logits(self.head.linear(self.actor(x)))


class Pendulum(Twin):
    def __init__(self, envs):
        super().__init__(3, 1)
        self.head.log_scale = nn.Parameter(torch.zeros(1))

    def policy(self, x, mask):
        return Torque(self.head.linear(self.actor(x)), self.head.log_scale)


class TicTacToe(Twin):
    def __init__(self, envs):
        super().__init__(27, 9)
        self.norm = SimpleNamespace(update=lambda obs: None)  # categories are not normalised

    def observe(self, obs):
        obs = torch.from_numpy(obs)
        return obs, nn.functional.one_hot(obs + 1, 3).flatten(1).float()

    def policy(self, x, mask):
        # A finite logit keeps the row of a full board from being NaN.
        return Logits(self.head.linear(self.actor(x)).masked_fill(~torch.as_tensor(mask), -1e9))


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
        data, actions, self.state = PPO["rollout"](self.agent, self.envs, *self.state)
        middle = time.process_time()
        PPO["update"](self.agent, self.optimizer, data, actions)
        self.rollout = min(self.rollout, middle - start)
        self.update = min(self.update, time.process_time() - middle)


def check(ours, twin, obs, mask):
    """With the same weights and statistics, both see the same features and give the same scores."""
    twin.load_state_dict(dict(ours.named_parameters()))
    for _ in range(2):
        batch = ours.norm.spec.rand((64,))
        ours.norm.update(batch)
        twin.norm.update(batch["value"])
    features = [agent.observe(obs)[1] for agent in (ours, twin)]
    assert_close(*features)
    policies = [agent.policy(features[0], mask) for agent in (ours, twin)]
    action = policies[0].sample()
    assert_close(
        policies[0].log_prob(action), policies[1].log_prob(action["value"]), rtol=0, atol=1e-3
    )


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
