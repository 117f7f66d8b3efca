"""The PPO example against its twins, which have an encoder written by hand for one task.

All else is shared. `python -m benchmarks.ppo` trains both on three seeds and prints their scores,
which takes about 15 minutes. `make bench` only times their updates.
"""

import math
import sys
import time
from functools import partial
from importlib import import_module
from pathlib import Path

import torch
from torch import nn
from torch.nn.functional import one_hot

from benchmarks.timing import AGENTS, Figure, ratio, table

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
ppo = import_module("ppo")
WIDTH, ROUNDS, SEEDS = ppo.WIDTH, 9, (0, 1, 2)


def two_layers(inputs, activation):
    return nn.Sequential(
        nn.Linear(inputs, WIDTH), activation(), nn.Linear(WIDTH, WIDTH), activation()
    )


class CartPole(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = two_layers(4, nn.Tanh)

    def forward(self, obs, items):
        return self.layers(obs), {}


class DoorKey(nn.Module):
    """One convolution on the cells' codes, which are at most 10."""

    def __init__(self):
        super().__init__()
        self.view = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.Flatten())
        self.view.extend([nn.Linear(16 * 7 * 7, WIDTH), nn.ReLU()])
        self.layers = two_layers(WIDTH + 4, nn.Tanh)

    def forward(self, obs, items):
        view = self.view(obs["image"].permute(0, 3, 1, 2).float() / 5)
        return self.layers(torch.cat([view, one_hot(obs["direction"], 4)], -1)), {}


class Hunt(nn.Module):
    """The same layers on each animal, and the maximum and the mean of those that are there."""

    def __init__(self):
        super().__init__()
        self.animal, self.layers = two_layers(5, nn.ReLU), two_layers(2 * WIDTH + 5, nn.Tanh)

    def forward(self, obs, items):
        animals, count = obs["animals", "items"], obs["animals", "length"][:, None]
        features = torch.cat([animals["place"] / 50 - 1, one_hot(animals["species"], 3)], -1)
        each = self.animal(features) * (torch.arange(8) < count)[..., None]
        own = [obs["place"] / 50 - 1, one_hot(obs["wanted"], 3)]
        hidden = self.layers(torch.cat([each.amax(1), each.sum(1) / count, *own], -1))
        return hidden, {"animals": each}


#: Each task's id, its twin's encoder, and the steps of a whole run.
TASKS = {
    "CartPole": ("CartPole-v1", CartPole, 100_000),
    "MiniGrid's DoorKey": ("doorkey:DoorKey-v0", DoorKey, 100_000),
    "the hunt": ("hunt:Hunt-v0", Hunt, 100_000),
}


def twin_of(make_encoder, envs):
    agent, encoder = ppo.Agent(envs), make_encoder()
    for weight in encoder.parameters():
        if weight.ndim > 1:  # as is usual for PPO; with torch's default, DoorKey is not learned
            nn.init.orthogonal_(weight, 2**0.5)
    encoder.spec, agent.encoder = agent.encoder.spec, encoder
    return agent


def least_times(name, makers):
    """The least CPU time that an update of each agent has taken, when they take turns."""
    runs = [ppo.train(name, 10**9, 0, make_agent) for make_agent in makers]
    least = [math.inf] * len(runs)
    for _ in range(ROUNDS):
        for i, run in enumerate(runs):
            start = time.process_time()
            next(run)
            least[i] = min(least[i], time.process_time() - start)
    return least


def main(device):
    """The example runs on the host, whatever the device."""
    rows = []
    for task, (name, make_encoder, _) in TASKS.items():
        ours, twin = least_times(name, [ppo.Agent, partial(twin_of, make_encoder)])
        rows.append((task, 1e3 * ours, 1e3 * twin, ratio(twin / ours)))
    table(["ms for 4,096 steps", "Encoder", "by hand", "times faster"], rows)
    label = "the PPO example against hand-written encoders: a vector, a grid, entities"
    return [Figure(AGENTS, label, ", ".join(row[-1] for row in rows), headline=True)]


def print_scores(tasks):
    torch.set_num_threads(1)
    for task, (name, make_encoder, steps) in TASKS.items():
        if tasks and name not in tasks:
            continue
        for label, make_agent in [
            ("Encoder", ppo.Agent),
            ("by hand", partial(twin_of, make_encoder)),
        ]:
            agents = [list(ppo.train(name, steps, seed, make_agent))[-1][0] for seed in SEEDS]
            scores = [ppo.evaluate(agent, name, 500).mean() for agent in agents]
            print(f"{task}, {label}: {', '.join(f'{x:.3g}' for x in scores)}", flush=True)


if __name__ == "__main__":
    print_scores(sys.argv[1:])
