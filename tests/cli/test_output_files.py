"""What `-o` replaces, and what it leaves alone."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import tensorspecs as ts
from tensorspecs.cli import main

SPEC = ts.Composite(x=ts.Binary(shape=(), dtype=torch.bool))
TEXT = ts.to_json(SPEC) + "\n"
COMMANDS = ["infer day2.npz", "convert spec.json"]
SPACE = json.dumps({"type": "Discrete", "n": 2})


@pytest.fixture(autouse=True)
def among_a_spec_and_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ts.save(SPEC, "spec.json")
    np.savez("day2.npz", x=np.ones(4, bool))


def run(line):
    return main(line.split())


def text(content):
    return lambda name: Path(name).write_text(content)


NO_SPECS = {
    "day1.npz": lambda name: np.savez(name, x=np.ones(4)),
    "model.pt": lambda name: torch.save({"spec": SPEC, "weight": torch.ones(2)}, name),
    "model.safetensors": lambda name: save_file({"w": torch.ones(2)}, name, {"spec": TEXT}),
    "metadata.json": text(json.dumps({"observation_space": SPACE, "action_space": SPACE})),
    "config.json": text(json.dumps({"lr": 0.1, "spec": ts.to_dict(SPEC)})),
    "versions.json": text('{"tensorspecs": "0.1"}'),
    "job.yaml": text("kind: Job"),
    "model.yaml": text("kind: graph\nlayers: 3"),
    "specs.log": text(TEXT * 2),
    "train.py": text("import torch"),
}


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("name", NO_SPECS)
def test_a_file_that_is_no_spec_needs_force(name, command, capsys):
    NO_SPECS[name](name)
    before = Path(name).read_bytes()
    os.symlink(name, "link")
    for path in (name, "link"):
        assert run(f"{command} -o {path}") == 2
        assert "--force" in capsys.readouterr().err
    assert Path(name).read_bytes() == before
    assert run(f"{command} -o {name} --force") == 0
    assert ts.load(name) == SPEC


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("empty", ""),
        ("old.json", ts.to_json(ts.Binary(5))),
        ("old.json", '{"tensorspecs": 1, "kind": "mylab.Angle"}'),
    ],
)
def test_a_spec_or_an_empty_file_is_replaced(name, content):
    Path(name).write_text(content)
    assert run(f"convert spec.json -o {name}") == 0
    assert ts.load(name) == SPEC


def test_force_never_replaces_an_input(capsys):
    Path("folder").mkdir()
    os.symlink("../spec.json", "folder/linked.json")
    os.symlink("day2.npz", "link")
    for line in ("day2.npz -o link", "link -o day2.npz", "folder -o folder/linked.json"):
        assert run(f"infer {line} --force") == 2
        assert "never changed" in capsys.readouterr().err


@pytest.mark.parametrize("path", [".", "out/", "spec.json/"])
def test_a_folder_is_no_output(path, capsys):
    assert run(f"infer day2.npz -o {path} --force") == 2
    assert capsys.readouterr().err.startswith(f"error: {path}: ")
    assert sorted(os.listdir()) == ["day2.npz", "spec.json"]


@pytest.mark.parametrize(("path", "printed"), [("-", TEXT), ("/dev/null", "")])
def test_a_stream_gets_only_the_json(path, printed, capfd):
    assert run(f"convert spec.json -o {path}") == 0
    assert capfd.readouterr() == (printed, "")


def test_a_tilde_works_in_every_path(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert run("infer ~/day2.npz --output=~/new.json") == 0
    assert run("check ~/day2.npz --spec=~/new.json") == 0
    assert run("diff ~/new.json ~/spec.json") == run("show ~/new.json") == 0
    assert run("convert ~/new.json -o new.json") == 2
    assert run("convert spec.json --output=~/day2.npz") == 2


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("typed.yaml", "kind: binary  # by hand\nn: 5"),
        ("typed.json", '{"kind": "Binary", "n": 5}'),
        ("weights.pt", "PK"),
    ],
)
def test_only_an_earlier_output_is_replaced_without_force(name, content):
    Path(name).write_text(content)
    assert run(f"convert spec.json -o {name}") == 2
    with pytest.raises(FileExistsError, match="force=True"):
        ts.save(SPEC, name)
    assert Path(name).read_text() == content
    ts.save(SPEC, name, force=True)
    ts.save(SPEC, name)
    assert ts.load(name) == SPEC
