"""A typed program that uses the leaves, reports and a kind of its own."""

from collections.abc import Iterable
from typing import Any, assert_type

import gymnasium as gym
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import tensorspecs as ts

arm = ts.Bounded(-1, [1, 2], labels=["pan", "lift"], units="rad")
move = ts.Categorical(3)

# The values of a leaf are tensors.
action = assert_type(arm.rand((8,), mask=ts.Within(high=0.5)), Tensor)
assert_type(arm.sample(), Tensor)
assert_type((arm.zero(), arm.zeros(), arm.one(), arm.ones()), tuple[Tensor, Tensor, Tensor, Tensor])
assert_type(arm.encode([0.5, 0.5]), Tensor)
assert_type(arm.project(action * 5), Tensor)
assert_type(arm.valid(action), Tensor)
assert_type(arm.is_in(action), bool)
assert_type(move.enumerate(), Tensor)

# So are its parameters.
assert_type(arm.high - arm.low, Tensor)
assert_type(move.mask, Tensor | None)
assert_type(move.n, int)
assert_type((arm.shape, arm.dtype, arm.device), tuple[torch.Size, torch.dtype, torch.device])
assert_type(arm.space.low, Tensor)
arm.high = 3

# Moves, casts and shape operations keep the kind.
batch = assert_type(arm.clone().to("cpu", torch.float64).float().expand(4, 2), ts.Bounded)
assert_type(batch.view(8).unflatten(0, (2, 4)).flatten().unsqueeze(0).squeeze(), ts.Bounded)
assert_type(batch[0], ts.Bounded)
assert_type(batch.unbind(0), tuple[ts.Bounded, ...])
for row in batch:
    assert isinstance(assert_type(row, ts.Bounded), ts.Bounded)

one_hot = assert_type(move.to_one_hot_spec(), ts.OneHot)
assert assert_type(one_hot.to_categorical_spec(), ts.Categorical).n == 3
groups = assert_type(ts.MultiOneHot([2, 3]).to_categorical_spec(), ts.MultiCategorical)

# These kinds always give arrays.
arrays = [
    assert_type(arm.to_numpy(action), NDArray[Any]),
    assert_type(ts.Unbounded(()).to_numpy(torch.tensor(1.0)), NDArray[Any]),
    assert_type(groups.to_numpy(groups.rand()), NDArray[Any]),
    assert_type(ts.Binary(shape=()).to_numpy(torch.tensor(1)), NDArray[Any]),
    assert_type(ts.MultiOneHot([2]).to_numpy(torch.tensor([True, False])), NDArray[Any]),
    assert_type(ts.Simplex(2).to_numpy(torch.tensor([0.5, 0.5])), NDArray[Any]),
]
assert all(type(array) is np.ndarray for array in arrays)

# A Categorical gives a scalar or an array, and either may be used as such.
env: gym.Env[NDArray[np.float32], np.int64] = gym.make("CartPole-v1")
env.reset(seed=0)
push = ts.Categorical(2, mask=[True, False])
env.step(push.to_numpy(push.rand()))
assert push.to_numpy(push.rand((4,)))[0] == 0


def first_problem(spec: ts.TensorSpec, value: object) -> str | None:
    """Code for any spec assumes nothing about its samples."""
    assert_type(spec.sample(), Any)
    report = assert_type(spec.check(value), ts.Report)
    if report:
        return None
    violation = report.violations[0]
    assert_type((violation.key, violation.label), tuple[tuple[str, ...], str | None])
    return violation.reason


assert first_problem(move, torch.tensor(3)) == "is above 2"


@ts.register_kind
class Multiple(ts.Leaf):
    """A multiple of `step`, counted from `offset`."""

    step = ts.Static(int, default=2)
    offset = ts.Param[Tensor]("sample", default=0)

    def _rand(self, size: tuple[int, ...], generator: torch.Generator | None) -> Tensor:
        return self._project(torch.randint(100, size, generator=generator, device=self.device))

    def _faults(self, x: Tensor) -> Iterable[ts.Fault]:
        yield ts.Fault(self._project(x) != x, "is no multiple of {}", self.step)

    def _project(self, x: Tensor) -> Tensor:
        offset: Tensor = self._param("offset", x.device)
        return (((x - offset) / self.step).round() * self.step + offset).to(self.dtype)


fives = assert_type(Multiple((3,), step=5).expand(2, 3), Multiple)
assert_type((fives.step, fives.offset), tuple[int, Tensor])
assert fives.is_in(assert_type(fives.sample(), Tensor))
