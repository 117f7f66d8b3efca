"""A tree's plan gives the same results as its plain code."""

import contextlib
import copy
import math
import pickle
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import tensorspecs as ts
from tensorspecs.containers.tree import Tree
from tensorspecs.core.nested import is_tree, plain
from tensorspecs.testing import KINDS, TENSOR_KINDS, shapes, specs
from tensorspecs.testing.values import disturbed, identical, leaves, map_tensors


@st.composite
def trees(draw, kinds=TENSOR_KINDS):
    """Trees in which most leaves have like ones, with other parameters or another shape."""
    batch = draw(shapes(1))
    parts = [draw(specs(kinds, (), depth=1)) for _ in range(draw(st.integers(1, 4)))]
    parts += [part.expand(2, *part.shape) for part in parts[:2]] + parts[1:] + parts[:1]
    parts = [part.expand(*batch, *part.shape) for part in draw(st.permutations(parts))]
    parts.append(draw(specs(TENSOR_KINDS, batch)))  # which may differ from row to row
    inner = ts.Tuple(parts[1:3], batch)
    entries = {"a": parts[0], "b": inner, **{("c", str(i)): p for i, p in enumerate(parts[3:])}}
    return ts.Composite(entries, shape=batch, data_cls=draw(st.sampled_from([None, dict])))


def outcome(call, value):
    try:
        return call(map_tensors(value, torch.clone))
    except (RuntimeError, KeyError, TypeError) as error:
        return f"{type(error)}: {error}"


def outline(value):
    """The classes, keys and batch sizes of a value."""
    if isinstance(value, tuple):
        return tuple(map(outline, value))
    if not is_tree(value):
        return type(value)
    entries = [(key, outline(value[key])) for key in value.keys()]  # noqa: SIM118
    return type(value), getattr(value, "shape", None), entries


def assert_as_plain(call, value):
    quick = outcome(call, value)
    with mock.patch.object(Tree, "_current_plan", return_value=None):
        slow = outcome(call, value)
    assert identical(quick, slow), (quick, slow)
    assert outline(quick) == outline(slow)


def operations(spec, batch_dims):
    return [
        spec.is_in,
        spec.valid,
        lambda x: spec.valid(x, batch_dims=batch_dims + spec.ndim),
        lambda x: spec.project(x, fallback=0),
        spec.to_numpy,
        lambda x: spec.encode(spec.to_numpy(x), batch_dims=batch_dims),
        lambda x: ts.to_features(spec, x),
        lambda x: ts.to_unit(spec, x),
    ]


@given(trees() | trees(KINDS[:10]), st.sampled_from([(), (1,), (3, 2), (700,)]))
def test_every_shortcut_agrees_with_the_plain_code(spec, shape):
    shape = shape if "Text" not in repr(spec) or math.prod(shape) < 10 else ()
    sample = spec.rand(shape)
    with mock.patch.object(Tree, "_current_plan", return_value=None):
        assert spec.is_in(sample)
        assert outline(spec.rand(shape)) == outline(sample)
    for value in (sample, disturbed(sample)):
        for call in operations(spec, len(shape)):
            assert_as_plain(call, value)


def arm():
    boxes = {name: ts.Bounded(-1, [1, 2 + i]) for i, name in enumerate("abc")}
    choices = {name: ts.Categorical(3 + i) for i, name in enumerate("deg")}
    return ts.Composite(boxes=boxes, **choices, f=ts.Unbounded((2,)))


ODD_VALUES = {
    "missing": lambda v: v.pop("d"),
    "extra": lambda v: v.update(z=torch.ones(1)),
    "dtype": lambda v: v.update(e=v["e"].int()),
    "batch": lambda v: v.update(d=v["d"][:2]),
    "widths that add up": lambda v: v["boxes"].update(a=torch.zeros(4, 1), b=torch.zeros(4, 3)),
    "array": lambda v: v.update(f=v["f"].numpy()),
    "sparse": lambda v: v.update(f=v["f"].to_sparse()),
    "no tree": lambda v: v.update(boxes=torch.zeros(4)),
    "order": lambda v: v.update(d=v.pop("d")),
}


@pytest.mark.parametrize("change", ODD_VALUES.values(), ids=ODD_VALUES)
def test_an_odd_value_gets_the_plain_answer(change):
    spec = arm()
    value = plain(spec.rand((4,)))
    change(value)
    for call in operations(spec, 1):
        with contextlib.suppress(NotImplementedError):  # comparing sparse tensors
            assert_as_plain(call, value)


