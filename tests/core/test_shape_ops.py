"""Shape operations on specs match the same operations on tensors."""

import math
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices

import tensorspecs as ts
from tensorspecs.testing import KINDS, TENSOR_KINDS, shapes, specs
from tensorspecs.testing.values import disturbed, identical

MORE = settings(max_examples=8 * settings.default.max_examples)
dims = st.integers(-4, 4)


@st.composite
def indices(draw, shape):
    sizes = [*shape, 2]  # one more than there are, to go wrong now and then
    items = []
    for size in sizes[: draw(st.integers(0, len(sizes)))]:
        numbers = st.integers(-size, size - draw(st.sampled_from([1, 1, 1, 0])))
        arrays = st.lists(numbers, min_size=2, max_size=2).map(torch.tensor)
        flags = st.lists(st.booleans(), min_size=size, max_size=size).map(torch.tensor)
        slices = st.slices(size).filter(lambda s: (s.step or 1) > 0)
        columns = arrays.map(lambda x: x[:, None])
        items.append(draw(numbers | slices | arrays | columns | flags | st.just(slice(None))))
    for extra in draw(st.lists(st.sampled_from([None, ..., True]), max_size=2, unique=True)):
        items.insert(draw(st.integers(0, len(items))), extra)
    return tuple(items)


@st.composite
def operations(draw, shape):
    total = math.prod(shape)
    factors = st.sampled_from([-1, 1, 1, 2, 3, total, *shape])
    grown = [draw(st.sampled_from([size, size, 2])) for size in (*draw(shapes(1)), *shape)]
    return draw(
        st.tuples(st.just("__getitem__"), indices(shape))
        | st.tuples(st.just("reshape"), st.lists(factors, min_size=1, max_size=4))
        | st.tuples(st.just("reshape"), st.permutations([*shape, 1]))
        | st.tuples(st.just("expand"), st.just(grown))
        | st.tuples(st.sampled_from(["squeeze", "unsqueeze"]), dims)
        | st.tuples(st.just("flatten"), dims, dims)
        | st.tuples(st.just("unflatten"), dims, st.lists(factors, min_size=1, max_size=2))
    )


def numbered(ids, form, dim):
    """A spec that allows only its own number in each element."""
    box = ts.Bounded(ids, ids, ids.shape, dtype=torch.int64)
    if form == "mask":
        return ts.Categorical(30, ids.shape, mask=ids[..., None] == torch.arange(30))
    if form == "composite":
        return ts.Composite(id=box, shape=ids.shape)
    if form == "stack" and ids.ndim:
        return ts.Stacked(*box.unbind(dim % ids.ndim), dim=dim % ids.ndim)
    return box


@MORE
@given(st.data(), shapes(3), st.sampled_from(["box", "mask", "composite", "stack"]), dims)
def test_every_element_goes_where_a_tensor_sends_it(data, shape, form, dim):
    own = [data.draw(st.sampled_from([size, size, 1])) for size in shape]
    ids = torch.arange(math.prod(own)).view(own).expand(shape)
    spec = numbered(ids, form, dim)
    name, *arguments = data.draw(operations(shape))
    try:
        expected = getattr(ids, name)(*arguments)
    except (IndexError, RuntimeError):
        with pytest.raises(ts.SpecError):
            getattr(spec, name)(*arguments)
        return
    try:
        result = getattr(spec, name)(*arguments)
    except IndexError:
        if expected.numel():  # torch overlooks an index out of range if the result is empty
            raise
        return
    sample = result.rand()["id"] if form == "composite" else result.rand()
    assert result.shape == expected.shape
    assert torch.equal(sample, expected)


@given(st.data(), specs(TENSOR_KINDS, batch=(3, 2)))
def test_projection_commutes_with_indexing(data, spec):
    index = data.draw(basic_indices((3, 2), allow_ellipsis=False, allow_newaxis=True))
    ids = torch.tensor(np.array(np.arange(6).reshape(3, 2)[index]))
    value = disturbed(spec.rand()).double()
    expected = spec.project(value).double().flatten(0, 1)[ids]
    assert identical(spec[index].project(value.flatten(0, 1)[ids]).double(), expected)


@pytest.mark.parametrize(
    "spec", [ts.OneHot(3, (2, 3)), ts.MultiCategorical([2, 2, 2], (2, 3)), ts.Binary(3, (2, 3))]
)
@pytest.mark.parametrize(
    "operation",
    [
        lambda s: s.flatten(),
        lambda s: s.reshape(3, 2),
        lambda s: s.unsqueeze(-1),
        lambda s: s.unbind(1),
        lambda s: s[0, 1],
        lambda s: s[:, :2],
        lambda s: s.expand(2, -1),
        lambda s: torch.stack([s, s], -1),
        lambda s: ts.Composite(x=s, shape=(2, 3))[0, 1],
    ],
)
def test_no_operation_changes_an_event_dim(spec, operation):
    with pytest.raises(ValueError, match="dim"):
        operation(spec)


def test_a_single_bit_can_be_unsqueezed_at_the_end():
    assert ts.Binary(1, (4, 1)).unsqueeze(-1) == ts.Binary(1, (4, 1, 1))


def test_a_vast_image_is_instant_and_tiny():
    spec = ts.Bounded(0, 255, (4, 84, 84), dtype=torch.uint8).expand(10**9, 4, 84, 84)
    assert len(pickle.dumps(spec)) < 2000


def test_parameters_stay_small_through_operations_on_other_dims():
    spec = ts.Bounded(0, torch.arange(1.0, 7).view(2, 3)).expand(10**12, 2, 3)
    for derived in (spec.reshape(10**12, 6), spec[:, [1, 0]], spec[::-7, :, 1], spec.flatten(1)):
        assert len(pickle.dumps(derived)) < 500


def test_dynamic_dims_are_carried_and_protected():
    spec = ts.Bounded(0, [1, 2], (4, -1, 2))
    assert spec.unflatten(0, (2, 2))[0].unsqueeze(2).shape == (2, -1, 1, 2)
    assert spec.reshape(2, 2, -1, 2).is_in(torch.ones(2, 2, 9, 2))
    with pytest.raises(ts.SpecError, match="dynamic"):
        spec.flatten(0, 1)
    with pytest.raises(ts.SpecError, match="high varies"):
        spec.make_neg_dim(2)
    assert spec.shape == (4, -1, 2)
    spec.make_neg_dim(0)
    assert spec.is_in(torch.ones(7, 3, 2))


@pytest.mark.parametrize("kind", KINDS)
def test_no_kind_has_structural_methods_of_its_own(kind):
    structural = "to clone expand reshape squeeze unsqueeze unbind flatten __eq__ __reduce__"
    for name in structural.split():
        assert getattr(getattr(ts, kind), name).__module__.startswith("tensorspecs.core.")
