"""From a recording to another robot: check, statistics, cloning, export and a guarded run.

python examples/robot.py     (needs the extra mujoco, and onnxscript and onnxruntime)
"""

import tempfile
from pathlib import Path

import mujoco
import numpy as np
import onnxruntime
import torch
from torch import nn

import tensorspecs as ts

LINK, STEPS, EPISODES = 0.3, 40, 120
ARM = f"""
<mujoco><option gravity="0 0 0" integrator="implicitfast"/>
  <default><geom type="capsule" size="0.02" fromto="0 0 0 {LINK} 0 0" contype="0"/>
    <position kp="60" kv="4" inheritrange="1"/></default>
  <worldbody><body><joint name="shoulder" range="-100 100"/><geom/>
    <body pos="{LINK} 0 0"><joint name="elbow" range="0 150"/><geom/></body></body></worldbody>
  <actuator><position joint="shoulder"/><position joint="elbow"/></actuator>
</mujoco>
"""
TARGET = ts.Bounded(-2 * LINK, 2 * LINK, labels=["x", "y"], units="m")
rng = np.random.default_rng(0)


def hand(joints):
    angles = np.cumsum(joints)
    return LINK * np.float32([np.cos(angles).sum(), np.sin(angles).sum()])


def random_pose():
    return np.float32(rng.uniform([-1.2, 0.5], [1.2, 2.2]))


class Arm:
    """The arm that is recorded. It speaks radians, shoulder first."""

    def __init__(self):
        self.model = mujoco.MjModel.from_xml_string(ARM)
        self.data = mujoco.MjData(self.model)
        self.data.qpos = self.data.ctrl = random_pose()

    def read(self):
        return np.float32(self.data.qpos)

    def move(self, command):
        self.data.ctrl = command
        mujoco.mj_step(self.model, self.data, 50)


class OtherArm(Arm):
    """The arm that is driven. It speaks degrees, elbow first, and counts that from 90 downwards."""

    SPEC = ts.Bounded([-60, -100], [90, 100], labels=["elbow", "base"], units="deg")

    def read(self):
        shoulder, elbow = np.rad2deg(super().read())
        return np.float32([90 - elbow, shoulder])

    def move(self, command):
        super().move(np.deg2rad([command[1], 90 - command[0]]))


def record(folder):
    """An operator reaches for targets. A sensor fails once, and one episode is saved in degrees."""
    for episode in range(EPISODES):
        arm, goal, rows = Arm(), random_pose(), []
        for step in range(STEPS):
            if step == STEPS // 2:
                goal = random_pose()
            state = arm.read()
            action = np.float32(state + 0.4 * (goal - state) + rng.normal(0, 0.01, 2))
            rows.append((state, hand(goal), action))
            arm.move(action)
        state, target, action = map(np.stack, zip(*rows, strict=True))
        if episode == 3:
            state[7, 1] = np.nan
        if episode == 17:
            action = np.rad2deg(action)
        np.savez(folder / f"episode_{episode}.npz", state=state, target=target, action=action)


class Policy(nn.Module):
    def __init__(self, robot, stats):
        super().__init__()
        self.norm = ts.nn.Normalize(robot.exclude("action"), stats)
        self.body = nn.Sequential(nn.Linear(4, 128), nn.SiLU(), nn.Linear(128, 128), nn.SiLU())
        self.head = ts.nn.Head(robot["action"], 128, std="param")

    def forward(self, obs):
        return self.head(self.body(ts.to_features(self.norm.spec, self.norm(obs))))


def clone(policy, demos, updates=3000):
    optimizer = torch.optim.Adam(policy.parameters(), 5e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, updates)
    for _ in range(updates):
        batch = demos[torch.randint(len(demos), (128,))]
        optimizer.zero_grad()
        (-policy(batch).log_prob(batch["action"]).mean()).backward()
        optimizer.step()
        schedule.step()


class Controller(nn.Module):
    """All that runs on the other arm. `fault` is added to the action, to test the guard."""

    def __init__(self, policy):
        super().__init__()
        self.policy, self.guard = policy, ts.nn.Guard(OtherArm.SPEC, max_step=20)
        calibration = {"sign": {"elbow": -1}, "offset": {"elbow": 90}}
        self.adapt = ts.nn.Adapter(
            policy.head.spec, OtherArm.SPEC, {"shoulder": "base"}, **calibration
        )

    def forward(self, state, target, fault):
        action = self.policy({"state": self.adapt.inverse(state), "target": target}).mode
        return self.guard(self.adapt(action + fault), state)


def drive(session):
    """How far the hand ends from a new target, and a command for a NaN from the pose."""
    arm, target, strayed = OtherArm(), hand(random_pose()), 0.0
    for step in range(STEPS):
        state, fault = arm.read(), np.float32([np.nan if step % 5 == 2 else 0, 0])
        (command,) = session.run(None, {"state": state, "target": target, "fault": fault})
        if np.isnan(fault).any():
            strayed = max(strayed, abs(command - state).max())
        arm.move(command)
    return np.linalg.norm(hand(arm.data.qpos) - target), strayed


def main(folder):
    torch.manual_seed(0)
    torch.set_num_threads(1)
    (folder / "arm.xml").write_text(ARM)
    joints, recording = ts.from_mjcf(folder / "arm.xml"), folder / "recording"
    robot = ts.Composite(state=joints, target=TARGET, action=joints)
    recording.mkdir()
    record(recording)

    report = ts.check_dataset(recording, robot)
    print(report)
    bad = [episode for episode in report.episodes if episode.verdict == "drop"]
    ts.save(ts.stats(recording, robot, skip=bad), folder / "stats.json")

    policy = Policy(robot, ts.load(folder / "stats.json"))
    good = [dict(np.load(episode.file)) for episode in report.episodes if episode not in bad]
    clone(policy, torch.cat([robot.encode(arrays, batch_dims=1) for arrays in good]))

    example = tuple(torch.zeros(2) for _ in range(3))
    torch.onnx.export(
        Controller(policy).eval(), example, folder / "arm.onnx", dynamo=True, verbose=False
    )
    session = onnxruntime.InferenceSession(folder / "arm.onnx")
    misses, strayed = np.transpose([drive(session) for _ in range(20)])
    print(f"the hand ends at most {1000 * misses.max():.0f} mm from {len(misses)} new targets")
    print(f"a NaN moves the command by at most {strayed.max():g} degrees from the pose")
    return [episode.episode for episode in bad], misses.max(), strayed.max()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
