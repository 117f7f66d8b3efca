"""Seeded programs for TorchRL, which know nothing of tensorspecs and must not notice the switch.

    python programs_script.py FOLDER

writes their results and a checkpoint there. With SWITCH_PROGRAMS=all it runs all of them, and
otherwise a part of each large family.
"""

import copy
import io
import os
import pickle
import sys
import warnings
import zlib
from functools import partial
from importlib.metadata import version
from itertools import product
from pathlib import Path

import gymnasium
import numpy as np
import pettingzoo
import torch
import torchrl.data as rl
from gymnasium import spaces
from tensordict import NonTensorData, TensorDict, TensorDictBase
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torchrl import envs, modules, objectives
from torchrl.collectors import Collector

sys.path.append(str(Path(__file__).parents[1] / "files"))
import torchrl_samples

RELEASE = tuple(map(int, version("torchrl").split(".")[:2]))
PROGRAMS = {}


def program(*tables, one_in=1):
    """Register a program once for each choice of an item from every table."""

    def register(function):
        for items in product(*[table.items() for table in tables]):
            name = "/".join([function.__name__, *[key for key, _ in items]])
            if (
                os.environ.get("SWITCH_PROGRAMS") == "all"
                or zlib.crc32(name.encode()) % one_in == 0
            ):
                PROGRAMS[name] = partial(function, *[value for _, value in items])
        return function

    return register


def run(name):
    """The result with the next random number, which shows how many were taken; or the error."""
    torch.manual_seed(zlib.crc32(name.encode()))
    try:
        with warnings.catch_warnings(action="ignore"):
            return described(PROGRAMS[name]()), torch.rand(()).item()
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def described(x):
    """Plain data that is equal only if types, dtypes, shapes and values are."""
    if isinstance(x, rl.Composite):
        return tuple(x.shape), {key: described(spec) for key, spec in x.items()}
    if isinstance(x, rl.TensorSpec):
        bounds = [x.space.low, x.space.high] if isinstance(x, rl.Bounded) else None
        kind = type(x).__name__.removesuffix("Continuous").removesuffix("Discrete")
        return kind, tuple(x.shape), str(x.dtype), described(bounds)
    if isinstance(x, NonTensorData):
        return x.data
    if isinstance(x, dict | TensorDictBase):
        return {key: described(value) for key, value in x.items()}
    if isinstance(x, list | tuple):
        return [described(item) for item in x]
    if hasattr(x, "dtype"):
        return type(x).__name__, str(x.dtype), tuple(x.shape), repr(x.tolist())
    return repr(x)


def flags(text):
    return torch.tensor([character == "1" for character in text])


# Specs by themselves

BOXES = {
    "box": lambda: rl.Bounded(-0.3, 0.7, (3, 4, 2)),
    "uneven box": lambda: rl.Bounded(-torch.arange(6.0).view(3, 1, 2), 2.5),
    "double box": lambda: rl.Bounded(-1, 2, (3, 2), dtype=torch.float64),
    "half box": lambda: rl.Bounded(-1, 2.1, (2,), dtype=torch.float16),
    "bfloat box": lambda: rl.Bounded(-1, 2.1, (2,), dtype=torch.bfloat16),
    "one number": lambda: rl.Bounded(0, 1, (1,)),
    "pixels": lambda: rl.Bounded(0, 255, (4, 4, 3), dtype=torch.uint8),
    "counts": lambda: rl.Bounded(-3, 100_000, (2,), dtype=torch.int64),
    "unbounded": lambda: rl.Unbounded((3, 4, 2)),
    "whole numbers": lambda: rl.Unbounded((2,), dtype=torch.int32),
}
ACTIONS = {
    "category": lambda **mask: rl.Categorical(5, **mask),
    "one-hot": lambda **mask: rl.OneHot(5, **mask),
    "groups": lambda **mask: rl.MultiCategorical([3, 2], **mask),
    "one-hots": lambda **mask: rl.MultiOneHot([3, 2], **mask),
}
MASKED = {f"masked {name}": partial(make, mask=flags("10111")) for name, make in ACTIONS.items()}
OTHERS = {
    "categories": lambda: rl.Categorical(3, (3, 2)),
    "rows of one-hots": lambda: rl.OneHot(4, (3, 2, 4)),
    "rows of groups": lambda: rl.MultiCategorical([3, 4], (3, 2)),
    "one group": lambda: rl.MultiCategorical(3),
    "bits": lambda: rl.Binary(3),
    "rows of bits": lambda: rl.Binary(2, (3, 1, 2), dtype=torch.bool),
}
LEAVES = BOXES | ACTIONS | OTHERS
KINDS = LEAVES | MASKED
KINDS |= {
    "all of int64": lambda: rl.Bounded(-(2**63), 2**63 - 1, (2,), dtype=torch.int64),
    "tree": lambda: rl.Composite({name: make() for name, make in (LEAVES | MASKED).items()}),
    "agents": lambda: torch.stack([rl.Composite(a=rl.Bounded(0, n, (2,))) for n in (1, 2)]),
    "choice": lambda: rl.Choice([rl.Bounded(0, 1, (2,)), rl.Bounded(4, 5, (2,))]),
}
DTYPES = {str(dtype): dtype for dtype in (torch.float16, torch.float64, torch.int64, torch.bool)}


