"""Real files of each format, damaged so that they would pass if all were taken on trust."""

import json
import os
import shutil
import time
import tracemalloc
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from dataset_checks.recording import record
from dataset_checks.samples import unpack
from safetensors.torch import save_file
from tensordict import NonTensorStack, TensorDict, lazy_stack
from torch_formats import LOADS_UNZIPPED
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer

import tensorspecs as ts
from tensorspecs.datasets import chunks

ROW = ts.Bounded(0, 1, (3,))
SPEC = ts.Composite(x=ROW)
#: Fill values and zeroed blocks are members too, so only the damage itself can fail a check.
X = np.full((40, 3), 0.625, np.float32)


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch, tmp_path):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 100)
    monkeypatch.chdir(tmp_path)


def write_hdf5(name="a.h5", **options):
    with h5py.File(name, "w") as file:
        file.create_dataset("x", data=X, **options)


def write_buffer():
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(50))
    buffer.extend(TensorDict(x=torch.tensor(X), batch_size=40))
    buffer.dumps("buffer")


TENSORS = {"x": torch.tensor(X)}
WRITERS = {
    "a.npy": lambda: np.save("a.npy", X),
    "a.npz": lambda: np.savez("a.npz", x=X),
    "fortran.npz": lambda: np.savez("fortran.npz", x=np.asfortranarray(X)),
    "a.pt": lambda: torch.save(TENSORS, "a.pt"),
    "old.pt": lambda: torch.save(TENSORS, "old.pt", _use_new_zipfile_serialization=False),
    "a.safetensors": lambda: save_file(TENSORS, "a.safetensors"),
    "a.h5": lambda: write_hdf5(chunks=(8, 3), fletcher32=True),
    "memmap": lambda: TensorDict(TENSORS, [40]).memmap("memmap"),
    "buffer/storage": write_buffer,
}
if not LOADS_UNZIPPED:
    del WRITERS["old.pt"]
STORAGES = ["hdf5", "arrow", "parquet"]


def make(name):
    """A clean dataset: its path, its spec, and a file that holds its values."""
    if name in STORAGES:
        path, spec = record(Path.cwd(), "Pendulum-v1", name, steps=5), None
        file = max(path.rglob(f"*.{name}"))
    else:
        WRITERS[name]()
        path, spec = Path(name), ROW if name == "a.npy" else SPEC
        file = path / "x.memmap" if path.is_dir() else path
    assert ts.check_dataset(path, spec).ok
    return path, spec, file


def reason(path, spec=SPEC):
    """Why the data is unread. It is blamed for nothing, and `infer` refuses it too."""
    report = ts.check_dataset(path, spec)
    assert (report.ok, report.violations) == (False, ())
    with pytest.raises(ts.SpecError):
        ts.infer(path)
    return "; ".join(unread.reason for unread in report.unread)


