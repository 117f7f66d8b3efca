"""Hypothesis strategies for specs of every built-in kind."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from hypothesis import strategies as st

import tensorspecs as ts
from tensorspecs.core.devices import HOST
from tensorspecs.core.dtypes import INTEGER_RANGES, RANGES
from tensorspecs.core.shapes import Shape

Draw = Callable[[st.SearchStrategy[Any]], Any]


def dtypes() -> st.SearchStrategy[torch.dtype]:
    """A Hypothesis strategy for the dtypes that specs support.

    Returns:
        The strategy. It shrinks towards float32.

    Example:
        >>> import hypothesis
        >>> from tensorspecs.testing import dtypes
        >>> hypothesis.find(dtypes(), lambda dtype: not dtype.is_floating_point)
        torch.int64
    """
    return st.sampled_from([torch.float32, torch.int64, *RANGES])


def shapes(max_dims: int = 2, max_size: int = 3) -> st.SearchStrategy[Shape]:
    """A Hypothesis strategy for small shapes, without empty or dynamic dims.

    Args:
        max_dims: The most dims.
        max_size: The largest size of a dim.

    Returns:
        A strategy that gives tuples of ints.

    Example:
        >>> import hypothesis
        >>> from tensorspecs.testing import shapes
        >>> hypothesis.find(shapes(), lambda shape: len(shape) == 2)
        (1, 1)
    """
    return st.lists(st.integers(1, max_size), max_size=max_dims).map(tuple)


@st.composite
def masks(draw: Draw, batch: Shape, nvec: Sequence[int]) -> torch.Tensor:
    """A Hypothesis strategy for masks that allow at least one category in each group.

    Args:
        batch: The shape to which the mask's leading dims broadcast.
        nvec: The number of categories in each group; `[n]` for a Categorical.

    Returns:
        A strategy that gives bool tensors whose last dim has the size `sum(nvec)`.

    Example:
        >>> import hypothesis
        >>> from tensorspecs.testing import masks
        >>> hypothesis.find(masks((), [3]), lambda mask: bool(mask.all()))
        tensor([True, True, True])
    """
    rows = _broadcasting(draw, batch)
    flags = []
    for n in list(nvec) * math.prod(rows):
        bits = draw(st.integers(1, 2**n - 1))
        flags += [(bits >> i) & 1 for i in range(n)]
    return torch.tensor(flags, dtype=torch.bool, device=HOST).view(*rows, sum(nvec))


def _broadcasting(draw: Draw, shape: Shape) -> Shape:
    """A shape that broadcasts to the given one."""
    sizes = tuple(draw(st.sampled_from([size, 1])) for size in shape)
    return sizes[draw(st.integers(0, len(shape))) :]


def _array(draw: Draw, values: st.SearchStrategy[Any], shape: Shape, dtype: torch.dtype) -> Any:
    flat = [draw(values) for _ in range(math.prod(shape))]
    return torch.tensor(flat, dtype=dtype).view(shape)


def _maybe_mask(draw: Draw, batch: Shape, nvec: Sequence[int]) -> Any:
    return draw(st.none() | masks(batch, nvec))


def _categories(draw: Draw, dtype: torch.dtype) -> tuple[int, int]:
    """A number of categories and a start that suit the dtype."""
    low, high = map(int, INTEGER_RANGES[dtype])
    n = draw(st.integers(1, min(5, high + 1)))
    return n, draw(st.sampled_from([0, 0, low, high - n + 1, min(3, high - n + 1), max(-2, low)]))


def _bounded(draw: Draw, batch: Shape, dtype: torch.dtype) -> Any:
    shape = (*batch, *draw(shapes(1)))
    least, most = (RANGES if dtype.is_floating_point else INTEGER_RANGES)[dtype]
    if dtype.is_floating_point:
        ends = st.floats(-9, 9, width=16) | st.sampled_from([least, most, least / 3, 0.0])
    else:
        small = st.integers(int(max(least, -9)), int(min(most, 9)))
        ends = small | st.integers(int(least), int(most)) | st.sampled_from([least, most])
    bounds_shape = _broadcasting(draw, shape)
    wide_dtype = torch.float64 if dtype.is_floating_point else torch.int64
    low, high = _array(draw, ends, (2, *bounds_shape), wide_dtype).sort(0).values
    if dtype.is_floating_point and draw(st.booleans()):
        low = low.masked_fill(_array(draw, st.booleans(), bounds_shape, torch.bool), -math.inf)
        high = high.masked_fill(_array(draw, st.booleans(), bounds_shape, torch.bool), math.inf)
    return ts.Bounded(low, high, shape, dtype=dtype)


def _unbounded(draw: Draw, batch: Shape, dtype: torch.dtype) -> Any:
    return ts.Unbounded((*batch, *draw(shapes(1))), dtype=dtype)


def _categorical(draw: Draw, batch: Shape, dtype: torch.dtype) -> Any:
    n, start = _categories(draw, dtype)
    return ts.Categorical(n, batch, dtype=dtype, mask=_maybe_mask(draw, batch, [n]), start=start)


def _multi_categorical(draw: Draw, batch: Shape, dtype: torch.dtype) -> Any:
    groups = [_categories(draw, dtype) for _ in range(draw(st.integers(1, 3)))]
    nvec, start = zip(*groups, strict=True)
    shape = (*batch, len(nvec))
    if batch and draw(st.booleans()):
        fewer = _array(draw, st.integers(1, 5), shape, torch.int64).minimum(torch.tensor(nvec))
        return ts.MultiCategorical(fewer, dtype=dtype, start=start)
    mask = _maybe_mask(draw, batch, nvec)
    return ts.MultiCategorical(nvec, shape, dtype=dtype, mask=mask, start=start)


def _one_hot(draw: Draw, batch: Shape, dtype: torch.dtype) -> Any:
    n, start = _categories(draw, torch.int8)
    return ts.OneHot(n, (*batch, n), dtype=dtype, mask=_maybe_mask(draw, batch, [n]), start=start)


def _multi_one_hot(draw: Draw, batch: Shape, dtype: torch.dtype) -> Any:
    groups = [_categories(draw, torch.int8) for _ in range(draw(st.integers(1, 3)))]
    nvec, start = zip(*groups, strict=True)
    mask = _maybe_mask(draw, batch, nvec)
    return ts.MultiOneHot(nvec, (*batch, sum(nvec)), dtype=dtype, mask=mask, start=start)


def _binary(draw: Draw, batch: Shape, dtype: torch.dtype) -> Any:
    return ts.Binary(shape=(*batch, draw(st.integers(1, 4))), dtype=dtype)


def _simplex(draw: Draw, batch: Shape, dtype: torch.dtype) -> Any:
    n = draw(st.integers(1, 4))
    return ts.Simplex(n, (*batch, n), dtype=dtype if dtype.is_floating_point else torch.float32)


def _permutation(draw: Draw, batch: Shape, dtype: torch.dtype) -> Any:
    n, _ = _categories(draw, dtype)
    mask = _maybe_mask(draw, batch, [n])
    k = draw(st.integers(1, n if mask is None else int(mask.sum(-1).min())))
    return ts.Permutation(n, k, (*batch, k), dtype=dtype, mask=mask)


def _non_tensor(draw: Draw, batch: Shape, dtype: torch.dtype) -> Any:
    return ts.NonTensor(batch, example_data=draw(st.none() | st.text("ab", max_size=2)))


def _text(draw: Draw, batch: Shape, dtype: torch.dtype) -> Any:
    fewest, most = sorted(draw(st.integers(0, 3)) for _ in range(2))
    return ts.Text(most, fewest, draw(st.sampled_from([None, "ba", "é\n"])), batch)


_TENSORS = {
    "Bounded": _bounded,
    "Unbounded": _unbounded,
    "Categorical": _categorical,
    "MultiCategorical": _multi_categorical,
    "OneHot": _one_hot,
    "MultiOneHot": _multi_one_hot,
    "Binary": _binary,
    "Simplex": _simplex,
    "Permutation": _permutation,
}
_LEAVES = _TENSORS | {"NonTensor": _non_tensor, "Text": _text}
_CONTAINERS = ("Composite", "Tuple", "Choice", "Stacked", "StackedComposite")
_PADDED = ("Sequence", "OneOf", "Graph")

#: The names of the kinds whose samples are one tensor, and of all kinds.
TENSOR_KINDS = tuple(_TENSORS)
KINDS = (*_LEAVES, *_CONTAINERS, *_PADDED)


@st.composite
def specs(
    draw: Draw, kinds: Sequence[str] = KINDS, batch: Shape | None = None, depth: int = 2
) -> ts.TensorSpec:
    """A Hypothesis strategy for specs on the CPU, with all dtypes, extreme bounds and masks.

    Args:
        kinds: The names of the kinds that the outermost spec may have, from `KINDS`.
        batch: The dims with which its shape starts, by default any few.
        depth: How many levels of containers there may be.

    Returns:
        A strategy that gives specs.

    Example:
        >>> from hypothesis import given, settings
        >>> from tensorspecs.testing import specs
        >>> shapes = set()
        >>> @settings(max_examples=5, deadline=None, database=None)
        ... @given(specs(["Categorical"], batch=(4,)))
        ... def test_samples(spec):
        ...     shapes.add(spec.rand().shape)
        >>> test_samples()
        >>> shapes
        {torch.Size([4])}
    """
    if not set(kinds) <= set(KINDS):
        raise ValueError(f"kinds is a list of names among {', '.join(KINDS)}, got {kinds!r:.200}")
    if depth < 1:
        kinds = [kind for kind in kinds if kind in _LEAVES]
    if not kinds:
        raise ValueError("there is no kind to draw; a container needs a depth of at least 1")
    if batch is None:
        batch = draw(shapes())
    kind = draw(st.sampled_from(kinds))
    with HOST:  # whatever torch's default device is
        if kind in _LEAVES:
            return _LEAVES[kind](draw, batch, draw(dtypes()))  # type: ignore[no-any-return]
        return _container(draw, kind, batch, depth)  # type: ignore[no-any-return]


def _container(draw: Draw, kind: str, batch: Shape, depth: int) -> Any:
    def several(shape: Shape, kinds: Sequence[str]) -> Any:
        return draw(st.lists(specs(kinds, shape, depth - 1), min_size=1, max_size=3))

    nestable = (*_LEAVES, "Composite", "Tuple", *_PADDED)
    items = (*_TENSORS, "Composite", "Tuple", "Sequence")
    limits = st.none() | st.integers(0, 3)
    if kind == "Composite":
        names = draw(st.permutations(["a", "b", "c"]))
        spec = ts.Composite(dict(zip(names, several(batch, nestable), strict=False)), shape=batch)
        if draw(st.booleans()):
            spec.names = [f"dim{dim}" for dim in range(len(batch))]
        return spec
    if kind == "Tuple":
        return ts.Tuple(several(batch, nestable), batch)
    if kind == "Sequence":
        return ts.Sequence(several((), items)[0], draw(limits), draw(st.booleans())).expand(batch)
    if kind == "OneOf":
        return ts.OneOf(several((), items)).expand(batch)
    if kind == "Graph":
        node, *edges = several((), items)
        edge = next(iter(edges), None)
        return ts.Graph(node, edge, draw(limits), draw(limits)).expand(batch)
    if kind == "Choice":
        dtype = draw(dtypes())
        return ts.Choice([_categorical(draw, batch, dtype) for _ in range(draw(st.integers(1, 3)))])
    return _stack(draw, kind, batch or (2,), depth)


def _stack(draw: Draw, kind: str, batch: Shape, depth: int) -> Any:
    dim = draw(st.integers(0, len(batch) - 1))
    shape, count = (*batch[:dim], *batch[dim + 1 :]), batch[dim]
    if kind == "StackedComposite":
        bounds = [_bounded(draw, shape, torch.float32) for _ in range(count)]
        members = [ts.Composite(a=a.unsqueeze(-1).flatten(len(shape)), shape=shape) for a in bounds]
        members[0]["b"] = draw(specs(TENSOR_KINDS, shape, depth - 1))
        return ts.StackedComposite(*members, dim=dim)
    dtype = draw(dtypes())
    return ts.Stacked(*[_categorical(draw, shape, dtype) for _ in range(count)], dim=dim)
