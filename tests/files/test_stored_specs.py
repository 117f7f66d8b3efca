"""What is saved comes back: through JSON, pickle and torch.save."""

import io
import json
import math
import os
import pickle
from importlib.resources import files

import jsonschema
import numpy as np
import pytest
import safetensors.torch
import torch
import yaml
from files.own_samples import FOLDER, assert_same, every_kind
from hypothesis import given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf
from tensordict import TensorDict, tensorclass

import tensorspecs as ts
from tensorspecs.core.registry import BUILT_IN, NAMES
from tensorspecs.files.schema import schema_of
from tensorspecs.testing import KINDS, specs

SCHEMA = json.loads(files("tensorspecs.files").joinpath("schema.json").read_text())
VALIDATOR = jsonschema.Draft202012Validator(SCHEMA)
SAMPLES = every_kind()


def folder_of(kind):
    return FOLDER.with_name("0.3.0") if kind == "Permutation" else FOLDER


def strict(text):
    return json.loads(text, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


def through_torch(content, **options):
    torch.save(content, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=True, **options)


def assert_round_trips(spec):
    text = ts.to_json(spec)
    data = strict(text)
    assert data == ts.to_dict(spec)
    VALIDATOR.validate(data)
    assert_same(ts.from_json(text), spec)
    assert_same(ts.from_json(json.dumps(data, sort_keys=True)), spec)
    assert_same(ts.from_dict(data), spec)
    assert_same(pickle.loads(pickle.dumps(spec)), spec)
    assert_same(through_torch(spec), spec)


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=settings().max_examples // 4)
@given(data=st.data())
def test_every_kind_round_trips(kind, data):
    assert_round_trips(data.draw(specs([kind])))


@pytest.mark.parametrize(
    "spec",
    [
        *SAMPLES.values(),
        ts.Bounded(torch.zeros(0, 3), torch.ones(0, 3)),
        ts.Categorical(0, (2,), mask=torch.zeros(2, 0, dtype=torch.bool)),
        ts.Bounded([False, True], True, dtype=torch.bool),
        ts.MultiCategorical([]),
        ts.MultiCategorical(3, (2**40,)),
        ts.Binary(shape=(2**40,)),
        ts.Composite(data_cls=TensorDict),
        ts.Composite(kind=ts.Binary(1), entries=None, tensorspecs={"": ts.Binary(1)}),
        ts.Tuple([ts.Binary(1), ts.Binary(1, device="cuda:1")]),
        ts.NonTensor((2,), feature_dims=0, example_data=0),
    ],
    ids=lambda spec: type(spec).__name__,
)
def test_options_and_edge_cases_round_trip(spec):
    assert_round_trips(spec)


@pytest.mark.parametrize("kind", KINDS)
def test_frozen_files_of_version_1_still_open(kind):
    folder = folder_of(kind)
    assert_same(ts.load(folder / f"{kind}.json"), SAMPLES[kind])
    assert_same(pickle.loads((folder / f"{kind}.pkl").read_bytes()), SAMPLES[kind])
    assert_same(torch.load(folder / f"{kind}.pt", weights_only=True), SAMPLES[kind])
    assert_same(ts.load(folder / f"{kind}.pt"), SAMPLES[kind])
    VALIDATOR.validate(strict((folder / f"{kind}.json").read_bytes()))


def test_the_published_schema_is_the_one_that_the_declarations_give():
    jsonschema.Draft202012Validator.check_schema(SCHEMA)
    assert schema_of({NAMES[kind]: kind for kind in BUILT_IN}) == SCHEMA
    assert SCHEMA["$defs"]["kind.Bounded"] == ts.json_schema()["$defs"]["kind.Bounded"]


@pytest.mark.parametrize(
    "change", [{"kind": "Bound"}, {"lo": 0}, {"low": "x"}, {"shape": [-2]}, {"tensorspecs": 2}]
)
def test_the_schema_refuses_mistakes(change):
    assert not VALIDATOR.is_valid(ts.to_dict(SAMPLES["Bounded"]) | change)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_floats_come_back_bit_for_bit(dtype):
    x = torch.randint(256, (16_000,), dtype=torch.uint8).view(dtype)
    twice_rounded = torch.tensor([0x15AE43FD, 0x15AE43FE], dtype=torch.int32).view(torch.float32)
    x = torch.cat([x[x.isfinite()], twice_rounded.to(dtype), torch.tensor([-0.0], dtype=dtype)])
    low = ts.from_json(ts.to_json(ts.Bounded(x, math.inf, dtype=dtype))).low
    assert torch.equal(low.view(torch.uint8), x.view(torch.uint8))


def test_the_text_is_short_and_has_a_line_for_each_leaf():
    spec = ts.Composite(v=ts.Bounded(0.1, math.inf, (10**6,)), é=ts.MultiCategorical([3, 3]))
    assert ts.to_json(spec).splitlines()[6:8] == [
        '    {"v": {"kind": "Bounded", "low": 0.1, "high": "inf", "shape": [1000000], '
        '"dtype": "float32", "device": "cpu"}},',
        '    {"é": {"kind": "MultiCategorical", "nvec": [3, 3], "shape": [2], '
        '"dtype": "int64", "device": "cpu"}}',
    ]


def test_keys_cannot_steer_a_terminal(tmp_path):
    spec = ts.Composite({"\x1b[2J\x9b\u202e\ud800\U000e0001": ts.Binary(1)})
    ts.save(spec, tmp_path / "spec.json")
    assert (tmp_path / "spec.json").read_text().replace("\n", "").isprintable()
    assert ts.load(tmp_path / "spec.json") == spec


def test_edits_in_place_are_saved():
    spec = ts.Bounded(0, 1, (2,))
    spec.high[1] = 5
    assert ts.to_dict(spec)["high"] == [1, 5]


@pytest.mark.parametrize("kind", KINDS)
def test_device_acts_as_to(kind):
    for suffix in ("json", "pt"):
        file = folder_of(kind) / f"{kind}.{suffix}"
        assert ts.load(file, device="cuda:3") == SAMPLES[kind].to("cuda:3")


def test_device_spares_even_the_name_of_the_stored_one():
    data = {"kind": "Binary", "n": 2, "device": "quantum:3"}
    assert ts.from_dict(data, device="cpu") == ts.Binary(2)


@pytest.mark.parametrize("where", ["cpu", {"cuda:7": "cpu"}, lambda storage, location: storage])
def test_map_location_relabels_a_spec(where):
    assert through_torch(SAMPLES["Bounded"], map_location=where) == SAMPLES["Bounded"].cpu()


def test_a_spec_rides_in_safetensors_metadata(tmp_path):
    spec, path = SAMPLES["Composite"], tmp_path / "policy.safetensors"
    safetensors.torch.save_file({"w": torch.ones(2)}, path, metadata={"spec": ts.to_json(spec)})
    with safetensors.safe_open(path, "pt") as file:
        assert_same(ts.from_json(file.metadata()["spec"]), spec)


@pytest.mark.parametrize("kind", KINDS)
def test_a_spec_rides_in_yaml_and_in_a_config(kind):
    spec = SAMPLES[kind]
    text = yaml.safe_dump({"action": ts.to_dict(spec)}, sort_keys=True)
    assert_same(ts.from_dict(yaml.safe_load(text)["action"]), spec)
    assert_same(ts.from_dict(OmegaConf.create(text).action), spec)


class Subclass(ts.Categorical):
    pass


@tensorclass
class Observation:
    x: torch.Tensor


def with_attribute():
    spec = ts.Binary(2)
    spec.unit = "m"
    return spec


def holding_itself():
    data = []
    data.append(data)
    return data


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        *[
            (ts.NonTensor(example_data=data), "example_data of arm.x: .* use torch.save")
            for data in (object(), (1, 2), {1: 2}, math.nan, b"a", np.ones(2), int, torch.int8)
        ],
        (ts.NonTensor(example_data=holding_itself()), "example_data of arm.x: .*holds itself"),
        (ts.Composite(data_cls=Observation), "data_cls of arm.x: .*Observation"),
        (with_attribute(), "arm.x: its attribute 'unit' is no declared field"),
        (Subclass(3), r"arm.x: .*register_kind\(Subclass\)"),
        (ts.Categorical(2, device="meta", mask=torch.ones(2, device="meta") > 0), "mask of arm.x"),
    ],
    ids=lambda value: "" if isinstance(value, str) else type(value).__name__,
)
def test_what_cannot_be_stored_is_an_error_when_saving(spec, message, tmp_path):
    with pytest.raises(ts.SpecError, match=f"cannot save {message}"):
        ts.save(ts.Composite({("arm", "x"): spec}), tmp_path / "spec.json")
    assert not list(tmp_path.iterdir())


