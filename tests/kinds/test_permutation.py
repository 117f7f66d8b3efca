"""Permutation and its distribution, against going through all orders one by one."""

import itertools
import math
from decimal import Decimal

import numpy as np
import pytest
import torch
from gymnasium.spaces import MultiDiscrete
from torch.distributions import kl_divergence
from torch.testing import assert_close

import tensorspecs as ts
from tensorspecs.testing import check_laws

INF = math.inf


def chances(logits, k):
    """The probability of each order, in decimal arithmetic."""
    found = {}
    for order in itertools.permutations(range(len(logits)), k):
        left, chance = [i for i, x in enumerate(logits) if x > -INF], Decimal(1)
        for item in order:
            if item not in left:
                chance = 0
                break
            top = max(logits[i] for i in left)
            weights = {i: Decimal(max(logits[i] - top, -1e5)).exp() for i in left}
            chance *= weights[item] / sum(weights.values())
            left.remove(item)
        found[order] = float(chance)
    return torch.tensor(list(found)), torch.tensor(list(found.values()), dtype=torch.float64)


@pytest.mark.parametrize("k", [1, 2, 4])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize(
    "logits",
    [
        [0.5, -1, 2, 0, 1],
        [0.5, -INF, 2, 0, 1],
        [1e30, 1e30, 0, 1, -1e30],
        [0, -1e9, -1e9, -1e9, -1e9],
        [3e38, -3e38, -3e38, 0, 0],
    ],
)
def test_the_distribution_is_plackett_luce(logits, dtype, k):
    params = torch.tensor(logits, dtype=dtype, requires_grad=True)
    orders, p = chances(params.tolist(), k)
    policy = ts.distribution(ts.Permutation(5, k), params)
    assert_close(policy.log_prob(orders).exp().double(), p, rtol=1e-5, atol=1e-7)
    assert policy.log_prob(policy.mode).exp().item() == pytest.approx(p.max().item(), rel=1e-5)
    assert policy.entropy().item() == pytest.approx(-p.xlogy(p).sum().item(), abs=1e-5)
    q = chances([0, 1, 2, 3, 4], k)[1]
    other = ts.distribution(ts.Permutation(5, k), torch.arange(5.0, dtype=dtype))
    assert_close(kl_divergence(policy, other).double(), p.xlogy(p / q).sum(), rtol=0, atol=1e-5)
    shares = (policy.sample((4000,))[:, None] == orders).all(-1).double().mean(0)
    assert_close(shares, p, rtol=0, atol=0.035)
    assert not shares[p == 0].any()
    (policy.entropy() + policy.log_prob(policy.sample())).backward()
    assert params.grad.isfinite().all()


@pytest.mark.parametrize("k", [1, 3, 4])
def test_the_estimates_and_their_gradients_are_unbiased(k):
    spec, mask = ts.Permutation(5, k), [1, 1, 0, 1, 1]
    params = torch.randn(2, 5, dtype=torch.float64, requires_grad=True)
    orders = ts.Permutation(5, k, mask=mask).enumerate(use_mask=True)
    p, q = (ts.distribution(spec, row, mask) for row in params)
    log_p, log_q = p.log_prob(orders), q.log_prob(orders)
    weights = log_p.exp()
    expected = [-(weights * log_p).sum(), (weights * (log_p - log_q)).sum()]
    exact = [p.entropy(), kl_divergence(p, q)]
    estimates = [p.given(orders).entropy(), kl_divergence(p.given(orders), q.given(orders))]
    for wanted, summed, estimate in zip(expected, exact, estimates, strict=True):
        for found in summed, (weights.detach() * estimate).sum():
            assert_close(found, wanted)
            assert_close(
                *(torch.autograd.grad(x, params, retain_graph=True) for x in (found, wanted))
            )


@pytest.mark.parametrize(
    "wrap",
    [
        lambda spec: spec,
        lambda spec: ts.Composite(a={"b": spec}, c=ts.Categorical(1)),
        lambda spec: ts.Composite(a=spec, c=ts.Categorical(1)).layout(),
        lambda spec: ts.OneOf([spec]),
    ],
)
def test_given_gives_the_entropy_of_many_items_in_any_container(wrap):
    def uniform(n):
        spec = wrap(ts.Permutation(n, 3))
        return ts.distribution(spec, torch.zeros(2, ts.param_dim(spec)))

    assert_close(uniform(8).entropy(), torch.full((2,), math.log(8 * 7 * 6)))
    policy = uniform(9)
    with pytest.raises(ts.SpecError, match=r"given\(action\)"):
        policy.entropy()
    assert_close(policy.given(policy.sample()).entropy(), torch.full((2,), math.log(9 * 8 * 7)))


