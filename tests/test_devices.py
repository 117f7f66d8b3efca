"""Specs on a second device: a simulated one everywhere, and CUDA where there is one."""

import io
import os
import subprocess
import sys

import pytest
import torch
from hypothesis import example, given
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import tensorspecs as ts
from tensorspecs.testing import TENSOR_KINDS, specs
from tensorspecs.testing.values import disturbed, identical, leaves, map_tensors

# The simulated device takes over torch's one slot for good, so it gets a process of its own.
SIMULATED = "TENSORSPECS_SIMULATE" in os.environ
if SIMULATED:
    import simdevice  # noqa: F401

DEVICE = torch.device("sim:3" if SIMULATED else "cuda:0")
on_device = pytest.mark.skipif(not (SIMULATED or torch.cuda.is_available()), reason="needs CUDA")
KINDS = (*TENSOR_KINDS, "Composite", "Tuple", "Sequence", "OneOf", "Graph", "Choice", "Stacked")


@pytest.mark.skipif(SIMULATED, reason="this is the process that it starts")
def test_this_file_passes_on_the_simulated_device():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__]
    run = subprocess.run(
        command, env=os.environ | {"TENSORSPECS_SIMULATE": "1"}, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout
    assert " passed, 1 skipped" in run.stdout


class Traffic(TorchDispatchMode):
    """Records the operations that touch the device, and those that wait for it or copy to it."""

    WAITING = ("_local_scalar_dense", "nonzero", "equal", "is_nonzero", "masked_select", "unique")

    def __init__(self):
        super().__init__()
        self.touches, self.stalls = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        tensors = [x for x in tree_leaves((args, kwargs, result)) if isinstance(x, torch.Tensor)]
        if any(x.device.type == DEVICE.type for x in tensors):
            self.touches.append(func)
            crosses = any(x.is_cpu and (x.ndim or "copy" in str(func)) for x in tensors)
            if crosses or func.overloadpacket.__name__ in self.WAITING:
                self.stalls.append(func)
        return result


@on_device
def test_traffic_is_noticed():
    x = torch.ones(2, device=DEVICE)
    for call in (lambda: bool(x.any()), x.cpu, lambda: torch.ones(2).to(DEVICE)):
        with Traffic() as traffic:
            call()
        assert traffic.stalls


@on_device
@given(specs(KINDS))
def test_structure_never_touches_the_device(spec):
    with Traffic() as traffic:
        moved = spec.to(DEVICE).double().expand(2, *spec.shape)[0].clone()
        file = io.BytesIO()
        torch.save(moved, file)
        assert torch.load(io.BytesIO(file.getvalue())) == moved
        assert str(DEVICE) in repr(moved)
    assert not traffic.touches


@on_device
@given(specs(KINDS))
def test_values_on_the_device_get_the_hosts_answers(spec):
    moved = spec.to(DEVICE)
    sample = moved.rand((3,))
    assert {x.device for x in leaves(sample) if isinstance(x, torch.Tensor)} <= {DEVICE}
    assert spec.is_in(sample)
    value = disturbed(spec.rand((3,)))
    there = map_tensors(value, torch.clone).to(DEVICE)
    assert moved.valid(there).tolist() == moved.valid(value).tolist() == spec.valid(value).tolist()
    assert str(moved.check(there)) == str(spec.check(value)) or not SIMULATED
    assert identical(moved.project(there), spec.project(value)) or not SIMULATED


@on_device
@example(ts.Sequence(ts.Unbounded(())))
@example(ts.Graph(ts.Unbounded(()), ts.Categorical(2)))
@given(specs(KINDS).filter(lambda spec: "Text" not in repr(spec)))
def test_after_a_first_call_nothing_waits_or_copies(spec):
    spec = spec.to(DEVICE)

    def step():
        sample = spec.rand((3,), fallback=0)
        return spec.zero(), spec.valid(sample), spec.project(sample, fallback=0)

    step()
    with Traffic() as traffic:
        step()
    assert not traffic.stalls


@on_device
@pytest.mark.parametrize(
    "spec", [ts.Categorical(5), ts.OneHot(5), ts.MultiCategorical([2, 3]), ts.MultiOneHot([2, 3])]
)
@pytest.mark.parametrize("dtype", [torch.bool, torch.int8])
def test_a_new_mask_on_the_device_stays_there(spec, dtype):
    spec = spec.expand(4, *spec.shape).to(DEVICE)
    mask = torch.tensor([0, 1, 0, 0, 1], dtype=dtype).repeat(4, 1).to(DEVICE)
    spec.project(spec.rand(mask=mask), mask)
    with Traffic() as traffic:
        spec.update_mask(mask)
        sample = spec.rand(mask=mask, fallback=0)
        ok = spec.valid(spec.project(sample, fallback=0), mask)
    assert not traffic.stalls
    assert ok.all()
    assert spec.to("cpu").is_in(sample.cpu())


@on_device
def test_a_write_to_bounds_on_the_device_is_seen():
    spec = ts.Bounded(0, 1, (2,), DEVICE)
    assert spec.project(spec.zero()).tolist() == [0, 0]
    spec.low[1] = 0.5
    assert spec.project(spec.zero()).tolist() == [0, 0.5]
