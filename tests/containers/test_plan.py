"""A call on a tree gives what the same call gives on each of its leaves alone."""

import copy
import math
import pickle
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from random_trees import at, by_leaf, trees
from scipy import stats
from tensordict import TensorDict

import tensorspecs as ts
from tensorspecs.core.nested import is_tree, plain
from tensorspecs.testing import KINDS
from tensorspecs.testing.device_checks import warm_traffic
from tensorspecs.testing.values import disturbed, identical, leaves, map_tensors


def outline(value):
    """The classes, keys and batch sizes of a value."""
    if isinstance(value, tuple):
        return tuple(map(outline, value))
    if not is_tree(value):
        return type(value)
    entries = [(key, outline(value[key])) for key in value.keys()]  # noqa: SIM118
    return type(value), getattr(value, "shape", None), entries


def assert_as_its_leaves(spec, value, batch_dims, mask=None):
    parts = [(key, leaf, at(value, key), (mask or {}).get(key)) for key, leaf in by_leaf(spec)]
    assert spec.is_in(value, mask) == all(leaf.is_in(x, m) for _, leaf, x, m in parts)
    for dims in (batch_dims, batch_dims + spec.ndim):
        rows = [leaf.valid(x, m, batch_dims=dims) for _, leaf, x, m in parts]
        assert identical(spec.valid(value, mask, dims), torch.stack(rows).all(0))
    projected = spec.project(map_tensors(value, torch.clone), mask, fallback=0)
    assert outline(projected) == outline(value)
    for key, leaf, x, m in parts:
        assert identical(at(projected, key), leaf.project(x, m, fallback=0)), key


def assert_converted_as_its_leaves(spec, value, batch_dims):
    parts = [(key, leaf, at(value, key)) for key, leaf in by_leaf(spec)]
    unit, arrays = ts.to_unit(spec, value), spec.to_numpy(value)
    encoded, back = spec.encode(arrays, batch_dims=batch_dims), ts.from_unit(spec, unit)
    assert outline(unit) == outline(value)
    assert outline(encoded) == outline(value) or "NonTensor" in repr(spec)
    for key, leaf, x in parts:
        assert identical(at(unit, key), ts.to_unit(leaf, x)), key
        assert identical(at(back, key), ts.from_unit(leaf, at(unit, key))), key
        assert identical(at(arrays, key), leaf.to_numpy(x)), key
        assert identical(at(encoded, key), leaf.encode(leaf.to_numpy(x), batch_dims=batch_dims))


@given(trees() | trees(KINDS[:10]), st.sampled_from([(), (1,), (3, 2), (700,)]))
def test_a_tree_gives_what_its_leaves_give(spec, shape):
    shape = shape if "Text" not in repr(spec) or math.prod(shape) < 10 else ()
    sample = spec.rand(shape)
    for key, leaf in by_leaf(spec):
        assert leaf.is_in(at(sample, key))
        assert outline(at(sample, key)) == outline(leaf.rand(shape)) or spec.data_cls is dict
    assert outline(sample) == outline(spec.zero(shape))
    for value in (sample, disturbed(sample)):
        assert_as_its_leaves(spec, value, len(shape))
    assert_converted_as_its_leaves(spec, sample, len(shape))


@given(trees(), st.sampled_from([(), (3, 2), (700,)]))
def test_the_features_of_a_tree_are_those_of_its_leaves(spec, shape):
    value = disturbed(spec.rand(shape))
    try:
        parts = [ts.to_features(leaf, at(value, key), spec.ndim) for key, leaf in by_leaf(spec)]
    except ts.SpecError:  # a leaf whose rows differ in their categories
        with pytest.raises(ts.SpecError):
            ts.to_features(spec, value)
    else:
        assert identical(ts.to_features(spec, value), torch.cat(parts, -1))


def arm():
    boxes = {name: ts.Bounded(-1, [1, 2 + i]) for i, name in enumerate("abc")}
    choices = {name: ts.Categorical(3 + i) for i, name in enumerate("deg")}
    return ts.Composite(boxes=boxes, **choices, f=ts.Unbounded((2,)))


MASKS = {
    ("d",): torch.tensor([False, True, False]),
    ("boxes", "b"): ts.Within(high=torch.full((4, 2), -0.5)),
}


@pytest.mark.parametrize("keys", [[("d",)], [("boxes", "b")], list(MASKS)])
def test_a_masked_leaf_is_set_aside_from_its_bundle(keys):
    spec, mask = arm(), {key: MASKS[key] for key in keys}
    sample = spec.rand((4,), mask)
    assert spec.is_in(sample, mask)
    for value in (sample, spec.rand((4,)), disturbed(sample)):
        assert_as_its_leaves(spec, value, 1, mask)


