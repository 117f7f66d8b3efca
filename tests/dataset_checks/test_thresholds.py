"""Each threshold that the manual states about datasets, just below it and just above it."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from dataset_checks.samples import edit_json, set_value, unpack

import tensorspecs as ts

RANDOM = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


# Unusual episodes


def moving(rows=6, width=2):
    return np.linspace(1, 2, rows)[:, None] * np.ones(width)


def unusual(*episodes):
    for number, x in enumerate(episodes):
        np.savez(f"episode_{number}.npz", x=x)
    return [(found.episode, found.reason.split()[1]) for found in ts.stats(".").unusual]


def with_a_row_of_zeros():
    return np.concatenate([moving(), np.zeros((1, 2))])


@pytest.mark.parametrize(
    ("odd", "word"), [(np.ones((6, 2)), "frozen:"), (with_a_row_of_zeros(), "all")]
)
@pytest.mark.parametrize(("others", "is_rare"), [(3, False), (4, True)])
def test_at_most_a_third_of_the_episodes_are_like_that(odd, word, others, is_rare):
    assert unusual(odd, odd, *[moving()] * others) == [(0, word), (1, word)] * is_rare


@pytest.mark.parametrize(("factor", "found"), [(14.9, 0), (15.1, 1), (1 / 14.9, 0), (1 / 15.1, 1)])
def test_another_scale_is_15_times_off(factor, found):
    assert unusual(moving() * factor, moving(), moving()) == [(0, "on")] * found


@pytest.mark.parametrize(("scaled", "found"), [(2, 0), (3, 1)])
def test_another_scale_has_over_half_of_the_joints(scaled, found):
    for number, x in enumerate(RANDOM.uniform(1, 2, (3, 6, 4))):
        x[:, :scaled] *= 1 if number else 100
        np.savez(f"episode_{number}.npz", state=x)
    assert [odd.reason.split()[1] for odd in ts.stats(".").unusual].count("on") == found


@pytest.mark.parametrize(("rows", "others", "found"), [(4, 2, 0), (5, 1, 0), (5, 2, 1)])
@pytest.mark.parametrize("make", [lambda rows: np.ones((rows, 2)), lambda rows: moving(rows) * 999])
def test_it_takes_five_rows_and_three_episodes(make, rows, others, found):
    assert len(unusual(make(rows), *[moving()] * others)) == found


@pytest.mark.parametrize(("width", "found"), [(1, 0), (2, 1)])
def test_a_single_number_is_never_frozen(width, found):
    assert len(unusual(np.ones((6, width)), *[moving(width=width)] * 2)) == found


# Rows


@pytest.mark.parametrize(
    ("shape", "ok"), [((), True), (1, True), ((1, 2), False), (2, False), (10, True), (99, False)]
)
def test_only_a_single_number_need_not_have_the_rows_of_the_others(shape, ok):
    np.savez("a.npz", action=np.ones(10), other=np.ones(shape))
    report = ts.check_dataset("a.npz")
    assert (report.ok, "unequal length" in str(report)) == (ok, not ok)


@pytest.mark.parametrize(("length", "ok"), [(9, False), (10, True), (11, True), (12, False)])
def test_observations_may_have_one_row_more(length, ok):
    np.savez("a.npz", action=np.ones(10, "f4"), state=np.ones(length, "f4"))
    spec = ts.Composite(action=ts.Unbounded(()), state=ts.Unbounded(()))
    assert ts.check_dataset("a.npz", spec).ok == ok


# Inferred specs


@pytest.mark.parametrize(
    ("data", "kind"),
    [
        (torch.tensor([0, 255]), ts.Categorical),
        (torch.tensor([0, 256]), ts.Bounded),
        (torch.tensor([-1, 3]), ts.Bounded),
        (torch.eye(3, dtype=torch.int64), ts.Bounded),
        (torch.eye(3, dtype=torch.int64)[[0, 1, 2, 0]], ts.OneHot),
    ],
)
def test_the_ends_of_categories_and_one_hots(data, kind):
    assert isinstance(ts.infer(data), kind)


@pytest.mark.parametrize(("shape", "high"), [((4,), 7), ((2, 2), 255)])
def test_an_image_has_two_dims(shape, high):
    assert ts.infer(torch.full((3, *shape), 7, dtype=torch.uint8)).high.max() == high


# Statistics


def stats_of(rows, width):
    np.save("a.npy", RANDOM.random((rows, width), "f4"))
    return ts.stats("a.npy")


@pytest.mark.parametrize(("rows", "width", "exact"), [(4096, 512, 1), (4097, 2, 0), (4096, 513, 0)])
def test_quantiles_are_exact_for_4096_rows_of_512_elements(rows, width, exact):
    assert (stats_of(rows, width).quantile_error == 0) == exact


def test_rows_of_up_to_16384_elements_have_quantiles():
    assert stats_of(2, 16384).quantile(0.5).shape == (16384,)
    with pytest.raises(ts.SpecError, match="no quantiles"):
        stats_of(2, 16385).quantile(0.5)


@pytest.mark.parametrize(("width", "lines"), [(32, 32), (33, 1)])
def test_more_than_32_elements_share_a_line(width, lines):
    assert len(str(stats_of(2, width)).splitlines()) == 1 + lines


# LeRobot


@pytest.mark.parametrize(("seconds", "ok"), [(0.9e-4, True), (1.1e-4, False)])
def test_a_timestamp_is_right_to_a_tenth_of_a_millisecond(seconds, ok):
    folder = unpack("so101_v3")
    set_value(folder, 0, "timestamp", 3, 3 / 30 + seconds)
    assert ts.check_dataset(folder).ok == ok


@pytest.mark.parametrize("name", ["mean", "std"])
@pytest.mark.parametrize(("share", "ok"), [(0.009, True), (0.011, False)])
def test_stored_statistics_are_right_to_a_hundredth_of_the_deviation(name, share, ok):
    file = Path(unpack("so101_v3"), "meta/stats.json")
    std = json.loads(file.read_text())["action"]["std"][0]

    def shift(stats):
        stats["action"][name][0] += share * std

    edit_json(file, shift)
    assert ts.check_dataset(file.parents[1]).ok == ok
