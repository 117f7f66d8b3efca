"""A call on a packed value gives what the same call gives on each of its leaves alone."""

import copy
import math
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from random_trees import at, by_leaf, trees
from scipy import stats
from torch.distributions import kl_divergence
from torch.testing import assert_close

import tensorspecs as ts
from tensorspecs.core.nested import tensors_of
from tensorspecs.testing import TENSOR_KINDS
from tensorspecs.testing.values import disturbed, examples, identical

ROWS = 5


@st.composite
def usual_trees(draw):
    """Many leaves that share tables, in any order and nesting, some below an agents' dim."""
    kinds = [
        lambda row: ts.Bounded(-1 - torch.rand(row), torch.rand(row), row),
        lambda row: ts.Bounded(0, math.inf, row),
        lambda row: ts.Unbounded(row),
        lambda row: ts.Unbounded(row, dtype=torch.float64),
        lambda row: ts.Bounded(-2, 3, row, dtype=torch.float64),
        lambda row: ts.Bounded(-3, 9, row, dtype=torch.int64),
        lambda row: ts.Unbounded(row, dtype=torch.int64),
        lambda row: ts.Categorical(draw(st.integers(1, 5)), row, start=draw(st.integers(0, 1))),
        lambda row: ts.Categorical(3, row),
        lambda row: ts.Binary(2, (*row, 2)),
        lambda row: ts.OneHot(3, (*row, 3)),
    ]
    batch, entries = draw(st.sampled_from([(), (2,)])), {}
    for i in range(draw(st.integers(1, 10))):
        leaf = draw(st.sampled_from(kinds))(draw(st.sampled_from([(), (1,), (3,), (2, 2)])))
        key = (*draw(st.sampled_from([(), ("a",), ("a", "b"), ("c",)])), f"x{i}")
        entries[key] = leaf.expand(*batch, *leaf.shape)
    spec = ts.Composite(entries, shape=batch, data_cls=draw(st.sampled_from([None, dict])))
    if draw(st.booleans()):
        agent = ts.Composite(u=ts.Unbounded(2), k=ts.Categorical(3), v=ts.Bounded(0, 1, (2,)))
        spec["agents"] = agent.expand(*batch, 3)
    return spec


any_trees = st.one_of(usual_trees(), trees(), trees((*TENSOR_KINDS, "Sequence", "OneOf")))


def random_masks(spec, data):
    """Flags for some categories, and limits for some floats."""
    masks = {}
    for key, leaf in by_leaf(spec):
        if not data.draw(st.booleans()):
            continue
        if type(leaf) is ts.Categorical and leaf.mask is None and 0 < leaf.n < 50:
            masks[key] = torch.rand(ROWS, *leaf.shape, leaf.n) < 0.6
            masks[key][..., 0] = True
        elif isinstance(leaf, ts.Unbounded) and leaf.dtype is torch.float32:
            masks[key] = ts.Within(-torch.rand(ROWS, *leaf.shape), 0.5)
    return masks or None


@given(any_trees, st.data())
def test_membership_and_projection_are_those_of_the_leaves(spec, data):
    layout, mask = spec.layout(), random_masks(spec, data)
    drawn = layout.rand((ROWS,), mask)
    assert drawn.shape == (ROWS, *spec.shape)
    assert all(leaf.is_in(drawn[key], (mask or {}).get(key)) for key, leaf in by_leaf(spec))
    for value in (drawn.to_dict(), disturbed(spec.rand((ROWS,)))):
        x = layout.pack(value)
        parts = [(key, leaf, at(value, key), (mask or {}).get(key)) for key, leaf in by_leaf(spec)]
        assert layout.is_in(x, mask) == all(leaf.is_in(v, m) for _, leaf, v, m in parts)
        assert layout.check(x, mask).violations == spec.check(value, mask).violations
        for dims in (0, 1, 1 + spec.ndim):
            rows = [leaf.valid(v, m, batch_dims=dims) for _, leaf, v, m in parts]
            assert identical(layout.valid(x, mask, dims), torch.stack(rows).all(0))
        projected = layout.project(x, mask)
        for key, leaf, v, m in parts:
            assert identical(x[key], v), key
            assert identical(projected[key], leaf.project(v, m)), key
        assert not shares_memory(x, projected)


def shares_memory(a, b):
    def places(x):
        return {t.untyped_storage().data_ptr() for t in tensors_of(x) if t.numel()}

    return bool(places(a) & places(b))


