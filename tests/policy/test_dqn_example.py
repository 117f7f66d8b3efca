"""A short run of examples/dqn.py. The full runs are in docs/policies.md."""

import copy
import runpy
from pathlib import Path

import torch

DQN = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "dqn.py"))
GAME = "classic/connect_four"


def test_it_beats_a_random_player_without_an_illegal_move():
    agent = DQN["train"](GAME, 2400, seed=0)
    wins, _, _ = DQN["evaluate"](agent, GAME, 100)
    assert wins > 0.7  # random play wins half, give or take 0.05
    restored = DQN["Agent"](DQN["make"](GAME, 1))
    restored.load_state_dict(agent.state_dict())
    assert restored.scale(torch.tensor(1.0)) == agent.scale(torch.tensor(1.0)) != 1


def test_a_forbidden_move_enters_neither_exploration_nor_the_target():
    torch.manual_seed(0)
    agent = DQN["Agent"](DQN["make"](GAME, 1))
    state = agent.states.rand((64,))
    state["mask"][:, 0], state["mask"][:, 1] = False, True
    action = agent.act(state, epsilon=1)
    assert set(action.tolist()) == {1, 2, 3, 4, 5, 6}
    batch = {"state": state, "action": action, "next": state}
    batch |= {"reward": torch.zeros(64), "ended": torch.zeros(64, dtype=torch.bool)}

    def gradient(value_of_forbidden):
        model = copy.deepcopy(agent)
        model.q[-1].bias.data[0] = value_of_forbidden
        DQN["update"](model, model, torch.optim.SGD(model.parameters(), 0), batch)
        return model.q[-1].weight.grad

    assert torch.equal(gradient(100), gradient(-100))
