"""A plain TorchRL program, which does not mention tensorspecs. It runs on our specs like this:

python -m tensorspecs.interop.torchrl examples/torchrl_rollout.py
"""

from torchrl.envs import GymEnv, StepCounter, TransformedEnv, check_env_specs

env = TransformedEnv(GymEnv("Pendulum-v1"), StepCounter())
check_env_specs(env)
steps = env.rollout(100)
print(f"TorchRL took {len(steps)} random steps with an action spec of", end=" ")
print(f"{type(env.action_spec).__module__}: {env.action_spec}")
