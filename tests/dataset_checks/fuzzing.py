"""A fuzzer for every reader of datasets. The tests run a few seeded cases; for more, from tests/:

python -m dataset_checks.fuzzing SECONDS [SEED]

Each case damages one file of a clean dataset, and gives the dataset to `check_dataset`, `infer`,
`stats` and `load`. A failure is printed with its dataset and seed, which `run_case` takes.
"""

import contextlib
import copy
import io
import json
import math
import multiprocessing
import random
import re
import shutil
import signal
import sys
import tempfile
import time
import traceback
import warnings
import zipfile
from collections import Counter
from pathlib import Path

import gymnasium as gym
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import zarr
from dataset_checks.recording import Sampler, record
from dataset_checks.samples import unpack, write_maniskill, write_rollouts
from files.fuzzing import ODD, mutate_bytes, mutate_pickle, slots
from safetensors.torch import save_file
from tensordict import TensorDict
from torch_formats import LOADS_UNZIPPED
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer

import tensorspecs as ts

#: A case fails if it takes more CPU time, or raises the peak of its process by more.
MAX_SECONDS = 10
MAX_BYTES = 2**29
#: What a user is told of a library's error that no reader has put in its own words.
VAGUE = re.compile("(?<=may be damaged: ).{,60}")

SAMPLES = [
    *("so101_v2", "so101_v3", "lerobot_v3_image", "lerobot_processor", "diffusion_policy.zarr"),
    *("log.parquet", "shards", "robomimic.hdf5", "aloha", "mobile_aloha", "d4rl_hopper.hdf5"),
    "rlds",
]
NUMBERS = [0, 1, -1, 2, 39, 41, 10**4, 10**6, 2**31 - 1, 10**10, 2**40, 2**62]
X = np.linspace(0, 1, 120, dtype="f4").reshape(40, 3)
ARRAYS = {"obs": X, "action": np.arange(40) % 3}


def write_datasets():
    """The names of clean datasets of every format, which are written to the working directory."""
    tensors = {name: torch.tensor(x) for name, x in ARRAYS.items()}
    np.save("a.npy", X)
    np.save("fortran.npy", np.asfortranarray(X))
    np.savez_compressed("a.npz", **ARRAYS, state=np.asfortranarray(X), task=np.full(40, "pick"))
    torch.save(tensors, "a.pt")
    torch.save(tensors, "old.pt", _use_new_zipfile_serialization=False)
    save_file(tensors, "a.safetensors")
    with h5py.File("a.h5", "w") as file:
        file.update(ARRAYS, task=["pick"] * 40)
        file.create_dataset("arm/pos", data=X, chunks=(8, 3), compression="gzip", fletcher32=True)
    rows = TensorDict({**tensors, "arm": {"pos": tensors["obs"]}, "task": "pick"}, 40)
    rows.memmap("memmap")
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(50))
    buffer.extend(rows.exclude("task"))
    buffer.dumps("buffer")
    columns = {"obs": X.tolist(), "arm": [{"n": 1}] * 40, "task": ["pick"] * 40}
    pq.write_table(pa.table(columns), "a.parquet", row_group_size=16)
    store = zarr.open_group("v3.zarr", mode="w", zarr_format=3)
    for name, x in ARRAYS.items():
        store.create_array(name, data=x, chunks=(16, *x.shape[1:]))
    shutil.make_archive("zarr", "zip", "v3.zarr")
    camera = gym.spaces.Box(0, 255, (32, 32, 3), np.uint8)
    env = Sampler(gym.spaces.Dict(camera=camera, pos=gym.spaces.Box(-1, 1, (2,))))
    for storage in ("hdf5", "arrow", "parquet"):
        record(Path.cwd(), env, storage, episodes=2)
    write_maniskill("maniskill.h5")
    write_rollouts("rollouts.npz")
    np.savetxt("log.csv", X, delimiter=",", header="time,pan,lift", comments="")
    for name in SAMPLES:
        unpack(name)
    return sorted(path.name for path in Path().iterdir())


# Damage


def overwrite_bytes(rng, data):
    """Change bytes in place, often in a header or a footer, so that all offsets still hold."""
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 6])):
        near = min(len(data), rng.choice([128, 2048, len(data)]))
        at = rng.choice([rng.randrange(near), len(data) - 1 - rng.randrange(near)])
        number = rng.choice(NUMBERS).to_bytes(8, "little", signed=True)
        patch = rng.choice([rng.randbytes(1), rng.randbytes(1), b"\xff", bytes(16), number])
        data[at : at + len(patch)] = patch[: len(data) - at]
    return bytes(data)


