"""Distributions whose masks and params are functions of earlier entries."""

import math

import pytest
import torch
from torch.distributions import kl_divergence
from torch.testing import assert_close

import tensorspecs as ts

ORDER = ts.Composite(unit=ts.Categorical(3), target=ts.Categorical(4))
REACH = torch.tensor([[1, 0, 0, 0], [0, 1, 1, 0], [1, 1, 0, 1]], dtype=torch.bool)
RULES = {"target": lambda earlier: REACH[earlier["unit"]]}
PRICE = torch.tensor([[10.0], [20.0], [30.0], [40.0]])
BIDS = ts.Composite(unit=ORDER["unit"], target=ORDER["target"], bid=ts.Bounded(0, 100, (1,)))
BID_RULES = RULES | {"bid": lambda earlier: ts.Within(high=PRICE[earlier["target"]])}


def by_table(first, table):
    params = {"unit": first, "target": lambda earlier: table[earlier["unit"]]}
    return ts.distribution(ORDER, params, RULES)


def test_probabilities_are_those_of_the_chain_rule_and_samples_follow_them():
    torch.manual_seed(0)
    first, table = torch.randn(3), torch.randn(3, 4)
    policy, actions = by_table(first, table), ORDER.enumerate()
    expected = first.softmax(0)[:, None] * table.masked_fill(~REACH, -math.inf).softmax(1)
    probs = policy.log_prob(actions).exp()
    assert_close(probs, expected[actions["unit"], actions["target"]])
    assert_close(probs.sum(), torch.tensor(1.0))
    assert_close(sum(policy.log_probs(actions).values()).exp(), probs)
    drawn = policy.sample((40_000,))
    shares = (4 * drawn["unit"] + drawn["target"]).bincount(minlength=12).view(3, 4) / 40_000
    assert not shares[~REACH].any()
    assert_close(shares, expected, atol=0.01, rtol=0)
    entropy = -torch.xlogy(expected, expected).sum()
    assert_close((probs * policy.given(actions).entropy()).sum(), entropy)


def test_each_row_has_its_own_rule_and_any_value_is_scored_in_every_row():
    reach, rows = torch.rand(5, 3, 4) < 0.5, torch.arange(5)
    reach[..., 0] = True
    mask = {"unit": [True, True, False], "target": lambda earlier: reach[rows, earlier["unit"]]}
    policy = ts.distribution(ORDER, torch.randn(5, 7), mask)
    assert_close(policy.log_prob(ORDER.enumerate().unsqueeze(1)).exp().sum(0), torch.ones(5))
    assert policy.log_prob({"unit": 1, "target": 0}).isfinite().tolist() == [True] * 5
    assert policy.log_prob({"unit": 99, "target": 0}).tolist() == [-math.inf] * 5
    assert ORDER.is_in(policy.sample((200,)), mask)


def test_the_mode_is_greedy_and_the_entropy_and_kl_need_an_action():
    policy = by_table(
        torch.tensor([0.0, 0.1, -9.0]), torch.tensor([0.0, 0.0, 0.1, 5.0]).repeat(3, 1)
    )
    assert policy.deterministic_sample.to_dict() == {"unit": 1, "target": 2}
    plain = ts.distribution(ORDER, torch.zeros(7))
    for refused in (
        policy.entropy,
        lambda: policy["target"],
        lambda: kl_divergence(policy, policy),
        lambda: kl_divergence(policy, plain),
        lambda: kl_divergence(plain, policy),
    ):
        with pytest.raises(ts.SpecError, match=r"given\(action\)"):
            refused()
    fixed = policy.given(policy.mode)
    assert_close(policy["unit"].probs, fixed["unit"].probs)
    assert (fixed["target"].probs > 0).tolist() == REACH[1].tolist()
    assert_close(kl_divergence(fixed, plain.given(policy.mode)), math.log(12) - fixed.entropy())


def test_a_head_never_overbids_and_its_density_integrates_to_one():
    head = ts.nn.Head(BIDS, 2, std="param")
    policy = head(torch.randn(2), BID_RULES)
    assert BIDS.is_in(policy.sample((2000,)), BID_RULES)
    pairs, bids = ORDER.enumerate(), torch.arange(0.01, 41, 0.02)[:, None, None]
    scores = policy.log_prob({**pairs, "bid": bids})
    assert_close(scores.exp().sum() * 0.02, torch.tensor(1.0), atol=2e-3, rtol=0)
    policy.log_prob(policy.sample()).backward()
    assert head.log_scale.grad.any()


