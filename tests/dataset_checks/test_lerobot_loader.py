"""A LeRobot dataset passes if its own loader gives every item, with finite normalised values."""

import io
import json
import shutil
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from dataset_checks.samples import LABELS, edit_episode, edit_json, set_value, unpack
from PIL import Image
from safetensors.torch import save_file

import tensorspecs as ts
from tensorspecs.cli import main

CAMERA, STATE = "observation.images.top", "observation.state"


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def edit_tables(folder, change):
    for file in folder.glob("data/*/*.parquet"):
        pq.write_table(change(pq.ParquetFile(file).read().replace_schema_metadata()), file)


def edit_features(folder, change):
    edit_json(folder / "meta/info.json", lambda info: change(info["features"]))


def column(folder, name):
    files = sorted(folder.glob("data/*/*.parquet"))
    return np.concatenate([pq.ParquetFile(file).read()[name].to_pylist() for file in files])


def summary(x):
    return {name: getattr(x, name)(0).tolist() for name in ("min", "max", "mean", "std")}


def first_line(folder, **options):
    return str(ts.check_dataset(folder, **options)).splitlines()[0]


def test_the_statistics_that_lerobot_wrote_have_a_fault_and_a_flaw():
    report = ts.check_dataset(unpack("so101_v3", as_written=True))
    (found,) = report.violations
    assert (found.key, found.reason[:32]) == ((CAMERA,), "has the stored std 0, but varies")
    assert any(note.startswith("in an element of action") for note in report.notes)


@pytest.mark.parametrize(
    ("name", "change", "line"),
    [
        ("action", {"std": [0.0] * 6}, "has the stored std 0, but varies"),
        ("action", {"q99": [np.nan] * 6}, "has the stored q99 nan, which cannot be used"),
        ("action", {"q99": [1.0] * 3}, "differ in length"),
        ("action", {"q01": [9.0] * 6, "q99": [1.0] * 6}, "has the stored q01 9 above its q99 1"),
        (CAMERA, {"mean": [[[np.nan]]] * 3}, "has the stored mean nan"),
        (CAMERA, {"std": [[[0.004]]] * 3}, "has the stored std 0.004, but varies"),
    ],
)
def test_statistics_that_cannot_be_used(name, change, line):
    folder = unpack("so101_v3")
    edit_json(folder / "meta/stats.json", lambda stats: stats[name].update(change))
    report = ts.check_dataset(folder)
    assert (report.ok, line in str(report)) == (False, True)


def test_the_statistics_of_relative_actions_get_a_note():
    folder = unpack("so101_v3")
    relative = column(folder, "action") - column(folder, STATE)
    edit_json(folder / "meta/stats.json", lambda stats: stats.update(action=summary(relative)))
    report = ts.check_dataset(folder)
    assert (report.ok, "relative to the state" in str(report)) == (True, True)
    edit_json(folder / "meta/stats.json", lambda stats: stats.update(action=summary(relative + 30)))
    assert not ts.check_dataset(folder).ok


def test_version_2_0_as_groot_has_it():
    folder = unpack("so101_v2")
    stats = {name: summary(column(folder, name)) for name in ("action", STATE)}
    (folder / "meta/episodes_stats.jsonl").unlink()
    (folder / "meta/stats.json").write_text(json.dumps(stats))
    edit_json(folder / "meta/info.json", lambda info: info.update(codebase_version="v2.0"))
    assert ts.check_dataset(folder).ok
    edit_features(folder, lambda features: features.update(unused=features[CAMERA]))
    set_value(folder, 1, "timestamp", slice(None), np.arange(1, 25) / 30)
    assert not ts.check_dataset(folder).ok
    (folder / "meta/modality.json").write_text('{"video": {"top": {}}}')
    report = ts.check_dataset(folder)
    assert (report.ok, str(report).count("GR00T allows that")) == (True, 2)
    set_value(folder, 2, "action", (3, 0), 4095)
    assert "episode 2, step 3: action[3, 0]" in first_line(folder)


def test_the_loader_casts_columns_but_takes_no_others():
    folder = unpack("so101_v3")
    wide = pa.array(column(folder, "action").tolist(), pa.list_(pa.float64()))
    edit_tables(folder, lambda table: table.drop_columns("action").append_column("action", wide))
    edit_tables(folder, lambda table: table.append_column("clock", [np.arange(102, dtype="u8")]))
    assert "clock is a column that info.json lacks" in first_line(folder)
    edit_features(folder, lambda features: features.update(clock={"dtype": "uint64", "shape": [1]}))
    assert ts.check_dataset(folder).ok


