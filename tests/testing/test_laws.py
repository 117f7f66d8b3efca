"""Every built-in kind obeys the ten laws, and the laws catch kinds that do not."""

import re

import pytest
import torch
from hypothesis import assume, find, given
from hypothesis import strategies as st

import tensorspecs as ts
from tensorspecs.core import versions
from tensorspecs.testing import KINDS, check_laws, specs

TEXT = pytest.param("Text", marks=pytest.mark.needs("reshaped strings"))


@pytest.mark.parametrize("kind", [TEXT if kind == "Text" else kind for kind in KINDS])
@given(data=st.data(), seed=st.integers(0, 2**31))
def test_kind_obeys_the_laws(kind, data, seed):
    spec = data.draw(specs([kind]))
    if not isinstance(spec, ts.Leaf):
        assume(versions.has("reshaped strings") or "Text(" not in repr(spec))
        assume(versions.has("indexed uint16") or not re.search("uint16|uint32|uint64", repr(spec)))
    check_laws(spec, seed)


UNUSUAL = {
    "dynamic box": lambda: ts.Bounded([0, 1], 5, (-1, 2)),
    "dynamic mask": lambda: ts.Categorical(3, (2, -1), mask=[1, 0, 1]),
    "dynamic composite": lambda: ts.Composite(a=ts.OneHot(3, (-1, 3)), shape=(-1,)),
    "empty box": lambda: ts.Bounded(0, 1, (2, 0)),
    "scalar bit": lambda: ts.Binary(shape=()).expand(2, 3),
    "scalar nvec": lambda: ts.MultiCategorical(4, mask=[0, 1, 1, 0]).expand(2),
    "vast n": lambda: ts.Categorical(2**63 - 1, (2,), start=-(2**62)),
    "vast nvec": lambda: ts.MultiCategorical([2**62, 3]),
    "dict": lambda: ts.Composite({("a", "b"): ts.Categorical(3), "c": None}, data_cls=dict),
    "ragged": lambda: torch.stack([ts.Bounded(0, 1, (2,)), ts.Bounded(3, 4, (5,))]),
    "choice of boxes": lambda: ts.Choice([ts.Bounded(0, 1, (2,)), ts.Bounded(3, 4, (2,))]),
    "choice of composites": lambda: ts.Choice(
        [ts.Composite(a=ts.Bounded(0, 1, (2,))), ts.Composite(a=ts.Bounded(3, 4, (2,)))]
    ),
    "unlike agents": lambda: torch.stack(
        [ts.Composite(a=ts.Bounded(0, 1, (2,))), ts.Composite(a=ts.Unbounded((3,)), b=ts.Binary(2))]
    ),
}


@pytest.mark.parametrize("name", UNUSUAL)
def test_unusual_spec_obeys_the_laws(name):
    for seed in range(3):
        check_laws(UNUSUAL[name](), seed)


class Even(ts.Leaf):
    def _validate(self):
        if self.dtype is torch.bool:
            raise ts.SpecError("a bool cannot hold even numbers")

    def _rand(self, size, generator):
        return (2 * torch.randint(50, size, generator=generator)).to(self.dtype)

    def _faults(self, x):
        return [ts.Fault(x % 2 != 0, "is odd")]

    def _project(self, x):
        return (2 * (x.double().nan_to_num().clamp(-1e4, 1e4) / 2).round()).to(self.dtype)


class Odd(Even):
    def _rand(self, size, generator):
        return super()._rand(size, generator) + 1


class Unseeded(Even):
    def _rand(self, size, generator):
        return super()._rand(size, None)


class Credulous(Even):
    def is_in(self, val, mask=None):
        return True


class Distant(Even):
    def _project(self, x):
        return torch.where(x % 2 == 0, x, 0).to(self.dtype)


class Forgetful(Even):
    def clone(self):
        return super().clone().to(torch.int32)


class Rigid(Even):
    def unflatten(self, dim, sizes):
        return self


class Misshapen(Even):
    def to(self, *args, **options):
        spec = super().to(*args, **options)
        return spec.unsqueeze(0) if spec.dtype is torch.int16 else spec


class Homebound(Even):
    def to(self, *args, **options):
        spec = super().to(*args, **options)
        return self if spec.device.type == "cuda" else spec


class Truncating(Even):
    def encode(self, val, **options):
        return torch.as_tensor(val).to(self.dtype)


class Miscounted(Even):
    def cardinality(self):
        return 3

    def enumerate(self, use_mask=False):
        return self.zero((2,))


class Bulky(Even):
    def expand(self, *shape):
        spec = super().expand(*shape)
        spec.row_labels = "x" * min(spec.shape[0], 10_000)
        return spec


BROKEN = [
    (Odd, 1),
    (Unseeded, 1),
    (Credulous, 2),
    (Distant, 3),
    (Forgetful, 4),
    (Rigid, 5),
    (Misshapen, 6),
    (Homebound, 7),
    (Truncating, 8),
    (Miscounted, 9),
    (Bulky, 10),
]


def test_the_kind_that_the_broken_ones_derive_from_is_sound():
    check_laws(Even((40,), dtype=torch.int64))


@pytest.mark.parametrize(("kind", "law"), BROKEN)
def test_a_broken_kind_is_caught(kind, law):
    with pytest.raises(AssertionError, match=f"breaks law {law} "):
        check_laws(kind((40,), dtype=torch.int64))


@pytest.mark.parametrize(
    ("strategy", "message"),
    [
        (specs(["Bound"]), "names among Bounded"),
        (specs("Bounded"), "names among Bounded"),
        (specs(["Tuple"], depth=0), "depth of at least 1"),
    ],
    ids=["typo", "string", "depth"],
)
def test_kinds_that_cannot_be_drawn_are_refused(strategy, message):
    with pytest.raises(ValueError, match=message):
        find(strategy, lambda spec: True)