def test_an_rsample_is_scored_before_squashing_and_passes_its_gradient_on():
    spec = ts.Composite(a=ts.Unbounded(1), b=ts.Bounded(-1, 1, (1,)))
    loc = torch.tensor([14.0], requires_grad=True)
    policy = ts.distribution(spec, {"a": (loc, -5), "b": lambda earlier: (earlier["a"], -3)})
    assert policy.has_rsample
    action = policy.rsample()
    assert action["b"] == 1
    for value in (action, action.clone()):
        (gradient,) = torch.autograd.grad(policy.log_prob(value), loc, retain_graph=True)
        assert_close(gradient, torch.tensor([2.0]), atol=1e-3, rtol=0)


NESTED = {
    "nested": (
        ts.Composite(unit=ORDER["unit"], rest=ts.Tuple([ts.Binary(1), ORDER["target"]])),
        {("rest", "1"): RULES["target"]},
    ),
    "whole entry": (
        ts.Composite(unit=ORDER["unit"], rest=ts.Composite(target=ORDER["target"])),
        {"rest": lambda earlier: {"target": REACH[earlier["unit"]]}},
    ),
    "branch": (ts.OneOf([ts.Categorical(2), ORDER]), {"1": RULES}),
    "stack": (ts.StackedComposite(ORDER, ORDER.clone(), dim=0), (RULES, None)),
}


@pytest.mark.parametrize(("spec", "mask"), NESTED.values(), ids=NESTED)
def test_functions_at_any_depth(spec, mask):
    policy = ts.distribution(spec, torch.randn(ts.param_dim(spec, 0)), mask, batch_dims=0)
    actions = policy.sample((3000,))
    assert spec.is_in(actions, mask)
    features = ts.to_features(spec, actions, 0)
    assert len(features.unique(dim=0)) > 3
    surprise = -policy.log_prob(actions)
    assert_close(policy.given(actions).entropy().mean(), surprise.mean(), atol=0.1, rtol=0)
    if not spec.shape:
        values = spec.enumerate()
        probs = policy.log_prob(values).exp()
        assert_close(probs.sum(), torch.tensor(1.0))
        assert torch.equal(probs > 0, spec.valid(values, mask))


def test_a_fallback_is_certain_and_later_functions_see_a_member():
    mask = RULES | {"unit": [False] * 3}
    policy = ts.distribution(ORDER, torch.randn(7), mask, fallback=-1)
    action = policy.sample()
    assert action.to_dict() == {"unit": -1, "target": 0}
    assert policy.log_prob(action) == 0


def test_the_first_function_may_show_the_batch_and_a_generator_decides():
    params = {"unit": lambda _: torch.zeros(50, 3), "target": lambda e: 1.0 * REACH[e["unit"]]}
    policy = ts.distribution(ORDER, params)
    first, second = (policy.sample(generator=torch.Generator().manual_seed(0)) for _ in range(2))
    assert first.shape == (50,)
    assert (first == second).all()


@pytest.mark.parametrize(
    ("target", "mask", "message"),
    [
        (lambda e: REACH[e["unit"], :2].float(), None, r"target: .*shape \(5, 2\).*'unit'"),
        (lambda e: torch.zeros(6, 4) + e["unit"][0], None, r"target: .*\(6,\).*'unit'"),
        (None, {"target": lambda e: REACH[e["unit"][:2]]}, r"target: .*\(2,\).*'unit'"),
        (None, {"unit": lambda e: e["target"]}, "unit: .*'target'"),
    ],
)
def test_a_bad_function_gets_an_error_with_both_keys(target, mask, message):
    params = {"unit": torch.zeros(5, 3), "target": target or torch.zeros(4)}
    with pytest.raises(ts.SpecError, match=message):
        ts.distribution(ORDER, params, mask).sample()


