"""What a subclass of a built-in kind overrides is used, or refused by name, but never bypassed."""

import copy
import math

import pytest
import torch

import tensorspecs as ts


class Gap(ts.Bounded):
    def _faults(self, x):
        return [*super()._faults(x), ts.Fault(x.abs() < 0.1, "is in the dead zone")]

    def _project(self, x):
        x = super()._project(x)
        return torch.where(x.abs() < 0.1, 0.1, x)


class GapByIsIn(ts.Bounded):
    def is_in(self, val):  # as written for TorchRL
        return super().is_in(val) and bool((val.abs() >= 0.1).all())


class GapByValid(ts.Bounded):
    def valid(self, val, mask=None, batch_dims=None):
        return super().valid(val) & (val.abs() >= 0.1).all(-1)


class GapThatCallsBack(ts.Bounded):
    def is_in(self, val, mask=None):
        return self.check(val).ok and bool((val.abs() >= 0.1).all())


GAPS = [Gap, GapByIsIn, GapByValid, GapThatCallsBack]
NESTS = {
    "alone": (lambda spec: spec, lambda x: x),
    "Composite": (lambda spec: ts.Composite(a={"b": spec}), lambda x: {"a": {"b": x}}),
    "stack": (lambda spec: ts.Stacked(spec), lambda x: x.unsqueeze(-2)),
    "Choice": (lambda spec: ts.Choice([spec]), lambda x: x),
    "Sequence": (
        ts.Sequence,
        lambda x: {"items": x.unsqueeze(-2), "length": torch.ones(x.shape[:-1]).long()},
    ),
}


@pytest.mark.parametrize("kind", GAPS)
@pytest.mark.parametrize(("nest", "wrap"), NESTS.values(), ids=NESTS)
def test_a_new_rule_counts_in_every_verdict(kind, nest, wrap):
    spec, x = nest(kind(-1, 1, (1,))), torch.tensor([[0.5], [0.0], [2.0]])
    assert spec.valid(wrap(x)).tolist() == [True, False, False]
    assert [spec.is_in(wrap(row)) for row in x] == [True, False, False]
    assert [spec.check(wrap(row)).ok for row in x] == [True, False, False]
    with pytest.raises(AssertionError, match="dead zone|is refused by Gap|none of the choices"):
        spec.assert_is_in(wrap(x[1]))


@pytest.mark.parametrize("kind", GAPS)
def test_a_new_rule_counts_in_the_upper_layers(kind, tmp_path):
    gap, box = ts.Composite(a=kind(-1, 1, (1,))), ts.Composite(a=ts.Bounded(-1, 1, (1,)))
    assert not ts.diff(box, gap).compatible
    assert not ts.diff(gap, box).compatible  # the rules might also allow more
    assert not ts.diff(gap, ts.Composite(a=kind(-2, 2, (1,)))).compatible
    torch.save({"a": torch.tensor([[0.5], [0.0]])}, tmp_path / "data.pt")
    assert [v.row for v in ts.check_dataset(tmp_path / "data.pt", gap).violations] == [1]
    with pytest.raises(ts.SpecError, match="a: .*the hook _distribution"):
        ts.distribution(gap, torch.zeros(2))
    with pytest.raises(TypeError, match="a: the rules of this Gap"):
        ts.to_gymnasium(gap)
    assert ts.to_gymnasium(gap, widen=True) == ts.to_gymnasium(box)
    with pytest.raises(ts.SpecError, match="a: the rules of this Gap"):
        ts.to_torchrl(gap)


def test_an_override_may_allow_more():
    class Lenient(ts.Bounded):
        def is_in(self, val):
            return bool((val.abs() <= 1.5).all())

    spec, x = ts.Composite(a=Lenient(-1, 1, (1,))), {"a": torch.tensor([[1.25], [2.0]])}
    assert spec.valid(x).tolist() == [True, False]
    assert spec.check({"a": x["a"][0]}).ok
    with pytest.raises(TypeError, match="_enclosing_box"):
        ts.to_gymnasium(spec, widen=True)


def test_features_and_scaling_are_inherited_and_end_in_the_new_projection():
    spec, zero = Gap(-2, 2, (1,)), torch.zeros(1)
    assert ts.to_unit(spec, zero + 1) == 0.5
    assert ts.from_unit(spec, zero) == ts.from_features(spec, zero) == pytest.approx(0.1)


def test_a_subclass_that_only_adds_fields_keeps_everything():
    class Angle(ts.Bounded):
        unit = ts.Static(str, default="rad")

    angle, box, params = Angle(-1, 1, (1,)), ts.Bounded(-1, 1, (1,)), torch.tensor([0.3, 0.0])
    assert ts.distribution(angle, params).mode == ts.distribution(box, params).mode
    assert ts.to_gymnasium(angle) == ts.to_gymnasium(box)
    assert ts.diff(angle, box).compatible
    assert ts.diff(box, angle).compatible