def change_number(rng, data):
    """Change a number in a header of text. A .npy header keeps its length."""
    found = rng.choice(list(re.finditer(rb"\d+", data[:128])))
    changed = data[: found.start()] + b"%d" % rng.choice(NUMBERS) + data[found.end() :]
    return changed.replace(b" " * max(len(changed) - len(data), 0) + b"\n", b"\n", 1)


def change_json(rng, text):
    tree = [json.loads(text)]
    for _ in range(rng.choice([1, 1, 2])):
        places = list(slots(tree))
        holder, key = rng.choice(
            rng.choice([places, places[:1], *[places[:40]] * 2, *[places] * 9])
        )
        if rng.random() < 0.2 and holder is not tree:
            del holder[key]
        elif type(holder[key]) is int and rng.random() < 0.7:
            holder[key] = rng.choice(NUMBERS)
        else:
            holder[key] = copy.deepcopy(rng.choice(ODD))
    return json.dumps(tree[0]).encode()


def change_zip_member(rng, data):
    """Damage a member, and give it a right checksum."""
    packed = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(packed, "w") as new:
        chosen = rng.choice([member.filename for member in old.infolist() if member.file_size])
        for name in old.namelist():
            if name != chosen:
                new.writestr(name, old.read(name))
            elif rng.random() < 0.9:
                new.writestr(name, change_bytes(rng, name, old.read(name)))
    return packed.getvalue()


def change_table(rng, data):
    """A valid Parquet file with other rows, columns, types or values."""
    table = pq.ParquetFile(io.BytesIO(data)).read()
    at, row = rng.randrange(table.num_columns), rng.randrange(len(table))
    values = table[at].to_pylist()
    with contextlib.suppress(pa.ArrowException, OverflowError, TypeError, UnicodeError):
        match rng.randrange(6):
            case 0:
                table = table.remove_column(at)
            case 1:
                table = rng.choice([table[:row], table[row:], pa.concat_tables([table, table])])
            case 2:
                column = pa.array([rng.choice(ODD)] * len(table))
                table = table.set_column(at, table.column_names[at], column)
            case _:
                values[row] = rng.choice([*NUMBERS, None, math.nan, math.inf, [], [1.0]])
                table = table.set_column(at, table.column_names[at], pa.array(values))
        pq.write_table(table, changed := io.BytesIO())
        return changed.getvalue()
    return overwrite_bytes(rng, data)


def change_hdf5(rng, data):
    """A valid HDF5 file with another node or attribute."""
    changed = io.BytesIO(data)
    with h5py.File(changed, "a") as file:
        names = []
        file.visit(names.append)
        name, move = rng.choice(names), rng.randrange(6)
        node = rng.choice([file, file[name], file[name].parent])
        if move == 0 and node.attrs:
            node.attrs[rng.choice(list(node.attrs))] = rng.choice([*NUMBERS, "x", [1, 2], math.nan])
        else:
            del file[name]
        if move == 1:
            file[name] = rng.choice([1, "x", [], ["a", "b"], X, X[0], X * 1j, h5py.Empty("f4")])
        elif move == 2:
            file[name] = rng.choice([h5py.SoftLink("/"), h5py.SoftLink("/lost"), np.dtype("f4")])
        elif move == 3:
            shape = [rng.choice([0, 1, 40, 2**28]) for _ in range(rng.randint(1, 2))]
            file.create_dataset(name, shape, "u1", chunks=rng.choice([None, True]))
        elif move == 4:
            file.create_group(name)
    return changed.getvalue()


def change_bytes(rng, name, data):
    if rng.random() < 0.65:
        if name.endswith(".jsonl"):
            lines = data.splitlines()
            at = rng.randrange(len(lines))
            lines[at] = change_json(rng, lines[at])
            return b"\n".join(lines)
        if name.endswith((".json", ".zarray", ".zgroup")):
            return change_json(rng, data)
        if name.endswith("data.pkl"):
            return mutate_pickle(rng, data)
        if data.startswith(b"PK\x03\x04"):
            return change_zip_member(rng, data)
        if name.endswith((".npy", ".safetensors")):
            return change_number(rng, data)
        if name.endswith(".parquet"):
            return change_table(rng, data)
        if name.endswith((".h5", ".hdf5")):
            return change_hdf5(rng, data)
    return rng.choice([overwrite_bytes, overwrite_bytes, mutate_bytes])(rng, data)


# Cases


def require_clear(message):
    assert message.isprintable(), message
    exhausted = ("MemoryError", "RecursionError", "allocate", "malloc")
    assert not any(word in message for word in exhausted), message