def outcome(call):
    try:
        return call()
    except ts.SpecError:
        return None


@given(any_trees)
def test_conversions_are_those_of_the_leaves(spec):
    layout, member = spec.layout(), spec.rand((ROWS,))
    arrays = spec.to_numpy(member)
    assert identical(layout.pack(member).numpy(), arrays)
    assert identical(layout.encode(arrays, batch_dims=1), spec.encode(arrays, batch_dims=1))
    assert identical(layout.zero((ROWS,)), spec.zero((ROWS,)))
    for value in (member, disturbed(member)):
        x = layout.pack(value)
        assert identical(x.to_dict(), value)
        assert identical(x.to_tensordict(), value)
        unit = layout.to_unit(x)
        assert not shares_memory(x, unit)
        for key, leaf in by_leaf(spec):
            assert identical(unit[key], ts.to_unit(leaf, at(value, key))), key
        for given_value in (x, unit):
            found = outcome(lambda v=given_value: layout.to_features(v))
            pieces = [
                outcome(lambda k=key, s=leaf, v=given_value: ts.to_features(s, v[k], spec.ndim))
                for key, leaf in by_leaf(spec)
            ]
            assert identical(found, None if None in pieces else torch.cat(pieces, -1))
    unit = layout.to_unit(layout.pack(member))
    assert identical(ts.from_unit(layout, unit), ts.from_unit(spec, unit.to_dict()))


@given(usual_trees(), st.data())
def test_a_distribution_is_that_of_the_leaves(spec, data):
    layout, mask = spec.layout(), random_masks(spec, data)
    params = torch.randn(ROWS, *spec.shape, ts.param_dim(layout), requires_grad=True)
    policy, plain = (ts.distribution(s, params, mask) for s in (layout, spec))
    for action in (policy.sample(), policy.mode, policy.sample((2,))[1]):
        assert type(action) is ts.Packed
        assert layout.is_in(action, mask)
        terms = [plain[key].log_prob(action[key]) for key, _ in by_leaf(spec)]
        found, expected = policy.log_prob(action), torch.stack(terms).sum(0)
        assert_close(found, expected, rtol=1e-4, atol=1e-4)
        gradients = [
            torch.autograd.grad(y.sum(), params, retain_graph=True) for y in (found, expected)
        ]
        assert_close(*gradients, rtol=1e-4, atol=1e-4)
    assert identical(policy.mode, plain.mode)
    assert_close(policy.entropy(), plain.entropy())
    other = torch.randn_like(params)
    expected = kl_divergence(plain, ts.distribution(spec, other, mask))
    assert_close(kl_divergence(policy, ts.distribution(layout, other, mask)), expected)


def robot():
    return ts.Composite(
        {
            "move": ts.Categorical(4),
            ("arm", "pos"): ts.Bounded(-1, [1, 2]),
            ("arm", "force"): ts.Unbounded(2),
            ("arm", "grip"): ts.Categorical(3, start=1),
            "speed": ts.Bounded(3, 5, ()),
        }
    )


def test_each_column_is_drawn_as_its_leaf_is():
    x = robot().layout().rand((20_000,))
    assert stats.kstest(x["arm", "pos"][:, 1], stats.uniform(-1, 3).cdf).pvalue > 1e-3
    assert stats.kstest(x["speed"], stats.uniform(3, 2).cdf).pvalue > 1e-3
    assert stats.kstest(x["arm", "force"][:, 0], stats.norm.cdf).pvalue > 1e-3
    pairs = (x["move"] * 3 + x["arm", "grip"] - 1).bincount()
    assert len(pairs) == 12
    assert stats.chisquare(pairs).pvalue > 1e-3


def test_a_generator_alone_decides_the_draw():
    layout, state = robot().layout(), torch.get_rng_state()
    a, b = (layout.rand((4,), generator=torch.Generator().manual_seed(1)) for _ in range(2))
    assert identical(a, b)
    assert torch.equal(torch.get_rng_state(), state)


def test_every_kind_can_be_packed_stored_and_drawn_again():
    spec = ts.Composite(examples())
    layout = spec.layout()
    x, store = layout.rand((3,)), layout.zero((6,))
    store[torch.tensor([4, 0, 2])] = x
    for found in (store[torch.tensor([4, 0, 2])], torch.cat([x[:1], x[1:]])):
        assert layout.is_in(found)
        assert identical(found, x)