@pytest.mark.needs("full compile")
def test_all_compiles_as_one_graph():
    def act(hidden, table):
        by_key = {"unit": hidden[:, :3], "target": lambda earlier: table[earlier["unit"]]}
        results = []
        for policy in (
            head(hidden, BID_RULES, 0),
            ts.distribution(BIDS, {**by_key, "bid": (hidden[:, 3:], 0.0)}, BID_RULES),
        ):
            action = policy.sample()
            results += [policy.log_prob(action), policy.given(action).entropy(), policy.mode["bid"]]
        return results, action

    head, inputs = ts.nn.Head(BIDS, 4), (torch.randn(6, 4), torch.randn(3, 4))
    torch.compiler.reset()
    found, action = torch.compile(act, fullgraph=True, backend="eager")(*inputs)
    assert BIDS.is_in(action, BID_RULES)
    policy = ts.distribution(
        BIDS,
        {
            "unit": inputs[0][:, :3],
            "target": inputs[1][action["unit"]],
            "bid": (inputs[0][:, 3:], 0),
        },
        BID_RULES,
    )
    assert_close(found[3:5], [policy.log_prob(action), policy.given(action).entropy()])
    assert_close(found[2::3], act(*inputs)[0][2::3])


def test_given_a_one_of_estimates_the_entropy_and_the_divergence_without_bias():
    torch.manual_seed(0)
    spec = ts.OneOf([ORDER, ts.Categorical(2)])
    p, q = (ts.distribution(spec, torch.randn(11), {"0": RULES}) for _ in range(2))
    independent = ts.distribution(spec, torch.randn(11))
    actions = spec.enumerate()
    actions = actions[p.log_prob(actions) > -math.inf]
    log_p = p.log_prob(actions)
    assert_close(log_p.exp().sum(), torch.tensor(1.0))
    assert_close(log_p.exp() @ p.given(actions).entropy(), log_p.exp() @ -log_p)
    for other in (q, independent):
        estimates = kl_divergence(p.given(actions), other.given(actions))
        assert_close(log_p.exp() @ estimates, log_p.exp() @ (log_p - other.log_prob(actions)))


def test_an_rsample_is_scored_anew_once_an_entry_without_a_gradient_is_edited():
    spec = ts.Composite(first=ts.Unbounded(1), second=ts.Unbounded(1))
    shift = torch.zeros(1, requires_grad=True)
    params = {"first": torch.zeros(2), "second": lambda earlier: (earlier["first"] + shift, 0.0)}
    policy = ts.distribution(spec, params)
    action = policy.rsample()
    action["first"].add_(5)
    first, second = action["first"], action["second"]
    normal = torch.distributions.Normal(0, 1)
    expected = normal.log_prob(first) + normal.log_prob(second - first)
    assert_close(policy.log_prob(action), expected.sum())


@pytest.mark.parametrize("case", ["flat", "nested", "whole entry", "branch"])
def test_the_gradients_of_the_entropy_and_the_kl_are_unbiased(case):
    spec, mask = NESTED.get(case, (ORDER, RULES))
    params = torch.randn(2, ts.param_dim(spec), dtype=torch.float64, requires_grad=True)
    p, q = (ts.distribution(spec, row, mask) for row in params)
    actions = spec.enumerate()
    actions = actions[p.log_prob(actions) > -math.inf]
    log_p, log_q = p.log_prob(actions), q.log_prob(actions)
    for estimates, terms in [
        (p.given(actions).entropy(), -log_p),
        (kl_divergence(p.given(actions), q.given(actions)), log_p - log_q),
    ]:
        means = log_p.exp().detach() @ estimates, log_p.exp() @ terms
        assert_close(*[torch.autograd.grad(x, params, retain_graph=True)[0] for x in means])


@pytest.mark.parametrize("draw", ["sample", "rsample"])
def test_a_continuous_earlier_entry_counts_once_in_the_gradient_of_the_entropy(draw):
    """The second log-scale is the first value, so the entropy rises by 1 with the first mean."""
    spec = ts.Composite(first=ts.Unbounded(1), second=ts.Unbounded(1))
    loc = torch.zeros(1, requires_grad=True)
    params = {"first": (loc, 0.0), "second": lambda earlier: (0.0, earlier["first"])}
    policy = ts.distribution(spec, params)
    entropy = policy.given(getattr(policy, draw)((20_000,))).entropy().mean()
    assert torch.autograd.grad(entropy, loc)[0].item() == pytest.approx(1, abs=0.06)
