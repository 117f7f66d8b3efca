"""Each format, as its own library writes it."""

import hashlib
import json
import os
import pickle
import resource
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from tensordict import NonTensorData, NonTensorStack, TensorClass, TensorDict, lazy_stack
from torch_formats import LOADS_UNZIPPED
from torchrl.data import LazyMemmapStorage, TensorDictReplayBuffer

import tensorspecs as ts
from tensorspecs.datasets import chunks, columns
from tensorspecs.datasets.formats import find_source, npy
from tensorspecs.datasets.formats import source as sources
from tensorspecs.datasets.formats.disk import OpenFiles

SPEC = ts.Composite(arm={"pos": ts.Bounded(-1, 1, (2, 3))}, move=ts.Categorical(4))


@pytest.fixture(autouse=True)
def _small_parts(monkeypatch, tmp_path):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 100)
    monkeypatch.setattr(sources, "PART_BYTES", 500)
    monkeypatch.chdir(tmp_path)


def write_hdf5(name, pos, move, **options):
    with h5py.File(name, "w") as file:
        file.create_dataset("arm/pos", data=pos.numpy(), **options)
        file["move"] = move.numpy()


def nested(pos, move):
    return {"arm": {"pos": pos}, "move": move}


WRITERS = {
    "a.npz": lambda name, pos, move: np.savez(name, **{"arm/pos": pos.numpy()}, move=move.numpy()),
    "packed.npz": lambda name, pos, move: np.savez_compressed(
        name, **{"arm.pos": np.asfortranarray(pos.numpy().astype(">f4"))}, move=move.numpy()
    ),
    "a.safetensors": lambda name, pos, move: save_file({"arm.pos": pos, "move": move}, name),
    "a.pt": lambda name, *data: torch.save(nested(*data), name),
    "old.pth": lambda name, *data: torch.save(
        nested(*data), name, _use_new_zipfile_serialization=False
    ),
    "a.h5": write_hdf5,
    "packed.hdf5": lambda *args: write_hdf5(
        *args, chunks=(7, 1, 2), compression="gzip", dtype=">f4"
    ),
    "memmap": lambda name, pos, move: TensorDict(nested(pos, move), [len(move)]).memmap(name),
}
write_unzipped = WRITERS["old.pth"] if LOADS_UNZIPPED else WRITERS.pop("old.pth")


def write(name, rows=50):
    pos = torch.rand(rows, 2, 3)
    pos[37:38, 1, 0] = 1.5
    WRITERS[name](name, pos, torch.arange(rows) % 4)


def fingerprint():
    files = sorted(path for path in Path().rglob("*") if path.is_file())
    return [(f, f.stat().st_mtime_ns, hashlib.sha256(f.read_bytes()).digest()) for f in files]


def reason(source, spec=SPEC):
    """Why a source is unread. Finding out leaves it as it is."""
    before, report = fingerprint(), ts.check_dataset(source, spec)
    assert (report.ok, fingerprint()) == (False, before)
    (unread,) = report.unread
    assert "\n" not in str(unread)
    return unread.reason


@pytest.mark.parametrize("name", WRITERS)
def test_the_bad_value_is_found_in_a_read_only_file(name):
    write(name)
    for path, *_ in (before := fingerprint()):
        path.chmod(0o444)
    report = ts.check_dataset(name, SPEC, strict=True)
    assert str(report) == f"{name}, row 37: arm.pos[37, 1, 0] = 1.5 is above 1.0 (1 of 300 values)"
    assert (report.rows, fingerprint()) == (50, before)
    assert ts.check_dataset(name, ts.infer(name)).ok


@pytest.mark.parametrize("name", WRITERS)
def test_a_truncated_file_is_unread(name):
    write(name)
    file = Path(name, "move.memmap") if name == "memmap" else Path(name)
    file.write_bytes(file.read_bytes()[:-100])
    assert "truncated" in reason(name)


