"""Distributions in TorchRL's actors and losses, as the manual puts them there."""

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from torch.testing import assert_close
from torchrl.envs import ExplorationType, set_exploration_type
from torchrl.modules import MLP, ProbabilisticActor
from torchrl.objectives import ClipPPOLoss, DiscreteSACLoss, SACLoss

import tensorspecs as ts
from tensorspecs.interop.torchrl import by_entry

BOX = ts.Bounded(-2, 2, (2,))
MIXED = ts.Composite(move=ts.Categorical(3), aim=BOX)
ROWS = 16
pytestmark = pytest.mark.filterwarnings("ignore:No target network updater")


def make_actor(spec, distribution=ts.distribution, in_keys=("params",)):
    return ProbabilisticActor(
        TensorDictModule(nn.Linear(3, ts.param_dim(spec)), ["observation"], ["params"]),
        in_keys=list(in_keys),
        out_keys=list(spec.keys()) if isinstance(spec, ts.Composite) else ["action"],
        distribution_class=distribution,
        distribution_kwargs={"spec": spec},
        return_log_prob=True,
    )


def collect(actor, **entries):
    after = {"observation": torch.randn(ROWS, 3), "reward": torch.ones(ROWS, 1)}
    after |= {key: torch.zeros(ROWS, 1, dtype=torch.bool) for key in ("done", "terminated")}
    batch = TensorDict(
        {"observation": torch.randn(ROWS, 3), "next": after | entries, **entries}, [ROWS]
    )
    with torch.no_grad(), set_exploration_type(ExplorationType.RANDOM):
        return actor(batch)


def assert_trains(loss, term):
    term.backward()
    for weights in loss.actor_network_params.values(True, True):
        assert weights.grad.isfinite().all()
        assert weights.grad.any()


@pytest.mark.parametrize(
    ("spec", "distribution"),
    [(BOX, ts.distribution), (ts.Categorical(3), ts.distribution), (MIXED, by_entry)],
)
def test_the_default_action_is_the_mode(spec, distribution):
    batch = make_actor(spec, distribution)(TensorDict({"observation": torch.randn(4, 3)}, [4]))
    action = batch if spec is MIXED else batch["action"]
    mode = ts.distribution(spec, batch["params"]).mode
    assert_close(ts.to_features(spec, action), ts.to_features(spec, mode))


@pytest.mark.parametrize(
    ("spec", "distribution", "mask"),
    [
        (BOX, ts.distribution, None),
        (ts.Categorical(3), ts.distribution, torch.tensor([True, False, True]).repeat(ROWS, 1)),
        (MIXED, by_entry, {"move": torch.tensor([True, False, True]).repeat(ROWS, 1)}),
        pytest.param(
            MIXED, ts.distribution, None, marks=pytest.mark.needs("joint sampling in actors")
        ),
    ],
)
def test_ppo_starts_at_a_ratio_of_one_and_has_the_exact_entropy(spec, distribution, mask):
    masks = {} if mask is None else {"mask": mask}
    actor = make_actor(spec, distribution, ["params", *masks])
    batch = collect(actor, **masks)
    assert spec.is_in(batch if spec is MIXED else batch["action"], mask)
    batch["advantage"], batch["value_target"] = torch.randn(2, ROWS, 1)
    loss = ClipPPOLoss(actor, TensorDictModule(nn.Linear(3, 1), ["observation"], ["state_value"]))
    if spec is MIXED and distribution is ts.distribution:
        with pytest.raises(KeyError, match="log_prob"):  # rather than a wrong ratio
            loss(batch)
        loss.set_keys(sample_log_prob="action_log_prob")
    terms = loss(batch)
    assert_close(terms["loss_objective"], -batch["advantage"].mean())
    assert_close(terms["entropy"], ts.distribution(spec, batch["params"], mask).entropy().mean())
    assert_trains(loss, terms["loss_objective"])


def test_by_entry_refuses_entries_that_depend_on_others():
    mask = {"aim": lambda chosen: ts.Within(0, chosen["move"][..., None] + 1)}
    with pytest.raises(ts.SpecError, match="independent entries"):
        by_entry(MIXED, torch.zeros(ts.param_dim(MIXED)), mask)


def test_sac_pulls_back_a_saturated_mean():
    actor = make_actor(BOX)
    layer = actor[0].module
    layer.bias.data = torch.tensor([14.0, 14, -3, -3])
    nn.init.zeros_(layer.weight)
    critic = TensorDictModule(MLP(5, 1, depth=0), ["observation", "action"], ["state_action_value"])
    loss = SACLoss(actor, critic, target_entropy=-2)
    loss.make_value_estimator(gamma=0.9)
    assert_trains(loss, loss(collect(actor))["loss_actor"])
    assert_close(layer.bias.grad[:2], torch.tensor([2.0, 2.0]))


@pytest.mark.parametrize("spec", [ts.Categorical(3), ts.OneHot(3)])
def test_discrete_sac_under_a_mask_is_as_without_the_forbidden_category(spec):
    actor, mask = make_actor(spec, in_keys=["params", "mask"]), torch.tensor([True, False, True])
    critic = TensorDictModule(nn.Linear(3, 3), ["observation"], ["action_value"])
    space = "one-hot" if spec.ndim else "categorical"
    loss = DiscreteSACLoss(actor, critic, action_space=space, num_actions=3, alpha_init=20.0)
    loss.make_value_estimator(gamma=0.9)
    batch = collect(actor, mask=mask.repeat(ROWS, 1))
    terms = loss(batch)
    assert all(term.isfinite() for term in terms.values())
    legal_only = torch.distributions.Categorical(logits=batch["params"][:, mask])
    assert_close(terms["entropy"], legal_only.entropy().mean())
    assert_trains(loss, terms["loss_actor"])
