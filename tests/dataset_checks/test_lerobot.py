"""Faults planted in datasets that LeRobot wrote."""

import json
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from dataset_checks.samples import LABELS, edit_episode, edit_json, set_value, unpack
from tables import cells

import tensorspecs as ts
from tensorspecs.datasets import chunks
from tensorspecs.datasets.formats.lerobot.metadata import Feature

CAMERA = "observation.images.top"


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["so101_v2", "so101_v3"])
def folder(request):
    return unpack(request.param)


def last(folder, suffix):
    return max(folder.glob(f"[dv]*/**/*{suffix}"))


def plant_nan(folder):
    set_value(folder, 0, "observation.state", (4, 2), np.nan)


def plant_outlier(folder):
    set_value(folder, 0, "action", (7, 5), 4095)


def drop_frames(folder):
    edit_episode(folder, 1, lambda rows: rows[:10] + rows[13:])


def turn_time_back(folder):
    set_value(folder, 0, "timestamp", 20, 0.1)


def lose_episode(folder):
    edit_episode(folder, 2, lambda rows: [])


def make_mean_stale(folder):
    def change(stats):
        stats["observation.state"]["mean"][0] += 3

    if folder.name == "so101_v3":
        edit_json(folder / "meta/stats.json", change)
        return
    file = folder / "meta/episodes_stats.jsonl"
    lines = [json.loads(line) for line in file.read_text().splitlines()]
    change(lines[3]["stats"])
    file.write_text("\n".join(map(json.dumps, lines)))


def write_video(file, frames, fps=30):
    with av.open(str(file), "w") as video:
        stream = video.add_stream("mpeg4", fps, width=64, height=64)
        for _ in range(frames):
            video.mux(stream.encode(av.VideoFrame(64, 64, "yuv420p")))
        video.mux(stream.encode())


def shorten_video(folder):
    file = last(folder, ".mp4")
    with av.open(str(file)) as video:
        frames = video.streams.video[0].frames
    write_video(file, frames - 4)


FAULTS = {
    plant_nan: "episode 0, step 4: observation.state[4, 2] (elbow_flex.pos) = nan is not finite",
    plant_outlier: "episode 0, step 7: action[7, 5] (gripper.pos) = 4095.0 is above the stored max",
    drop_frames: "episode 1, step 10: frame_index[10] = 13 is not its step 10 (1 of",
    turn_time_back: "episode 0, step 20: timestamp[20] = 0.1 is not 0.6666667, the time of its",
    lose_episode: "episode 2: ",
    make_mean_stale: "observation.state[0] (shoulder_pan.pos) has the mean",
    shorten_video: f"episode 3: {CAMERA} has 17 frames of video for 21 rows (1 of 4 episodes)",
}


def test_a_recording_is_clean_and_brings_its_spec(folder):
    spec = ts.load(folder)
    assert spec["action"] == ts.Unbounded(6, labels=LABELS)
    assert spec[CAMERA] == ts.Bounded(0, 255, (64, 64, 3), dtype=torch.uint8)
    for given in (None, spec, ts.infer(folder), ts.infer(folder, per_element=True)):
        report = ts.check_dataset(folder, given, strict=True)
        assert (report.ok, report.rows) == (True, 102)
        assert {episode.verdict for episode in report.episodes} == {"keep"}
    assert ts.infer(folder)["action"].labels == LABELS


@pytest.mark.parametrize("plant", FAULTS, ids=lambda plant: plant.__name__)
def test_each_fault_is_found(folder, plant, monkeypatch):
    plant(folder)
    report = ts.check_dataset(folder)
    assert FAULTS[plant] in str(report)
    if plant in (plant_nan, turn_time_back, make_mean_stale, shorten_video):
        assert len(report.violations + report.unread) == 1
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 24 * 10)  # a fault may lie where a chunk begins
    assert str(ts.check_dataset(folder)) == str(report)


def test_no_fault_hides_another(folder):
    for plant in FAULTS:
        plant(folder)
    text = str(ts.check_dataset(folder))
    for line in FAULTS.values():
        assert line.removesuffix(" (1 of 4 episodes)") in text
    assert "episode 1: length is 21 rows, but the metadata says 24" in text
    lost = {
        "so101_v2": "data/chunk-000/episode_000002.parquet is missing",
        "so101_v3": "length is 0",
    }
    assert f"episode 2: {lost[folder.name]}" in text


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (Path.unlink, "is missing"),
        (lambda file: file.write_bytes(file.read_bytes()[:300]), "is truncated"),
        (lambda file: file.write_text("#EXTM3U\nother.mp4\n"), "no MP4 video"),
        (lambda file: file.write_bytes(file.read_bytes().replace(b"av01", b"zzzz")), "codec"),
    ],
)
def test_a_bad_video_is_unread_and_hides_nothing(folder, damage, reason):
    damage(last(folder, ".mp4"))
    make_mean_stale(folder)
    report = ts.check_dataset(folder)
    (unread,) = report.unread
    assert (reason in unread.reason, unread.episodes[-1]) == (True, 3)
    assert (len(report.violations), report.rows) == (1, 102)
    assert not ts.check_dataset(folder, ignore="observation.images").unread


