"""Statistics without some episodes, of cameras, and written back for LeRobot."""

import json
import multiprocessing
import shlex
import shutil
from concurrent.futures import ThreadPoolExecutor

import av
import h5py
import numpy as np
import pyarrow.parquet as pq
import pytest
from dataset_checks.samples import edit_json, set_value, unpack

import tensorspecs as ts
from tensorspecs.cli import main

CAMERA = "observation.images.top"


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_files_are_skipped_by_number_report_or_drop_list(tmp_path):
    (tmp_path / "data").mkdir()
    for number, values in enumerate([[1.0, 3.0], [np.nan, 900.0], [5.0]]):
        np.savez(f"data/episode_{number}.npz", x=values)
    (tmp_path / "data/episode_3.npz").write_bytes(b"PK cut short")
    bad = [found for found in ts.check_dataset("data").episodes if found.verdict == "drop"]
    assert main(["check", "data", "--drop-list", "drop.json"]) == 2
    assert main(["stats", str(tmp_path / "data"), "--skip", "drop.json", "-o", "s.json"]) == 0
    results = [ts.stats("data", skip=skip) for skip in (np.array([1, 3]), bad, "drop.json")]
    for stats in (*results, ts.load("s.json")):
        assert (stats.rows, stats["x"].mean, stats.unusual) == (3, 3, ())


def test_a_skip_that_is_not_clear_is_refused():
    for name in "ab":
        with h5py.File(f"{name}.hdf5", "w") as file:
            for number in (0, 1):
                file[f"data/demo_{number}/actions"] = np.full((2, 1), number + ord(name))
    assert ts.stats("a.hdf5", skip=[0])["actions"].mean == ord("a") + 1
    with pytest.raises(ts.SpecError, match="cannot skip episode 7: it is not in the data"):
        ts.stats("a.hdf5", skip=[0, 7])
    with pytest.raises(ts.SpecError, match="both a.hdf5 and b.hdf5 have an episode 0"):
        ts.stats(["a.hdf5", "b.hdf5"], skip=[0])
    with pytest.raises(TypeError, match="number of an episode"):
        ts.stats("a.hdf5", skip=["0"])


def frames_of(folder):
    frames = []
    for path in sorted(folder.glob("videos/**/*.mp4")):
        with av.open(str(path)) as video:
            frames += [frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)]
    return np.stack(frames)


@pytest.mark.parametrize("name", ["lerobot_v3_video", "so101_v2"])
@pytest.mark.parametrize("skipped", [0, 1])
def test_an_episode_of_a_table_and_of_a_video_is_skipped(name, skipped):
    folder = unpack(name)
    set_value(folder, skipped, "action", (2, 1), np.nan)
    rows = [
        row for path in sorted(folder.glob("data/*/*")) for row in pq.read_table(path).to_pylist()
    ]
    kept = np.array([row["episode_index"] != skipped for row in rows])
    with ThreadPoolExecutor(2) as pool:
        stats = ts.stats(folder, executor=pool, skip=[skipped])
    assert stats.rows == kept.sum()
    actions, pixels = np.array([row["action"] for row in rows])[kept], frames_of(folder)[kept]
    assert stats["action"].std.numpy() == pytest.approx(actions.std(0))
    assert stats[CAMERA].mean.flatten().numpy() == pytest.approx(pixels.mean((0, 1, 2)))
    assert stats[CAMERA].std.flatten().numpy() == pytest.approx(pixels.std((0, 1, 2)))


def test_a_camera_whose_video_is_missing_is_left_out_with_a_warning():
    folder = unpack("so101_v2")
    max(folder.glob("videos/**/*.mp4")).unlink()
    with pytest.warns(UserWarning, match=f"left out the video {CAMERA}"):
        assert CAMERA not in ts.stats(folder)


def test_the_note_on_wrong_quantiles_gives_the_command_that_repairs_them():
    folder = unpack("lerobot_v3_video")
    folder = folder.rename("my data")
    stored = json.loads((folder / "meta/stats.json").read_text())
    edit_json(folder / "meta/stats.json", lambda s: s["action"].update(q99=s["action"]["q10"]))
    note = next(note for note in ts.check_dataset(folder).notes if "element of action" in note)
    assert main(shlex.split(note.partition("run: tensorspecs")[2])) == 0
    report = ts.check_dataset(folder)
    assert report.ok
    assert not any("stored" in note for note in report.notes)
    written = json.loads((folder / "meta/stats.json").read_text())
    shapes = [
        {name: {field: np.shape(x) for field, x in fields.items()} for name, fields in file.items()}
        for file in (stored, written)
    ]
    for found in shapes:
        del found["observation.tactile"]  # a matrix, which LeRobot pools over its rows
    assert shapes[0] == shapes[1]
    ts.nn.Normalize(ts.load(folder)["observation.tactile"], stored["observation.tactile"])


def test_a_repair_keeps_what_it_could_not_compute_and_refuses_a_file_that_is_not_read():
    folder = unpack("so101_v3")
    stored = json.loads((folder / "meta/stats.json").read_text())
    shutil.rmtree(folder / "videos")
    for name, code in ((folder, 0), (unpack("so101_v2"), 2)):
        options = ["--format", "lerobot", "-o", f"{name}/meta/stats.json", "--force"]
        assert main(["stats", str(name), *options]) == code
    assert json.loads((folder / "meta/stats.json").read_text())[CAMERA] == stored[CAMERA]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_decodes_after_its_parent_has():
    folder = unpack("so101_v2")
    expected = ts.stats(folder)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        found = pool.apply_async(ts.stats, (folder,)).get(60)
    assert found == expected
