import math

import h5py
import numpy as np
import pytest
import torch
from hypothesis import given
from tensordict import NonTensorData, TensorDict

import tensorspecs as ts
from tensorspecs.datasets import chunks
from tensorspecs.testing.strategies import KINDS, specs

INT = {"dtype": torch.int64}


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (torch.tensor([[-0.93, 7.2]]), ts.Bounded(-1, 8, (2,))),
        (torch.tensor([0.0, math.inf]), ts.Bounded(0, math.inf, ())),
        (torch.tensor([1.0, math.nan]), ts.Unbounded(())),
        (torch.tensor([math.inf]), ts.Unbounded(())),
        (torch.tensor([65504.0]).half(), ts.Bounded(60000, 65504, (), dtype=torch.half)),
        (torch.zeros(0, 3), ts.Unbounded(3)),
        (torch.tensor([0, 3, 1]), ts.Categorical(4)),
        (torch.tensor([-1, 2**62 + 1]), ts.Bounded(-1, 2**62 + 1, (), **INT)),
        (torch.tensor([[True], [False]]), ts.Binary(1, dtype=torch.bool)),
        (torch.eye(3, dtype=torch.bool).repeat(2, 1), ts.OneHot(3)),
        (torch.ones(2, 4, 4, dtype=torch.uint8), ts.Bounded(0, 255, (4, 4), dtype=torch.uint8)),
        (
            torch.nested.nested_tensor([torch.zeros(2, 3), torch.ones(4, 3)]),
            ts.Bounded(0, 1, (-1, 3)),
        ),
    ],
)
def test_the_kind_follows_the_data(data, expected):
    assert ts.infer(data) == expected
    assert expected.is_in(data)


@given(specs([kind for kind in KINDS if kind != "StackedComposite"]))
def test_the_spec_contains_the_data(spec):
    data = spec.rand((3, 2))
    for batch_dims in (0, 1, 2):
        assert ts.infer(data, batch_dims).is_in(data)


def test_a_tensordict_keeps_its_own_dims_and_its_other_data():
    data = TensorDict(team=TensorDict(pos=torch.rand(5, 2, 3), batch_size=(5, 2)), batch_size=5)
    data["name"] = NonTensorData("a", batch_size=(5,))
    spec = ts.infer(data)
    assert (spec.shape, spec["team"].shape, spec["team", "pos"].shape) == ((), (2,), (2, 3))
    assert spec["name"] == ts.NonTensor(())


def test_arrays_and_lists_are_read_as_tensors():
    spec = ts.infer({"a": np.array([0, 2], ">i4"), "b": [0.5, 1.0]})
    assert spec["a"] == ts.Categorical(3, dtype=torch.int32)
    assert spec["b"] == ts.Bounded(0.5, 1, (), dtype=torch.float64)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"a": torch.zeros(2), "b": {"c": torch.zeros(3)}}, r"b.c: its batch dims are \(3,\)"),
        ({"a": torch.tensor(1.0)}, "a: data of 0 dims has no 1 batch dims"),
        ({"a": torch.zeros(2, dtype=torch.complex64)}, "a: dtype .* is not supported"),
        ({1: torch.zeros(2)}, "must be strings"),
        ([torch.zeros(2), torch.zeros(3)], "differ in shape"),
    ],
)
def test_data_that_no_spec_describes_is_refused(data, message):
    with pytest.raises(ts.SpecError, match=message):
        ts.infer(data)


def test_a_streamed_file_gives_the_spec_of_its_data(tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 64)
    data = {"x": torch.randn(50, 3), "move": torch.arange(50), "hot": ts.OneHot(3).rand((50,))}
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.update({name: x.numpy() for name, x in data.items()} | {"meta/version": 3})
    assert ts.infer(tmp_path / "a.h5") == ts.infer(data)


def test_several_paths_give_one_spec(tmp_path):
    for name, move in (("a", 1), ("b", 4)):
        np.savez(tmp_path / name, move=[0, move])
    paths = sorted(tmp_path.iterdir())
    for given_paths in (paths, tuple(map(str, paths)), set(paths), tmp_path.glob("*.npz")):
        assert ts.infer(given_paths) == ts.Composite(move=ts.Categorical(5))
    with pytest.raises(ValueError, match="pattern match nothing"):
        ts.infer(tmp_path.glob("*.npy"))
    with pytest.raises(ts.SpecError, match="gone.npz: does not exist"):
        ts.infer([*paths, "gone.npz"])
