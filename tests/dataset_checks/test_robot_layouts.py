"""Episodes in one file, folders, zarr and Parquet."""

import shutil
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import zarr
from dataset_checks.samples import edit_json, unpack
from PIL import Image

import tensorspecs as ts
from tensorspecs.datasets import chunks
from tensorspecs.datasets.formats import source as sources


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def rows(count, width=2):
    return np.ones((count, width), "f4")


def places(report):
    return [(found.episode, found.key, found.index) for found in report.violations]


def test_robomimic_is_held_to_its_counts_and_can_still_be_read_as_a_plain_file():
    path = unpack("robomimic.hdf5")
    plain = ts.Composite({"data/demo_2/actions": ts.Bounded(-1, 1, (7,), dtype=torch.float64)})
    assert places(ts.check_dataset(path, plain)) == [(None, ("data/demo_2/actions",), (5, 3))]
    with h5py.File(path, "a") as file:
        file["data/demo_10/rewards"][3] = np.inf
        del file["data/demo_1"]
    assert "has no demo_1, which its mask/train lists" in str(ts.check_dataset(path))
    with h5py.File(path, "a") as file:
        del file["mask"]
    report = ts.check_dataset(path)
    assert places(report) == [(10, ("rewards",), (3,))]
    assert "but its total says 43" in report.unread[0].reason
    with h5py.File(path, "a") as file:
        file["data/demo_0"].attrs["num_samples"] = 13
    assert "episode 0: has 12 actions, but its num_samples says 13" in str(ts.check_dataset(path))


def test_episodes_by_pattern_with_a_final_observation_and_a_return():
    with h5py.File("a.h5", "w") as file:
        for number, steps in ((2, 8), (10, 12)):
            episode = {"obs": rows(steps + 1), "actions": rows(steps), "return": [1.0], "seed": 3}
            file.update({f"runs/traj_{number}/{name}": x for name, x in episode.items()})
        file["runs/traj_10/obs"][12, 1] = 9
    with pytest.warns(UserWarning, match="left out return"):
        spec = ts.infer("a.h5", episodes="runs/traj_*")
    assert spec == ts.Composite(actions=ts.Bounded(1, 1, (2,)), obs=ts.Bounded(1, 9, (2,)))
    spec["obs"] = ts.Bounded(0, 1, (2,))
    report = ts.check_dataset("a.h5", spec, episodes="runs/traj_*")
    assert (places(report), report.rows) == ([(10, ("obs",), (12, 1))], 20)
    assert ts.stats("a.h5", spec, episodes="runs/*")["obs"].count.tolist() == [22, 22]
    assert "no group that matches 'x*'" in str(ts.check_dataset("a.h5", spec, episodes="x*"))


def test_the_final_observation_of_a_file_is_checked_once(monkeypatch):
    monkeypatch.setattr(sources, "PART_BYTES", 64)
    with h5py.File("a.h5", "w") as file:
        file.update(obs=rows(21) * np.nan, action=rows(20))
    report = ts.check_dataset("a.h5", finite=True)
    assert (report.violations[0].count, report.violations[0].total, report.rows) == (42, 42, 20)


@pytest.mark.parametrize("lengths", [(21, 20, 20), (20, 21, 20), (20, 20, 18), (20, 3, 20)])
def test_lost_rows_are_not_taken_for_a_final_observation_or_for_other_arrays(lengths):
    np.savez("a.npz", **dict(zip(("action", "obs/a", "obs/b"), map(rows, lengths), strict=True)))
    assert "unequal length" in str(ts.check_dataset("a.npz", finite=True))
    with pytest.raises(ts.SpecError, match="unequal length"):
        ts.infer("a.npz")


def test_ignore_and_per_element_agree_in_memory_and_in_a_file(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 8)
    data = {"x": np.float32([[0.11, -70], [0.93, 5]]), "n": np.array([[1, 2**62], [-3, 2**62 + 1]])}
    np.savez("a.npz", **data, **{"debug/a": rows(3)})
    expected = ts.Composite(
        x=ts.Bounded([0.1, -70], [1, 5]),
        n=ts.Bounded([-3, 2**62], [1, 2**62 + 1], dtype=torch.int64),
    )
    for source in ("a.npz", data | {"debug": {"a": rows(3)}}):
        for ignore in ("debug", ["d*"]):
            assert ts.infer(source, ignore=ignore, per_element=True) == expected


