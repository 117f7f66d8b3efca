import copy
import math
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


def by_formula(x, stats, mode):
    is_still = stats.min == stats.max
    if mode == "mean_std":
        return (x.numpy() - stats.mean) / np.where(is_still, 1, stats.std + 1e-8)
    low, high = stats.min, stats.max
    if mode == "quantile":
        low, high = stats.quantile(0.01), stats.quantile(0.99)
    return 2 * (x.numpy() - low) / np.where(is_still, 2, high - low) - 1


@pytest.mark.parametrize("mode", MODES)
def test_given_statistics_follow_the_formulas_and_the_inverse_does_not_clamp(mode):
    x = recording()
    norm = ts.nn.Normalize(ts.Bounded(0, 1, (5,), dtype=x.dtype), exact_stats(x), mode)
    np.testing.assert_allclose(norm(3 * x), by_formula(3 * x, exact_stats(x), mode), atol=1e-9)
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
        assert (abs(ends - exact) <= 0.04 * (exact[1] - exact[0]))[:, :4].all()
    else:
        np.testing.assert_allclose(norm(x), by_formula(x, stats, mode), atol=1e-5)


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
    ("shape", "pixels"),
    [
        ((6, 7, 3), (0, 1, 2)),
        ((3, 6, 7), (0, 2, 3)),
        ((6, 7), (0, 1, 2)),
        ((8, 8, 12), (0, 1, 2)),
        ((12, 4, 4), (0, 2, 3)),
        ((9, 8, 6), (0, 1, 2)),
        ((2, 3, 5, 5), (0, 1, 3, 4)),
    ],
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