@pytest.mark.parametrize("name", ["timestamp", "task_index", "index"])
def test_the_loader_needs_its_counters(name):
    folder = unpack("so101_v3")
    edit_tables(folder, lambda table: table.drop_columns(name))
    edit_features(folder, lambda features: features.pop(name))
    assert f"{name} is missing, and LeRobot reads it" in first_line(folder)


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ('{"task_index": 5}', "task_index[0] = 0 is not among the 1 listed tasks"),
        ('{"task_index": 0}\n\n{"task', "meta/tasks.jsonl, line 3, is damaged"),
        ("version https://git-lfs.github.com/spec/v1\n", "meta/tasks.jsonl is a Git LFS pointer"),
    ],
)
def test_the_list_of_tasks(text, line):
    folder = unpack("so101_v2")
    (folder / "meta/tasks.jsonl").write_text(text)
    assert line in first_line(folder)


def test_depth_images():
    folder, stored = unpack("lerobot_v3_image"), io.BytesIO()
    Image.fromarray(np.full((4, 6), 900, np.uint16)).save(stored, "TIFF")
    frames = pa.array([{"bytes": stored.getvalue(), "path": ""}] * 21)
    edit_tables(folder, lambda table: table.append_column("depth", frames))
    declared = {"dtype": "image", "shape": [4, 6, 1], "info": {"is_depth_map": True}}
    edit_features(folder, lambda features: features.update(depth=declared))
    assert ts.check_dataset(folder).ok
    assert ts.stats(folder)["depth"].max.unique().tolist() == [900]


def test_nested_names_in_another_order_get_a_note():
    folder = unpack("so101_v2")
    edit_features(folder, lambda features: features["action"].update(names=[LABELS[::-1]]))
    assert ts.load(folder)["action"].labels == LABELS[::-1]
    assert "list the same joints in different orders" in str(ts.check_dataset(folder))


def overwrite_packets(file, fill, chosen):
    with av.open(str(file)) as video:
        packets = [(packet.pos, packet.size) for packet in video.demux(video=0) if packet.size]
    data = bytearray(file.read_bytes())
    for start, size in packets[chosen]:
        data[start : start + size] = fill * size
    file.write_bytes(data)


@pytest.mark.parametrize(
    ("fill", "chosen", "found_by"),
    [
        (b"\xff", slice(None), {"sample", "all"}),
        (b"\0", slice(-1, None), {"sample", "all"}),
        (b"\xff", slice(-1, None), {"all"}),
    ],
)
def test_frames_that_cannot_be_decoded(fill, chosen, found_by):
    folder = unpack("so101_v2")
    assert ts.check_dataset(folder, decode="all").ok
    overwrite_packets(max(folder.glob("videos/*/*/*")), fill, chosen)
    spec = ts.Composite(action=ts.Unbounded(6))  # which does not name the video
    for decode in ("sample", "all", "none"):
        unread = ts.check_dataset(folder, spec, decode=decode).unread
        assert [part.episodes for part in unread] == [(3,)] * (decode in found_by)
    with pytest.raises(ts.SpecError, match="decode is"):
        ts.check_dataset(folder, decode=True)


def test_a_fragmented_video_has_a_sample_too():
    folder = unpack("so101_v2")
    file = max(folder.glob("videos/*/*/*"))
    with av.open(str(file), "w", options={"movflags": "frag_keyframe+empty_moov"}) as video:
        stream = video.add_stream("mpeg4", 30, width=64, height=64)
        for _ in range(21):
            video.mux(stream.encode(av.VideoFrame.from_ndarray(np.zeros((64, 64, 3), "u1"))))
        video.mux(stream.encode())
    assert ts.check_dataset(folder).ok
    overwrite_packets(file, b"\xff", slice(None))
    assert "cannot be decoded" in first_line(folder)


