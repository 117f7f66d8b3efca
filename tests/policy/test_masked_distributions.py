import math

import pytest
import torch
from torch.distributions import kl_divergence
from torch.testing import assert_close

import tensorspecs as ts
from tensorspecs.core.errors import SpecError

MASKED = {
    "Categorical": (ts.Categorical(5, start=2), [0, 1, 0, 1, 0]),
    "MultiCategorical": (ts.MultiCategorical([2, 3]), [0, 1, 1, 0, 1]),
    "OneHot": (ts.OneHot(5), [1, 0, 0, 0, 1]),
    "MultiOneHot": (ts.MultiOneHot([2, 3]), [1, 1, 0, 0, 1]),
    "Binary": (ts.Binary(3), [[1, 1], [0, 1], [1, 0]]),
    "Composite": (
        ts.Composite(a=ts.Binary(1), b=ts.Composite(c=ts.OneHot(2))),
        {("b", "c"): [0, 1]},
    ),
    "OneOf": (
        ts.OneOf([ts.Categorical(2), ts.Categorical(3)]),
        {"index": [0, 1], "0": [0, 0], "1": [1, 0, 1]},
    ),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("spec", "mask"), MASKED.values(), ids=MASKED)
def test_a_forbidden_action_has_probability_zero_and_is_never_drawn(spec, mask, dtype):
    params = (torch.randn(20, ts.param_dim(spec)) * 20).to(dtype).requires_grad_()
    policy, values = ts.distribution(spec, params, mask), spec.enumerate()
    allowed, log_p = spec.valid(values, mask), policy.log_prob(values[:, None])
    assert 0 < allowed.sum() < len(allowed)
    assert log_p[~allowed].eq(-math.inf).all()
    assert_close(log_p.exp().sum(0), torch.ones(20))
    spec.assert_is_in(policy.sample((500,)), mask)
    spec.assert_is_in(policy.mode, mask)
    unmasked = ts.distribution(spec, params)
    loss = log_p[allowed].sum() + 9 * (policy.entropy() + kl_divergence(policy, unmasked)).sum()
    assert loss.isfinite()
    assert torch.autograd.grad(loss, params)[0].isfinite().all()
    assert kl_divergence(unmasked, policy).eq(math.inf).all()


def test_one_legal_action_is_certain_whatever_the_logits():
    params = torch.tensor([1e30, -1e30, math.nan], requires_grad=True)
    policy = ts.distribution(ts.Categorical(3), params, mask=[0, 1, 0])
    assert (policy.sample(), policy.log_prob(1), policy.entropy()) == (1, 0, 0)
    (policy.log_prob(1) + policy.entropy()).backward()
    assert params.grad.tolist() == [0, 0, 0]


def test_a_given_mask_is_anded_with_the_stored_one_as_it_was():
    spec = ts.Categorical(3, mask=[1, 1, 0])
    policy = ts.distribution(spec, torch.zeros(3), mask=[0, 1, 1])
    spec.update_mask([1, 0, 0])
    assert policy.sample((50,)).eq(1).all()
    other = ts.distribution(ts.Categorical(3), torch.zeros(3))
    assert kl_divergence(policy, other).item() == pytest.approx(math.log(3))


def test_the_leading_dims_of_a_mask_broadcast_with_the_params():
    spec = ts.Composite(a=ts.Categorical(3), b=ts.Unbounded(1))
    policy = ts.distribution(spec, torch.zeros(2, 1, 5), {"a": torch.eye(3, dtype=torch.bool)})
    assert policy.batch_shape == policy.sample().shape == (2, 3)
    assert policy.mode["a"].tolist() == [[0, 1, 2]] * 2


def test_a_mask_follows_the_dims_of_the_spec_whichever_are_batch():
    mask = torch.eye(3, dtype=torch.bool)[[2, 0]]
    for spec in (ts.Categorical(3, (2,)), ts.Stacked(ts.Categorical(3), ts.Categorical(3))):
        for dims, params in enumerate([torch.zeros(4, 6), torch.zeros(4, 2, 3)]):
            policy = ts.distribution(spec, params, mask, batch_dims=dims)
            assert policy.sample().tolist() == [[2, 0]] * 4


@pytest.mark.parametrize(
    ("spec", "fallback"),
    [(ts.Categorical(3), 2), (ts.Categorical(3), -1), (ts.OneHot(3), 1), (ts.OneHot(3), [0, 0, 0])],
)
def test_the_fallback_is_certain_in_a_row_that_allows_nothing(spec, fallback):
    mask, params = torch.tensor([[0, 1, 0], [0, 0, 0]]), torch.randn(2, 3, requires_grad=True)
    policy = ts.distribution(spec, params, mask, fallback)
    expected = spec.rand(mask=mask, fallback=fallback)
    assert torch.equal(policy.sample((4,))[3], expected)
    assert torch.equal(policy.mode, expected)
    results = torch.stack(
        [policy.log_prob(expected), policy.entropy(), kl_divergence(policy, policy)]
    )
    assert not results.any()
    assert not torch.autograd.grad(results.sum(), params)[0].any()
    assert policy.log_prob(spec.enumerate()[0])[1] == -math.inf


def test_a_row_that_allows_nothing_is_refused_without_a_fallback():
    spec = ts.Composite(act=ts.OneOf([ts.Categorical(2), ts.Binary(1)]))
    mask = {"act": {"index": [[0, 1], [1, 1]], "0": [0, 0]}}
    with pytest.raises(SpecError, match=r"act\.0: mask row \[1\] allows nothing; pass fallback="):
        ts.distribution(spec, torch.zeros(5), mask)


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        ({"move": [1, 1]}, r"move: the mask has shape \(2,\), but this Categorical needs \(3,\)"),
        ({"move": torch.ones(5, 3)}, r"batch dims \(4,\), but the mask and the spec have \(5,\)"),
        ({"aim": [1]}, "aim: this Bounded takes no mask"),
        ({"jump": [1]}, "the mask has an entry 'jump'"),
        ([1, 1, 1], "a mapping by key"),
    ],
)
def test_a_bad_mask_is_refused_by_key(mask, message):
    spec = ts.Composite(move=ts.Categorical(3), aim=ts.Bounded(0, 1, (1,)))
    with pytest.raises(SpecError, match=message):
        ts.distribution(spec, torch.zeros(4, 5), mask)
