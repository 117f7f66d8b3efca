"""Specs on a second device: a simulated one everywhere, and CUDA where there is one."""

import io
import os
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import example, given

import tensorspecs as ts
from tensorspecs.testing import TENSOR_KINDS, laws, specs
from tensorspecs.testing.__main__ import main
from tensorspecs.testing.device_checks import Traffic, warm_traffic
from tensorspecs.testing.values import disturbed, examples, leaves, map_tensors, tensor_examples

# The simulated device takes over torch's one slot for good, so it gets a process of its own.
SIMULATED = "TENSORSPECS_SIMULATE" in os.environ
if SIMULATED:
    import simdevice  # noqa: F401

DEVICE = torch.device("sim:0" if SIMULATED else "cuda:0")
on_device = pytest.mark.skipif(not (SIMULATED or torch.cuda.is_available()), reason="needs CUDA")
KINDS = (*TENSOR_KINDS, "Composite", "Tuple", "Sequence", "OneOf", "Graph", "Choice", "Stacked")


@pytest.mark.skipif(SIMULATED, reason="this is the process that it starts")
@pytest.mark.needs("simulated device")
def test_this_file_passes_on_the_simulated_device():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__]
    run = subprocess.run(
        command, env=os.environ | {"TENSORSPECS_SIMULATE": "1"}, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout
    assert " passed, 1 skipped" in run.stdout


WAITS = {
    "bool": lambda x: bool(x.any()),
    "to the host": lambda x: x.cpu(),
    "from the host": lambda x: torch.ones(2).to(DEVICE),
    "torch.tensor": lambda x: torch.tensor([1, 2], device=DEVICE),
    "tolist": lambda x: x.tolist(),
    "boolean index": lambda x: x[x > 0],
}


@on_device
@pytest.mark.parametrize("wait", WAITS.values(), ids=WAITS)
def test_a_wait_is_noticed(wait):
    x = torch.ones(2, device=DEVICE)
    assert warm_traffic(lambda: wait(x), DEVICE).waits
    quiet = warm_traffic(lambda: (x + 1).view(1, 2), DEVICE)
    assert (quiet.kernels, quiet.waits) == (["add"], [])


@on_device
@given(specs(KINDS))
def test_structure_never_touches_the_device(spec):
    with Traffic(DEVICE) as traffic:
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
    places = [
        [(v.key, v.index, v.count) for v in report.violations]
        for report in (moved.check(there), spec.check(value))
    ]
    assert places[0] == places[1]
    projections = moved.project(there), spec.project(value)
    for got, expected in zip(*map(leaves, projections), strict=True):
        if isinstance(got, torch.Tensor):  # a GPU sums in its own order
            torch.testing.assert_close(got.cpu(), expected, equal_nan=True)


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
    with Traffic(DEVICE) as traffic:
        step()
    assert not traffic.waits


@on_device
@pytest.mark.parametrize(
    "spec", [ts.Categorical(5), ts.OneHot(5), ts.MultiCategorical([2, 3]), ts.MultiOneHot([2, 3])]
)
@pytest.mark.parametrize("dtype", [torch.bool, torch.int8])
def test_a_new_mask_on_the_device_stays_there(spec, dtype):
    spec = spec.expand(4, *spec.shape).to(DEVICE)
    mask = torch.tensor([0, 1, 0, 0, 1], dtype=dtype).repeat(4, 1).to(DEVICE)
    spec.project(spec.rand(mask=mask), mask)
    with Traffic(DEVICE) as traffic:
        spec.update_mask(mask)
        sample = spec.rand(mask=mask, fallback=0)
        ok = spec.valid(spec.project(sample, fallback=0), mask)
    assert not traffic.waits
    assert ok.all()
    assert spec.to("cpu").is_in(sample.cpu())


@on_device
def test_conversions_show_a_wrong_value_without_a_wait():
    move, arm = ts.Categorical(2, device=DEVICE), ts.Bounded(0, 1, (2,), DEVICE)
    fine, diverged = torch.zeros(2).to(DEVICE), torch.tensor([0, torch.nan]).to(DEVICE)
    impossible, hot = torch.tensor(2).to(DEVICE), torch.tensor([False, True]).to(DEVICE)

    def convert():
        ts.from_features(move, fine), move.to_one_hot_spec().to_categorical(hot)
        shown = ts.from_unit(arm, diverged), ts.from_features(arm, diverged)
        return [*shown, ts.to_features(move, impossible)]

    assert not warm_traffic(convert, DEVICE).waits
    assert [x[1].isnan().item() for x in convert()] == [True, True, True]
    if SIMULATED:  # on CUDA, a failed assertion would end the use of the GPU
        with pytest.raises(RuntimeError, match="NaN"):
            ts.from_features(move, diverged)


@on_device
def test_a_write_to_bounds_on_the_device_is_seen():
    spec = ts.Bounded(0, 1, (2,), DEVICE)
    assert spec.project(spec.zero()).tolist() == [0, 0]
    spec.low[1] = 0.5
    assert spec.project(spec.zero()).tolist() == [0, 0.5]


@on_device
@pytest.mark.parametrize("spec", examples().values(), ids=examples())
def test_is_in_waits_at_most_once(spec):
    spec = spec.to(DEVICE)
    x = spec.rand((3,))
    assert len(warm_traffic(lambda: spec.is_in(x), DEVICE).waits) <= 1


@on_device
@pytest.mark.parametrize("dtype", [torch.float32, torch.int32])
def test_limits_and_functions_do_not_wait(dtype):
    spec = ts.Composite(unit=ts.Categorical(3), bid=ts.Bounded(0, 9, (), dtype=dtype)).to(DEVICE)
    mask, params = {"bid": lambda e: ts.Within(0.5, e["unit"] + 1)}, torch.zeros(20, 2).to(DEVICE)

    def step():
        x = spec.project(spec.rand((20,), mask, fallback=0), mask, fallback=0)
        policy = ts.distribution(spec["bid"], params, mask["bid"](x), fallback=0)
        x["bid"] = policy.sample()
        return spec.valid(x, mask) & policy.log_prob(x["bid"]).isfinite()

    assert not warm_traffic(step, DEVICE).waits
    assert step().all()


@on_device
def test_a_choice_of_composites_does_not_wait():
    spec = examples()["Choice"].to(DEVICE)
    assert not warm_traffic(lambda: spec.rand((64,)), DEVICE).waits
    x = spec.rand((200,))["x"].cpu()
    assert (x.floor()[:, 0] == x.floor()[:, 1]).all()
    assert set(x.floor()[:, 0].tolist()) == {0, 2}


@on_device
@pytest.mark.parametrize("spec", [ts.Categorical(5), ts.OneHot(5)])
@pytest.mark.parametrize("fallback", [np.int64(1), torch.tensor(1), torch.tensor([1, 1]), [1, 1]])
def test_a_fallback_from_the_host_is_copied_only_once(spec, fallback):
    spec, mask = spec.to(DEVICE), torch.zeros(2, 5, dtype=torch.bool).to(DEVICE)
    assert not warm_traffic(lambda: spec.rand(mask=mask, fallback=fallback), DEVICE).waits
    for option, expected in ((fallback, [1, 1]), ([2, 3], [2, 3])):
        assert spec.to_categorical(spec.rand(mask=mask, fallback=option)).tolist() == expected


@on_device
def test_a_masked_draw_needs_few_kernels():
    spec, mask = ts.Categorical(18, device=DEVICE), (torch.rand(64, 18) < 0.5).to(DEVICE)
    assert len(warm_traffic(lambda: spec.rand(mask=mask, fallback=0), DEVICE).kernels) <= 10


@on_device
@pytest.mark.parametrize(
    "leaf",
    [spec for name, spec in tensor_examples().items() if name not in ("Simplex", "Permutation")],
    ids=lambda spec: type(spec).__name__,
)
def test_the_kernels_of_like_leaves_do_not_grow_with_their_number(leaf):
    leaf = leaf.to(DEVICE, copy=True)
    if hasattr(leaf, "update_mask"):
        leaf.update_mask(None)

    def kernels(count):
        spec = ts.Composite({str(i): leaf.clone() for i in range(count)})
        x = spec.rand((4,))
        calls = [lambda: spec.rand((4,)), lambda: spec.project(x), lambda: ts.to_features(spec, x)]
        return [len(warm_traffic(call, DEVICE).kernels) for call in (*calls, lambda: spec.valid(x))]

    assert kernels(4) == kernels(16)
    assert kernels(16)[-1] <= 12


@on_device
def test_a_cuda_graph_refuses_a_stored_mask_and_leaves_no_trace(monkeypatch):
    spec, box = (
        ts.Categorical(3, device=DEVICE, mask=[0, 1, 0]),
        ts.Bounded(0, [1, 2], device=DEVICE),
    )
    legal = torch.tensor([True, False, False]).to(DEVICE)
    assert spec.rand() == 1
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(ts.SpecError, match="stored mask, which a CUDA graph cannot follow"):
        spec.rand(fallback=0)
    spec.update_mask(None)
    assert spec.rand(mask=legal, fallback=0) == 0
    assert warm_traffic(box.rand, DEVICE).waits  # what a capture makes is not cached


@on_device
def test_an_additive_mask_does_not_pass():
    if not SIMULATED:
        pytest.skip("a failed assertion ends the process's use of a GPU")
    spec, additive = ts.Categorical(2, device=DEVICE), torch.tensor([0, -torch.inf]).to(DEVICE)
    with pytest.raises(RuntimeError, match="a mask holds 0 or 1"):
        spec.rand(mask=additive, fallback=0)


@on_device
def test_the_self_test_passes(monkeypatch, capsys):
    if SIMULATED:  # which has no generators of its own
        monkeypatch.setattr(laws, "Generator", lambda device: torch.Generator())
    assert main(["--device", str(DEVICE)]) == 0, capsys.readouterr().out


def packed_calls(count):
    """Calls on `count` each of bounded and unbounded floats and categories, with unlike sizes."""
    spec = ts.Composite()
    for i in range(count):
        spec[f"g{i // 3}", f"box{i}"] = ts.Bounded(-1 - torch.rand(1 + i % 4), 2)
        spec[f"move{i}"] = ts.Categorical(2 + i % 5)
        spec[f"free{i}"] = ts.Unbounded(2)
    layout = spec.to(DEVICE).layout()
    x, rows = layout.rand((6,)), torch.tensor([4, 1], device=DEVICE)
    assert spec.layout().is_in(x.to("cpu"))
    assert spec.layout().is_in(x)
    assert torch.equal(layout.to_features(x).cpu(), ts.to_features(spec, x.to("cpu").to_dict()))
    assert layout.encode(x.numpy(), batch_dims=1).device == DEVICE
    names = ("is_in", "valid", "project", "to_unit", "to_features")
    return {name: partial(getattr(layout, name), x) for name in names} | {
        "rand": partial(layout.rand, (6,)),
        "index": lambda: x[rows],
        "store": partial(x.__setitem__, rows, x[rows]),
        "stack": lambda: torch.stack([x, x]),
    }


@on_device
def test_a_packed_call_takes_a_few_kernels_for_any_number_of_leaves():
    few, many = packed_calls(3), packed_calls(40)
    for name in few:
        small, large = warm_traffic(few[name], DEVICE), warm_traffic(many[name], DEVICE)
        assert small.kernels == large.kernels, name
        assert len(large.kernels) <= 8, name
        assert len(large.waits) == (name == "is_in"), name


@on_device
@pytest.mark.parametrize("mode", ["mean_std", "quantile"])
def test_normalising_a_packed_value_takes_as_many_kernels_for_any_number_of_leaves(mode):
    def traffic(count):
        x = packed_calls(count)["index"]()
        norm = ts.nn.Normalize(x.layout, mode=mode).to(DEVICE).eval()
        calls = (norm.update, norm, norm.inverse)
        return [warm_traffic(partial(call, x), DEVICE) for call in calls]

    for small, large in zip(traffic(3), traffic(20), strict=True):
        assert small.kernels == large.kernels
        assert not large.waits


@on_device
def test_an_adapter_and_a_guard_do_not_wait():
    arm = ts.Bounded([-90, 0], [90, 45], labels=["a", "b"], units="deg")
    adapt = ts.nn.Adapter(ts.Unbounded(2, labels=["b", "a"], units="rad"), arm).to(DEVICE)
    guard, x = ts.nn.Guard(arm, 30).to(DEVICE), torch.tensor([[1.0, -0.1]]).to(DEVICE)
    assert not warm_traffic(lambda: guard(adapt(x), x), DEVICE).waits
    assert guard(adapt(x), x)[0].tolist() == pytest.approx([-5.729578, 29.9])
    assert guard.counts == {"nan": 0, "bounds": 3, "step": 3}


@on_device
def test_an_encoder_and_a_pointer_give_the_same_without_a_wait():
    unit = ts.Composite(place=ts.Bounded(0, torch.tensor([5.0, 9.0])), kind=ts.Categorical(99))
    spec = ts.Composite(
        units=ts.Sequence(unit, 3),
        roads=ts.Graph(ts.Categorical(3), ts.Unbounded(1), 3, 3),
        held=ts.OneOf([ts.Binary(2), ts.Categorical(3, start=1)]),
    )
    encoder, obs = ts.nn.Encoder(spec, 4), spec.rand((3,))
    expected, obs = encoder(obs), obs.to(DEVICE)
    encoder.to(DEVICE)

    def act():
        hidden, items = encoder(obs, items=True)
        live = encoder.spec["units"].live(obs["units"])
        return ts.distribution(ts.Categorical(-1), items["units"].sum(-1), live, 0).sample(), hidden

    assert not warm_traffic(act, DEVICE).waits
    torch.testing.assert_close(act()[1].cpu(), expected)
