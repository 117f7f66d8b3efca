"""PPO for any Gymnasium environment. The specs supply all that depends on its spaces.

python examples/ppo.py CartPole-v1      (or minigrid:MiniGrid-DoorKey-5x5-v0, or hunt:Hunt-v0)

What spaces cannot say comes from the environment's `metadata`: "max_len" and "pointers" as in
hunt.py, and "to_mask" as in auction.py.
"""

import argparse
import time

import gymnasium as gym
import numpy as np
import torch
from tensordict import TensorDict
from torch import nn

import tensorspecs as ts

ENVS, HORIZON, EPOCHS, MINIBATCH, WIDTH = 32, 128, 8, 512, 64
GAMMA, LAMBDA, CLIP, ENTROPY, VALUE, RATE = 0.99, 0.95, 0.2, 0.003, 0.5, 2e-3
LONGEST_EPISODE = 5000  # in evaluation, as an environment need have no time limit
HINTS = {"max_len": None, "pointers": {}, "to_mask": lambda mask: mask}


class Agent(nn.Module):
    def __init__(self, envs):
        super().__init__()
        self.hints = HINTS | envs.metadata
        obs_spec = ts.from_gymnasium(envs.single_observation_space, max_len=self.hints["max_len"])
        self.encoder = ts.nn.Encoder(obs_spec, WIDTH)
        self.head = ts.nn.Head(
            ts.from_gymnasium(envs.single_action_space),
            WIDTH,
            "param",
            given=self.hints["pointers"],
        )
        self.critic = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 1))
        self.returns = ts.nn.Normalize(ts.Unbounded(()), clip=10, center=False)

    def observe(self, obs):
        return self.encoder.spec.encode(obs, batch_dims=1)

    def forward(self, obs, mask):
        """The policy and the value. The fallback is for a last step, which may allow nothing."""
        hidden, items = self.encoder(obs, items=True)
        scores = {
            pointer: torch.where(
                self.encoder.spec[key].live(obs[key]),
                (items[key] * hidden[:, None]).sum(-1) / WIDTH**0.5,
                -torch.inf,
            )
            for pointer, key in self.hints["pointers"].items()
        }
        return self.head(hidden, self.hints["to_mask"](mask), 0, scores), self.critic(hidden)[:, 0]

    def for_env(self, action):
        return self.head.spec.to_numpy(action)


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
    return gym.vector.SyncVectorEnv([lambda: gym.make(name)] * count)


@torch.no_grad()
def rollout(agent, envs, store, obs, info, live, returns):
    """Fills the store. Gives the rest of each step, and the state from which to go on."""
    steps = []
    for t in range(HORIZON):
        seen, mask = agent.observe(obs), read_mask(info, live)
        policy, value = agent(seen, mask)
        action = policy.sample()
        store[t] = {"obs": seen, "action": action}
        obs, reward, ended, cut, info = envs.step(agent.for_env(action))
        returns = (GAMMA * returns + reward.astype(np.float32)) * live
        step = {"log_prob": policy.log_prob(action), "value": value, "live": live}
        step |= {"reward": reward.astype(np.float32), "returns": returns, "ended": ended}
        steps.append(TensorDict(step if mask is None else {**step, "mask": mask}, [ENVS]))
        live = ~(ended | cut)  # the step after an episode's end only resets
    masks = [step["mask"] for step in steps if torch.is_tensor(step.get("mask", None))]
    if masks:
        for step in steps:  # where no environment gave a mask, all was allowed
            step.setdefault("mask", torch.ones_like(masks[0]))
    data = torch.stack(steps)
    agent.returns.update(data["returns"][data["live"]])
    values = torch.cat([data["value"], agent(agent.observe(obs), read_mask(info, live))[1][None]])
    errors = agent.returns(data["reward"]) + GAMMA * values[1:] * ~data["ended"] - values[:-1]
    advantages = torch.zeros_like(values)
    for t in reversed(range(HORIZON)):
        advantages[t] = (errors[t] + GAMMA * LAMBDA * advantages[t + 1]) * data["live"][t]
    data["advantage"], data["target"] = advantages[:-1], (advantages + values)[:-1]
    return data, (obs, info, live, returns)


def update(agent, optimizer, store, data):
    store, data = store[data["live"]], data[data["live"]]
    data["advantage"] = (data["advantage"] - data["advantage"].mean()) / (
        data["advantage"].std() + 1e-8
    )
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(data)).chunk(ENVS * HORIZON // MINIBATCH):
            step, batch = store[rows], data[rows]
            policy, value = agent(step["obs"], batch.get("mask"))
            policy, advantage = policy.given(step["action"]), batch["advantage"]
            ratio = (policy.log_prob(step["action"]) - batch["log_prob"]).exp()
            gain = torch.min(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
            error = (value - batch["target"]).square()
            optimizer.zero_grad()
            (VALUE * error - gain - ENTROPY * policy.entropy(unit=True)).mean().backward()
            nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
            optimizer.step()


def train(name, steps, seed, make_agent=Agent):
    """After each update, yields the agent and the returns of the last 100 training episodes."""
    torch.manual_seed(seed)
    envs = gym.wrappers.vector.RecordEpisodeStatistics(make(name, ENVS))
    agent = make_agent(envs)
    optimizer = torch.optim.Adam(agent.parameters(), RATE)
    layout = ts.Composite(obs=agent.encoder.spec, action=agent.head.spec).layout()
    store = layout.zero((HORIZON, ENVS))
    state = (*envs.reset(seed=seed * ENVS), np.ones(ENVS, bool), np.zeros(ENVS, np.float32))
    for done in range(0, steps, ENVS * HORIZON):
        optimizer.param_groups[0]["lr"] = RATE * (1 - done / steps)
        data, state = rollout(agent, envs, store, *state)
        update(agent, optimizer, store, data)
        yield agent, envs.return_queue


@torch.no_grad()
def evaluate(agent, name, episodes):
    """The returns of the policy's mode, from seeds that training never used."""
    envs, returns, live = make(name, episodes), np.zeros(episodes), np.ones(episodes, dtype=bool)
    obs, info = envs.reset(seed=10**9)
    for _ in range(LONGEST_EPISODE):
        action = agent(agent.observe(obs), read_mask(info, live))[0].mode
        obs, reward, ended, cut, info = envs.step(agent.for_env(action))
        returns, live = returns + reward * live, live & ~(ended | cut)
        if not live.any():
            return returns
    print(f"{live.sum()} episodes were cut after {LONGEST_EPISODE} steps")
    return returns


def run(name, steps=200_000, seed=0, episodes=500, save=None):
    torch.set_num_threads(1)
    start = time.process_time()
    for count, (agent, recent) in enumerate(train(name, steps, seed)):  # noqa: B007
        if count % 5 == 0 and recent:
            print(f"{(count + 1) * ENVS * HORIZON:>9,} steps: mean return {np.mean(recent):.2f}")
    print(f"{name}, seed {seed}: trained in {time.process_time() - start:.0f} s of CPU")
    if save:
        torch.save(agent.state_dict(), save)
    print(f"mean return {evaluate(agent, name, episodes).mean():.2f} in {episodes} new episodes")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, argument_default=argparse.SUPPRESS)
    parser.add_argument("name", help="a Gymnasium id")
    parser.add_argument("--steps", type=int, help="of training; by default 200000")
    parser.add_argument("--seed", type=int)
    parser.add_argument("--episodes", type=int, help="of evaluation; by default 500")
    parser.add_argument("--save", metavar="FILE", help="for the agent's state_dict")
    run(**vars(parser.parse_args()))
