import copy
import io
import json
import math
import pickle

import jsonschema
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from kinds import named_before

import tensorspecs as ts
from tensorspecs.core import registry
from tensorspecs.testing import check_laws

JOINTS, UNITS = ("pan", "lift", "grip"), ("rad", "rad", "mm")


def arm():
    return ts.Bounded(0, [3, 3, 40], labels=list(JOINTS), units=list(UNITS))


def everywhere(texts, shape):
    return np.broadcast_to(np.array(texts, dtype=object), tuple(shape))


@pytest.mark.parametrize(
    "spec",
    [
        arm(),
        arm().expand(2, 3).unsqueeze(-1),
        arm()[1],
        ts.Unbounded((2, 3), dtype=torch.int32, labels=np.array(JOINTS), units="m"),
        ts.Unbounded((-1, 3), labels=JOINTS),
        torch.stack([arm(), arm()[[2, 1, 0]]]),
        ts.Composite(one=arm(), many=ts.Sequence(arm(), max_len=2)),
    ],
)
def test_labelled_specs_obey_the_laws_and_the_schema(spec):
    check_laws(spec)
    text = ts.to_json(spec)
    assert ts.from_json(text) == spec
    assert ts.to_json(ts.from_json(text)) == text
    jsonschema.validate(json.loads(text), ts.json_schema())
    file = io.BytesIO()
    torch.save(spec, file)
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=True) == spec


OPERATIONS = [
    lambda x: x.flatten(),
    lambda x: x.reshape(*x.shape[::-1]),
    lambda x: x.unflatten(-1, (2, -1)),
    lambda x: x.unsqueeze(-1),
    lambda x: x.squeeze(),
    lambda x: x.expand(2, *x.shape),
    lambda x: x.expand(*x.shape[:-1], 3),
    lambda x: x[0],
    lambda x: x[..., -1],
    lambda x: x[..., 1::2],
    lambda x: x[..., :1],
    lambda x: x[..., [1, 0, 1]],
    lambda x: x[torch.tensor([0, 1]), torch.tensor([1, 0])],
    lambda x: x[..., torch.arange(x.shape[-1]) % 3 == 0],
    lambda x: x.unbind(-1)[1],
    lambda x: torch.stack([x, x], -1),
    lambda x: torch.index_select(x, -1, torch.tensor([1, 0])),
]


@settings(max_examples=300)
@given(st.lists(st.sampled_from(OPERATIONS), max_size=5))
def test_each_label_follows_its_element(operations):
    names = np.array(list("abcdef"), dtype=object)
    spec, places = ts.Unbounded((2, 6), labels=names), torch.arange(6).expand(2, 6)
    for operation in operations:
        try:
            places = operation(places)
        except (RuntimeError, IndexError, TypeError):
            continue
        spec = operation(spec)
        if not places.numel():
            return
        assert spec.shape == places.shape
        assert (everywhere(spec.labels, spec.shape) == names[places.numpy()]).all()
    assert ts.from_json(ts.to_json(spec)) == spec == pickle.loads(pickle.dumps(spec))


def test_labels_take_their_simplest_form():
    assert arm().expand(2, 3).flatten().unflatten(0, (2, 3)).labels == JOINTS
    assert arm()[::-1].units == UNITS[::-1]
    assert (arm()[2].labels, arm()[2:].labels, arm()[:0].labels) == ("grip", ("grip",), None)
    assert arm()[2:].expand(10**12).labels == "grip"
    assert arm().to(torch.int8).half().to("cuda:3").labels == JOINTS
    assert ts.Bounded(0, 1, labels=JOINTS).shape == (3,)
    assert ts.from_dict({"kind": "bounded", "low": 0, "high": 1, "labels": JOINTS}).shape == (3,)


def test_equality_is_by_element():
    assert ts.Unbounded(2, units="m") == ts.Unbounded(2, units=["m", "m"])
    assert ts.Unbounded(2, units="m") != ts.Unbounded(2, units=["m", "s"])
    assert ts.Unbounded(2, units="m") != ts.Unbounded(2)
    assert ts.Unbounded(2, labels=["a", "b"]) != ts.Unbounded(3, labels=JOINTS)
    assert isinstance(torch.stack([arm(), arm()]), ts.Bounded)
    assert torch.stack([arm()[0], arm()[1]])[1].labels == "lift"


@pytest.mark.parametrize(
    ("shape", "labels", "error", "message"),
    [
        (3, ["a", "b"], ts.SpecError, "there are 2 labels"),
        (3, ["a"], ts.SpecError, "there are 1 labels"),
        ((), ["a"], ts.SpecError, "a single string"),
        ((3, -1), ["a", "b"], ts.SpecError, "there are 2 labels"),
        ((2, 2), [["a", "b"], ["c"]], ts.SpecError, "differ in length"),
        ((2, 2), [["a"], ["b"], ["c"]], ts.SpecError, "does not broadcast"),
        (2, ["a", False], TypeError, "got False"),
        (2, {"a", "b"}, TypeError, "list of strings"),
        (2, [[["a"] * 10**3] * 10**3] * 10**3, ts.SpecError, "limit"),
    ],
)
def test_labels_that_do_not_fit_are_refused(shape, labels, error, message):
    with pytest.raises(error, match=message):
        ts.Unbounded(shape, labels=labels)


