"""A packed value reads, writes, moves and is stored as a dict of tensors would be."""

import copy
import io
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from tensordict import TensorDict

import tensorspecs as ts
from tensorspecs.testing.values import identical

FROZEN = Path(__file__).parents[1] / "files" / "data" / "0.3.0"


def step():
    agent = ts.Composite(seen=ts.Unbounded(2), move=ts.Categorical(3))
    return ts.Composite(
        {
            "done": ts.Binary(1),
            ("obs", "pos"): ts.Bounded(-1, [1, 2]),
            ("obs", "gear"): ts.Categorical(4),
            ("obs", "grid"): ts.Unbounded((2, 3)),
            ("obs", "share"): ts.Simplex(3),
            ("obs", "near"): ts.Sequence(ts.Bounded(0, 1, (2,)), max_len=2),
            "agents": agent.expand(3),
            "reward": ts.Unbounded(()),
        }
    )


INDICES = {
    "int": 1,
    "negative": -1,
    "slice": slice(1, None, 2),
    "pair": (0, 2),
    "ellipsis": (..., 1),
    "new dim": (None, slice(2)),
    "vector": torch.tensor([3, 0]),
    "negative vector": torch.tensor([-1, 0]),
    "array": np.array([2, 1]),
    "list": [1, 3],
    "two vectors": (torch.tensor([0, 1]), torch.tensor([2, 2])),
    "flags": torch.eye(4, 3, dtype=torch.bool),
}


@pytest.mark.parametrize("index", INDICES.values(), ids=INDICES)
def test_an_index_reads_and_writes_as_in_a_tensordict(index):
    layout, expected = step().layout(), step().rand((4, 3))
    x = layout.pack(expected)
    assert x[index].shape == expected[index].shape
    assert identical(x[index], expected[index])
    new = step().rand(expected[index].shape)
    x[index], expected[index] = layout.pack(new), new
    assert identical(x, expected)


@pytest.mark.parametrize("index", [4, torch.tensor([4]), (0, 0), (..., 0, 0)])
def test_an_index_cannot_leave_the_batch(index):
    x = ts.Composite(a=ts.Unbounded(9)).layout().zero((4,))
    with pytest.raises(IndexError):
        x[index]
    with pytest.raises(IndexError):
        x[0][torch.tensor([0])]


@pytest.mark.parametrize("dim", [0, 1, -1])
@pytest.mark.parametrize("join", [torch.stack, torch.cat])
def test_values_are_joined_as_tensordicts_are(join, dim):
    values = [step().rand((2, 3)) for _ in range(2)]
    joined = join([step().layout().pack(value) for value in values], dim)
    assert identical(joined, join(values, dim))
    assert identical(joined.reshape(-1), join(values, dim).reshape(-1))
    with pytest.raises(IndexError):
        join([joined, joined], dim=4)


@pytest.mark.parametrize(
    "key", ["reward", ("obs", "grid"), ("obs", "share"), ("obs", "near"), "obs", "agents"]
)
def test_assigning_to_a_key_changes_that_key_alone(key):
    expected, new = step().rand((4,)), step().rand((4,))
    x = step().layout().pack(expected)
    holder = x if isinstance(key, str) else x[key[0]]
    holder[key if isinstance(key, str) else key[1]] = new[key]
    expected[key] = new[key].clone()
    new.zero_()
    assert identical(x, expected)


def test_views_write_through_and_copies_do_not():
    x = step().layout().zero((4,))
    x["agents"]["move"][1, 2] = 2
    x[2]["obs"]["gear"] = 3
    x["obs"][3] = step()["obs"].layout().encode(step()["obs"].to_numpy(step()["obs"].one()))
    before = x.to_tensordict()
    assert before["agents", "move"].sum() == 2
    assert before["obs", "gear"].tolist() == [0, 0, 3, 1]
    x.to_dict()["reward"].add_(1)
    x.clone()["reward"].add_(1)
    x.numpy()["reward"][:] = 1
    assert identical(x, before)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        (("obs", "gear"), torch.ones(4)),
        (("obs", "gear"), 0.5),
        (("obs", "pos"), torch.zeros(4, 1)),
        (("obs", "pos"), torch.zeros(2, 4, 2)),
        (("obs", "pos"), torch.zeros(2, dtype=torch.float64)),
        (("obs", "near"), {"length": torch.zeros(4, dtype=torch.int64)}),
    ],
)
def test_a_wrong_dtype_or_shape_is_not_written(key, value):
    x = step().layout().zero((4,))
    with pytest.raises(ts.SpecError, match=".".join(key)):
        x[key] = value


def test_it_is_a_mapping():
    x = step().layout().rand((4,))
    assert list(x) == ["done", "obs", "agents", "reward"]
    assert ("obs", "pos") in x
    assert not any(key in x for key in (0, "pos", ("obs", "pos", "x")))
    with pytest.raises(KeyError, match="obs has no entry 'speed'"):
        x["obs", "speed"] = 0
    assert step().is_in(x)
    assert identical(step().project(x), x)
    assert identical(TensorDict(dict(x["agents"]), [4]), x["agents"])
    assert step().check(x).ok