def test_a_layout_is_a_snapshot():
    spec = robot()
    layout = spec.layout()
    spec["speed"].high = 100
    layout.spec["speed"].high = 100
    x = layout.rand()
    x["speed"] = 50
    assert not layout.is_in(x)
    assert layout.spec == robot()


OTHERS = {
    "a bound": lambda spec: setattr(spec["speed"], "high", 6),
    "a count": lambda spec: spec.set("move", ts.Categorical(5)),
    "a name": lambda spec: spec.set("gear", spec.pop("speed")),
}


@pytest.mark.parametrize("edit", OTHERS.values(), ids=OTHERS)
def test_a_value_of_another_spec_is_refused(edit):
    layout, other = robot().layout(), robot()
    edit(other)
    x, own = other.layout().rand((2,)), layout.rand((2,))
    policy = ts.distribution(layout, torch.zeros(2, ts.param_dim(layout)))
    calls = [layout.is_in, layout.valid, layout.check, layout.project, layout.pack, policy.log_prob]
    calls += [layout.to_features, layout.to_unit, layout.to_numpy, lambda x: torch.cat([own, x])]
    for call in (*calls, lambda x: own.__setitem__(slice(None), x)):
        with pytest.raises(ts.SpecError, match="another spec"):
            call(x)


def test_a_value_of_an_equal_spec_is_read_by_its_keys():
    layout = robot().layout()
    turned = ts.Composite({key: robot()[key] for key in ("speed", "arm", "move")})
    for x in (robot().layout().rand((2,)), turned.layout().rand((2,))):
        store = layout.zero((2,))
        store[:] = x
        assert identical(store, x)
        assert identical(layout.to_features(x), ts.to_features(robot(), x.to_dict()))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"move": torch.zeros(2)}, ts.SpecError, "move: expected torch.int64"),
        ({"move": torch.zeros(3, dtype=torch.int64)}, ts.SpecError, "differ in their batch dims"),
        ({"move": np.zeros(2, int)}, ts.SpecError, "move: expected a tensor"),
        ({"arm": {"pos": torch.zeros(2, 2)}}, ts.SpecError, "arm.force: the value lacks"),
        ({"note": torch.zeros(2)}, KeyError, "no spec for note"),
    ],
)
def test_what_a_table_would_hide_is_refused(change, error, message):
    layout = robot().layout()
    store = layout.zero((2,))
    value = layout.rand((2,)).to_dict() | change
    with pytest.raises(error, match=message):
        layout.pack(value)
    with pytest.raises(error, match=message):
        store[:] = value
    assert identical(store, layout.zero((2,)))


def test_widths_that_only_add_up_are_refused():
    layout = ts.Composite(a=ts.Unbounded(2), b=ts.Unbounded(3)).layout()
    with pytest.raises(ts.SpecError, match=r"a has shape \(4, 3\)"):
        layout.pack({"a": torch.zeros(4, 3), "b": torch.zeros(4, 2)})
    with pytest.raises(ts.SpecError, match="a: "):
        layout.encode({"a": np.zeros((4, 3), "f"), "b": np.zeros((4, 2), "f")}, batch_dims=1)


def test_encode_copies_casts_drops_and_needs_every_key():
    layout = robot().layout()
    arrays = layout.rand((2,)).numpy()
    expected = layout.encode(arrays, batch_dims=1)
    wider = arrays | {"speed": arrays["speed"].astype(float), "note": "text"}
    assert identical(layout.encode(wider, batch_dims=1, extra="drop"), expected)
    arrays["move"][:] = 9
    assert layout.is_in(expected)
    del arrays["move"]
    with pytest.raises(ts.SpecError, match="move: the value lacks"):
        layout.encode(arrays, batch_dims=1)


def test_scaled_counts_are_no_members_and_do_not_enter_a_store():
    layout = ts.Composite(n=ts.Bounded(0, 4, (), dtype=torch.int64), k=ts.Categorical(2)).layout()
    x = layout.encode({"n": [2, 4], "k": [0, 1]}, batch_dims=1)
    unit = layout.to_unit(x)
    assert layout.to_features(unit).tolist() == [[0, 1, 0], [1, 0, 1]]
    assert not layout.is_in(unit)
    with pytest.raises(ts.SpecError, match="dtypes"):
        x[:] = unit
    with pytest.raises(ts.SpecError, match="dtypes"):
        torch.cat([x, unit])


