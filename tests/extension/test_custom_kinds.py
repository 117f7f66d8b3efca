"""Kinds from outside the package, in every layer."""

import itertools
import math
import pickle
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from torch.distributions import Bernoulli, Beta, Categorical, Normal, kl_divergence

import tensorspecs as ts
from tensorspecs.core import registry
from tensorspecs.testing import check_laws

ROOT = Path(__file__).parents[2]
OLD = Path(__file__).parent / "data/0.2.0"


@pytest.fixture
def Permutation(monkeypatch):
    """The example of 0.2.0, whose name a built-in kind has too."""
    monkeypatch.syspath_prepend(OLD)
    from permutation import Permutation

    ts.register_kind(Permutation)
    return Permutation


def test_the_manual_shows_the_example():
    code = (ROOT / "examples/allocation.py").read_text().partition("\n\n")[2]
    assert code in (ROOT / "docs/custom_kinds.md").read_text()


def test_the_example_obeys_the_laws_and_acts(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    from allocation import Allocation

    spec = Allocation(3, 5)
    check_laws(spec.expand(2, 3))
    assert ts.from_json(ts.to_json(spec)) == spec
    x = spec.rand((50,))
    assert ts.from_features(spec, ts.to_features(spec, x)).equal(x)
    policy = ts.distribution(spec, torch.zeros(3))
    assert spec.is_in(policy.sample((50,)))
    assert policy.log_prob(torch.tensor([4, 1, 0])).exp().item() == pytest.approx(5 / 3**5)


@pytest.mark.parametrize("suffix", ["json", "pt", "pkl"])
def test_the_files_of_a_users_permutation_are_never_the_built_in_kind(
    Permutation, suffix, monkeypatch
):
    def load():
        file = OLD / f"routes.{suffix}"
        return pickle.loads(file.read_bytes()) if suffix == "pkl" else ts.load(file)

    assert load() == ts.Composite(route=Permutation(4), rank=Permutation(3, start=1))
    both = ts.Tuple([Permutation(4), ts.Permutation(4)])
    assert ts.from_json(ts.to_json(both)) == both
    assert not ts.diff(*both.specs, for_policy=True).compatible
    monkeypatch.delitem(registry.KINDS, "Permutation")
    if suffix != "pkl":  # which imports the class
        with pytest.raises(ValueError, match="register_kind"):
            load()


def test_a_permutation_obeys_the_laws_and_is_stored(Permutation):
    spec = ts.Composite(route=Permutation(4, start=1), speed=ts.Bounded(0, 1, (1,))).expand(2)
    check_laws(spec)
    check_laws(spec["route"])
    assert ts.from_json(ts.to_json(spec)) == pickle.loads(pickle.dumps(spec)) == spec


def test_a_permutation_has_features(Permutation):
    spec = ts.Composite(route=Permutation(3, start=1).expand(2, 3), gear=ts.Categorical(2))
    value = {"route": torch.tensor([[2, 3, 1], [1, 2, 3]]), "gear": torch.tensor(1)}
    features = ts.to_features(spec, value)
    assert ts.feature_dim(spec) == 20
    assert features.tolist() == [0, 1, 0, 0, 0, 1, 1, 0, 0, *torch.eye(3).flatten(), 0, 1]
    assert torch.equal(ts.from_features(spec, features)["route"], value["route"])
    assert spec.is_in(ts.from_features(spec, torch.randn(50, 20)))
    assert ts.to_unit(spec, value)["route"] is value["route"]


def test_a_permutation_has_its_distribution(Permutation):
    spec = ts.Composite(route=Permutation(3, start=1, dtype=torch.int16), gear=ts.Categorical(2))
    params = torch.tensor([3.0, 2.0, 1.0, 1.0, 1.0]).log().requires_grad_()
    policy = ts.distribution(spec, params)
    routes = torch.tensor([*itertools.permutations([1, 2, 3]), (1, 1, 2), (0, 1, 9)])
    log_probs = policy.log_prob({"route": routes, "gear": torch.zeros(8, dtype=torch.int64)})
    by_hand = [3 * 2 / 3, 3 * 1 / 3, 2 * 3 / 4, 2 * 1 / 4, 1 * 3 / 5, 1 * 2 / 5, 0, 0]
    assert log_probs.exp().tolist() == pytest.approx([p / 6 / 2 for p in by_hand])
    samples = policy.sample((6000,))
    assert spec.is_in(samples)
    assert (samples["route"] == routes[0]).all(-1).float().mean() == pytest.approx(1 / 3, abs=0.02)
    assert policy.mode["route"].tolist() == [1, 2, 3]
    log_probs[0].backward()
    assert params.grad[:3].tolist() == pytest.approx([1 / 2, 0, -1 / 2], abs=1e-6)


def test_a_permutation_has_a_space_and_a_verdict(Permutation, tmp_path):
    spec = ts.Composite(route=Permutation(4, start=1))
    with pytest.raises(TypeError, match="route: the rules of this Permutation.*widen=True"):
        ts.to_gymnasium(spec)
    space = ts.to_gymnasium(spec, widen=True)
    assert space["route"] == gymnasium.spaces.Box(1, 4, (4,), np.int64)
    assert spec.to_numpy(spec.rand()) in space
    assert ts.to_dm_env(spec, widen=True)["route"].maximum == 4

    def box(high):
        return ts.Composite(route=ts.Bounded(1, high, (4,), dtype=torch.int64))

    assert ts.diff(spec, box(4)).compatible
    assert not ts.diff(spec, box(3)).compatible
    assert not ts.diff(box(4), spec).compatible
    np.savez(tmp_path / "routes.npz", route=[[1, 2, 3, 4], [1, 1, 3, 4]])
    (violation,) = ts.check_dataset(tmp_path / "routes.npz", spec).violations
    assert (violation.row, violation.reason) == (1, "is no permutation")


class Bare(ts.Leaf):
    """Only the required hooks."""

    def _rand(self, size, generator):
        return torch.rand(size, generator=generator).to(self.dtype)

    def _faults(self, x):
        return [ts.Fault(~((x >= 0) & (x <= 1)), "is no share")]

    def _project(self, x):
        return x.nan_to_num().clamp(0, 1).to(self.dtype)


@pytest.mark.parametrize(
    ("use", "hook"),
    [
        (lambda spec: ts.param_dim(spec), "_distribution"),
        (lambda spec: ts.to_gymnasium(spec, widen=True), "_enclosing_box"),
        (lambda spec: ts.to_dm_env(spec, widen=True), "_enclosing_box"),
        (lambda spec: spec.rand(mask={"a": [1, 0]}), "mask"),
    ],
)
def test_a_layer_names_the_hook_that_it_lacks(use, hook):
    with pytest.raises(ts.SpecError, match=f"a: .*{hook}"):
        use(ts.Composite(a=Bare((2,))))


class Share(Bare):
    def _to_unit(self, x):
        return 2 * x - 1

    def _from_unit(self, u):
        return (u + 1) / 2

    def _param_dim(self):
        return 2

    def _distribution(self, params):
        return Beta(*params.exp().unbind(-1))


def test_a_torch_distribution_is_summed_over_a_row():
    spec, params, other = Share((2, 3)), torch.randn(4, 12, requires_grad=True), torch.randn(12)
    policy = ts.distribution(spec, params)
    beta, other_beta = (Beta(*p.unflatten(-1, (2, 3, 2)).exp().unbind(-1)) for p in (params, other))
    x = policy.rsample()
    assert x.requires_grad
    for ours, theirs in [
        (policy.log_prob(x), beta.log_prob(x)),
        (policy.log_prob(x.detach()), beta.log_prob(x)),
        (policy.entropy(), beta.entropy()),
        (kl_divergence(policy, ts.distribution(spec, other)), kl_divergence(beta, other_beta)),
    ]:
        torch.testing.assert_close(ours, theirs.sum((1, 2)))
    assert policy.log_prob(torch.full((2, 3), 7.0)).tolist() == [-math.inf] * 4
    assert ts.distribution(spec, params.view(4, 2, 6), batch_dims=1).entropy().shape == (4, 2)


def test_scaling_goes_through_the_hooks_and_ends_in_a_member():
    spec = ts.Composite(a=Share((2,)), data_cls=dict)
    assert ts.to_unit(spec, {"a": torch.tensor([0.0, 0.75])})["a"].tolist() == [-1, 0.5]
    assert ts.from_unit(spec, {"a": torch.tensor([9.0, 0.5])})["a"].tolist() == [1, 0.75]


def test_bits_are_scored_as_the_floats_that_torch_wants():
    class Coin(ts.Binary):
        def _distribution(self, params):
            return Bernoulli(logits=params)

    policy = ts.distribution(Coin(2), torch.zeros(2))
    assert policy.sample().dtype == torch.int8
    assert policy.log_prob(torch.tensor([[0, 1], [0, 2]])).exp().tolist() == [0.25, 0]


def test_a_hook_that_gives_the_wrong_shape_is_named():
    class Wrong(Share):
        def _distribution(self, params):
            return Normal(params, 1)

        def _to_features(self, x, dtype):
            return x

    with pytest.raises(ts.SpecError, match=r"_distribution of this Wrong gave .*\(3, 2\)"):
        ts.distribution(Wrong((3,)), torch.zeros(6))
    with pytest.raises(ts.SpecError, match="_to_features of this Wrong"):
        ts.to_features(Wrong((3,)), torch.zeros(3))
    with pytest.raises(ts.SpecError, match="_to_features and _from_features"):
        ts.from_features(Wrong((3,)), torch.zeros(3))


class Note(ts.Leaf):
    """One of the three notes 60, 62 and 64."""

    mask = ts.Param("mask", tail=lambda spec: (3,), default=None)

    def __init__(self, shape=(), mask=None):
        super().__init__(shape, dtype=torch.int64, mask=mask)

    def _allowed(self, shape):
        mask = self._param("mask", self.device)
        return torch.ones(*shape, 3, dtype=torch.bool) if mask is None else mask.expand(*shape, 3)

    def _rand(self, size, generator):
        return 60 + 2 * Categorical(self._allowed(size).float()).sample()  # refuses an empty row

    def _faults(self, x):
        is_note = x[..., None] == torch.tensor([60, 62, 64])
        return [ts.Fault(~(is_note & self._allowed(x.shape)).any(-1), "is no allowed note")]

    def _project(self, x):
        gaps = (x[..., None] - torch.tensor([60.0, 62, 64])).abs()
        return 60 + 2 * gaps.masked_fill(~self._allowed(x.shape), math.inf).argmin(-1)

    def _param_dim(self):
        return 3

    def _distribution(self, params):
        return Notes(logits=params.masked_fill(~self._allowed(params.shape[:-1]), -math.inf))


class Notes(Categorical):
    def sample(self, sample_shape=()):
        return 60 + 2 * super().sample(sample_shape)

    def log_prob(self, value):
        return super().log_prob((value - 60) // 2)


def test_a_declared_mask_also_serves_single_calls():
    spec = ts.Composite(note=Note(mask=[0, 1, 1]))
    mask = {"note": torch.tensor([[1, 1, 0], [1, 0, 1]])}
    assert spec.rand((20, 2), mask)["note"].tolist() == [[62, 64]] * 20
    value = {"note": torch.tensor([62, 62])}
    assert spec.valid(value, mask).tolist() == [True, False]
    assert ts.distribution(spec, torch.zeros(3), mask).log_prob(value).tolist() == [0, -math.inf]
    assert spec.project(value, mask)["note"].tolist() == [62, 64]
    assert not spec.is_in({"note": torch.tensor([62] * 3)}, mask)
    assert spec["note"].mask.tolist() == [False, True, True]
    with pytest.raises(ts.SpecError, match="note: the mask has shape"):
        spec.rand(mask={"note": [1, 1]})


def test_a_row_that_allows_nothing_never_reaches_the_samplers():
    spec, mask = Note(), torch.tensor([[0, 0, 1], [0, 0, 0]])
    params = torch.zeros(3)
    for call in (spec.rand, lambda **options: ts.distribution(spec, params, **options).sample()):
        assert call(mask=mask, fallback=-1).tolist() == [64, -1]
        with pytest.raises(ts.SpecError, match=r"mask row \[1\] allows nothing"):
            call(mask=mask)
    assert spec.project(torch.zeros(2), mask, -1).tolist() == [64, -1]
    with pytest.raises(ts.SpecError, match=r"fallback has shape \(3, 1\)"):
        spec.rand(mask=mask, fallback=torch.full((3, 1), -1))
    policy = ts.distribution(spec, params, mask, -1)
    scores = policy.log_prob(torch.tensor([[64, -1], [-1, 60]]))
    assert scores.tolist() == [[0, 0], [-math.inf, -math.inf]]
    assert policy.entropy().tolist() == pytest.approx([0, 0], abs=1e-6)


@pytest.mark.parametrize("name", ["size", "state", "cache", "fields", "support", "dim", "edits"])
def test_any_name_serves_a_param(name):
    def faults(self, x):
        return [ts.Fault(x > self._param(name, x.device), "is too large")]

    spec = type("Capped", (Bare,), {name: ts.Param("sample"), "_faults": faults})((2,), **{name: 2})
    assert spec.is_in(spec.expand(3, 2).rand())
    assert not spec.is_in(torch.full((2,), 3.0))
    assert getattr(spec, name).tolist() == [2, 2]


def test_an_old_attribute_with_the_name_of_a_hook_still_loads():
    spec = ts.Bounded(0, 1, (1,))
    spec._distribution = "uniform"
    assert pickle.loads(pickle.dumps(spec))._distribution == "uniform"


SAMPLERS = {
    "Beta": lambda p: Beta(*p.exp().unbind(-1)),
    "Normal": lambda p: torch.distributions.Normal(p[..., 0], 0.01),
    "Laplace": lambda p: torch.distributions.Laplace(p[..., 0], 0.01),
    "RelaxedBernoulli": lambda p: torch.distributions.RelaxedBernoulli(p.new_ones(()), p[..., 0]),
    "Binomial": lambda p: torch.distributions.Binomial(1, p[..., 0]),
    "Poisson": lambda p: torch.distributions.Poisson(p[..., 0]),
    "Categorical": lambda p: torch.distributions.Categorical(p),
}


@pytest.mark.parametrize("make", SAMPLERS.values(), ids=SAMPLERS)
def test_any_torch_distribution_draws_from_the_given_generator(make, monkeypatch):
    monkeypatch.setattr(Share, "_distribution", lambda _, params: make(params))
    params, state = torch.full((2,), 0.5), torch.get_rng_state()
    policy = ts.distribution(Share(()), params)
    drawn = policy.sample((30,), generator=torch.Generator().manual_seed(3))
    assert torch.equal(torch.get_rng_state(), state)
    torch.manual_seed(3)
    assert torch.equal(drawn, make(params).sample((30,)).float())
