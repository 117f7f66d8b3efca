"""`check_env` on real environments, and on ones with a planted fault."""

import math
from functools import partial

import gymnasium as gym
import numpy as np
import pettingzoo
import pytest
import torch
from gymnasium import spaces
from pettingzoo.classic import connect_four_v3, rps_v2, tictactoe_v3
from pettingzoo.utils import parallel_to_aec
from tensordict import TensorDict
from torchrl import data as rl
from torchrl import envs

import tensorspecs as ts

FAULTS = {
    "high": (5.0, "is above 1.0"),
    "nan": (math.nan, "is not a number"),
}
faults = pytest.mark.parametrize(("value", "reason"), FAULTS.values(), ids=FAULTS)


def lines(report):
    return str(report).splitlines()


def assert_first(report, key, episode, index, value, reason):
    found = report.violations[0]
    assert (found.key, found.episode, found.row, found.index) == (key, episode, index[0], index)
    assert (found.value, found.reason) == (pytest.approx(value, nan_ok=True), reason)
    assert report.unread == ()


# Gymnasium


class Walk(gym.Env):
    """Has episodes of 10 steps, and gives `value` at its 27th. Only one action is ever legal."""

    observation_space = spaces.Box(-1, 1, (2,))
    action_space = spaces.Discrete(5)

    def __init__(self, value=0.0, at=27, reward=0.0):
        self.value, self.at, self.reward, self.total = value, at, reward, 0

    def _info(self):
        self.legal = int(self.np_random.integers(5))
        return {"action_mask": np.eye(5, dtype=np.int8)[self.legal]}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.clock = 0
        return np.zeros(2, "f4"), self._info()

    def step(self, action):
        assert action == self.legal, "illegal move"
        self.clock, self.total = self.clock + 1, self.total + 1
        observation = np.float32([0, self.value if self.total == self.at else 0])
        return observation, self.reward, False, self.clock == 10, self._info()


class Asked(Walk):
    """Gives its mask as MaskablePPO asks for it."""

    def _info(self):
        super()._info()
        return {}

    def action_masks(self):
        return np.arange(5) == self.legal


@pytest.mark.parametrize("name", ["CartPole-v1", "Acrobot-v1", "Blackjack-v1", "CliffWalking"])
def test_a_sound_environment_is_ok_alone_and_in_a_batch(name):
    name = max(known for known in gym.registry if known.split("-")[0] == name.split("-")[0])
    for env in (gym.make(name), gym.make_vec(name, 3, "sync")):
        assert ts.check_env(env, steps=60, strict=True) == ts.Report(rows=60)


def test_an_environment_that_is_written_as_a_batch():
    assert ts.check_env(gym.make_vec("CartPole-v1", 4, "vector_entry_point"), steps=60).ok


@faults
def test_a_fault_in_a_later_episode_has_its_key_step_value_and_bound(value, reason):
    report = ts.check_env(Walk(value), steps=40)
    assert_first(report, ("observations",), 2, (7, 1), value, reason)
    assert lines(report) == [
        f"Walk, episode 2, step 7: observations[7, 1] = {value} {reason} (1 of 88 values)"
    ]
    assert ts.check_env(Walk(value), steps=26).ok
    assert not ts.check_env(Walk(value), steps=27).ok


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_what_is_not_finite_fails_wherever_it_is_allowed(value):
    env = Walk(value)
    env.observation_space = spaces.Box(-np.inf, np.inf, (2,))
    for spec in (None, ts.Composite(observation=ts.Unbounded(2))):
        env.total = 0
        (found,) = ts.check_env(env, spec, 30).violations
        assert (found.row, found.reason) == (7, "is not finite")
    for spec in (None, ts.Composite(reward=ts.Unbounded(()))):
        found = ts.check_env(Walk(reward=value), spec, 3).violations[0]
        assert (found.key, found.count) == (("rewards",), 3)


def test_a_spec_only_adds_rules():
    wide = ts.Composite(observations=ts.Bounded(-9, 9, (2,)), rewards=ts.Bounded(1, 2, ()))
    keys = [found.key for found in ts.check_env(Walk(5.0), wide, 30).violations]
    assert set(keys) == {("observations",), ("rewards",)}


def test_a_seed_repeats_a_run_and_leaves_the_callers_random_numbers():
    narrow = ts.Composite(actions=ts.Bounded(0, 1, (1,)))
    state = torch.get_rng_state()
    first, again, other = (ts.check_env(gym.make("Pendulum-v1"), narrow, 9, s) for s in (1, 1, 2))
    assert first == again != other
    assert torch.get_rng_state().equal(state)


