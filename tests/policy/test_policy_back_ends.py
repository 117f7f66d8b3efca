"""The policy functions under torch.compile, and on a device that is not the spec's."""

import math

import pytest
import torch
from torch.distributions import kl_divergence
from torch.testing import assert_close

import tensorspecs as ts

CASES = {
    "Bounded": lambda: (ts.Bounded([0, 1, 2, -math.inf], [1, math.inf, 2, math.inf]), None),
    "whole": lambda: (ts.Bounded([0, 5], [3, 9999], dtype=torch.int32), None),
    "MultiCategorical": lambda: (ts.MultiCategorical([2, 3], start=[1, 0]), [0, 1, 1, 0, 1]),
    "dict": lambda: (
        ts.Composite(a=ts.MultiOneHot([2, 1]), c=ts.Unbounded(1), data_cls=dict),
        {"a": [0, 1, 1]},
    ),
    "Simplex": lambda: (ts.Simplex(3), None),
    "TensorDict": lambda: (ts.Tuple([ts.Binary(2), ts.Bounded(0, 2, (1,))]), None),
    "OneOf": lambda: (ts.OneOf([ts.Categorical(2), ts.Bounded(0, 1, (1,))]), {"index": [1, 1]}),
    "Stacked": lambda: (ts.Stacked(ts.Categorical(2), ts.Categorical(3)), None),
}


def as_tensors(mask, device):
    if isinstance(mask, dict):
        return {key: as_tensors(flags, device) for key, flags in mask.items()}
    return mask and torch.tensor(mask, dtype=torch.bool, device=device)


def everything(spec, v, params, mask):
    value = ts.from_unit(spec, ts.to_unit(spec, ts.from_features(spec, v)))
    policy = ts.distribution(spec, params, mask, fallback=1)
    results = {
        "features": ts.to_features(spec, value),
        "log_prob": policy.log_prob(policy.mode),
        "entropy": policy.entropy(),
        "kl": kl_divergence(policy, ts.distribution(spec, params / 2, mask, fallback=1)),
    }
    return results, policy.rsample() if policy.has_rsample else policy.sample()


NEED_RECENT_TORCH = {
    case: pytest.param(case, marks=pytest.mark.needs("full compile"))
    for case in ("OneOf", "Stacked")
}


@pytest.mark.parametrize("case", [NEED_RECENT_TORCH.get(case, case) for case in CASES])
def test_all_compiles_as_one_graph(case):
    torch.compiler.reset()
    spec, mask = CASES[case]()
    v, params = torch.randn(3, ts.feature_dim(spec)), torch.randn(3, ts.param_dim(spec))
    arguments = (spec, v, params.requires_grad_(), as_tensors(mask, "cpu"))
    results, sample = torch.compile(everything, fullgraph=True, backend="eager")(*arguments)
    assert_close(results, everything(*arguments)[0])
    spec.assert_is_in(sample, mask)


def test_compiled_code_follows_the_spec_that_it_is_given():
    torch.compiler.reset()
    compiled = torch.compile(ts.to_features, fullgraph=True, backend="eager")
    for nvec in ([2, 3], [3, 2], [4, 3]):
        spec, x = ts.MultiCategorical(nvec), torch.tensor([1, 1])
        assert torch.equal(compiled(spec, x), ts.to_features(spec, x))


@pytest.mark.parametrize("case", CASES)
def test_results_are_on_the_device_of_the_values_and_no_value_is_read(case):
    spec, mask = CASES[case]()
    v, params = (torch.zeros(3, dim(spec), device="meta") for dim in (ts.feature_dim, ts.param_dim))
    results, sample = everything(spec, v, params, as_tensors(mask, "meta"))
    assert all(x.is_meta for x in (*results.values(), ts.to_features(spec, sample)))
    assert getattr(sample, "device", None) in (None, v.device)
