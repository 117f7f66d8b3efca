"""Padding the values of unlike agents to one dense batch, and back."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict

import tensorspecs as ts
from tensorspecs.testing.strategies import TENSOR_KINDS, shapes, specs


def agents(data_cls=None):
    scout = ts.Composite(seen=ts.Bounded(1, 2, (1, 3)), move=ts.Categorical(3), data_cls=data_cls)
    tank = ts.Composite(seen=ts.Bounded(1, 2, (2, 2)), fire=ts.Binary(2), data_cls=data_cls)
    return torch.stack([scout, tank])


def leaves(spec, value, key=()):
    """Every tensor of a value, by its path through stacks and entries."""
    if isinstance(value, torch.Tensor) and not value.is_nested:
        return {key: (value.dtype, value.shape, value.tolist())}
    if isinstance(spec, ts.Stacked | ts.StackedComposite):
        parts = enumerate(zip(spec.members, spec._member_values(value), strict=True))
    else:
        parts = ((name, (part, value[name])) for name, part in spec._entries().items())
    return {k: x for name, pair in parts for k, x in leaves(*pair, (*key, name)).items()}


@st.composite
def stacks(draw):
    """Stacks along any dim, whose members differ in sizes, limits and keys."""
    batch, data_cls = draw(shapes(1)), draw(st.sampled_from([None, dict]))

    def size():
        return draw(st.integers(0, 3))

    def member(i):
        entries = {
            "seen": ts.Bounded(1, 2, (*batch, size(), size())),
            "heard": ts.Sequence(ts.Unbounded((size(),)), size()).expand(batch),
            "team": ts.Composite(a=ts.Binary(2), data_cls=data_cls).expand((*batch, size() + 1)),
            f"own{i}": draw(specs([*TENSOR_KINDS, "OneOf", "Graph"], batch, depth=1)),
        }
        kept = draw(st.lists(st.sampled_from(list(entries)), min_size=1, max_size=5))
        return ts.Composite({name: entries[name] for name in kept}, shape=batch, data_cls=data_cls)

    members = [member(i) for i in range(draw(st.integers(1, 3)))]
    return ts.StackedComposite(*members, dim=draw(st.integers(0, len(batch))))


@given(stacks(), shapes())
def test_unpad_undoes_pad(spec, lead):
    value = spec.rand(lead)
    back = ts.unpad(spec, ts.pad(spec, value).value)
    assert spec.is_in(back)
    assert leaves(spec, back) == leaves(spec, value)


@pytest.mark.parametrize("data_cls", [None, dict])
def test_padding_is_zero_and_not_valid(data_cls):
    spec = agents(data_cls)
    dense, valid = ts.pad(spec, spec.one((4,)))
    assert type(dense) is type(valid) is (data_cls or TensorDict)
    assert dense["seen"].shape == (4, 2, 2, 3)
    assert dense["seen"][0].tolist() == [[[1, 1, 1], [0, 0, 0]], [[1, 1, 0], [1, 1, 0]]]
    assert valid["move"][0].tolist() == [True, False]
    for name in ("seen", "move", "fire"):
        assert torch.equal(valid[name], dense[name].bool())


@pytest.mark.parametrize("lead", [(), (3,)])
def test_a_stack_of_tensors_pads_from_either_of_its_forms(lead):
    spec = torch.stack([ts.OneHot(2), ts.OneHot(4)])
    value = spec.rand(lead)
    dense, valid = ts.pad(spec, value)
    assert dense.shape == valid.shape == (*lead, 2, 4)
    assert ts.OneHot(4).is_in(dense, mask=valid)
    assert leaves(spec, ts.unpad(spec, dense)) == leaves(spec, value)


def test_a_stack_inside_a_composite_is_found():
    spec = ts.Composite(agents=agents(), clock=ts.Unbounded(()))
    value = spec.rand((4,))
    dense, valid = ts.pad(spec, value)
    assert dense["agents"].batch_size == (4, 2)
    assert valid["clock"].all()
    assert leaves(spec, ts.unpad(spec, dense)) == leaves(spec, value)


def test_agents_that_are_alike_need_no_padding():
    spec = torch.stack([ts.Bounded(0, 1, (3,))] * 2)
    value = spec.rand()
    dense, valid = ts.pad(spec, value)
    assert dense is value
    assert valid.all()
    assert torch.equal(ts.unpad(spec, dense), value)


def test_slots_that_do_not_count_are_not_valid():
    spec = torch.stack([ts.Sequence(ts.Categorical(9), most) for most in (2, 3)])
    dense, valid = ts.pad(spec, spec.encode([(7,), (8, 0)]))
    assert dense["items"].tolist() == [[7, 0, 0], [8, 0, 0]]
    assert valid["items"].tolist() == [[True, False, False], [True, True, False]]


def test_a_policys_output_is_cut_to_size_and_keeps_its_gradient():
    spec = agents()
    output = torch.ones(5, 2, 2, 3, requires_grad=True)
    actions = ts.unpad(spec, {"seen": output})
    assert actions[:, 1]["seen"].shape == (5, 2, 2)
    dense, valid = ts.pad(spec, actions)
    dense["seen"].sum().backward()
    assert torch.equal(output.grad.bool(), valid["seen"])


@pytest.mark.parametrize(
    ("second", "text"),
    [
        (ts.Categorical(2, (1,)), "float32 in 1 dims and int64 in 1 dims"),
        (ts.Unbounded((1, 1)), "float32 in 1 dims and float32 in 2 dims"),
        (ts.Composite(b=ts.Binary(1)), "and nested entries"),
        (ts.Text(3), "expected a dense tensor"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_entries_that_cannot_share_a_tensor_are_refused_by_key(second, text):
    spec = torch.stack([ts.Composite(a=ts.Unbounded((1,))), ts.Composite(a=second)])
    with pytest.raises(ts.SpecError, match=f"^a: .*{text}"):
        ts.pad(spec, [member.rand() for member in spec.members])


def test_values_of_the_wrong_size_are_refused():
    with pytest.raises(ts.SpecError, match=r"^seen: the shape \(2, 2\) is no padding of \(1, 3\)"):
        ts.unpad(agents(), {"seen": torch.zeros(2, 2, 2)})
    with pytest.raises(ts.SpecError, match="2 members"):
        ts.unpad(agents(), TensorDict(seen=torch.zeros(3, 2, 3), batch_size=[3]))
    with pytest.raises(ts.SpecError, match="^seen: .*does not end in"):
        ts.pad(agents(), [{"seen": torch.zeros(5)}, {}])
    with pytest.raises(ts.SpecError, match="where padding begins"):
        ts.unpad(torch.stack([ts.Unbounded((-1,)), ts.Unbounded((2,))]), torch.zeros(2, 2))