def test_a_folder_is_all_the_data_in_it():
    folder = unpack("shards")
    (folder / "more").mkdir()
    (folder / "more/back").symlink_to(folder.absolute())
    np.savez(folder / "more/episode_7.npz", obs=rows(3, 4), action=rows(3) * np.nan)
    (folder / "shard-001.npz").write_bytes(b"")
    (folder / "._shard-000.npz").write_bytes(b"\0")
    (folder / "notes.txt").write_text("1")
    report = ts.check_dataset(folder, ts.Composite(action=ts.Unbounded(2)), finite=True)
    assert "left out other files: shards/notes.txt" in report.notes
    assert (report.violations[-1].file, report.violations[-1].episode) == (
        "shards/more/episode_7.npz",
        7,
    )
    assert ([str(unread) for unread in report.unread], report.rows) == (
        ["shards/shard-001.npz: is empty"],
        63,
    )


def test_the_jpegs_of_mobile_aloha_are_decoded_unless_the_spec_describes_bytes():
    file, camera = unpack("mobile_aloha") / "episode_0.hdf5", "observations/images/cam_high"
    with h5py.File(file, "a") as episode:
        episode[camera][5] = 0
    frames = ts.Composite({camera: ts.Bounded(0, 255, (8, 8, 3), dtype=torch.uint8)})
    assert "no valid JPEG" in str(ts.check_dataset(file, frames))
    assert ts.check_dataset(file, ts.Composite({camera: ts.Unbounded(693, dtype=torch.uint8)})).ok


def write_store(version, **arrays):
    root = zarr.open_group("a.zarr", mode="w", zarr_format=version)
    root.create_array("meta/episode_ends", data=np.array([10, 10, 25, 40]))
    for name, x in arrays.items():
        root.create_array(f"data/{name}", data=x, chunks=(10, 1))


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("packed", [None, "inside", "with its folder"])
def test_an_unwritten_zarr_chunk_is_its_fill_value_and_is_counted(version, packed):
    a, b = rows(40), rows(40)
    a[27, 1] = b[12, 0] = np.nan
    write_store(version, a=a, b=b)
    Path("a.zarr/data/a", "1.1" if version == 2 else "c/1/1").unlink()
    path = "a.zarr"
    if packed is not None:
        path = shutil.make_archive(
            "a", "zip", *(["a.zarr"] if packed == "inside" else [".", "a.zarr"])
        )
    report = ts.check_dataset(path)
    assert places(report) == [(3, ("a",), (2, 1)), (2, ("b",), (2, 0))]
    assert (report.unread, report.rows) == ((), 40)
    assert report.notes[0].startswith("a has no file for 1 of 8 chunks, which are read as its fill")
    with pytest.warns(UserWarning, match="a has no file for 1 of 8 chunks"):
        assert ts.stats(path)["a"].min.tolist() == [1, 0]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"compressor": {"id": "imagecodecs_jpeg2k"}}, "unknown codec 'imagecodecs_jpeg2k'"),
        ({"filters": [{"id": "pickle"}]}, "unknown codec 'pickle'"),
        ({"zarr_format": 4}, "zarr format 4"),
        ({"shape": [30, 2]}, "has 30 rows, but meta/episode_ends says 40"),
        ({"compressor": {"id": "lzma"}}, "damaged"),
    ],
)
def test_a_zarr_array_that_cannot_be_read_hides_no_other(change, reason):
    write_store(2, a=rows(40), b=rows(40) * np.inf)
    edit_json(Path("a.zarr/data/a/.zarray"), lambda metadata: metadata.update(change))
    report = ts.check_dataset("a.zarr")
    (unread,) = report.unread
    assert (reason in unread.reason, report.violations[0].count) == (True, 80)


def test_parquet_is_read_as_it_was_written(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 4096 * 30)
    monkeypatch.setattr(sources, "PART_BYTES", 4096 * 70)
    grid = np.random.default_rng(0).random((200, 2, 3))
    grid[151, 1, 2] = 7
    columns = {
        "grid": grid.tolist(),
        "arm": [{"on": i % 2 == 0, "n": i} for i in range(200)],
        "arm.x": pa.array([None] + [1.0] * 199),
        "task": pa.array(["pick", "place"] * 100).dictionary_encode(),
    }
    pq.write_table(pa.table(columns), "a.parquet", row_group_size=45)
    spec = ts.Composite({"arm.x": ts.Unbounded((), dtype=torch.float64)})
    spec["grid"], spec["task"] = ts.Bounded(0, 1, (2, 3), dtype=torch.float64), ts.Text(5)
    spec["arm"] = ts.Composite(on=ts.Binary(None, (), dtype=torch.bool), n=ts.Categorical(199))
    report = ts.check_dataset("a.parquet", spec, strict=True)
    assert [found.index for found in report.violations] == [(199,), (0,), (151, 1, 2)]
    assert (report.rows, report.unread) == (200, ())
    np.testing.assert_allclose(ts.stats("a.parquet")["grid"].mean, grid.mean(0))


