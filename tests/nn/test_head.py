import math
import pickle

import pytest
import torch
from torch.distributions import kl_divergence
from torch.testing import assert_close

import tensorspecs as ts

BOX, MOVE = ts.Bounded(-1, 1, (2,)), ts.Categorical(3)
L = "log-scale"

# Each spec with its flat params: a number is that output of the linear layer.
LAYOUTS = [
    (BOX, [0, 1, L, L]),
    (ts.Composite(a=MOVE, b={"c": ts.Unbounded(1)}, d=ts.Simplex(2)), [0, 1, 2, 3, L, 4, 5]),
    (ts.Composite(a=ts.Bounded(0, 9, (1,), dtype=torch.int64), b=None).expand(5), [0, L]),
    (ts.Tuple([ts.OneOf([BOX[0], ts.Binary(1)]).expand(2)]), [0, 1, 2, L, 3, 4, 5, 6, L, 7]),
    (ts.Stacked(BOX[0], ts.Unbounded(())), [0, L, 1, L]),
    (torch.stack([ts.Composite(a=BOX), ts.Composite(b=ts.Unbounded(2))]), [0, 1, L, L]),
    (MOVE, [0, 1, 2]),
]


@pytest.mark.parametrize(("spec", "layout"), LAYOUTS)
def test_learned_log_scales_take_the_places_of_the_flat_ones(spec, layout):
    head = ts.nn.Head(spec, 4, std="param")
    for parameter in head.parameters():
        torch.nn.init.normal_(parameter)
    hidden = torch.randn(6, *(spec.shape if spec.domain == "composite" else ()), 4)
    outputs = head.linear(hidden)
    scales = iter([] if head.log_scale is None else head.log_scale)
    columns = [
        next(scales).expand(hidden.shape[:-1]) if i == L else outputs[..., i] for i in layout
    ]
    policy, expected = head(hidden), ts.distribution(spec, torch.stack(columns, -1))
    action = policy.sample()
    assert_close(policy.log_prob(action), expected.log_prob(action))
    policy.log_prob(action).sum().backward()
    assert all(parameter.grad.any() for parameter in head.parameters())


@pytest.mark.parametrize("std", ["state", "param"])
def test_a_new_head_is_nearly_uniform_and_standard_normal(std):
    head = ts.nn.Head(ts.Composite(move=MOVE, push=ts.Unbounded(1)), 64, std)
    entropy = head(torch.randn(9, 64)).entropy()
    expected = math.log(3) + math.log(2 * math.pi * math.e) / 2
    assert_close(entropy, torch.full((9,), expected), atol=0.05, rtol=0)


def test_masks_fallbacks_casts_and_compilation():
    head = ts.nn.Head(ts.Composite(move=MOVE, push=BOX), 4, std="param").half()
    mask = {"move": torch.tensor([[False, False, True], [False, False, False]])}

    def act(hidden):
        return head(hidden, mask, fallback=1).mode

    for run in (act, torch.compile(act, fullgraph=True, backend="eager")):
        action = run(torch.randn(2, 4).half())
        assert action["move"].tolist() == [2, 1]
        assert action["push"].dtype is torch.float32


def test_what_has_no_head_is_refused():
    with pytest.raises(ValueError, match="'state' or 'param'"):
        ts.nn.Head(BOX, 4, std="fixed")
    with pytest.raises(ts.SpecError, match="note: a Text has no distribution"):
        ts.nn.Head(ts.Composite(note=ts.Text(3)), 4)
    unlike = torch.stack([ts.Composite(a=BOX), ts.Composite(a=ts.Categorical(4))])
    with pytest.raises(ts.SpecError, match="different places"):
        ts.nn.Head(unlike, 4, std="param")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_16_bit_head_acts_within_the_limits_that_it_was_given(dtype):
    spec = ts.Bounded([-2.9683, 290.7, 0], [2.9683, 299.3, 1e6])
    head = ts.nn.Head(spec, 1).double().to(dtype)
    assert head.spec == spec
    for bias, limits in [(-60, spec.low), (60, spec.high)]:
        torch.nn.init.constant_(head.linear.bias, bias)
        assert torch.equal(head(torch.zeros(1, dtype=dtype)).mode, limits)


def test_a_new_simplex_head_is_not_in_a_corner():
    modes = ts.nn.Head(ts.Simplex(3), 16)(torch.randn(100, 16)).mode
    assert_close(modes, torch.full((100, 3), 1 / 3), atol=0.02, rtol=0)


