"""Edits in place: setters record, item writes land exactly, and no cache outlives a write."""

import itertools
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tensorspecs as ts


@pytest.mark.parametrize("order", list(itertools.permutations(["low", "high", "shape", "dtype"])))
def test_setters_work_in_any_order(order):
    spec = ts.Bounded(10, 255, (4, 4, 3), dtype=torch.uint8)
    assert spec.is_in(spec.rand())
    values = {
        "low": torch.full((3, 4, 4), 0.25),
        "high": 0.5,
        "shape": (3, 4, 4),
        "dtype": torch.float32,
    }
    for name in order:
        setattr(spec.space if name in ("low", "high") else spec, name, values[name])
        assert repr(spec)
    assert spec == ts.Bounded(0.25, 0.5, (3, 4, 4))
    assert spec.is_in(spec.rand())


def test_an_assigned_bound_reads_back_until_the_shape_follows():
    spec = ts.Bounded(0, 1, (3, 8, 8))
    spec.space.low, spec.space.high = spec.space.low[:1], spec.space.high[:1]
    spec.shape = spec.space.low.shape
    assert spec == ts.Bounded(0, 1, (1, 8, 8))


def test_a_contradiction_is_reported_at_the_next_use_and_can_be_mended():
    spec = ts.Bounded(0, 1, (2,))
    spec.low = 5
    with pytest.raises(ValueError, match="low=5.0 to high=1.0"):
        spec.rand()
    assert spec != ts.Bounded(0, 1, (2,))
    spec.high = 6
    assert spec == ts.Bounded(5, 6, (2,))


WRITES = {
    "item": lambda low: low.__setitem__((1, 2), 0.5),
    "view": lambda low: low[1, 2:].fill_(0.5),
    "data": lambda low: low.data[1, 2].fill_(0.5),
    "numpy": lambda low: low.numpy().__setitem__((1, 2), 0.5),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_an_item_write_changes_that_element_of_that_spec_alone(write, mode):
    parent = ts.Bounded(0, 1, (3,))
    with mode():
        spec = parent.expand(2, 3)
        low = spec.low
        derived = [spec.clone(), spec[:], spec.double().float()]
        assert spec.is_in(torch.zeros(2, 3))
        write(low)
    assert spec.project(torch.zeros(2, 3)).tolist() == [[0, 0, 0], [0, 0, 0.5]]
    assert not spec.is_in(torch.zeros(2, 3))
    assert (spec.rand((50,))[:, 1, 2] >= 0.5).all()
    assert derived == [ts.Bounded(0, 1, (2, 3))] * 3
    assert parent == ts.Bounded(0, 1, (3,))
    low.zero_()
    assert spec == derived[0]


def test_writes_to_a_mask_and_to_nvec_are_seen():
    spec = ts.Categorical(3, (2,), mask=[1, 0, 0])
    assert spec.rand().tolist() == [0, 0]
    spec.mask[1] = torch.tensor([False, False, True])
    assert spec.rand().tolist() == [0, 2]
    spec.update_mask([0, 1, 0])
    assert spec.rand().tolist() == [1, 1]
    assert not spec.is_in(torch.tensor([0, 2]))
    multi = ts.MultiCategorical([5, 4])
    assert multi.is_in(torch.tensor([4, 3]))
    multi.nvec[0] = 1
    assert not multi.is_in(torch.tensor([4, 3]))
    assert (multi.rand((300,))[:, 0] == 0).all()


def test_the_callers_tensors_are_not_the_specs():
    high, mask = torch.tensor([1.0, 2.0]), torch.tensor([True, False])
    box, move = ts.Bounded(0, high), ts.Categorical(2, mask=mask)
    high.fill_(9)
    mask.logical_not_()
    assert (box.high.tolist(), move.rand().item()) == ([1, 2], 0)


def test_a_refused_mask_leaves_the_old_one():
    spec = ts.Categorical(3, mask=[0, 1, 0])
    with pytest.raises(ts.SpecError, match="each of the 3 categories"):
        spec.update_mask([1, 1])
    assert spec.rand() == 1


def test_a_cache_made_in_inference_mode_serves_training():
    with torch.inference_mode():
        spec = ts.Bounded([0, 1], 2).to(torch.float64)
        spec.project(torch.zeros(2))
    x = torch.tensor([1.0, 5.0], dtype=torch.float64, requires_grad=True)
    spec.project(x).sum().backward()
    assert x.grad.tolist() == [1, 0]


def test_eight_threads_share_one_spec():
    mask = torch.rand(64, 9) < 0.5
    mask[:, 0] = True
    spec = ts.Composite(
        move=ts.Categorical(9, (64,), mask=mask),
        box=ts.Bounded([0, 1], 3).expand(64, 2),
        multi=ts.MultiCategorical([3, 4]).expand(64, 2),
        shape=(64,),
    )
    spec["box"].low[:, 0] = 2  # every thread may be the one to take this in

    def work(seed):
        generator = torch.Generator().manual_seed(seed)
        samples = [spec.rand(generator=generator) for _ in range(40)]
        assert all(spec.is_in(sample) and (sample["box"][:, 0] >= 2).all() for sample in samples)
        return torch.stack([sample["move"] for sample in samples])

    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(work, range(8)))
    assert all(map(torch.equal, together, map(work, range(8))))


