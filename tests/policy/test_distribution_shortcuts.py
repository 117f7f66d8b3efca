"""Each shortcut of a distribution against the plain code, which is what a tracer gets."""

import contextlib
import math
import pickle
import random
from unittest import mock

import pytest
import torch
from torch.autograd import forward_ad, gradgradcheck
from torch.distributions import kl_divergence
from torch.testing import assert_close

import tensorspecs as ts
from tensorspecs.distributions import rounded

INF = math.inf
RANGES = [(-1, 1), (-0.4, 0.4), (0, 1), (290, 300), (-3, 0.001), (0, INF), (-INF, INF), (2, 2)]


@contextlib.contextmanager
def plain_code():
    with (
        mock.patch("tensorspecs.core.tracing.is_symbolic", return_value=True),
        mock.patch("tensorspecs.supports.grid.is_symbolic", return_value=True),
    ):
        yield


def random_leaf(rng, batch=()):
    """A leaf, and the dims of its mask behind `batch`, if it takes one."""
    row = rng.choice([(), (1,), (3,), (2, 2)])
    shape, n = (*batch, *row), rng.choice([1, 2, 5, 40])
    nvec = [rng.choice([1, 2, 3, 7, 12, 49]) for _ in range(rng.randint(1, 5))]
    lows, highs = zip(*rng.choices(RANGES, k=2), strict=True)
    return rng.choice(
        [
            (ts.Categorical(n, shape, start=rng.choice([0, 0, 3])), (*row, n)),
            (ts.MultiCategorical(nvec, (*shape, len(nvec))), (*row, sum(nvec))),
            (ts.OneHot(n, (*shape, n)), (*row, n)),
            (ts.MultiOneHot(nvec, (*shape, sum(nvec))), (*row, sum(nvec))),
            (ts.Binary(2, (*shape, 2)), (*row, 2, 2)),
            (ts.Bounded(*rng.choice(RANGES), shape), None),
            (ts.Bounded(*rng.choice(RANGES[:4]), shape), None),
            (ts.Bounded(list(lows), list(highs), (*shape, 2)), None),
            (ts.Bounded(0, n, shape, dtype=torch.int64), None),
            (ts.Unbounded(shape), None),
        ]
    )


def random_mask(rng, batch, dims):
    if dims is None or rng.random() < 0.3:
        return None
    return torch.rand(*rng.choice([batch, batch, batch[1:]]), *dims) < rng.choice([0.6, 0.95])


def results(spec, params, mask, values):
    """All that does not depend on chance, with gradients."""
    policy = ts.distribution(spec, params, mask, fallback=0)
    other = ts.distribution(spec, params.detach() / 2, fallback=0)
    scores = [*map(policy.log_prob, values), policy.entropy(), kl_divergence(policy, other)]
    finite = [x.nan_to_num(0, 0, 0).sum() for x in scores]
    return policy.mode, scores, [torch.autograd.grad(x, params, retain_graph=True) for x in finite]


def assert_same_as_plain(spec, params, mask):
    drawn = ts.distribution(spec, params, mask, fallback=0).sample((3,))
    values = [drawn, drawn[0], spec.rand((len(params),)), spec.zero(), spec.one()]
    got = results(spec, params, mask, values)
    with plain_code():
        want = results(spec.clone(), params, mask, values)
    assert_close(got, want, rtol=2e-4, atol=2e-4)
    assert got[1][0].isfinite().all()


@pytest.mark.parametrize("seed", range(60))
def test_a_leaf_scores_as_the_plain_code_does(seed):
    rng = random.Random(seed)
    spec, dims = random_leaf(rng)
    params = torch.randn(4, ts.param_dim(spec)) / 2
    assert_same_as_plain(spec, params.requires_grad_(), random_mask(rng, (4,), dims))


@pytest.mark.parametrize("spec", [ts.Categorical(18), ts.MultiCategorical([5, 6, 40])], ids=str)
def test_a_large_batch_of_categories_scores_as_the_plain_code_does(spec):
    params = 20 * torch.randn(300, ts.param_dim(spec), generator=torch.Generator().manual_seed(0))
    assert_same_as_plain(spec, params.requires_grad_(), params.detach().sin() > -0.8)


@pytest.mark.parametrize("spec", [ts.Categorical(5), ts.MultiCategorical([5, 6])], ids=str)
@pytest.mark.parametrize("number", [-1, 5, 7, 2**40])
def test_a_number_that_is_no_category_scores_minus_infinity(spec, number):
    value = spec.zero((2,))
    value.view(2, -1)[1, 0] = number
    scores = ts.distribution(spec, torch.zeros(2, ts.param_dim(spec))).log_prob(value)
    assert scores.exp().tolist() == pytest.approx([1 / spec.cardinality(), 0])
    assert scores[1] == -INF


