"""Categorical(-1) takes its size from each call, and then is like any Categorical."""

import math

import pytest
import torch
from torch.distributions import kl_divergence
from torch.testing import assert_close

import tensorspecs as ts

LIVE = torch.tensor([[1, 1, 0, 0, 0], [0, 1, 1, 0, 1]], dtype=torch.bool)


def order(n, m=None):
    return ts.Composite(
        move=ts.Categorical(3),
        target=ts.Categorical(n),
        aim=ts.Bounded(-1, 1, (1,)),
        then=ts.OneOf([ts.Unbounded(1), ts.Categorical(m or 2, start=1)]),
    )


def assert_same(policy, fixed):
    actions = [x.sample((9,), generator=torch.Generator().manual_seed(0)) for x in (policy, fixed)]
    action = actions[1]
    assert_close(*[dict(x.to_dict()) if hasattr(x, "to_dict") else x for x in actions])
    assert_close(policy.log_prob(action), fixed.log_prob(action))
    assert_close(policy.given(action).entropy(), fixed.given(action).entropy())


@pytest.mark.parametrize("mask", [None, LIVE, LIVE[1].tolist(), LIVE.numpy()])
def test_a_lone_pointer(mask):
    scores = torch.randn(2, 5)
    policy = ts.distribution(ts.Categorical(-1), scores, mask)
    allowed = torch.as_tensor(True if mask is None else mask)
    assert_close(policy.probs, scores.masked_fill(~allowed, -math.inf).softmax(-1))
    assert policy.log_prob(torch.tensor([5, -1])).tolist() == [-math.inf] * 2
    assert_close(
        kl_divergence(policy, ts.distribution(ts.Categorical(-1), scores, mask)).sum().item(), 0.0
    )


def test_several_pointers_in_one_leaf_and_a_stored_mask():
    scores = torch.randn(4, 10)
    assert_same(*[ts.distribution(ts.Categorical(n, (2,)), scores) for n in (-1, 5)])
    assert_same(*[ts.distribution(ts.Categorical(n, (2,), mask=LIVE), scores) for n in (-1, 5)])


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    ("sizes", "mask"),
    [
        ((-1, 2), None),
        ((-1, -1), {"target": LIVE}),
        ((-1, -1), {("then", "1"): [True, True]}),
        ((-1, 2), {"target": lambda earlier: LIVE[earlier["move"] % 2]}),
    ],
)
def test_flat_params_of_a_tree(sizes, mask, packed):
    specs = [spec.layout() if packed else spec for spec in (order(*sizes), order(5))]
    params = torch.randn(2, ts.param_dim(specs[1]))
    policy, fixed = (ts.distribution(spec, params, mask) for spec in specs)
    action = fixed.sample()
    assert_close(policy.log_prob(action.to_dict()), fixed.log_prob(action))
    assert_close(policy.mode.to_dict(), fixed.mode.to_dict())
    assert isinstance(policy.sample(), ts.Packed) == packed


def test_scores_that_depend_on_an_earlier_pointer():
    first, table = torch.randn(2, 3), torch.randn(3, 5)
    params = {"unit": first, "target": lambda earlier: table[earlier["unit"]]}
    specs = [
        ts.Composite(unit=ts.Categorical(n), target=ts.Categorical(m))
        for n, m in [(-1, -1), (3, 5)]
    ]
    policy, fixed = (ts.distribution(spec, params, {"target": LIVE}) for spec in specs)
    assert_same(policy, fixed)
    assert_same(*[ts.distribution(spec, {**params, "unit": lambda _: first}) for spec in specs])
    assert not policy.has_rsample
    assert_close(policy["unit"].probs, first.softmax(-1))


@pytest.mark.parametrize(
    ("spec", "params", "mask", "message"),
    [
        (ts.Categorical(-1), torch.zeros(2, 4), LIVE, "needs a last dim of 5"),
        (ts.Categorical(-1), torch.zeros(2, 0), None, "allows nothing"),
        (ts.Categorical(-1, dtype=torch.int8), torch.zeros(200), None, "do not fit int8"),
        (order(-1, -1), torch.zeros(16), None, "target: .*n=-1"),
        (order(-1), {"move": torch.zeros(3)}, None, "target: the params lack"),
    ],
)
def test_a_size_that_is_unknown_or_in_doubt_is_refused(spec, params, mask, message):
    with pytest.raises(ts.SpecError, match=message):
        ts.distribution(spec, params, mask)


