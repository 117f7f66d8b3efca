"""Limits for one call on a Bounded or an Unbounded."""

import math

import numpy as np
import pytest
import torch

import tensorspecs as ts
from tensorspecs import Within

CASH = torch.tensor([[0.0], [2.5], [50.0]])
SPECS = {
    "float": ts.Bounded(0, 10, (1,)),
    "half": ts.Bounded(0, 10, (1,), dtype=torch.float16),
    "double": ts.Bounded(0, 10, (1,), dtype=torch.float64),
    "int": ts.Bounded(0, 10, (1,), dtype=torch.int32),
    "uint16": ts.Bounded(0, 10, (1,), dtype=torch.uint16),
    "per element": ts.Bounded([0, -1], [10, 10]),
    "open": ts.Unbounded((1,)),
    "open int": ts.Unbounded((1,), dtype=torch.int64),
}


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)
def test_every_call_heeds_the_limits(spec):
    limits = Within(0, CASH)
    assert spec.rand(mask=limits).shape == (3, *spec.shape)
    policy = ts.distribution(spec, 3 * torch.randn(ts.param_dim(spec)), limits)
    wild = 100 * torch.randn(200, 3, *spec.shape)
    for x in spec.rand((200, 3), mask=limits), spec.project(wild, limits), policy.sample((200,)):
        assert spec.is_in(x)
        assert spec.is_in(x, limits)
        assert ((x.double() >= 0) & (x.double() <= CASH)).all()
        assert policy.log_prob(x).isfinite().all()
    five = torch.full((3, *spec.shape), 5).to(spec.dtype)
    assert spec.valid(five, limits).tolist() == [False, False, True]
    assert (policy.log_prob(five) > -math.inf).tolist() == [False, False, True]
    assert "is above the limit 0" in str(spec.check(five, limits))


def test_draws_fill_the_intersection_evenly():
    x = ts.Bounded(0, 10, (), dtype=torch.int64).rand((30_000,), mask=Within(7.5, 99))
    assert x.bincount()[8:].tolist() == pytest.approx([10_000] * 3, rel=0.03)
    x = ts.Bounded(0, 10, ()).rand((30_000,), mask=Within(-5, 2))
    assert x.histc(4, 0, 2).tolist() == pytest.approx([7_500] * 4, rel=0.04)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_no_value_passes_a_limit_of_a_wider_dtype(dtype):
    limit = torch.randn(2000, dtype=torch.float64) * 10 ** torch.linspace(-9, 4, 2000)
    spec, far = ts.Unbounded((), dtype=dtype), torch.full((2000,), math.inf, dtype=dtype)
    top = spec.project(far, Within(high=limit.numpy()))
    assert (top <= limit).all()
    assert (top.nextafter(far) > limit).all()
    bottom = spec.project(-far, Within(low=limit))
    assert (bottom >= limit).all()
    assert (bottom.nextafter(-far) < limit).all()


def test_a_python_float_means_what_it_does_in_a_bound():
    assert ts.Bounded(0, 1, ()).rand(mask=Within(0.1, 0.1)) == torch.tensor(0.1)


def test_large_integers_are_exact():
    x = ts.Unbounded((), dtype=torch.int64).rand((99,), mask=Within(2**62 + 1, 2**62 + 2))
    assert set(x.tolist()) == {2**62 + 1, 2**62 + 2}


@pytest.mark.parametrize(
    ("spec", "limits"),
    [
        (ts.Bounded(0, 1, ()), Within(low=2)),
        (ts.Bounded(0, 1, ()), Within(0.7, 0.3)),
        (ts.Bounded(0, 1, ()), Within(high=math.nan)),
        (ts.Unbounded(()), Within(low=math.inf)),
        (ts.Unbounded((), dtype=torch.float16), Within(low=1e6)),
        (ts.Bounded(0, 255, (), dtype=torch.uint8), Within(low=256)),
        (ts.Bounded(0, 9, (), dtype=torch.int64), Within(2.2, 2.8)),
        (ts.Bounded(0, 9, (), dtype=torch.int64), Within(low=math.nan)),
        (ts.Unbounded((), dtype=torch.int64), Within(low=2**70)),
    ],
)
def test_limits_that_leave_nothing_are_like_an_empty_mask_row(spec, limits):
    params, x = torch.zeros(2), spec.zero()
    for call in spec.rand, lambda mask: spec.project(x, mask):
        with pytest.raises(ts.SpecError, match="allows nothing"):
            call(mask=limits)
    with pytest.raises(ts.SpecError, match="allows nothing"):
        ts.distribution(spec, params, limits)
    assert not spec.is_in(x, limits)
    assert spec.rand(mask=limits, fallback=77) == spec.project(x, limits, fallback=77) == 77
    policy = ts.distribution(spec, params, limits, fallback=77)
    assert policy.sample() == policy.mode == 77
    assert policy.log_prob(policy.mode) == policy.entropy() == 0


