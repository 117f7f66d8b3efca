"""An edit, a key, a limit or a rule takes effect, or is refused."""

import pickle

import pytest
import torch
from tensordict import TensorDict

import tensorspecs as ts


def team():
    scout = ts.Composite(move=ts.Categorical(3), arm={"x": ts.Bounded(0, 1, (2,))})
    tank = scout.clone().set("ammo", ts.Unbounded(1))
    scout["seen"], tank["seen"] = ts.Bounded(0, 1, (1,)), ts.Bounded(0, 2, (1,))
    return torch.stack([scout, tank])


LOST_EDITS = {
    "mask": lambda team: team["move"].update_mask([1, 0, 0]),
    "assigned mask": lambda team: setattr(team["move"], "mask", [1, 0, 0]),
    "nested bound": lambda team: setattr(team["arm", "x"], "high", 0.5),
    "space": lambda team: setattr(team["arm"]["x"].space, "high", 0.5),
    "dynamic dim": lambda team: team["arm", "x"].make_neg_dim(1),
    "new entry": lambda team: team["arm"].set("y", ts.Unbounded((2,))),
    "deleted entry": lambda team: team["arm"].pop("x"),
    "bound of a lazy leaf": lambda team: setattr(team["seen"], "high", 0.5),
    "dtype of a lazy leaf": lambda team: setattr(team["seen"], "dtype", torch.float64),
}


@pytest.mark.parametrize("edit", LOST_EDITS.values(), ids=LOST_EDITS)
def test_an_edit_that_a_lazy_stack_would_lose_is_refused(edit):
    spec = team()
    with pytest.raises(ts.SpecError, match="member"):
        edit(spec)
    assert spec == team()


def test_a_write_to_a_bound_that_was_read_through_a_stack_is_refused_at_the_next_use():
    spec = team()
    assert spec["arm", "x"].high.tolist() == [[1, 1], [1, 1]]
    spec.rand()
    spec["arm", "x"].high[0] = 0.5
    with pytest.raises(ts.SpecError, match="high was written to"):
        spec.rand()
    assert spec == team()


def test_a_copy_of_an_entry_of_a_stack_can_be_edited_and_assigned_back():
    spec = team()
    copies = [spec["move"].clone(), pickle.loads(pickle.dumps(spec["move"])), team().pop("move")]
    for move in [*copies, ts.Composite(move=spec["move"])["move"]]:
        move.update_mask([[1, 0, 0], [0, 0, 1]])
        spec["move"] = move
        assert spec.rand((50,))["move"].unique(dim=0).tolist() == [[0, 2]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int64, torch.uint8])
def test_an_unbounded_refuses_bounds_that_would_limit_it(dtype):
    spec = ts.Unbounded((2,), dtype=dtype)
    for target, name in [(spec, "low"), (spec, "high"), (spec.space, "high")]:
        with pytest.raises(ts.SpecError, match="use a Bounded"):
            setattr(target, name, torch.ones(2))
    spec.low, spec.high = spec.low, torch.inf
    assert spec.is_in(spec.one())
    spec.high[0] = 1
    with pytest.raises(ts.SpecError, match="use a Bounded"):
        spec.rand()


X, Y = ts.Categorical(2), ts.Categorical(3)
SPELLINGS = [
    {("a", "y"): Y, "a": {"x": X}},
    {"a": {"x": X}, ("a", "y"): Y},
    {(("a",), "y"): Y, ("a",): ts.Composite(x=X)},
    {"a": ts.Composite(x=X), ("a", "y"): Y},
]


@pytest.mark.parametrize("entries", SPELLINGS)
def test_both_spellings_of_a_key_are_kept(entries):
    before = repr(entries)
    for spec in (ts.Composite(entries), ts.Composite().update(entries)):
        assert spec == ts.Composite(a={"x": X, "y": Y})
    assert repr(entries) == before


@pytest.mark.parametrize(
    "entries", [{"a": X, ("a",): Y}, {("a", "x"): X, "a": {"x": Y}}, {("a", "x"): X, "a": Y}]
)
def test_a_key_that_is_given_twice_is_refused(entries):
    for build in (ts.Composite, ts.Composite().update):
        with pytest.raises(ts.SpecError, match="given twice"):
            build(entries)


