"""Programs that must give the same results with the switch and without it.

    python switch_program.py FOLDER NAME [NAME_TO_READ ...]

It writes what it computes to NAME.results and a checkpoint to NAME.pt, and opens the checkpoints
of earlier runs. It knows nothing of tensorspecs.
"""

import pickle
import sys
import warnings
from importlib.metadata import version
from pathlib import Path

import gymnasium
import numpy as np
import torch
import torchrl.data as rl
from gymnasium import spaces
from pettingzoo import ParallelEnv
from tensordict import TensorDict
from torchrl.envs import (
    GymWrapper,
    PendulumEnv,
    PettingZooWrapper,
    StepCounter,
    TransformedEnv,
    check_env_specs,
)
from torchrl.modules import Actor, AdditiveGaussianModule, SafeModule

sys.path.append(str(Path(__file__).parents[1] / "files"))
import torchrl_samples

GREYS = spaces.Box(0, 255, (2,), np.uint8), np.array([76.9, 200.0])
BOARD = spaces.Box(0, 9, (6,)), np.arange(6, dtype=np.float32).reshape(2, 3)[::-1]
CLEAN = spaces.Box(0, 1, (1,)), np.zeros(1, np.float32)
TWO = spaces.Discrete(2)

#: The observation space, the observation, the reward and the action space.
ENVS = {
    "clean": (*CLEAN, 1.0, TWO),
    "greys": (*GREYS, 0.0, spaces.MultiDiscrete([2, 3])),
    "board": (*BOARD, 0.0, spaces.MultiBinary(2)),
    "reward": (*CLEAN, 1e300, spaces.Box(-1, 1, ())),
    "fraction": (spaces.Discrete(3), 1.5, 0.0, spaces.Tuple([TWO, TWO])),
    "nested": (
        spaces.Dict(eye=GREYS[0], deep=spaces.Dict(board=BOARD[0], fine=CLEAN[0])),
        {"eye": GREYS[1], "deep": {"board": BOARD[1], "fine": CLEAN[1]}},
        0.0,
        spaces.Dict(fire=TWO, aim=spaces.Box(-1, 1)),
    ),
    "pair": (spaces.Tuple([GREYS[0]] * 2), (GREYS[1], GREYS[1]), 0.0, TWO),
    "tensor": (CLEAN[0], torch.tensor([0.1], dtype=torch.float64), 0.0, TWO),
}


class Sloppy(gymnasium.Env):
    def __init__(self, space, observation, reward, actions):
        self.observation_space, self.action_space = space, actions
        self.observation, self.reward = pickle.dumps(observation), reward

    def reset(self, seed=None, options=None):
        return pickle.loads(self.observation), {}

    def step(self, action):
        self.action = action
        return self.reset()[0], self.reward, False, False, {}


class SloppyTeam(ParallelEnv):
    possible_agents = agents = ["ann", "bob"]  # noqa: RUF012

    def observation_space(self, agent):
        return GREYS[0]

    def action_space(self, agent):
        return TWO

    def reset(self, seed=None, options=None):
        return dict.fromkeys(self.agents, GREYS[1]), {agent: {} for agent in self.agents}

    def step(self, action):
        self.action = action
        observations, infos = self.reset()
        return observations, *[dict.fromkeys(self.agents, x) for x in (0.0, False, False)], infos


def described(x):
    """Plain data that is equal only if types, dtypes, shapes and values are."""
    if isinstance(x, dict | TensorDict):
        return {key: described(value) for key, value in x.items()}
    if hasattr(x, "tolist"):
        return type(x).__name__, str(x.dtype), tuple(x.shape), repr(x.tolist())
    return repr(x)


def play(wrap, inner):
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        env = wrap(inner)
        steps = env.rollout(3, lambda tensordict: tensordict.update(env.full_action_spec.zero()))
    ours = [str(warning.message) for warning in said if "fit its spec" in str(warning.message)]
    return {"steps": described(steps), "action": described(inner.action)}, ours


def rollouts():
    played = {name: play(GymWrapper, Sloppy(*parts)) for name, parts in ENVS.items()}
    for name in ("fraction", "nested"):
        played[f"{name} as numbers"] = play(
            lambda env: GymWrapper(env, categorical_action_encoding=True), Sloppy(*ENVS[name])
        )
    played["team"] = play(PettingZooWrapper, SloppyTeam())
    return played


