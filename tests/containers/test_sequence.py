"""A varying number of items, padded."""

import numpy as np
import pytest
import torch

import tensorspecs as ts

SPEC = ts.Sequence(ts.Categorical(3, start=1), max_len=3)


def dense(items, length):
    return {"items": torch.tensor(items), "length": torch.tensor(length)}


def test_every_length_is_sampled_and_padding_is_zero():
    batch = SPEC.rand(400)
    assert (batch["length"].bincount() > 70).tolist() == [True] * 4
    assert torch.equal((batch["items"] > 0).sum(-1), batch["length"])


def test_padding_may_hold_anything_and_have_any_width():
    assert SPEC.is_in(dense([1, 99, -5, 0, 0], 1))
    assert SPEC.is_in(dense([2], 1))
    assert str(SPEC.check(dense([1, 99, 0], 2))).startswith("items[1] = 99 is above 3")


@pytest.mark.parametrize("value", [dense([1], -1), dense([1], 2), dense([1] * 5, 4)])
def test_a_length_must_suit_both_the_slots_and_the_limit(value):
    assert [violation.key for violation in SPEC.check(value).violations] == [("length",)]


def test_a_wrong_dtype_does_not_hide_wrong_values():
    report = SPEC.check(dense([9.0, 9.0], 1) | {"extra": 0}, strict=True)
    reasons = [violation.reason for violation in report.violations]
    assert reasons[:2] == ["has dtype float32, not int64", "is above 3"]
    assert report.violations[1].count == 1


def test_entries_of_unlike_widths_are_no_member():
    spec = ts.Sequence(ts.Composite(a=ts.Categorical(2), b=ts.Categorical(2)))
    items = {"a": torch.tensor([0, 0]), "b": torch.tensor([5, 5, 5])}
    assert not spec.is_in({"items": items, "length": torch.tensor(1)})


def test_projection_mends_items_and_length_but_leaves_padding():
    value = SPEC.project(dense([[9, 9, 9], [0, 0, 0]], [1, 7]))
    assert value["items"].tolist() == [[3, 9, 9], [1, 1, 1]]
    assert value["length"].tolist() == [1, 3]


def test_a_mask_need_allow_nothing_in_the_padding():
    mask = {"items": torch.tensor([[0, 1, 0], [0, 0, 0], [0, 0, 0]])}
    assert SPEC.project(dense([1, 0, 0], 1), mask)["items"].tolist() == [2, 0, 0]
    assert SPEC.is_in(dense([2, 1, 1], 1), mask)
    assert not SPEC.is_in(dense([2, 1, 1], 2), mask)


def test_a_batch_without_a_limit_is_as_wide_as_its_longest_row():
    spec = ts.Sequence(ts.Sequence(ts.Categorical(9)))
    data = (((1,), (), (2, 3)), (), (tuple(range(9)) * 3,))
    value = spec.encode(data, batch_dims=1)
    assert value["items", "items"].shape == (3, 3, 27)
    assert spec.is_in(value)
    assert spec.to_numpy(value) == data


@pytest.mark.parametrize("count", [0, 2])
def test_stacked_items_are_one_batch(count):
    spec = ts.Sequence(ts.Composite(a=ts.Bounded(0, 1, (3,))), stack=True)
    data = {"a": np.ones((count, 3), np.float32)}
    np.testing.assert_array_equal(spec.to_numpy(spec.encode(data))["a"], data["a"], strict=True)


def test_items_may_be_teams_of_unlike_agents():
    agents = [ts.Composite(a=ts.Bounded(1, 2, (n,))) for n in (1, 2)]
    spec = ts.Sequence(torch.stack(agents), max_len=2)
    team = [{"a": [1]}, {"a": [2, 9]}]
    value = spec.project(spec.encode([(team,), ()], batch_dims=1))
    assert value["items"][..., 1]["a"].tolist() == [[[2, 2], [0, 0]], [[0, 0], [0, 0]]]
    assert spec.is_in(value)
    assert spec.to_numpy(value)[0][0]["a"][1].tolist() == [2, 2]
    sample = spec.rand(20)
    assert torch.equal(sample["items"][..., 0]["a"].count_nonzero((1, 2)), sample["length"])


def test_a_dense_value_is_encoded_as_it_is_member_or_not():
    assert SPEC.encode(dense([9, 0], 1))["items"].tolist() == [9, 0]
    assert SPEC.to("meta").encode(dense([1, 0], 1))["items"].is_meta


