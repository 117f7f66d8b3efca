import copy
import math
import os
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from torch.testing import assert_close

import tensorspecs as ts
from tensorspecs.testing import specs
from tensorspecs.testing.values import identical

MODES = ["mean_std", "min_max", "quantile"]


def recording(rows=5000):
    """Columns that are ordinary, narrow and far from zero, skewed, two-valued and constant."""
    rng = np.random.default_rng(0)
    columns = [rng.normal(size=rows), rng.normal(1e6, 0.5, rows), rng.lognormal(0, 2, rows)]
    columns += [rng.integers(0, 2, rows) * 100.0, np.full(rows, 0.1)]
    return torch.tensor(np.stack(columns, -1))


def exact_stats(x, dim=0):
    x = x.double().numpy()
    return SimpleNamespace(
        **{name: getattr(x, name)(dim) for name in ("mean", "std", "min", "max")},
        count=x.size // x.mean(dim).size,
        quantile=lambda q: np.quantile(x, q, dim),
    )


def as_lerobot_does(x, stats, mode):
    if mode == "mean_std":
        return (x.numpy() - stats.mean) / (stats.std + 1e-8)
    low, high = stats.min, stats.max
    if mode == "quantile":
        low, high = stats.quantile(0.01), stats.quantile(0.99)
    return 2 * (x.numpy() - low) / np.where(high == low, 1e-8, high - low) - 1


@pytest.mark.parametrize("mode", MODES)
def test_given_statistics_follow_the_formulas_and_the_inverse_does_not_clamp(mode):
    x = recording()
    norm = ts.nn.Normalize(ts.Bounded(0, 1, (5,), dtype=x.dtype), exact_stats(x), mode)
    np.testing.assert_allclose(norm(3 * x), as_lerobot_does(3 * x, exact_stats(x), mode), atol=1e-9)
    assert_close(norm.inverse(norm(3 * x)), 3 * x)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("start", ["nothing", "a dataset"])
def test_running_statistics_are_those_of_all_the_data(mode, start):
    x, spec = recording(), ts.Unbounded(5, dtype=torch.float64)
    norm = ts.nn.Normalize(spec, mode=mode)
    assert torch.equal(norm(x), x)
    batches = [x[0], x[1:1], *x[1:4000].split(333), x[4000:].view(10, 100, 5)]
    if start == "a dataset":
        norm, batches = ts.nn.Normalize(spec, exact_stats(x[:3000]), mode), [x[3000:]]
    for batch in batches:
        norm.update(batch)
    stats = exact_stats(x)
    for name in ("count", "mean", "std", "min", "max"):
        found = getattr(norm.stats_of(), name)
        np.testing.assert_allclose(found, getattr(stats, name), rtol=1e-9, atol=1e-13)
    if mode == "quantile":
        ends = norm.inverse(torch.tensor([[-1.0] * 5, [1.0] * 5], dtype=x.dtype)).numpy()
        exact = stats.quantile([0.01, 0.99])
        assert (abs(ends - exact) <= 0.03 * (exact[1] - exact[0]) + 2e-8).all()
    else:
        np.testing.assert_allclose(norm(x), as_lerobot_does(x, stats, mode), atol=1e-5)


def test_an_outlier_costs_running_quantiles_no_precision():
    x = recording()[:, :1]
    x[77] = 1e30
    norm = ts.nn.Normalize(ts.Unbounded(1), mode="quantile")
    for batch in x.split(100):
        norm.update(batch)
    assert_close(norm.inverse(torch.ones(1)).item(), x.quantile(0.99).item(), rtol=0.02, atol=0)


@pytest.mark.parametrize("mode", MODES)
def test_statistics_survive_casts_and_checkpoints(mode):
    x = recording()[:, :3].float()
    norm, loaded = (ts.nn.Normalize(ts.Unbounded(3), mode=mode, clip=5) for _ in range(2))
    norm.update(x)
    before = norm(x)
    loaded.load_state_dict(norm.half().state_dict())
    assert torch.equal(loaded(x), before)
    assert before.abs().max() <= 5
    assert norm(x.half()).dtype is norm.spec.dtype is torch.float16
    assert {(b.dtype, b.device.type) for b in norm.to("meta", torch.bfloat16).buffers()} == {
        (torch.float64, "meta")
    }
    norm.update(x.to("meta"))  # which shows that no value is read


def test_statistics_for_another_mode_are_refused():
    weights = ts.nn.Normalize(ts.Unbounded(1), mode="min_max").state_dict()
    with pytest.raises(ts.SpecError, match="mode 'min_max' -> 'mean_std'"):
        ts.nn.Normalize(ts.Unbounded(1)).load_state_dict(weights)


