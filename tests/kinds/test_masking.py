"""Masked sampling, projection and membership, against plain loops."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import tensorspecs as ts
from tensorspecs.supports.masking import Groups, HostRanks, Ranks
from tensorspecs.testing import masks

nvecs = st.lists(st.integers(1, 6), min_size=1, max_size=3)
seeds = st.integers(0, 2**31)
MORE = settings(max_examples=3 * settings.default.max_examples)
KINDS = [ts.Categorical(5), ts.OneHot(5), ts.MultiCategorical([2, 3]), ts.MultiOneHot([2, 3])]


@MORE
@given(nvecs, st.booleans(), st.sampled_from([(), (1,), (4,), (2, 1)]), st.floats(0, 1), seeds)
def test_the_host_shortcut_equals_the_plain_search(nvec, grouped, rows, share, seed):
    torch.manual_seed(seed)
    sizes = torch.tensor(nvec if grouped else sum(nvec))
    mask = (torch.rand(sum(nvec), *rows[::-1]) < share).permute(*range(len(rows), -1, -1))
    size = (2, 4, *sizes.shape)
    index, leans_up = torch.randint(99, size) % sizes, torch.rand(size) < 0.5
    results = []
    for kind in (Ranks, HostRanks):
        ranks = kind(mask, Groups.of(sizes) if grouped else None)
        drawn = ranks.draw(size, torch.Generator().manual_seed(seed))
        empty = torch.zeros_like(ranks.count).bool() if drawn.empty is None else drawn.empty
        results.append([drawn.indices, empty, ranks.nearest(index, leans_up).indices])
    assert all(map(torch.equal, *results))


@MORE
@given(st.data(), nvecs, st.integers(-3, 3))
def test_a_category_goes_to_the_nearest_allowed_one(data, nvec, start):
    mask = data.draw(masks((), nvec))
    values = [data.draw(st.integers(-20, 40).map(lambda n: n / 4)) for _ in nvec]
    allowed = [(group.nonzero().flatten() + start).tolist() for group in mask.split(nvec)]
    projected = ts.MultiCategorical(nvec, start=start).project(torch.tensor(values), mask)
    for got, value, own in zip(projected.tolist(), values, allowed, strict=True):
        assert got in own
        assert abs(got - value) == min(abs(category - value) for category in own)


@MORE
@given(st.data(), nvecs)
def test_scores_go_to_their_best_allowed_one_hot(data, nvec):
    mask = data.draw(masks((), nvec))
    choices = st.sampled_from([-torch.inf, -1.0, 0.0, 2.0, torch.inf, torch.nan])
    scores = torch.tensor([data.draw(choices) for _ in range(sum(nvec))])
    ranked = scores.nan_to_num(-torch.inf, torch.inf, -torch.inf).split(nvec)
    best = [
        max(own.nonzero().flatten().tolist(), key=group.__getitem__)
        for own, group in zip(mask.split(nvec), ranked, strict=True)
    ]
    multi, single = ts.MultiOneHot(nvec), ts.OneHot(nvec[0])
    assert multi.to_categorical(multi.project(scores, mask)).tolist() == best
    assert single.to_categorical(single.project(scores[: nvec[0]], mask[: nvec[0]])) == best[0]


@pytest.mark.parametrize("kind", [Ranks, HostRanks])
def test_draws_are_even_beyond_the_reach_of_a_narrow_counter(kind):
    mask = torch.arange(200_000) % 2 == 1
    drawn = kind(mask, None).draw((20_000,), None).indices
    assert mask[drawn].all()
    assert stats.chisquare((drawn // 10_000).bincount(minlength=20)).pvalue > 1e-4


@pytest.mark.parametrize("spec", KINDS)
@pytest.mark.parametrize("form", [torch.tensor, np.array, lambda m: np.array(m, np.int8), list])
def test_a_calls_mask_gives_the_batch_and_combines_with_the_stored_one(spec, form):
    spec = spec.clone()
    spec.update_mask([0, 1, 1, 1, 0])
    mask = form([[True, True, False, True, True], [False, True, True, False, True]])
    sample = spec.rand((30, 2), mask)
    assert spec.rand(mask=mask).shape == (2, *spec.shape)
    chosen = spec.to_one_hot(sample).any(0).int().tolist()
    assert chosen == [[0, 1, 0, 1, 0], [0, 1, 1, 0, 0]]
    assert spec.is_in(sample, mask)
    assert not spec.is_in(sample.flip(1), mask)
    assert not spec.is_in(sample[:, 0], mask)


@pytest.mark.parametrize("spec", KINDS)
def test_a_row_that_allows_nothing_needs_a_fallback(spec):
    mask = torch.tensor([[1, 0, 1, 0, 0], [0] * 5]).bool()
    for call in (
        lambda **k: spec.rand(mask=mask, **k),
        lambda **k: spec.project(spec.zero((2,)), mask, **k),
    ):
        with pytest.raises(ts.SpecError, match=r"mask row \[1.*fallback"):
            call()
        assert (spec.to_categorical(call(fallback=1))[1] == 1).all()
        assert spec.valid(call(fallback=1), mask).tolist() == [True, False]
        given = spec.rand()
        assert torch.equal(call(fallback=given)[1], given)


def test_a_fallback_may_be_a_sentinel_that_the_dtype_holds():
    assert ts.Categorical(2).rand(mask=[0, 0], fallback=-1) == -1
    with pytest.raises(ts.SpecError, match="uint8 cannot hold"):
        ts.Categorical(2, dtype=torch.uint8).rand(mask=[0, 0], fallback=-1)


@pytest.mark.parametrize("spec", KINDS)
@pytest.mark.parametrize("mask", [[1, 1], [1], [0, 1, 2, 1, 1], [0.5] * 5, True])
def test_a_bad_mask_is_refused(spec, mask):
    for call in (spec.clone().update_mask, lambda m: spec.rand(mask=m)):
        with pytest.raises(ts.SpecError, match="mask"):
            call(mask)


def test_other_kinds_take_no_mask():
    with pytest.raises(ts.SpecError, match="x: this Bounded takes no mask"):
        ts.Composite(x=ts.Bounded(0, 1, (2,))).rand(mask={"x": [1, 1]})


def test_a_fallback_is_read_faithfully():
    empty = torch.zeros(3, 3)
    assert ts.OneHot(3).rand(mask=empty, fallback=torch.tensor([2, 1, 2])).sum(0).tolist() == [
        0,
        1,
        2,
    ]
    for spec in (ts.OneHot(3), ts.Categorical(3)):
        with pytest.raises(ts.SpecError, match="cannot hold 1.5"):
            spec.rand(mask=empty, fallback=torch.tensor(1.5))


def test_a_mask_of_the_wrong_shape_is_not_flattened():
    with pytest.raises(ts.SpecError, match="mask has shape"):
        ts.Categorical(4, (2,), mask=[[1, 0], [0, 1]])


@pytest.mark.parametrize("kind", [ts.Categorical, ts.OneHot])
def test_a_board_is_a_mask_for_a_single_row_alone(kind):
    board, spec = torch.tensor([[0, 0, 0], [0, 1, 0]]), kind(6)
    spec.update_mask(board)
    assert spec.mask.tolist() == [False, False, False, False, True, False]
    with pytest.raises(ts.SpecError, match="one flag for each of the 6"):
        kind(6).expand(2, *spec.shape).update_mask(board)


@pytest.mark.parametrize("spec", [ts.Categorical(5), ts.MultiCategorical([5])], ids=repr)
@pytest.mark.parametrize("rows", [1, 3])
def test_a_tie_between_allowed_categories_goes_to_the_lower(spec, rows):
    mask = torch.tensor([True, False, False, False, True]).repeat(rows, 1)
    for x, nearest in [(1, 0), (2, 0), (2.0, 0), (2.1, 4), (3, 4)]:
        assert spec.project(torch.full((rows, *spec.shape), x), mask).eq(nearest).all()
