"""The checks of the self-test. Each takes a device, and says in a few words what it found."""

import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import tensorspecs as ts
from tensorspecs.core.nested import plain
from tensorspecs.testing.laws import check_laws, expect
from tensorspecs.testing.values import disturbed, examples, identical, map_tensors, tensor_examples

_DRAWS = 40_000


#: These read values on the host, to return them or to size a result. `lift_fresh` is the last
#: step of `torch.tensor(data, device=...)`.
_WAITING = {
    *("_local_scalar_dense", "is_nonzero", "equal", "lift_fresh"),
    *("nonzero", "masked_select", "_unique2", "unique_dim", "unique_consecutive", "bincount"),
}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}


class Traffic(TorchDispatchMode):
    """Records the names of the operations that touch a type of device.

    Attributes:
        touches: All of them.
        waits: Those that wait for the device, or copy between it and the host.
        kernels: The others, but for views and allocations.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.device_type = device.type
        self.touches: list[str] = []
        self.waits: list[str] = []
        self.kernels: list[str] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        name = func.overloadpacket.__name__
        tensors = [x for x in tree_leaves((args, kwargs, result)) if isinstance(x, Tensor)]
        if func.namespace != "aten" or all(x.device.type != self.device_type for x in tensors):
            return result
        self.touches.append(name)
        crosses = any(x.is_cpu and (x.ndim or "copy" in name) for x in tensors)
        by_flags = name in _INDEXING and any(
            i is not None and i.dtype is torch.bool for i in args[1]
        )
        if crosses or by_flags or name in _WAITING:
            self.waits.append(name)
        elif not (func.is_view or "empty" in name or name == "_unsafe_view"):
            self.kernels.append(name)
        return result


def warm_traffic(call: Callable[[], object], device: torch.device) -> Traffic:
    """The traffic of a call that has run before, and so has its parameters on the device."""
    call()
    traffic = Traffic(device)
    with traffic:
        call()
    return traffic


class NotApplicableError(Exception):
    """The check has no meaning on this device."""


def _for_each(specs: dict[str, ts.TensorSpec], check: Callable[[Any], None]) -> str:
    """Check all specs, even after a failure, so that one report tells of everything."""
    failures = []
    for name, spec in specs.items():
        try:
            check(spec)
        except Exception as error:
            failures.append(f"{name}: {(str(error) or repr(error)).splitlines()[-1]}")
    expect(not failures, "; ".join(failures))
    return f"{len(specs)} specs"


def _expect_close(on_device: Tensor, on_cpu: Tensor, what: str) -> None:
    tolerance = 0.0
    if on_cpu.is_floating_point():
        tolerance = max(1e-3, 4 * torch.finfo(on_cpu.dtype).eps)
    close = torch.isclose(
        on_device.cpu().double(), on_cpu.double(), tolerance, tolerance, equal_nan=True
    )
    expect(close.all(), f"{what} differs from the CPU's")


def laws(device: torch.device) -> str:
    """The ten laws hold for every kind on the device."""
    return _for_each(examples(), lambda spec: check_laws(spec.to(device)))


def values(device: torch.device) -> str:
    """Checks, projections and features give what they give on the CPU."""

    def check(spec: Any) -> None:
        moved, value = spec.to(device), disturbed(spec.rand((64,)))
        on_device = value.to(device)
        expect(identical(moved.valid(on_device), spec.valid(value)), "valid differs from the CPU's")
        expect(moved.is_in(on_device) == spec.is_in(value), "is_in differs from the CPU's")
        for call in (type(spec).project, ts.to_features, ts.to_unit):
            _expect_close(call(moved, on_device), call(spec, value), call.__name__)

    return _for_each(tensor_examples(), check)


def distributions(device: torch.device) -> str:
    """Scores and entropies are those of the CPU, and gradients are finite."""

    def check(spec: Any) -> None:
        params = torch.randn(64, ts.param_dim(spec), device="cpu")
        on_device = params.to(device, copy=True).requires_grad_()
        policy, reference = (
            ts.distribution(spec.to(device), on_device),
            ts.distribution(spec, params),
        )
        action = policy.sample()
        expect(spec.is_in(action), "a sample is no member")
        scores = policy.log_prob(action)
        on_host = map_tensors(plain(action), Tensor.cpu)
        _expect_close(scores.detach(), reference.log_prob(on_host), "log_prob")
        _expect_close(policy.entropy().detach(), reference.entropy(), "entropy")
        (gradient,) = torch.autograd.grad(scores.sum(), on_device)
        expect(gradient.isfinite().all(), "a gradient is not finite")

    return _for_each(tensor_examples() | {"Composite": examples()["Composite"]}, check)


def _expect_shares(draws: Tensor, shares: list[float], what: str) -> None:
    """Each count is within five standard deviations, which fails once in a million times."""
    counts = draws.cpu().long().flatten().bincount(minlength=len(shares)).tolist()
    means = [share * draws.numel() for share in shares]
    fair = all(abs(n - mean) <= 5 * math.sqrt(mean) for n, mean in zip(counts, means, strict=True))
    expect(fair, f"{what} has the counts {counts}")


def _draws(device: torch.device) -> dict[str, tuple[Callable[[], Tensor], list[float]]]:
    """Calls that give many small integers, with the share that each integer should have."""
    size, move = (_DRAWS,), ts.Categorical(5, device=device)
    legal = torch.tensor([1, 1, 0, 1, 1], dtype=torch.bool, device=device)
    rows, quarters = legal.repeat(_DRAWS, 1), [0.25, 0.25, 0, 0.25, 0.25]
    groups, box = ts.MultiCategorical([4, 3], device=device), ts.Bounded(0, 4, (), device)
    wide = ts.Bounded(0, 2**32 - 1, (), device, torch.int64)
    logits = torch.tensor([1.0, 2, 9, 3, 4], device=device).log()
    return {
        "Categorical": (lambda: move.rand(size), [0.2] * 5),
        "one mask": (lambda: move.rand(size, legal, fallback=0), quarters),
        "a mask for each row": (lambda: move.rand(mask=rows, fallback=0), quarters),
        "MultiCategorical": (lambda: groups.rand(size)[:, 0], [0.25] * 4),
        "Bounded": (lambda: box.rand(size).clamp(max=3), [0.25] * 4),
        "the low bits of a wide range": (lambda: wide.rand(size) % 4, [0.25] * 4),
        "a distribution": (
            lambda: ts.distribution(move, logits, legal, fallback=0).sample(size),
            [0.1, 0.2, 0, 0.3, 0.4],
        ),
    }


def fairness(device: torch.device) -> str:
    """Samplers draw each value as often as they should, and stay within their bounds."""
    draws = _draws(device)
    for what, (draw, shares) in draws.items():
        _expect_shares(draw(), shares, what)
    box = ts.Bounded(-1, 0.1, (2**24,), device)
    rounds = 16 if device.type in ("cuda", "mps") else 1  # a bound is hit once in 2**25 draws
    expect(all(box.is_in(box.rand()) for _ in range(rounds)), "a sample lies beyond its bound")
    return f"{len(draws)} samplers, {_DRAWS:,} draws each"


def waits(device: torch.device) -> str:
    """A training step never makes the host wait for the device, and `is_in` at most once."""
    if device.type == "cpu":
        raise NotApplicableError("the host waits for nothing")

    def check(spec: Any) -> None:
        spec = spec.to(device)
        params = torch.zeros(8, ts.param_dim(spec), device=device)
        x = spec.rand((8,), fallback=0)

        def step() -> None:
            spec.valid(spec.project(spec.rand((8,), fallback=0), fallback=0))
            ts.to_features(spec, ts.to_unit(spec, x))
            policy = ts.distribution(spec, params, fallback=0)
            policy.log_prob(policy.sample()) + policy.log_prob(policy.mode) + policy.entropy()

        found = warm_traffic(step, device).waits
        expect(not found, f"a step waits in {found}")
        found = warm_traffic(lambda: spec.is_in(x), device).waits
        expect(len(found) <= 1, f"is_in waits in {found}")

    return _for_each(tensor_examples() | {"Composite": examples()["Composite"]}, check)


_LOAD = """
import sys, torch, tensorspecs as ts
spec = torch.load(sys.argv[1] + "/spec.pt", map_location="cpu")
assert spec == ts.load(sys.argv[1] + "/spec.json", device="cpu") and spec.is_in(spec.rand())
print(ts.to_json(spec))
"""


def files(device: torch.device) -> str:
    """A spec saved from the device loads in a process that cannot see the device."""
    spec: Any = ts.Composite(examples()).to(device)
    spec["Categorical"].update_mask(torch.tensor([0, 1, 1, 0, 1], dtype=torch.bool, device=device))
    spec.rand()
    with tempfile.TemporaryDirectory() as folder:
        torch.save(spec, Path(folder, "spec.pt"))
        ts.save(spec, Path(folder, "spec.json"))
        hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
        command = [sys.executable, "-c", _LOAD, folder]
        run = subprocess.run(command, env=hidden, capture_output=True, text=True)
    expect(run.returncode == 0, run.stderr)
    expect(ts.from_json(run.stdout) == spec.cpu(), "the loaded spec differs")
    return "torch.save and JSON, in another process"


def _step(device: torch.device) -> tuple[Any, Callable[[Tensor], tuple[Any, ...]]]:
    """A spec, and an agent's step under a mask with a row for each of 5 moves."""
    entries = {"move": ts.Categorical(5), "aim": ts.Bounded(-1, [1, 2])}
    spec = ts.Composite(entries, data_cls=dict).to(device)
    params = torch.zeros(5, ts.param_dim(spec), device=device)

    def step(legal: Tensor) -> tuple[Any, ...]:
        mask = {"move": legal}
        drawn = spec.rand(mask=mask, fallback=0)
        projected = spec.project(spec.zero((5,)), mask, fallback=0)
        chosen = ts.distribution(spec, params, mask, fallback=0).sample()
        return spec.valid(drawn, mask), drawn, projected, chosen

    return spec, step