def test_a_missing_table_is_unread_and_its_statistics_are_not_blamed(folder):
    last(folder, ".parquet").unlink()
    report = ts.check_dataset(folder)
    (unread,) = report.unread
    assert (report.violations, unread.episodes[-1]) == ((), 3)
    for function in (ts.infer, ts.stats):
        with pytest.raises(ts.SpecError, match="parquet is missing"):
            function(folder)


def test_without_the_table_of_episodes_the_frames_are_still_checked(folder):
    plant_nan(folder)
    next(folder.glob("meta/episodes/*/*"), folder / "meta/episodes.jsonl").unlink()
    report = ts.check_dataset(folder)
    assert ([found.row for found in report.violations], len(report.unread)) == ([4], 1)


@pytest.mark.parametrize(
    ("change", "line"),
    [
        ({"codebase_version": "v4.0"}, "has the LeRobot version 'v4.0'"),
        ({"data_path": "../outside.parquet"}, "leads out of its folder"),
        ({"video_path": "{video_key}/../../outside.mp4"}, "leads out of its folder"),
        ({"video_path": "/outside.mp4"}, "leads out of its folder"),
        ({"total_frames": 100}, "total_frames is 100 in info.json, but 102 frames"),
        ({"total_episodes": 5}, "total_episodes is 5 in info.json, but 4 episodes"),
        ({"data_path": "data/{shard}.parquet"}, "has the field shard in the data_path"),
        ({"fps": 25}, "timestamp[1] = 0.033333335 is not 0.04"),
    ],
)
def test_wrong_metadata_is_named(folder, change, line):
    edit_json(folder / "meta/info.json", lambda info: info.update(change))
    assert line in str(ts.check_dataset(folder))


def test_a_video_of_another_size(folder):
    edit_json(
        folder / "meta/info.json", lambda info: info["features"][CAMERA].update(shape=[3, 48, 64])
    )
    assert "has frames of size (64, 64), not (48, 64) (4 of 4 episodes)" in str(
        ts.check_dataset(folder)
    )


def test_without_its_info_it_is_not_taken_for_shards(folder):
    (folder / "meta/info.json").unlink()
    assert str(ts.check_dataset(folder)).endswith("has lost its info.json")
    with pytest.raises(ts.LoadError, match="has lost its info.json"):
        ts.load(folder)


def test_files_may_be_links_as_in_the_cache_of_the_hub(folder):
    for i, file in enumerate([file for file in folder.rglob("*") if file.is_file()]):
        file.symlink_to(file.rename(f"blob{i}").absolute())
    assert ts.check_dataset(folder).ok


def test_a_spec_of_ones_own(folder):
    plant_nan(folder)
    spec = ts.Composite(action=ts.Bounded(-100, 82.5, (6,)), timestamp=ts.Unbounded(1))
    found = ts.check_dataset(folder, spec).violations
    assert {(v.key, v.label) for v in found} == {
        (("action",), "wrist_flex.pos"),
        (("observation.state",), "elbow_flex.pos"),
    }
    reversed_arm = ts.Composite(observation={"state": ts.Unbounded(6, labels=LABELS[::-1])})
    assert "observation.state has the labels ['shoulder_pan" in str(
        ts.check_dataset(folder, reversed_arm)
    )


def test_a_video_passes_only_a_spec_that_allows_every_frame(folder):
    def report(high, shape):
        return ts.check_dataset(
            folder, ts.Composite({CAMERA: ts.Bounded(0, high, shape, dtype=torch.uint8)})
        )

    assert report(255, (64, 64, 3)).ok
    assert "not compared" in report(200, (64, 64, 3)).unread[0].reason
    assert "frames of shape (64, 64, 3)" in report(255, (3, 64, 64)).violations[0].reason


