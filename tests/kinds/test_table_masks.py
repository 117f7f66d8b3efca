"""Masks for a MultiCategorical of several dims, against Gymnasium's MultiDiscrete."""

import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import MultiDiscrete

import tensorspecs as ts
from tensorspecs.testing import check_laws

NVECS = [
    [[3, 2], [4, 5]],
    [[2, 3], [3, 2]],
    [[2, 3], [2, 3]],
    [[2, 2], [3, 3]],
    [[2], [4], [3]],
    [[3, 2]],
    np.full((2, 2, 2), 3),
    np.arange(2, 14).reshape(2, 3, 2),
    [[[2, 3], [2, 3]], [[4, 2], [4, 2]]],
]


def nested(nvec, only):
    """Gymnasium's mask that allows only these indices."""
    if isinstance(nvec, (list, np.ndarray)):
        return tuple(map(nested, nvec, only))
    return (np.arange(nvec) == only).astype(np.int8)


def flat(mask):
    return np.concatenate(list(map(flat, mask))) if isinstance(mask, tuple) else mask


@pytest.fixture(params=NVECS, ids=lambda nvec: str(np.array(nvec).tolist()))
def space(request):
    return MultiDiscrete(request.param, start=np.array(request.param) - 5, seed=0)


def masks_and_actions(space, count):
    masks = [nested(space.nvec, space.sample() - space.start) for _ in range(count)]
    return masks, torch.tensor(np.stack([space.sample(mask) for mask in masks]))


def assert_allows_only(spec, mask, action):
    rows = action.shape[: action.ndim - spec.ndim]
    other = spec.rand(rows)
    assert spec.rand(mask=mask).equal(action)
    assert spec.project(other, mask).equal(action)
    assert ts.from_features(spec, torch.randn(ts.feature_dim(spec)), mask=mask).equal(action)
    assert spec.is_in(action, mask)
    assert spec.is_in(other, mask) == other.equal(action)
    tree = ts.Composite(a=spec, b=ts.Categorical(2), c=ts.Categorical(3))
    assert tree.rand(mask={"a": mask})["a"].equal(action)
    policy = ts.distribution(tree, torch.randn(ts.param_dim(tree)), {"a": mask})
    assert policy.sample()["a"].equal(action)
    policy = ts.distribution(spec, torch.randn(*rows, ts.param_dim(spec)), mask)
    assert policy.sample().equal(action)
    assert not policy.log_prob(action).any()


@pytest.mark.parametrize("form", [tuple, flat])
def test_one_mask(space, form):
    (mask,), (action,) = masks_and_actions(space, 1)
    spec = ts.from_gymnasium(space)
    assert_allows_only(spec, form(mask), action)
    spec.update_mask(form(mask))
    assert spec == ts.MultiCategorical(space.nvec, start=space.start, mask=form(mask))
    assert_allows_only(spec, None, action)
    assert_allows_only(spec, spec.mask, action)
    assert spec.enumerate(use_mask=True).equal(action[None])
    assert ts.from_json(ts.to_json(spec)) == pickle.loads(pickle.dumps(spec)) == spec
    for row, part in zip(spec, action, strict=True):
        assert row.rand().equal(part)
        assert ts.from_json(ts.to_json(row)) == row


@pytest.mark.parametrize("count", [2, 3])
def test_a_batch_of_masks(space, count):
    masks, actions = masks_and_actions(space, count)
    spec, rows = ts.from_gymnasium(space), list(map(flat, masks))
    for batch in masks, tuple(masks), rows, tuple(rows), np.stack(rows):
        assert_allows_only(spec, batch, actions)
        assert spec.expand(count, *spec.shape).rand(mask=batch).equal(actions)


def test_the_masks_of_a_vector_environment(space):
    masks, actions = masks_and_actions(space, 2)

    class Env(gym.Env):
        observation_space = action_space = space

        def reset(self, seed=None, options=None):
            return space.sample(), {"action_mask": masks[seed]}

    _, info = gym.vector.SyncVectorEnv([Env, Env]).reset(seed=0)
    assert_allows_only(ts.from_gymnasium(space), info["action_mask"], actions)


def test_rows_that_differ_obey_the_laws_and_fall_back():
    spec = ts.MultiCategorical([[3, 2], [1, 2]])
    assert spec.rand(mask=[0, 1, 0, 0, 0, 1, 0, 1], fallback=-1).tolist() == [[1, -1], [0, 1]]
    with pytest.raises(ts.SpecError, match="allows nothing"):
        spec.rand(mask=[0, 1, 0, 0, 0, 1, 0, 1])
    spec.update_mask([0, 1, 1, 1, 0, 1, 1, 1])
    check_laws(spec)
    with pytest.raises(ts.SpecError, match="TorchRL"):
        ts.to_torchrl(spec)


@pytest.mark.parametrize(
    "mask",
    [
        np.ones(5),
        np.ones(9),
        (np.ones(2), np.ones(3)),
        nested([[3, 2], [2, 3]], [[0, 0], [0, 0]]),
        nested([[2, 3]], [[0, 0]]),
        nested([[2, 3], [3, 2, 1]], [[0, 0], [0, 0, 0]]),
        nested([[2, 3], [5, 5]], [[0, 0], [0, 0]]),
    ],
)
def test_a_mask_for_other_groups_is_refused(mask):
    spec = ts.MultiCategorical([[2, 3], [3, 2]])
    for call in spec.rand, spec.update_mask:
        with pytest.raises(ts.SpecError):
            call(mask=mask)


def test_a_flat_mask_compiles():
    spec = ts.MultiCategorical([[3, 2], [1, 2]])

    def act(params, mask):
        return ts.distribution(spec, params, mask, 0).mode, spec.rand(mask=mask, fallback=0)

    mask = torch.tensor([[0, 1, 0, 0, 1, 1, 1, 0]]).bool()
    for action in torch.compile(act, fullgraph=True, backend="eager")(torch.zeros(1, 8), mask):
        assert action.tolist() == [[[1, 1], [0, 0]]]
