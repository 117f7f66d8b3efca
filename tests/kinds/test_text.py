"""Strings of bounded length."""

import numpy as np
import pytest
import torch

import tensorspecs as ts

SPEC = ts.Text(3, min_length=2, charset="ba")


def test_samples_cover_all_lengths_and_characters():
    listed = SPEC.to_numpy(SPEC.enumerate())
    assert len(listed) == SPEC.cardinality() == 12
    assert set(SPEC.to_numpy(SPEC.rand(200))) == set(listed)


def test_a_generator_reproduces_samples():
    first, second = (SPEC.rand(9, generator=torch.Generator().manual_seed(1)) for _ in range(2))
    assert SPEC.to_numpy(first) == SPEC.to_numpy(second)


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        ("a", "is shorter than 2"),
        ("abab", "is longer than 3"),
        ("ax", "has a character outside the charset"),
        (b"ab", "is not a string"),
    ],
)
def test_each_fault_has_its_reason(value, reason):
    assert [violation.reason for violation in SPEC.check(value).violations] == [reason]


def test_rows_of_a_batch_are_judged_and_projected_one_by_one():
    batch = SPEC.encode(np.array([["ab", ""], ["axa", "aaaa"]]), batch_dims=2)
    assert SPEC.valid(batch).tolist() == [[True, False], [False, False]]
    assert SPEC.to_numpy(SPEC.project(batch)) == (("ab", "bb"), ("aba", "aaa"))


def test_strings_travel_in_a_tensordict():
    spec = ts.Composite(order=SPEC, move=ts.Categorical(2))
    batch = spec.encode({"order": ("ab", "ba", "aa"), "move": [0, 1, 0]}, batch_dims=1)
    assert spec.to_numpy(batch[1:])["order"] == ("ba", "aa")
    assert spec.is_in(batch[0])
    assert spec.to_numpy(batch[0])["order"] == "ab"


@pytest.mark.parametrize(
    ("data", "batch_dims"), [(1, 0), (1, 1), ("ab", 1), ({"ab": 1}, 1), ([["ab"], []], 2)]
)
def test_only_regular_batches_of_strings_are_encoded(data, batch_dims):
    with pytest.raises(ts.SpecError, match="expected"):
        SPEC.encode(data, batch_dims=batch_dims)


def test_impossible_texts_are_refused():
    with pytest.raises(ts.SpecError, match="no length"):
        ts.Text(1, min_length=2)
    with pytest.raises(ts.SpecError, match="charset is empty"):
        ts.Text(1, charset="")
    with pytest.raises(TypeError, match="charset"):
        ts.Text(1, charset=["ab"])
