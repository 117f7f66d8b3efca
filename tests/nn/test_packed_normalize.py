"""Normalize gives for a packed value what it gives for the same value by its keys."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import tensorspecs as ts

LEAVES = [
    ts.Unbounded(()),
    ts.Bounded(-1, 5, (3,)),
    ts.Unbounded((2, 2)),
    ts.Unbounded(2, dtype=torch.float64),
    ts.Bounded(0, 999, (2,), dtype=torch.int64),
    ts.Bounded(0, 1, (2,), dtype=torch.int64),
    ts.Bounded(0, 255, (2,), dtype=torch.uint8),
    ts.Bounded(0, 255, (4, 4, 3), dtype=torch.uint8),
    ts.Bounded(0, 255, (1, 70, 70), dtype=torch.uint8),
    ts.Categorical(3),
    ts.OneHot(3, dtype=torch.float32),
    ts.Simplex(3),
    ts.Sequence(ts.Unbounded(2), 3),
]


def assert_same(packed, expected):
    found = packed.to_tensordict()
    for key, x in expected.items(True, True):
        assert_close(found[key].double(), x.double(), equal_nan=True, rtol=1e-5, atol=1e-5)


@given(
    st.lists(st.sampled_from(LEAVES), min_size=1, max_size=7),
    st.sampled_from([(), (2,)]),
    st.sampled_from(["mean_std", "min_max", "quantile"]),
    st.sampled_from([None, 0.5]),
)
def test_packed_values_are_normalised_as_their_leaves_are(leaves, shape, mode, clip):
    spec = ts.Composite({("ab"[i % 2], f"x{i}"): leaf for i, leaf in enumerate(leaves)})
    spec = spec.expand(shape)
    layout, x = spec.layout(), spec.rand((9,))
    for leaf in x.values(True, True):
        if leaf.is_floating_point():
            leaf[0], leaf[1] = math.nan, math.inf
    plain, packed = (ts.nn.Normalize(each, mode=mode, clip=clip) for each in (spec, layout))
    for batch in x.split(5):
        plain.update(batch)
        packed.update(layout.pack(batch))
    assert_close(packed.state_dict(), plain.state_dict())
    y = plain(x)
    for found in (packed(layout.pack(x)), packed(x), plain(layout.pack(x))):
        assert_same(found, y)
        assert_same(packed.inverse(found), plain.inverse(y))


def test_it_compiles_carries_gradients_and_shares_no_table():
    spec = ts.Composite(a=ts.Unbounded(1), b=ts.Unbounded(()), move=ts.Categorical(3))
    layout, a = spec.layout(), torch.tensor([[0.0], [4.0]], requires_grad=True)
    norm = ts.nn.Normalize(layout)
    x = layout.pack({"a": a, "b": torch.ones(2), "move": torch.tensor([1, 2])})
    norm.update(x)
    y = norm(x)
    assert_same(torch.compile(norm, fullgraph=True, backend="eager")(x), y.to_tensordict())
    y["a"].sum().backward()
    y["move"] = 0
    assert (a.grad.tolist(), x["move"].tolist()) == ([[0.5], [0.5]], [1, 2])


def test_a_value_of_another_spec_is_refused():
    norm = ts.nn.Normalize(ts.Composite(a=ts.Unbounded(1)).layout())
    other = ts.Composite(a=ts.Bounded(0, 1, (1,))).layout().rand((2,))
    for call in (norm, norm.inverse, norm.update):
        with pytest.raises(ts.SpecError, match="another spec"):
            call(other)
