"""`to_features` on a batch against Gymnasium's `flatten`, which takes one row at a time."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

import tensorspecs as ts
from benchmarks.timing import microseconds, table

ROWS = 1024

SPACES = {
    "Box(17)": spaces.Box(-1, 1, (17,)),
    "Discrete(16)": spaces.Discrete(16),
    "MultiDiscrete([3, 5, 7])": spaces.MultiDiscrete([3, 5, 7]),
    "MultiBinary(16)": spaces.MultiBinary(16),
    "Tuple of 3 Discrete": spaces.Tuple([spaces.Discrete(n) for n in (32, 11, 2)]),
    "nested Dict of 5 leaves": spaces.Dict(
        body=spaces.Dict(position=spaces.Box(-1, 1, (3,)), joints=spaces.Box(-3, 3, (12,))),
        gear=spaces.Discrete(5),
        slots=spaces.MultiDiscrete([4, 4, 9]),
        contacts=spaces.MultiBinary(4),
    ),
    "OneOf(Discrete, Box)": spaces.OneOf([spaces.Discrete(4), spaces.Box(-1, 1, (2,))]),
    "Box(3, 32, 32) of uint8": spaces.Box(0, 255, (3, 32, 32), np.uint8),
    "Text(8)": spaces.Text(8),
}


def compare(name, space, device):
    batched = gym.vector.utils.batch_space(space, ROWS)
    batched.seed(0)
    batch = batched.sample()
    rows = list(gym.vector.utils.iterate(batched, batch))
    spec = ts.from_gymnasium(space, device=device)
    value = spec.encode(batch, batch_dims=1)

    def flatten():
        return np.array([spaces.flatten(space, row) for row in rows], dtype=np.float32)

    torch.testing.assert_close(ts.to_features(spec, value).cpu().numpy(), flatten(), rtol=0, atol=0)
    theirs, ours = microseconds(flatten, lambda: ts.to_features(spec, value), device=device)
    return name, theirs, ours, theirs / ours


def main(device):
    header = [f"{ROWS:,} rows of", "`flatten` (µs)", "`to_features` (µs)", "times faster"]
    table(header, (compare(name, space, device) for name, space in SPACES.items()))


if __name__ == "__main__":
    main("cpu")
