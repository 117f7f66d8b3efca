"""Checking a dataset against merely reading it: `python -m benchmarks.datasets [GIGABYTES]`.

The files are made in a temporary folder, one at a time, and removed. Each is measured in a fresh
process, through the `check` command with its progress bar drawn, and needs Linux's /proc.
"""

import contextlib
import io
import math
import multiprocessing
import os
import re
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import h5py
import numpy as np
import torch

import tensorspecs as ts
from benchmarks.timing import DATA, Figure, table
from tensorspecs import cli
from tensorspecs.datasets.chunks import CHUNK_BYTES

WIDTH = 17
BLOCK = 2**20
HIGH = 1 + torch.arange(WIDTH)
SPEC = ts.Bounded(-HIGH, HIGH)


def write(path, rows):
    """Rows of float32 within bounds, but for the very last value."""
    block = np.random.default_rng(0).uniform(-1, 1, (BLOCK, WIDTH)).astype("f4")
    with contextlib.ExitStack() as stack:
        if path.suffix == ".npy":
            array = np.lib.format.open_memmap(path, "w+", "f4", (rows, WIDTH))
        else:
            array = stack.enter_context(h5py.File(path, "w")).create_dataset(
                "x", (rows, WIDTH), "f4"
            )
        for start in range(0, rows, BLOCK):
            array[start : start + BLOCK] = block[: rows - start]
        array[-1, -1] = 99


def read(path):
    """Every row into an array and no more, in chunks of the size that the check uses."""
    step = CHUNK_BYTES // (4 * WIDTH)
    if path.suffix == ".npy":
        with path.open("rb") as file:
            np.lib.format.read_magic(file)
            np.lib.format.read_array_header_1_0(file)
            while file.readinto(np.empty((step, WIDTH), "f4")):
                pass
    else:
        with h5py.File(path) as file:
            array = file["x"]
            for start in range(0, len(array), step):
                array[start : start + step]


def check(path, spec, rows):
    out, bar = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(bar):
        code = cli.main(["check", str(path), "--spec", str(spec)])
    text = re.sub("\x1b\\[[0-9;]*m", "", out.getvalue())
    assert code == 1
    assert f"row {rows - 1}: " in text
    assert f"(1 of {rows * WIDTH} values)" in text
    assert "100%" in bar.getvalue()


def evict(path):
    """Drop the file from the page cache, so that the next read comes from the disk."""
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def megabytes(field):
    return (
        int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6
    )


def measure(path, spec, rows, cached):
    """The best seconds to read and to check, and the peak memory above that of the imports."""
    os.environ.update(FORCE_COLOR="1", TERM="xterm")
    torch.set_num_threads(1)
    imports, best = megabytes("VmRSS"), [math.inf, math.inf]
    for _ in range(5 if cached else 1):
        for i, call in enumerate([lambda: read(path), lambda: check(path, spec, rows)]):
            if not cached:
                evict(path)
            start = time.perf_counter()
            call()
            best[i] = min(best[i], time.perf_counter() - start)
    return *best, megabytes("VmHWM") - imports


def results(folder, gigabytes):
    spawn, spec = multiprocessing.get_context("spawn"), folder / "spec.json"
    ts.save(SPEC, spec)
    for suffix in (".npy", ".hdf5"):
        path, rows = folder / f"data{suffix}", int(gigabytes * 1e9) // (4 * WIDTH)
        write(path, rows)
        evict(path)  # or writing it back would run during the first measurement
        for cached in (False, True):
            with ProcessPoolExecutor(1, spawn) as fresh:
                reading, checking, memory = fresh.submit(measure, path, spec, rows, cached).result()
            case = f"{gigabytes:g} GB of `{suffix}`, from {'the page cache' if cached else 'disk'}"
            yield case, checking, reading / checking, memory
        path.unlink()


def main(device="cpu", gigabytes=4.0):
    """Datasets are checked on the host, whatever the device."""
    with tempfile.TemporaryDirectory() as folder:
        return [Figure(DATA, *row) for row in table(DATA.header, results(Path(folder), gigabytes))]


if __name__ == "__main__":
    main("cpu", *map(float, sys.argv[1:]))
