"""Specs inside torch.compile, vmap and export."""

import math

import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch.utils.checkpoint import checkpoint

import tensorspecs as ts
from tensorspecs.testing.values import disturbed, identical, map_tensors

MASK = [1, 0, 0, 1, 1]
MASKABLE = {
    "Categorical": lambda **k: ts.Categorical(5, start=2, **k),
    "OneHot": lambda **k: ts.OneHot(5, **k),
    "MultiCategorical": lambda **k: ts.MultiCategorical([2, 3], **k),
    "MultiOneHot": lambda **k: ts.MultiOneHot([2, 3], **k),
}
SPECS = {
    "Bounded": lambda: ts.Bounded(-1, 1, (3,)),
    "open box": lambda: ts.Bounded([0, -math.inf], [1, math.inf]),
    "image": lambda: ts.Bounded(0, 255, (2, 2), dtype=torch.uint8),
    "wide box": lambda: ts.Bounded([0, -(2**63)], 2**62, dtype=torch.int64),
    "Unbounded": lambda: ts.Unbounded((2,)),
    "Binary": lambda: ts.Binary(3),
    "Simplex": lambda: ts.Simplex(3),
    "Permutation": lambda: ts.Permutation(4, 2),
    **MASKABLE,
    **{f"masked {name}": lambda build=build: build(mask=MASK) for name, build in MASKABLE.items()},
    "dict": lambda: ts.Composite(
        {("a", "x"): SPECS["open box"](), "m": ts.Categorical(5, mask=MASK)}, data_cls=dict
    ),
    "TensorDict": lambda: ts.Composite(
        {("a", "x"): SPECS["Bounded"](), "m": ts.OneHot(5, mask=MASK)}
    ),
}


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def copied(value):
    return map_tensors(value, torch.clone)


@pytest.mark.parametrize("name", SPECS)
def test_the_four_operations_compile_as_one_graph(name):
    spec = SPECS[name]()
    value = disturbed(SPECS[name]().rand((6,)))

    @torch.compile(fullgraph=True, backend="aot_eager")
    def step(x):
        return spec.rand((6,)), spec.zero((6,)), spec.valid(x), spec.project(x)

    sample, zero, valid, projected = step(copied(value))
    assert spec.is_in(sample)
    assert identical(
        (zero, valid, projected), (spec.zero((6,)), spec.valid(value), spec.project(value))
    )


@pytest.mark.parametrize("name", MASKABLE)
@pytest.mark.parametrize("stored", [False, True])
def test_a_new_mask_does_not_recompile(name, stored):
    spec, counter = MASKABLE[name](), CompileCounter()
    spec = spec.expand(4, *spec.shape)

    @torch.compile(fullgraph=True, backend=counter)
    def step(mask):
        sample = spec.rand(mask=mask, fallback=2)
        return sample, spec.valid(sample, mask), spec.project(spec.zero(), mask)

    for turn in range(4):
        mask = torch.rand(4, 5) < 0.3 * turn
        mask[:, [turn % 2, 2 + turn % 3]] = True
        spec.update_mask(mask if stored else None)
        sample, valid, projected = step(None if stored else mask)
        assert valid
        assert spec.is_in(sample, mask)
        assert torch.equal(projected, spec.project(spec.zero(), mask))
    assert counter.frame_count == 1


def test_a_composite_takes_masks_in_compiled_code():
    spec = ts.Composite({("a", "move"): ts.Categorical(3), "x": ts.Unbounded()})
    draw = torch.compile(lambda mask: spec.rand(mask=mask), fullgraph=True, backend="eager")
    assert draw({"a": {"move": torch.eye(3).bool()}})["a", "move"].tolist() == [0, 1, 2]


def test_a_mask_can_be_stored_in_compiled_code():
    spec = ts.Categorical(3, (3,))

    @torch.compile(fullgraph=True, backend="eager")
    def step(mask):
        spec.update_mask(mask)
        return spec.rand()

    for shift in range(3):
        expected = torch.arange(3).roll(shift)
        assert torch.equal(step(torch.eye(3).bool()[expected]), expected)
        assert torch.equal(spec.rand(), expected)


@pytest.mark.needs("full compile")
def test_a_clone_can_be_masked_in_a_compiled_checkpoint():
    spec = ts.Categorical(3)

    def entropy(logits, mask):
        masked = spec.clone()
        masked.update_mask(mask)
        return ts.distribution(masked, logits, fallback=0).entropy()

    @torch.compile(fullgraph=True, backend="eager")
    def step(logits, mask):
        return checkpoint(entropy, logits, mask, use_reentrant=False)

    ts.Composite(other=spec).rand()
    assert step(torch.zeros(3), torch.tensor([True, False, True])).exp() == pytest.approx(2)


@pytest.mark.needs("full compile")
def test_shape_operations_compile():
    spec = ts.Bounded(-1, 1, (3,))
    draw = torch.compile(
        lambda: spec.expand(4, 3)[1:].unsqueeze(0).rand(), fullgraph=True, backend="eager"
    )
    assert draw().shape == (1, 3, 3)


@pytest.mark.needs("full compile")
def test_compiled_code_sees_a_write_to_the_bounds():
    spec = ts.Bounded(0, 1, (2,))
    project = torch.compile(lambda x: spec.project(x), fullgraph=True, backend="eager")
    assert project(torch.zeros(2)).tolist() == [0, 0]
    for bound in (0.25, 0.5):
        spec.low[1] = bound
        assert project(torch.zeros(2)).tolist() == [0, bound]


