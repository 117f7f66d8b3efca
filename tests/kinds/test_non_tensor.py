"""NonTensor."""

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
