"""Converting to and from TorchRL's specs, and running TorchRL itself on ours."""

import os
import subprocess
import sys

import pytest
import torch
import torchrl.data as rl
from hypothesis import given
from interop import stored_switch
from tensordict import NonTensorData, NonTensorStack

import tensorspecs as ts
from tensorspecs.interop.torchrl import install
from tensorspecs.interop.torchrl.__main__ import main
from tensorspecs.testing import TENSOR_KINDS, specs

MASK = torch.tensor([[True, False, True, True, False], [False, True, False, False, True]])


def provisional(m):
    spec = m.Categorical(-1)
    spec.set_provisional_n(4)
    return spec


def agent(m, n):
    return m.Composite(obs=m.Unbounded((2, n)), shape=(2,))


BUILDERS = {
    "Bounded": lambda m: m.Bounded(-1, torch.arange(3.0), dtype=torch.float64),
    "dynamic": lambda m: m.Bounded(0, 9, (-1, 2), dtype=torch.uint8),
    "Unbounded": lambda m: m.Unbounded((2,), "meta", torch.int32),
    "Categorical": lambda m: m.Categorical(5, (2,), mask=MASK),
    "provisional": provisional,
    "MultiCategorical": lambda m: m.MultiCategorical(
        [2, 3], (2, 2), mask=MASK, remove_singleton=False
    ),
    "n-d nvec": lambda m: m.MultiCategorical([[2, 3], [4, 5]]),
    "OneHot": lambda m: m.OneHot(5, (2, 5), use_register=True, mask=MASK),
    "MultiOneHot": lambda m: m.MultiOneHot([2, 3], (2, 5), dtype=torch.float32, mask=MASK),
    "Binary": lambda m: m.Binary(3, dtype=torch.bool),
    "NonTensor": lambda m: m.NonTensor((2, 3), example_data="text", feature_dims=1),
    "Choice": lambda m: m.Choice([m.Categorical(2), m.Categorical(9)]),
    "Choice of data": lambda m: m.Choice([NonTensorData("a"), NonTensorData("b")]),
    "Choice of stacks": lambda m: m.Choice([NonTensorStack("a", "b"), NonTensorStack("c", "d")]),
    "Composite": lambda m: m.Composite(
        a=agent(m, 1), b=None, shape=(2,), names=["env"], device="cpu", step_mdp_static=True
    ).lock_(),
    "Stacked": lambda m: torch.stack([m.Unbounded((2, 3)), m.Unbounded((2, 4))], 1),
    "StackedComposite": lambda m: torch.stack([agent(m, 3), agent(m, 4)], 1),
}


@pytest.mark.parametrize("build", BUILDERS.values(), ids=BUILDERS)
def test_each_kind_converts_both_ways(build):
    ours, theirs = build(ts), build(rl)
    for converted in (ts.from_torchrl(theirs), ts.from_torchrl(ts.to_torchrl(ours))):
        assert converted == ours
        assert repr(converted) == repr(ours)
    assert ts.to_torchrl(ours) == theirs


@given(
    specs([kind for kind in TENSOR_KINDS if kind not in ("Simplex", "Permutation")]).filter(
        lambda s: "start" not in repr(s)
    )
)
def test_a_generated_spec_survives_the_trip(spec):
    assert ts.from_torchrl(ts.to_torchrl(spec)) == spec


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        (ts.Categorical(3, start=1), "start at 0"),
        (ts.MultiCategorical([2, 3], start=[0, 1]), "start at 0"),
        (ts.Graph(ts.Binary(2)), "Graph"),
        (ts.Composite(data_cls=dict), "data_cls=dict"),
    ],
)
def test_what_torchrl_cannot_express_is_named_by_key(spec, cause):
    with pytest.raises(ts.SpecError, match=f"arm.part: TorchRL has no way .*{cause}"):
        ts.to_torchrl(ts.Composite({("arm", "part"): spec}))


@pytest.mark.parametrize("method", ["is_in", "_project", "rand", "to_numpy"])
def test_the_method_of_a_subclass_is_not_dropped(method):
    for library, convert in [(rl, ts.from_torchrl), (ts, ts.to_torchrl)]:
        own = type("Own", (library.Categorical,), {method: lambda spec, x: x})
        with pytest.raises(ts.SpecError, match="a: .*Own.* would be lost"):
            convert(library.Composite(a=own(3)))


