"""Write a synthetic recording of a robot arm, with three planted faults, and its spec.

python examples/recording.py demo/arm
tensorspecs check demo/arm --spec demo/arm.json --html demo/arm.html
"""

import sys
from pathlib import Path

import numpy as np

import tensorspecs as ts

EPISODES, LAG = 40, 3
JOINTS = ["pan", "lift", "elbow", "wrist"]
HOME, REACH = np.array([0, -60, 55, 40]), np.array([45, 70, -50, 30])


def reach(random):
    """The state and the action of an arm that reaches out and comes back, in degrees."""
    time = np.linspace(0, 1, random.integers(240, 290))[:, None]
    wiggle = 0.2 * np.sin(2 * np.pi * (2 * time + random.random(len(JOINTS))))
    distance = random.uniform(0.6, 1, len(JOINTS)) + wiggle
    action = HOME + REACH * distance * np.sin(np.pi * time) ** 2
    followed = action[np.maximum(np.arange(len(action)) - LAG, 0)]
    return np.float32(followed + random.normal(0, 0.05, action.shape)), np.float32(action)


def record(folder):
    folder.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(0)
    for episode in range(EPISODES):
        state, action = reach(random)
        if episode == 8:
            state[60:140, 1] = state[60, 1]  # a motor stalls
        if episode == 21:
            state[90, 2] = np.nan  # a reading is lost
        if episode == 30:
            state[:, 0] -= 15  # a joint was calibrated anew
        np.savez(folder / f"episode_{episode}.npz", state=state, action=action)
    arm = ts.Bounded(-120, 120, (len(JOINTS),), labels=JOINTS, units="deg")
    ts.save(ts.Composite(state=arm, action=arm), folder.with_suffix(".json"))


if __name__ == "__main__":
    record(Path(sys.argv[1]))