@program(KINDS)
def samples(make):
    spec = make()
    drawn = [spec.rand(), spec.rand((2, 3)), spec.sample()]
    return drawn, spec.zero(), [bool(spec.is_in(x)) for x in drawn]


@program(KINDS)
def to_an_env_and_back(make):
    spec = make()
    array = spec.to_numpy(spec.rand())
    return array, spec.encode(array)


@program(LEAVES | MASKED, DTYPES)
def safe_module(make, dtype):
    spec = make()
    module = modules.SafeModule(torch.nn.Identity(), ["x"], ["action"], spec=spec, safe=True)
    x = torch.rand(4, *spec.shape) * 4.4
    if isinstance(spec, rl.OneHot) and not dtype.is_floating_point:
        x = type(spec)(getattr(spec, "nvec", spec.shape[-1]), spec.shape).rand((4,))
    elif isinstance(spec, rl.Categorical) and spec.mask is not None:
        x = x % 2
    return bool(spec.is_in(x.to(dtype))), module(TensorDict(x=x.to(dtype)))["action"]


@program(BOXES | {"category": ACTIONS["category"]})
def nan_stays(make):
    spec = make().to(torch.float32)
    return spec.project(torch.full(spec.shape, torch.nan))


SHAPE_OPERATIONS = {
    "expand": lambda spec: spec.expand(2, *spec.shape),
    "index": lambda spec: spec[0],
    "squeeze": lambda spec: spec.squeeze(),
    "unsqueeze": lambda spec: spec.unsqueeze(0),
    "unsqueeze last": lambda spec: spec.unsqueeze(-1),
    "stack": lambda spec: torch.stack([spec, spec.clone()]),
    "stack last": lambda spec: torch.stack([spec, spec.clone()], -1),
    "to float": lambda spec: spec.to(torch.float32),
    "to int": lambda spec: spec.to(torch.int32),
    "pickle": lambda spec: pickle.loads(pickle.dumps(spec)),
}


@program(LEAVES, SHAPE_OPERATIONS, one_in=2)
def derived(make, operation):
    spec = operation(make())
    return spec, spec.rand()


def assigned(spec, **values):
    for name, value in values.items():
        setattr(spec.space if name in ("low", "high") else spec, name, value)
    return spec


def provisional():
    spec = rl.Categorical(-1)
    spec.set_provisional_n(3)
    return spec


