"""A PPO iteration on stacked frames and lists of entities, against a twin in torch and NumPy.

Both replay the same recorded observations through the same network and loss. They differ in how
they encode, pad and normalise observations, and in the distribution.
"""

import math
import time

import numpy as np
import torch
from torch import distributions as td
from torch import nn
from torch.testing import assert_close

import tensorspecs as ts
from benchmarks.timing import AGENTS, Figure, table

ENVS, HORIZON, EPOCHS, MINIBATCH, ROUNDS = 8, 32, 4, 64, 7
SLOTS, KINDS, MOVES, WIDTH = 16, 4, 6, 128
UNIT = ts.Composite(state=ts.Unbounded(6), kind=ts.Categorical(KINDS))
OBSERVATION = ts.Composite(
    frames=ts.Bounded(0, 255, (4, 84, 84), dtype=torch.uint8),
    units=ts.Sequence(UNIT, SLOTS, stack=True),
)


def observation(rng):
    """As a vector environment gives it."""
    units = tuple(
        {"state": rng.normal(5, 3, (n, 6)).astype(np.float32), "kind": rng.integers(KINDS, size=n)}
        for n in rng.integers(1, SLOTS + 1, ENVS)
    )
    return {"frames": rng.integers(256, size=(ENVS, 4, 84, 84), dtype=np.uint8), "units": units}


def nature_cnn():
    layers = [nn.Conv2d(4, 32, 8, 4), nn.ReLU(), nn.Conv2d(32, 64, 4, 2), nn.ReLU()]
    layers += [nn.Conv2d(64, 64, 3), nn.ReLU(), nn.Flatten(), nn.Linear(3136, WIDTH)]
    return nn.Sequential(*layers)


def one_convolution():
    return nn.Sequential(nn.Conv2d(4, 8, 12, 12), nn.ReLU(), nn.Flatten(), nn.Linear(392, WIDTH))


class Agent(nn.Module):
    def __init__(self, make_cnn):
        super().__init__()
        self.cnn, self.per_unit = make_cnn(), nn.Linear(6 + KINDS, WIDTH)
        self.critic = nn.Linear(WIDTH, 1)

    def forward(self, obs):
        frames, units, live = self.inputs(obs)
        hidden = (self.cnn(frames) + (self.per_unit(units).relu() * live[..., None]).sum(1)).tanh()
        return self.policy(hidden), self.critic(hidden)[:, 0]


class Ours(Agent):
    def __init__(self, make_cnn):
        super().__init__(make_cnn)
        self.norm = ts.nn.Normalize(OBSERVATION, clip=10)
        self.head = ts.nn.Head(ts.Categorical(MOVES), WIDTH)

    def encode(self, obs):
        return OBSERVATION.encode(obs, batch_dims=1)

    def join(self, steps):
        return torch.cat(steps)

    def take(self, obs, rows):
        return obs[rows]

    def learn_statistics(self, obs):
        self.norm.update(obs)

    def inputs(self, obs):
        obs = self.norm(obs)
        units = obs["units"]
        live = torch.arange(SLOTS) < units["length"][:, None]
        return obs["frames"], ts.to_features(UNIT, units["items"]), live

    def policy(self, hidden):
        return self.head(hidden)

    def to_numpy(self, action):
        return self.head.spec.to_numpy(action)


class Twin(Agent):
    def __init__(self, make_cnn):
        super().__init__(make_cnn)
        self.frame_norm, self.state_norm = FrameNorm(), RunningNorm()
        self.head = nn.ModuleDict({"linear": nn.Linear(WIDTH, MOVES)})

    def encode(self, obs):
        state, kind = np.zeros((ENVS, SLOTS, 6), np.float32), np.zeros((ENVS, SLOTS), np.int64)
        live = np.zeros((ENVS, SLOTS), bool)
        for i, row in enumerate(obs["units"]):
            n = len(row["kind"])
            state[i, :n], kind[i, :n], live[i, :n] = row["state"], row["kind"], True
        return [torch.from_numpy(x) for x in (obs["frames"].copy(), state, kind, live)]

    def join(self, steps):
        return [torch.cat(column) for column in zip(*steps, strict=True)]

    def take(self, obs, rows):
        return [x[rows] for x in obs]

    def learn_statistics(self, obs):
        frames, state, _, live = obs
        self.frame_norm.update(frames)
        self.state_norm.update(state[live])

    def inputs(self, obs):
        frames, state, kind, live = obs
        units = torch.cat([self.state_norm(state), nn.functional.one_hot(kind, KINDS).float()], -1)
        return self.frame_norm(frames), units, live

    def policy(self, hidden):
        return td.Categorical(logits=self.head.linear(hidden), validate_args=False)

    def to_numpy(self, action):
        return action.numpy()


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


