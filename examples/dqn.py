"""A masked double DQN on a packed replay store, against a random player at a PettingZoo game.

python examples/dqn.py classic/connect_four      (or classic/tictactoe)
"""

import argparse
import copy
import time

import gymnasium as gym
import numpy as np
import pettingzoo
import torch
from torch import nn

import tensorspecs as ts

ENVS, CAPACITY, BATCH, WIDTH = 16, 20_000, 128, 128
GAMMA, RATE, TARGET_EVERY = 0.9, 1e-3, 50


class AgainstRandom(gym.Env):
    """A game of two, whose other player moves at random and starts half of the games."""

    def __init__(self, name):
        self.game = pettingzoo.make("aec", name).unwrapped
        player = self.game.possible_agents[0]
        self.observation_space = self.game.observation_space(player)["observation"]
        self.action_space = self.game.action_space(player)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.game.reset(seed=seed)
        self.player = self.game.agents[self.np_random.integers(2)]
        return self.answer()

    def step(self, action):
        self.game.step(action)  # which raises for an illegal move
        board, info = self.answer()
        reward, ended = self.game.rewards[self.player], self.game.terminations[self.player]
        return board, reward, ended, False, info

    def answer(self):
        """Let the other player move, if it is its turn."""
        game = self.game
        if game.agent_selection != self.player and not game.terminations[self.player]:
            mask = game.observe(game.agent_selection)["action_mask"]
            game.step(self.np_random.choice(np.flatnonzero(mask)))
        seen = game.observe(self.player)
        return seen["observation"], {"action_mask": seen["action_mask"]}


class Agent(nn.Module):
    def __init__(self, envs):
        super().__init__()
        self.actions = ts.from_gymnasium(envs.single_action_space)
        board = ts.from_gymnasium(envs.single_observation_space)
        choices = ts.feature_dim(self.actions)
        self.states = ts.Composite(board=board, mask=ts.Binary(choices, dtype=torch.bool))
        self.q = nn.Sequential(ts.nn.Encoder(board, WIDTH), nn.Linear(WIDTH, choices))
        self.scale = ts.nn.Normalize(ts.Unbounded(()), center=False)  # of returns

    def observe(self, obs, info):
        return self.states.encode({"board": obs, "mask": info["action_mask"]}, batch_dims=1)

    @torch.no_grad()
    def act(self, state, epsilon=0.0):
        """The best legal action, or with the chance `epsilon` any legal one."""
        scores = self.q(state["board"])
        explores = torch.rand(len(scores), 1) < epsilon
        scores = torch.where(explores, torch.rand_like(scores), scores)
        # The fallback is for a finished game, whose action is never played or valued.
        return ts.from_features(
            self.actions, scores, mask=state["mask"], fallback=self.actions.rand()
        )

    def value(self, state, action):
        return (self.q(state["board"]) * ts.to_features(self.actions, action)).sum(-1)


def make(name, count):
    return gym.vector.SyncVectorEnv([lambda: AgainstRandom(name)] * count)


def update(agent, target, optimizer, batch):
    with torch.no_grad():
        future = target.value(batch["next"], agent.act(batch["next"]))
        goal = agent.scale(batch["reward"]) + GAMMA * future * ~batch["ended"]
    optimizer.zero_grad()
    nn.functional.huber_loss(agent.value(batch["state"], batch["action"]), goal).backward()
    optimizer.step()


def train(name, steps, seed):
    torch.manual_seed(seed)
    envs = make(name, ENVS)
    agent = Agent(envs)
    target, optimizer = copy.deepcopy(agent), torch.optim.Adam(agent.parameters(), RATE)
    layout = ts.Composite(
        state=agent.states,
        action=agent.actions,
        reward=ts.Unbounded(()),
        ended=ts.Binary(shape=(), dtype=torch.bool),
        next=agent.states,
    ).layout()
    store, stored = layout.zero((CAPACITY,)), 0

    state = agent.observe(*envs.reset(seed=seed * ENVS))
    live, returns = torch.ones(ENVS, dtype=torch.bool), torch.zeros(ENVS)
    for turn, done in enumerate(range(0, steps, ENVS)):
        action = agent.act(state, epsilon=max(0.05, 1 - 4 * done / steps))
        obs, reward, ended, cut, info = envs.step(agent.actions.to_numpy(action))
        step = {"state": state, "action": action, "reward": reward, "ended": ended}
        state = agent.observe(obs, info)
        rows = layout.encode({**step, "next": state}, batch_dims=1)
        count = int(live.sum())
        store[torch.arange(stored, stored + count) % CAPACITY] = rows[live]
        stored += count
        returns = GAMMA * returns * live + rows["reward"]
        agent.scale.update(returns[live])
        live = torch.from_numpy(~(ended | cut))  # the step after an episode's end only resets

        optimizer.param_groups[0]["lr"] = RATE * (1 - done / steps)
        update(agent, target, optimizer, store[torch.randint(min(stored, CAPACITY), (BATCH,))])
        if turn % TARGET_EVERY == 0:
            target.load_state_dict(agent.state_dict())
    return agent


def evaluate(agent, name, games, epsilon=0.0):
    """The shares of wins, draws and losses, from seeds that training never used."""
    envs, results, live = make(name, games), np.zeros(games), np.ones(games, dtype=bool)
    obs, info = envs.reset(seed=10**9)
    while live.any():
        action = agent.act(agent.observe(obs, info), epsilon)
        obs, reward, ended, cut, info = envs.step(agent.actions.to_numpy(action))
        results, live = results + reward * live, live & ~(ended | cut)
    return (results > 0).mean(), (results == 0).mean(), (results < 0).mean()


def run(name, steps=32_000, seed=0, games=1000):
    torch.set_num_threads(1)
    start = time.process_time()
    agent = train(name, steps, seed)
    print(f"{name}, seed {seed}: trained in {time.process_time() - start:.0f} s of CPU")
    for player, epsilon in (("DQN", 0.0), ("random play", 1.0)):
        wins, draws, losses = evaluate(agent, name, games, epsilon)
        print(f"{player}: {wins:.1%} wins, {draws:.1%} draws, {losses:.1%} losses in {games} games")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, argument_default=argparse.SUPPRESS)
    parser.add_argument("name", help="a PettingZoo id")
    for option in ("--steps", "--seed", "--games"):
        parser.add_argument(option, type=int)
    run(**vars(parser.parse_args()))
