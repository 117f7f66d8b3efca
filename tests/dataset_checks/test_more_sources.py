"""RLDS, imitation's rollouts, ManiSkill and CSV logs."""

import json
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from dataset_checks.samples import edit_json, unpack, write_maniskill, write_rollouts

import tensorspecs as ts
from tensorspecs.datasets import chunks
from tensorspecs.datasets.formats import find_source
from tensorspecs.datasets.formats.disk import OpenFiles

SHARD = "arm-train.tfrecord-00000-of-00001"


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def places(report):
    return [(found.episode, found.key, found.index) for found in report.violations]


def test_rlds_gives_the_values_that_tensorflow_datasets_was_given():
    source = find_source(str(unpack("rlds")))
    with OpenFiles() as files:
        opened = next(source.read(files, source.parts(files, None)[0]))
        steps = chunks.read(opened.arrays, range(1))
    number = int(steps["action"][0, 1])
    random = np.random.default_rng(number)
    written = {
        "image": random.integers(0, 255, (8, 6, 3), "u1"),
        "depth": random.integers(0, 60000, (4, 4, 1), "u2"),
        "fdepth": random.random((4, 4, 1), "f4"),
        "state": random.random(3, "f4"),
        "pose": random.random((2, 2)).astype("f4").astype("f8"),  # a record has no float64
        "packed": random.random((2, 3)),
        "raw": random.integers(-9, 9, 2, "i2"),
        "mask": random.integers(0, 255, 2, "u1"),
    }
    for name, x in written.items():
        np.testing.assert_array_equal(steps["observation"][name][0].numpy(), x, strict=True)
    assert (opened.length, steps["is_first"].tolist()) == (5 + number, [True])


def test_rlds_is_checked_through_all_splits():
    report = ts.check_dataset(unpack("rlds"), ts.Composite(language_instruction=ts.Text(4)))
    assert (places(report), report.rows, report.unread) == ([(3, ("action",), (2, 2))], 26, ())


def flip_a_bit(folder):
    data = bytearray((folder / SHARD).read_bytes())
    data[100] ^= 1
    (folder / SHARD).write_bytes(data)


def miscount(folder):
    edit_json(folder / "dataset_info.json", lambda info: info["splits"][0].update(shardLengths=[4]))


@pytest.mark.parametrize(
    ("damage", "line"),
    [
        (flip_a_bit, f"episode 0: {SHARD} fails a checksum"),
        (miscount, "has 3 episodes, but dataset_info.json says 4"),
        (lambda at: (at / SHARD).write_bytes((at / SHARD).read_bytes()[:-9]), "is truncated"),
        (lambda at: (at / SHARD).unlink(), f"has lost its {SHARD}"),
        (lambda at: (at / "features.json").unlink(), "has lost its features.json"),
    ],
)
def test_damaged_rlds(damage, line):
    damage(folder := unpack("rlds"))
    assert line in str(ts.check_dataset(folder).unread[0])


def test_imitations_rollouts_have_a_final_observation_each():
    arrays = write_rollouts("a.npz")
    arrays["obs"][12, 1] = arrays["acts"][11, 0] = np.nan
    np.savez_compressed("a.npz", **arrays)
    report = ts.check_dataset("a.npz")
    assert (places(report), report.rows) == ([(2, ("acts",), (0, 0)), (1, ("obs",), (7, 1))], 20)
    np.savez("a.npz", **arrays | {"obs": arrays["obs"][:20]})
    assert "obs has 20 rows, but 20 actions in 3 episodes need 23" in str(ts.check_dataset("a.npz"))
    np.savez("a.npz", **arrays | {"indices": [11, 4]})
    assert "do not divide" in str(ts.check_dataset("a.npz"))


def test_maniskill_has_final_states_and_is_held_to_its_list():
    write_maniskill("a.h5")
    episodes = [{"episode_id": number, "elapsed_steps": 5 + number} for number in range(3)]
    Path("a.json").write_text(json.dumps({"episodes": episodes}))
    assert (ts.check_dataset("a.h5").ok, ts.stats("a.h5").rows) == (True, 18)
    with h5py.File("a.h5", "a") as file:
        file["traj_1/env_states/actors/cube"][6, 2] = np.nan
        del file["traj_2"], file["traj_0/obs"]
        file["traj_0/obs"] = np.ones((5, 3))
    report = ts.check_dataset("a.h5")
    assert places(report) == [(1, ("env_states", "actors", "cube"), (6, 2))]
    assert [unread.reason for unread in report.unread] == [
        "obs has 5 rows, but 5 actions need 6",
        "has no traj_2, which a.json lists",
    ]


LOG = "time,pan,mode,task\n0,1.5,1,pick\n0.1,nan,2,pick\n0.2,,7,place\n"


@pytest.mark.parametrize(
    "text",
    [
        LOG.replace("\n", ",\n"),
        LOG.replace("place", ""),
        LOG.replace(",", ";"),
        LOG.replace(",", "\t"),
        "\ufeff" + LOG.replace("\n", "\r\n"),
    ],
)
def test_a_log_in_any_dialect_gets_the_dtypes_of_its_spec(text):
    Path("it's [1].csv").write_bytes(text.encode())
    spec = ts.Composite(
        time=ts.Bounded(0, 1, ()), mode=ts.Categorical(3), task=ts.Text(5, min_length=0)
    )
    report = ts.check_dataset("it's [1].csv", spec)
    assert ([(v.key, v.row) for v in report.violations], report.unread) == (
        [(("mode",), 2), (("pan",), 1), (("pan",), 2)],
        (),
    )
    assert ts.infer("it's [1].csv")["mode"].dtype is torch.float64


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("a;b\n1;1,5\n2;2,5\n", "b has '1,5' in row 0; write numbers as"),
        ("a,b\n1,1\n2,2\n3,oops\n", "b has 'oops' in row 2"),
        ("a,b\n1,1\n2,2\n3\n", "line 4 is no row"),
        ("a,b\n", "has no"),
    ],
)
def test_a_log_whose_numbers_would_pass_as_text_is_refused(text, line):
    Path("a.csv").write_text(text)
    assert line in ts.check_dataset("a.csv").unread[0].reason


def test_a_list_beside_other_data_is_no_log():
    folder = unpack("shards")
    (folder / "scores.csv").write_text(LOG)
    report = ts.check_dataset(folder)
    assert (report.ok, report.notes[0]) == (True, "left out other files: shards/scores.csv")
