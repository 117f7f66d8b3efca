"""MiniGrid's task of fetching a key, opening a door and reaching the goal. Needs `minigrid`.

python examples/ppo.py doorkey:DoorKey-v0 --steps 100000
"""

import gymnasium as gym


def door_key():
    """Without its mission, which never changes here. Storing strings would double the time."""
    env = gym.make("minigrid:MiniGrid-DoorKey-5x5-v0")
    return gym.wrappers.FilterObservation(env, ["direction", "image"])


gym.register("DoorKey-v0", door_key, disable_env_checker=True)
