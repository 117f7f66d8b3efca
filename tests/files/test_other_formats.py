"""Specs in YAML, TOML and safetensors, and what is said of files that hold none."""

import io
import json
import math
import random
import sys
import zipfile

import h5py
import numpy as np
import onnx
import pyarrow as pa
import pyarrow.parquet
import pytest
import torch
import yaml
from files.own_samples import assert_same, every_kind
from safetensors.torch import save_file

import tensorspecs as ts
from tensorspecs.files.errors import MAX_BYTES, MAX_CONFIG_BYTES, MAX_LEVELS

ROBOT = ts.Composite(
    speed=ts.Bounded(1e-3, math.inf, (3,)), arm={"größe": ts.MultiCategorical([3, 2])}
)
TYPED = {
    "robot.yaml": """\
---
kind: composite  # the robot
entries:
  speed: {kind: bounded, low: 1e-3, high: .inf, shape: 3}
  arm:
    kind: composite
    entries:
      größe:
        kind: multi_categorical
        nvec:
        - 3
        - 2
""",
    "robot.TOML": """\
kind = "composite"  # the robot
[entries]
speed = {kind = "bounded", low = 1e-3, high = inf, shape = 3}
arm.kind = "composite"
[entries.arm.entries."größe"]
kind = "multi_categorical"
nvec = [3, 2,]
""",
}


@pytest.fixture
def load(tmp_path):
    def load(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return ts.load(tmp_path / name)

    return load


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("name", TYPED)
def test_a_typed_file(name, newline, encoding, load):
    assert_same(load(name, TYPED[name].replace("\n", newline).encode(encoding)), ROBOT)


@pytest.mark.parametrize("flow", [False, True])
def test_every_kind_comes_back_from_yaml(flow, load):
    for spec in every_kind().values():
        text = yaml.safe_dump(ts.to_dict(spec), default_flow_style=flow, sort_keys=False)
        assert_same(load("spec.yml", text), spec)


@pytest.mark.parametrize("name", ["spec.yaml", "spec.toml", "spec.safetensors"])
def test_what_save_wrote_loads_under_any_suffix(name, tmp_path):
    spec = ts.NonTensor(example_data=[1e-30, "\U000e0001"])  # YAML would read both otherwise
    ts.save(spec, tmp_path / name)
    assert ts.load(tmp_path / name).example_data == spec.example_data


def test_yaml_keys_are_the_text_that_was_typed(load):
    keys = ["on", "yes", "no", "null", "1", "1.0", "01", "2024-01-01", "="]
    entries = "".join(f"\n  {key}: {{kind: binary, n: 1}}" for key in keys)
    assert list(load("spec.yaml", f"kind: composite\nentries:{entries}").keys()) == keys


@pytest.mark.parametrize(
    ("typed", "value"),
    [("1e3", 1000), ("-.5", -0.5), ("010", 10), ("0x10", 16), ("1_000", 1000), ("inf", math.inf)],
)
def test_yaml_numbers(typed, value, load):
    assert load("spec.yaml", f"kind: bounded\nlow: -1\nhigh: {typed}\nshape: 1").high == value


def test_yaml_anchors_merges_and_tuples(load):
    text = """
    kind: composite
    entries:
      left: &arm {kind: bounded, low: 0, high: 1, shape: !!python/tuple [2]}
      right: *arm
      long: {<<: *arm, high: 2}
    """
    arm = ts.Bounded(0, 1, (2,))
    assert load("spec.yaml", text) == ts.Composite(left=arm, right=arm, long=ts.Bounded(0, 2, (2,)))


def test_the_deepest_spec_comes_back_from_yaml(load):
    data = {"kind": "Binary", "n": 1}
    for _ in range(MAX_LEVELS - 1):
        data = {"kind": "Composite", "entries": [{"a": data}]}
    assert load("spec.yaml", json.dumps(data).replace('"', "")) == ts.from_dict(data)


def alias_bomb(level):
    lines = [f"a{i + 1}: &a{i + 1} " + level.replace("*", f"*a{i}") for i in range(60)]
    return "\n".join(["a0: &a0 {x: 1}", *lines])


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.yaml", "kind: binary\nn: 1\n'n': 2", "line 3, column 1: the key 'n' appears twice"),
        ("a.yaml", '{"kind": "binary", "n": 1, "n": 2}', "the key 'n' appears twice"),
        ("a.yaml", "kind: binary\n\tn: 1", "line 2, column 1: invalid YAML"),
        ("a.yaml", "kind: binary\nn: 1\n---\nn: 2", "line 3, column 1: .* a single document"),
        ("a.yaml", "kind: binary\nn: 1:30", "n: expected a whole number, got '1:30'"),
        ("a.yaml", "kind: binary\nn: *n", "undefined alias"),
        ("a.yaml", "kind: binary\nn: !!bool maybe", "invalid YAML"),
        ("a.yaml", "kind: binary\nn: \0", "invalid YAML"),
        ("a.yaml", "kind:\xa0binary\nn: 1", "line 2, column 2: invalid YAML"),
        ("a.yaml", "[a, b]: 1", "key must be a name"),
        ("a.yaml", "# nothing yet\n", "it is empty"),
        ("a.yaml", "&a {kind: sequence, item: *a}", "holds itself"),
        ("a.yaml", alias_bomb("[*, *]"), "aliases repeat more than"),
        ("a.yaml", alias_bomb("{<<: [*, *]}"), "aliases repeat more than"),
        ("a.yaml", "- " * 10**4, "more than 256 levels"),
        ("a.yaml", "#" * (MAX_CONFIG_BYTES + 1), "larger than 4 MiB"),
        ("a.yaml", "lr: 1\nenv: {action: {kind: binary, n: 1}}", "give that part to from_dict"),
        ("a.toml", 'kind = "binary"\nn = 1\nn = 2\n', "invalid TOML: .*line 3"),
        ("a.toml", "kind = binary", "invalid TOML: .*line 1"),
        ("a.toml", "", "it is empty"),
        ("a.toml", "a = " + "[" * 10**4, "invalid TOML: maximum recursion"),
        ("a.toml", 'a."=".' * 10**5 + "a = 1", "more than 256 levels"),
        ("a.txt", TYPED["robot.yaml"], "YAML and TOML are read from files named"),
        ("a.cfg", '[spec]\nkind = "binary"', "YAML and TOML are read from files named"),
    ],
    ids=lambda value: repr(value[:24]),
)
def test_a_mistake_is_named(name, text, message, load):
    with pytest.raises(ts.LoadError, match=message):
        load(name, text)


