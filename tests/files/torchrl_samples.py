"""The specs in the files under data/torchrl, each of whose folders that release of TorchRL wrote.

env.pt          build(m)["env"]
checkpoint.pt   {"step": 1200, "weights": arange(6.).reshape(2, 3),
                 "action_spec": build(m)["action"], "agents": build(m)["agents"]}
unit_cuda7.pt   build(m)["unit"], saved on a CPU with its device and storages labelled cuda:7
kinds.pt        every_kind(m, release)

Run this file with a release of TorchRL on the path to write its kinds.pt.
"""

import math
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

FOLDER = Path(__file__).parent / "data" / "torchrl"


def build(m):
    """A few specs, made with the classes of module `m`."""
    legal = torch.tensor([False, True, True, False, True])
    rows = torch.tensor([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]])
    agents = [m.Composite(obs=m.Unbounded((3,))), m.Composite(obs=m.Unbounded((5,)))]
    entries = {
        "pixels": m.Bounded(0, 255, shape=(3, 4, 4), dtype=torch.uint8),
        "joints": m.Bounded(-rows, rows),
        "velocity": m.Unbounded((3, 2), dtype=torch.float64),
        ("arm", "gear"): m.Categorical(5, shape=(3,), mask=legal),
        ("arm", "tool"): m.OneHot(4, shape=(3, 4)),
        "buttons": m.MultiOneHot([3, 2], shape=(3, 5)),
        "contact": m.Binary(2, shape=(3, 2), dtype=torch.bool),
    }
    return {
        "unit": m.Bounded(0, 1, shape=()),
        "action": m.MultiCategorical([3, 2], dtype=torch.int32, mask=legal),
        "agents": torch.stack(agents, 0),
        "env": m.Composite(entries, shape=(3,)),
    }


def every_kind(m, release):
    """Every kind and option that the release has, some of them after use."""
    legal = torch.tensor([False, True, True, False, True])
    specs = build(m) | {
        "half_open": m.Bounded(0, math.inf, shape=(2,)),
        "wide": m.Bounded(-1, torch.tensor([1.0, 2.0]), shape=(2,)).expand(1000, 2),
        "counts": m.UnboundedDiscrete(shape=(2,), dtype=torch.int32),
        "dynamic": m.Unbounded((-1, 2)) if release >= (0, 5) else m.Unbounded((1, 2)),
        "one_hot": m.OneHot(5, dtype=torch.float32, mask=legal),
        "one_hots": m.MultiOneHot([3, 2], mask=legal),
        "registering": m.OneHot(3, use_register=True),
        "groups": m.MultiCategorical([3, 2], shape=(4, 2)),
        "rows": m.MultiCategorical([[3, 2], [4, 5]]),
        "unknown": m.Composite(a=None, b=m.Binary(1), device="cpu"),
        "stack": torch.stack([m.Bounded(0, 1, shape=(2,)), m.Bounded(0, 2, shape=(2,))], 1),
        "from_numpy": m.Composite(
            a=m.Categorical(np.int64(3)), b=m.MultiOneHot(np.array([3, 2])), c=m.OneHot(np.int64(2))
        ),
        "ragged": torch.stack([m.Unbounded((2, 3)), m.Unbounded((2, 4))], 0),
        "note": m.NonTensor(shape=(2,), device="cpu"),
        "locked": m.Composite(arm=m.Composite(grip=m.Binary(1))).lock_(recurse=True),
    }
    specs["batched_bounds"] = m.Composite(a=m.Bounded(0, 1, shape=(3, 2)), shape=(3,)).expand(2, 3)
    specs["half_open"].encode([1.0, 2.0])
    specs["env"].zero()
    if release >= (0, 7):
        from tensordict import NonTensorData, NonTensorStack

        specs["example"] = m.NonTensor((), "cpu", example_data={"task": ["lift", 2]})
        specs["choice"] = m.Choice([m.Bounded(0, 1, shape=(1,)), m.Bounded(4, 5, shape=(1,))])
        specs["words"] = m.Choice([NonTensorData("left"), NonTensorData("right")])
        rows = [NonTensorStack(*map(NonTensorData, words)) for words in ("ab", "cd")]
        specs["rows_of_words"] = m.Choice(rows)
        specs["varying"] = m.Categorical(-1)
        specs["varying"].set_provisional_n(4)
    if release >= (0, 8):
        specs["memoized"] = m.Composite(a=m.Bounded(0, 1, shape=(2,)))
        specs["memoized"].memoize_encode()
    if release >= (0, 9):
        specs["batched"] = m.NonTensor(shape=(2,), batched=True)
        specs["static"] = m.Composite(a=m.Binary(1), step_mdp_static=True)
    if release >= (0, 10):
        specs["named"] = m.Composite(a=m.Unbounded((2, 3)), shape=(2, 3), names=["env", None])
    return specs


def _classes(module, release):
    """The classes of a release of TorchRL, by their present names."""
    if release >= (0, 6):
        return module
    return SimpleNamespace(
        Binary=module.BinaryDiscreteTensorSpec,
        Bounded=module.BoundedTensorSpec,
        Categorical=module.DiscreteTensorSpec,
        Composite=module.CompositeSpec,
        MultiCategorical=module.MultiDiscreteTensorSpec,
        MultiOneHot=module.MultiOneHotDiscreteTensorSpec,
        NonTensor=getattr(module, "NonTensorSpec", None),
        OneHot=module.OneHotDiscreteTensorSpec,
        Unbounded=module.UnboundedContinuousTensorSpec,
        UnboundedDiscrete=module.UnboundedDiscreteTensorSpec,
    )


if __name__ == "__main__":
    from importlib.metadata import version

    from torchrl.data import tensor_specs

    name = version("torchrl")
    number = tuple(map(int, name.split(".")[:2]))
    specs = every_kind(_classes(tensor_specs, number), number)
    (FOLDER / name).mkdir(exist_ok=True)
    torch.save(specs, FOLDER / name / "kinds.pt")