PAIR = torch.tensor([0.5, 2.5])
CALLS = {
    "broadcast": lambda: bool(rl.Bounded(0, 1, (1,)).is_in(torch.rand(5))),
    "broadcast categories": lambda: bool(rl.Categorical(3, (1,)).is_in(torch.arange(3))),
    "scalar for a vector": lambda: rl.Bounded(0, 1, (1,)).project(torch.tensor(0.5)),
    "broadcast outside": lambda: bool(rl.Categorical(2, (1, 2)).is_in(torch.eye(2).long() * 2)),
    "unlike leading dims": lambda: rl.Composite(a=rl.Unbounded(2), b=rl.Unbounded(2)).is_in(
        TensorDict(a=torch.ones(3, 2), b=torch.ones(2))
    ),
    "data_cls": lambda: rl.Composite(a=rl.Unbounded(2), data_cls=TensorDict).is_in({"a": PAIR}),
    "encode a tensor": lambda: rl.Unbounded(2).encode(PAIR.double()),
    "encode a board": lambda: rl.Unbounded(4).encode(np.eye(2)),
    "encode fractions": lambda: rl.Categorical(3, (2,)).encode([0.5, 2.5]),
    "encode a part": lambda: rl.Composite(a=rl.Binary(1), b=rl.Binary(1)).encode({"a": [1]}),
    "encode text": lambda: rl.NonTensor(()).encode("text"),
    "zeros for a one-hot": lambda: rl.OneHot(3).to_numpy(torch.zeros(3)),
    "project a tree": lambda: rl.Composite(a=rl.Bounded(0, 1, (2,))).project(TensorDict(a=PAIR)),
    "close bounds": lambda: bool(rl.Bounded(0, 0.3, (1,)) == rl.Bounded(0, 0.3000001, (1,))),
    "other bounds": lambda: bool(rl.Bounded(0, 0.3, (1,)) == rl.Bounded(0, 0.31, (1,))),
    "bits as categories": lambda: rl.Binary(2) == rl.Categorical(2, (2,), dtype=torch.int8),
    "full bounds": lambda: bool(
        rl.Unbounded(1, dtype=torch.uint8) == rl.Bounded(0, 255, (1,), dtype=torch.uint8)
    ),
    "fractional bounds": lambda: rl.Bounded(-PAIR, PAIR, dtype=torch.int64),
    "domain": lambda: rl.Unbounded(2, domain="discrete").zero(),
    "provisional n": lambda: (provisional().rand((4,)), provisional().project(torch.tensor(7))),
    "index": lambda: rl.Categorical(3, (1,)).index(torch.tensor([[2], [0]]), torch.rand(2, 3)),
    "index by a scalar": lambda: rl.Categorical(3).index(torch.tensor(2), torch.rand(3)),
    "index by a one-hot": lambda: rl.OneHot(3).index(flags("010"), torch.rand(2, 3)),
    "enumerate": lambda: [ACTIONS[name]().enumerate() for name in ACTIONS],
    "enumerate choices": lambda: rl.Choice([rl.Categorical(2), rl.Categorical(3)]).enumerate(),
    "hashes": lambda: rl.Unbounded(2, dtype=torch.uint64).encode(np.uint64([1, 2**64 - 1])),
    "copied box": lambda: list(copy.copy(rl.Bounded(0, PAIR).space)),
    "hints": lambda: assigned(rl.Unbounded(2), low=PAIR).space.low,
}


@program(CALLS)
def call(function):
    return function()


@program()
def a_read_changes_no_bound():
    spec = assigned(rl.Bounded(0, 9, (2,), dtype=torch.int64), low=PAIR)
    spec.is_in(torch.tensor([1, 3]))
    repr(spec)
    narrowed = assigned(rl.Bounded(0, PAIR), dtype=torch.int64)
    narrowed.clone()
    return [assigned(box, dtype=torch.float32).clone() for box in (spec, narrowed)]


@program(ACTIONS, {"given": True, "updated": False})
def writes_to_a_mask(make, is_given):
    legal = flags("11111")
    spec = make(mask=legal) if is_given else make()
    if not is_given:
        spec.update_mask(legal)
    before, clone = spec.rand((9,)), spec.clone()
    own, own_legal = copy.deepcopy((spec, legal))
    legal[:2] = own_legal[1:3] = False
    return before, spec.rand((9,)), spec.mask, clone.rand((9,)), own.rand((9,))


@program()
def writes_to_the_mask_of_a_view():
    legal, spec = flags("111"), rl.OneHot(3)
    spec.mask = legal
    derived = [spec, spec.expand(2, 3), spec.unsqueeze(0)[0], torch.stack([spec, spec.clone()])]
    legal[:2] = False
    return [view.rand((9,)) for view in derived]


@program()
def an_assigned_box():
    spec, box = rl.Bounded(0, 9, (2,)), rl.Bounded(0, PAIR).space.clone()
    spec.space = box
    box.high[0] = 2
    return spec.project(PAIR * 9)


