"""The verdicts on episodes: what each rule finds, what it leaves alone, and what is noted."""

import json
import pickle
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import gymnasium
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from dataset_checks.samples import set_value, unpack
from dataset_checks.teleop import FAULTS, JOINTS, planted, save, teleop

import tensorspecs as ts
from tensorspecs.cli import main
from tensorspecs.datasets import chunks
from tensorspecs.datasets.episodes.summaries import POINTS, among_peers, summarise
from tensorspecs.datasets.formats import source

ARM = ts.Unbounded(6, labels=JOINTS)
ROBOT = ts.Composite(state=ARM, action=ARM)
RULES = {"units": "scale", "late": "lag", "aborted": "short", "sticks": "stuck"}
RULES |= {"copy": "duplicate", "trimmed copy": "duplicate"}


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def episodes():
    return [teleop(number) for number in range(8)]


def check(episodes, spec=ROBOT, **options):
    return ts.check_dataset(save(Path("arm"), episodes), spec, **options)


def suspects(report):
    return {found.episode: found.findings for found in report.episodes if found.verdict != "keep"}


def test_a_sound_recording_is_kept_without_a_note(episodes):
    report = check(episodes)
    assert [(found.episode, found.rows, found.verdict) for found in report.episodes] == [
        (number, len(state), "keep") for number, (state, _) in enumerate(episodes)
    ]
    assert (str(report), ts.stats("arm").unusual) == ("ok", ())


@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault_is_found_by_its_rule_and_fails_nothing(episodes, fault):
    episodes[7] = planted(fault, episodes, 7, np.random.default_rng(1))
    report = check(episodes)
    ((number, (finding, *_)),) = suspects(report).items()
    assert (report.ok, number, report.episodes[7].verdict) == (True, 7, "review")
    assert finding.rule == RULES.get(fault, fault)
    unusual = ts.stats("arm", ROBOT).unusual
    assert {odd.episode for odd in unusual} == {7}
    assert finding.reason in unusual[0].reason


def test_a_finding_has_its_joint_its_rows_and_its_size(episodes):
    episodes[1][0][100, 1] += 150
    episodes[2][0][:, 3] -= 15
    episodes[4][0][60:130, 2] = episodes[4][0][60, 2]
    episodes[5][1] = episodes[5][1][np.maximum(np.arange(len(episodes[5][1])) - 10, 0)]
    episodes[7] = [x[20:-30] for x in episodes[3]]
    found = {number: findings[0] for number, findings in suspects(check(episodes)).items()}
    assert str(found[1]) == "state[1] (lift) spikes by 150 for a single row (row 100)"
    assert (found[1].key, found[1].label, found[1].rows) == (("state",), "lift", range(100, 101))
    assert str(found[2]).startswith("state[3] (wrist) reads 15 lower")
    assert found[4].label == "elbow"
    assert (found[4].rows.start, found[4].rows.stop) == pytest.approx((60, 130), abs=5)
    assert str(found[5]).startswith("action comes 10 rows later")
    assert str(found[7]) == "state repeats a part of episode 3 of arm/episode_3.npz"
    assert len(found) == 5


@pytest.mark.parametrize(("lateness", "found"), [(2, 0), (4, 1)])
def test_a_lag_takes_three_rows(episodes, lateness, found):
    episodes[5][0] = episodes[5][0][np.maximum(np.arange(len(episodes[5][0])) - lateness, 0)]
    assert len(suspects(check(episodes))) == found


@pytest.mark.parametrize(("rows", "found"), [(99, 1), (100, 0)])
def test_a_short_episode_has_under_half_of_the_rows(rows, found):
    assert len(suspects(check([teleop(n, 200 if n else rows) for n in range(5)]))) == found


