"""Each sample dataset, with one command."""

import json
import re

import pytest
import torch
from dataset_checks.samples import LABELS, edit_json, unpack

import tensorspecs as ts
from tensorspecs.cli import main

FAULTS = {
    "aloha": "episode_1.hdf5, episode 1, step 13: observations.qpos[13, 6] = nan",
    "lerobot_v3_bad": "episode 1, step 4: observation.state[4, 2] (elbow_flex.pos) = nan",
    "log.parquet": "row 17: q1[17] = nan",
}
CLEAN = [
    *("d4rl_hopper.hdf5", "diffusion_policy.zarr", "lerobot_processor", "lerobot_v3_image"),
    *("lerobot_v3_video", "mobile_aloha", "robomimic.hdf5", "shards"),
]


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for variable in ("FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(variable, raising=False)
    return lambda line: (main(line.split()), *capsys.readouterr())


@pytest.mark.parametrize("name", [*FAULTS, *CLEAN])
def test_a_sample_is_checked_and_inferred(run, name):
    unpack(name)
    code, out, _ = run(f"check {name}")
    assert (code, FAULTS.get(name, "ok: ") in out) == (int(name in FAULTS), True)
    assert run(f"infer {name} --per-element -o spec.json")[0] == 0
    assert run(f"check {name} --spec spec.json --finite")[:2] == (code, out)
    assert run(f"stats {name}")[0] == 0


@pytest.mark.parametrize(
    ("name", "spec", "line"),
    [
        (
            "robomimic.hdf5",
            {"actions": ts.Bounded(-1, 1, (7,), dtype=torch.float64)},
            "episode 2, step 5: actions[5, 3] = 1.79 is above 1.0",
        ),
        (
            "lerobot_v3_bad",
            {"action": ts.Bounded(-100, 100, (6,))},
            "episode 0, step 7: action[7, 5] (gripper.pos) = 4095.0 is above 100.0",
        ),
    ],
)
def test_a_value_out_of_range_is_found_against_bounds(run, name, spec, line):
    unpack(name)
    ts.save(ts.Composite(spec), "spec.json")
    code, out, _ = run(f"check {name} --spec spec.json")
    assert (code, line in out) == (1, True)


def test_notices_and_the_flags_for_reading(run):
    unpack("d4rl_hopper.hdf5")
    _, out, err = run("infer d4rl_hopper.hdf5 -o spec.json --ignore infos --ignore *.bias")
    assert err == "note: left out metadata.policy.fc0.weight, whose first dim does not count rows\n"
    assert "infos" not in out
    unpack("robomimic.hdf5")
    assert run("check robomimic.hdf5 --episodes data/demo_0")[1].endswith("ok: 12 rows checked\n")


def test_stats_as_json_and_as_a_table(run, monkeypatch):
    folder = unpack("lerobot_v3_bad")
    stored = json.loads((folder / "meta/stats.json").read_text())["action"]
    data = json.loads(run(f"stats {folder} --json")[1])
    action = data["stats"][0]
    assert (action["key"], tuple(action["labels"]), data["unusual"][0]["episode"]) == (
        ["action"],
        LABELS,
        1,
    )
    for name in ("mean", "std", "min", "max"):
        assert action[name] == pytest.approx(stored[name], rel=1e-4)

    names = [*LABELS[:5], "[red]x\x1b[2J"]
    edit_json(
        folder / "meta/info.json", lambda info: info["features"]["action"].update(names=names)
    )
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    out = re.sub("\x1b\\[[0-9;]*m", "", run(f"stats {folder}")[1])
    assert re.search(r"\[red\]x\\x1b\[2J +215.7 +867.4 +19.23 +4095 +█ {8}▁", out)
