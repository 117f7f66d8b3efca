"""The promises of a Guard, checked in exact arithmetic."""

import math
import pickle
from fractions import Fraction

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tensorspecs as ts

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
NAN, INF = math.nan, math.inf


def neighbour(x, towards):
    return torch.nextafter(x, torch.full_like(x, towards))


@pytest.mark.parametrize("spec_dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("dtype", FLOATS)
@given(seed=st.integers(0, 2**32), scale=st.sampled_from([1e-6, 1e-2, 1, 300]))
def test_a_command_is_the_nearest_value_that_keeps_the_limits(dtype, spec_dtype, seed, scale):
    torch.manual_seed(seed)
    low = scale * torch.randn(3, dtype=torch.float64)
    spec = ts.Bounded(low, low + scale * (0.5 + torch.rand(3)), dtype=spec_dtype)
    steps = scale * 10 ** -(4 * torch.rand(3, dtype=torch.float64))
    action, state = (low + 2 * scale * torch.randn(2, 8, 3)).to(dtype)
    action[0] = torch.finfo(dtype).max
    command = ts.nn.Guard(spec, steps).to(dtype)(action, state)
    assert command.dtype is dtype
    further = torch.where(action > command, neighbour(command, INF), neighbour(command, -INF))
    tensors = torch.broadcast_tensors(command, further, action, state, spec.low, spec.high, steps)
    for row in zip(*[x.flatten().tolist() for x in tensors], strict=True):
        if math.isinf(row[1]):
            continue
        c, beside, a, s, least, most, step = map(Fraction, row)
        assert abs(row[0] - row[3]) <= row[6]
        assert abs(c - s) <= step * (1 + Fraction(1, 2**52))
        if least <= s <= most:
            assert least <= c <= most
        else:  # it comes nearer, by as much as it may
            assert min(s, least) <= c <= max(s, most)
        if least <= c <= most and c != a and dtype is not torch.float64:
            assert not (least <= beside <= most and abs(beside - s) <= step)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("bad", [NAN, INF, -INF])
def test_one_bad_number_holds_the_whole_pose_of_its_row(dtype, bad):
    spec = ts.Composite(arm=ts.Bounded(-1, 1, (2,)), grip=ts.Unbounded(()))
    guard = ts.nn.Guard(spec, {"arm": [0.5, INF], "grip": 0.25})
    state = {"arm": torch.tensor([[0, 3], [0, 3]], dtype=dtype), "grip": torch.ones(2, dtype=dtype)}
    action = {"arm": torch.ones(2, 2, dtype=dtype), "grip": torch.tensor([bad, 9], dtype=dtype)}
    command = guard(action, state)
    assert (command["arm"].tolist(), command["grip"].tolist()) == ([[0, 3], [0.5, 1]], [1, 1.25])
    assert guard.counts == {"nan": 1, "bounds": 0, "step": 1}
    with pytest.raises(ts.SpecError, match=r"the state \[0\] is not finite"):
        guard(state, action)


def test_a_robot_outside_its_bounds_steps_towards_them():
    guard, state = ts.nn.Guard(ts.Bounded(0, 1, (2,)), 0.5), torch.tensor([2.25, -0.25])
    assert guard(torch.tensor([9.0, -9.0]), state).tolist() == [1.75, 0]
    assert ts.nn.Guard(guard.spec)(torch.tensor([9.0, -9.0]), state).tolist() == [1, 0]


def test_a_pose_is_held_in_its_own_precision():
    state = torch.tensor([0.1234567], dtype=torch.float64)
    guard = ts.nn.Guard(ts.Bounded(0, 1, (1,)))
    assert torch.equal(guard(torch.tensor([NAN], dtype=torch.float16), state), state)


def test_an_edit_of_the_bounds_counts_at_once():
    guard = ts.nn.Guard(ts.Bounded(0, 1, (1,)))
    guard(torch.ones(1), torch.ones(1))
    guard.spec.high = 0.5
    assert guard(torch.ones(1), torch.ones(1)).tolist() == [0.5]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda arm: ts.nn.Guard(arm, -1), "negative"),
        (lambda arm: ts.nn.Guard(arm, NAN), "negative or NaN"),
        (lambda arm: ts.nn.Guard(arm, [1, 2, 3]), "max_step has shape"),
        (lambda arm: ts.nn.Guard(ts.Composite(a=arm, b=arm), {"a": 1}), "b: max_step has only"),
        (lambda arm: ts.nn.Guard(ts.Composite(a=arm, b=ts.Binary(1))), "rules of a Binary"),
        (lambda arm: ts.nn.Guard(arm)(torch.ones(3, 2), torch.ones(2)), "leading dims"),
        (lambda arm: ts.nn.Guard(arm)(*torch.ones(2, 2).bfloat16()), "no value within the bounds"),
    ],
)
def test_what_cannot_be_guarded_is_refused(call, message):
    with pytest.raises(ts.SpecError, match=message):
        call(ts.Bounded(1.001, 1.002, (2,)))


def test_the_step_is_saved_and_another_is_refused():
    arm, state = ts.Bounded(-1, 1, (2,)), torch.zeros(2)
    saved, fresh = ts.nn.Guard(arm, [0.25, INF]), ts.nn.Guard(arm)
    fresh.load_state_dict(saved.state_dict())
    for guard in (fresh, pickle.loads(pickle.dumps(saved))):
        assert guard(torch.ones(2), state).tolist() == [0.25, 1]
    with pytest.raises(ts.SpecError, match="the weights have max_step"):
        ts.nn.Guard(arm, 0.1).load_state_dict(saved.state_dict())
    with pytest.raises(ts.SpecError, match="another meaning"):
        ts.nn.Guard(ts.Bounded(-2, 2, (2,))).load_state_dict(saved.state_dict())


def test_counts_start_at_zero_wherever_the_guard_was_built():
    with torch.inference_mode():
        built = ts.nn.Guard(ts.Composite({("r", "a"): ts.Unbounded(1)}), {("r", "a"): 1})
    for guard in (pickle.loads(pickle.dumps(built)).to("meta").to_empty(device="cpu"), built):
        guard({"r": {"a": torch.full((1,), 9.0)}}, {"r": {"a": torch.zeros(1)}})
        assert guard.counts == {"nan": 0, "bounds": 0, "step": 1}
