"""Saving and loading a Composite of 10,000 leaves."""

import pickle
import tempfile
from pathlib import Path

import torch

import tensorspecs as ts
from benchmarks.timing import microseconds, table

GROUPS, LEAVES = 100, 100


def leaf(i, device):
    """Five sorts of leaf in turn, two of which have a tensor parameter. Bounds never repeat."""
    match i % 5:
        case 0:
            return ts.Bounded(-1 - i / 7, 1 + i / 7, (3,), device)
        case 1:
            return ts.Bounded(-torch.rand(6), 1, (6,), device)
        case 2:
            return ts.Categorical(4, device=device, mask=[True, False, True, True])
        case 3:
            return ts.OneHot(2 + i, device=device)
    return ts.Unbounded((8,), device)


def main(device):
    groups = (range(group * LEAVES, (group + 1) * LEAVES) for group in range(GROUPS))
    spec = ts.Composite(
        {(f"agent{own[0]}", f"x{i}"): leaf(i, device) for own in groups for i in own}
    )
    formats = {
        "`save`, `load`": (ts.save, ts.load),
        "`pickle`": (
            lambda spec, path: path.write_bytes(pickle.dumps(spec)),
            lambda path: pickle.loads(path.read_bytes()),
        ),
        "`torch.save`, weights-only `torch.load`": (torch.save, torch.load),
    }

    def row(name, save, load, path):
        save(spec, path)
        assert load(path) == spec
        times = microseconds(lambda: save(spec, path), lambda: load(path))
        return [name, *(time / 1e3 for time in times), path.stat().st_size / 1e3]

    with tempfile.TemporaryDirectory() as folder:
        header = [f"{GROUPS * LEAVES:,} leaves", "save (ms)", "load (ms)", "size (kB)"]
        table(header, (row(name, *pair, Path(folder, "spec")) for name, pair in formats.items()))
