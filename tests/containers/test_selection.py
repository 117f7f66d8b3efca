"""Leaving entries out of a spec, and out of the data that it encodes."""

import pytest
import torch

import tensorspecs as ts

BIT = ts.Binary(1, (2, 1))


def robot():
    entries = {"arm": {"grip": BIT, "lift": BIT}, "pair": ts.Tuple([BIT], (2,)), "done": BIT}
    return ts.Composite(entries, shape=(2,), names=["env"], data_cls=dict).lock_()


def test_select_and_exclude_give_independent_copies_in_the_specs_order():
    spec = robot()
    chosen = spec.select("done", ("arm", "lift"))
    assert list(chosen.keys(True, True)) == [("arm", "lift"), "done"]
    assert (chosen.names, chosen.data_cls) == (["env"], dict)
    assert chosen == spec.exclude("pair", ("arm", "grip"))
    assert spec.select("arm", ("arm", "lift"))["arm"] == spec["arm"]
    assert list(spec.exclude("arm", ("arm", "lift"), "arm")) == ["pair", "done"]
    assert spec.select().is_empty()
    chosen["arm", "turn"] = BIT
    assert spec == robot()


@pytest.mark.parametrize("key", ["leg", ("arm", "leg"), ("done", "x"), ("pair", "0")])
def test_a_key_that_cannot_be_chosen_is_an_error(key):
    for choose in (robot().select, robot().exclude):
        with pytest.raises(KeyError):
            choose(key)


def test_a_stack_leaves_entries_out_of_every_member():
    team = torch.stack([ts.Composite(a=BIT, b=BIT), ts.Composite(a=BIT, c=BIT)])
    assert [list(member) for member in team.select("a").unbind(0)] == [["a"], ["a"]]
    assert [list(member) for member in team.exclude("c").unbind(0)] == [["a", "b"], ["a"]]
    rows = [{"a": [0, 1], "b": [1, 1], "x": 0}, {"a": [1, 0], "c": [0, 0], "x": 0}]
    assert team.is_in(team.encode(rows, extra="drop"))


def test_extra_entries_are_dropped_at_any_depth_only_on_request():
    spec = ts.Composite(pair=ts.Tuple([ts.Composite(a=ts.Categorical(3))]), unknown=None)
    data = {"pair": ({"a": 2, "note": "x"},), "unknown": 1, "more": {"b": 1}}
    assert spec.to_numpy(spec.encode(data, extra="drop")) == {"pair": ({"a": 2},)}
    with pytest.raises(KeyError, match="note"):
        spec.encode({"pair": data["pair"]})
    with pytest.raises(KeyError, match="unknown"):
        spec.encode(data)
    with pytest.raises(ValueError, match="'error' or 'drop'"):
        spec.encode(data, extra="keep")