@pytest.mark.needs("full compile")
def test_compiled_code_casts_what_was_just_assigned():
    spec, move = ts.Bounded(0, 10, (3,)), ts.Categorical(3)
    spec.low, spec.dtype, move.mask = torch.full((3,), 2.5), torch.int64, torch.tensor([0, 1, 0])

    @torch.compile(fullgraph=True, backend="eager")
    def step(x):
        return spec.rand((100,)), move.valid(x), move.rand(mask=[1, 1, 0])

    sample, valid, drawn = step(torch.arange(3))
    assert (sample.min(), valid.tolist(), drawn) == (3, [False, True, False], 1)


@pytest.mark.parametrize("name", ["open box", "wide box", "Unbounded", "masked MultiOneHot"])
def test_a_batch_size_that_varies_compiles_once(name):
    spec, counter = SPECS[name](), CompileCounter()

    @torch.compile(fullgraph=True, backend=counter, dynamic=True)
    def step(x):
        return spec.rand(len(x)), spec.valid(x), spec.project(x)

    for rows in (7, 2, 5, 9):
        assert spec.is_in(step(spec.zero((rows,)))[0])
    assert counter.frame_count == 1


def test_compiled_code_asserts_on_an_empty_row():
    spec = ts.Categorical(3)
    draw = torch.compile(lambda mask: spec.rand(mask=mask), fullgraph=True, backend="aot_eager")
    with pytest.raises(RuntimeError, match="allows nothing"):
        draw(torch.zeros(2, 3, dtype=torch.bool))


def test_inductor_compiles_a_masked_step():
    spec = ts.Composite(box=SPECS["open box"](), move=ts.MultiCategorical([2, 3]), data_cls=dict)

    @torch.compile(fullgraph=True)
    def step(x, mask):
        return (
            spec.rand(mask=mask, fallback=0),
            spec.zero(),
            spec.valid(x, mask),
            spec.project(x, mask, 0),
        )

    value, mask = disturbed(spec.rand((8,))), {"move": torch.tensor([MASK] * 8).bool()}
    sample, _, valid, projected = step(copied(value), mask)
    assert spec.is_in(sample, mask)
    assert identical((valid, projected), (spec.valid(value, mask), spec.project(value, mask)))


class Guard(torch.nn.Module):
    def __init__(self, spec):
        super().__init__()
        self.spec = spec

    def forward(self, x, mask=None):
        return self.spec.valid(x, mask), self.spec.project(x, mask)


def exported(module, *arguments):
    return torch.export.export(module, tuple(map(copied, arguments))).module()


def test_an_export_takes_any_batch_size():
    spec = SPECS["masked MultiCategorical"]()
    rows = ({0: torch.export.Dim("rows")},)
    guard = torch.export.export(Guard(spec), (spec.zero((6,)),), dynamic_shapes=rows).module()
    assert guard(spec.zero((2,)))[1].tolist() == [[0, 1]] * 2


@pytest.mark.filterwarnings("error:There is a performance drop")
@pytest.mark.parametrize("name", [name for name in SPECS if name != "TensorDict"])
@pytest.mark.parametrize("transform", [lambda module, *_: torch.vmap(module), exported])
def test_valid_and_project_work_under_vmap_and_export(name, transform):
    spec = SPECS[name]()
    masks = [[torch.tensor([MASK] * 3 + [[0, 1, 1, 0, 0]] * 3).bool()]] if name in MASKABLE else []
    for mask in ([], *masks):
        transformed = transform(Guard(spec), spec.zero((6,)), *mask)
        value, mask = disturbed(spec.rand((6,))), [own.flip(0) for own in mask]
        assert identical(transformed(copied(value), *mask), Guard(spec)(value, *mask))


SMALL = ts.Categorical(3)
WITH_BAD_ROW = {
    "Simplex": (ts.Simplex(2), [[0.5, 0.5], [3.0, 0.0]], None),
    "Sequence": (ts.Sequence(SMALL, max_len=2), [(1,), (1, 9)], None),
    "OneOf": (ts.OneOf([SMALL, SMALL]), [(0, 1), (0, 9)], {"index": torch.eye(2).bool()}),
    "Tuple": (ts.Tuple([SMALL, ts.Unbounded(2)]), ([1, 9], torch.zeros(2, 2)), None),
    "Graph": (ts.Graph(SMALL, SMALL), [([1], [1], [[0, 0]]), ([1], [1], [[0, 1]])], None),
}


@pytest.mark.parametrize(("spec", "data", "mask"), WITH_BAD_ROW.values(), ids=WITH_BAD_ROW)
def test_it_compiles_without_a_graph_break(spec, data, mask):
    def step(x):
        return spec.valid(x), spec.project(x), spec.rand(2, mask), spec.zero(2)

    value = spec.encode(data, batch_dims=1)
    compiled = torch.compile(step, fullgraph=True, backend="eager")
    valid, projected, sample, zero = compiled(value.clone())
    assert valid.tolist() == [True, False]
    assert identical(projected, spec.project(value))
    assert spec.is_in(sample, mask)
    assert identical(zero, spec.zero(2))
