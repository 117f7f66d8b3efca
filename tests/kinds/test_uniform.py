"""Samples are uniform over the whole range, down to the low bits."""

import math

import pytest
import torch
from scipy import stats

import tensorspecs as ts
from tensorspecs.core.dtypes import INTEGER_RANGES, RANGES
from tensorspecs.supports import uniform

DRAWS = 20_000


def assert_even(codes, n):
    counts = torch.as_tensor(codes).flatten().bincount(minlength=n)
    assert len(counts) == n
    assert stats.chisquare(counts).pvalue > 1e-4


RANGES_TO_TRY = [
    *[(dtype, *INTEGER_RANGES[dtype]) for dtype in RANGES if not dtype.is_floating_point],
    (torch.int8, -128, 126),
    (torch.int32, 0, 3 * 2**26 - 1),  # a 32-bit word modulo this is 5% off
    (torch.int64, 2**63 - 12, 2**63 - 1),
    (torch.int64, -(2**63), 2**62 - 1),  # and a 64-bit word modulo this is 100% off
    (torch.int64, -5, 3 * 2**45 - 6),
]


@pytest.mark.parametrize(("dtype", "low", "high"), RANGES_TO_TRY)
@pytest.mark.parametrize("per_element", [False, True])
def test_whole_numbers_are_even_in_high_and_low_bits(dtype, low, high, per_element):
    spec = ts.Bounded([low, high] if per_element else low, high, (2,), dtype=dtype)
    count = high - low + 1
    draws = 20 * DRAWS if count == 3 * 2**26 else DRAWS
    offsets = [int(x) - low for x in spec.rand((draws,))[:, 0].tolist()]
    bins = count if count < 300 else 12
    assert_even([offset * bins // count for offset in offsets], bins)
    if count >= 2**16:
        assert_even([offset % 64 for offset in offsets], 64)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("vast", [False, True])
@pytest.mark.parametrize("per_element", [False, True])
def test_floats_are_even(dtype, vast, per_element):
    high = RANGES[dtype][1] if vast else 3.0
    sample = ts.Bounded([-high, 0] if per_element else -high, high, (2,), dtype=dtype).rand(
        (DRAWS,)
    )
    assert stats.kstest(sample[:, 0].double() / high, stats.uniform(-1, 2).cdf).pvalue > 1e-4


def test_open_ends_get_normal_tails():
    sample = ts.Bounded([-math.inf, 2, -math.inf], [math.inf, math.inf, -2]).rand((DRAWS,))
    laws = [stats.norm(), stats.halfnorm(2), stats.halfnorm(2)]
    for column, law in zip((sample * torch.tensor([1, 1, -1])).T, laws, strict=True):
        assert stats.kstest(column, law.cdf).pvalue > 1e-4


@pytest.mark.parametrize("batched", [False, True])
def test_groups_are_even_and_independent(batched):
    spec = ts.MultiCategorical([2, 3, 4, 1000, 5], start=[0, 0, 0, 0, -2])
    sample = spec.rand((DRAWS,)) if batched else torch.cat([spec.rand((50,)) for _ in range(400)])
    a, b, c, d, e = sample.T
    assert_even(((a * 3 + b) * 4 + c) * 5 + e + 2, 120)
    assert_even(d, 1000)
    assert_even(a[::2] * 2 + a[1::2], 4)


def test_digits_of_evenly_spaced_fractions_are_every_combination_once():
    digits = uniform.Digits(torch.tensor([3, 1, 7, 10]))
    fractions = (torch.arange(210, dtype=torch.float64) + 0.5) / 210
    assert torch.equal(
        digits.read(fractions.view(-1, 1, 1)), ts.MultiCategorical([3, 1, 7, 10]).enumerate()
    )
    assert digits.read(torch.tensor([[1 - 2**-53]], dtype=torch.float64)).tolist() == [2, 0, 6, 9]


@pytest.mark.parametrize(
    "spec", [ts.OneHot(7), ts.OneHot(7, dtype=torch.float16), ts.Categorical(7)]
)
def test_one_sample_is_the_batch_of_one(spec):
    for seed in range(10):
        alone, batch = (
            spec.rand(lead, generator=torch.Generator().manual_seed(seed)) for lead in (None, (1,))
        )
        assert alone.dtype is batch.dtype
        assert torch.equal(alone, batch[0])
