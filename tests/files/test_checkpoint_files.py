"""Files of torch.save: TorchRL's specs of every release, our own, and hostile ones."""

import argparse
import io
import os
import pickle
import subprocess
import sys
import zipfile
from collections import OrderedDict, namedtuple
from pathlib import Path

import numpy as np
import pytest
import torch
from files.own_samples import assert_same
from files.torchrl_samples import FOLDER, build, every_kind
from tensordict import TensorDict
from torch import serialization
from torch_formats import ZIPPED
from torchrl import data as rl

import tensorspecs as ts
from tensorspecs.core import versions

RELEASES = sorted(path.name for path in FOLDER.iterdir())
Agent = namedtuple("Agent", ["actor", "reward"])


@pytest.fixture(autouse=True)
def _leaves_the_allow_list_as_it_was():
    before = set(serialization.get_safe_globals())
    yield
    assert set(serialization.get_safe_globals()) == before


@pytest.fixture
def reload(tmp_path):
    def reload(content, device=None, **options):
        torch.save(content, tmp_path / "file", **options)
        return ts.load(tmp_path / "file", device)

    return reload


@pytest.mark.needs("TensorDict in checkpoint")
@pytest.mark.parametrize("release", RELEASES)
def test_every_kind_of_every_release(release):
    wanted = every_kind(ts, tuple(map(int, release.split(".")[:2])))
    loaded = ts.load(FOLDER / release / "kinds.pt")
    assert list(loaded) == list(wanted)
    for name, spec in wanted.items():
        assert_same(loaded[name], spec)
    with pytest.raises(RuntimeError, match="unlock the outermost"):
        loaded["locked"]["arm"].unlock_()


@pytest.mark.needs("TensorDict in checkpoint")
@pytest.mark.parametrize("zipped", ZIPPED)
def test_every_kind_of_the_installed_release(reload, zipped):
    content = every_kind(rl, (0, 15))
    loaded = reload(content, "cuda:3", _use_new_zipfile_serialization=zipped)
    assert loaded == {name: spec.to("cuda:3") for name, spec in every_kind(ts, (0, 15)).items()}


def test_a_tensordict_loads_or_the_error_names_the_release_that_it_needs(reload):
    content = {"spec": ts.Binary(1), "batch": TensorDict(x=torch.ones(()))}
    if versions.has("TensorDict in checkpoint"):
        assert reload(content)["batch"]["x"] == 1
    else:
        with pytest.raises(ts.LoadError, match="batch: .*needs tensordict 0.15"):
            reload(content)


def test_the_specs_of_a_real_environment(reload):
    from torchrl.envs import GymEnv, StepCounter, TransformedEnv

    env = TransformedEnv(GymEnv("CartPole-v1"), StepCounter(9))
    assert reload(env.specs) == ts.from_torchrl(env.specs)


