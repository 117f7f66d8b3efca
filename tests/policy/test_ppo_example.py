"""A short run of examples/ppo.py. The full runs are in docs/policies.md."""

import runpy
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

EXAMPLES = Path(__file__).parents[2] / "examples"
PPO = runpy.run_path(str(EXAMPLES / "ppo.py"))
AUCTION = runpy.run_path(str(EXAMPLES / "auction.py"))


class Workshop(gym.Env):
    """Nested spaces of many kinds, and a reward for one part of the action."""

    observation_space = spaces.Dict(
        level=spaces.Box(0, 9, (2,)),
        stock=spaces.Box(0, 999, (1,), np.int64),
        tool=spaces.Discrete(3),
        view=spaces.Box(0, 255, (2, 2, 3), np.uint8),
    )
    action_space = spaces.Dict(
        force=spaces.Box(0, np.inf, (1,)),
        grip=spaces.Tuple([spaces.MultiBinary(2), spaces.Box(1, 4, (1,), np.int64)]),
        tool=spaces.Discrete(3, start=1),
    )

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(0)
        self.seen = self.observation_space.sample()
        return self.seen, {}

    def step(self, action):
        assert action in self.action_space
        return self.seen, float(action["tool"] == 2), True, False, {}


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1", "TicTacToe"])
def test_one_update_runs_and_is_evaluated(name, capsys):
    PPO["run"](name, steps=1, episodes=4)
    assert "of 4 new episodes" in capsys.readouterr().out


def test_the_same_agent_learns_on_nested_spaces(monkeypatch):
    monkeypatch.setitem(
        gym.registry,
        "Workshop-v0",
        gym.envs.registration.EnvSpec("Workshop-v0", Workshop, disable_env_checker=True),
    )
    agent, _ = PPO["train"]("Workshop-v0", steps=1, seed=0)
    assert PPO["evaluate"](agent, "Workshop-v0", 2).tolist() == [1, 1]


class Doors(gym.Env):
    """The first step has no mask, and rewards door 2. Any later one forbids that door."""

    observation_space, action_space = spaces.Discrete(2), spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.is_first = True
        return 0, {}

    def step(self, action):
        assert self.is_first or action != 2
        self.is_first, is_over = False, self.np_random.random() < 0.5
        return 1, float(action == 2), is_over, False, {"action_mask": np.int8([1, 1, 0])}


def test_all_is_allowed_after_a_reset_that_gives_no_mask(monkeypatch):
    registered = gym.envs.registration.EnvSpec("Doors-v0", Doors, disable_env_checker=True)
    monkeypatch.setitem(gym.registry, "Doors-v0", registered)
    agent, curve = PPO["train"]("Doors-v0", steps=1, seed=0)
    assert list(curve.values()) == [pytest.approx(1 / 3, abs=0.15)]
    assert PPO["evaluate"](agent, "Doors-v0", 4).tolist() == [1] * 4


def test_tic_tac_toe_refuses_an_illegal_move():
    game = PPO["TicTacToe"]()
    game.reset(seed=0)
    square = np.flatnonzero(game.board == 0)[0]
    game.step(square)
    with pytest.raises(ValueError, match="illegal move"):
        game.step(square)


def test_the_agent_beats_random_legal_play_at_the_auction():
    """Any illegal action, in training or after it, would raise."""
    torch.manual_seed(0)
    random = AUCTION["play_randomly"](200).mean()
    agents = [PPO["train"]("Auction-v0", steps, seed=0)[0] for steps in (0, 8192)]
    untrained, trained = [PPO["evaluate"](agent, "Auction-v0", 200).mean() for agent in agents]
    assert trained > max(random, untrained) + 0.4


@pytest.mark.parametrize(
    ("unit", "target", "bid", "message"),
    [
        (0, 0, 1, "cannot reach"),
        (1, 1, 1, "cannot reach"),
        (0, 1, 3.001, "in hand"),
        (0, 1, -0.001, "in hand"),
        (0, 1, np.nan, "in hand"),
    ],
)
def test_the_auction_refuses_an_illegal_action(unit, target, bid, message):
    auction = AUCTION["Auction"]()
    auction.reset(seed=0)
    auction.cash[:], auction.reach[:] = 3, False
    auction.reach[0, 1] = True
    with pytest.raises(ValueError, match=message):
        auction.step({"unit": unit, "target": target, "bid": np.float32([bid])})
    auction.step({"unit": 0, "target": 1, "bid": np.float32([3])})
    assert auction.cash == 0
