"""A program written for TorchRL, which knows nothing of tensorspecs."""

import joblib
import torch
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torchrl.collectors import Collector
from torchrl.data import Binary, Bounded, Categorical, Composite, Unbounded
from torchrl.envs import (
    ActionMask,
    CatFrames,
    Compose,
    EnvBase,
    GymEnv,
    ObservationNorm,
    ParallelEnv,
    RewardSum,
    StepCounter,
    TransformedEnv,
    check_env_specs,
)
from torchrl.modules import ProbabilisticActor, TanhNormal, ValueOperator
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE


class Cards(EnvBase):
    """Each of four cards can be played once."""

    def __init__(self):
        super().__init__()
        self.action_spec = Categorical(4)
        self.observation_spec = Composite(action_mask=Binary(4, dtype=torch.bool))
        self.reward_spec = Unbounded(1)

    def _reset(self, tensordict):
        return TensorDict(action_mask=torch.ones(4, dtype=torch.bool))

    def _step(self, tensordict):
        left = tensordict["action_mask"] & (torch.arange(4) != tensordict["action"])
        return TensorDict(action_mask=left, reward=torch.zeros(1), done=~left.any()[None])

    def _set_seed(self, seed):
        pass


class Reporter(Cards):
    def home_of_specs(self):
        return Bounded.__module__


def transformed():
    env = TransformedEnv(
        GymEnv("Pendulum-v1"),
        Compose(
            ObservationNorm(0.5, 2.0, in_keys=["observation"]),
            CatFrames(4, -1, in_keys=["observation"]),
            RewardSum(),
            StepCounter(),
        ),
    )
    check_env_specs(env)
    spec, rollout = env.observation_spec["observation"], env.rollout(20)
    assert spec.is_in(rollout["next", "observation"])
    print("transformed:", type(spec).__module__, tuple(spec.shape), len(rollout))


def masked():
    env = TransformedEnv(Cards(), ActionMask())
    check_env_specs(env)
    print("masked:", sorted(env.rollout(10)["action"].tolist()))


def workers():
    env = ParallelEnv(2, Reporter, mp_start_method="spawn")
    try:
        check_env_specs(env)
        print("workers:", list(env.home_of_specs()), tuple(env.rollout(3).shape))
    finally:
        env.close()


def joblib_worker():
    def home_of_specs():
        return __import__("torchrl.data").data.Bounded.__module__

    print("joblib:", joblib.Parallel(2)([joblib.delayed(home_of_specs)()]))


def ppo():
    env = GymEnv("Pendulum-v1")
    net = torch.nn.Sequential(torch.nn.Linear(3, 2), NormalParamExtractor())
    bounds = {"low": env.action_spec.space.low, "high": env.action_spec.space.high}
    actor = ProbabilisticActor(
        TensorDictModule(net, ["observation"], ["loc", "scale"]),
        in_keys=["loc", "scale"],
        spec=env.action_spec,
        safe=True,
        distribution_class=TanhNormal,
        distribution_kwargs=bounds,
        return_log_prob=True,
    )
    critic = ValueOperator(torch.nn.Linear(3, 1), ["observation"])
    loss, advantage = ClipPPOLoss(actor, critic), GAE(gamma=0.99, lmbda=0.95, value_network=critic)
    optimiser, before = torch.optim.Adam(loss.parameters()), net[0].weight.clone()
    collector, updates = Collector(env, actor, frames_per_batch=32, total_frames=64), 0
    for batch in collector:
        assert env.action_spec.is_in(batch["action"])
        with torch.no_grad():
            advantage(batch)
        terms = loss(batch)
        optimiser.zero_grad()
        (terms["loss_objective"] + terms["loss_critic"]).backward()
        optimiser.step()
        updates += 1
    collector.shutdown()
    print(f"ppo: {updates} updates, weights changed {not before.equal(net[0].weight)}")


if __name__ == "__main__":
    transformed()
    masked()
    workers()
    joblib_worker()
    ppo()
