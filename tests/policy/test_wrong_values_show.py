"""A diverged network or an impossible category never becomes an ordinary value."""

import math

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad

import tensorspecs as ts

NAN = math.nan


def test_a_nan_stays_in_its_own_element():
    arm, u = ts.Bounded(10, 20, (3,)), torch.tensor([0.0, NAN, 9.0])
    np.testing.assert_equal(ts.from_unit(arm, u).tolist(), [15, NAN, 20])
    np.testing.assert_equal(ts.from_features(arm, u).tolist(), [10, NAN, 10])


FLOATS = [
    ts.Bounded(0, [1, 2]),
    ts.Bounded(3, 3, (2,)),
    ts.Bounded(0, math.inf, (2,), dtype=torch.bfloat16),
    ts.Unbounded((2,)),
    ts.Simplex(2),
    ts.Choice([ts.Bounded(0, 1, (2,)), ts.Bounded(4, 5, (2,))]),
    torch.stack([ts.Bounded(0, 1, ()), ts.Bounded(0, 2, ())]),
]


@pytest.mark.parametrize("spec", FLOATS, ids=repr)
def test_a_nan_shows_in_its_row_of_any_float_kind(spec):
    rows = torch.tensor([[0.5, 0.5], [0.5, NAN]])
    tree = ts.Composite(x=spec)
    results = [ts.from_features(spec, rows), ts.from_features(tree, rows)["x"]]
    results += [ts.from_unit(spec, rows), ts.from_unit(tree, {"x": rows})["x"]]
    for x in results:
        assert x.isnan().any(-1).tolist() == [False, True]


DISCRETE = [
    ts.Categorical(2),
    ts.Categorical(2, dtype=torch.float32),
    ts.OneHot(2, dtype=torch.float32),
    ts.MultiCategorical([1, 1]),
    ts.Binary(2),
    ts.Bounded(0, 9, (2,), dtype=torch.int64),
    ts.Unbounded((2,), dtype=torch.int32),
    ts.Text(2),
    ts.OneOf([ts.Binary(1), ts.Binary(1)]),
]


@pytest.mark.parametrize("spec", DISCRETE, ids=repr)
@pytest.mark.parametrize("features", [[NAN, 0.0], [0.0, NAN]])
def test_a_nan_is_an_error_where_the_value_cannot_hold_it(spec, features):
    with pytest.raises(ts.SpecError, match="NaN"):
        ts.from_features(spec, torch.tensor(features))


def test_a_nan_is_no_integer_in_unit_scaling():
    spec = ts.Composite(count=ts.Bounded(0, 9, (2,), dtype=torch.int64))
    with pytest.raises(ts.SpecError, match=r"count: the input \[1\] is NaN"):
        ts.from_unit(spec, {"count": torch.tensor([0.0, NAN])})
    for bad in (NAN, 2.5):
        with pytest.raises(ts.SpecError, match="no integer"):
            ts.to_unit(spec, {"count": torch.tensor([0.0, bad])})
    assert ts.to_unit(spec, {"count": torch.tensor([0.0, 9.0])})["count"].tolist() == [-1, 1]


def test_a_nan_in_padding_or_another_branch_is_no_error():
    hybrid = ts.OneOf([ts.Bounded(0, 1, (2,)), ts.Categorical(2)])
    assert ts.from_features(hybrid, torch.tensor([0, NAN, 0]))["0"][0].isnan()
    counts = ts.Sequence(ts.Bounded(0, 8, (), dtype=torch.int64), max_len=2)
    value = {"items": torch.tensor([1.0, NAN]), "length": torch.tensor(1)}
    assert ts.from_unit(counts, value)["items"][0] == 8


@pytest.mark.parametrize("rows", [1, 2000])
@pytest.mark.parametrize("dtype", [torch.int64, torch.int8, torch.float32])
def test_only_the_one_hot_of_an_impossible_category_is_nan(rows, dtype):
    spec = ts.MultiCategorical([2, 3], start=[1, 0], dtype=dtype)
    x = torch.tensor([[2, 3], [0, 1], [1, 2]], dtype=dtype).repeat(rows, 1)
    wanted = [[0, 1, NAN, NAN, NAN], [NAN, NAN, 0, 1, 0], [1, 0, 0, 0, 1]]
    np.testing.assert_equal(ts.to_features(spec, x)[-3:].tolist(), wanted)


