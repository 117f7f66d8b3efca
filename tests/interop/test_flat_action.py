"""`FlatAction` against Gymnasium's own spaces and checkers, and under Stable-Baselines3."""

import math
import pickle
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import (
    Box,
    Dict,
    Discrete,
    Graph,
    MultiBinary,
    MultiDiscrete,
    OneOf,
    Sequence,
    Text,
    Tuple,
)
from gymnasium.utils.env_checker import check_env, data_equivalence
from stable_baselines3.common import env_checker

import tensorspecs as ts
from tensorspecs.wrappers import FlatAction


class Echo(gym.Env):
    """Keeps its latest action, and gives the masks that it is told to, one after another."""

    observation_space = Box(0, 1, (1,))

    def __init__(self, action_space, masks=()):
        self.action_space, self.masks = action_space, list(masks)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), self.info()

    def info(self):
        return {"action_mask": self.masks.pop(0)} if self.masks else {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.latest = action
        return np.zeros(1, np.float32), 0.0, False, False, self.info()


def act(env, point):
    env.step(np.float32(point))
    return env.unwrapped.latest


FINITE = {
    "Discrete": Discrete(4, start=-2),
    "one choice": Discrete(1),
    "MultiDiscrete": MultiDiscrete([[2, 3], [1, 2]], dtype=np.int8, start=[[5, 0], [0, -1]]),
    "MultiBinary": MultiBinary((2, 2)),
    "integers": Box(np.array([-3, 7]), np.array([2, 7]), dtype=np.int32),
    "bools": Box(0, 1, (2,), bool),
    "OneOf": OneOf([Discrete(2), MultiBinary(2), Discrete(1), Box(3, 5, (), np.uint8)]),
    "Text": Text(2, charset="abc"),
    "nest": Dict(a=Tuple([Discrete(2), MultiBinary(1)]), b=Discrete(3)),
}
SPACES = FINITE | {
    "floats": Box(np.float32([0.1, -1e-6, 5]), np.float32([0.3, 1e-6, 5])),
    "doubles": Box(1e9, 1e9 + 1, (2, 2), np.float64),
    "halves": Box(0.1, 0.7, (2,), np.float16),
    "hybrid": Dict(x=OneOf([Box(10, 20, (2,)), Discrete(3)]), y=Tuple([Box(-9, 0, ())])),
}


@pytest.mark.parametrize("space", SPACES.values(), ids=SPACES)
def test_every_point_gives_a_member(space):
    env, rng = FlatAction(Echo(space)), np.random.default_rng(0)
    size = env.action_space.shape
    assert env.action_space == Box(-1, 1, (gym.spaces.flatdim(space),), np.float32)
    for point in (*rng.uniform(-1, 1, (10, *size)), *rng.choice([-9, -1, 0, 1, 9], (20, *size))):
        assert space.contains(act(env, point))


@pytest.mark.parametrize("space", FINITE.values(), ids=FINITE)
def test_every_action_is_reached(space):
    env, rng = FlatAction(Echo(space)), np.random.default_rng(0)
    count, seen = ts.from_gymnasium(space).cardinality(), set()
    if isinstance(space, MultiDiscrete):
        count = space.nvec.prod()
    for point in rng.uniform(-1, 1, (3000, *env.action_space.shape)):
        seen.add(repr(act(env, point)))
        if len(seen) == count:
            break
    assert len(seen) == count


def test_ranges_are_stretched_and_the_largest_score_wins():
    space = Dict(a=Box(10, 20, (3,)), b=Tuple([Discrete(3, start=1), MultiBinary(2)]))
    action = act(FlatAction(Echo(space)), [-1, 0.5, 1, -0.9, -0.2, -0.3, 0.4, 0.6])
    expected = {"a": np.float32([10, 17.5, 20]), "b": (np.int64(2), np.int8([0, 1]))}
    assert data_equivalence(action, expected, exact=True)


def test_each_of_the_most_integers_has_its_point():
    last = 2**24 - 1
    env = FlatAction(Echo(Box(0, last, (4,), np.int64)))
    wanted = np.array([1, last // 2, last - 1, last])
    assert act(env, 2 * wanted / last - 1).tolist() == wanted.tolist()


@pytest.mark.parametrize(
    ("space", "message"),
    [
        (Box(-np.inf, np.inf, (1,)), "unbounded.*finite bounds"),
        (Box(np.float32([-1, -1]), np.float32([1, np.inf])), "unbounded"),
        (Box(0, np.finfo(np.float32).max, (1,)), "unbounded"),
        (Box(0, np.inf, (1,), np.int64), "unbounded"),
        (OneOf([Discrete(2), Box(-np.inf, 0, (1,))]), "unbounded"),
        (Box(0, 2**24, (1,), np.int64), "cannot tell apart"),
        (Sequence(Discrete(2)), "a Sequence"),
        (Graph(Discrete(2), None), "a Graph"),
    ],
)
def test_what_the_box_cannot_cover_is_refused(space, message):
    with pytest.raises(ts.SpecError, match=rf"\barm\b.*{message}"):
        FlatAction(Echo(Dict(arm=space)))


def test_bad_input_is_refused():
    env = FlatAction(Echo(Box(0, 1, (2,))))
    with pytest.raises(ts.SpecError, match="NaN"):
        env.step([0, math.nan])
    with pytest.raises(ts.SpecError, match=r"shape \(1, 2\), not \(2,\)"):
        env.step([[0, 0]])
    with pytest.raises(TypeError, match="make_vec"):
        FlatAction(gym.make_vec("CartPole-v1"))


def test_the_best_allowed_action_of_the_latest_mask_is_taken():
    masks = np.int8([1, 0, 0]), np.int8([0, 1, 1]), None, np.int8([0, 0, 0])
    env = FlatAction(Echo(Discrete(3, start=1), masks))
    env.reset()
    assert [act(env, [-1, 1, 0]) for _ in range(5)] == [1, 2, 2, 1, 2]


def test_a_mask_in_an_observation_is_read_before_the_caller_can_change_it():
    mask = np.int8([1, 0, 0])
    env = gym.wrappers.TransformObservation(
        Echo(Discrete(3)), lambda _: {"action_mask": mask}, None
    )
    env = FlatAction(env)
    env.reset()
    mask[:] = 1
    assert act(env, [-1, 1, 0]) == 0


def test_the_method_of_maskable_ppo_is_asked():
    inner = Echo(MultiDiscrete([2, 3]))
    inner.action_masks = lambda: [True, False, False, True, True]
    env = FlatAction(inner)
    env.reset()
    assert act(env, [0, 1, 1, -1, 0]).tolist() == [0, 2]


def test_nested_masks_and_limits_hold():
    space = Dict(a=MultiDiscrete([2, 2]), b=Box(0, 10, (1,)))
    mask = {"a": (np.int8([0, 0]), np.int8([1, 0])), "b": ts.Within(high=4)}
    env = FlatAction(Echo(space, [mask]))
    env.reset()
    action = act(env, [0, 1, 0, 1, 1])
    assert (action["a"].tolist(), action["b"].tolist()) == ([0, 0], [4])


def test_a_mask_of_another_form_is_refused_or_ignored():
    for space in (Discrete(3), MultiBinary(2), Box(0, 1, (2,)), Dict(a=Discrete(2))):
        with pytest.raises(ts.SpecError, match="does not suit.*masked=False"):
            FlatAction(Echo(space, [[1, 0]])).reset()
    env = FlatAction(Echo(Discrete(3), [[1, 0]]), masked=False)
    env.reset()
    assert act(env, [0, 0, 1]) == 2


@pytest.mark.filterwarnings("ignore:.*WARN")
def test_the_checkers_pass():
    env = FlatAction(Echo(SPACES["hybrid"]))
    check_env(env, skip_render_check=True)
    env_checker.check_env(env)
    assert ts.check_env(env, steps=20).ok


def test_it_is_made_again_from_its_record_or_a_pickle():
    env = FlatAction(gym.make("CartPole-v1"), masked=False)
    again = gym.make(gym.envs.registration.EnvSpec.from_json(env.spec.to_json()))
    assert (type(again), again.spec) == (FlatAction, env.spec)
    assert again.spec.additional_wrappers[-1].kwargs == {"masked": False}
    assert pickle.loads(pickle.dumps(env)).action([0, 1]) == 1


def test_only_the_wrappers_need_gymnasium():
    code = "import sys; sys.modules['gymnasium'] = None; import tensorspecs as ts; ts.wrappers"
    error = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert "in __getattr__" in error
    assert "with its extra [gymnasium]" in error
