"""Lazy stacks of specs that differ."""

import pytest
import torch

import tensorspecs as ts


def agents(dim=0, shape=()):
    members = [
        ts.Composite(obs=ts.Bounded(0, 1, (2,)), move=ts.Categorical(2)),
        ts.Composite(obs=ts.Bounded(5, 6, (3,)), move=ts.Categorical(4), extra=ts.Binary(1)),
    ]
    return torch.stack([member.expand(shape) for member in members], dim)


def test_equal_members_stack_densely():
    spec = ts.Categorical(3, mask=[1, 0, 1])
    assert torch.stack([spec, spec.clone()]) == spec.expand(2)


def test_shared_keys_are_stacks_and_members_are_held_by_reference():
    spec = agents()
    assert (list(spec.keys()), spec["obs"].shape) == (["obs", "move"], (2, -1))
    spec[0]["extra"] = ts.Binary(1)
    assert spec["extra"] == ts.Binary(1, (2, 1))
    assert isinstance(spec, ts.Composite)


@pytest.mark.parametrize("dim", [0, 1])
def test_a_violation_is_placed_in_the_whole_stack(dim):
    spec = agents(dim, (3,))
    value = spec.rand((5,))
    value.unbind(1 + dim)[1]["obs"][4, 2, 0] = 0
    place = [4, 1, 2] if dim == 0 else [4, 2, 1]
    (violation,) = spec.check(value).violations
    assert (violation.key, violation.index) == (("obs",), (*place, 0))
    assert (~spec.valid(value, batch_dims=3)).nonzero().tolist() == [place]
    assert spec.project(value) is value
    assert spec.is_in(value)


def test_masks_come_whole_or_member_by_member():
    ragged = {"move": [[[0, 1]] * 3, [[0, 0, 0, 1]] * 3]}
    assert agents().rand(mask=ragged)["move"].tolist() == [[1, 3]] * 3
    spec = torch.stack([ts.Categorical(3), ts.Categorical(3, start=10)])
    assert spec.rand(mask=torch.eye(3).bool()[:2]).tolist() == [0, 11]
    assert spec.rand(mask=[0, 0, 1]).tolist() == [2, 12]


def test_ragged_samples_are_nested_or_a_tuple():
    spec = agents()["obs"]
    assert spec.rand().is_nested
    assert [part.shape for part in spec.rand((4,))] == [(4, 2), (4, 3)]
    assert not spec.is_in(torch.zeros(2, 2))
    assert not spec.is_in(torch.zeros(3, 2))


def test_a_failed_edit_of_a_stack_changes_no_member():
    spec = agents()
    spec[1].lock_()
    with pytest.raises(RuntimeError, match="locked"):
        spec["new"] = ts.Unbounded((2,))
    assert "new" not in spec[0]


def test_consolidating_gives_every_member_every_key():
    spec = torch.stack([ts.Composite(a=ts.Bounded(0, [1, 2])), ts.Composite()])
    assert ts.contains_lazy_spec(ts.Composite(agents=spec))
    assert not ts.check_no_exclusive_keys(spec)
    filled = ts.consolidate_spec(spec)
    assert ts.check_no_exclusive_keys(filled)
    assert (filled[0], filled[1]["a"].shape) == (spec[0], (0,))


@pytest.mark.parametrize("dim", [0, 1])
def test_data_is_never_read_transposed(dim):
    spec = torch.stack([ts.Bounded(0, 1, (2,)), ts.Bounded(5, 9, (2,))], dim)
    batch = spec.rand((2,))
    for data, batch_dims in ((batch, 0), (batch.numpy(), 1), (batch.tolist(), 1)):
        assert torch.equal(spec.encode(data, batch_dims=batch_dims), batch)


def test_members_may_differ_in_the_dtype_of_a_key():
    spec = torch.stack([ts.Composite(act=ts.Unbounded(())), ts.Composite(act=ts.Categorical(3))])
    assert spec.is_in(spec.rand((2,)))


def test_errors_and_stray_keys_are_not_lost_among_the_members():
    with pytest.raises(ts.SpecError, match="has an entry 'mvoe'"):
        agents().rand(mask={"mvoe": [1, 0]})
    empty = {"move": ([0, 1], [0, 0, 0, 0])}
    with pytest.raises(ts.SpecError, match="member 1: move: mask row"):
        agents().rand(mask=empty)
    assert agents().rand(mask=empty, fallback={"move": torch.tensor([0, 3])})["move"].tolist() == [
        1,
        3,
    ]


def test_a_minibatch_index_beside_the_stack_dim_costs_nothing():
    spec = agents(1, (10**6,))
    assert spec[torch.arange(10**5)] == agents(1, (10**5,))


def test_a_stack_inside_a_composite_is_a_full_entry():
    spec = ts.Composite(agents=agents())
    assert not spec.is_in({})
    assert spec.is_in(spec.project(spec.zero()))
    lists = ts.Composite(seen=ts.Sequence(ts.Binary(2), 3), data_cls=dict)
    assert ts.StackedComposite(lists, lists).is_in(lists.expand(2).rand((4,)))


def test_members_keep_their_key_order_at_any_depth():
    x, y = ts.Bounded(0, 1, (1,)), ts.Bounded(5, 6, (1,))
    xy, yx = ts.Composite(x=x, y=y), ts.Composite(y=y, x=x)
    assert list(torch.stack([xy, yx])[1].keys()) == ["y", "x"]
    team = torch.stack([ts.Composite(arm=xy), ts.Composite(arm=yx)])
    assert list(team["arm"][1].keys()) == ["y", "x"]
    assert list(team.expand(3, 2)[0, 1]["arm"].keys()) == ["y", "x"]
    assert list(torch.stack([ts.Sequence(xy), ts.Sequence(yx)])[1].item.keys()) == ["y", "x"]
    assert type(torch.stack([xy, xy.clone()])) is ts.Composite


@pytest.mark.parametrize("dim", [0, 1])
def test_taking_each_member_reads_the_shape_of_the_stack_a_fixed_number_of_times(dim):
    reads = []

    class Counting(ts.Stacked):
        @property
        def shape(self):
            reads.append(1)
            return super().shape

    members = [ts.Bounded(0, i + 1, (2,)) for i in range(50)]
    spec = Counting(*members, dim=dim)
    assert all(a is b for a, b in zip(spec.unbind(dim), members, strict=True))
    assert all(spec[(slice(None),) * dim + (i - 50,)] is members[i] for i in range(50))
    assert len(reads) < 5
    with pytest.raises(IndexError, match="out of range"):
        spec[(slice(None),) * dim + (50,)]