@pytest.mark.needs("TensorDict in checkpoint")
def test_loading_needs_no_torchrl_gymnasium_or_gpu():
    script = """
import sys
sys.modules.update(torchrl=None, gymnasium=None, minari=None)
import torch, tensorspecs as ts
from files.torchrl_samples import FOLDER, build

wanted = build(ts)
for folder in (FOLDER / "0.5.0", FOLDER / "0.15.0"):
    assert ts.load(folder / "env.pt") == wanted["env"]
    assert ts.load(folder / "unit_cuda7.pt", device="cpu") == wanted["unit"]
    assert ts.load(folder / "unit_cuda7.pt") == wanted["unit"].to("cuda:7")
    checkpoint = ts.load(folder / "checkpoint.pt")
    assert torch.equal(checkpoint.pop("weights"), torch.arange(6.0).reshape(2, 3))
    assert checkpoint == {"step": 1200, "action_spec": wanted["action"], "agents": wanted["agents"]}
for release in ("0.4.0", "0.10.1"):
    assert ts.load(FOLDER / release / "kinds.pt")["env"] == wanted["env"]
assert ts.from_json('{"type": "Discrete", "n": 3}') == ts.Categorical(3)
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[1])


@pytest.mark.needs("TensorDict in checkpoint")
@pytest.mark.parametrize("library", [rl, ts])
def test_a_checkpoint_comes_back_whole(reload, library):
    spec, model = library.Categorical(3), torch.nn.Linear(2, 2)
    rest = {
        "seen": {1, 2},
        "size": torch.Size([2]),
        "best": np.float32(0.5),
        "raw": bytearray(b"a"),
    }
    arrays = [np.arange(6, dtype=">i2").reshape(2, 3), np.ones((2, 3)).T, np.zeros(0)]
    batch = TensorDict(x=torch.ones(2), batch_size=[2])
    specs = [(spec, OrderedDict(again=spec))]
    loaded = reload([specs, model.state_dict(), model.bias, rest, arrays, batch])
    ((first, inner),) = loaded[0]
    assert first == ts.Categorical(3)
    assert inner["again"] is first
    torch.testing.assert_close(loaded[1:3], [model.state_dict(), model.bias])
    assert loaded[1]._metadata == model.state_dict()._metadata
    assert loaded[3] == rest
    assert type(loaded[3]["best"]) is np.float32
    np.testing.assert_equal(loaded[4], arrays)
    assert (loaded[5] == batch).all()


def test_device_moves_the_tensors_beside_the_specs():
    checkpoint = ts.load(FOLDER / "0.15.0" / "checkpoint.pt", device="meta")
    assert checkpoint["weights"].is_meta
    assert checkpoint["action_spec"].cpu() == build(ts)["action"]


def rewritten(source, change):
    """The bytes of a zipped checkpoint with its pickle changed."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(buffer, "w") as new:
        for name in old.namelist():
            new.writestr(name, change(old.read(name)) if name.endswith(".pkl") else old.read(name))
    return buffer.getvalue()


def test_weights_for_a_missing_device_say_what_to_do(tmp_path):
    def to_gpu(data):
        return data.replace(b"\x03\0\0\0cpu", b"\x07\0\0\0cuda:77")

    path = tmp_path / "gpu.pt"
    path.write_bytes(rewritten(FOLDER / "0.5.0" / "checkpoint.pt", to_gpu))
    with pytest.raises(ts.LoadError, match='pass device="cpu"'):
        ts.load(path)
    assert ts.load(path, "cpu")["agents"] == build(ts)["agents"].cpu()


def test_torchrl_classes_that_the_user_has_allowed_are_not_used_and_stay_allowed():
    theirs = [rl.BoundedContinuous, rl.Composite, rl.Binary, rl.OneHot, getattr]
    with serialization.safe_globals(theirs):
        assert ts.load(FOLDER / "0.15.0" / "env.pt") == build(ts)["env"]
        assert set(theirs) <= set(serialization.get_safe_globals())


def test_classes_that_the_user_has_allowed_may_hold_specs(reload):
    content = {"args": argparse.Namespace(action=rl.Binary(2))}
    with pytest.raises(ts.LoadError, match=r"args: it asks for argparse\.Namespace"):
        reload(content)
    with serialization.safe_globals([argparse.Namespace]):
        assert reload(content)["args"].action == ts.Binary(2)


def test_a_named_tuple_or_a_module_that_the_user_has_allowed(reload):
    actor = torch.nn.Identity()
    actor.spec = rl.Binary(2)
    with serialization.safe_globals([Agent, torch.nn.Identity]):
        agent = reload(Agent(actor, rl.Binary(3)))
    assert (agent.actor.spec, agent.reward) == (ts.Binary(2), ts.Binary(3))


def test_a_file_without_checksums(reload):
    serialization.set_crc32_options(False)
    try:
        assert reload(ts.Binary(2)) == ts.Binary(2)
    finally:
        serialization.set_crc32_options(True)


