"""Real environments run on sampled actions, with every observation checked."""

import gymnasium as gym
import numpy as np
import pytest

import tensorspecs as ts

STEPS = 1000
NAMES = ["CartPole", "Pendulum", "Blackjack", "FrozenLake", "Taxi"]


def newest(name):
    versions = [env for env in gym.registry.values() if (env.namespace, env.name) == (None, name)]
    return max(versions, key=lambda env: env.version)


def assert_observed(spec, observation, batch_dims=0):
    encoded = spec.encode(observation, batch_dims=batch_dims)
    spec.assert_is_in(encoded)
    np.testing.assert_equal(spec.to_numpy(encoded), observation)


@pytest.mark.parametrize("name", NAMES)
def test_one_environment(name):
    env = gym.make(newest(name))
    observations, actions = map(ts.from_gymnasium, (env.observation_space, env.action_space))
    observation, info = env.reset(seed=0)
    episodes = 0
    for _ in range(STEPS):
        assert_observed(observations, observation)
        mask = info["action_mask"] if name == "Taxi" else None
        action = actions.to_numpy(actions.rand(mask=mask))
        assert env.action_space.contains(action)
        assert mask is None or mask[action]
        observation, _, terminated, truncated, info = env.step(action)
        if terminated or truncated:
            assert_observed(observations, observation)
            observation, info = env.reset()
            episodes += 1
    assert episodes >= 4


@pytest.mark.parametrize(
    ("name", "mode"), [*((name, "sync") for name in NAMES), ("CartPole", "vector_entry_point")]
)
def test_a_vector_of_environments(name, mode):
    envs = gym.make_vec(newest(name), 3, mode)
    observations = ts.from_gymnasium(envs.single_observation_space)
    actions = ts.from_gymnasium(envs.single_action_space)
    observation, info = envs.reset(seed=0)
    assert_observed(ts.from_gymnasium(envs.observation_space), observation)
    for _ in range(STEPS):
        mask = info["action_mask"] if name == "Taxi" else None
        action = actions.to_numpy(actions.rand(3, mask=mask))
        assert envs.action_space.contains(action)
        assert mask is None or mask[range(3), action].all()
        observation, _, _, _, info = envs.step(action)
        assert_observed(observations, observation, batch_dims=1)


def test_actions_that_start_at_ten_arrive_as_such():
    received = set()

    def from_ten(action):
        received.add(int(action))
        return action - 10

    space = gym.spaces.Discrete(3, start=10)
    env = gym.wrappers.TransformAction(gym.make(newest("MountainCar")), from_ten, space)
    spec = ts.from_gymnasium(env.action_space)
    env.reset(seed=0)
    for _ in range(50):
        env.step(spec.to_numpy(spec.rand()))
    assert received == {10, 11, 12}