def test_its_mask_may_depend_on_an_earlier_entry():
    spec = ts.Composite(home=ts.Categorical(9), route=ts.Permutation(9, 2))
    mask = {"route": lambda earlier: earlier["home"][..., None] != torch.arange(9)}
    policy = ts.distribution(spec, torch.zeros(50, 18), mask)
    action = policy.sample()
    assert (action["route"] != action["home"][:, None]).all()
    assert_close(policy.given(action).entropy(), torch.full((50,), math.log(9 * 8 * 7)))


def test_what_is_no_member_scores_minus_infinity():
    policy = ts.distribution(ts.Permutation(3, 2), torch.zeros(3), [1, 1, 0])
    values = torch.tensor([[0, 0], [0, 2], [0, 3], [-1, 1], [0, 0.9], [0, math.nan]])
    assert policy.log_prob(values).isneginf().all()
    everything = ts.distribution(ts.Permutation(3, 2), torch.zeros(3))
    assert kl_divergence(everything, policy) == INF


@pytest.mark.parametrize("logits", [[0, 0, math.nan], [0, 0, INF], [0, -INF, -INF]])
def test_broken_logits_give_no_action_unless_masked(logits):
    spec = ts.Permutation(3, 2)
    policy = ts.distribution(spec, torch.tensor(logits))
    assert policy.log_prob(torch.tensor([0, 1])).isnan()
    assert policy.entropy().isnan()
    for act in policy.sample, lambda: policy.mode:
        with pytest.raises(ts.SpecError, match="no action"):
            act()
    masked = ts.distribution(spec, torch.tensor([1, 0, logits[2]]), [1, 1, 0])
    assert masked.mode.tolist() == [0, 1]


def test_a_row_with_too_few_items_raises_or_falls_back():
    spec, mask = ts.Permutation(3, 2), torch.tensor([[1, 1, 0], [0, 0, 1]])
    x, params = torch.tensor([[1, 0], [1, 0]]), torch.tensor([0.0, 50, 0], requires_grad=True)
    calls = [
        lambda **options: spec.project(x, mask, **options),
        lambda **options: spec.rand(mask=mask, **options).sort(descending=True).values,
        lambda **options: ts.distribution(spec, params, mask, **options).sample(),
        lambda **options: ts.from_features(spec, ts.to_features(spec, x), mask=mask, **options),
    ]
    for call in calls:
        with pytest.raises(ts.SpecError, match=r"row \[1\] allows nothing"):
            call()
        assert call(fallback=-1).tolist() == [[1, 0], [-1, -1]]
    policy = ts.distribution(spec, params, mask, -1)
    assert policy.log_prob(policy.mode)[1] == policy.entropy()[1] == 0
    for same in policy, policy.given(policy.mode):
        assert kl_divergence(same, same).tolist() == [0, 0]
    assert policy.log_prob(x)[1] == -INF
    assert spec.valid(x, mask).tolist() == [True, False]


@pytest.mark.parametrize("k", [1, 2, 3, 5])
def test_projection_gives_the_nearest_order(k):
    spec, x = ts.Permutation(5, k), 2 + 3 * torch.randn(300, k, dtype=torch.float64)
    mask = torch.rand(300, 5).argsort(-1) < torch.randint(k, 6, (300, 1))
    orders = torch.tensor(list(itertools.permutations(range(5), k)))
    distances = torch.cdist(x, orders.double()).masked_fill(~mask[:, orders].all(-1), INF)
    assert spec.project(x, mask).equal(orders[distances.argmin(-1)])
    assert spec.project(orders).equal(orders)


def test_projection_of_the_extremes():
    x = torch.tensor([INF, math.nan, -INF, 1e30])
    assert ts.Permutation(9, 4).project(x).tolist() == [8, 1, 0, 7]


