"""Params by key, parts by key, and generators."""

import math

import pytest
import torch
from tensordict import TensorDict
from torch.testing import assert_close

import tensorspecs as ts

BOX = ts.Bounded(-1, 1, (2,))
SPEC = ts.Composite(
    move=ts.Categorical(3), aim=BOX, arm=ts.Composite(grip=ts.Categorical(2), lift=BOX.clone())
)
KINDS = {
    "categories": ts.MultiCategorical([2, 3]),
    "box": BOX,
    "integers": ts.Bounded(0, 99, (2,), dtype=torch.int32),
    "simplex": ts.Simplex(3),
    "tree": SPEC,
    "one of": ts.OneOf([ts.Categorical(2), BOX]),
    "stack": torch.stack([ts.Composite(a=BOX), ts.Composite(a=ts.Unbounded(2))]),
}
#: `batch_dims=0` changes nothing here, except that like leaves do not share a distribution.
both_paths = pytest.mark.parametrize("batch_dims", [None, 0])


@pytest.mark.parametrize("spec", KINDS.values(), ids=KINDS)
def test_a_generator_decides_the_sample_and_leaves_the_default_one_alone(spec):
    policy = ts.distribution(spec, torch.randn(10, 2, ts.param_dim(spec)))
    state, generator = torch.get_rng_state(), torch.Generator().manual_seed(1)
    first, second = (ts.to_features(spec, policy.sample(generator=generator)) for _ in range(2))
    draw = policy.rsample if policy.has_rsample else policy.sample
    assert torch.equal(ts.to_features(spec, draw(generator=generator.manual_seed(1))), first)
    assert not torch.equal(first, second)
    assert torch.equal(state, torch.get_rng_state())
    assert_close(*(ts.to_features(spec, x) for x in (policy.deterministic_sample, policy.mode)))


@both_paths
def test_parts_and_their_scores(batch_dims):
    params = torch.randn(5, 13)
    policy = ts.distribution(SPEC, params, {"move": [True, False, True]}, batch_dims=batch_dims)
    logits = params[:, :3].index_fill(1, torch.tensor(1), -math.inf)
    assert_close(policy["move"].probs, logits.softmax(-1))
    assert_close(policy["move"].logits, logits.log_softmax(-1).clamp(min=-1e4))
    assert_close(policy["arm", "lift"].loc, params[:, 9:11])
    assert_close(policy["arm"]["lift"].scale, params[:, 11:].exp())
    action = policy.sample((4,))
    scores = policy.log_probs(action)
    assert scores.batch_size == (4, 5)
    assert_close(sum(scores.values(True, True)), policy.log_prob(action))
    assert_close(scores["arm", "grip"], policy["arm", "grip"].log_prob(action["arm", "grip"]))
    for key in ("jump", ("move", "left"), 0):
        with pytest.raises(KeyError, match="no entr"):
            policy[key]


@both_paths
@pytest.mark.parametrize("route", ["held part", "part", "log_probs", "drawn by parts"])
def test_parts_score_a_saturated_rsample_before_squashing(batch_dims, route):
    spec = ts.Composite(a=BOX, b=BOX.clone())
    params = torch.tensor([14.0, 14, -3, -3] * 2, requires_grad=True)
    policy = ts.distribution(spec, params, batch_dims=batch_dims)
    if route == "held part":
        part = policy["a"]
        score = part.log_prob(policy.rsample()["a"])
    elif route == "drawn by parts":
        score = policy.log_prob({name: policy[name].rsample() for name in "ab"})
    else:
        action = policy.rsample()
        score = (
            policy["a"].log_prob(action["a"]) if route == "part" else policy.log_probs(action)["a"]
        )
    assert_close(torch.autograd.grad(score, params)[0][:2], torch.tensor([2.0, 2.0]))


def test_probs_are_laid_out_as_masks_and_bits_have_one_each():
    params = torch.randn(4, 6)
    rows = ts.distribution(ts.Categorical(3, (2,)), params)
    assert_close(rows.probs, params.view(4, 2, 3).softmax(-1))
    groups = torch.cat([part.softmax(-1) for part in params.split([2, 4], -1)], -1)
    assert_close(ts.distribution(ts.MultiOneHot([2, 4]), params).probs, groups)
    bits = ts.distribution(ts.Binary(shape=(2, 3)), params)
    assert_close(bits.probs, params.view(4, 2, 3).sigmoid())
    assert_close(bits.logits, params.view(4, 2, 3))
    certain = ts.distribution(ts.Categorical(2), torch.zeros(2), [False, False], fallback=1)
    assert certain.probs.tolist() == [0, 1]


