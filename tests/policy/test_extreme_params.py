"""Saturated policies, params that are not finite, and very unequal logits."""

import copy
import itertools
import math
import weakref

import pytest
import torch
from torch.distributions import kl_divergence
from torch.testing import assert_close

import tensorspecs as ts
from tensorspecs.core.errors import SpecError
from tensorspecs.distributions.categorical import inverse_cdf, search_on_host

INF, NAN = math.inf, math.nan


def box(high=1):
    return ts.Bounded(-1, high, (1,))


def pair(high=1, **options):
    return ts.Composite(a=box(high), b=ts.Composite(c=box(), **options), **options)


SATURATING = {
    "leaf": box(),
    "bfloat16": box().bfloat16(),
    "mixed": ts.Bounded([290, -math.inf, 2], [300, 1, 2]),
    "TensorDict": pair(),
    "dict": pair(data_cls=dict),
    "Tuple": ts.Tuple([box(), box(2)]),
    "stack": ts.Stacked(box(), box(2)),
    "ragged stack": ts.Stacked(box(), ts.Bounded(0, 1, (2,))),
    "stack of stacks": ts.Stacked(ts.Stacked(box(), box(2)), ts.Stacked(box(3), box(4))),
    "stack of trees": ts.StackedComposite(pair(), pair(2)),
    "lazy stack of trees": ts.StackedComposite(pair(), ts.Composite(a=box(2))),
    "stack in a tree": ts.Composite(s=ts.Stacked(box(), box(2))),
}


def sac_terms(spec, params):
    policy = ts.distribution(spec, params, batch_dims=0)
    first, _ = policy.rsample((4000,)), policy.rsample()
    return policy.log_prob(first).mean(), -policy.entropy()


def assert_sac_gradient(spec, terms):
    params = torch.full((ts.param_dim(spec, 0),), 12.0)
    entropy = ts.distribution(spec, params.requires_grad_(), batch_dims=0).entropy()
    is_mean = torch.autograd.grad(entropy, params)[0] != 0  # a log-scale of 12 is clamped
    params = torch.where(is_mean, 12.0, -1.0).requires_grad_()
    got, want = terms(spec, params)
    assert want > 10
    assert got.item() == pytest.approx(want.item(), abs=0.15)
    gradients = [torch.autograd.grad(x, params, retain_graph=True)[0] for x in (got, want)]
    assert_close(*gradients, atol=0.05, rtol=0)


@pytest.mark.parametrize("spec", SATURATING.values(), ids=SATURATING)
def test_saturated_rsamples_estimate_the_entropy_and_its_gradient(spec):
    assert_sac_gradient(spec, sac_terms)


@pytest.mark.parametrize("case", ["mixed", "TensorDict", "stack"])
def test_so_they_do_in_compiled_code(case):
    torch.compiler.reset()
    assert_sac_gradient(SATURATING[case], torch.compile(sac_terms, fullgraph=True, backend="eager"))


def test_so_they_do_under_vmap():
    def terms(spec, params):
        ensemble = torch.vmap(lambda row: sac_terms(spec, row), randomness="different")
        return [x.mean() for x in ensemble(params.expand(2, -1))]

    assert_sac_gradient(box(), terms)


def test_every_other_value_is_scored_from_the_value_alone():
    params = torch.tensor([12.0, -1.0], requires_grad=True)
    policy, rebuilt = ts.distribution(box(), params), ts.distribution(box(), params)
    with torch.no_grad():
        without_gradient = policy.rsample()
    drawn = policy.rsample()
    for value in (policy.sample(), without_gradient, drawn.detach(), drawn.clone()):
        assert policy.log_prob(value) == rebuilt.log_prob(value) != policy.log_prob(drawn)
    drawn *= 0.5
    assert policy.log_prob(drawn) == rebuilt.log_prob(drawn.detach())