class FrameNorm:
    """The running mean and standard deviation of each channel, from counts of the 256 values."""

    def __init__(self):
        self.counts, self.offset, self.scale = torch.zeros(4, 256, dtype=torch.float64), 0.0, 1.0

    def update(self, frames):
        for counts, channel in zip(self.counts, frames.unbind(1), strict=True):
            counts += channel.flatten().bincount(minlength=256)
        shares, values = self.counts / self.counts.sum(1, keepdim=True), torch.arange(256)
        mean = (shares * values).sum(1)
        std = (shares * (values - mean[:, None]).square()).sum(1).sqrt()
        self.offset, self.scale = mean.float().view(4, 1, 1), std.float().view(4, 1, 1) + 1e-8

    def __call__(self, frames):
        return frames.float().sub_(self.offset).div_(self.scale).clamp_(-10, 10)


@torch.no_grad()
def rollout(agent, recorded):
    steps, actions, scores = [], [], []
    for obs in recorded:
        steps.append(agent.encode(obs))
        policy, _ = agent(steps[-1])
        actions.append(policy.sample())
        scores.append(policy.log_prob(actions[-1]))
        agent.to_numpy(actions[-1])
    return agent.join(steps), torch.cat(actions), torch.cat(scores)


def update(agent, optimizer, obs, actions, scores):
    advantages = torch.randn(len(actions))
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(actions)).split(MINIBATCH):
            (policy, value), advantage = agent(agent.take(obs, rows)), advantages[rows]
            ratio = (policy.log_prob(actions[rows]) - scores[rows]).exp()
            gain = torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
            optimizer.zero_grad()
            ((value - advantage).square() - gain - 0.01 * policy.entropy()).mean().backward()
            optimizer.step()
    agent.learn_statistics(obs)


def check(ours, twin, recorded):
    """With the same weights and statistics, both give the same policy and values."""
    twin.load_state_dict(dict(ours.named_parameters()))
    results = []
    for agent in (ours, twin):
        agent.learn_statistics(agent.join([agent.encode(obs) for obs in recorded]))
        policy, value = agent(agent.encode(recorded[0]))
        results.append((policy.probs, value))
    assert_close(*results)


def compare(name, make_cnn):
    rng = np.random.default_rng(0)
    recorded = [observation(rng) for _ in range(HORIZON)]
    agents = Ours(make_cnn), Twin(make_cnn)
    check(*agents, recorded)
    optimizers = [torch.optim.Adam(agent.parameters(), 1e-4) for agent in agents]
    acting, learning = [math.inf] * 2, [math.inf] * 2
    for _ in range(ROUNDS):
        for i, agent in enumerate(agents):
            start = time.process_time()
            data = rollout(agent, recorded)
            middle = time.process_time()
            update(agent, optimizers[i], *data)
            acting[i] = min(acting[i], middle - start)
            learning[i] = min(learning[i], time.process_time() - middle)
    ratio = (acting[1] + learning[1]) / (acting[0] + learning[0])
    return name, *[1e3 * x for x in (*acting, *learning)], f"{ratio:.2f}"


def main(device):
    """This runs on the host, whatever the device."""
    header = ["ms for 256 steps", "acting", "by hand", "learning", "by hand", "times faster"]
    networks = {"Nature CNN": nature_cnn, "one convolution": one_convolution}
    rows = table(header, (compare(*item) for item in networks.items()))
    label = "PPO on frames and entities: the Nature CNN, one convolution"
    return [Figure(AGENTS, label, ", ".join(row[-1] for row in rows), headline=True)]


if __name__ == "__main__":
    main("cpu")
