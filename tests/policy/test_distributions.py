import copy
import math
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch import distributions as td
from torch.distributions import kl_divergence
from torch.testing import assert_close

import tensorspecs as ts
from tensorspecs.core.errors import SpecError
from tensorspecs.testing import strategies

INF, F64 = math.inf, torch.float64


def random_policy(spec, *batch, **options):
    params = torch.randn(*batch, ts.param_dim(spec), dtype=F64) / 2
    return ts.distribution(spec, params, **options)


def finite_with_gradient(params, *results):
    total = sum(result.double().sum() for result in results)
    gradient = torch.autograd.grad(total, params)[0] if total.requires_grad else total
    return all(x.isfinite().all() for x in (*results, gradient))


@given(
    strategies.specs([kind for kind in strategies.KINDS if kind not in ("Text", "NonTensor")]),
    st.integers(0, 2),
    st.sampled_from([torch.float32, torch.bfloat16, torch.float16, F64]),
    st.sampled_from([0.0, 1.0, 30.0, 3000.0]),
)
def test_samples_are_members_and_all_is_finite(spec, batch_dims, dtype, scale):
    batch_dims = min(batch_dims, spec.ndim)
    batch = (2, *spec.shape[:batch_dims])
    try:
        size = (*batch, ts.param_dim(spec, batch_dims))
    except SpecError as error:
        reasons = ("no distribution", "nvec differs", "members of the stack", "has from 0 to")
        if not any(reason in str(error) for reason in reasons):
            raise
        assume(False)
    params = (torch.randn(size) * scale).to(dtype).requires_grad_()
    policy = ts.distribution(spec, params, batch_dims=batch_dims)
    other = ts.distribution(spec, torch.zeros(size[1:]), batch_dims=batch_dims)
    assert isinstance(policy, td.Distribution)
    sample = policy.sample((3,))
    spec.assert_is_in(sample)
    spec.assert_is_in(policy.mode)
    results = [policy.log_prob(sample), policy.entropy(), kl_divergence(policy, other)]
    assert [result.shape for result in results] == [(3, *batch), batch, batch]
    assert policy.batch_shape == batch
    assert all(result.isfinite().all() for result in results)
    if dtype is not torch.float16:  # whose range a true gradient can exceed
        assert finite_with_gradient(params, *results)
    assert_close(kl_divergence(policy, policy), torch.zeros_like(results[1]))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, F64])
@pytest.mark.parametrize("side", [-1, 1])
@pytest.mark.parametrize("per_element", [False, True])
def test_a_half_line_with_one_finite_value_is_a_point(dtype, side, per_element):
    end = side * torch.finfo(dtype).max
    low, high = sorted([end, side * math.inf])
    if per_element:
        low, high = [low, 0.0], [high, 0.0]
    policy = ts.distribution(ts.Bounded(low, high, (2,), dtype=dtype), torch.zeros(4))
    sample = policy.sample()
    assert sample[0] == end
    assert policy.log_prob(sample) == 0
    assert policy.entropy() == 0


SMALL = {
    "Categorical": ts.Categorical(4, start=-2, dtype=torch.int8),
    "masked": ts.Categorical(4, mask=[1, 0, 0, 1], dtype=torch.float16),
    "MultiCategorical": ts.MultiCategorical([2, 4, 1], start=[0, 5, 1], mask=[1, 1, 0, 1, 1, 0, 1]),
    "OneHot": ts.OneHot(3),
    "MultiOneHot": ts.MultiOneHot([3, 2], dtype=torch.uint16),
    "Binary": ts.Binary(3),
    "whole box": ts.Bounded([-2, 3, 0], [2, 3, 1], dtype=torch.int64),
    "bytes": ts.Bounded(0, 255, (), dtype=torch.uint8),
    "far box": ts.Bounded(2**62, 2**62 + 4, (), dtype=torch.int64),
    "whole line": ts.Unbounded((), dtype=torch.int8),
    "Composite": ts.Composite(a=ts.Binary(2), b=ts.Tuple([ts.OneHot(2), ts.Categorical(3)])),
    "OneOf": ts.OneOf([ts.Categorical(2, start=4), ts.OneOf([ts.Binary(2), ts.OneHot(3)])]),
}


