"""Checking a LeRobot dataset against merely reading it: `python -m benchmarks.lerobot [EPISODES]`.

The datasets have LeRobot's layout, with 1,000 frames of a six-joint arm in each episode and a row
group for each episode. Each is measured by CPU time in a fresh process, which needs Linux's /proc.
"""

import json
import math
import multiprocessing
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

import tensorspecs as ts
from benchmarks.datasets import megabytes
from benchmarks.timing import DATA, Figure, table

FRAMES, FPS = 1000, 30
#: About LeRobot's 100 MB.
EPISODES_PER_FILE = 1250
JOINTS = ["pan", "lift", "elbow", "flex", "roll", "gripper"]
VECTORS = ("action", "observation.state")
COUNTERS = ("frame_index", "episode_index", "index", "task_index")
PATHS = {
    "v3.0": "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
    "v2.1": "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
}
SPAWN = multiprocessing.get_context("spawn")


def episode(number, total):
    """The columns of an episode. The last has a NaN, and the one before it is in radians."""
    random, frames = np.random.default_rng(number), np.arange(FRAMES)
    columns = {name: random.normal(20, 30, (FRAMES, len(JOINTS))).astype("f4") for name in VECTORS}
    if number == total - 1:
        columns["observation.state"][-1, -1] = np.nan
    if number == total - 2:
        columns["action"] = np.deg2rad(columns["action"])
    columns["timestamp"] = (frames / FPS).astype("f4")
    counters = frames, np.full(FRAMES, number), number * FRAMES + frames, np.zeros(FRAMES, int)
    return columns | dict(zip(COUNTERS, counters, strict=True))


def as_table(columns):
    lists = {n: pa.FixedSizeListArray.from_arrays(columns[n].ravel(), len(JOINTS)) for n in VECTORS}
    return pa.table(columns | lists)


def write(folder, version, total):
    rows, summaries, path, writer = [], [], None, None
    for number in range(total):
        columns, file = episode(number, total), number // EPISODES_PER_FILE
        fields = {"chunk_index": 0, "file_index": file}
        name = PATHS[version].format(**fields, episode_chunk=number // 1000, episode_index=number)
        if path != folder / name:
            if writer is not None:
                writer.close()
            path = folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            writer = pq.ParquetWriter(path, as_table(columns).schema)
        writer.write_table(as_table(columns))
        start = number * FRAMES
        rows.append(
            {"episode_index": number, "length": FRAMES}
            | {"dataset_from_index": start, "dataset_to_index": start + FRAMES}
            | {f"data/{field}": value for field, value in fields.items()}
        )
        summaries.append({name: summary(columns[name].astype("f8")) for name in VECTORS})
    writer.close()
    write_metadata(folder / "meta", version, rows, summaries)


def summary(x):
    return {name: getattr(x, name)(0).tolist() for name in ("min", "max", "mean", "std")}


def pooled(summaries):
    low, high, mean, std = np.array([list(part.values()) for part in summaries]).swapaxes(0, 1)
    std = np.sqrt((std**2).mean(0) + mean.var(0))
    found = {"min": low.min(0), "max": high.max(0), "mean": mean.mean(0), "std": std}
    return {name: x.tolist() for name, x in found.items()}


def write_metadata(meta, version, rows, summaries):
    features = {name: {"dtype": "float32", "shape": [6], "names": JOINTS} for name in VECTORS}
    features["timestamp"] = {"dtype": "float32", "shape": [1]}
    features |= {name: {"dtype": "int64", "shape": [1]} for name in COUNTERS}
    totals = {"total_episodes": len(rows), "total_frames": len(rows) * FRAMES, "total_tasks": 1}
    info = {"codebase_version": version, "fps": FPS, "chunks_size": 1000, "features": features}
    meta.mkdir()
    (meta / "info.json").write_text(json.dumps(info | totals | {"data_path": PATHS[version]}))
    if version == "v2.1":
        stats = [{"episode_index": i, "stats": stats} for i, stats in enumerate(summaries)]
        tasks = [{"task_index": 0}]
        for name, lines in (("episodes", rows), ("episodes_stats", stats), ("tasks", tasks)):
            (meta / f"{name}.jsonl").write_text("\n".join(map(json.dumps, lines)))
        return
    (meta / "episodes/chunk-000").mkdir(parents=True)
    pq.write_table(pa.Table.from_pylist(rows), meta / "episodes/chunk-000/file-000.parquet")
    pq.write_table(pa.table({"task_index": [0]}), meta / "tasks.parquet")
    stats = {name: pooled([part[name] for part in summaries]) for name in VECTORS}
    (meta / "stats.json").write_text(json.dumps(stats))


def read(folder):
    """Every column into Arrow arrays and no more, on one thread, as the check has."""
    for path in sorted(folder.glob("data/*/*.parquet")):
        with pq.ParquetFile(path) as file:
            for _ in file.iter_batches(use_threads=False):
                pass


def cpu_seconds(call, folder):
    start = time.process_time()
    result = call(folder)
    return time.process_time() - start, result


def measure(folder, total):
    """The best seconds to read and to check, and the check's peak memory."""
    torch.set_num_threads(1)
    check = ts.check_dataset  # which imports all that it needs
    imports, reading, checking = megabytes("VmRSS"), math.inf, math.inf
    _, report = cpu_seconds(check, folder)
    memory = megabytes("VmHWM") - imports
    (found,) = report.violations
    assert (found.episode, found.row, found.label) == (total - 1, FRAMES - 1, "gripper")
    assert (report.rows, report.unread) == (total * FRAMES, ())
    for _ in range(2):
        reading = min(reading, cpu_seconds(read, folder)[0])
        checking = min(checking, cpu_seconds(check, folder)[0])
    return reading, checking, memory


def results(episodes):
    for version, total in (("v3.0", episodes // 10), ("v3.0", episodes), ("v2.1", episodes // 10)):
        with tempfile.TemporaryDirectory() as name:
            write(Path(name), version, total)
            with ProcessPoolExecutor(1, SPAWN) as fresh:
                reading, checking, memory = fresh.submit(measure, Path(name), total).result()
        yield f"LeRobot {version}, {total:,} episodes", checking, reading / checking, memory


def main(device="cpu", episodes=10_000):
    """Datasets are checked on the host, whatever the device."""
    return [Figure(DATA, *row) for row in table(DATA.header, results(episodes))]


if __name__ == "__main__":
    main("cpu", *map(int, sys.argv[1:]))
