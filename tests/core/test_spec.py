"""Membership in its three forms, and the limits of enumeration."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorspecs as ts
from tensorspecs.testing import TENSOR_KINDS, specs
from tensorspecs.testing.values import disturbed


def test_a_violation_says_where_what_and_how_many():
    spec = ts.Composite({("agent", "pos"): ts.Bounded(-1, 1, (3,))})
    value = spec.zero((64,))
    value["agent", "pos"][17, 2] = 1.5
    (violation,) = spec.check(value).violations
    assert (violation.key, violation.index, violation.value, violation.count) == (
        ("agent", "pos"),
        (17, 2),
        1.5,
        1,
    )
    assert str(violation) == "agent.pos[17, 2] = 1.5 is above 1.0 (1 of 192 values)"
    with pytest.raises(AssertionError, match=r"agent.pos\[17, 2\]"):
        spec.assert_is_in(value)
    assert (~spec.valid(value)).nonzero().tolist() == [[17]]


def test_values_of_another_dtype_are_still_judged():
    report = ts.Categorical(3, dtype=torch.uint8).check(torch.tensor([1.0, 7.0, 0.5, -4.0]))
    assert [(v.reason, v.count) for v in report.violations] == [
        ("has dtype float32, not uint8", 1),
        ("does not fit uint8", 2),
        ("is above 2", 1),
    ]


def test_strict_also_reports_extra_keys_and_what_is_not_finite():
    spec = ts.Composite(x=ts.Unbounded((2,)))
    value = {"x": torch.tensor([0, math.inf]), "y": 1}
    assert spec.check(value).ok
    assert [v.reason for v in spec.check(value, strict=True).violations] == [
        "is not finite",
        "is not in the spec",
    ]


def test_batch_dims_may_reach_into_the_specs_own():
    spec = ts.Bounded(0, 1, (2, 3))
    value = torch.zeros(4, 2, 3)
    value[1, 0, 2] = 5
    shapes = [tuple(spec.valid(value, batch_dims=n).shape) for n in (None, 0, 2, 3)]
    assert shapes == [(4,), (), (4, 2), (4, 2, 3)]
    assert (~spec.valid(value, batch_dims=2)).nonzero().tolist() == [[1, 0]]


@pytest.mark.parametrize(
    "spec", [ts.Unbounded((2,)), ts.Bounded(0, 1, (2,)), ts.Bounded(0, [1, 2])]
)
def test_odd_tensors_get_an_answer(spec):
    assert spec.is_in(torch.zeros(0, 2))
    assert spec.is_in(torch.zeros(2, requires_grad=True))
    assert spec.is_in(torch.nested.nested_tensor([torch.zeros(1, 2), torch.zeros(3, 2)]))
    assert not spec.is_in(torch.nested.nested_tensor([torch.zeros(1), torch.zeros(3)]))
    assert not spec.is_in(torch.zeros(2).to_sparse())
    assert not spec.is_in(torch.zeros(2).numpy())


@settings(max_examples=5 * settings.default.max_examples)
@given(specs(TENSOR_KINDS), st.sampled_from([(), (1,), (40,), (2**16 + 3,)]), st.integers(0, 99))
def test_the_shortcut_agrees_with_the_plain_rules(spec, lead, seed):
    torch.manual_seed(seed)
    lead = lead if math.prod(spec.shape) < 4 else lead and (min(lead[0], 40),)
    value = spec.rand(lead)
    assert spec.is_in(value)
    row = value[seed * 661 % lead[0]] if lead else value
    row.copy_(disturbed(row))
    assert spec.is_in(value) == ts.TensorSpec.is_in(spec, value)


@pytest.mark.parametrize(
    "spec",
    [
        ts.Binary(64),
        ts.MultiCategorical([10] * 30),
        ts.Categorical(3).expand(10**9),
        ts.Composite({name: ts.Categorical(10**4) for name in "abc"}),
    ],
)
def test_enumerate_refuses_a_vast_result_at_once(spec):
    with pytest.raises(ts.SpecError, match="limit of 134217728 elements"):
        spec.enumerate()


def test_counts_are_exact_python_ints():
    assert ts.Binary(100).cardinality() == 2**100
    assert ts.MultiOneHot([10] * 30).cardinality() == 10**30
    assert ts.Bounded([0, 5], 6, dtype=torch.int8).cardinality() == 14
    assert ts.Composite(a=ts.Binary(2000), b=ts.Unbounded()).cardinality() == math.inf


@pytest.mark.parametrize("width", [1, 3, 17, 64])
@pytest.mark.parametrize("row", [0, 2**15, -2, -1])
def test_one_bad_row_of_a_large_batch_is_found(width, row):
    spec = ts.Bounded(0, torch.arange(1.0, width + 2))
    value = torch.zeros(2**16 + 3, width + 1)
    assert spec.is_in(value)
    value[row, 0] = 1.5
    assert not spec.is_in(value)


def test_a_new_mask_is_seen_by_is_in():
    spec, x = ts.Categorical(3), torch.tensor(1)
    assert spec.is_in(x)
    spec.update_mask([1, 0, 1])
    assert not spec.is_in(x)
    assert spec.project(x) == 0  # of two that are equally near, the lower


def test_equal_specs_never_compare_unequal_for_their_depth():
    def deep():
        spec = ts.Categorical(3)
        for _ in range(400):
            spec = ts.Composite(a=spec)
        return spec

    with pytest.raises(RecursionError):
        assert deep() == deep()


def test_strict_reports_infinity_under_an_open_bound():
    spec, x = ts.Bounded(0, math.inf, (2,)), torch.tensor([-math.inf, math.inf])
    assert [v.reason for v in spec.check(x).violations] == ["is below 0.0"]
    strict = spec.check(x, strict=True).violations
    assert [(v.reason, *v.index) for v in strict] == [("is below 0.0", 0), ("is not finite", 1)]


def test_the_first_violation_is_found_far_into_a_large_value():
    value = torch.zeros(1000, 600)
    value[700, 3] = value[900, 0] = 2
    (violation,) = ts.Bounded(0, 1, (600,)).check(value).violations
    assert (violation.index, violation.count) == ((700, 3), 2)