@pytest.mark.parametrize(
    ("names", "labels"),
    [
        (["a", "b"], ("a", "b")),
        ({"motors": ["a", "a"]}, ("a", "a")),
        ({"b": 1, "a": 0}, ("a", "b")),
        (["actions"], None),
        (None, None),
    ],
)
def test_the_forms_of_names(names, labels):
    feature = Feature.parse("x", {"dtype": "float32", "shape": [2], "names": names})
    assert feature.spec().labels == labels


def edit_table_of_episodes(folder, change):
    (file,) = folder.glob("meta/episodes/*/*")
    table = pq.ParquetFile(file).read()
    rows = table.to_pylist()
    change(rows)
    pq.write_table(pa.Table.from_pylist(rows, table.schema), file)


def test_timestamps_that_drift_slowly(folder, monkeypatch):
    set_value(folder, 1, "timestamp", slice(None), np.arange(24) / 29.98)
    for chunk_bytes in (2**22, 24 * 5, 24):
        monkeypatch.setattr(chunks, "CHUNK_BYTES", chunk_bytes)
        (found,) = ts.check_dataset(folder).violations
        # A frame takes 22 microseconds too long, so the fifth is the first to be 0.1 ms late.
        assert (found.key, found.episode, found.row, found.count) == (("timestamp",), 1, 5, 1)


def test_episodes_in_another_order_than_their_indices():
    folder = unpack("so101_v3")
    table = pq.ParquetFile(last(folder, ".parquet")).read()
    swapped = pa.concat_tables([table[30:54], table[:30], table[54:]])
    pq.write_table(swapped, last(folder, ".parquet"))
    assert "episode 0: episode_index follows 1 in data/" in str(ts.check_dataset(folder))


def test_files_in_another_order_than_their_episodes():
    folder = unpack("so101_v3")
    file = last(folder, ".parquet")
    table = pq.ParquetFile(file).read()
    pq.write_table(table[30:], file)
    pq.write_table(table[:30], file.with_name("file-001.parquet"))
    edit_table_of_episodes(folder, lambda rows: rows[0].update({"data/file_index": 1}))
    (found,) = ts.check_dataset(folder).violations
    assert (found.episode, "file-001" in found.reason) == (1, True)


def test_an_episode_that_shows_the_frames_of_another():
    folder = unpack("so101_v3")
    clip = {f"videos/{CAMERA}/from_timestamp": 0.1, f"videos/{CAMERA}/to_timestamp": 0.9}
    edit_table_of_episodes(folder, lambda rows: rows[1].update(clip))
    (found,) = ts.check_dataset(folder).violations
    assert (found.episode, found.reason) == (1, "shares frames of video with episode 0")


@pytest.mark.parametrize(("fps", "reasons"), [(30, []), (15, ["has frames up to 0.0333 "])])
def test_a_video_at_another_frame_rate(fps, reasons):
    folder = unpack("so101_v2")
    write_video(last(folder, ".mp4"), 21, fps)
    assert [found.reason[:24] for found in ts.check_dataset(folder).violations] == reasons


def test_lost_statistics_are_mentioned(folder):
    next(folder.glob("meta/*stats.json*")).unlink()
    report = ts.check_dataset(folder)
    assert (report.ok, "no stored statistics to compare" in str(report)) == (True, True)


def test_a_huge_camera_allocates_nothing(folder):
    shape = [10**6, 10**6, 3]
    edit_json(folder / "meta/info.json", lambda info: info["features"][CAMERA].update(shape=shape))
    report = ts.check_dataset(folder)
    assert (report.unread, report.violations[0].reason[:18]) == ((), "has frames of size")


def test_a_notebook_shows_the_places_of_a_report_as_text(folder):
    plant_nan(folder)
    info = folder / "meta/info.json"
    info.write_text(info.read_text().replace(LABELS[2], "<i>"))
    _, unread, found, *_ = cells(ts.check_dataset([folder.rename("<b>"), "<u>"]))
    assert (unread[0], unread[3]) == ("<u>", "not checked: does not exist")
    assert found[:3] == ["<b>, episode 0, step 4", "observation.state[4, 2] (<i>)", "nan"]


def test_a_spec_that_suits_the_data_does_not_excuse_the_metadata(folder):
    spec = ts.load(folder)
    edit_json(
        folder / "meta/info.json", lambda info: info["features"]["timestamp"].update(shape=[2])
    )
    assert "timestamp is missing, or is not what" in str(ts.check_dataset(folder, spec))


def test_options_that_check_nothing_are_refused(folder):
    assert "names no array" in str(ts.check_dataset(folder, ts.Composite(action=None)))
    assert str(ts.check_dataset(folder, batch_dims=0)).endswith("batch_dims must be at least 1")