def read_in_every_way(path, spec):
    """The messages about the data. Raises for any fault of a reader."""
    messages = []
    for report in (ts.check_dataset(path, spec), ts.check_dataset(path, decode="all")):
        assert report.rows or not report.ok
        messages += map(str, (*report.violations, *report.unread))
    functions = [ts.infer, ts.stats]
    if path.is_dir():
        functions.append(ts.load)
    for function in functions:
        try:
            str(function(path))
        except ts.SpecError as error:
            messages.append(str(error))
        except ts.LoadError as error:
            require_clear(str(error))  # most folders bring no spec
    for message in messages:
        require_clear(message)
    return messages


def write_datasets_with_specs():
    """The spec of each clean dataset, by its name. This also imports all that reading needs."""
    specs = {}
    with warnings.catch_warnings(action="ignore"):
        for name in write_datasets():
            if name != "old.pt" or LOADS_UNZIPPED:
                specs[name] = ts.infer(name)
    return specs


def run_case(name, seed, spec):
    """Damage a dataset, read it and restore it."""
    rng, path = random.Random(f"{name} {seed}"), Path(name)
    files = sorted(file for file in (path, *path.rglob("*")) if file.is_file())
    file = rng.choice([file for file in files if file.stat().st_size])
    clean = file.read_bytes()
    with warnings.catch_warnings(action="ignore"):
        try:
            file.unlink()
            if rng.random() < 0.95:
                file.write_bytes(change_bytes(rng, file.name, clean))
            return read_in_every_way(path, spec)
        finally:
            file.unlink(missing_ok=True)
            file.write_bytes(clean)


def serve(pipe, clean, specs):
    """Run cases on a copy of the datasets, so that a crash or a hang costs only this process."""
    import resource

    def peak():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

    held = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (held + 2**32, held + 2**32))
    with contextlib.chdir(shutil.copytree(clean, Path(tempfile.mkdtemp(dir=clean.parent), "x"))):
        while True:
            (name, seed), before = pipe.recv(), peak()
            signal.setitimer(signal.ITIMER_PROF, MAX_SECONDS)  # its signal ends the process
            try:
                messages = run_case(name, seed, specs[name])
                assert peak() - before < MAX_BYTES, f"took {(peak() - before) >> 20} MiB"
                vague = [found[0] for found in map(VAGUE.search, messages) if found]
                pipe.send(("refused" if messages else "passed", vague[:1]))
            except Exception:
                pipe.send(("FAILED", traceback.format_exc(limit=-3)))


class Worker:
    """A process that runs cases, and is replaced after a failure."""

    def __init__(self, clean, specs):
        self.arguments, self.process = (clean, specs), None

    def run(self, name, seed):
        """The outcome of a case, and its details."""
        if self.process is None:
            context = multiprocessing.get_context("fork")
            self.pipe, its_end = context.Pipe()
            self.process = context.Process(target=serve, args=(its_end, *self.arguments))
            self.process.start()
            its_end.close()
        self.pipe.send((name, seed))
        outcome, detail = "FAILED", "hangs"
        try:
            if self.pipe.poll(6 * MAX_SECONDS):
                outcome, detail = self.pipe.recv()
        except EOFError:
            self.process.join()
            detail = f"ended by {signal.Signals(-self.process.exitcode).name}"
        if outcome == "FAILED":
            self.close()
        return outcome, detail

    def close(self):
        if self.process is not None:
            self.process.kill()
            self.process.join()
            self.process = None


def main(seconds, seed=0):
    counts, vague = Counter(), Counter()
    with tempfile.TemporaryDirectory() as folder:
        clean = Path(folder, "clean")
        clean.mkdir()
        with contextlib.chdir(clean):
            specs = write_datasets_with_specs()
        end = time.monotonic() + seconds
        with contextlib.closing(Worker(clean, specs)) as worker:
            while time.monotonic() < end:
                seed += 1
                for name in specs:
                    outcome, detail = worker.run(name, seed)
                    counts[outcome] += 1
                    if outcome == "FAILED":
                        print(name, seed, detail, flush=True)
                    else:
                        vague.update((name, re.sub(r"\d+", "N", text)) for text in detail)
    print(f"{vague.total()} refusals quote a library's error, most often:")
    for (name, text), count in vague.most_common(40):
        print(f"{count:5} {name}: {text}")
    print(f"{counts.total()} cases of {len(specs)} datasets, up to seed {seed}: {dict(counts)}")
    return bool(counts["FAILED"])


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
