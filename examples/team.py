"""PPO with one policy for all agents of a PettingZoo parallel environment.

python examples/team.py mpe/simple_spread
python examples/team.py mpe/simple_speaker_listener          (unlike agents)
python examples/team.py butterfly/knights_archers_zombies    (agents that die)
"""

import argparse
import functools
import time

import mpe2  # noqa: F401 (it registers its environments)
import pettingzoo
import torch
from tensordict import TensorDict
from torch import nn

import tensorspecs as ts

ENVS, HORIZON, EPOCHS, MINIBATCHES, WIDTH = 16, 50, 4, 4, 64
GAMMA, LAMBDA, CLIP, ENTROPY, RATE = 0.95, 0.9, 0.2, 0.01, 3e-3


class Game:
    """One environment, with the `rows` of its agents' next step."""

    def __init__(self, make, seed):
        self.env = make()
        self.team = ts.Team(self.env)  # Sequences and Graphs need max_len=, to be stacked
        self.observe(*self.env.reset(seed=seed))

    def observe(self, observations, infos):
        seen, alive = self.team.encode(observations, infos)
        obs = {"seen": seen, "agent": torch.arange(len(alive))}  # so that agents can act unalike
        self.rows = TensorDict({"obs": obs, "alive": alive, "legal": self.team.legal}, alive.shape)

    def step(self, actions):
        """What came of the actions. When no agent is left, a new episode begins."""
        actions = self.team.to_dict(actions, self.rows["alive"])
        observations, *outcomes, infos = self.env.step(actions)
        reward, ended, _ = self.team.outcomes(*outcomes)
        self.observe(observations, infos)
        result = {"reward": reward, "ended": ended, "next": self.rows}
        if not self.rows["alive"].any():
            self.observe(*self.env.reset())
        return TensorDict(result, reward.shape)


class Agent(nn.Module):
    def __init__(self, team):
        super().__init__()
        obs = ts.Composite(seen=team.observation_spec, agent=ts.Categorical(len(team.agents)))
        self.actor, self.mask_of = ts.nn.Encoder(obs, WIDTH), team.mask_of
        self.head = ts.nn.Head(team.action_spec, WIDTH, std="param")
        self.critic = nn.Sequential(ts.nn.Encoder(obs, WIDTH), nn.Linear(WIDTH, 1))
        self.scale = ts.nn.Normalize(ts.Unbounded(()), center=False)  # of returns

    def policy(self, rows):
        return self.head(self.actor(rows["obs"]), self.mask_of(rows["legal"], rows["obs", "agent"]))

    def value(self, rows):
        return self.scale.inverse(self.critic(rows["obs"])[..., 0])


@torch.no_grad()
def rollout(agent, games):
    """The rows of the agents that acted in `HORIZON` steps, with their advantages."""
    steps = []
    for _ in range(HORIZON):
        rows = torch.stack([game.rows for game in games])
        policy = agent.policy(rows)
        action = policy.sample()
        rows.update({"action": action, "log_prob": policy.log_prob(action)})
        results = torch.stack([game.step(action[i]) for i, game in enumerate(games)])
        steps.append(rows.update(results))
    data = torch.stack(steps)  # of shape (HORIZON, ENVS, agents)
    values = agent.value(data)
    advantages = data["reward"] + GAMMA * agent.value(data["next"]) * ~data["ended"] - values
    for t in reversed(range(HORIZON - 1)):
        advantages[t] += GAMMA * LAMBDA * advantages[t + 1] * data["next", "alive"][t]
    data["advantage"], data["target"] = advantages, advantages + values
    return data.exclude("next")[data["alive"]]


def update(agent, optimizer, data):
    agent.scale.update(data["target"])
    advantages = data["advantage"]
    data["advantage"] = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    for _ in range(EPOCHS):
        for index in torch.randperm(len(data)).chunk(MINIBATCHES):
            rows = data[index]
            policy, advantage = agent.policy(rows), rows["advantage"]
            ratio = (policy.log_prob(rows["action"]) - rows["log_prob"]).exp()
            gain = torch.min(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
            error = agent.scale(agent.value(rows) - rows["target"]).square()
            optimizer.zero_grad()
            (error - gain - ENTROPY * policy.entropy(unit=True)).mean().backward()
            nn.utils.clip_grad_norm_([*agent.actor.parameters(), *agent.head.parameters()], 0.5)
            optimizer.step()


def train(make, steps, seed):
    torch.manual_seed(seed)
    games = [Game(make, seed * ENVS + i) for i in range(ENVS)]
    agent = Agent(games[0].team)
    optimizer = torch.optim.Adam(agent.parameters(), RATE)
    for done in range(0, steps, ENVS * HORIZON):
        optimizer.param_groups[0]["lr"] = RATE * (1 - done / steps)
        update(agent, optimizer, rollout(agent, games))
    return agent


@torch.no_grad()
def evaluate(make, episodes, agent=None):
    """The return of each episode, averaged over the team. Without an agent, play is random."""
    game, returns = Game(make, 10**9), torch.zeros(episodes)  # a seed that training never used
    for episode in range(episodes):
        is_running = True
        while is_running:
            if agent is None:
                actions = game.team.action_spec.rand(game.rows.shape, mask=game.team.action_mask)
            else:
                actions = agent.policy(game.rows).mode
            result = game.step(actions)
            returns[episode] += result["reward"].mean()
            is_running = result["next", "alive"].any()
    return returns


def run(name, steps=48_000, seed=0, episodes=200):
    torch.set_num_threads(1)
    make, start = functools.partial(pettingzoo.make, "parallel", name), time.process_time()
    agent = train(make, steps, seed)
    print(f"{name}, seed {seed}: trained in {time.process_time() - start:.0f} s of CPU")
    for player, policy in (("PPO", agent), ("random play", None)):
        returns = evaluate(make, episodes, policy)
        error = returns.std() / episodes**0.5
        print(f"{player}: {returns.mean():.2f}, standard error {error:.2f}, in {episodes} episodes")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, argument_default=argparse.SUPPRESS)
    parser.add_argument("name", help="a PettingZoo id")
    for option in ("--steps", "--seed", "--episodes"):
        parser.add_argument(option, type=int)
    run(**vars(parser.parse_args()))
