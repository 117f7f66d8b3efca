"""Normalize(center=False) scales, and shifts nothing."""

import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch.testing import assert_close

import tensorspecs as ts

MODES = ["mean_std", "min_max", "quantile"]


def test_returns_are_scaled_as_by_gymnasium():
    env = gym.wrappers.NormalizeReward(gym.make("Pendulum-v1"), gamma=0.9)
    plain = gym.make("Pendulum-v1")
    env.reset(seed=0), plain.reset(seed=0), env.action_space.seed(0)
    norm, total = ts.nn.Normalize(ts.Unbounded((), dtype=torch.float64), center=False), 0.0
    for step in range(150):
        action = env.action_space.sample()
        expected, reward = env.step(action)[1], torch.tensor(plain.step(action)[1])
        total = 0.9 * total + reward
        norm.update(total)
        if step > 10:  # Gymnasium starts from a ten-thousandth of a made-up value
            assert norm(reward).item() == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("mode", MODES)
def test_each_mode_keeps_its_scale_and_zero_stays_zero(mode):
    x = torch.tensor(np.random.default_rng(0).normal([50, -3], [2, 0.1], (4000, 2)))
    low, high = np.quantile(x, [0.01, 0.99] if mode == "quantile" else [0, 1], 0)
    scale = x.numpy().std(0) if mode == "mean_std" else (high - low) / 2
    spec = ts.Composite(a=ts.Unbounded(2, dtype=torch.float64))
    layout = spec.layout()
    for given, value in (spec, {"a": x}), (layout, layout.pack({"a": x})):
        norm = ts.nn.Normalize(given, mode=mode, center=False)
        norm.update(value)
        tolerance = 1e-2 if mode == "quantile" else 1e-6  # quantiles come from a histogram
        assert_close(norm(value)["a"], x / torch.tensor(scale), rtol=tolerance, atol=0)
        assert_close(norm.inverse(norm(value))["a"], x)
        assert norm({"a": torch.zeros_like(x)})["a"].count_nonzero() == 0


@pytest.mark.parametrize("mode", MODES)
def test_constant_returns_are_not_magnified(mode):
    norm = ts.nn.Normalize(ts.Unbounded(3), mode=mode, center=False)
    x = torch.tensor([0.0, 1.0, -100.0])
    for batch in x, x.expand(500, 3), x * (1 + 1e-7):
        norm.update(batch)
        assert norm(x).tolist() == norm.inverse(x).tolist() == x.tolist()


def test_an_image_is_scaled_by_channel():
    spec = ts.Bounded(0, 255, (3, 8, 8), dtype=torch.uint8)
    norm, x = ts.nn.Normalize(spec, center=False), spec.rand((4,))
    norm.update(x)
    assert_close(norm(x), x / x.float().std((0, 2, 3), correction=0, keepdim=True))


def test_a_stated_std_is_enough_but_takes_no_more_data():
    norm = ts.nn.Normalize(ts.Unbounded(1), {"var": [4.0]}, center=False)
    assert norm(torch.tensor([6.0])).item() == 3
    with pytest.raises(ts.SpecError, match="no more can be added"):
        norm.update(torch.zeros(1))


@pytest.mark.parametrize("center", [True, False])
def test_weights_and_pickles_say_whether_they_are_centred(center):
    trained, loaded = (
        ts.nn.Normalize(ts.Unbounded(1), mode="min_max", center=c) for c in (center, not center)
    )
    trained.update(torch.tensor([[2.0], [6.0]]))
    loaded.load_state_dict(trained.state_dict())
    for norm in loaded, pickle.loads(pickle.dumps(trained)):
        norm.update(torch.tensor([10.0]))
        assert norm(torch.tensor([10.0])).item() == (1 if center else 2.5)


def test_it_compiles_and_exports():
    norm = ts.nn.Normalize(ts.Unbounded(1), mode="min_max", center=False)
    x = torch.tensor([[2.0], [6.0]])
    norm.update(x)
    compiled = torch.compile(norm, fullgraph=True, backend="eager")
    for module in compiled, torch.export.export(norm, (x,)).module():
        assert module(x).tolist() == [[1], [3]]