def test_samples_are_uniform():
    counts = ts.Permutation(4, 2).rand((6000,), [1, 0, 1, 1]).unique(dim=0, return_counts=True)[1]
    assert_close(counts, torch.full((6,), 1000), rtol=0.15, atol=0)


def test_features_are_one_hots_and_each_place_takes_the_best_that_is_left():
    spec = ts.Permutation(3, 2)
    assert ts.to_features(spec, torch.tensor([2, 0])).tolist() == [0, 0, 1, 1, 0, 0]
    scores = torch.tensor([0.0, 1, 9, 5, 0, 9])
    assert ts.from_features(spec, scores).tolist() == [2, 0]
    assert ts.from_features(spec, scores, mask=[1, 1, 0]).tolist() == [1, 0]


def test_several_values_in_a_row():
    spec, mask = ts.Permutation(3, 2, (2, 2)), [[1, 1, 0], [0, 1, 1]]
    policy = ts.distribution(spec, torch.zeros(4, 6), mask)
    assert spec.is_in(policy.sample((5,)), mask)
    assert_close(policy.log_prob(policy.mode), -policy.entropy())
    assert_close(policy.entropy(), torch.full((4,), math.log(4)))


def test_other_layers():
    spec = ts.Permutation(4, 2)
    with pytest.raises(TypeError, match="widen=True"):
        ts.to_gymnasium(spec)
    assert ts.to_gymnasium(spec, widen=True) == MultiDiscrete([4, 4])
    assert ts.to_dm_env(spec, widen=True).maximum == 3
    with pytest.raises(ts.SpecError, match="TorchRL has no way"):
        ts.to_torchrl(spec)
    assert spec.to_numpy(torch.tensor([3.0, 0.0])).dtype == np.int64
    with pytest.raises(ts.SpecError, match="none of the categories"):
        spec.to_numpy(torch.tensor([4, 0]))
    assert ts.from_dict({"kind": "ts.Permutation", "n": 4}) == ts.Permutation(4)
    floats = spec.to(torch.float32)
    norm, x = ts.nn.Normalize(floats), floats.rand((9,))
    norm.update(x)
    assert norm(x).equal(x)
    assert ts.to_unit(floats, x).equal(x)
    assert spec.is_in(ts.nn.Head(spec, 3)(torch.randn(7, 3)).sample())


def test_diff():
    spec, masked = ts.Permutation(4, 2), ts.Permutation(4, 2, mask=[1, 1, 0, 1])
    for narrow, wide in (masked, spec), (spec, ts.Permutation(5, 2)), (spec, ts.Categorical(4, 2)):
        assert ts.diff(narrow, wide).compatible
        assert not ts.diff(wide, narrow).compatible
    assert not ts.diff(spec, ts.Permutation(5, 2), for_policy=True).compatible
    assert ts.diff(spec, masked.to(torch.int8), for_policy=True).compatible


class Tour(ts.Permutation):
    def _rand(self, size, generator):
        return super()._rand(size, generator).sort().values


def test_a_subclass_keeps_masks_and_the_laws():
    check_laws(Tour(4, 2, mask=[1, 1, 0, 1]))
    assert Tour(3, 2).rand(mask=[[1, 0, 1], [1, 0, 0]], fallback=-1).tolist() == [[0, 2], [-1, -1]]


@pytest.mark.parametrize(
    "arguments",
    [(0,), (3, 0), (3, 4), (3, -1), (3, 2, (3,)), (300, 2, None, None, torch.int8), (2.5,)],
)
def test_an_impossible_spec_is_refused(arguments):
    with pytest.raises((ts.SpecError, TypeError)):
        ts.Permutation(*arguments)


def test_it_compiles_and_maps():
    spec = ts.Permutation(5, 3)

    def act(params, mask):
        policy = ts.distribution(spec, params, mask, fallback=0)
        scores = policy.log_prob(policy.mode), policy.entropy(), policy.given(policy.mode).entropy()
        return *scores, spec.project(params[..., :3], mask, 0), spec.valid(policy.mode, mask)

    inputs = torch.randn(6, 5), torch.rand(6, 5) < 0.7
    for function in torch.compile(act, fullgraph=True, backend="eager"), torch.vmap(act):
        assert_close(function(*inputs), act(*inputs))
