import pytest
import torch

import tensorspecs as ts
from tensorspecs.testing.values import identical

ARM = ts.Bounded(0, [1, 2, 3], labels=["pan", "lift", "grip"], units=["rad", "rad", "mm"])
OTHER = ARM[[2, 0, 1]]


def test_elements_go_to_their_labels_with_their_gradients():
    x = torch.tensor([[1.0, 2.0, 30.0]], requires_grad=True)
    assert ts.reorder(x, ARM, to=OTHER).tolist() == [[30, 1, 2]]
    assert ts.reorder(x, ARM, to=ARM[1]).tolist() == [2]
    ts.reorder(x, ARM, to=ts.Unbounded(2, labels=["grip", "pan"])).sum().backward()
    assert x.grad.tolist() == [[1, 0, 1]]


@pytest.mark.parametrize(
    "build",
    [
        lambda arm: arm.to(torch.uint16),
        lambda arm: ts.Composite(a={"b": arm}, n=ts.Categorical(3), free=None).expand(2),
        lambda arm: ts.Composite(a={"b": arm}, t=ts.Text(3), data_cls=dict),
        lambda arm: ts.Tuple([ts.Sequence(arm, max_len=3), ts.OneOf([arm, ts.Binary(1)])]),
        lambda arm: torch.stack([ARM, arm]),
        lambda arm: torch.stack([ts.Composite(a=arm), ts.Composite(b=arm, c=ts.Binary(1))]),
    ],
)
def test_there_and_back_through_containers(build):
    spec, other = build(ARM), build(OTHER)
    x = spec.rand((20,))
    moved = ts.reorder(x, spec, to=other)
    assert not other.is_in(x)
    other.assert_is_in(moved)
    assert identical(ts.reorder(moved, other, to=spec), x)


@pytest.mark.parametrize(
    ("spec", "to", "message"),
    [
        (ARM, ts.Unbounded(1, labels=["wrist"]), r"no element is labelled \['wrist'\]"),
        (ARM, ts.Unbounded(2, labels=["pan", "grip"], units="rad"), "'grip' is in 'mm'"),
        (ARM, ts.Unbounded(3, labels=ARM.labels, units="deg"), "'pan' is in 'rad'"),
        (ts.Unbounded(2, units="m"), ts.Unbounded(2, units="mm"), "an element is in 'm'"),
        (ts.Unbounded(2), ts.Unbounded(3), "no labels"),
        (ARM, ts.Unbounded(3), "only one"),
        (ARM[[0, 0, 1]], ARM[:2], "several elements are labelled 'pan'"),
        (ARM.unsqueeze(-1), OTHER.unsqueeze(-1), "other than the last"),
        (ts.Choice([ARM, OTHER]), ARM, "which choice"),
        (ts.Composite(b=ARM), ts.Composite(c=ARM), "c: the first spec lacks"),
    ],
)
def test_what_cannot_be_matched_is_refused_by_key(spec, to, message):
    with pytest.raises(ts.SpecError, match=f"^arm.*{message}"):
        ts.reorder({"arm": spec.rand()}, ts.Composite(arm=spec), to=ts.Composite(arm=to))


def test_it_compiles_as_one_graph():
    spec, other = ts.Composite(a=ARM), ts.Composite(a=OTHER)
    compiled = torch.compile(lambda x: ts.reorder(x, spec, other), fullgraph=True, backend="eager")
    assert compiled({"a": torch.tensor([1.0, 2.0, 3.0])})["a"].tolist() == [3, 1, 2]