@pytest.mark.parametrize("name", [name for name in WRITERS if name != "packed.hdf5"])
def test_a_file_without_rows_is_not_clean(name):
    write(name, rows=0)
    assert reason(name) == "has no rows"


@pytest.mark.parametrize("suffix", [".npy", ".npz", ".safetensors", ".pt", ".h5"])
def test_missing_empty_and_foreign_files_are_unread(suffix):
    path = Path("a").with_suffix(suffix)
    assert reason(path) == "does not exist"
    path.touch()
    assert reason(path) == "is empty"
    path.write_text("observation,action\n" * 9)
    assert not reason(path).startswith("cannot be read")


def test_unknown_sources_are_unread():
    Path("a.txt").write_text("1")
    assert "no known format" in reason("a.txt")
    assert "neither a Minari dataset nor" in reason(".")


def test_one_bad_shard_does_not_hide_the_others():
    write("a.pt")
    np.savez("short.npz", **{"arm/pos": np.zeros((4, 2, 3), "f4")}, move=np.zeros(3, int))
    report = ts.check_dataset(["short.npz", "a.pt"], SPEC)
    assert [found.file for found in report.violations] == ["a.pt"]
    assert [str(unread) for unread in report.unread] == [
        "short.npz: has arrays of unequal length: arm.pos has 4 rows, move has 3 rows; "
        "if one holds no rows, pass it to ignore (--ignore)"
    ]


def test_a_flipped_bit_in_a_npz_is_noticed():
    np.savez("a.npz", x=np.zeros(9999, "u1"))
    content = bytearray(Path("a.npz").read_bytes())
    content[5000] ^= 1
    Path("a.npz").write_bytes(content)
    assert "CRC" in reason("a.npz", ts.Unbounded((), dtype=torch.uint8))


@pytest.mark.parametrize("dtype", ["<f4", ">f4", ">f8", "f2", ">i8", "u1", ">u2", "?"])
@pytest.mark.parametrize("order", "CF")
def test_every_layout_of_a_npy_reads_as_numpy_reads_it(dtype, order):
    array = np.zeros((31, 2, 3), dtype, order)
    array[29, 1, 0] = 1
    np.save("a.npy", array)
    own = torch.from_numpy(np.zeros(1, array.dtype.newbyteorder("="))).dtype
    (found,) = ts.check_dataset("a.npy", ts.Bounded(0, 0, (2, 3), dtype=own)).violations
    assert (found.index, found.value, found.total) == ((29, 1, 0), 1, 186)


def test_a_truncated_npy_names_its_size():
    np.save("a.npy", np.zeros(100))
    Path("a.npy").write_bytes(Path("a.npy").read_bytes()[:500])
    assert reason("a.npy") == "is truncated: it has 500 of 928 bytes"


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("sprung"),)


@pytest.mark.parametrize("name", ["a.npz", "a.pt", "memmap"])
def test_objects_are_never_unpickled(name):
    move = torch.zeros(2, dtype=torch.int64)
    if name == "a.npz":
        np.savez(name, move=move.numpy(), note=np.array([Trap(), Trap()]))
    elif name == "a.pt":
        torch.save({"move": move, "note": Trap()}, name)
    else:
        TensorDict(move=move, note=NonTensorData(Trap()), batch_size=2).memmap(name)
    assert "objects" in reason(name, ts.Composite(note=ts.Unbounded(())))
    unseen = ts.Composite(move=ts.Categorical(2), note=ts.NonTensor(()))
    assert ts.check_dataset(name, unseen).ok == (name != "a.pt")
    assert not Path("sprung").exists()


STACK_IN_PT = pytest.param("stack.pt", marks=pytest.mark.needs("TensorDict in checkpoint"))


