"""A tag, and a value of the branch that it names."""

import numpy as np
import pytest
import torch

import tensorspecs as ts

SPEC = ts.OneOf([ts.Categorical(2, start=1), ts.Bounded(1, 2, (2,))])


def test_each_row_draws_its_branch_and_the_others_are_zero():
    batch = SPEC.rand(200)
    assert 70 < batch["index"].sum() < 130
    assert torch.equal(batch["0"] > 0, batch["index"] == 0)
    assert torch.equal(batch["1"].all(-1), batch["index"] == 1)


def test_only_the_chosen_branch_is_checked_and_projected():
    value = {"index": torch.tensor([0, 1]), "0": torch.tensor([1, 9]), "1": torch.full((2, 2), 9.0)}
    assert SPEC.valid(value).tolist() == [True, False]
    SPEC.project(value)
    assert (value["0"].tolist(), value["1"].tolist()) == ([1, 9], [[9, 9], [2, 2]])


def test_a_forbidden_branch_may_allow_nothing():
    mask = {"index": [[1, 0], [0, 1]], "0": [[0, 1], [0, 0]]}
    batch = SPEC.rand(mask=mask)
    assert (batch["index"].tolist(), batch["0"].tolist()) == ([0, 1], [2, 0])
    assert SPEC.is_in(batch, mask)
    with pytest.raises(ts.SpecError, match=r"^index: mask row allows nothing"):
        SPEC.rand(mask={"index": [0, 0]})


def test_numpy_values_are_pairs():
    index, value = SPEC.to_numpy(SPEC.encode((1, [1, 2])))
    assert (type(index), index, value.tolist()) == (np.int64, 1, [1, 2])


@pytest.mark.parametrize("index", [-1, 2])
def test_an_index_without_a_branch_is_not_translated(index):
    with pytest.raises(ts.SpecError, match=f"no branch {index} among 2"):
        SPEC.encode((index, 1))
    with pytest.raises(ts.SpecError, match=f"no branch {index} among 2"):
        SPEC.to_numpy(SPEC.zero().set("index", torch.tensor(index)))


def test_an_error_in_a_branch_names_it():
    with pytest.raises(ts.SpecError, match=r"^1: data of shape \(3,\)"):
        SPEC.encode((1, [1, 2, 3]))


def test_values_are_those_of_one_branch_after_another():
    spec = ts.OneOf([ts.Categorical(2), ts.Categorical(1, start=7)])
    assert spec.to_numpy(spec.enumerate()) == ((0, 0), (0, 1), (1, 7))
    assert spec.cardinality() == 3


def test_it_needs_a_branch():
    with pytest.raises(ts.SpecError, match="at least one branch"):
        ts.OneOf([])