def test_in_a_process_group_it_gives_all_that_a_distribution_has(monkeypatch):
    spec, mask = ts.Composite(move=MOVE, push=BOX), {"move": [True, False, True]}
    head, hidden = ts.nn.Head(spec, 4), torch.randn(5, 4)
    plain = head(hidden, mask)
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    policy = head(hidden, mask)
    action = policy.sample()
    assert isinstance(policy, ts.ActionDistribution)
    assert type(policy) is not type(plain)
    assert (policy.batch_shape, policy.has_rsample, policy["push"].has_rsample) == (
        (5,),
        False,
        True,
    )
    assert policy.given(action) is policy
    assert_close(policy.log_probs(action), plain.log_probs(action))
    assert_close(pickle.loads(pickle.dumps(policy))["move"].probs, plain["move"].probs)
    for pair in [(policy, plain), (plain, policy), (policy, policy)]:
        assert_close(kl_divergence(*pair), torch.zeros(5))


@pytest.mark.parametrize("loc", [0.3, -40, 1e30, math.inf, math.nan])
@pytest.mark.parametrize("log_scale", [-0.5, 11, -math.inf, math.nan])
@pytest.mark.parametrize("spec", [BOX, ts.Unbounded(2), ts.Bounded([0, 2], 2), BOX.half()], ids=str)
def test_learned_log_scales_give_exactly_the_results_of_flat_params(spec, log_scale, loc):
    def results(policy):
        torch.manual_seed(0)
        action = policy.rsample()
        scores = [policy.log_prob(action), policy.log_prob(action.detach()), policy.entropy()]
        gradients = torch.autograd.grad(sum(scores).sum(), list(head.parameters()))
        return [action, policy.mode, policy.loc, policy.scale, *scores], gradients

    head, hidden = ts.nn.Head(spec, 4, std="param"), torch.randn(3, 4)
    head.linear.bias.data[0], head.log_scale.data[1] = loc, log_scale
    flat = torch.cat([head.linear(hidden), head.log_scale.expand(3, 2)], -1)
    got, want = results(head(hidden)), results(ts.distribution(spec, flat))
    assert_close(got[0], want[0], rtol=0, atol=0, equal_nan=True)
    if want[0][0].isfinite().all():
        assert_close(got[1], want[1], equal_nan=True)


def test_an_earlier_policy_keeps_its_scale_when_the_head_learns():
    head = ts.nn.Head(ts.Unbounded(1), 4, std="param")
    policy = head(torch.zeros(4))
    torch.nn.init.ones_(head.log_scale)
    assert policy.entropy().item() == pytest.approx(math.log(2 * math.pi * math.e) / 2)


@pytest.mark.parametrize(("size", "width"), [(3, 1), (1, 5), (3, 2)])
def test_a_replaced_layer_of_another_width_is_refused(size, width):
    head = ts.nn.Head(ts.Bounded(-1, 1, (size,)), 4, std="param")
    head.linear = torch.nn.Linear(4, width)
    with pytest.raises(ts.SpecError, match="the params have shape"):
        head(torch.zeros(2, 4))


def test_a_policy_is_not_moved_by_later_writes_to_the_input():
    head, hidden = ts.nn.Head(ts.Unbounded(2), 2, std="param"), torch.zeros(2)
    head.linear = torch.nn.Identity()
    policy = head(hidden)
    hidden += 5
    assert policy.mode.tolist() == [0, 0]


def test_weights_that_are_assigned_take_the_spec_off_meta():
    def make():
        return ts.nn.Head(ts.Composite(aim=ts.Bounded(-1, 1, (2,)), move=ts.Categorical(3)), 4)

    with torch.device("meta"):
        head = make()
    head.load_state_dict(make().state_dict(), assign=True)
    assert head.spec == make().spec.to("cpu")
    assert head.spec.is_in(head(torch.zeros(4)).sample())


@pytest.mark.parametrize("std", ["state", "param"])
def test_init_scale_sets_the_first_deviations_and_nothing_else(std):
    spec = ts.Composite(aim=ts.Bounded(0, 9, (2,)), move=ts.Categorical(2), free=ts.Unbounded(1))
    head = ts.nn.Head(spec, 4, std, init_scale=0.25)
    for _ in range(2):
        policy = head(torch.zeros(4))
        assert policy["aim"].scale.tolist() == pytest.approx([0.25, 0.25])
        assert policy["free"].scale.tolist() == pytest.approx([0.25])
        assert policy["aim"].loc.tolist() == [0, 0]
        assert policy["move"].probs.tolist() == [0.5, 0.5]
        head.reset_parameters()
    for wrong in (0, -1, 1e9, float("nan")):
        with pytest.raises(ValueError, match="init_scale"):
            ts.nn.Head(spec, 4, std, init_scale=wrong)