def test_a_distribution_keeps_no_sample_alive_and_can_be_copied():
    policy = ts.distribution(box(), torch.zeros(2, requires_grad=True))
    sample = weakref.ref(policy.rsample())
    assert sample() is None
    policy = ts.distribution(box(), torch.zeros(2))
    assert copy.deepcopy(policy).entropy() == policy.entropy()


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize(("low", "high", "side"), [(-1, 1, 1), (0, 1, -1), (3, INF, -1)])
def test_an_action_on_a_bound_pulls_the_mean_towards_it(low, high, side, dtype):
    means = side * torch.tensor([-1e4, -3, 0, 4, 8, 10, 14, 30, 100, 1e4])
    params = torch.stack([means, -torch.ones(10)], 1).requires_grad_()
    policy = ts.distribution(ts.Bounded(low, high, (), dtype=dtype), params)
    scores = policy.log_prob(high if side > 0 else low)
    pull = side * torch.autograd.grad(scores.sum(), params)[0][:, 0]
    assert scores.isfinite().all()
    assert (scores.diff() >= 0).all()
    assert (pull >= 0).all()
    assert (pull[:3] > 1).all()


def one_bad_param(spec, bad):
    """A row for each param, in which that one is bad."""
    return torch.zeros(ts.param_dim(spec), ts.param_dim(spec)).fill_diagonal_(bad)


CONTINUOUS = [
    ts.Bounded(1, 5, (1,)),
    ts.Bounded([1, 0, -INF], [5, INF, INF], dtype=torch.float16),
    ts.Unbounded(2),
    ts.Simplex(3),
    ts.Stacked(box(), box(2)),
]


@pytest.mark.parametrize("bad", [NAN, INF, -INF])
@pytest.mark.parametrize("spec", CONTINUOUS, ids=str)
def test_a_param_that_is_not_finite_makes_a_continuous_action_and_its_scores_nan(spec, bad):
    params = one_bad_param(spec, bad)
    params = torch.cat([params, torch.zeros_like(params[:1])]).requires_grad_()
    policy, healthy = ts.distribution(spec, params), ts.distribution(spec, params[-1])
    actions = [policy.sample(), policy.rsample(), policy.mode]
    scores = [policy.log_prob(x) for x in (*actions, spec.rand(), spec.project(spec.zero()))]
    divergences = [kl_divergence(policy, healthy), kl_divergence(healthy, policy)]
    for result in (*actions, *scores, *divergences, policy.entropy()):
        shows = result.reshape(len(params), -1).isnan().any(1)
        assert shows.tolist() == [True] * (len(params) - 1) + [False]


DISCRETE = [
    ts.Categorical(3),
    ts.MultiCategorical([2, 3]),
    ts.MultiOneHot([2, 3]),
    ts.Binary(2),
    ts.Bounded(1, 5, (2,), dtype=torch.int64),
    ts.Unbounded(1, dtype=torch.int32),
]


@pytest.mark.parametrize("bad", [NAN, INF])
@pytest.mark.parametrize("leaf", DISCRETE, ids=str)
def test_a_discrete_action_raises_and_scores_nan(leaf, bad):
    spec = ts.Composite(act=leaf)
    for params in one_bad_param(spec, bad):
        policy = ts.distribution(spec, torch.stack([torch.zeros_like(params), params]))
        for act in (policy.sample, lambda policy=policy: policy.mode):
            with pytest.raises(SpecError, match=r"act: the params \[1.*\] hold NaN or"):
                act()
        for result in (policy.log_prob(spec.rand()), policy.entropy()):
            assert result.isnan().tolist() == [False, True]


def test_where_nothing_can_raise_the_action_is_allowed_and_scores_nan():
    def act(logits):
        policy = ts.distribution(spec, logits, mask, fallback=-1)
        actions = torch.stack([policy.mode, *policy.sample((20,))])
        return actions, policy.log_prob(actions)

    torch.compiler.reset()
    spec, mask = ts.Categorical(3), torch.tensor([False, True, True])
    logits = torch.tensor(list(itertools.product([0, NAN, INF, -INF], repeat=3)))
    actions, scores = torch.compile(act, fullgraph=True, backend="eager")(logits)
    allowed = mask & (logits != -INF)
    expected = torch.cat([allowed, ~allowed.any(1, keepdim=True)], 1)  # the last is the fallback
    assert expected[torch.arange(len(logits)), actions].all()
    assert (scores.isnan() == (allowed & ~logits.isfinite()).any(1)).all()