@program()
def writes_under_inference_mode():
    spec = rl.Categorical(3)
    with torch.inference_mode():
        spec.update_mask(legal := flags("111"))
        legal[0] = False
        return spec.rand((9,))


@program()
def writes_to_a_bound():
    high = torch.ones(2)
    spec = assigned(rl.Bounded(0, 9, (2,)), high=high)
    before = spec.project(PAIR)
    high *= 2
    spec.space.low[0] = 1
    return before, spec.project(PAIR), spec.rand()


KEEP_GRADIENTS = {name: SHAPE_OPERATIONS[name] for name in ("expand", "index", "stack")}
KEEP_GRADIENTS |= {"itself": lambda spec: spec, "cast": lambda spec: spec.to(torch.float64)}


@program({"given": True, "assigned": False}, KEEP_GRADIENTS)
def learned_bounds(is_given, operation):
    high = torch.nn.Parameter(torch.ones(2))
    spec = rl.Bounded(-high, high) if is_given else assigned(rl.Bounded(-1, 9, (2,)), high=high)
    spec = operation(spec)
    (spec.project(spec.zero() + 3) + spec.rand() + spec.space.high).sum().backward()
    return high.grad


@program()
def a_moved_tree_follows_its_mask():
    tree = rl.Composite(action=rl.Categorical(5))
    moved = tree.to("cpu")
    tree["action"].update_mask(flags("00100"))
    return moved.rand()


class OrNothing(rl.Categorical):
    def _project(self, val):
        return torch.zeros_like(val)


@program()
def repair_of_a_subclass():
    return OrNothing(3).project(torch.tensor([2, 1])), OrNothing(3).project(torch.tensor([2, 7]))


# Transforms


class Noise(envs.EnvBase):
    """Its observations are samples."""

    def __init__(self, observation, action=None, batch=()):
        super().__init__(batch_size=batch)
        self.observation_spec = rl.Composite(o=observation, p=observation.clone(), shape=batch)
        self.action_spec = rl.Bounded(-1, 1, (*batch, 2)) if action is None else action
        self.reward_spec = rl.Unbounded((*batch, 1))

    def _reset(self, tensordict=None, **options):
        return self.observation_spec.rand()

    def _step(self, tensordict):
        return self._reset().update(self.full_done_spec.zero()).update(self.full_reward_spec.rand())

    def _set_seed(self, seed):
        pass


