"""Packed values against what an expert would write by hand: calls, replay, acting and PPO.

The hand-written code checks nothing. Its policy has one squashed Normal for all boxes, whose
entropy it estimates from one sample, and a Categorical for each choice.
"""

import math
import statistics
import time
from functools import partial

import numpy as np
import torch
from torch import distributions as td
from torch import nn
from torch.nn.functional import softplus
from torch.testing import assert_close

import tensorspecs as ts
from benchmarks.timing import AGENTS, BY_HAND, Figure, microseconds, ratio, span, table
from benchmarks.trees import ByHand, fresh, tree
from tensorspecs.testing.values import identical, map_tensors

SIZES = [(17, 1), (17, 48), (64, 1), (64, 48)]
BOXES, CHOICES = [3, 2, 6, 1], [3, 5, 4, 7, 2, 9, 6, 12]
ENVS, HORIZON, EPOCHS, MINIBATCH, ROUNDS = 8, 128, 4, 128, 15


def calls(count, rows, device):
    """How many times faster each call is."""
    spec = tree(count, device, dict)
    layout, hand = spec.layout(), ByHand(spec, device)
    value = spec.rand((rows,))
    far, arrays = map_tensors(value, lambda x: 2 * x), spec.to_numpy(value)
    x, far_x = layout.pack(value), layout.pack(far)
    pairs = {
        name: (partial(getattr(layout, name), x), partial(getattr(hand, name), value))
        for name in ("is_in", "valid", "to_unit", "to_features")
    }
    pairs["project"] = partial(layout.project, far_x), lambda: hand.project(fresh(far))
    pairs["encode"] = partial(layout.encode, arrays, batch_dims=1), partial(hand.encode, arrays)
    assert_close(pairs["to_unit"][0]().to_dict(), pairs["to_unit"][1]())
    for name, (ours, theirs) in pairs.items():
        assert name == "to_unit" or identical(ours(), theirs()), name
    pairs["rand"] = partial(layout.rand, (rows,)), partial(hand.rand, rows)
    assert all(spec.is_in(rand()) for rand in pairs["rand"])
    times = {name: microseconds(*pair, device=device) for name, pair in pairs.items()}
    return {name: theirs / ours for name, (ours, theirs) in times.items()}


def action_spec(device):
    boxes = {f"box{i}": ts.Bounded(-1 - i, 1 + i, (width,)) for i, width in enumerate(BOXES)}
    choices = {f"choice{i}": ts.Categorical(n) for i, n in enumerate(CHOICES)}
    return ts.Composite(boxes | choices, data_cls=dict).to(device)


def replay(device):
    """Store 16 steps from NumPy, draw 256, and make the features of both observations."""
    obs = tree(17, device, dict)
    spec = ts.Composite(obs=obs, action=action_spec(device), next=obs.clone(), data_cls=dict)
    layout, obs_layout, hand = spec.layout(), obs.layout(), ByHand(obs, device)
    full, arrays = spec.rand((4096,)), spec.to_numpy(spec.rand((16,)))
    store, rows = layout.pack(full), torch.randint(4096, (256,), device=device)

    def ours():
        store[32:48] = layout.encode(arrays, batch_dims=1)
        batch = store[rows]
        return [obs_layout.to_features(batch[key]) for key in ("obs", "next")]

    def write(target, data):
        for name, x in data.items():
            if isinstance(x, dict):
                write(target[name], x)
            else:
                target[name][32:48] = torch.as_tensor(x, device=device)

    def draw(source):
        return {name: draw(x) if isinstance(x, dict) else x[rows] for name, x in source.items()}

    def by_hand():
        write(full, arrays)
        batch = draw(full)
        return [hand.to_features(batch[key]) for key in ("obs", "next")]

    assert identical(tuple(ours()), tuple(by_hand()))
    return microseconds(ours, by_hand, device=device)


