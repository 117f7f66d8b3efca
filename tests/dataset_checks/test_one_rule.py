"""What a check asks of every format, with or without a spec."""

from pathlib import Path

import gymnasium as gym
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import zarr
from dataset_checks.samples import unpack
from PIL import Image

import tensorspecs as ts
from tensorspecs.datasets import chunks, columns
from tensorspecs.datasets.formats import find_source
from tensorspecs.datasets.formats.disk import OpenFiles

X = np.linspace(0, 1, 20, dtype="f4").reshape(10, 2)


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def places(report):
    return [(found.episode, found.key, found.index) for found in report.violations]


SPECS = {
    "none": None,
    "another key": ts.Composite(y=ts.Unbounded(2)),
    "no spec at the key": ts.Composite(x=None, y=ts.Unbounded(2)),
    "unbounded": ts.Composite(x=ts.Unbounded(2)),
    "open bound": ts.Composite(x=ts.Bounded(0, np.inf, (2,))),
}


@pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)
def test_nan_always_fails_and_infinity_unless_it_is_allowed(spec):
    x = X.copy()
    x[3, 1], x[7, 0] = np.nan, np.inf
    np.savez("a.npz", x=x, y=X)
    found = ts.check_dataset("a.npz", spec).violations
    assert sorted((v.index, v.total) for v in found) == [((3, 1), 20), ((7, 0), 20)]
    assert [v.index for v in ts.check_dataset("a.npz", spec, finite=False).violations] == [(3, 1)]
    assert ts.check_dataset("a.npz", SPECS["another key"], ignore="x").ok


@pytest.mark.parametrize(("value", "ok"), [(np.inf, True), (np.nan, False)])
def test_an_environment_may_be_allowed_infinity_but_not_nan(value, ok):
    space = gym.spaces.Box(-np.inf, np.inf, (1,))
    env = gym.wrappers.TransformObservation(
        gym.make("CartPole-v1"), lambda _: np.float32([value]), space
    )
    assert not ts.check_env(env, steps=3).ok
    assert ts.check_env(env, steps=3, finite=False).ok == ok


def test_what_holds_no_rows_is_read_too():
    np.savez("a.npz", x=X, score=np.nan, total=[np.nan], **{"metadata/weights": X[:3] * np.nan})
    report = ts.check_dataset("a.npz")
    assert {found.key for found in report.violations} == {
        ("score",),
        ("total",),
        ("metadata/weights",),
    }
    assert (report.unread, report.rows) == ((), 10)
    strictly = ts.check_dataset("a.npz", ts.Composite(x=ts.Unbounded(2)), strict=True)
    assert "score is not in the spec" in str(strictly)


@pytest.mark.parametrize("spec", [None, ts.Composite(dones=ts.Unbounded((), dtype=torch.int64))])
def test_episodes_agree_in_keys_widths_and_lengths(spec):
    with h5py.File("a.h5", "w") as file:
        for number in range(6):
            arrays = {"actions": X, "dones": np.zeros(10, int), "obs/pos": X}
            arrays["initial_state/pos"] = X[:1]
            file.update({f"data/demo_{number}/{name}": x for name, x in arrays.items()})
    assert ts.check_dataset("a.h5", spec).ok
    with h5py.File("a.h5", "a") as file:
        del file["data/demo_1/actions"], file["data/demo_2/obs/pos"], file["data/demo_4/obs/pos"]
        file.update({"data/demo_2/obs/pos": X[:, :1], "data/demo_3/obs/extra": X})
        file["data/demo_4/obs/pos"] = X[:1]
    assert str(ts.check_dataset("a.h5", spec)).splitlines()[:4] == [
        "a.h5, episode 4: obs.pos has 1 rows, but the actions have 10",
        "a.h5, episode 1: actions is missing, though other files or episodes have it",
        "a.h5, episode 3: obs.extra is here, but missing from most files or episodes",
        "a.h5, episode 2: obs.pos has rows of shape (1,), but of (2,) in other files or episodes",
    ]


@pytest.mark.parametrize("rows", [1, 60])
def test_d4rl_that_has_lost_rewards(rows):
    path = unpack("d4rl_hopper.hdf5")
    assert ts.check_dataset(path).ok
    with h5py.File(path, "a") as file:
        del file["rewards"]
        file["rewards"] = np.ones(rows)
    assert f"rewards has {rows} rows, but the actions have 200" in str(ts.check_dataset(path))


def test_a_link_to_another_file_of_a_folder_counts_once():
    Path("runs").mkdir()
    np.savez("runs/episode_1.npz", x=X)
    Path("runs/best.npz").symlink_to("episode_1.npz")
    report = ts.check_dataset("runs")
    assert (report.rows, "runs/best.npz, which is a link" in report.notes[0]) == (10, True)


