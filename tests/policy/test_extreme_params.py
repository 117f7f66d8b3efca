"""Saturated policies, params that are not finite, and very unequal logits."""

import copy
import itertools
import math

import pytest
import torch
from torch.distributions import kl_divergence
from torch.testing import assert_close

import tensorspecs as ts
from tensorspecs.core.errors import SpecError
from tensorspecs.distributions.categorical import inverse_cdf, search_on_host
from tensorspecs.policy.codecs import codec_of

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
    is_mean = ~torch.tensor(codec_of(spec, 0).find_log_scales())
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


COPIES = {
    "clone": torch.clone,
    "reshape": lambda x: x.flatten().reshape(x.shape),
    "product": lambda x: x * 1.0,
    "cat": lambda x: torch.cat(x.split(3)),
    "cast": torch.Tensor.double,
    "reversal": lambda x: x.flip(0),
}


@pytest.mark.parametrize("make_copy", COPIES.values(), ids=COPIES)
@pytest.mark.parametrize(
    ("spec", "row"),
    [(box(), [12.0, -1.0]), (ts.Bounded(3, INF, (1,)), [-30.0, 0.0]), (ts.Simplex(2), [-5.0, 0.0])],
    ids=["closed", "half-open", "Simplex"],
)
def test_a_copy_of_an_rsample_scores_as_it_does_in_any_equal_distribution(spec, row, make_copy):
    params = torch.tensor(row, requires_grad=True)
    policy, rebuilt = ts.distribution(spec, params), ts.distribution(spec, params)
    drawn = policy.rsample((8,))
    scores = [policy.log_prob(drawn).mean(), rebuilt.log_prob(make_copy(drawn)).mean()]
    assert_close(*scores)
    assert_close(*[torch.autograd.grad(x, params, retain_graph=True)[0] for x in scores])


def test_a_saturated_rsample_has_its_gradient_in_forward_mode_too():
    def score(params):
        policy = ts.distribution(box(), params)
        return policy.log_prob(policy.rsample())

    _, slope = torch.func.jvp(score, (torch.tensor([12.0, -1.0]),), (torch.tensor([1.0, 0.0]),))
    assert slope.item() == pytest.approx(2, abs=1e-3)


def test_a_saturated_rsample_passes_its_gradient_to_the_limits():
    high = torch.tensor([4.0], requires_grad=True)
    policy = ts.distribution(ts.Unbounded(1), torch.tensor([12.0, -1.0]), ts.Within(0, high))
    (slope,) = torch.autograd.grad(policy.log_prob(policy.rsample()), high)
    assert slope.item() == pytest.approx(-1 / 4, abs=0.01)


def test_the_gradient_by_a_value_is_that_of_the_density():
    spec, params = ts.Bounded(-1, 3, (1,), dtype=torch.float64), torch.randn(2, dtype=torch.float64)
    values = spec.rand((5,)).requires_grad_()
    inputs = (params.requires_grad_(), values)
    assert torch.autograd.gradcheck(lambda p, x: ts.distribution(spec, p).log_prob(x), inputs)


def entropy_of(spec, params):
    return ts.distribution(spec, params).entropy()


@pytest.mark.parametrize("backend", ["eager", "compiled", "func"])
@pytest.mark.parametrize(
    ("spec", "row", "outwards"),
    [
        (ts.Unbounded(1), [0.0, -14.0], -1),
        (ts.Unbounded(1), [0.0, 14.0], 1),
        (ts.Unbounded(1, dtype=torch.int64), [0.0, 14.0], 1),
        (ts.Simplex(2), [0.0, -9.0], -1),
    ],
)
def test_a_param_beyond_its_clamp_gets_only_a_gradient_that_leads_back(
    spec, row, outwards, backend
):
    """In all these rows the entropy rises with the last param."""

    def gradient(sign):
        params = torch.tensor([row], requires_grad=True)
        if backend == "func":
            return torch.vmap(torch.func.grad(lambda p: sign * entropy_of(spec, p)))(params)[0, 1]
        run = entropy_of
        if backend == "compiled":
            run = torch.compile(entropy_of, fullgraph=True, backend="eager")
        return torch.autograd.grad(sign * run(spec, params).sum(), params)[0][0, 1]

    torch.compiler.reset()
    assert outwards * gradient(outwards) > 0.9
    assert gradient(-outwards) == 0


def test_a_distribution_can_be_copied():
    policy = ts.distribution(box(), torch.zeros(2))
    assert copy.deepcopy(policy).entropy() == policy.entropy()


@pytest.mark.parametrize("log_scale", [0.5, 3.0, 12.0])
def test_an_action_on_a_far_bound_narrows_a_wide_policy_and_keeps_its_exact_score(log_scale):
    params = torch.tensor([0.0, log_scale], requires_grad=True)
    score = ts.distribution(box(), params).log_prob([1.0])
    assert score == ts.distribution(box(), params.detach()).log_prob([1.0])
    by_mean, by_log_scale = torch.autograd.grad(-score, params)[0]
    assert by_mean < -1
    assert by_log_scale > 0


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


def test_compiled_code_refuses_a_nan_too_unless_it_is_masked():
    def act(logits):
        policy = ts.distribution(spec, logits, mask, fallback=-1)
        actions = torch.stack([policy.mode, *policy.sample((20,))])
        return actions, policy.log_prob(actions)

    torch.compiler.reset()
    spec, mask = ts.Categorical(3), torch.tensor([False, True, True])
    logits = torch.tensor(list(itertools.product([0, NAN, INF, -INF], repeat=3)))
    allowed = mask & (logits != -INF)
    is_bad = (allowed & ~logits.isfinite()).any(1)
    compiled = torch.compile(act, fullgraph=True, backend="eager")
    actions, scores = compiled(logits[~is_bad])
    expected = torch.cat([allowed, ~allowed.any(1, keepdim=True)], 1)  # the last is the fallback
    assert expected[~is_bad][torch.arange(len(actions[0])), actions].all()
    assert scores.isfinite().all()
    with pytest.raises(RuntimeError, match="hold NaN"):
        compiled(logits[~is_bad].index_fill(1, torch.tensor(1), NAN))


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


@pytest.mark.parametrize(
    ("alpha", "mode"),
    [
        ([1.001, 0.999], [0.5, 0.5]),
        ([0.1, 0.3], [0.25, 0.75]),
        ([1.5, 1.0], [2 / 3, 1 / 3]),
        ([2.0, 4.0], [0.25, 0.75]),
        ([5.0, 0.5], [1.0, 0.0]),
    ],
)
def test_the_mode_of_a_dirichlet_goes_from_its_mean_to_its_peak(alpha, mode):
    policy = ts.distribution(ts.Simplex(2), torch.tensor(alpha).log())
    assert policy.mode.tolist() == pytest.approx(mode, abs=1e-3)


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


def test_compiled_code_refuses_a_kl_under_other_limits():
    def divergence(high):
        p, q = (ts.distribution(spec, torch.zeros(2), ts.Within(high=x)) for x in (high, high * 0))
        return p.kl(q)

    spec = box()
    torch.compiler.reset()
    compiled = torch.compile(divergence, fullgraph=True, backend="eager")
    assert compiled(torch.zeros(1)) == 0
    with pytest.raises(RuntimeError, match="same bounds and limits"):
        compiled(torch.ones(1))