def test_operations_that_labels_cannot_follow_are_refused():
    spec = ts.Unbounded(3, labels=JOINTS)
    with pytest.raises(ts.SpecError, match="dynamic"):
        spec.make_neg_dim(0)
    with pytest.raises(ts.SpecError, match="limit"):
        spec.expand(10**12, 3).flatten()
    with pytest.raises(ts.LoadError, match="labels"):
        ts.from_dict({"kind": "Unbounded", "shape": [2], "labels": ["x", False]})


def test_edits_are_checked_at_the_next_use():
    spec = ts.Unbounded(3, labels=JOINTS)
    before = spec.clone()
    spec.labels = ["x", "y"]
    with pytest.raises(ts.SpecError, match="there are 2 labels"):
        spec.rand()
    spec.shape = (2,)
    assert spec == ts.Unbounded(2, labels=("x", "y"))
    spec.labels = None
    assert spec == ts.Unbounded(2)
    assert before.labels == JOINTS


def test_reports_name_the_element():
    spec = ts.Composite(seen=ts.Sequence(arm(), max_len=2), pair=torch.stack([arm(), arm()[::-1]]))
    value = spec.zero((4,))
    value["seen", "length"][1] = 1
    value["seen", "items"][1, :, 2] = 95
    value["pair"][3, 1, 2] = math.nan
    seen, pair = spec.check(value).violations
    assert str(seen).startswith("seen.items[1, 0, 2] (grip) = 95.0 mm is above")
    assert (pair.index, pair.label, pair.unit) == ((3, 1, 2), "pan", "rad")
    (wrong_shape,) = arm().check(torch.zeros(2)).violations
    assert wrong_shape.label is None


def test_reports_of_datasets_name_the_element(tmp_path):
    rows = np.zeros((9, 3), "f4")
    rows[8, 1] = -1
    np.save(tmp_path / "x.npy", rows)
    (violation,) = ts.check_dataset(tmp_path / "x.npy", arm()).violations
    assert (violation.row, violation.label) == (8, "lift")


def test_labels_print_as_text():
    spec = ts.Bounded(0, 1, labels=["{}\x1b[2J\n"], units="\x07{0}")
    texts = repr(spec), str(spec.check(torch.tensor([2.0]))), str(ts.diff(spec, arm()[:1]))
    for text in texts:
        assert r"{}\x1b[2J\n" in text
        assert "\x1b" not in text
        assert "\x07" not in text


def test_attributes_of_these_names_in_old_pickles_come_back_whole():
    old = pickle.loads((named_before.DATA / "named_before.pkl").read_bytes())
    for specs in (old, copy.deepcopy(old), pickle.loads(pickle.dumps(old))):
        plain = specs["plain"][:2].double()
        assert (plain.own_labels, plain.own_units) == (["cat", "dog"], {"length": "m"})
        assert plain.labels is plain.units is None
        assert specs["early"].own_labels == ["cat", "dog"]
        assert (specs["gauge"][0].units, specs["gauge"][0].labels) == ("mV", 7)
        assert specs["mixed"].units == 0.5


def test_a_subclass_with_fields_of_these_names_is_stored_as_before(monkeypatch):
    monkeypatch.setitem(registry.KINDS, "Gauge", named_before.Gauge)
    monkeypatch.setitem(registry.NAMES, named_before.Gauge, "Gauge")
    gauge = ts.load(named_before.DATA / "gauge.json")
    assert (gauge.sensor, gauge.units, gauge.labels) == (2, "mV", 7)
    assert ts.to_dict(gauge) == json.loads((named_before.DATA / "gauge.json").read_text())


@pytest.mark.parametrize("name", ["labels", "units"])
def test_an_attribute_that_would_hide_the_field_is_refused(name):
    spec = arm()
    for value in ({0: "cat"}, ["pan", None, "grip"], 7):
        with pytest.raises(TypeError, match=name):
            setattr(spec, name, value)
    assert spec == arm()
    mixin = type("Mixin", (), {name: property(lambda self: "mine")})
    for bases, body in [((ts.Bounded,), {name: ["x"]}), ((ts.Unbounded, mixin), {})]:
        with pytest.raises(TypeError, match=f"would hide the spec's {name}"):
            type("Mine", bases, body)
    with pytest.raises(TypeError, match="pass it to super"):
        setattr(object.__new__(ts.Bounded), name, "x")