def test_reading_between_setters_wraps_nothing():
    spec = ts.Bounded([-1.5, 0], [300.5, 2])
    spec.dtype = torch.uint8
    assert (spec.low.tolist(), spec.high.tolist()) == ([0, 0], [255, 2])
    spec.low = -1.5
    spec.low += 1
    spec.dtype = torch.float32
    assert spec.low.tolist() == [-0.5, -0.5]


def test_a_write_to_a_bound_that_is_yet_to_be_broadcast_raises():
    spec = ts.Bounded(-1, 1, (3,))
    spec.low = torch.tensor([0])
    spec.low[0] = 0.5
    with pytest.raises(ts.SpecError, match="would be broadcast"):
        spec.rand()
    spec.low = torch.zeros(3, dtype=torch.int64)
    spec.low[0] = 0.5
    spec.shape = (2, 3)
    with pytest.raises(ts.SpecError, match="would be broadcast"):
        spec.rand()
    spec.shape = (3,)
    assert spec == ts.Bounded([0.5, 0, 0], 1)


def test_a_copy_whose_storage_is_replaced_is_still_watched():
    spec = ts.Bounded(0, 1, (2,))
    spec.low.share_memory_()[0] = 0.5
    assert spec == ts.Bounded([0.5, 0], 1)
    spec.low.data = torch.ones(2)
    assert spec == ts.Bounded(1, 1, (2,))


def test_a_new_mask_suits_the_edited_spec():
    spec = ts.MultiCategorical([2, 3], mask=[1] * 5)
    spec.nvec[0] = 3
    spec.update_mask([0, 0, 1, 0, 0, 1])
    assert spec.rand().tolist() == [2, 2]


def test_a_hint_gives_way_to_a_new_shape():
    spec = ts.Unbounded((3,))
    spec = spec._from_state(spec._state() | {"low": [0, 1, 2]})  # as stored specs can have
    assert spec.expand(5, 3)[0].low.tolist() == [0, 1, 2]
    spec.shape = (5,)
    assert spec.rand().shape == spec.low.shape == (5,)


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_large_copy_is_watched_without_a_second_copy(write):
    spec = ts.Bounded(0, 1, (256, 1024))
    tracemalloc.start()  # which sees bytes and NumPy's arrays, but not torch's tensors
    low = spec.low
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < low.nbytes / 10
    assert spec.is_in(spec.zero())
    write(low)
    assert not spec.is_in(spec.zero())
    low.zero_()
    assert spec == ts.Bounded(0, 1, (256, 1024))