def test_ignore_device_leaves_the_data_on_the_host():
    assert SPEC.to("cuda:7").encode((1, 2), ignore_device=True)["items"].tolist() == [1, 2, 0]


@pytest.mark.parametrize(
    ("data", "text"),
    [((1,) * 4, "room for 3"), (1, "tuple of items"), ({1}, "tuple of items"), ((1.5,), "1.5")],
)
def test_data_that_would_change_is_refused(data, text):
    with pytest.raises(ts.SpecError, match=text):
        SPEC.encode(data)


@pytest.mark.parametrize("length", [-1, 3])
def test_a_length_beyond_the_slots_is_not_decoded(length):
    with pytest.raises(ts.SpecError, match=f"length is {length}, but items has 2 slots"):
        SPEC.to_numpy(dense([1, 2], length))


def test_values_are_listed_by_length():
    spec = ts.Sequence(ts.Categorical(2), max_len=2)
    assert spec.to_numpy(spec.enumerate()) == ((), (0,), (1,), (0, 0), (0, 1), (1, 0), (1, 1))
    assert spec.cardinality() == 7
    assert ts.Sequence(ts.Categorical(2)).cardinality() == float("inf")


def test_impossible_sequences_are_refused():
    with pytest.raises(ts.SpecError, match="max_len"):
        ts.Sequence(ts.Binary(1), max_len=-1)
    with pytest.raises(ts.SpecError, match="fixed shapes"):
        ts.Sequence(ts.Unbounded((-1,)))


def test_a_batch_of_tensors_is_not_padded_as_if_it_were_one_item():
    with pytest.raises(ts.SpecError, match=r"one item of shape \(\), got \(2,\)"):
        SPEC.encode([torch.tensor([1, 2]), torch.tensor([3])])
    with pytest.raises(ts.SpecError, match=r"0: expected one item of shape \(\), got \(2,\)"):
        ts.OneOf([SPEC.item]).encode((0, torch.tensor([1, 2])))


def test_a_dict_in_the_form_of_a_sample_is_encoded_as_a_sample():
    encoded = SPEC.encode(dense([[1, 2, 0], [3, 0, 0]], [2, 1]))
    assert type(encoded) is type(SPEC.rand())
    assert encoded.shape == (2,)
    assert SPEC.to_numpy(encoded) == ((1, 2), (3,))


@pytest.mark.parametrize("form", [np.array, list])
def test_arrays_and_lists_are_projected_as_tensors_are(form):
    projected = SPEC.project({"items": form([9, 0, 9, 9]), "length": 2})
    assert projected["items"].tolist() == [3, 1, 9, 9]


ENTITY = ts.Composite(
    at=ts.Unbounded(2),
    more=ts.Tuple([ts.OneHot(3), ts.Unbounded((), dtype=torch.uint16), ts.Text(2)]),
)


@pytest.mark.parametrize("max_len", [None, 4])
@pytest.mark.parametrize("stack", [False, True])
@pytest.mark.parametrize("item", [ts.Categorical(5), ENTITY, ts.Sequence(ts.Unbounded(1), 2)])
def test_a_batch_is_encoded_as_its_items_are(item, stack, max_len):
    spec = ts.Sequence(item, max_len, stack)
    value = {"items": item.rand((4, 3)), "length": torch.tensor([2, 0, 3, 1])}
    found = spec.encode(spec.to_numpy(value), batch_dims=1)
    assert found["length"].tolist() == [2, 0, 3, 1]
    assert found["items"].shape[:2] == (4, max_len or 3)
    for row, slot in [(0, 0), (0, 1), (2, 2), (3, 0)]:
        items = [item.to_numpy(x["items"][row][slot]) for x in (found, value)]
        np.testing.assert_equal(*items)


def test_rows_of_unlike_dtypes_lose_no_digit_and_uneven_entries_are_refused():
    spec = ts.Sequence(ts.Unbounded((), dtype=torch.int64), stack=True)
    found = spec.encode((np.array([2**62 + 1]), np.array([1.0, 2.0])), batch_dims=1)
    assert found["items"].tolist() == [[2**62 + 1, 0], [1, 2]]
    spec = ts.Sequence(ts.Composite(a=spec.item, b=spec.item), 3, stack=True)
    with pytest.raises(ts.SpecError, match="different numbers of items"):
        spec.encode({"a": np.ones(1), "b": np.ones(2)})
