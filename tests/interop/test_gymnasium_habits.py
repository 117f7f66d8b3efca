"""Masks, rows and spaces in the forms that Gymnasium, MaskablePPO and MiniGrid hand over."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import tensorspecs as ts


def flags(*values):
    return np.array(values, np.int8)


def objects(*rows):
    return np.fromiter(rows, object)


GROUPS = spaces.MultiDiscrete([2, 3]), (flags(0, 1), flags(0, 0, 1))
#: Spaces, each with a mask in Gymnasium's layout that allows one value.
MASKED = {
    "groups": GROUPS,
    "equal groups": (spaces.MultiDiscrete([2, 2], start=[5, 0]), (flags(0, 1), flags(1, 0))),
    "one group": (spaces.MultiDiscrete([3]), (flags(0, 1, 0),)),
    "rows of groups": (
        spaces.MultiDiscrete([[2, 3], [2, 3]]),
        (GROUPS[1], (flags(1, 0), flags(0, 1, 0))),
    ),
    "tuple": (spaces.Tuple([spaces.Discrete(2), GROUPS[0]]), (flags(1, 0), GROUPS[1])),
    "dict": (
        spaces.Dict(a=spaces.Tuple([spaces.Discrete(2), spaces.Discrete(1)]), b=GROUPS[0]),
        {"a": (flags(0, 1), None), "b": GROUPS[1]},
    ),
}


class Strict(gym.Env):
    """Refuses every action but the one that its mask allows."""

    observation_space = spaces.Discrete(1)

    def __init__(self, space, mask, legal=None):
        self.action_space, self.mask, self.legal = space, mask, legal

    def reset(self, *, seed=None, options=None):
        return 0, {} if self.mask is None else {"action_mask": self.mask}

    def step(self, action):
        np.testing.assert_equal(action, self.legal)
        return 0, 0.0, False, False, self.reset()[1]


def checked(env):
    return ts.check_env(env, steps=20)


@pytest.mark.parametrize(("space", "mask"), MASKED.values(), ids=MASKED)
def test_a_mask_means_what_it_means_to_gymnasium(space, mask):
    spec, legal = ts.from_gymnasium(space), space.sample(mask)
    np.testing.assert_equal(spec.to_numpy(spec.rand(mask=mask)), legal)
    np.testing.assert_equal(spec.to_numpy(spec.project(spec.rand(), mask=mask)), legal)
    policy = ts.distribution(spec, torch.zeros(ts.param_dim(spec)), mask)
    np.testing.assert_equal(spec.to_numpy(policy.sample()), legal)
    assert spec.is_in(spec.encode(legal), mask=mask)
    report = checked(Strict(space, mask, legal))
    assert report.ok, report


@pytest.mark.parametrize(("space", "mask"), MASKED.values(), ids=MASKED)
def test_a_vector_envs_masks_work_as_they_come(space, mask):
    makers = [lambda: Strict(space, mask), lambda: Strict(space, None), lambda: Strict(space, mask)]
    masks = gym.vector.SyncVectorEnv(makers).reset()[1]["action_mask"]
    spec = ts.from_gymnasium(space)
    drawn = spec.rand((200, 3), mask=masks)
    assert spec.valid(drawn, mask=mask).all(0).tolist() == [True, False, True]
    assert spec.is_in(drawn, mask=masks)


def test_a_tuple_of_masks_for_other_calls_and_kinds():
    stored = ts.MultiOneHot([2, 3])
    stored.update_mask(GROUPS[1])
    assert stored.rand().tolist() == [False, True, False, False, True]
    branches = ts.OneOf([ts.Categorical(2), ts.MultiCategorical([2, 3])])
    value = branches.project(branches.encode((1, [0, 0])), mask=(flags(1, 0), GROUPS[1]))
    assert value["1"].tolist() == [1, 2]
    joined_rows = (flags(1, 0, 1, 0, 0), flags(0, 1, 0, 1, 0))
    assert ts.MultiCategorical([2, 3]).rand(mask=joined_rows).tolist() == [[0, 0], [1, 1]]
    with pytest.raises(ts.SpecError, match=r"have \[3, 2\] flags.*\[2, 3\] categories"):
        ts.MultiCategorical([2, 3]).rand(mask=GROUPS[1][::-1])
    with pytest.raises(ts.SpecError, match="tuple of 1 masks, got 2"):
        ts.Tuple([ts.Categorical(2)]).rand(mask=GROUPS[1])


@pytest.mark.parametrize("bits", [[1], [0, 1], [0, 1, 1]])
def test_maskable_ppos_flat_mask_of_bits(bits):
    rows = torch.tensor([bits, [1 - bit for bit in bits]], dtype=torch.int8)
    flat, spec = torch.stack([rows == 0, rows == 1], -1).flatten(-2), ts.Binary(len(bits))
    assert spec.rand(mask=flat[0].numpy()).tolist() == bits
    assert ts.Composite(a=spec).rand(mask={"a": flat})["a"].equal(rows)
    team = torch.stack([ts.Composite(a=spec), ts.Composite(a=spec, b=spec)])
    assert team.rand(mask={"a": flat})["a"].equal(rows)
    spec.update_mask(flat[0])
    assert spec.rand().tolist() == bits
    report = checked(Strict(spaces.MultiBinary(len(bits)), flat[0].numpy(), bits))
    assert report.ok, report


def test_gymnasiums_mask_of_bits_is_never_misread_in_silence():
    mask, space = flags(0, 1, 2), spaces.MultiBinary(3, seed=0)
    theirs = np.unique([space.sample(mask) for _ in range(99)], axis=0)
    assert ts.from_gymnasium(space).rand((99,), mask).unique(dim=0).tolist() == theirs.tolist()
    with pytest.warns(UserWarning, match="fixes each bit"):
        assert ts.distribution(ts.Binary(2), torch.zeros(2), flags(0, 1)).mode.tolist() == [0, 1]
    with pytest.raises(ts.SpecError, match="a batch or pairs of flags"):
        ts.Binary(2).rand(mask=np.int8([[0, 1], [1, 1]]))
    with pytest.raises(ts.SpecError, match="2 for a free bit"):
        ts.Binary(3).rand(mask=flags(0, 1, 3))
    assert checked(Strict(spaces.MultiBinary(2), flags(0, 1), [0, 1])).ok


def test_the_check_finds_a_mask_in_the_observation_or_behind_a_method():
    class Observed(Strict):
        observation_space = spaces.Dict(action_mask=spaces.MultiBinary(3))

        def reset(self, *, seed=None, options=None):
            return {"action_mask": self.mask}, {}

        def step(self, action):
            return self.reset()[0], *super().step(action)[1:]

    asked = Strict(spaces.Discrete(3), None, 2)
    assert not checked(asked).ok
    asked.action_masks = lambda: [False, False, True]
    assert checked(gym.Wrapper(asked)).ok
    assert checked(Observed(spaces.Discrete(3), flags(0, 1, 0), 1)).ok


@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(0, 1, (2,)),
        spaces.Tuple([spaces.Discrete(90), spaces.Discrete(90)]),
        spaces.Dict(a=spaces.Box(0, 1, (2,)), b=spaces.Tuple([spaces.Text(4), GROUPS[0]])),
        spaces.Sequence(spaces.Discrete(9)),
    ],
)
def test_final_observations_are_read_by_row(space):
    space.seed(0)
    spec, rows = ts.from_gymnasium(space), [space.sample(), space.sample()]
    batch = spec.encode(objects(*rows), batch_dims=1)
    for position, row in enumerate(rows):
        np.testing.assert_equal(spec.to_numpy(batch[position]), row)
    assert len(spec.encode(objects(), batch_dims=1)) == 0
    with pytest.raises(ts.SpecError, match="row 1 is None.*_final_obs"):
        spec.encode(objects(rows[0], None), batch_dims=1)


@pytest.mark.parametrize("space", [spaces.Discrete(3), GROUPS[0], spaces.MultiBinary(2)])
def test_categories_from_a_float_buffer(space):
    spec, nest = ts.from_gymnasium(space), ts.from_gymnasium(spaces.Dict(a=space))
    stored = spec.one().float()
    for array in (spec.to_numpy(stored), nest.to_numpy({"a": stored})["a"]):
        assert array.dtype == space.dtype
        assert array in space
    with pytest.raises(ts.SpecError, match="cannot hold 0.5"):
        spec.to_numpy(stored / 2)


class Mission(spaces.Space):
    def __init__(self):
        super().__init__(dtype=str)

    def contains(self, x):
        return x == "reach the goal"


class Grid(gym.Env):
    observation_space = spaces.Dict(direction=spaces.Discrete(4), mission=Mission())
    action_space = spaces.Discrete(3)

    def __init__(self, mission):
        self.observation = {"direction": 2, "mission": mission}

    def reset(self, *, seed=None, options=None):
        return self.observation, {}

    def step(self, action):
        return self.observation, 0.0, False, False, {}


def test_a_space_of_strings_is_checked_and_can_be_left_out():
    env = Grid("reach the goal")
    assert checked(env).ok
    assert "observations.mission is not in its space" in str(checked(Grid("wander")))
    spec = ts.from_gymnasium(env.observation_space)
    assert spec.to_numpy(spec.encode(env.observation)) == env.observation
    seen = spec.exclude("mission")
    assert ts.to_features(seen, seen.encode(env.observation, extra="drop")).tolist() == [0, 0, 1, 0]


@pytest.mark.parametrize("spec", [ts.Bounded(0, 1, ()), ts.Categorical(3), ts.Composite()])
def test_sizes_given_as_to_torch_rand_are_named_as_such(spec):
    with pytest.raises(ts.SpecError, match="shape as one argument"):
        spec.rand(2, 3)