ON_O = {"in_keys": ["o"]}
OF_OBSERVATIONS = {
    "CatFrames": lambda _: envs.CatFrames(3, -1, **ON_O),
    "CatFrames in rows": lambda _: envs.CatFrames(2, -2, **ON_O),
    "CatTensors": lambda _: envs.CatTensors(["o", "p"], "both"),
    "Clip": lambda _: envs.ClipTransform(**ON_O, low=0, high=1),
    "Cast to float": lambda spec: envs.DTypeCastTransform(spec.dtype, torch.float32, **ON_O),
    "Cast to int": lambda spec: envs.DTypeCastTransform(spec.dtype, torch.int64, **ON_O),
    "DeviceCast": lambda _: envs.DeviceCastTransform("cpu"),
    "DoubleToFloat": lambda _: envs.DoubleToFloat(),
    "Exclude": lambda _: envs.ExcludeTransform("p"),
    "Flatten": lambda _: envs.FlattenObservation(-2, -1, **ON_O),
    "FrameSkip": lambda _: envs.FrameSkipTransform(2),
    "GrayScale": lambda _: envs.GrayScale(**ON_O),
    "Hash": lambda _: envs.Hash(["o"], ["h"], hash_fn=lambda x: x.sum().long()),
    "InitTracker": lambda _: envs.InitTracker(),
    "NoopReset": lambda _: envs.NoopResetEnv(2),
    "Norm": lambda _: envs.ObservationNorm(0.5, 0.3, **ON_O),
    "Permute": lambda _: envs.PermuteTransform([-1, -2], **ON_O),
    "Primer": lambda spec: envs.TensorDictPrimer(extra=spec.clone(), random=True),
    "Rename": lambda _: envs.RenameTransform(["o"], [("deep", "o")]),
    "Select": lambda _: envs.SelectTransform("o"),
    "Sign": lambda _: envs.SignTransform(**ON_O),
    "Squeeze": lambda _: envs.SqueezeTransform(-2, **ON_O),
    "Stack": lambda _: envs.Stack(["o", "p"], "both"),
    "Stack first": lambda _: envs.Stack(["o", "p"], "both", dim=0, allow_positive_dim=True),
    "StepCounter": lambda _: envs.StepCounter(2),
    "TimeMaxPool": lambda _: envs.TimeMaxPool(**ON_O, T=2),
    "ToTensorImage": lambda _: envs.ToTensorImage(**ON_O),
    "TrajCounter": lambda _: envs.TrajCounter(),
    "Unary": lambda _: envs.UnaryTransform(["o"], ["twice"], fn=lambda x: x + x),
    "Unsqueeze": lambda _: envs.UnsqueezeTransform(-1, **ON_O),
    "VecNorm": lambda _: envs.VecNormV2(**ON_O),
    "Norm, cast": lambda spec: envs.Compose(
        envs.ObservationNorm(0.5, 0.3, **ON_O),
        envs.DTypeCastTransform(spec.dtype, torch.float32, **ON_O),
    ),
    "BinarizeReward": lambda _: envs.BinarizeReward(),
    "RewardClipping": lambda _: envs.RewardClipping(-1, 1),
    "RewardScaling": lambda _: envs.RewardScaling(1, 2),
    "RewardSum": lambda _: envs.RewardSum(),
    "TargetReturn": lambda _: envs.TargetReturn(5.0),
}
ON_ACTION = {"in_keys": [], "in_keys_inv": ["action"]}
OF_ACTIONS = {
    "ActionDiscretizer": lambda _: envs.ActionDiscretizer(3),
    "ActionDiscretizer to one-hots": lambda _: envs.ActionDiscretizer(3, categorical=False),
    "ActionScaling": lambda _: envs.ActionScaling(),
    "Cast": lambda spec: envs.DTypeCastTransform(spec.dtype, torch.float32, **ON_ACTION),
    "DiscreteActionProjection": lambda _: envs.DiscreteActionProjection(5, 7),
    "FlattenAction": lambda _: envs.FlattenAction(-2, -1),
    "LastAction": lambda _: envs.LastAction(),
    "Norm": lambda _: envs.ObservationNorm(0.5, 0.3, **ON_ACTION),
    "Rename": lambda _: envs.RenameTransform([], [], ["action"], ["move"]),
    "Unsqueeze": lambda _: envs.UnsqueezeTransform(-1, **ON_ACTION),
}


def outcome(function):
    try:
        return function()
    except Exception as error:
        return type(error).__name__


def transformed(env):
    steps = env.rollout(3)
    specs, last = rl.Composite(env.observation_spec).update(env.full_reward_spec), steps[-1]
    holds = outcome(lambda: bool(specs.is_in(last["next"]) and env.full_action_spec.is_in(last)))
    saved = pickle.loads(pickle.dumps(env.specs))
    return {"steps": steps, "holds": holds, "specs": outcome(lambda: described(saved.clone()))}


@program(OF_OBSERVATIONS, LEAVES, one_in=7)
def observations(transform, make):
    return transformed(envs.TransformedEnv(Noise(make()), transform(make())))


DEEP = {"in_keys": [("deep", "o")]}
OF_NESTED_KEYS = {
    "CatFrames": lambda: envs.CatFrames(3, -1, **DEEP),
    "Norm": lambda: envs.ObservationNorm(0.5, 0.3, **DEEP),
    "Unsqueeze": lambda: envs.UnsqueezeTransform(-1, **DEEP),
}


@program(OF_NESTED_KEYS, {name: BOXES[name] for name in ("uneven box", "unbounded")})
def nested_keys(transform, make):
    steps = envs.Compose(envs.RenameTransform(["o"], [("deep", "o")]), transform())
    return transformed(envs.TransformedEnv(envs.SerialEnv(2, lambda: Noise(make())), steps))


@program(OF_ACTIONS, LEAVES, one_in=5)
def actions(transform, make):
    return transformed(envs.TransformedEnv(Noise(rl.Unbounded(1), make()), transform(make())))


# Masks, actors and exploration


