"""Specs and reports as tables in a notebook."""

from xml.etree import ElementTree

import pytest
import torch
from hypothesis import given

import tensorspecs as ts
from tensorspecs.core import html
from tensorspecs.testing import specs

MARKUP = "<script>a & b</script>"
TAGS = {"table", "caption", "thead", "tbody", "tr", "th", "td"}


def cells(shown):
    """The text of the body's rows. The table must be well formed, and hold no other markup."""
    table = ElementTree.fromstring(shown if isinstance(shown, str) else shown._repr_html_())
    assert {element.tag for element in table.iter()} <= TAGS
    return [[cell.text or "" for cell in row] for row in table.find("tbody")]


def test_a_leaf_is_one_row():
    row = ["Bounded", "(2,)", "float32", "cpu", "low=-1, high=[1.0, 2.0]"]
    assert cells(ts.Bounded(-1, [1, 2])) == [row]


def test_every_leaf_of_a_tree_has_a_row_under_its_key():
    spec = ts.Composite(
        arm=ts.Composite(pos=ts.Unbounded(3), spare=None, empty=ts.Composite()),
        path=ts.Sequence(ts.Composite(move=ts.Categorical(4)), max_len=5),
        act=ts.OneOf([ts.Binary(2), ts.Text(3)]),
        team=torch.stack([ts.Composite(a=ts.Binary(1)), ts.Composite(b=ts.Binary(1))]),
        either=ts.Choice([ts.Bounded(0, 1, ()), ts.Bounded(5, 6, ())]),
    )
    rows = {row[0]: row[1:] for row in cells(spec)}
    assert {key: row[0] for key, row in rows.items()} == {
        "arm.pos": "Unbounded",
        "arm.spare": "None",
        "arm.empty": "Composite",
        "path": "Sequence",
        "path.items.move": "Categorical",
        "act": "OneOf",
        "act.0": "Binary",
        "act.1": "Text",
        "team": "StackedComposite",
        "team[0].a": "Binary",
        "team[1].b": "Binary",
        "either": "Choice",
        "either[0]": "Bounded",
        "either[1]": "Bounded",
    }
    assert rows["path"][-1] == "max_len=5"
    assert rows["either[1]"][-1] == "low=5, high=6"


@given(specs())
def test_any_spec_is_shown_and_left_as_it_was(spec):
    before = spec.clone()
    assert len({len(row) for row in cells(spec)}) <= 1
    assert spec == before


def test_no_tensor_is_made_for_a_huge_spec_on_an_absent_device():
    spec = ts.Composite(x=ts.Bounded(0, torch.arange(1.0, 21.0)).expand(10**9, 10**6, 20))
    (row,) = cells(spec.to("cuda:7"))
    assert row[2:] == ["(1000000000, 1000000, 20)", "float32", "cuda:7", "low=0, high=<20 float32>"]


def test_edits_are_shown_but_not_applied():
    spec = ts.Bounded(0, 1, (2,))
    spec.high[1] = 3
    assert cells(spec)[0][-1] == "low=0, high=[1.0, 3.0]"
    spec.low = 9  # above `high`, which is an error only at the next use
    assert "low=9" in cells(spec)[0][-1]


def test_a_users_kind_shows_its_fields():
    class Tagged(ts.Simplex):
        tag = ts.Static(str, default=MARKUP)

    spec = Tagged(3)
    spec.tag = "<b>"
    assert cells(spec) == [["Tagged", "(3,)", "float32", "cpu", "tag='<b>'"]]


def test_users_text_stays_text():
    arm = ts.Bounded(0, 1, (1,), labels=[MARKUP], units=MARKUP)
    spec = ts.Composite({MARKUP: arm, "note": ts.NonTensor(example_data=MARKUP)})
    first, second = cells(spec)
    assert (first[0], first[-1].count(MARKUP), second[-1].count(MARKUP)) == (MARKUP, 2, 1)
    report = spec.check({MARKUP: torch.tensor([2.0]), "note": "x"})
    assert cells(report) == [
        [f"{MARKUP}[0] ({MARKUP})", f"2.0 {MARKUP}", report.violations[0].reason, "1 of 1 values"]
    ]
    assert MARKUP in cells(ts.Text(30, charset="ab").check(MARKUP))[0][1]
    assert cells(html.table([MARKUP], [["\x00"]], caption=MARKUP)) == [["\\x00"]]


def test_the_report_of_a_dataset_names_files_and_what_was_not_read():
    violation = ts.Violation(("a",), (4,), 7, "is too large", 2, 9, MARKUP, episode=1, row=4)
    report = ts.Report((violation,), (ts.Unread("b.h5", "is cut short", (2,)),), rows=9)
    assert cells(report) == [
        ["b.h5, episode 2", "", "", "not checked: is cut short", ""],
        [f"{MARKUP}, episode 1, step 4", "a[4]", "7", "is too large", "2 of 9 values"],
    ]
    assert cells(ts.Report()) == [["ok"]]


@pytest.mark.parametrize("count", [html.MAX_ROWS, html.MAX_ROWS + 1])
def test_a_long_table_says_that_it_is_cut_short(count):
    rows = cells(html.table(["n"], ([n] for n in range(count))))
    assert len(rows) == count
    assert ("print()" in rows[-1][0]) == (count > html.MAX_ROWS)