def test_hooks_can_build_on_the_built_in_ones():
    class Scaled(ts.MultiCategorical):
        def _to_features(self, x, dtype):
            return 2 * super()._to_features(x, dtype)

        def _distribution(self, params):
            return super()._distribution(params / 2)

    spec, plain = Scaled([2, 3]).expand(2, 2), ts.MultiCategorical([2, 3]).expand(2, 2)
    x, params, mask = torch.tensor([[0, 2], [1, 1]]), torch.randn(10), [1, 1, 0, 1, 1]
    assert torch.equal(ts.to_features(spec, x), 2 * ts.to_features(plain, x))
    expected = ts.distribution(plain, params / 2, mask).log_prob(x)
    torch.testing.assert_close(ts.distribution(spec, params, mask).log_prob(x), expected)


def test_a_sampler_is_used_under_a_mask():
    class Greedy(ts.Categorical):
        def _rand(self, size, generator):
            return super()._rand((200, *size), generator).amax(0)

    mask = torch.tensor([[1, 1, 0, 0], [0, 1, 1, 0], [0, 0, 0, 0]])
    assert Greedy(4).rand(mask=mask, fallback=-1).tolist() == [1, 2, -1]
    with pytest.raises(ts.SpecError, match="allows nothing"):
        Greedy(4).rand(mask=mask)


@pytest.mark.parametrize("fallback", [None, 0])
def test_a_hook_that_ignores_the_mask_is_refused(fallback):
    class Zero(ts.Categorical):
        def _rand(self, size, generator):
            return torch.zeros(size, dtype=torch.int64)

        def _project(self, x):
            return torch.zeros_like(x)

        def _faults(self, x):
            return []

    spec, x = Zero(2, mask=[0, 1]), torch.tensor(0)
    assert not spec.is_in(x)
    for call in (spec.rand, lambda **options: spec.project(x, **options)):
        with pytest.raises(ts.SpecError, match="mask forbids; its _rand, _project"):
            call(fallback=fallback)


def test_containers_call_the_public_overrides_of_their_children():
    class Ones(ts.Bounded):
        def rand(self, shape=None):
            return self.one(shape)

    class Sorted(ts.Composite):
        def project(self, val):
            val = super().project(val)
            val["low"] = torch.minimum(val["low"], val["high"])
            return val

        def is_in(self, val):
            return super().is_in(val) and bool((val["low"] <= val["high"]).all())

    pair = Sorted(low=Ones(0, 2, (1,)), high=Ones(0, 2, (1,)))
    spec = ts.Composite(pair=pair, move=ts.Categorical(2))
    value = spec.rand(mask={"move": torch.eye(2)})
    assert value["pair", "low"].tolist() == [[1], [1]]
    value["pair", "low"][1] = math.inf
    assert spec.valid(spec.project(value.clone())).all()
    value["pair", "low"][1] = 2
    assert spec.valid(value).tolist() == [True, False]
    assert spec.is_in(ts.from_features(spec, ts.to_features(spec, value)))
    assert not ts.diff(ts.Composite(pair.entries), pair).compatible
    with pytest.raises(ts.SpecError, match="pair: this Sorted has rules of its own"):
        ts.distribution(spec, torch.zeros(6))


class NoOnesByFaults:
    def _faults(self, x):
        return [*super()._faults(x), ts.Fault(x == 1, "is one")]


class NoOnesByIsIn:
    def is_in(self, val):
        return super().is_in(val) and not (val == 1).any()


@pytest.mark.parametrize("rule", [NoOnesByFaults, NoOnesByIsIn])
def test_a_new_rule_counts_in_enumerate_and_cardinality(rule):
    class Move(rule, ts.Categorical):
        pass

    class Level(rule, ts.Bounded):
        pass

    move, level = Move(4, mask=[1, 1, 0, 1]), Level(0, 3, (), dtype=torch.uint16)
    assert move.enumerate().tolist() == level.enumerate().tolist() == [0, 2, 3]
    assert move.enumerate(use_mask=True).tolist() == [0, 3]
    assert ts.Composite(move=move, level=level).cardinality() == 9
    assert Level(0, 3, ()).cardinality() == math.inf


def test_a_hook_that_is_added_after_the_class_statement_counts():
    class Late(ts.Bounded):
        pass

    Late._faults = lambda self, x: [ts.Fault(x == 0, "is zero")]  # as a class decorator does
    assert not Late(-1, 1, (1,)).is_in(torch.zeros(1))