def test_every_episode_that_breaks_a_rule_is_dropped(episodes):
    for number in (0, 2, 3, 5, 6):
        episodes[number][0][10:20, 2] = np.nan
    save(Path("arm"), episodes).joinpath("episode_7.npz").write_bytes(b"PK\3\4")
    report = ts.check_dataset("arm", ROBOT)
    assert [found.episode for found in report.episodes if found.verdict == "keep"] == [1, 4]
    (finding,) = report.episodes[6].findings
    assert (finding.rule, finding.label, finding.rows) == ("invalid", "elbow", range(10, 20))
    assert (report.episodes[7].verdict, report.episodes[7].findings[0].rule) == ("drop", "unread")


@pytest.mark.parametrize("name", ["so101_v2", "so101_v3"])
def test_the_rows_of_a_table_are_counted_by_episode(name, monkeypatch):
    folder = unpack(name)
    set_value(folder, 2, "action", (slice(3, 18), 1), np.nan)
    report = ts.check_dataset(folder)
    assert {n: (found[0].element, found[0].rows) for n, found in suspects(report).items()} == {
        2: (1, range(3, 18))
    }
    assert sum(found.rows for found in report.episodes) == report.rows
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 24 * 10)
    assert ts.check_dataset(folder).episodes == report.episodes


def test_a_table_of_the_wrong_shape_drops_all_its_episodes():
    report = ts.check_dataset(unpack("so101_v3"), ts.Composite(action=ts.Unbounded(7)))
    assert {found.verdict for found in report.episodes} == {"drop"}


def write_table(name, columns):
    lists = {key: pa.array(x.tolist()) for key, x in columns.items()}
    pq.write_table(pa.table(lists), name)


@pytest.mark.parametrize("name", ["d4rl.hdf5", "log.parquet"])
def test_a_table_is_divided_into_the_episodes_that_it_marks(episodes, name, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 2**12)
    monkeypatch.setattr(source, "PART_BYTES", 2**15)
    episodes[5][0][200, 1] += 150
    state, action = map(np.concatenate, zip(*episodes, strict=True))
    numbers = np.repeat(range(8), [len(x) for x, _ in episodes])
    is_last = np.diff(numbers, append=7) > 0
    write_table("log.parquet", {"state": state, "action": action, "episode_index": numbers})
    with h5py.File("d4rl.hdf5", "w") as file:
        file["observations"], file["actions"], file["rewards"] = state, action, numbers * 0.0
        file["terminals"], file["timeouts"] = is_last & (numbers < 3), is_last & (numbers >= 3)
    report = ts.check_dataset(name)
    assert [found.rows for found in report.episodes] == [len(x) for x, _ in episodes]
    assert {n: found[0].rows for n, found in suspects(report).items()} == {5: range(200, 201)}


@pytest.mark.parametrize(
    ("numbers", "found"),
    [("7 7 3 3", [3, 7]), ("7 3 7 3", [None]), ("1 1 1.5 2", [None]), ("a a b b", [None])],
)
def test_a_log_has_episodes_if_their_rows_lie_together(numbers, found):
    Path("log.csv").write_text("episode,x\n" + "".join(f"{n},0.5\n" for n in numbers.split()))
    assert [episode.episode for episode in ts.check_dataset("log.csv").episodes] == found


def test_shards_with_episodes_must_still_agree():
    for number, width in enumerate((2, 2, 3)):
        write_table(f"{number}.parquet", {"episode": np.arange(2), "x": np.ones((2, width))})
    report = ts.check_dataset(".")
    assert [found.verdict for found in report.episodes] == ["keep"] * 4 + ["drop"] * 2


def test_episodes_that_span_chunks_and_parts_are_judged_alike(episodes, monkeypatch):
    episodes[5][0][200, 1] += 150
    for number, (state, action) in enumerate(episodes):
        with h5py.File(f"episode_{number}.hdf5", "w") as file:
            file["state"], file["action"] = state, action
    whole = ts.check_dataset(".", ROBOT)
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 24 * 40)
    monkeypatch.setattr(source, "PART_BYTES", 48 * 100)
    with ThreadPoolExecutor(2) as pool:
        assert ts.check_dataset(".", ROBOT, pool) == whole
    assert list(suspects(whole)) == [5]