class Turns(envs.EnvBase):
    """Other moves are legal on odd steps than on even ones."""

    def __init__(self, make):
        super().__init__()
        self.action_spec = make()
        self.observation_spec = rl.Composite(
            observation=rl.Unbounded(3), action_mask=rl.Binary(5, dtype=torch.bool)
        )

    def _reset(self, tensordict=None, **options):
        return TensorDict(observation=torch.ones(3), action_mask=flags("10010"))

    def _step(self, tensordict):
        seen = {
            "observation": -tensordict["observation"],
            "action_mask": ~tensordict["action_mask"],
        }
        return self.full_done_spec.zero().update(self.full_reward_spec.zero()).update(seen)

    def _set_seed(self, seed):
        pass


def turns(make):
    env = envs.TransformedEnv(Turns(make), envs.ActionMask())
    env.reset()  # as `check_env_specs` would
    return env


BATCHES = {
    "single": lambda make: make(),
    "serial": lambda make: envs.SerialEnv(2, make),
    "serial of two functions": lambda make: envs.SerialEnv(2, [make, lambda: make()]),
    "parallel": lambda make: envs.ParallelEnv(2, make, mp_start_method="fork"),
    "masked serial": lambda make: envs.TransformedEnv(envs.SerialEnv(2, make), envs.ActionMask()),
}


if os.environ.get("SWITCH_PROGRAMS") == "all":

    @program()
    def spawned_workers():
        make = partial(turns, partial(rl.Categorical, 5))
        return played(envs.ParallelEnv(2, make, mp_start_method="spawn"))


def played(env, policy=None):
    try:
        return env.rollout(8, policy)["action"], env.action_spec_unbatched.rand((8,))
    finally:
        env.close()


@program(ACTIONS, BATCHES)
def changing_masks(make, batch):
    return played(batch(partial(turns, make)))


@program(MASKED, {name: BATCHES[name] for name in ("single", "serial")})
def constant_masks(make, batch):
    return played(batch(partial(Turns, make)))


@program()
def one_constant_mask_for_unlike_workers():
    makers = [
        partial(
            Noise, rl.Unbounded(1), rl.Composite(a=rl.Unbounded(n), b=MASKED["masked category"]())
        )
        for n in (1, 2)
    ]
    return envs.SerialEnv(2, makers).full_action_spec.rand((8,))["b"]


@program()
def a_constant_mask_for_each_worker():
    makers = [partial(rl.OneHot, 5, mask=flags(legal)) for legal in ("11000", "00011")]
    return envs.SerialEnv(2, [partial(Turns, make) for make in makers]).action_spec[1].rand((8,))


@program(BATCHES, {"legal": True, "careless": False})
def safe_actor(batch, is_legal):
    env = batch(partial(turns, ACTIONS["category"]))
    choose = (lambda legal: legal.long().argmax(-1)) if is_legal else (lambda legal: legal.sum(-1))
    actor = modules.Actor(choose, in_keys=["action_mask"], spec=env.action_spec, safe=True)
    return played(env, actor)


@program({"elsewhere": "meta", "where it is": "cpu"})
def moved_modules(device):
    spec = turns(ACTIONS["category"]).action_spec
    actor = modules.Actor(torch.nn.Identity(), spec=spec, safe=True).to(device)
    explore = modules.EGreedyModule(spec, device=device)
    return [module.spec["action"].mask is None for module in (actor, explore)], spec.mask


def q_actor(spec, **options):
    values = TensorDictModule(torch.nn.Linear(3, 5), ["observation"], ["action_value"])
    return modules.SafeSequential(values, modules.QValueModule(spec=spec, **options))


@program(
    {name: ACTIONS[name] for name in ("category", "one-hot")},
    {"masked": "action_mask", "free": None},
)
def epsilon_greedy(make, mask_key):
    env = envs.SerialEnv(2, partial(Turns, make))
    spec = env.action_spec_unbatched
    explore = modules.EGreedyModule(spec, 0.6, 0.5, action_mask_key=mask_key)
    policy = modules.SafeSequential(q_actor(spec, action_mask_key=mask_key, safe=True), explore)
    with envs.set_exploration_type(envs.ExplorationType.RANDOM):
        return played(env, policy)


NOISES = {"gaussian": modules.AdditiveGaussianModule, "OU": modules.OrnsteinUhlenbeckProcessModule}


