"""Files as people type and save them, and what is said about bad ones."""

import json
import math
import pickle

import numpy as np
import pytest
import torch
import yaml
from files import fuzzing
from files.own_samples import assert_same, every_kind

import tensorspecs as ts
from tensorspecs.files.errors import MAX_BYTES, MAX_LEVELS

JOINTS = {"kind": "Bounded", "low": 0, "high": "inf", "shape": [3], "dtype": "float32"}


def robot(**changes):
    arm = {"kind": "Composite", "entries": [{"joints": JOINTS | changes}]}
    return json.dumps({"tensorspecs": 1, "kind": "Composite", "entries": [{"arm": arm}]})


@pytest.fixture
def refusal(tmp_path):
    """Gives the message for a file's content, behind the file's name."""

    def refuse(content):
        path = tmp_path / "robot.json"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        with pytest.raises(ts.LoadError) as caught:
            ts.load(path)
        name, _, message = str(caught.value).partition(": ")
        assert name == caught.value.source == str(path)
        return message

    return refuse


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_encodings_and_line_ends(encoding, newline, tmp_path):
    spec = every_kind()["Composite"]
    (tmp_path / "spec").write_text(ts.to_json(spec), encoding, newline=newline)
    assert_same(ts.load(tmp_path / "spec"), spec)


@pytest.mark.parametrize(
    "change",
    [
        *[{"dtype": name} for name in ("torch.float32", "Float32", "np.float32", None)],
        *[{"kind": name} for name in ("bounded", "BOUNDED")],
        *[{"high": high} for high in ("Infinity", "+inf", math.inf, ["inf"] * 3)],
        *[{"shape": shape} for shape in (3, [3.0], "3")],
        *[{"low": low} for low in ("0", [0, 0.0, "0e0"])],
        *[{"device": device} for device in ("CPU", "cpu:0", None)],
    ],
    ids=str,
)
def test_other_spellings(change):
    assert ts.from_json(robot(**change))["arm", "joints"] == ts.Bounded(0, math.inf, (3,))


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        (ts.Bounded, {"low": [0, 1], "high": 2}),
        (ts.Unbounded, {}),
        (ts.Categorical, {"n": 3}),
        (ts.MultiCategorical, {"nvec": [3, 2]}),
        (ts.MultiCategorical, {"nvec": 3}),
        (ts.OneHot, {"n": 3}),
        (ts.OneHot, {"n": 3, "shape": (2, 3)}),
        (ts.MultiOneHot, {"nvec": np.array([3, 2])}),
        (ts.Binary, {"n": 3, "dtype": torch.bool}),
        (ts.Binary, {"shape": ()}),
        (ts.Simplex, {"n": 3}),
        (ts.Text, {"max_length": 3}),
        (ts.NonTensor, {}),
        (ts.NonTensor, {"batched": True}),
        (ts.Sequence, {"item": ts.Binary(2, device="cuda:1")}),
        (ts.Graph, {"node": ts.Binary(2)}),
        (ts.OneOf, {"specs": [ts.Binary(2)]}),
        (ts.Tuple, {"specs": [ts.Binary(2)]}),
        (ts.Choice, {"choices": [ts.Binary(2)]}),
    ],
)
def test_what_is_left_out_is_as_in_the_constructor(kind, arguments):
    def stored(value):
        if isinstance(value, list):
            return list(map(stored, value))
        return ts.to_dict(value) if isinstance(value, ts.TensorSpec) else value

    data = {name: stored(value) for name, value in arguments.items()}
    assert_same(ts.from_dict(data | {"kind": kind.__name__}), kind(**arguments))


def test_torch_defaults_do_not_change_what_a_file_means():
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"):
            spec = ts.from_dict({"kind": "Bounded", "low": [0, 1], "high": 2})
    finally:
        torch.set_default_dtype(torch.float32)
    assert spec == ts.Bounded([0, 1], 2)


def test_yaml_as_typed():
    text = """
    device: cuda:1
    shape: 2
    kind: composite
    entries:
      speed: {kind: bounded, low: 1e-3, high: .inf, shape: [2, 3]}
      arm:
        kind: composite
        entries:
          gears: {kind: multi_categorical, nvec: [3, 4], shape: [2, 2]}
    """
    arm = {"gears": ts.MultiCategorical([3, 4], (2, 2))}
    wanted = ts.Composite(speed=ts.Bounded(1e-3, math.inf, (2, 3)), arm=arm, shape=(2,))
    assert_same(ts.from_dict(yaml.safe_load(text)), wanted.to("cuda:1"))


