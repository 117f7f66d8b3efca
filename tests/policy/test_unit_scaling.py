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


def test_unit_features_go_there_and_back_in_one_call():
    spec = ts.Composite(
        a=ts.Bounded(0, 100, (1,)),
        b=ts.Bounded(10, 20, (1,)),
        count=ts.Bounded(0, 8, (), dtype=torch.int32),
        move=ts.Categorical(2),
    )
    value = spec.encode({"a": [25.0], "b": [12.5], "count": 6, "move": 1})
    for described, x in [(spec, value), (spec.layout(), spec.layout().pack(value))]:
        flat = ts.to_features(described, x, unit=True)
        assert flat.tolist() == [-0.5, -0.5, 0.5, 0.0, 1.0]
        back = ts.from_features(described, flat, unit=True)
        assert [back[key].item() for key in spec] == [25.0, 12.5, 6, 1]


def test_unit_features_of_many_leaves_are_those_of_the_scaled_value():
    leaves = {f"x{i}": ts.Bounded(i, 2 * i + 3, (2,)) for i in range(9)}
    leaves |= {f"n{i}": ts.Bounded(-i, 40, (), dtype=torch.int16) for i in range(9)}
    spec = ts.Composite(**leaves, inner=ts.Composite(free=ts.Unbounded(2), bits=ts.Binary(3)))
    value = spec.rand((5,))
    before = value.clone()
    expected = ts.to_features(spec, ts.to_unit(spec, value))
    assert torch.equal(ts.to_features(spec, value, unit=True), expected)
    assert torch.equal(spec.layout().to_features(spec.layout().pack(value), unit=True), expected)
    assert (value == before).all()
    assert spec.is_in(ts.from_features(spec, 9 * torch.randn_like(expected), unit=True))


def test_unit_features_reach_every_branch_and_character():
    branches = [ts.Bounded(0, 10, (1,)), ts.Categorical(2), ts.Bounded(5, 6, (1,)), ts.Binary(1)]
    spec = ts.Composite(act=ts.OneOf(branches), word=ts.Text(2, min_length=0, charset="abc"))
    value = spec.rand((200,))
    flat = ts.to_features(spec, value, unit=True)
    assert flat.abs().max() == 1
    back = ts.from_features(spec, flat, unit=True)
    torch.testing.assert_close(back["act"].to_dict(), value["act"].to_dict())
    assert list(back["word"]) == list(value["word"])
    drawn = ts.from_features(spec, 2 * torch.rand_like(flat) - 1, unit=True)
    assert drawn["act", "index"].unique().tolist() == [0, 1, 2, 3]
    assert set("".join(drawn["word"])) == set("abc")


@pytest.mark.parametrize("packed", [False, True])
def test_from_features_takes_the_best_that_the_mask_allows(packed):
    spec = ts.Composite(move=ts.Categorical(4), hot=ts.OneHot(3), bid=ts.Bounded(0, 10, (1,)))
    features = torch.tensor([5.0, 9.0, 1.0, 7.0, 3.0, 1.0, 2.0, 0.8])
    mask = {"move": [1, 0, 1, 1], "hot": [0, 1, 1], "bid": ts.Within(high=torch.tensor([6.0]))}
    value = ts.from_features(spec.layout() if packed else spec, features, unit=True, mask=mask)
    assert [value[key].tolist() for key in spec] == [3, [False, False, True], [6.0]]


def test_from_features_needs_a_fallback_for_a_row_that_allows_nothing():
    spec, mask = ts.Categorical(3), torch.tensor([[True, False, True], [False, False, False]])
    scores = torch.tensor([1.0, 3.0, 2.0])
    assert ts.from_features(spec, scores, mask=mask, fallback=-1).tolist() == [2, -1]
    with pytest.raises(ts.SpecError, match="allows nothing"):
        ts.from_features(spec, scores, mask=mask)


def test_from_features_obeys_masks_of_branches_and_of_earlier_entries():
    spec = ts.OneOf([ts.Categorical(2), ts.Categorical(3)])
    mask = {"index": [False, True], "0": [False, False], "1": [True, False, True]}
    value = ts.from_features(spec, torch.tensor([0.0, 1.0, 9.0, 2.0]), mask=mask)
    assert (value["index"], value["1"]) == (1, 2)
    order = ts.Composite(unit=ts.Categorical(2), target=ts.Categorical(2))
    reach = torch.tensor([[True, True], [True, False]])
    scores = torch.tensor([[1.0, 0.0, 0.0, 1.0], [0.0, 1.0, 0.0, 1.0]])
    value = ts.from_features(order, scores, mask={"target": lambda x: reach[x["unit"]]})
    assert value["target"].tolist() == [1, 0]


@pytest.mark.parametrize("packed", [False, True])
def test_the_unit_entropy_and_its_gradient_do_not_depend_on_units(packed):
    def entropy(metre, unit):
        reach = ts.Bounded(0, 2 * metre, (2,))
        spec = ts.Composite(act=ts.OneOf([ts.Categorical(2), reach]), bid=ts.Unbounded(1))
        limits = {"bid": ts.Within(torch.tensor([0.0]), torch.tensor([2.0 * metre]))}
        params = torch.linspace(-1, 1, ts.param_dim(spec)).requires_grad_()
        result = ts.distribution(spec.layout() if packed else spec, params, limits).entropy(unit)
        return result, *torch.autograd.grad(result, params)

    torch.testing.assert_close(entropy(1000, unit=True), entropy(1, unit=False))
    assert entropy(1000, unit=False)[0] > entropy(1, unit=False)[0] + 7