@pytest.mark.parametrize("mode", MODES)
def test_values_that_are_not_finite_are_left_out_and_still_show(mode):
    nan, inf = math.nan, math.inf
    norm, clean = (ts.nn.Normalize(ts.Unbounded(2), mode=mode, clip=9) for _ in range(2))
    norm.update(torch.tensor([[1, nan], [inf, nan], [3, -inf]]))
    clean.update(torch.tensor([[1.0, 0], [3, 0]]))
    assert norm(torch.tensor([2.5, 7])).tolist() == [clean(torch.tensor([2.5, 7]))[0], 7]
    assert norm(torch.tensor([nan, nan])).isnan().all()


@pytest.mark.parametrize(
    ("shape", "pixels"), [((6, 7, 3), (0, 1, 2)), ((3, 6, 7), (0, 2, 3)), ((6, 7), (0, 1, 2))]
)
def test_an_image_is_normalised_by_channel(shape, pixels):
    spec = ts.Bounded(0, torch.randint(9, 256, shape), dtype=torch.uint8)
    x = spec.rand((20,))
    running = ts.nn.Normalize(spec)
    running.update(x)
    std, mean = torch.std_mean(x.float(), pixels, correction=0, keepdim=True)
    by_element, by_channel = exact_stats(x), exact_stats(x, pixels)
    for norm in (running, ts.nn.Normalize(spec, by_element), ts.nn.Normalize(spec, by_channel)):
        assert_close(norm(x), (x - mean) / std)
        assert torch.equal(norm.inverse(norm(x)).round(), x.float())
    assert running.half()(x).dtype is torch.float16
    with pytest.raises(ts.SpecError, match="cannot be pooled"):
        ts.nn.Normalize(spec, by_element, "quantile")
    by_element.quantile = by_channel.quantile
    mixed, expected = (ts.nn.Normalize(spec, s, "quantile") for s in (by_element, by_channel))
    assert_close(mixed(x), expected(x))


@pytest.mark.filterwarnings("ignore:steps holds integers")
def test_categories_integers_padding_and_extra_keys_stay():
    spec = ts.Composite(
        move=ts.OneHot(3, dtype=torch.float32),
        steps=ts.Bounded(0, 9, (1,), dtype=torch.int64),
        seen=ts.Sequence(ts.OneOf([ts.Unbounded(1), ts.Binary(1)]), max_len=3),
    ).expand(2)
    x = spec.rand()
    x["seen", "length"] = torch.tensor([3, 1])
    x["seen", "items", "index"] = torch.tensor([[0, 1, 0], [1, 0, 0]])
    x["seen", "items", "0"] = torch.tensor([[2.0, 50, 4], [60, 70, 80]])[..., None]
    x["extra"] = torch.ones(2)
    norm, before = ts.nn.Normalize(spec), x.clone()
    norm.update(x)
    y = norm(x)
    assert identical(x, before)
    before["seen", "items", "0"][0, :, 0] = torch.tensor([-1.0, 50, 1])
    assert identical(y, before)


def test_rows_of_a_batch_share_statistics_and_members_of_a_stack_do_not():
    agents = torch.stack([ts.Composite(a=ts.Unbounded(1)), ts.Composite(a=ts.Unbounded((-1, 2)))])
    norm = ts.nn.Normalize(agents.expand(5, 2))
    norm.update(agents.rand((3, 5)))
    assert norm.stats_of(("0", "a")).count.tolist() == [15]
    assert norm.stats_of(("1", "a")).count.tolist() == [[15, 15]]


@pytest.mark.filterwarnings("ignore:.* holds integers")
@given(specs())
def test_any_spec_is_accepted(spec):
    try:
        ts.to_json(spec)
    except ts.SpecError:
        return
    norm, x = ts.nn.Normalize(spec, mode="min_max"), spec.rand((3,))
    norm.update(x)
    assert spec._value_shape(norm.inverse(norm(x))) == spec._value_shape(x)


def test_bad_input_is_refused_by_key_and_changes_nothing():
    spec = ts.Composite(a=ts.Unbounded(1), b=ts.Unbounded(2))
    norm, stats = ts.nn.Normalize(spec), exact_stats(torch.randn(9, 1))
    with pytest.raises(ts.SpecError, match=r"b: the value has shape \(3,\)"):
        norm.update({"a": torch.ones(1), "b": torch.ones(3)})
    assert norm.stats_of("a").count == 0
    with pytest.raises(ts.SpecError, match=r"b: the statistics have only \['a'\]"):
        ts.nn.Normalize(spec, {"a": stats})
    with pytest.raises(ts.SpecError, match=r"b: the statistics have shape \(1,\)"):
        ts.nn.Normalize(spec, {"a": stats, "b": stats})
    with pytest.raises(ts.SpecError, match="NaN"):
        ts.nn.Normalize(spec["a"], exact_stats(torch.full((9, 1), math.nan)))
    with pytest.raises(ts.SpecError, match="at most 4,096 elements"):
        ts.nn.Normalize(ts.Unbounded(5000), mode="quantile").update(torch.ones(5000))


