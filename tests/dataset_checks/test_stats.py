import io
import multiprocessing
import pickle
import signal
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import h5py
import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from dataset_checks.clusters import local_cluster
from dataset_checks.recording import record
from dataset_checks.samples import LABELS, edit_values, set_value, unpack
from distributed import Client
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from tables import cells

import tensorspecs as ts
from tensorspecs.datasets import chunks
from tensorspecs.datasets.formats import source as sources

pytestmark = pytest.mark.filterwarnings("ignore:left out")
RANDOM = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def stats_of(x, **options):
    np.save("a.npy", x)
    return ts.stats("a.npy", **options)


@pytest.mark.parametrize(
    "x",
    [
        RANDOM.normal(size=(300, 2, 3)).astype("f4"),
        RANDOM.normal(1e9, 1e-2, (300, 70)),
        RANDOM.normal(0, 1e37, 300).astype("f4"),
        RANDOM.normal(0, 1e4, (300, 1)).astype("f2"),
        RANDOM.integers(-(2**40), 2**40, (300, 2)),
        RANDOM.random((300, 2)) > 0.3,
        np.full((300, 2), 0.1),
        np.ones((1, 2)),
    ],
)
def test_short_data_has_numpys_statistics(x, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 1000)
    monkeypatch.setattr(sources, "PART_BYTES", 3000)
    found, wide = stats_of(x), x.astype(np.longdouble)
    assert_allclose(found.mean, wide.mean(0).astype("f8"), rtol=1e-12)
    assert_allclose(found.std, wide.std(0).astype("f8"), rtol=1e-5, atol=1e-17)
    assert_array_equal([found.min, found.max], [x.min(0), x.max(0)])
    assert (found.count.unique().tolist(), found.quantile_error) == ([len(x)], 0)
    for q in (0, 0.01, 0.5, 0.777, 1):
        assert_allclose(found.quantile(q), np.quantile(x.astype("f8"), q, axis=0), rtol=1e-12)