def test_a_class_that_cloudpickle_stored_under_an_earlier_release_is_read_again():
    class Stored(ts.Bounded):
        pass

    # Cloudpickle puts back all of a class's attributes, such as copies of the inherited fields.
    Stored._fields = copy.deepcopy(ts.Bounded._fields)
    Stored._fields["low"].slot = "_low"
    assert Stored(-1, 1, (1,)).project(torch.tensor([-5.0])) == -1


def test_a_public_method_reads_an_edited_param():
    class Highest(ts.Bounded):
        def rand(self, shape=None):
            return self._param("high", self.device).expand(self.shape)

    spec = Highest(0, 1, (2,))
    assert spec.rand().tolist() == [1, 1]
    spec.high = 2
    assert spec.rand().tolist() == [2, 2]
    spec.high[0] = 3
    assert spec.rand().tolist() == [3, 2]


def test_a_subclass_may_use_ordinary_private_names():
    class Named(ts.Categorical):
        def __init__(self, names):
            super().__init__(len(names))
            self._categories, self._count = names, 0

    assert Named(["left", "right"]).enumerate().tolist() == [0, 1]
    assert ts.Composite(a=Named(["only"])).rand(mask={"a": [1]})["a"] == 0


def test_a_new_rule_makes_a_change_of_shape_breaking():
    class Budget(ts.Bounded):
        def _faults(self, x):
            total = x.flatten(x.ndim - self.ndim).sum(-1)
            return [*super()._faults(x), ts.Fault(total < 1, "sums to less than 1")]

    matrix, vector, x = Budget(0, 1, (2, 2)), Budget(0, 1, (2,)), torch.full((2, 2), 0.25)
    assert matrix.is_in(x)
    assert not vector.is_in(x)
    assert not ts.diff(matrix, vector).compatible


@pytest.mark.parametrize("nest", [ts.Stacked, lambda spec: ts.Choice([spec])])
def test_an_encode_that_was_written_for_torchrl_works_in_a_container(nest):
    class Percent(ts.Bounded):
        def encode(self, val, *, ignore_device=False):
            return super().encode(val) / 100

    assert nest(Percent(0, 1, (1,))).encode([[50]]).item() == 0.5


def test_the_rules_of_a_container_count_in_its_list_and_when_it_is_empty():
    class Unlike(ts.Composite):
        def is_in(self, val):
            return super().is_in(val) and bool((val["a"] != val["b"]).all())

    class Never(ts.Composite):
        def is_in(self, val):
            return False

    spec = Unlike(a=ts.Categorical(2), b=ts.Categorical(2))
    assert (spec.cardinality(), spec.enumerate()["a"].tolist()) == (2, [0, 1])
    assert not ts.Composite(a=Never()).is_in({})


class Tempered(ts.Categorical):
    def _distribution(self, params):
        assert params.shape[-1] == self._param_dim()
        return torch.distributions.Categorical(logits=params / 2)


def test_a_distribution_that_ignores_the_mask_is_refused():
    params, mask = torch.zeros(3), [True, True, False]
    assert ts.distribution(Tempered(3), params).probs.tolist() == pytest.approx([1 / 3] * 3)
    for spec, call_mask in [(Tempered(3), mask), (Tempered(3, mask=mask), None)]:
        with pytest.raises(ts.SpecError, match="_distribution of this Tempered ignores the mask"):
            ts.distribution(spec, params, call_mask)


@pytest.mark.parametrize("read", [lambda s: s._param("mask", s.device), lambda s: s.mask])
def test_a_distribution_that_applies_the_mask_is_normalised(read):
    class Masking(Tempered):
        def _distribution(self, params):
            return super()._distribution(params.masked_fill(~read(self), -torch.inf))

    policy = ts.distribution(Masking(3, mask=[1, 1, 0]), torch.zeros(3), [0, 1, 1])
    assert policy.log_prob(torch.arange(3)).exp().tolist() == [0, 1, 0]


class Coins(ts.Binary):
    def _distribution(self, params):
        return torch.distributions.Bernoulli(logits=params, validate_args=False)


def test_the_mode_at_a_tie_is_a_member():
    spec = Coins(2, dtype=torch.int64)
    assert ts.distribution(spec, torch.tensor([0.0, 1.0])).mode.tolist() == [0, 1]


def test_params_of_nan_give_no_discrete_action():
    policy = ts.distribution(Coins(2), torch.tensor([0.0, torch.nan]))
    with pytest.raises(ts.SpecError, match=r"params \[1\] hold NaN"):
        _ = policy.mode


def test_a_reason_may_hold_braces():
    class Few(ts.Categorical):
        def _faults(self, x):
            return [ts.Fault(x > 1, "is not in {0, {}}", 1)]

    assert Few(4).check(torch.tensor(3)).violations[0].reason == "is not in {0, 1}"