@pytest.mark.parametrize("shape", [(), (1,), (5,)])
def test_the_leaves_of_a_result_are_contiguous_and_apart(shape):
    spec = arm()
    assert sum(step.is_joined for step in spec._current_plan().steps(shape, True)) == 2
    for value in (spec.rand(shape), spec.project(spec.rand(shape))):
        tensors = leaves(value)
        assert all(x.is_contiguous() and x.untyped_storage().nbytes() == x.nbytes for x in tensors)
        assert len({x.data_ptr() for x in tensors}) == len(tensors)


def test_joined_draws_are_uniform_and_independent():
    spec = arm()
    sample = torch.cat([spec.rand((200,)) for _ in range(20)])
    columns = np.column_stack([sample["boxes", name] for name in "abc"])
    for column, high in zip(columns.T, [1, 2, 1, 3, 1, 4], strict=True):
        assert stats.kstest(column, stats.uniform(-1, high + 1).cdf).pvalue > 1e-3
    assert stats.chisquare((sample["d"] * 4 + sample["e"]).bincount()).pvalue > 1e-3
    assert np.abs(np.corrcoef(columns.T) - np.eye(6)).max() < 0.06


def test_a_gradient_stays_with_its_entry():
    spec, value = arm(), arm().rand()
    value["boxes", "a"] = torch.tensor([0.5, 9.0], requires_grad=True)
    for result in (ts.to_unit(spec, value), spec.project(value.copy())):
        assert [x.requires_grad for x in leaves(result["boxes"])] == [True, False, False]


