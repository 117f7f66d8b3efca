"""SAC for any Gymnasium environment with continuous actions. The specs supply all the rest.

python examples/sac.py Pendulum-v1              (--mean 12 starts from a saturated policy)
"""

import argparse
import copy
import time

import gymnasium as gym
import numpy as np
import torch
from torch import nn

import tensorspecs as ts

WARM_UP, BATCH, HIDDEN = 500, 128, 64
GAMMA, TAU, RATE = 0.98, 0.01, 2e-3


class Agent(nn.Module):
    def __init__(self, env):
        super().__init__()
        self.obs_spec = ts.from_gymnasium(env.observation_space)
        self.action_spec = ts.from_gymnasium(env.action_space)
        observed, self.actions = ts.feature_dim(self.obs_spec), ts.feature_dim(self.action_spec)
        self.actor = mlp(observed, ts.param_dim(self.action_spec))
        self.critics = nn.ModuleList(mlp(observed + self.actions, 1) for _ in range(2))
        self.targets = copy.deepcopy(self.critics).requires_grad_(False)
        self.log_temperature = nn.Parameter(torch.zeros(()))
        # A density depends on the units of the actions. This converts it to the range from -1 to 1.
        box = gym.spaces.flatten_space(env.action_space)
        radii = (box.high - box.low) / 2
        self.log_volume = float(np.log(radii[np.isfinite(radii) & (radii > 0)]).sum())

    def observe(self, obs):
        return ts.to_features(self.obs_spec, self.obs_spec.encode(obs), unit=True)

    def policy(self, x):
        return ts.distribution(self.action_spec, self.actor(x))

    def soft_value(self, critics, x):
        """The value of a fresh action with its entropy bonus, and its log-probability."""
        policy = self.policy(x)
        action = policy.rsample()
        log_prob = policy.log_prob(action) + self.log_volume
        q = q_values(critics, x, ts.to_features(self.action_spec, action, unit=True)).amin(0)
        return q - self.log_temperature.detach().exp() * log_prob, log_prob


def mlp(inputs, outputs):
    hidden = [nn.Linear(inputs, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, HIDDEN), nn.ReLU()]
    return nn.Sequential(*hidden, nn.Linear(HIDDEN, outputs))


def q_values(critics, x, action):
    return torch.stack([critic(torch.cat([x, action], -1))[:, 0] for critic in critics])


def update(agent, optimizer, batch):
    x, action, reward, next_x, ended = (torch.stack(column) for column in zip(*batch, strict=True))
    with torch.no_grad():
        target = reward + GAMMA * ~ended * agent.soft_value(agent.targets, next_x)[0]
    critic_loss = (q_values(agent.critics, x, action) - target).square().mean()
    value, log_prob = agent.soft_value(agent.critics, x)
    # The temperature steers the entropy towards -1 for each element of a scaled action.
    temperature_loss = agent.log_temperature * (agent.actions - log_prob.detach().mean())
    optimizer.zero_grad()
    value.mean().neg().backward(inputs=list(agent.actor.parameters()))
    (critic_loss + temperature_loss).backward()
    optimizer.step()
    for old, new in zip(agent.targets.parameters(), agent.critics.parameters(), strict=True):
        old.lerp_(new.detach(), TAU)


def train(name, steps, seed, mean):
    torch.manual_seed(seed)
    env, rng, replay = gym.make(name), np.random.default_rng(seed), []
    agent = Agent(env)
    with torch.no_grad():
        agent.actor[-1].bias[: agent.actions] += mean  # a box's params start with its means
    optimizer = torch.optim.Adam(agent.parameters(), RATE, fused=True)
    x = agent.observe(env.reset(seed=seed)[0])
    for step in range(steps):
        action = agent.policy(x).sample()
        obs, reward, ended, cut, _ = env.step(agent.action_spec.to_numpy(action))
        action, next_x = ts.to_features(agent.action_spec, action, unit=True), agent.observe(obs)
        replay.append((x, action, torch.tensor(float(reward)), next_x, torch.tensor(bool(ended))))
        x = agent.observe(env.reset()[0]) if ended or cut else next_x
        if step >= WARM_UP:
            update(agent, optimizer, [replay[i] for i in rng.integers(len(replay), size=BATCH)])
    return agent


@torch.no_grad()
def evaluate(agent, name, episodes):
    """The returns of the policy's mode, from seeds that training never used."""
    env, returns = gym.make(name), np.zeros(episodes)
    for episode in range(episodes):
        obs, over = env.reset(seed=10**9 + episode)[0], False
        while not over:
            action = agent.policy(agent.observe(obs)).mode
            obs, reward, ended, cut, _ = env.step(agent.action_spec.to_numpy(action))
            returns[episode] += reward
            over = ended or cut
    return returns


def run(name, steps=10_000, seed=0, mean=0.0, episodes=100):
    """Train, evaluate and report. Returns the agent."""
    torch.set_num_threads(1)
    wall, cpu = time.perf_counter(), time.process_time()
    agent = train(name, steps, seed, mean)
    times = f"{time.perf_counter() - wall:.0f} s ({time.process_time() - cpu:.0f} s of CPU)"
    score = f"mean return {evaluate(agent, name, episodes).mean():.1f} of {episodes} new episodes"
    print(f"{name}, seed {seed}, initial mean {mean:g}: trained in {times}; {score}")
    return agent


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, argument_default=argparse.SUPPRESS)
    parser.add_argument("name", help="a Gymnasium id")
    for option in ("--steps", "--seed", "--episodes"):
        parser.add_argument(option, type=int)
    parser.add_argument("--mean", type=float, help="added to the policy's means at the start")
    run(**vars(parser.parse_args()))