def test_one_choice_of_several_may_have_nothing_legal():
    class Picky(gym.Env):
        observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.MultiDiscrete([3, 2])

        def action_masks(self):
            return [False, False, True, False, False]

        def reset(self, *, seed=None, options=None):
            return 0, {}

        def step(self, action):
            assert action.tolist() == [2, 0]
            return 0, 0.0, False, False, {}

    report = ts.check_env(Picky(), steps=5)
    assert (report.ok, report.rows) == (True, 5)


def test_a_mask_that_suits_no_layout_is_not_passed_over():
    env = Walk()
    env.action_space = spaces.Discrete(4)
    (unread,) = ts.check_env(env).unread
    assert unread.reason.startswith("has an action_mask that does not suit its action space")


def test_the_flags_of_an_environment_inside_a_wrapper_do_not_concern_a_box():
    assert ts.check_env(ts.wrappers.FlatAction(gym.make("Taxi")), steps=20).ok


def test_a_reward_may_be_a_number_of_any_type():
    for reward in (1, np.float32(0.1), np.array(2), torch.tensor(0.1)):
        assert ts.check_env(Walk(reward=reward), steps=2).ok


class Joint(ts.Composite):
    def is_in(self, value):
        return False


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["CartPole-v1"], "gymnasium.make"),
        ([Walk(), "spec.json"], "ts.load"),
        ([Walk(), ts.Unbounded(2)], "must be a Composite"),
        ([Walk(), ts.Composite(action=ts.Binary(1), actions=ts.Binary(1))], "two names"),
        ([Walk(), ts.Composite(infos=Joint(a=ts.Binary(1)))], "rules that a Joint has across"),
        ([Walk(), None, 0], "from 1 up"),
    ],
)
def test_a_mistaken_call_raises(arguments, message):
    with pytest.raises((TypeError, ts.SpecError), match=message):
        ts.check_env(*arguments)


MODES = [{"autoreset_mode": mode} for mode in getattr(gym.vector, "AutoresetMode", ())] or [{}]


@pytest.mark.parametrize("options", MODES, ids=str)
@pytest.mark.parametrize("kind", [Walk, Asked])
def test_a_vector_environment_in_each_mode_of_resetting(kind, options):
    def check(value, at, spec=None):
        env = gym.vector.SyncVectorEnv([kind, partial(kind, value, at), kind], **options)
        return ts.check_env(env, spec, 25)

    assert check(0.0, 7) == ts.Report(rows=25)
    assert_first(check(5.0, 7), ("observations",), 0, (7, 1, 1), 5.0, "is above 1.0")
    assert [found.value for found in check(5.0, 10).violations] == [5.0]  # a final observation
    for shape in ((2,), (3, 2)):
        narrow = ts.Composite(observations=ts.Bounded(0, 0.25, shape))
        assert_first(check(0.5, 7, narrow), ("observations",), 0, (7, 1, 1), 0.5, "is above 0.25")


def test_an_asynchronous_vector_environment():
    env = gym.vector.AsyncVectorEnv([Walk, partial(Walk, 5.0, 7)], context="fork")
    try:
        report = ts.check_env(env, steps=15)
    finally:
        env.close()
    assert_first(report, ("observations",), 0, (7, 1, 1), 5.0, "is above 1.0")


# PettingZoo


class Pair(pettingzoo.ParallelEnv):
    """Two walks side by side, of which the first ends halfway."""

    metadata = {"name": "pair"}  # noqa: RUF012
    possible_agents = ("short", "long")
    render_mode = None

    def __init__(self, value=0.0):
        self.walks = {"short": Walk(), "long": Walk(value, 17)}

    def observation_space(self, agent):
        return Walk.observation_space

    def action_space(self, agent):
        return Walk.action_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        results = [self.walks[agent].reset(seed=seed) for agent in self.agents]
        return tuple(dict(zip(self.agents, part)) for part in zip(*results))  # noqa: B905

    def step(self, actions):
        assert list(actions) == self.agents
        results = [self.walks[agent].step(action) for agent, action in actions.items()]
        parts = [dict(zip(actions, part)) for part in zip(*results)]  # noqa: B905
        if "short" in actions:
            parts[2]["short"] = self.walks["short"].clock == 5
        self.agents = [agent for agent in actions if not (parts[2][agent] or parts[3][agent])]
        return tuple(parts)


@pytest.mark.parametrize("make", [tictactoe_v3.env, connect_four_v3.env, rps_v2.parallel_env])
def test_a_sound_game_is_ok_and_no_move_is_illegal(make, caplog):
    env = make()
    assert ts.check_env(env, ts.from_pettingzoo(env), 60) == ts.Report(rows=60)
    assert "Illegal move" not in caplog.text


@faults
def test_a_fault_of_one_agent(value, reason):
    key = ("observations", "long")
    assert_first(ts.check_env(Pair(value), steps=30), key, 1, (7, 1), value, reason)
    # Agent by agent, both move in the first five rounds.
    assert_first(
        ts.check_env(parallel_to_aec(Pair(value)), steps=40), key, 1, (12, 1), value, reason
    )