def projections():
    specs = {
        "box": rl.Bounded(torch.tensor([-1.0, 0, 0]), 1),
        "integers": rl.Bounded(0, 3, (3,), dtype=torch.int64),
        "unbounded": rl.Unbounded(3),
        "category": rl.Categorical(3, (3,)),
        "bytes": rl.Bounded(0, 3, (3,), dtype=torch.uint8),
        "beyond float16": rl.Bounded(0, 100_000, (3,), dtype=torch.int64),
        "one category": rl.Categorical(3, (1,)),
    }
    results = {}
    for name, spec in specs.items():
        module = SafeModule(torch.nn.Identity(), ["x"], ["action"], spec=spec, safe=True)
        for dtype in (torch.float16, torch.float32, torch.float64, torch.int32):
            values = [0.3, 7, torch.nan] if dtype.is_floating_point else [-4, 1, 7]
            out = module(TensorDict(x=torch.tensor(values, dtype=torch.float64).to(dtype)))
            results[name, str(dtype)] = described(out["action"])
    for name, spec, x in [
        ("no last dim", rl.Unbounded(1), torch.tensor([1.7, -1.7])),
        ("cast", rl.Unbounded(2, dtype=torch.int64), torch.tensor([1.7, -1.7])),
        ("unknown n", rl.Categorical(-1), torch.tensor([0, 7])),
    ]:
        module = SafeModule(torch.nn.Identity(), ["x"], ["action"], spec=spec, safe=True)
        results[name] = described(module(TensorDict(x=x))["action"])
    noisy = AdditiveGaussianModule(specs["box"])(TensorDict(action=torch.full((3,), torch.nan)))
    results["noise"] = described(noisy["action"])
    actor = Actor(torch.nn.Identity(), spec=specs["box"], safe=True)
    compiled = torch.compile(actor, backend="eager")
    out = compiled(TensorDict(observation=torch.tensor([torch.nan, -1, 5])))
    results["compiled"] = described(out["action"])
    chooser = Actor(torch.nn.Identity(), spec=specs["category"], safe=True)
    out = torch.compile(chooser, backend="eager")(TensorDict(observation=torch.tensor([1, -1, 5])))
    results["compiled category"] = described(out["action"])
    return results


class Torque(rl.Categorical):
    def __init__(self):
        super().__init__(3)
        self.unit = "Nm"
        self.dim = 2  # a name that TorchRL's stacks use too


def checkpoint():
    specs = torchrl_samples.every_kind(rl, tuple(map(int, version("torchrl").split(".")[:2])))
    del specs["memoized"]
    actor = Actor(torch.nn.Linear(3, 1), spec=rl.Bounded(-1, 2, (1,)), safe=True)
    box = rl.Bounded(0, torch.tensor([1.0, 2.0])).space
    return {"specs": specs, "actor": actor, "env": PendulumEnv(), "own": Torque(), "box": box}


def use(loaded):
    for name, expected in checkpoint()["specs"].items():
        spec = loaded["specs"][name]
        assert (type(spec), spec) == (type(expected), expected), name
        assert spec.clone().shape == expected.shape, name
        if name != "stack":  # which TorchRL cannot sample
            assert type(spec.rand()) is type(expected.rand()), name
    assert loaded["specs"]["named"].names == ["env", None]
    assert loaded["specs"]["static"].step_mdp_static
    assert loaded["specs"]["locked"]["arm"].is_locked
    assert loaded["specs"]["half_open"].encode([1.0, 2.0]).tolist() == [1, 2]
    assert loaded["specs"]["one_hot"].mask.tolist() == [False, True, True, False, True]
    assert loaded["box"].high.tolist() == [1, 2]
    assert (type(loaded["own"]), loaded["own"].unit, loaded["own"].n) == (Torque, "Nm", 3)
    assert loaded["own"].dim == 2
    assert loaded["actor"](TensorDict(observation=torch.full((3,), 1e6)))["action"] in (-1, 2)
    check_env_specs(TransformedEnv(loaded["env"], StepCounter()))


if __name__ == "__main__":
    folder, name, *others = Path(sys.argv[1]), *sys.argv[2:]
    (folder / f"{name}.results").write_bytes(pickle.dumps((rollouts(), projections())))
    torch.save(checkpoint(), folder / f"{name}.pt")
    torch.save(torchrl_samples.build(rl), folder / f"{name}_specs.pt")
    use(pickle.loads(pickle.dumps(checkpoint())))
    for other in others:
        use(torch.load(folder / f"{other}.pt", weights_only=False))
