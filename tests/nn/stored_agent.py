"""The writer of data/0.3.0/agent*: the modules that are new in that release, and their results.

It ran once, from tests/, as `python -m nn.stored_agent`. Every later release must read those files,
so they are never written again.
"""

from pathlib import Path

import safetensors.torch
import torch

import tensorspecs as ts

FOLDER = Path(__file__).parents[1] / "files" / "data" / "0.3.0"
UNIT = ts.Composite(place=ts.Bounded(0, 9, (2,)), speed=ts.Unbounded(1))
#: An entry for each network that an encoder has.
WORLD = ts.Composite(
    camera=ts.Bounded(0, 255, (1, 4, 66), dtype=torch.uint8),
    codes=ts.Bounded(0, 255, (4, 4, 2), dtype=torch.uint8),
    cells=ts.Categorical(3, (4, 4)),
    token=ts.Categorical(65, (4,)),
    units=ts.Sequence(UNIT, 3),
    roads=ts.Graph(ts.Categorical(3), ts.Unbounded(1), 3, 3),
    held=ts.OneOf([ts.Binary(2), ts.Categorical(3, start=1)]),
    word=ts.Text(3, charset="abc"),
    pair=ts.StackedComposite(UNIT, UNIT.select("place")),
    own=ts.Unbounded(2),
)
ACTION = ts.Composite(
    aim=ts.Bounded(0, 9, (1,)), target=ts.Categorical(-1), order=ts.Permutation(3)
)
SIMULATED = ts.Unbounded(2, labels=["pan", "lift"], units="rad")
REAL = ts.Bounded(-90, 90, labels=["lift", "pan"], units="deg")


def model():
    return torch.nn.ModuleDict(
        {
            "encoder": ts.nn.Encoder(WORLD, 4, {"own": torch.nn.Linear(2, 1)}),
            "head": ts.nn.Head(ACTION, 4, init_scale=0.5, given=["target"]),
            "returns": ts.nn.Normalize(ts.Unbounded(()), center=False),
            "adapter": ts.nn.Adapter(SIMULATED, REAL, sign={"pan": -1}, offset={"lift": 3}),
            "guard": ts.nn.Guard(REAL, max_step=10),
        }
    )


def observations():
    def ramp(*shape, n):
        return (torch.arange(torch.Size(shape).numel()) * 37 % n).view(shape)

    units = [{"place": [1.0, 8.0], "speed": [-30.0]}, {"place": [5.0, 2.0], "speed": [0.5]}]
    return WORLD.encode(
        {
            "camera": ramp(1, 4, 66, n=251),
            "codes": ramp(4, 4, 2, n=11),
            "cells": ramp(4, 4, n=3),
            "token": ramp(4, n=65),
            "units": units,
            "roads": ([0, 2, 1], [[0.5], [7.0]], [[0, 1], [1, 2]]),
            "held": (1, 2),
            "word": "ca",
            "pair": [units[0], {"place": [3.0, 3.0]}],
            "own": [1.0, -2.0],
        }
    )


@torch.no_grad()
def results(modules):
    hidden, items = modules["encoder"](observations(), items=True)
    policy = modules["head"](hidden, params={"target": items["units"] @ hidden})
    command = modules["adapter"](torch.tensor([0.1, 1.0]))
    return {
        "hidden": hidden,
        "nodes": items["roads"],
        "target": policy["target"].probs,
        "scale": policy["aim"].scale,
        "log_prob": policy.log_prob({"aim": [4.0], "target": 1, "order": [2, 0, 1]}),
        "return": modules["returns"](torch.tensor(3.0)),
        "command": modules["guard"](command, torch.zeros(2)),
    }


if __name__ == "__main__":
    torch.manual_seed(0)
    modules = model()
    for weight in modules.parameters():  # so that every part shows in the results
        torch.nn.init.normal_(weight, 0.03, max(weight[0].numel(), 9) ** -0.5)
    modules["returns"].update(torch.tensor([10.0, 14.0]))
    torch.save(modules, FOLDER / "agent_modules.pt")
    safetensors.torch.save_file(modules.state_dict(), FOLDER / "agent.safetensors")
    torch.save(results(modules), FOLDER / "agent_results.pt")
