"""Distributions on a second device: a simulated one everywhere, and CUDA where there is one."""

import math
import os
import subprocess
import sys

import pytest
import torch
from torch.distributions import kl_divergence
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import tensorspecs as ts

# The simulated device takes over torch's one slot for good, so it gets a process of its own.
SIMULATED = "TENSORSPECS_SIMULATE" in os.environ
if SIMULATED:
    import simdevice  # noqa: F401

DEVICE = torch.device("sim:3" if SIMULATED else "cuda:0")
on_device = pytest.mark.skipif(not (SIMULATED or torch.cuda.is_available()), reason="needs CUDA")

#: Each spec, and the flags of its mask.
CASES = {
    "Categorical": (ts.Categorical(4, start=-1), [0, 1, 1, 0]),
    "skewed groups": (ts.MultiCategorical([2, 3] * 6 + [300]), [0, 1] * 165),
    "empty group": (ts.MultiOneHot([2, 3]), [0, 0, 1, 0, 1]),
    "Binary": (ts.Binary(2), [[0, 1], [1, 1]]),
    "closed": (ts.Bounded(-1, 0.1, (2,)), None),
    "mixed": (ts.Bounded([0, 1, 2, -math.inf], [1, math.inf, 2, math.inf]), None),
    "Unbounded": (ts.Unbounded(2), None),
    "integers": (ts.Bounded([0, 5], [3, 9999], dtype=torch.int32), None),
    "Simplex": (ts.Simplex(3), None),
    "OneOf": (ts.OneOf([ts.Categorical(2), ts.Bounded(0, 1, (1,))]), None),
    "tree": (ts.Tuple([ts.Categorical(2), ts.Bounded(0, 1, (1,))] * 2), None),
}
NOT_ON_MPS = {"special_log_ndtr", "scatter_reduce", "_standard_gamma", "_sample_dirichlet"}


@pytest.mark.skipif(SIMULATED, reason="this is the process that it starts")
@pytest.mark.needs("simulated device")
def test_this_file_passes_on_the_simulated_device():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__]
    run = subprocess.run(
        command, env=os.environ | {"TENSORSPECS_SIMULATE": "1"}, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout
    assert " passed, 1 skipped" in run.stdout


class Operations(TorchDispatchMode):
    """Records the device's kernels, dtypes and waits. Uniform draws may be fixed at `u`."""

    WAITING = ("_local_scalar_dense", "is_nonzero", "nonzero", "equal", "lift_fresh")

    def __init__(self, u=None):
        super().__init__()
        self.u, self.kernels, self.waits, self.dtypes = u, [], [], set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result, name = func(*args, **kwargs or {}), func.overloadpacket.__name__
        if self.u is not None and name in ("rand", "rand_like", "uniform_"):
            result.fill_(self.u)
        tensors = [x for x in tree_leaves((args, kwargs, result)) if isinstance(x, torch.Tensor)]
        if func.namespace == "aten" and any(not x.is_cpu for x in tensors):
            self.dtypes |= {x.dtype for x in tensors}
            if name in self.WAITING or any(
                x.is_cpu and (x.ndim or "copy" in name) for x in tensors
            ):
                self.waits.append(name)
            elif not func.is_view and name != "_unsafe_view":
                self.kernels.append(name)
        return result


def arguments(case):
    spec, flags = CASES[case]
    mask = flags and torch.tensor(flags, dtype=torch.bool).to(DEVICE)
    return spec.to(DEVICE), torch.randn(5, ts.param_dim(spec)).to(DEVICE), mask


def use(spec, params, mask):
    policy = ts.distribution(spec, params, mask, fallback=0)
    action = policy.sample()
    return action, policy.log_prob(action), policy.entropy(), kl_divergence(policy, policy)


def warmed_up(call):
    call()
    with Operations() as operations:
        call()
    return operations


@on_device
@pytest.mark.parametrize("case", CASES)
def test_the_scores_are_those_of_the_host_and_nothing_waits(case):
    spec, params, mask = arguments(case)
    action, *scores = use(spec, params, mask)
    on_host = ts.distribution(spec, params.cpu(), CASES[case][1], fallback=0)
    want = [on_host.log_prob(action.cpu()), on_host.entropy(), torch.zeros(5)]
    assert_close([x.cpu() for x in scores], want, rtol=1e-4, atol=1e-4)
    operations = warmed_up(lambda: use(spec, params, mask))
    assert operations.kernels
    assert not operations.waits


@on_device
@pytest.mark.parametrize("case", CASES)
def test_nothing_is_used_that_mps_lacks(case, monkeypatch):
    for module in ("boxes", "categorical", "dirichlet"):
        name = f"tensorspecs.distributions.{module}.widest_float"
        monkeypatch.setattr(name, lambda device: torch.float32)
    spec, params, mask = arguments(case)
    with Operations() as operations:
        _, log_prob, entropy, _ = use(spec.clone(), params, mask)
    assert (log_prob + entropy).cpu().isfinite().all()
    assert torch.float64 not in operations.dtypes
    assert not {*NOT_ON_MPS, "random_", "randint"} & set(operations.kernels)


@on_device
@pytest.mark.parametrize("u", [0, 1])
@pytest.mark.parametrize("case", CASES)
def test_both_ends_of_a_uniform_draw_give_an_action_that_is_possible(case, u):
    spec, params, mask = arguments(case)
    with Operations(u):
        _, log_prob, *_ = use(spec, params, mask)
    assert log_prob.cpu().isfinite().all()


@on_device
@pytest.mark.parametrize("case", CASES)
def test_the_mode_and_the_scores_need_no_search_which_onnx_lacks(case):
    def evaluate():
        policy = ts.distribution(spec, params, mask, fallback=0)
        policy.log_prob(policy.mode)

    spec, params, mask = arguments(case)
    with Operations() as operations:
        evaluate()
    assert "searchsorted" not in operations.kernels


@on_device
@pytest.mark.parametrize(
    "make",
    [lambda i: ts.Bounded(-1, 1 + i, (3,)), lambda i: ts.Categorical(2 + i), ts.Binary, ts.OneHot],
    ids=["Bounded", "Categorical", "Binary", "OneHot"],
)
def test_the_kernels_do_not_grow_with_the_number_of_like_leaves(make):
    def kernels(count):
        spec = ts.Composite({str(i): make(i + 1) for i in range(count)}).to(DEVICE)
        params = torch.randn(5, ts.param_dim(spec)).to(DEVICE)
        mask = None
        if not spec.dtype.is_floating_point:
            shapes = {key: leaf._mask_shape for key, leaf in spec.items()}
            mask = {key: (torch.rand(5, *dims) < 0.8).to(DEVICE) for key, dims in shapes.items()}
        operations = warmed_up(lambda: use(spec, params, mask))
        assert not operations.waits
        return len(operations.kernels)

    assert kernels(4) == kernels(32)
