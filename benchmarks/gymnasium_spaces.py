"""`rand` and `to_features` of a batch, against a loop over Gymnasium's `sample` and `flatten`."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

import tensorspecs as ts
from benchmarks.timing import GYMNASIUM, Figure, microseconds, span, table

COUNT = 1024
BOX, DISCRETE = spaces.Box(-1, 1, (6,)), spaces.Discrete(6)
SAMPLED = {
    "Box (6,)": BOX,
    "Box (6,), unbounded": spaces.Box(-np.inf, np.inf, (6,)),
    "Discrete, start=10": spaces.Discrete(6, start=10),
    "MultiDiscrete, 3 groups": spaces.MultiDiscrete([3, 4, 5], start=[1, 2, 3]),
    "MultiBinary(8)": spaces.MultiBinary(8),
    "Dict of a Box and a Discrete": spaces.Dict(a=BOX, b=DISCRETE),
    "Tuple of a Box and a Discrete": spaces.Tuple([BOX, DISCRETE]),
    "OneOf a Box and a Discrete": spaces.OneOf([BOX, DISCRETE]),
    "Sequence of Discrete": spaces.Sequence(DISCRETE),
    "Sequence of Box": spaces.Sequence(BOX),
    "Graph of Box nodes, Discrete edges": spaces.Graph(BOX, DISCRETE),
}
FLATTENED = {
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


def sampling(name, space, device):
    spec = ts.from_gymnasium(space, device)
    batch = spec.rand(COUNT)
    assert spec.is_in(batch)
    assert all(space.contains(spec.to_numpy(batch[i])) for i in range(0, COUNT, 64))
    theirs, ours = microseconds(
        lambda: [space.sample() for _ in range(COUNT)], lambda: spec.rand(COUNT), device=device
    )
    return name, theirs, ours, theirs / ours


def flattening(name, space, device):
    batched = gym.vector.utils.batch_space(space, COUNT)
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
    figures = []
    for call, compare, cases in (
        ("rand", sampling, SAMPLED),
        ("to_features", flattening, FLATTENED),
    ):
        label = f"`{call}` of {COUNT:,} rows"
        header = [f"{label} (µs)", "Gymnasium", "tensorspecs", "times faster"]
        rows = table(header, (compare(name, space, device) for name, space in cases.items()))
        gains = span([gain for *_, gain in rows])
        figures.append(Figure(GYMNASIUM, f"{label}, for {len(cases)} spaces", gains))
    return figures
