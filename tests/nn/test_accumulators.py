"""Moments and histograms against NumPy, over every way in which rows are cut up."""

import pickle

import numpy as np
import pytest
import torch

from tensorspecs.statistics.histogram import Histogram
from tensorspecs.statistics.moments import Moments


@pytest.mark.parametrize("shape", [(7, 3), (40_001,), (30_001, 5), (999, 2, 300), (40, 20_000)])
@pytest.mark.parametrize("dtype", ["u1", "f4", "f8", "i8"])
def test_the_moments_are_those_of_the_finite_values(shape, dtype):
    rng = np.random.default_rng(0)
    x = (rng.uniform(0, 255, shape) + (10**9 if dtype[1] == "8" else 0)).astype(dtype)
    exact = x.astype("f8")
    if dtype[0] == "f":
        x[1], x[-1] = np.inf, np.nan
        exact[[1, -1]] = np.nan
    moments = pickle.loads(pickle.dumps(Moments.of(torch.from_numpy(x))))
    np.testing.assert_array_equal(moments.count, np.isfinite(exact).sum(0))
    for name, numpys in [("mean", "mean"), ("std", "std"), ("low", "min"), ("high", "max")]:
        expected = getattr(np, f"nan{numpys}")(exact, 0)
        np.testing.assert_allclose(getattr(moments, name), expected, rtol=1e-8)


@pytest.mark.parametrize("order", ["shuffled", "rising", "falling"])
@pytest.mark.parametrize("size", [50, 30_000])
def test_running_quantiles_are_off_by_few_ranks_in_any_order(order, size):
    x = torch.randn(30_000, 2, dtype=torch.float64).exp() ** torch.tensor([1, 20])
    if order != "shuffled":
        x = x.sort(0, descending=order == "falling").values
    histogram = Histogram.of(x[:0])
    for batch in x.split(size):
        histogram = histogram.merged(Histogram.of(batch))
    levels = (x[:, None] < histogram.quantiles((0.01, 0.99))).double().mean(0)
    assert levels.flatten().tolist() == pytest.approx([0.01, 0.01, 0.99, 0.99], abs=0.001)