class Call:
    """Pickles as a call."""

    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("zipped", ZIPPED)
@pytest.mark.parametrize("beside", [rl.Binary(2), ts.Binary(2), None])
def test_no_code_is_run(reload, tmp_path, beside, zipped):
    marker = str(tmp_path / "ran")
    for call in (Call(os.mkdir, marker), Call(exec, f"open({marker!r}, 'w')")):
        with pytest.raises(ts.LoadError, match=r"file: hooks.0: it asks for \w+\.(mkdir|exec),"):
            reload({"spec": beside, "hooks": [call]}, _use_new_zipfile_serialization=zipped)
    assert not os.path.exists(marker)


def doubled(value, pair, times):
    for _ in range(times):
        value = pair(value)
    return value


def tampered(spec, **state):
    vars(spec).update(state)
    return spec


def holding(spec):
    return tampered(rl.Composite(), _specs={"a": spec})


def loop():
    items = []
    items.append(items)
    return items


ENDLESS = torch.zeros(1).expand(2**40)
OVERLAPPING = torch.ones(40_000, dtype=torch.int64).as_strided((20_000, 20_000), (1, 1))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Call(getattr, rl.Binary(2), "__class__"), "getattr that is part of no spec"),
        (lambda: rl.Composite, "Composite itself"),
        (lambda: np.array([None]), "NumPy data other than plain numbers"),
        (lambda: Call(bytearray, 2**40), "calls builtins.bytearray"),
        (lambda: Call(torch.Tensor, 2**40), "calls torch.Tensor"),
        (lambda: Call(set, ENDLESS), "calls builtins.set"),
        (lambda: doubled((), lambda x: (x, x), 60), "repeats more than"),
        (lambda: doubled((), lambda x: (x,), 300), "nests more than"),
        (loop, "holds itself"),
        (lambda: tampered(rl.MultiCategorical([2]), nvec=OVERLAPPING), "far more data"),
        (lambda: tampered(rl.Categorical(2), mask=ENDLESS), "far more data"),
        (lambda: holding(tampered(rl.Binary(2), shape=ENDLESS)), "shape of x.a: TorchRL"),
        (
            lambda: holding(tampered(rl.Binary(2), dtype=torch.cfloat)),
            "x.a: dtype .* not sup",
        ),
        (lambda: Call(ts.Binary(2).__reduce__()[0], 2, "Binary", {}, {}), "upgrade tensorspecs"),
    ],
)
def test_what_is_unsafe_or_impossible_is_refused(reload, make, message):
    with pytest.raises(ts.LoadError, match=message):
        reload({"spec": rl.Binary(2), "x": make()})


def test_a_zip_bomb_is_not_unpacked(tmp_path):
    path = tmp_path / "bomb.pt"
    torch.save(ts.Binary(2), path)
    with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("bomb/data/0", bytes(130 * 2**20))
    with pytest.raises(ts.LoadError, match="unpacks to over 128 MiB"):
        ts.load(path)


def test_other_files_are_told_apart(reload, tmp_path):
    with pytest.raises(ts.LoadError, match="holds no spec"):
        reload({"weights": torch.ones(2)})
    with pytest.raises(ts.LoadError, match="pickle protocol 4"):
        reload(ts.Binary(2), pickle_protocol=4)
    whole = (FOLDER / "0.15.0" / "env.pt").read_bytes()
    np.savez(arrays := io.BytesIO(), x=np.ones(2))
    for content, message in [
        (pickle.dumps(ts.Binary(2)), "plain pickle"),
        (arrays.getvalue(), "not one that torch.save wrote"),
        (whole[: len(whole) // 2], "cut short"),
        (rewritten(io.BytesIO(whole), lambda data: data[:-9]), "cut short"),
    ]:
        (tmp_path / "other").write_bytes(content)
        with pytest.raises(ts.LoadError, match=message):
            ts.load(tmp_path / "other")
