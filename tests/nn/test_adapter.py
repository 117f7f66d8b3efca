"""An Adapter against conversions by hand, and against SciPy's constants."""

import math
import pickle

import pytest
import torch
from scipy import constants
from torch.testing import assert_close

import tensorspecs as ts

SIM = ts.Unbounded(3, labels=["pan", "lift", "grip"], units=["rad", "rad", "m"])
REAL = ts.Unbounded(3, labels=["grip", "base", "lift"], units=["mm", "deg", "deg"])
OPTIONS = {"rename": {"pan": "base"}, "sign": {"lift": -1}, "offset": {"lift": 90, "grip": 2}}


def by_hand(x):
    pan, lift, grip = x.double().unbind(-1)
    return torch.stack([1000 * grip + 2, pan.rad2deg(), 90 - lift.rad2deg()], -1).to(x.dtype)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_order_names_units_signs_and_offsets(dtype):
    adapt, x = ts.nn.Adapter(SIM, REAL, **OPTIONS).half(), torch.randn(4, 2, 3).to(dtype)
    assert_close(adapt(x), by_hand(x))
    assert_close(adapt.inverse(by_hand(x.double())), x.double())


@pytest.mark.parametrize(
    ("unit", "wanted", "factor"),
    [
        ("degrees", "rad", constants.degree),
        ("rpm", "rad/s", 2 * math.pi / constants.minute),
        ("°/s²", "rad/s^2", constants.degree),
        ("km/h", "m s^-1", constants.kmh),
        ("in", "cm", constants.inch / constants.centi),
        ("N*mm", "Nm", constants.milli),
        ("ticks/ms", "ticks/s", 1000),
        ("%", "%", 1),
    ],
)
def test_units_are_converted(unit, wanted, factor):
    adapt = ts.nn.Adapter(ts.Unbounded((), units=unit), ts.Unbounded((), units=wanted))
    assert adapt(torch.ones(2, dtype=torch.float64)).tolist() == pytest.approx([factor] * 2, 1e-14)


@pytest.mark.parametrize(
    ("unit", "wanted"),
    [("m", "rad"), ("%", "rad"), ("Hz", "rad/s"), ("rad", "rad/s"), ("deg", None), ("", "rad")],
)
def test_other_units_are_refused(unit, wanted):
    with pytest.raises(ts.SpecError, match="pan: .*(cannot be converted|only one side)"):
        ts.nn.Adapter(*[ts.Unbounded(1, labels=["pan"], units=u) for u in (unit, wanted)])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rename": None}, r"no partner: \['pan'\] of the source, and \['base'\]"),
        ({"rename": {"pan": "lift"}}, "share a label"),
        ({"sign": {"base": -1}}, "the source has no such label"),
        ({"sign": {"pan": 2}}, "1 or -1"),
        ({"offset": {"pan": math.nan}}, "finite"),
        ({"offset": {"arm": {"pan": 1}}}, "no such label in arm"),
    ],
)
def test_options_that_do_not_fit_are_refused(change, message):
    with pytest.raises(ts.SpecError, match=message):
        ts.nn.Adapter(SIM, REAL, **(OPTIONS | change))


def robot(labels, unit):
    return ts.Composite(
        pos=ts.Unbounded(2, labels=labels, units=unit),
        past=ts.Sequence(ts.Unbounded(2, labels=labels, units=f"{unit}/s"), max_len=2),
        ticks=ts.Unbounded(2, dtype=torch.int64, labels=[label.upper() for label in labels]),
        view=ts.Bounded(0, 255, (2, 2, 3), dtype=torch.uint8),
    )


def test_containers_are_converted_key_by_key_and_padding_stays():
    source, to = robot(["a", "b"], "m"), robot(["b", "a"], "cm")
    with pytest.raises(ts.SpecError, match="give its offset by key"):
        ts.nn.Adapter(source, to, offset={"a": 5})
    adapt = ts.nn.Adapter(source, to, sign={"a": -1}, offset={"pos": {"a": 5}, "past": {"b": 1}})
    data = {"pos": [1, 2], "past": [[3, 4]], "ticks": [2**60 + 1, 7], "view": source["view"].rand()}
    x = source.encode(data)
    expected = data | {"pos": [200, -95], "past": [[401, -300]], "ticks": [7, 2**60 + 1]}
    assert (adapt(x) == to.encode(expected)).all()
    assert (adapt.inverse(adapt(x)) == x).all()
    with pytest.raises(ts.SpecError, match="only one of the specs has the leaf pos"):
        ts.nn.Adapter(source, to.exclude("pos"))
    with pytest.raises(ts.SpecError, match="ticks: .*no whole numbers"):
        ts.nn.Adapter(source, to, sign={"A": -1})


def test_the_calibration_is_saved_and_another_is_refused():
    saved, x = ts.nn.Adapter(SIM, REAL, **OPTIONS), torch.randn(3)
    fresh = ts.nn.Adapter(SIM, REAL, OPTIONS["rename"])
    fresh.load_state_dict(saved.state_dict())
    for adapt in (fresh, pickle.loads(pickle.dumps(saved))):
        assert_close(adapt(x), by_hand(x))
    with pytest.raises(ts.SpecError, match="the weights have sign"):
        ts.nn.Adapter(SIM, REAL, **(OPTIONS | {"sign": {}})).load_state_dict(saved.state_dict())