class HandPolicy:
    """Its params are all means, all log-scales and all logits, and its actions two tensors."""

    def __init__(self, params, radius):
        loc, log_scale, *logits = params.split([sum(BOXES)] * 2 + CHOICES, -1)
        self.normal = td.Normal(loc, log_scale.clamp(-10, 10).exp(), validate_args=False)
        self.choices = [td.Categorical(logits=x, validate_args=False) for x in logits]
        self.radius = radius

    def log_slope(self, z):
        return (4 * self.radius).log() - 2 * (z + softplus(-2 * z))

    def sample(self):
        picks = torch.stack([choice.sample() for choice in self.choices], -1)
        return self.radius * self.normal.sample().tanh(), picks

    def log_prob(self, action):
        z = (action[0] / self.radius).clamp(-1 + 1e-7, 1 - 1e-7).atanh()
        terms = [c.log_prob(x) for c, x in zip(self.choices, action[1].unbind(-1), strict=True)]
        return sum(terms, (self.normal.log_prob(z) - self.log_slope(z)).sum(-1))

    def entropy(self):
        boxes = (self.normal.entropy() + self.log_slope(self.normal.rsample())).sum(-1)
        return sum((choice.entropy() for choice in self.choices), boxes)


def radii(device):
    return torch.cat([torch.full((n,), 1.0 + i, device=device) for i, n in enumerate(BOXES)])


def check_policies(layout, device):
    """Both give one action the same score."""
    params = torch.randn(8, ts.param_dim(layout), device=device) / 3
    *boxes, logits = params.split([*[2 * n for n in BOXES], sum(CHOICES)], -1)
    halves = [box.chunk(2, -1)[half] for half in (0, 1) for box in boxes]
    ours = ts.distribution(layout, params)
    theirs = HandPolicy(torch.cat([*halves, logits], -1), radii(device))
    action = ours.sample()
    values = list(action.values())
    flat = torch.cat(values[: len(BOXES)], -1), torch.stack(values[len(BOXES) :], -1)
    assert_close(ours.log_prob(action), theirs.log_prob(flat), rtol=1e-3, atol=1e-3)


def acting(rows, device):
    """Build the distribution, sample, and score the sample."""
    layout, radius = action_spec(device).layout(), radii(device)
    check_policies(layout, device)
    params = torch.randn(rows, ts.param_dim(layout), device=device) / 3

    @torch.no_grad()
    def act(make):
        policy = make(params)
        return policy.log_prob(policy.sample())

    makers = partial(ts.distribution, layout), partial(HandPolicy, radius=radius)
    return microseconds(*[partial(act, make) for make in makers], device=device)


class PackedGlue:
    """All that a PPO loop needs to know about the spaces."""

    def __init__(self, obs):
        self.obs, self.action = obs.layout(), action_spec("cpu").layout()
        self.policy, self.stack = partial(ts.distribution, self.action), torch.cat

    def features(self, arrays):
        return self.obs.to_features(self.obs.encode(arrays, batch_dims=1))

    def for_env(self, action):
        return action.numpy()

    def take(self, actions, rows):
        return actions[rows]


class HandGlue:
    def __init__(self, obs):
        self.obs, self.policy = ByHand(obs, "cpu"), partial(HandPolicy, radius=radii("cpu"))
        self.names = list(action_spec("cpu").keys())

    def features(self, arrays):
        def tensors(data):
            return {
                name: tensors(x) if isinstance(x, dict) else torch.from_numpy(x)
                for name, x in data.items()
            }

        return self.obs.to_features(tensors(arrays))

    def for_env(self, action):
        boxes = np.split(action[0].numpy(), np.cumsum(BOXES)[:-1], -1)
        return dict(zip(self.names, [*boxes, *action[1].numpy().T], strict=True))

    def stack(self, actions):
        return [torch.cat(column) for column in zip(*actions, strict=True)]

    def take(self, actions, rows):
        return [x[rows] for x in actions]