@pytest.mark.parametrize("name", ["a.npz", "a.h5", "a.pt", STACK_IN_PT, "memmap"])
def test_strings_are_checked(name):
    words = ["go", "stop", "é"]
    if name == "a.npz":
        np.savez(name, word=words)
    elif name == "a.h5":
        with h5py.File(name, "w") as file:
            file["word"] = words
    elif name == "a.pt":
        torch.save({"word": words}, name)
    elif name == "stack.pt":
        torch.save({"word": NonTensorStack(*words)}, name)
    else:
        TensorDict(word=NonTensorStack(*words), batch_size=3).memmap(name)
    report = ts.check_dataset(name, ts.Composite(word=ts.Text(3, charset="gostpé")))
    assert str(report) == f"{name}, row 1: word[1] = 'stop' is longer than 3 (1 of 3 values)"


def test_hdf5_data_that_lies_in_a_lost_file_is_unread():
    layout = h5py.VirtualLayout((4,), "i8")
    layout[:] = h5py.VirtualSource("gone.h5", "move", (4,))
    with h5py.File("a.h5", "w") as file:
        file.create_virtual_dataset("move", layout)
        file["link"] = h5py.ExternalLink("gone.h5", "move")
    assert "gone.h5, which is missing" in reason("a.h5", ts.Composite(move=ts.Categorical(2)))
    assert "broken link" in reason("a.h5", ts.Composite(link=ts.Categorical(2)))


class Step(TensorClass):
    weight: torch.Tensor


@pytest.mark.needs("memmap key with a slash")
def test_memmap_folders_with_odd_keys_dtypes_and_classes():
    weight = torch.tensor([0.5, 2.0], dtype=torch.bfloat16)
    data = {"a/b %41": Step(weight, batch_size=[2]), "nothing": torch.zeros(2, 0)}
    TensorDict(data, [2]).memmap("memmap")
    spec = ts.infer(TensorDict(data, [2])[:1])
    (found,) = ts.check_dataset("memmap", spec, strict=True).violations
    assert (found.key, found.value) == (("a/b %41", "weight"), 2.0)


def test_a_memmap_folder_that_is_incomplete_or_lazy_is_unread():
    write("memmap")
    Path("memmap/move.memmap").unlink()
    assert reason("memmap") == "move has lost its .memmap file"
    lazy_stack([TensorDict(move=torch.tensor(0))] * 2).memmap("lazy")
    assert "lazy stack" in reason("lazy")


def test_a_memmap_key_cannot_lead_out_of_its_folder():
    write("memmap")
    Path("memmap/move.memmap").rename("move.memmap")
    meta = json.loads(Path("memmap/meta.json").read_text())
    Path("memmap/meta.json").write_text(json.dumps(meta | {"../move": meta["move"]}))
    report = ts.check_dataset("memmap", ts.Composite({"../move": ts.Categorical(4)}))
    assert "../move has lost its .memmap file" in str(report)


@pytest.mark.skipif(LOADS_UNZIPPED, reason="this torch loads the format")
def test_a_format_that_torch_has_given_up_is_named():
    write_unzipped("old.pth", torch.zeros(1, 2, 3), torch.zeros(1))
    assert "before torch 1.6" in reason("old.pth")


@pytest.mark.parametrize("name", [name for name in WRITERS if name != "memmap"])
def test_a_format_is_told_by_the_contents_and_not_by_the_name(name):
    write(name)
    for other in ("data", "other.npy", "other.h5"):
        shutil.copy(name, other)
        assert [found.row for found in ts.check_dataset(other, SPEC).violations] == [37]


def test_hdf5_behind_a_block_of_the_users():
    with h5py.File("a.h5", "w", userblock_size=512) as file:
        file["move"] = [0, 1]
    assert ts.check_dataset("a.h5", SPEC["move"]).ok