@pytest.mark.parametrize("name", TYPED)
def test_a_mutated_file_is_read_or_refused(name, load):
    rng, outcomes = random.Random(0), set()
    pieces = [*"[]{}:,-#'\"\n\t .=?|>%", "&a ", "*a", "<<: ", "!!int ", "!!map ", "2024-01-01", ""]
    for _ in range(300):
        text = TYPED[name]
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(text))
            text = text[:at] + rng.choice(pieces) + text[at + rng.randrange(3) :]
        try:
            outcomes.add(isinstance(load(name, text), ts.TensorSpec))
        except ts.LoadError:
            outcomes.add("refused")
    assert outcomes == {True, "refused"}


def test_a_yaml_tag_runs_no_code(load, tmp_path):
    with pytest.raises(ts.LoadError, match="line 2, column 4: the YAML tag 'python/object"):
        load("a.yaml", f"kind: binary\nn: !!python/object/apply:os.mkdir ['{tmp_path}/ran']")
    assert not (tmp_path / "ran").exists()


def test_yaml_names_its_extra(load, monkeypatch):
    monkeypatch.setitem(sys.modules, "yaml", None)
    with pytest.raises(ImportError, match=r"extra \[yaml\]"):
        load("robot.yaml", TYPED["robot.yaml"])


# Safetensors


@pytest.fixture
def weights(tmp_path):
    def write(**metadata):
        tensors = {"weight": torch.ones(2, dtype=torch.bfloat16)}
        save_file(tensors, tmp_path / "policy", metadata=metadata or None)
        return tmp_path / "policy"

    return write


