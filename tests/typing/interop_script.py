"""The types that a user's editor gets from the conversions, and that they hold at run time."""

from typing import Any, assert_type

import gymnasium
import numpy as np
import pettingzoo
import torch
from dm_env import specs
from gymnasium import spaces

import tensorspecs as ts

# From Gymnasium. Each `isinstance` holds the run-time class to the static type beside it.

move = assert_type(ts.from_gymnasium(spaces.Discrete(3)), ts.Categorical)
assert isinstance(move, ts.Categorical)
assert move.n == 3

force = assert_type(ts.from_gymnasium(spaces.Box(-1, 1, (2,))), ts.Bounded | ts.Unbounded)
assert isinstance(force, ts.Bounded)
speed = ts.from_gymnasium(spaces.Box(-np.inf, np.inf, (2,)), device="cpu")
assert isinstance(assert_type(speed, ts.Bounded | ts.Unbounded), ts.Unbounded)

pad = assert_type(ts.from_gymnasium(spaces.MultiDiscrete([2, 3])), ts.MultiCategorical)
assert isinstance(pad, ts.MultiCategorical)
bits = assert_type(ts.from_gymnasium(spaces.MultiBinary(2)), ts.Binary)
assert isinstance(bits, ts.Binary)
word = assert_type(ts.from_gymnasium(spaces.Text(5)), ts.Text)
assert isinstance(word, ts.Text)

two = spaces.Discrete(2)
named = assert_type(ts.from_gymnasium(spaces.Dict({"fire": two})), ts.Composite)
assert isinstance(named, ts.Composite)
pair = assert_type(ts.from_gymnasium(spaces.Tuple([two, two])), ts.Tuple)
assert isinstance(pair, ts.Tuple)
either = assert_type(ts.from_gymnasium(spaces.OneOf([two, two])), ts.OneOf)
assert isinstance(either, ts.OneOf)
items = assert_type(ts.from_gymnasium(spaces.Sequence(two)), ts.Sequence)
assert isinstance(items, ts.Sequence)
graph = assert_type(ts.from_gymnasium(spaces.Graph(two, None)), ts.Graph)
assert isinstance(graph, ts.Graph)

unknown = assert_type(ts.from_gymnasium(gymnasium.make("CartPole-v1").action_space), ts.TensorSpec)

# To Gymnasium. Only its recent releases take type arguments, so a method stands in for the class.

assert assert_type(ts.to_gymnasium(force).is_bounded(), bool)
twins = ts.StackedComposite(named, named)
assert isinstance(assert_type(ts.to_gymnasium(twins), spaces.Dict), spaces.Dict)
assert assert_type(ts.to_gymnasium(pair).count(two), int) == 2
assert ts.to_gymnasium(ts.MultiOneHot([2, 3])).nvec.tolist() == [2, 3]
assert_type(ts.to_gymnasium(unknown), spaces.Space[Any])

# The dtype and the shape can decide the class too, so these are unions.
flags: spaces.MultiBinary | spaces.Box = ts.to_gymnasium(bits.to(torch.bool))
assert isinstance(flags, spaces.Box)
assert isinstance(ts.to_gymnasium(word.expand(2)), spaces.Tuple)

# dm_env has no annotations, so only the nests around its specs have types.

by_name: dict[str, object] = {"grip": specs.DiscreteArray(2)}
arm = assert_type(ts.from_dm_env(by_name), ts.Composite)
assert isinstance(arm, ts.Composite)
arms = assert_type(ts.from_dm_env([by_name, by_name]), ts.Tuple)
assert isinstance(arms, ts.Tuple)
assert isinstance(assert_type(ts.to_dm_env(twins), dict[str, Any]), dict)
assert isinstance(assert_type(ts.to_dm_env(arms), tuple[Any, ...]), tuple)

# PettingZoo and TorchRL

game = pettingzoo.make("aec", "classic/tictactoe")
assert type(assert_type(ts.from_pettingzoo(game), ts.Composite)) is ts.Composite
team = assert_type(ts.from_pettingzoo(game, stack=True), ts.StackedComposite)
assert isinstance(team, ts.StackedComposite)
assert assert_type(ts.from_torchrl(ts.to_torchrl(move)), ts.TensorSpec) == move
