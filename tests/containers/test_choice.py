"""Choice."""

import pytest
import torch
from tensordict import NonTensorData, NonTensorStack

import tensorspecs as ts


def test_a_choice_holds_for_a_whole_sample_but_not_for_a_batch():
    spec = ts.Choice([ts.Bounded(0, 1, ()), ts.Bounded(5, 6, ())]).expand(3)
    high = spec.rand((200,)) > 2
    assert (high.all(1) | ~high.any(1)).all()
    assert 60 < high[:, 0].sum() < 140
    assert not spec.is_in(torch.tensor([0.5, 5.5, 5.5]))
    assert spec.project(torch.tensor([[0.5, 5.5, 5.5], [2, 2, 2]])).tolist() == [
        [5, 5.5, 5.5],
        [1, 1, 1],
    ]


def test_a_choice_of_data_samples_and_checks_it():
    spec = ts.Choice([NonTensorData("a"), NonTensorData("b")])
    batch = spec.rand((40,))
    assert set(batch.tolist()) == {"a", "b"}
    assert spec.is_in(batch)
    assert spec.valid(NonTensorStack("a", "c", "b")).tolist() == [True, False, True]
    assert "value[1] = 'c' is in none" in str(spec.check(NonTensorStack("a", "c")))


def test_a_choice_of_composites_may_differ_in_keys():
    spec = ts.Choice([ts.Composite(a=ts.Categorical(2)), ts.Composite(b=ts.Bounded(0, 1, (2,)))])
    assert spec.is_in(spec.project(spec.rand((20,))))
    assert spec.to_numpy(spec.project(spec.encode({"b": [5, 5]})))["b"].tolist() == [1, 1]
    assert "is in none of the choices" in str(spec.check({"a": torch.tensor(2)}))


def test_a_choice_projects_each_row_onto_its_nearest_branch():
    near, far = ts.Bounded(0, 1, (1,)), ts.Bounded(2, 3, (1,))
    x = torch.tensor([[0.5], [2.5], [1.4], [1e20], [torch.inf]])
    expected = [[0.5], [2.5], [1], [3], [3]]
    assert ts.Choice([near, far]).project(x.numpy()).tolist() == expected
    assert (
        ts.Choice([ts.Composite(a=near), ts.Composite(a=far)]).project({"a": x})["a"].tolist()
        == expected
    )
    vast = ts.Choice([ts.Categorical(1, start=2**62 + offset) for offset in (0, 5)])
    assert vast.project(torch.tensor(2**62 + 4)) == 2**62 + 5
    data = ts.Choice([NonTensorData("a"), NonTensorData("b")])
    assert data.project(NonTensorStack("b", "z")).tolist() == ["b", "a"]


def test_a_choice_avoids_the_branches_that_a_mask_empties():
    spec = ts.Choice([ts.Categorical(3, mask=[0, 0, 1]), ts.Categorical(3, mask=[1, 0, 0])])
    assert spec.rand((9,), [1, 1, 0]).tolist() == [0] * 9
    assert spec.project(torch.tensor(2), [1, 1, 0], fallback=1) == 0
    assert spec.rand(mask=[0, 1, 0], fallback=-1) == -1
    with pytest.raises(ts.SpecError, match="allows nothing"):
        spec.rand(mask=[0, 1, 0])


def test_data_is_converted_by_the_choice_that_it_fits():
    spec = ts.Choice([ts.Composite(a=ts.Categorical(2)), ts.Composite(a=ts.Bounded(0, 9, ()))])
    assert spec.dtype is None
    assert spec.encode({"a": 1})["a"].dtype is torch.int64
    assert spec.encode({"a": 5})["a"].dtype is torch.float32
    assert spec.to_numpy({"a": torch.tensor(5.5)}) == {"a": 5.5}
    coded = ts.Composite(a=ts.OneHot(2), b=ts.Binary(1))
    spec = ts.Choice([coded, ts.Composite(a=ts.Bounded(0, 1, (2,)))])
    assert spec.to_numpy({"a": torch.tensor([0.25, 0.75])})["a"].tolist() == [0.25, 0.75]


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: ts.Composite(a=ts.Sequence(x, 2))])
def test_to_numpy_does_not_judge_one_choice_by_another(wrap):
    spec = ts.Choice([wrap(ts.Categorical(2)), wrap(ts.Categorical(2, start=7))])
    assert spec.is_in(spec.encode(spec.to_numpy(spec.rand((20,))), batch_dims=1))