def test_a_refusal_says_what_the_path_is():
    Path("pointer.h5").write_text("version https://git-lfs.github.com/spec/v1\n")
    Path("list.pt").write_bytes(pickle.dumps([1]))
    for file in ("robot/meta/info.json", "store/.zgroup", "notes/metadata.json", "notes/meta.json"):
        Path(file).parent.mkdir(parents=True, exist_ok=True)
        Path(file).write_text('{"codebase_version": "v3.0", "total_episodes": 2}')
    shutil.make_archive("packed", "zip", "notes")
    os.mkfifo("pipe.npy")
    for path, name in {
        "pointer.h5": "Git LFS pointer",
        "list.pt": "no known format",
        "robot": "LeRobot",
        "robot/meta/info.json": "LeRobot",
        "store": "zarr",
        "notes": "neither a Minari dataset nor",
        "packed.zip": "no known format",
        "pipe.npy": "pipe",
    }.items():
        assert name in reason(path)


def test_a_memmap_folder_may_have_other_files_and_very_many_entries():
    data = TensorDict({f"k{i}": torch.zeros(4) for i in range(300)}, [4])
    data.memmap("memmap")
    Path("memmap/metadata.json").write_text('{"seed": 1}')
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        assert str(ts.check_dataset("memmap", ts.infer(data))) == "ok"
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize("separator", "/.")
def test_flat_keys_find_nested_arrays(separator):
    with h5py.File("a.h5", "w") as file:
        file.update({"infos/arm/qpos": [0, 3], "infos/other": [0, 0]})
    for key in ("infos/arm/qpos", "infos/arm qpos", "infos arm/qpos"):
        spec = ts.Composite({tuple(key.replace("/", separator).split()): ts.Categorical(2)})
        found = ts.check_dataset("a.h5", spec, strict=True).violations
        assert [v.reason for v in found] == ["is above 1", "is not in the spec"]


@pytest.mark.parametrize(
    ("ndim", "capacity", "batch", "rows"),
    [
        (1, 10, (4,), 4),
        (1, 10, (7,), 10),  # extended twice, and so wrapped around
        (1, 9, (6, 3), 9),  # rows that are trajectories
        (2, 30, (3, 2), 6),
        (2, 30, (3, 6), 30),
    ],
)
def test_only_the_filled_rows_of_a_replay_buffer_are_data(ndim, capacity, batch, rows):
    buffer = TensorDictReplayBuffer(storage=LazyMemmapStorage(capacity, ndim=ndim))
    for _ in range(1 + (rows == capacity)):
        buffer.extend(TensorDict({("next", "height"): torch.ones(batch)}, batch))
    buffer.dumps("buffer")
    spec = ts.Composite(next={"height": ts.Bounded(1, 1, batch[ndim:])})
    for path, part in (("buffer/storage", spec), ("buffer/storage/next", spec["next"])):
        report = ts.check_dataset(path, part, batch_dims=ndim)
        assert (str(report), report.rows, len(buffer)) == ("ok", rows, rows)
    assert ts.infer("buffer/storage", ndim)["next", "height"] == spec["next", "height"]
    assert ts.infer("buffer") == ts.infer("buffer/storage")


def test_a_path_may_start_with_the_home_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    write("a.pt")
    write("memmap")
    paths = ["~/a.pt", Path("~/memmap")]
    assert [found.file for found in ts.check_dataset(paths, SPEC).violations] == [*map(str, paths)]
    assert ts.check_dataset(paths, ts.infer(paths)).ok


@pytest.mark.parametrize("shape", [(7, 5, 3), (9000, 4), (40, 3000)])
@pytest.mark.parametrize("ahead", [100, 2**26])
def test_fortran_order_is_read_as_numpy_reads_it(shape, ahead, monkeypatch):
    monkeypatch.setattr(columns, "READ_AHEAD_BYTES", ahead)
    monkeypatch.setattr(npy, "MAPPED_BYTES", ahead * 10)
    data = np.random.default_rng(0).random(shape).astype(">f4")
    np.save("a.npy", np.asfortranarray(data))
    with OpenFiles() as files:
        column = find_source("a.npy").open(files)
        for start, stop in ((0, 3), (3, 7), (len(data) - 2, len(data)), (1, len(data))):
            np.testing.assert_array_equal(column.read(start, stop), data[start:stop])