@program(NOISES)
def noisy_collector(noise):
    env = envs.TransformedEnv(envs.GymEnv("Pendulum-v1"), envs.InitTracker())
    env.set_seed(0)
    actor = modules.Actor(torch.nn.Linear(3, 1), spec=env.action_spec, safe=True)
    policy = modules.SafeSequential(actor, noise(env.action_spec))
    options = {"frames_per_batch": 8, "total_frames": 24, "init_random_frames": 8}
    return [
        batch.select("action", "observation").clone() for batch in Collector(env, policy, **options)
    ]


@program()
def compiled_actor():
    actor = modules.Actor(torch.nn.Identity(), spec=rl.Bounded(-1, PAIR), safe=True)
    chooser = modules.Actor(torch.nn.Identity(), spec=rl.Categorical(3, (2,)), safe=True)
    return [
        torch.compile(module, backend="eager")(TensorDict(observation=x))["action"]
        for module, x in [(actor, torch.tensor([torch.nan, 5])), (chooser, torch.tensor([-1, 5]))]
    ]


@program()
def ppo():
    env = envs.GymEnv("Pendulum-v1")
    env.set_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(3, 2), NormalParamExtractor())
    actor = modules.ProbabilisticActor(
        TensorDictModule(net, ["observation"], ["loc", "scale"]),
        in_keys=["loc", "scale"],
        spec=env.action_spec,
        safe=True,
        distribution_class=modules.TanhNormal,
        distribution_kwargs={"low": env.action_spec.space.low, "high": env.action_spec.space.high},
        return_log_prob=True,
    )
    critic = modules.ValueOperator(torch.nn.Linear(3, 1), ["observation"])
    loss = objectives.ClipPPOLoss(actor, critic)
    optimiser = torch.optim.Adam(loss.parameters())
    for batch in Collector(env, actor, frames_per_batch=16, total_frames=32):
        terms = loss(batch)
        optimiser.zero_grad()
        (terms["loss_objective"] + terms["loss_critic"]).backward()
        optimiser.step()
    return net[0].weight.detach()


# Wrapped environments, whose data need not fit their spaces

GREYS = spaces.Box(0, 255, (2,), np.uint8), np.array([76.9, 200.0])
BOARD = spaces.Box(0, 9, (6,)), np.arange(6, dtype=np.float32).reshape(2, 3)[::-1]
CLEAN = spaces.Box(0, 1, (1,)), np.zeros(1, np.float32)
TWO = spaces.Discrete(2)