@pytest.mark.parametrize(
    "spec",
    [ts.Categorical(9), ts.Unbounded(3), *[ts.Bounded(*ends, (3,)) for ends in RANGES]],
    ids=str,
)
def test_a_leaf_draws_what_the_plain_code_does(spec):
    def draw(spec):
        torch.manual_seed(1)
        return ts.distribution(spec, params).sample((20,))

    params = torch.randn(50, ts.param_dim(spec)) * 2
    got = draw(spec)
    with plain_code():
        assert_close(got, draw(spec.clone()), rtol=1e-5, atol=1e-6)


def test_groups_in_several_tables_are_drawn_as_they_are_scored():
    spec = ts.MultiCategorical([3, 40, 2, 12, 5])
    policy = ts.distribution(spec, torch.randn(62), torch.arange(62) % 3 != 1)
    seen = ts.to_features(spec, policy.sample((20_000,))).mean(0)
    assert_close(seen, policy.log_masses.exp(), rtol=0, atol=0.015)
    assert not seen[1::3].any()


@pytest.mark.parametrize(("low", "high"), RANGES[:-1])
def test_a_score_does_not_depend_on_the_rest_of_its_batch(low, high):
    spec, params = ts.Bounded(low, high, (1,)), torch.randn(65, 2)
    params[:, 1] = -9  # which magnifies any difference in rounding
    values = ts.distribution(spec, params).sample()
    before = ts.distribution(spec, params).log_prob(values)
    values[-1], params[-1] = high, 30
    assert torch.equal(ts.distribution(spec, params).log_prob(values)[:-1], before[:-1])


def test_a_policy_is_not_moved_by_later_writes_to_its_params():
    params = torch.zeros(2)
    policy = ts.distribution(ts.Unbounded(1), params)
    params += 1
    policy.mode.add_(1)
    assert policy.mode == 0


@pytest.mark.parametrize("high", [3, 255, 256, 5000, INF])
@pytest.mark.parametrize("most", [6, 50, 6 * 128])
def test_integers_sum_their_runs_in_pieces_as_at_once(high, most, monkeypatch):
    spec = ts.Bounded([0, 1], high, dtype=torch.int64)
    params = torch.randn(3, 4, dtype=torch.float64, requires_grad=True)
    want = results(spec, params, None, [])
    monkeypatch.setattr(rounded, "_MOST_MASSES_ON_HOST", most if high == 3 else max(most, 300))
    assert_close(results(spec, params, None, []), want)


@pytest.mark.parametrize(
    "spec", [ts.Bounded([-1, 0], [2, INF]), ts.Bounded(0, 5, (2,), dtype=torch.int64)], ids=str
)
def test_an_entropy_has_second_and_forward_derivatives(spec, monkeypatch):
    def entropy(params):
        return ts.distribution(spec, params).entropy()

    monkeypatch.setattr(rounded, "_MOST_MASSES_ON_HOST", 6)
    params = torch.randn(4, dtype=torch.float64, requires_grad=True)
    assert gradgradcheck(entropy, params)
    with forward_ad.dual_level():
        dual = entropy(forward_ad.make_dual(params, torch.ones_like(params)))
        tangent = forward_ad.unpack_dual(dual).tangent
    assert_close(tangent, torch.autograd.grad(entropy(params), params)[0].sum())


@pytest.mark.parametrize("seed", range(15))
def test_a_tree_scores_as_the_plain_code_does(seed):
    rng = random.Random(seed)
    shape = rng.choice([(), (), (2,)])
    spec, mask = ts.Composite(shape=shape), {}
    for i in range(8):
        key = rng.choice([(str(i),), ("inner", str(i)), ("inner", "most", str(i))])
        spec[key], dims = random_leaf(rng, shape)
        mask[key] = random_mask(rng, (4, *shape), dims)
    params = (torch.randn(4, *shape, ts.param_dim(spec)) / 2).requires_grad_()
    policy = ts.distribution(spec, params, mask, fallback=0)
    assert any(len(part.step.members) > 1 for part in policy.step_parts)
    assert_same_as_plain(spec, params, mask)
    tensors = list(policy.sample().values(True, True))
    assert all(x.is_contiguous() for x in tensors)
    assert len({x.untyped_storage().data_ptr() for x in tensors}) == len(tensors)
    apart = ts.distribution(spec, params, mask, fallback=0, batch_dims=len(shape))
    for p, q in [(policy, apart), (apart, policy)]:
        assert_close(kl_divergence(p, q), torch.zeros(4, *shape), rtol=0, atol=1e-4)