@pytest.mark.parametrize("spec", SMALL.values(), ids=SMALL)
def test_masses_sum_to_one_and_agree_with_samples_entropy_and_kl(spec):
    p, q, values = random_policy(spec), random_policy(spec), spec.enumerate(use_mask=True)
    log_p, log_q = p.log_prob(values), q.log_prob(values)
    assert log_p.exp().sum().item() == pytest.approx(1)
    assert_close(p.entropy(), -(log_p.exp() * log_p).sum())
    assert_close(kl_divergence(p, q), (log_p.exp() * (log_p - log_q)).sum())
    seen = (p.log_prob(p.sample((4000,)))[:, None] - log_p).abs() < 1e-9
    assert_close(seen.double().mean(0), log_p.exp(), atol=0.03, rtol=0)


def test_groups_of_any_arrangement_are_independent():
    spec = ts.MultiCategorical([[2, 3], [1, 2]])
    values = torch.cartesian_prod(*map(torch.arange, (2, 3, 1, 2))).view(-1, 2, 2)
    logits = torch.randn(8)
    parts = [td.Categorical(logits=part) for part in logits.split([2, 3, 1, 2])]
    expected = sum(part.log_prob(values.view(-1, 4)[:, i]) for i, part in enumerate(parts))
    assert_close(ts.distribution(spec, logits).log_prob(values), expected)


@pytest.mark.parametrize(
    ("spec", "twin"),
    [
        (ts.Binary(4), lambda p: td.Independent(td.Bernoulli(logits=p), 1)),
        (ts.OneHot(4), lambda p: td.OneHotCategorical(logits=p)),
        (ts.Unbounded(2), lambda p: td.Independent(td.Normal(p[:2], p[2:].exp()), 1)),
        (ts.Simplex(4), lambda p: td.Dirichlet(p.exp())),
    ],
    ids=["Bernoulli", "OneHotCategorical", "Normal", "Dirichlet"],
)
def test_params_mean_what_they_do_in_torch(spec, twin):
    a, b, x = torch.tensor([0.3, 1.0, -0.4, 0.6]), torch.randn(4), spec.rand((5,))
    p, q = ts.distribution(spec, a), ts.distribution(spec, b)
    assert_close(p.log_prob(x), twin(a).log_prob(x.float()))
    assert_close(p.entropy(), twin(a).entropy())
    assert_close(p.mode.float(), twin(a).mode.float())
    assert_close(kl_divergence(p, q), kl_divergence(twin(a), twin(b)))


@pytest.mark.parametrize(("low", "high"), [(-3, 5), (2, INF), (-INF, -1), (-INF, INF)])
def test_densities_integrate_to_one_and_agree_with_samples_entropy_and_kl(low, high):
    spec = ts.Bounded(low, high, (), dtype=F64)
    p, q = (ts.distribution(spec, torch.tensor(x, dtype=F64)) for x in ([0.4, -0.2], [-0.3, 0.1]))
    x = torch.linspace(max(low, -20), min(high, 20), 100_001, dtype=F64)
    log_p = p.log_prob(x)

    def mean(f):
        return torch.trapezoid(log_p.exp() * f, x).item()

    assert mean(1) == pytest.approx(1, abs=1e-5)
    assert p.entropy().item() == pytest.approx(mean(-log_p), abs=2e-3)
    assert kl_divergence(p, q).item() == pytest.approx(mean(log_p - q.log_prob(x)), abs=1e-4)
    assert p.sample((20_000,)).mean().item() == pytest.approx(mean(x), abs=0.05)


def test_the_density_on_a_simplex_integrates_to_one():
    t = torch.linspace(0, 1, 10_001, dtype=F64)
    policy = ts.distribution(ts.Simplex(2, dtype=F64), torch.tensor([0.7, 1.2], dtype=F64))
    density = policy.log_prob(torch.stack([t, 1 - t], -1)).exp()
    assert torch.trapezoid(density, t).item() == pytest.approx(1, abs=1e-5)


def test_a_hybrid_action_has_a_total_mass_of_one():
    spec = ts.OneOf([ts.Categorical(3), ts.Bounded(1, 2, (), dtype=F64)])
    policy, x = random_policy(spec), torch.linspace(1, 2, 20_001, dtype=F64)
    moves = {"index": torch.tensor(0), "0": torch.arange(3), "1": torch.tensor(0.0)}
    aims = {"index": torch.tensor(1), "0": torch.tensor(0), "1": x}
    total = policy.log_prob(moves).exp().sum() + torch.trapezoid(policy.log_prob(aims).exp(), x)
    assert total.item() == pytest.approx(1, abs=1e-3)