#: The observation space, the observation, the reward and the action space.
SLOPPY = {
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


class Constant(gymnasium.Env):
    def __init__(self, space, observation, reward, actions):
        self.observation_space, self.action_space = space, actions
        self.observation, self.reward = observation, reward

    def reset(self, seed=None, options=None):
        return copy.deepcopy(self.observation), {}

    def step(self, action):
        self.action = action
        return self.reset()[0], self.reward, False, False, {}


class Team(pettingzoo.ParallelEnv):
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


ENCODINGS = {"numbers": True, "one-hots": False}


@program(SLOPPY, ENCODINGS)
def gym(parts, as_numbers):
    inner = Constant(*parts)
    return envs.GymWrapper(inner, categorical_action_encoding=as_numbers).rollout(3), inner.action


@program(ENCODINGS)
def team(as_numbers):
    inner = Team()
    return envs.PettingZooWrapper(inner, categorical_actions=as_numbers).rollout(3), inner.action


@program(ENCODINGS)
def masked_board_game(as_numbers):
    game = pettingzoo.make("aec", "classic/tictactoe")
    return envs.PettingZooWrapper(game, use_mask=True, categorical_actions=as_numbers).rollout(9)


@program({"Pendulum": envs.PendulumEnv, "TicTacToe": envs.TicTacToeEnv})
def built_in_env(make):
    env = make()
    env.set_seed(0)
    return env.rollout(9)


@program()
def world_model():
    model = modules.WorldModel(
        TensorDictModule(torch.nn.Linear(3, 4), ["o"], ["latent"]),
        TensorDictModule(lambda z, a: z, ["latent", "action"], [("next", "latent")]),
        TensorDictModule(torch.nn.Linear(4, 1), [("next", "latent")], [("next", "reward")]),
    )
    base = Noise(rl.Unbounded((3, 3)), rl.Unbounded((3, 2)), (3,))
    return envs.model_based.WorldModelEnv(model, base).full_action_spec


# Programs that only the switch runs


def gym_actions(space):
    inner = Constant(*CLEAN, 0.0, space)
    envs.GymWrapper(inner, categorical_action_encoding=True).rollout(3)
    return space.contains(inner.action)


def gym_observations(space):
    env = envs.GymWrapper(
        Constant(space, space.sample(), 0.0, TWO), categorical_action_encoding=True
    )
    envs.check_env_specs(env)
    return True


def unequal_workers():
    env = envs.SerialEnv(2, [partial(Turns, partial(rl.Categorical, n)) for n in (2, 5)])
    return env.action_spec.rand((60,)).amax(0).tolist() == [1, 4]


def vmap_of_a_safe_actor():
    actor = modules.Actor(torch.nn.Identity(), spec=rl.Bounded(0, 1, (2,)), safe=True)
    batch = TensorDict({"observation": PAIR.expand(3, 2)}, [3])
    return torch.vmap(actor)(batch)["action"].tolist() == [[0.5, 1]] * 3


GAINS = {
    "a Tuple of actions": lambda: gym_actions(spaces.Tuple([TWO, spaces.Discrete(3)])),
    "a Tuple of observations": lambda: gym_observations(spaces.Tuple([TWO, spaces.Discrete(3)])),
    "a 2-D MultiDiscrete": lambda: gym_actions(spaces.MultiDiscrete([[2, 3], [4, 5]])),
    "unequal n": unequal_workers,
    "a mask through a cast": lambda: MASKED["masked category"]().to(torch.int32).mask is not None,
    "vmap": vmap_of_a_safe_actor,
}


@program(GAINS)
def gain(function):
    return function()


# Checkpoints


class Torque(rl.Categorical):
    def __init__(self):
        super().__init__(3)
        self.unit = "Nm"
        self.dim = 2  # a name that TorchRL's stacks use too


def checkpoint():
    specs = torchrl_samples.every_kind(rl, RELEASE)
    del specs["memoized"]
    env = turns(ACTIONS["category"])
    actor = modules.Actor(torch.nn.Linear(3, 1), spec=rl.Bounded(-1, 2, (1,)), safe=True)
    box, legal = rl.Bounded(0, PAIR).space, flags("111")
    return {
        "specs": specs,
        "actor": actor,
        "env": envs.PendulumEnv(),
        "own": Torque(),
        "box": box,
        "same": (env.action_spec, env.full_action_spec),
        "shared": (legal, rl.Categorical(3, mask=legal)),
    }


def use(loaded):
    """Check a loaded `checkpoint`, whoever wrote it."""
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
    loaded["specs"]["wide"].space.low[0, 0] = 0
    assert loaded["specs"]["wide"].space.low[:2].tolist() == [[0, -1], [-1, -1]]
    assert loaded["box"].high.tolist() == [0.5, 2.5]
    assert (type(loaded["own"]).__name__, loaded["own"].unit) == ("Torque", "Nm")
    assert (loaded["own"].n, loaded["own"].dim) == (3, 2)
    assert loaded["same"][0] is loaded["same"][1]["action"]
    legal, spec = loaded["shared"]
    legal[:2] = False
    assert spec.rand((9,)).tolist() == [2] * 9
    assert loaded["actor"](TensorDict(observation=torch.full((3,), 1e6)))["action"] in (-1, 2)
    envs.check_env_specs(envs.TransformedEnv(loaded["env"], envs.StepCounter()))


def size_of_images():
    file = io.BytesIO()
    torch.save(rl.Composite(p=rl.Bounded(0, 1, (3, 64, 64))).expand(64), file)
    return file.tell()


def main(folder):
    results = {name: run(name) for name in PROGRAMS}
    Path(folder, "plain.pkl").write_bytes(pickle.dumps((results, size_of_images())))
    torch.save(checkpoint(), Path(folder, "plain.pt"))


if __name__ == "__main__":
    import programs_script  # so that pickles name this module, and not `__main__`

    programs_script.main(sys.argv[1])