@pytest.mark.parametrize("chunk_bytes", [2**14, 2**22])
def test_quantiles_keep_their_stated_error(chunk_bytes, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", chunk_bytes)
    monkeypatch.setattr(sources, "PART_BYTES", 2**20)
    n = 200_001
    x = np.stack([RANDOM.standard_cauchy(n), np.arange(n), RANDOM.random(n) ** 20], 1)
    x[::3, 2] = np.nan
    found = stats_of(x)
    assert 0 < found.quantile_error < 0.003
    for q in (0.001, 0.01, 0.3, 0.5, 0.99):
        ends = np.clip([q - found.quantile_error, q + found.quantile_error], 0, 1)
        low, high = np.nanquantile(x, ends, axis=0)
        assert ((low <= found.quantile(q).numpy()) & (found.quantile(q).numpy() <= high)).all()


def test_values_that_are_not_finite_are_left_out_and_named():
    found = stats_of(np.array([[1, np.nan], [-np.inf, np.nan], [3, np.inf]]))
    for statistic, value in (
        (found.mean, 2),
        (found.std, 1),
        (found.min, 1),
        (found.quantile(0.5), 2),
    ):
        assert_array_equal(statistic, [value, np.nan])
    assert found.count.tolist() == [2, 0]
    assert [str(unusual) for unusual in found.unusual] == [
        "a.npy: value has values that are not finite, which are left out: 4"
    ]


@pytest.mark.parametrize(("shape", "dims"), [((8, 9, 3), (1, 2)), ((3, 8, 9), (2, 3))])
def test_an_image_has_quantiles_by_channel(shape, dims):
    x = RANDOM.integers(0, 256, (20, *shape), "u1")
    found = stats_of(x)
    assert_allclose(found.mean, x.mean(0))
    assert_allclose(found.quantile(0.2), np.quantile(x, 0.2, axis=(0, *dims), keepdims=True)[0])


def test_keys_specs_and_batch_dims():
    np.savez("a.npz", **{"arm/pos": np.ones((4, 5, 2)), "name": np.full((4, 5), "a")})
    found = ts.stats("a.npz", batch_dims=2)
    assert found["arm", "pos"] == found["arm"]["pos"] == found["arm.pos"]
    assert (list(found), found["arm/pos"].count.tolist()) == (["arm/pos"], [20, 20])
    assert pickle.loads(pickle.dumps(found)) == found
    with pytest.raises(KeyError, match="only for"):
        found["name"]
    for spec, message in (
        ({"leg": ts.Unbounded(2)}, "leg is missing"),
        ({"leg": ts.Unbounded(2), "name": ts.Text(1)}, "leg is missing"),
        ({"arm/pos": ts.Unbounded(2)}, "shape"),
    ):
        with pytest.raises(ts.SpecError, match=message):
            ts.stats("a.npz", ts.Composite(spec))


def test_minari_has_one_more_observation():
    found = ts.stats(record(Path.cwd(), "Pendulum-v1"))
    assert (found.rows, found["observations"].count[0], found["actions"].count[0]) == (60, 63, 60)


def test_joints_in_another_order_are_never_pooled():
    folder, other = unpack("so101_v2"), unpack("so101_v3")
    info = other / "meta/info.json"
    info.write_text(info.read_text().replace(LABELS[0], "base"))
    for function in (ts.stats, ts.infer):
        with pytest.raises(ts.SpecError, match="label"):
            function([folder, other])


@pytest.mark.parametrize("name", ["so101_v2", "so101_v3"])
def test_unusual_episodes(name, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 24 * 10)
    folder = unpack(name)
    assert ts.stats(folder).unusual == ()
    edit_values(folder, 1, "action", lambda x: np.deg2rad(x[:, :5], out=x[:, :5]))
    edit_values(folder, 2, "observation.state", lambda x: np.copyto(x, x[0].copy()))
    set_value(folder, 3, "observation.state", slice(8, 14), 0)
    scale, frozen, zeros = ts.stats(folder).unusual
    assert (scale.episode, scale.key) == (1, ("action",))
    assert "times smaller" in scale.reason
    assert (
        str(frozen)
        == f"{name}, episode 2: observation.state is frozen: nothing moves in its 27 rows"
    )
    assert (zeros.episode, zeros.reason) == (3, "is all zeros in 6 of its 21 rows (rows 8 to 13)")


def test_what_is_ordinary_in_a_recording_is_not_unusual():
    for number in range(4):
        joints, speeds = RANDOM.normal(30, 10, (2, 50, 6))
        speeds[0] = 0  # at rest
        reward = np.zeros(50)
        if number == 0:
            joints[:, 4], joints[:, 5], joints[30:] = 0.01, 0, joints[30]  # unused, and a pause
        else:
            reward[-1] = 1
        np.savez(
            f"episode_{number}.npz", joints=joints, speeds=speeds * (number + 1), reward=reward
        )
    assert ts.stats(".").unusual == ()


def test_any_executor_gives_the_same(monkeypatch):
    monkeypatch.setattr(sources, "MAX_EPISODES", 1)
    folder = unpack("so101_v2")
    set_value(folder, 2, "action", slice(3, 5), 0)
    expected = ts.stats(folder), ts.check_dataset(folder)
    assert (len(expected[0].unusual), expected[1].ok) == (1, False)
    assert expected[0] != ts.stats(unpack("so101_v3"))
    with ThreadPoolExecutor(2) as pool, local_cluster(False) as cluster, Client(cluster) as client:
        for executor in (pool, client.get_executor(pure=False)):
            assert (
                ts.stats(folder, None, executor),
                ts.check_dataset(folder, None, executor),
            ) == expected


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_pool_gives_the_same_after_torch_has_used_its_threads():
    for name in "ab":
        np.savez(name, x=RANDOM.random((100_000, 8)), y=RANDOM.random(100_000))
    threads, context = torch.get_num_threads(), multiprocessing.get_context("fork")
    torch.set_num_threads(2)
    try:
        expected = ts.stats(".")
        # A worker that hangs is ended by its alarm.
        with ProcessPoolExecutor(1, context, signal.alarm, (30,)) as pool:
            assert ts.stats(".", executor=pool) == expected
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("mode", ["mean_std", "min_max", "quantile"])
def test_normalize_from_a_recording_follows_lerobots_formulas(mode):
    folder = unpack("lerobot_v3_image")
    table = pq.read_table(folder / "data/chunk-000/file-000.parquet")
    x = np.array(table["action"].to_pylist())
    camera = "observation.images.top"
    frames = np.stack(
        [Image.open(io.BytesIO(image["bytes"])) for image in table[camera].to_pylist()]
    )
    spec = ts.Composite({name: ts.load(folder)[name] for name in ("action", camera)})
    normalize = ts.nn.Normalize(spec, ts.stats(folder), mode)
    found = normalize({"action": torch.tensor(x).float(), camera: torch.tensor(frames)})

    # The last channel is constant.
    for ours, values, dims in (
        (found["action"], x, 0),
        (found[camera][..., :2], frames[..., :2] * 1.0, (0, 1, 2)),
    ):
        if mode == "mean_std":
            expected = (values - values.mean(dims)) / (values.std(dims) + 1e-8)
        else:
            low, high = np.quantile(values, [0, 1] if mode == "min_max" else [0.01, 0.99], dims)
            expected = 2 * (values - low) / (high - low) - 1
        assert_allclose(ours, expected, atol=1e-4)


def test_long_narrow_rows_have_numpys_moments():
    x = RANDOM.normal(1e6, 1, (50_003, 3))
    x[:, 1], x[::170, 2] = 0.1, np.nan
    found = stats_of(x)
    assert_allclose([found.mean, found.std], [np.nanmean(x, 0), np.nanstd(x, 0)], atol=1e-9)
    assert_array_equal([found.min, found.max], [np.nanmin(x, 0), np.nanmax(x, 0)])
    assert (found.std[1], found.count.tolist()) == (0, np.isfinite(x).sum(0).tolist())


def test_two_spellings_of_a_key_are_one_array():
    np.savez("a.npz", **{"arm/pos": np.zeros((3, 2))})
    np.savez("b.npz", **{"arm.pos": np.full((1, 2), 8.0)})
    with h5py.File("c.h5", "w") as file:
        file["arm/pos"] = np.full((4, 2), 2.0)
    found = ts.stats(".")
    assert (list(found), found["arm", "pos"].mean.tolist()) == (["arm/pos"], [2, 2])
    np.savez("a.npz", **{"arm/pos": np.zeros(3), "arm.pos": np.ones(3)})
    with pytest.raises(ts.SpecError, match="stored twice"):
        ts.stats("a.npz")


def test_data_without_labels_does_not_hide_a_change_of_labels():
    np.savez("a.npz", action=np.ones((3, 6), "f4"))
    folder, other = unpack("so101_v2"), unpack("so101_v3")
    info = other / "meta/info.json"
    info.write_text(info.read_text().replace(LABELS[0], "base"))
    with pytest.raises(ts.SpecError, match="label"):
        ts.stats(["a.npz", folder, other], ignore="observation")


def test_a_row_of_zeros_is_placed_in_the_first_dim():
    for number, x in enumerate(RANDOM.normal(size=(3, 10, 4, 2))):
        if number == 1:
            x[7] = 0
        np.savez(f"episode_{number}.npz", x=x, y=np.ones((10, 4)))
    found = ts.stats(".", batch_dims=2)
    assert found.unusual[0].reason == "is all zeros in 1 of its 10 rows (row 7)"
    assert (found["x"].unusual, found["y"].unusual) == (found.unusual, ())


def test_an_element_without_finite_values_leaves_the_error_of_the_others():
    x = RANDOM.normal(size=(10_000, 2))
    error = stats_of(x).quantile_error
    x[:, 1] = np.nan
    assert 0 < stats_of(x).quantile_error == error


def test_the_tables_of_statistics_show_text_as_text():
    np.savez("<u>.npz", **{"<b>": [[1.0, 5.0], [3.0, np.nan]]})
    arm = ts.Unbounded(2, labels=["<i>", "a&b\x1b"], units="</td>")
    found = ts.stats("<u>.npz", ts.Composite({"<b>": arm}))
    assert cells(found) == [
        ["key", "element", "mean", "std", "min", "max", "histogram"],
        ["<b>", "<i> (</td>)", "2", "1", "1", "3", "█        █"],
        ["<b>", "a&b\\x1b (</td>)", "5", "0", "5", "5", ""],
        ["notes"],
        ["warning: <u>.npz: <b> has values that are not finite, which are left out: 1"],
    ]
    assert str(found).splitlines()[2].split() == ["<b>", "a&b\\x1b", "(</td>)", *"5055"]
