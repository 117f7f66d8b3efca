"""dm_env's specs and nests survive the trip through a spec."""

import sys
from collections import OrderedDict, namedtuple

import numpy as np
import pytest
import torch
from dm_env import specs as dm
from hypothesis import given

import tensorspecs as ts
from tensorspecs.testing.strategies import TENSOR_KINDS, specs

ARRAYS = [
    (dm.Array((2, 3), np.float64), ts.Unbounded((2, 3), dtype=torch.float64)),
    (dm.Array((), np.bool_), ts.Unbounded((), dtype=torch.bool)),
    (dm.Array((2,), np.uint32), ts.Unbounded((2,), dtype=torch.uint32)),
    (dm.Array((2,), np.uint64), ts.Unbounded((2,), dtype=torch.uint64)),
    (dm.BoundedArray((), np.float32, 0, 1), ts.Bounded(0, 1, ())),
    (dm.BoundedArray((2,), np.float32, -np.inf, np.inf), ts.Bounded(-np.inf, np.inf, (2,))),
    (dm.BoundedArray((3, 2), np.int8, [0, 1], 5), ts.Bounded([0, 1], 5, (3, 2), dtype=torch.int8)),
    (dm.BoundedArray((), np.int32, 0, 2), ts.Bounded(0, 2, (), dtype=torch.int32)),
    (dm.DiscreteArray(3), ts.Categorical(3, dtype=torch.int32)),
    (dm.DiscreteArray(256, np.uint8), ts.Categorical(256, dtype=torch.uint8)),
    (dm.StringArray(()), ts.NonTensor((), example_data="")),
    (dm.StringArray((2,), bytes), ts.NonTensor((2,), example_data=[b"", b""])),
]


def validate(nest, value):
    if isinstance(nest, dm.Array):
        nest.validate(value)
        return
    assert (type(value), len(value)) == (type(nest), len(nest))
    for key in nest if isinstance(nest, dict) else range(len(nest)):
        validate(nest[key], value[key])


@pytest.mark.parametrize(("theirs", "ours"), ARRAYS, ids=lambda x: type(x).__name__)
def test_an_array_spec_and_its_values_come_back_the_same(theirs, ours):
    assert ts.from_dm_env(theirs) == ours
    back = ts.to_dm_env(ours)
    assert (type(back), back) == (type(theirs), theirs)
    theirs.validate(ours.to_numpy(ours.rand()))
    encoded = ours.encode(theirs.generate_value())
    assert ours.is_in(encoded)
    np.testing.assert_equal(theirs.validate(ours.to_numpy(encoded)), theirs.generate_value())


def test_a_nest_keeps_its_keys_and_their_order():
    nest = OrderedDict(z=tuple(theirs for theirs, _ in ARRAYS), shape={"b": dm.DiscreteArray(2)})
    spec = ts.from_dm_env(nest)
    back = ts.to_dm_env(spec)
    assert back == nest
    assert list(back) == ["z", "shape"]
    assert back["shape"]["b"].name == "b"
    value = spec.encode({"z": [array.generate_value() for array in nest["z"]], "shape": {"b": 1}})
    assert spec.is_in(value)
    validate(back, spec.to_numpy(value))
    validate(back, spec.to_numpy(spec.rand()))


def test_lists_and_named_tuples_go_by_position():
    pair = namedtuple("Pair", "move look")
    parts = (dm.DiscreteArray(2), dm.DiscreteArray(3))
    spec = ts.from_dm_env(pair(*parts))
    assert spec == ts.from_dm_env(list(parts))
    assert ts.to_dm_env(spec) == parts
    assert spec.to_numpy(spec.encode(pair(1, 2))) == (1, 2)


@given(specs([*TENSOR_KINDS, "Text", "Stacked"]))
def test_the_widened_form_of_a_spec_accepts_its_samples(spec):
    validate(ts.to_dm_env(spec, widen=True), spec.to_numpy(spec.rand()))


def test_categories_from_a_start_become_their_range():
    assert ts.to_dm_env(ts.Categorical(3, start=10)) == dm.BoundedArray((), np.int64, 10, 12)


def test_conversion_never_touches_the_device():
    nest = {"a": (dm.BoundedArray((2,), np.float32, [0, 1], 2),)}
    spec = ts.from_dm_env(nest, device="cuda:7")
    assert spec["a", "0"].device == torch.device("cuda:7")
    assert ts.to_dm_env(spec) == nest


@pytest.mark.parametrize(
    ("part", "text"),
    [
        (dm.Array((), np.complex64), "no dtype complex64"),
        (dm.Array((), np.complex64), "no dtype complex64; an array must hold real numbers"),
        (3, "expected a dm_env spec"),
        ({1: ()}, "key 1"),
    ],
)
def test_a_nest_without_a_spec_is_refused_by_key(part, text):
    with pytest.raises(TypeError, match=rf"^arm\.0: .*{text}"):
        ts.from_dm_env({"arm": [part]})


@pytest.mark.parametrize(
    ("spec", "text"),
    [
        (ts.Sequence(ts.Binary(1)), "no form for a Sequence"),
        (ts.NonTensor(), "no form for a NonTensor"),
        (ts.Text(3), "widen=True"),
        (ts.Categorical(2, mask=[0, 1]), "widen=True"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_spec_without_a_form_is_refused_by_key(spec, text):
    with pytest.raises(TypeError, match=f"^arm: .*{text}"):
        ts.to_dm_env(ts.Composite(arm=spec))


def test_without_dm_env_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "dm_env.specs", None)
    with pytest.raises(ImportError, match=r"\[dm-env\]"):
        ts.to_dm_env(ts.Binary(2))


def test_the_rule_of_a_subclass_is_not_dropped():
    class Sorted(dm.Array):
        def validate(self, value):
            return np.sort(value)

    with pytest.raises(TypeError, match="a: Sorted overrides validate"):
        ts.from_dm_env({"a": Sorted((2,), np.float32)})
