"""An environment whose action has a unit, a target that this unit can reach, and a bid in cash.

python examples/ppo.py auction:Auction-v0 --steps 50000   (trains on it)
python examples/auction.py                                (scores random legal play)
"""

from typing import ClassVar

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

import tensorspecs as ts

UNITS, TARGETS, ROUNDS, CASH, RIVAL_LIMIT = 3, 4, 6, 10, 2


def to_mask(legal):
    """The mask of an action, from a batch of `info["action_mask"]`, which holds only arrays."""
    reach = torch.as_tensor(legal["reach"])
    rows = torch.arange(len(reach))
    return {
        "unit": reach.any(-1),
        "target": lambda earlier: reach[rows, earlier["unit"]],
        "bid": ts.Within(high=legal["cash"]),
    }


class Auction(gym.Env):
    """In each round, send a unit to a target and bid for it against a random rival.

    The higher bid is paid, and earns the target's value. The cash must last for all rounds.
    """

    metadata: ClassVar = {"render_modes": [], "to_mask": to_mask}
    observation_space = spaces.Dict(
        cash=spaces.Box(0, CASH, (1,)),
        reach=spaces.MultiBinary((UNITS, TARGETS)),
        round=spaces.Discrete(ROUNDS + 1),
        values=spaces.Box(0, 1, (TARGETS,)),
    )
    # An entry may depend on those before it. Gymnasium sorts the keys of a dict, but not keywords.
    action_space = spaces.Dict(
        unit=spaces.Discrete(UNITS), target=spaces.Discrete(TARGETS), bid=spaces.Box(0, CASH, (1,))
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cash, self.round = np.full(1, CASH, np.float32), 0
        return self.deal()

    def deal(self):
        """Draw the next round's values and reach. Some unit can always reach some target."""
        self.values = self.np_random.random(TARGETS, np.float32)
        self.reach = self.np_random.random((UNITS, TARGETS)) < 0.4
        self.reach.flat[self.np_random.integers(self.reach.size)] = True
        legal = {"cash": self.cash, "reach": self.reach}
        return {**legal, "round": self.round, "values": self.values}, {"action_mask": legal}

    def step(self, action):
        unit, target, bid = action["unit"], action["target"], action["bid"]
        if not self.reach[unit, target]:
            raise ValueError(f"illegal action: unit {unit} cannot reach target {target}")
        if not 0 <= bid <= self.cash:
            raise ValueError(f"illegal action: a bid of {bid} with {self.cash} in hand")
        reward = 0.0
        if bid > self.np_random.uniform(0, RIVAL_LIMIT):
            self.cash, reward = self.cash - bid, float(self.values[target])
        self.round += 1
        obs, info = self.deal()
        return obs, reward, self.round == ROUNDS, False, info


gym.register("Auction-v0", Auction, disable_env_checker=True)


def play_randomly(episodes):
    """The returns when each entry is uniform over what the earlier ones allow."""
    envs, returns = gym.vector.SyncVectorEnv([Auction] * episodes), np.zeros(episodes)
    spec = ts.from_gymnasium(envs.single_action_space)
    _, info = envs.reset(seed=10**9)
    for _ in range(ROUNDS):
        action = spec.rand((episodes,), mask=to_mask(info["action_mask"]))
        _, reward, _, _, info = envs.step(spec.to_numpy(action))
        returns += reward
    return returns


if __name__ == "__main__":
    torch.manual_seed(0)
    print(f"random legal play: mean return {play_randomly(500).mean():.2f} in 500 episodes")