EDITS = {
    "bound": lambda spec: setattr(spec["boxes", "b"], "high", -0.5),
    "item": lambda spec: spec["boxes", "b"].high.fill_(-0.5),
    "mask": lambda spec: spec["d"].update_mask([0, 1, 0]),
    "n": lambda spec: setattr(spec["e"], "start", 1),
    "entry": lambda spec: spec["boxes"].set("z", ts.Bounded(1, 2, (1,))),
    "entries": lambda spec: spec["boxes"].entries.update(a=ts.Bounded(1, 2, (2,))),
    "shape": lambda spec: setattr(spec["f"], "shape", (3,)),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_an_edit_of_a_nested_child_is_seen_at_the_next_call(edit):
    spec, zero = arm(), arm().zero()
    assert spec.is_in(zero)
    edit(spec)
    assert not spec.is_in(zero)
    assert spec.clone().is_in(spec.rand((50,)))


def test_an_equal_entry_in_the_place_of_another_is_watched():
    spec, twin = arm(), arm()["d"]
    assert spec.is_in(spec.zero())
    spec["d"] = twin
    assert spec.is_in(spec.zero())
    twin.start = 1
    assert not spec.is_in(spec.zero())


def test_a_new_mask_at_every_step_costs_no_new_plan():
    spec = arm()
    spec["d"].update_mask([1, 1, 0])
    plan = spec._current_plan()
    for legal in range(3):
        spec["d"].update_mask(torch.arange(3) == legal)
        assert spec.rand()["d"] == legal
        assert spec._current_plan() is plan


def test_a_locked_tensordict_is_projected_into_a_copy():
    spec, value = arm(), arm().one().apply(lambda x: 9 * x).lock_()
    assert spec.is_in(spec.project(value))
    assert value["d"] == 9


def test_encode_keeps_the_order_of_the_data_and_refuses_a_further_key():
    spec = ts.Composite({"b": ts.Binary(1), ("a", "y"): ts.Binary(1), ("a", "x"): ts.Binary(1)})
    bit = np.ones(1, np.int8)
    encoded = spec.encode({"a": {"x": bit, "y": bit}, "b": bit})
    assert list(encoded.keys(True, True)) == [("a", "x"), ("a", "y"), "b"]
    with pytest.raises(KeyError, match="'z'"):
        spec.encode({"a": {"x": bit, "y": bit, "z": bit}, "b": bit})


@pytest.mark.parametrize("edited", [0, 1], ids=["original", "clone"])
def test_a_clone_and_its_original_do_not_share_an_edit(edited):
    spec = ts.Composite({name: ts.Bounded(0, 1, (1,)) for name in "abc"})
    value = spec.rand().fill_("a", 5)
    pair = [spec, spec.clone()]
    pair[edited]["a"].high = 9
    assert pair[edited].is_in(value)
    assert not pair[1 - edited].is_in(value)
    assert pair[edited].clone().is_in(value)


def test_a_nan_in_one_leaf_of_a_bundle_is_projected_to_the_member_nearest_zero():
    spec = ts.Composite(a=ts.Bounded(1, [2, 3]), b=ts.Bounded(-1, [4, 5]), c=ts.Bounded(0, 1, (2,)))
    spec["d"] = spec["c"].clone()
    for rows in (1, 512):  # few elements and many are searched for a NaN in different ways
        value = {"a": torch.full((rows, 2), 9.0), "b": torch.full((rows, 2), -math.inf)}
        value["c"] = value["d"] = torch.zeros(rows, 2)
        value["a"][-1, 1] = math.nan
        projected = spec.project(value)
        assert projected["a"][-1].tolist() == [2, 1]
        assert projected["b"][-1].tolist() == [-1, -1]


@pytest.mark.parametrize("number", [-1, 3, 2**40])
def test_a_number_that_is_no_category_is_nan_in_a_tree(number):
    spec = ts.Composite(a=ts.Categorical(3), b=ts.Categorical(2))
    value = {"a": torch.tensor([2, number]), "b": torch.tensor([0, 1])}
    wanted = [[0, 0, 1, 1, 0], [math.nan, math.nan, math.nan, 0, 1]]
    np.testing.assert_equal(ts.to_features(spec, value).tolist(), wanted)


def test_the_features_of_a_scalar_leaf_do_not_share_its_table():
    spec, value = ts.Composite(a=ts.Categorical(2)), {"a": torch.tensor(1)}
    ts.to_features(spec, value).zero_()
    assert ts.to_features(spec, value).tolist() == [0, 1]


def entries_of_boxes(spec):
    return spec["boxes"].entries


def lent_then_written(spec):
    high = spec["boxes", "b"].high
    spec.rand()
    high.numpy()[0] = -0.5


def written_then_applied_by_the_leaf(spec):
    lent_then_written(spec)
    spec["boxes", "b"].rand()


def moved_to_the_next_node(spec):
    spec["empty"] = ts.Composite()
    spec.rand()
    spec["empty"].entries["c"] = entries_of_boxes(spec).pop("c")


def new_dict_then_written(spec):
    spec["boxes"].entries = dict(entries_of_boxes(spec))
    spec.rand()
    entries_of_boxes(spec)["a"] = ts.Bounded(1, 2, (2,))


def equal_twin_then_written(spec):
    twin = spec["boxes", "b"].clone()
    high = twin.high
    entries_of_boxes(spec)["b"] = twin
    spec.rand()
    high.numpy()[0] = -0.5


def masked_by_compiled_code(spec):
    leaf = spec["d"]
    update = torch.compile(lambda mask: leaf.update_mask(mask), backend="eager", fullgraph=True)
    for mask in ([True, True, False], [True, False, True], [False, True, False]):
        spec.rand()
        update(torch.tensor(mask))


HIDDEN_EDITS = [
    lent_then_written,
    written_then_applied_by_the_leaf,
    moved_to_the_next_node,
    new_dict_then_written,
    equal_twin_then_written,
    lambda spec: entries_of_boxes(spec).update(a=entries_of_boxes(spec).pop("a")),
    lambda spec: spec["pair"].specs.reverse(),
    lambda spec: spec["pair"].specs.append(ts.Binary(1)),
    lambda spec: setattr(spec["boxes"], "shape", (2,)),
    lambda spec: setattr(spec, "data_cls", dict),
    lambda spec: setattr(spec["boxes"], "dtype", torch.float64),
    lambda spec: spec["f"].make_neg_dim(0),
    masked_by_compiled_code,
]


@pytest.mark.parametrize("edit", HIDDEN_EDITS)
def test_a_plan_that_has_served_gives_the_samples_of_a_new_one_after_an_edit(edit):
    def outline_and_sample(spec):
        sample = spec.rand((9,), generator=torch.Generator().manual_seed(0))
        return repr(outline(sample)), sample

    spec = arm().set("pair", ts.Tuple([ts.Binary(2), ts.Bounded(3, 4, (1,))]))
    before = outline_and_sample(spec)
    spec.rand()
    edit(spec)
    after = outline_and_sample(spec)
    assert identical(after, outline_and_sample(pickle.loads(pickle.dumps(spec))))
    assert not identical(after, before)


def test_a_plan_follows_the_device_that_a_tree_forgets():
    spec = ts.Composite(a=ts.Binary(1), shape=(1,), device="cpu")
    copied = copy.copy(spec.lock_())
    assert spec.rand().device == torch.device("cpu")
    assert spec.clear_device_().rand().device is None
    assert copied.rand().device == torch.device("cpu")