def test_a_spec_is_for_all_agents_or_by_agent():
    spec = ts.Composite(reward=ts.Bounded(1, 2, ()), action={"nobody": ts.Binary(1)})
    keys = {found.key for found in ts.check_env(Pair(), spec, 5).violations}
    assert keys == {("rewards", "short"), ("rewards", "long"), ("actions", "nobody")}


def test_an_agent_without_an_observation():
    class Blind(Pair):
        def step(self, actions):
            observations, *rest = super().step(actions)
            return {"short": observations["short"]}, *rest

    assert lines(ts.check_env(Blind(), steps=3)) == [
        "Blind, episode 0, step 1: observations.long is missing"
    ]


# TorchRL


class Rover(envs.EnvBase):
    """A Walk, with its entries in a group."""

    def __init__(self, value=0.0, at=27, bound=1.0, **extra):
        super().__init__()
        self.walk, self.extra = Walk(value, at), extra
        self.observation_spec = rl.Composite(
            arm=rl.Composite(pos=rl.Bounded(-bound, bound, (2,))),
            action_mask=rl.Binary(5, dtype=torch.bool),
        )
        self.action_spec = rl.Categorical(5)

    def _seen(self, observation, info):
        mask = torch.tensor(info["action_mask"]).bool()
        return TensorDict(arm={"pos": torch.tensor(observation)}, action_mask=mask)

    def _reset(self, data):
        return self._seen(*self.walk.reset())

    def _step(self, data):
        observation, _, _, done, info = self.walk.step(int(data["action"]))
        outcome = {"reward": torch.zeros(1), "done": torch.tensor([done])} | self.extra
        return self._seen(observation, info).update(outcome)

    def _set_seed(self, seed):
        self.walk.reset(seed=seed)


@pytest.mark.parametrize(
    "make",
    [
        lambda: envs.GymEnv("CartPole-v1"),
        lambda: envs.TransformedEnv(envs.GymEnv("Pendulum-v1"), envs.StepCounter(7)),
        lambda: envs.SerialEnv(2, lambda: envs.GymEnv("CartPole-v1")),
        lambda: envs.TicTacToeEnv(),
        lambda: envs.PettingZooWrapper(tictactoe_v3.env(), use_mask=True, group_map=None),
        lambda: envs.TransformedEnv(Rover(), envs.ActionMask()),
        lambda: envs.SerialEnv(3, lambda: envs.TransformedEnv(Rover(), envs.ActionMask())),
    ],
)
def test_a_sound_torchrl_environment_is_ok(make, caplog):
    assert ts.check_env(make(), steps=30) == ts.Report(rows=30)
    assert "Illegal move" not in caplog.text


@faults
def test_a_fault_in_a_torchrl_environment(value, reason):
    assert_first(ts.check_env(Rover(value), steps=30), ("arm", "pos"), 2, (7, 1), value, reason)
    batch = envs.SerialEnv(2, [Rover, partial(Rover, value)])
    assert_first(ts.check_env(batch, steps=30), ("arm", "pos"), 0, (27, 1, 1), value, reason)


def test_a_parallel_env_whose_specs_have_frozen_unlike_masks():
    def make(seed, value):
        env = envs.TransformedEnv(Rover(value), envs.ActionMask())
        env.action_spec.update_mask(torch.arange(5) == seed)
        return env

    makers = [partial(make, 0, 0.0), partial(make, 1, 5.0)]
    env = envs.ParallelEnv(2, makers, mp_start_method="fork")
    try:
        report = ts.check_env(env, steps=30)
    finally:
        env.close()
    assert_first(report, ("arm", "pos"), 0, (27, 1, 1), 5.0, "is above 1.0")


def test_members_of_a_batch_with_bounds_of_their_own():
    batch = envs.SerialEnv(2, [partial(Rover, 5.0, 3, 9.0), partial(Rover, 5.0, 4, 2.0)])
    (found,) = ts.check_env(batch, steps=9).violations
    assert (found.row, found.value, found.reason) == (4, 5.0, "is above 2.0")


def test_a_torchrl_environment_has_its_own_keys_and_dtypes():
    env = Rover(reward=torch.full((1,), math.nan), debug=torch.zeros(1))
    spec = ts.Composite(action=ts.Categorical(1), goal=ts.Binary(1))
    keys = {found.key for found in ts.check_env(env, spec, 9).violations}
    assert keys == {("reward",), ("action",), ("goal",)}
    assert "debug is not in the spec" in str(ts.check_env(env, steps=1, strict=True))
    env = Rover(reward=torch.zeros(1, dtype=torch.float64))
    env.reward_spec = rl.Unbounded(1)
    assert "reward has dtype float64, not float32" in str(ts.check_env(env, steps=1))
