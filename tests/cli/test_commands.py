import json
import math
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
import tomllib
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from dataset_checks.clusters import local_cluster
from dataset_checks.recording import Sampler, push_one_action, record
from gymnasium import spaces

import tensorspecs as ts
from tensorspecs.cli import inputs, main

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())
SPEC = ts.Composite(arm={"pos": ts.Bounded(-1, 1, (2,))}, move=ts.Categorical(4))


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Runs a command among a spec, a good and a bad file, giving its code and its two streams."""
    monkeypatch.chdir(tmp_path)
    for variable in ("FORCE_COLOR", "TTY_COMPATIBLE", "NO_COLOR"):
        monkeypatch.delenv(variable, raising=False)
    ts.save(SPEC, "spec.json")
    pos = np.zeros((3, 2), "f4")
    np.savez("good.npz", **{"arm/pos": pos}, move=np.arange(3))
    pos[2] = math.nan, 1.5
    np.savez("bad.npz", **{"arm/pos": pos}, move=np.arange(3))

    def run(line):
        try:
            code = main(line.split())
        except SystemExit as stop:
            code = stop.code
        return code, *capsys.readouterr()

    return run


@pytest.fixture
def terminal(run, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")


def test_show_prints_a_tree(run):
    assert run("show spec.json") == (
        0,
        "Composite(shape=())\n"
        "├── arm: Composite(shape=())\n"
        "│   └── pos: Bounded(low=-1, high=1, shape=(2,), dtype=float32, device=cpu)\n"
        "└── move: Categorical(n=4, shape=(), dtype=int64, device=cpu)\n",
        "",
    )


def test_the_specs_in_a_checkpoint_are_found(run):
    torch.save({"weights": torch.ones(2), "spec": SPEC}, "one.pt")
    torch.save({"arm": SPEC["arm"], "step": 3, "move": SPEC["move"]}, "two.pt")
    assert (
        run("diff one.pt spec.json") == run("diff two.pt spec.json") == (0, "no differences\n", "")
    )


def test_two_specs_under_one_key_are_refused(run):
    torch.save({1: SPEC["arm"], "1": SPEC["move"]}, "two.pt")
    assert "two of its specs have the same key" in run("show two.pt")[2]


def test_check_exits_with_what_it_found(run):
    assert run("check good.npz --spec spec.json") == (0, "ok: 3 rows checked\n", "")
    code, out, err = run("check good.npz bad.npz --spec spec.json")
    assert (code, err) == (1, "")
    assert out.splitlines() == [
        "bad.npz, row 2: arm.pos[2, 1] = 1.5 is above 1.0 (1 of 12 values)",
        "bad.npz, row 2: arm.pos[2, 0] = nan is not a number (1 of 12 values)",
        "failed: 6 rows checked, violations in 1 key",
    ]
    code, out, err = run("check gone.npz bad.npz --spec spec.json")
    assert (code, err) == (2, "error: gone.npz: does not exist\n")
    assert "is above 1.0" in out


def test_batch_dims_are_named_and_taken(run):
    np.savez("deep.npz", **{"arm/pos": np.zeros((3, 5, 2), "f4")}, move=np.zeros((3, 5), int))
    code, out, _ = run("check deep.npz --spec spec.json")
    assert (code, out.count("(--batch-dims 2)")) == (1, 2)
    assert run("check deep.npz --spec spec.json --batch-dims 2")[:2] == (0, "ok: 15 rows checked\n")
    assert run("infer deep.npz -o new.json --batch-dims 2")[0] == 0
    assert ts.load("new.json")["arm", "pos"].shape == (2,)


def test_json_reports_are_standard_json(run):
    code, out, _ = run("check bad.npz gone.npz --spec spec.json --json")
    report = json.loads(out, parse_constant=pytest.fail)
    assert (code, report["ok"], report["rows"]) == (2, False, 3)
    assert report["unread"] == [{"file": "gone.npz", "reason": "does not exist", "episodes": []}]
    assert report["violations"][1] == {
        "key": ["arm", "pos"],
        "index": [2, 0],
        "value": "nan",
        "reason": "is not a number",
        "count": 1,
        "total": 6,
        "file": "bad.npz",
        "episode": None,
        "row": 2,
    }


@pytest.mark.parametrize("storage", ["hdf5", "arrow", "parquet"])
def test_a_minari_dataset_is_clean_until_one_action_is_out_of_range(run, storage):
    good = record(Path("good").absolute(), "Pendulum-v1", storage).relative_to(Path.cwd())
    record(Path("bad").absolute(), "Pendulum-v1", storage, spoil=push_one_action)
    counts = "episodes: 3 to keep, 0 to review, 0 to drop"
    assert run(f"check {good}")[:2] == (0, f"{counts}\nok: 60 rows checked\n")
    assert run(f"diff {good} gym:Pendulum-v1")[0] == 0
    for option in ("", "--spec gym:Pendulum-v1"):
        code, out, _ = run(f"check bad/{storage}-v0 {option}")
        assert code == 1
        assert "episode 1, step 7: actions[7, 0] = 2.5 is above 2.0 (1 of 60 values)" in out


def test_workers_and_a_scheduler_print_the_same(run):
    line = "check bad.npz good.npz bad.npz --spec spec.json --json"
    expected = run(line)[:2]
    assert run(f"{line} --workers 2")[:2] == expected
    with local_cluster(processes=False) as cluster:
        assert run(f"{line} --scheduler {cluster.scheduler_address}")[:2] == expected


def test_a_scheduler_that_does_not_answer_is_one_line(run, monkeypatch):
    monkeypatch.setattr(inputs, "CONNECT_SECONDS", 0.2)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{deaf.getsockname()[1]}"
        code, _, err = run(f"check good.npz --spec spec.json --scheduler {address}")
    assert (code, err.count("\n")) == (2, 1)
    assert "cannot reach a Dask scheduler" in err


def test_diff_gives_lines_or_json(run):
    ts.save(ts.Composite(arm=SPEC["arm"], move=ts.Categorical(5)), "wider.json")
    assert run("diff spec.json wider.json")[:2] == (
        1,
        "move: n 4 -> 5 (compatible)\n"
        "compatible: data for the first spec is valid for the second\n",
    )
    code, out, _ = run("diff wider.json spec.json --json")
    row = {"key": ["move"], "what": "n", "a": "5", "b": "4", "compatible": False, "index": []}
    assert (code, json.loads(out)) == (1, {"compatible": False, "differences": [row]})


def test_infer_writes_a_spec_that_the_data_passes(run):
    assert run("infer good.npz bad.npz -o new.json")[0] == 0
    assert run("check good.npz --spec new.json")[0] == 0
    code, out, _ = run("check bad.npz --spec new.json --json")
    assert (code, [found["value"] for found in json.loads(out)["violations"]]) == (1, ["nan"])
    assert ts.load("new.json")["move"] == ts.Categorical(3)


def test_convert_moves_and_casts(run):
    assert run("convert spec.json -o new.json --device cuda:7 --dtype float16")[0] == 0
    assert ts.load("new.json") == SPEC.half().to("cuda:7")
    assert run("convert spec.json -o new.json --dtype int8")[0] == 0
    assert ts.load("new.json") == SPEC.to(torch.int8)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("show gone.json", "gone.json"),
        ("show good.npz", "good.npz"),
        ("show gym:Nothing-v0", "cannot be made"),
        ("show gym:this:Env-v0", "use gym:Env-v0 --import this"),
        ("show spec.json --import nothing_at_all", "cannot import"),
        ("check spec.json --spec spec.json", "no known format"),
        ("infer gone.npz -o new.json", "gone.npz: does not exist"),
        ("infer good.npz -o good.npz", "never changed"),
        ("convert spec.json -o spec.json", "never changed"),
        ("convert spec.json -o gone/new.json", "No such file"),
        ("convert spec.json -o new.json --dtype complex64", "not supported"),
        ("convert spec.json -o new.json --device gpu", "is no device"),
    ],
)
def test_unusable_input_is_one_line(run, line, cause):
    code, out, err = run(line)
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert cause in err


@pytest.mark.parametrize(
    "line",
    [
        "",
        "check good.npz --workers 0",
        "check good.npz --steps 5",
        "check good.npz gym:CartPole-v1",
        "check gym:CartPole-v1 --workers 2",
        "check gym:CartPole-v1 --batch-dims 2",
    ],
)
def test_a_mistake_in_usage_exits_with_2(run, line):
    code, _, err = run(line)
    assert code == 2
    assert err.startswith("usage:")


def test_a_terminal_gets_a_progress_bar_and_a_table(run, terminal):
    assert "100%" in run("check good.npz --spec spec.json")[2]
    assert "──" in run("diff spec.json gym:CartPole-v1")[1]


@pytest.mark.parametrize(
    "line", ["show odd.json", "diff spec.json odd.json", "check good.npz --spec odd.json"]
)
def test_markup_and_escape_codes_in_keys_print_as_text(run, terminal, line):
    ts.save(ts.Composite({"[/b]:dog:\x1b[2J": ts.Binary(1)}), "odd.json")
    out = run(line)[1]
    assert "\x1b[2J" not in out
    assert r"[/b]:dog:\x1b[2J" in re.sub("\x1b\\[[0-9;]*m", "", out)


# Live environments

BOX = spaces.Box(-1, 1, (2,))
NEST = spaces.Dict(
    pair=spaces.Tuple([BOX, spaces.Discrete(3)]),
    word=spaces.Text(4),
    items=spaces.Sequence(BOX),
    either=spaces.OneOf([BOX, spaces.Discrete(2)]),
    graph=spaces.Graph(BOX, spaces.Discrete(2)),
)


@pytest.fixture
def roll(run, monkeypatch):
    def roll(space, change=None):
        spec = gym.envs.registration.EnvSpec("Own-v0", lambda: Sampler(space, change=change))
        monkeypatch.setitem(gym.registry, "Own-v0", spec)
        return run("check gym:Own-v0 --steps 12 --seed 1 --strict")

    return roll


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1", "Blackjack-v1", "FrozenLake-v1"])
def test_a_sound_environment_is_clean(run, env):
    assert run(f"check gym:{env} --steps 50 --strict") == (0, "ok: 50 steps checked\n", "")


def test_every_space_can_be_rolled_out(roll):
    assert roll(NEST) == (0, "ok: 12 steps checked\n", "")


def at_step_3(change):
    return lambda observation, step: change(observation) if step == 3 else observation


@pytest.mark.parametrize(
    ("space", "change", "line"),
    [
        (
            BOX,
            lambda x: x * 0 + 4,
            "step 3: observations[3, 0] = 4.0 is above 1.0 (4 of 30 values)",
        ),
        (BOX, lambda x: x.astype("f8"), "observations has dtype float64, not float32"),
        (BOX, lambda x: x[None], "step 3: observations has shape (1, 2), not (2,)"),
        (BOX, lambda x: None, "step 3: observations is a NoneType that cannot be read"),
        (spaces.Discrete(2), lambda x: 2, "step 3: observations[3] = 2 is above 1"),
        (spaces.Dict(a=BOX), lambda x: {}, "step 3: observations.a is missing"),
        (spaces.Dict(a=BOX), lambda x: x | {"b": 1}, "observations.b is not in the spec"),
    ],
)
def test_a_bad_observation_is_found_by_episode_and_step(roll, space, change, line):
    code, out, _ = roll(space, at_step_3(change))
    assert code == 1
    assert out.startswith("gym:Own-v0, episode 0")
    assert line in out


def test_an_environment_that_raises_is_not_clean(roll):
    code, _, err = roll(BOX, at_step_3(lambda x: 1 / 0))
    assert code == 2
    assert err == "error: gym:Own-v0: raised ZeroDivisionError: division by zero, after 2 steps\n"


def test_what_an_environment_prints_stays_out_of_the_report(roll):
    _, out, err = roll(BOX, at_step_3(lambda x: print("hello") or x))
    assert (out, err) == ("ok: 12 steps checked\n", "hello\n" * 2)


@pytest.mark.parametrize(
    ("spec", "code", "line"),
    [
        (ts.Composite(goal=ts.Binary(1)), 1, "goal is missing"),
        (ts.Composite(infos={"goal": ts.Binary(1)}), 1, "infos.goal is missing"),
        (ts.Composite(terminations=ts.Categorical(1)), 1, "= 1 is above 0"),
        (ts.Unbounded(4), 2, "must be a Composite"),
    ],
)
def test_a_rollout_checks_all_that_the_spec_names(run, spec, code, line):
    ts.save(spec, "steps.json")
    result = run("check gym:CartPole-v1 --spec steps.json --steps 100")
    assert result[0] == code
    assert line in result[1] + result[2]


def test_a_seed_repeats_a_rollout(run):
    ts.save(ts.Composite(observation=ts.Bounded(-1, 1, (3,))), "narrow.json")
    first, again, other = (
        run(f"check gym:Pendulum-v1 --spec narrow.json --steps 30 --seed {seed}")
        for seed in (1, 1, 2)
    )
    assert first == again != other


# In a process of its own


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=False)


@pytest.mark.parametrize("flags", ["--help", "check --help"])
def test_help_does_not_import_torch(flags):
    module, function = PROJECT["project"]["scripts"]["tensorspecs"].split(":")
    script = f"from {module} import {function}; {function}()"
    done = python("-X", "importtime", "-c", script, *flags.split())
    assert done.returncode == 0
    assert "tensorspecs" in done.stdout
    assert not re.search(r"\| +(torch|numpy)$", done.stderr, re.MULTILINE)


def test_the_console_script_is_installed():
    script = shutil.which("tensorspecs", path=Path(sys.executable).parent)
    assert ts.__version__ in subprocess.check_output([script, "--version"], text=True)


BASE_INSTALL = """
import sys
extras = "distributed gymnasium h5py minari PIL pyarrow safetensors torchrl"
sys.modules.update(dict.fromkeys(extras.split()))
from tensorspecs.cli import main
lines = "show spec.json", "check bad.npz --spec spec.json", "check a.h5 --spec spec.json"
print([main(line.split()) for line in lines])
"""


def test_json_and_npz_need_no_extra_and_hdf5_names_its_own(run):
    Path("a.h5").write_text("x")
    done = python("-c", BASE_INSTALL)
    assert done.stdout.endswith("[0, 1, 2]\n")
    assert "extra [hdf5]" in done.stderr


SLOW_WORKERS = """
import multiprocessing, os, pathlib, time
if multiprocessing.parent_process():
    pathlib.Path(f"{os.getpid()}.pid").touch()
    time.sleep(100)
