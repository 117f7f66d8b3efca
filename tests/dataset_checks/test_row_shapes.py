"""A row has exactly the shape of its spec, whatever the size of a chunk."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tensorspecs as ts
from tensorspecs.core.nested import plain
from tensorspecs.datasets import chunks
from tensorspecs.testing.strategies import TENSOR_KINDS, specs

SPEC = ts.Composite(action=ts.Bounded(-1, 1, (7,)), move=ts.Categorical(2))


@pytest.fixture(autouse=True, params=[1, 2**22], ids=["rows", "files"])
def _chunks(request, monkeypatch, tmp_path):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", request.param)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("shape", [(1, 4), (-1, 4)])
def test_the_length_of_a_chunk_is_no_dim_of_a_row(shape):
    np.save("a.npy", np.zeros((3, 4), "f4"))
    assert str(ts.check_dataset("a.npy", ts.Bounded(0, 1, shape))) == (
        f"a.npy: value has rows of shape (4,), which does not end in {shape}"
    )


def test_an_extra_dim_names_batch_dims_and_spares_the_other_entries():
    np.savez("a.npz", action=np.zeros((3, 16, 7), "f4"), move=[0, 5, 1])
    assert str(ts.check_dataset("a.npz", SPEC)).splitlines() == [
        "a.npz: action has rows of shape (16, 7), not (7,); "
        "if 2 dims count rows, pass batch_dims=2 (--batch-dims 2)",
        "a.npz, row 1: move[1] = 5 is above 1 (1 of 3 values)",
    ]
    assert "move has the shape (3,), too few" in str(ts.check_dataset("a.npz", SPEC, batch_dims=2))


def test_batch_dims_count_rows():
    action = np.zeros((3, 16, 7), "f4")
    action[2, 5, 6] = 4
    np.savez("a.npz", action=action, move=np.zeros((3, 16), int))
    report = ts.check_dataset("a.npz", SPEC, batch_dims=2)
    assert str(report) == "a.npz, row 2: action[2, 5, 6] = 4.0 is above 1.0 (1 of 336 values)"
    assert report.rows == 48
    np.savez("a.npz", action=action, move=np.zeros((3, 8), int))
    assert "3 x 16 rows, move has 3 x 8" in str(ts.check_dataset("a.npz", SPEC, batch_dims=2))
    with pytest.raises(ts.SpecError, match="cannot be -1"):
        ts.check_dataset("a.npz", SPEC, batch_dims=-1)


def test_strings_have_a_shape_too():
    np.save("a.npy", [["a", "b"]] * 3)
    assert "batch_dims=2" in str(ts.check_dataset("a.npy", ts.Text(1)))
    assert ts.check_dataset("a.npy", ts.Text(1), batch_dims=2).ok


KINDS = [*TENSOR_KINDS, "Stacked", "StackedComposite", "Choice", "Sequence", "OneOf", "Graph"]


@given(specs([*KINDS, "Composite", "Tuple"], depth=2), st.integers(0, 2))
def test_data_passes_with_just_the_batch_dims_that_it_has(spec, ndim):
    spec = ts.Composite(x=spec)
    torch.save(plain(spec.rand((3, 2)[:ndim])), "a.pt")
    verdicts = [ts.check_dataset("a.pt", spec, batch_dims=dims) for dims in range(3)]
    if verdicts[ndim].unread:  # it has no values, or ragged ones
        assert not any(verdicts)
        return
    assert verdicts.pop(ndim).ok
    if ndim == 0:
        verdicts.pop(0)  # by default, a file with just the spec's shapes is one row
    assert not any(verdicts)
