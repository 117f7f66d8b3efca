"""A user's own kind in files."""

import io
import math
import pickle

import jsonschema
import pytest
import torch

import tensorspecs as ts
from tensorspecs.core import registry


class Ball(ts.Leaf):
    event_dims = 1
    center = ts.Param("sample")
    radius = ts.Static(float, default=1.0)
    tags = ts.Static(tuple, default=())

    def _validate(self):
        if self.radius <= 0:
            raise ArithmeticError("the radius must be positive")

    def _rand(self, size, generator):
        return self.center.expand(size)

    def _faults(self, x):
        return [ts.Fault((x - self.center).norm(dim=-1) > self.radius, "is outside")]

    def _project(self, x):
        return self.center + (x - self.center).renorm(2, 0, self.radius)


SPEC = ts.Composite(goal=Ball((2,), center=[0.1, 2], radius=math.inf, tags=("red",)))


def forget():
    registry.KINDS.pop(registry.NAMES.pop(Ball, None), None)


@pytest.fixture(autouse=True)
def _registered():
    assert ts.register_kind(Ball, "lab.Ball") is Ball
    yield
    forget()


def test_it_round_trips_through_json_and_has_a_schema():
    assert ts.from_json(ts.to_json(SPEC)) == SPEC
    jsonschema.validate(ts.to_dict(SPEC), ts.json_schema())
    assert ts.from_dict({"kind": "lab.ball", "center": 0, "shape": 2}) == Ball((2,), center=0)


def test_it_round_trips_through_the_weights_only_loader(tmp_path):
    torch.save(SPEC, tmp_path / "spec.pt")
    assert torch.load(tmp_path / "spec.pt", weights_only=True) == SPEC
    assert ts.load(tmp_path / "spec.pt") == SPEC


def test_a_reader_must_register_it_too_but_a_worker_need_not(tmp_path):
    ts.save(SPEC, tmp_path / "spec.json")
    torch.save(SPEC, tmp_path / "spec.pt")
    sent = pickle.dumps(SPEC)
    forget()
    for name in ("spec.json", "spec.pt"):
        with pytest.raises(ts.LoadError, match="lab.Ball.*register_kind"):
            ts.load(tmp_path / name)
    assert pickle.loads(sent) == SPEC


def test_an_unregistered_kind_is_pickled_by_its_class():
    forget()
    torch.save(SPEC, buffer := io.BytesIO())
    assert torch.load(io.BytesIO(buffer.getvalue()), weights_only=False) == SPEC


def test_its_own_checks_run_on_loading():
    with pytest.raises(ts.LoadError, match="the radius must be positive"):
        ts.from_dict({"kind": "lab.Ball", "center": 0, "shape": 2, "radius": -1})


def test_a_value_that_its_reader_would_not_give_back_is_not_saved():
    with pytest.raises(ts.SpecError, match="cannot save tags"):
        ts.to_json(Ball((2,), center=0, tags=[("nested", "tuple")]))


def test_a_class_that_is_defined_again_takes_over_its_name():
    again = type("Ball", (Ball,), {"__module__": Ball.__module__})
    ts.register_kind(again, "lab.Ball")
    assert type(ts.from_json(ts.to_json(SPEC))["goal"]) is again
    del registry.NAMES[again]


class Labelled(Ball):
    kind = ts.Static(str)


class Sphere(Ball):
    pass


@pytest.mark.parametrize(
    ("cls", "name", "message"),
    [
        (dict, None, "expected a class of specs"),
        (ts.Leaf, None, "without abstract methods"),
        (ts.BoundedContinuous, None, "is built in"),
        (Sphere, "one_hot", "belongs to tensorspecs"),
        (Sphere, "lab.Ball", "belongs to .*Ball"),
        (Sphere, "a/b", "letters, digits"),
        (Labelled, None, "rename that field"),
    ],
)
def test_what_cannot_be_registered(cls, name, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ts.register_kind(cls, name)