def test_a_mixed_box_is_the_product_of_its_elements():
    low, high = [-1, 0, -INF, -INF, 3], [2, INF, 5, INF, 3]
    params = torch.randn(2, 5)
    whole = ts.distribution(ts.Bounded(low, high), params.flatten())
    x = whole.sample()
    parts = [ts.distribution(ts.Bounded(low[i], high[i], ()), params[:, i]) for i in range(5)]
    assert_close(whole.log_prob(x), sum(part.log_prob(x[i]) for i, part in enumerate(parts)))
    assert_close(whole.entropy(), sum(part.entropy() for part in parts))
    assert (parts[4].log_prob(x[4]), parts[4].entropy()) == (0, 0)


@pytest.mark.parametrize("params", [(0, 0), (0.5, -9), (-1, -5), (2, 1), (30, 2)])
@pytest.mark.parametrize("high", [20_000, INF])
def test_a_wide_whole_box_has_exact_masses_and_close_estimates(high, params):
    spec, params = ts.Bounded(0, high, (), dtype=torch.int64), torch.tensor(params, dtype=F64)
    p, q = ts.distribution(spec, params), ts.distribution(spec, params + 0.001)
    log_p, log_q = p.log_prob(torch.arange(20_001)), q.log_prob(torch.arange(20_001))
    assert log_p.exp().sum().item() == pytest.approx(1)
    assert p.entropy().item() == pytest.approx(-(log_p.exp() * log_p).sum().item(), abs=0.01)
    exact = (log_p.exp() * (log_p - log_q)).sum().item()
    assert kl_divergence(p, q).item() == pytest.approx(exact, rel=0.02, abs=1e-8)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("spec", "edges"),
    [
        (ts.Bounded(-2, 2, ()), [-2.0, 2.0]),
        (ts.Bounded(0, INF, ()), [0.0]),
        (ts.Bounded(-INF, 3, ()), [3.0]),
        (ts.Simplex(2), [[0.0, 1.0]]),
    ],
    ids=["closed", "from", "up to", "Simplex"],
)
def test_all_is_finite_on_the_bounds(spec, edges, dtype):
    params = torch.cartesian_prod(*[torch.tensor([-80.0, 0, 80])] * 2).to(dtype).requires_grad_()
    policy = ts.distribution(spec.to(dtype), params)
    on_edges, drawn = torch.tensor(edges, dtype=dtype)[:, None], policy.rsample((50,))
    assert finite_with_gradient(params, policy.log_prob(on_edges), policy.log_prob(drawn), drawn)


@pytest.mark.parametrize(
    ("spec", "value"),
    [
        (ts.Bounded(0, 1, ()), 1.5),
        (ts.Bounded(0, 1, ()), math.nan),
        (ts.Bounded(2, 2, ()), 1.0),
        (ts.Bounded(0, 3, (), dtype=torch.int64), 4),
        (ts.Categorical(3), -1),
        (ts.Categorical(3), 0.5),
        (ts.MultiCategorical([2, 3]), [2, 0]),
        (ts.OneHot(2), [1, 1]),
        (ts.Simplex(2), [0.6, 0.6]),
    ],
)
def test_what_is_no_member_has_probability_zero(spec, value):
    assert random_policy(spec).log_prob(torch.tensor(value)) == -INF


def test_rsample_carries_gradients_if_every_part_is_continuous():
    spec = ts.Composite(a=ts.Bounded(-1, 1, (2,)), b=ts.Simplex(2), data_cls=dict)
    params = torch.zeros(6, requires_grad=True)
    policy = ts.distribution(spec, params)
    drawn = policy.rsample()
    assert torch.autograd.grad(drawn["a"].sum() + drawn["b"][0], params)[0].ne(0).all()
    assert not policy.sample()["a"].requires_grad
    spec["c"] = ts.Binary(1)
    assert not random_policy(spec).has_rsample
    with pytest.raises(NotImplementedError, match="use sample"):
        random_policy(spec).rsample()


def test_the_padding_of_a_one_of_is_zero_and_never_counts():
    spec = ts.OneOf([ts.Unbounded(1), ts.Bounded(1, 2, (1,))])
    params = torch.randn(6, requires_grad=True)
    policy = ts.distribution(spec, params)
    value = policy.sample((20,))
    assert not value["0"][value["index"] == 1].any()
    expected = policy.log_prob(value)
    value["0"][value["index"] == 1], value["1"][value["index"] == 0] = 1e38, math.nan
    assert torch.equal(policy.log_prob(value), expected)
    assert finite_with_gradient(params, policy.log_prob(value))