def test_whole_bounds_stay_exact_beside_an_infinity():
    spec = ts.from_dict({"kind": "Bounded", "low": 0, "high": [2**62 + 1, "inf"], "dtype": "long"})
    assert spec.high.tolist() == [2**62 + 1, 2**63 - 1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (robot(low="abc"), 'low of arm.joints: expected a number, "inf" or "-inf", got \'abc\''),
        (robot(low=[0, None, 0]), "low of arm.joints: expected a number"),
        (robot(low=None), "low of arm.joints: low must be a number or an array"),
        (robot(low=[[0], [0, 0]]), "low of arm.joints: the rows differ in length"),
        (robot(low=[0, 1]), "arm.joints: low has shape (2,), which does not broadcast to (3,)"),
        (robot(low=2, high=1), "arm.joints: no float32 value lies from low=2.0 to high=1.0"),
        (robot(shape=[2.5]), "shape of arm.joints: expected a whole number, got 2.5"),
        (robot(shape=None), "arm.joints: this Bounded needs a shape"),
        (robot(dtype="flaot32"), "dtype of arm.joints: unknown dtype 'flaot32'; did you"),
        (robot(device="gpu"), "device of arm.joints: expected a device"),
        (robot(device="cuda:256"), "device of arm.joints: expected a device"),
        (robot(hihg=1), "arm.joints: unknown Bounded field 'hihg'; did you mean 'high'?"),
        (robot(kind="Boundd"), "arm.joints: unknown kind 'Boundd'; did you mean 'Bounded'?"),
        (robot(kind="os.system"), "arm.joints: unknown kind 'os.system'; use "),
        (robot().replace('"low": 0', '"low": 0, "low": 1'), "the key 'low' appears twice"),
        (robot().replace('[{"joints"', '[{"joints": null}, {"joints"'), "entries of arm: the key"),
        (robot().replace('"low": 0,', ""), "arm.joints: this Bounded needs a value for low"),
        (robot(low="\x1b").replace("joints", "\\u001b[2J"), "low of arm.\\x1b[2J: expected"),
        ('{"tensorspecs": 2, "root": {}}', "this is format version 2, but this release reads"),
        ('{"kind": "OneHot", "n": 3, "shape": [4]}', "n: the shape [4] must end in n=3"),
        ('{"lr": 0.1}', "a spec needs a \"kind\", but this has only the keys ['lr']"),
        ("[]", "expected a spec"),
        (" \n", "it is empty"),
    ],
    ids=lambda value: repr(value[-24:]),
)
def test_a_mistake_is_named_with_its_place(content, message, refusal):
    assert refusal(content).startswith(message)


@pytest.mark.parametrize(
    ("content", "where", "cause"),
    [
        ('{"kind": "Binary",\n "n": 3,}', "line 2", "trailing comma"),
        ('{"kind": "Binary", // bits\n"n": 3}', "line 1 column 20", "comment"),
        ("{'kind': 'Binary'}", "line 1 column 2", "double quotes"),
        ("kind: Binary\nn: 3", "at 'kind: Binary", "files named .yaml"),
        ('{"kind": "Text", "charset": "é"}'.encode("cp1252"), "position 29", "not UTF-8"),
        ("1" * 5000, "5000 digits", "limit"),
    ],
    ids=lambda value: repr(value[-24:]),
)
def test_invalid_json_is_refused_with_its_place(content, where, cause, refusal):
    message = refusal(content)
    assert (where in message, cause in message) == (True, True), message


SAVED = ts.to_dict(ts.Unbounded(2))


@pytest.mark.parametrize(
    "data",
    [
        {"kind": "Unbounded", "low": 0},
        {"tensorspecs": 1, "kind": "unbounded", "low": 0, "high": 1, "shape": [2]},
        SAVED | {"high": [1, "inf"]},
        SAVED | {"high": [1, 2, 3]},
        {"kind": "Composite", "entries": {"arm": SAVED | {"low": -1}}},
    ],
)
def test_bounds_given_to_an_unbounded_are_refused(data):
    with pytest.raises(ts.LoadError, match="limit nothing; use a Bounded"):
        ts.from_dict(data)


def test_an_unbounded_may_state_its_open_ends():
    assert ts.from_dict(SAVED | {"low": "-inf", "high": None}) == ts.Unbounded(2)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_file_cut_anywhere_says_so(encoding):
    content = ts.to_json(every_kind()["Composite"]).encode(encoding)
    for length in range(4, len(content) - 2):
        with pytest.raises(ts.LoadError, match="cut short"):
            ts.from_json(content[:length])