def test_an_inner_tree_is_packed_for_its_own_layout():
    x = step().layout().rand((4,))
    for key in ("obs", "agents"):
        layout = step()[key].layout()
        assert layout.is_in(x[key])
        assert layout.valid(x[key]).shape == (4,)
        assert identical(layout.to_unit(x[key]), ts.to_unit(step()[key], x.to_dict()[key]))


def saved(value):
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()


@pytest.mark.parametrize("dump", [saved, pickle.dumps, lambda x: saved(copy.deepcopy(x))])
def test_a_leaf_or_a_row_is_saved_without_its_table(dump):
    spec = ts.Composite(a=ts.Unbounded(500), b=ts.Unbounded(()), c=ts.Unbounded((70, 70)))
    store = spec.layout().rand((100,))
    assert len(dump(store["b"])) < 3000
    assert len(dump(store[7])) < len(dump(store)) / 50
    assert len(dump(store[7]["c"])) < len(dump(store)) / 50
    leaf = store["b"]
    store["b"] = 2
    assert torch.load(io.BytesIO(saved(leaf))).tolist() == [2] * 100
    assert copy.deepcopy(leaf).add_(1).tolist() == [3] * 100


@pytest.mark.needs("TensorDict in checkpoint")
def test_a_file_holds_the_spec():
    x = step().layout().rand((4,))
    for loaded in (pickle.loads(pickle.dumps(x)), torch.load(io.BytesIO(saved(x)))):
        assert loaded.layout.spec == step()
        assert identical(loaded, x)
        assert x.layout.is_in(loaded)
    assert torch.load(io.BytesIO(saved(x)), map_location="meta").device.type == "meta"


def test_a_stored_file_opens():
    x = torch.load(FROZEN / "packed.pt")
    arm = ts.Composite(pos=ts.Bounded(-1, [1, 2]), grip=ts.Categorical(3))
    assert x.layout.spec == ts.Composite(move=ts.Categorical(4), arm=arm)
    expected = {"move": [3, 1], "arm": {"pos": [[0.5, 2], [-1, 0]], "grip": [2, 0]}}
    assert identical(x, x.layout.encode(expected, batch_dims=1))


def test_all_compiles_as_one_graph():
    spec = step().exclude(("obs", "near"))
    layout = spec.layout()

    def act(x, params):
        y = layout.project(x)
        action = ts.distribution(layout, params).mode
        y["reward"] = x["reward"] + 1
        joined = torch.cat([y[:2], action[2:]])
        score = ts.distribution(layout, params).log_prob(action)
        return (
            joined,
            layout.valid(x),
            layout.to_features(layout.to_unit(y)),
            score,
            x["obs"]["pos"],
        )

    x, params = layout.rand((4,)), torch.randn(4, ts.param_dim(layout))
    x["obs", "pos"] = 1.5
    compiled = torch.compile(act, fullgraph=True, backend="aot_eager")(x, params)
    assert type(compiled[0]) is ts.Packed
    for found, expected in zip(compiled, act(x, params), strict=True):
        torch.testing.assert_close(found, expected)


def test_vmap_sees_one_row():
    layout = step().exclude(("obs", "near")).layout()
    x = layout.rand((4,))
    assert identical(torch.vmap(layout.to_features)(x), layout.to_features(x))
    assert identical(torch.vmap(layout.project)(x), layout.project(x))


def test_non_tensor_data_is_neither_lost_nor_shared():
    layout = ts.Composite(a=ts.Unbounded(()), n=ts.NonTensor()).layout()
    store, row = layout.zero((2,)), layout.encode({"a": 1, "n": "one"})
    for write in (
        lambda: store[1:].__setitem__(0, row),
        lambda: store[1].__setitem__("n", row["n"]),
    ):
        with pytest.raises(ts.SpecError, match="write them in one step"):
            write()
    store[0] = row
    history, drawn = torch.stack([row, row]), store[torch.tensor([0])]
    row["n"] = layout.encode({"a": 1, "n": "two"})["n"]
    assert (history.numpy()["n"], store.numpy()["n"]) == (("one", "one"), ("one", None))
    store[0] = row
    assert (drawn.numpy()["n"], store.numpy()["n"]) == (("one",), ("two", None))


def test_a_data_loader_does_not_take_the_keys_for_rows():
    with pytest.raises(TypeError, match="no dataset"):
        next(iter(torch.utils.data.DataLoader(step().layout().rand((9,)), 4)))


def test_a_model_of_packed_values_is_exported_and_cast():
    layout = step().exclude(("obs", "near")).layout()
    norm, x = ts.nn.Normalize(layout), layout.rand((4,))
    norm.update(x)
    assert identical(torch.export.export(norm, (x,)).module()(x), norm(x))
    expected = norm(x)["reward"]
    assert torch.equal(norm.double()(x)["reward"], expected)
