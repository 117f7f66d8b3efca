import math

import pytest
import torch
from hypothesis import given

import tensorspecs as ts
from tensorspecs import Bounded, Categorical, Composite, Unbounded
from tensorspecs.testing.strategies import specs

ARM = Bounded([-3.14, 1e-6], [0.1, 100.3], labels=["pan", "grip"], units=["rad", "mm"])
BOX = Bounded(-1, 1, (2,))
TREE = Composite(arm=ARM, move=Categorical(3))
LARGEST = torch.finfo(torch.float32).max
TEAM = torch.stack([Composite(a=BOX), Composite(a=ARM)])


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (TREE, TREE.to("cuda:7").half()),
        (TREE.half(), TREE.bfloat16()),
        (Bounded(0, 0.1, (1,), dtype=torch.float64), Bounded(0, 0.1, (1,))),
        (Bounded(0, LARGEST, (1,)).half(), Bounded(0, math.inf, (1,))),
        (TREE.expand(8), TREE.expand(2, 64)),
        (TREE.expand(8), TREE),
        (TREE, Composite(free=None, arm=ARM, move=Categorical(3), data_cls=dict)),
        (Categorical(3), Categorical(3, dtype=torch.int8, mask=[True, False, True])),
        (ts.Sequence(ARM, max_len=2), ts.Sequence(ARM, max_len=2).half()),
        (ts.Sequence(ARM, max_len=2), ts.Sequence(ARM, max_len=9)),
        (ts.Graph(ARM, ARM, 2, 3), ts.Graph(ARM, ARM)),
        (ts.Choice([ARM, BOX]), ts.Choice([ARM, BOX]).half().to("cuda:1")),
        (TEAM, TEAM.half()),
        (Unbounded(2), Unbounded(2).half()),
    ],
)
def test_differences_that_leave_the_meaning_of_weights(a, b):
    for differences in (ts.diff(a, b, for_policy=True), ts.diff(b, a, for_policy=True)):
        assert differences
        assert differences.compatible, str(differences)


@pytest.mark.parametrize(
    ("a", "b", "what"),
    [
        (BOX, Bounded(-2, 1, (2,)), "low"),
        (BOX, Bounded(-1, 1.0000001, (2,)), "high"),
        (BOX, Bounded(-1, 1.002, (2,)).half(), "high"),
        (Bounded(0, 1e6, (1,)), Bounded(0, 1e6, (1,)).half(), "high"),
        (Bounded(0, 65504, (1,)), Bounded(0, 65504, (1,)).half(), "dtype"),
        (BOX, BOX.to(torch.int8), "dtype"),
        (BOX, Unbounded(2), "kind"),
        (BOX.expand(4, 2), BOX, "shape"),
        (BOX, Bounded(-1, 1, labels=["x", "y"]), "labels"),
        (Unbounded(2, labels=["x", "y"]), Unbounded(2, labels=["y", "x"]), "labels"),
        (Unbounded(2, units="rad"), Unbounded(2, units="deg"), "units"),
        (Categorical(3), Categorical(4), "n"),
        (ts.OneHot(3), ts.OneHot(3, start=1), "start"),
        (TREE, Composite(move=Categorical(3), arm=ARM), "key order"),
        (Composite(a=BOX, shape=(2,)), Composite(a=BOX), "shape"),
        (Composite(a=BOX.expand(4, 2), shape=(4,)), Composite(a=BOX.expand(4, 2)), "shape"),
        (ts.Stacked(BOX, BOX), BOX.expand(2, 2), "kind"),
        (ts.Choice([ARM, BOX]), ts.Choice([BOX, ARM]), "choices"),
    ],
)
def test_differences_that_change_it(a, b, what):
    for differences in (ts.diff(a, b, for_policy=True), ts.diff(b, a, for_policy=True)):
        assert [d.what for d in differences if not d.compatible] == [what]


def test_a_missing_entry_changes_the_layout():
    assert ts.diff(TREE, Composite(arm=ARM)).compatible
    assert not ts.diff(TREE, Composite(arm=ARM), for_policy=True).compatible


@given(specs())
def test_a_device_and_a_wider_float_never_matter(spec):
    assert ts.diff(spec, spec.double().to("cuda:7"), for_policy=True).compatible


def test_data_breaks_if_its_elements_mean_something_else():
    plain, named = Unbounded(2), Unbounded(2, labels=["x", "y"])
    assert ts.diff(plain, named).compatible
    assert ts.diff(named, plain).compatible
    assert not ts.diff(Bounded(0, 1, labels=["y", "x"]), named).compatible
    assert str(ts.diff(named, named[::-1])) == "spec: labels ('x', 'y') -> ('y', 'x') (breaking)"


def test_many_labels_are_compared_at_their_first_change():
    spec = Unbounded(40, labels=[f"q{i}" for i in range(40)])
    swapped = spec[[*range(38), 39, 38]]
    assert str(ts.diff(spec, swapped)) == "spec: labels[38] 'q38' -> 'q39' (breaking)"