@pytest.mark.parametrize(
    ("values", "reason"),
    [
        ([[1.0, 2.0], [3.0], [4.0, 5.0, 6.0]], "x has lists of different lengths"),
        ([[1.0], None, [2.0]], "x has null values"),
        ([1, None, 2], "x has null values"),
    ],
)
def test_a_parquet_column_that_is_no_tensor_hides_no_other(values, reason):
    pq.write_table(pa.table({"x": values, "y": [0, np.nan, 0]}), "a.parquet")
    report = ts.check_dataset("a.parquet")
    assert (report.unread[0].reason[: len(reason)], places(report)) == (
        reason,
        [(None, ("y",), (1,))],
    )
    Path("a.parquet").write_bytes(Path("a.parquet").read_bytes()[:-9])
    assert "truncated" in str(ts.check_dataset("a.parquet"))


def test_an_episode_without_rows_has_no_part_in_anything():
    write_store(2, a=np.arange(1.0, 81).reshape(40, 2))
    assert ts.stats("a.zarr")["a"].mean.tolist() == [40, 41]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda metadata: metadata.pop("shape"), "a has a damaged .zarray"),
        (lambda metadata: metadata.update(chunks=[0, 1]), "a has a damaged description"),
        (
            lambda metadata: metadata.update(shape=[40, 10**12]),
            "but lacks 3,999,999,999,992 chunks",
        ),
        (
            lambda metadata: metadata.update(shape=[40, 10**12], chunks=[10, 10**12]),
            "a has a chunk",
        ),
    ],
)
def test_a_damaged_zarr_shape(change, reason):
    write_store(2, a=rows(40), b=rows(40))
    edit_json(Path("a.zarr/data/a/.zarray"), change)
    report = ts.check_dataset("a.zarr")
    assert (reason in report.unread[0].reason, report.rows) == (True, 40)


def test_what_a_check_without_a_spec_cannot_read_is_mentioned():
    torch.save({"x": torch.zeros(2), "y": [1.0, np.nan]}, "a.pt")
    assert "note: left out y, which is a list" in str(ts.check_dataset("a.pt", finite=True))
    with pytest.warns(UserWarning, match="left out y, which is a list"):
        ts.stats("a.pt")


@pytest.mark.parametrize("dtype", [torch.float8_e5m2, torch.complex64])
def test_a_nan_is_found_in_a_dtype_that_no_spec_has(dtype):
    torch.save({"x": torch.tensor([1, np.nan]).to(dtype)}, "a.pt")
    assert [found.row for found in ts.check_dataset("a.pt", finite=True).violations] == [1]


def test_images_of_another_size_are_found_whatever_the_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 1)
    images = []
    for size in ((4, 6), (6, 4)):
        Image.new("RGB", size).save("a.png")
        images.append({"bytes": Path("a.png").read_bytes(), "path": ""})
    pq.write_table(pa.table({"camera": images}), "a.parquet")
    assert "different sizes" in str(ts.check_dataset("a.parquet"))
    with pytest.raises(ts.SpecError, match="different sizes"):
        ts.stats("a.parquet")


def test_an_hdf5_group_that_contains_itself_hides_nothing():
    with h5py.File("a.h5", "w") as file:
        file.update(x=rows(3) * np.nan, loop=file["/"])
    report = ts.check_dataset("a.h5", finite=True)
    assert report.unread[0].reason == "loop is a link to a group that contains it"
    assert report.violations[0].count == 6


def test_rows_that_take_no_storage_take_no_time():
    np.save("a.npy", np.zeros((10**15, 0), "f4"))
    assert ts.infer("a.npy") == ts.Unbounded(0)


def test_an_array_that_one_episode_has_lost_is_mentioned():
    path = unpack("robomimic.hdf5")
    with h5py.File(path, "a") as file:
        del file["data/demo_1/rewards"]
    with pytest.warns(UserWarning, match="differ in rewards$"):
        ts.stats(path)


def test_numbered_groups_suggest_a_pattern(recwarn):
    with h5py.File("runs.h5", "w") as file:
        for i in range(2):
            file[f"ep_{i}/obs"] = rows(3)
    row = ts.Composite(obs=ts.Unbounded(2))
    assert ts.check_dataset("runs.h5", row, episodes="ep_*").ok
    assert ts.check_dataset("runs.h5", ts.Composite(ep_0=row, ep_1=row)).ok
    assert not recwarn
    assert "ep_0, ep_1 are episodes" in ts.check_dataset("runs.h5", row).to_dict()["notes"][0]
    for read in (ts.infer, ts.stats):
        with pytest.warns(UserWarning, match=r"ep_0, ep_1 are episodes, pass episodes='ep_\*'"):
            read("runs.h5")
