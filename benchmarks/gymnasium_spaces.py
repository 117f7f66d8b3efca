"""Sampling 1,024 values of each tensor kind, against 1,024 calls of Gymnasium's `sample`."""

import numpy as np
from gymnasium import spaces

import tensorspecs as ts
from benchmarks.timing import microseconds, table

COUNT = 1024
BOX, DISCRETE = spaces.Box(-1, 1, (6,)), spaces.Discrete(6)
SPACES = {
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


def row(name, spec, sample, contains, device):
    batch = spec.rand(COUNT)
    assert spec.is_in(batch)
    assert all(contains(spec.to_numpy(batch[i])) for i in range(0, COUNT, 64))
    theirs, ours = microseconds(
        lambda: [sample() for _ in range(COUNT)], lambda: spec.rand(COUNT), device=device
    )
    return name, theirs, ours, theirs / ours


def rows(device):
    for name, space in SPACES.items():
        yield row(name, ts.from_gymnasium(space, device), space.sample, space.contains, device)
    # Gymnasium has no simplex; this is the call that a custom space would make.
    rng, ones = np.random.default_rng(0), np.ones(6)
    yield row(
        "Simplex(6), against NumPy's dirichlet",
        ts.Simplex(6, device=device),
        lambda: rng.dirichlet(ones),
        lambda x: x.min() >= 0 and np.isclose(x.sum(), 1),
        device,
    )


def main(device):
    table(["1,024 samples", "Gymnasium (µs)", "tensorspecs (µs)", "times faster"], rows(device))


if __name__ == "__main__":
    main("cpu")
