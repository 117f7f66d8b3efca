"""The writer of the frozen files under data/0.2.0: what that release was the first to store.

It ran once, from tests/, as `python -m files.release_0_2`. Every later release must read those
files, so they are never written again: what a later release adds gets a folder of its own.
"""

import contextlib
import io
import math
import pickle
import tempfile
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

import tensorspecs as ts
from tensorspecs.cli import main
from tensorspecs.interop.torchrl import install

FOLDER = Path(__file__).parent / "data" / "0.2.0"
STATS_COMMAND = ["stats", "day1.npz", "--spec", "spec.json", "--json"]


def arm():
    return ts.Bounded([-3, 0], [3, 80], labels=["pan", "größe"], units=["rad", "mm"])


def labelled():
    """Labels and units in each form that they are stored in."""
    return ts.Composite(
        arm=arm(),
        force=ts.Unbounded((4, 3), labels=["x", "y", "z"], units="N"),
        column=arm().unsqueeze(-1),
        ticks=ts.Bounded(0, 9, (1,), dtype=torch.int16, labels=["encoder"]),
    )


def model():
    """A module of each class and with each setting, before any training."""
    action = ts.Composite(move=ts.Categorical(3), aim=ts.Bounded(-2, 2, (1,), labels=["yaw"]))
    image = ts.Bounded(0, 255, (2, 2, 3), dtype=torch.uint8)
    return torch.nn.ModuleDict(
        {
            "arm": ts.nn.SpecModule(arm()),
            "state_head": ts.nn.Head(action, 1),
            "param_head": ts.nn.Head(action, 1, std="param"),
            "mean_std": ts.nn.Normalize(ts.Composite(arm=arm(), image=image), clip=5),
            "min_max": ts.nn.Normalize(arm(), mode="min_max"),
            "quantile": ts.nn.Normalize(ts.Unbounded((1,)), mode="quantile"),
        }
    )


@torch.no_grad()
def trained_model():
    modules = model()
    # For an input of 1, the logits are log(1), log(2) and log(5), and the loc is 0.5.
    outputs = torch.tensor([0, math.log(2), math.log(5), 0.5, -1])
    modules["state_head"].linear.weight.copy_(outputs[:, None])
    modules["param_head"].linear.weight.copy_(outputs[:4, None])
    modules["param_head"].log_scale.fill_(-1)
    rows = torch.tensor([[0.0, 10.0], [2.0, 30.0]])
    pixels = torch.tensor([[0, 10, 100], [20, 50, 200]], dtype=torch.uint8)
    modules["mean_std"].update({"arm": rows, "image": pixels[:, None, None].expand(2, 2, 2, 3)})
    modules["min_max"].update(rows)
    modules["quantile"].update(torch.arange(101.0)[:, None])
    return modules


def write_dataset():
    """The files that `STATS_COMMAND` reads, in the current folder."""
    np.savez("day1.npz", arm=np.float32([[0, 10], [2, 30], [4, 50], [np.nan, 70]]))
    ts.save(ts.Composite(arm=arm()), "spec.json")


def results():
    spec = ts.Composite(arm=arm())
    Path("cut.npz").write_bytes(Path("day1.npz").read_bytes()[:40])
    in_metres = ts.Bounded([-3, 0], [3, 80], labels=["pan", "größe"], units=["rad", "m"])
    return {
        "stats": ts.stats("day1.npz", spec),
        "report": spec.check({"arm": torch.tensor([0.0, 90.0])}),
        "dataset report": ts.check_dataset(["day1.npz", "cut.npz"], spec),
        "diff": ts.diff(spec, ts.Composite(arm=in_metres), for_policy=True),
        "within": ts.Within(0, [1, 20]),
    }


def write_pickle(content, name):
    # NumPy 1 cannot read the arrays that NumPy 2 writes with protocol 5.
    (FOLDER / name).write_bytes(pickle.dumps(content, protocol=4))


def write():
    FOLDER.mkdir(exist_ok=True)
    ts.save(labelled(), FOLDER / "labels.json")
    write_pickle(labelled(), "labels.pkl")
    torch.save(labelled(), FOLDER / "labels.pt")

    modules = trained_model()
    torch.save(modules, FOLDER / "modules.pt")
    torch.save(modules.state_dict(), FOLDER / "state_dict.pt")
    (FOLDER / "state_dict.safetensors").write_bytes(safetensors.torch.save(modules.state_dict()))

    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        write_dataset()
        write_pickle(results(), "results.pkl")
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            main(STATS_COMMAND)
        (FOLDER / "stats.json").write_text(printed.getvalue())

    install(portable=True)  # last, as it changes all later pickles
    torch.save(labelled(), FOLDER / "portable.pt")


if __name__ == "__main__":
    write()