def test_joined_rsamples_are_scored_from_before_the_squash_in_any_mixture():
    leaves = {"a": ts.Bounded(-1, 1, ()), "b": ts.Bounded(0, 2, (1,))}
    params = torch.tensor([12.0, -9, 12, -9], requires_grad=True)
    policy = ts.distribution(ts.Composite(leaves, data_cls=dict), params)
    first, second = policy.rsample(), policy.rsample()
    for value, want in [
        (first, [2, 2]),
        ({"a": first["a"], "b": second["b"]}, [2, 2]),
        ({"a": first["a"], "b": first["b"].detach()}, [2, 0]),
        ({"a": 1.0, "b": first["b"]}, [0, 2]),
        ({key: x.clone() for key, x in first.items()}, [2, 2]),
    ]:
        (gradient,) = torch.autograd.grad(policy.log_prob(value), params, retain_graph=True)
        assert gradient[::2].tolist() == pytest.approx(want, abs=1e-3)


def test_a_joined_policy_keeps_the_masks_that_it_was_given_and_the_next_sees_edits():
    spec = ts.Composite(a=ts.Categorical(2), b=ts.Composite(c=ts.Categorical(2)))
    params, mask = torch.zeros(4), torch.tensor([False, True])
    policy = ts.distribution(spec, params, {"a": mask})
    mask.fill_(True)
    spec["b", "c"].update_mask([0, 1])
    value = {"a": [0, 1, 1], "b": {"c": [1, 0, 1]}}
    assert policy.log_prob(value).exp().tolist() == [0, 0.5, 0.5]
    assert ts.distribution(spec, params).log_prob(value).exp().tolist() == [0.5, 0, 0.5]


def test_a_policy_that_was_used_can_be_pickled():
    spec = ts.Composite(a=ts.Categorical(2), b=ts.Categorical(3), c=ts.Bounded(0, 1, (2,)))
    policy = ts.distribution(spec, torch.randn(9))
    action = policy.sample()
    score = policy.log_prob(action)
    assert pickle.loads(pickle.dumps(policy)).log_prob(action) == score


def test_errors_in_a_bundle_name_their_key():
    spec = ts.Composite(a=ts.Categorical(2), b=ts.Categorical(3))
    with pytest.raises(ValueError, match=r"b: the params hold NaN"):
        ts.distribution(spec, torch.tensor([0, 0, 0, math.nan, 0])).sample()
    with pytest.raises(ValueError, match="b: mask row allows nothing"):
        ts.distribution(spec, torch.zeros(5), {"b": torch.zeros(3, dtype=torch.bool)})
    with pytest.raises(ValueError, match="b: the value lacks this entry"):
        ts.distribution(spec, torch.zeros(5)).log_prob({"a": torch.tensor(0)})


@pytest.mark.parametrize("fallback", [0, 2, 4, -1, torch.tensor(1)], ids=str)
@pytest.mark.parametrize(
    "spec",
    [
        ts.Categorical(5),
        ts.Categorical(3, (2,), start=2),
        ts.MultiCategorical([3, 40, 5]),
        ts.MultiOneHot([3, 5]),
    ],
    ids=str,
)
def test_groups_that_allow_nothing_act_and_score_as_in_the_plain_code(spec, fallback):
    def results(spec):
        torch.manual_seed(0)
        policy = ts.distribution(spec, params, mask.view(6, *spec._mask_shape), fallback)
        action = policy.sample((4,))
        scores = [policy.log_prob(action), policy.log_prob(spec.one()), policy.entropy()]
        gradient = torch.autograd.grad(sum(x.nan_to_num(0, 0, 0).sum() for x in scores), params)
        return action, policy.mode, policy.probs, scores, gradient

    params = torch.randn(6, ts.param_dim(spec))
    params[2] = -INF
    params.requires_grad_()
    mask = torch.ones_like(params, dtype=torch.bool)
    mask[0], mask[1, :3] = False, False
    got = results(spec)
    with plain_code():
        assert_close(got, results(spec.clone()))


def test_a_nan_shows_beside_a_row_that_allows_nothing():
    params = torch.tensor([[0, 0], [0, math.nan]])
    mask = torch.tensor([[False, False], [True, True]])
    policy = ts.distribution(ts.Categorical(2), params, mask, fallback=1)
    assert_close(policy.log_prob(torch.tensor(1)), torch.tensor([0, math.nan]), equal_nan=True)
    with pytest.raises(ValueError, match="NaN"):
        policy.sample()