def test_infer_leaves_counters_open_and_nests_keys():
    data = {"arm": {"pos": X}, "frame_index": np.arange(10), "time_s": X[:, 0]}
    np.savez("a.npz", **{"arm/pos": X}, frame_index=data["frame_index"], time_s=data["time_s"])
    spec = ts.infer("a.npz")
    assert spec == ts.infer(data)
    assert spec["frame_index"] == ts.Unbounded((), dtype=torch.int64)
    assert spec["time_s"] == ts.Unbounded(())
    assert spec.is_in(spec.encode(data, batch_dims=1))


# Each format as its library reads it


def test_the_jpegs_of_aloha_have_the_channels_that_opencv_gives():
    Image.new("RGB", (8, 8), (0, 0, 250)).save("blue.jpg")  # what OpenCV makes of (250, 0, 0)
    jpeg = Path("blue.jpg").read_bytes()
    with h5py.File("a.h5", "w") as file:
        file.attrs.update(sim=False, compress=True)
        file.update({"action": X, "observations/qpos": X, "compress_len": np.ones((1, 10))})
        file["observations/images/top"] = np.stack([np.frombuffer(jpeg, "u1")] * 10)
    assert ts.check_dataset("a.h5").ok
    mean = ts.stats("a.h5", ignore="compress_len")["observations"]["images"]["top"].mean
    np.testing.assert_allclose(mean.reshape(-1, 3).mean(0), [250, 0, 0], atol=3)


def test_hdf5_with_jpegs_in_strings_and_an_empty_dataset():
    Image.new("RGB", (6, 4)).save("a.jpg")
    with h5py.File("a.h5", "w") as file:
        file.update(rgb=np.array([Path("a.jpg").read_bytes()] * 10), goal=h5py.Empty("f"))
    report = ts.check_dataset("a.h5", ts.Composite(rgb=ts.Unbounded((4, 6, 3), dtype=torch.uint8)))
    assert (report.ok, report.notes[0][:13]) == (True, "left out goal")


def test_all_arrays_of_a_file_share_one_limit_for_reading_ahead(monkeypatch):
    monkeypatch.setattr(columns, "READ_AHEAD_BYTES", 100)
    with h5py.File("a.h5", "w") as file:
        for number in range(5):
            file.create_dataset(str(number), data=X + number, chunks=X.shape)
    with OpenFiles() as files:
        tree = dict(find_source("a.h5").open(files))
        for row in range(10):
            values = chunks.read(tree, range(row, row + 1))
            assert [x[0, 0] for x in values.values()] == [(X + n)[row, 0] for n in range(5)]
            held = sum(ahead.held_bytes for ahead in files.reading_ahead)
            assert 0 < held <= 100


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize("version", [2, 3])
def test_a_lost_zarr_array_fails_and_a_foreign_folder_does_not(version):
    group = zarr.open_group("a.zarr", mode="w", zarr_format=version)
    for name in ("x", "y", "arm/pos"):
        group.create_array(name, data=X)
    zarr.consolidate_metadata("a.zarr")
    Path("a.zarr/notes").mkdir()
    Path("a.zarr/notes/readme.txt").write_text("recorded on Monday")
    assert ts.check_dataset("a.zarr").ok
    Path("a.zarr/arm/pos").rename("pos")
    assert "arm.pos is lost" in str(ts.check_dataset("a.zarr"))
    Path("a.zarr/x", ".zarray" if version == 2 else "zarr.json").unlink()
    assert "x has lost its zarr metadata" in str(ts.check_dataset("a.zarr"))


def test_sharded_zarr():
    x = np.where(X == 1, np.nan, X)
    zarr.create_array("a.zarr", data=x, chunks=(2, 2), shards=(4, 2))
    report = ts.check_dataset("a.zarr")
    assert (places(report), report.unread) == ([(None, (), (9, 1))], ())


def test_arrows_tensors_string_views_and_sounds():
    grid = np.arange(24.0).reshape(2, 3, 4).transpose(0, 2, 1)
    table = {
        "grid": pa.FixedShapeTensorArray.from_numpy_ndarray(grid),
        "task": pa.array(["a", "bc"], pa.string_view()),
        "sound": [{"bytes": b"RIFF\x04\0\0\0WAVE", "path": "a.wav"}] * 2,
    }
    pq.write_table(pa.table(table), "a.parquet")
    report = ts.check_dataset("a.parquet", ts.Composite(task=ts.Text(1)))
    assert (places(report), report.unread) == ([(None, ("task",), (1,))], ())
    stats = ts.stats("a.parquet", ignore="sound")
    np.testing.assert_array_equal(stats["grid"].mean, grid.mean(0))


def test_a_partitioned_parquet_dataset():
    table, written = pa.table({"x": [1.0, 2.0], "task": ["a/b", "c"], "day": [3, 9]}), []
    pq.write_to_dataset(table, "logs", ["task", "day"], metadata_collector=written)
    pq.write_metadata(table.schema, "logs/_common_metadata")
    report = ts.check_dataset(
        "logs", ts.Composite(task=ts.Text(3, charset="abc/"), day=ts.Categorical(5))
    )
    assert ([found.value for found in report.violations], report.unread) == ([9], ())