def test_parts_of_a_one_of_and_of_a_stack():
    policy = ts.distribution(KINDS["one of"], torch.randn(9, 8))
    action = policy.sample()
    scores = policy.log_probs(action)
    assert_close(sum(scores.values()), policy.log_prob(action))
    assert torch.equal(scores["1"] == 0, action["index"] == 0)
    params = torch.randn(2, 4)
    assert_close(ts.distribution(KINDS["stack"], params)[1]["a"].loc, params[1, :2])


@pytest.mark.parametrize("compiled", [False, True])
def test_params_by_key_are_the_flat_ones(compiled):
    def score(move, loc, log_scale, grip, action):
        params = {"aim": (loc, log_scale), "move": move, ("arm", "grip"): grip}
        return ts.distribution(SPEC, {**params, ("arm", "lift"): (0.5, -1)}).log_prob(action)

    move, loc, grip = torch.randn(5, 3), torch.randn(5, 2), torch.randn(2)
    log_scale = torch.tensor([0.3], requires_grad=True)
    lift = torch.tensor([0.5, 0.5, -1, -1])
    flat = [move, loc, log_scale.expand(5, 2), grip.expand(5, 2), lift.expand(5, 4)]
    action = SPEC.rand((5,)).to_dict()
    expected = ts.distribution(SPEC, torch.cat(flat, -1)).log_prob(action)
    if compiled:
        score = torch.compile(score, fullgraph=True, backend="eager")
    found = score(move, loc, log_scale, grip, action)
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(x.sum(), log_scale) for x in (found, expected)))


def test_params_in_a_tensordict_for_a_batch_of_one_ofs_and_a_number_in_a_pair():
    spec = KINDS["one of"].expand(3)
    params = TensorDict(
        {"index": torch.randn(3, 2), "0": torch.randn(3, 2), "1": torch.randn(3, 4)}
    )
    flat = torch.cat(list(params.values()), -1).flatten()
    entropies = [ts.distribution(spec, given, batch_dims=0).entropy() for given in (params, flat)]
    assert_close(*entropies)
    policy = ts.distribution(ts.Composite(a=BOX), {"a": (torch.zeros(7, 2), 0.0)})
    assert policy["a"].scale.tolist() == [[1, 1]] * 7


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"aim": None}, "aim: the params lack this entry"),
        ({"jump": torch.zeros(2)}, "an entry 'jump'"),
        ({"move": torch.zeros(5, 4)}, r"move: the params have shape \(5, 4\)"),
        ({"move": torch.zeros(6, 3)}, "batch dims do not broadcast"),
        ({"move": (torch.zeros(3), torch.zeros(3))}, "move: a Categorical takes no pair"),
        ({"move": {"a": torch.zeros(3)}}, "move: a Categorical takes no params by key"),
        ({"aim": (torch.zeros(5), 0)}, r"aim: the means have shape \(5,\)"),
    ],
)
def test_bad_params_name_their_key(change, message):
    params = {"move": torch.zeros(5, 3), "aim": torch.zeros(5, 4), "arm": torch.zeros(5, 6)}
    with pytest.raises(ts.SpecError, match=message):
        ts.distribution(SPEC, params | change)


def test_a_box_takes_a_pair_of_means_and_log_scales():
    policy = ts.distribution(ts.Unbounded((2,)), (torch.ones(3, 2), 0.0))
    assert policy.mode.tolist() == policy.scale.tolist() == [[1, 1]] * 3


def test_log_probs_of_a_leaf_or_a_lazy_stack_is_its_log_prob():
    stack = torch.stack([ts.Composite(move=ts.Categorical(n)) for n in (2, 3)])
    for spec, chance in [(ts.Categorical(5), 1 / 5), (stack, 1 / 6)]:
        policy = ts.distribution(spec, torch.zeros(5), batch_dims=0)
        assert policy.log_probs(policy.sample()).exp().item() == pytest.approx(chance)


def test_narrow_and_wide_integers_sum_as_they_do_alone():
    leaves = [ts.Bounded(0, high, (1,), dtype=torch.int64) for high in (2, 1000, 30, 0, 5)]
    tree, params = ts.Tuple(leaves), torch.randn(2, 7, 10, dtype=torch.float64, requires_grad=True)

    def scores(spec, params):
        first, second = (ts.distribution(spec, x) for x in params)
        return torch.stack([first.entropy(), torch.distributions.kl_divergence(first, second)])

    joined, alone = scores(tree, params), sum(map(scores, leaves, params.split(2, -1)))
    torch.testing.assert_close(joined, alone)
    torch.testing.assert_close(*(torch.autograd.grad(x.sum(), params) for x in (joined, alone)))
