"""The kernels that a call launches on an accelerator and the times that it waits, beside TorchRL.

With `--device cpu` they are counted on the simulated device of the tests, in a process of its own.
"""

import os
import subprocess
import sys
from pathlib import Path

import torch

import tensorspecs as ts
from benchmarks.timing import table
from tensorspecs.testing.device_checks import warm_traffic


def rows(library, device):
    """Each call by name. A call that the library lacks is missing."""
    box, move = library.Bounded(-1, 1, (8,), device), library.Categorical(18, (64,), device)
    tree = library.Composite({str(i): library.Bounded(-1, 1, (8,), device) for i in range(16)})
    x, value = box.rand((64,)), tree.rand((64,))
    legal, chosen = (torch.rand(64, 18) < 0.5).to(device), move.rand()
    calls = {
        "Bounded rand": lambda: box.rand((64,)),
        "... is_in": lambda: box.is_in(x),
        "... project": lambda: box.project(x),
        "16 leaves rand": lambda: tree.rand((64,)),
        "... is_in ": lambda: tree.is_in(value),
        "... project ": lambda: tree.project(value.copy()),
    }
    if library is not ts:
        return calls | {
            "Categorical rand, new mask": lambda: (move.update_mask(legal), move.rand()),
            "... project  ": lambda: (move.update_mask(legal), move.project(chosen)),
        }
    params = torch.zeros(64, ts.param_dim(tree), device=device)
    return calls | {
        "... valid": lambda: tree.valid(value),
        "... to_features": lambda: ts.to_features(tree, value),
        "... distribution and sample": lambda: ts.distribution(tree, params).sample(),
        "... distribution and log_prob": lambda: ts.distribution(tree, params).log_prob(value),
        "Categorical rand, new mask": lambda: move.rand(mask=legal, fallback=0),
        "... project  ": lambda: move.project(chosen, legal, fallback=0),
    }


def count(call, device):
    if call is None:
        return None, None
    traffic = warm_traffic(call, torch.device(device))
    return len(traffic.kernels), len(traffic.waits)


def main(device):
    if device == "cpu":
        tests = str(Path(__file__).parents[1] / "tests")
        path = os.pathsep.join([tests, os.environ.get("PYTHONPATH", ".")])
        code = "import simdevice, benchmarks.kernels; benchmarks.kernels.main('sim:0')"
        sys.stdout.flush()
        subprocess.run(
            [sys.executable, "-c", code], env=os.environ | {"PYTHONPATH": path}, check=True
        )
        return
    import torchrl.data

    theirs = rows(torchrl.data, device)
    table(
        ["call on 64 rows", "kernels", "waits", "TorchRL's kernels", "TorchRL's waits"],
        [
            (name.strip(), *count(call, device), *count(theirs.get(name), device))
            for name, call in rows(ts, device).items()
        ],
    )
