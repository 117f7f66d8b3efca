"""Composite: keys, locks, names, and the classes of its values."""

import copy
import pickle
from types import MappingProxyType

import pytest
import torch
from tensordict import TensorDict, tensorclass

import tensorspecs as ts


@tensorclass
class Step:
    pos: torch.Tensor
    move: torch.Tensor


def step(**options):
    return ts.Composite(pos=ts.Bounded(-1, 1, (2,)), move=ts.Categorical(3), **options)


FORMS = {
    "dict": dict,
    "TensorDict": lambda x: TensorDict(x, [4]),
    "tensorclass": lambda x: Step(**x, batch_size=[4]),
    "lazy stack": lambda x: TensorDict.lazy_stack(list(TensorDict(x, [4]).unbind(0))),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_any_tree_is_checked_and_rebound_in_place(form):
    spec, far = step(), torch.full((4, 2), 5.0)
    value = form({"pos": far, "move": torch.arange(4)})
    assert [v.key for v in spec.check(value).violations] == [("pos",), ("move",)]
    assert spec.project(value) is value
    assert spec.is_in(value)
    assert spec.to_numpy(value)["move"].tolist() == [0, 1, 2, 2]
    assert (far == 5).all()


@pytest.mark.parametrize("freeze", [MappingProxyType, lambda x: TensorDict(x).lock_()])
def test_a_read_only_tree_is_projected_into_a_new_one(freeze):
    value = freeze({"pos": torch.full((2,), 5.0), "move": torch.tensor(0)})
    assert step().is_in(step().project(value))
    assert value["pos"].tolist() == [5, 5]


def test_a_failed_projection_changes_nothing():
    spec = ts.Composite(inner=step(), last=ts.Unbounded((3,)))
    value = {
        "inner": {"pos": torch.full((2,), 5.0), "move": torch.tensor(0)},
        "last": torch.zeros(2),
    }
    with pytest.raises(ts.SpecError, match="last: cannot project"):
        spec.project(value)
    assert value["inner"]["pos"].tolist() == [5, 5]


def test_data_cls_decides_the_class_of_samples():
    assert type(step(data_cls=Step).rand((4,))) is Step
    sample = ts.Composite(inner=step(), data_cls=dict).expand(3).zero()
    assert type(sample) is type(sample["inner"]) is dict


def test_entries_must_agree_on_their_leading_dims():
    value = {"pos": torch.zeros(4, 2), "move": torch.zeros(5, dtype=torch.int64)}
    assert not step().is_in(value)
    assert "move has the batch dims (5,)" in str(step().check(value))
    assert not step().is_in(value | {"pos": torch.zeros(2)})


def test_a_mask_over_some_keys_batches_all_of_them():
    spec = ts.Composite(agent=step())
    mask = {("agent", "move"): torch.eye(3).bool()}
    sample = spec.rand(mask=mask)
    assert (sample["agent", "move"].tolist(), sample["agent", "pos"].shape) == ([0, 1, 2], (3, 2))
    assert spec.valid(sample[[0, 0, 2]], mask).tolist() == [True, False, True]
    with pytest.raises(ts.SpecError, match="agent: the mask has an entry 'mvoe'"):
        spec.rand(mask={"agent": {"mvoe": [1, 1, 1]}})
    with pytest.raises(ts.SpecError, match=r"agent.move: mask row \[0\]"):
        spec.rand(mask={"agent": {"move": [[0, 0, 0]]}})


def test_keys_nest_and_keep_their_order():
    spec = ts.Composite({("b", "y"): None, "a": {"x": ts.Unbounded()}})
    assert list(spec.keys(True)) == [("b", "y"), "b", ("a", "x"), "a"]
    assert list(spec.keys(True, True)) == [("b", "y"), ("a", "x")]
    assert ("a", ("x",)) in spec
    assert "x" not in spec
    assert spec.get(("a", "x", "deeper"), 0) == 0
    assert list(spec.separates(("a", "x")).keys(True, True)) == [("a", "x")]
    assert spec.is_empty(recurse=True)


def test_a_failed_edit_changes_nothing():
    spec = step().expand(4)
    before = spec.clone()
    edits = [
        lambda: spec.set(("new", "leaf"), ts.Unbounded((3,))),
        lambda: spec.update({"fine": ts.Unbounded((4,)), "bad": ts.Unbounded((3,))}),
        lambda: setattr(spec, "shape", (5,)),
        lambda: setattr(spec, "names", ["a", "b"]),
    ]
    for edit in edits:
        with pytest.raises(ts.SpecError):
            edit()
        assert repr(spec) == repr(before)


@pytest.mark.parametrize(
    "restore", [lambda s: s, copy.deepcopy, lambda s: pickle.loads(pickle.dumps(s))]
)
def test_a_lock_holds_the_whole_tree(restore):
    spec = restore(ts.Composite(inner=step()).lock_())
    edits = [
        lambda: spec.pop(("inner", "pos")),
        lambda: spec.update({"inner": {"new": None}}),
        lambda: spec.set(("other", "x"), None),
        lambda: setattr(spec, "shape", (1,)),
        spec["inner"].unlock_,
    ]
    for edit in edits:
        with pytest.raises(RuntimeError, match="locked"):
            edit()
    assert not spec.clone()["inner"].is_locked
    spec.unlock_()["inner"].pop("pos")
    assert list(spec["inner"]) == ["move"]


def test_names_follow_their_dims_into_samples():
    spec = ts.Composite(inner=step()).expand(2, 3, 4).refine_names("a", ..., "c")
    assert spec[None, 0, [0, 1]].names == [None, None, "c"]
    assert spec.flatten(1).names == ["a", None]
    assert spec.rand((5,))["inner"].names == [None, "a", None, "c"]


def test_an_empty_entry_takes_the_batch_of_the_others():
    spec = ts.Composite(info=ts.Composite(), move=ts.Categorical(3))
    assert spec.encode({"info": {}, "move": [1, 2]}, batch_dims=1)["info"].shape == (2,)


def test_the_dtype_is_the_one_that_all_entries_have():
    assert (step().dtype, step().to(torch.int8).dtype) == (None, torch.int8)


def test_a_rollout_of_dynamic_dims_is_checked_step_by_step():
    spec = ts.Composite(seen=ts.Bounded(0, 1, (-1,)))
    rollout = TensorDict.lazy_stack([TensorDict(seen=torch.full((n,), n / 2)) for n in (1, 2, 3)])
    assert spec.valid(rollout).tolist() == [True, True, False]
    assert spec.is_in(spec.project(rollout))


def test_an_entry_that_was_edited_out_of_line_is_noticed():
    spec = step().expand(2)
    spec["move"].shape = (5,)
    with pytest.raises(ts.SpecError, match=r"move has shape \(5,\)"):
        spec.rand()


def test_a_failed_separation_removes_nothing():
    spec = ts.Composite(a=None, inner=step().lock_())
    with pytest.raises(RuntimeError, match="locked"):
        spec.separates("a", ("inner", "pos"))
    assert "a" in spec


def test_a_failed_cast_names_the_key():
    with pytest.raises(ts.SpecError, match="agent.move: the categories 0 to 299"):
        ts.Composite({("agent", "move"): ts.Categorical(300)}).to(torch.int8)


@pytest.mark.parametrize(
    "spec",
    [
        ts.Composite(),
        ts.Composite(a=ts.Composite()),
        ts.StackedComposite(ts.Composite(a=ts.Composite()), ts.Composite()),
    ],
    ids=["new", "existing", "stacked"],
)
def test_an_update_keeps_all_nested_keys_that_share_a_prefix(spec):
    keys = [("a", "x"), ("a", "b", "c"), ("a", "b", "d"), ("a", "b", "e", "f")]
    spec.update({key: ts.Categorical(2, spec.shape) for key in keys})
    assert list(spec.keys(True, True)) == keys


def test_type_check_follows_nested_keys_and_needs_no_empty_composite():
    spec = ts.Composite(arm={"grip": ts.Binary(1), "lift": ts.Unbounded()}, info={})
    value = {"arm": {"grip": torch.zeros(1), "lift": torch.zeros(1)}}
    spec.type_check(value, [("arm", "lift")])
    with pytest.raises(TypeError, match="int8 for 'grip'"):
        spec.type_check(value, [("arm", "grip")])
    value["arm"]["grip"] = spec["arm", "grip"].zero()
    spec.type_check(value)


@pytest.mark.parametrize("order", [1, -1])
def test_tuple_keys_and_nested_dicts_may_be_mixed_in_masks_and_data(order):
    spec = ts.Composite(a={"x": ts.Categorical(3), "y": ts.Categorical(3)}, data_cls=dict)
    mask = dict([(("a", "x"), [0, 0, 1]), ("a", {"y": [0, 1, 0]})][::order])
    drawn = spec.rand((20,), mask)["a"]
    assert (drawn["x"].tolist(), drawn["y"].tolist()) == ([2] * 20, [1] * 20)
    data = dict([(("a", "x"), 2), ("a", {"y": 1})][::order])
    assert spec.encode(data) == {"a": {"x": 2, "y": 1}}
    with pytest.raises(ts.SpecError, match="'x' is given twice"):
        spec.encode({("a", "x"): 2, "a": {"x": 1}})