def test_the_features_of_an_impossible_branch_are_nan():
    spec = ts.OneOf([ts.Unbounded((1,)), ts.Unbounded((1,))])
    value = spec.zero((2,)).set("index", torch.tensor([1, 2]))
    assert ts.to_features(spec, value).isnan().tolist() == [[False, False], [True, True]]


@pytest.mark.parametrize(
    ("spec", "value"),
    [
        (ts.OneHot(3), [False, False, False]),
        (ts.OneHot(3), [True, False, True]),
        (ts.OneHot(3), [0, 0, 0]),
        (ts.OneHot(3), [0.1, 0.9, NAN]),
        (ts.MultiOneHot([2, 2]), [False, True, False, False]),
        (ts.MultiOneHot([2, 2]), [0.0, 1.0, 0.5, 0.5]),
    ],
)
def test_a_vector_without_a_winner_is_no_category(spec, value):
    x = torch.tensor(value)
    for convert in (spec.to_numpy, spec.to_categorical, lambda x: spec.index(x, x.float())):
        with pytest.raises(ts.SpecError, match="names no category"):
            convert(x)


def test_scores_give_the_category_of_their_winner():
    scores = torch.tensor([0.2, 0.8, -1.0, -3.0, -2.0])
    assert ts.MultiOneHot([2, 3], start=5).to_numpy(scores).tolist() == [6, 5]


def test_frames_of_another_dtype_are_not_scaled():
    camera = ts.Bounded(0, 255, (2, 2), dtype=torch.uint8)
    with pytest.raises(ts.SpecError, match="float32, but the spec is uint8"):
        ts.to_unit(camera, torch.ones(2, 2))
    with pytest.raises(ts.SpecError, match="uint8, but the spec is float32"):
        ts.to_unit(ts.Bounded(0, 1, (2, 2)), camera.rand())


@pytest.mark.parametrize("convert", [ts.TensorSpec.project, ts.to_unit, ts.from_unit])
def test_forward_mode_gradients_pass_through_a_tree(convert):
    spec = ts.Composite({name: ts.Bounded(-2, 2, (2,)) for name in "abcd"}, data_cls=dict)
    slope = {ts.to_unit: 0.5, ts.from_unit: 2}.get(convert, 1)
    call = spec.project if slope == 1 else lambda value: convert(spec, value)
    with forward_ad.dual_level():
        value = {name: forward_ad.make_dual(torch.zeros(2), torch.ones(2)) for name in "abcd"}
        for x in call(value).values():
            assert forward_ad.unpack_dual(x).tangent.tolist() == [slope, slope]


@pytest.mark.parametrize(
    ("spec", "value"),
    [
        (ts.Categorical(3), 7),
        (ts.Categorical(3, start=1), 0),
        (ts.MultiCategorical([2, 3]), [[0, 0], [2, 0]]),
        (ts.Binary(2), [2, 0]),
    ],
)
def test_an_impossible_number_does_not_reach_the_environment_but_the_fallback_does(spec, value):
    value = torch.tensor(value)
    with pytest.raises(ts.SpecError, match="move: element.* is none of the categories"):
        ts.Composite(move=spec).to_numpy({"move": value})
    assert ts.Tuple([spec]).to_numpy({"0": value}, safe=False)[0].tolist() == value.tolist()
    assert (spec.to_numpy(torch.full_like(value, -1)) == -1).all()


@pytest.mark.parametrize("offset", [2**62, 2**63 - 1])
def test_the_highest_of_vast_integers_wins_in_a_leaf_as_in_a_tree(offset):
    leaf = ts.OneHot(3, dtype=torch.uint64)
    scores = torch.from_numpy(np.array([offset, offset + 1, 5], np.uint64))
    tree = ts.Composite(dict.fromkeys("abc", leaf))
    for found in (leaf.project(scores), tree.project(dict.fromkeys("abc", scores))["a"]):
        assert found.tolist() == [0, 1, 0]


def test_results_share_no_memory_with_what_they_were_made_from():
    leaf, x = ts.Unbounded(2), torch.zeros(2)
    tree, items = ts.Composite(a=leaf), ts.Sequence(ts.Unbounded(()), 2)
    results = [
        ts.from_features(leaf, x),
        ts.from_features(tree, x)["a"],
        ts.from_features(ts.Choice([leaf, leaf]), x),
        ts.from_unit(leaf, x.numpy()),
        leaf.encode(x),
        tree.encode({"a": x})["a"],
        items.encode({"items": x, "length": torch.tensor(2)})["items"],
    ]
    x += 1
    assert not torch.stack(results).any()
    assert leaf.encode(x, copy=False) is x