def test_learned_bounds_are_refused_and_added_attributes_are_kept():
    with pytest.raises(ts.SpecError, match="learned bounds"):
        ts.from_torchrl(rl.Bounded(0, torch.ones(2, requires_grad=True)))
    theirs = rl.Composite(a=rl.Binary(2)).lock_()
    theirs.unlock_()
    ts.to_json(ts.from_torchrl(theirs))  # which refuses attributes, so none of TorchRL's came along
    theirs["a"].joint = "wrist"
    assert ts.to_torchrl(ts.from_torchrl(theirs))["a"].joint == "wrist"


def test_a_converted_spec_shares_no_memory_with_its_source():
    def build():
        return ts.Composite(
            move=ts.Categorical(2, mask=[True, True]),
            aim=ts.Bounded(0, [1, 2]),
            pad=ts.MultiCategorical([2, 3]),
            note=ts.NonTensor(example_data=["a"]),
        )

    ours = build()
    theirs = ts.to_torchrl(ours)
    back = ts.from_torchrl(theirs)
    theirs["move"].mask[0] = False
    theirs["aim"].space.high[0] = 5
    theirs["pad"].nvec[0] = 9
    theirs["note"].example_data.append("b")
    assert ours == back == build()


def test_arguments_the_wrong_way_round_are_refused():
    with pytest.raises(ts.SpecError, match="expected a spec of tensorspecs, got a torchrl.data"):
        ts.to_torchrl(rl.Binary(2))
    with pytest.raises(ts.SpecError, match="a dict is none of TorchRL's kinds"):
        ts.from_torchrl({})


def test_a_torchrl_spec_for_an_absent_device_converts():
    theirs = rl.Composite(box=rl.Bounded(0, torch.arange(2.0)).expand(3, 2), shape=(3,))["box"]
    theirs.device = theirs.space.device = torch.device("cuda:7")
    assert ts.from_torchrl(theirs) == ts.Bounded(0, [0, 1], (3, 2), "cuda:7")


def test_a_late_install_says_so_and_changes_nothing():
    finders = list(sys.meta_path)
    with pytest.raises(RuntimeError, match="before importing"):
        install()
    assert sys.meta_path == finders
    assert rl.Bounded is not ts.Bounded


@pytest.mark.parametrize("version", ["0.10.1", "0.99.0"])
def test_an_untested_release_is_refused(tmp_path, monkeypatch, version):
    (tmp_path / f"torchrl-{version}.dist-info").mkdir()
    metadata = tmp_path / f"torchrl-{version}.dist-info/METADATA"
    metadata.write_text(f"Name: torchrl\nVersion: {version}\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "torchrl.data.tensor_specs")
    with pytest.raises(SystemExit, match=f"but {version} is installed"):
        main(["-m", "this"])


def test_a_direct_subclass_of_the_base_class_is_pointed_to_leaf():
    class Custom(ts.TensorSpec):
        def _project(self, val):
            return val

    class Mixed(Custom, ts.Bounded):
        pass

    with pytest.raises(TypeError, match=r"Custom derives directly.*tensorspecs\.Leaf"):
        Custom(shape=(2,), space=None)
    assert Mixed(0, 1, (2,)).rand().shape == (2,)


def test_a_sitecustomize_reaches_any_process(tmp_path):
    line = "from tensorspecs.interop.torchrl import install; install()"
    (tmp_path / "sitecustomize.py").write_text(line)
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    command = [sys.executable, "-c", "import sys; print(type(sys.meta_path[0]).__name__)"]
    run = subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, capture_output=True)
    assert run.stdout.split()[-1:] == [b"_Switch"], run.stderr


@pytest.mark.parametrize("file", stored_switch.FILES, ids=lambda file: file.name)
@pytest.mark.needs("TensorDict in checkpoint")
def test_load_opens_the_checkpoints_of_each_switch(file):
    stored_switch.assert_opens(file, ts.load)


def test_labels_survive_a_stay_in_plain_torchrl():
    theirs = torch.load(stored_switch.FILES[-1], weights_only=False)["labelled"]
    assert isinstance(theirs, rl.Bounded)
    assert list(ts.from_torchrl(theirs).labels) == ["pan", "lift"]