def test_a_logit_of_minus_infinity_acts_as_a_mask():
    spec, params = ts.Categorical(3), torch.tensor([0.5, -INF, 1.0], requires_grad=True)
    policy, masked = ts.distribution(spec, params), ts.distribution(spec, params, [1, 0, 1])
    assert policy.sample((200,)).unique().tolist() == [0, 2]
    assert_close(policy.log_prob(torch.arange(3)), masked.log_prob(torch.arange(3)))
    assert torch.autograd.grad(policy.entropy(), params)[0].isfinite().all()
    assert ts.distribution(ts.Binary(1), [-INF]).log_prob([[0], [1]]).tolist() == [0, -INF]
    with pytest.raises(SpecError, match="allows nothing; pass fallback="):
        ts.distribution(spec, params, [0, 1, 0])
    with pytest.raises(SpecError, match="forbid every category"):
        ts.distribution(spec, [-INF] * 3).sample()
    policy = ts.distribution(spec, [-INF] * 3, fallback=2)
    assert (policy.sample(), policy.mode, policy.log_prob(2), policy.entropy()) == (2, 2, 0, 0)


def test_a_shared_fallback_need_not_suit_an_entry_without_a_mask():
    def mode(params):
        return ts.distribution(spec, params, {"a": mask}, fallback=-1).mode

    spec = ts.Composite(a=ts.Categorical(2), b=ts.Binary(1, dtype=torch.bool), data_cls=dict)
    mask = torch.zeros(2, dtype=torch.bool)
    for run in (mode, torch.compile(mode, fullgraph=True, backend="eager")):
        assert run(torch.ones(3)) == {"a": -1, "b": True}


@pytest.mark.parametrize(
    ("spec", "mask", "params"),
    [
        (ts.Bounded([0, 2], [1, 2]), None, [0, NAN, 0, INF]),
        (ts.Bounded([0, 2], [1, 2], dtype=torch.int64), None, [0, NAN, 0, INF]),
        (ts.OneOf([ts.Categorical(2), box()]), {"index": [1, 0]}, [0, NAN, 0, 0, NAN, NAN]),
        (ts.OneOf([ts.Categorical(2), box()]), None, [-INF, 0, NAN, NAN, 0, 0]),
    ],
)
def test_params_that_cannot_matter_are_ignored(spec, mask, params):
    params = torch.tensor(params, requires_grad=True)
    policy = ts.distribution(spec, params, mask)
    spec.assert_is_in(policy.mode, mask)
    total = policy.log_prob(policy.sample()) + policy.entropy()
    assert total.isfinite()
    assert torch.autograd.grad(total, params)[0].isfinite().all()


@pytest.mark.parametrize("logits", [[1e-9, 2e-9, 0], [0, 1e-45, 0], [1e8, 1e8 + 8, -3e38]])
def test_the_mode_is_the_largest_logit_however_close_the_next(logits):
    logits = torch.tensor(logits)
    assert ts.distribution(ts.Categorical(3), logits).mode == 1
    assert ts.distribution(ts.OneHot(3), logits, [1, 1, 0]).mode.tolist() == [0, 1, 0]


def test_the_peak_of_a_nearly_flat_dirichlet():
    mode = ts.distribution(ts.Simplex(2), torch.tensor([1e-20, 3e-20])).mode
    assert mode.tolist() == pytest.approx([0.25, 0.75])


def test_a_long_tail_is_drawn_evenly_and_as_often_as_it_is_scored():
    logits = torch.full((150_000,), -17.5)
    logits[0] = 0
    policy = ts.distribution(ts.Categorical(150_000), logits)
    tail = 1 - 1 / (1 + 149_999 * math.exp(-17.5))
    assert policy.log_prob(0).item() == pytest.approx(math.log1p(-tail), abs=1e-5)
    drawn = policy.sample((1_000_000,))
    counts = (drawn[drawn > 0] // 50_000).bincount()
    assert counts.tolist() == pytest.approx([1e6 * tail / 3] * 3, rel=0.1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("search", [inverse_cdf, search_on_host])
def test_neither_end_of_a_uniform_draw_gives_a_forbidden_category(search, dtype):
    logits = torch.randn(500, 9).index_fill(1, torch.tensor([0, 1, 4, 8]), -INF)
    u = torch.tensor([0, 1], dtype=dtype).expand(500, 2)
    assert search(logits.log_softmax(-1), u.contiguous()).unique(dim=0).tolist() == [[2, 7]]