def test_an_unbounded_takes_no_nan_under_limits():
    spec, nan = ts.Unbounded(()), torch.tensor(math.nan)
    assert not spec.is_in(nan, Within(1, 2))
    assert spec.project(nan, Within(1, 2)) == 1


@pytest.mark.parametrize("limits", [Within(1, 3), Within(low=-1), Within(high=2)])
def test_a_density_integrates_to_one(limits):
    spec = ts.Unbounded((), dtype=torch.float64)
    policy = ts.distribution(spec, torch.tensor([0.3, -0.4], dtype=torch.float64), limits)
    x = torch.linspace(-10, 10, 400_001, dtype=torch.float64) + 1e-7
    assert torch.trapezoid(policy.log_prob(x).exp(), x) == pytest.approx(1, abs=1e-4)


def test_the_masses_of_each_row_sum_to_one():
    policy = ts.distribution(SPECS["int"], torch.randn(3, 2), Within(0, CASH))
    masses = policy.log_prob(torch.arange(11).view(11, 1, 1)).exp()
    assert masses.sum(0).tolist() == pytest.approx([1, 1, 1])
    assert torch.allclose(policy.entropy(), torch.special.entr(masses).sum(0), atol=1e-6)


def test_a_policy_under_limits_is_that_of_the_narrower_spec():
    params, x = torch.tensor([0.4, -1.0]), torch.tensor([[1.0], [1.7], [3.0]])
    limited = ts.distribution(SPECS["float"], params, Within(1, 3))
    narrow = ts.distribution(ts.Bounded(1, 3, (1,)), params)
    assert torch.allclose(limited.log_prob(x), narrow.log_prob(x), rtol=1e-4)
    assert torch.allclose(limited.entropy(), narrow.entropy())
    with pytest.raises(ts.SpecError, match="KL"):
        torch.distributions.kl_divergence(limited, ts.distribution(SPECS["float"], params))


def test_a_gradient_reaches_the_limits():
    high = torch.tensor([4.0], requires_grad=True)
    policy = ts.distribution(SPECS["open"], torch.zeros(2), Within(0, high))
    (slope,) = torch.autograd.grad(policy.log_prob(policy.rsample()), high)
    assert slope.item() == pytest.approx(-1 / 4)  # the density is spread over the width
    assert not SPECS["open"].rand(mask=Within(0, high)).requires_grad


def test_limits_pass_through_containers():
    bid = SPECS["float"]
    stack = torch.stack([bid, ts.Bounded(-5, 5, (1,))])
    for limits in Within(high=torch.tensor([[0.0], [-5.0]])), (Within(0, 0), Within(high=-5)):
        assert stack.rand((1,), mask=limits).tolist() == [[[0], [-5]]]
    x = ts.Tuple([bid, ts.Categorical(2)]).rand(mask=(Within(high=CASH), None))
    assert x.shape == (3,)
    assert (x["0"] <= CASH).all()
    assert ts.Choice([bid, ts.Bounded(20, 30, (1,))]).rand((50,), mask=Within(25)).min() >= 25
    rows = torch.nested.as_nested_tensor([torch.ones(2), torch.ones(3)])
    assert not ts.Bounded(0, 9, (-1,)).is_in(rows, Within(high=torch.tensor([[1], [0]])))


def test_a_forbidden_branch_may_be_left_with_nothing():
    spec = ts.OneOf([SPECS["float"], ts.Categorical(2)])
    mask = {"index": torch.cat([CASH >= 1, CASH >= 0], -1), "0": Within(1, CASH)}
    policy = ts.distribution(spec, torch.zeros(ts.param_dim(spec)), mask)
    for x in spec.rand((50, 3), mask=mask), policy.sample((50,)):
        assert spec.is_in(x, mask)
        assert (x["index"][:, 0] == 1).all()
        assert spec.is_in(spec.project(x, mask), mask)


def test_a_subclass_heeds_the_limits_or_refuses_them():
    class Odd(ts.Bounded):
        def _faults(self, x):
            return [*super()._faults(x), ts.Fault(x % 2 == 0, "is even")]

        def _rand(self, size, generator):
            return super()._rand(size, generator) | 1

    odd = Odd(0, 9, (), dtype=torch.int64)
    assert odd.valid(torch.tensor([1, 2, 7]), Within(high=4)).tolist() == [True, False, False]
    with pytest.raises(ts.SpecError, match="overrides _rand"):
        odd.rand(mask=Within(high=4))


@pytest.mark.parametrize(
    ("spec", "mask", "message"),
    [
        (SPECS["float"], Within(high=np.ones(3)), r"shape \(3,\), but this Bounded needs \(1,\)"),
        (SPECS["float"], Within(torch.zeros(2, 1), CASH), "do not broadcast"),
        (SPECS["float"], Within("low"), "expected real numbers"),
        (SPECS["float"], [True], r"ts\.Within"),
        (ts.Categorical(3), Within(0, 1), "needs flags"),
    ],
)
def test_bad_limits_are_refused(spec, mask, message):
    with pytest.raises(ts.SpecError, match=message):
        spec.rand(mask=mask)
