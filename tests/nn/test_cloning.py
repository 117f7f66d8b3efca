"""Behaviour cloning of an arm with two joints that move, one that does not, and a gripper."""

import pytest
import torch
from torch import nn

import tensorspecs as ts


def demonstrations(rows, closed):
    """Observations in unlike units, and the expert's actions. It grips what is near."""
    x = torch.randn(rows, 3)
    is_open = x[:, :1] > 0
    distance = 400 + 80 * (x[:, :1] + 0.2 * x[:, :1].sign())
    still = torch.full((rows, 1), 0.25)
    joints = x[:, 1:].tanh() + 0.02 * torch.randn(rows, 2)
    obs = torch.cat([distance, 0.01 * x[:, 1:], still], 1)
    return obs, torch.cat([joints, still, torch.where(is_open, 1.0, closed)], 1)


def clone(seed, mode, steps, closed=-1.0):
    """On new rows: how often a sampled gripper is right, and the mean error of the other joints."""
    torch.manual_seed(seed)
    arm = ts.Bounded([-2, -2, -2, closed], [2, 2, 2, 1])
    obs, actions = demonstrations(2000, closed)
    norm = ts.nn.Normalize(ts.Unbounded(4), mode=mode)
    norm.update(obs)
    model = nn.Sequential(norm, nn.Linear(4, 64), nn.Tanh(), ts.nn.Head(arm, 64))
    optimizer = torch.optim.Adam(model.parameters(), 3e-3, fused=True)
    for rows in torch.randint(len(obs), (steps, 128)):
        optimizer.zero_grad()
        (-model(obs[rows]).log_prob(actions[rows]).mean()).backward()
        optimizer.step()
    obs, actions = demonstrations(2000, closed)
    obs[:, 3] += 1e-3  # the joint that stood still
    policy = model(obs)
    is_right = (policy.sample() - actions)[:, 3].abs() < (1 - closed) / 2
    return is_right.float().mean().item(), (policy.mode - actions)[:, :3].abs().mean().item()


@pytest.mark.parametrize(("mode", "closed"), [("mean_std", -1.0), ("quantile", 0.0)])
def test_a_gripper_on_its_bounds_is_cloned_with_the_other_joints(mode, closed):
    right, error = clone(0, mode, 600, closed)
    assert right > 0.98
    assert error < 0.1