@pytest.mark.parametrize("mask", [{}, {"d": None}, {"boxes": {}}, {("boxes", "a"): None}])
def test_a_mask_that_forbids_nothing_changes_no_sample(mask):
    def draw(mask):
        return arm().rand((5,), mask, torch.Generator().manual_seed(0))

    assert identical(draw(mask), draw(None))


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        ({"boxes": {"z": None}}, r"boxes: the mask has an entry 'z', but the keys are \['a', 'b'"),
        ({"boxes": torch.ones(3)}, "boxes: the mask of a nested spec is a mapping"),
        ({"boxes": {"a": torch.ones(2)}}, "boxes.a: this Bounded takes no mask of flags"),
        ({"e": torch.zeros(4)}, "e: mask row allows nothing"),
    ],
)
def test_an_error_names_the_key(mask, message):
    spec = arm()
    with pytest.raises(ts.SpecError, match=message):
        spec.rand(mask=mask)
    with pytest.raises(ts.SpecError, match=message):
        spec.project(spec.zero(), mask)


#: Each change of a value, with what `check` says of it, and the error of `project` if it has one.
ODD_VALUES = {
    "missing": (lambda v: v.pop("d"), "d is missing", "no entry 'd'"),
    "extra": (lambda v: v.update(z=torch.ones(1)), None, None),
    "dtype": (lambda v: v.update(e=v["e"].int()), "e has dtype int32", None),
    "batch": (lambda v: v.update(d=v["d"][:2]), "d has the batch dims", "batch dims"),
    "widths that add up": (
        lambda v: v["boxes"].update(b=torch.zeros(4, 1), c=torch.zeros(4, 3)),
        "boxes.b has shape",
        "boxes.b: cannot project",
    ),
    "array": (lambda v: v.update(f=v["f"].numpy()), "f is a ndarray", None),
    "no tree": (lambda v: v.update(boxes=torch.zeros(4)), "boxes is a Tensor", "boxes: expected"),
    "order": (lambda v: v.update(d=v.pop("d")), None, None),
    "nested": (lambda v: v.update(f=torch.nested.as_nested_tensor(list(v["f"]))), None, None),
}


@pytest.mark.parametrize(("change", "fault", "error"), ODD_VALUES.values(), ids=ODD_VALUES)
def test_an_odd_value_is_left_to_the_methods_of_its_entry(change, fault, error):
    spec = arm()
    value = plain(spec.rand((4,)))
    change(value)
    assert spec.is_in(value) == spec.valid(value).any() == (fault is None)
    assert (fault or "") in str(spec.check(value))
    if error is None:
        assert spec.is_in(spec.project(value))
    else:
        with pytest.raises((ts.SpecError, KeyError), match=error):
            spec.project(value)


def test_a_sparse_tensor_is_no_member():
    value = plain(arm().rand((4,)))
    value["boxes"]["b"] = value["boxes"]["b"].to_sparse()
    assert not arm().is_in(value)


@pytest.mark.parametrize("call", ["rand", "is_in", "valid", "project", "to_unit", "to_features"])
def test_like_leaves_are_worked_on_together(call):
    def count_operations(leaves):
        spec = ts.Composite({str(i): ts.Bounded(0, [1, 2 + i]) for i in range(leaves)})
        spec["move"] = ts.Categorical(3)
        value, mask = spec.rand((4,), {"move": MASKS["d",]}), {"move": MASKS["d",]}
        if hasattr(spec, call):
            run = partial(getattr(spec, call), (4,) if call == "rand" else value, mask)
        else:
            run = partial(getattr(ts, call), spec, value)
        return len(warm_traffic(run, torch.device("cpu")).kernels)

    assert count_operations(4) == count_operations(12)


@pytest.mark.parametrize("shape", [(), (1,), (5,)])
def test_the_leaves_of_a_result_are_contiguous_and_apart(shape):
    spec = arm()
    assert [len(step.members) for step in spec._flat_plan().schedule((), shape).steps] == [3, 3, 1]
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
    plan = spec._flat_plan()
    for legal in range(3):
        spec["d"].update_mask(torch.arange(3) == legal)
        assert spec.rand()["d"] == legal
        assert spec._flat_plan() is plan


def test_an_edit_of_another_spec_costs_no_new_plan():
    spec, other = arm(), arm()
    plan = spec._flat_plan()
    other["d"].update_mask([1, 0, 0])
    other["boxes", "a"].high = 5
    assert spec._flat_plan() is plan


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


def test_an_empty_inner_tensordict_has_no_say_in_the_batch():
    spec = ts.Composite(x=ts.Unbounded(2), e=ts.Composite())
    value = TensorDict({"x": torch.zeros(5, 2), "e": {}})
    assert spec.is_in(value)
    assert spec.check(spec.project(value)).ok


def test_a_part_of_a_distribution_does_not_drop_an_entry_that_the_spec_has_lost():
    spec = ts.Composite({("n", "k"): ts.Categorical(2), ("n", "j"): ts.Categorical(3)})
    policy = ts.distribution(spec, torch.zeros(5))
    del spec["n", "k"]
    with pytest.raises(ts.SpecError, match="lost an entry"):
        policy["n"].sample()
