"""PettingZoo games run on sampled actions, under their own masks."""

import gymnasium as gym
import numpy as np
import pettingzoo
import pytest
import torch
from gymnasium import spaces

import tensorspecs as ts

STEPS = 1000


class Unlike(pettingzoo.ParallelEnv):
    """Agents that see and can do different numbers of things."""

    def __init__(self, agents=("scout", "tank")):
        self.possible_agents = list(agents)

    def action_space(self, agent):
        return spaces.Discrete(3 + 2 * self.possible_agents.index(agent))

    def observation_space(self, agent):
        n = int(self.action_space(agent).n)
        return spaces.Dict(seen=spaces.Box(1, 2, (n + 1,)), action_mask=spaces.MultiBinary(n))


@pytest.mark.parametrize("name", ["classic/tictactoe", "classic/connect_four"])
def test_a_turn_based_game_gets_only_legal_moves(name):
    env = pettingzoo.make("aec", name)
    spec = ts.from_pettingzoo(env)
    env.reset(seed=0)
    games = 0
    for _ in range(STEPS):
        agent = env.agent_selection
        observation, _, terminated, truncated, _ = env.last()
        spec["observation", agent].assert_is_in(spec["observation", agent].encode(observation))
        action = None
        if not (terminated or truncated):
            moves = spec["action", agent]
            action = moves.to_numpy(moves.rand(mask=observation["action_mask"]))
            assert observation["action_mask"][action]
        env.step(action)
        if not env.agents:
            env.reset()
            games += 1
    assert games >= 20


def test_a_parallel_game_takes_and_gives_dicts_by_agent():
    env = pettingzoo.make("parallel", "classic/rps")
    spec = ts.from_pettingzoo(env)
    observations, _ = env.reset(seed=0)
    for _ in range(STEPS):
        spec["observation"].assert_is_in(spec["observation"].encode(observations))
        if not env.agents:
            env.reset()
        observations, *_ = env.step(spec["action"].to_numpy(spec["action"].rand()))


def test_masks_by_agent_are_used_as_they_come():
    actions = ts.from_pettingzoo(Unlike())["action"]
    masks = {"scout": np.int8([0, 0, 1]), "tank": np.int8([0, 0, 0, 0, 0])}
    assert actions.to_numpy(actions.rand(mask=masks, fallback=0)) == {"scout": 2, "tank": 0}
    with pytest.raises(ts.SpecError, match="^tank: mask row allows nothing"):
        actions.rand(mask=masks)


@pytest.mark.parametrize("agents", [("scout", "tank"), (0, 1)])
def test_stacked_agents_pad_to_one_batch(agents):
    spec = ts.from_pettingzoo(Unlike(agents), stack=True)
    masks = [np.int8([0, 1, 0]), np.int8([0, 0, 0, 0, 1])]
    seen = [{"seen": np.ones(len(mask) + 1), "action_mask": mask} for mask in masks]
    step = spec.encode([{"observation": observation} for observation in seen])
    assert spec["observation"].is_in(step["observation"])
    assert spec["action"].rand(mask=masks).tolist() == [1, 4]
    dense, valid = ts.pad(spec, step)
    assert valid["observation", "seen"].sum(-1).tolist() == [4, 6]
    shared = ts.Categorical(5, (2,))
    assert shared.rand(mask=dense["observation", "action_mask"]).tolist() == [1, 4]


@pytest.mark.parametrize("stack", [False, True])
def test_agents_and_device_can_be_chosen(stack):
    spec = ts.from_pettingzoo(Unlike(), "cuda:7", agents=["tank"], stack=stack)
    action = spec[0]["action"] if stack else spec["action", "tank"]
    assert action == ts.Categorical(5, device=torch.device("cuda:7"))


def test_errors_say_what_to_do():
    class Custom(Unlike):
        def observation_space(self, agent):
            return spaces.Space()

    with pytest.raises(TypeError, match=r"^observation\.scout: a Space has no spec"):
        ts.from_pettingzoo(Custom())
    with pytest.raises(TypeError, match="stack=True"):
        ts.from_pettingzoo(Unlike((0, 1)))
    with pytest.raises(TypeError, match="use from_gymnasium"):
        ts.from_pettingzoo(gym.make("CartPole-v1"))
    with pytest.raises(KeyError, match="no agent 'p'; agents= takes a list"):
        ts.from_pettingzoo(pettingzoo.make("aec", "classic/tictactoe"), agents="player_1")
    with pytest.raises(ValueError, match="agents="):
        ts.from_pettingzoo(Unlike(()))


def test_max_len_reaches_each_agents_sequences():
    env = pettingzoo.make("aec", "butterfly/knights_archers_zombies", obs_method="vector-sequence")
    assert ts.from_pettingzoo(env, max_len=30)["observation", "archer_0"].max_len == 30