def test_pickles_keep_what_json_refuses():
    assert through_torch(with_attribute()).unit == "m"
    for spec in (Subclass(3), ts.Composite(data_cls=Observation), ts.NonTensor(example_data=(1,))):
        assert_same(pickle.loads(pickle.dumps(spec)), spec)


@pytest.mark.parametrize("name", ["rand", "shape", "_stored_mask", "_edits", "__class__", 3])
def test_a_pickle_cannot_replace_a_method_or_checked_state(name):
    restore, (*call, _) = ts.Binary(2).__reduce__()
    with pytest.raises(ts.SpecError, match="may not replace its attribute"):
        restore(*call, {name: 1})


def test_a_child_that_no_longer_suits_its_container_is_not_saved():
    spec = ts.Composite(x=ts.Unbounded((2,)), shape=(2,))
    spec["x"].shape = (3,)
    with pytest.raises(ts.SpecError, match="cannot save the spec: x has shape"):
        ts.to_json(spec)


def test_a_write_that_fails_midway_leaves_the_old_file(tmp_path):
    resource = pytest.importorskip("resource")
    path, limits = tmp_path / "spec.json", resource.getrlimit(resource.RLIMIT_FSIZE)
    ts.save(ts.Binary(2), path)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(OSError, match="spec.json"):
            ts.save(SAMPLES["Composite"], path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert ts.load(path) == ts.Binary(2)
    assert list(tmp_path.iterdir()) == [path]


def test_saving_again_keeps_links_and_permissions(tmp_path):
    path, link = tmp_path / "spec.json", tmp_path / "latest.json"
    ts.save(ts.Binary(2), path)
    path.chmod(0o640)
    link.symlink_to(path)
    ts.save(ts.Binary(3), link)
    assert link.is_symlink()
    assert ts.load(path) == ts.Binary(3)
    assert path.stat().st_mode & 0o777 == 0o640


def test_a_spec_goes_through_a_pipe():
    source, sink = os.pipe()
    ts.save(ts.Binary(2), f"/dev/fd/{sink}")
    os.close(sink)
    assert ts.load(f"/dev/fd/{source}") == ts.Binary(2)
    os.close(source)