def test_an_empty_batch_has_empty_results():
    spec = ts.Composite(a=ts.MultiCategorical([2, 3]), b=ts.Bounded(0, 1, (2,)), c=ts.Simplex(2))
    policy = random_policy(spec, 0)
    assert policy.log_prob(policy.sample()).shape == policy.entropy().shape == (0,)


def test_kl_refuses_distributions_of_different_specs():
    p, q = (random_policy(ts.Composite(a=ts.Bounded(0, high, (1,)))) for high in (1, 2))
    with pytest.raises(SpecError, match="a: a KL divergence needs two distributions of one spec"):
        kl_divergence(p, q)


def test_bad_params_are_refused_with_the_sizes_by_key():
    spec = ts.Composite({"move": ts.Categorical(4), ("aim", "x"): ts.Bounded(0, 1, (1,))})
    with pytest.raises(SpecError, match=r"shape \(2, 5\), .* last dim of 6 \(move: 4, aim\.x: 2\)"):
        ts.distribution(spec, torch.zeros(2, 5))
    with pytest.raises(SpecError, match=r"batch dims \(2,\), but the spec has \(3,\)"):
        ts.distribution(spec.expand(3), torch.zeros(2, 6))
    with pytest.raises(TypeError, match="params are floats"):
        ts.distribution(spec, torch.zeros(6, dtype=torch.int64))
    with pytest.raises(SpecError, match="move: this Categorical has a group of no categories"):
        ts.distribution(ts.Composite(move=ts.Categorical(0)), torch.zeros(0))


KEPT = {
    "logits": (ts.Categorical(3), lambda: None, None),
    "mask": (ts.Categorical(3), lambda: torch.tensor([True, False, True]), None),
    "fallback": (ts.Categorical(3), lambda: torch.zeros(3, dtype=torch.bool), torch.tensor(1)),
    "limits": (ts.Bounded(-9, 9, (1,)), lambda: ts.Within(high=torch.zeros(1)), None),
    "integers": (ts.Bounded(-9, 9, (1,), dtype=torch.int64), lambda: None, None),
    "Simplex": (ts.Simplex(3), lambda: None, None),
    "tree": (ts.Composite(a=ts.Categorical(3), b=ts.Unbounded(1)), lambda: None, None),
    "dependent": (
        ts.Composite(a=ts.Categorical(3), b=ts.Categorical(2)),
        lambda: {"a": torch.tensor([True, False, True]), "b": allow_both},
        None,
    ),
}


def allow_both(earlier):
    return [True, True]


def observe(policy):
    drawn = policy.sample((20,), generator=torch.Generator().manual_seed(0))
    return policy.mode, drawn, policy.log_prob(drawn)


@pytest.mark.parametrize(("spec", "make_mask", "fallback"), KEPT.values(), ids=KEPT)
def test_a_distribution_outlives_its_arguments_and_pickles_at_any_time(spec, make_mask, fallback):
    params, mask = torch.linspace(2, -1, ts.param_dim(spec)), make_mask()
    fallback = copy.deepcopy(fallback)
    policy = ts.distribution(spec, params, mask, fallback)
    before = observe(policy)
    params.neg_()
    inner = mask["a"] if isinstance(mask, dict) else getattr(mask, "high", mask)
    for x in (inner, fallback):
        if x is not None:
            x.copy_(x == 0)
    spec.is_in(spec.project(spec.rand()))
    for same in (policy, pickle.loads(pickle.dumps(policy))):
        assert_close(observe(same), before)


def test_threads_with_their_own_generators_disturb_nobody():
    def draw(seed):
        generator = torch.Generator().manual_seed(seed)
        return torch.stack([policy.sample(generator=generator) for _ in range(50)])

    policy = ts.distribution(ts.Simplex(3), torch.zeros(64, 3))
    alone = [draw(1), draw(2)]
    torch.manual_seed(0)
    with ThreadPoolExecutor(2) as pool:
        together = pool.map(draw, (1, 2))
        meanwhile = torch.stack([torch.rand(()) for _ in range(3000)])
    assert_close(list(together), alone, rtol=0, atol=0)
    torch.manual_seed(0)
    assert torch.equal(meanwhile, torch.stack([torch.rand(()) for _ in range(3000)]))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_bound_that_a_cast_has_rounded_outwards_still_scores_as_that_bound(dtype):
    spec = ts.Bounded(-2.9683, 2.9683, ())
    policy, bounds = random_policy(spec), torch.stack([spec.low, spec.high])
    assert not spec.valid(bounds.to(dtype).float()).any()
    assert_close(policy.log_prob(bounds.to(dtype)), policy.log_prob(bounds))