def test_categories_flags_padding_and_extra_keys_stay():
    spec = ts.Composite(
        move=ts.OneHot(3, dtype=torch.float32),
        legal=ts.Bounded(0, 1, (4,), dtype=torch.int8),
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


@pytest.mark.parametrize(
    ("dtype", "start"), [(torch.uint8, 100), (torch.int16, -9), (torch.int64, 10**12)]
)
def test_counts_are_scaled(dtype, start):
    norm = ts.nn.Normalize(ts.Unbounded(1, dtype=dtype))
    norm.update(torch.tensor([[start + 10], [start + 30]], dtype=dtype))
    assert_close(norm(torch.tensor([start + 40], dtype=dtype)), torch.tensor([2.0]))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("mode", MODES)
def test_a_spread_of_mere_rounding_is_not_magnified_and_a_small_one_is_kept(mode, dtype):
    rest = torch.tensor([0.25, 0.25, -3e4, 0], dtype=dtype)
    rounded = rest.nextafter(rest + 1e4).where(torch.tensor([False, True, True, False]), rest)
    rounded[3] = math.sin(math.pi)
    norm = ts.nn.Normalize(ts.Unbounded(4), mode=mode)
    norm.update(torch.stack([rest, rounded] * 50))
    at_rest, moved = norm(rest.double()), norm(rest.double() + 0.5)
    assert_close(at_rest, torch.full_like(at_rest, -(mode != "mean_std")), atol=0.5, rtol=0)
    assert ((moved > at_rest) & (moved - at_rest <= 0.5 + 1e-9)).all()
    small = ts.nn.Normalize(ts.Bounded(-1, 1, (1,)), mode=mode)
    small.update(torch.tensor([[-1e-6], [1e-6]] * 50, dtype=dtype))
    assert small(torch.tensor([1e-6])).item() == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("start", ["nothing", "a dataset"])
@pytest.mark.parametrize(("usual", "rare"), [(0, 1), (0.08, 0.01)])
def test_where_the_quantiles_meet_the_extremes_take_their_place(usual, rare, start):
    x = torch.full((10_000, 1), float(usual)).index_fill(0, torch.arange(50), rare)
    norm = ts.nn.Normalize(
        ts.Unbounded(1), exact_stats(x) if start != "nothing" else None, "quantile"
    )
    for batch in x.split(700) if start == "nothing" else [x[-9:]]:
        norm.update(batch)
    assert sorted(norm(x[[0, -1]]).flatten().tolist()) == pytest.approx([-1, 1])


@pytest.mark.parametrize(("first", "size"), [(1, 20_000), (64, 64), (3, 7)])
def test_running_quantiles_do_not_depend_on_the_first_batch(first, size):
    x = torch.cat(
        [torch.zeros(first, 1), 300 + 0.5 * torch.randn(300 * size if size < 99 else size, 1)]
    )
    norm = ts.nn.Normalize(ts.Unbounded(1), mode="quantile")
    for batch in [x[:first], *x[first:].split(size)]:
        norm.update(batch)
    assert norm(x).quantile(torch.tensor([0.01, 0.99])).tolist() == pytest.approx([-1, 1], abs=0.03)


def test_running_quantiles_of_an_image_are_exact():
    x = (torch.rand(40, 9, 9, 3) ** 2 * torch.tensor([255, 99, 9])).to(torch.uint8)
    norm = ts.nn.Normalize(ts.Bounded(0, 255, (9, 9, 3), dtype=torch.uint8), mode="quantile")
    norm.update(x)
    ends = norm.inverse(torch.tensor([-1.0, 1.0]).view(2, 1, 1, 1).expand(2, 9, 9, 3))[:, 0, 0]
    assert_close(
        ends, x.view(-1, 3).float().quantile(torch.tensor([0.01, 0.99]), 0), atol=0.5, rtol=0
    )


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
def test_channel_dim_overrides_the_rule(dtype):
    spec = ts.Composite(camera=ts.Bounded(0, 255, (5, 5, 2), dtype=dtype), arm=ts.Unbounded(2))
    norm = ts.nn.Normalize(spec.expand(4), channel_dim=0)
    assert [norm.stats_of(key).mean.shape for key in spec] == [(5, 1, 1), (2,)]
    with pytest.raises(ts.SpecError, match="camera: .* has no dim 3"):
        ts.nn.Normalize(spec, channel_dim=3)


@pytest.mark.parametrize("dtypes", [(torch.uint8, torch.float32), (torch.float32, torch.uint8)])
def test_frames_of_another_dtype_are_refused(dtypes):
    norm = ts.nn.Normalize(ts.Composite(camera=ts.Bounded(0, 1, (4, 4, 3), dtype=dtypes[0])))
    for call in (norm, norm.update):
        with pytest.raises(ts.SpecError, match="camera: the value is"):
            call({"camera": torch.ones(4, 4, 3, dtype=dtypes[1])})


def test_equal_agents_share_their_statistics():
    scout, tank = (ts.Composite(seen=ts.Unbounded(1, units=unit)) for unit in ("m", "km"))
    norm = ts.nn.Normalize(ts.StackedComposite(scout, tank, scout.clone()))
    norm.update({"seen": torch.tensor([[0.0], [50.0], [4.0]])})
    assert [norm.stats_of((agent, "seen")).mean.item() for agent in "012"] == [2, 50, 2]


@pytest.mark.parametrize(
    ("row", "given"), [((1,), (2,)), ((), (2,)), ((2,), (5, 2)), ((2, 3), (3, 2))]
)
def test_statistics_of_other_elements_are_refused(row, given):
    with pytest.raises(ts.SpecError, match="the statistics have shape"):
        ts.nn.Normalize(ts.Unbounded(row), exact_stats(torch.randn(9, *given)))


def test_statistics_of_the_rows_of_a_batched_spec_are_pooled():
    x = torch.randn(9, 5, 2)
    norm = ts.nn.Normalize(ts.Composite(a=ts.Unbounded(2)).expand(5), {"a": exact_stats(x)})
    assert_close(norm.stats_of("a").std, x.double().std((0, 1), correction=0))


@pytest.mark.parametrize(("trained_with", "built_with"), [(5, None), (None, 5), (5, 2)])
def test_the_clip_and_the_channel_dim_come_with_the_weights(trained_with, built_with):
    spec, x = ts.Unbounded((2, 3, 4)), torch.randn(9, 2, 3, 4)
    trained = ts.nn.Normalize(spec, clip=trained_with, channel_dim=1)
    trained.update(x)
    deployed = ts.nn.Normalize(spec, clip=built_with)
    deployed.load_state_dict(trained.state_dict())
    assert torch.equal(deployed(9 * x), trained(9 * x))


@pytest.mark.parametrize("mode", MODES)
def test_an_average_with_unused_weights_stays_finite_and_can_go_on(mode):
    x = 300 + torch.randn(500, 2)
    online, target = (ts.nn.Normalize(ts.Unbounded(2), mode=mode) for _ in range(2))
    online.update(x)
    settled = copy.deepcopy(target)
    for module, steps, share in [(target, 1, 0.005), (settled, 60, 0.5)]:
        for _ in range(steps):
            for old, new in zip(module.buffers(), online.buffers(), strict=True):
                old.lerp_(new, share)
        assert_close(module(x), online(x))
        assert_close(module.inverse(online(x)), x)
    target.update(x)
    assert_close(target(x), online(x), atol=0.1, rtol=0)


def test_in_evaluation_mode_the_inverse_needs_statistics():
    norm, x = ts.nn.Normalize(ts.Unbounded(2)), torch.ones(2)
    assert torch.equal(norm.inverse(x), x)
    with pytest.raises(ts.SpecError, match="no statistics"):
        norm.eval().inverse(x)
    norm.update(torch.tensor([[0.0, 2.0], [2.0, 6.0]]))
    assert norm.inverse(x).tolist() == [2, 6]


def fitted(x, spec=None, **options):
    norm = ts.nn.Normalize(spec or ts.Unbounded(1, dtype=x.dtype), **options)
    norm.update(x)
    return norm


@pytest.mark.parametrize("from_stats", [False, True])
@pytest.mark.parametrize("rest", ["decay", 1e-6, 1e-4])
def test_a_rare_gripper_with_a_restless_rest_is_not_magnified(rest, from_stats):
    if rest == "decay":
        x = torch.cat([0.8 ** torch.arange(200.0), torch.zeros(9800)])[:, None]
    else:
        x = torch.cat([torch.ones(50, 1), rest * torch.randn(9950, 1)])
    norm = fitted(x, mode="quantile")
    if from_stats:
        norm = ts.nn.Normalize(ts.Unbounded(1), exact_stats(x), "quantile")
    assert norm(torch.ones(1)).item() == pytest.approx(1)


@pytest.mark.parametrize("unit", [1e-6, 1, 1e6])
def test_heavy_tails_keep_their_quantiles(unit):
    x = unit * (2 * torch.randn(20_000, 1)).exp()
    ends = fitted(x, mode="quantile")(x.quantile(torch.tensor([0.01, 0.99]), 0))
    assert ends.flatten().tolist() == pytest.approx([-1, 1], abs=0.1)


@pytest.mark.parametrize("mode", MODES)
def test_a_spread_outlives_batches_of_a_coarser_dtype(mode):
    x = 100 + torch.rand(1000, 1) / 2
    norm = fitted(x, mode=mode)
    before = norm(x)
    for _ in range(2):
        norm.update(x[:2].bfloat16())
    assert_close(norm(x), before, atol=0.03, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_few_steps_are_a_spread_if_the_values_fill_them_and_else_rounding(dtype):
    signal = (1e4 + torch.rand(1000, 1) * 0.008).to(dtype)
    assert fitted(signal)(signal).std().item() == pytest.approx(1, abs=0.01)
    angle = torch.randn(1000, 1)
    ones = (angle.sin() ** 2 + angle.cos() ** 2).to(dtype)
    for norm in (fitted(ones), ts.nn.Normalize(ts.Unbounded(1, dtype=dtype), exact_stats(ones))):
        assert norm(torch.tensor([1.001], dtype=dtype)).item() == pytest.approx(0.001, abs=1e-6)


def test_large_whole_numbers_in_float64_are_no_rounding():
    x = torch.tensor([[1e7], [1e7 + 2]], dtype=torch.float64)
    assert fitted(x)(x).flatten().tolist() == pytest.approx([-1, 1])


def test_the_inverse_of_counts_does_not_end_with_a_16_bit_model():
    x = torch.tensor([[0], [1_000_000]])
    norm = fitted(x).half()
    assert norm.inverse(norm(x)).tolist() == x.tolist()


def test_values_and_statistics_may_lack_a_count():
    spec = ts.Composite(a=ts.Unbounded(1), info={"steps": ts.Unbounded(1, dtype=torch.int64)})
    x = torch.tensor([[0.0], [4.0]])
    norm = ts.nn.Normalize(spec, {"a": exact_stats(x)})
    norm.update({"a": x, "info": {}})
    assert norm.inverse(norm({"a": x}))["a"].tolist() == x.tolist()
    assert norm({"a": x, "info": {"steps": torch.tensor([7])}})["info"]["steps"] == 7
    with pytest.raises(ts.SpecError, match="a: the value lacks"):
        norm({"info": {}})
