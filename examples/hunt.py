"""An environment whose action points at one of a varying number of entities.

python examples/ppo.py hunt:Hunt-v0
"""

from typing import ClassVar

import gymnasium as gym
import numpy as np
from gymnasium import spaces

MOST_ANIMALS, SPECIES, ROUNDS, FIELD = 8, 3, 10, 100


class Hunt(gym.Env):
    """In each round, earn 1 by pointing at the nearest animal of the wanted species."""

    #: The action's "target" is a place in the observation's "animals".
    metadata: ClassVar = {
        "render_modes": [],
        "max_len": MOST_ANIMALS,
        "pointers": {"target": "animals"},
    }
    observation_space = spaces.Dict(
        animals=spaces.Sequence(
            spaces.Dict(place=spaces.Box(0, FIELD, (2,)), species=spaces.Discrete(SPECIES)),
            stack=True,
        ),
        place=spaces.Box(0, FIELD, (2,)),
        wanted=spaces.Discrete(SPECIES),
    )
    action_space = spaces.Dict(target=spaces.Discrete(MOST_ANIMALS))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.round = 0
        return self.deal(), {}

    def deal(self):
        """Draw the next round, in which at least one animal is of the wanted species."""
        count = self.np_random.integers(2, MOST_ANIMALS + 1)
        places = FIELD * self.np_random.random((count + 1, 2), np.float32)
        species = self.np_random.integers(SPECIES, size=count)
        wanted = species[self.np_random.integers(count)]
        distances = np.linalg.norm(places[1:] - places[0], axis=1)
        self.count, self.prey = count, np.where(species == wanted, distances, np.inf).argmin()
        animals = {"place": places[1:], "species": species}
        return {"animals": animals, "place": places[0], "wanted": wanted}

    def step(self, action):
        if not 0 <= action["target"] < self.count:
            raise ValueError(f"illegal action: no animal {action['target']} among {self.count}")
        reward = float(action["target"] == self.prey)
        self.round += 1
        return self.deal(), reward, self.round == ROUNDS, False, {}


gym.register("Hunt-v0", Hunt, disable_env_checker=True)
