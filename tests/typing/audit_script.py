"""A typed user's checks of data and specs."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import assert_type

import numpy as np
import torch

import tensorspecs as ts

arm = ts.Bounded(-1, 1, (2,), labels=["pan", "lift"])
robot = ts.Composite(pos=arm)


def show_progress(done: int, total: int) -> None:
    assert done <= total


with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(1) as pool:
    pos = np.array([[0, 2], [0, np.nan]], np.float32)
    np.savez(Path(folder, "episode_0.npz"), pos=pos)
    files = list(Path(folder).glob("*.npz"))
    report = ts.check_dataset(files, robot, pool, progress=show_progress, ignore=[("arm", "x")])
    stats = ts.stats(folder, robot, ignore="debug")
    assert_type(ts.infer(Path(folder), per_element=True), ts.TensorSpec)

assert_type(report, ts.Report)
assert_type(report.violations[0].episode, int | None)

assert_type(stats, ts.Stats)
assert_type(stats.rows, int)
assert_type(list(stats), list[str | tuple[str, ...]])
assert_type(stats[("pos",)].mean, torch.Tensor)
assert_type(stats["pos"].quantile(0.5), torch.Tensor)
assert_type(stats["pos"].quantile_error, float)
assert_type(stats.unusual[0].key, tuple[str, ...])
assert_type(stats.unusual[0].episode, int | None)

inferred = assert_type(ts.infer({"arm": {"pos": torch.zeros(3, 2)}}), ts.Composite)
assert isinstance(inferred, ts.Composite)
assert_type(ts.infer(torch.zeros(3, 2)), ts.TensorSpec)

changes = assert_type(ts.diff(robot, inferred, for_policy=True), ts.Diff)
assert_type(changes.compatible, bool)
for change in changes:
    assert_type(change, ts.Difference)
    assert_type(change.a, str | None)