def test_one_agent_of_a_batched_spec_is_no_member():
    layout = ts.Composite(a=ts.Bounded(0, 1, (3, 2)), shape=(3,)).layout()
    x = layout.rand((4,))
    assert layout.is_in(x[0])
    assert not layout.is_in(x[:, 0])


def test_rules_of_a_subclass_hold():
    class Ordered(ts.Composite):
        def is_in(self, val):
            return super().is_in(val) and bool((val["a"] <= val["b"]).all())

    layout = Ordered(a=ts.Categorical(3), b=ts.Categorical(3)).layout()
    assert layout.is_in(layout.encode({"a": 1, "b": 2}))
    assert not layout.is_in(layout.encode({"a": 2, "b": 1}))


def test_masks_may_be_functions_and_rows_may_fall_back():
    layout = ts.Composite(unit=ts.Categorical(3), target=ts.Categorical(3)).layout()
    mask = {"target": lambda earlier: torch.eye(3, dtype=torch.bool)[earlier["unit"]]}
    policy = ts.distribution(layout, torch.zeros(50, 6), mask)
    for x in (layout.rand((50,), mask), policy.sample(), layout.project(layout.rand((50,)), mask)):
        assert torch.equal(x["unit"], x["target"])
        assert layout.is_in(x, mask)
        assert_close(policy.log_prob(x), torch.full((50,), -math.log(3)))
        assert_close(policy.given(x).entropy(), torch.full((50,), math.log(3)))
        assert type(policy.given(x).sample()) is ts.Packed
    nothing = {"target": torch.zeros(3, dtype=torch.bool)}
    assert layout.rand(mask=nothing, fallback=-1)["target"] == -1
    with pytest.raises(ts.SpecError, match="target: mask row allows nothing"):
        layout.rand(mask=nothing)


def test_gradients_flow_through_the_tables():
    layout = ts.Composite(a=ts.Bounded(0, 4, (2,)), b=ts.Unbounded(1), k=ts.Categorical(2)).layout()
    a, b = torch.tensor([1.0, 9.0], requires_grad=True), torch.ones(1, requires_grad=True)
    x = layout.pack({"a": a, "b": b, "k": torch.tensor(1)})
    layout.to_features(layout.to_unit(layout.project(x))).sum().backward()
    assert (a.grad.tolist(), b.grad.tolist()) == ([0.5, 0], [1])


def test_an_rsample_has_the_gradient_that_it_has_as_a_dict():
    spec = ts.Composite(a=ts.Bounded(0, 4, (2,)), b=ts.Unbounded(1), c=ts.Bounded(-1, 1, ()))
    params, gradients = torch.randn(3, 8, requires_grad=True), []
    for described in (spec, spec.layout()):
        policy = ts.distribution(described, params)
        action = policy.rsample(generator=torch.Generator().manual_seed(0))
        loss = policy.log_prob(action) + ts.to_features(described, action).square().sum(-1)
        gradients += torch.autograd.grad(loss.sum(), params)
    assert_close(*gradients)


@pytest.mark.parametrize("spec", [ts.Composite(), ts.OneOf([ts.Categorical(2)])])
def test_other_specs_are_told_the_way(spec):
    with pytest.raises(ts.SpecError, match="put this into one"):
        spec.layout()


def test_a_head_gives_packed_actions_and_has_the_weights_of_its_spec():
    plain, head = ts.nn.Head(robot(), 3, "param"), ts.nn.Head(robot().layout(), 3, "param")
    head.load_state_dict(plain.state_dict())
    hidden = torch.randn(4, 3)
    action = head(hidden).sample()
    assert head.spec.is_in(action)
    assert_close(head(hidden).log_prob(action), plain(hidden).log_prob(action))
    for other in (pickle.loads(pickle.dumps(head)), copy.deepcopy(head).to("cpu")):
        assert torch.equal(other(hidden).log_prob(action), head(hidden).log_prob(action))
    assert head.double()(hidden.double()).sample()["speed"].dtype is torch.float64


def test_groups_that_differ_from_row_to_row_have_a_distribution_beside_a_masked_leaf():
    spec = ts.Composite(a=ts.MultiCategorical([[2, 3], [4, 5]]), b=ts.Categorical(3))
    for described in (spec, spec.layout()):
        for mask, count in ((None, 360), ({"b": [False, True, False]}, 120)):
            policy = ts.distribution(described, torch.zeros(7, 17), mask)
            assert_close(policy.log_prob(policy.sample()), torch.full((7,), -math.log(count)))
