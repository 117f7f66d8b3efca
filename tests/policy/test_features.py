import math

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import assume, given
from hypothesis import strategies as st
from tensordict import TensorDict, tensorclass

import tensorspecs as ts
from tensorspecs.core.errors import SpecError
from tensorspecs.core.leaf import Leaf
from tensorspecs.testing import strategies

SHAPES = st.lists(st.integers(1, 3), max_size=3).map(tuple)


@st.composite
def multi_discrete(draw):
    shape = draw(SHAPES.filter(bool))
    numbers = np.random.default_rng(draw(st.integers(0, 99))).integers
    dtype = draw(st.sampled_from([np.int64, np.int32]))
    return spaces.MultiDiscrete(numbers(1, 5, shape), dtype, start=numbers(-3, 3, shape))


SPACES = st.recursive(
    st.builds(spaces.Discrete, st.integers(1, 5), start=st.integers(-3, 3))
    | st.builds(spaces.MultiBinary, SHAPES.filter(bool))
    | st.builds(spaces.Text, st.integers(1, 4), charset=st.sampled_from(["cab", "z9é"]))
    | st.builds(
        spaces.Box,
        st.just(0),
        st.integers(1, 100),
        SHAPES,
        st.sampled_from([np.float16, np.float32, np.float64, np.uint8, np.uint16, np.int64]),
    )
    | st.builds(spaces.Box, st.just(-np.inf), st.just(np.inf), SHAPES)
    | multi_discrete(),
    lambda inner: (
        st.lists(inner, min_size=1, max_size=3).map(spaces.Tuple)
        | st.lists(inner, min_size=1, max_size=3).map(spaces.OneOf)
        | st.lists(inner, min_size=1, max_size=3).map(
            lambda parts: spaces.Dict(list(zip("bca", parts, strict=False)))
        )
    ),
    max_leaves=6,
)


@given(SPACES)
def test_features_equal_gymnasium_flatten_row_by_row(space):
    spec, batched = ts.from_gymnasium(space), gym.vector.utils.batch_space(space, 5)
    batched.seed(0)
    batch = batched.sample()
    rows = list(gym.vector.utils.iterate(batched, batch))
    expected = np.stack([spaces.flatten(space, row) for row in rows])
    features = ts.to_features(spec, spec.encode(batch, batch_dims=1), dtype=torch.float64)
    assert ts.feature_dim(spec) == spaces.flatdim(space)
    np.testing.assert_array_equal(features, expected)
    single = ts.to_features(spec, spec.encode(rows[0]), dtype=torch.float64)
    np.testing.assert_array_equal(single, expected[0])
    back = spec.to_numpy(ts.from_features(spec, single))
    np.testing.assert_array_equal(spaces.flatten(space, back), expected[0])


def width(spec, batch_dims):
    try:
        return ts.feature_dim(spec, batch_dims)
    except SpecError as error:
        reasons = (
            "no fixed size",
            "no layout",
            "nvec differs",
            "members of the stack",
            "has from 0 to",
        )
        if not any(reason in str(error) for reason in reasons):
            raise
        assume(False)


@given(strategies.specs(), st.integers(0, 2), st.sampled_from([(), (2,), (1, 3)]))
def test_any_vector_gives_a_member_whose_features_come_back(spec, batch_dims, lead):
    batch_dims = min(batch_dims, spec.ndim)
    size = (*lead, *spec.shape[:batch_dims], width(spec, batch_dims))
    pool = torch.tensor([0, 1, 2.5, -1, 0.3, 1e30, -1e300, math.inf], dtype=torch.float64)
    value = ts.from_features(spec, pool[torch.randint(len(pool), size)], batch_dims)
    spec.assert_is_in(value)
    features = ts.to_features(spec, value, batch_dims, torch.float64)
    assert features.shape == size
    again = ts.to_features(
        spec, ts.from_features(spec, features, batch_dims), batch_dims, torch.float64
    )
    torch.testing.assert_close(again, features, rtol=0, atol=0, equal_nan=True)


def test_batch_dims_default_to_those_of_a_container_and_none_of_a_leaf():
    leaf = ts.Categorical(3, (4, 2))
    spec = ts.Composite(a=leaf, shape=(4,))
    assert [ts.feature_dim(leaf, dims) for dims in (None, 0, 1, 2)] == [24, 24, 6, 3]
    assert [ts.feature_dim(spec, dims) for dims in (None, 0, 1)] == [6, 24, 6]
    assert ts.to_features(spec, spec.rand((5,))).shape == (5, 4, 6)
    with pytest.raises(IndexError, match=r"batch_dims is 1, but a OneHot of shape \(3,\)"):
        ts.feature_dim(ts.OneHot(3), 1)


def test_a_dynamic_dim_may_be_a_batch_dim():
    spec = ts.Bounded(0, 1, (-1, 2))
    assert ts.to_features(spec, torch.rand(7, 2), batch_dims=1).shape == (7, 2)
    spec.assert_is_in(ts.from_features(spec, torch.randn(7, 2), batch_dims=1))


@tensorclass
class Robot:
    gear: torch.Tensor
    pos: torch.Tensor


@pytest.mark.parametrize("data_cls", [None, dict, Robot])
def test_every_form_of_tree_goes_in_and_the_specs_own_comes_out(data_cls):
    spec = ts.Composite(pos=ts.Unbounded(1), gear=ts.Categorical(2, start=1), data_cls=data_cls)
    entries = {"gear": torch.tensor([2, 1]), "pos": torch.tensor([[0.5], [7.0]])}
    expected = torch.tensor([[0.5, 0, 1], [7, 1, 0]])
    for value in (entries, TensorDict(entries, [2]), Robot(**entries, batch_size=[2])):
        assert torch.equal(ts.to_features(spec, value), expected)
    assert type(ts.from_features(spec, expected)) is (data_cls or TensorDict)


