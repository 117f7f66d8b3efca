"""What a report says, and that it says the same however the work is divided."""

import math
import multiprocessing
import tracemalloc
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest
import torch
from dataset_checks.clusters import Fatal, local_cluster
from dataset_checks.recording import push_one_action, record
from distributed import Client
from hypothesis import given
from hypothesis import strategies as st

import tensorspecs as ts
from tensorspecs.core.nested import plain
from tensorspecs.datasets import chunks
from tensorspecs.datasets.formats import source as sources
from tensorspecs.datasets.keys import Ignore
from tensorspecs.datasets.scan import Accumulator, scan
from tensorspecs.datasets.selection import Selection
from tensorspecs.testing.strategies import TENSOR_KINDS, specs

SPEC = ts.Composite(pos=ts.Bounded(-1, [1, 2, 3]), move=ts.Categorical(4))


@pytest.fixture(autouse=True)
def _small_parts(monkeypatch, tmp_path):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 100)
    monkeypatch.setattr(sources, "PART_BYTES", 500)
    monkeypatch.chdir(tmp_path)


def shard(name, rows=100, **changes):
    data = {"pos": torch.zeros(rows, 3), "move": torch.zeros(rows, dtype=torch.int64)}
    torch.save(data | changes, name)
    return name


def spoiled(*places, value=9.0, dtype=torch.float32):
    pos = torch.zeros(100, 3, dtype=dtype)
    for place in places:
        pos[place] = value
    return pos


def test_counts_are_exact_and_the_first_three_places_are_listed():
    files = [
        shard("a.pt", pos=spoiled((99, 2))),
        shard("b.pt"),
        shard("c.pt", pos=spoiled((0, 1), (40, 0), (41, 0), (98, 1))),
    ]
    report = ts.check_dataset(files, SPEC)
    assert str(report).splitlines() == [
        "a.pt, row 99: pos[99, 2] = 9.0 is above 3.0 (5 of 900 values)",
        "c.pt, row 0: pos[0, 1] = 9.0 is above 2.0 (5 of 900 values)",
        "c.pt, row 40: pos[40, 0] = 9.0 is above 1.0 (5 of 900 values)",
    ]
    assert (report.rows, type(report)) == (300, type(SPEC.check({})))


def test_another_dtype_is_reported_once_and_the_values_are_still_checked():
    files = [shard(name, pos=spoiled((50, 0), dtype=torch.float64)) for name in ("a.pt", "b.pt")]
    assert str(ts.check_dataset(files, SPEC)).splitlines() == [
        "a.pt: pos has dtype float64, not float32 (2 files)",
        "a.pt, row 50: pos[50, 0] = 9.0 is above 1.0 (2 of 600 values)",
        "b.pt, row 50: pos[50, 0] = 9.0 is above 1.0 (2 of 600 values)",
    ]


def test_a_wrong_shape_or_a_missing_key_is_reported_once():
    torch.save({"pos": torch.zeros(101, 4)}, "a.pt")
    torch.save({"other": torch.zeros(2)}, "b.pt")
    assert str(ts.check_dataset(["a.pt", "b.pt"], SPEC)).splitlines() == [
        "a.pt: move is missing (2 files)",
        "a.pt: other is missing, though other files or episodes have it",
        "a.pt: pos has rows of shape (4,), which does not end in (3,)",
        "b.pt: pos is missing",
    ]


def test_strict_finds_extra_keys():
    spec = ts.Composite(pos=ts.Unbounded(3))
    shard("a.pt", pos=spoiled((7, 1), value=math.nan), move=torch.zeros(100))
    assert [found.key for found in ts.check_dataset("a.pt", spec).violations] == [("pos",)]
    assert str(ts.check_dataset("a.pt", spec, strict=True)).splitlines() == [
        "a.pt: move is not in the spec",
        "a.pt, row 7: pos[7, 1] = nan is not finite (1 of 300 values)",
    ]


def test_a_subclass_that_overrides_is_in_is_asked():
    class Never(ts.Composite):
        def is_in(self, val, mask=None):
            return False

    for strict in (False, True):
        assert not ts.check_dataset(shard("a.pt"), Never(SPEC), strict=strict).ok


def test_a_file_may_hold_a_single_sample():
    torch.save({"pos": torch.tensor([0.0, 5.0, 0.0]), "move": torch.tensor(1)}, "a.pt")
    assert str(ts.check_dataset("a.pt", SPEC)) == "a.pt: pos[1] = 5.0 is above 2.0 (1 of 3 values)"


def test_a_choice_of_composites_shows_the_row():
    spec = ts.Choice([ts.Composite(move=ts.Categorical(2, start=start)) for start in (0, 5)])
    torch.save({"move": torch.tensor([0, 6, 3])}, "a.pt")
    (found,) = ts.check_dataset("a.pt", spec).violations
    assert (found.row, found.value) == (2, {"move": 3})


