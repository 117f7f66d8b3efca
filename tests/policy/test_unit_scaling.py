import math

import pytest
import torch
from hypothesis import given
from tensordict import TensorDict, tensorclass

import tensorspecs as ts
from tensorspecs.testing import strategies

INF = math.inf


@given(strategies.specs())
def test_members_stay_members_there_and_back(spec):
    spec.assert_is_in(ts.from_unit(spec, ts.to_unit(spec, spec.rand())))


@given(strategies.specs(["Bounded"]))
def test_any_floats_give_members(spec):
    for u in (-INF, -1.0, -0.3, 0.0, 1.0, 7.0, INF):
        spec.assert_is_in(ts.from_unit(spec, torch.full(spec.shape, u)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_the_bounds_are_exactly_minus_one_and_one(dtype):
    most = torch.finfo(dtype).max * 0.99
    low, high = torch.tensor([[0.1, -most, 1000], [0.7, most, 1008]], dtype=dtype)
    spec = ts.Bounded(low, high, dtype=dtype)
    for bound, end in ((low, -1), (high, 1)):
        u = ts.to_unit(spec, bound)
        assert (u.dtype, u.tolist()) == (dtype, [end] * 3)
        assert torch.equal(ts.from_unit(spec, u), bound)


@pytest.mark.parametrize(
    ("dtype", "cast"),
    [
        (torch.float16, torch.float16),
        (torch.bfloat16, torch.float32),
        (torch.float32, torch.float32),
        (torch.float32, torch.float64),
        (torch.float64, torch.float64),
    ],
)
def test_a_bound_at_the_end_of_a_float_dtype_is_open(dtype, cast):
    end, x = torch.finfo(dtype).max, torch.tensor([1.5, 30.0, -2.0], dtype=cast)
    for low, high in [(-end, end), ([-end, 0, -end], [end, end, 1])]:
        low, high = (torch.tensor(bound, dtype=dtype) for bound in (low, high))
        spec = ts.Bounded(low, high, (3,), dtype=dtype).to(cast)
        assert ts.to_unit(spec, x).tolist() == ts.from_unit(spec, x).tolist() == x.tolist()
        twin = ts.Bounded(
            low.where(low > -end, -INF), high.where(high < end, INF), (3,), dtype=cast
        )
        params = torch.randn(6)
        ours, theirs = ts.distribution(spec, params), ts.distribution(twin, params)
        assert torch.equal(ours.mode, theirs.mode)
        assert (ours.log_prob(x), ours.entropy()) == (theirs.log_prob(x), theirs.entropy())


def test_equal_bounds_at_the_end_of_a_dtype_are_a_point():
    end = torch.finfo(torch.float32).max
    spec = ts.Bounded([-end, end], [-end, end])
    policy = ts.distribution(spec, torch.randn(4))
    assert ts.to_unit(spec, spec.low).tolist() == [0, 0]
    assert (policy.sample().tolist(), policy.log_prob(spec.low)) == ([-end, end], 0)


@pytest.mark.parametrize(
    ("bound", "dtype"), [(1e8, torch.float32), (1e300, torch.float64), (2**62, torch.int64)]
)
def test_wide_bounds_keep_small_values(bound, dtype):
    spec, x = ts.Bounded(-bound, bound, (3,), dtype=dtype), torch.tensor([1, 0, -3], dtype=dtype)
    u = ts.to_unit(spec, x)
    assert u.tolist() == pytest.approx([1 / bound, 0, -3 / bound], rel=1e-6, abs=0)
    torch.testing.assert_close(ts.from_unit(spec, u), x)


def test_equal_bounds_give_zero_and_open_elements_pass_through():
    spec = ts.Bounded([2, -INF, 1, -INF, 0], [2, INF, INF, 9, 4])
    x = torch.tensor([2.0, -30, 40, 5, 3], requires_grad=True)
    u = ts.to_unit(spec, x)
    assert u.tolist() == [0, -30, 40, 5, 0.5]
    back = ts.from_unit(spec, u)
    assert torch.equal(back, x)
    assert torch.autograd.grad(back.sum(), x)[0].tolist() == [0, 1, 1, 1, 1]


@pytest.mark.parametrize(
    ("low", "high", "dtype"),
    [
        (0, 255, torch.uint8),
        (-128, 127, torch.int8),
        (0, 1, torch.bool),
        (7, 999, torch.uint16),
        (2**62, 2**62 + 9, torch.int64),
    ],
)
def test_whole_numbers_are_spread_evenly_and_come_back(low, high, dtype):
    spec = ts.Bounded(low, high, (1,), dtype=dtype)
    u = ts.to_unit(spec, spec.enumerate())
    torch.testing.assert_close(u[:, 0], torch.linspace(-1, 1, high - low + 1))
    assert ts.from_unit(spec, u).tolist() == spec.enumerate().tolist()


def test_a_count_with_no_upper_bound_passes_through():
    spec = ts.Bounded(0, INF, (1,), dtype=torch.int64)
    assert ts.to_unit(spec, torch.tensor([12])).tolist() == [12.0]
    assert ts.from_unit(spec, torch.tensor([[11.8], [-3.0]])).tolist() == [[12], [0]]


@tensorclass
class Step:
    level: torch.Tensor
    move: torch.Tensor
    extra: torch.Tensor


@pytest.mark.parametrize(
    "wrap", [dict, TensorDict, lambda x: TensorDict(x).lock_(), lambda x: Step(**x, batch_size=[])]
)
def test_a_tree_comes_back_as_a_copy_of_its_own_class(wrap):
    spec = ts.Composite(level=ts.Bounded(0, 4, ()), move=ts.Categorical(5))
    x = wrap({"level": torch.tensor(4.0), "move": torch.tensor(3), "extra": torch.tensor(9)})
    u = ts.to_unit(spec, x)
    assert type(u) is type(x)
    assert [u.get(key).item() for key in ("level", "move", "extra")] == [1, 3, 9]
    assert x.get("level") == 4


def test_padding_is_left_as_it_is():
    spec = ts.Sequence(ts.Bounded(10, 20, ()), max_len=3)
    u = ts.to_unit(spec, spec.encode((10.0, 20.0)))
    assert (u["items"].tolist(), u["length"].item()) == ([-1, 1, 0], 2)
    assert ts.from_unit(spec, u)["items"].tolist() == [10, 20, 0]


def test_each_member_of_a_stack_has_its_own_bounds():
    spec = ts.Stacked(ts.Bounded(0, 2, (1,)), ts.Bounded(0, 4, (1,)))
    assert ts.to_unit(spec, torch.full((3, 2, 1), 2.0)).tolist() == [[[1], [0]]] * 3


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16])
def test_narrow_integers_are_scaled_to_the_last_digit(dtype):
    info = torch.iinfo(dtype)
    x = torch.arange(info.min, info.max + 1)[:, None].expand(-1, 3)
    low, high = torch.tensor([[info.min, 3, 7], [info.max, 100, 7]])
    exact = (2 * x - low - high).double() / (high - low).clamp(min=1)
    assert torch.equal(ts.to_unit(ts.Bounded(low, high, dtype=dtype), x.to(dtype)), exact.float())