@pytest.mark.parametrize("std", ["state", "param"])
@pytest.mark.parametrize("packed", [False, True])
def test_a_head_takes_the_scores_of_its_pointers(std, packed):
    spec = order(-1, -1)
    head = ts.nn.Head(spec.layout() if packed else spec, 4, std, given=["target", ("then", "1")])
    hidden, scores = torch.randn(2, 4), torch.randn(2, 5, requires_grad=True)
    assert sum(weight.numel() for weight in head.parameters()) == {"state": 45, "param": 37}[std]
    for params in [{("then", "1"): scores[:, :2]}, {"then": {"1": scores[:, :2]}}]:
        policy = head(hidden, {"target": LIVE}, params={"target": scores, **params})
        assert_close(policy["target"].probs, scores.masked_fill(~LIVE, -math.inf).softmax(-1))
        assert_close(policy["then", "1"].probs, scores[:, :2].softmax(-1))
        assert_close(policy["move"].probs, head.linear(hidden)[:, :3].softmax(-1))
    policy.log_prob(policy.sample()).sum().backward()
    assert scores.grad[LIVE].all()
    assert head.linear.weight.grad.any()


@pytest.mark.filterwarnings("error")
def test_all_params_may_be_given_and_a_row_may_have_no_entity():
    units = ts.Sequence(ts.Unbounded(2), 3)
    live = units.live(units.encode([[], [[0.0, 1.0]]], batch_dims=1))
    head = ts.nn.Head(ts.Composite(target=ts.Categorical(-1)), 4, given=["target"])
    policy = head(torch.zeros(2, 4), {"target": live}, -1, {"target": torch.zeros(2, 3)})
    assert policy.sample()["target"].tolist() == [-1, 0]
    policy = head(torch.zeros(2, 4), {"target": live[:, :0]}, -1, {"target": torch.zeros(2, 0)})
    assert policy.sample()["target"].tolist() == [-1, -1]
    assert policy.log_prob(policy.mode).tolist() == [0, 0]


@pytest.mark.needs("full compile")
def test_a_compiled_pointer_follows_the_number_of_slots():
    pointer = ts.Categorical(-1)
    best = torch.compile(
        lambda x: ts.distribution(pointer, x).mode, fullgraph=True, backend="eager"
    )
    for slots in (3, 5, 6):
        assert best(torch.eye(slots)[-2:]).tolist() == [slots - 2, slots - 1]


def test_a_head_refuses_what_it_cannot_use():
    hidden, scores = torch.zeros(4), torch.zeros(5)
    with pytest.raises(ts.SpecError, match=r"given=\['target'\]"):
        ts.nn.Head(order(-1), 4)
    with pytest.raises(ts.SpecError, match="given names aim.x"):
        ts.nn.Head(order(5), 4, given=[("aim", "x")])
    with pytest.raises(TypeError, match="list of keys"):
        ts.nn.Head(order(5), 4, given="target")
    head = ts.nn.Head(order(5), 4, given=["target"])
    for params in [None, {"target": scores, "move": scores}, scores]:
        with pytest.raises(ts.SpecError, match="but the params are for"):
            head(hidden, params=params)
    with pytest.raises(ts.SpecError, match="but the params are for"):
        ts.nn.Head(order(5), 4)(hidden, params={"target": scores})
    with pytest.raises(ts.SpecError, match=r"shape \(5, 1\), but they need"):
        head(hidden, params={"target": scores[:, None]})
    twins = ts.Composite(a=ts.Categorical(2), b=ts.Categorical(2))
    with pytest.raises(ts.SpecError, match="given 'a' -> 'b'"):
        ts.nn.Head(twins, 4, given=["b"]).load_state_dict(
            ts.nn.Head(twins, 4, given=["a"]).state_dict()
        )