@given(
    specs([*TENSOR_KINDS, "Stacked", "Choice", "Sequence", "OneOf", "Graph"], depth=1), st.data()
)
def test_streaming_finds_what_check_finds(spec, data):
    spec, value = ts.Composite(x=spec), {"x": plain(spec.rand((9,)))}

    def spoil(x):
        if isinstance(x, dict):
            return {name: spoil(part) for name, part in x.items()}
        noise = torch.full((), data.draw(st.integers(0, 7))).to(x.dtype)
        return torch.where(torch.rand(x.shape) < 0.2, noise.double(), x.double()).to(x.dtype)

    value = spoil(value)
    torch.save(value, "a.pt")
    whole, streamed = spec.check(value), ts.check_dataset("a.pt", spec)
    assert (streamed.ok, streamed.unread) == (whole.ok, ())
    listed = {(v.key, v.index, v.reason, v.count, v.total) for v in streamed.violations}
    if isinstance(spec["x"], ts.Stacked):  # `check` counts member by member
        counts = {v.reason.split()[1]: v.count for v in streamed.violations}
        assert sum(counts.values()) == sum(v.count for v in whole.violations)
    else:
        assert {(v.key, v.index, v.reason, v.count, v.total) for v in whole.violations} <= listed


def test_progress_runs_from_nothing_to_everything():
    calls = []
    ts.check_dataset([shard("a.pt"), shard("b.pt")], SPEC, progress=lambda *c: calls.append(c))
    assert (calls[0], calls[-1]) == ((0, 4000), (4000, 4000))
    assert calls == sorted(calls)


@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
@pytest.mark.parametrize("order", "CF")
def test_memory_does_not_follow_the_size_of_the_file(save, order, monkeypatch, tmp_path):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 2**16)
    monkeypatch.setattr(sources, "PART_BYTES", 2**30)
    save("a", np.zeros((2**19, 4), np.float32, order))
    spec, files = ts.Bounded(0, 1, (4,)), list(tmp_path.iterdir())
    tracemalloc.start()
    try:
        assert ts.check_dataset(files, spec).rows == 2**19
        assert tracemalloc.get_traced_memory()[1] < 2**21
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("source", "spec", "message"),
    [([], SPEC, "is empty"), ({"a": 1}, SPEC, "spec.check takes"), ("a.pt", "a.json", "ts.load")],
)
def test_a_mistaken_call_raises(source, spec, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ts.check_dataset(source, spec)


# Executors


def mixed_files():
    pos = torch.randn(100, 3).masked_fill(torch.rand(100, 3) < 0.05, math.nan)
    return [
        shard("a.pt", pos=pos),
        "gone.npy",
        shard("b.pt", pos=pos.flip(0).double()),
        shard("c.pt", move=torch.arange(100)),
    ]


class Rows(Accumulator):
    """Where each chunk lies, and the keys that it has."""

    def __init__(self):
        self.seen = []

    def add(self, chunk):
        self.seen.append((chunk.location.file, chunk.rows, [key[0] for key in chunk.columns]))

    def merge(self, later):
        self.seen += later.seen


def test_one_scan_gives_each_accumulator_every_row_once_and_in_order():
    shard("a.pt", obs=torch.zeros(101), success=torch.zeros(1))
    alone, first, second = Rows(), Rows(), Rows()
    coverage = scan("a.pt", Selection(None, 1, None, Ignore()), [alone])
    with ThreadPoolExecutor(2) as pool:
        scan("a.pt", Selection(None, 1, None, Ignore()), [first, second], pool)
    assert first.seen == second.seen == alone.seen
    assert [row for _, rows, _ in alone.seen for row in rows] == list(range(101))
    assert (alone.seen[0][2], alone.seen[-1][2]) == (["pos", "move", "obs"], ["obs"])
    assert (coverage.rows, len(alone.seen) > 10) == (100, True)


@pytest.fixture
def both(tmp_path):
    """Checks shards and a Minari dataset on an executor."""
    files, dataset = mixed_files(), record(tmp_path, "Pendulum-v1", spoil=push_one_action)
    return lambda on: (ts.check_dataset(files, SPEC, on), ts.check_dataset(dataset, None, on))


def test_a_process_pool_gives_the_same_reports_and_survives_its_death(both):
    expected = both(None)
    assert all(report.violations for report in expected)
    with ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as pool:
        assert both(pool) == expected
        for _ in range(2):  # the second time, the pool is already broken
            report = ts.check_dataset("a.pt", ts.Composite(pos=Fatal(3)), pool)
            assert str(report) == "a.pt: was not fully checked, because a worker died"


def test_a_dask_cluster_gives_the_same_reports(both):
    with local_cluster(processes=True) as cluster, Client(cluster) as client:
        assert both(client.get_executor()) == both(None)
