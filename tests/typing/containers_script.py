"""A typed program that uses containers and files. It passes `mypy --strict`, and it runs."""

import tempfile
from pathlib import Path
from typing import Any, assert_type

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

import tensorspecs as ts


def samples(spec: ts.Composite) -> None:
    """Every way to make a value gives a TensorDict."""
    values = [
        assert_type(spec.rand(), TensorDictBase),
        assert_type(spec.sample((2,)), TensorDictBase),
        assert_type(spec.zero(), TensorDictBase),
        assert_type(spec.zeros(), TensorDictBase),
        assert_type(spec.one(), TensorDictBase),
        assert_type(spec.ones(), TensorDictBase),
        assert_type(spec.encode({"move": 1}), TensorDictBase),
        assert_type(spec.project(spec.rand()), TensorDictBase),
        assert_type(spec.select("move").enumerate(), TensorDictBase),
        assert_type(spec.expand(2).to("cpu").sample(), TensorDictBase),
    ]
    assert all(isinstance(value, TensorDictBase) for value in values)
    move: Tensor = spec.sample()["move"]
    assert move.shape == ()
    assert isinstance(assert_type(spec.to_numpy(spec.rand()), dict[str, Any]), dict)


def plain_dicts() -> None:
    """`data_cls` decides the class of samples, and `project` keeps that of its argument."""
    spec = ts.Composite(aim=ts.Bounded(0, 1, (2,)), data_cls=dict)
    assert type(assert_type(spec.sample(), dict[Any, Any])) is dict
    aim: Tensor = spec.project({"aim": np.array([2.0, 0.5])})["aim"]
    assert aim.tolist() == [1, 0.5]
    annotated: ts.Composite[dict[str, Tensor]] = spec
    assert isinstance(assert_type(annotated.rand()["aim"], Tensor), Tensor)
    narrower: ts.Composite = ts.Composite(spec, data_cls=TensorDict)
    assert isinstance(narrower.rand(), TensorDict)


def entries(spec: ts.Composite) -> None:
    """An entry has the methods of every spec with their types, and any others without."""
    assert_type(spec["move"].is_in(torch.tensor(1)), bool | Any)
    assert_type(spec["arm", "angle"].shape, torch.Size | Any)
    assert_type(spec.get("move").ndim, int | Any)
    angle: ts.Bounded = spec["arm"]["angle"]
    assert angle.high.tolist() == spec["arm", "angle"].space.high.tolist() == [1, 1]
    assert spec["arm", "angle"].dtype.is_floating_point
    assert spec["move"].device.type == "cpu"
    assert torch.nn.Linear(spec["arm", "angle"].shape[-1], spec["move"].n).out_features == 4
    assert list(spec["arm"].encode({"other": 0}, extra="drop").keys()) == []
    assert [entry.dtype for entry in spec.values(True, True)] == [torch.int64, torch.float32]
    assert spec.get("jump", None) is None
    spec["arm"]["grip"] = ts.Binary(1)
    assert len(spec["arm"]) == 2
    del spec["arm"]["grip"]
    for key, entry in spec.items():
        if isinstance(entry, ts.Categorical):
            assert (key, entry.n) == ("move", 4)


def batches(spec: ts.Composite) -> None:
    """An index that is no key gives a spec of the same kind, except in a lazy stack."""
    batch = spec.expand(4, 2)
    parts = [
        assert_type(batch[0], ts.Composite),
        assert_type(batch[1:, None], ts.Composite),
        assert_type(batch[torch.tensor([0, 2])], ts.Composite),
        assert_type(batch.exclude("arm").empty(), ts.Composite),
    ]
    assert all(type(part) is ts.Composite for part in parts)
    team = ts.StackedComposite(spec, spec.select("move"))
    member: ts.Composite = team[1]
    assert list(member.keys()) == list(team.unbind()[1].keys()) == ["move"]
    assert isinstance(assert_type(ts.consolidate_spec(team), ts.StackedComposite), type(team))


def other_containers() -> None:
    """Their samples are TensorDicts too, and Gymnasium's tuples come back as tuples."""
    move = ts.Categorical(3)
    pair, either = ts.Tuple([move, move]), ts.OneOf([move, move])
    values = [
        assert_type(pair.sample(), TensorDictBase),
        assert_type(pair.encode((1, 2)), TensorDictBase),
        assert_type(either.zero(), TensorDictBase),
        assert_type(ts.Sequence(move, 2).encode((1,)), TensorDictBase),
        assert_type(ts.Sequence(move, 2).enumerate(), TensorDictBase),
        assert_type(ts.Graph(move).sample(), TensorDictBase),
    ]
    assert all(isinstance(value, TensorDictBase) for value in values)
    assert type(assert_type(pair.to_numpy(pair.rand()), tuple[Any, ...])) is tuple
    assert type(assert_type(either.to_numpy(either.rand()), tuple[Any, ...])) is tuple
    assert pair["0"].n == 3


def files(spec: ts.Composite) -> None:
    """A text or a dict holds a spec. A file may hold an entire checkpoint."""
    text = assert_type(ts.to_json(spec), str)
    data = assert_type(ts.to_dict(spec), dict[str, Any])
    assert assert_type(ts.from_json(text), ts.TensorSpec) == spec
    assert assert_type(ts.from_dict(data), ts.TensorSpec) == spec
    with tempfile.TemporaryDirectory() as folder:
        ts.save(spec, Path(folder, "spec.json"))
        loaded: ts.Composite = ts.load(Path(folder, "spec.json"))
        torch.save({"step": 7, "spec": loaded}, Path(folder, "checkpoint.pt"))
        step: int = ts.load(Path(folder, "checkpoint.pt"))["step"]
    assert (loaded, step) == (spec, 7)


SPEC = ts.Composite(move=ts.Categorical(4), arm={"angle": ts.Bounded(-1, 1, (2,))})
samples(SPEC)
plain_dicts()
entries(SPEC)
batches(SPEC)
other_containers()
files(SPEC)
