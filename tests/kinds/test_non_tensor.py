"""NonTensor."""

import threading

import numpy as np
import pytest
from tensordict import NonTensorStack

import tensorspecs as ts


def test_payloads_that_differ_survive_to_numpy_and_encode():
    spec = ts.NonTensor((2,))
    assert spec.encode(spec.to_numpy(NonTensorStack("a", "b"))).tolist() == ["a", "b"]


def test_one_payload_stands_for_the_whole_shape():
    spec = ts.NonTensor((2,))
    assert spec.to_numpy(spec.encode(["a", "b"])) == ["a", "b"]


def test_a_string_is_no_batch():
    with pytest.raises(ts.SpecError, match="one string"):
        ts.NonTensor(()).encode("abc", batch_dims=1)


def test_example_data_is_shared_with_nothing():
    given = {"history": [], "map": np.zeros(2)}
    spec = ts.NonTensor((), example_data=given)
    clone, expanded = spec.clone(), spec.expand(2)
    for data in (given, spec.zero().data, spec.rand().data, spec.clone().example_data):
        data["history"].append(1)
        data["map"][0] = 1
    for data in (spec.example_data, clone.example_data, expanded.example_data, spec.zero().data):
        assert (data["history"], data["map"].tolist()) == ([], [0, 0])


def test_the_rows_of_a_sample_have_separate_payloads():
    sample = ts.NonTensor((1,), example_data=[]).zero((2,))
    sample[0].data.append(1)
    assert sample[1].data == []


@pytest.mark.parametrize("data", [object(), threading.Lock()], ids=["unequal", "uncopyable"])
def test_an_object_without_an_equal_copy_is_passed_on(data):
    spec = ts.NonTensor((), example_data={"handle": data})
    assert spec.clone() == spec
    assert spec.zero().data["handle"] is data


def test_a_negative_number_of_samples_is_refused():
    with pytest.raises(ts.SpecError, match="cannot be negative"):
        ts.NonTensor().rand((-1,))