"""


def test_ctrl_c_ends_the_workers(run):
    Path("slow.py").write_text(SLOW_WORKERS)
    line = f"-m tensorspecs check {'good.npz ' * 20} --spec spec.json --workers 2 --import slow"
    options = {"stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    # A background job inherits SIGINT as ignored, unlike a command in a terminal.
    options["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen([sys.executable, *line.split()], **options) as command:
        while command.poll() is None and not any(Path().glob("*.pid")):
            time.sleep(0.05)
        os.killpg(command.pid, signal.SIGINT)
        # The workers share the pipe, which therefore ends only when they have.
        assert "InvalidStateError" not in command.communicate(timeout=60)[1]
        assert command.returncode == 130


def test_diff_for_a_policy_passes_only_what_keeps_the_meaning_of_weights(run):
    arm = ts.Bounded(0, 3.14, labels=["[red]pan", "lift"], units="rad")
    for name, spec in {"arm": arm, "half": arm.half(), "reversed": arm[::-1]}.items():
        ts.save(spec, f"{name}.json")
    assert "labels=('[red]pan', 'lift'), units='rad'" in run("show arm.json")[1]
    assert run("diff arm.json half.json")[0] == 1
    assert run("diff arm.json half.json --for-policy")[0] == 0
    code, out, _ = run("diff arm.json reversed.json --for-policy")
    assert code == 1
    assert "labels ('[red]pan', 'lift') -> ('lift', '[red]pan') (breaking)" in out


def test_import_finds_a_module_in_the_current_folder(run, monkeypatch):
    monkeypatch.setattr(sys, "path", [folder for folder in sys.path if folder not in ("", ".")])
    before = list(sys.path)
    Path("my_local_kinds.py").write_text("print('imported')")
    code, _, err = run("show spec.json --import my_local_kinds")
    assert (code, err, sys.path) == (0, "imported\n", before)
