"""What holds for every kind of container."""

import pytest
import torch
from torch._dynamo.testing import CompileCounter

import tensorspecs as ts
from tensorspecs.testing.values import identical, leaves


def box(low=0, size=2):
    return ts.Bounded(low, low + 1, (size,))


CONTAINERS = {
    "Composite": lambda: ts.Composite(a=box(), b=ts.Categorical(3)),
    "Tuple": lambda: ts.Tuple([box(), ts.Categorical(3)]),
    "Stacked": lambda: torch.stack([box(), box(5)]),
    "StackedComposite": lambda: torch.stack([ts.Composite(a=box()), ts.Composite(a=box(5))]),
    "Choice": lambda: ts.Choice([box(), box(5)]),
    "Sequence": lambda: ts.Sequence(ts.Categorical(4), 3),
    "OneOf": lambda: ts.OneOf([ts.Categorical(4), box()]),
    "Graph": lambda: ts.Graph(box(), ts.Categorical(2), 3, 4),
    "ragged": lambda: torch.stack([box(), box(size=3)]),
    "texts": lambda: ts.Sequence(ts.Text(3), 2),
}


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param("Stacked", marks=pytest.mark.needs("full compile")),
        pytest.param("Choice", marks=pytest.mark.needs("full compile")),
        "Sequence",
        "OneOf",
        "Graph",
    ],
)
def test_valid_compiles_once_for_all_batch_sizes(kind):
    spec, counter = CONTAINERS[kind](), CompileCounter()
    torch._dynamo.reset()
    valid = torch.compile(lambda x: spec.valid(x), backend=counter, fullgraph=True, dynamic=True)
    for rows in (7, 9, 11):
        assert valid(spec.rand((rows,))).tolist() == [True] * rows
    assert counter.frame_count == 1


@pytest.mark.parametrize("kind", CONTAINERS)
def test_the_default_device_is_ignored(kind):
    spec = CONTAINERS[kind]()

    def use():
        torch.manual_seed(0)
        sample = spec.rand()
        encoded = spec.encode(spec.to_numpy(sample))
        batch = spec.project(spec.rand((3,)))
        return sample, encoded, batch, spec.valid(batch), spec.zero(), spec.one()

    expected = use()
    with torch.device("meta"):
        found = use()
    assert not any(getattr(x, "is_meta", False) for x in leaves(found))
    assert identical(found, expected)


@pytest.mark.parametrize("make", [ts.Sequence, ts.Graph, lambda x, device: ts.OneOf([x], device)])
def test_a_given_device_need_not_be_the_default_one(make):
    item = ts.Categorical(3, device="cuda:3")
    assert make(item, device="cuda:3").device == torch.device("cuda:3")
    assert make(item, device="cpu") == make(item.to("cpu"), device=None)


@pytest.mark.parametrize("combine", [ts.Choice, ts.OneOf, ts.Tuple, lambda s: ts.Stacked(*s)])
@pytest.mark.parametrize("use_mask", [False, True])
def test_the_enumeration_limit_holds_for_the_parts_together(combine, use_mask):
    # Each part has 2**26 elements, but as an expanded view that takes no memory.
    class Wide(ts.Categorical):
        def enumerate(self, use_mask=False):
            return torch.zeros((), dtype=torch.int64).expand(self.n, *self.shape)

    with pytest.raises(ts.SpecError, match="would pass the limit"):
        combine([Wide(2**6, (2**20,))] * 3).enumerate(use_mask)


def test_editing_the_spec_of_a_control_changes_no_container():
    spec = ts.OneOf([box(), box(5)])
    with pytest.raises(ts.SpecError, match="would be lost"):
        spec["index"].update_mask([True, False])
    with pytest.raises(ts.SpecError, match="would be lost"):
        ts.Sequence(box())["length"].shape = (5,)
    assert spec.rand((99,))["index"].any()
    assert ts.Sequence(box())["length"].shape == ()


def test_the_index_of_a_one_of_follows_its_branches_and_its_device():
    spec = ts.OneOf([box()])
    spec.specs.append(box(5))
    assert spec["index"] == ts.Categorical(2)
    assert spec.to("cuda:3")["index"] == ts.Categorical(2, device="cuda:3")
    moved = spec.to("meta").to("cpu")
    torch._dynamo.reset()
    draw = torch.compile(lambda: moved.rand((99,))["index"], backend="eager", fullgraph=True)
    assert set(draw().tolist()) == {0, 1}


class WrittenForTorchRL(ts.Categorical):
    """Its methods take neither a mask nor a fallback."""

    def rand(self, shape=None):
        return self.zero(shape) + 2

    def project(self, val):
        return val * 0 + 2


def test_a_fallback_is_not_passed_to_an_override_that_takes_none():
    old, masked = WrittenForTorchRL(3), ts.Categorical(3, mask=[1, 0, 0])
    choice = ts.Choice([masked, old])
    assert set(choice.rand((50,)).tolist()) == {0, 2}
    assert choice.project(torch.tensor([-4, 9])).tolist() == [0, 2]
    nested = ts.Choice([ts.Composite(a=masked, b=old), ts.Composite(a=old, b=old)])
    assert nested.rand((5,))["b"].tolist() == [2] * 5
    assert ts.Stacked(masked, old).rand(fallback=1).tolist() == [0, 2]
    assert ts.OneOf([old]).rand(fallback=1)["0"] == 2
    pair = ts.Composite(first=old, second=ts.Categorical(3), data_cls=dict)
    assert pair.rand(mask={"second": [0, 0, 0]}, fallback=-1) == {"first": 2, "second": -1}
    same = {"second": lambda earlier: torch.arange(3) == earlier["first"]}
    assert pair.is_in({"first": torch.tensor(2), "second": torch.tensor(2)}, same)


@pytest.mark.parametrize(
    "spec",
    [
        ts.Sequence(ts.Binary(1), max_len=4),
        ts.Composite(inner=ts.Graph(ts.Binary(1), ts.Binary(1))),
    ],
    ids=["Sequence", "Graph"],
)
def test_a_mask_for_a_count_is_refused_rather_than_ignored(spec):
    limits = ts.Within(1, 2)
    mask = {"length": limits} if isinstance(spec, ts.Sequence) else {("inner", "num_nodes"): limits}
    for call in (spec.project, spec.is_in, lambda _, mask: spec.rand(mask=mask)):
        with pytest.raises(ts.SpecError, match="takes no mask for '(length|num_nodes)'"):
            call(spec.zero(), mask=mask)


@pytest.mark.parametrize(
    "wrap", [ts.Sequence, lambda x: ts.Tuple([x]), lambda x: ts.Composite(a=ts.OneOf([x]))]
)
def test_a_lazy_stack_is_found_and_consolidated_in_any_container(wrap):
    spec = wrap(torch.stack([ts.Composite(a=box()), ts.Composite(b=box())]))
    assert ts.contains_lazy_spec(spec)
    assert not ts.check_no_exclusive_keys(spec)
    assert ts.check_no_exclusive_keys(ts.consolidate_spec(spec))
    assert not ts.contains_lazy_spec(wrap(box()))
