import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tables import cells

import tensorspecs as ts
from tensorspecs import Bounded, Categorical, Composite, Unbounded
from tensorspecs.testing.strategies import KINDS, specs

T, F = True, False
BOX = Bounded(-1, 1, (3,))


def summary(a, b):
    return [(".".join(d.key), d.what, d.compatible) for d in ts.diff(a, b)]


@pytest.mark.parametrize(
    ("a", "b", "what", "forward", "backward"),
    [
        (BOX, Bounded(-2, 1, (3,)), "low", T, F),
        (BOX, Bounded(-1, [1, 2, 0], (3,)), "high", F, F),
        (BOX, BOX.double(), "dtype", F, F),
        (BOX, BOX.to("cuda:7"), "device", T, T),
        (BOX, Bounded(-1, 1, (4,)), "shape", F, F),
        (BOX, Bounded(-1, 1, (-1,)), "shape", T, F),
        (BOX.expand(5, 3), BOX, "shape", T, F),
        (BOX, Unbounded(3), "kind", T, F),
        (Bounded(-torch.inf, torch.inf, (3,)), Unbounded(3), "kind", T, F),
        (Categorical(3), Bounded(0, 2, (), dtype=torch.int64), "kind", T, T),
        (Categorical(3, dtype=torch.float32), Bounded(0, 2, ()), "kind", T, F),
        (ts.OneHot(3, dtype=torch.float32), ts.Simplex(3), "kind", T, F),
        (Categorical(3), Categorical(4), "n", T, F),
        (Categorical(3), Categorical(3, start=1), "start", F, F),
        (Categorical(3, mask=[T, F, T]), Categorical(3), "mask", T, F),
        (ts.OneHot(3, mask=[T, F, F]), ts.OneHot(3, mask=[T, F, T]), "mask", T, F),
        (ts.MultiCategorical([2, 3]), ts.MultiCategorical([2, 4]), "nvec", T, F),
        (ts.MultiOneHot([2, 3]), ts.MultiOneHot([3, 2]), "nvec", F, F),
        (
            Bounded(0, 2**62, (), dtype=torch.int64),
            Bounded(0, 2**62 + 1, (), dtype=torch.int64),
            "high",
            T,
            F,
        ),
        (ts.Text(3), ts.Text(4), "max_length", T, F),
        (ts.Text(3, charset="ab"), ts.Text(3, charset="abc"), "charset", T, F),
        (ts.Sequence(BOX, 3), ts.Sequence(BOX), "max_len", T, F),
        (ts.Choice([BOX]), ts.Choice([BOX, Bounded(4, 5, (3,))]), "choices", T, F),
        (Composite(a=BOX, b=BOX), Composite(b=BOX, a=BOX), "key order", T, T),
    ],
)
def test_one_change_is_one_difference_with_its_verdict(a, b, what, forward, backward):
    assert summary(a, b) == [("", what, forward)]
    assert summary(b, a) == [("", what, backward)]


def test_entries_are_compared_by_key():
    a = Composite(arm={"pos": BOX, "old": BOX}, move=Categorical(4))
    b = Composite(arm={"pos": Bounded(-1, 0.5, (3,))}, move=Categorical(5), new=Categorical(2))
    assert summary(a, b) == [
        ("arm.pos", "high", F),
        ("arm.old", "missing", T),
        ("move", "n", T),
        ("new", "added", F),
    ]
    assert str(ts.diff(a, b)).startswith("arm.pos: high 1.0 -> 0.5 (breaking)\n")


def test_a_branch_can_be_neither_added_nor_dropped():
    one, two = ts.OneOf([BOX]), ts.OneOf([BOX, BOX])
    assert summary(one, two) == [("1", "added", F)]
    assert summary(two, one) == [("1", "missing", F)]


def test_a_batch_suits_its_single_spec_only_if_all_entries_lose_the_dim():
    single = Composite(a=BOX, b=Categorical(2))
    assert ts.diff(single.expand(4), single).compatible
    assert not ts.diff(Composite(a=BOX.expand(4, 3), b=Categorical(2)), single).compatible


def test_stacks_are_compared_member_by_member():
    stack = torch.stack([BOX, Bounded(-2, 1, (3,))])
    assert summary(BOX.expand(2, 3), stack) == [("", "kind", T), ("1", "low", T)]


def test_masks_are_lined_up_by_category():
    a = Categorical(2, start=1, mask=[T, F])
    assert ts.diff(a, Categorical(4, mask=[F, T, F, F])).compatible
    assert not ts.diff(a, Categorical(4, mask=[T, F, T, T])).compatible


def test_large_bounds_show_the_first_element_that_differs():
    high = torch.ones(5, 9)
    high[3, 4] = 0.5
    found = ts.diff(Bounded(0, 1, (5, 9)), Bounded(0, high))
    assert str(found) == "spec: high[3, 4] 1.0 -> 0.5 (breaking)"


def test_only_specs_are_compared():
    with pytest.raises(TypeError, match="got a dict"):
        ts.diff(BOX, {})


@given(specs())
def test_a_copy_has_no_differences(spec):
    assert not ts.diff(spec, spec.clone())


@st.composite
def similar_pairs(draw):
    kind, batch = draw(st.sampled_from(KINDS)), draw(st.sampled_from([(), (2,)]))
    other = draw(st.sampled_from([kind, kind, kind, *KINDS[:7]]))
    a, b = draw(specs([kind], batch, 1)), draw(specs([other], batch, 1))
    try:
        return a.float().to(torch.float32), b.float().to(torch.float32)
    except ValueError:
        return a, b


@settings(max_examples=settings().max_examples * 5)
@given(similar_pairs())
def test_differences_follow_equality_and_compatible_is_never_wrong(pair):
    for a, b in (pair, pair[::-1]):
        found = ts.diff(a, b)
        assert (a == b) == all(d.what == "key order" for d in found)
        if found.compatible:
            assert b.is_in(a.rand((20,))), found


def test_a_cast_is_reported_at_the_leaves_alone():
    stack = torch.stack([Composite(x=Unbounded(2)), Composite(x=Unbounded(3))])
    for spec, keys in [(Composite(x=BOX), ["x"]), (stack, ["0.x", "1.x"])]:
        assert summary(spec, spec.double()) == [(key, "dtype", F) for key in keys]


def test_a_notebook_shows_a_table_in_which_text_stays_text():
    a = ts.Composite({"<b>": ts.Unbounded(1, labels=["<i>"]), "n": ts.Categorical(2)})
    b = ts.Composite({"<b>": ts.Unbounded(1, labels=["&lt;"]), "n": ts.Categorical(3)})
    assert cells(ts.diff(a, b))[1:] == [
        ["<b>", "labels", "('<i>',)", "('&lt;',)", "breaking"],
        ["n", "n", "2", "3", "compatible"],
    ]
    assert "no differences" in ts.diff(a, a)._repr_html_()


def test_an_added_composite_shows_its_keys():
    (added,) = ts.diff(ts.Composite(), ts.Composite(obs={"x": ts.Unbounded(1)}))
    assert added.b == "Composite(keys=['x'], shape=())"
