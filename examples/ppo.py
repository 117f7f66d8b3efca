"""PPO for any Gymnasium environment. The specs supply all that depends on its spaces.

python examples/ppo.py CartPole-v1      (or Pendulum-v1, TicTacToe or auction:Auction-v0)
"""

import argparse
import time

import gymnasium as gym
import numpy as np
import torch
from tensordict import TensorDict
from torch import nn

import tensorspecs as ts

ENVS, HORIZON, EPOCHS, MINIBATCH = 32, 128, 8, 512
GAMMA, LAMBDA, CLIP, ENTROPY, RATE = 0.99, 0.95, 0.2, 0.003, 2e-3


class TicTacToe(gym.Env):
    """Against a random player, who starts half of the games. A win earns 1 and a loss -1."""

    observation_space = gym.spaces.MultiDiscrete([3] * 9, start=[-1] * 9)
    action_space = gym.spaces.Discrete(9)
    SQUARES = np.arange(9).reshape(3, 3)
    LINES = np.vstack([SQUARES, SQUARES.T, [0, 4, 8], [2, 4, 6]])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.board = np.zeros(9, dtype=np.int64)
        if self.np_random.random() < 0.5:
            self.play(self.np_random.integers(9), -1)
        return self.board.copy(), {"action_mask": self.board == 0}

    def play(self, square, player):
        if self.board[square]:
            raise ValueError(f"illegal move: square {square} is taken")
        self.board[square] = player
        return player if 3 * player in self.board[self.LINES].sum(1) else 0

    def step(self, action):
        winner = self.play(action, 1)
        if not winner and not self.board.all():
            winner = self.play(self.np_random.choice(np.flatnonzero(self.board == 0)), -1)
        over = bool(winner or self.board.all())
        return self.board.copy(), float(winner), over, False, {"action_mask": self.board == 0}


def layout(space):
    """Values of any space, packed under one key. A call then costs the same for any leaves."""
    return ts.Composite(value=ts.from_gymnasium(space)).layout()


class Agent(nn.Module):
    def __init__(self, envs):
        super().__init__()
        self.norm = ts.nn.Normalize(layout(envs.single_observation_space), clip=10)
        self.head = ts.nn.Head(layout(envs.single_action_space), 64, std="param")
        inputs = ts.feature_dim(self.norm.spec)
        self.actor, self.critic = mlp(inputs), mlp(inputs).append(nn.Linear(64, 1))
        self.to_mask = envs.metadata.get("to_mask", lambda mask: mask)  # see auction.py

    def observe(self, obs):
        """The packed observations, and their features."""
        obs = self.norm.spec.encode({"value": obs}, batch_dims=1)
        return obs, self.norm.spec.to_features(self.norm(obs))

    def policy(self, x, mask):  # the fallback is for a full board, whose step only resets
        return self.head(self.actor(x), {"value": self.to_mask(mask)}, fallback=0)

    def for_env(self, action):
        return action.numpy()["value"]


def mlp(inputs):
    return nn.Sequential(nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh())


def read_mask(info, live):
    """The mask of a vector environment, which has zeros for any environment that gave none."""
    if "action_mask" not in info:
        return None
    mask, is_missing = info["action_mask"], ~info["_action_mask"]
    if isinstance(mask, dict):
        if (is_missing & live).any():
            raise ValueError("a mask that is a dict must come with every reset and step")
        return mask
    mask = mask != 0
    mask[is_missing] = True
    return mask


def make(name, count):
    env = TicTacToe if name == "TicTacToe" else lambda: gym.make(name)
    return gym.vector.SyncVectorEnv([env] * count)