def test_it_compiles_and_an_update_does_not_spoil_a_pending_gradient():
    spec = ts.Composite(a=ts.Unbounded(1, dtype=torch.float64), b=ts.Categorical(2))
    norm, x = ts.nn.Normalize(spec), spec.rand((9,))
    norm.update(x)
    assert identical(torch.compile(norm, fullgraph=True, backend="eager")(x), norm(x))
    std = x["a"].std(correction=0)
    x["a"].requires_grad_()
    y = norm(x)
    norm.update(spec.rand((9,)))
    y["a"].sum().backward()
    assert_close(x["a"].grad, (1 / std).expand(9, 1))


def _train_on_one_rank(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist = torch.distributed
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    spec = ts.Unbounded(2)
    model = torch.nn.Sequential(ts.nn.Normalize(spec), ts.nn.Head(spec, 2, std="param"))
    wrapped, obs = (
        torch.nn.parallel.DistributedDataParallel(model),
        recording(8)[rank::2, :2].float(),
    )
    batches = [None, None]
    dist.all_gather_object(batches, obs)
    for batch in batches:
        model[0].update(batch)
    wrapped(obs).log_prob(obs * 0).sum().backward()
    torch.save([copy.deepcopy(model.state_dict()), model[1].linear.weight.grad], f"{folder}/{rank}")
    dist.barrier()
    os._exit(0)  # freeing the model can hang: it holds the GIL, for which a thread of Gloo waits


@pytest.mark.skipif(not os.path.exists("/sys/class/net/lo"), reason="needs Linux's loopback")
def test_ranks_that_share_their_batches_have_equal_statistics(tmp_path):
    torch.multiprocessing.start_processes(_train_on_one_rank, (tmp_path,), 2, start_method="fork")
    first, second = (torch.load(tmp_path / rank) for rank in "01")
    assert_close(first, second, rtol=0, atol=0)
    assert_close(first[0]["0.leaves.0.mean"], recording(8)[:, :2].float().double().mean(0))


@pytest.mark.parametrize(("shape", "dim"), [((3, -1, -1), 1), ((3, 6, -1), 1), ((-1, -1, 3), 3)])
def test_an_image_of_dynamic_size_has_statistics_by_channel(shape, dim):
    norm = ts.nn.Normalize(ts.Bounded(0, 255, shape, dtype=torch.uint8))
    images = torch.tensor([10, 20, 30], dtype=torch.uint8).expand(2, 6, 7, 3).movedim(-1, dim)
    norm.update(images)
    assert norm.stats_of().mean.flatten().tolist() == [10, 20, 30]


def test_statistics_with_other_labels_or_units_are_refused(tmp_path):
    np.savez(tmp_path / "day.npz", arm=np.array([[0, 10], [2, 30]], np.float32))
    arm = ts.Unbounded(2, labels=["pan", "lift"], units="rad")
    stats = ts.stats(tmp_path, ts.Composite(arm=arm))
    for spec in (arm, ts.Unbounded(2), ts.Unbounded(2, units=["rad", "rad"])):
        assert ts.nn.Normalize(spec, stats["arm"]).stats_of().mean.tolist() == [1, 20]
    with pytest.raises(ts.SpecError, match=r"arm: the statistics have the labels \('pan', 'lift'"):
        ts.nn.Normalize(ts.Composite(arm=arm[[1, 0]]), stats)
    with pytest.raises(ts.SpecError, match="have the units .*rad.* but the spec has .*deg"):
        ts.nn.Normalize(ts.Unbounded(2, units="deg"), stats["arm"])


def test_integers_that_are_no_flags_or_categories_get_a_warning(recwarn):
    flags = ts.Bounded(0, 1, (3,), dtype=torch.int8)
    ts.nn.Normalize(ts.Composite(mask=flags, move=ts.Categorical(9)))
    assert not recwarn
    count = ts.Bounded(0, 50, (1,), dtype=torch.int32)
    with pytest.warns(UserWarning, match="stock holds integers"):
        ts.nn.Normalize(ts.Composite(stock=count))
    norm = ts.nn.Normalize(count.to(torch.float32))
    norm.update(torch.tensor([[10], [30]], dtype=torch.int32))
    assert norm(torch.tensor([40], dtype=torch.int32)) == 2
