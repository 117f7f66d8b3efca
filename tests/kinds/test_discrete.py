"""The categorical and one-hot kinds."""

import pickle

import numpy as np
import pytest
import torch
from hypothesis import given

import tensorspecs as ts
from tensorspecs.testing import specs


@given(specs(["Categorical", "OneHot", "MultiCategorical", "MultiOneHot"]))
def test_conversion_keeps_members_masks_and_start(spec):
    value = spec.rand((3,))
    if isinstance(spec, ts.OneHot):
        assert spec.to_categorical_spec().is_in(spec.to_categorical(value))
        assert spec.to_categorical_spec().to_one_hot_spec().to(spec.dtype) == spec
    elif not isinstance(codes := spec.to_one_hot_spec(), ts.Stacked):
        assert codes.is_in(spec.to_one_hot(value))
        assert codes.to_categorical(spec.to_one_hot(value)).tolist() == value.long().tolist()
        assert codes.to_categorical_spec().to(spec.dtype) == spec


def test_start_is_respected_everywhere():
    spec = ts.Categorical(3, start=10, mask=[1, 0, 1])
    assert spec.enumerate().tolist() == [10, 11, 12]
    assert spec.enumerate(use_mask=True).tolist() == [10, 12]
    assert spec.project(torch.tensor([0, 11.2, 99, torch.nan])).tolist() == [10, 12, 12, 10]
    assert spec.index(torch.tensor(12), torch.tensor([0.1, 0.2, 0.5])).tolist() == [0.5]
    assert spec.to_one_hot_spec().encode(12).tolist() == [False, False, True]


def test_an_unknown_n_comes_from_a_provisional_one_or_a_mask():
    spec = ts.Categorical(-1)
    assert spec.is_in(torch.tensor(10**9))
    with pytest.raises(RuntimeError, match="set_provisional_n"):
        spec.rand()
    assert spec.rand(mask=[0, 0, 1]) == spec.project(torch.tensor(7), [0, 0, 1]) == 2
    assert not spec.is_in(torch.tensor(3), [0, 0, 1])
    spec.set_provisional_n(2)
    assert (spec.n, spec.space.n, set(spec.expand(99).rand().tolist())) == (2, -1, {0, 1})


@pytest.mark.parametrize(
    "spec", [ts.Categorical(0), ts.OneHot(0), ts.MultiCategorical([2, 0]), ts.MultiOneHot([2, 0])]
)
def test_no_categories_build_but_have_no_member(spec):
    assert spec.cardinality() == len(spec.enumerate()) == 0
    assert not spec.is_in(spec.zero())
    for call in (spec.rand, lambda: spec.project(spec.zero())):
        with pytest.raises(ts.SpecError, match="no categories"):
            call()


@pytest.mark.parametrize(
    "build",
    [
        lambda: ts.Categorical(-2),
        lambda: ts.Categorical(3, dtype=torch.bool),
        lambda: ts.Categorical(3, (2,), mask=torch.ones(4, 3).bool()),
        lambda: ts.Categorical(2, start=2**63 - 1),
        lambda: ts.MultiCategorical([2, -1]),
        lambda: ts.MultiCategorical([2, 2.5]),
        lambda: ts.MultiCategorical([2, 3], (3,)),
        lambda: ts.MultiCategorical([[2, 3], [3, 2]], mask=[1] * 5),
        lambda: ts.MultiOneHot([2, 3], start=[1, 2, 3]),
        lambda: ts.OneHot(3, (3, 2)),
        lambda: ts.Binary(3, (2,)),
    ],
)
def test_an_impossible_spec_is_refused(build):
    with pytest.raises(ts.SpecError):
        build()


def test_a_register_belongs_to_one_spec_and_is_saved():
    spec, other = (ts.MultiOneHot([2, 2], use_register=True) for _ in range(2))
    code = spec.encode(["left", "fast"])
    assert other.encode(["right", "slow"]).equal(code)
    spec.encode(["right", "fast"])
    with pytest.raises(AssertionError, match="no code is left for 'up'"):
        spec.encode(["up", "slow"])
    assert spec.space[1].register == {"fast": 0}
    assert pickle.loads(pickle.dumps(spec)).to_numpy(code).tolist() == ["left", "fast"]


def test_index_picks_each_rows_own_columns():
    table = torch.arange(10).view(2, 5)
    moves, multi = torch.tensor([[1, 0], [0, 2]]), ts.MultiCategorical([2, 3])
    assert multi.index(moves, table).tolist() == [[1, 2], [5, 9]]
    assert multi.to_one_hot_spec().index(multi.to_one_hot(moves), table).tolist() == [
        [1, 2],
        [5, 9],
    ]
    assert ts.OneHot(5).index(ts.OneHot(5).encode([4, 0]), table).tolist() == [[4], [5]]


def test_a_scalar_nvec_has_no_dim():
    spec = ts.MultiCategorical(5)
    assert (spec.shape, spec.rand().shape, ts.MultiCategorical([5]).rand().shape) == ((), (), (1,))
    assert spec.expand(3)[0] == spec


def test_a_binary_lists_every_vector():
    assert ts.Binary(2).enumerate().tolist() == [[0, 0], [0, 1], [1, 0], [1, 1]]


