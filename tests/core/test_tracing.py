"""Nothing that a tracer made is cached, and no value is baked into a trace."""

import math
import warnings

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import tensorspecs as ts
from tensorspecs.core.nested import shallow_copy
from tensorspecs.testing.values import identical

SPECS = {
    "Bounded": lambda: ts.Bounded(-1, 1, (3,)),
    "tensor bounds": lambda: ts.Bounded([0, -math.inf], [1, 2]),
    "integers": lambda: ts.Bounded(0, 9, (2,), dtype=torch.int32),
    "masked": lambda: ts.Categorical(3, mask=[1, 0, 1]),
    "groups": lambda: ts.MultiCategorical([2, 3], mask=[1, 1, 0, 1, 1]),
    "one-hots": lambda: ts.MultiOneHot([2, 3]),
    "tree": lambda: ts.Composite(
        {name: ts.Bounded(-1, [1, 2]) for name in "abcd"}, move=ts.OneHot(3), data_cls=dict
    ),
}


def use(spec, x):
    policy = ts.distribution(spec, torch.ones(ts.param_dim(spec)), fallback=0)
    results = [spec.valid(x), spec.project(shallow_copy(x), fallback=0), ts.to_unit(spec, x)]
    return (*results, ts.to_features(spec, x), policy.log_prob(x), policy.entropy())


def in_fake_mode(call):
    with FakeTensorMode(allow_non_fake_inputs=True):
        call()


def in_jit_trace(call):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.jit.trace(lambda t: t + call()[-1], torch.zeros(()), check_trace=False)


TRACERS = {
    "fake": in_fake_mode,
    "make_fx": lambda call: make_fx(lambda t: t + call()[-1])(torch.zeros(())),
    "grad": lambda call: torch.func.grad(lambda t: t + call()[-1])(torch.zeros(())),
    "vmap": lambda call: torch.vmap(lambda t: t + call()[-1])(torch.zeros(2)),
    "jit": in_jit_trace,
}


def cached_tensors(thing, seen):
    if isinstance(thing, torch.Tensor):
        yield thing
    elif id(thing) not in seen and not isinstance(thing, type):
        seen.add(id(thing))
        parts = getattr(thing, "__dict__", thing)
        parts = list(parts.values()) if isinstance(parts, dict) else parts
        for part in parts if isinstance(parts, list | tuple) else ():
            yield from cached_tensors(part, seen)


@pytest.mark.parametrize("tracer", TRACERS.values(), ids=TRACERS)
@pytest.mark.parametrize("build", SPECS.values(), ids=SPECS)
def test_a_tracer_leaves_nothing_behind(build, tracer):
    spec, x = build(), build().rand()
    before = {id(tensor) for tensor in cached_tensors(spec, set())}
    tracer(lambda: use(spec, x))
    assert {id(tensor) for tensor in cached_tensors(spec, set())} == before
    assert identical(use(spec, x), use(build(), x))


@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_a_trace_follows_its_inputs(pre_dispatch):
    move, code, eye = ts.Categorical(4), ts.OneHot(4), torch.eye(4, dtype=torch.bool)

    def step(mask, scores):
        return move.rand(mask=mask), code.project(scores)

    traced = make_fx(step, pre_dispatch=pre_dispatch)(eye, eye[0].float())
    drawn, projected = traced(eye.flip(0), eye[2].float())
    assert (drawn.tolist(), projected.tolist()) == ([3, 2, 1, 0], eye[2].tolist())


def test_bounds_can_be_read_and_edits_seen_under_a_transform():
    spec = ts.Bounded(-1, 2, (2,))
    assert torch.func.grad(lambda x: (x * spec.high).sum())(torch.ones(2)).tolist() == [2, 2]
    spec.high[0] = 0.5
    assert torch.func.grad(lambda x: spec.project(x).sum())(torch.ones(2)).tolist() == [0, 1]
    assert spec == ts.Bounded(-1, [0.5, 2])


def test_compiled_code_refuses_an_additive_mask():
    spec = ts.Categorical(3)
    act = torch.compile(lambda m: spec.rand(mask=m, fallback=0), backend="eager", fullgraph=True)
    with pytest.raises(RuntimeError, match="a mask holds 0 or 1"):
        act(torch.tensor([0, -math.inf, -math.inf]))


def test_the_default_device_is_ignored():
    spec = ts.Composite({name: build() for name, build in SPECS.items()})
    spec["wide"] = ts.Bounded(0, 2**50, (2,), dtype=torch.int64)
    spec["weights"], params = ts.Simplex(3), torch.zeros(ts.param_dim(spec) + 3)
    with torch.device("meta"):
        values = [spec.rand((2,)), ts.distribution(spec, params).sample()]
        values += [spec.encode(spec.to_numpy(values[1])), spec.project(values[0])]
        values += [ts.from_features(spec, ts.to_features(spec, values[0]))]
    assert all(x.is_cpu for value in values for x in value.values(True, True))
