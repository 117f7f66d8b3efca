"""TorchRL from end to end, with its own specs and with the switch, each in a fresh process."""

import json
import subprocess
import sys

from benchmarks.timing import microseconds, table

ENVS, STEPS = 1024, 20


def measure(device):
    import torch
    from torchrl import data, envs

    class Points(envs.EnvBase):
        """Points that drift as they are pushed: so cheap that TorchRL's own work shows."""

        def __init__(self):
            super().__init__(device=device, batch_size=[ENVS])
            self.observation_spec = data.Composite(
                position=data.Bounded(-10, 10, (3,), device),
                velocity=data.Unbounded((3,), device),
            ).expand(ENVS)
            self.action_spec = data.Bounded(-1, 1, (3,), device).expand(ENVS, 3)
            self.reward_spec = data.Unbounded((ENVS, 1), device)
            self.point = torch.zeros(ENVS, 3, device=device)

        def _reset(self, tensordict):
            self.point = torch.zeros_like(self.point)
            return self.observation_spec.zero().update(self.full_done_spec.zero())

        def _step(self, tensordict):
            self.point = (self.point + tensordict["action"]).clamp(-10, 10)
            seen = {"position": self.point, "velocity": tensordict["action"]}
            reward = -self.point.norm(dim=-1, keepdim=True)
            return self.full_done_spec.zero().update(seen | {"reward": reward})

        def _set_seed(self, seed):
            pass

    def build():
        steps = envs.Compose(
            envs.CatTensors(["position", "velocity"], "observation"),
            envs.ObservationNorm(0.0, 0.5, in_keys=["observation"]),
            envs.CatFrames(4, -1, in_keys=["observation"]),
            envs.RewardSum(),
            envs.StepCounter(),
        )
        env = envs.TransformedEnv(Points(), steps)
        assert env.observation_spec["observation"].shape == (ENVS, 24)
        assert env.action_spec.shape == (ENVS, 3)
        return env

    torch.set_num_threads(1)
    env = build()
    assert env.action_spec.is_in(env.rollout(STEPS)["action"].transpose(0, 1))
    times = microseconds(build, lambda: env.rollout(STEPS), device=device, seconds=2)
    print(json.dumps([type(env.action_spec).__module__, *times]))


def run(library, device):
    switch = ["-m", "tensorspecs.interop.torchrl"] if library == "tensorspecs" else []
    command = [sys.executable, *switch, "-m", "benchmarks.torchrl_switch", device]
    output = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    home, *times = json.loads(output.splitlines()[-1])
    assert home.startswith(library)
    return times


def main(device):
    rounds = [run("torchrl", device) + run("tensorspecs", device) for _ in range(3)]
    build, rollout, our_build, our_rollout = map(min, zip(*rounds, strict=True))
    rates = [ENVS * STEPS * 1e6 / time for time in (rollout, our_rollout)]
    table(
        [f"{ENVS} environments, 5 transforms", "TorchRL", "with the switch", "gain"],
        [
            ("build (ms)", build / 1e3, our_build / 1e3, f"{build / our_build:.2f}"),
            ("random rollout (steps/s)", *rates, f"{rollout / our_rollout:.2f}"),
        ],
    )


if __name__ == "__main__":
    measure(sys.argv[1])