def test_a_path_that_cannot_be_read(tmp_path):
    with pytest.raises(ts.LoadError, match=r"missing\.json: cannot read it"):
        ts.load(tmp_path / "missing.json")
    with pytest.raises(ts.LoadError, match=f"{tmp_path.name}: it is a directory that holds no"):
        ts.load(tmp_path)


def test_the_error_has_its_parts_and_crosses_processes():
    with pytest.raises(ValueError) as caught:
        ts.from_json(robot(low="abc"))
    chain = [caught.value]
    while chain[-1].__cause__ is not None:  # Dask pickles the whole chain, so it must end
        assert chain[-1].__cause__ not in chain
        chain.append(chain[-1].__cause__)
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.source, error.key, error.field) == (None, ("arm", "joints"), "low")
    assert str(error) == f"low of arm.joints: {error.cause}"


def test_the_limit_on_levels_is_the_same_for_writing_and_reading(tmp_path):
    spec = ts.Bounded([[0], [1]], 2, (2, 2))
    for _ in range(MAX_LEVELS - 1):
        spec = ts.Composite(a=spec)
    assert ts.from_json(ts.to_json(spec)) == ts.from_dict(ts.to_dict(spec)) == spec
    torch.save(spec, tmp_path / "deep.pt")
    assert ts.load(tmp_path / "deep.pt") == spec
    with pytest.raises(ts.SpecError, match="at most 64 levels"):
        ts.to_json(ts.Composite(a=spec))
    with pytest.raises(ts.LoadError, match="more than 64 levels"):
        ts.from_dict({"kind": "Sequence", "item": ts.to_dict(spec)})


def test_deep_brackets_are_refused_but_not_those_in_strings(refusal):
    assert refusal("[" * 10**6).startswith("it nests too many brackets")
    spec = ts.NonTensor(example_data=["\\", '"' + "[" * 1000])
    assert ts.from_json(ts.to_json(spec)) == spec


def test_a_file_past_the_size_limit_is_refused(tmp_path):
    with (tmp_path / "big.json").open("wb") as file:
        file.truncate(MAX_BYTES + 1)
    with pytest.raises(ts.LoadError, match="larger than 128 MiB"):
        ts.load(tmp_path / "big.json")


def test_aliases_cannot_blow_up_or_loop():
    low = [0, 0]
    for _ in range(50):
        low = [low, low]
    with pytest.raises(ts.LoadError, match="repeats more than"):
        ts.from_dict(JOINTS | {"low": low})
    with pytest.raises(ts.LoadError, match="holds itself"):
        ts.from_dict(yaml.safe_load("&a {kind: Sequence, item: *a}"))


HUGE = 2**50


@pytest.mark.parametrize(
    "data",
    [
        {"kind": "Bounded", "low": [0, 1], "high": 2, "shape": [HUGE, 2]},
        {"kind": "Categorical", "n": HUGE, "shape": [HUGE, HUGE]},
        {"kind": "Categorical", "n": 2, "mask": [0, 1], "shape": HUGE},
        {"kind": "MultiCategorical", "nvec": HUGE, "shape": HUGE},
        {"kind": "MultiOneHot", "nvec": [HUGE, HUGE]},
        *[{"kind": kind, "n": HUGE} for kind in ("OneHot", "Binary", "Simplex")],
        {"kind": "Text", "max_length": HUGE, "shape": HUGE},
        {"kind": "Sequence", "item": JOINTS, "max_len": HUGE, "shape": HUGE},
        {"kind": "Bounded", "low": {"empty": [HUGE, 0]}, "high": [], "shape": [HUGE, 0]},
        {"type": "MultiBinary", "n": HUGE},
        {"type": "python", "space": "Box", "value": [HUGE, HUGE]},
    ],
)
def test_huge_sizes_allocate_nothing(data):
    spec = ts.from_dict(data)
    assert ts.from_json(ts.to_json(spec)) == spec


def test_a_column_and_a_row_of_bounds_are_never_crossed():
    n = 50_000
    data = {"kind": "Bounded", "low": [[-i] for i in range(n)], "high": list(range(n))}
    assert ts.from_dict(data).shape == (n, n)


@pytest.mark.parametrize("target", fuzzing.TARGETS)
def test_mutated_input_is_read_or_refused(target, tmp_path):
    cases = 100 if target in (fuzzing.fuzz_checkpoint, fuzzing.fuzz_yaml) else 400
    accepted = [fuzzing.run_case(target, seed, tmp_path / "case") for seed in range(cases)]
    assert set(accepted) == {True, False}
