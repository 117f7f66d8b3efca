"""Gymnasium's spaces as Minari and Isaac Lab write them."""

import json
import math

import numpy as np
import pytest
import torch
from files.own_samples import assert_same
from gymnasium import spaces
from minari.dataset.minari_storage import MinariStorage
from minari.serialization import serialize_space

import tensorspecs as ts

PLAIN = [
    spaces.Box(-1, 1, (2, 3)),
    spaces.Box(-np.inf, np.inf, (3,), np.float64),
    spaces.Box(0, np.inf, ()),
    spaces.Box(np.float32([-np.inf, 0.1]), np.float32([np.inf, 3.4028235e38])),
    spaces.Box(-1e300, 1e300, (1,), np.float64),
    spaces.Box(0, 255, (8, 8, 3), np.uint8),
    spaces.Box(0, 2**62 + 1, (2,), np.int64),
    spaces.Box(0, 1, (2,), np.bool_),
    spaces.Box(0, 1, (2, 0, 3)),
    spaces.Discrete(3, start=-1),
    spaces.MultiDiscrete([3, 3]),
    spaces.MultiDiscrete([[2, 3], [4, 5]], np.int32, start=[[0, 1], [2, 3]]),
    spaces.MultiBinary(4),
    spaces.MultiBinary([4]),
    spaces.MultiBinary([2, 3]),
    spaces.Text(5),
    spaces.Text(5, min_length=0, charset="abé"),
]
NEST = spaces.Dict([("z", spaces.Tuple(PLAIN)), ("kind", spaces.Dict(type=PLAIN[0]))])


@pytest.mark.parametrize("space", [*PLAIN, NEST], ids=lambda space: type(space).__name__)
def test_a_space_from_minari(space):
    text = serialize_space(space)
    assert_same(ts.from_json(text), ts.from_gymnasium(space))
    assert_same(ts.from_dict(serialize_space(space, to_string=False)), ts.from_gymnasium(space))
    assert ts.from_json(json.dumps(text), "cuda:7") == ts.from_gymnasium(space, "cuda:7")


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
def test_the_metadata_of_a_minari_dataset(data_format, tmp_path):
    MinariStorage.new(tmp_path, NEST, PLAIN[1], data_format=data_format)
    wanted = ts.Composite(observations=ts.from_gymnasium(NEST), actions=ts.from_gymnasium(PLAIN[1]))
    assert_same(ts.load(tmp_path / "metadata.json"), wanted)


def isaac(form, space, **fields):
    return json.dumps({"type": form, "space": space, **fields})


BOX = isaac("gymnasium", "Box", low=[-math.inf, 0.0], high=[math.inf, 1.0], shape=[2])
THREE = isaac("python", "Discrete", value=3)


@pytest.mark.parametrize(
    ("text", "space"),
    [
        (BOX, spaces.Box(np.float32([-np.inf, 0]), np.float32([np.inf, 1]))),
        (
            isaac("gymnasium", "Box", low=[0], high=[9], shape=[1], dtype="uint8"),
            spaces.Box(0, 9, (1,), np.uint8),
        ),
        (isaac("gymnasium", "Discrete", n=3), spaces.Discrete(3)),
        (isaac("gymnasium", "MultiDiscrete", nvec=[2, 3]), spaces.MultiDiscrete([2, 3])),
        (
            isaac("gymnasium", "MultiDiscrete", nvec=[2, 3], start=[1, 0], dtype="int8"),
            spaces.MultiDiscrete([2, 3], np.int8, start=[1, 0]),
        ),
        (isaac("gymnasium", "Tuple", spaces=[THREE]), spaces.Tuple([spaces.Discrete(3)])),
        (
            isaac("gymnasium", "Dict", spaces={"b": THREE, "a": THREE}),
            spaces.Dict([("b", spaces.Discrete(3)), ("a", spaces.Discrete(3))]),
        ),
        (isaac("python", "Box", value=4), spaces.Box(-np.inf, np.inf, (4,))),
        (isaac("python", "Box", value=[4, 2]), spaces.Box(-np.inf, np.inf, (4, 2))),
        (isaac("python", "MultiDiscrete", value=[2, 3]), spaces.MultiDiscrete([2, 3])),
        (
            isaac(
                "python", "Dict", value={"b": isaac("python", "Tuple", value=[THREE]), "a": THREE}
            ),
            spaces.Dict({"b": spaces.Tuple([spaces.Discrete(3)]), "a": spaces.Discrete(3)}),
        ),
    ],
)
def test_a_space_from_isaac_lab(text, space, tmp_path):
    (tmp_path / "space.json").write_text(text)
    assert_same(ts.load(tmp_path / "space.json"), ts.from_gymnasium(space))


def test_a_whole_box_has_the_bounds_that_were_stored():
    spec = ts.from_json(serialize_space(spaces.Box(-np.inf, np.inf, (2,), np.int8)))
    assert spec == ts.Bounded(-128, 127, (2,), dtype=torch.int8)


def test_a_discrete_from_isaac_lab_keeps_its_start_and_dtype():
    text = isaac("gymnasium", "Discrete", n=3, start=5, dtype="int32")
    assert_same(ts.from_json(text), ts.Categorical(3, start=5, dtype=torch.int32))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (isaac("python", "Dict", value={"arm": BOX.replace("0.0", '"x"')}), "low of arm: expected"),
        (isaac("python", "Tuple", value=[THREE, BOX[:-9]]), "1: invalid JSON"),
        (isaac("python", "Discret", value=3), "did you mean 'Discrete'"),
        (isaac("Python", "Discrete", value=3), "did you mean 'python'"),
        (isaac("gymnasium", "Discrete", n=3, strat=1), "did you mean 'start'"),
        (json.dumps({"observation_space": BOX, "action_space": "{}"}), "actions: expected a space"),
        (json.dumps({"total_episodes": 3}), "has no observation_space"),
        ('{"type": "Bounded", "low": 0}', '"kind" in the place of "type"'),
    ],
)
def test_a_mistake_in_a_space_is_named_with_its_place(text, message):
    with pytest.raises(ts.LoadError, match=message):
        ts.from_json(text)
