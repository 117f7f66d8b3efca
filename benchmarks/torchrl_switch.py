"""TorchRL from end to end, with its own specs and with the switch, each in a fresh process."""

import subprocess
import sys
import time
from statistics import median

from benchmarks.timing import TORCHRL, Figure, ratio, span, table

ENVS, STEPS = 1024, 20
GYMS, GYM_STEPS = ("CartPole-v1", "Pendulum-v1"), 100
TURNS = 100


def measure(device):
    """Time each call whose number comes on standard input."""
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

    def gym_steps(name):
        env = envs.GymEnv(name, device=device)
        env.set_seed(0)
        action = env.action_spec.rand()
        policy = lambda tensordict: tensordict.set("action", action)  # noqa: E731
        return lambda: env.rollout(GYM_STEPS, policy, break_when_any_done=False)

    torch.set_num_threads(1)
    env = build()
    assert env.action_spec.is_in(env.rollout(STEPS)["action"].transpose(0, 1))
    calls = [build, lambda: env.rollout(STEPS), *map(gym_steps, GYMS)]
    print(type(env.action_spec).__module__, flush=True)
    for line in sys.stdin:
        call, start = calls[int(line)], time.process_time()
        call()
        if device != "cpu":
            torch.accelerator.synchronize()
        print(time.process_time() - start, flush=True)


def start(library, device):
    switch = ["-m", "tensorspecs.interop.torchrl"] if library == "tensorspecs" else []
    command = [sys.executable, *switch, "-m", "benchmarks.torchrl_switch", device]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    assert process.stdout.readline().startswith(library)
    return process


def seconds(process, row):
    print(row, file=process.stdin, flush=True)
    return float(process.stdout.readline())


def main(device):
    """The two processes take turns, so that noise hits both alike."""
    labels = {
        f"building {ENVS} environments with 5 transforms": 1,
        "a random step of those": STEPS,
        **{f"a step of {name} through GymEnv": GYM_STEPS for name in GYMS},
    }
    rows = []
    with start("torchrl", device) as plain, start("tensorspecs", device) as switched:
        for row, (label, count) in enumerate(labels.items()):
            turns = [(seconds(plain, row), seconds(switched, row)) for _ in range(TURNS)]
            theirs, ours = (1e6 * median(times) / count for times in zip(*turns, strict=True))
            rows.append((label, theirs, ours, theirs / ours))
    table(["µs of CPU time", "TorchRL", "with the switch", "gain"], rows)
    building, *steps = (gain for *_, gain in rows)
    return [
        Figure(
            TORCHRL,
            "a step of TorchRL's environments, run on these specs",
            span(steps),
            headline=True,
        ),
        Figure(TORCHRL, f"building {ENVS:,} of them with 5 transforms", ratio(building)),
    ]


if __name__ == "__main__":
    measure(sys.argv[1])