def test_a_tensordict_refuses_limits_that_would_not_follow_its_rows():
    with pytest.raises(TypeError, match="store the tensors"):
        TensorDict({"mask": ts.Within(high=torch.ones(4, 1))}, [4])
    assert TensorDict({"mask": ts.Within(high=3)}, [4])[1:]["mask"].high == 3


def test_entries_with_unlike_batch_dims_are_not_projected():
    spec = ts.Composite(a=ts.Bounded(0, 1, (2,)), b={"c": ts.Categorical(3)})
    value = {"a": torch.full((4, 2), 2.0), "b": {"c": torch.zeros(5, dtype=torch.int64)}}
    with pytest.raises(ts.SpecError, match="batch dims"):
        spec.project(value)
    assert value["a"].eq(2).all()


@pytest.mark.parametrize("holder", [dict, TensorDict])
def test_two_keys_that_share_an_inner_dict_get_their_own_projections(holder):
    spec = ts.Composite(left={"x": ts.Bounded(0, 1, (1,))}, right={"x": ts.Bounded(5, 6, (1,))})
    arm = holder({"x": torch.tensor([3.0])})
    projected = spec.project(holder({"left": arm, "right": arm}))
    assert (projected["left"]["x"], projected["right"]["x"]) == (1, 5)


class Even(ts.Categorical):
    def _faults(self, x):
        return [*super()._faults(x), ts.Fault(x % 2 == 1, "is odd")]


def test_a_projection_that_breaks_the_rule_of_a_subclass_is_refused():
    even, odd = torch.tensor(9), torch.tensor(3)
    tree = ts.Composite(inner={"x": Even(5)})
    assert Even(5).project(even) == tree.project({"inner": {"x": even}})["inner"]["x"] == 4
    for project in (lambda: Even(5).project(odd), lambda: tree.project({"inner": {"x": odd}})):
        with pytest.raises(ts.SpecError, match="_project"):
            project()
    padded = {"items": torch.tensor([2, 3]), "length": torch.tensor(1)}
    assert ts.Sequence(Even(5), 2).project(padded)["items"].tolist() == [2, 3]


def test_a_conversion_to_one_hots_does_not_drop_the_rule_of_a_subclass():
    with pytest.raises(ts.SpecError, match="rules of its own"):
        Even(5).to_one_hot_spec()
    assert Even(3).to_one_hot(torch.tensor(2)).tolist() == [False, False, True]


def squad():
    def agent(size):
        parts = {"m": ts.Categorical(3), "a": ts.Bounded(0, 1, (2,)), "o": ts.Unbounded(size)}
        return ts.Composite(parts, n={"x": ts.Categorical(2)})

    return torch.stack([agent(1), agent(2)])


@pytest.mark.parametrize(
    "edit",
    [
        lambda s: s["m"][0].update_mask([True, False, True]),
        lambda s: s["m"].unbind(0)[0].update_mask([True, False, True]),
        lambda s: s["n"][0].set("y", ts.Categorical(2)),
        lambda s: s["n"][0]["x"].update_mask([True, False]),
        lambda s: s["n"].lock_(),
        lambda s: s["n"].clear_device_(),
        lambda s: setattr(s[:1]["a"], "high", 0.5),
        lambda s: setattr(s[[0, 0]]["a"], "low", 0.5),
        lambda s: (s[:1]["a"].high.fill_(0.5), s.rand()),
        lambda s: (s["a"][0].high.fill_(0.5), s.rand()),
    ],
)
def test_an_edit_of_a_part_that_is_only_a_copy_is_refused(edit):
    with pytest.raises(ts.SpecError, match="would be lost"):
        edit(squad())


def test_an_edit_of_a_member_is_kept_however_it_was_reached():
    spec = squad()
    spec[::-1][0]["a"].high = 0.5
    spec["o"][0].shape = (5,)
    assert (spec[1]["a"].high.tolist(), spec[0]["o"].shape) == ([0.5, 0.5], (5,))
    spec[:1].clone()["a"].high = 0.25
    assert spec[0]["a"].high.tolist() == [1, 1]
