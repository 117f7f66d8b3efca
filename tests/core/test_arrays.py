"""`encode` reads outside data faithfully, or refuses it."""

import numpy as np
import pytest
import torch

import tensorspecs as ts

VALUES = np.arange(6, dtype=np.float32).reshape(2, 3)
LAYOUTS = {
    "list": VALUES.tolist(),
    "list of tensors": list(torch.tensor(VALUES)),
    "float64": VALUES.astype(np.float64),
    "uint64": VALUES.astype(np.uint64),
    "big-endian": VALUES.astype(">f4"),
    "Fortran": np.asfortranarray(VALUES),
    "reversed": VALUES[::-1].copy()[::-1],
    "read-only": np.frombuffer(VALUES.tobytes(), np.float32).reshape(2, 3),
    "padded": VALUES[None, :, None],
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("data", LAYOUTS.values(), ids=LAYOUTS)
def test_any_layout_gives_the_same_tensor(data):
    encoded = ts.Unbounded((2, 3)).encode(data)
    assert (encoded.dtype, encoded.tolist()) == (torch.float32, VALUES.tolist())


@pytest.mark.parametrize(
    ("dtype", "data"),
    [
        (torch.uint8, -1),
        (torch.uint8, np.array(256)),
        (torch.int64, 0.5),
        (torch.int64, float("nan")),
        (torch.int64, 2.0**63),
        (torch.int64, 2**63),
        (torch.int64, 2**70),
        (torch.int64, np.ma.array(1, mask=True)),
        (torch.bool, 2),
        (torch.float32, 2**24 + 1),
        (torch.float32, 1e300),
        (torch.float32, "3"),
        (torch.float32, 1j),
        (torch.float32, None),
        (torch.float32, [[1], [2, 3]]),
        (torch.int8, torch.tensor(200)),
    ],
)
def test_data_that_would_change_is_refused(dtype, data):
    with pytest.raises(ts.SpecError):
        ts.Unbounded((), dtype=dtype).encode(data)


def test_floats_narrow_and_keep_what_is_not_finite():
    encoded = ts.Unbounded((3,)).encode([0.1, float("inf"), float("nan")])
    torch.testing.assert_close(encoded, torch.tensor([0.1, torch.inf, torch.nan]), equal_nan=True)


def test_batch_dims_are_asked_for():
    spec = ts.Composite(x=ts.Unbounded((1,)), hot=ts.OneHot(3, start=1))
    data = {"x": np.zeros((4, 5)), "hot": np.ones((4, 5), int)}
    encoded = spec.encode(data, batch_dims=2)
    assert (encoded.shape, encoded["x"].shape, encoded["hot"].shape) == (
        (4, 5),
        (4, 5, 1),
        (4, 5, 3),
    )
    with pytest.raises(ts.SpecError, match="x: data of shape .4, 5. does not fit"):
        spec.encode(data)
    with pytest.raises(ts.SpecError, match="differ in their batch dims"):
        spec.encode(data | {"x": np.zeros((4, 6))}, batch_dims=2)


def test_a_dynamic_dim_takes_the_length_of_the_data():
    spec = ts.Unbounded((-1, 2))
    assert spec.encode(np.zeros((5, 1, 2))).shape == (5, 2)
    assert spec.encode([1, 2]).shape == (1, 2)


def test_a_list_is_not_promoted_on_its_way_in():
    spec = ts.Unbounded((2,), dtype=torch.int64)
    assert spec.encode([torch.tensor(2**24 + 1), torch.tensor(1.0)]).tolist() == [2**24 + 1, 1]
    with pytest.raises(ts.SpecError, match="would be rounded"):
        spec.encode([2**62 + 1, 1.0])
    assert spec.encode([], batch_dims=1).shape == (0, 2)