class Run:
    """PPO with two networks of width 64, on a batched environment that does almost no work."""

    def __init__(self, make_glue):
        obs = tree(17, "cpu", dict)
        self.glue = make_glue(obs)
        self.frames = [obs.to_numpy(obs.rand((ENVS,))) for _ in range(HORIZON)]
        outputs = ts.param_dim(action_spec("cpu")), 1
        self.actor, self.critic = (mlp(ts.feature_dim(obs), n) for n in outputs)
        self.optimizer = torch.optim.Adam([*self.actor.parameters(), *self.critic.parameters()])
        self.least = {"rollout": math.inf, "update": math.inf}

    @torch.no_grad()
    def rollout(self):
        glue, steps = self.glue, []
        for arrays in self.frames:
            x = glue.features(arrays)
            policy = glue.policy(self.actor(x))
            action = policy.sample()
            sent = glue.for_env(action)
            reward = (sent["choice0"] == arrays["leaf1"] % 3) - sent["box0"][:, 0] ** 2
            steps.append((x, policy.log_prob(action), torch.from_numpy(reward).float(), action))
        *columns, actions = zip(*steps, strict=True)
        x, log_prob, reward = map(torch.stack, columns)
        values, advantage = self.critic(x)[..., 0], torch.zeros(HORIZON + 1, ENVS)
        errors = reward + 0.99 * values.roll(-1, 0) - values
        for t in reversed(range(HORIZON)):
            advantage[t] = errors[t] + 0.94 * advantage[t + 1]
        columns = x, log_prob, advantage[:-1], advantage[:-1] + values
        self.data = [column.flatten(0, 1) for column in columns]
        self.actions = glue.stack(actions)

    def update(self):
        for _ in range(EPOCHS):
            for rows in torch.randperm(ENVS * HORIZON).split(MINIBATCH):
                x, old, advantage, target = (column[rows] for column in self.data)
                policy = self.glue.policy(self.actor(x))
                ratio = (policy.log_prob(self.glue.take(self.actions, rows)) - old).exp()
                gain = torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
                error = (self.critic(x)[:, 0] - target).square()
                self.optimizer.zero_grad()
                (error - gain - 0.003 * policy.entropy()).mean().backward()
                self.optimizer.step()

    def advance(self):
        for phase in self.least:
            start = time.process_time()
            getattr(self, phase)()
            self.least[phase] = min(self.least[phase], time.process_time() - start)


def mlp(inputs, outputs):
    hidden = nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh()
    return nn.Sequential(*hidden, nn.Linear(64, outputs))


def ppo():
    """The least CPU times of an iteration, on the host."""
    runs = Run(PackedGlue), Run(HandGlue)
    assert identical(*[run.glue.features(runs[0].frames[0]) for run in runs])
    for _ in range(ROUNDS):
        for run in runs:
            run.advance()
    return [1e6 * sum(run.least.values()) for run in runs]


def main(device):
    ratios = [calls(count, rows, device) for count, rows in SIZES]
    header = ["times faster than by hand", *[f"{count} x {rows}" for count, rows in SIZES]]
    table(header, [(name, *[found[name] for found in ratios]) for name in sorted(ratios[0])])
    every = [ratio for found in ratios for ratio in found.values()]
    work = {
        "replay": replay(device),
        "acting, 8 rows": acting(8, device),
        "acting, 48 rows": acting(48, device),
        "a PPO iteration": ppo(),
    }
    rows = [(name, ours, theirs, f"{theirs / ours:.2f}") for name, (ours, theirs) in work.items()]
    table(["µs", "packed", "by hand", "times faster"], rows)
    gains = {name: ratio(theirs / ours) for name, (ours, theirs) in work.items()}
    mean = ratio(statistics.geometric_mean(every))
    return [
        Figure(BY_HAND, "calls on packed values of 17 and 64 leaves: mean", mean, headline=True),
        Figure(BY_HAND, f"each of those {len(every)} workloads", span(every)),
        Figure(BY_HAND, "packed replay: store 16 steps, draw 256, make features", gains["replay"]),
        Figure(BY_HAND, "acting with a packed action of 12 entries", gains["acting, 8 rows"]),
        Figure(
            AGENTS, "PPO on packed values of 17 leaves", gains["a PPO iteration"], headline=True
        ),
    ]