def test_types_are_those_of_torchrl_and_gymnasium():
    assert all(
        isinstance(spec, ts.Categorical) for spec in (ts.Binary(2), ts.MultiCategorical([2]))
    )
    assert type(ts.Categorical(3).to_numpy(torch.tensor(1))) is np.int64
    assert [box.n for box in ts.MultiCategorical([2, 3]).space] == [2, 3]


def test_a_mask_cannot_bring_more_categories_than_the_dtype_holds():
    spec = ts.Categorical(-1, dtype=torch.int8)
    for call in (spec.update_mask, lambda mask: spec.rand(mask=mask)):
        with pytest.raises(ts.SpecError, match="do not fit int8"):
            call([1] * 300)


def test_the_rows_of_a_nested_tensor_are_masked_and_projected():
    value = torch.nested.nested_tensor([torch.tensor([1, 1]), torch.tensor([2])])
    assert not ts.Categorical(3).is_in(value, [1, 1, 0])
    assert [row.tolist() for row in ts.Categorical(3).project(value, [1, 1, 0])] == [[1, 1], [1]]


def test_rows_with_their_own_nvec_are_counted_together():
    spec = ts.MultiCategorical([[2, 3], [4, 5]]).expand(3, 2, 2)
    assert spec.cardinality() == len(spec.enumerate().unique(dim=0)) == 120
    assert spec.is_in(spec.enumerate())


def test_categories_are_discrete_in_any_dtype():
    assert {kind(2, dtype=torch.float32).domain for kind in (ts.OneHot, ts.Categorical)} == {
        "discrete"
    }


@pytest.mark.parametrize("shape", [(), (2,)])
def test_a_mask_of_no_categories_allows_nothing(shape):
    with pytest.raises(ts.SpecError, match="allows nothing"):
        ts.OneHot(0, mask=torch.zeros(0, dtype=torch.bool)).rand(shape)


def test_the_registers_of_copies_grow_apart():
    spec = ts.OneHot(3, use_register=True)
    spec.encode("a")
    twin = spec.clone()
    codes = [spec.encode("b"), twin.encode("c"), twin.encode("b"), spec.encode("c")]
    assert [int(code.nonzero()) for code in codes] == [1, 1, 2, 2]
    assert (spec.registered, twin.registered) == ((("a", "b", "c"),), (("a", "c", "b"),))


def test_a_refused_value_leaves_the_register_as_it_was():
    spec = ts.OneHot(2, use_register=True)
    spec.encode("a")
    with pytest.raises(ts.SpecError, match="no code is left for 'c'"):
        spec.encode(["b", "c"])
    assert spec.encode("d").tolist() == [False, True]


@pytest.mark.parametrize("spec", [ts.Categorical(5), ts.MultiOneHot([2, 3])])
@pytest.mark.parametrize("stored", [None, [1, 1, 1, 1, 0]])
def test_an_expanded_mask_row_gives_independent_rows(spec, stored):
    spec, mask = spec.clone(), torch.tensor([1, 1, 0, 1, 1]).bool().expand(300, 5)
    spec.update_mask(stored)
    sample = spec.rand(mask=mask)
    assert sample.shape == (300, *spec.shape)
    assert spec.valid(sample, mask.clone()).all()
    assert len(sample.unique(dim=0)) == len(spec.rand(mask=mask.clone()).unique(dim=0))
    assert torch.equal(
        spec.project(spec.zero((300,)), mask), spec.project(spec.zero((300,)), mask.clone())
    )


@pytest.mark.parametrize(
    ("spec", "index"),
    [
        (ts.Categorical(4), -1),
        (ts.Categorical(4), 4),
        (ts.Categorical(4), 1.5),
        (ts.Categorical(4, start=1), 0),
        (ts.MultiCategorical([2, 2]), [2, 0]),
        (ts.MultiCategorical([2, 2]), [1]),
        (ts.OneHot(4), [0, 1]),
    ],
)
def test_an_index_that_is_no_category_chooses_nothing(spec, index):
    with pytest.raises(ts.SpecError):
        spec.index(torch.tensor(index), torch.arange(4))


def test_a_table_that_is_too_short_is_not_wrapped_around():
    with pytest.raises(RuntimeError, match="out of bounds"):
        ts.Categorical(4).index(torch.tensor(3), torch.arange(3))


def test_conversions_refuse_a_last_dim_of_another_size():
    for convert in (ts.OneHot(3).to_numpy, ts.MultiOneHot([1, 2]).to_categorical):
        with pytest.raises(ts.SpecError, match="last dim .* has size 3"):
            convert(torch.tensor([0, 0, 0, 1]))
    with pytest.raises(ts.SpecError, match="last dim .* has size 2"):
        ts.MultiCategorical([2, 3]).to_one_hot(torch.tensor([1]))


@pytest.mark.parametrize("raw", [[2.5, 2**53 + 1], ["a\0", "a"], [1, "1"]])
def test_a_register_gives_back_exactly_what_it_was_given(raw):
    spec = ts.OneHot(2, use_register=True)
    assert spec.to_numpy(spec.encode(raw, batch_dims=1)).tolist() == raw


@pytest.mark.parametrize("spec", [ts.OneHot(600), ts.MultiOneHot([200, 400])])
def test_each_row_of_a_large_batch_of_one_hots_is_judged(spec):
    x = spec.rand((500,))
    x[3], x[7, :2] = False, True
    assert (~spec.valid(x)).nonzero().flatten().tolist() == [3, 7]
