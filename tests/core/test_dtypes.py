"""Casts of values and of bounds, against exact arithmetic."""

import math
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorspecs as ts
from tensorspecs.core.dtypes import RANGES, inexact, saturate
from tensorspecs.testing import dtypes

WHOLE = [dtype for dtype in RANGES if not dtype.is_floating_point]
EDGES = [
    sign * (2**bits + d)
    for bits in (7, 8, 11, 16, 24, 31, 32, 53, 63, 64)
    for d in (-1, 0, 1)
    for sign in (1, -1)
]
numbers = st.sampled_from(EDGES) | st.floats(allow_nan=False) | st.floats(-300, 300)
MORE = settings(max_examples=10 * settings.default.max_examples)


def tensor(number, dtype):
    low, high = RANGES[dtype]
    number = (
        number
        if abs(number) == math.inf and dtype.is_floating_point
        else min(max(number, low), high)
    )
    return torch.tensor(float(number) if dtype.is_floating_point else int(number), dtype=dtype)


@MORE
@given(numbers, dtypes(), st.sampled_from(WHOLE))
def test_a_value_goes_to_the_nearest_whole_number_in_range(number, source, target):
    x, (low, high) = tensor(number, source), RANGES[target]
    cast = saturate(x, target)
    assert cast.item() == round(min(max(x.item(), low), high))
    assert bool(inexact(x, cast)) == (cast.item() != x.item())


@MORE
@given(numbers, dtypes(), dtypes().filter(lambda dtype: dtype.is_floating_point))
def test_a_finite_value_stays_finite(number, source, target):
    x = tensor(number, source)
    cast = saturate(x, target)
    assert math.isfinite(cast.item()) == math.isfinite(x.item())
    if not source.is_floating_point:
        assert bool(inexact(x, cast)) == (Fraction(cast.item()) != x.item())


@MORE
@given(numbers, numbers, dtypes(), st.sampled_from(WHOLE), st.booleans())
def test_bounds_round_inward_or_are_refused(a, b, source, target, per_element):
    low, high = sorted(tensor(number, source).item() for number in (a, b))
    if low == math.inf or high == -math.inf or (torch.uint64 in (source, target) and high >= 2**63):
        return
    bounds = [
        torch.tensor([x, other], dtype=source) if per_element else x
        for x, other in ((low, 0), (high, 1))
    ]
    spec = ts.Bounded(*bounds, (2,), dtype=source)
    least, most = RANGES[target]
    first, last = math.ceil(min(max(low, least), 2**64)), math.floor(max(min(high, most), -(2**64)))
    if first > last:
        with pytest.raises(ValueError, match="no .*value lies"):
            spec.to(target)
    else:
        cast = spec.to(target)
        assert (cast.low.tolist()[0], cast.high.tolist()[0]) == (first, last)


def test_float_bounds_round_as_data_does_and_stay_finite():
    spec = ts.Bounded([0.1, -1e6, -math.inf], 1e6, dtype=torch.float64).half()
    assert spec.low.tolist() == [torch.tensor(0.1).half().item(), -65504, -math.inf]
    assert spec.high.tolist() == [65504] * 3


@pytest.mark.parametrize("dtype", [torch.complex64, torch.float8_e4m3fn, "real"])
def test_other_dtypes_are_refused(dtype):
    with pytest.raises(TypeError, match="not supported"):
        ts.Unbounded(dtype=dtype)


def test_an_unbounded_holds_every_uint64():
    spec, hashes = ts.Unbounded((3,), dtype=torch.uint64), [1, 2**63 + 1, 2**64 - 1]
    for data in (hashes, np.array(hashes, np.uint64), np.array(hashes, ">u8")):
        x = spec.encode(data)
        assert x in spec
        assert spec.to_numpy(spec.project(x)).tolist() == hashes
    assert ts.to_features(spec, x).tolist() == [1, 2.0**63, 2.0**64]
    assert spec.project(np.array([-1, 1e19, 1e30])).tolist() == [0, 10**19, 2**64 - 1]
    assert 400 < sum(number >= 2**63 for number in spec[0].rand((1000,)).tolist()) < 600
    assert spec[0].cardinality() == 2**64
    assert ts.from_json(ts.to_json(spec)) == spec
    assert not ts.diff(spec, ts.Bounded(0, 2**63 - 1, (3,), dtype=torch.uint64)).compatible
    assert ts.diff(ts.Bounded(0, 2**63 - 1, (3,), dtype=torch.uint64), spec).compatible
    with pytest.raises(ts.SpecError, match="uint64 cannot hold -1"):
        spec.encode([1, 2, -1])
    with pytest.raises(ts.SpecError, match="cannot order"):
        spec.rand(mask=ts.Within(0, 5))


@pytest.mark.parametrize("high", [2**63 - 1, [2**63 - 1, 9]])
def test_a_uint64_beyond_int64_is_above_every_bound(high):
    spec = ts.Bounded(5, high, (2,), dtype=torch.uint64)
    x = torch.tensor([2**64 - 1, 4], dtype=torch.uint64)
    assert spec.project(x).tolist() == [2**63 - 1, 5]
    assert f"{2**64 - 1} is above {2**63 - 1}" in str(spec.check(x))
    x = torch.tensor([2**63, 5], dtype=torch.uint64)
    assert [spec.is_in(x), spec.is_in(x[None]), spec.valid(x)] == [False] * 3
    assert not ts.Categorical(3, dtype=torch.uint64).is_in(x[0])


@pytest.mark.parametrize("high", [2**63, math.inf, np.array([9, 2**64 - 1], np.uint64)])
def test_bounds_that_torch_cannot_order_are_refused(high):
    with pytest.raises(ts.SpecError, match="cannot order uint64.*use an Unbounded"):
        ts.Bounded(0, high, (2,), dtype=torch.uint64)


def test_categories_must_fit_exactly():
    assert ts.Categorical(2049).half().dtype is torch.int64
    assert ts.Categorical(2049).to(torch.float16).is_in(torch.tensor(2048.0).half())
    with pytest.raises(ValueError, match="do not fit float16.*use int16 or wider"):
        ts.Categorical(2050).to(torch.float16)
    with pytest.raises(ValueError, match="-1 to 1"):
        ts.MultiCategorical([3, 2], start=[-1, 0]).to(torch.uint8)
