"""Probability vectors."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import tensorspecs as ts

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def test_samples_are_uniform():
    weights = ts.Simplex(4).rand(4000)
    for column in weights.T:
        assert stats.kstest(column, stats.beta(1, 3).cdf).pvalue > 1e-3


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("n", [1, 3, 50_000])
def test_samples_and_projections_are_members_at_any_size(n, dtype):
    spec = ts.Simplex(n, dtype=dtype)
    assert spec.is_in(spec.rand(3))
    assert spec.is_in(spec.project(torch.randn(3, n) * torch.tensor([[0], [1e-4], [1e30]])))


@given(st.lists(st.floats(-5, 5), min_size=1, max_size=6))
def test_projection_is_the_nearest_member(values):
    x = torch.tensor(values, dtype=torch.float64)
    nearest = ts.Simplex(len(x), dtype=x.dtype).project(x)
    # In a convex set, that is the point from which no corner lies towards `x`.
    corners = torch.eye(len(x), dtype=x.dtype)
    assert ((corners - nearest) @ (x - nearest) <= 1e-9).all()


def test_projection_keeps_members_exactly():
    spec = ts.Simplex(7)
    members = spec.rand(100)
    assert torch.equal(spec.project(members), members)


def test_values_that_are_not_finite_project_to_members():
    x = torch.tensor([[math.nan, math.nan], [math.inf, 1], [-math.inf, -math.inf]])
    assert ts.Simplex(2).project(x).tolist() == [[0.5, 0.5], [1, 0], [0.5, 0.5]]


def test_projection_has_the_right_gradient():
    x = torch.tensor([0.9, 0.6, -1.0], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(ts.Simplex(3, dtype=x.dtype).project, x)


def test_each_fault_has_its_reason():
    spec = ts.Simplex(2)
    assert "sums to 0.75 rather than 1" in str(spec.check(torch.tensor([0.5, 0.25])))
    assert "value[1] = -0.5 is below 0" in str(spec.check(torch.tensor([1.5, -0.5])))
    assert not spec.is_in(torch.tensor([math.nan, 1]))


def test_impossible_simplices_are_refused():
    with pytest.raises(ts.SpecError, match="at least one weight"):
        ts.Simplex(0)
    with pytest.raises(ts.SpecError, match="floating dtype"):
        ts.Simplex(2).to(torch.int64)


@pytest.mark.parametrize("n", [5000, 150_000])
def test_the_tolerance_grows_with_the_error_of_a_softmax(n):
    logits = torch.randn(9, n) * 3
    logits[0], logits[0, 0] = -16.7, 0  # each small weight is lost when added to the first
    spec, x = ts.Simplex(n), logits.softmax(-1)
    assert spec.valid(x).all()
    assert spec.double().valid(x.double()).all()
    assert not spec.valid(x * 1.002).any()
