"""The writer of frozen modules, with what they computed when they were written.

It ran once on release 0.2.0 for data/0.2.0, and once for ../files/data/0.3.0, from tests/, as
`python -m nn.stored_modules FOLDER`. Every later release must read those files, so they are never
written again.
"""

import sys
from pathlib import Path

import torch

import tensorspecs as ts


def agent(size=1):
    return ts.Composite(seen=ts.Unbounded((size,)), data_cls=dict)


def model():
    """Modules whose statistics releases have laid out in different ways."""
    frames = ts.Bounded(0, 255, (3, 3, 6), dtype=torch.uint8)
    gold = ts.Bounded(0, 999, (1,), dtype=torch.int64)
    return torch.nn.ModuleDict(
        {
            "frames": ts.nn.Normalize(frames),
            "counts": ts.nn.Normalize(ts.Composite(gold=gold, speed=ts.Unbounded((1,))), clip=2),
            "agents": ts.nn.Normalize(ts.StackedComposite(agent(), agent()), mode="min_max"),
            "still": ts.nn.Normalize(ts.Unbounded((2,))),
            "rare": ts.nn.Normalize(ts.Unbounded((1,)), mode="quantile"),
            "unused": ts.nn.Normalize(ts.Unbounded((2,)), mode="min_max"),
            "head": ts.nn.Head(ts.Bounded(-2.9671, 2.9671, (1,)), 1, std="param").bfloat16(),
        }
    )


def batches():
    """What each Normalize has seen, but for the unused one."""
    ramp = torch.linspace(0, 1, 400)[:, None]
    return {
        "frames": (torch.arange(4 * 54) * 37 % 251).to(torch.uint8).view(4, 3, 3, 6),
        "counts": {"gold": (900 * ramp).long(), "speed": ramp**8},
        "agents": {"seen": torch.stack([ramp, 10 + ramp], 1)},
        "still": torch.cat([ramp, torch.full_like(ramp, 0.25)], 1),
        "rare": (ramp == 1).float(),
    }


def results(modules):
    """Each module's result for a part of its batch, in plain dicts."""
    found = {name: modules[name](batch) for name, batch in batches().items()}
    return {
        name: x[::133].clone()
        if torch.is_tensor(x)
        else {k: v[::133].clone() for k, v in x.items()}
        for name, x in found.items()
    }


def write(folder):
    modules = model()
    for name, batch in batches().items():
        modules[name].update(batch)
    torch.nn.init.constant_(modules["head"].linear.bias, 5)
    folder.mkdir(exist_ok=True)
    torch.save(modules, folder / "nn_modules.pt")
    torch.save(modules.state_dict(), folder / "nn_state_dict.pt")
    torch.save(results(modules), folder / "nn_results.pt")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
