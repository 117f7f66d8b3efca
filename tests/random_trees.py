"""Random trees, and their leaves."""

from hypothesis import strategies as st

import tensorspecs as ts
from tensorspecs.testing import TENSOR_KINDS, shapes, specs


@st.composite
def trees(draw, kinds=TENSOR_KINDS):
    """Trees in which most leaves have like ones, with other parameters or another shape."""
    batch = draw(shapes(1))
    parts = [draw(specs(kinds, (), depth=1)) for _ in range(draw(st.integers(1, 4)))]
    parts += [part.expand(2, *part.shape) for part in parts[:2]] + parts[1:] + parts[:1]
    parts = [part.expand(*batch, *part.shape) for part in draw(st.permutations(parts))]
    parts.append(draw(specs(TENSOR_KINDS, batch)))  # which may differ from row to row
    inner = ts.Tuple(parts[1:3], batch)
    entries = {"a": parts[0], "b": inner, **{("c", str(i)): p for i, p in enumerate(parts[3:])}}
    return ts.Composite(entries, shape=batch, data_cls=draw(st.sampled_from([None, dict])))


def by_leaf(spec, key=()):
    """The keys and the specs in a tree that are neither Composites nor Tuples."""
    if type(spec) not in (ts.Composite, ts.Tuple):
        return [(key, spec)]
    names = spec.keys() if type(spec) is ts.Composite else map(str, range(len(spec.specs)))
    return [found for name in names for found in by_leaf(spec[name], (*key, name))]


def at(value, key):
    for name in key:
        value = value[int(name)] if isinstance(value, tuple) else value.get(name)
    return value
