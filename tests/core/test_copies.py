"""Environments reuse their arrays and scale them in place, which must reach no tensor."""

import numpy as np
import pytest
import torch

import tensorspecs as ts
from tensorspecs.testing.values import identical, leaves, map_tensors

BOX = ts.Unbounded((2,))
ARRAY_IN = [
    (BOX, lambda a: a),
    (ts.Unbounded((1, 2)), lambda a: a),
    (BOX, memoryview),
    (ts.Composite(a={"b": BOX}, c=BOX, d=BOX), lambda a: {"a": {"b": a}, "c": a, "d": a}),
    (ts.Tuple([BOX]), lambda a: (a,)),
    (ts.Choice([BOX]), lambda a: a),
    (ts.OneOf([BOX]), lambda a: (0, a)),
    (ts.Sequence(ts.Unbounded(()), max_len=2, stack=True), lambda a: a),
    (ts.Graph(ts.Unbounded(())), lambda a: (a, None, None)),
]


def arrays_in(data):
    if isinstance(data, dict):
        data = tuple(data.values())
    if isinstance(data, tuple):
        return [array for part in data for array in arrays_in(part)]
    return [data] if isinstance(data, np.ndarray) else []


@pytest.mark.parametrize(("spec", "nest"), ARRAY_IN)
def test_encode_and_to_numpy_share_no_memory(spec, nest):
    reused = np.ones(2, np.float32)
    value = spec.encode(nest(reused))
    kept = map_tensors(value, torch.clone)
    reused += 1
    sent = arrays_in(spec.to_numpy(value))
    assert sent
    for array in sent:
        array *= 10
    assert identical(value, kept)
    assert identical(spec.encode(nest(reused - 1), copy=False), kept)


@pytest.mark.parametrize(("spec", "nest"), [ARRAY_IN[i] for i in (0, 3, 4)])
def test_memory_is_shared_on_request(spec, nest):
    reused = np.ones(2, np.float32)
    value = spec.encode(nest(reused), copy=False)
    assert all(x.data_ptr() == reused.ctypes.data for x in leaves(value))
    assert all(np.shares_memory(a, reused) for a in arrays_in(spec.to_numpy(value, copy=False)))


def test_an_array_among_other_data_is_copied():
    spec, reused = ts.NonTensor(()), np.ones(2)
    value = spec.encode({"cells": reused})
    reused += 1
    spec.to_numpy(value)["cells"] *= 10
    assert value.data["cells"].tolist() == [1, 1]


def test_a_projected_array_is_copied():
    reused = np.ones(2, np.float32)
    assert not np.shares_memory(BOX.project(reused).numpy(), reused)


class Viewing(ts.Unbounded):
    def _to_features(self, x, dtype):
        return x[..., None]


@pytest.mark.parametrize(
    "spec", [BOX, ts.Unbounded((2, 2)), ts.Simplex(2), ts.Choice([BOX]), Viewing((2,))]
)
@pytest.mark.parametrize("batch_dims", [None, 0])
def test_features_are_a_new_tensor(spec, batch_dims):
    x = spec.one()
    ts.to_features(spec, x, batch_dims).zero_()
    ts.to_features(ts.Composite(x=spec), {"x": x}, batch_dims).zero_()
    assert x.eq(1).all()