@torch.no_grad()
def rollout(agent, envs, obs, info, live):
    """`HORIZON` steps with their advantages, and the state from which to go on."""
    steps, observations, actions = [], [], []
    for _ in range(HORIZON):
        (seen, x), mask = agent.observe(obs), read_mask(info, live)
        policy = agent.policy(x, mask)
        action = policy.sample()
        observations.append(seen)
        actions.append(action)
        obs, reward, ended, cut, info = envs.step(agent.for_env(action))
        step = {"x": x, "log_prob": policy.log_prob(action), "live": live}
        step |= {"reward": reward.astype(np.float32), "ended": ended}
        steps.append(TensorDict(step if mask is None else {**step, "mask": mask}, [ENVS]))
        live = ~(ended | cut)  # the step after an episode's end only resets
    masks = [step["mask"] for step in steps if torch.is_tensor(step.get("mask", None))]
    if masks:
        for step in steps:  # where no environment gave a mask, all was allowed
            step.setdefault("mask", torch.ones_like(masks[0]))
    data = torch.stack(steps)
    values = agent.critic(torch.cat([data["x"], agent.observe(obs)[1][None]]))[..., 0]
    errors = data["reward"] + GAMMA * values[1:] * ~data["ended"] - values[:-1]
    advantages = torch.zeros_like(values)
    for t in reversed(range(HORIZON)):
        advantages[t] = (errors[t] + GAMMA * LAMBDA * advantages[t + 1]) * data["live"][t]
    data["advantage"], data["target"] = advantages[:-1], (advantages + values)[:-1]
    agent.norm.update(torch.stack(observations))
    return data[data["live"]], torch.stack(actions)[data["live"]], (obs, info, live)


def update(agent, optimizer, data, actions):
    data["advantage"] = (data["advantage"] - data["advantage"].mean()) / data["advantage"].std()
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(data)).chunk(ENVS * HORIZON // MINIBATCH):
            batch, action = data[rows], actions[rows]
            policy, advantage = agent.policy(batch["x"], batch.get("mask")), batch["advantage"]
            ratio = (policy.log_prob(action) - batch["log_prob"]).exp()
            gain = torch.min(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
            error = (agent.critic(batch["x"])[:, 0] - batch["target"]).square()
            optimizer.zero_grad()
            (error - gain - ENTROPY * policy.given(action).entropy()).mean().backward()
            nn.utils.clip_grad_norm_([*agent.actor.parameters(), *agent.head.parameters()], 0.5)
            optimizer.step()


def train(name, steps, seed):
    """The agent, and the mean return of recent training episodes after each update."""
    torch.manual_seed(seed)
    episodes = gym.wrappers.vector.RecordEpisodeStatistics(make(name, ENVS))
    envs = gym.wrappers.vector.NormalizeReward(episodes, GAMMA)
    agent, curve = Agent(envs), {}
    optimizer = torch.optim.Adam(agent.parameters(), RATE)
    state = (*envs.reset(seed=seed * ENVS), np.ones(ENVS, dtype=bool))
    for done in range(0, steps, ENVS * HORIZON):
        optimizer.param_groups[0]["lr"] = RATE * (1 - done / steps)
        data, actions, state = rollout(agent, envs, *state)
        update(agent, optimizer, data, actions)
        if episodes.return_queue:
            curve[done + ENVS * HORIZON] = np.mean(episodes.return_queue)
    return agent, curve


@torch.no_grad()
def evaluate(agent, name, episodes):
    """The returns of the policy's mode, from seeds that training never used."""
    envs, returns, live = make(name, episodes), np.zeros(episodes), np.ones(episodes, dtype=bool)
    obs, info = envs.reset(seed=10**9)
    while live.any():
        action = agent.policy(agent.observe(obs)[1], read_mask(info, live)).mode
        obs, reward, ended, cut, info = envs.step(agent.for_env(action))
        returns, live = returns + reward * live, live & ~(ended | cut)
    return returns


def run(name, steps=200_000, seed=0, episodes=500):
    """Train, evaluate and report. Returns the learning curve."""
    torch.set_num_threads(1)
    wall, cpu = time.perf_counter(), time.process_time()
    agent, curve = train(name, steps, seed)
    times = f"{time.perf_counter() - wall:.0f} s ({time.process_time() - cpu:.0f} s of CPU)"
    returns = evaluate(agent, name, episodes)
    scores = f"mean return {returns.mean():.2f}, positive in {(returns > 0).mean():.1%}"
    print(f"{name}, seed {seed}: trained in {times}; {scores} of {episodes} new episodes")
    return curve


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, argument_default=argparse.SUPPRESS)
    parser.add_argument("name", help="a Gymnasium id, or TicTacToe")
    for option in ("--steps", "--seed", "--episodes"):
        parser.add_argument(option, type=int)
    run(**vars(parser.parse_args()))