@pytest.mark.parametrize(
    ("change", "note"),
    [
        (lambda state, action: (state, action * 0), "action is zero in every row"),
        (lambda state, action: (state, state), "action is a copy of state"),
        (lambda state, action: (state, np.deg2rad(action)), "other units than action: it moves 57"),
        (lambda state, action: (state, action[:, [1, 0, 2, 3, 4, 5]]), "[0] follows [1], [1] foll"),
        (lambda state, action: (state, np.gradient(action, axis=0)), "normal for deltas"),
        (lambda *both: [x * np.float32([1, 1, 1, 0, 1, 1]) for x in both], "6 joints: wrist"),
        (lambda *both: [x[:49] for x in both], "no episode has 50 rows"),
        (
            lambda *both: [np.where((x > 30) & (np.arange(6) == 0), x - 360, x) for x in both],
            "state pan wraps around",
        ),
    ],
)
def test_what_holds_for_all_episodes_is_a_note(episodes, change, note):
    report = check([change(*episode) for episode in episodes])
    assert note in "\n".join(report.notes)
    assert not suspects(report)


def test_a_fault_is_found_in_other_units_and_another_order(episodes):
    episodes[4][0][:, 3] += 15
    report = check([(state, np.deg2rad(action[:, ::-1])) for state, action in episodes])
    assert {n: (f[0].rule, f[0].label) for n, f in suspects(report).items()} == {
        4: ("offset", "wrist")
    }


def test_discrete_actions_are_no_fault(episodes):
    report = check([(state, np.arange(len(state)) % 3) for state, _ in episodes], None)
    assert not suspects(report)
    assert any("normal for deltas, torques and discrete actions" in note for note in report.notes)


def test_a_stuck_joint_is_found_beside_delta_actions(episodes):
    episodes[4][0][:, 2] = 55
    report = check([(state, np.gradient(action, axis=0)) for state, action in episodes])
    assert {n: found[0].rule for n, found in suspects(report).items()} == {4: "stuck"}


def test_many_episodes_in_other_units_are_all_found(episodes):
    for number in (5, 6, 7):
        episodes[number] = [np.deg2rad(x) for x in episodes[number]]
    assert list(suspects(check(episodes))) == [5, 6, 7]


def test_two_episodes_are_not_compared(episodes):
    episodes[1][0][100, 1] += 150
    report = check(episodes[:2])
    assert (suspects(report), "takes three" in report.notes[0]) == ({}, True)


def test_very_long_episodes_are_not_held(episodes):
    episodes[1] = teleop(1, 100_001)
    episodes[1][0][100, 1] += 150
    report = check(episodes)
    assert (suspects(report), report.episodes[1].rows) == ({}, 100_001)
    assert "were not compared with the others: 1" in report.notes[0]


def test_other_names_can_be_given(episodes):
    episodes[4][0][:, 3] += 15
    for number, (state, action) in enumerate(episodes):
        np.savez(f"episode_{number}.npz", **{"arm/q": state, "target": action})
    report = ts.check_dataset(".")
    assert (suspects(report), "found no state" in str(report)) == ({}, True)
    assert "found no action" in str(ts.check_dataset(".", state="arm.q"))
    assert list(suspects(ts.check_dataset(".", state=("arm", "q"), action="target"))) == [4]
    with pytest.raises(ts.SpecError, match="the state 'q' is no array"):
        ts.check_dataset(".", state="q")


def test_a_frozen_camera_is_found():
    for number, frames in enumerate(np.random.default_rng(0).integers(0, 255, (3, 9, 24, 32, 3))):
        np.savez(f"episode_{number}.npz", top=np.uint8(frames[[0] * 9] if number == 1 else frames))
    assert {n: f[0].rule for n, f in suspects(ts.check_dataset(".")).items()} == {1: "frozen"}


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1", "Acrobot-v1", "FrozenLake-v1"])
def test_random_play_is_not_suspect(name):
    env, played = gymnasium.make(name, max_episode_steps=60), []
    env.action_space.seed(0)
    for seed in range(30):
        observations, actions, is_over = [env.reset(seed=seed)[0]], [], False
        while not is_over:
            actions.append(env.action_space.sample())
            observation, _, *ends, _ = env.step(actions[-1])
            observations.append(observation)
            is_over = any(ends)
        played.append((observations[:-1], actions))
    assert len(suspects(check(played, None))) <= 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("scale", [0, 1e-300, 1e-30, 1e30, 1e300])