@pytest.mark.parametrize(("late", "ok"), [(9e-5, True), (1.1e-4, False)])
def test_frames_lie_within_a_tenth_of_a_millisecond(late, ok):
    folder = unpack("so101_v3")
    (file,) = folder.glob("meta/episodes/*/*")
    table, name = pq.ParquetFile(file).read(), f"videos/{CAMERA}/from_timestamp"
    pq.write_table(table.drop_columns(name).append_column(name, [np.add(table[name], late)]), file)
    assert ts.check_dataset(folder).ok == ok


def test_a_fault_of_one_small_table_is_not_laid_on_those_joined_with_it():
    folder = unpack("so101_v2")
    set_value(folder, 3, STATE, (2, 1), np.nan)
    edit_episode(folder, 1, lambda rows: [*rows[:5], rows[5] | {"index": None}, *rows[6:]])
    report = ts.check_dataset(folder)
    assert [(part.episodes, part.reason) for part in report.unread] == [
        ((1,), "index has null values")
    ]
    assert [(found.episode, found.index) for found in report.violations] == [(3, (2, 1))]


def test_a_cause_comes_before_its_symptoms():
    folder = unpack("so101_v3")
    edit_episode(folder, 1, lambda rows: rows[:4] + rows[20:])
    lines = str(ts.check_dataset(folder)).splitlines()
    assert "frame_index[4] = 20 is not its step 4" in lines[0]
    assert any("but the stored mean is" in line for line in lines)
    (folder / "videos").rename(folder / "video")
    assert "1 more: its folder 'videos' is missing, though there is one named" in first_line(folder)
    shutil.rmtree(folder / "data")
    edit_json(folder / "meta/info.json", lambda info: info.pop("codebase_version"))
    assert first_line(folder).endswith("no frames: its folder data is missing")


def test_lost_videos_are_said_once_with_the_way_out(capsys):
    shutil.rmtree((folder := unpack("so101_v3")) / "videos")
    assert main(["check", str(folder), "--drop-list", "drop.json"]) == 2
    out, err = capsys.readouterr()
    assert (out + err).count("videos is missing") == out.count("drop: ") == 1
    assert f"--ignore {CAMERA}" in err
    assert ts.check_dataset(folder, ignore=CAMERA).ok
    with pytest.raises(ts.SpecError, match="skip leaves out all 4 episodes"):
        ts.stats(folder, skip="drop.json")


@pytest.mark.parametrize("template", ["data_path", "video_path"])
def test_a_path_that_leads_past_the_files_is_one_fault_and_no_episodes(template):
    def spoil(info):
        info[template] = info[template].replace("episode_chunk", "episode_index")

    set_value(folder := unpack("so101_v2"), 3, STATE, (2, 1), np.nan)
    edit_json(folder / "meta/info.json", spoil)
    report = ts.check_dataset(folder)
    (unread,) = report.unread
    assert unread.reason.startswith(f"the {template} of its info.json leads to")
    assert "but that file is in chunk-000 (3 of 4 files)" in unread.reason
    assert [found.episode for found in report.violations] == [3]
    assert [found.episode for found in report.episodes if found.verdict == "drop"] == [3]


def test_an_episode_in_two_files_counts_once():
    tables = unpack("so101_v2") / "data/chunk-000"
    shutil.copy(tables / "episode_000001.parquet", tables / "copy.parquet")
    assert "does not list it (1 of 4 episodes)" in str(ts.check_dataset("so101_v2"))


def test_stray_tables_are_named_once_with_the_way_out(capsys):
    (strays := unpack("so101_v2") / "data/chunk-001").mkdir()
    for name in "ab":
        pq.write_table(pa.table({"t": [0.5]}), strays / f"{name}.parquet")
    assert main(["check", "so101_v2"]) == 2
    out, err = capsys.readouterr()
    assert err.count("error: ") == 1
    assert "0 to drop" in out
    assert "dropping episodes does not mend it" in out
    with pytest.raises(ts.SpecError, match="a.parquet, data/chunk-001/b.parquet; .* move stray"):
        ts.stats("so101_v2")


def test_both_processors_of_a_checkpoint_are_read():
    folder = unpack("lerobot_processor")
    save_file({"action.std": torch.tensor([1, np.nan])}, folder / "back.safetensors")
    steps = {"steps": [{"state_file": "back.safetensors"}]}
    Path(folder, "policy_postprocessor.json").write_text(json.dumps(steps))
    assert "postprocessor.action.std[0, 1] = nan" in first_line(folder)