def test_safetensors_give_their_one_spec_or_a_dict(weights):
    others = {"format": "pt", "config": '{"kind": "mlp"}', "versions": '{"tensorspecs": "0.1"}'}
    path = weights(action=ts.to_json(ROBOT), **others)
    assert ts.load(path, device="cuda:1") == ROBOT.to("cuda:1")
    path = weights(obs=ts.to_json(ROBOT), action='{"kind": "binary", "n": 2}', **others)
    assert ts.load(path) == {"action": ts.Binary(2), "obs": ROBOT}


def test_a_safetensors_header_whose_length_looks_like_a_pickle(weights):
    for padding in range(0, 640, 8):
        path = weights(spec=ts.to_json(ts.Binary(2)), note="x" * padding)
        if path.read_bytes().startswith(b"\x80\x02"):
            assert ts.load(path) == ts.Binary(2)
            return
    pytest.fail("no header had 640 bytes")


def test_safetensors_without_a_sound_spec(weights, load):
    with pytest.raises(ts.LoadError, match="safetensors file with no spec"):
        ts.load(weights())
    with pytest.raises(ts.LoadError, match="action: invalid JSON.*cut short.*safetensors"):
        ts.load(weights(obs=ts.to_json(ROBOT), action=ts.to_json(ROBOT)[:-9]))
    with pytest.raises(ts.LoadError, match="damaged safetensors file"):
        load("cut", weights(spec=ts.to_json(ROBOT)).read_bytes()[:-1])


# Files that hold no spec


def write_hdf5(file):
    with h5py.File(file, "w") as root:
        root["x"] = np.ones(2)


def write_zip(file):
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("policy.pth", "")


TABLE = pa.table({"x": [1]})
WRITERS = {
    "NumPy .npy": lambda file: np.save(file, np.ones(2)),
    "NumPy .npz": lambda file: np.savez(file, x=np.ones(2)),
    "HDF5": write_hdf5,
    "Parquet": lambda file: pa.parquet.write_table(TABLE, file),
    "zip archive of .'policy.pth'": write_zip,
    "Git LFS": lambda file: file.write(b"version https://git-lfs.github.com/spec/v1\n"),
    "Extra data: line 2": lambda file: file.write(b'{"episode": 0}\n{"episode": 1}\n'),
    "invalid JSON at '<!DOCTYPE": lambda file: file.write(b"\n<!DOCTYPE html>"),
    "LeRobot dataset": lambda file: file.write(
        b'{"codebase_version": "v3.0", "total_episodes": 2, "features": {}}'
    ),
    "only the keys .'type', 'name'": lambda file: file.write(b'{"type": "module", "name": "x"}'),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_refusal_says_what_the_file_is(name, load):
    WRITERS[name](content := io.BytesIO())
    with pytest.raises(ts.LoadError, match=f"spec.json: .*{name}"):
        load("spec.json", content.getvalue())


def test_a_large_file_is_named_rather_than_measured(tmp_path):
    with (tmp_path / "data").open("wb") as file:
        np.save(file, np.ones(2))
        file.truncate(MAX_BYTES + 1)
    with pytest.raises(ts.LoadError, match="it is a NumPy"):
        ts.load(tmp_path / "data")


def test_onnx_metadata_that_is_not_utf8_is_skipped_unless_it_is_a_spec(tmp_path):
    model, path = onnx.ModelProto(), tmp_path / "policy.onnx"
    spec = ts.Unbounded((1,), labels=["pan"])
    onnx.helper.set_model_props(model, {"note": "{note", "arm": ts.to_json(spec)})
    path.write_bytes(model.SerializeToString().replace(b"note", b"n\xf6te"))
    assert ts.load(path) == spec
    path.write_bytes(model.SerializeToString().replace(b"pan", b"p\xe4n"))
    with pytest.raises(ts.LoadError, match="arm: invalid JSON: .utf-8. codec"):
        ts.load(path)