def edit_json(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


# Hidden bytes


@pytest.mark.parametrize("name", [name for name in WRITERS if name != "a.h5"])
@pytest.mark.parametrize("share", [1, 0.5], ids=["twice", "interrupted"])
def test_bytes_behind_the_data(name, share):
    path, spec, file = make(name)
    content = file.read_bytes()
    file.write_bytes(content + content[: int(len(content) * share)])
    assert any(word in reason(path, spec) for word in ("behind", "outside", "damaged"))


@pytest.mark.parametrize("save", [np.savez, lambda file, **data: torch.save(data, file)])
def test_two_archives_saved_to_one_open_file(save):
    with open("a", "wb") as file:
        save(file, x=TENSORS["x"] + 9)
        save(file, x=TENSORS["x"])
    assert any(cause in reason("a") for cause in ("outside its archive", "truncated or damaged"))


def test_a_smaller_tensordict_saved_over_a_memmap_folder():
    make("memmap")
    TensorDict(x=torch.zeros(30, 3), batch_size=30).memmap("memmap")
    assert reason("memmap").startswith("x has 120 bytes behind its data")


def test_an_array_behind_another_inside_a_npz():
    np.save("x.npy", X)
    with zipfile.ZipFile("a.npz", "w") as archive:
        archive.writestr("x.npy", Path("x.npy").read_bytes() * 2)
    assert reason("a.npz").startswith("x has 608 bytes behind")


@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_one_name_for_two_arrays():
    np.savez("a.npz", x=X + 9)
    with zipfile.ZipFile("a.npz", "a") as archive, archive.open("x.npy", "w") as member:
        np.save(member, X)
    assert "x is stored twice" in reason("a.npz")
    torch.save({1: TENSORS["x"] + 9, "1": TENSORS["x"]}, "a.pt")
    assert "stored twice" in reason("a.pt", ts.Composite({"1": ROW}))
    np.savez("flat.npz", **{"a/x": X + 9, "a.x": X})
    assert "a.x is stored twice" in str(ts.check_dataset("flat.npz", ts.Composite(a=SPEC)))


@pytest.mark.parametrize("key", [("a", "x"), "a/x", "a.x"])
@pytest.mark.parametrize("names", [("a", "a.x"), ("a/x", "a"), ("a.x", "a/x")])
def test_an_array_under_two_spellings_hides_nothing(names, key):
    good, bad = TENSORS["x"], TENSORS["x"] + 9
    for values in ((good, bad), (bad, good)):
        pairs = zip(names, values, strict=True)
        torch.save({name: {"x": x} if name == "a" else x for name, x in pairs}, "a.pt")
        assert "stored twice" in str(ts.check_dataset("a.pt", ts.Composite({key: ROW})))
        with pytest.raises(ts.SpecError, match="stored twice"):
            ts.stats("a.pt", ts.Composite({key: ROW}))


def test_a_group_may_lie_partly_under_flat_names():
    torch.save({"a": TENSORS, "a.y": TENSORS["x"] + 9, "b/z": TENSORS["x"]}, "a.pt")
    spec = ts.Composite({"a": {"x": ROW, "y": ROW}, "b.z": ROW})
    report = ts.check_dataset("a.pt", spec, strict=True)
    assert ({found.key for found in report.violations}, report.unread) == ({("a", "y")}, ())


def test_a_key_that_the_metadata_has_twice():
    file = unpack("so101_v3") / "meta/info.json"
    file.write_text(file.read_text().replace('"fps"', '"fps": 15, "fps"', 1))
    assert "the key 'fps' appears twice" in reason(file.parents[1], None)


@pytest.mark.needs("TensorDict in checkpoint")
def test_a_lazy_stack_with_a_key_in_only_some_rows():
    rows = [TensorDict(x=torch.zeros(3)), TensorDict(x=torch.zeros(3), y=torch.ones(3))]
    torch.save(lazy_stack(rows), "a.pt")
    assert "lazy stack" in reason("a.pt")


# Checksums


@pytest.mark.parametrize("name", ["a.npz", "fortran.npz", "a.pt", "a.h5"])
def test_a_zeroed_value_fails_the_checksum(name):
    path, spec, file = make(name)
    file.write_bytes(file.read_bytes().replace(X[0].tobytes(), bytes(12), 1))
    assert any(word in reason(path, spec) for word in ("checksum", "CRC"))


def test_a_parquet_page_fails_its_checksum():
    path, spec, file = make("parquet")
    table = pq.ParquetFile(file).read()
    pq.write_table(
        table, file, compression="none", write_page_checksum=True, write_statistics=False
    )
    assert ts.check_dataset(path).ok
    reward = np.float64(table["rewards"][0].as_py()).tobytes()
    file.write_bytes(file.read_bytes().replace(reward, bytes(8)))
    assert "checksum" in reason(path, spec)


def test_a_pt_without_checksums_or_packed_anew_is_read():
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(TENSORS, "bare.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    torch.save(TENSORS, "a.pt")
    with zipfile.ZipFile("a.pt") as old, zipfile.ZipFile("b.pt", "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    assert str(ts.check_dataset(["bare.pt", "b.pt"], ts.Bounded(0.625, 0.625, (3,)))) == "ok"


# Changes during the check


def rewrite(file):
    """Write the same bytes again, and set the time of modification back."""
    before = file.stat()
    with file.open("r+b") as stream:
        stream.write(file.read_bytes())
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def replace(file):
    shutil.copy2(file, "copy")
    os.replace("copy", file)


@pytest.mark.parametrize("name", [*WRITERS, *STORAGES])
def test_a_file_that_changes_during_the_check(name):
    path, spec, file = make(name)
    time.sleep(0.02)  # the clock of a file system may tick only every 10 ms
    with ThreadPoolExecutor(1) as pool:
        for change, executor in [(rewrite, None), (replace, pool), (Path.unlink, None)]:

            def progress(done, total, change=change):
                if done and file.exists():
                    change(file)

            report = ts.check_dataset(path, spec, executor, progress=progress)
            assert "changed while it was being read" in str(report)


@pytest.mark.parametrize("name", ["a.pt", "a.safetensors"])
def test_a_mapped_file_that_is_emptied_during_the_check(name):
    path, spec, file = make(name)
    report = ts.check_dataset(path, spec, progress=lambda done, _: done and os.truncate(file, 0))
    assert str(report) == f"{name}: changed while it was being read"


# No array at all


@pytest.mark.parametrize("name", [name for name in (*WRITERS, *STORAGES) if name != "a.npy"])
def test_a_spec_that_names_no_array(name):
    path, _, _ = make(name)
    for spec in (ts.NonTensor(()), ts.Composite(), ts.Composite(x=None), ts.Composite(y={})):
        assert ts.check_dataset(path, spec).unread


def test_files_without_values():
    np.savez("none.npz")
    np.save("objects.npy", np.array([{}, {}]))
    np.save("hollow.npy", np.zeros((10**15, 0), "f4"))
    torch.save({}, "none.pt")
    save_file({}, "none.safetensors")
    h5py.File("none.h5", "w").close()
    TensorDict(batch_size=4).memmap("none")
    for path in Path().iterdir():
        for spec in (ts.NonTensor(()), ts.Unbounded(0)):
            assert ts.check_dataset(path, spec).unread


# HDF5's fill values


def test_hdf5_storage_that_was_never_written():
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("x", (10**12, 3), "f4")
    assert reason("a.h5") == "x was never written"
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("x", (41, 3), "f4", chunks=(8, 2), compression="gzip")[:40] = X
    assert reason("a.h5") == "x was written only in part: it has 10 of 12 chunks"


def test_hdf5_external_storage_that_is_short_or_lost():
    write_hdf5(external=[("one.bin", 8, 240), ("two.bin", 0, h5py.h5f.UNLIMITED)])
    assert ts.check_dataset("a.h5", SPEC).ok
    os.truncate("two.bin", 236)
    assert "two.bin, which is missing or truncated" in reason("a.h5")
    os.remove("one.bin")
    assert "one.bin" in reason("a.h5")


def write_virtual(name, *sources):
    """Rows that alternate between the sources, of which `None` is a gap."""
    layout = h5py.VirtualLayout((40 * len(sources), 3), "f4")
    for i, source in enumerate(sources):
        if source is not None:
            rows = h5py.VirtualSource(source, "x", X.shape)
            layout[i :: len(sources)] = rows[:40] if i else rows
    with h5py.File(name, "w") as file:
        file.create_virtual_dataset("x", layout)


def rename_array(name):
    with h5py.File(name, "a") as file:
        file.move("x", "y")


def shorten_array(name):
    with h5py.File(name, "a") as file:
        file["x"].resize(39, axis=0)


def forget_values(name):
    with h5py.File(name, "w") as file:
        file.create_dataset("x", X.shape, "f4")


@pytest.mark.parametrize("part", ["set/one.h5", "set/two.h5"])
@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (os.remove, "which is missing"),
        (rename_array, "which is missing"),
        (shorten_array, "shape has changed"),
        (forget_values, "never written"),
        (lambda name: os.truncate(name, 900), "truncated"),
        (lambda name: write_virtual(name, "gone.h5"), "gone.h5, which is missing"),
        (lambda name: write_virtual(name, "a.h5"), "draws on"),
    ],
)
def test_a_virtual_dataset_with_a_damaged_source(part, damage, cause):
    os.mkdir("set")
    for name in ("set/one.h5", "set/two.h5"):
        write_hdf5(name, chunks=True)
    write_virtual("set/a.h5", "one.h5", "two.h5")
    assert ts.check_dataset("set/a.h5", ts.Bounded(0.5, 1, (3,))).ok
    damage(part)
    assert cause in reason("set/a.h5")


def test_a_virtual_dataset_with_a_gap_or_a_source_in_the_wrong_folder():
    write_hdf5("one.h5")
    write_virtual("a.h5", "one.h5", None)
    assert "gaps" in reason("a.h5")
    write_virtual("a.h5", "parts/one.h5")
    assert "parts/one.h5, which is missing" in reason("a.h5")
    write_virtual("a.h5", os.path.abspath("moved/one.h5"))  # HDF5 then looks beside the file
    assert ts.check_dataset("a.h5", ts.Bounded(0.5, 1, (3,))).ok


def test_a_change_in_a_file_that_hdf5_draws_on():
    write_hdf5("one.h5")
    write_virtual("virtual.h5", "one.h5")
    with h5py.File("link.h5", "w") as file:
        file["x"] = h5py.ExternalLink("one.h5", "x")
    for name in ("virtual.h5", "link.h5"):
        assert ts.check_dataset(name, SPEC).ok
        report = ts.check_dataset(name, SPEC, progress=lambda *_: replace(Path("one.h5")))
        assert "changed" in str(report)


@pytest.mark.parametrize("name", ["actions", "rewards"])
def test_fill_values_in_a_minari_episode(name):
    path, _, main_file = make("hdf5")
    with h5py.File(main_file, "a") as file:
        old = file["episode_1"].pop(name)
        file["episode_1"].create_dataset(name, old.shape, old.dtype)
    assert reason(path, None) == f"{name} was never written"


# Counts that disagree with the metadata


@pytest.mark.parametrize("storage", STORAGES)
def test_minari_counts(storage):
    path, _, _ = make(storage)
    for episodes, steps, cause in [
        (2, 10, "has 3 episodes, but its metadata says 2"),
        (0, 0, "has 3 episodes, but its metadata says 0"),
        (None, 15, "has 3 episodes, but its metadata says None"),
        (4, 15, "is missing"),
        (3, 16, "has 15 steps, but its metadata says 16"),
        (3, 14, "has 15 steps, but its metadata says 14"),
    ]:
        edit_json(path / "data/metadata.json", total_episodes=episodes, total_steps=steps)
        assert reason(path, None) == cause
        assert ts.check_dataset(path).rows == 15


@pytest.mark.parametrize("storage", STORAGES)
def test_the_count_of_one_minari_episode(storage):
    path, _, main_file = make(storage)
    if storage == "hdf5":
        with h5py.File(main_file, "a") as file:
            file["episode_1"].attrs["total_steps"] = 6
    else:
        edit_json(path / "data/1/metadata.json", total_steps=6)
    assert reason(path, None) == "has 5 steps, but its metadata says 6"


@pytest.mark.parametrize("storage", ["hdf5", "arrow"])
def test_a_huge_count_allocates_nothing(storage):
    path, _, _ = make(storage)
    edit_json(path / "data/metadata.json", total_episodes=10**9)
    tracemalloc.start()
    try:
        assert reason(path, None) == "has 3 episodes, but its metadata says 1000000000"
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("rows", [39, 41, 10**15])
def test_memmap_counts(rows):
    make("memmap")
    edit_json("memmap/meta.json", shape=[rows])
    assert f"gives the batch size ({rows},)" in reason("memmap")
    edit_json("memmap/meta.json", x={"shape": [rows, 3], "dtype": "torch.float32"})
    assert " bytes" in reason("memmap")


def test_memmap_strings_that_are_too_few():
    TensorDict(word=NonTensorStack("a", "b"), batch_size=2).memmap("memmap")
    edit_json("memmap/word/meta.json", data=["a"])
    assert "batch size (2,)" in reason("memmap", ts.Composite(word=ts.Text(1)))


@pytest.mark.parametrize("length", [39, 51, -1, 10**15, None])
def test_replay_buffer_counts(length):
    make("buffer/storage")
    edit_json("buffer/storage/storage_metadata.json", len=length)
    assert f"has a len of {length}" in reason("buffer/storage")


@pytest.mark.parametrize("name", ["a.npy", "a.safetensors"])
@pytest.mark.parametrize("rows", [b"39", b"41"])
def test_a_header_with_another_number_of_rows(name, rows):
    path, spec, file = make(name)
    file.write_bytes(file.read_bytes().replace(b"40,", rows + b",", 1))
    assert any(word in reason(path, spec) for word in ("behind", "truncated"))


@pytest.mark.parametrize(
    ("name", "old", "new", "cause"),
    [
        ("a.npy", b"3), }", b"3,  }", "has no valid .npy header"),
        ("a.npy", b"), }", b"),  ", "has no valid .npy header"),
        ("a.npz", b"x.npy", b"y.npy", "is a damaged zip archive"),
        ("old.pt", b"cpu", b"\xffpu", "is truncated or damaged"),
    ],
)
def test_damage_is_named_in_our_words(name, old, new, cause):
    if name not in WRITERS:
        pytest.skip("this torch refuses the format")
    path, spec, file = make(name)
    file.write_bytes(file.read_bytes().replace(old, new, 1))
    assert reason(path, spec).startswith(cause)


def test_a_single_value_in_place_of_an_episode_or_of_its_actions():
    path, _, main_file = make("hdf5")
    aloha = unpack("aloha") / "episode_0.hdf5"
    for file, name in ((main_file, "episode_1"), (aloha, "action")):
        with h5py.File(file, "a") as opened:
            del opened[name]
            opened[name] = 1
    assert reason(path, None) == "is no group of arrays"
    assert reason(aloha, None) == "has no array of rows in action"
