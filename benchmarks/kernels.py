"""The kernels that a call launches on an accelerator and the times that it waits, beside TorchRL.

With `--device cpu` they are counted on the simulated device of the tests, in a process of its own.
"""

import importlib
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import torch

import tensorspecs as ts
from benchmarks.timing import KERNELS, Figure, table
from tensorspecs.testing.device_checks import warm_traffic

SHOWN = "`rand` of 16 leaves", "`is_in` of 16 leaves", "`rand` under a new mask"


def rows(library, device):
    """Each call by name. A call that the library lacks is missing."""
    box, move = library.Bounded(-1, 1, (8,), device), library.Categorical(18, (64,), device)
    tree = library.Composite({str(i): library.Bounded(-1, 1, (8,), device) for i in range(16)})
    x, value = box.rand((64,)), tree.rand((64,))
    legal, chosen = (torch.rand(64, 18) < 0.5).to(device), move.rand()
    calls = {
        "`rand` of a Bounded": lambda: box.rand((64,)),
        "`is_in` of a Bounded": lambda: box.is_in(x),
        "`project` of a Bounded": lambda: box.project(x),
        "`rand` of 16 leaves": lambda: tree.rand((64,)),
        "`is_in` of 16 leaves": lambda: tree.is_in(value),
        "`project` of 16 leaves": lambda: tree.project(value.copy()),
    }
    if library is not ts:
        return calls | {
            "`rand` under a new mask": lambda: (move.update_mask(legal), move.rand()),
            "`project` under a new mask": lambda: (move.update_mask(legal), move.project(chosen)),
        }
    params = torch.zeros(64, ts.param_dim(tree), device=device)
    return calls | {
        "`valid` of 16 leaves": lambda: tree.valid(value),
        "`to_features` of 16 leaves": lambda: ts.to_features(tree, value),
        "their distribution and `sample`": lambda: ts.distribution(tree, params).sample(),
        "their distribution and `log_prob`": lambda: ts.distribution(tree, params).log_prob(value),
        "`rand` under a new mask": lambda: move.rand(mask=legal, fallback=0),
        "`project` under a new mask": lambda: move.project(chosen, legal, fallback=0),
    }


def count(call, device):
    if call is None:
        return None, None
    traffic = warm_traffic(call, torch.device(device))
    return len(traffic.kernels), len(traffic.waits)


def counts(device):
    import torchrl.data

    theirs = rows(torchrl.data, device)
    return [
        (name, *count(call, device), *count(theirs.get(name), device))
        for name, call in rows(ts, device).items()
    ]


def simulated_counts():
    importlib.import_module("tests.simdevice")
    return counts("sim:0")


def main(device):
    if device == "cpu":
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            found = fresh.submit(simulated_counts).result()
    else:
        found = counts(device)
    return [Figure(KERNELS, *row) for row in table(KERNELS.header, found) if row[0] in SHOWN]