def test_empty_parts_and_empty_batches_take_no_room():
    spec = ts.Composite(a=ts.MultiCategorical([2, 3]), b=ts.Composite(), c=None, d=ts.Unbounded(0))
    value = {"a": torch.zeros(0, 2, dtype=torch.int64), "d": torch.zeros(0, 0)}
    assert ts.to_features(spec, value).shape == (0, 5)
    assert ts.from_features(spec, torch.zeros(0, 5)).shape == (0,)
    assert ts.to_features(ts.Composite(), TensorDict({}, [3])).shape == (3, 0)


def test_the_members_of_a_stack_are_rows_or_lie_side_by_side():
    agents = torch.stack([ts.Composite(a=ts.Categorical(2)), ts.Composite(b=ts.Unbounded(2))])
    features = torch.tensor([[0.0, 1], [5, 6]])
    value = ts.from_features(agents, features)
    assert (value[0]["a"].item(), value[1]["b"].tolist()) == (1, [5, 6])
    assert torch.equal(ts.to_features(agents, value), features)
    assert torch.equal(ts.to_features(agents, value, batch_dims=0), features.flatten())
    unlike = torch.stack([ts.Composite(a=ts.Categorical(n)) for n in (2, 3)])
    with pytest.raises(SpecError, match=r"have \[2, 3\] features.*pass batch_dims=0"):
        ts.feature_dim(unlike)


def test_scores_give_the_best_category_that_the_stored_mask_allows():
    spec = ts.MultiCategorical([2, 3], mask=[1, 1, 0, 1, 1])
    assert ts.from_features(spec, torch.tensor([0.0, 1, 9, 2, 3])).tolist() == [1, 2]
    spec.update_mask([1, 1, 0, 0, 0])
    with pytest.raises(SpecError, match=r"row \[1\] allows nothing"):
        ts.from_features(spec, torch.zeros(5))


def test_gradients_pass_both_ways():
    spec = ts.Composite(a=ts.Categorical(2), b=ts.Bounded(-1, 1, (2,)))
    v = torch.tensor([1.0, 0.0, 0.5, 3.0], requires_grad=True)
    ts.to_features(spec, ts.from_features(spec, v)).sum().backward()
    assert v.grad.tolist() == [0, 0, 1, 0]


def test_an_edit_in_place_is_seen():
    spec = ts.MultiCategorical([2, 2])
    assert ts.feature_dim(spec) == 4
    spec.nvec[1] = 5
    assert ts.to_features(spec, torch.tensor([0, 4])).tolist() == [1, 0, 0, 0, 0, 0, 1]


class Even(Leaf):
    def _rand(self, size, generator):
        return 2 * torch.randint(9, size, generator=generator)

    def _faults(self, x):
        return []

    def _project(self, x):
        return 2 * (x / 2).round().long()


def test_a_users_kind_has_its_elements_as_features_and_no_distribution():
    spec = ts.Composite(n=Even((2,), dtype=torch.int64))
    value = ts.from_features(spec, torch.tensor([1.9, 4.2]))
    assert ts.to_features(spec, ts.to_unit(spec, value)).tolist() == [2, 4]
    with pytest.raises(SpecError, match="n: a Even has no distribution"):
        ts.param_dim(spec)


@pytest.mark.parametrize(
    "part",
    [
        ts.Sequence(ts.Categorical(2)),
        ts.Graph(ts.Unbounded(2)),
        ts.NonTensor(),
        ts.Categorical(-1),
        ts.Choice([ts.Composite(a=ts.Unbounded(2)), ts.Composite(b=ts.Unbounded(3))]),
        ts.Unbounded((-1, 2)),
    ],
    ids=lambda spec: type(spec).__name__,
)
def test_a_spec_of_no_fixed_size_is_refused_by_key(part):
    spec = ts.Composite({("seen", "things"): part})
    for call in (ts.feature_dim, lambda spec: ts.to_features(spec, spec.zero())):
        with pytest.raises(SpecError, match=r"^seen\.things: .*no (fixed size|layout)"):
            call(spec)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"a": torch.zeros(2)}, r"b: the value lacks this entry; it has \['a'\]"),
        ({"a": torch.zeros(3), "b": "x"}, r"a: the value has shape \(3,\), .* end in \(2,\)"),
        ({"a": torch.zeros(4, 2), "b": "x"}, "the entries differ in their batch dims"),
        ({"a": torch.zeros(2), "b": "x?"}, "b: expected a string of at most 3 characters"),
        (torch.zeros(2), "expected a dict"),
    ],
)
def test_a_bad_value_is_refused_by_key(value, message):
    with pytest.raises(SpecError, match=message):
        ts.to_features(ts.Composite(a=ts.Unbounded(2), b=ts.Text(3)), value)


def test_features_of_the_wrong_size_are_refused_with_the_sizes_by_key():
    spec = ts.Composite({"a": ts.Categorical(3), ("b", "c"): ts.Unbounded(2)})
    with pytest.raises(SpecError, match=r"shape \(4,\), .* last dim of 5 \(a: 3, b\.c: 2\)"):
        ts.from_features(spec, torch.zeros(4))
    with pytest.raises(SpecError, match=r"must end in the spec's batch dims \(2,\)"):
        ts.from_features(spec.expand(2), torch.zeros(3, 5))
