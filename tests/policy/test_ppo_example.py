"""A short run of examples/ppo.py. The full runs are in docs/policies.md."""

import ast
import inspect
import sys
from importlib import import_module
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

sys.path.append(str(Path(__file__).parents[2] / "examples"))
auction, hunt, ppo, tictactoe = map(import_module, ["auction", "hunt", "ppo", "tictactoe"])


@pytest.fixture(autouse=True)
def _short_updates(monkeypatch):
    monkeypatch.setattr(ppo, "HORIZON", 32)
    monkeypatch.setattr(ppo, "MINIBATCH", 256)


def train(name, steps, seed):
    return list(ppo.train(name, steps, seed))[-1]


def register(monkeypatch, make_env):
    registered = gym.envs.registration.EnvSpec("Test-v0", make_env, disable_env_checker=True)
    monkeypatch.setitem(gym.registry, "Test-v0", registered)
    return "Test-v0"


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


@pytest.mark.parametrize(
    "name", ["CartPole-v1", "Pendulum-v1", "tictactoe:TicTacToe-v0", "doorkey:DoorKey-v0"]
)
def test_one_update_runs_and_is_evaluated(name, capsys):
    ppo.run(name, steps=1, episodes=2)
    assert "in 2 new episodes" in capsys.readouterr().out


def test_evaluation_ends_without_a_time_limit_and_the_agent_is_saved(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(ppo, "LONGEST_EPISODE", 5)  # the goal is 13 steps away
    ppo.run("CliffWalking", steps=1, episodes=2, save=tmp_path / "agent.pt")
    assert "2 episodes were cut" in capsys.readouterr().out
    ppo.Agent(ppo.make("CliffWalking", 1)).load_state_dict(torch.load(tmp_path / "agent.pt"))


def test_the_model_and_its_conversions_take_twelve_statements():
    (agent,) = ast.parse(inspect.getsource(ppo.Agent)).body
    statements = [node for method in agent.body for node in method.body]
    docstrings = [method for method in agent.body if ast.get_docstring(method)]
    assert len(statements) - len(docstrings) <= 12


def test_the_same_agent_learns_on_nested_spaces(monkeypatch):
    name = register(monkeypatch, Workshop)
    agent, _ = train(name, steps=1, seed=0)
    assert ppo.evaluate(agent, name, 2).tolist() == [1, 1]


def test_it_learns_to_point_and_keeps_the_scale_of_returns_with_its_weights():
    """Pointing at padding would raise. Random play earns 2.5."""
    agent, _ = train("Hunt-v0", steps=6144, seed=0)
    assert ppo.evaluate(agent, "Hunt-v0", 50).mean() > 4.5
    restored = ppo.Agent(ppo.make("Hunt-v0", 1))
    restored.load_state_dict(agent.state_dict())
    assert restored.returns(torch.tensor(1.0)) == agent.returns(torch.tensor(1.0)) != 1


class Throw(gym.Env):
    """Wait for a small reward, or throw as near as can be to 1.5 metres."""

    observation_space = spaces.Discrete(1)

    def __init__(self, metre):
        self.metre = metre
        self.action_space = spaces.OneOf([spaces.Discrete(2), spaces.Box(0, 2 * metre, (1,))])

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        branch, value = action
        return 0, 1 - abs(value[0] / self.metre - 1.5) if branch else 0.5, True, False, {}


def test_what_it_learns_does_not_depend_on_the_unit_of_an_action(monkeypatch):
    monkeypatch.setattr(ppo, "ENTROPY", 0.1)
    monkeypatch.setattr(ppo, "EPOCHS", 2)
    weights = []
    for metre in (1, 1000):
        name = register(monkeypatch, lambda metre=metre: Throw(metre))
        weights.append(dict(train(name, steps=1, seed=0)[0].named_parameters()))
    torch.testing.assert_close(*weights, rtol=0, atol=1e-4)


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
    name = register(monkeypatch, Doors)
    agent, returns = train(name, steps=1, seed=0)
    assert np.mean(returns) == pytest.approx(1 / 3, abs=0.15)
    assert ppo.evaluate(agent, name, 4).tolist() == [1] * 4


def test_tic_tac_toe_refuses_an_illegal_move():
    game = tictactoe.TicTacToe()
    game.reset(seed=0)
    square = np.flatnonzero(game.board == 0)[0]
    game.step(square)
    with pytest.raises(ValueError, match="illegal move"):
        game.step(square)


def test_the_agent_beats_random_legal_play_at_the_auction():
    """Any illegal action, in training or after it, would raise."""
    torch.manual_seed(0)
    random = auction.play_randomly(200).mean()
    agents = ppo.Agent(ppo.make("Auction-v0", 1)), train("Auction-v0", 4096, seed=0)[0]
    untrained, trained = [ppo.evaluate(agent, "Auction-v0", 200).mean() for agent in agents]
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
    game = auction.Auction()
    game.reset(seed=0)
    game.cash[:], game.reach[:] = 3, False
    game.reach[0, 1] = True
    with pytest.raises(ValueError, match=message):
        game.step({"unit": unit, "target": target, "bid": np.float32([bid])})
    game.step({"unit": 0, "target": 1, "bid": np.float32([3])})
    assert game.cash == 0
