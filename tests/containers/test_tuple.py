"""Specs by position."""

import numpy as np
import pytest

import tensorspecs as ts

SPEC = ts.Tuple([ts.Categorical(3, start=1), ts.Bounded(-1, 1, (2,))])


def test_a_name_picks_a_member_and_an_index_picks_rows():
    batch = SPEC.expand(4)
    assert batch["1"] == ts.Bounded(-1, 1, (4, 2))
    assert batch[0] == SPEC
    assert SPEC.is_in(batch.rand()[0])


def test_numpy_values_are_tuples_of_the_members_values():
    move, push = SPEC.to_numpy(SPEC.encode((2, [0.5, 1])))
    assert (type(move), move) == (np.int64, 2)
    assert (push.dtype, push.tolist()) == (np.float32, [0.5, 1])


def test_in_a_batch_each_member_holds_all_rows():
    value = SPEC.encode(([1, 2, 7], np.zeros((3, 2))), batch_dims=1)
    assert SPEC.valid(value).tolist() == [True, True, False]


def test_masks_and_violations_go_by_position():
    assert SPEC.rand(9, mask={"0": [0, 0, 1]})["0"].tolist() == [3] * 9
    assert SPEC.check(SPEC.encode((1, [0, 2]))).violations[0].key == ("1",)


@pytest.mark.parametrize("data", [(1,), (1, 2, 3), 1, "12", {1, 2}, np.array(1)], ids=repr)
def test_only_a_tuple_of_the_right_length_is_encoded(data):
    with pytest.raises(ts.SpecError, match="a tuple of 2 items"):
        SPEC.encode(data)


def test_members_must_share_the_batch_dims():
    with pytest.raises(ts.SpecError, match="member 1 has shape"):
        ts.Tuple([ts.Categorical(2, (3,)), ts.Categorical(2)], shape=(3,))


def test_values_are_all_combinations():
    spec = ts.Tuple([ts.Categorical(2), ts.Categorical(2, start=5)])
    first, second = spec.to_numpy(spec.enumerate())
    assert list(zip(first, second, strict=True)) == [(0, 5), (0, 6), (1, 5), (1, 6)]


@pytest.mark.parametrize("count", [2, 3])
def test_a_list_of_observations_is_not_taken_for_columns(count):
    spec, rows = ts.Tuple([ts.Categorical(9), ts.Categorical(9)]), [(1, 2), (3, 4), (5, 6)][:count]
    with pytest.raises(ts.SpecError, match=r"tuple\(zip"):
        spec.encode(rows, batch_dims=1)
    assert spec.encode(tuple(zip(*rows, strict=True)), batch_dims=1)["1"].tolist()[:2] == [2, 4]
