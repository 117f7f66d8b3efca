"""Bounded and Unbounded."""

import math

import pytest
import torch

import tensorspecs as ts

INF, NAN = math.inf, math.nan


@pytest.mark.parametrize(
    ("low", "high", "cause"),
    [
        (1, 0, "low must be at most high"),
        ([0, 2], [1, 1], "low=2.0 to high=1.0"),
        (NAN, 1, "NaN"),
        (0, [1, NAN], "NaN"),
        (INF, INF, "no float32 value"),
        ([0, 0, 0], 1, "does not broadcast"),
    ],
)
def test_an_impossible_box_is_refused(low, high, cause):
    with pytest.raises(ValueError, match=cause):
        ts.Bounded(low, high, (2,))


def test_bounds_that_cross_need_no_memory_for_their_product():
    steps = torch.arange(100_000.0)
    assert ts.Bounded(-steps[:, None], steps).shape == (100_000, 100_000)


def test_nan_goes_to_the_member_nearest_zero():
    spec = ts.Bounded([-3, 2, -5, -INF], [3, 4, -1, INF])
    assert spec.project(torch.full((4,), NAN)).tolist() == [0, 2, -1, 0]


def test_infinity_is_kept_only_where_it_is_a_member():
    x = torch.tensor([-INF, INF, 1e300], dtype=torch.float64)
    top = torch.finfo(torch.float32).max
    assert ts.Bounded(0, INF, (3,)).project(x).tolist() == [0, INF, top]
    assert ts.Bounded(-1, 1, (3,)).project(x).tolist() == [-1, 1, 1]
    assert ts.Unbounded((3,), dtype=torch.int8).project(x).tolist() == [-128, 127, 127]


def test_gradients_pass_through_the_clamp():
    x = torch.tensor([0.5, 3.0], requires_grad=True)
    ts.Bounded(0, 1, (2,), dtype=torch.float64).project(x).sum().backward()
    assert x.grad.tolist() == [1, 0]


def test_space_is_a_view_that_can_be_detached():
    spec = ts.Bounded(0, [1, 2])
    detached = spec.space.clone()
    spec.space.high *= 2
    assert (spec.high.tolist(), detached.high.tolist()) == ([2, 4], [1, 2])
    spec.space = detached
    assert spec == ts.Bounded(0, [1, 2])


def test_the_space_of_a_vast_spec_on_an_absent_device_is_usable():
    spec, other = (ts.Bounded(0, [1, high], (10**12, 2), "cuda:7") for high in (2, 3))
    assert spec.space == spec.space.clone() != other.space
    assert repr(spec.space).startswith("ContinuousBox(low=<1000000000000x2")
    assert spec[0].space.to("cpu").high.tolist() == [1, 2]


def test_a_box_is_cast_as_its_spec_is():
    spec = ts.Bounded(0.5, float("inf"), (2,))
    assert spec.space.to(torch.int64) == spec.to(torch.int64).space
