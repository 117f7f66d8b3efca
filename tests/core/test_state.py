"""Moving, casting, comparing and printing."""

import copy
import pickle
import warnings

import pytest
import torch

import tensorspecs as ts
from tensorspecs import legacy

CUDA7, HALF = torch.device("cuda:7"), torch.float16


@pytest.mark.parametrize(
    ("arguments", "keywords"),
    [
        (("cuda:7", HALF), {}),
        ((CUDA7, HALF, True, False), {}),
        ((7,), {"dtype": HALF}),
        ((), {"device": "cuda:7", "dtype": HALF, "non_blocking": True}),
        ((HALF,), {"device": CUDA7, "memory_format": torch.preserve_format}),
        ((ts.Unbounded(device=CUDA7, dtype=HALF),), {}),
    ],
)
def test_to_takes_the_forms_of_tensor_to(arguments, keywords):
    moved = ts.Bounded(0, 1, (2,)).to(*arguments, **keywords)
    assert (moved.device.index, moved.dtype) == (7, HALF)


def test_to_a_tensor_takes_its_device_and_dtype():
    moved = ts.Categorical(3).to(torch.empty(0, device="meta", dtype=torch.int8))
    assert moved == ts.Categorical(3, device="meta", dtype=torch.int8)


def test_to_gives_the_spec_itself_only_if_nothing_changes():
    spec = ts.Composite(a=ts.Unbounded(), b=ts.Unbounded(dtype=torch.float64), device="cpu")
    assert spec.to("cpu") is spec.to(None) is spec
    assert spec.to("cpu", copy=True) is not spec
    assert spec.double()["b"] is not spec["b"]
    with pytest.raises(TypeError):
        spec.to("cpu", device="meta")


def test_shorthands_cast_only_floating_leaves():
    spec = ts.Composite(x=ts.Unbounded(), n=ts.Categorical(3))
    for name, dtype in {"half": HALF, "bfloat16": torch.bfloat16, "double": torch.float64}.items():
        assert [leaf.dtype for leaf in getattr(spec, name)().values()] == [dtype, torch.int64]
    assert spec.half().float() == spec


def test_device_names_are_those_that_tensors_report():
    assert ts.Unbounded(device="cuda") == ts.Unbounded().cuda() == ts.Unbounded().cuda(0)
    assert ts.Unbounded(device="cpu:0") == ts.Unbounded()


def test_float64_becomes_float32_on_mps():
    with pytest.warns(UserWarning, match="MPS"):
        assert ts.Bounded(0, 0.1, (1,), dtype=torch.float64).to("mps") == ts.Bounded(
            0, 0.1, (1,), "mps"
        )


def test_the_default_device_is_only_a_label_too():
    with torch.device("meta"), warnings.catch_warnings(action="error"):
        spec = ts.Composite(a=ts.Bounded([0, 1], 2.5), b=ts.MultiCategorical([2, 3], mask=[1] * 5))
        assert spec.rand()["a"].is_meta
        assert spec.to("cpu").rand()["b"].is_cpu


def test_the_subclass_follows_the_dtype():
    spec = ts.Bounded(0, 5, (1,))
    assert type(spec) is ts.BoundedContinuous
    assert type(spec.to(torch.int8)) is type(ts.BoundedDiscrete(0, 5, (1,))) is ts.BoundedDiscrete
    assert type(ts.UnboundedDiscrete(dtype=HALF)) is ts.UnboundedContinuous
    assert legacy.UnboundedDiscreteTensorSpec().domain == "discrete"


def test_equality_does_not_depend_on_how_parameters_were_given():
    assert ts.Bounded(torch.zeros(2, 3), [[1], [1]]) == ts.Bounded(0, 1, (2, 3))
    assert ts.OneHot(2, (3, 2), mask=[[1, 0]] * 3) == ts.OneHot(2, (3, 2), mask=[1, 0])
    assert ts.OneHot(2, mask=[1, 1]) != ts.OneHot(2, mask=[1, 0])


def test_equality_survives_any_payload():
    a, b = (ts.NonTensor(example_data={"x": torch.arange(n)}) for n in (2, 3))
    assert a == copy.deepcopy(a)
    assert a != b


def test_repr_shows_what_tells_specs_apart():
    leaf = "Bounded(low=-1, high=0.1, shape=(3,), dtype=float32, device=cpu)"
    assert repr(ts.Bounded(-1, 0.1, (3,))) == leaf
    spec = ts.Composite({"a\x1b": ts.Bounded(-1, 0.1, (3,))})
    assert repr(spec) == f"Composite(\n    a\\x1b: {leaf},\n    shape=())"


class Tagged(ts.Bounded):
    def __init__(self, tag):
        super().__init__(0, [1, 2])
        self.tag = tag


def test_a_subclass_keeps_its_class_and_attributes():
    spec = Tagged(["joint"])
    derived = [pickle.loads(pickle.dumps(spec)), copy.deepcopy(spec), spec.expand(3, 2).half()[0]]
    assert [(type(own), own.tag) for own in derived] == [(Tagged, ["joint"])] * 3
    assert derived[1].tag is not spec.tag
