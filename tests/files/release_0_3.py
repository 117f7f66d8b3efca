"""The writer of data/0.3.0/specs.* and drop.json: specs and a list that 0.2.0 could not store.

It ran once, from tests/, as `python -m files.release_0_3`, and the files are never written again.
"""

import contextlib
import pickle
import tempfile
from pathlib import Path

import numpy as np
import torch

import tensorspecs as ts
from tensorspecs.cli import main

FOLDER = Path(__file__).parent / "data" / "0.3.0"


def specs():
    table = ts.MultiCategorical([[2, 3], [2, 2]])
    table.update_mask([0, 1, 0, 0, 1, 1, 0, 0, 1])
    return ts.Composite(table=table, clock=ts.Unbounded(1, dtype=torch.uint64))


def write_dataset():
    """Three episodes in the current folder, of which the second has a NaN."""
    Path("data").mkdir()
    for number, values in enumerate([[1.0, 3.0], [np.nan, 900.0], [5.0]]):
        np.savez(f"data/episode_{number}.npz", x=values)


if __name__ == "__main__":
    ts.save(specs(), FOLDER / "specs.json")
    (FOLDER / "specs.pkl").write_bytes(pickle.dumps(specs(), protocol=4))
    torch.save(specs(), FOLDER / "specs.pt")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        write_dataset()
        main(["check", "data", "--drop-list", str(FOLDER / "drop.json")])