def test_extreme_values_raise_nothing(episodes, scale):
    report = check([[np.float64(x) * scale for x in episode] for episode in episodes], None)
    assert (report.ok, len(report.episodes)) == (True, 8)
    json.dumps(report.__getstate__(), allow_nan=False)


@pytest.mark.parametrize("rows", [1, 2, 3, 7, 100, 1234])
def test_a_summary_agrees_with_the_rows(rows):
    x = np.random.default_rng(rows).normal(5, 2, (3, rows))
    record = summarise([np.zeros((3, 4)), x, np.ones((3, 9))])[1]
    assert record.tobytes() == summarise([x])[0].tobytes()
    edges = np.arange(POINTS + 1) * rows // POINTS
    means = np.stack([x[:, a : max(b, a + 1)].mean(1) for a, b in pairwise(edges)], 1)
    trace = x.min(1)[:, None] + record["levels"][:, :POINTS] / 255 * np.ptp(x, axis=1)[:, None]
    assert abs(trace - means).max() <= np.ptp(x) / 500
    if rows > 2:
        assert record["turn_row"].tolist() == (abs(np.diff(x, 2)).argmax(1) + 1).tolist()


@pytest.mark.parametrize("q", [0, 0.25, 0.5, 0.9, 1])
def test_no_episode_is_its_own_peer(q):
    values = np.array([3, 1, np.nan, 7, 7, 2, 9, 0.5])
    for at, found in enumerate(among_peers(values, q)):
        if at != 2:
            assert found == np.nanquantile(np.delete(values, at), q, method="nearest")


def test_a_pickle_keeps_the_verdicts_and_the_page(episodes):
    episodes[1][0][100, 1] += 150
    report = check(episodes)
    stored = pickle.dumps(report)
    assert (pickle.loads(stored), pickle.loads(stored).to_html()) == (report, report.to_html())
    assert b"tensorspecs.core.verdicts" not in stored


def test_the_command_ends_with_the_worst_and_writes_the_list(episodes, capsys):
    episodes[1][0][100, 1] += 150
    save(Path("arm"), episodes)
    line = ["check", "arm", "--drop-list", "drop.json", "--html", "arm.html"]
    assert main(line) == 0
    episodes[6][1][3, 0] = np.nan
    save(Path("arm"), episodes)
    assert main(line) == 1  # which replaces both files
    drop, review, counts, _ = capsys.readouterr().out.splitlines()[-4:]
    assert drop.startswith("drop: arm/episode_6.npz, episode 6: action[0] = nan")
    assert review.startswith("review: arm/episode_1.npz, episode 1: state[1] spikes by 150")
    assert counts == "episodes: 6 to keep, 1 to review, 1 to drop"
    listed = json.loads(Path("drop.json").read_text())
    assert {name: [found["episode"] for found in listed[name]] for name in listed} == {
        "drop": [6],
        "review": [1],
    }
    assert listed["review"][0]["findings"][0]["rows"] == [100, 101]
    assert Path("arm.html").read_text() == ts.check_dataset("arm").to_html()


@pytest.mark.parametrize("option", ["--html", "--drop-list"])
@pytest.mark.parametrize("path", ["arm/episode_0.npz", "arm", "nowhere/out"])
def test_the_command_replaces_only_its_own_files(episodes, option, path, capsys):
    before = save(Path("arm"), episodes).joinpath("episode_0.npz").read_bytes()
    assert main(["check", "arm", option, path]) == 2
    assert path in capsys.readouterr().err
    assert Path("arm/episode_0.npz").read_bytes() == before