def _expect_moves(spec: Any, results: tuple[Any, ...], legal: Tensor) -> None:
    valid, *actions = results
    expect(valid.all() and all(map(spec.is_in, actions)), "an action is no member")
    moves = legal.int().argmax(-1)
    expect(all(torch.equal(action["move"], moves) for action in actions), "a move is illegal")


def compiled(device: torch.device) -> str:
    """A masked step compiles to one graph, whose samples are legal and fair."""
    if device.type not in ("cpu", "cuda", "mps", "xpu"):
        raise NotApplicableError("Inductor has no back end for this device")
    (spec, step), draws = _step(device), _draws(device)

    def everything(legal: Tensor) -> tuple[Any, list[Tensor]]:
        return step(legal), [draw() for draw, _ in draws.values()]

    legal = torch.eye(5, dtype=torch.bool, device=device)
    everything(legal)
    run = torch.compile(everything, fullgraph=True)
    for shift in range(2):
        results, samples = run(legal.roll(shift, 0))
        _expect_moves(spec, results, legal.roll(shift, 0))
    for sample, (what, (_, shares)) in zip(samples, draws.items(), strict=True):
        _expect_shares(sample, shares, what)
    return "one graph; fair samples"


def cuda_graph(device: torch.device) -> str:
    """A captured step follows a new mask and draws new samples at each replay."""
    if device.type != "cuda":
        raise NotApplicableError("needs CUDA")
    (spec, step), legal = _step(device), torch.eye(5, dtype=torch.bool, device=device)
    with torch.cuda.device(device):
        step(legal)
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            results = step(legal)
        aims = []
        for _ in range(3):
            legal.copy_(legal.roll(1, 0))
            graph.replay()
            _expect_moves(spec, results, legal)
            aims.append(results[1]["aim"].clone())
    expect(not torch.equal(aims[0], aims[1]), "a replay repeats its samples")
    return "3 replays, each with a new mask"


CHECKS = {
    "the ten laws": laws,
    "verdicts, projections and features as on the CPU": values,
    "distributions as on the CPU": distributions,
    "fair samples": fairness,
    "no waits for the device": waits,
    "saved on the device, loaded without it": files,
    "torch.compile": compiled,
    "CUDA graph capture and replay": cuda_graph,
}
