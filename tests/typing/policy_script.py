"""A typed program that uses distributions and modules. It passes `mypy --strict`, and it runs."""

from typing import Any, assert_type

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torch.distributions import Distribution, kl_divergence

import tensorspecs as ts

ARM = ts.Bounded(-3, 3, labels=["pan", "lift"])
ACTIONS = ts.Composite(move=ts.Categorical(3), aim=ARM)


def of_a_leaf() -> None:
    """The actions of a leaf are tensors, and its distribution is one of torch's."""
    policy = assert_type(ts.distribution(ARM, torch.zeros(4)), ts.ActionDistribution[Tensor])
    generator = torch.Generator().manual_seed(0)
    action = assert_type(policy.sample((5,), generator=generator), Tensor)
    assert assert_type(policy.rsample(generator=generator), Tensor).shape == (2,)
    assert assert_type(policy.log_prob(action), Tensor).shape == (5,)
    assert assert_type(policy.mode, Tensor).tolist() == assert_type(policy.loc, Tensor).tolist()
    assert assert_type(policy.scale, Tensor).tolist() == [1, 1]
    plain: Distribution = policy
    assert kl_divergence(plain, policy) == 0


def of_a_composite() -> None:
    """The actions of a container have the class of its samples."""
    policy = ts.distribution(ACTIONS, torch.zeros(7), mask={"move": [True, False, True]})
    action = assert_type(policy.sample(), TensorDictBase)
    assert assert_type(policy.mode, TensorDictBase)["move"] == 0
    assert assert_type(policy.deterministic_sample, TensorDictBase)["move"] == 0
    assert assert_type(policy["move"].probs, Tensor).tolist() == [0.5, 0, 0.5]
    assert assert_type(policy["move"].logits, Tensor).shape == (3,)
    assert policy.log_probs(action)["aim"].shape == ()
    assert assert_type(policy.given(action).entropy(), Tensor).shape == ()
    in_dicts = ts.distribution(ts.Composite(aim=ARM, data_cls=dict), torch.zeros(4))
    assert type(assert_type(in_dicts.sample(), dict[Any, Any])) is dict


def features() -> None:
    """Scaling and reordering keep the class of a value."""
    x, value = ARM.rand(), ACTIONS.rand()
    assert assert_type(ts.from_unit(ARM, assert_type(ts.to_unit(ARM, x), Tensor)), Tensor).ndim == 1
    assert assert_type(ts.reorder(x, ARM, to=ARM[[1, 0]]), Tensor)[0] == x[1]
    assert assert_type(ts.to_unit(ACTIONS, value), TensorDictBase).batch_size == ()
    assert type(assert_type(ts.to_unit(ACTIONS, {"move": 1, "aim": x}), dict[str, Any])) is dict
    flat = assert_type(ts.to_features(ACTIONS, value), Tensor)
    assert ACTIONS.is_in(assert_type(ts.from_features(ACTIONS, flat), TensorDictBase))
    assert ARM.is_in(assert_type(ts.from_features(ARM, x), Tensor))


class Agent(ts.nn.SpecModule):
    """A model for any specs needs no type arguments."""

    def __init__(self, observations: ts.TensorSpec, actions: ts.TensorSpec) -> None:
        super().__init__(observations)
        self.norm = ts.nn.Normalize(observations)
        self.head = ts.nn.Head(actions, ts.feature_dim(observations), std="param")

    def forward(self, observation: Any) -> ts.ActionDistribution:
        return self.head(ts.to_features(self.spec, self.norm(observation)))


def modules() -> None:
    """A module keeps the kind of its spec, and a call of it has a type."""
    assert assert_type(ts.nn.SpecModule(ARM).half().spec, ts.Bounded).dtype is torch.float16
    hidden = torch.zeros(5, 8)
    assert assert_type(ts.nn.Head(ARM, 8)(hidden).sample(), Tensor).shape == (5, 2)
    policy = ts.nn.Head(ACTIONS, 8)(hidden, mask={"move": [False, True, False]})
    assert assert_type(policy.sample(), TensorDictBase)["move"].tolist() == [1] * 5
    norm = ts.nn.Normalize(ARM, mode="min_max")
    norm.update(ARM.rand((5,)))
    assert assert_type(norm.inverse(assert_type(norm(ARM.rand()), Tensor)), Tensor).shape == (2,)
    assert assert_type(norm.stats_of().count, Tensor).tolist() == [5, 5]
    assert "aim" in assert_type(ts.nn.Normalize(ACTIONS)(ACTIONS.rand()), TensorDictBase)
    assert ACTIONS.is_in(Agent(ARM, ACTIONS).forward(ARM.rand()).mode)


of_a_leaf()
of_a_composite()
features()
modules()
